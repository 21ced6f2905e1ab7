// The list of queues, and declaring one.

import { create, path } from "./api.js";
import { ask, check, choice, readTable, table, text } from "./dialog.js";
import { button, h, heading, state } from "./dom.js";
import { address, figure, queueLink, rate } from "./format.js";
import { listing } from "./table.js";

/** For each reason why messages wait, its tone and a short form. */
const REASONS = {
  none: ["calm", "Nothing waiting"],
  flowing: ["good", "Flowing"],
  delay: ["calm", "Delayed"],
  no_consumer: ["bad", "No consumer"],
  prefetch: ["warn", "At prefetch"],
  slow: ["warn", "Slow consumer"],
  paused: ["warn", "Paused"],
  key: ["warn", "Key in flight"],
  alarm: ["bad", "Alarm"],
  stopped: ["bad", "Stopped"],
};

export const QUEUE_FIELDS =
  "name,vhost,waiting,consumers,messages_ready,messages_unacknowledged," +
  "message_stats.publish_details,message_stats.deliver_get_details";

/** An empty queue that somebody listens to is as things should be. */
export const standing = (queue) =>
  queue.waiting.reason === "none" && queue.consumers ? ["good", "Keeping up"] : REASONS[queue.waiting.reason];

export const scope = (page) => (page.vhost === null ? "All virtual hosts" : `Virtual host ${page.vhost}`);

export const vhostColumn = (page) =>
  page.vhost === null && page.vhosts.length > 1 && { title: "Virtual host", sort: "vhost", cell: (it) => h("span.quiet", it.vhost) };

export const vhostField = (page) => choice("vhost", "Virtual host", page.vhosts, page.vhost);

export const countColumn = (title, field) => ({ title, number: true, sort: field, cell: (it) => figure(it[field]) });

export const rateColumn = (title, name) => ({
  title,
  number: true,
  sort: `message_stats.${name}_details.rate`,
  cell: (it) => figure(it.message_stats[`${name}_details`].rate, rate),
});

export const queueColumns = (page) => [
  { title: "Name", sort: "name", cell: (queue) => queueLink(queue.vhost, queue.name) },
  vhostColumn(page),
  { title: "State", sort: "waiting.reason", cell: (queue) => state(...standing(queue), queue.waiting.text) },
  countColumn("Ready", "messages_ready"),
  countColumn("Unacked", "messages_unacknowledged"),
  countColumn("Consumers", "consumers"),
  rateColumn("In/s", "publish"),
  rateColumn("Delivered/s", "deliver_get"),
];

export function queuesPage(page) {
  const key = (queue) => [queue.vhost, queue.name];
  return [
    heading(scope(page), h("h1", "Queues"), button("New queue", () => declare(page), "primary")),
    listing(page, path("queues", page.vhost), { noun: "queues", columns: queueColumns(page), key, fields: QUEUE_FIELDS }),
  ];
}

function declare(page) {
  const fields = [
    text("name", "Name", { required: true }),
    vhostField(page),
    choice("type", "Type", [["", "The virtual host's default"], "classic", "quorum"]),
    check("durable", "Durable: it outlives a restart", true),
    check("auto_delete", "Auto-delete: it goes with its last consumer"),
    table("options", "Arguments", "x-max-length = 10000\nx-dead-letter-exchange = failed"),
  ];
  ask("New queue", fields, "Declare", async ({ name, vhost, type, durable, auto_delete, options }) => {
    await create(path("queues", vhost, name), { type, durable, auto_delete, arguments: readTable(options) });
    location.hash = address("queues", vhost, name);
  });
}
