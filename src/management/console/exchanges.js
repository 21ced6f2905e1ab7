// The list of exchanges, and one exchange.

import { call, create, get, path } from "./api.js";
import { bindingsFrom } from "./bindings.js";
import { canMakeIn, rateColumn, scope, vhostColumn, vhostField } from "./columns.js";
import { ask, beside, check, choice, confirm, table, text } from "./dialog.js";
import { badges, button, fill, h, heading, notice, tiles } from "./dom.js";
import { finder } from "./finder.js";
import { address, count, exchangeLink, pairs, perSecond, plural, sentence, titled, visible } from "./format.js";
import { publish } from "./publish.js";
import { reviewDeclaration } from "./settings.js";
import { listing } from "./table.js";
import { readTable } from "./values.js";

const features = (it) => [it.durable ? "durable" : "transient", it.auto_delete && "auto-delete", it.internal && "internal", pairs(it.arguments)];

export function exchangesPage(page) {
  const columns = [
    { title: "Name", sort: "name", cell: (it) => exchangeLink(it.vhost, it.name) },
    vhostColumn(page),
    { title: "Type", sort: "type", cell: (it) => it.type },
    { title: "Features", long: true, cell: (it) => badges(features(it), it.messages_delayed > 0 && `${count(it.messages_delayed)} delayed`) },
    rateColumn("Published/s", "publish_in"),
    rateColumn("Forwarded in/s", "forward_in"),
    rateColumn("Dropped/s", "drop_unroutable"),
    rateColumn("Returned/s", "return_unroutable"),
  ];
  return [
    heading(scope(page), h("h1", "Exchanges"), canMakeIn(page, page.vhostsWith("configure")) && button("New exchange", () => declare(page), "primary")),
    listing(page, path("exchanges", page.vhost), { noun: "exchanges", columns, key: (it) => [it.vhost, it.name], counts: (it) => it.message_stats }),
  ];
}

export function exchangePage(page, vhost, name) {
  const where = path("exchanges", vhost, name);
  const [marks, tools, warnings, figures, loss] = [h("span"), h("div.row"), h("div.stack"), h("dl.tiles.card"), h("span")];
  const finding = finder({ where, vhost, name, isQueue: false });
  page.subject = `The exchange ${titled(vhost, name)}`;
  const remove = button("Delete", () => {
    fill(loss, "Counting its bindings…");
    confirm(`Delete ${titled(vhost, name)}?`, loss, "Delete", async () => {
      await call("DELETE", where);
      location.hash = "#/exchanges";
    });
    page.refresh();
  }, "danger");
  const send = button("Publish", () => publish(vhost, name, null), "primary");

  page.poll(async () => {
    const [exchange, may] = await Promise.all([get(where), page.rights(vhost, name)]);
    const { message_stats: stats, messages_delayed: delayed } = exchange;
    const counts = { ...stats, routed: stats.publish_out + stats.forward_out };
    const { rates } = page.rates.observe("exchange", counts);
    const tile = (label, name) => [label, perSecond(rates[name]), `${count(counts[name])} so far`];
    fill(marks, badges(exchange.type, features(exchange), exchange.policy && `policy: ${visible(exchange.policy)}`));
    fill(tools, may.configure && !name.startsWith("amq.") && remove, may.write && !exchange.internal && send);
    fill(warnings, exchange.ignored_arguments?.map((warning) => notice("warn", sentence(`The argument ${warning}`))));
    finding.follow({ search: delayed !== undefined && may.read });
    fill(figures, tiles([
      tile("Published", "publish_in"),
      tile("Forwarded in", "forward_in"),
      tile("Routed", "routed"),
      tile("Unroutable, dropped", "drop_unroutable"),
      tile("Unroutable, returned", "return_unroutable"),
      delayed !== undefined && ["Delayed", count(delayed), "not yet routed"],
    ]));
    if (loss.isConnected) fill(loss, await describeLoss(where, delayed));
  });
  return [
    heading([h("a", { href: "#/exchanges" }, "Exchanges"), ` in ${visible(vhost)}`], [h("h1", visible(name)), marks], tools),
    warnings,
    figures,
    finding.node,
    bindingsFrom(page, vhost, name),
  ];
}

/** What a delete takes with it. The broker lists bindings to count them, so this is asked only while the question is open. */
async function describeLoss(where, delayed) {
  const total = async (end) => (await get(`${where}/bindings/${end}`, { page: 1, page_size: 1 })).total_count;
  const [from, to] = await Promise.all(["source", "destination"].map(total));
  const losses = [delayed && plural(delayed, "delayed message"), from && `${plural(from, "binding")} from it`, to && `${plural(to, "binding")} to it`];
  const lost = new Intl.ListFormat("en-GB").format(losses.filter(Boolean));
  return `${lost ? `This loses ${lost}` : "It has no bindings"}. Publishing to it will fail.`;
}

function declare(page) {
  const fields = [
    text("name", "Name", { required: true }),
    beside(vhostField(page, page.vhostsWith("configure")), choice("type", "Type", ["direct", "topic", "fanout", "headers", "x-delayed-message", "x-consistent-hash"])),
    check("durable", "Durable: it outlives a restart", true),
    check("auto_delete", "Auto-delete: it goes with its last binding"),
    check("internal", "Internal: only other exchanges send to it"),
    table("options", "Arguments", "alternate-exchange = unrouted"),
  ];
  const bodyOf = ({ type, durable, auto_delete, internal, options }) => ({ type, durable, auto_delete, internal, arguments: readTable(options) });
  ask("New exchange", fields, "Declare", async (values) => {
    await create(path("exchanges", values.vhost, values.name), bodyOf(values));
    location.hash = address("exchanges", values.vhost, values.name);
  }, { review: (values) => reviewDeclaration("exchanges", values.vhost, values.name, bodyOf(values)) });
}
