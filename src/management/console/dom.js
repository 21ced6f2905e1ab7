// Builds elements. Strings only ever become text nodes or attribute values, never markup.

const SVG = "http://www.w3.org/2000/svg";

const ICONS = {
  overview: "M3 12h4l3-8 4 16 3-8h4",
  queues: "M4 6h16M4 12h16M4 18h10",
  exchanges: "M3 12h6l6-6h6M9 12l6 6h6M18 3l3 3-3 3M18 15l3 3-3 3",
  connections: "M9 3v5M15 3v5M6 8h12v4a6 6 0 0 1-12 0zM12 18v3",
  policies: "M4 7h9M17 7h3M4 17h3M11 17h9M17 4v6M7 14v6",
  vhosts: "M12 3l9 5-9 5-9-5zM3 13l9 5 9-5",
  users: "M12 12a4 4 0 1 0 0-8 4 4 0 0 0 0 8zM4 21a8 7 0 0 1 16 0",
  shovels: "M3 5h5v14H3zM21 5v14M8 12h9M14 9l3 3-3 3",
  limits: "M4.5 18a9 9 0 1 1 15 0M12 14l4-5",
  cluster: "M12 8a2.5 2.5 0 1 0 0-5 2.5 2.5 0 0 0 0 5zM5 20a2.5 2.5 0 1 0 0-5 2.5 2.5 0 0 0 0 5zM19 20a2.5 2.5 0 1 0 0-5 2.5 2.5 0 0 0 0 5zM10.7 7.7l-4.4 7.6M13.3 7.7l4.4 7.6M7.5 17.5h9",
  events: "M12 7v5l3 2M3.5 9A9 9 0 1 1 3 12M3 4v5h5",
  password: "M8 19a4 4 0 1 0 0-8 4 4 0 0 0 0 8zM11 12l9-9M16 7l3 3",
  theme: "M20 14.5A8 8 0 1 1 9.5 4a7 7 0 0 0 10.5 10.5z",
  leave: "M10 4H5v16h5M10 12h10M16 8l4 4-4 4",
  good: "M12 21a9 9 0 1 0 0-18 9 9 0 0 0 0 18zM8 12l3 3 5-6",
  calm: "M12 21a9 9 0 1 0 0-18 9 9 0 0 0 0 18zM12 11v5M12 8v.1",
  warn: "M12 21a9 9 0 1 0 0-18 9 9 0 0 0 0 18zM12 8v5M12 16v.1",
  bad: "M12 3l10 17H2zM12 10v4M12 17v.1",
};

const present = (children) => children.flat(Infinity).filter((child) => child !== false && child != null && child !== "");

function build(node, classes, rest) {
  const first = rest[0];
  const attributes = first?.constructor === Object ? rest.shift() : {};
  node.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...present(rest));
  return node;
}

/** `h("p.quiet", { title: "…" }, "text", child)`. The attributes may be left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes, rest);
}

/** Like `h`, for SVG. */
export function svg(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS(SVG, tag), classes, rest);
}

/** Replaces the children only if they differ, so that focus and selection outlive a refresh. */
export function fill(parent, ...children) {
  const next = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const old = parent.childNodes;
  if (next.length !== old.length || next.some((node, at) => !node.isEqualNode(old[at]))) {
    parent.replaceChildren(...next);
  }
}

export const icon = (name) =>
  svg("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: ICONS[name] }));

export const brand = (tag) => h(`${tag}.brand`, h("img", { src: "console/icon.svg", alt: "" }), "Leveret");

/** `kind` is classes, such as `"primary.danger"`. */
export const button = (label, onclick, kind = "") => h(`button.${kind}`, { type: "button", onclick }, label);

/** Null if there are none. */
export const badges = (...words) => (present(words).length ? h("span.badges", present(words).map((word) => h("span.badge", word))) : null);

/** `tone` is good, calm, warn or bad. */
export const state = (tone, text, title) => h(`span.state.${tone}`, { title }, text);

export const notice = (tone, text, tool) => h(`p.notice.${tone}`, icon(tone), h("span", text), tool);

export const card = (title, tools, ...body) => h("section.card", h("header", h("h2", title), tools), body);

export const heading = (above, title, ...tools) =>
  h("header.heading", h("div", h("p.above", above), h("div.row", title)), h("div.row.tools", tools));

/** Rows of `[name, value]`. Those without a value are left out. */
export const facts = (rows) =>
  h("dl.facts", rows.filter(([, value]) => value != null).map(([name, value]) => [h("dt", name), h("dd", value)]));

/** Rows of `[label, figure, note]`, for a `dl.tiles`. */
export const tiles = (rows) =>
  rows.filter(Boolean).map(([label, figure, note]) => h("div", h("dt", label), h("dd", h("strong", figure), h("small", note))));

export function meter(series, part, text) {
  const bar = h("b");
  bar.style.width = `${Math.round(Math.min(1, part) * 100)}%`;
  return h(`span.meter.series-${series}`, h("i", bar), text);
}

export function toast(text) {
  const line = h("p", text);
  document.getElementById("toasts").append(line);
  setTimeout(() => line.remove(), 5000);
}

/** What last had the focus outside a dialogue, and the card that it was in. */
let focused = {};

addEventListener("focusin", ({ target }) => {
  if (!target.closest("dialog")) focused = { node: target, card: target.closest(".card") };
});

/** If what had the focus has gone, gives it to its like, or else to its card or the page, so that Tab goes on from there. */
export function restoreFocus() {
  const { node, card } = focused;
  const isUsable = (it) => it?.checkVisibility() && !it.disabled;
  if (!node || isUsable(node) || ![document.body, node].includes(document.activeElement)) return;
  // Another row's button looks the same, but acts on something else.
  const like = !node.closest("tr, details") && [...document.querySelectorAll(`#root ${node.localName}`)].find((it) => it.isEqualNode(node));
  const next = [like || null, card, document.querySelector("main")].find(isUsable);
  if (next === card) card.tabIndex = -1;
  next?.focus({ preventScroll: true });
}
