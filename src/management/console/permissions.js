// Permissions: the queues and exchanges that a user may use in one virtual host.

import { call, create, find, path, replace } from "./api.js";
import { nameColumn, vhostField } from "./columns.js";
import { ask, beside, confirm, text } from "./dialog.js";
import { button, h } from "./dom.js";
import { visible } from "./format.js";
import { actions, listing } from "./table.js";

/** For each right, its label and what it allows. */
const RIGHTS = {
  configure: ["Configure", "The queues and exchanges to declare and delete."],
  write: ["Write", "The exchanges to publish to, and the queues to bind."],
  read: ["Read", "The queues to consume from, browse and purge, and the exchanges to bind to."],
};

export const patternColumn = (title, right) =>
  ({ title, cell: (it) => (it[right] ? h("code", visible(it[right])) : h("span.quiet", "Nothing")) });

export function permissionCard(page) {
  const revoke = ({ user, vhost }) =>
    confirm(`Shut ${visible(user)} out of ${visible(vhost)}?`, "The user's connections to it are closed.", "Revoke", () =>
      call("DELETE", path("permissions", vhost, user)));
  const permissions = [
    nameColumn("User", "user"),
    { title: "Virtual host", sort: "vhost", cell: (it) => visible(it.vhost) },
    ...Object.entries(RIGHTS).map(([right, [title]]) => patternColumn(title, right)),
    actions(["Edit", (it) => editPermission(page, it)], ["Revoke", revoke]),
  ];
  return listing(page, page.vhost === null ? "permissions" : path("vhosts", page.vhost, "permissions"), {
    noun: "permissions",
    title: "Permissions",
    tool: button("Grant", () => editPermission(page)),
    columns: permissions,
    key: (it) => [it.user, it.vhost],
  });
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
