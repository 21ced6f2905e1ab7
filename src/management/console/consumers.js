// Consumers, as a queue and a connection show them.

import { card, fill, h, meter, state } from "./dom.js";
import { address, count, figure, visible } from "./format.js";
import { STILL_S } from "./rates.js";
import { table } from "./table.js";

const MAX_SHOWN = 100;

const STATES = {
  ready: ["good", "Has room"],
  prefetch: ["warn", "At prefetch"],
  slow: ["warn", "Reading slowly"],
  paused: ["warn", "Paused"],
  standby: ["calm", "Standing by"],
};

export const consumerKey = (consumer) => JSON.stringify([consumer.channel_details.name, consumer.consumer_tag]);

export const consumerCounts = ({ messages_delivered: delivered, messages_unacknowledged: held }) => ({ delivered, settled: delivered - held });

/** A consumer with no prefetch always has room, even if it has stopped working. */
function stateOf({ state: word, messages_unacknowledged: held, recent: { seconds, changes } }) {
  const isHoarding = word === "ready" && seconds >= STILL_S && !changes.settled && held - changes.delivered > 1;
  return isHoarding ? state("warn", "No acks") : state(...STATES[word]);
}

function held({ messages_unacknowledged: held, prefetch_count: limit, ack_required: acks }) {
  if (!acks) return h("span.quiet", "Does not ack");
  return meter("unacked", limit ? held / limit : 0, limit ? `${count(held)} of ${count(limit)}` : `${count(held)}, no limit`);
}

function placeInStream({ lag, arguments: { "x-stream-group": group } }) {
  const parts = [typeof group === "string" && `group ${visible(group)}`, lag !== undefined && `${count(lag)} to deliver`].filter(Boolean);
  return parts.length > 0 && h("small", parts.join(", "));
}

export const consumerColumns = (...more) => [
  { title: "Consumer", cell: (it) => [h("span.name", visible(it.consumer_tag)), placeInStream(it)] },
  { title: "State", cell: stateOf },
  { title: "Holds, of its prefetch", long: true, cell: held },
  ...more,
  { title: "Delivered", number: true, cell: (it) => figure(it.messages_delivered) },
];

/** Where a consumer's `channel_details` say that it is. */
export const origin = ({ connection_name: name, user, peer_host: host, peer_port: port }) =>
  name ? h("a.quiet", { href: address("connections", name) }, `${visible(user)} at ${host}:${port}`) : h("span.quiet", "In the broker's process");

/** The consumers of one queue, with the share of its deliveries that each gets. */
export function consumerCard(page) {
  const rows = table(consumerColumns(
    { title: "Share of deliveries", long: true, cell: (it) => meter("out", it.share, `${Math.round(it.share * 100)}%`) },
    { title: "Connection", long: true, cell: (it) => origin(it.channel_details) },
  ), consumerKey, "Nothing consumes from this queue.");
  const note = h("span.quiet");

  // A share is of recent deliveries, and of all of them while there are none.
  function show(consumers) {
    const watched = consumers.map((it) => ({ ...it, recent: page.rates.observe(consumerKey(it), consumerCounts(it)) }));
    const isActive = watched.some((it) => it.recent.changes.delivered);
    const part = (it) => (isActive ? it.recent.changes.delivered : it.messages_delivered);
    const whole = watched.reduce((sum, it) => sum + part(it), 0) || 1;
    rows.show(watched.slice(0, MAX_SHOWN).map((it) => ({ ...it, share: part(it) / whole })));
    fill(note, consumers.length > MAX_SHOWN && `The first ${MAX_SHOWN} of ${count(consumers.length)}`);
  }

  return { node: card("Consumers", note, rows.node), show };
}
