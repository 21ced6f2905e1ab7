// Numbers, sizes and times as people read them, and links between pages.

import { h } from "./dom.js";

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (number) => whole.format(number);
export const compact = (number) => brief.format(number);
export const rate = (number) => (number > 0 && number < 9.95 ? Math.max(0.1, number).toFixed(1) : count(number));
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** What stands for a figure that is not known. */
export const UNKNOWN = "–";

/** For a tile. `number` is null until it has been measured. */
export const perSecond = (number) => (number === null ? UNKNOWN : `${rate(number)}/s`);

/** For a table, where zeros should not catch the eye. `number` is null if it is not known. */
export const figure = (number, format = count) => (number ? format(number) : h("span.zero", number === null ? UNKNOWN : "0"));

export function bytes(number) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, number)) / 10));
  const scaled = number / 1024 ** power;
  return `${scaled.toFixed(power && scaled < 10 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [size, unit] = units.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${count(Math.max(0, seconds) / size)} ${unit}`;
}

/** A time in milliseconds, exactly. */
export function span(ms) {
  const [size, unit] = [[86_400_000, "d"], [3_600_000, "h"], [60_000, "min"], [1000, "s"]].find(([size]) => ms && ms % size === 0) ?? [1, "ms"];
  return `${count(ms / size)} ${unit}`;
}

/** The time of day, with the date unless that is today. */
export function clock(ms) {
  const date = new Date(ms);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
}

/** One of the broker's reasons, as a sentence. */
export const sentence = (text) => text.replace(/^./, (first) => first.toUpperCase()).replace(/(?<![.?!])$/, ".");

/** A name with a mark for each space at its ends or in a row, and for each character that a page would not show. */
export const visible = (name) => name
  .replace(/^ +| +$| {2,}/g, (spaces) => "␣".repeat(spaces.length))
  .replace(/(?![ \u200c\u200d])[\p{Cc}\p{Cf}\p{Z}]/gu, (letter) => `\\u{${letter.codePointAt(0).toString(16)}}`);

export const titled = (vhost, name) => `${visible(name)} in ${visible(vhost)}`;

/** The value of an argument or header. */
export const shown = (value) => (typeof value === "string" && value ? visible(value) : JSON.stringify(value));

export const pairs = (object) => Object.entries(object).map(([name, value]) => `${visible(name)}: ${shown(value)}`);

export const address = (...parts) => `#/${parts.map(encodeURIComponent).join("/")}`;

export const queueLink = (vhost, name) => h("a", { href: address("queues", vhost, name) }, visible(name));

export const exchangeLink = (vhost, name) =>
  h("a", { href: address("exchanges", vhost, name || "amq.default") }, visible(name) || "(default)");
