// Tables that are refreshed in place, and lists that the broker filters, sorts and pages.

import { get } from "./api.js";
import { button, fill, h } from "./dom.js";
import { count } from "./format.js";

const PAGE_SIZE = 50;
const TYPING_PAUSE_MS = 150;

/** A column is `{ title, cell, number, sort }`. `key` tells one item from another. */
export function table(columns, key, empty, titleOf = (column) => column.title) {
  columns = columns.filter(Boolean);
  const cell = (tag, column, ...rest) => h(column.number ? `${tag}.number` : tag, ...rest);
  const heads = columns.map((it) => cell("th", it, { scope: "col" }, it.title ? titleOf(it) : h("span.unseen", "Actions")));
  const body = h("tbody");
  const grid = h("div.scroll", { hidden: true }, h("table", h("thead", h("tr", heads)), body));
  const nothing = h("p.empty", { hidden: true });
  let rows = new Map();

  function show(items, instead = empty) {
    const focused = document.activeElement;
    const next = new Map();
    for (const item of items) {
      const id = JSON.stringify(key(item));
      const row = rows.get(id) ?? { item: {}, node: h("tr", columns.map((column) => cell("td", column))) };
      // The same object is kept, so that a button that was not replaced acts on what is current.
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

/** A card with the list at `where`, a page at a time. It refreshes itself for as long as `page` is open. */
export function listing(page, where, { noun, columns, key, fields, title, tool }) {
  const query = { page: 1, page_size: PAGE_SIZE, ...(fields && { columns: fields }) };
  const change = (changes) => {
    Object.assign(query, changes);
    page.refresh();
  };
  const sortBy = (column) => {
    const reverse = query.sort === column.sort ? !query.sort_reverse : Boolean(column.number);
    for (const head of rows.heads) head.removeAttribute("aria-sort");
    rows.heads[rows.columns.indexOf(column)].setAttribute("aria-sort", reverse ? "descending" : "ascending");
    change({ page: 1, sort: column.sort, sort_reverse: reverse });
  };
  const rows = table(columns, key, `There are no ${noun}.`, (it) =>
    it.sort ? button(it.title, () => sortBy(it)) : it.title);

  let typing;
  const oninput = ({ target }) => {
    clearTimeout(typing);
    typing = setTimeout(() => change({ page: 1, name: target.value }), TYPING_PAUSE_MS);
  };
  const search = h("input", { type: "search", placeholder: "Filter by name  ( / )", "aria-label": `Filter ${noun}`, oninput });
  const [total, range] = [h("span.quiet"), h("span")];
  const previous = button("Previous", () => change({ page: Math.max(1, query.page - 1) }));
  const next = button("Next", () => change({ page: query.page + 1 }));
  const pager = h("div.pager", { hidden: true }, range, previous, next);

  page.poll(async () => {
    const answer = await get(where, query).catch((error) => {
      if (error.status !== 400 || query.page === 1) throw error;
      // The list has shrunk under this page.
      query.page = 1;
      return get(where, query);
    });
    rows.show(answer.items, query.name ? `No ${noun} match that filter.` : undefined);
    const before = (answer.page - 1) * PAGE_SIZE;
    fill(total, query.name ? `${count(answer.filtered_count)} of ${count(answer.total_count)}` : `${count(answer.total_count)} in all`);
    fill(range, `${count(before + 1)}–${count(before + answer.item_count)} of ${count(answer.filtered_count)}`);
    pager.hidden = answer.page_count < 2;
    previous.disabled = answer.page === 1;
    next.disabled = answer.page >= answer.page_count;
  });
  return h("section.card", h("header", title ? h("h2", title) : search, tool || total), rows.node, pager);
}
