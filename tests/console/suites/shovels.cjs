// Shovels, both of whose ends are on the suite's own broker.

const assert = require("node:assert/strict");
const { it } = require("node:test");
const { suite } = require("../rig.cjs");

suite("runs shovels", (rig) => {
  const { answer, api, open, press, sees } = rig;

  it("makes one, and shows what it has moved", async () => {
    await rig.fill("old", 30);
    await open("shovels");
    await press("New shovel");
    await answer({ name: "move", src_name: "old", dest_name: "new", others: "src-prefetch-count = 5" });
    await sees("tr", /move.*Running.*old.*new/);
    await sees("[data-title=Moved]", /^30$/);
    assert.equal((await api("GET", "queues/%2F/new")).messages, 30);
  });

  it("says why one is down without showing its password, and keeps its other keys through an edit", async () => {
    await press("Edit", "move");
    await answer({ dest_uri: rig.broker.amqp.replace("//", "//guest:not-this-one@") });
    await sees("[data-title=State]", /Down.*(refused|password)/i);
    assert.doesNotMatch(await rig.page.locator("main").innerText(), /not-this-one/);
    assert.equal((await api("GET", "parameters/shovel/%2F/move")).value["src-prefetch-count"], 5);
  });

  it("restarts and deletes one", async () => {
    await press("Restart", "move");
    await answer();
    await press("Delete", "move");
    await sees("dialog", "Delete move in /?Messages stay in old.");
    await answer();
    await sees(".empty", "There are no shovels.");
  });
});
