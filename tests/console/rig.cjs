// A broker and a browser's tab for each suite, and a record of all that the console should never do.

const assert = require("node:assert/strict");
const { basename } = require("node:path");
const { after, afterEach, before, describe } = require("node:test");
const { setTimeout: sleep } = require("node:timers/promises");
const amqplib = require("amqplib");
const { chromium } = require("playwright-core");
const { Broker } = require("./broker.cjs");

/** Only a test that has failed waits this long. */
const PATIENCE_MS = 60_000;
const DESKTOP = { width: 1280, height: 900 };
/** A folder with the console's files, to try a change of them without a build. */
const FILES = process.env.CONSOLE_FILES;

let browser;

/** One tab, and what an operator does in it. */
class Tab {
  static async open(context, base, faults) {
    const page = await context.newPage();
    page.on("pageerror", (error) => faults.push(`an uncaught error: ${error.stack}`));
    page.on("dialog", (dialog) => faults.push(`a script ran: ${dialog.message()}`) && dialog.dismiss());
    // The browser reports here what the page's policy has blocked, and also each request that fails.
    page.on("console", (line) => {
      if (line.type() === "error" && !/status of (40[014]|50[23])|net::ERR_/.test(line.text())) faults.push(`logged: ${line.text()}`);
    });
    return Object.assign(new Tab(), { page, base });
  }

  open = (...parts) => this.page.goto(`${this.base}/#/${parts.map(encodeURIComponent).join("/")}`);

  /** Waits until something that `selector` finds is shown with `text` in it. */
  sees = (selector, text) => this.page.locator(`${selector} >> visible=true`, { hasText: text }).first().waitFor().catch(async (error) => {
    const shown = (await this.page.locator("main, dialog").allInnerTexts()).join().replace(/\s*\n\s*/g, " | ");
    throw new Error(`no ${selector} shows ${text} (${error.name}); the page has: ${shown}`);
  });

  figure = (label, value, part = "strong") => this.sees(`.tiles > div:has(dt:text-is("${label}")) ${part}`, new RegExp(`^${value}$`));

  /** With `row`, the button in the row that has that text. */
  press = (name, row) => (row ? this.page.locator("tr", { hasText: row }) : this.page).getByRole("button", { name, exact: true }).click();

  /** The labels of the buttons that are shown in what `selector` finds. */
  buttons = (selector) => this.page.locator(`${selector} button >> visible=true`).allTextContents();

  /** Fills in the open dialogue by the names of its fields, and sends it. */
  send = async (values = {}) => {
    for (const [name, value] of Object.entries(values)) {
      const field = this.page.locator(`dialog [name=${name}]`);
      if (value.buffer) await field.setInputFiles(value);
      else if (typeof value === "boolean") await field.setChecked(value);
      else if (await field.evaluate((node) => node.localName === "select")) await field.selectOption(value);
      else await field.fill(value);
    }
    await this.page.locator("dialog button.primary").click();
  };

  /** Like `send`, and waits for the dialogue to close. */
  answer = async (values) => {
    const dialog = await this.page.locator("dialog").elementHandle();
    await this.send(values);
    await dialog.waitForElementState("hidden").catch(async () => assert.fail(`the dialogue stays:\n${await dialog.innerText()}`));
  };

  /** Like `send`, for a dialogue that is to stay with an error. It is then cancelled. */
  isRefused = async (values, error) => {
    await this.send(values);
    await this.sees("dialog .error", error);
    await this.press("Cancel");
  };

  logIn = async (user, password) => {
    await this.page.getByLabel("User name").fill(user);
    await this.page.locator(".login [name=password]").fill(password);
    await this.page.keyboard.press("Enter");
  };

  /** Logs out, and in as another user. */
  become = async (user, password) => {
    await this.press("Log out");
    await this.logIn(user, password);
    await this.sees(".account", user);
  };

  photograph = (name, fullPage = true) => this.page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png`, fullPage });
}

/**
 * Like `describe`. The tests share a broker and a tab, in which `guest` has logged in, and run in order.
 *
 * `define` gets a `Tab`, with the `broker`, its `api` and the helpers below. `startBroker` may start another kind.
 */
function suite(name, define, startBroker = () => new Broker().start()) {
  describe(name, { concurrency: 1 }, () => {
    const [faults, connections, contexts] = [[], [], []];
    const rig = Object.assign(new Tab(), {
      api: (...what) => rig.broker.api(...what),
      /** A tab in a browser that has never seen the console, or with `context`, a second one. */
      async newTab(base = rig.broker.http, context = null) {
        if (!context) {
          contexts.push((context = await (await browser).newContext({ viewport: DESKTOP, ignoreHTTPSErrors: true, locale: "en-GB" })));
          context.setDefaultTimeout(PATIENCE_MS);
          const isOwn = (url) => new URL(url).origin === new URL(base).origin;
          await context.route((url) => !isOwn(url), (route) => route.abort());
          if (FILES) await context.route(/\/console\/[\w.]+$/, (route) => route.fulfill({ path: `${FILES}/${basename(route.request().url())}` }));
          context.on("request", (request) => isOwn(request.url()) || faults.push(`an outside request: ${request.url()}`));
        }
        return Tab.open(context, base, faults);
      },
      async connect(options = {}, url = rig.broker.amqp) {
        connections.push((await amqplib.connect(url, { noDelay: true, ...options })).on("error", () => {}));
        return connections.at(-1);
      },
      /** Declares a queue with `count` messages, and returns the channel. `propertiesOf` gets each one's index. */
      async fill(queue, count, options = {}, propertiesOf = () => ({})) {
        const channel = await (await rig.connect()).createConfirmChannel();
        await channel.assertQueue(queue, { arguments: options });
        for (let at = 0; at < count; at++) channel.sendToQueue(queue, Buffer.from(`job ${at}`), propertiesOf(at));
        await channel.waitForConfirms();
        return channel;
      },
      async addUser(user, tags, [configure, write, read] = [".*", ".*", ".*"]) {
        await rig.api("PUT", `users/${user}`, { tags, password_hash: (await rig.api("GET", "auth/hash_password/sesame")).ok });
        await rig.api("PUT", `permissions/%2F/${user}`, { configure, write, read });
      },
    });
    before(async () => {
      browser ??= chromium.launch({ executablePath: process.env.CHROMIUM });
      rig.broker = await startBroker();
      const { page, base } = await rig.newTab();
      Object.assign(rig, { page, base });
      await rig.open();
      await rig.logIn("guest", "guest");
      await rig.sees("h1", "Overview");
    });
    afterEach(() => assert.deepEqual(faults.splice(0), []));
    after(async () => {
      await Promise.all(contexts.map((context) => context.close()));
      await rig.broker?.stop();
      // A client that has stopped reading would keep the process alive until its heartbeats ran out.
      for (const { connection } of connections) connection.stream.destroy(new Error("the suite has ended"));
    });
    define(rig);
  });
}

/** Waits until `holds` gives something true, and returns that. */
async function eventually(holds) {
  for (const end = Date.now() + PATIENCE_MS; Date.now() < end; await sleep(50)) {
    const found = await holds();
    if (found) return found;
  }
  assert.fail(`it never came about: ${holds}`);
}

/** A file for a dialogue's field. */
const upload = (definitions) => ({ name: "definitions.json", mimeType: "application/json", buffer: Buffer.from(JSON.stringify(definitions)) });

module.exports = { DESKTOP, suite, eventually, upload, closeBrowser: async () => (await browser)?.close() };
