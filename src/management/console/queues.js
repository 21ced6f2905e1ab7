// The list of queues, and declaring a queue or a stream.

import { create, path } from "./api.js";
import { canMakeIn, countColumn, rateColumn, scope, vhostColumn, vhostField } from "./columns.js";
import { ask, beside, check, choice, text } from "./dialog.js";
import { badges, button, h, heading, state } from "./dom.js";
import { address, figure, queueLink } from "./format.js";
import { readSettings, reviewDeclaration, settingFields } from "./settings.js";
import { LISTED_COUNTS, hasStopped, queueCounts, standing } from "./standing.js";
import { listing } from "./table.js";
import { readValue } from "./values.js";

export const QUEUE_FIELDS = [
  "name", "vhost", "waiting", "consumers", "messages_ready", "messages_unacknowledged", "messages_delayed", "stream",
  ...LISTED_COUNTS.map((name) => `message_stats.${name}`),
].join();

export const queueKey = (queue) => [queue.vhost, queue.name];

/** `column`, with no figure for a queue that `lacksIt`. */
const unless = (lacksIt, column) => ({ ...column, cell: (queue) => (lacksIt(queue) ? figure(null) : column.cell(queue)) });

export const queueColumns = (page) => [
  { title: "Name", sort: "name", cell: (queue) => [queueLink(queue.vhost, queue.name), queue.stream && [" ", badges("stream")]] },
  vhostColumn(page),
  { title: "State", sort: "waiting.reason", cell: (queue) => state(...standing(queue)) },
  ...[
    countColumn("Ready", "messages_ready"),
    unless((queue) => queue.stream, countColumn("Unacked", "messages_unacknowledged")),
    countColumn("Delayed", "messages_delayed"),
    countColumn("Consumers", "consumers"),
    rateColumn("In/s", "publish"),
    rateColumn("Delivered/s", "deliver_get"),
  ].map((column) => unless(hasStopped, column)),
];

export function queuesPage(page) {
  const tools = [button("New stream", () => declareStream(page)), button("New queue", () => declareQueue(page), "primary")];
  return [
    heading(scope(page), h("h1", "Queues"), canMakeIn(page, page.vhostsWith("configure")) && tools),
    listing(page, path("queues", page.vhost), { noun: "queues", columns: queueColumns(page), key: queueKey, fields: QUEUE_FIELDS, counts: queueCounts }),
  ];
}

function declareQueue(page) {
  const fields = [
    text("name", "Name", { required: true }),
    beside(vhostField(page, page.vhostsWith("configure")), choice("type", "Type", [["", "The vhost's default"], "classic", "quorum"])),
    check("durable", "Durable: it outlives a restart", true),
    check("auto_delete", "Auto-delete: it goes with its last consumer"),
    settingFields("Other arguments", "x-max-priority = 5"),
  ];
  const bodyOf = ({ type, durable, auto_delete, ...rest }) => ({ type, durable, auto_delete, arguments: readSettings(rest, "x-") });
  declare("New queue", fields, bodyOf);
}

function declareStream(page) {
  const fields = [
    beside(text("name", "Name", { required: true }), vhostField(page, page.vhostsWith("configure"))),
    beside(
      text("age", "Keep messages for", { placeholder: "7D", pattern: "[0-9]+[YMDhms]", title: "A number and one of Y, M, D, h, m and s" }),
      text("size", "Most bytes", { inputmode: "numeric", pattern: "[0-9]+", title: "A whole number" })),
    h("p.quiet", "With neither, it keeps every message."),
  ];
  const retention = ({ age, size }) => ({ ...(age && { "x-max-age": age }), ...(size && { "x-max-length-bytes": readValue(size) }) });
  declare("New stream", fields, (values) => ({ durable: true, arguments: { "x-queue-type": "stream", ...retention(values) } }));
}

function declare(title, fields, bodyOf) {
  ask(title, fields, "Declare", async (values) => {
    await create(path("queues", values.vhost, values.name), bodyOf(values));
    location.hash = address("queues", values.vhost, values.name);
  }, { review: (values) => reviewDeclaration("queues", values.vhost, values.name, bodyOf(values)) });
}
