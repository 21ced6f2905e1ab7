// The frame of the console: the menu, the session, and which page is open.

import { changePassword, hideLogin, showLogin } from "./account.js";
import { ending, get, hasSession, logOut } from "./api.js";
import { clusterPage } from "./cluster.js";
import { connectionPage, connectionsPage } from "./connections.js";
import { choice, closeDialogs } from "./dialog.js";
import { brand, button, h, heading, icon, notice, restoreFocus } from "./dom.js";
import { eventsPage } from "./events.js";
import { exchangePage, exchangesPage } from "./exchanges.js";
import { visible } from "./format.js";
import { limitsPage } from "./limits.js";
import { overviewPage } from "./overview.js";
import { Page } from "./page.js";
import { policiesPage } from "./policies.js";
import { queuePage } from "./queue.js";
import { queuesPage } from "./queues.js";
import { shovelsPage } from "./shovels.js";
import { usersPage } from "./users.js";
import { vhostsPage } from "./vhosts.js";

const VHOST = "leveret.vhost";
const RETRY_MS = 1000;
/** How often the user's tags, permissions and virtual hosts are read again. */
const ACCOUNT_POLL_MS = 10_000;

/** By the first part of the address. `one` is the page of a single item, and takes the other parts. Any of the `roles` opens it. */
const SECTIONS = {
  overview: { title: "Overview", all: overviewPage },
  queues: { title: "Queues", all: queuesPage, one: queuePage },
  exchanges: { title: "Exchanges", all: exchangesPage, one: exchangePage },
  connections: { title: "Connections", all: connectionsPage, one: connectionPage },
  policies: { title: "Policies", all: policiesPage },
  shovels: { title: "Shovels", all: shovelsPage, roles: ["policymaker", "monitoring"] },
  cluster: { title: "Cluster", all: clusterPage, roles: ["monitoring"] },
  events: { title: "Events", all: eventsPage, roles: ["monitoring"] },
  limits: { title: "Limits", all: limitsPage, roles: ["monitoring"] },
  vhosts: { title: "Virtual hosts", all: vhostsPage, roles: ["administrator"] },
  users: { title: "Users", all: usersPage, roles: ["administrator"] },
};

const root = document.getElementById("root");
let [shell, page, accountTimer] = [null, null, 0];

const mayOpen = ({ roles }, { tags }) => !roles || [...roles, "administrator"].some((role) => tags.includes(role));

/** The section and the names in the address, or null unless they are exactly what some page takes. */
function readAddress() {
  try {
    const [first = "", ...names] = location.hash.split("?")[0].replace(/\/$/, "").split("/").slice(1).map(decodeURIComponent);
    const name = first || (names.length ? null : "overview");
    if (!Object.hasOwn(SECTIONS, name) || names.includes("")) return null;
    return !names.length || names.length + 1 === SECTIONS[name].one?.length ? { name, names } : null;
  } catch {
    return null;
  }
}

function route() {
  if (!shell) return;
  page?.close();
  const { account, main, menu } = shell;
  const [{ name, names } = {}, problem] = [readAddress() ?? undefined, h("div.problem", { roles: ["alert"], hidden: true })];
  const chosen = sessionStorage.getItem(VHOST);
  page = new Page(account, account.vhosts.includes(chosen) ? chosen : null, main, problem);
  for (const link of menu.querySelectorAll("a")) link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
  const refuse = (title, text) => {
    document.title = `${title} · Leveret`;
    main.replaceChildren(heading(h("a", { href: "#/overview" }, "Overview"), h("h1", title)), notice("bad", text));
  };
  if (!name) return refuse("Not found", "The console has no page at this address.");
  const section = SECTIONS[name];
  if (!mayOpen(section, account.user)) return refuse(section.title, `This page needs the tag ${section.roles.join(" or ")}.`);
  try {
    document.title = `${visible(names.at(-1) ?? section.title)} · Leveret`;
    const [top, ...rest] = (names.length ? section.one : section.all)(page, ...names);
    main.replaceChildren(top, problem, ...rest.filter(Boolean));
    page.refresh();
  } catch (error) {
    refuse("Not found", error.message);
  }
}

