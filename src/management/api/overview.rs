//! The broker as a whole, which is one node.

use serde_json::{Value as Json, json};

use super::{connections, health};
use crate::engine::Alarm;
use crate::engine::access::Role;
use crate::management::call::Call;
use crate::management::failure::{Failure, Reply, ok};
use crate::management::fields::merged;
use crate::management::rates::with_details;
use crate::management::stats::{self, Counts};
use crate::management::{Listener, RABBITMQ_VERSION, VERSION, churn, listing, process};
use crate::store::{Health, Store};

const EXCHANGE_TYPES: [(&str, &str); 5] = [
    ("direct", "Routes by the whole key"),
    ("fanout", "Routes to every binding"),
    ("headers", "Routes by headers"),
    ("topic", "Routes by a pattern of words"),
    ("x-delayed-message", "Holds a message for its x-delay, then routes as its x-delayed-type"),
];
/// Those of RabbitMQ's that tools look for before they use something that Leveret has.
const FEATURE_FLAGS: [(&str, &str); 6] = [
    ("detailed_queues_endpoint", "GET /api/queues/detailed"),
    ("drop_unroutable_metric", "Unroutable messages are counted"),
    ("empty_basic_get_metric", "Fetches from an empty queue are counted"),
    ("implicit_default_bindings", "Every queue is bound to the default exchange"),
    ("quorum_queue", "Queues may be declared with the quorum type"),
    ("virtual_host_metadata", "Virtual hosts have a description and tags"),
];

pub async fn overview(call: Call) -> Reply {
    let summaries = stats::summarise_with_rates(&call.app, &call.vhosts()?).await;
    let counts = Counts::sum(summaries.iter().map(|summary| summary.counts));
    let queues = || summaries.iter().flat_map(|summary| &summary.queues);
    let (connections, channels) = connections::totals(&call)?;
    let node = &call.app.node;
    let listener = |Listener { protocol, addr }: &Listener| {
        json!({
            "node": node, "protocol": protocol, "ip_address": addr.ip().to_string(), "port": addr.port(),
            "tls": matches!(*protocol, "amqp/ssl" | "https"),
        })
    };
    let shown = call.broker.listeners.iter().filter(|_| call.user.has_role(Role::Monitoring));
    let exchange_type = |(name, text)| json!({ "name": name, "description": text, "enabled": true });
    let overview = json!({
        "product_name": "Leveret",
        "product_version": VERSION,
        "management_version": RABBITMQ_VERSION,
        "rabbitmq_version": RABBITMQ_VERSION,
        "erlang_version": "none",
        "erlang_full_version": "none",
        "cluster_name": node,
        "cluster_tags": {},
        "node": node,
        "node_tags": {},
        "rates_mode": "basic",
        "disable_stats": false,
        "enable_queue_totals": false,
        "default_queue_type": "classic",
        "is_op_policy_updating_enabled": false,
        "statistics_db_event_queue": 0,
        "exchange_types": EXCHANGE_TYPES.map(exchange_type),
        "message_stats": counts.of_many(),
        "queue_totals": with_details(counts.depths()),
        "churn_rates": churn::rated(&call),
        "object_totals": {
            "connections": connections,
            "channels": channels,
            "exchanges": summaries.iter().map(|summary| summary.exchange_count).sum::<usize>(),
            "queues": queues().count(),
            "consumers": queues().map(|sample| sample.stats.consumers.len()).sum::<usize>(),
        },
        "listeners": shown.map(listener).collect::<Json>(),
        "contexts": [],
        "alarm": call.core().alarm().as_ref().map(Alarm::to_string),
        "fault": health::fault(call.core()),
    });
    listing::one(&call, overview)
}

pub async fn version(_: Call) -> Reply {
    ok(&RABBITMQ_VERSION.into())
}

pub async fn cluster_name(call: Call) -> Reply {
    ok(&json!({ "name": call.app.node }))
}

pub async fn feature_flags(call: Call) -> Reply {
    let flag = |(name, text)| {
        json!({
            "name": name, "desc": text, "doc_url": "", "state": "enabled", "stability": "required",
            "provided_by": "leveret",
        })
    };
    listing::list(&call, FEATURE_FLAGS.map(flag))
}

pub async fn nodes(call: Call) -> Reply {
    listing::list(&call, [describe_node(&call)?])
}

pub async fn node(call: Call) -> Reply {
    if call.named("node") != call.app.node {
        return Err(Failure::missing());
    }
    listing::one(&call, describe_node(&call)?)
}

fn describe_node(call: &Call) -> Result<Json, Failure> {
    let core = call.core();
    let store = core.services.store.as_ref();
    let usage = store.map(Store::usage);
    let max_files = process::max_open_files().unwrap_or(0);
    let node = json!({
        "name": call.app.node,
        "type": if store.is_some() { "disc" } else { "ram" },
        "running": health::fault(core).is_none(),
        "being_drained": false,
        "os_pid": std::process::id().to_string(),
        "uptime": call.app.started.elapsed().as_millis() as u64,
        "processors": std::thread::available_parallelism().map_or(1, usize::from),
        "rabbitmq_version": RABBITMQ_VERSION,
        "mem_used": core.services.meter.used(),
        "mem_limit": core.services.meter.limit(),
        "mem_alarm": core.services.meter.is_over(),
        "mem_resident": process::resident_bytes(),
        "disk_used": usage.as_ref().map_or(0, |usage| usage.log_bytes),
        "disk_free": usage.as_ref().map_or(0, |usage| usage.free_bytes),
        "disk_free_limit": usage.as_ref().map_or(0, |usage| usage.free_limit),
        "disk_free_alarm": store.is_some_and(|store| store.health() == Health::LowOnSpace),
        "fd_used": process::open_files().unwrap_or(0),
        "fd_total": max_files,
        "sockets_used": connections::totals(call)?.0,
        "sockets_total": max_files,
    });
    // Tools need these, and divide by the total, though they count parts of Erlang and of clusters.
    let expected = json!({
        "proc_used": 0, "proc_total": 1, "run_queue": 0, "rates_mode": "basic", "partitions": [],
        "cluster_links": [], "enabled_plugins": [], "applications": [],
    });
    Ok(merged(node, expected))
}
