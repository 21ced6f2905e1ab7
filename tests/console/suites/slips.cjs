// No single slip destroys anything.

const assert = require("node:assert/strict");
const { readFile } = require("node:fs/promises");
const { it } = require("node:test");
const { suite, upload } = require("../rig.cjs");

suite("forgives a slip", (rig) => {
  const { answer, api, isRefused, open, press, sees, send } = rig;
  const held = async (queue) => (await api("GET", `queues/%2F/${queue}`)).messages;

  it("shows what a policy will reach and drop before it is saved or deleted", async () => {
    await rig.fill("orders", 300);
    await rig.fill("logs", 20);
    await open("policies");
    await press("New policy");
    await send({ name: "cap", "max-length": "10" });
    await sees(".review", /This drops 300 messages.*It reaches 2 queues.*orders drops 290 of 300 messages.*logs drops 10 of 20/);
    await sees("dialog button.danger", "Save and drop 300 messages");
    await send({ pattern: "^logs" });
    await sees(".review", /This drops 10 messages.*It reaches 1 queue/);
    assert.equal(await held("logs"), 20);
    await answer();
    assert.deepEqual([await held("orders"), await held("logs")], [300, 10]);

    await api("PUT", "policies/%2F/lower", { pattern: "^logs", priority: -1, definition: { "max-length": 4 } });
    await press("Delete", "cap");
    await sees("dialog", "logs drops 6 of 10 messages; will follow lower");
    await press("Cancel");
  });

  it("has a not-found page for a bad address", async () => {
    for (const address of ["queues/%2F", "queues//contents", "queues/%2F/orders/contents", "queues/%2F/%", "queues/%2F/..", "exchanges/%2F", "users/guest", "nothing"]) {
      await open("policies");
      await sees("h1", "Policies");
      await rig.page.evaluate((address) => (location.hash = `#/${address}`), address);
      await sees("h1", "Not found");
      assert.deepEqual(await rig.buttons("main"), [], address);
    }
    await open("queues", "/", "none");
    await sees(".problem", "The queue none in / does not exist.");
  });

  it("names the count and the vhost before a delete or a purge, and cannot cancel one that is under way", async () => {
    await open("queues", "/", "orders");
    await press("Delete");
    await sees("dialog", /Delete orders in \/\?This loses 300 messages/);
    await press("Cancel");

    let release;
    const released = new Promise((resolve) => (release = resolve));
    await rig.page.route(/contents$/, (route) => released.then(() => route.continue()), { times: 1 });
    await press("Purge");
    await sees("dialog", /Purge orders in \/\?This loses 300 waiting messages\./);
    await send();
    await sees("dialog button:disabled", "Cancel");
    for (let presses = 0; presses < 3; presses++) await rig.page.keyboard.press("Escape");
    await sees("dialog[open]", "Working…");
    release();
    await rig.page.locator("dialog").waitFor({ state: "detached" });
    assert.equal(await held("orders"), 0);
  });

  it("counts the bindings that go with an exchange, in both directions", async () => {
    await api("PUT", "exchanges/%2F/hub", { type: "direct" });
    await open("exchanges", "/", "hub");
    await press("Delete");
    await sees("dialog", "It has no bindings.");
    await press("Cancel");

    for (const key of ["a", "b"]) await api("POST", "bindings/%2F/e/hub/q/orders", { routing_key: key });
    await api("POST", "bindings/%2F/e/amq.topic/e/hub", { routing_key: "#" });
    await press("Delete");
    await sees("dialog", "This loses 2 bindings from it and 1 binding to it.");
    await answer();
    assert.deepEqual(await api("GET", "exchanges/%2F/amq.topic/bindings/source"), []);
  });

  it("exports the whole broker and imports into the file's vhosts, whichever is picked", async () => {
    await api("PUT", "vhosts/shop", {});
    await rig.page.reload();
    await rig.page.locator("aside select").selectOption("shop");
    await open("overview");
    await press("Export definitions");
    await sees("dialog", "it is not a backup");
    const [download] = await Promise.all([rig.page.waitForEvent("download"), answer()]);
    const { users, vhosts } = JSON.parse(await readFile(await download.path()));
    assert.deepEqual([users.length, vhosts.length], [1, 2]);

    await press("Import definitions");
    await send({ file: upload({ queues: [{ vhost: "/", name: "imported" }] }) });
    await sees(".review", "This is a dry run. Of 1 definition, 1 would be added or changed.");
    await assert.rejects(api("GET", "queues/%2F/imported"));
    await answer();
    await press("Close");
    assert.deepEqual([await held("imported"), await api("GET", "queues/shop")], [0, []]);
    await rig.page.locator("aside select").selectOption("");
  });

  it("refuses to grant over a permission that exists, and says that Read can purge", async () => {
    await rig.addUser("ana", "management", ["", "", "^ana"]);
    await open("users");
    await press("Grant");
    await sees("dialog small", "browse and purge");
    await isRefused({ user: "ana" }, "has a permission in / already");
    assert.equal((await api("GET", "permissions/%2F/ana")).read, "^ana");
  });

  it("does not save a form whose subject has changed or gone", async () => {
    await press("Edit", /^ana.*\^ana/);
    await api("PUT", "permissions/%2F/ana", { configure: "", write: "", read: "" });
    await isRefused({}, "This was changed after the form was opened");
    await press("Edit", /^anamanagement/);
    await api("DELETE", "users/ana");
    await isRefused({}, "This was deleted after the form was opened");
    await assert.rejects(api("GET", "users/ana"));
  });

  it("has a box for each tag, and keeps the only administrator", async () => {
    await press("Edit", /^guestadministrator/);
    await rig.page.getByLabel(/^monitoring/).check();
    await answer();
    assert.deepEqual((await api("GET", "users/guest")).tags, ["monitoring", "administrator"]);
    await press("Edit", /^guestmonitoring/);
    await rig.page.getByLabel(/^administrator/).uncheck();
    await send();
    await sees(".review", "You will no longer be an administrator");
    await isRefused({}, "is the last administrator");
  });

  it("imports an export of RabbitMQ after a dry run, and shows the report though that ends the session", async () => {
    const definitions = JSON.parse(await readFile(`${__dirname}/../../management/rabbitmq-4.2.5.json`));
    definitions.exchanges.push({ vhost: "/", name: "dice", type: "x-random" });
    await open("overview");
    await press("Import definitions");
    await send({ file: upload(definitions) });
    await sees(".review", "User 'guest': the password becomes the one in the file.");
    await answer();
    await rig.page.waitForFunction(() => localStorage.getItem("leveret.token") === null);
    await sees("dialog.report", "Leveret has no exchanges of type 'x-random'");
    await press("Close");
    await sees(".login", "The session has ended: the password was changed.");
    await rig.logIn("guest", "guest");
    await sees("td", definitions.queues[0].name);
  });
});
