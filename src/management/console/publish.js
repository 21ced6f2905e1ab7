// Publishing one message, and saying what became of it in each queue.

import { call, path } from "./api.js";
import { ask, check, lines, points, table, tell, text } from "./dialog.js";
import { toast } from "./dom.js";
import { count, plural, titled, visible } from "./format.js";
import { readTable } from "./values.js";

const MAX_NAMED = 20;

/** By the API's word for it. The first two keep the message. */
const OUTCOMES = {
  taken: "Taken by",
  delayed: "Held until it is due by",
  duplicate: "Dropped as a duplicate by",
  refused: "Refused, as the queue is full, by",
  deleted: "Lost in the deletion of",
};

const isKept = ({ outcome }) => outcome === "taken" || outcome === "delayed";

/** A sentence for each outcome that some of `queues` have. */
const inWords = (queues) => Object.entries(OUTCOMES).flatMap(([outcome, words]) => {
  const names = queues.filter((it) => it.outcome === outcome).map((it) => visible(it.name));
  const rest = names.length > MAX_NAMED ? ` and ${count(names.length - MAX_NAMED)} more` : "";
  return names.length ? `${words} ${names.slice(0, MAX_NAMED).join(", ")}${rest}.` : [];
});

/** With `queue`, the routing key is its name. */
export function publish(vhost, exchange, queue) {
  const fields = [
    queue === null && text("key", "Routing key"),
    lines("payload", "Body", { rows: 6 }),
    text("type", "Content type", { placeholder: "application/json" }),
    table("headers", "Headers", "tenant = acme"),
    check("persistent", "Persistent: a durable queue keeps it over a restart", true),
  ];
  ask(`Publish to ${titled(vhost, queue ?? exchange)}`, fields, "Publish", async ({ key, payload, type, headers, persistent }) => {
    const properties = { delivery_mode: persistent ? 2 : 1, headers: readTable(headers), content_type: type || null };
    const message = { routing_key: queue ?? key, payload, payload_encoding: "string", properties };
    const { queues } = await call("POST", `${path("exchanges", vhost, exchange, "publish")}?outcomes=true`, message);
    const kept = queues.filter(isKept).length;
    if (!queues.length) throw new Error("No queue is bound for this message, so it was dropped.");
    if (!kept) throw new Error(inWords(queues).join(" "));
    if (kept === queues.length) return toast(inWords(queues).join(" "));
    tell("Published in part", points(`${count(kept)} of ${plural(queues.length, "queue")} took the message`, inWords(queues)));
  });
}
