// A queue's waiting messages, counted by one field: dead letters by their reason, or the largest tenants.

import { button, card, fill, h, meter } from "./dom.js";
import { clock, count, sentence } from "./format.js";
import { fieldInWords, redriveMatching, removeMatching, search, valueInWords } from "./search.js";
import { table } from "./table.js";

const MAX_ROWS = 10;
/** Counting reads every message, so a larger queue is counted only when that is asked for. */
const MAX_MESSAGES = 50_000;
const MAX_BYTES = 64 << 20;
const PAUSE_MS = 5000;

/** A table of what `count_by` gives. `actionsOf` gets a field and one of its values, and returns `[label, act]` pairs. */
export function countsTable(actionsOf) {
  const title = h("span");
  const words = ({ field, value }) => (value === null ? h("span.quiet", "None") : h("span.name", valueInWords(field, value)));
  const rows = table([
    { title: "Value", cell: (it) => (it.isRest ? h("span.quiet", "All others") : words(it)) },
    { title: "Share", long: true, cell: (it) => meter("ready", it.share, `${Math.round(it.share * 100)}%`) },
    { title: "Messages", number: true, cell: (it) => count(it.count) },
    { number: true, cell: (it) => it.value !== null && actionsOf(it.field, it.value).filter(Boolean).map(([label, act]) => button(label, act, "plain")) },
  ], (it) => [it.field, it.value, it.isRest], "No message is waiting.", (column) => (column.title === "Value" ? title : column.title));

  function show(field, { counts = [], matched }) {
    const largest = counts.slice(0, MAX_ROWS);
    const rest = matched - largest.reduce((sum, it) => sum + it.count, 0);
    fill(title, fieldInWords(field));
    rows.show([...largest, ...(rest > 0 ? [{ value: null, count: rest, isRest: true }] : [])].map((it) => ({ ...it, field, share: it.count / matched })));
  }

  return { node: rows.node, show };
}

/** A card that is hidden until `follow` gives it a field. `find` gets the query for one of its rows. */
export function breakdown(subject, title, find) {
  const [status, note] = [h("span.quiet", { role: "status" }), h("small.quiet")];
  let [field, may, version, countedVersion, dueAt, isBusy] = [null, {}, null, null, 0, false];

  async function recount() {
    if (isBusy) return;
    const [asked, seen] = [field, version];
    isBusy = true;
    try {
      counts.show(asked, await search(subject, "find", { count: 0, count_by: asked }, status));
      countedVersion = seen;
      fill(note, `Counted at ${clock(Date.now())}`);
    } catch (error) {
      fill(note, `The count has failed. ${sentence(error.message)}`);
    }
    [isBusy, dueAt] = [false, Date.now() + PAUSE_MS];
  }

  const counts = countsTable((field, value) => {
    const query = { where: { [field]: value } };
    return [
      ["Show", () => find(query)],
      may.redrive && field === "death.reason" && ["Redrive…", () => redriveMatching(subject, query, recount)],
      ["Remove…", () => removeMatching(subject, query, recount)],
    ];
  });
  const node = card(title, h("div.row", status, note, button("Count", recount)), counts.node);
  node.hidden = true;

  /** `allowed` says whether the user may `search` and `redrive`. `contents` changes with the queue's messages. */
  function follow(queue, allowed, countBy, contents) {
    [field, may, version, node.hidden] = [countBy, allowed, `${countBy} ${contents}`, !countBy || !allowed.search];
    if (node.hidden || version === countedVersion) return;
    if (queue.messages <= MAX_MESSAGES && queue.message_bytes <= MAX_BYTES) return void (Date.now() >= dueAt && recount());
    if (countedVersion === null) fill(note, "Counting reads every message of this large queue.");
  }

  return { node, follow };
}
