// Calls the management API under the session's token. The password is never kept.

const TOKEN = "leveret.token";

export class Refusal extends Error {
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }
}

export const hasSession = () => localStorage.getItem(TOKEN) !== null;

/** Joins names into a path. Those that are null are left out, as when no vhost is chosen. */
export function path(...parts) {
  // A browser would resolve these, however they are escaped, and so address something else.
  if (parts.some((part) => part === "." || part === "..")) {
    throw new Refusal(400, "A browser cannot address something called “.” or “..”.");
  }
  return parts.filter((part) => part != null).map(encodeURIComponent).join("/");
}

async function request(method, where, body, authorization = `Bearer ${localStorage.getItem(TOKEN)}`) {
  const headers = { authorization, "content-type": "application/json", "x-requested-with": "console" };
  const sent = body === undefined || body instanceof Blob ? body : JSON.stringify(body);
  const response = await fetch(`api/${where}`, { method, headers, body: sent }).catch(() => {
    throw new Refusal(0, "The broker does not answer.");
  });
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  if (answer?.error === "not_authorized" && authorization.startsWith("Bearer")) forget();
  throw new Refusal(response.status, answer?.reason ?? `The broker answered ${response.status}.`);
}

/** The answer, or null if there is none. */
export const call = async (...what) => JSON.parse((await (await request(...what)).text()) || "null");

/** The answer as it came, since parsing would round large numbers. */
export const download = async (where) => (await request("GET", where)).blob();

export const get = (where, query) => call("GET", query ? `${where}?${new URLSearchParams(query)}` : where);

/** Like a PUT, but never replaces what is there. */
export async function create(where, body) {
  const exists = await get(where).then(Boolean, (error) => (error.status === 404 ? false : Promise.reject(error)));
  if (exists) throw new Refusal(400, "That name is taken.");
  return call("PUT", where, body);
}

export async function logIn(name, password) {
  const pair = String.fromCodePoint(...new TextEncoder().encode(`${name}:${password}`));
  localStorage.setItem(TOKEN, (await call("POST", "session", undefined, `Basic ${btoa(pair)}`)).token);
}

export const logOut = () => call("DELETE", "session").then(forget, forget);

function forget() {
  if (!hasSession()) return;
  localStorage.removeItem(TOKEN);
  dispatchEvent(new Event("logout"));
}
