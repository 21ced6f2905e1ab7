// A session lasts through restarts, tabs and proxies, and says why it has ended.

const assert = require("node:assert/strict");
const { execFileSync } = require("node:child_process");
const { once } = require("node:events");
const { createServer, request } = require("node:http");
const { it } = require("node:test");
const { setTimeout: sleep } = require("node:timers/promises");
const { Broker, scratch } = require("../broker.cjs");
const { suite } = require("../rig.cjs");

function startWithTls() {
  const [cert, key] = ["cert", "key"].map((name) => `${scratch()}/${name}.pem`);
  const making = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1";
  execFileSync("openssl", [...making.split(" "), "-out", cert, "-keyout", key], { stdio: "ignore" });
  return new Broker(["--data-dir", scratch(), "--https", "127.0.0.1:0", "--tls-cert", cert, "--tls-key", key]).start();
}

suite("keeps a session", (rig) => {
  const { answer, api, open, press, sees } = rig;
  const draft = () => rig.page.locator("dialog [name=payload]");

  it("refuses a wrong password, takes the right one, and keeps neither", async () => {
    await press("Log out");
    await sees(".login", "You have logged out.");
    await rig.logIn("guest", "wrong");
    await sees("[role=alert]", "password is wrong");
    await rig.logIn("guest", "guest");
    await sees("h1", "Overview");
    assert.doesNotMatch(await rig.page.evaluate(() => JSON.stringify([localStorage, sessionStorage, document.cookie])), /guest|Z3Vlc3Q/);
  });

  it("goes on after a restart, with its draft", async () => {
    await api("PUT", "queues/%2F/jobs", { durable: true });
    await open("queues", "/", "jobs");
    await press("Publish");
    await draft().fill("a draft");
    await rig.broker.stop();
    await sees(".problem", "These figures are stale");
    await rig.broker.start();
    await sees("main[data-state=live]", "jobs");
    await answer();
    await sees("summary", "a draft");
  });

  it("says that a session has expired, and keeps the draft under the login", async () => {
    await press("Publish");
    await draft().fill("another draft");
    const { token } = await api("POST", "session?idle_seconds=1");
    await sleep(1100);
    await rig.page.evaluate((token) => localStorage.setItem("leveret.token", token), token);
    await sees(".login", "The session has ended: it went unused for too long. Log in again to go on where you were.");
    await rig.page.keyboard.press("Escape");
    await rig.logIn("guest", "guest");
    await rig.page.locator(".login").waitFor({ state: "detached" });
    await answer();
    await sees("summary", "another draft");
  });

  it("logs out and in again in every tab at once", async () => {
    await rig.addUser("ana", "management");
    const other = await rig.newTab(rig.base, rig.page.context());
    await other.open("queues");
    await other.sees("td", "jobs");
    await press("Log out");
    await other.sees(".login", "You have logged out.");
    assert.equal(await other.page.locator("td").count(), 0);
    await rig.logIn("ana", "sesame");
    await other.sees(".account", "ana");
    await other.sees("td", "jobs");
    await other.page.close();
  });

  it("lets users change their own password, and stay logged in", async () => {
    await press("Change your password");
    await rig.isRefused({ current: "guess", password: "new", again: "new" }, "The current password is wrong.");
    await press("Change your password");
    await answer({ current: "sesame", password: "new", again: "new" });
    await open("queues");
    await sees("main[data-state=live] td", "jobs");
    await rig.become("ana", "new");
  });

  it("works over HTTPS", async () => {
    const tab = await rig.newTab(rig.broker.https);
    await tab.open("queues", "/", "jobs");
    await tab.logIn("ana", "new");
    await tab.press("Publish");
    await tab.answer({ payload: "in secret" });
    await tab.sees("summary", "in secret");
    await tab.page.close();
  });

  it("works behind a reverse proxy under a path, and takes the proxy's errors for silence", async (t) => {
    let isDown = false;
    const proxy = createServer((asked, response) => {
      if (isDown || !asked.url.startsWith("/mq/")) return response.writeHead(502, { "content-type": "text/html" }).end("<h1>Bad Gateway</h1>");
      const options = { method: asked.method, path: asked.url.slice(3), headers: { ...asked.headers, "x-forwarded-for": "192.0.2.1" } };
      const forward = (answer) => answer.pipe(response.writeHead(answer.statusCode, answer.headers));
      asked.pipe(request(rig.broker.http, options, forward).on("error", () => response.destroy()));
    });
    await once(proxy.listen(0, "127.0.0.1"), "listening");
    t.after(() => proxy.close().closeAllConnections());
    const tab = await rig.newTab(`http://127.0.0.1:${proxy.address().port}/mq`);
    await tab.open("queues", "/", "jobs");
    await tab.logIn("guest", "guest");
    await tab.sees(".login .error", "can only connect via localhost");
    await tab.logIn("ana", "new");
    await tab.press("Purge");
    await tab.answer();
    await tab.figure("Ready", 0);
    isDown = true;
    await tab.sees(".problem", "The broker or a proxy answered 502. These figures are stale");
    isDown = false;
    await tab.sees("main[data-state=live]", "jobs");
    await tab.page.close();
  });
}, startWithTls);
