// Every reason for waiting, in a list and on the queue's page.

const { it } = require("node:test");
const { Broker, scratch } = require("../broker.cjs");
const { suite } = require("../rig.cjs");

/** amqplib has no method for `channel.flow`, and knows it and its answer by these numbers. */
const [FLOW, FLOW_OK] = [(20 << 16) + 20, (20 << 16) + 21];

suite("says why messages wait", (rig) => {
  const hold = (channel, queue) => channel.consume(queue, () => {});

  /** For a reason that lasts only a moment, or takes a fault in the broker, the answer is edited on its way. */
  const pretend = (reason, text) => async () => {
    await rig.fill(reason, 1);
    const edit = (queue) => (queue.name === reason ? { ...queue, waiting: { reason, text } } : queue);
    await rig.page.route(/api\/queues(\?|\/%2F\/\w+$)/, async (route) => {
      const answer = await (await route.fetch()).json();
      await route.fulfill({ json: answer.items ? { ...answer, items: answer.items.map(edit) } : edit(answer) });
    });
  };

  /** By reason: the few words of a list, a part of the sentence, and what brings it about in a queue of that name. */
  const REASONS = {
    none: ["Nothing waiting", "Nothing is waiting.", (name) => rig.fill(name, 0)],
    no_consumer: ["No consumer", "because the queue has no consumer", (name) => rig.fill(name, 2)],
    prefetch: ["At prefetch", "is at its prefetch limit", async (name) => {
      const channel = await rig.fill(name, 2);
      await channel.prefetch(1);
      await hold(channel, name);
    }],
    slow: ["Slow consumer", "is reading too slowly", async (name) => {
      const [reader, writer] = [await rig.fill(name, 0), await rig.fill(name, 0)];
      await hold(reader, name);
      reader.connection.stream.removeAllListeners("readable").pause();
      for (let at = 0; at < 40; at++) writer.sendToQueue(name, Buffer.alloc(500_000));
    }],
    paused: ["Channel paused", "has paused its channel", async (name) => {
      const channel = await rig.fill(name, 0);
      await hold(channel, name);
      await channel.rpc(FLOW, { active: false }, FLOW_OK);
      channel.sendToQueue(name, Buffer.from(""));
    }],
    key: ["Key in flight", "the same key is still in flight", async (name) =>
      hold(await rig.fill(name, 2, { "x-group-header": "user" }, () => ({ headers: { user: "ana" } })), name)],
    delay: ["Delayed", "waiting for a delay to end", async (name) => {
      const channel = await rig.fill(name, 1, { "x-delayed-retry-min": 600_000 });
      channel.nack(await channel.get(name));
    }],
    held: ["Paused", "because the queue is paused", async (name) => {
      await rig.fill(name, 2);
      await rig.api("PUT", `queues/%2F/${name}/pause`);
    }],
    rate: ["At its rate", "at most 1 a second", async (name) =>
      (await rig.fill(name, 500, { "x-max-delivery-rate": 1 })).consume(name, () => {}, { noAck: true })],
    flowing: ["Flowing", "on their way", pretend("flowing", "Messages are on their way to a consumer that has room.")],
    stopped: ["Stopped", "has stopped", pretend("stopped", "The queue has stopped: a fault.")],
    alarm: ["Alarm", "New messages wait with their publishers", async (name) => {
      await rig.fill(name, 0);
      await rig.broker.stop();
      await rig.broker.start("--free-disk-limit", "1000000GiB");
    }],
  };

  for (const [reason, [words, sentence, cause]] of Object.entries(REASONS)) {
    it(reason, async () => {
      await cause(reason);
      await rig.open("queues");
      await rig.sees(`tr:has(a:text-is("${reason}")) .state`, words);
      await rig.open("queues", "/", reason);
      await rig.sees("#why", sentence);
      await rig.page.unrouteAll({ behavior: "wait" });
    });
  }

  it("lets an operator log in during an alarm of the disk", async () => {
    await rig.become("guest", "guest");
    await rig.open("overview");
    await rig.sees(".notice.bad", "Publishers are held");
  });
}, () => new Broker(["--data-dir", scratch()]).start());
