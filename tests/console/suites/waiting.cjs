// Every reason for waiting, in a list and on the queue's page.

const assert = require("node:assert/strict");
const { execFileSync } = require("node:child_process");
const { closeSync, openSync, readFileSync, readdirSync, renameSync, rmSync, writeFileSync } = require("node:fs");
const { it } = require("node:test");
const { Broker, scratch } = require("../broker.cjs");
const { suite } = require("../rig.cjs");

/** amqplib has no method for `channel.flow`, and knows it and its answer by these numbers. */
const [FLOW, FLOW_OK] = [(20 << 16) + 20, (20 << 16) + 21];

const folder = scratch();

suite("says why messages wait", (rig) => {
  const hold = (channel, queue) => channel.consume(queue, () => {});
  const restart = () => rig.broker.stop("SIGTERM").then(() => rig.broker.start());

  /** The file that holds the backlog of `readSlowly`, and what it had in it. */
  let [segment, contents] = [];

  /** Leaves a backlog on disk, and gives it a consumer while a pipe stands in for its file. Opening that waits, like a slow disk. */
  async function readSlowly(name) {
    const channel = await rig.fill(name, 0);
    // The end of the log stays in memory, so the backlog must be longer than that.
    for (let at = 0; at < 20; at++) channel.sendToQueue(name, Buffer.alloc(500_000), { persistent: true, messageId: "on disk" });
    await channel.waitForConfirms();
    await restart();
    const segments = readdirSync(folder).filter((file) => file.endsWith(".log")).map((file) => `${folder}/${file}`);
    [segment, contents] = segments.map((file) => [file, readFileSync(file)]).find(([, bytes]) => bytes.includes("on disk"));
    rmSync(segment);
    execFileSync("mkfifo", [segment]);
    await hold(await (await rig.connect()).createChannel(), name);
  }

  /** Lets the pipe open, and puts the file back with a message damaged. */
  function readDamaged() {
    contents[contents.indexOf("on disk")] ^= 1;
    writeFileSync(`${segment}.new`, contents);
    const pipe = openSync(segment, "r+");
    renameSync(`${segment}.new`, segment);
    closeSync(pipe);
  }

  async function expect(queue, words, sentence) {
    await rig.open("queues");
    await rig.sees(`tr:has(a:text-is("${queue}")) .state`, words);
    await rig.open("queues", "/", queue);
    await rig.sees("#why", sentence);
  }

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
    alarm: ["Alarm", "New messages wait with their publishers", async (name) => {
      await rig.fill(name, 0);
      await rig.broker.stop();
      await rig.broker.start("--free-disk-limit", "1000000GiB");
    }],
  };

  for (const [reason, [words, sentence, cause]] of Object.entries(REASONS)) {
    it(reason, async () => {
      await cause(reason);
      await expect(reason, words, sentence);
    });
  }

  it("lets an operator log in during an alarm of the disk", async () => {
    await rig.become("guest", "guest");
    await rig.open("overview");
    await rig.sees(".notice.bad", "Publishers are held");
  });

  it("flowing, which is a warning once nothing has moved for a while", async () => {
    await restart();
    await readSlowly("cold");
    await expect("cold", "Flowing", "on their way");
    await rig.sees(".card > header", "Still reading");
    await rig.sees("main[data-state=live] #why .warn", "A consumer has room, but nothing was delivered");
  });

  it("stopped, with no figures", async () => {
    await rig.open("queues");
    // The last page's peek still waits for the file.
    await rig.page.reload();
    readDamaged();
    await rig.sees("tr:has(a:text-is('cold')) [data-title=Ready]", "–");
    await expect("cold", "Stopped", "The queue has stopped");
    assert.deepEqual(await rig.buttons("main"), ["Delete"]);
    await rig.press("Delete");
    await rig.sees("dialog", "How many messages that is cannot be told");
  });

}, () => new Broker(["--data-dir", folder]).start());
