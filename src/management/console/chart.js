// A line chart over time. Where nothing is known, it has a gap.

import { card, fill, h, svg } from "./dom.js";
import { clock, compact } from "./format.js";

const MARGIN = { left: 44, right: 6, top: 8, bottom: 22 };
const RULES = 4;

/** The least round number, of `RULES` whole steps, that is not under `value`. */
function ceiling(value) {
  const step = Math.max(1, value / RULES);
  const unit = 10 ** Math.floor(Math.log10(step));
  return [1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10].map((it) => it * unit).find((it) => it >= step && Number.isInteger(it)) * RULES;
}

function ago(seconds) {
  const [size, unit] = [[3600, "h"], [60, "min"]].find(([size]) => seconds >= size) ?? [1, "s"];
  return seconds ? `${seconds / size} ${unit} ago` : "now";
}

/** The runs of `points` that have no gap in them. */
function runsOf(points) {
  const runs = [];
  for (const point of points) runs.length && !point.isAfterGap ? runs.at(-1).push(point) : runs.push([point]);
  return runs;
}

/** Each series is `{ name, colour, filled, optional }`. An optional one is hidden while it is zero. */
export function chart(title, series, format) {
  const [plot, legend] = [svg("svg", { role: "img" }), h("div.legend")];
  let [points, now, span, pointer] = [[], 0, 30, null];

  function draw() {
    const { width, height } = plot.getBoundingClientRect();
    if (!width) return;
    const top = ceiling(Math.max(0, ...points.flatMap((point) => point.values)));
    const [left, right, floor] = [MARGIN.left, width - MARGIN.right, height - MARGIN.bottom];
    const x = (time) => (right - ((now - time) / span) * (right - left)).toFixed(1);
    const y = (value) => floor - (value / top) * (floor - MARGIN.top);
    const distance = (point) => Math.abs(x(point.time) - (pointer ?? right));
    const chosen = points.reduce((best, point) => (distance(point) <= distance(best) ? point : best), points[0]);
    const drawn = series.map((it, at) => ({ ...it, at })).filter((it) => chosen && (!it.optional || points.some((point) => point.values[it.at])));

    const rules = Array.from({ length: RULES + 1 }, (_, at) => (top * at) / RULES).map((value) => [
      svg("path.rule", { d: `M${left} ${Math.round(y(value)) + 0.5}H${right}` }),
      svg("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, compact(value)),
    ]);
    const times = [[span, "start"], [span / 2, "middle"], [0, "end"]].map(([seconds, anchor]) =>
      svg("text", { x: x(now - seconds), y: height - 4, "text-anchor": anchor }, ago(seconds)));
    const runs = runsOf(points);
    const curves = drawn.toReversed().map(({ colour, filled, at }) => {
      const line = (run) => `M${run.map((point) => `${x(point.time)} ${y(point.values[at]).toFixed(1)}`).join("L")}`;
      return svg(`g.series-${colour}`,
        filled && svg("path.area", { d: runs.map((run) => `${line(run)}V${floor}H${x(run[0].time)}Z`).join("") }),
        svg("path.line", { d: runs.map(line).join("") }),
        svg("circle", { cx: x(chosen.time), cy: y(chosen.values[at]), r: 4 }));
    });
    const isPointed = pointer !== null && chosen !== undefined;
    fill(plot, rules, times, isPointed && svg("path.cursor", { d: `M${x(chosen.time)} ${MARGIN.top}V${floor}` }), curves);
    fill(legend, isPointed && h("time", clock(chosen.time * 1000)),
      drawn.map(({ name, colour, at }) => h(`span.series-${colour}`, name, h("b", format(chosen.values[at])))));
    plot.setAttribute("aria-label", `${title}: ${drawn.map(({ name, at }) => `${name} ${format(chosen.values[at])}`).join(", ")}`);
  }

  const point = (where) => {
    pointer = where;
    draw();
  };
  plot.addEventListener("pointermove", (event) => point(event.clientX - plot.getBoundingClientRect().left));
  plot.addEventListener("pointerleave", () => point(null));
  new ResizeObserver(draw).observe(plot);

  /** Shows the `spanS` seconds before `nowS`. A point is `{ time, values, isAfterGap }`. */
  function show(all, nowS, spanS) {
    [points, now, span] = [all.filter((point) => point.time >= nowS - spanS), nowS, spanS];
    draw();
  }

  const node = card(title, legend, plot);
  node.classList.add("chart");
  return { node, show };
}
