// A login with an OAuth 2 token.

const assert = require("node:assert/strict");
const { createHmac, randomBytes } = require("node:crypto");
const { writeFileSync } = require("node:fs");
const { it } = require("node:test");
const { Broker, scratch } = require("../broker.cjs");
const { suite } = require("../rig.cjs");

const secret = randomBytes(32);

/** A JWT for `ana`, with `scopes` for the audience `mq`. */
function token(scopes, lifeS = 3600) {
  const claims = { sub: "ana", aud: "mq", exp: Math.ceil(Date.now() / 1000) + lifeS, scope: scopes.map((scope) => `mq.${scope}`).join(" ") };
  const signed = [{ alg: "HS256" }, claims].map((part) => Buffer.from(JSON.stringify(part)).toString("base64url")).join(".");
  return `${signed}.${createHmac("sha256", secret).update(signed).digest("base64url")}`;
}

function startWithKey() {
  const file = `${scratch()}/key.json`;
  writeFileSync(file, JSON.stringify({ kty: "oct", alg: "HS256", k: secret.toString("base64url") }));
  return new Broker(["--in-memory", "--oauth-audience", "mq", "--oauth-key-file", file]).start();
}

suite("takes an OAuth 2 token", (rig) => {
  const { answer, buttons, logIn, open, press, sees } = rig;
  const WRITER = ["tag:management", "configure:%2F/ana.*", "write:%2F/*", "read:%2F/ana.*"];

  it("says why it refuses one", async () => {
    await rig.fill("jobs", 1);
    await press("Log out");
    await logIn("", token(WRITER, -60));
    await sees(".login .error", "expired");
    await logIn("", token(["read:*/*"]));
    await sees(".login .error", "no tag that allows the console");
  });

  it("needs no user name, keeps no copy, and offers only what the scopes allow", async () => {
    const reader = token(["tag:policymaker", "read:%2F/jobs"]);
    await logIn("", reader);
    await sees(".account", "ana");
    assert(!(await rig.page.evaluate(() => JSON.stringify([localStorage, sessionStorage]))).includes(reader));
    assert.equal(await rig.page.getByLabel("Change your password").count(), 0);
    for (const [parts, offered] of [[["queues"], []], [["exchanges"], []], [["policies"], ["New policy"]], [["queues", "/", "jobs"], ["Purge", "Pause"]]]) {
      await open(...parts);
      await sees("main[data-state=live]", "");
      assert.deepEqual(await buttons(".heading"), offered, `${parts}`);
    }
  });

  it("says that it has expired, and keeps the draft for the next one", async () => {
    await press("Log out");
    await logIn("", token(WRITER));
    await open("queues");
    await press("New queue");
    await rig.page.locator("dialog [name=name]").fill("ana.mail");
    // The session of a token with a short life takes the place of this one.
    const headers = { authorization: `Basic ${btoa(`:${token(WRITER, 3)}`)}` };
    const session = await (await fetch(`${rig.base}/api/session`, { method: "POST", headers })).json();
    await rig.page.evaluate((it) => localStorage.setItem("leveret.token", it), session.token);
    await sees(".login", /The session has ended: .*token.*expired\. Log in again to go on where you were\./);
    await logIn("", token(WRITER));
    await rig.page.locator(".login").waitFor({ state: "detached" });
    await answer();
    await sees("h1", "ana.mail");
  });
}, startWithKey);
