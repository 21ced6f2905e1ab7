// Users and their permissions.

import { call, create, find, path, replace } from "./api.js";
import { nameColumn, vhostField } from "./columns.js";
import { ask, beside, check, confirm, text } from "./dialog.js";
import { badges, button, h, heading, notice } from "./dom.js";
import { visible } from "./format.js";
import { actions, listing } from "./table.js";

const TAGS = {
  management: "this console, for the user's own vhosts",
  policymaker: "that, and their policies",
  monitoring: "to see every vhost, connection and event",
  administrator: "all of that, and users, vhosts and definitions",
  impersonator: "to publish as another user",
};

/** For each right, its label and what it allows. */
const RIGHTS = {
  configure: ["Configure", "The queues and exchanges to declare and delete."],
  write: ["Write", "The exchanges to publish to, and the queues to bind."],
  read: ["Read", "The queues to consume from, browse and purge, and the exchanges to bind to."],
};

export const patternColumn = (title, right) =>
  ({ title, cell: (it) => (it[right] ? h("code", visible(it[right])) : h("span.quiet", "Nothing")) });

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
  const revoke = ({ user, vhost }) =>
    confirm(`Shut ${visible(user)} out of ${visible(vhost)}?`, "The user's connections to it are closed.", "Revoke", () =>
      call("DELETE", path("permissions", vhost, user)));
  const permissions = [
    nameColumn("User", "user"),
    { title: "Virtual host", sort: "vhost", cell: (it) => visible(it.vhost) },
    ...Object.entries(RIGHTS).map(([right, [title]]) => patternColumn(title, right)),
    actions(["Edit", (it) => editPermission(page, it)], ["Revoke", revoke]),
  ];
  return [
    heading("Administration", h("h1", "Users"), button("New user", () => editUser(page), "primary")),
    listing(page, "users", { noun: "users", columns: users, key: (it) => it.name }),
    listing(page, page.vhost === null ? "permissions" : path("vhosts", page.vhost, "permissions"), {
      noun: "permissions",
      title: "Permissions",
      tool: button("Grant", () => editPermission(page)),
      columns: permissions,
      key: (it) => [it.user, it.vhost],
    }),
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

/** The fields for whom a new permission is, and the check that there is such a user. */
export const granteeFields = (page) => beside(text("user", "User", { required: true }), vhostField(page));

export async function checkUser(user) {
  if (!(await find(path("users", user)))) throw new Error(`There is no user ${visible(user)}.`);
}

function editPermission(page, old) {
  const fields = [
    !old && granteeFields(page),
    h("p.quiet", "Each is a regular expression for names. An empty one matches nothing."),
    Object.entries(RIGHTS).map(([right, [label, hint]]) => text(right, label, { value: old?.[right] ?? ".*", hint })),
  ];
  ask(old ? `${visible(old.user)} in ${visible(old.vhost)}` : "Grant a permission", fields, "Save", async (values) => {
    const { user, vhost, configure, write, read } = { ...old, ...values };
    const [where, body] = [path("permissions", vhost, user), { configure, write, read }];
    if (old) return replace(where, old, Object.keys(RIGHTS), body);
    await checkUser(user);
    await create(where, body, `The user ${visible(user)} has a permission in ${visible(vhost)} already. Edit that to change it.`);
  });
}
