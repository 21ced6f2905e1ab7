// amqplib: confirms, headers routing, priorities, nacks, cancel notices and channel errors.
"use strict";
const assert = require("node:assert/strict");
const { once } = require("node:events");
const amqp = require("amqplib");

/** Resolves with the next `count` deliveries, each of which is acked. */
function take(channel, queue, count) {
  const taken = [];
  return new Promise((resolve, reject) => {
    channel.consume(queue, (message) => {
      channel.ack(message);
      if (taken.push(message) === count) resolve(taken);
    }).catch(reject);
  });
}

const bodies = (messages) => messages.map((message) => message.content.toString());

const checks = {
  async confirmedMessagesArriveInOrder(channel) {
    const sent = Array.from({ length: 2000 }, (_, number) => String(number));
    await channel.assertQueue("numbers");
    sent.forEach((body) => channel.sendToQueue("numbers", Buffer.from(body), { persistent: true }));
    await channel.waitForConfirms();
    assert.equal((await channel.checkQueue("numbers")).messageCount, sent.length);
    await channel.prefetch(50);
    assert.deepEqual(bodies(await take(channel, "numbers", sent.length)), sent);
  },

  async headersRouteAndWhatMatchesNothingReturns(channel) {
    const { queue } = await channel.assertQueue("", { exclusive: true });
    await channel.bindQueue(queue, "amq.headers", "", { "x-match": "all", format: "pdf", pages: 3 });
    const headers = { format: "pdf", pages: 3, ratio: 1.5, raw: Buffer.from([0, 255]), nested: { list: [true] } };
    const returned = once(channel, "return");
    channel.publish("amq.headers", "", Buffer.from("zip"), { headers: { format: "zip" }, mandatory: true });
    channel.publish("amq.headers", "", Buffer.from("pdf"), { headers });
    assert.deepEqual(bodies(await returned), ["zip"]);
    assert.deepEqual((await take(channel, queue, 1))[0].properties.headers, headers);
  },

  async theUrgentGoFirstAndTheRejectedAreDeadLettered(channel) {
    await channel.assertQueue("dead");
    await channel.assertQueue("ranked", { maxPriority: 5, deadLetterExchange: "", deadLetterRoutingKey: "dead" });
    [1, 5, 3].forEach((priority) => channel.sendToQueue("ranked", Buffer.from(String(priority)), { priority }));
    await channel.waitForConfirms();
    channel.nack(await channel.get("ranked"), false, false);
    assert.deepEqual(bodies(await take(channel, "ranked", 2)), ["3", "1"]);
    const [letter] = await take(channel, "dead", 1);
    assert.equal(letter.properties.headers["x-first-death-reason"], "rejected");
  },

  async aConsumerHearsThatItsQueueIsDeleted(channel) {
    await channel.assertQueue("doomed");
    let hear;
    const heard = new Promise((resolve) => (hear = resolve));
    await channel.consume("doomed", hear);
    await channel.deleteQueue("doomed");
    assert.equal(await heard, null);
  },

  async aDifferentDeclarationClosesTheChannel(channel) {
    channel.on("error", () => {});
    await channel.assertQueue("settled");
    await assert.rejects(channel.assertQueue("settled", { durable: false }), /406.*inequivalent arg 'durable'/);
  },
};

async function main() {
  const connection = await amqp.connect(process.env.AMQP_URL);
  for (const check of Object.values(checks)) await check(await connection.createConfirmChannel());
  await connection.close();
}

// A promise that never settles must not look like success.
process.exitCode = 1;
main().then(() => (process.exitCode = 0));
