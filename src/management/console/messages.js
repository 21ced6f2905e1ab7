// Browsing a queue's messages, which leaves them as they are, and publishing one.

import { call, path } from "./api.js";
import { ask, check, lines, readTable, table, text } from "./dialog.js";
import { button, card, facts, fill, h, toast } from "./dom.js";
import { bytes, count, shown } from "./format.js";

const PAGE_SIZE = 10;
const MAX_BODY_BYTES = 50_000;
const PREVIEW_LENGTH = 200;

/** It is read once and then on request, so that a message does not move while somebody reads it. */
export function browser(where) {
  const [list, when] = [h("div"), h("small.quiet")];
  let [offset, isEmpty] = [0, false];

  async function load(from = 0) {
    [offset, isEmpty] = [Math.max(0, from), false];
    try {
      const messages = await call("POST", `${where}/peek`, { offset, count: PAGE_SIZE, truncate: MAX_BODY_BYTES });
      if (!messages.length && offset) return load();
      fill(list, messages.length ? messages.map((it, at) => describe(it, offset + at + 1)) : h("p.empty", "No message is ready."));
      isEmpty = !messages.length;
      fill(when, !isEmpty && `As at ${new Date().toLocaleTimeString()}`);
      next.disabled = !messages.at(-1)?.message_count;
    } catch (error) {
      fill(list, h("p.empty", `Messages cannot be shown: ${error.message}`));
      next.disabled = true;
    }
    previous.disabled = offset === 0;
  }

  const previous = button("Previous", () => load(offset - PAGE_SIZE));
  const next = button("Next", () => load(offset + list.childElementCount));
  load();
  const tools = h("div.row", when, previous, next, button("Refresh", () => load(offset)));
  return { node: card("Next in line", tools, list), load, loadIfEmpty: () => isEmpty && load() };
}

function describe(message, place) {
  const isText = message.payload_encoding === "string";
  const { headers = {}, ...properties } = message.properties;
  const preview = isText ? message.payload.slice(0, PREVIEW_LENGTH) : "Binary";
  const isCut = message.payload_bytes > MAX_BODY_BYTES;
  return h("details.message",
    h("summary",
      h("span.quiet", count(place)),
      h("span.name", properties.message_id ?? message.routing_key),
      h("code", preview),
      h("span.quiet", bytes(message.payload_bytes))),
    h("div",
      h("pre", { tabindex: 0 }, isText ? message.payload : hex(message.payload), isCut && "\n…"),
      facts([
        ["Exchange", message.exchange || "(default)"],
        ["Routing key", message.routing_key],
        ["Redelivered", message.redelivered ? "Yes" : "No"],
        ...[...Object.entries(properties), ...Object.entries(headers)].map(([name, value]) => [name, h("code", shown(value))]),
      ])));
}

function hex(base64) {
  const pairs = [...atob(base64)].map((byte) => byte.charCodeAt(0).toString(16).padStart(2, "0"));
  return pairs.map((pair, at) => pair + (at % 16 === 15 ? "\n" : " ")).join("");
}

/** With `queue`, the routing key is its name. */
export function publish(vhost, exchange, queue, then = () => {}) {
  const fields = [
    queue === null && text("key", "Routing key"),
    lines("payload", "Body", { rows: 6 }),
    text("type", "Content type", { placeholder: "application/json" }),
    table("headers", "Headers", "tenant = acme"),
    check("persistent", "Persistent: a durable queue keeps it over a restart", true),
  ];
  ask(`Publish to ${queue ?? exchange}`, fields, "Publish", async ({ key, payload, type, headers, persistent }) => {
    const properties = { delivery_mode: persistent ? 2 : 1, headers: readTable(headers), content_type: type || null };
    const message = { routing_key: queue ?? key, payload, payload_encoding: "string", properties };
    const { routed } = await call("POST", path("exchanges", vhost, exchange, "publish"), message);
    if (!routed) throw new Error("No queue is bound for this message, so it was dropped.");
    toast("Published.");
    then();
  });
}
