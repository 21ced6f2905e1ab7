// The broker, or one virtual host, at a glance.

import { get, path } from "./api.js";
import { clusterStanding } from "./cluster.js";
import { exportDefinitions, importDefinitions } from "./definitions.js";
import { button, card, facts, fill, h, heading, meter, notice, tiles } from "./dom.js";
import { bytes, count, duration, perSecond, plural, visible } from "./format.js";
import { QUEUE_FIELDS, queueColumns, queueKey } from "./queues.js";
import { queueCounts } from "./standing.js";
import { table } from "./table.js";
import { traffic } from "./traffic.js";

const DEEPEST = 8;

export function overviewPage(page) {
  const [above, alarm, figures] = [h("span", "\u00a0"), h("div", { hidden: true }), h("dl.tiles.card")];
  const [resources, listeners, health] = [h("div"), h("div"), h("div.stack")];
  const where = page.vhost === null ? "overview" : path("vhosts", page.vhost, "overview");
  const charts = traffic(page, where, "enqueue", "queue_totals");
  const deepest = table(queueColumns(page), queueKey, "There are no queues yet.");

  page.poll(async () => {
    const all = await get(where);
    const [depths, objects] = [all.queue_totals, all.object_totals];
    const [into, out] = charts.add(all).rates;
    const trouble = all.fault ? `The broker has failed: ${all.fault}.` : all.alarm && `Publishers are held, as the broker is ${all.alarm}.`;
    alarm.hidden = !trouble;
    fill(alarm, trouble && notice("bad", trouble));
    fill(above, `${page.vhost === null ? "" : `Virtual host ${visible(page.vhost)} · `}${all.node} · version ${all.product_version}`);
    fill(figures, tiles([
      ["Ready", count(depths.messages_ready), `in ${plural(objects.queues, "queue")}`],
      ["Unacked", count(depths.messages_unacknowledged), `with ${plural(objects.consumers, "consumer")}`],
      depths.messages_delayed > 0 && ["Delayed", count(depths.messages_delayed), "for a delay or a retry"],
      ["In", perSecond(into), `${count(all.message_stats.enqueue)} so far`],
      ["Delivered", perSecond(out), `${count(all.message_stats.deliver_get)} so far`],
      ["Connections", count(objects.connections), plural(objects.channels, "channel")],
    ]));
    const socket = ({ ip_address: ip, port }) => h("code", ip.includes(":") ? `[${ip}]:${port}` : `${ip}:${port}`);
    fill(listeners, facts(all.listeners.map((listener) => [listener.protocol.toUpperCase(), socket(listener)])));
  });
  page.poll(async () => {
    const query = { page: 1, page_size: DEEPEST, sort: "messages", sort_reverse: true, columns: QUEUE_FIELDS };
    const { items } = await get(path("queues", page.vhost), query);
    deepest.show(items.map((it) => ({ ...it, recent: page.rates.observe(queueKey(it), queueCounts(it)) })));
  });
  const isMonitor = page.can("monitoring");
  if (isMonitor) page.poll(async () => {
    const [leader, ...others] = await get("nodes");
    const cluster = others.length > 0 && (await get("cluster"));
    fill(resources, describeNode(leader));
    fill(health, cluster && cluster.members.some((it) => !it.healthy) && notice(...clusterStanding(cluster)));
  });

  const tools = page.can("administrator") && [
    button("Import definitions", () => importDefinitions(page)),
    button("Export definitions", () => exportDefinitions(page)),
  ];
  return [
    heading(above, h("h1", "Overview"), tools),
    alarm,
    health,
    figures,
    charts.node,
    card("Deepest queues", h("a.quiet", { href: "#/queues" }, "All queues →"), deepest.node),
    h("div.pair", { hidden: !isMonitor }, card("Resources", null, resources), card("Listeners", null, listeners)),
  ];
}

function describeNode(node) {
  const part = (used, limit, format) => meter("out", used / limit, `${format(used)} of ${format(limit)}`);
  const disk = `${bytes(node.disk_used)} used, ${bytes(node.disk_free)} free`;
  return facts([
    ["Message memory", part(node.mem_used, node.mem_limit, bytes)],
    ["Disk", node.type === "ram" ? "Nothing is stored" : meter("out", node.disk_used / (node.disk_used + node.disk_free), disk)],
    ["Open files", node.fd_total ? part(node.fd_used, node.fd_total, count) : count(node.fd_used)],
    ["Process memory", node.mem_resident && bytes(node.mem_resident)],
    ["Up for", duration(node.uptime / 1000)],
  ]);
}
