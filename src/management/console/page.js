// What each page is given: who is looking, the settings in its address, and polling that ends when it is left.

import { get, hasSession, path } from "./api.js";
import { fill, notice, restoreFocus } from "./dom.js";
import { clock, sentence } from "./format.js";
import { Rates } from "./rates.js";

const POLL_MS = 1000;
/** Two slow answers in a row are followed by a pause this many times as long, so that the console stays a small load. */
const BACK_OFF = 10;
const MAX_POLL_MS = 10_000;
/** The figures are marked as stale once an answer has taken this long. */
const STALE_MS = 3000;
const RIGHTS_MAX_AGE_MS = 10_000;
const RIGHTS = ["configure", "write", "read"];

export class Page {
  /** What the page says if the broker does not have the thing that it shows. */
  subject = "This";
  /** Grows each time that the polling is interrupted, so that a chart can leave a gap. */
  interruptions = 0;
  rates = new Rates();
  #polls = [];
  #rights = new Map();
  #timer = 0;
  #lastTookMs = 0;
  #answeredAt = null;
  #isOpen = true;
  #isBusy = false;
  #isDue = false;

  /** `main` holds the page, and `problem` is where it says that it is not live. */
  constructor({ user, vhosts, permissions }, vhost, main, problem) {
    Object.assign(this, { user: user.name, tags: user.tags, vhosts, permissions, vhost, main, problem });
    this.settings = new URLSearchParams(location.hash.split("?")[1]);
    delete main.dataset.state;
  }

  can(role) {
    return this.tags.includes(role) || this.tags.includes("administrator");
  }

  /** The virtual hosts whose policies and shovels the user may change. */
  get managedVhosts() {
    return this.can("administrator") ? this.vhosts : this.can("policymaker") ? this.permissions.map((it) => it.vhost) : [];
  }

  /** The virtual hosts in which the user has `right` to some name. */
  vhostsWith(right) {
    return this.permissions.filter((it) => !["", "^$"].includes(it[right])).map((it) => it.vhost);
  }

  /** The user's `configure`, `write` and `read` for a queue or exchange. Only the broker can match a pattern. */
  async rights(vhost, name) {
    const own = this.permissions.find((it) => it.vhost === vhost);
    if (!own || RIGHTS.every((right) => own[right] === ".*")) return Object.fromEntries(RIGHTS.map((right) => [right, Boolean(own)]));
    const where = path("whoami", "permissions", vhost, name);
    if (!(this.#rights.get(where)?.until > Date.now())) {
      this.#rights.set(where, { rights: await get(where), until: Date.now() + RIGHTS_MAX_AGE_MS });
    }
    return this.#rights.get(where).rights;
  }

  /** Keeps `changes` in the address, for Back, a reload or a link. An empty value takes its key away. */
  remember(changes) {
    for (const [key, value] of Object.entries(changes)) value ? this.settings.set(key, value) : this.settings.delete(key);
    if (this.#isOpen) history.replaceState(null, "", location.hash.split("?")[0] + (this.settings.size ? `?${this.settings}` : ""));
  }

  poll(poll) {
    this.#polls.push(poll);
  }

  close() {
    this.#isOpen = false;
  }

  /** Runs the polls now, and then again and again. */
  async refresh() {
    clearTimeout(this.#timer);
    this.#isDue = this.#isBusy;
    if (!this.#isOpen || this.#isBusy) return;
    if (document.hidden || !hasSession()) {
      this.interruptions++;
      return this.rates.forget();
    }
    this.rates.advance();
    this.#isBusy = true;
    const [started, late] = [performance.now(), setTimeout(() => this.#report(new Error("The broker does not answer.")), STALE_MS)];
    const errors = (await Promise.allSettled(this.#polls.map((poll) => poll()))).flatMap((it) => it.reason ?? []);
    clearTimeout(late);
    this.#report(errors.find((error) => error.status === 404) ?? errors[0]);
    this.#isBusy = false;
    const tookMs = errors.length ? 0 : performance.now() - started;
    const pauseMs = Math.min(MAX_POLL_MS, Math.max(POLL_MS, Math.min(tookMs, this.#lastTookMs) * BACK_OFF));
    this.#lastTookMs = tookMs;
    this.#timer = setTimeout(() => this.refresh(), this.#isDue ? 0 : pauseMs);
  }

  /** The style sheet dims a page that is `stale`, and hides all but the title of one that is `absent`. */
  #report(error) {
    if (!this.#isOpen) return;
    const say = (state, tone, text) => {
      this.main.dataset.state = state;
      this.problem.hidden = !text;
      fill(this.problem, text && notice(tone, text));
    };
    this.interruptions += Boolean(error);
    if (!error) {
      this.#answeredAt = Date.now();
      say("live");
    } else if (error.status === 404) {
      say("absent", "bad", `${this.subject} ${this.#answeredAt ? "no longer exists" : "does not exist"}.`);
    } else if (error.answer?.error === "not_authorised") {
      say("absent", "bad", `You may not see this. ${error.message}.`);
    } else {
      const age = this.#answeredAt ? ` These figures are stale: they are from ${clock(this.#answeredAt)}.` : "";
      say("stale", "bad", `${sentence(error.message)}${age}`);
    }
    restoreFocus();
  }
}
