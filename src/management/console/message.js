// One message, as a line that opens to show all of it.

import { facts, h } from "./dom.js";
import { bytes, clock, count, shown, visible } from "./format.js";

export const MAX_BODY_BYTES = 50_000;
const PREVIEW_LENGTH = 200;

/** By the `reason` in an `x-death` header. */
export const DEATHS = {
  rejected: "Rejected by a consumer",
  expired: "Expired",
  maxlen: "Pushed out by a length limit",
  delivery_limit: "Returned too often",
};

/** The deaths that a message's headers tell of, the latest first. Any client can write that header. */
export function deathsOf({ properties }) {
  const deaths = properties.headers?.["x-death"];
  return Array.isArray(deaths) ? deaths.filter((death) => typeof death?.reason === "string" && typeof death.queue === "string") : [];
}

function inWords({ reason, queue, count: times, time }) {
  const what = Object.hasOwn(DEATHS, reason) ? DEATHS[reason] : reason;
  const when = typeof time === "number" ? `, ${times > 1 ? "first " : ""}at ${clock(time * 1000)}` : "";
  return `${what} in ${visible(queue)}${times > 1 ? `, ${count(times)} times` : ""}${when}`;
}

/** `place` is its number in a list, or its offset in a stream. `note` goes under its line. */
export function describe(message, place, note) {
  const isText = message.payload_encoding === "string";
  const { headers = {}, ...properties } = message.properties;
  const deaths = deathsOf(message);
  const isTold = ([name]) => deaths.length > 0 && /^x-(death$|(first|last)-death-)/.test(name);
  return h("details.message",
    h("summary",
      h("span.quiet", count(place)),
      h("span.name", visible(properties.message_id ?? message.routing_key)),
      h("code", isText ? message.payload.slice(0, PREVIEW_LENGTH) : "Binary"),
      h("span.quiet", bytes(message.payload_bytes)),
      deaths.length > 0 && h("small", inWords(deaths[0])),
      note && h("small.quiet", note)),
    h("div",
      h("pre", { tabindex: 0 }, isText ? message.payload : hex(message.payload), message.payload_bytes > MAX_BODY_BYTES && "\n…"),
      facts([
        ["Exchange", visible(message.exchange) || "(default)"],
        ["Routing key", visible(message.routing_key)],
        ["Redelivered", message.redelivered ? "Yes" : "No"],
        ...deaths.map((death) => ["Dead letter", `${inWords(death)}. It was sent to ${shown(death.exchange || "(default)")} as ${[death["routing-keys"]].flat().map(shown).join(", ")}.`]),
        ...[...Object.entries(properties), ...Object.entries(headers).filter((it) => !isTold(it))]
          .map(([name, value]) => [visible(name), h("code", shown(value))]),
      ])));
}

function hex(base64) {
  const pairs = [...atob(base64)].map((byte) => byte.charCodeAt(0).toString(16).padStart(2, "0"));
  return pairs.map((pair, at) => pair + (at % 16 === 15 ? "\n" : " ")).join("");
}
