// Live line charts. Their history is what this page has seen, so the broker keeps none.

import { card, fill, h, svg } from "./dom.js";
import { compact, count, rate } from "./format.js";

/** The chart widens through these as its history grows. */
const SPANS_S = [30, 60, 120, 300];
const MARGIN = { left: 44, right: 6, top: 8, bottom: 22 };
const RULES = 4;
/** A rate is the average over this many samples. */
const SMOOTHING = 2;

/** The least round number, of `RULES` whole steps, that is not under `value`. */
function ceiling(value) {
  const step = Math.max(1, value / RULES);
  const unit = 10 ** Math.floor(Math.log10(step));
  return [1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10].map((it) => it * unit).find((it) => it >= step && Number.isInteger(it)) * RULES;
}

/** Each series is `{ name, colour, filled, optional }`. An optional one is hidden while it is zero. */
function chart(title, series, format) {
  const [plot, legend, points] = [svg("svg", { role: "img" }), h("div.legend"), []];
  let pointer = null;

  function draw() {
    const { width, height } = plot.getBoundingClientRect();
    if (!points.length || !width) return;
    const now = points.at(-1).time;
    const span = SPANS_S.find((span) => span >= now - points[0].time) ?? SPANS_S.at(-1);
    const top = ceiling(Math.max(...points.flatMap((point) => point.values)));
    const [left, right, floor] = [MARGIN.left, width - MARGIN.right, height - MARGIN.bottom];
    const x = (time) => right - ((now - time) / span) * (right - left);
    const y = (value) => floor - (value / top) * (floor - MARGIN.top);
    const distance = (point) => Math.abs(x(point.time) - (pointer ?? right));
    const chosen = points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
    const drawn = series.map((it, at) => ({ ...it, at })).filter((it) => !it.optional || points.some((point) => point.values[it.at]));

    const rules = Array.from({ length: RULES + 1 }, (_, at) => (top * at) / RULES).map((value) => [
      svg("path.rule", { d: `M${left} ${Math.round(y(value)) + 0.5}H${right}` }),
      svg("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, compact(value)),
    ]);
    const ago = (seconds) => (seconds % 60 ? `${seconds} s ago` : `${seconds / 60} min ago`);
    const times = [[span, "start"], [span / 2, "middle"], [0, "end"]].map(([seconds, anchor]) =>
      svg("text", { x: x(now - seconds), y: height - 4, "text-anchor": anchor }, seconds ? ago(seconds) : "now"));
    const curves = drawn.toReversed().map(({ colour, filled, at }) => {
      const line = `M${points.map((point) => `${x(point.time).toFixed(1)} ${y(point.values[at]).toFixed(1)}`).join("L")}`;
      return svg(`g.series-${colour}`,
        filled && svg("path.area", { d: `${line}V${floor}H${x(points[0].time)}Z` }),
        svg("path.line", { d: line }),
        svg("circle", { cx: x(chosen.time), cy: y(chosen.values[at]), r: 4 }));
    });
    const cursor = pointer !== null && svg("path.cursor", { d: `M${x(chosen.time)} ${MARGIN.top}V${floor}` });
    fill(plot, rules, times, cursor, curves);
    fill(legend, drawn.map(({ name, colour, at }) => h(`span.series-${colour}`, name, h("b", format(chosen.values[at])))));
    plot.setAttribute("aria-label", `${title}: ${drawn.map(({ name, at }) => `${name} ${format(chosen.values[at])}`).join(", ")}`);
  }

  const point = (where) => {
    pointer = where;
    draw();
  };
  plot.addEventListener("pointermove", (event) => point(event.clientX - plot.getBoundingClientRect().left));
  plot.addEventListener("pointerleave", () => point(null));
  new ResizeObserver(draw).observe(plot);

  /** A stand-in is shown only until the next point comes. */
  function add(time, values, isStandIn = false) {
    if (points.at(-1)?.isStandIn) points.pop();
    points.push({ time, values, isStandIn });
    while (time - points[0].time > SPANS_S.at(-1)) points.shift();
    draw();
  }

  const node = card(title, legend, plot);
  node.classList.add("chart");
  return { node, add };
}

/** The two charts of a queue or a broker. `inflow` names the count in `message_stats` of what comes in. */
export function traffic(inflow) {
  const depth = chart("Messages", [
    { name: "Ready", colour: "ready", filled: true },
    { name: "Unacked", colour: "unacked" },
    { name: "Delayed", colour: "delayed", optional: true },
  ], count);
  const flow = chart("Per second", [
    { name: "In", colour: "in" },
    { name: "Delivered", colour: "out", filled: true },
    { name: "Acked", colour: "acked" },
  ], rate);
  const names = [inflow, "deliver_get", "ack"];
  const samples = [];
  let rates;

  /** Adds a sample, and returns the rates in, delivered and acked. */
  function add(depths, stats) {
    const time = performance.now() / 1000;
    depth.add(time, [depths.messages_ready, depths.messages_unacknowledged, depths.messages_delayed]);
    if (samples.length && time - samples.at(-1).time < 0.5) return rates;
    const old = samples[0];
    const since = (name) => Math.max(0, stats[name] - old.stats[name]) / (time - old.time);
    rates = names.map((name) => (old ? since(name) : stats[`${name}_details`].rate));
    samples.push({ time, stats });
    if (samples.length > SMOOTHING) samples.shift();
    // The broker's own rate may be the average of minutes.
    flow.add(time, rates, !old);
    return rates;
  }

  return { node: h("div.pair", depth.node, flow.node), add };
}
