// For administrators: virtual hosts, users, permissions and definitions.

import { call, create, download, get, path } from "./api.js";
import { ask, choice, confirm, text } from "./dialog.js";
import { badges, button, h, heading, toast } from "./dom.js";
import { plural } from "./format.js";
import { countColumn, scope, vhostField } from "./queues.js";
import { listing } from "./table.js";

const actions = (edit, remove, verb = "Delete") => ({
  number: true,
  cell: (it) => [button("Edit", () => edit(it), "plain"), button(verb, () => remove(it), "plain")],
});

export function vhostsPage(page) {
  const edit = (old) => {
    const fields = [
      !old && text("name", "Name", { required: true }),
      text("description", "Description", { value: old?.description }),
      text("tags", "Tags", { value: old?.tags.join(", "), hint: "Separated by commas." }),
      choice("type", "Default queue type", ["classic", "quorum"], old?.default_queue_type),
    ];
    ask(old ? `Edit ${old.name}` : "New virtual host", fields, "Save", ({ name, description, tags, type }) => {
      const vhost = { description, tags, default_queue_type: type };
      return old ? call("PUT", path("vhosts", old.name), vhost) : create(path("vhosts", name), vhost).then(page.reload);
    });
  };
  const remove = ({ name, queues, messages }) => {
    const warning = `This loses ${plural(queues, "queue")} and ${plural(messages, "message")}, and closes its connections.`;
    confirm(`Delete ${name}?`, warning, "Delete", () => call("DELETE", path("vhosts", name)).then(page.reload));
  };
  const columns = [
    { title: "Name", sort: "name", cell: (it) => [h("span.name", it.name), h("small", it.description)] },
    { title: "Tags", cell: (it) => badges(it.tags) },
    { title: "Default queue type", cell: (it) => it.default_queue_type },
    countColumn("Queues", "queues"),
    countColumn("Ready", "messages_ready"),
    countColumn("Unacked", "messages_unacknowledged"),
    actions(edit, remove),
  ];
  return [
    heading("Administration", h("h1", "Virtual hosts"), button("New virtual host", () => edit(), "primary")),
    listing(page, "vhosts", { noun: "virtual hosts", columns, key: (it) => it.name }),
  ];
}

export function usersPage(page) {
  const remove = ({ name }) =>
    confirm(`Delete ${name}?`, `${name === page.user ? "This is you. " : ""}The user's connections are closed.`, "Delete", () =>
      call("DELETE", path("users", name)));
  const users = [
    { title: "Name", sort: "name", cell: (it) => h("span.name", it.name) },
    { title: "Tags", cell: (it) => badges(it.tags) },
    { title: "Password", cell: (it) => h("span.quiet", it.password_hash ? `Hashed with ${it.hashing_algorithm.split("_").at(-1)}` : "None") },
    actions(editUser, remove),
  ];
  const revoke = ({ user, vhost }) =>
    confirm(`Shut ${user} out of ${vhost}?`, "This reaches open connections too.", "Revoke", () => call("DELETE", path("permissions", vhost, user)));
  const pattern = (title, right) => ({ title, cell: (it) => (it[right] ? h("code", it[right]) : h("span.quiet", "Nothing")) });
  const permissions = [
    { title: "User", sort: "user", cell: (it) => h("span.name", it.user) },
    { title: "Virtual host", sort: "vhost", cell: (it) => it.vhost },
    pattern("Configure", "configure"),
    pattern("Write", "write"),
    pattern("Read", "read"),
    actions((old) => editPermission(page, old), revoke, "Revoke"),
  ];
  return [
    heading("Administration", h("h1", "Users"), button("New user", () => editUser(), "primary")),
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

function editUser(old) {
  const fields = [
    !old && text("name", "Name", { required: true }),
    text("password", "Password", { type: "password", autocomplete: "new-password", required: !old, hint: old && "Leave it empty to keep the password." }),
    text("tags", "Tags", { value: old?.tags.join(", "), hint: "For this console: management, policymaker, monitoring or administrator." }),
  ];
  ask(old ? `Edit ${old.name}` : "New user", fields, "Save", ({ name, password, tags }) => {
    if (!old) return create(path("users", name), { password, tags });
    const secret = password ? { password } : { password_hash: old.password_hash, hashing_algorithm: old.hashing_algorithm };
    return call("PUT", path("users", old.name), { tags, ...secret });
  });
}

function editPermission(page, old) {
  const pattern = (right, label, hint) => text(right, label, { value: old?.[right] ?? ".*", hint });
  const fields = [
    !old && [text("user", "User", { required: true }), vhostField(page)],
    pattern("configure", "Configure", "A regular expression for the names that the user may declare and delete."),
    pattern("write", "Write", "The exchanges to publish to, and the queues to bind."),
    pattern("read", "Read", "The queues to consume from, and the exchanges to bind to."),
  ];
  ask(old ? `${old.user} in ${old.vhost}` : "Grant a permission", fields, "Save", async (values) => {
    const { user, vhost, configure, write, read } = { ...old, ...values };
    await get(path("users", user)).catch((error) => Promise.reject(error.status === 404 ? new Error(`There is no user ${user}.`) : error));
    await call("PUT", path("permissions", vhost, user), { configure, write, read });
  });
}

export async function exportDefinitions(page) {
  try {
    const file = await download(path("definitions", page.vhost));
    const link = h("a", { href: URL.createObjectURL(file), download: "definitions.json" });
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  } catch (error) {
    toast(error.message);
  }
}

export function importDefinitions(page) {
  const field = text("file", "File", { type: "file", required: true, hint: `${scope(page)}. An export of Leveret or RabbitMQ.` });
  ask("Import definitions", field, "Import", async ({ file }) => {
    const report = await call("POST", path("definitions", page.vhost), file);
    await page.reload();
    if (!report) return toast("Everything was imported.");
    const lines = (title, all) => all.length > 0 && [h("p", title), h("ul", all.map((line) => h("li", line)))];
    const notes = h("div", lines("Users have gained rights:", report.widened), lines("Not honoured:", report.skipped));
    ask(report.skipped.length ? "Imported, except for these" : "Imported", notes, "Close", () => {}, { cancel: false });
  });
}
