//! How many connections, channels and queues have come and gone since the start.

use std::time::Instant;

use super::app::App;
use super::json::ChurnRates;
use super::rates::Subject;
use crate::engine::topology::Churn;

/// The metric for each of [`counts`].
pub(super) const METRICS: [&str; 7] = [
    "rabbitmq_connections_opened_total",
    "rabbitmq_connections_closed_total",
    "rabbitmq_channels_opened_total",
    "rabbitmq_channels_closed_total",
    "rabbitmq_queues_declared_total",
    "rabbitmq_queues_created_total",
    "rabbitmq_queues_deleted_total",
];

pub(super) fn counts(app: &App) -> [u64; METRICS.len()] {
    // Read before the open ones are listed, so that one which opens meanwhile is not counted as closed.
    let (connections, channels) = (app.registry.connections_opened.get(), app.registry.channels_opened.get());
    let open = app.registry.connections();
    let open_channels: u64 = open.iter().map(|connection| connection.channel_count() as u64).sum();
    let closed = [connections.saturating_sub(open.len() as u64), channels.saturating_sub(open_channels)];
    let [connections_closed, channels_closed] = app.totals.raise_closed(closed);
    let Churn { declared, created, deleted, .. } = &*app.core.vhosts.churn;
    [connections, connections_closed, channels, channels_closed, declared.get(), created.get(), deleted.get()]
}

/// Takes a sample, and returns whether there is an earlier one to work out [`rates`] from.
pub(super) fn sample(app: &App) -> bool {
    app.rates.observe(Subject::Registry, Instant::now(), counts(app)).iter().all(|count| count.rate.is_some())
}

/// The `churn_rates` of the overview.
pub(super) fn rates(app: &App) -> ChurnRates {
    let [connections, connections_closed, channels, channels_closed, declared, created, deleted] =
        app.rates.observe(Subject::Registry, Instant::now(), counts(app));
    ChurnRates::default()
        .connection_created(connections)
        .connection_closed(connections_closed)
        .channel_created(channels)
        .channel_closed(channels_closed)
        .queue_declared(declared)
        .queue_created(created)
        .queue_deleted(deleted)
}
