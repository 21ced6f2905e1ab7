// Topic permissions: the routing keys that a user may use with one topic exchange.

import { call, checkUnchanged, find, path } from "./api.js";
import { nameColumn } from "./columns.js";
import { ask, confirm, text } from "./dialog.js";
import { button, h } from "./dom.js";
import { titled, visible } from "./format.js";
import { checkUser, granteeFields, patternColumn } from "./permissions.js";
import { actions, listing } from "./table.js";

const pathOf = ({ vhost, user, exchange }) => path("topic-permissions", vhost, user, exchange);

export function topicPermissionCard(page) {
  const lift = (it) =>
    confirm(`Lift the restriction of ${visible(it.user)}?`, `The user may then use any routing key with ${titled(it.vhost, it.exchange)}.`,
      "Lift", () => call("DELETE", pathOf(it)));
  return listing(page, page.vhost === null ? "topic-permissions" : path("vhosts", page.vhost, "topic-permissions"), {
    noun: "topic permissions",
    title: "Topic permissions",
    tool: button("Restrict a topic", () => edit(page)),
    key: (it) => [it.user, it.vhost, it.exchange],
    columns: [
      nameColumn("User", "user"),
      { title: "Exchange", sort: "exchange", long: true, cell: (it) => titled(it.vhost, it.exchange) },
      patternColumn("Write", "write"),
      patternColumn("Read", "read"),
      actions(["Edit", (it) => edit(page, it)], ["Lift", lift]),
    ],
  });
}

function edit(page, old) {
  const fields = [
    !old && [granteeFields(page), text("exchange", "Topic exchange", { required: true })],
    h("p.quiet", "Each is a regular expression for routing keys. An empty one matches nothing."),
    text("write", "Write", { value: old?.write ?? ".*", hint: "The keys to publish with." }),
    text("read", "Read", { value: old?.read ?? ".*", hint: "The keys to bind with." }),
  ];
  ask(old ? `${visible(old.user)} on ${titled(old.vhost, old.exchange)}` : "Restrict a topic", fields, "Save", async (values) => {
    const permission = { ...old, ...values };
    await checkUser(permission.user);
    const [current] = (await find(pathOf(permission))) ?? [];
    if (current && !old) throw new Error("The user has a topic permission for that exchange already. Edit that to change it.");
    if (old) checkUnchanged(current, old, ["write", "read"]);
    await call("PUT", pathOf(permission), { write: permission.write, read: permission.read });
  });
}
