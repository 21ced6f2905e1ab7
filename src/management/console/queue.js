// One queue: why its messages wait, its traffic, consumers, messages and bindings.

import { call, get, path } from "./api.js";
import { bindingsTo } from "./bindings.js";
import { breakdown } from "./breakdown.js";
import { consumerCard } from "./consumers.js";
import { ask, confirm } from "./dialog.js";
import { badges, button, card, facts, fill, h, heading, notice, tiles, toast } from "./dom.js";
import { finder } from "./finder.js";
import { UNKNOWN, bytes, count, duration, perSecond, plural, rate, sentence, shown, span, titled, visible } from "./format.js";
import { browser, contentsOf } from "./messages.js";
import { publish } from "./publish.js";
import { hasStopped, queueCounts, standing } from "./standing.js";
import { groupCard, streamTiles } from "./stream.js";
import { traffic } from "./traffic.js";

const PAUSE = "Deliveries and gets stop until it is resumed, even over a restart. Consumers stay, and publishes and acks go on.";

/** By their names in `message_stats`. */
const LOSSES = { dead_letter: "Dead-lettered", drop_dead_letter: "Dead letters dropped", discard: "Discarded", drop_duplicate: "Duplicates dropped" };

export function queuePage(page, vhost, name) {
  const where = path("queues", vhost, name);
  const [marks, tools, why, figures, settings] = [h("span"), h("div.row"), h("div.stack", { id: "why" }), h("dl.tiles.card"), h("div")];
  const [charts, consumers, messages] = [traffic(page, where, "publish"), consumerCard(page), browser(where)];
  const subject = { where, vhost, name, isQueue: true };
  const [finding, groups] = [finder(subject), groupCard(vhost, name)];
  const [deaths, tenants] = ["Dead letters by reason", "Largest tenants"].map((title) => breakdown(subject, title, finding.show));
  // These follow the queue while their dialogues are open.
  const [purgeLoss, deleteLoss] = [h("span"), h("span")];
  page.subject = `The queue ${titled(vhost, name)}`;

  const purge = button("Purge", () => confirm(`Purge ${titled(vhost, name)}?`, purgeLoss, "Purge", async () => {
    await call("DELETE", `${where}/contents`);
    toast(`Purged ${visible(name)}.`);
  }));
  const remove = button("Delete", () => confirm(`Delete ${titled(vhost, name)}?`, deleteLoss, "Delete", async () => {
    await call("DELETE", where);
    location.hash = "#/queues";
  }), "danger");
  const send = button("Publish", () => publish(vhost, "amq.default", name), "primary");
  const pause = button("Pause", () => ask(`Pause ${titled(vhost, name)}?`, h("p", PAUSE), "Pause", () => call("PUT", `${where}/pause`)));
  const resume = button("Resume", () => call("DELETE", `${where}/pause`).then(() => page.refresh(), (error) => toast(sentence(error.message))));
  const holders = button("Who holds the keys?", () => finding.show({ states: ["unacked"] }));

  page.poll(async () => {
    const [queue, may, mayByDefault] = await Promise.all([get(where), page.rights(vhost, name), page.rights(vhost, "amq.default")]);
    fill(marks, badges(queue.type, queue.durable ? "durable" : "transient", queue.exclusive && "exclusive", queue.auto_delete && "auto-delete"));
    details.hidden = hasStopped(queue);
    return details.hidden ? showStopped(queue, may) : show(queue, may, mayByDefault);
  });

  function showStopped(queue, may) {
    page.interruptions++;
    fill(tools, may.configure && !queue.exclusive && remove);
    fill(deleteLoss, "This loses its bindings, and all that it has on disk. How many messages that is cannot be told while it has stopped.");
    fill(why, notice("bad", queue.waiting.text));
  }

  /** `may` is the user's rights to the queue, and `mayByDefault` those to the default exchange. */
  function show(queue, may, mayByDefault) {
    const { rates: [into, out], trend } = charts.add(queue);
    const { messages_ready: ready, messages_unacknowledged: unacked, messages_delayed: delayed, message_stats: stats, exclusive, stream } = queue;
    const [tone, , text] = standing({ ...queue, recent: page.rates.observe("queue", queueCounts(queue)) });
    const { "max-delivery-rate": maxRate, "fair-header": fairHeader, "group-header": keyHeader } = queue.limits;
    const allowed = { search: may.read && !exclusive && !stream, redrive: mayByDefault.write };
    // Only its own connection may use an exclusive queue.
    fill(tools, !exclusive && [may.configure && remove, allowed.search && [purge, queue.paused ? resume : pause]], mayByDefault.write && send);
    fill(purgeLoss, `This loses ${plural(ready + delayed, "waiting message")}${delayed ? `, ${count(delayed)} of them delayed` : ""}.`,
      unacked > 0 && ` The ${count(unacked)} that consumers hold are kept.`);
    fill(deleteLoss, `This loses ${plural(queue.messages, "message")} and the queue's bindings, and cancels ${plural(queue.consumers, "consumer")}.`);
    fill(why, notice(tone, text, queue.waiting.reason === "key" && allowed.search && holders),
      queue.dead_letter_exchange_missing && notice("bad", missingExchange(queue)),
      queue.ignored_arguments?.map((warning) => notice("warn", sentence(`The argument ${warning}`))));
    const [holdings, prospects] = stream ? streamTiles(queue) : queueTiles(queue, trend);
    fill(figures, tiles([
      ...holdings,
      ["In", perSecond(into), `${count(stats.publish)} so far`],
      ["Delivered", perSecond(out), maxRate ? `at most ${maxRate}/s` : `${count(stats.redeliver)} redelivered`],
      ...prospects,
    ]));
    groups.show(queue, may);
    consumers.show(queue.consumer_details);
    fill(settings, describe(queue));
    finding.follow(allowed, keyHeader);
    messages.follow(queue, may);
    deaths.follow(queue, allowed, messages.hasSeenDeadLetter() && "death.reason", contentsOf(queue));
    tenants.follow(queue, allowed, fairHeader !== undefined && `headers.${fairHeader}`, contentsOf(queue));
  }

  const details = h("div.cards", figures, [charts, groups, consumers, deaths, tenants, messages, finding].map((part) => part.node),
    h("div.pair", bindingsTo(page, vhost, name), card("Settings", null, settings)));
  return [heading([h("a", { href: "#/queues" }, "Queues"), ` in ${visible(vhost)}`], [h("h1", visible(name)), marks], tools), why, details];
}

