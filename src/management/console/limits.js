// The limits of virtual hosts and of users, and how much of each is in use.

import { call, checkUnchanged, find, get, path } from "./api.js";
import { nameColumn, scope, vhostField } from "./columns.js";
import { ask, beside, text } from "./dialog.js";
import { button, h, heading, meter, notice, state } from "./dom.js";
import { count, visible } from "./format.js";
import { actions, listing } from "./table.js";

const totalOf = async (where) => (await get(where, { page: 1, page_size: 1, columns: "name" })).total_count;

/** By the field that names the owner. `nouns` are what can be limited, and `usage` counts each of them. */
const OWNERS = {
  vhost: {
    title: "Virtual host",
    nouns: ["connections", "queues"],
    field: vhostField,
    usage: (vhost) => Promise.all([totalOf(path("vhosts", vhost, "connections")), totalOf(path("queues", vhost))]),
  },
  user: {
    title: "User",
    nouns: ["connections", "channels"],
    field: () => text("user", "User", { required: true }),
    async usage(user) {
      const connections = await get(path("connections", "username", user), { columns: "channels" });
      return [connections.length, connections.reduce((sum, it) => sum + it.channels, 0)];
    },
  },
};

/** A negative limit allows any number. */
const limitOf = (row, noun) => (row?.value[`max-${noun}`] >= 0 ? row.value[`max-${noun}`] : null);

function usageCell(used, limit) {
  if (limit === null) return h("span.quiet", `${count(used)}, no limit`);
  return meter(used < limit ? "out" : "ready", limit ? used / limit : 1, [`${count(used)} of ${count(limit)}`, used >= limit && state("warn", "Full")]);
}

export function limitsPage(page) {
  const isAdministrator = page.can("administrator");
  const list = (kind, where) => {
    const { title, nouns, usage } = OWNERS[kind];
    const column = (noun, at) => ({ title: noun[0].toUpperCase() + noun.slice(1), long: true, cell: (it) => usageCell(it.usage[at], limitOf(it, noun)) });
    return listing(page, where, {
      noun: `limits on ${title.toLowerCase()}s`,
      title: `${title}s`,
      tool: isAdministrator && button(`Limit a ${title.toLowerCase()}`, () => edit(page, kind)),
      key: (it) => it[kind],
      complete: async (it) => ({ ...it, usage: await usage(it[kind]) }),
      columns: [nameColumn(title, kind), ...nouns.map(column), isAdministrator && actions(["Edit", (it) => edit(page, kind, it)])],
    });
  };
  return [heading(scope(page), h("h1", "Limits")), list("vhost", path("vhost-limits", page.vhost)), isAdministrator && list("user", "user-limits")];
}

function edit(page, kind, old) {
  const { title, nouns, field, usage } = OWNERS[kind];
  const number = (noun) => text(noun, `Most ${noun}`, { value: limitOf(old, noun), inputmode: "numeric", pattern: "[0-9]{1,15}", title: "A whole number" });
  const fields = [!old && field(page), beside(nouns.map(number)), h("p.quiet", "Leave one empty for no limit. A limit refuses new ones, and closes or deletes nothing.")];
  const ownerOf = (values) => (old ?? values)[kind];

  async function check(owner) {
    const rows = await find(path(`${kind}-limits`, owner));
    if (!rows) throw new Error(`There is no ${title.toLowerCase()} ${visible(owner)}.`);
    if (old) checkUnchanged(rows[0], old, ["value"]);
    else if (rows.length) throw new Error("It has limits already. Edit those to change them.");
  }

  async function review(values) {
    await check(ownerOf(values));
    const used = await usage(ownerOf(values));
    const warnings = nouns.map((noun, at) => values[noun] !== "" && Number(values[noun]) !== limitOf(old, noun) && Number(values[noun]) <= used[at] &&
      notice("warn", `With ${count(used[at])} in use, new ${noun} will be refused from now on.`));
    return warnings.some(Boolean) ? { body: warnings, verb: "Save anyway" } : null;
  }

  ask(old ? `The limits of ${visible(old[kind])}` : `Limit a ${title.toLowerCase()}`, fields, "Save", async (values) => {
    await check(ownerOf(values));
    for (const noun of nouns) {
      const [where, value] = [path(`${kind}-limits`, ownerOf(values), `max-${noun}`), values[noun] === "" ? null : Number(values[noun])];
      if (value !== limitOf(old, noun)) await (value === null ? call("DELETE", where) : call("PUT", where, { value }));
    }
  }, { review });
}
