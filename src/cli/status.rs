//! `leveret status` and `leveret health`: the broker as a whole.

use std::time::Duration;

use clap::Args;
use indicatif::HumanBytes;
use serde::Serialize;
use serde_json::Value as Json;

use super::client::{items, typed};
use super::columns::{Align, number, per_second, table};
use super::target::OverHttp;
use super::terminal;
use crate::error::{Error, ErrorKind};
use crate::management::json::{Health, Listener, Node, Overview};

/// Show a running broker's health, totals, rates and use of memory and disk
#[derive(Args)]
pub(super) struct Options {
    #[command(flatten)]
    broker: OverHttp,
    /// Print the API's overview and node as JSON
    #[arg(long)]
    json: bool,
}

/// Exit with 0 if a broker is ready for clients. Needs no login
#[derive(Args)]
pub(super) struct HealthOptions {
    #[command(flatten)]
    broker: OverHttp,
}

/// What `status --json` prints: the API's answers, unchanged.
#[derive(Serialize)]
struct Answers<'a> {
    overview: &'a Json,
    node: Option<&'a Json>,
}

pub(super) fn health(options: &HealthOptions) -> Result<(), Error> {
    let health: Health = typed(&options.broker.api()?.get("/health")?);
    match health.status.as_str() {
        "ok" => terminal::print("ok"),
        _ => Err(Error::new(ErrorKind::Io, "the answer is not a broker's; check the port of --url")),
    }
}

pub(super) fn run(options: &Options) -> Result<(), Error> {
    let api = options.broker.api()?;
    let overview_json = api.get("/api/overview")?;
    let nodes = match api.get("/api/nodes") {
        // Only a user who may monitor sees the node.
        Err(refusal) if refusal.kind() == ErrorKind::AccessRefused => Json::Null,
        nodes => nodes?,
    };
    let overview: Overview = typed(&overview_json);
    let (node_json, node) = items::<Node>(&nodes).next().unzip();
    match options.json {
        true => terminal::print_json(&Answers { overview: &overview_json, node: node_json })?,
        false => terminal::print(describe(&overview, node.as_ref()))?,
    }
    overview.fault.map_or(Ok(()), |fault| Err(Error::new(ErrorKind::Io, terminal::one_line(&fault))))
}

fn describe(overview: &Overview, node: Option<&Node>) -> String {
    let Overview { object_totals: totals, queue_totals: held, message_stats: stats, .. } = overview;
    let state = match (&overview.fault, &overview.alarm) {
        (Some(fault), _) => fault.clone(),
        (None, Some(alarm)) => format!("{alarm}, so publishers are held"),
        (None, None) => "running".into(),
    };
    let [ready, unacked, delayed] =
        [held.messages_ready, held.messages_unacknowledged, held.messages_delayed].map(number);
    let [published, delivered, acked] =
        [&stats.publish_details, &stats.deliver_get_details, &stats.ack_details].map(per_second);
    let mut rows = vec![
        ("Broker", format!("{} {}, {}", overview.product_name, overview.product_version, overview.node)),
        ("State", state),
        ("Connections", number(totals.connections)),
        ("Queues", number(totals.queues)),
        ("Consumers", number(totals.consumers)),
        ("Messages", format!("{ready} ready, {unacked} unacked, {delayed} delayed")),
        ("Each second", format!("{published} published, {delivered} delivered, {acked} acked")),
    ];
    // RabbitMQ gives no figures for a node that is down, or has only just started.
    rows.extend(node.filter(|node| node.uptime > 0 || node.mem_limit > 0).into_iter().flat_map(resources));
    for Listener { protocol, ip_address, port, .. } in &overview.listeners {
        rows.push(("Listening", format!("{protocol} on {ip_address}, port {port}")));
    }
    table([Align::Left; 2], rows.into_iter().map(|(label, value)| [label.into(), value]))
}

fn resources(node: &Node) -> [(&'static str, String); 3] {
    let free =
        format!("{} free, alarm below {}", HumanBytes(node.disk_free), HumanBytes(node.disk_free_limit));
    let disk = match node.disk_used {
        _ if node.kind == "ram" => "not used".into(),
        Some(used) => format!("{} used, {free}", HumanBytes(used)),
        None => free,
    };
    [
        ("Memory", format!("{} used, alarm above {}", HumanBytes(node.mem_used), HumanBytes(node.mem_limit))),
        ("Disk", disk),
        ("Up for", humantime::format_duration(Duration::from_secs(node.uptime / 1000)).to_string()),
    ]
}
