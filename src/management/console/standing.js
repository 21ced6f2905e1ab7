// How a queue stands: a tone, a few words and a sentence. Green needs acks, not only deliveries.

import { duration, plural, rate } from "./format.js";
import { STILL_S } from "./rates.js";
import { groupOffsets, streamStanding } from "./stream.js";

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

/** It is a warning if consumers need longer than this to ack what they hold. */
const MAX_WORK_HELD_S = 60;

/** The `message_stats` that a list needs of each queue. */
export const LISTED_COUNTS = ["publish", "deliver_get", "deliver", "redeliver", "ack", "dead_letter", "drop_dead_letter", "discard"];

/** What `Rates` is to observe of a queue. */
export const queueCounts = (queue) => ({ ...queue.message_stats, ...(queue.stream && groupOffsets(queue.stream)) });

/** The broker knows no counts of a queue that has stopped, and gives zeros for them. */
export const hasStopped = (queue) => queue.waiting.reason === "stopped";

/** `queue.recent` is what `Rates` has observed of its `queueCounts`. */
export function standing(queue) {
  const { waiting: { reason, text }, consumers, messages_unacknowledged: held, recent } = queue;
  if (queue.stream && reason === "none") return streamStanding(queue);
  const [tone, words] = reason === "none" && consumers ? ["good", "Keeping up"] : REASONS[reason] ?? ["warn", "Waiting"];
  const looksWell = tone === "good" || tone === "calm";
  const signs = looksWell ? [stalled, fruitless, hoarding] : reason === "prefetch" ? [fruitless] : [];
  const trouble = recent.seconds >= STILL_S && signs.map((sign) => sign(queue)).find(Boolean);
  if (trouble) return trouble;
  if (tone === "good" && held && !recent.changes.ack) return ["calm", "With consumers", `Consumers hold ${plural(held, "message")}.`];
  return [tone, words, text];
}

/** Messages should go out, and do not. */
function stalled({ waiting, messages_ready: ready, recent: { changes } }) {
  const isStalled = waiting.reason === "flowing" && !changes.deliver_get && ready > changes.publish;
  return isStalled && ["warn", "Stalled", "A consumer has room, but nothing was delivered in the last few seconds. The disk may be slow."];
}

/** Messages go out, and come back or die. */
function fruitless({ recent: { changes } }) {
  if (changes.ack || !changes.deliver) return null;
  if (changes.redeliver) return ["warn", "Redelivering", "Messages are being redelivered, and none is acked."];
  const deaths = changes.dead_letter + changes.drop_dead_letter + changes.discard;
  return deaths > 0 && ["warn", "Dying unacked", "Messages are being rejected, or expire or are pushed out, and none is acked."];
}

/** Messages go out, and stay there. */
function hoarding({ consumers, messages_unacknowledged: held, recent: { changes, rates } }) {
  const heldThroughout = held - changes.deliver;
  if (heldThroughout <= 0) return null;
  // One message for each consumer is what slow work looks like.
  const tone = heldThroughout > consumers ? "warn" : "calm";
  const holding = `Consumers hold ${plural(held, "message")}`;
  if (!changes.ack) return [tone, "No acks", `${holding}, and have acked none in the last few seconds.`];
  const workS = held / rates.ack;
  return workS > MAX_WORK_HELD_S && [tone, "Few acks", `${holding}, which at ${rate(rates.ack)} acks a second is ${duration(workS)} of work.`];
}
