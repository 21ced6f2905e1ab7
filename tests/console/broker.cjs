// The process of a broker, or those of a cluster, on loopback.

const assert = require("node:assert/strict");
const { spawn } = require("node:child_process");
const { once } = require("node:events");
const { mkdtempSync, rmSync } = require("node:fs");
const { createServer } = require("node:net");
const { tmpdir } = require("node:os");
const { createInterface } = require("node:readline");

/** What must not outlast the tests. */
const [children, folders] = [[], []];

process.on("exit", () => {
  for (const child of children) child.kill("SIGKILL");
  for (const folder of folders) rmSync(folder, { recursive: true, force: true, maxRetries: 3 });
});

/** A new folder, which goes with the process. */
function scratch() {
  folders.push(mkdtempSync(`${tmpdir()}/leveret-console-`));
  return folders.at(-1);
}

class Broker {
  /** Its URLs, once it has started. */
  amqp = "amqp://127.0.0.1:0";
  http = "http://127.0.0.1:0";

  /** `flags` are for every start. */
  constructor(flags = ["--in-memory"], env = {}) {
    Object.assign(this, { flags, env });
  }

  /** A second start has the ports of the first. */
  async start(...more) {
    const flags = ["serve", "--threads", "1", "--listen", new URL(this.amqp).host, "--http", new URL(this.http).host, ...this.flags, ...more];
    this.child = spawn(process.env.LEVERET, flags, { env: this.env, stdio: ["ignore", "ignore", "pipe"] });
    children.push(this.child);
    const schemes = ["amqp", "http", ...(flags.includes("--https") ? ["https"] : [])];
    let log = "";
    for await (const line of createInterface(this.child.stderr)) {
      log += `${line}\n`;
      const urls = schemes.map((scheme) => [scheme, log.match(`${scheme}://[0-9.:]+`)?.[0]]);
      if (urls.every(([, url]) => url)) return this.child.stderr.resume(), Object.assign(this, Object.fromEntries(urls));
    }
    throw new Error(`the broker did not start:\n${log}`);
  }

  async stop(signal = "SIGKILL") {
    if (this.child?.kill(signal)) await once(this.child, "exit");
  }

  /** Calls the API as `guest`. A body that is a string goes as it is. */
  api = async (method, path, body) => {
    const headers = { authorization: `Basic ${btoa("guest:guest")}`, connection: "close" };
    const response = await fetch(`${this.http}/api/${path}`, { method, headers, body: typeof body === "string" ? body : JSON.stringify(body) });
    const text = await response.text();
    assert(response.ok, `${method} ${path}: ${text}`);
    return JSON.parse(text || "null");
  };
}

/** An address on loopback that nothing listens at. */
async function freeAddress() {
  const server = createServer();
  await once(server.listen(0, "127.0.0.1"), "listening");
  const { port } = server.address();
  await once(server.close(), "close");
  return `127.0.0.1:${port}`;
}

/** The processes of a cluster. */
class Cluster {
  /** A `Broker` for each name. */
  nodes = {};
  #peers = [];

  async start(names) {
    for (const name of names) this.#peers.push(`${name}=${await freeAddress()}`);
    await Promise.all(names.map((name) => this.#startNode(name)));
  }

  /** Starts a node that is not a member yet, and returns its address. */
  async startAnother(name) {
    const address = await freeAddress();
    this.#peers.push(`${name}=${address}`);
    await this.#startNode(name);
    return address;
  }

  #startNode(name) {
    const flags = ["--data-dir", scratch(), "--node", name, "--peers", this.#peers.join()];
    this.nodes[name] = new Broker(flags, { LEVERET_CLUSTER_SECRET: "a secret that only this test uses" });
    return this.nodes[name].start();
  }

  isHealthy = async () => (await Object.values(this.nodes).at(-1).api("GET", "cluster").catch(() => null))?.members.every((it) => it.healthy);

  stop = () => Promise.all(Object.values(this.nodes).map((node) => node.stop()));
}

module.exports = { Broker, Cluster, scratch };
