// Consumers, as a queue and a connection show them.

import { card, fill, h, meter, state } from "./dom.js";
import { address, count, figure, visible } from "./format.js";
import { table } from "./table.js";

const MAX_SHOWN = 100;
/** How much of a consumer's share is left of what it had one refresh earlier. */
const SHARE_DECAY = 0.9;

const STATES = {
  ready: ["good", "Has room"],
  prefetch: ["warn", "At prefetch"],
  slow: ["warn", "Reading slowly"],
  paused: ["warn", "Paused"],
  standby: ["calm", "Standing by"],
};

export const consumerKey = (consumer) => JSON.stringify([consumer.channel_details.name, consumer.consumer_tag]);

function held({ messages_unacknowledged: held, prefetch_count: limit, ack_required: acks }) {
  if (!acks) return h("span.quiet", "Does not ack");
  return meter("unacked", limit ? held / limit : 0, limit ? `${count(held)} of ${count(limit)}` : `${count(held)}, no limit`);
}

function placeInStream({ lag, arguments: { "x-stream-group": group } }) {
  const parts = [typeof group === "string" && `group ${visible(group)}`, lag !== undefined && `${count(lag)} behind`].filter(Boolean);
  return parts.length > 0 && h("small", parts.join(", "));
}

export const consumerColumns = (...more) => [
  { title: "Consumer", cell: (it) => [h("span.name", visible(it.consumer_tag)), placeInStream(it)] },
  { title: "State", cell: (it) => state(...STATES[it.state]) },
  { title: "Holds, of its prefetch", long: true, cell: held },
  ...more,
  { title: "Delivered", number: true, cell: (it) => figure(it.messages_delivered) },
];

/** Where a consumer's `channel_details` say that it is. */
export const origin = ({ connection_name: name, user, peer_host: host, peer_port: port }) =>
  name ? h("a.quiet", { href: address("connections", name) }, `${visible(user)} at ${host}:${port}`) : h("span.quiet", "In the broker's process");

/** The consumers of one queue, with the share of its deliveries that each gets. */
export function consumerCard() {
  const rows = table(consumerColumns(
    { title: "Share of deliveries", long: true, cell: (it) => meter("out", it.share, `${Math.round(it.share * 100)}%`) },
    { title: "Connection", long: true, cell: (it) => origin(it.channel_details) },
  ), consumerKey, "Nothing consumes from this queue.");
  const note = h("span.quiet");
  let seen = null;

  // A share is of recent deliveries, and of all of them until there are some.
  function show(consumers) {
    const next = new Map(consumers.map((consumer) => {
      const old = seen?.get(consumerKey(consumer)) ?? { total: 0, recent: 0 };
      const total = consumer.messages_delivered;
      return [consumerKey(consumer), { total, recent: seen ? old.recent * SHARE_DECAY + Math.max(0, total - old.total) : 0 }];
    }));
    seen = next;
    const sum = (field) => [...next.values()].reduce((sum, it) => sum + it[field], 0);
    const field = sum("recent") ? "recent" : "total";
    const whole = sum(field) || 1;
    rows.show(consumers.slice(0, MAX_SHOWN).map((it) => ({ ...it, share: next.get(consumerKey(it))[field] / whole })));
    fill(note, consumers.length > MAX_SHOWN && `The first ${MAX_SHOWN} of ${count(consumers.length)}`);
  }

  return { node: card("Consumers", note, rows.node), show };
}