function setTheme(theme) {
  if (theme) document.documentElement.dataset.theme = localStorage["leveret.theme"] = theme;
}

function toggleTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  setTheme((document.documentElement.dataset.theme ?? system) === "dark" ? "light" : "dark");
}

function showShell(account) {
  const { user, vhosts } = account;
  const entries = (isPrivileged) => Object.entries(SECTIONS)
    .filter(([, section]) => Boolean(section.roles) === isPrivileged && mayOpen(section, user))
    .map(([name, { title }]) => h("a", { href: `#/${name}` }, icon(name), title));
  const menu = h("nav", { "aria-label": "Sections" }, entries(false), entries(true).length > 0 && h("hr"), entries(true));
  const main = h("main", { tabindex: -1 });
  const picker = choice("vhost", "Virtual host", [["", "All"], ...vhosts], sessionStorage.getItem(VHOST));
  picker.addEventListener("change", ({ target }) => {
    sessionStorage.setItem(VHOST, target.value);
    const address = readAddress();
    if (address?.names.length) history.replaceState(null, "", `#/${address.name}`);
    route();
  });
  const tool = (name, title, onclick) => h("button.plain", { title, "aria-label": title, onclick }, icon(name));
  const tools = h("div.account", h("span", { title: user.name }, visible(user.name)),
    user.is_internal_user && tool("password", "Change your password", () => changePassword(user.name)),
    tool("theme", "Light or dark", toggleTheme),
    tool("leave", "Log out", () => logOut()));
  const side = h("aside.side", h("div", brand("div"), picker, menu, tools));
  root.replaceChildren(button("Skip to the page", () => main.focus(), "skip"), h("div.shell", side, main));
  shell = { account, menu, main };
  route();
  restoreFocus();
}

/** Takes all of one user's pages and drafts off the screen. */
function clear() {
  page?.close();
  closeDialogs(true);
  root.replaceChildren();
  shell = null;
}

/** Follows the session. One that ends by itself leaves the page and its draft as they are, under the login. */
async function followSession() {
  clearTimeout(accountTimer);
  if (!hasSession()) {
    if (ending().isLogout) clear();
    return showLogin(shell?.account.user.name);
  }
  try {
    const [user, vhosts, permissions] = await Promise.all([
      get("whoami"), get("vhosts", { disable_stats: true, columns: "name" }), get("whoami/permissions"),
    ]);
    if (!hasSession()) return;
    const account = { user, permissions, vhosts: vhosts.map((vhost) => vhost.name) };
    if (shell && shell.account.user.name !== user.name) clear();
    if (hideLogin()) page?.refresh();
    if (JSON.stringify(account) !== JSON.stringify(shell?.account)) showShell(account);
  } catch (error) {
    if (error.answer?.error === "not_authorised") return logOut({ reason: "This user has no tag that allows the console." });
    if (!shell && hasSession()) root.replaceChildren(h("main.login", notice("calm", `Waiting for the broker: ${error.message}`)));
  }
  clearTimeout(accountTimer);
  accountTimer = setTimeout(() => document.hidden || followSession(), shell ? ACCOUNT_POLL_MS : RETRY_MS);
}

addEventListener("hashchange", () => {
  closeDialogs(false);
  route();
  shell?.main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
addEventListener("session", followSession);
addEventListener("refresh", () => {
  page?.refresh();
  followSession();
});
document.addEventListener("visibilitychange", () => (document.hidden ? page?.refresh() : dispatchEvent(new Event("refresh"))));
addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.closest("input, textarea, select, dialog")) return;
  event.preventDefault();
  search.focus();
});
setTheme(localStorage["leveret.theme"]);
followSession();
