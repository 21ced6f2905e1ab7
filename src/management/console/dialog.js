// Forms in modal dialogues, and the fields that they are made of.

import { button, h } from "./dom.js";

const labelled = (label, control, hint) => h("label.field", h("span", label), control, hint && h("small", hint));

export const text = (name, label, { hint, ...attributes } = {}) =>
  labelled(label, h("input", { name, autocomplete: "off", spellcheck: "false", ...attributes }), hint);

export const lines = (name, label, { hint, value, ...attributes } = {}) =>
  labelled(label, h("textarea", { name, rows: 3, spellcheck: "false", ...attributes }, value), hint);

/** Each choice is a value, or `[value, label]`. */
export function choice(name, label, choices, chosen) {
  const option = ([value, words = value]) => h("option", { value, selected: value === chosen }, words);
  return labelled(label, h("select", { name }, choices.map((one) => option([one].flat()))));
}

export const check = (name, label, checked) => h("label.check", h("input", { type: "checkbox", name, checked }), label);

const TABLE_HINT = "One name = value on each line. Quote a number to keep it as text.";

/** A field for arguments or headers, which `readTable` reads. */
export function table(name, label, placeholder, object = {}) {
  const value = Object.entries(object).map(([key, value]) => `${key} = ${JSON.stringify(value)}`).join("\n");
  return lines(name, label, { placeholder, value, hint: TABLE_HINT });
}

export function readTable(written) {
  const entry = (line) => {
    const [, name, value] = line.match(/^\s*([^=]+?)\s*=\s*(.*?)\s*$/) ?? [];
    if (!name) throw new Error(`“${line}” is not of the form name = value.`);
    // A number this long would lose digits.
    if (/^-?\d+$/.test(value) && !Number.isSafeInteger(Number(value))) return [name, value];
    try {
      return [name, JSON.parse(value)];
    } catch {
      return [name, value];
    }
  };
  return Object.fromEntries(written.split("\n").filter((line) => line.trim()).map(entry));
}

/** A form that shows why `submit` failed. `submit` gets the values by name. */
export function form(selector, fields, buttons, submit) {
  const error = h("p.error", { role: "alert" });
  let isBusy = false;
  const onsubmit = async (event) => {
    event.preventDefault();
    if (isBusy) return;
    const value = (field) => ({ checkbox: field.checked, file: field.files?.[0] })[field.type] ?? field.value;
    const values = Object.fromEntries([...event.target.elements].map((field) => [field.name, value(field)]));
    isBusy = true;
    error.textContent = "";
    try {
      await submit(values);
    } catch (failure) {
      error.textContent = failure.message.replace(/^./, (first) => first.toUpperCase());
    }
    isBusy = false;
  };
  return h(selector, { onsubmit }, fields, error, buttons);
}

/** Opens a form, which closes once `submit` has succeeded. The page is then refreshed. */
export function ask(title, fields, verb, submit, { danger = false, cancel = true } = {}) {
  const close = () => dialog.close();
  const buttons = h("div.row", cancel && button("Cancel", close), h(`button.primary.${danger ? "danger" : ""}`, verb));
  const body = form("form", [h("h2", title), fields], buttons, async (values) => {
    await submit(values);
    close();
    dispatchEvent(new Event("refresh"));
  });
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, body);
  document.body.append(dialog);
  dialog.showModal();
}

/** Asks before something that cannot be undone. */
export const confirm = (title, warning, verb, act) => ask(title, h("p", warning), verb, act, { danger: true });
