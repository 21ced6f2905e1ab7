// Browsing a queue's messages, which leaves them as they are.

import { call } from "./api.js";
import { button, card, fill, h, state } from "./dom.js";
import { clock, sentence } from "./format.js";
import { MAX_BODY_BYTES, deathsOf, describe } from "./message.js";

const PAGE_SIZE = 10;

/** Changes whenever the messages in `queue` do. */
export function contentsOf({ messages, messages_ready: ready, messages_removed: removed, message_stats: stats }) {
  return [messages, ready, removed, stats.publish, stats.deliver_get, stats.discard, stats.dead_letter, stats.drop_dead_letter].join();
}

/** It follows the queue, except that nothing moves while somebody reads a message. */
export function browser(where) {
  const [title, list, note] = [h("span"), h("div"), h("small.quiet")];
  let [offset, readAt, shownVersion, version, hasSeenDeadLetter] = [0, 0, null, null, false];

  async function load(from) {
    [offset, shownVersion] = [Math.max(0, from), version];
    try {
      const messages = await call("POST", `${where}/peek`, { offset, count: PAGE_SIZE, truncate: MAX_BODY_BYTES });
      if (!messages.length && offset) return load(0);
      fill(list, messages.length ? messages.map((it, at) => describe(it, offset + at + 1)) : h("p.empty", "No message is ready."));
      hasSeenDeadLetter ||= messages.some((it) => deathsOf(it).length > 0);
      next.disabled = !messages.at(-1)?.message_count;
    } catch (error) {
      fill(list, h("p.empty", `Messages cannot be shown. ${sentence(error.message)}`));
      [next.disabled, shownVersion] = [true, null];
    }
    previous.disabled = offset === 0;
    readAt = Date.now();
    fill(note);
  }

  /** `may` is the user's rights to `queue`. */
  async function follow(queue, may) {
    node.hidden = !may.read || queue.exclusive;
    fill(title, queue.stream ? "From the oldest" : "Next in line");
    version = contentsOf(queue);
    if (node.hidden || version === shownVersion) return;
    if (!queue.messages_ready || !list.querySelector("[open]")) return load(offset);
    fill(note, state("warn", `The queue has changed since ${clock(readAt)}`), " ", refresh);
  }

  const previous = button("Previous", () => load(offset - PAGE_SIZE));
  const next = button("Next", () => load(offset + list.childElementCount));
  const refresh = button("Refresh", () => load(offset));
  const node = card(title, h("div.row", note, previous, next), list);
  node.hidden = true;
  return { node, follow, hasSeenDeadLetter: () => hasSeenDeadLetter };
}
