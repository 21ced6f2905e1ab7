// Forms in modal dialogues, and the fields that they are made of.

import { button, fill, h, restoreFocus } from "./dom.js";
import { sentence, visible } from "./format.js";
import { writeTable } from "./values.js";

/** A review cannot be accepted for this long, so that a double click does not skip it. */
const REVIEW_PAUSE_MS = 400;
const TABLE_HINT = "One name = value on each line. Quote a number to keep it as text.";

const labelled = (label, control, hint) => h("label.field", h("span", label), control, hint && h("small", hint));

export const text = (name, label, { hint, ...attributes } = {}) =>
  labelled(label, h("input", { name, autocomplete: "off", spellcheck: "false", ...attributes }), hint);

export const lines = (name, label, { hint, value, ...attributes } = {}) =>
  labelled(label, h("textarea", { name, rows: 3, spellcheck: "false", ...attributes }, value), hint);

/** Each choice is a value, or `[value, label]`. */
export function choice(name, label, choices, chosen, hint) {
  const option = ([value, words = visible(value)]) => h("option", { value, selected: value === chosen }, words);
  return labelled(label, h("select", { name }, choices.map((one) => option([one].flat()))), hint);
}

export const check = (name, label, checked) => h("label.check", h("input", { type: "checkbox", name, checked }), h("span", label));

/** A field for arguments or headers, which `readTable` reads. */
export const table = (name, label, placeholder, object = {}) => lines(name, label, { placeholder, value: writeTable(object), hint: TABLE_HINT });

/** Fields side by side, where there is room. */
export const beside = (...fields) => h("div.fields", fields);

/** The values of a form, by the names of its fields. */
export function valuesOf(form) {
  const value = (field) => ({ checkbox: field.checked, file: field.files?.[0] })[field.type] ?? field.value;
  return Object.fromEntries([...form.elements].filter((field) => field.name).map((field) => [field.name, value(field)]));
}

/** A form that shows why `submit` failed. `submit` gets the values by name. */
export function form(selector, fields, buttons, submit) {
  const error = h("p.error", { role: "alert" });
  const onsubmit = async (event) => {
    event.preventDefault();
    if (node.ariaBusy || event.submitter?.ariaDisabled) return;
    node.ariaBusy = "true";
    error.textContent = "";
    try {
      await submit(valuesOf(node));
    } catch (failure) {
      error.textContent = sentence(failure.message);
      error.scrollIntoView({ block: "nearest" });
    }
    node.ariaBusy = null;
  };
  const node = h(selector, { onsubmit }, fields, error, buttons);
  return node;
}

function open(selector, title, body) {
  // What is under way cannot be cancelled, so its dialogue stays until it is done.
  const isBusy = () => dialog.isConnected && body.ariaBusy && dialog.returnValue !== "done";
  const onclose = () => (isBusy() ? dialog.showModal() : (dialog.remove(), restoreFocus()));
  const dialog = h(selector, { "aria-label": title, onclose, oncancel: (event) => isBusy() && event.preventDefault() }, body);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/**
 * Opens a form, which closes once `submit` has succeeded. The page is then refreshed.
 *
 * `review` gets the values first. If it returns `{ body, verb, danger }`, that is shown under the fields, and the
 * form has to be sent again unchanged. With no `verb` it cannot be. `isReviewedAtOnce` starts the review as the form opens.
 */
export function ask(title, fields, verb, submit, { danger = false, review = () => null, isReviewedAtOnce = false } = {}) {
  const [outcome, working] = [h("div.review", { role: "status", hidden: true }), h("span.quiet", { role: "status" })];
  const [cancel, go] = [button("Cancel", () => dialog.close()), h("button.primary")];
  let [reviewed, edits] = [null, 0];

  function show(found) {
    reviewed = found?.verb ? found : null;
    fill(outcome, found?.body);
    outcome.hidden = !found;
    fill(go, reviewed?.verb ?? verb);
    go.classList.toggle("danger", reviewed?.danger ?? danger);
    if (!found) return;
    go.ariaDisabled = "true";
    setTimeout(() => (go.ariaDisabled = null), REVIEW_PAUSE_MS);
    outcome.scrollIntoView({ block: "nearest" });
  }

  async function send(values) {
    const before = edits;
    const found = reviewed ? null : await review(values);
    if (edits !== before) return;
    if (found) return show(found);
    await submit(values);
    dialog.close("done");
    dispatchEvent(new Event("refresh"));
  }

  const body = form("form", [h("h2", title), fields, outcome], h("footer.row", working, cancel, go), async (values) => {
    cancel.disabled = true;
    fill(working, "Working…");
    await send(values).finally(() => {
      cancel.disabled = false;
      fill(working);
    });
  });
  body.addEventListener("input", () => {
    edits++;
    show(null);
  });
  show(null);
  const dialog = open("dialog", title, body);
  if (isReviewedAtOnce) body.requestSubmit();
}

/** Asks before something that cannot be undone. */
export const confirm = (title, warning, verb, act) => ask(title, h("p", warning), verb, act, { danger: true });

/** Shows what became of something, until it is closed. */
export function tell(title, ...body) {
  const close = h("footer.row", h("button.primary", { autofocus: true }, "Close"));
  open("dialog.report", title, h("form", { method: "dialog" }, h("h2", title), body, close));
}

/** A list under a title, or nothing if it is empty. */
export const points = (title, items) => items.length > 0 && h("div", h("h3", title), h("ul", items.map((item) => h("li", item))));

const PINNED = ".report, :has(form[aria-busy])";

/** Whether a dialogue is at work, or shows a report. */
export const isDialogPinned = () => document.querySelector(`dialog:not(.login):is(${PINNED})`) !== null;

export function closeDialogs(evenPinned) {
  for (const dialog of document.querySelectorAll("dialog:not(.login)")) {
    if (evenPinned || !dialog.matches(PINNED)) dialog.close("done");
  }
}
