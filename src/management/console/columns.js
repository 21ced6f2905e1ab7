// Columns and fields that several pages have.

import { choice } from "./dialog.js";
import { h } from "./dom.js";
import { figure, rate, visible } from "./format.js";

export const scope = (page) => (page.vhost === null ? "All virtual hosts" : `Virtual host ${visible(page.vhost)}`);

export const nameColumn = (title = "Name", field = "name") => ({ title, sort: field, cell: (it) => h("span.name", visible(it[field])) });

export const vhostColumn = (page) =>
  page.vhost === null && page.vhosts.length > 1 && { title: "Virtual host", sort: "vhost", cell: (it) => h("span.quiet", visible(it.vhost)) };

export const countColumn = (title, field) => ({ title, number: true, sort: field, cell: (it) => figure(it[field]) });

/** For a list that has `counts`. */
export const rateColumn = (title, name) => ({
  title,
  number: true,
  sort: `message_stats.${name}_details.rate`,
  cell: (it) => figure(it.recent.rates[name], rate),
});

/** Whether something can be made in the chosen virtual host, or with none chosen in any, if it can in `vhosts`. */
export const canMakeIn = (page, vhosts) => (page.vhost === null ? vhosts.length > 0 : vhosts.includes(page.vhost));

export const vhostField = (page, vhosts = page.vhosts) => choice("vhost", "Virtual host", vhosts, page.vhost);
