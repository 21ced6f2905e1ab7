// Users and their tags.

import { call, create, path, replace } from "./api.js";
import { nameColumn } from "./columns.js";
import { ask, check, confirm, text } from "./dialog.js";
import { badges, button, h, heading, notice } from "./dom.js";
import { visible } from "./format.js";
import { permissionCard } from "./permissions.js";
import { actions, listing } from "./table.js";
import { topicPermissionCard } from "./topics.js";

const TAGS = {
  management: "this console, for the user's own vhosts",
  policymaker: "that, and their policies",
  monitoring: "to see every vhost, connection and event",
  administrator: "all of that, and users, vhosts and definitions",
  impersonator: "to publish as another user",
};

export function usersPage(page) {
  const remove = ({ name }) =>
    confirm(`Delete ${visible(name)}?`, `${name === page.user ? "This is you. " : ""}The user's permissions are lost, and the connections closed.`,
      "Delete", () => call("DELETE", path("users", name)));
  const users = [
    nameColumn(),
    { title: "Tags", long: true, cell: (it) => badges(it.tags.map(visible)) },
    { title: "Password", long: true, cell: (it) => h("span.quiet", it.password_hash ? `Hashed with ${it.hashing_algorithm.split("_").at(-1)}` : "None") },
    actions(["Edit", (it) => editUser(page, it)], ["Delete", remove]),
  ];
  return [
    heading("Administration", h("h1", "Users"), button("New user", () => editUser(page), "primary")),
    listing(page, "users", { noun: "users", columns: users, key: (it) => it.name }),
    permissionCard(page),
    topicPermissionCard(page),
  ];
}

function editUser(page, old) {
  // A tag that means nothing to Leveret may to another tool, so it stays unless it is unticked.
  const all = [...new Set([...Object.keys(TAGS), ...(old?.tags ?? [])])];
  const box = (tag, at) =>
    check(`tag${at}`, [h("b", visible(tag)), h("span.quiet", ` ${Object.hasOwn(TAGS, tag) ? TAGS[tag] : "allows nothing"}`)], old?.tags.includes(tag));
  const fields = [
    !old && text("name", "Name", { required: true }),
    text("password", "Password", { type: "password", autocomplete: "new-password", required: !old, hint: old && "Leave it empty to keep the password." }),
    h("fieldset", h("legend", "Tags. With none, the user has only AMQP."), all.map(box)),
  ];
  const tagsOf = (values) => all.filter((_, at) => values[`tag${at}`]);
  const review = (values) => old?.name === page.user && !tagsOf(values).includes("administrator") &&
    { body: notice("bad", "This is you. You will no longer be an administrator, and cannot undo that."), verb: "Step down", danger: true };
  ask(old ? `Edit ${visible(old.name)}` : "New user", fields, "Save", (values) => {
    const { name, password } = values;
    if (!old) return create(path("users", name), { password, tags: tagsOf(values) });
    const secret = password ? { password } : { password_hash: old.password_hash, hashing_algorithm: old.hashing_algorithm };
    return replace(path("users", old.name), old, ["tags", "password_hash"], { tags: tagsOf(values), ...secret });
  }, { review: (values) => review(values) || null });
}
