// Times the list of 100,000 queues. It takes a release build.

const assert = require("node:assert/strict");
const { it } = require("node:test");
const { Broker } = require("../broker.cjs");
const { suite } = require("../rig.cjs");

suite("at scale", (rig) => {
  it("opens a list of 100,000 queues within a second", async (t) => {
    await rig.open("policies");
    await rig.api("POST", "definitions/%2F", { queues: Array.from({ length: 100_000 }, (_, at) => ({ name: `tenant.${at}` })) });
    const timeOf = (hash) => rig.page.evaluate(async (hash) => {
      const started = performance.now();
      await new Promise((resolve) => addEventListener("hashchange", resolve, { once: true }, (location.hash = hash)));
      while (!document.querySelector("tbody tr")) await new Promise(requestAnimationFrame);
      return Math.round(performance.now() - started);
    }, hash);
    const times = {};
    const sorted = ["messages_ready", "waiting.reason", "message_stats.publish_details.rate"].map((field) => `#/queues?sort=${field}&reverse=true`);
    for (const hash of ["#/queues", "#/queues?filter=9999", ...sorted, "#/overview"]) times[hash] = await timeOf(hash);
    t.diagnostic(`in ms: ${JSON.stringify(times)}`);
    assert.deepEqual(Object.entries(times).filter(([, ms]) => ms >= 1000), []);
  });
}, () => new Broker(["--in-memory", "--memory-limit", "4GiB"]).start());
