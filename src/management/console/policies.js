// Policies and operator policies. No change to one is made before its reach has been shown.

import { call, create, path, replace } from "./api.js";
import { canMakeIn, countColumn, nameColumn, scope, vhostColumn, vhostField } from "./columns.js";
import { ask, beside, choice, points, text } from "./dialog.js";
import { badges, button, h, heading, notice, toast } from "./dom.js";
import { count, pairs, plural, sentence, span, titled, visible } from "./format.js";
import { readSettings, settingFields } from "./settings.js";
import { actions, listing } from "./table.js";

const FIELDS = ["pattern", "apply-to", "priority", "definition"];

/** The two sets of policies. `route` is the first part of their paths, and `keys` picks the settings that have fields. */
const ORDINARY = { route: "policies", noun: "policy", targets: ["queues", "classic_queues", "quorum_queues", "streams", "exchanges", "all"], example: "consumer-timeout = 60000" };
const OPERATOR = {
  route: "operator-policies",
  noun: "operator policy",
  targets: ORDINARY.targets.slice(0, -2),
  example: "max-length-bytes = 1000000",
  keys: ["max-length", "overflow", "message-ttl", "delivery-limit"],
};

export function policiesPage(page) {
  const [isAdministrator, key] = [page.can("administrator"), (it) => [it.vhost, it.name]];
  const columns = (tier, mayEdit) => [
    nameColumn(),
    vhostColumn(page),
    { title: "Pattern", cell: (it) => (it.pattern ? h("code", visible(it.pattern)) : h("span.quiet", "Every name")) },
    { title: "Applies to", cell: (it) => it["apply-to"] },
    countColumn("Priority", "priority"),
    { title: "Definition", long: true, cell: (it) => badges(pairs(it.definition)) },
    page.can("policymaker") && actions(["Edit", (it) => edit(page, tier, it), mayEdit], ["Delete", (it) => remove(tier, it), mayEdit]),
  ];
  return [
    heading(scope(page), h("h1", "Policies"), canMakeIn(page, page.managedVhosts) && button("New policy", () => edit(page, ORDINARY), "primary")),
    listing(page, path(ORDINARY.route, page.vhost), { noun: "policies", key, columns: columns(ORDINARY, (it) => page.managedVhosts.includes(it.vhost)) }),
    listing(page, path(OPERATOR.route, page.vhost), {
      noun: "operator policies",
      title: "Operator policies",
      tool: isAdministrator && button("New operator policy", () => edit(page, OPERATOR)),
      key,
      columns: columns(OPERATOR, () => isAdministrator),
    }),
  ];
}

function edit(page, tier, old) {
  const fields = [
    !old && beside(text("name", "Name", { required: true }), vhostField(page, page.managedVhosts)),
    text("pattern", "Pattern", { value: old?.pattern, placeholder: "^orders\\.", hint: "A regular expression for names. An empty one matches all." }),
    beside(
      choice("sort", "Applies to", tier.targets, old?.["apply-to"]),
      text("priority", "Priority", { type: "number", required: true, value: old?.priority ?? 0, hint: "Only the highest that matches applies." })),
    settingFields("Other settings", tier.example, old?.definition, tier.keys),
  ];
  const policyOf = (values) => {
    const { name, vhost, pattern, sort, priority, dialect } = { ...old, ...values };
    return { name, vhost, pattern, "apply-to": sort, priority, dialect, definition: readSettings(values, "") };
  };
  ask(old ? `Edit ${titled(old.vhost, old.name)}` : `New ${tier.noun}`, fields, "Review", (values) => {
    const policy = policyOf(values);
    const where = path(tier.route, policy.vhost, policy.name);
    return old ? replace(where, old, FIELDS, policy) : create(where, policy);
  }, { review: (values) => review(tier, policyOf(values), "Save") });
}

async function remove(tier, { vhost, name }) {
  try {
    const { body, verb } = await review(tier, { vhost, name, delete: true }, "Delete");
    ask(`Delete ${titled(vhost, name)}?`, h("div.review", body), verb, () => call("DELETE", path(tier.route, vhost, name)), { danger: true });
  } catch (error) {
    toast(sentence(error.message));
  }
}

/** What `change` would reach and drop, and the words for the button that makes it. */
async function review(tier, change, verb) {
  const reach = await call("POST", path("preview", tier.route, change.vhost), change);
  const { queue_count: queues, exchange_count: exchanges, messages_dropped: dropped, queues_expiring: expiring, streams_shortened: shortened } = reach;
  const loss = `${reach.queues.some((it) => it.is_estimate) ? "about " : ""}${plural(dropped, "message")}`;
  const rest = (listed, all) => (all > listed.length ? [`and ${count(all - listed.length)} more`] : []);
  const body = [
    dropped > 0 && notice("bad", `This drops ${loss} from their queues at once.`),
    expiring > 0 && notice("bad", `This deletes ${plural(expiring, "queue")} with no consumer, unless used in time.`),
    shortened > 0 && notice("bad", `This shortens the retention of ${plural(shortened, "stream")}, and what is past it is dropped.`),
    points(`It reaches ${plural(queues, "queue")}`, [...reach.queues.map((it) => effectsOn(it, change.name)), ...rest(reach.queues, queues)]),
    points(`It reaches ${plural(exchanges, "exchange")}`, [...reach.exchanges.map(visible), ...rest(reach.exchanges, exchanges)]),
    !queues && !exchanges && h("p", "It reaches no queue or exchange that exists now."),
  ];
  return { body, verb: dropped ? `${verb} and drop ${loss}` : verb, danger: dropped + expiring + shortened > 0 };
}

function effectsOn(queue, policy) {
  const { policy_before: before, policy_after: after, messages_dropped: dropped, dead_letter_exchange: exchange } = queue;
  const fate = exchange === null ? "drops" : "dead-letters";
  const held = plural(queue.messages, "message");
  const kept = queue.max_age === null ? `keeps ${held}` : `keeps its ${held} only for ${span(queue.max_age)}`;
  const effects = [
    dropped ? `${fate} ${queue.is_estimate ? "about " : ""}${count(dropped)} of ${held}` : kept,
    queue.refuses && "is full, and refuses more",
    queue.message_ttl !== null && `lets new ones expire after ${span(queue.message_ttl)}`,
    queue.expires !== null && `is deleted once unused for ${span(queue.expires)}`,
    after !== policy && `will follow ${after === null ? "no policy" : visible(after)}`,
    before !== null && before !== policy && `stops following ${visible(before)}`,
  ];
  return [h("span.name", visible(queue.name)), ` ${effects.filter(Boolean).join("; ")}`];
}
