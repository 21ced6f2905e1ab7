// The bindings that lead to a queue or from an exchange, and adding and removing them.

import { call, path } from "./api.js";
import { ask, choice, confirm, readTable, table, text } from "./dialog.js";
import { badges, button, h } from "./dom.js";
import { exchangeLink, pairs, queueLink } from "./format.js";
import { listing } from "./table.js";

const between = (vhost, source, type, destination, key) => path("bindings", vhost, "e", source, type[0], destination, key);

function unbind({ vhost, source, destination_type: type, destination, properties_key: key }) {
  const warning = `Messages sent to ${source} will no longer reach ${destination} this way.`;
  confirm("Remove this binding?", warning, "Unbind", () => call("DELETE", between(vhost, source, type, destination, key)));
}

function bind(vhost, ends, known) {
  const fields = [ends, text("key", "Routing key", { placeholder: "orders.*.created" }), table("options", "Arguments", "x-match = all")];
  ask("New binding", fields, "Bind", (values) => {
    const { source, type, destination, key, options } = { ...values, ...known };
    return call("POST", between(vhost, source, type, destination), { routing_key: key, arguments: readTable(options) });
  });
}

function bindingCard(page, where, end, add) {
  return listing(page, where, {
    noun: "bindings",
    title: "Bindings",
    tool: add && button("Bind", add),
    key: (it) => [it.source, it.destination_type, it.destination, it.properties_key],
    columns: [
      end,
      { title: "Key", cell: (it) => [h("code", it.routing_key), " ", badges(pairs(it.arguments))] },
      { number: true, cell: (it) => it.source !== "" && button("Unbind", () => unbind(it), "plain") },
    ],
  });
}

export function bindingsTo(page, vhost, queue) {
  const add = () => bind(vhost, text("source", "From exchange", { required: true }), { type: "queue", destination: queue });
  const from = { title: "From", cell: (it) => exchangeLink(vhost, it.source) };
  return bindingCard(page, path("queues", vhost, queue, "bindings"), from, add);
}

export function bindingsFrom(page, vhost, exchange) {
  const ends = () => [text("destination", "To", { required: true }), choice("type", "Which is", [["queue", "A queue"], ["exchange", "An exchange"]])];
  const add = exchange !== "amq.default" && (() => bind(vhost, ends(), { source: exchange }));
  const link = (it) =>
    it.destination_type === "queue" ? queueLink(vhost, it.destination) : [exchangeLink(vhost, it.destination), " ", badges("exchange")];
  return bindingCard(page, path("exchanges", vhost, exchange, "bindings", "source"), { title: "To", cell: link }, add);
}
