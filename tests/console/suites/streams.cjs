// Streams, and the lag of their groups.

const assert = require("node:assert/strict");
const { it } = require("node:test");
const { Broker, scratch } = require("../broker.cjs");
const { suite } = require("../rig.cjs");

suite("shows streams", (rig) => {
  const { answer, api, figure, open, press, sees, send } = rig;

  it("declares one, and offers nothing that a stream refuses", async () => {
    await open("queues");
    await press("New stream");
    await answer({ name: "ledger", age: "7D" });
    await sees(".badge", "stream");
    await rig.fill("ledger", 50, { "x-queue-type": "stream", "x-max-age": "7D" });
    await figure("Kept", 50);
    await sees("summary", /^0ledgerjob 0/);
    await sees(".legend", "Kept");
    assert.deepEqual(await rig.buttons(".heading"), ["Delete", "Publish"]);
    assert.equal(await rig.page.locator("#finder").isVisible(), false);
  });

  it("shows a group's lag, warns once nobody reads for it, and forgets it", async () => {
    const channel = await (await rig.connect()).createChannel();
    await channel.prefetch(5);
    const ackFirst20 = (message) => message.properties.headers["x-stream-offset"] < 20 && channel.ack(message);
    await channel.consume("ledger", ackFirst20, { arguments: { "x-stream-group": "billing", "x-stream-offset": "first" } });
    await sees("tr", /^billing12030 messages$/);
    await figure("Most lag", 30);
    await sees("#why .warn", "The group billing is 30 messages behind, and has not moved");
    await channel.close();
    await sees("#why .warn", "The group billing is 30 messages behind, and has no consumer.");
    await open("queues");
    await sees("tr:has-text('ledger') .state.warn", "Group unread");
    await open("queues", "/", "ledger");
    await press("Forget");
    await sees("dialog", "Its place at offset 20 is lost.");
    await answer();
    assert.deepEqual((await api("GET", "queues/%2F/ledger")).stream.groups, []);
  });

  it("warns of a policy that shortens what a stream keeps", async () => {
    await open("policies");
    await press("New policy");
    await send({ name: "brief", others: "max-age = 1h" });
    await sees(".review", /This shortens the retention of 1 stream.*ledger keeps its 50 messages only for 1 h/);
    await sees("dialog button.danger", "Save");
  });
}, () => new Broker(["--data-dir", scratch()]).start());
