// The main flows.

const assert = require("node:assert/strict");
const { once } = require("node:events");
const { createServer } = require("node:http");
const { it } = require("node:test");
const { suite } = require("../rig.cjs");

suite("does the usual work", (rig) => {
  const { answer, api, figure, open, press, sees, send } = rig;

  async function tabTo(text) {
    for (let presses = 0; presses < 60; presses++) {
      await rig.page.keyboard.press("Tab");
      if (await rig.page.evaluate((text) => document.activeElement.textContent === text, text)) return;
    }
    assert.fail(`the Tab key never reaches “${text}”`);
  }

  it("says why a backlog waits, and follows it as it drains", async () => {
    const channel = await rig.fill("jobs", 120);
    await open("queues", "/", "jobs");
    await sees("#why", "120 messages are waiting because the queue has no consumer.");

    let isWorking = false;
    await channel.prefetch(10);
    await channel.consume("jobs", (message) => isWorking && channel.ack(message), { consumerTag: "worker" });
    await sees("#why", "110 messages are waiting because the only consumer is at its prefetch limit.");
    await sees("tr", /worker.*At prefetch.*10 of 10.*100%/);

    isWorking = true;
    channel.ackAll();
    await sees("#why .good", "Nothing is waiting.");
    await figure("Ready", 0);
    const heights = (await rig.page.locator(".series-ready .line").getAttribute("d")).split(/[ML]/).slice(1).map((point) => Number(point.split(" ")[1]));
    assert(heights.at(-1) > Math.min(...heights), "the line of ready messages has fallen");
  });

  it("shows names, bodies and headers as text", async () => {
    const [name, image] = ["<script>alert(1)</script>", "<img src=x onerror=alert(2)>"];
    const channel = await rig.fill(name, 0);
    channel.sendToQueue(name, Buffer.from(image), { messageId: "<script>", headers: { [image]: name, "x-death": [7, { reason: image, queue: name }] } });
    channel.sendToQueue(name, Buffer.from([0xff, 0]));
    await channel.waitForConfirms();

    await open("queues");
    await rig.page.getByRole("link", { name }).click();
    await sees("h1", name);
    await rig.page.locator("summary", { hasText: /^1<script>/ }).click();
    assert.equal(await rig.page.locator("details[open] pre").textContent(), image);
    await sees("details[open] dt", image);
    assert.equal(await rig.page.locator("details pre").last().textContent(), "ff 00 ");
    assert.equal(await rig.page.locator("main script, main img").count(), 0);
  });

  it("declares a durable queue and publishes to it by keyboard alone", async () => {
    const { keyboard } = rig.page;
    await open("queues");
    await sees("h1", "Queues");
    await tabTo("New queue");
    await keyboard.press("Enter");
    await keyboard.type("mail\n");
    await sees(".heading button", "Publish");
    await tabTo("Publish");
    await keyboard.press("Enter");
    await keyboard.type("hello");
    await tabTo("Publish");
    await keyboard.press("Enter");
    await sees("summary", "hello");
    assert.equal(await rig.page.evaluate(() => document.activeElement.textContent), "Publish");
    assert.equal((await api("GET", "queues/%2F/mail")).durable, true);
  });

  it("binds, unbinds, purges and deletes", async () => {
    await press("Bind");
    await answer({ source: "amq.topic", key: "mail.#" });
    await press("Unbind", /amq\.topic.*mail\.#/);
    await answer();
    assert.equal((await api("GET", "queues/%2F/mail/bindings")).length, 1);
    await press("Purge");
    await answer();
    await figure("Ready", 0);
    await press("Delete");
    await answer();
    await sees("h1", "Queues");
    await assert.rejects(api("GET", "queues/%2F/mail"), /Not Found/);
  });

  it("manages vhosts, users, permissions and policies", async () => {
    await open("vhosts");
    await press("New virtual host");
    await answer({ name: "shop", description: "Sales" });
    await rig.page.locator("aside select").selectOption("shop");
    await open("users");
    await press("New user");
    await rig.page.getByLabel(/^management/).check();
    await answer({ name: "ana", password: "pä:ss" });
    await press("Grant");
    await answer({ user: "ana", configure: "^ana" });
    await sees("tr", /ana.*shop.*\^ana/);
    await open("policies");
    await press("New policy");
    await send({ name: "cap", pattern: ".", "max-length": "5", others: "consumer-timeout = 9000" });
    await sees(".review", "It reaches no queue or exchange that exists now.");
    await answer();
    assert.deepEqual((await api("GET", "policies/shop/cap")).definition, { "max-length": 5, "consumer-timeout": 9000 });
  });

  it("lists who did what, the latest first", async () => {
    await open("events");
    await sees("tbody tr:first-child", /policy\.set.*cap.*in shop.*guest/);
    await rig.page.locator("main select").selectOption("permission");
    await sees("tbody tr:first-child", /permission\.created.*ana.*configure: \^ana/);
  });

  it("says when a queue's dead-letter exchange is missing", async () => {
    await api("PUT", "queues/%2F/orphan", { arguments: { "x-dead-letter-exchange": "gone" } });
    await open("queues", "/", "orphan");
    await sees("#why", "The dead-letter exchange does not exist");
  });

  it("says that a single broker has no cluster", async () => {
    await open("cluster");
    await sees("#why", "This broker runs alone.");
    assert.deepEqual(await rig.buttons("main"), []);
  });

  it("cannot be driven by another site's page, though the browser remembers a login", async () => {
    const { http } = rig.broker;
    const other = createServer((_, response) => response.setHeader("content-type", "text/html").end("<body>"));
    await once(other.listen(0, "127.0.0.1").unref(), "listening");
    const tab = await rig.page.context().browser().newPage();
    await tab.goto(`${http.replace("//", "//guest:guest@")}/api/whoami`);
    assert.equal((await tab.goto(`${http}/api/whoami`)).status(), 200);

    await tab.goto(`http://127.0.0.1:${other.address().port}`);
    const submit = (action) => document.body.appendChild(Object.assign(document.createElement("form"), { method: "post", action })).submit();
    const [response] = await Promise.all([tab.waitForResponse(/session$/), tab.evaluate(submit, `${http}/api/session`)]);
    assert.equal(response.status(), 403);
    await tab.close();
    other.close();
  });

  it("shows a user only what their tags allow, until they are deleted", async () => {
    await rig.become("ana", "pä:ss");
    assert.deepEqual(await rig.page.locator("nav a").allTextContents(), ["Overview", "Queues", "Exchanges", "Connections", "Policies"]);
    await open("users");
    await sees("main", "This page needs the tag administrator.");
    await open("queues");
    await sees(".empty", "There are no queues.");
    await api("DELETE", "users/ana");
    await sees(".login", "The session has ended: its user was deleted.");
  });
});
