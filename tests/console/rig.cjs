// A broker, a browser, and a record of all that the console should never do.

const assert = require("node:assert/strict");
const { spawn } = require("node:child_process");
const { createInterface } = require("node:readline");
const amqplib = require("amqplib");
const { chromium } = require("playwright-core");

/** Only a test that has failed waits this long. */
const PATIENCE_MS = 30_000;

async function startBroker() {
  const flags = ["serve", "--in-memory", "--threads", "1", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"];
  const child = spawn(process.env.LEVERET, flags, { env: {}, stdio: ["ignore", "ignore", "pipe"] });
  process.on("exit", () => child.kill());
  let log = "";
  for await (const line of createInterface(child.stderr)) {
    log += `${line}\n`;
    const [amqp, http] = ["amqp", "http"].map((scheme) => log.match(`${scheme}://[0-9.:]+`)?.[0]);
    if (amqp && http) return child.stderr.resume(), { child, amqp, http };
  }
  throw new Error(`the broker did not start:\n${log}`);
}

exports.start = async () => {
  const [broker, browser] = await Promise.all([startBroker(), chromium.launch({ executablePath: process.env.CHROMIUM })]);
  const amqp = await amqplib.connect(broker.amqp, { noDelay: true });
  const context = await browser.newContext({ viewport: { width: 1280, height: 900 } });
  context.setDefaultTimeout(PATIENCE_MS);
  const page = await context.newPage();

  const faults = [];
  const isOwn = (url) => new URL(url).origin === broker.http;
  await context.route((url) => !isOwn(url), (route) => route.abort());
  context.on("request", (request) => isOwn(request.url()) || faults.push(`an outside request: ${request.url()}`));
  page.on("pageerror", (error) => faults.push(`an uncaught error: ${error.stack}`));
  page.on("dialog", (dialog) => faults.push(`a script ran: ${dialog.message()}`) && dialog.dismiss());
  // The browser reports here what the page's policy has blocked, and also each refusal by the API.
  page.on("console", (line) => {
    if (line.type() === "error" && !/status of 40[014]/.test(line.text())) faults.push(`logged: ${line.text()}`);
  });

  async function api(method, path, body) {
    const headers = { authorization: `Basic ${btoa("guest:guest")}` };
    const response = await fetch(`${broker.http}/api/${path}`, { method, headers, body: JSON.stringify(body) });
    const text = await response.text();
    assert(response.ok, `${method} ${path}: ${text}`);
    return JSON.parse(text || "null");
  }

  return {
    page,
    amqp,
    api,
    faults,
    broker,
    open: (...parts) => page.goto(`${broker.http}/#/${parts.map(encodeURIComponent).join("/")}`),
    /** Waits until something that `selector` finds has `text` in it. */
    sees: (selector, text) => page.locator(selector, { hasText: text }).first().waitFor(),
    photograph: (name) => page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png`, fullPage: true }),
    async stop() {
      await Promise.allSettled([browser.close(), amqp.close()]);
      broker.child.kill();
    },
  };
};
