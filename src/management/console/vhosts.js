// Virtual hosts.

import { call, create, path, replace } from "./api.js";
import { countColumn } from "./columns.js";
import { ask, choice, confirm, text } from "./dialog.js";
import { badges, button, h, heading } from "./dom.js";
import { plural, visible } from "./format.js";
import { actions, listing } from "./table.js";

export function vhostsPage(page) {
  const columns = [
    { title: "Name", sort: "name", cell: (it) => [h("span.name", visible(it.name)), h("small", it.description)] },
    { title: "Tags", cell: (it) => badges(it.tags.map(visible)) },
    { title: "Default queue type", long: true, cell: (it) => it.default_queue_type },
    countColumn("Queues", "queues"),
    countColumn("Ready", "messages_ready"),
    countColumn("Unacked", "messages_unacknowledged"),
    countColumn("Delayed", "messages_delayed"),
    actions(["Edit", edit], ["Delete", remove]),
  ];
  return [
    heading("Administration", h("h1", "Virtual hosts"), button("New virtual host", () => edit(), "primary")),
    listing(page, "vhosts", { noun: "virtual hosts", columns, key: (it) => it.name }),
  ];
}

function edit(old) {
  const fields = [
    !old && text("name", "Name", { required: true }),
    text("description", "Description", { value: old?.description }),
    text("tags", "Tags", { value: old?.tags.join(", "), hint: "Separated by commas." }),
    choice("type", "Default queue type", ["classic", "quorum", "stream"], old?.default_queue_type),
  ];
  ask(old ? `Edit ${visible(old.name)}` : "New virtual host", fields, "Save", ({ name, description, tags, type }) => {
    const vhost = { description, tags, default_queue_type: type };
    return old ? replace(path("vhosts", old.name), old, Object.keys(vhost), vhost) : create(path("vhosts", name), vhost);
  });
}

function remove({ name, queues, messages }) {
  const warning = `This loses ${plural(queues, "queue")} and ${plural(messages, "message")}, and closes its connections.`;
  confirm(`Delete ${visible(name)}?`, warning, "Delete", () => call("DELETE", path("vhosts", name)));
}
