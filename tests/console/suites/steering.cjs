// On call: finding, removing and redriving messages, and steering a queue.

const assert = require("node:assert/strict");
const { it } = require("node:test");
const { eventually, suite } = require("../rig.cjs");

suite("acts on messages", (rig) => {
  const { answer, api, figure, open, press, sees, send } = rig;
  const held = async (queue) => (await api("GET", `queues/%2F/${queue}`)).messages;

  async function find(values) {
    for (const [name, value] of Object.entries(values)) {
      const field = rig.page.locator(`#finder [name=${name}]`);
      await (["states", "field"].includes(name) ? field.selectOption(value) : field.fill(value));
    }
    await press("Find");
  }

  it("groups dead letters by reason, in words, and redrives one group", async () => {
    await rig.fill("failed", 0);
    const options = { "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "failed" };
    const channel = await rig.fill("jobs", 30, options, (at) => ({ headers: { customer: at % 3 } }));
    for (let left = 30; left > 0; left--) channel.reject(await channel.get("jobs"), false);
    await rig.fill("brief", 12, { ...options, "x-message-ttl": 0 });
    await eventually(async () => (await held("failed")) === 42);
    await open("queues", "/", "failed");
    await sees("summary", "Rejected by a consumer in jobs");
    await sees("tr", /Rejected by a consumer.*71%.*30/);

    await api("DELETE", "queues/%2F/brief");
    await press("Redrive…", "Expired");
    await sees(".review", /Of 12 matching messages, 0 would go back.*These would stay.*12 messages: .*brief/);
    await send({ to: "jobs" });
    await sees(".review", "12 would go to jobs");
    assert.equal(await held("jobs"), 0);
    await answer();
    assert.deepEqual([await held("jobs"), await held("failed")], [12, 30]);
    await sees("tr", /Rejected by a consumer.*100%.*30/);
  });

  it("finds by several conditions, and removes only what matches, after counting it", async () => {
    await find({ field: "headers.", header: "customer", value: "1" });
    await sees("#finder", "10 of 30 messages matched");
    await find({ field: "body_contains", value: "job 1" });
    await sees("#finder", "5 of 30 messages matched");
    await rig.page.locator("#finder").getByRole("button", { name: "Remove…" }).click();
    await sees("dialog", /Remove from failed in \/\?.*Header customer: 1.*Body contains: job 1.*This loses 5 of 30 messages/);
    assert.equal(await held("failed"), 30);
    await answer();
    await sees("#finder", "0 of 25 messages matched");

    await rig.page.locator(".chip", { hasText: "Body contains" }).click();
    await sees("#finder", "5 of 25 messages matched");
    await rig.page.locator("#finder").getByRole("button", { name: "Redrive…" }).click();
    await sees(".review", "5 would go back to where they died");
    await answer();
    assert.deepEqual([await held("jobs"), await held("failed")], [17, 20]);
  });

  it("shows and removes the delayed messages of a queue and of an exchange", async () => {
    const channel = await rig.fill("later", 6, {}, (at) => ({ headers: at < 4 ? { "x-deliver-at": Date.now() + 3_600_000 } : {} }));
    await open("queues", "/", "later");
    await find({ states: "delayed" });
    await sees("#finder summary", /job 3.*Delayed/);
    await sees("#finder", "4 of 4 messages matched");

    await channel.assertExchange("timer", "x-delayed-message", { arguments: { "x-delayed-type": "fanout" } });
    for (const type of ["mistake", "mistake", "meant"]) channel.publish("timer", "", Buffer.from(""), { type, headers: { "x-delay": 3_600_000 } });
    await channel.waitForConfirms();
    await open("exchanges", "/", "timer");
    await figure("Delayed", 3);
    await find({ field: "type", value: "mistake" });
    await press("Remove…");
    await sees("dialog button", "Remove 2 messages");
    await answer();
    await figure("Delayed", 1);
  });

  it("says who holds a stuck key", async () => {
    const channel = await rig.fill("ordered", 3, { "x-group-header": "user" }, () => ({ headers: { user: "ana" } }));
    await channel.consume("ordered", () => {}, { consumerTag: "stuck" });
    await open("queues", "/", "ordered");
    await press("Who holds the keys?");
    await sees("#finder summary", /job 0.*The key ana is held by the consumer stuck, on guest at 127/);
    assert.deepEqual(await rig.buttons("#finder > header"), []);
  });

  it("shows the largest tenants, and counts by any field", async () => {
    const tenantOf = (at) => (at < 80 ? "acme" : `small ${at}`);
    await rig.fill("shared", 100, { "x-fair-header": "tenant" }, (at) => ({ type: at % 4 ? "order" : "refund", headers: { tenant: tenantOf(at) } }));
    await open("queues", "/", "shared");
    await sees(".card:has(h2:text-is('Largest tenants')) tbody", /^acme80%80.*All others11%11$/);
    await press("Show", "acme");
    await sees("#finder", /80 of 100 messages matched.*These are the first 20/);
    await rig.page.locator("#finder [name=field]").selectOption("type");
    await press("Count by it");
    await sees("#finder tbody", /^order75%60.*refund25%20/);
  });

  it("pauses a queue, and resumes it under its rate", async () => {
    await open("queues");
    await press("New queue");
    await answer({ name: "paced", "max-delivery-rate": "0.5" });
    await press("Pause");
    await answer();
    const channel = await rig.fill("paced", 500, { "x-max-delivery-rate": 0.5 });
    await channel.consume("paced", () => {}, { noAck: true });
    await sees("#why", "500 messages are waiting because the queue is paused.");
    await figure("Oldest ready", "\\d+ s");
    await press("Resume");
    await sees("#why", "the queue delivers at most 0.5 a second");
    await figure("Delivered", "at most 0.5/s", "small");
  });

  it("offers no redrive to a user who may not publish", async () => {
    await rig.addUser("reader", "management", ["", "", ".*"]);
    await rig.become("reader", "sesame");
    await open("queues", "/", "failed");
    await sees("tr", "Rejected by a consumer");
    assert.deepEqual(await rig.buttons("td"), ["Show", "Remove…"]);
  });
});
