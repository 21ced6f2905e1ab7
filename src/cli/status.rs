//! `leveret status` and `leveret health`: the broker as a whole.

use std::time::Duration;

use clap::Args;
use indicatif::HumanBytes;
use serde_json::{Value as Json, json};

use super::columns::{Align, number, table, text};
use super::target::OverHttp;
use super::terminal;
use crate::error::{Error, ErrorKind};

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

pub(super) fn health(options: &HealthOptions) -> Result<(), Error> {
    match options.broker.api()?.get("/health")?["status"].as_str() {
        Some("ok") => terminal::print("ok"),
        _ => Err(Error::new(ErrorKind::Io, "the answer is not a broker's; check the port of --url")),
    }
}

pub(super) fn run(options: &Options) -> Result<(), Error> {
    let api = options.broker.api()?;
    let overview = api.get("/api/overview")?;
    let node = match api.get("/api/nodes") {
        // Only a user who may monitor sees the node.
        Err(refusal) if refusal.kind() == ErrorKind::AccessRefused => Json::Null,
        nodes => nodes?[0].clone(),
    };
    match options.json {
        true => terminal::print(json!({ "overview": overview, "node": node }))?,
        false => terminal::print(describe(&overview, &node))?,
    }
    let fault = overview["fault"].as_str().map(terminal::one_line);
    fault.map_or(Ok(()), |fault| Err(Error::new(ErrorKind::Io, fault)))
}

fn describe(overview: &Json, node: &Json) -> String {
    let list = |numbers: &[(&Json, &str)]| {
        numbers.iter().map(|(value, noun)| format!("{} {noun}", number(value))).collect::<Vec<_>>().join(", ")
    };
    let (totals, held) = (&overview["object_totals"], &overview["queue_totals"]);
    let rate = |name: &str| &overview["message_stats"][format!("{name}_details")]["rate"];
    let bytes = |name: &str| HumanBytes(node[name].as_u64().unwrap_or(0));
    let state: String = match (overview["fault"].as_str(), overview["alarm"].as_str()) {
        (Some(fault), _) => fault.into(),
        (None, Some(alarm)) => format!("{alarm}, so publishers are held"),
        (None, None) => "running".into(),
    };
    let [product, version, name] =
        ["product_name", "product_version", "node"].map(|key| text(&overview[key]));
    let messages = [
        (&held["messages_ready"], "ready"),
        (&held["messages_unacknowledged"], "unacked"),
        (&held["messages_delayed"], "delayed"),
    ];
    let rates = [(rate("publish"), "published"), (rate("deliver_get"), "delivered"), (rate("ack"), "acked")];
    let mut rows = vec![
        ("Broker", format!("{product} {version}, {name}")),
        ("State", state),
        ("Connections", number(&totals["connections"])),
        ("Queues", number(&totals["queues"])),
        ("Consumers", number(&totals["consumers"])),
        ("Messages", list(&messages)),
        ("Each second", list(&rates)),
    ];
    if let Some(uptime_ms) = node["uptime"].as_u64() {
        let (used, free, limit) = (bytes("disk_used"), bytes("disk_free"), bytes("disk_free_limit"));
        let disk: String = match (node["type"].as_str(), node["disk_used"].is_number()) {
            (Some("ram"), _) => "not used".into(),
            (_, true) => format!("{used} used, {free} free, alarm below {limit}"),
            (_, false) => format!("{free} free, alarm below {limit}"),
        };
        rows.extend([
            ("Memory", format!("{} used, alarm above {}", bytes("mem_used"), bytes("mem_limit"))),
            ("Disk", disk),
            ("Up for", humantime::format_duration(Duration::from_secs(uptime_ms / 1000)).to_string()),
        ]);
    }
    for listener in overview["listeners"].as_array().into_iter().flatten() {
        let (protocol, host) = (text(&listener["protocol"]), text(&listener["ip_address"]));
        rows.push(("Listening", format!("{protocol} on {host}, port {}", listener["port"])));
    }
    table([Align::Left; 2], rows.into_iter().map(|(label, value)| [label.into(), value]))
}
