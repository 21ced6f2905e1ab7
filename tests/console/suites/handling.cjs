// The console stays out of the way: in lists, on a phone, by keyboard, and for a user with few rights.

const assert = require("node:assert/strict");
const { it } = require("node:test");
const { DESKTOP, eventually, suite } = require("../rig.cjs");

suite("is easy to handle", (rig) => {
  const { answer, api, buttons, open, press, sees } = rig;

  it("finds a connection by its client's name or user, lists its consumers, and closes it with a reason", async () => {
    await rig.addUser("bo", "management, policymaker, monitoring, impersonator");
    await rig.fill("jobs", 3);
    const connection = await rig.connect({ clientProperties: { connection_name: "Billing worker" } }, rig.broker.amqp.replace("//", "//bo:sesame@"));
    await (await connection.createChannel()).consume("jobs", () => {}, { consumerTag: "biller" });
    await open("connections");
    for (const [filter, found] of [["billing", "1 of 2"], ["nobody", "0 of 2"], ["bo", "1 of 2"]]) {
      await rig.page.getByRole("searchbox").fill(filter);
      await sees(".card > header", found);
    }
    await rig.page.locator("td a").click();
    await sees("tr", /biller.*3, no limit.*jobs/);
    const closed = new Promise((resolve) => connection.once("close", resolve));
    await press("Close");
    await answer({ reason: "Déploiement → v2" });
    assert.match((await closed).message, /320.*Déploiement → v2/);
  });

  it("shows the spaces at the ends of a name", async () => {
    await rig.fill(" jobs\u00a0 ", 0);
    await open("queues");
    await rig.page.getByRole("link", { name: "␣jobs\\u{a0}␣" }).click();
    await sees("h1", "␣jobs\\u{a0}␣");
    await sees("#why", "Nothing is waiting.");
  });

  it("keeps the focus after a dialogue, even one that takes its button away", async () => {
    const focus = () => rig.page.evaluate(() => `${document.activeElement.localName} ${document.activeElement.textContent}`);
    await open("vhosts");
    await press("New virtual host");
    await answer({ name: "shop" });
    await rig.page.locator("aside option", { hasText: "shop" }).waitFor({ state: "attached" });
    assert.equal(await focus(), "button New virtual host");
    await api("PUT", "users/gone", { tags: "" });
    await open("users");
    await press("Delete", "gone");
    await answer();
    await eventually(async () => /^section (?!.*gone).*guest/.test(await focus()));
  });

  it("fits every page on a phone, in the dark", async () => {
    const background = () => rig.page.evaluate(() => getComputedStyle(document.body).backgroundColor);
    const light = await background();
    await press("Light or dark");
    assert.notEqual(await background(), light);
    await api("PUT", "policies/%2F/cap", { pattern: "^j", definition: { "max-length": 1000, "dead-letter-exchange": "amq.fanout" } });
    await rig.fill("fair", 1200, { "x-fair-header": "tenant" }, () => ({ headers: { tenant: "acme" } }));
    await rig.page.setViewportSize({ width: 390, height: 844 });
    const [{ name }] = await api("GET", "connections");
    const lists = await rig.page.locator("nav a").evaluateAll((links) => links.map((link) => [link.hash.slice(2)]));
    for (const parts of [...lists, ["queues", "/", "fair"], ["exchanges", "/", "amq.default"], ["connections", name]]) {
      await open(...parts);
      await sees("main[data-state=live]", parts[2] === "fair" ? "100%" : "");
      const misfits = await rig.page.evaluate(() => [...document.querySelectorAll("main :is(td, dd, button, .badge)")].filter((node) => {
        const { right, width, height } = node.getBoundingClientRect();
        const isCutOrHidden = node.matches("td") && node.textContent && (!width || node.scrollWidth > node.clientWidth);
        return isCutOrHidden || right > innerWidth || (node.matches(".badge") && height > Math.max(width, 25));
      }).map((node) => node.textContent));
      assert.deepEqual([await rig.page.evaluate(() => document.documentElement.scrollWidth), misfits], [390, []], `${parts}`);
    }
  });

  it("scrolls the menu to Log out on a phone that lies on its side", async () => {
    await rig.page.setViewportSize({ width: 844, height: 390 });
    await rig.page.mouse.move(100, 200);
    await rig.page.mouse.wheel(0, 1000);
    await eventually(() => rig.page.getByLabel("Log out").evaluate((button) => button.getBoundingClientRect().bottom <= innerHeight));
    assert(await rig.page.locator(".side > div").evaluate((menu) => menu.scrollTop > 0));
    await rig.page.setViewportSize(DESKTOP);
  });

  it("pages, sorts and filters a long list, and Back returns to it as it was", async () => {
    await api("POST", "definitions/shop", { queues: Array.from({ length: 1000 }, (_, at) => ({ name: `tenant.${String(at).padStart(3, "0")}` })) });
    await api("POST", "exchanges/shop/amq.default/publish", { routing_key: "tenant.777", payload: "" });
    await rig.page.locator("aside select").selectOption("shop");
    await open("queues");
    await sees(".pager", "1–50 of 1,000");
    assert.equal(await rig.page.locator("tbody tr").count(), 50);
    await press("Next");
    await sees("tbody tr:first-child", "tenant.050");
    await press("Ready");
    await rig.page.keyboard.press("/");
    await rig.page.keyboard.type("t.77");
    await sees(".card > header", "10 of 1,000");
    await rig.page.getByRole("link", { name: "tenant.770" }).click();
    await sees("h1", "tenant.770");
    await rig.page.goBack();
    await sees(".card > header", "10 of 1,000");
    await sees("tbody tr:first-child", "tenant.777");
    await sees("th[aria-sort=descending]", "Ready");
    assert.equal(await rig.page.getByRole("searchbox").inputValue(), "t.77");
  });

  it("offers only the buttons that a user may use", async () => {
    await rig.addUser("cy", "monitoring", ["", "", "^jobs$"]);
    await api("POST", "bindings/%2F/e/amq.topic/q/jobs", {});
    await rig.become("cy", "sesame");
    await rig.page.locator("aside select").selectOption("");
    const [{ name }] = await api("GET", "connections");
    const expected = [[["queues", "/", "jobs"], ["Purge", "Pause"]], [["queues", "shop", "tenant.777"], []], [["exchanges", "/", "amq.topic"], []],
      [["queues"], []], [["exchanges"], []], [["policies"], []], [["overview"], []], [["connections", name], []]];
    for (const [parts, offered] of expected) {
      await open(...parts);
      await sees("main[data-state=live]", "");
      assert.deepEqual([...(await buttons(".heading")), ...(await buttons("td")), ...(await buttons(".card > header >"))], offered, `${parts}`);
    }
  });
});
