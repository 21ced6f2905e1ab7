// The login, and a user's own password.

import { call, ending, hasSession, logIn } from "./api.js";
import { ask, form, isDialogPinned, text } from "./dialog.js";
import { brand, h, notice, toast } from "./dom.js";
import { sentence, visible } from "./format.js";

const RETRY_MS = 200;

let login = null;

/** Covers the whole window, open dialogues included. `user` is whose page lies under it. */
export function showLogin(user) {
  if (login || hasSession()) return;
  // A report must be read first, as the change that it tells of may be what ended the session.
  if (isDialogPinned()) return void setTimeout(showLogin, RETRY_MS, user);
  const { reason, isLogout } = ending();
  const fields = [
    brand("h1"),
    reason && notice("warn", `${sentence(reason)}${user ? " Log in again to go on where you were." : ""}`),
    isLogout && notice("calm", "You have logged out."),
    text("user", "User name", { autocomplete: "username", autocapitalize: "off", value: user }),
    text("password", "Password", { required: true, type: "password", autocomplete: "current-password", autofocus: Boolean(user) }),
  ];
  const submit = ({ user, password }) => logIn(user, password).catch((error) => {
    throw error.answer?.error === "not_authorised" ? new Error("This user has no tag that allows the console.") : error;
  });
  const onclose = ({ target }) => target.isConnected && target.showModal();
  login = h("dialog.login", { "aria-label": "Log in", closedby: "none", onclose }, form("form.card", fields, h("button.primary", "Log in"), submit));
  document.body.append(login);
  login.showModal();
}

/** Returns whether it was shown. */
export function hideLogin() {
  if (!login) return false;
  login.close();
  login.remove();
  login = null;
  return true;
}

export function changePassword(user) {
  const secret = (name, label, autocomplete) => text(name, label, { type: "password", required: true, autocomplete });
  const fields = [
    secret("current", "Current password", "current-password"),
    secret("password", "New password", "new-password"),
    secret("again", "New password again", "new-password"),
    h("p.quiet", "Your sessions in other browsers end. Open AMQP connections stay."),
  ];
  ask(`Change the password of ${visible(user)}`, fields, "Change", async ({ current, password, again }) => {
    if (password !== again) throw new Error("The two new passwords differ.");
    await call("PUT", "whoami/password", { current_password: current, password });
    await logIn(user, password);
    toast("The password is changed.");
  });
}
