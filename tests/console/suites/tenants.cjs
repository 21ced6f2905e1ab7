// What keeps tenants apart: limits, operator policies and topic permissions.

const assert = require("node:assert/strict");
const { it } = require("node:test");
const { suite } = require("../rig.cjs");

suite("keeps tenants apart", (rig) => {
  const { answer, api, isRefused, open, press, sees, send } = rig;

  it("warns of a limit that is reached already, and shows what is in use", async () => {
    await rig.fill("jobs", 30);
    await open("limits");
    await press("Limit a virtual host");
    await send({ connections: "10", queues: "1" });
    await sees(".review", "With 1 in use, new queues will be refused from now on.");
    await answer();
    await sees("tr", /1 of 10.*1 of 1Full/);
    await press("Limit a virtual host");
    await isRefused({ queues: "50" }, "It has limits already.");
    await press("Edit", "1 of 10");
    await answer({ queues: "" });
    assert.deepEqual((await api("GET", "vhost-limits"))[0].value, { "max-connections": 10 });
  });

  it("limits a user", async () => {
    await press("Limit a user");
    await isRefused({ user: "nobody", channels: "5" }, "There is no user nobody.");
    await press("Limit a user");
    await answer({ user: "guest", channels: "5" });
    await sees("tr", /guest.*1, no limit.*1 of 5/);
  });

  it("shows what an operator policy will drop, and names it on its queues", async () => {
    await open("policies");
    await press("New operator policy");
    await send({ name: "ceiling", "max-length": "10" });
    await sees(".review", /This drops 20 messages.*jobs drops 20 of 30 messages$/);
    await answer();
    assert.deepEqual([(await api("GET", "operator-policies")).length, await api("GET", "policies")], [1, []]);
    await open("queues", "/", "jobs");
    await sees(".facts", /Operator policyceiling/);
  });

  it("grants a topic permission, and says that taking it away lifts the restriction", async () => {
    await open("users");
    await press("Restrict a topic");
    await answer({ user: "guest", exchange: "amq.topic", write: "^own\\." });
    await press("Restrict a topic");
    await isRefused({ user: "guest", exchange: "amq.topic" }, "already");
    await press("Lift", "amq.topic");
    await sees("dialog", "any routing key");
    await answer();
    assert.deepEqual(await api("GET", "topic-permissions"), []);
  });
});
