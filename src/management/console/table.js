// Tables that are refreshed in place, and lists that the broker filters, sorts and pages.

import { get } from "./api.js";
import { button, fill, h } from "./dom.js";
import { count } from "./format.js";

const PAGE_SIZE = 50;
const TYPING_PAUSE_MS = 150;
/** Where there is little room, a table with more columns shows each row as a block. */
const MAX_NARROW_COLUMNS = 3;

/** A column is `{ title, cell, number, sort, long }`. A `long` one gets a whole line of a block. `key` tells one item from another. */
export function table(columns, key, empty, titleOf = (column) => column.title) {
  columns = columns.filter(Boolean);
  const cell = (tag, { number, long }, ...rest) => h(`${tag}.${number ? "number" : ""}.${long ? "long" : ""}`, ...rest);
  const heads = columns.map((it) => cell("th", it, { scope: "col" }, it.title ? titleOf(it) : h("span.unseen", "Actions")));
  const body = h("tbody");
  const grid = h("div.scroll", { hidden: true }, h(columns.length > MAX_NARROW_COLUMNS ? "table.wide" : "table", h("thead", h("tr", heads)), body));
  const nothing = h("p.empty", { hidden: true });
  let rows = new Map();

  function show(items, instead = empty) {
    const focused = document.activeElement;
    const next = new Map();
    for (const item of items) {
      const id = JSON.stringify(key(item));
      const row = rows.get(id) ?? { item: {}, node: h("tr", columns.map((column) => cell("td", column, { "data-title": column.title }))) };
      // The same object is kept, so that a button that was not replaced acts on what is current.
      for (const field of Object.keys(row.item)) delete row.item[field];
      Object.assign(row.item, item);
      columns.forEach((column, at) => fill(row.node.cells[at], column.cell(row.item)));
      next.set(id, row);
    }
    for (const [id, row] of rows) if (!next.has(id)) row.node.remove();
    [...next.values()].forEach(({ node }, at) => node === body.rows[at] || body.insertBefore(node, body.rows[at]));
    if (focused !== document.activeElement) focused.focus({ preventScroll: true });
    rows = next;
    grid.hidden = items.length === 0;
    nothing.hidden = !grid.hidden;
    fill(nothing, instead);
  }

  return { node: h("div", grid, nothing), show, columns, heads };
}

/** A column of buttons. Each is `[label, act, isShown]`, and `act` gets the item as it is at the click. */
export const actions = (...buttons) => ({
  number: true,
  cell: (item) => buttons.map(([label, act, isShown = () => true]) => isShown(item) && button(label, () => act({ ...item }), "plain")),
});

/**
 * A card with the list at `where`, a page at a time. It refreshes itself for as long as `page` is open, and keeps its
 * filter, order and page in the address.
 *
 * A list with a `title` has no filter. `query` returns more for the request, and `complete` may add to each item.
 * With `counts`, which returns those of an item, each item has as `recent` what `Rates` has observed of them.
 */
export function listing(page, where, { noun, columns, key, fields, title, tool, filterBy = "name", query = () => ({}), counts, complete = (it) => it }) {
  const prefix = title ? `${noun.replaceAll(" ", "-")}.` : "";
  const setting = (name) => page.settings.get(prefix + name);
  const remember = (changes) => page.remember(Object.fromEntries(Object.entries(changes).map(([name, value]) => [prefix + name, value])));
  const change = (changes) => {
    remember({ page: null, ...changes });
    page.refresh();
  };
  const sortBy = ({ sort, number }) => change({ sort, reverse: setting("sort") === sort ? !setting("reverse") : number });
  const rows = table(columns, key, `There are no ${noun}.`, (it) => (it.sort ? button(it.title, () => sortBy(it)) : it.title));

  let typing;
  const oninput = ({ target }) => {
    remember({ page: null, filter: target.value });
    clearTimeout(typing);
    typing = setTimeout(() => page.refresh(), TYPING_PAUSE_MS);
  };
  const search = h("input", { type: "search", placeholder: `Filter by ${filterBy}  ( / )`, "aria-label": `Filter ${noun}`, value: setting("filter"), oninput });
  const [total, range] = [h("span.quiet"), h("span")];
  const number = () => Number(setting("page")) || 1;
  const previous = button("Previous", () => change({ page: number() > 2 && number() - 1 }));
  const next = button("Next", () => change({ page: number() + 1 }));
  const pager = h("div.pager", { hidden: true }, range, previous, next);

  const read = () => get(where, {
    ...query(),
    page: number(),
    page_size: PAGE_SIZE,
    ...(fields && { columns: fields }),
    ...(setting("filter") && { search: setting("filter") }),
    ...(setting("sort") && { sort: setting("sort"), sort_reverse: Boolean(setting("reverse")) }),
  });
  page.poll(async () => {
    const [filter, sort, order] = [setting("filter"), setting("sort"), setting("reverse") ? "descending" : "ascending"];
    const answer = await read().catch((error) => {
      if (error.status !== 400 || number() === 1) throw error;
      // The list has shrunk under this page.
      remember({ page: null });
      return read();
    });
    const items = counts ? answer.items.map((it) => ({ ...it, recent: page.rates.observe([noun, key(it)], counts(it)) })) : answer.items;
    rows.show(await Promise.all(items.map(complete)), filter ? `No ${noun} match that filter.` : undefined);
    rows.columns.forEach((column, at) => (rows.heads[at].ariaSort = column.sort === sort ? order : null));
    const before = (answer.page - 1) * PAGE_SIZE;
    fill(total, filter ? `${count(answer.filtered_count)} of ${count(answer.total_count)}` : `${count(answer.total_count)} in all`);
    fill(range, `${count(before + 1)}–${count(before + answer.item_count)} of ${count(answer.filtered_count)}`);
    pager.hidden = answer.page_count < 2;
    previous.disabled = answer.page === 1;
    next.disabled = answer.page >= answer.page_count;
  });
  return h("section.card", h("header", title ? h("h2", title) : search, tool || total), rows.node, pager);
}