function missingExchange({ dead_letters_waiting: waiting }) {
  const fate = waiting ? `${plural(waiting, "dead letter")} cannot go on` : "dead letters reach no queue";
  return `The dead-letter exchange does not exist, so ${fate}.`;
}

/** The tiles before and after those of the rates. */
function queueTiles(queue, trend) {
  const { messages_ready: ready, messages_delayed: delayed, oldest_ready_seconds: readyS, oldest_unacked_seconds: unackedS } = queue;
  return [[
    ["Ready", count(ready), bytes(queue.message_bytes_ready)],
    ["Unacked", count(queue.messages_unacknowledged), `${bytes(queue.message_bytes_unacknowledged)}, ${plural(queue.consumers, "consumer")}`],
    delayed > 0 && ["Delayed", count(delayed), queue.dead_letters_waiting ? plural(queue.dead_letters_waiting, "dead letter") : "for a delay or a retry"],
  ], [
    ["Oldest ready", readyS === null ? UNKNOWN : duration(readyS), unackedS !== null && `oldest unacked: ${duration(unackedS)}`],
    ["Empty in", ...outlook(ready, trend)],
  ]];
}

/** `trend` is the change in Ready each second. */
function outlook(ready, trend) {
  if (!ready) return [UNKNOWN, "no backlog"];
  if (trend === null) return [UNKNOWN, "measuring"];
  if (trend < 0) return [duration(Math.max(1, ready / -trend)), `falling by ${rate(-trend)}/s`];
  return [UNKNOWN, trend > 0 ? `growing by ${rate(trend)}/s` : "not draining"];
}

function describe(queue) {
  const code = (value, note) => [h("code", shown(value)), note && h("span.quiet", ` ${note}`)];
  const [policy, own] = [queue.effective_policy_definition, queue.arguments];
  // A stream's age is given with a unit, and comes back in milliseconds.
  const { "max-age": maxAgeMs, ...limits } = queue.limits;
  const isSame = (one, other) => shown(one) === shown(other);
  // Where an argument and the policy both give a limit, only one of them holds.
  const loses = (key, value) => Object.hasOwn(limits, key) && !isSame(limits[key], value) && `but ${shown(limits[key])} holds`;
  const isIgnored = (key) => queue.ignored_arguments?.some((warning) => warning.startsWith(`'${key}'`));
  return facts([
    ["Policy", queue.policy ? h("a", { href: "#/policies" }, visible(queue.policy)) : h("span.quiet", "None")],
    ["Operator policy", queue.operator_policy && h("a", { href: "#/policies" }, visible(queue.operator_policy))],
    ...Object.entries(policy).map(([key, value]) => [visible(key), code(value, ["by policy", loses(key, value)].filter(Boolean).join(", "))]),
    ...Object.entries(own).filter(([key]) => key !== "x-queue-type")
      .map(([key, value]) => [visible(key), code(value, isIgnored(key) ? "has no effect" : loses(key.slice(2), value))]),
    ...Object.entries(limits).filter(([key]) => !(key in policy || `x-${key}` in own)).map(([key, value]) => [key, code(value, "by default")]),
    ["Keeps messages for", maxAgeMs === undefined ? null : span(maxAgeMs)],
    ["Copies", queue.members?.length > 1 ? `${queue.online.length} of ${plural(queue.members.length, "node")} are online` : null],
    ["Memory", bytes(queue.memory)],
    // On a stream these are shown only once they have happened.
    ...Object.entries(LOSSES).map(([name, label]) => [label, queue.stream && !queue.message_stats[name] ? null : count(queue.message_stats[name])]),
    ["Replaced by a later value", queue.messages_replaced ? count(queue.messages_replaced) : null],
    ["Removed or redriven", queue.messages_removed ? count(queue.messages_removed) : null],
  ]);
}
