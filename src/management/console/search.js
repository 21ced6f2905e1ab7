// Searches through the messages of a queue or a delaying exchange, and removing or redriving those that match.
//
// A subject is `{ where, vhost, name }`, and a query is the API's `{ where, states }`.

import { watch } from "./api.js";
import { ask, points, tell, text } from "./dialog.js";
import { fill, h, notice, toast } from "./dom.js";
import { count, plural, sentence, shown, span, titled, visible } from "./format.js";
import { DEATHS } from "./message.js";

/** By the entry of `where`. A header's is `headers.NAME`. */
export const FIELDS = {
  "body_contains": "Body contains",
  "message_id": "Message id",
  "correlation_id": "Correlation id",
  "type": "Type",
  "routing_key": "Routing key",
  "headers.": "Header",
  "death.reason": "Reason of death",
  "death.queue": "Died in queue",
  "older_than_ms": "Older than, in ms",
};

export const fieldInWords = (field) => FIELDS[field] ?? `Header ${visible(field.slice("headers.".length))}`;

export const valueInWords = (field, value) =>
  field === "death.reason" && Object.hasOwn(DEATHS, value) ? DEATHS[value] : shown(value?.any_of?.[0] ?? value);

export const conditionInWords = ([field, value]) =>
  field === "older_than_ms" ? `Older than ${span(value)}` : `${fieldInWords(field)}: ${valueInWords(field, value)}`;

/** Runs `action`, which is `find`, `remove` or `redrive`, and shows in `status` how far it is. */
export function search(subject, action, body, status) {
  const show = ({ scanned, total }) => fill(status, `Read ${count(scanned)} of ${plural(total, "message")}…`);
  return watch(`${subject.where}/${action}`, body, show).finally(() => fill(status));
}

function scopeOf({ where, states = ["waiting"] }) {
  const [conditions, which] = [Object.entries(where).map(conditionInWords), `${states.join(" or ")} message`];
  return points(`Every ${which} with`, conditions) || h("p", `Every ${which}.`);
}

const NONE = { body: h("p", "No message matches now.") };

/** `then` is called once messages may have gone. */
export function removeMatching(subject, query, then) {
  const status = h("p.quiet", { role: "status" });
  async function review() {
    const { matched, scanned } = await search(subject, "remove", { ...query, dry_run: true }, status);
    const warning = `This loses ${count(matched)} of ${plural(scanned, "message")}, and any more that match by then. They are not dead-lettered.`;
    return matched ? { body: notice("bad", warning), verb: `Remove ${plural(matched, "message")}`, danger: true } : NONE;
  }
  ask(`Remove from ${titled(subject.vhost, subject.name)}?`, [scopeOf(query), status], "Count", async () => {
    const { matched } = await search(subject, "remove", query, status).finally(then);
    toast(`Removed ${plural(matched, "message")}.`);
  }, { review, isReviewedAtOnce: true });
}

const staying = (title, { stayed }) => points(title, stayed.map((it) => `${plural(it.count, "message")}: ${sentence(it.reason)}`));

/** `then` is called once messages may have gone. */
export function redriveMatching(subject, query, then) {
  const status = h("p.quiet", { role: "status" });
  const bodyOf = ({ to }) => ({ ...query, ...(to && { to }) });
  async function review(values) {
    const dry = await search(subject, "redrive", { ...bodyOf(values), dry_run: true }, status);
    if (!dry.matched) return NONE;
    const goal = values.to ? `to ${visible(values.to)}` : "back to where they died";
    const body = [notice("calm", `Of ${plural(dry.matched, "matching message")}, ${count(dry.moved)} would go ${goal}.`), staying("These would stay", dry)];
    return { body, verb: dry.moved > 0 && `Redrive ${plural(dry.moved, "message")}` };
  }
  const to = text("to", "To the queue", { hint: "Leave it empty to send each to the queue that it last died in." });
  ask(`Redrive from ${titled(subject.vhost, subject.name)}?`, [scopeOf(query), to, status], "Dry run", async (values) => {
    const done = await search(subject, "redrive", bodyOf(values), status).finally(then);
    if (!done.stayed.length && !done.duplicates) return toast(`Redrove ${plural(done.moved, "message")}.`);
    tell("Redriven in part", h("p", `${count(done.moved)} of ${plural(done.matched, "message")} moved.`),
      done.duplicates > 0 && h("p", `Their queues dropped ${count(done.duplicates)} as duplicates.`), staying("These stayed", done));
  }, { review, isReviewedAtOnce: true });
}
