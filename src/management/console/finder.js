// Finding messages by conditions. A search reads the whole backlog, so it runs only when it is asked for.

import { countsTable } from "./breakdown.js";
import { origin } from "./consumers.js";
import { choice, form, text, valuesOf } from "./dialog.js";
import { button, card, fill, h, notice } from "./dom.js";
import { clock, count, plural, sentence, shown, visible } from "./format.js";
import { DEATHS, MAX_BODY_BYTES, describe } from "./message.js";
import { FIELDS, conditionInWords, redriveMatching, removeMatching, search } from "./search.js";
import { readValue } from "./values.js";

const MAX_SHOWN = 20;
const WAITING = "ready,delayed";
const STATES = [[WAITING, "Ready or delayed"], ["ready", "Ready"], ["delayed", "Delayed"], ["unacked", "Unacked"]];
const UNCOUNTABLE = ["body_contains", "older_than_ms"];

/** Where an unacked message is, and which key it holds back if `keyHeader` orders the queue. */
function whereabouts({ state, holder, properties }, keyHeader) {
  if (state !== "unacked") return state === "delayed" && "Delayed";
  const key = keyHeader === undefined ? undefined : properties.headers?.[keyHeader];
  const who = holder?.consumer_tag ? `the consumer ${visible(holder.consumer_tag)}` : "a get";
  return [key === undefined ? `Held by ${who}` : `The key ${shown(key)} is held by ${who}`, holder?.channel_details && [", on ", origin(holder.channel_details)]];
}

const chosenField = ({ field, header }) => (field === "headers." ? field + header : field);

function wantedValue({ field, value }) {
  if (field === "older_than_ms") {
    if (!/^\d{1,15}$/.test(value)) throw new Error("An age is a whole number of milliseconds.");
    return Number(value);
  }
  // A page shows the number 7 and the text 7 alike, so a header may be either.
  const typed = field === "headers." ? readValue(value) ?? value : value;
  return typeof typed === "string" ? typed : { any_of: [value, typed] };
}

/** `subject.isQueue` is false for an exchange, all of whose messages are delayed. */
export function finder(subject) {
  const [chips, status, result, tools] = [h("div.row.conditions"), h("span.quiet", { role: "status" }), h("div"), h("div.row")];
  let [where, may, keyHeader, runs] = [{}, {}, undefined, 0];
  const query = () => ({ where, ...(subject.isQueue && { states: asking.elements.states.value.split(",") }) });
  const counts = countsTable((field, value) => [["Show", () => narrow({ [field]: value })]]);

  async function run(countBy) {
    const [asked, own] = [query(), ++runs];
    const drop = (field) => () => show({ where: Object.fromEntries(Object.entries(where).filter(([other]) => other !== field)) });
    // A chip that looks the same may stand for another condition, so none is kept.
    chips.replaceChildren(...Object.entries(where).map((it) => h("button.chip", { type: "button", title: "Drop this condition", onclick: drop(it[0]) }, conditionInWords(it))));
    fill(tools);
    fill(result, h("p.empty", "Searching…"));
    const wanted = countBy ? { count: 0, count_by: countBy } : { count: MAX_SHOWN, truncate: MAX_BODY_BYTES };
    const found = await search(subject, "find", { ...asked, ...wanted }, status).catch((error) => error);
    if (own !== runs) return;
    if (found instanceof Error) return fill(result, h("p.empty.error", { role: "alert" }, sentence(found.message)));
    const { matched, scanned, messages, unacked_unseen: unseen } = found;
    const canChange = matched > 0 && !asked.states?.includes("unacked");
    fill(tools, canChange && [
      may.redrive && button("Redrive…", () => redriveMatching(subject, asked, () => run(countBy))),
      button("Remove…", () => removeMatching(subject, asked, () => run(countBy)), "danger"),
    ]);
    const first = !countBy && matched > messages.length && ` These are the first ${count(messages.length)}.`;
    if (countBy) counts.show(countBy, found);
    result.replaceChildren(h("div",
      h("p.found", `${count(matched)} of ${plural(scanned, "message")} matched at ${clock(Date.now())}.`, first),
      unseen > 0 && notice("calm", `The queue does not track ${plural(unseen, "unacked message")}, so they cannot be searched. Its consumers show who holds how many.`),
      countBy ? counts.node : messages.map((it, at) => describe(it, at + 1, whereabouts(it, keyHeader)))));
  }

  /** Runs another query. Without `states`, those that are chosen stay. */
  function show({ where: conditions = {}, states }) {
    where = conditions;
    if (states) asking.elements.states.value = states.join();
    node.scrollIntoView({ block: "nearest" });
    return run();
  }

  const narrow = (more) => show({ where: { ...where, ...more } });

  function submit(values) {
    if (values.value === "") return run();
    const condition = { [chosenField(values)]: wantedValue(values) };
    asking.elements.value.value = "";
    return narrow(condition);
  }

  const header = text("header", "Its name");
  const tally = button("Count by it", () => asking.reportValidity() && run(chosenField(valuesOf(asking))));
  const reasons = h("datalist", { id: "deaths" }, Object.entries(DEATHS).map(([value, words]) => h("option", { value }, words)));
  const asking = form("form.finder", [
    subject.isQueue && choice("states", "Among", STATES), choice("field", "Field", Object.entries(FIELDS)), header, text("value", "Value"), reasons,
  ], h("div.row", h("button.primary", "Find"), tally), submit);

  function fitToField() {
    const { field, header: name, value } = asking.elements;
    header.hidden = field.value !== "headers.";
    name.required = !header.hidden;
    tally.hidden = UNCOUNTABLE.includes(field.value);
    value.setAttribute("list", field.value === "death.reason" ? reasons.id : "");
  }
  asking.addEventListener("change", fitToField);
  fitToField();

  const node = card("Find messages", h("div.row", status, tools), asking, chips, result);
  Object.assign(node, { id: "finder", hidden: true });

  /** `allowed` says whether the user may `search` and `redrive`. `orderedBy` is the queue's header of keys. */
  function follow(allowed, orderedBy) {
    [may, keyHeader, node.hidden] = [allowed, orderedBy, !allowed.search];
  }

  return { node, follow, show: (query) => show({ states: subject.isQueue && WAITING.split(","), ...query }) };
}
