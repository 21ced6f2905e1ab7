// Shovels: what each has moved and why any is down, and making, changing, restarting and deleting them.

import { call, create, get, path, replace } from "./api.js";
import { canMakeIn, countColumn, nameColumn, scope, vhostColumn, vhostField } from "./columns.js";
import { ask, beside, choice, confirm, table, text } from "./dialog.js";
import { button, h, heading, state, toast } from "./dom.js";
import { clock, count, figure, plural, sentence, titled, visible } from "./format.js";
import { actions, listing } from "./table.js";
import { readTable, tableOf } from "./values.js";

/** By the prefix of their keys. */
const ENDS = { src: "Source", dest: "Destination" };
const KINDS = [["queue", "A queue"], ["exchange", "An exchange"]];
const URI_HINT = "amqp:///VHOST is this broker. Separate several with spaces.";

const definitionPath = ({ vhost, name }) => path("parameters", "shovel", vhost, name);

function standing({ state: word, blocked_status: flow, reason, timestamp }) {
  const [tone, words] = word === "terminated" ? ["bad", "Down"] : word === "starting" ? ["calm", "Starting"] : flow === "blocked" ? ["warn", "Blocked"] : ["good", "Running"];
  const since = timestamp && ` Since ${clock(Date.parse(`${timestamp.replace(" ", "T")}Z`))}.`;
  return [state(tone, words), reason && h("small", sentence(reason), since)];
}

function endCell(shovel, end) {
  const [queue, exchange, key] = ["queue", "exchange", "exchange_key"].map((field) => shovel[`${end}_${field}`]);
  const through = exchange === undefined ? "Each message's exchange" : `Exchange ${visible(exchange) || "(default)"}`;
  return [queue === undefined ? `${through}${key ? `, key ${visible(key)}` : ""}` : visible(queue), h("small", shovel[`${end}_uri`])];
}

export function shovelsPage(page) {
  const mayEdit = (shovel) => page.managedVhosts.includes(shovel.vhost);
  const moved = (it) => [figure(it.forwarded), it.unroutable > 0 && h("small.lost", `${count(it.unroutable)} reached no queue`)];
  const columns = [
    nameColumn(),
    vhostColumn(page),
    { title: "State", sort: "state", long: true, cell: standing },
    { title: "From", long: true, cell: (it) => endCell(it, "src") },
    { title: "To", long: true, cell: (it) => endCell(it, "dest") },
    { ...countColumn("Moved", "forwarded"), cell: moved },
    countColumn("Under way", "pending"),
    page.can("policymaker") && actions(["Edit", (it) => openEdit(page, it), mayEdit], ["Restart", restart, mayEdit], ["Delete", remove, mayEdit]),
  ];
  return [
    heading(scope(page), h("h1", "Shovels"), canMakeIn(page, page.managedVhosts) && button("New shovel", () => edit(page), "primary")),
    listing(page, path("shovels", page.vhost), { noun: "shovels", columns, key: (it) => [it.vhost, it.name] }),
  ];
}

/** Only a source exchange loses anything when its shovel stops. */
const atStop = ({ src_queue: queue, pending }) =>
  queue === undefined
    ? "What it has copied from its exchange and not yet moved is lost."
    : `Messages stay in ${visible(queue)}${pending ? `, and the ${plural(pending, "message")} under way may arrive twice` : ""}.`;

function restart(shovel) {
  const { vhost, name } = shovel;
  ask(`Restart ${titled(vhost, name)}?`, h("p", `${atStop(shovel)} Its counts start from zero.`), "Restart", () =>
    call("DELETE", path("shovels", "vhost", vhost, name, "restart")));
}

const remove = (shovel) => confirm(`Delete ${titled(shovel.vhost, shovel.name)}?`, atStop(shovel), "Delete", () => call("DELETE", definitionPath(shovel)));

const openEdit = (page, shovel) => get(definitionPath(shovel)).then((old) => edit(page, old), (error) => toast(sentence(error.message)));

function edit(page, old) {
  const others = { ...old?.value };
  const take = (key) => [others[key], delete others[key]][0];
  const endFields = ([end, label]) => {
    const kind = `${end}-exchange` in others && !(`${end}-queue` in others) ? "exchange" : "queue";
    const uris = [take(`${end}-uri`) ?? `amqp:///${encodeURIComponent(page.vhost ?? "/")}`].flat();
    // The default exchange has no name to type, so it stays among the others.
    const name = others[`${end}-${kind}`] ? take(`${end}-${kind}`) : "";
    return [
      text(`${end}_uri`, `${label} URI`, { required: true, value: uris.join(" "), hint: URI_HINT }),
      beside(choice(`${end}_kind`, `${label} is`, KINDS, kind), text(`${end}_name`, "Called", { required: end === "src", value: name })),
    ];
  };
  const isCensored = old && !page.can("administrator") && old.author !== page.user;
  const fields = [
    !old && beside(text("name", "Name", { required: true }), vhostField(page, page.managedVhosts)),
    isCensored && h("p.quiet", "Another user saved this, so its URIs are shown without logins and options. Type those again, or they are lost."),
    Object.entries(ENDS).map(endFields),
    table("others", "Other keys", "src-exchange-key = orders.#", others),
  ];
  ask(old ? `Edit ${titled(old.vhost, old.name)}` : "New shovel", fields, "Save", (values) => {
    const ends = Object.keys(ENDS).flatMap((end) => {
      const [uris, name] = [values[`${end}_uri`].trim().split(/\s+/), values[`${end}_name`]];
      return [[`${end}-uri`, uris.length > 1 ? uris : uris[0]], ...(name ? [[`${end}-${values[`${end}_kind`]}`, name]] : [])];
    });
    const body = { value: tableOf([...ends, ...Object.entries(readTable(values.others))]) };
    return old ? replace(definitionPath(old), old, ["value"], body) : create(definitionPath(values), body);
  });
}
