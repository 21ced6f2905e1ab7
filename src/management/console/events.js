// Who did what, the latest first.

import { scope } from "./columns.js";
import { choice } from "./dialog.js";
import { badges, h, heading, state } from "./dom.js";
import { clock, pairs, visible } from "./format.js";
import { listing } from "./table.js";

const KINDS = ["queue", "exchange", "binding", "policy", "operator.policy", "parameter", "vhost", "user", "permission", "topic.permission", "connection", "shovel", "cluster"];

const toneOf = (event) => (/failure|refused/.test(event) ? "bad" : /deleted|purged|cleared|forced|removed/.test(event) ? "warn" : "calm");

const isTelling = ([, value]) => value !== false && !["{}", "[]", '""'].includes(JSON.stringify(value));

export function eventsPage(page) {
  const kind = choice("kind", "Kind", [["", "Every kind"], ...KINDS], page.settings.get("kind"));
  kind.classList.add("inline");
  kind.addEventListener("change", ({ target }) => {
    page.remember({ kind: target.value, page: null });
    page.refresh();
  });
  const columns = [
    { title: "Event", cell: (it) => [state(toneOf(it.event), it.event), h("small", clock(it.timestamp))] },
    { title: "Name", long: true, cell: (it) => [h("span.name", visible(it.name ?? "")), it.vhost !== null && h("small", `in ${visible(it.vhost)}`)] },
    { title: "By", long: true, cell: (it) => (it.user === null ? h("span.quiet", "The broker") : [visible(it.user), h("small.whole", it.address)]) },
    { title: "Details", long: true, cell: (it) => badges(pairs(Object.fromEntries(Object.entries(it.details).filter(isTelling)))) },
  ];
  const query = () => ({ sort_reverse: true, event: page.settings.get("kind") ?? "", vhost: page.vhost ?? "" });
  return [
    heading(`${scope(page)} · the latest since the broker started`, h("h1", "Events")),
    listing(page, "events", { noun: "events", columns, key: (it) => it.id, query, tool: kind }),
  ];
}
