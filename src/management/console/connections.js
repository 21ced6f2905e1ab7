// The list of connections, and one connection with its channels.

import { call, get, now, path, utf8 } from "./api.js";
import { countColumn, rateColumn, scope, vhostColumn } from "./columns.js";
import { consumerColumns, consumerCounts, consumerKey } from "./consumers.js";
import { ask, text } from "./dialog.js";
import { badges, button, card, facts, fill, h, heading, state } from "./dom.js";
import { address, bytes, duration, figure, queueLink, shown, visible } from "./format.js";
import { listing } from "./table.js";

const STATES = { running: ["good", "Running"], flow: ["warn", "Paced"], blocked: ["bad", "Blocked"] };

const age = (connection) => duration((now() - connection.connected_at) / 1000);

/** A shovel's end on this broker has no socket, and its address is made up. */
const peerOf = (connection) => (connection.port === 0 ? "within the broker" : `${connection.peer_host}:${connection.peer_port}`);

export function connectionsPage(page) {
  const speed = (title, field) =>
    ({ title, number: true, sort: `${field}_details.rate`, cell: (it) => figure(it.recent.rates[field], (rate) => `${bytes(rate)}/s`) });
  const name = (it) => [
    h("a", { href: address("connections", it.name) }, shown(it.client_properties.connection_name || it.client_properties.product || "No name")),
    h("small", peerOf(it)),
  ];
  const columns = [
    { title: "Client", sort: "name", cell: name },
    vhostColumn(page),
    { title: "User", sort: "user", cell: (it) => [visible(it.user), " ", badges(it.ssl && "TLS")] },
    { title: "State", sort: "state", cell: (it) => state(...STATES[it.state]) },
    countColumn("Channels", "channels"),
    speed("From client", "recv_oct"),
    speed("To client", "send_oct"),
    { title: "Age", number: true, sort: "connected_at", cell: age },
  ];
  const where = page.vhost === null ? "connections" : path("vhosts", page.vhost, "connections");
  const counts = ({ recv_oct, send_oct }) => ({ recv_oct, send_oct });
  return [
    heading(scope(page), h("h1", "Connections")),
    listing(page, where, { noun: "connections", columns, key: (it) => it.name, counts, filterBy: "client, user or address" }),
  ];
}

export function connectionPage(page, name) {
  const where = path("connections", name);
  const [mark, tools, session, client, who] = [h("span"), h("span"), h("div"), h("div"), h("p")];
  const reason = () => text("reason", "Reason", { maxlength: 200, hint: "The client is told, and the event keeps it." });
  const close = button("Close", () => ask("Close this connection?", [who, reason()], "Close", async ({ reason }) => {
    await call("DELETE", where, undefined, reason.trim() && { "x-reason": utf8(reason) });
    location.hash = "#/connections";
  }, { danger: true }), "danger");
  page.subject = "This connection";
  page.poll(async () => {
    const it = await get(where);
    const { capabilities, ...properties } = it.client_properties;
    fill(mark, state(...STATES[it.state]));
    fill(tools, (page.can("administrator") || it.user === page.user) && close);
    fill(who, `It is ${visible(it.user)}'s, from ${peerOf(it)} to ${visible(it.vhost)}. What it holds goes back to its queues. The client may well reconnect.`);
    fill(session, facts([
      ["User", `${visible(it.user)}, by ${it.auth_mechanism}`],
      ["Virtual host", visible(it.vhost)],
      ["TLS", it.ssl ? `${it.ssl_protocol}, ${it.ssl_cipher}` : "No"],
      ["Heartbeat", it.timeout ? `${it.timeout} s` : "None"],
      ["Traffic", `${bytes(it.recv_oct)} from the client, ${bytes(it.send_oct)} to it`],
      ["Open for", age(it)],
    ]));
    const able = Object.keys(capabilities ?? {}).filter((key) => capabilities[key]);
    fill(client, facts([...Object.entries(properties).map(([key, value]) => [visible(key), shown(value)]), ["capabilities", badges(able)]]));
  });
  const columns = [
    { title: "Channel", sort: "number", cell: (it) => [`${it.number} `, badges(it.confirm && "confirms", it.transactional && "transactional")] },
    countColumn("Consumers", "consumer_count"),
    countColumn("Prefetch", "prefetch_count"),
    countColumn("Unacked", "messages_unacknowledged"),
    countColumn("Unconfirmed", "messages_unconfirmed"),
    rateColumn("Published/s", "publish"),
    rateColumn("Delivered/s", "deliver_get"),
    rateColumn("Acked/s", "ack"),
  ];
  const consumers = consumerColumns(
    { title: "Queue", cell: (it) => queueLink(it.queue.vhost, it.queue.name) },
    { title: "Channel", number: true, cell: (it) => it.channel_details.number },
  );
  return [
    heading(h("a", { href: "#/connections" }, "Connections"), [h("h1", name.replace("->", "→")), mark], tools),
    listing(page, `${where}/channels`, { noun: "channels", title: "Channels", columns, key: (it) => it.number, counts: (it) => it.message_stats }),
    listing(page, `${where}/consumers`, { noun: "consumers", title: "Consumers", columns: consumers, key: consumerKey, counts: consumerCounts }),
    h("div.pair", card("Session", null, session), card("What the client says of itself", null, client)),
  ];
}
