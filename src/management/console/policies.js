// Policies.

import { call, create, path } from "./api.js";
import { ask, choice, confirm, readTable, table, text } from "./dialog.js";
import { badges, button, h, heading } from "./dom.js";
import { pairs } from "./format.js";
import { countColumn, scope, vhostColumn, vhostField } from "./queues.js";
import { listing } from "./table.js";

export function policiesPage(page) {
  const mayEdit = page.can("policymaker");
  const remove = ({ vhost, name }) =>
    confirm(`Delete ${name}?`, "Its queues and exchanges stop following it at once.", "Delete", () => call("DELETE", path("policies", vhost, name)));
  const columns = [
    { title: "Name", sort: "name", cell: (it) => h("span.name", it.name) },
    vhostColumn(page),
    { title: "Pattern", cell: (it) => h("code", it.pattern) },
    { title: "Applies to", cell: (it) => it["apply-to"] },
    { title: "Definition", cell: (it) => badges(pairs(it.definition)) },
    countColumn("Priority", "priority"),
    mayEdit && { number: true, cell: (it) => [button("Edit", () => edit(page, it), "plain"), button("Delete", () => remove(it), "plain")] },
  ];
  return [
    heading(scope(page), h("h1", "Policies"), mayEdit && button("New policy", () => edit(page), "primary")),
    listing(page, path("policies", page.vhost), { noun: "policies", columns, key: (it) => [it.vhost, it.name] }),
  ];
}

function edit(page, old) {
  const fields = [
    !old && [text("name", "Name", { required: true }), vhostField(page)],
    text("pattern", "Pattern", { value: old?.pattern, placeholder: "^orders\\.", hint: "A regular expression for names." }),
    choice("sort", "Applies to", ["queues", "classic_queues", "quorum_queues", "streams", "exchanges", "all"], old?.["apply-to"]),
    text("priority", "Priority", { type: "number", required: true, value: old?.priority ?? 0, hint: "Only the highest that matches applies." }),
    table("definition", "Definition", "max-length = 10000\nmessage-ttl = 60000", old?.definition),
  ];
  ask(old ? `Edit ${old.name}` : "New policy", fields, "Save", ({ name, vhost, pattern, sort, priority, definition }) => {
    const policy = { pattern, "apply-to": sort, priority, definition: readTable(definition), dialect: old?.dialect };
    return old ? call("PUT", path("policies", old.vhost, old.name), policy) : create(path("policies", vhost, name), policy);
  });
}
