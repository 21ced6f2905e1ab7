// The settings that a queue's arguments and a policy's definition share, and the check of a declaration.

import { call, path } from "./api.js";
import { beside, choice, points, table, text } from "./dialog.js";
import { sentence, visible } from "./format.js";
import { readTable, readValue, tableOf } from "./values.js";

const OVERFLOWS = [["drop-head", "Drop the oldest"], ["reject-publish", "Refuse the newest"], ["reject-publish-dlx", "Refuse and dead-letter it"]];

/** By policy key, the label and the type. An argument has `x-` before its key. */
const USUAL = {
  "max-length": ["Most messages", "number"],
  "overflow": ["When full", "choice"],
  "message-ttl": ["Messages expire after, in ms", "number"],
  "delivery-limit": ["Most returns of a message", "number"],
  "dead-letter-exchange": ["Dead-letter exchange", "string"],
  "dead-letter-routing-key": ["Dead-letter routing key", "string"],
  "max-delivery-rate": ["Most deliveries a second", "fraction"],
  "fair-header": ["Header whose values take turns", "string"],
};

/** By type, the attributes of a field for a number. */
const NUMBERS = {
  number: { inputmode: "numeric", pattern: "-?[0-9]+", title: "A whole number" },
  fraction: { inputmode: "decimal", pattern: "[0-9]+([.][0-9]+)?", title: "A number, such as 50 or 0.5" },
};

const valueOf = (type, typed) => (type === "number" ? readValue(typed) : type === "fraction" ? Number(typed) : typed);

/** A field for each usual setting, and one for all others. `old` is a policy's definition. `keys` picks from the usual ones. */
export function settingFields(label, placeholder, old = {}, keys = Object.keys(USUAL)) {
  const fits = ([key, value]) => keys.includes(key) && value !== "" && typeof value === (USUAL[key][1] in NUMBERS ? "number" : "string");
  const usual = Object.fromEntries(Object.entries(old).filter(fits));
  const field = ([key, [label, type]]) =>
    type === "choice"
      ? choice(key, label, [["", "Not set"], ...OVERFLOWS], usual[key])
      : text(key, label, { value: usual[key], ...NUMBERS[type] });
  return [beside(keys.map((key) => field([key, USUAL[key]]))), table("others", label, placeholder, Object.fromEntries(Object.entries(old).filter((it) => !fits(it))))];
}

/** What those fields say, with `prefix` before each usual key. */
export function readSettings(values, prefix) {
  const given = Object.entries(USUAL).filter(([key]) => values[key]);
  const usual = given.map(([key, [, type]]) => [prefix + key, valueOf(type, values[key])]);
  return tableOf([...usual, ...Object.entries(readTable(values.others))]);
}

/** The `review` of a form that declares one of `kind`, which is `queues` or `exchanges`. */
export async function reviewDeclaration(kind, vhost, name, body) {
  const warnings = (await call("POST", path("preview", kind, vhost), { ...body, name })).ignored_arguments.map(sentence);
  if (visible(name) !== name) warnings.push(`The name has spaces or characters that are easy to miss: “${visible(name)}”.`);
  return warnings.length ? { body: points("Is this what you mean?", warnings), verb: "Declare anyway" } : null;
}
