// The two charts of a queue or a broker: the broker's history, and after it what the page has seen itself.

import { get, now } from "./api.js";
import { chart } from "./chart.js";
import { h } from "./dom.js";
import { count, rate } from "./format.js";

/** Each has its length and the step of its history, in seconds. */
const RANGES = { "5 min": [300, 5], "1 hour": [3600, 30], "1 day": [86_400, 600] };
const SHORTEST = "5 min";
/** The shortest range widens through these as its samples grow. */
const SPANS_S = [30, 60, 120, 300];
const HISTORY_MAX_AGE_S = 60;
/** A live rate is the average over about this long, and a trend over this long. */
const RATE_S = 1.5;
const TREND_S = 10;
const DEPTHS = ["messages_ready", "messages_unacknowledged", "messages_delayed"];

/**
 * `where` answers with `message_stats`, in which `inflow` names the count of what comes in. `depthsKey` names the
 * field that has the depths, unless they are in the answer itself.
 */
export function traffic(page, where, inflow, depthsKey) {
  const [ready, unacked] = [{ name: "Ready", colour: "ready", filled: true }, { name: "Unacked", colour: "unacked" }];
  const depth = chart("Messages", [
    ready,
    unacked,
    { name: "Delayed", colour: "delayed", optional: true },
  ], count);
  const flow = chart("Per second", [
    { name: "In", colour: "in" },
    { name: "Delivered", colour: "out", filled: true },
    { name: "Acked", colour: "acked" },
  ], rate);
  const counters = [inflow, "deliver_get", "ack"];
  const depthsOf = (answer) => (depthsKey ? answer[depthsKey] : answer);
  /** A sample is `{ time, depths, counts, rates, isAfterGap }`. The first after a gap has no rates. */
  let [past, live, pastReadAt, interruptions] = [[], [], 0, page.interruptions];
  let range = Object.hasOwn(RANGES, page.settings.get("range")) ? page.settings.get("range") : SHORTEST;

  function draw() {
    const time = now() / 1000;
    const all = [...past.filter((sample) => !(sample.time >= live[0]?.time)), ...live];
    const span = (range === SHORTEST && SPANS_S.find((span) => span >= time - (all[0]?.time ?? time))) || RANGES[range][0];
    depth.show(all.map((sample) => ({ ...sample, values: sample.depths })), time, span);
    const rated = all.map((sample, at) => ({ ...sample, values: sample.rates, isAfterGap: all[at - 1]?.isAfterGap }));
    flow.show(rated.filter((point) => point.values), time, span);
    for (const one of picker.children) one.ariaPressed = String(one.textContent === range);
  }

  async function readPast() {
    const [asked, [age, step]] = [range, RANGES[range]];
    const fields = [...DEPTHS.map((name) => (depthsKey ? `${depthsKey}.${name}` : name)), ...counters.map((name) => `message_stats.${name}`)];
    const columns = fields.map((field) => `${field}_details.samples`).join();
    const answer = await get(where, { lengths_age: age, lengths_incr: step, msg_rates_age: age, msg_rates_incr: step, columns });
    if (asked !== range) return;
    const byTime = (details) => new Map(details.samples.map((it) => [it.timestamp, it.sample]));
    const depths = DEPTHS.map((name) => byTime(depthsOf(answer)[`${name}_details`]));
    const counts = counters.map((name) => byTime(answer.message_stats[`${name}_details`]));
    const samples = [...counts[0].keys()].filter((ms) => depths[0].has(ms)).reverse()
      .map((ms) => ({ time: ms / 1000, depths: depths.map((it) => it.get(ms)), counts: counts.map((it) => it.get(ms)) }));
    // The broker gives zeros for the time before it started, of which it knows nothing.
    const first = samples.findIndex((sample) => [...sample.depths, ...sample.counts].some(Boolean));
    past = first < 0 ? [] : samples.slice(first).map((sample, at, all) => ({ ...sample, rates: all[at - 1] && ratesBetween(all[at - 1], sample) }));
    pastReadAt = range === SHORTEST ? Infinity : now() / 1000;
    draw();
  }

  const pick = (name) => {
    [range, pastReadAt] = [name, 0];
    page.remember({ range: name !== SHORTEST && name });
    page.refresh();
  };
  const picker = h("div.segments", { role: "group", "aria-label": "Range of the charts" },
    Object.keys(RANGES).map((name) => h("button", { type: "button", onclick: () => pick(name) }, name)));
  page.poll(() => now() / 1000 - pastReadAt > HISTORY_MAX_AGE_S && readPast());
  // While the broker is silent the lines recede, so that the last sample does not pass for the present.
  const ticker = setInterval(() => (picker.isConnected ? page.main.dataset.state === "stale" && draw() : clearInterval(ticker)), 1000);

  /** The newest sample that is at least `seconds` old and has no gap after it, or else the oldest such. */
  const before = (seconds) => live.findLast((sample, at) => sample.isAfterGap || at === 0 || live.at(-1).time - sample.time >= seconds);

  /**
   * Adds a sample. Returns the `rates` in, delivered and acked, and the `trend`: by how much Ready changes each
   * second. Each is null if it is not known yet.
   */
  function add(answer) {
    // A stream counts all that it keeps as ready, and nothing as unacked.
    if (answer.stream) [ready.name, unacked.optional] = ["Kept", true];
    const stats = answer.message_stats;
    const sample = { time: now() / 1000, depths: DEPTHS.map((name) => depthsOf(answer)[name]), counts: counters.map((name) => stats[name]) };
    // Counts fall when the broker restarts, or a queue is declared anew.
    sample.isAfterGap = live.length > 0 && (interruptions !== page.interruptions || sample.counts.some((it, at) => it < live.at(-1).counts[at]));
    interruptions = page.interruptions;
    live = [...live.filter((old) => sample.time - old.time <= SPANS_S.at(-1)), sample];
    const [recent, old] = [before(RATE_S), before(TREND_S)];
    if (sample.time - recent.time >= 0.5) sample.rates = ratesBetween(recent, sample);
    draw();
    return {
      rates: sample.rates ?? sample.counts.map((count) => (count ? null : 0)),
      trend: sample.time - old.time >= RATE_S ? trendBetween(old, sample) : null,
    };
  }

  return { node: h("section.traffic", picker, h("div.pair", depth.node, flow.node)), add };
}

const ratesBetween = (old, sample) => sample.counts.map((it, at) => Math.max(0, it - old.counts[at]) / (sample.time - old.time));

/** Messages that only move between Ready, Unacked and Delayed make no trend. */
function trendBetween(old, sample) {
  const changes = sample.depths.map((depth, at) => depth - old.depths[at]);
  const [ready, all] = [changes[0], changes.reduce((sum, change) => sum + change)];
  return (ready * all > 0 ? Math.sign(ready) * Math.min(Math.abs(ready), Math.abs(all)) : 0) / (sample.time - old.time);
}
