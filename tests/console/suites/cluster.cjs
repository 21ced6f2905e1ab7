// The cluster's page, and a failover under an open page.

const assert = require("node:assert/strict");
const { it } = require("node:test");
const { Cluster } = require("../broker.cjs");
const { eventually, suite } = require("../rig.cjs");

const cluster = new Cluster();

// The browser is a client of `c`, which never leads.
suite("shows a cluster", (rig) => {
  const { answer, api, figure, open, press, sees } = rig;
  const row = (name) => `tr:has(.name:text-is("${name}"))`;
  const pressFor = (name, label) => rig.page.locator(row(name)).getByRole("button", { name: label }).click();
  const isHealthy = (count) => figure("Healthy", `${count} of ${count}`);

  it("lists its nodes, and says how many it can lose", async () => {
    await open("cluster");
    await sees("#why .good", "Every node is healthy. The cluster can lose 1 node and go on.");
    const { leader } = await api("GET", "cluster");
    await figure("Leader", leader);
    await sees(row(leader), /leader.*Healthy/);
  });

  it("hands the lead over, after saying what that costs", async () => {
    const next = (await api("GET", "cluster")).leader === "b" ? "a" : "b";
    await pressFor(next, "Make leader");
    await sees("dialog", "Every connection is closed.");
    await answer();
    await figure("Leader", next);
    await isHealthy(3);
  });

  it("keeps the session and a draft through a failover, and marks the time without a leader", async () => {
    await rig.fill("jobs", 3, {}, () => ({ persistent: true }));
    await open("queues", "/", "jobs");
    await sees("dd", "3 of 3 nodes are online");
    await press("Publish");
    await rig.page.locator("dialog [name=payload]").fill("a draft");

    // An election can be over between two refreshes, so the other voter is kept from it for a while.
    const { leader } = await api("GET", "cluster");
    const other = cluster.nodes[leader === "a" ? "b" : "a"];
    other.child.kill("SIGSTOP");
    await cluster.nodes[leader].stop();
    await sees("main[data-state=stale] .problem", "These figures are stale");
    other.child.kill("SIGCONT");
    await sees("main[data-state=live] dd", "2 of 3 nodes are online");
    await answer();
    await figure("Ready", 4);
    await sees("summary", "a draft");
    assert.match(await rig.page.locator(".series-ready .line").getAttribute("d"), /^M.*M/);

    for (const section of ["overview", "cluster"]) {
      await open(section);
      await sees(".notice.bad", `Node ${leader} does not serve: it does not answer. The cluster stops if it loses another node.`);
    }
    await sees(row(leader), "Down");
  });

  it("replaces the node that is down", async () => {
    const { name } = (await api("GET", "cluster")).members.find((member) => !member.online);
    await pressFor(name, "Remove");
    await sees("dialog", "With 2 nodes, the cluster stops if it loses any.");
    await answer();
    await isHealthy(2);

    const address = await cluster.startAnother("d");
    await press("Add a node");
    await rig.isRefused({ name: "e", address }, "is called d");
    await press("Add a node");
    await answer({ name: "d", address });
    await isHealthy(3);
    await sees(row("d"), /follower.*Healthy/);
  });

  it("offers a user with the tag monitoring no buttons", async () => {
    await rig.addUser("mo", "monitoring");
    await rig.become("mo", "sesame");
    await isHealthy(3);
    assert.deepEqual(await rig.buttons("main"), []);
  });
}, async () => {
  await cluster.start(["a", "b", "c"]);
  await eventually(cluster.isHealthy);
  return Object.assign(Object.create(cluster.nodes.c), { stop: () => cluster.stop() });
});
