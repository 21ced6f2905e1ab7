// Every figure is true, or is marked as stale.

const assert = require("node:assert/strict");
const { it } = require("node:test");
const { eventually, suite } = require("../rig.cjs");

suite("does not mislead", (rig) => {
  const { answer, api, figure, open, press, sees, send } = rig;

  /** Runs `step` ten times a second until the test `t` ends. */
  function repeat(t, step) {
    const timer = setInterval(step, 100);
    t.after(() => clearInterval(timer));
  }

  it("does not call a queue draining while its consumer requeues all", async (t) => {
    const [channel, held] = [await rig.fill("looping", 500), []];
    await channel.prefetch(5);
    await channel.consume("looping", (message) => held.push(message));
    repeat(t, () => held.splice(0).forEach((message) => channel.nack(message)));
    await open("queues", "/", "looping");
    await figure("Empty in", "not draining", "small");
    await sees("#why .warn", "Messages are being redelivered, and none is acked.");
  });

  it("does not call a queue growing while its length limit holds it", async (t) => {
    const channel = await rig.fill("capped", 50, { "x-max-length": 50 });
    repeat(t, () => channel.sendToQueue("capped", Buffer.from("more")));
    await open("queues", "/", "capped");
    await figure("In", "[1-9].*");
    await figure("Empty in", "not draining", "small");
  });

  it("sees a queue fall as its messages expire", async () => {
    await rig.fill("fading", 1000, {}, (at) => ({ expiration: at * 200 }));
    await open("queues", "/", "fading");
    await figure("Empty in", "falling by .*", "small");
  });

  it("warns of a consumer that holds 5,000 messages and acks none", async () => {
    await (await rig.fill("hoarded", 5000)).consume("hoarded", () => {});
    await open("queues", "/", "hoarded");
    await sees("#why .warn", "Consumers hold 5,000 messages, and have acked none");
    await open("queues");
    await sees("tr:has-text('hoarded') .state.warn", "No acks");
  });

  it("warns of a consumer that acks none beside one that works", async (t) => {
    const channel = await rig.fill("hoarded", 0);
    await channel.consume("hoarded", (message) => channel.ack(message), { consumerTag: "worker" });
    repeat(t, () => channel.sendToQueue("hoarded", Buffer.from("")));
    await sees("tr:has-text('hoarded') .state.warn", "Few acks");
    await open("queues", "/", "hoarded");
    await sees("tr:has-text('amq.ctag') .state.warn", "No acks");
    await sees("tr:has-text('worker') .state.good", "Has room");
  });

  it("does not say that a consumer keeps up while it rejects all", async (t) => {
    const channel = await rig.fill("poisoned", 0);
    await channel.consume("poisoned", (message) => channel.reject(message, false));
    repeat(t, () => channel.sendToQueue("poisoned", Buffer.from("")));
    await open("queues", "/", "poisoned");
    await sees("#why .warn", "Messages are being rejected");
  });

  it("shows no rate until it has measured one", async (t) => {
    const channel = await (await rig.connect({ clientProperties: { connection_name: "busy" } })).createChannel();
    await channel.assertExchange("busy", "fanout");
    await channel.bindQueue((await channel.assertQueue("busy")).queue, "busy", "");
    repeat(t, () => channel.publish("busy", "", Buffer.from("")));
    await eventually(async () => (await channel.checkQueue("busy")).messageCount);
    const tile = (label) => `//div[dt="${label}"]//strong`;
    const cell = (title) => `//tr[.//a="busy"]/td[@data-title="${title}"]`;
    for (const [address, place] of [["queues", cell("In/s")], ["exchanges", cell("Published/s")], ["connections", cell("From client")],
      ["overview", tile("In")], ["queues/%2F/busy", tile("In")], ["exchanges/%2F/busy", tile("Published")]]) {
      // What the first answer puts there, which an observer sees before anything can replace it.
      const first = await rig.page.evaluate(([address, place]) => new Promise((resolve) => {
        const text = () => document.evaluate(place, document, null, XPathResult.STRING_TYPE).stringValue;
        const observer = new MutationObserver(() => text() && resolve(text(), observer.disconnect()));
        observer.observe(document.body, { subtree: true, childList: true });
        location.hash = `#/${address}`;
      }), [address, place]);
      assert.equal(first, "–", address);
      await sees(`xpath=${place}`, /^[1-9]/);
    }
  });

  it("opens a chart with the broker's history", async () => {
    const samples = async () => (await api("GET", "queues/%2F/capped?lengths_age=60&lengths_incr=5")).messages_details.samples;
    await eventually(async () => (await samples())[2].sample);
    await open("queues", "/", "capped");
    // The page's own samples are cut off, so any line is the broker's.
    const isLong = () => document.querySelector(".series-ready .line")?.getBBox().width > 0;
    await rig.page.route(/queues\/%2F\/capped$/, (route) => route.abort());
    await rig.page.reload();
    await eventually(() => rig.page.evaluate(isLong));
    await rig.page.unrouteAll();
    await press("1 hour");
    await sees(".chart text", "1 h ago");
  });

  for (const [cause, cut, mend] of [
    ["the broker is suspended", () => rig.broker.child.kill("SIGSTOP"), () => rig.broker.child.kill("SIGCONT")],
    ["the network is cut", () => rig.page.context().setOffline(true), () => rig.page.context().setOffline(false)],
  ]) {
    it(`marks the figures as stale while ${cause}, and leaves a gap in the chart`, async (t) => {
      const runs = async () => (await rig.page.locator(".series-ready .line").getAttribute("d")).split("M").length;
      await sees("main[data-state=live]", "capped");
      const before = await runs();
      t.after(mend);
      await cut();
      await sees("main[data-state=stale] .problem", /The broker does not answer\. These figures are stale: they are from \d/);
      assert.notEqual(await rig.page.locator("main > :has(.tiles)").evaluate((figures) => getComputedStyle(figures).opacity), "1");
      await mend();
      await eventually(async () => (await runs()) > before);
      await sees("main[data-state=live]", "capped");
    });
  }

  it("keeps every digit of a header", async () => {
    await rig.fill("digits", 0);
    await open("queues", "/", "digits");
    await press("Publish");
    await answer({ headers: "id = 1234567890123456789\nversion = 1.10\nlist = [9007199254740993, 2.5]" });
    await rig.page.locator("summary").click();
    for (const digits of [/^1234567890123456789$/, /^1\.10$/, "[9007199254740993,2.5]"]) await sees("details dd", digits);
    assert.equal(typeof (await api("POST", "queues/%2F/digits/peek"))[0].properties.headers.id, "number");
  });

  it("follows a message that expires and a queue that is deleted", async () => {
    const channel = await rig.fill("brief", 1);
    await open("queues", "/", "brief");
    await sees("summary", "job 0");
    channel.sendToQueue("brief", Buffer.from("short-lived"), { expiration: 3000 });
    await channel.get("brief", { noAck: true });
    await sees(".empty", "No message is ready.");

    await channel.deleteQueue("brief");
    await sees(".problem", "The queue brief in / no longer exists.");
    assert.deepEqual(await rig.buttons("main"), []);
  });

  it("follows an exchange that is deleted and a connection that closes", async () => {
    const connection = await rig.connect({ clientProperties: { connection_name: "passing" } });
    const channel = await connection.createChannel();
    await channel.assertExchange("passing", "direct");
    const [{ name }] = await api("GET", "connections?search=passing");
    for (const [parts, end] of [[["exchanges", "/", "passing"], () => channel.deleteExchange("passing")], [["connections", name], () => connection.close()]]) {
      await open(...parts);
      await sees("main[data-state=live]", "passing");
      await end();
      await sees(".problem", "no longer exists.");
      assert.deepEqual(await rig.buttons("main"), []);
    }
  });

  it("warns of an argument that has no effect, and has fields for the usual ones", async () => {
    await open("queues");
    await press("New queue");
    await send({ name: "typo", "max-length": "10", others: "x-message-tll = 5000" });
    await sees(".review", "'x-message-tll' is unknown and has no effect; the nearest is 'x-message-ttl'.");
    await assert.rejects(api("GET", "queues/%2F/typo"));
    await answer();
    await sees("#why .warn", "'x-message-tll' is unknown");
    await sees("dd", "5000 has no effect");
    assert.equal((await api("GET", "queues/%2F/typo")).limits["max-length"], 10);
  });

  it("says what became of a published message in each queue", async () => {
    await rig.fill("full", 1, { "x-max-length": 1, "x-overflow": "reject-publish" });
    const channel = await rig.fill("once", 0, { "x-message-deduplication": true });
    for (const queue of ["full", "once"]) await channel.bindQueue(queue, "amq.fanout", "");
    const message = { headers: "x-deduplication-header = a" };
    await open("exchanges", "/", "amq.fanout");
    await press("Publish");
    await answer(message);
    await sees("dialog", /1 of 2 queues took the message.*Taken by once\..*Refused, as the queue is full, by full\./);
    await press("Close");
    await press("Publish");
    await rig.isRefused(message, "Dropped as a duplicate by once.");
  });

  it("counts messages that wait for a retry", async () => {
    const channel = await rig.fill("retried", 200, { "x-delayed-retry-min": 600_000 });
    await channel.consume("retried", (message) => channel.nack(message));
    await open("queues", "/", "retried");
    await figure("Delayed", 200);
    await open("queues");
    await sees("tr:has-text('retried') [data-title=Delayed]", /^200$/);
    await open("overview");
    await figure("Delayed", 200);
  });

  it("counts what an exchange gets from another", async () => {
    const channel = await rig.fill("fed", 0);
    await channel.bindExchange("amq.direct", "amq.topic", "#");
    await channel.bindQueue("fed", "amq.direct", "a");
    for (const key of "aaabbaa") channel.publish("amq.topic", key, Buffer.from(""));
    await open("exchanges", "/", "amq.direct");
    await figure("Forwarded in", "7 so far", "small");
    await figure("Routed", "5 so far", "small");
  });
});
