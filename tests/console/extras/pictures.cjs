// Photographs every page of a busy broker, at desktop and phone width, light and dark. `readme.png` is the picture for
// docs/images/console.png.

const { it } = require("node:test");
const { setTimeout: sleep } = require("node:timers/promises");
const { Cluster } = require("../broker.cjs");
const { DESKTOP, eventually, suite } = require("../rig.cjs");

const TENANTS = ["acme", "acme", "acme", "globex", "globex", "initech"];
const WARM_UP_MS = 45_000;
/** Until a page has rates, and knows how each queue stands. */
const MEASURING_MS = 3200;
/** Each has its page, its button, and the values that lead to a review. */
const DIALOGUES = [
  [["queues"], "New queue", { name: "refunds", others: "x-message-tll = 5000" }],
  [["queues", "/", "orders.failed"], "Redrive…"],
  [["policies"], "New policy", { name: "trim", "max-length": "10" }],
  [["shovels"], "New shovel"],
  [["users"], "New user"],
];

async function photographEachWay(rig, name, fullPage = true) {
  for (const [width, size] of Object.entries({ desktop: DESKTOP, phone: { width: 390, height: 844 } })) {
    await rig.page.setViewportSize(size);
    for (const colorScheme of ["light", "dark"]) {
      await rig.page.emulateMedia({ colorScheme });
      await rig.photograph(`${name}-${width}-${colorScheme}`, fullPage);
    }
  }
}

suite("poses", (rig) => {
  const { api, open, sees } = rig;

  /** Publishes in waves to `orders`, for three workers of different speeds that reject a few. */
  async function work(t) {
    await api("PUT", "exchanges/%2F/shop", { type: "topic", durable: true });
    await rig.fill("orders.failed", 0);
    const options = { "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "orders.failed", "x-fair-header": "tenant" };
    const publisher = await rig.fill("orders", 0, options);
    await publisher.bindQueue("orders", "shop", "order.#");
    let sent = 0;
    const timers = [setInterval(() => {
      for (let left = 24 + 14 * Math.sin(Date.now() / 3500); left > 0; left--) {
        const tenant = TENANTS[++sent % TENANTS.length];
        const body = Buffer.from(JSON.stringify({ order: sent, tenant, items: 1 + (sent % 4) }));
        publisher.publish("shop", "order.created", body, { messageId: `order-${sent}`, contentType: "application/json", headers: { tenant } });
      }
    }, 200)];
    for (const [at, pace] of [9, 7, 4].entries()) {
      const connection = await rig.connect({ clientProperties: { connection_name: `billing-${at + 1}` } });
      const [channel, held] = [await connection.createChannel(), []];
      await channel.prefetch(20);
      await channel.consume("orders", (message) => held.push(message), { consumerTag: `billing-${at + 1}` });
      timers.push(setInterval(() => held.splice(0, pace).forEach((it) => (it.fields.deliveryTag % 97 ? channel.ack(it) : channel.reject(it, false))), 200));
    }
    t.after(() => timers.forEach(clearInterval));
  }

  it("for every page", async (t) => {
    await work(t);
    await rig.fill("mail", 40, { "x-message-tll": 60_000 });
    await api("PUT", "vhosts/staging", { description: "For trials", tags: "eu" });
    await api("PUT", "policies/%2F/cap", { pattern: "^orders", "apply-to": "queues", definition: { "max-length": 100_000, overflow: "reject-publish" } });
    const shovel = (queue, uri) => ({ value: { "src-uri": "amqp://", "src-queue": queue, "dest-uri": uri, "dest-queue": queue } });
    await rig.fill("audit", 250);
    await api("PUT", "parameters/shovel/%2F/copy-audit", shovel("audit", "amqp:///staging"));
    await api("PUT", "parameters/shovel/%2F/invoices", shovel("invoices", "amqp:///archive"));
    await rig.addUser("ana", "management, monitoring", ["^ana\\.", ".*", ".*"]);
    await api("PUT", "vhost-limits/%2F/max-queues", { value: 10 });
    await api("PUT", "user-limits/guest/max-channels", { value: 100 });
    await api("PUT", "topic-permissions/%2F/ana", { exchange: "shop", write: "^order\\.", read: ".*" });
    const reader = await rig.fill("ledger", 800, { "x-queue-type": "stream", "x-max-age": "7D" });
    await reader.prefetch(50);
    for (const [group, end] of [["billing", 800], ["search", 530]]) {
      const ackSome = (it) => it.properties.headers["x-stream-offset"] < end && reader.ack(it);
      await reader.consume("ledger", ackSome, { consumerTag: `${group}-1`, arguments: { "x-stream-group": group, "x-stream-offset": "first" } });
    }
    await rig.page.reload();
    await open("queues", "/", "orders");
    await sleep(WARM_UP_MS);
    await rig.page.setViewportSize({ width: 1280, height: 860 });
    await rig.photograph("readme", false);

    const lists = await rig.page.locator("nav a").evaluateAll((links) => links.map((link) => [link.hash.slice(2)]));
    const connection = (await api("GET", "connections?search=billing"))[0].name;
    const pages = [...lists, ["queues", "/", "orders"], ["queues", "/", "orders.failed"], ["queues", "/", "ledger"], ["exchanges", "/", "shop"], ["connections", connection]];
    for (const parts of pages) {
      await open(...parts);
      await sees("main[data-state=live]", "");
      await sleep(MEASURING_MS);
      await photographEachWay(rig, `${parts[0]}${parts[1] ? `-${parts[2] ?? "one"}` : ""}`);
    }

    await open("queues", "/", "orders.failed");
    await rig.press("Show");
    await rig.page.locator("#finder summary").first().click();
    await photographEachWay(rig, "search");

    for (const [parts, button, values] of DIALOGUES) {
      await open(...parts);
      await rig.page.getByRole("button", { name: button, exact: true }).first().click();
      if (values) await rig.send(values).then(() => sees(".review", ""));
      await photographEachWay(rig, `dialogue-${button.replace(/\W+/g, "").toLowerCase()}`, false);
      await rig.press("Cancel");
    }
    await rig.press("Log out");
    await photographEachWay(rig, "login");
  });
});

const cluster = new Cluster();

suite("poses as a cluster", (rig) => {
  it("with a node down", async () => {
    await rig.open("cluster");
    await rig.figure("Healthy", "3 of 3");
    await cluster.nodes.c.stop();
    await rig.figure("Healthy", "2 of 3");
    await photographEachWay(rig, "cluster-of-three");
  });
}, async () => {
  await cluster.start(["a", "b", "c"]);
  await eventually(cluster.isHealthy);
  return Object.assign(Object.create(cluster.nodes.a), { stop: () => cluster.stop() });
});
