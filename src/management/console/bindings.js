// The bindings that lead to a queue or from an exchange, and adding and removing them.

import { call, path } from "./api.js";
import { ask, choice, confirm, table, text } from "./dialog.js";
import { badges, h } from "./dom.js";
import { exchangeLink, pairs, queueLink, visible } from "./format.js";
import { actions, listing } from "./table.js";
import { readTable } from "./values.js";

const between = (vhost, source, type, destination, key = null) => path("bindings", vhost, "e", source, type[0], destination, key);

function unbind({ vhost, source, destination_type: type, destination, routing_key: key, properties_key: id }) {
  const warning = `Messages sent to ${visible(source)} will no longer reach ${visible(destination)} by the key “${visible(key)}”.`;
  confirm(`Remove this binding in ${visible(vhost)}?`, warning, "Unbind", () => call("DELETE", between(vhost, source, type, destination, id)));
}

function bind(vhost, ends, known) {
  const fields = [ends, text("key", "Routing key", { placeholder: "orders.*.created" }), table("options", "Arguments", "x-match = all")];
  ask("New binding", fields, "Bind", (values) => {
    const { source, type, destination, key, options } = { ...values, ...known };
    return call("POST", between(vhost, source, type, destination), { routing_key: key, arguments: readTable(options) });
  });
}

/** A binding takes the right to read its source and to write to its destination. */
function bindingCard(page, vhost, where, end, add, mayAdd) {
  const tool = h("button", { type: "button", hidden: true, onclick: add }, "Bind");
  page.poll(async () => (tool.hidden = !(await mayAdd())));
  const mayRemove = async ({ source, destination }) =>
    source !== "" && (await page.rights(vhost, source)).read && (await page.rights(vhost, destination)).write;
  return listing(page, where, {
    noun: "bindings",
    title: "Bindings",
    tool,
    key: (it) => [it.source, it.destination_type, it.destination, it.properties_key],
    complete: async (it) => ({ ...it, mayRemove: await mayRemove(it) }),
    columns: [
      end,
      { title: "Key", cell: (it) => [h("code", visible(it.routing_key)), " ", badges(pairs(it.arguments))] },
      actions(["Unbind", unbind, (it) => it.mayRemove]),
    ],
  });
}

export function bindingsTo(page, vhost, queue) {
  const add = () => bind(vhost, text("source", "From exchange", { required: true }), { type: "queue", destination: queue });
  const from = { title: "From", cell: (it) => exchangeLink(vhost, it.source) };
  const mayAdd = async () => page.vhostsWith("read").includes(vhost) && (await page.rights(vhost, queue)).write;
  return bindingCard(page, vhost, path("queues", vhost, queue, "bindings"), from, add, mayAdd);
}

export function bindingsFrom(page, vhost, exchange) {
  const ends = () => [text("destination", "To", { required: true }), choice("type", "Which is", [["queue", "A queue"], ["exchange", "An exchange"]])];
  const link = (it) =>
    it.destination_type === "queue" ? queueLink(vhost, it.destination) : [exchangeLink(vhost, it.destination), " ", badges("exchange")];
  const mayAdd = async () => exchange !== "amq.default" && page.vhostsWith("write").includes(vhost) && (await page.rights(vhost, exchange)).read;
  const where = path("exchanges", vhost, exchange, "bindings", "source");
  return bindingCard(page, vhost, where, { title: "To", cell: link }, () => bind(vhost, ends(), { source: exchange }), mayAdd);
}
