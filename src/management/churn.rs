//! How many connections, channels and queues have come and gone since the start.

use std::time::Instant;

use serde_json::Value as Json;

use super::call::Call;
use super::rates::{Subject, with_details};
use crate::engine::topology::Churn;

/// For each of [`counts`], its name in the API and as a metric.
pub(super) const NAMES: [(&str, &str); 7] = [
    ("connection_created", "rabbitmq_connections_opened_total"),
    ("connection_closed", "rabbitmq_connections_closed_total"),
    ("channel_created", "rabbitmq_channels_opened_total"),
    ("channel_closed", "rabbitmq_channels_closed_total"),
    ("queue_declared", "rabbitmq_queues_declared_total"),
    ("queue_created", "rabbitmq_queues_created_total"),
    ("queue_deleted", "rabbitmq_queues_deleted_total"),
];

pub(super) fn counts(call: &Call) -> [u64; NAMES.len()] {
    let registry = &call.broker.registry;
    // Read before what is open, so that one which opens meanwhile is not taken for closed.
    let (connections, channels) = (registry.connections_opened.get(), registry.channels_opened.get());
    let open = registry.connections();
    let open_channels: u64 = open.iter().map(|connection| connection.channels().len() as u64).sum();
    let seen = [connections.saturating_sub(open.len() as u64), channels.saturating_sub(open_channels)];
    let [connections_closed, channels_closed] = call.app.totals.highest_closed(seen);
    let Churn { declared, created, deleted } = &*call.core().vhosts.churn;
    [connections, connections_closed, channels, channels_closed, declared.get(), created.get(), deleted.get()]
}

/// The `churn_rates` of the overview.
pub(super) fn rated(call: &Call) -> Json {
    let rated = call.app.rates.observe(Subject::Registry, Instant::now(), counts(call));
    with_details(NAMES.map(|(name, _)| name).into_iter().zip(rated))
}
