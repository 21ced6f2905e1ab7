// Calls the management API under the session's token. The password is never kept.

import { parse } from "./values.js";

/** Both are in `localStorage`, so every tab has the same session and knows why it ended. */
const TOKEN = "leveret.token";
const ENDING = "leveret.ending";
/** A read is given up after this long, as its connection may be dead. A change is never given up. */
const READ_TIMEOUT_MS = 30_000;
/** The broker's clock is taken for the browser's unless they are this far apart. */
const MAX_SKEW_MS = 3000;

let skewMs = 0;

export class Refusal extends Error {
  /** `status` is 0 if there was no answer. `answer` is the body. */
  constructor(status, reason, answer = null) {
    super(reason);
    Object.assign(this, { status, answer });
  }
}

/** The time by the broker's clock, in milliseconds since 1970. */
export const now = () => Date.now() + skewMs;

/** Joins names into a path. The last may be null, as when no vhost is chosen, and is then left out. */
export function path(...parts) {
  if (parts.at(-1) === null) parts.pop();
  // With a part missing, the rest would move up and address something else.
  if (parts.some((part) => typeof part !== "string" || part === "")) throw new Refusal(400, "A name is missing.");
  // A browser would resolve these, however they are escaped.
  if (parts.some((part) => part === "." || part === "..")) {
    throw new Refusal(400, "A browser cannot address something called “.” or “..”.");
  }
  return parts.map(encodeURIComponent).join("/");
}

/** `text` in UTF-8 with one character for each byte, which is how a header takes it. */
export const utf8 = (text) => String.fromCodePoint(...new TextEncoder().encode(text));

/** Returns the text of the answer, which `read` takes from a response that is not an error. */
async function request(method, where, body, moreHeaders, read = (response) => response.text()) {
  const token = localStorage.getItem(TOKEN);
  const headers = { authorization: `Bearer ${token}`, "content-type": "application/json", "x-requested-with": "console", ...moreHeaders };
  const sent = body === undefined || body instanceof Blob ? body : JSON.stringify(body);
  const signal = method === "GET" ? AbortSignal.timeout(READ_TIMEOUT_MS) : null;
  const unanswered = () => {
    const doubt = method === "GET" || where === "session" ? "" : " It may or may not have acted on the request.";
    throw new Refusal(0, `The broker does not answer.${doubt}`);
  };
  const asked = Date.now();
  const response = await fetch(`api/${where}`, { method, headers, body: sent, signal }).catch(unanswered);
  const skew = Date.parse(response.headers.get("date")) - Date.now();
  if (response.ok && Date.now() - asked < 1000 && Math.abs(skew - skewMs) > MAX_SKEW_MS) skewMs = skew;
  const text = await (response.ok ? read(response) : response.text()).catch(unanswered);
  if (response.ok) return text;
  // A proxy's error is no JSON.
  const answer = response.headers.get("content-type") === "application/json" ? parse(text) : null;
  // Another tab may have logged in again since this request left.
  const isOwn = !moreHeaders?.authorization && token !== null && token === localStorage.getItem(TOKEN);
  if (answer?.error === "not_authorized" && isOwn) endSession({ reason: answer.reason });
  throw new Refusal(response.status, answer?.reason ?? `The broker or a proxy answered ${response.status}.`, answer);
}

/** The answer, or null if there is none. */
export const call = async (...what) => parse((await request(...what)) || "null");

/** A POST whose answer comes after lines of progress, each of which `onProgress` gets. */
export async function watch(where, body, onProgress) {
  const last = await request("POST", where, { ...body, progress: true }, undefined, async (response) => {
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let chunk; !(chunk = await reader.read()).done; ) {
      const lines = (rest + chunk.value).split("\n");
      rest = lines.pop();
      for (const line of lines) onProgress(JSON.parse(line).progress);
    }
    if (!rest) throw new Error("The answer is missing.");
    return rest;
  });
  const answer = parse(last);
  // The status has gone out with the first line, so a later failure can only be the last one.
  if (answer.error) throw new Refusal(500, answer.reason, answer);
  return answer;
}

/** The answer as it came. */
export const download = (where) => request("GET", where);

export const get = (where, query) => call("GET", query ? `${where}?${new URLSearchParams(query)}` : where);

/** Like `get`, with null for what does not exist. */
export const find = (...what) => get(...what).catch((error) => (error.status === 404 ? null : Promise.reject(error)));

/** Like a PUT, but never replaces what is there. */
export async function create(where, body, taken = "That name is taken.") {
  if (await find(where)) throw new Refusal(400, taken);
  return call("PUT", where, body);
}

/** Refuses unless the `fields` of `current` are as in `old`, which a form was filled from. */
export function checkUnchanged(current, old, fields) {
  if (!current) throw new Refusal(400, "This was deleted after the form was opened, so nothing was saved.");
  if (fields.some((field) => JSON.stringify(current[field]) !== JSON.stringify(old[field]))) {
    throw new Refusal(400, "This was changed after the form was opened, so nothing was saved. Open it again.");
  }
}

/** Like a PUT, but only while `checkUnchanged` passes. */
export async function replace(where, old, fields, body) {
  checkUnchanged(await find(where), old, fields);
  return call("PUT", where, body);
}

export const hasSession = () => localStorage.getItem(TOKEN) !== null;

/** How the last session ended: `{ reason }`, `{ isLogout: true }`, or `{}` if there was none. */
export const ending = () => JSON.parse(localStorage.getItem(ENDING) ?? "{}");

export async function logIn(name, password) {
  const { token } = await call("POST", "session", undefined, { authorization: `Basic ${btoa(utf8(`${name}:${password}`))}` });
  localStorage.removeItem(ENDING);
  localStorage.setItem(TOKEN, token);
  dispatchEvent(new Event("session"));
}

/** The token is forgotten at once, whether or not the broker can be told. */
export function logOut(why = { isLogout: true }) {
  call("DELETE", "session").catch(() => {});
  endSession(why);
}

function endSession(why) {
  localStorage.setItem(ENDING, JSON.stringify(why));
  localStorage.removeItem(TOKEN);
  dispatchEvent(new Event("session"));
}

// The key is null when the storage is cleared.
addEventListener("storage", ({ key }) => (key === TOKEN || key === null) && dispatchEvent(new Event("session")));
