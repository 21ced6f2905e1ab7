// The frame of the console: the login, the menu, and which page is open.

import { usersPage, vhostsPage } from "./admin.js";
import { get, hasSession, logIn, logOut } from "./api.js";
import { connectionPage, connectionsPage } from "./connections.js";
import { choice, form, text } from "./dialog.js";
import { button, fill, h, icon, notice } from "./dom.js";
import { exchangePage, exchangesPage } from "./exchanges.js";
import { overviewPage } from "./overview.js";
import { policiesPage } from "./policies.js";
import { queuePage } from "./queue.js";
import { queuesPage } from "./queues.js";

const POLL_MS = 1000;
/** Two slow answers in a row are followed by a pause this many times as long, so that the console stays a small load. */
const BACK_OFF = 10;
const MAX_POLL_MS = 10_000;

/** By the first part of the address. `one` is the page of a single item. */
const SECTIONS = {
  overview: { title: "Overview", all: overviewPage },
  queues: { title: "Queues", all: queuesPage, one: queuePage },
  exchanges: { title: "Exchanges", all: exchangesPage, one: exchangePage },
  connections: { title: "Connections", all: connectionsPage, one: connectionPage },
  policies: { title: "Policies", all: policiesPage },
  vhosts: { title: "Virtual hosts", all: vhostsPage, role: "administrator" },
  users: { title: "Users", all: usersPage, role: "administrator" },
};

const root = document.getElementById("root");
const brand = (tag) => h(`${tag}.brand`, h("img", { src: "console/icon.svg", alt: "" }), "Leveret");
let shell = null;
let page = null;

/** What a page is given: the chosen vhost, the user's roles, and polling that ends when it is left. */
function newPage(problem) {
  const polls = [];
  let [timer, lastTook, isOpen, isBusy, isDue] = [0, 0, true, false, false];

  async function refresh() {
    clearTimeout(timer);
    isDue = isBusy;
    if (!isOpen || isBusy || document.hidden) return;
    isBusy = true;
    const started = performance.now();
    const failed = (await Promise.allSettled(polls.map((poll) => poll()))).find((it) => it.status === "rejected");
    const error = failed?.reason;
    problem.hidden = !error;
    fill(problem, error && notice("bad", error.status === 404 ? "This does not exist, or no longer does." : error.message));
    isBusy = false;
    const took = performance.now() - started;
    const pause = Math.min(MAX_POLL_MS, Math.max(POLL_MS, Math.min(took, lastTook) * BACK_OFF));
    lastTook = took;
    timer = setTimeout(refresh, isDue ? 0 : pause);
  }

  const chosen = sessionStorage.getItem("leveret.vhost");
  return {
    vhost: shell.vhosts.includes(chosen) ? chosen : null,
    vhosts: shell.vhosts,
    user: shell.user.name,
    can: (role) => shell.user.tags.includes(role) || shell.user.tags.includes("administrator"),
    poll: (poll) => polls.push(poll),
    refresh,
    reload: start,
    close: () => (isOpen = false),
  };
}

function leave() {
  page?.close();
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}

function route() {
  if (!shell) return;
  leave();
  const [first, ...parts] = location.hash.slice(2).split("/");
  const name = Object.hasOwn(SECTIONS, first) ? first : "overview";
  const { title, all, one = all } = SECTIONS[name];
  const problem = h("div", { role: "alert", hidden: true });
  page = newPage(problem);
  for (const link of shell.menu.querySelectorAll("a")) link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
  try {
    const names = parts.filter(Boolean).map(decodeURIComponent);
    document.title = `${names.at(-1) ?? title} · Leveret`;
    const [top, ...rest] = (names.length ? one : all)(page, ...names);
    shell.main.replaceChildren(top, problem, ...rest);
    page.refresh();
  } catch (error) {
    shell.main.replaceChildren(notice("bad", error.message));
  }
}

function setTheme(theme) {
  if (theme) document.documentElement.dataset.theme = localStorage["leveret.theme"] = theme;
}

function toggleTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  setTheme((document.documentElement.dataset.theme ?? system) === "dark" ? "light" : "dark");
}

function showShell(user, vhosts) {
  const entry = ([name, { title, role }]) =>
    (!role || user.tags.includes(role)) && [name === "vhosts" && h("hr"), h("a", { href: `#/${name}` }, icon(name), title)];
  const menu = h("nav", { "aria-label": "Sections" }, Object.entries(SECTIONS).map(entry));
  const main = h("main", { tabindex: -1 });
  const picker = choice("vhost", "Virtual host", [["", "All"], ...vhosts], sessionStorage.getItem("leveret.vhost"));
  picker.addEventListener("change", ({ target }) => {
    sessionStorage.setItem("leveret.vhost", target.value);
    history.replaceState(null, "", location.hash.split("/").slice(0, 2).join("/"));
    route();
  });
  const tool = (name, title, onclick) => h("button.plain", { title, "aria-label": title, onclick }, icon(name));
  const account = h("div.account", h("span", user.name), tool("theme", "Light or dark", toggleTheme), tool("leave", "Log out", logOut));
  const side = h("aside.side", h("div", brand("div"), picker, menu, account));
  root.replaceChildren(button("Skip to the page", () => main.focus(), "skip"), h("div.shell", side, main));
  shell = { user, vhosts, menu, main };
  route();
}

function showLogin() {
  leave();
  shell = null;
  document.title = "Log in · Leveret";
  const fields = [
    brand("h1"),
    text("user", "User name", { required: true, autocomplete: "username", autocapitalize: "off" }),
    text("password", "Password", { required: true, type: "password", autocomplete: "current-password" }),
  ];
  const submit = ({ user, password }) => logIn(user, password).then(start);
  root.replaceChildren(h("main.login", form("form.card", fields, h("button.primary", "Log in"), submit)));
  root.querySelector("input").focus();
}

async function start() {
  if (!hasSession()) return showLogin();
  try {
    const [user, vhosts] = await Promise.all([get("whoami"), get("vhosts", { disable_stats: true, columns: "name" })]);
    showShell(user, vhosts.map((vhost) => vhost.name));
  } catch (error) {
    if (error.status === 401) return logOut();
    root.replaceChildren(h("main.login", notice("calm", `Waiting for the broker: ${error.message}`)));
    setTimeout(start, POLL_MS);
  }
}

addEventListener("hashchange", () => {
  route();
  shell?.main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
addEventListener("logout", showLogin);
addEventListener("refresh", () => page?.refresh());
document.addEventListener("visibilitychange", () => page?.refresh());
addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.closest("input, textarea, select, dialog")) return;
  event.preventDefault();
  search.focus();
});
setTheme(localStorage["leveret.theme"]);
start();
