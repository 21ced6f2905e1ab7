// What an operator does in the console. The tests share one broker and one tab, and run in order.

const assert = require("node:assert/strict");
const { once } = require("node:events");
const { readFile } = require("node:fs/promises");
const { createServer } = require("node:http");
const { after, afterEach, before, describe, it } = require("node:test");
const { start } = require("./rig.cjs");

describe("the console", () => {
  let page, amqp, api, broker, faults, open, sees, photograph, stop;
  before(async () => ({ page, amqp, api, broker, faults, open, sees, photograph, stop } = await start()));
  afterEach(() => assert.deepEqual(faults.splice(0), []));
  after(() => stop?.());

  const press = (name, within = page) => within.getByRole("button", { name, exact: true }).click();
  const figure = (label, value) => sees(`.tiles > div:has(dt:text-is("${label}")) strong`, new RegExp(`^${value}$`));

  /** Fills in the open dialogue by the names of its fields, and waits for it to close. */
  async function answer(values = {}) {
    const dialog = await page.locator("dialog").elementHandle();
    for (const [name, value] of Object.entries(values)) await page.locator(`dialog [name=${name}]`).fill(value);
    await page.locator("dialog button.primary").click();
    await dialog.waitForElementState("hidden");
  }

  async function logIn(user, password) {
    await page.getByLabel("User name").fill(user);
    await page.getByLabel("Password").fill(password);
    await page.keyboard.press("Enter");
  }

  async function tabTo(text) {
    for (let presses = 0; presses < 60; presses++) {
      await page.keyboard.press("Tab");
      if (await page.evaluate((text) => document.activeElement.textContent === text, text)) return;
    }
    assert.fail(`the Tab key never reaches “${text}”`);
  }

  it("refuses a wrong password, takes the right one, and keeps neither", async () => {
    await open();
    await logIn("guest", "wrong");
    await sees("[role=alert]", "password is wrong");
    await photograph("login");
    await logIn("guest", "guest");
    await sees("h1", "Overview");
    assert.doesNotMatch(await page.evaluate(() => JSON.stringify([localStorage, sessionStorage, document.cookie])), /guest|Z3Vlc3Q/);
  });

  it("says why a backlog waits, and follows it as it drains", async () => {
    const channel = await amqp.createChannel();
    await channel.assertQueue("jobs");
    for (let job = 0; job < 1200; job++) channel.sendToQueue("jobs", Buffer.from(`job ${job}`));
    await open("queues", "/", "jobs");
    await sees("#why", "1,200 messages are waiting because the queue has no consumer.");

    let isWorking = false;
    await channel.prefetch(10);
    await channel.consume("jobs", (message) => isWorking && channel.ack(message), { consumerTag: "worker" });
    await sees("#why", "1,190 messages are waiting because the only consumer is at its prefetch limit.");
    await sees("tr", /worker.*At prefetch.*10 of 10.*100%/);
    await photograph("queue");

    isWorking = true;
    channel.ackAll();
    await sees("#why", "Nothing is waiting.");
    await figure("Ready", 0);
    const heights = (await page.locator(".series-ready .line").getAttribute("d")).split("L").map((point) => Number(point.split(" ")[1]));
    assert(heights.at(-1) > Math.min(...heights), "the line of ready messages has fallen");
    await channel.close();
  });

  it("shows names, bodies and headers as text", async () => {
    const [name, image] = ["<script>alert(1)</script>", "<img src=x onerror=alert(2)>"];
    const channel = await amqp.createConfirmChannel();
    await channel.assertQueue(name);
    channel.sendToQueue(name, Buffer.from(image), { messageId: "<script>", headers: { [image]: name } });
    channel.sendToQueue(name, Buffer.from([0xff, 0]));
    await channel.waitForConfirms();

    await open("queues");
    await page.getByRole("link", { name }).click();
    await sees("h1", name);
    await page.locator("summary", { hasText: /^1<script>/ }).click();
    assert.equal(await page.locator("details[open] pre").textContent(), image);
    await sees("details[open] dt", image);
    assert.equal(await page.locator("details pre").last().textContent(), "ff 00 ");
    assert.equal(await page.locator("main script, main img").count(), 0);
    await photograph("script");
    await channel.close();
  });

  it("declares a durable queue and publishes to it by keyboard alone", async () => {
    await open("overview");
    await tabTo("Queues");
    await page.keyboard.press("Enter");
    await sees("h1", "Queues");
    await tabTo("New queue");
    await page.keyboard.press("Enter");
    await photograph("dialog");
    await page.keyboard.type("mail\n");
    await sees("h1", "mail");
    await tabTo("Publish");
    await page.keyboard.press("Enter");
    await page.keyboard.type("hello");
    await tabTo("Publish");
    await page.keyboard.press("Enter");
    await sees("summary", "hello");
    assert.equal(await page.evaluate(() => document.activeElement.textContent), "Publish");
    assert.equal((await api("GET", "queues/%2F/mail")).durable, true);
  });

  it("binds, unbinds, purges and deletes", async () => {
    await press("Bind");
    await answer({ source: "amq.topic", key: "mail.#" });
    await sees("tr", /amq\.topic.*mail\.#/);
    await press("Unbind");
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
    await page.locator("aside select").selectOption("shop");
    await open("users");
    await press("New user");
    await answer({ name: "ana", password: "pä:ss", tags: "management" });
    await press("Grant");
    await answer({ user: "ana", configure: "^ana" });
    await sees("tr", /ana.*shop.*\^ana/);
    await photograph("users");
    await open("policies");
    await press("New policy");
    await answer({ name: "cap", pattern: ".", definition: "max-length = 5" });
    assert.deepEqual((await api("GET", "policies/shop/cap")).definition, { "max-length": 5 });
    await open("queues");
    await sees(".empty", "There are no queues.");
    await page.locator("aside select").selectOption("");
  });

  it("exports definitions, and lists what an import leaves out", async () => {
    await open("overview");
    const [download] = await Promise.all([page.waitForEvent("download"), press("Export definitions")]);
    const definitions = JSON.parse(await readFile(await download.path()));
    definitions.queues.push({ vhost: "/", name: "events", arguments: { "x-queue-type": "stream" } });
    await press("Import definitions");
    await page.locator("dialog input").setInputFiles({ name: "d.json", mimeType: "application/json", buffer: Buffer.from(JSON.stringify(definitions)) });
    await answer();
    await sees("dialog li", "queue 'events' in vhost '/': Leveret has no streams");
    await page.keyboard.press("Escape");
  });

  it("says when a queue's dead-letter exchange is missing", async () => {
    await api("PUT", "queues/%2F/orphan", { arguments: { "x-dead-letter-exchange": "gone" } });
    await open("queues", "/", "orphan");
    await sees("#why", "The dead-letter exchange does not exist");
  });

  it("cannot be driven by another site's page, though the browser remembers a login", async () => {
    const other = createServer((_, response) => response.setHeader("content-type", "text/html").end("<body>"));
    await once(other.listen(0, "127.0.0.1").unref(), "listening");
    const tab = await page.context().browser().newPage();
    await tab.goto(`${broker.http.replace("//", "//guest:guest@")}/api/whoami`);
    assert.equal((await tab.goto(`${broker.http}/api/whoami`)).status(), 200);

    await tab.goto(`http://127.0.0.1:${other.address().port}`);
    const submit = (action) => document.body.appendChild(Object.assign(document.createElement("form"), { method: "post", action })).submit();
    const [response] = await Promise.all([tab.waitForResponse(/session$/), tab.evaluate(submit, `${broker.http}/api/session`)]);
    assert.equal(response.status(), 403);
    await tab.close();
    other.close();
  });

  it("fits every page on a phone, in the dark", async () => {
    const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
    const light = await background();
    await press("Light or dark");
    assert.notEqual(await background(), light);
    await page.setViewportSize({ width: 375, height: 740 });
    const [{ name }] = await api("GET", "connections");
    const lists = ["overview", "queues", "exchanges", "connections", "policies", "vhosts", "users"].map((list) => [list]);
    for (const parts of [...lists, ["queues", "/", "jobs"], ["exchanges", "/", "amq.default"], ["connections", name]]) {
      await open(...parts);
      await page.locator("tbody tr, .facts").first().waitFor();
      assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 375, `${parts}`);
    }
    await photograph("phone");
    await page.setViewportSize({ width: 1280, height: 900 });
  });

  it("pages, sorts and filters 10,000 queues, and holds one page of them", async () => {
    const queues = Array.from({ length: 10_000 }, (_, at) => ({ name: `tenant.${String(at).padStart(4, "0")}` }));
    await api("POST", "definitions/shop", { queues });
    await api("POST", "exchanges/shop/amq.default/publish", { routing_key: "tenant.7777", payload: "" });
    await page.locator("aside select").selectOption("shop");
    await open("queues");
    await sees(".pager", "1–50 of 10,000");
    assert.equal(await page.locator("tbody tr").count(), 50);
    await press("Next");
    await sees("tbody tr:first-child", "tenant.0050");
    await press("Ready");
    await sees("tbody tr:first-child", "tenant.7777");
    await page.keyboard.press("/");
    await page.keyboard.type("t.999");
    await sees(".card > header", "10 of 10,000");
    await photograph("queues");
    await api("DELETE", "vhosts/shop");
  });

  it("shows a user only what their tags allow, until they are deleted", async () => {
    await press("Log out");
    await logIn("ana", "pä:ss");
    await sees(".account", "ana");
    assert.deepEqual(await page.locator("nav a").allTextContents(), ["Overview", "Queues", "Exchanges", "Connections", "Policies"]);
    await api("DELETE", "users/ana");
    await sees("button", "Log in");
  });
});
