// One queue: why its messages wait, its traffic, consumers, messages and bindings.

import { call, get, path } from "./api.js";
import { bindingsTo } from "./bindings.js";
import { traffic } from "./chart.js";
import { confirm } from "./dialog.js";
import { badges, button, card, facts, fill, h, heading, meter, notice, state, tiles, toast } from "./dom.js";
import { address, bytes, count, duration, figure, plural, rate, shown } from "./format.js";
import { browser, publish } from "./messages.js";
import { standing } from "./queues.js";
import { table } from "./table.js";

const MAX_CONSUMERS_SHOWN = 100;
/** How much of a consumer's share is left of what it had one refresh earlier. */
const SHARE_DECAY = 0.9;

const CONSUMER_STATES = {
  ready: ["good", "Has room"],
  prefetch: ["warn", "At prefetch"],
  slow: ["warn", "Reading slowly"],
  paused: ["warn", "Paused"],
  standby: ["calm", "Standing by"],
};

export function queuePage(page, vhost, name) {
  const where = path("queues", vhost, name);
  const [marks, why, figures, settings] = [h("span"), h("div", { id: "why" }), h("dl.tiles.card"), h("div")];
  const [charts, consumers, messages] = [traffic("publish"), consumerCard(), browser(where)];

  page.poll(async () => {
    const queue = await get(where);
    const [into, out] = charts.add(queue, queue.message_stats);
    const lasting = queue.durable ? "durable" : "transient";
    fill(marks, badges(queue.type, lasting, queue.exclusive && "exclusive", queue.auto_delete && "auto-delete"));
    fill(why, notice(standing(queue)[0], queue.waiting.text), queue.dead_letter_exchange_missing && notice("bad", missingExchange(queue)));
    fill(figures, tiles([
      ["Ready", count(queue.messages_ready), bytes(queue.message_bytes_ready)],
      ["Unacked", count(queue.messages_unacknowledged), `${bytes(queue.message_bytes_unacknowledged)} with ${plural(queue.consumers, "consumer")}`],
      ["In", `${rate(into)}/s`, `${count(queue.message_stats.publish)} so far`],
      ["Delivered", `${rate(out)}/s`, `${count(queue.message_stats.redeliver)} redelivered`],
      ["Empty in", ...outlook(queue.messages_ready, out - into)],
    ]));
    consumers.show(queue.consumer_details);
    if (queue.messages_ready) messages.loadIfEmpty();
    fill(settings, describe(queue));
  });

  const purge = () =>
    confirm(`Purge ${name}?`, "Every waiting message is lost. Those that consumers hold are kept.", "Purge", async () => {
      await call("DELETE", `${where}/contents`);
      toast(`Purged ${name}.`);
      messages.load();
    });
  const remove = () =>
    confirm(`Delete ${name}?`, "Its messages and bindings are lost, and its consumers are cancelled.", "Delete", async () => {
      await call("DELETE", where);
      location.hash = "#/queues";
    });
  return [
    heading([h("a", { href: "#/queues" }, "Queues"), ` in ${vhost}`], [h("h1", name), marks],
      button("Delete", remove, "danger"),
      button("Purge", purge),
      button("Publish", () => publish(vhost, "amq.default", name, messages.load), "primary")),
    why,
    figures,
    charts.node,
    consumers.node,
    messages.node,
    h("div.pair", bindingsTo(page, vhost, name), card("Settings", null, settings)),
  ];
}

function missingExchange({ dead_letters_waiting: waiting }) {
  const fate = waiting ? `${plural(waiting, "dead letter")} cannot go on` : "dead letters reach no queue";
  return `The dead-letter exchange does not exist, so ${fate}.`;
}

function outlook(ready, drainRate) {
  if (!ready) return ["–", "no backlog"];
  if (drainRate > 0) return [duration(Math.max(1, ready / drainRate)), `falling by ${rate(drainRate)}/s`];
  return ["–", drainRate < 0 ? `growing by ${rate(-drainRate)}/s` : "not draining"];
}

function describe(queue) {
  const code = (value, note) => [h("code", shown(value)), note && h("span.quiet", note)];
  return facts([
    ["Policy", queue.policy ? h("a", { href: "#/policies" }, queue.policy) : h("span.quiet", "None")],
    ...Object.entries(queue.effective_policy_definition).map(([key, value]) => [key, code(value, " by policy")]),
    ...Object.entries(queue.arguments).filter(([key]) => key !== "x-queue-type").map(([key, value]) => [key, code(value)]),
    ["Memory", bytes(queue.memory)],
    ["Dead-lettered", count(queue.message_stats.dead_letter)],
    ["Dead letters dropped", count(queue.message_stats.drop_dead_letter)],
    ["Discarded", count(queue.message_stats.discard)],
    ["Duplicates dropped", count(queue.message_stats.drop_duplicate)],
  ]);
}

function consumerCard() {
  const key = (consumer) => JSON.stringify([consumer.channel_details.name, consumer.consumer_tag]);
  const origin = ({ connection_name: name, user, peer_host: host, peer_port: port }) =>
    name ? h("a.quiet.whole", { href: address("connections", name) }, `${user} at ${host}:${port}`) : h("span.quiet", "In the broker's process");
  const held = ({ messages_unacknowledged: held, prefetch_count: limit, ack_required: acks }) => {
    if (!acks) return h("span.quiet", "Does not ack");
    return meter("unacked", limit ? held / limit : 0, limit ? `${count(held)} of ${count(limit)}` : `${count(held)}, no limit`);
  };
  const rows = table([
    { title: "Consumer", cell: (it) => h("span.name", it.consumer_tag) },
    { title: "State", cell: (it) => state(...CONSUMER_STATES[it.state]) },
    { title: "Holds, of its prefetch", cell: held },
    { title: "Share of deliveries", cell: (it) => meter("out", it.share, `${Math.round(it.share * 100)}%`) },
    { title: "Connection", cell: (it) => origin(it.channel_details) },
    { title: "Delivered", number: true, cell: (it) => figure(it.messages_delivered) },
  ], key, "Nothing consumes from this queue.");
  const note = h("span.quiet");
  let seen = null;

  // A share is of recent deliveries, and of all of them until there are some.
  function show(consumers) {
    const next = new Map(consumers.map((consumer) => {
      const old = seen?.get(key(consumer)) ?? { total: 0, recent: 0 };
      const total = consumer.messages_delivered;
      return [key(consumer), { total, recent: seen ? old.recent * SHARE_DECAY + Math.max(0, total - old.total) : 0 }];
    }));
    seen = next;
    const sum = (field) => [...next.values()].reduce((sum, it) => sum + it[field], 0);
    const field = sum("recent") ? "recent" : "total";
    const whole = sum(field) || 1;
    rows.show(consumers.slice(0, MAX_CONSUMERS_SHOWN).map((it) => ({ ...it, share: next.get(key(it))[field] / whole })));
    fill(note, consumers.length > MAX_CONSUMERS_SHOWN && `The first ${MAX_CONSUMERS_SHOWN} of ${count(consumers.length)}`);
  }

  return { node: card("Consumers", note, rows.node), show };
}
