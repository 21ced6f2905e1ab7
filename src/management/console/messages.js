// Browsing a queue's messages, which leaves them as they are.

import { call } from "./api.js";
import { button, card, fill, h, state } from "./dom.js";
import { clock, sentence } from "./format.js";
import { MAX_BODY_BYTES, deathsOf, describe } from "./message.js";

const PAGE_SIZE = 10;
/** A read that takes longer than this says so. */
const SLOW_MS = 1000;

/** Changes whenever the messages in `queue` do. */
export function contentsOf({ messages, messages_ready: ready, messages_removed: removed, message_stats: stats }) {
  return [messages, ready, removed, stats.publish, stats.deliver_get, stats.discard, stats.dead_letter, stats.drop_dead_letter].join();
}

/** It follows the queue, except that nothing moves while somebody reads a message. */
export function browser(where) {
  const [title, list, note] = [h("span"), h("div"), h("small.quiet")];
  let [offset, firstPlace, readAt, shownVersion, version, hasSeenDeadLetter] = [0, 1, 0, null, null, false];
  let [reads, pending] = [Promise.resolve(), 0];

  async function read(from) {
    [offset, shownVersion] = [Math.max(0, from), version];
    const messages = await call("POST", `${where}/peek`, { offset, count: PAGE_SIZE, truncate: MAX_BODY_BYTES });
    if (!messages.length && offset) return read(0);
    fill(list, messages.length ? messages.map((it, at) => describe(it, firstPlace + offset + at)) : h("p.empty", "No message is ready."));
    hasSeenDeadLetter ||= messages.some((it) => deathsOf(it).length > 0);
    next.disabled = !messages.at(-1)?.message_count;
  }

  /** The page does not wait for this, as a slow disk must not hold up its figures. Reads run one after another. */
  function load(from) {
    pending++;
    reads = reads.then(async () => {
      const late = setTimeout(() => fill(note, state("warn", "Still reading…")), SLOW_MS);
      await read(from).catch((error) => {
        fill(list, h("p.empty", `Messages cannot be shown. ${sentence(error.message)}`));
        [next.disabled, shownVersion] = [true, null];
      });
      clearTimeout(late);
      previous.disabled = offset === 0;
      readAt = Date.now();
      fill(note);
      pending--;
    });
  }

  /** `may` is the user's rights to `queue`. */
  function follow(queue, may) {
    node.hidden = !may.read || queue.exclusive;
    fill(title, queue.stream ? "Messages, by offset" : "Next in line");
    firstPlace = queue.stream?.first_offset ?? 1;
    version = contentsOf(queue);
    if (node.hidden || pending || version === shownVersion) return;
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
