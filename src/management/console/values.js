// The values of headers and arguments, to and from text, with every digit kept.

const INTEGER = /^-?[1-9]\d*$/;

/** `JSON.parse`, where an integer too long for a number becomes a value that `JSON.stringify` writes unchanged. */
export function parse(text) {
  if (!/\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source }) => (INTEGER.test(source) && !Number.isSafeInteger(value) ? JSON.rawJSON(source) : value));
}

/** What somebody typed. It is JSON if it can be, but a number that AMQP would not give back as typed is text. */
export function readValue(typed) {
  const exact = (_, value, { source }) => {
    if (typeof value !== "number") return value;
    if (INTEGER.test(source)) return BigInt.asIntN(64, BigInt(source)) === BigInt(source) ? JSON.rawJSON(source) : source;
    return String(value) === source ? value : source;
  };
  try {
    return JSON.parse(typed, exact);
  } catch {
    return typed;
  }
}

/** Reads one `name = value` from each line. */
export function readTable(typed) {
  const entry = (line) => {
    const [, name, value] = line.match(/^\s*([^=]+?)\s*=\s*(.*?)\s*$/) ?? [];
    if (!name) throw new Error(`“${line}” is not of the form name = value.`);
    return [name, readValue(value)];
  };
  return tableOf(typed.split("\n").filter((line) => line.trim()).map(entry));
}

/** Like `Object.fromEntries`, but no entry takes the place of another. */
export function tableOf(entries) {
  const twice = entries.find(([name], at) => entries.findIndex(([other]) => other === name) < at);
  if (twice) throw new Error(`“${twice[0]}” is given twice.`);
  return Object.fromEntries(entries);
}

/** The reverse of `readTable`. */
export const writeTable = (object) => Object.entries(object).map(([name, value]) => `${name} = ${JSON.stringify(value)}`).join("\n");
