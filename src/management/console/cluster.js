// The cluster: how each node stands, how many more it can lose, and changing its members and its leader.

import { call, find, get, path } from "./api.js";
import { ask, confirm, text } from "./dialog.js";
import { badges, button, card, fill, h, heading, meter, notice, state, tiles, toast } from "./dom.js";
import { bytes, count, duration, figure, plural, sentence, visible } from "./format.js";
import { actions, table } from "./table.js";

const CHANGE_OF_LEADER = "Every connection is closed. Unacked messages go back to their queues, and transient messages and queues are lost.";

/** How many of the voters among `members` could still fail. It is negative without a majority. */
function spareOf(members) {
  const voters = members.filter((it) => it.role !== "learner");
  return voters.filter((it) => it.healthy).length - (Math.floor(voters.length / 2) + 1);
}

const margin = (spare) => (spare > 0 ? `can lose ${plural(spare, "node")} and go on` : "stops if it loses another node");

/** How a cluster stands: a tone and a sentence or two. */
export function clusterStanding({ members }) {
  const [ill, spare] = [members.filter((it) => !it.healthy), spareOf(members)];
  const faults = ill.map((it) => `Node ${visible(it.name)} does not serve: ${it.fault}.`);
  if (!ill.length) return spare > 0 ? ["good", `Every node is healthy. The cluster ${margin(spare)}.`] : ["warn", "Every node is healthy, but the cluster stops if it loses any."];
  return [spare > 0 ? "warn" : "bad", `${faults.join(" ")} The cluster ${margin(spare)}.`];
}

function memberState({ online, healthy, fault, disk_free: free, disk_free_limit: limit }) {
  if (!online) return state("bad", "Down");
  if (!healthy) return [state("warn", "Not serving"), h("small", sentence(fault))];
  return free < limit ? state("bad", "Low on disk") : state("good", "Healthy");
}

export function clusterPage(page) {
  const [above, tools, why, figures] = [h("span", "\u00a0"), h("span"), h("div.stack", { id: "why" }), h("dl.tiles.card")];
  let members = [];
  // The leader knows no figures of a node that does not answer.
  const known = (cell) => (it) => (it.online ? cell(it) : figure(null));
  const disk = (it) => meter("out", it.disk_used / (it.disk_used + it.disk_free), `${bytes(it.disk_free)} free`);
  const rows = table([
    { title: "Node", cell: (it) => [h("span.name", visible(it.name)), " ", badges(it.role), h("small.whole", it.address)] },
    { title: "State", cell: memberState },
    { title: "Entries behind", number: true, cell: (it) => figure(it.lag) },
    { title: "Message memory", number: true, cell: known((it) => `${bytes(it.mem_used)} of ${bytes(it.mem_limit)}`) },
    { title: "Disk", long: true, cell: known(disk) },
    { title: "Up for", cell: known((it) => [duration(it.uptime / 1000), h("small.whole", `version ${it.version}`)]) },
    page.can("administrator") && actions(
      ["Make leader", lead, (it) => it.role === "follower" && it.healthy],
      ["Remove", (it) => remove(it, members), () => members.length > 1]),
  ], (it) => it.name);
  const nodes = card("Nodes", null, rows.node);
  const add = button("Add a node", addNode, "primary");
  nodes.hidden = true;

  page.poll(async () => {
    const cluster = await find("cluster");
    nodes.hidden = !cluster;
    fill(tools, cluster && page.can("administrator") && add);
    if (!cluster) {
      fill(figures);
      fill(above, (await get("overview", { columns: "node" })).node);
      return fill(why, notice("calm", "This broker runs alone. It is not a node of a cluster."));
    }
    members = cluster.members;
    fill(above, `Id ${cluster.id}`);
    fill(why, notice(...clusterStanding(cluster)));
    fill(figures, tiles([
      ["Leader", visible(cluster.leader), `in term ${count(cluster.term)}`],
      ["Healthy", `${members.filter((it) => it.healthy).length} of ${members.length}`, plural(members.filter((it) => it.role !== "learner").length, "voter")],
      ["Elections", count(cluster.elections), "since it formed"],
      ["Committed", count(cluster.committed), `entries, with ${bytes(cluster.log_bytes)} in the log`],
    ]));
    rows.show(members);
  });
  return [heading(above, h("h1", "Cluster"), tools), why, figures, nodes];
}

function addNode() {
  const fields = [
    h("p.quiet", "Start it first, on an empty folder and with the cluster's secret. It votes once it has caught up."),
    text("name", "Name", { required: true }),
    text("address", "Address", { required: true, placeholder: "host:port", hint: "Its own entry in its --peers." }),
  ];
  ask("Add a node", fields, "Add", ({ name, address }) => call("PUT", path("cluster", "members", name.trim()), { address: address.trim() }));
}

function lead({ name }) {
  confirm(`Make ${visible(name)} the leader?`, CHANGE_OF_LEADER, "Make leader", async () => {
    await call("PUT", "cluster/leader", { name });
    toast(`The handover to ${visible(name)} has begun.`);
  });
}

function remove({ name, role }, members) {
  const rest = members.filter((it) => it.name !== name);
  const spare = spareOf(rest);
  const warning = [
    "It leaves for good, and can only be added again on an empty folder.",
    spare < 0 ? "Those that are left would have no healthy majority." : `With ${plural(rest.length, "node")}, the cluster ${spare ? margin(spare) : "stops if it loses any"}.`,
    role === "leader" && `It is the leader. ${CHANGE_OF_LEADER}`,
  ];
  confirm(`Remove the node ${visible(name)}?`, warning.filter(Boolean).join(" "), "Remove", () => call("DELETE", path("cluster", "members", name)));
}
