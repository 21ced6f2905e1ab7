// The list of exchanges, and one exchange.

import { call, create, get, path } from "./api.js";
import { bindingsFrom } from "./bindings.js";
import { ask, check, choice, confirm, readTable, table, text } from "./dialog.js";
import { badges, button, fill, h, heading, tiles } from "./dom.js";
import { address, count, exchangeLink, pairs, rate } from "./format.js";
import { publish } from "./messages.js";
import { rateColumn, scope, vhostColumn, vhostField } from "./queues.js";
import { listing } from "./table.js";

const features = (it) => [it.durable ? "durable" : "transient", it.auto_delete && "auto-delete", it.internal && "internal", pairs(it.arguments)];

export function exchangesPage(page) {
  const columns = [
    { title: "Name", sort: "name", cell: (it) => exchangeLink(it.vhost, it.name) },
    vhostColumn(page),
    { title: "Type", sort: "type", cell: (it) => it.type },
    { title: "Features", cell: (it) => badges(features(it)) },
    rateColumn("In/s", "publish_in"),
    rateColumn("Dropped/s", "drop_unroutable"),
    rateColumn("Returned/s", "return_unroutable"),
  ];
  return [
    heading(scope(page), h("h1", "Exchanges"), button("New exchange", () => declare(page), "primary")),
    listing(page, path("exchanges", page.vhost), { noun: "exchanges", columns, key: (it) => [it.vhost, it.name] }),
  ];
}

export function exchangePage(page, vhost, name) {
  const where = path("exchanges", vhost, name);
  const [marks, figures] = [h("span"), h("dl.tiles.card")];
  page.poll(async () => {
    const exchange = await get(where);
    const stats = exchange.message_stats;
    const tile = (label, key) => [label, `${rate(stats[`${key}_details`].rate)}/s`, `${count(stats[key])} so far`];
    const held = "messages_delayed" in exchange ? [["Delayed", count(exchange.messages_delayed), "not yet routed"]] : [];
    fill(marks, badges(exchange.type, features(exchange), exchange.policy && `policy: ${exchange.policy}`));
    const unroutable = [tile("Unroutable, dropped", "drop_unroutable"), tile("Unroutable, returned", "return_unroutable")];
    fill(figures, tiles([tile("In", "publish_in"), tile("Routed", "publish_out"), ...unroutable, ...held]));
  });
  const remove = () =>
    confirm(`Delete ${name}?`, "Its bindings are lost, and publishing to it will fail.", "Delete", async () => {
      await call("DELETE", where);
      location.hash = "#/exchanges";
    });
  return [
    heading([h("a", { href: "#/exchanges" }, "Exchanges"), ` in ${vhost}`], [h("h1", name), marks],
      !name.startsWith("amq.") && button("Delete", remove, "danger"),
      button("Publish", () => publish(vhost, name, null), "primary")),
    figures,
    bindingsFrom(page, vhost, name),
  ];
}

function declare(page) {
  const fields = [
    text("name", "Name", { required: true }),
    vhostField(page),
    choice("type", "Type", ["direct", "topic", "fanout", "headers", "x-delayed-message"]),
    check("durable", "Durable: it outlives a restart", true),
    check("auto_delete", "Auto-delete: it goes with its last binding"),
    check("internal", "Internal: only other exchanges send to it"),
    table("options", "Arguments", "alternate-exchange = unrouted"),
  ];
  ask("New exchange", fields, "Declare", async ({ name, vhost, type, durable, auto_delete, internal, options }) => {
    await create(path("exchanges", vhost, name), { type, durable, auto_delete, internal, arguments: readTable(options) });
    location.hash = address("exchanges", vhost, name);
  });
}
