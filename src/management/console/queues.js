// The list of queues, and declaring a queue or a stream.

import { create, path } from "./api.js";
import { canMakeIn, countColumn, rateColumn, scope, vhostColumn, vhostField } from "./columns.js";
import { ask, beside, check, choice, text } from "./dialog.js";
import { badges, button, h, heading, state } from "./dom.js";
import { address, plural, queueLink } from "./format.js";
import { readSettings, reviewDeclaration, settingFields } from "./settings.js";
import { streamStanding } from "./stream.js";
import { listing } from "./table.js";
import { readValue } from "./values.js";

/** For each reason why messages wait, its tone and a short form. */
const REASONS = {
  none: ["calm", "Nothing waiting"],
  flowing: ["good", "Flowing"],
  delay: ["calm", "Delayed"],
  no_consumer: ["bad", "No consumer"],
  prefetch: ["warn", "At prefetch"],
  slow: ["warn", "Slow consumer"],
  paused: ["warn", "Channel paused"],
  key: ["warn", "Key in flight"],
  held: ["warn", "Paused"],
  rate: ["calm", "At its rate"],
  alarm: ["bad", "Alarm"],
  stopped: ["bad", "Stopped"],
};

export const QUEUE_FIELDS = [
  "name", "vhost", "waiting", "consumers", "messages_ready", "messages_unacknowledged", "messages_delayed", "stream",
  ...["publish", "deliver_get", "redeliver", "ack"].map((name) => `message_stats.${name}_details`),
].join();

/** How a queue stands: a tone, a few words and a sentence. Green needs acks, not only deliveries. */
export function standing(queue) {
  const { waiting: { reason, text }, consumers, messages_unacknowledged: held, message_stats: stats } = queue;
  if (queue.stream && reason === "none") return streamStanding(queue);
  const looksWell = reason === "none" || reason === "flowing";
  if (!stats.ack_details.rate && stats.redeliver_details.rate > 0 && consumers && (looksWell || reason === "prefetch")) {
    return ["warn", "Redelivering", "Messages are being redelivered, and none is acked."];
  }
  if (!stats.ack_details.rate && held && looksWell) {
    // One message for each consumer is what slow work looks like.
    return [held > consumers ? "warn" : "calm", "No acks", `Consumers hold ${plural(held, "message")}, and have acked none in the last few seconds.`];
  }
  return [...(reason === "none" && consumers ? ["good", "Keeping up"] : REASONS[reason] ?? ["warn", "Waiting"]), text];
}

export const queueColumns = (page) => [
  { title: "Name", sort: "name", cell: (queue) => [queueLink(queue.vhost, queue.name), queue.stream && [" ", badges("stream")]] },
  vhostColumn(page),
  { title: "State", sort: "waiting.reason", cell: (queue) => state(...standing(queue)) },
  countColumn("Ready", "messages_ready"),
  countColumn("Unacked", "messages_unacknowledged"),
  countColumn("Delayed", "messages_delayed"),
  countColumn("Consumers", "consumers"),
  rateColumn("In/s", "publish"),
  rateColumn("Delivered/s", "deliver_get"),
];

export function queuesPage(page) {
  const key = (queue) => [queue.vhost, queue.name];
  const tools = [button("New stream", () => declareStream(page)), button("New queue", () => declareQueue(page), "primary")];
  return [
    heading(scope(page), h("h1", "Queues"), canMakeIn(page, page.vhostsWith("configure")) && tools),
    listing(page, path("queues", page.vhost), { noun: "queues", columns: queueColumns(page), key, fields: QUEUE_FIELDS }),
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
