//! The metrics of the broker as a whole, which RabbitMQ's Overview dashboard for Grafana reads.

use super::page::Page;
use crate::management::app::App;
use crate::management::counts::{Count, Counts};
use crate::management::failure::Failure;
use crate::management::rates::Subject;
use crate::management::version::{RABBITMQ_VERSION, VERSION};
use crate::management::{churn, process, resources, stats};
use crate::session::SIZE_BOUNDS;

#[rustfmt::skip]
const COUNTERS: [(&str, &str, Count); 17] = [
    ("rabbitmq_global_messages_received_total", "Messages published", Count::Published),
    ("rabbitmq_global_messages_routed_total", "Messages sent to a queue, once for each queue", Count::Enqueued),
    ("rabbitmq_global_messages_unroutable_dropped_total", "Messages that reached no queue and were dropped",
        Count::Dropped),
    ("rabbitmq_global_messages_unroutable_returned_total", "Messages that reached no queue and were returned",
        Count::Returned),
    ("rabbitmq_global_messages_delivered_consume_manual_ack_total", "Deliveries to be acked", Count::Delivered),
    ("rabbitmq_global_messages_delivered_consume_auto_ack_total", "Deliveries that need no ack",
        Count::DeliveredAutoAck),
    ("rabbitmq_global_messages_delivered_get_manual_ack_total", "Fetches to be acked", Count::Got),
    ("rabbitmq_global_messages_delivered_get_auto_ack_total", "Fetches that need no ack", Count::GotAutoAck),
    ("rabbitmq_global_messages_get_empty_total", "Fetches that found no message", Count::GotNothing),
    ("rabbitmq_global_messages_redelivered_total", "Repeated deliveries", Count::Redelivered),
    ("rabbitmq_global_messages_acknowledged_total", "Acks", Count::Acked),
    ("leveret_messages_dead_lettered_total", "Dead letters that reached a queue", Count::DeadLettered),
    ("leveret_dead_letters_dropped_total", "Dead letters that reached no queue", Count::DeadLettersDropped),
    ("leveret_messages_discarded_total", "Messages that died with no dead-letter exchange", Count::Discarded),
    ("leveret_duplicates_dropped_total", "Messages dropped as duplicates", Count::Duplicates),
    ("leveret_messages_replaced_total", "Messages replaced by later ones", Count::Replaced),
    ("leveret_messages_removed_total", "Messages removed or redriven by a condition", Count::Removed),
];

pub(super) async fn write_identity(page: &mut Page<'_>, app: &App) -> Result<(), Failure> {
    let (node, cluster) = (app.node.as_str(), app.cluster_name());
    let identity =
        [("rabbitmq_node", node), ("rabbitmq_cluster", &cluster), ("rabbitmq_endpoint", "aggregated")];
    page.family("rabbitmq_identity_info", "The name of the broker").await?;
    page.series("rabbitmq_identity_info", &identity, 1).await?;
    let versions =
        [("rabbitmq_version", RABBITMQ_VERSION), ("erlang_version", "none"), ("leveret_version", VERSION)];
    page.family("rabbitmq_build_info", "Leveret's version, and that of the API it follows").await?;
    page.series("rabbitmq_build_info", &versions, 1).await
}

/// Returns the sums over all queues.
pub(super) async fn write(page: &mut Page<'_>, app: &App) -> Result<Counts, Failure> {
    let (mut sums, mut queues) = (stats::of_deleted_vhosts(app), 0);
    for summary in stats::summarise(app, &app.core.vhosts.all()).await? {
        sums.add(&summary.counts);
        queues += summary.queues;
    }
    let sums = app.totals.raise(Subject::Broker, sums);
    for (name, help, value) in gauges(app, &sums, queues) {
        if let Some(value) = value {
            page.single(name, help, value).await?;
        }
    }
    for (name, count) in churn::METRICS.into_iter().zip(churn::counts(app)) {
        page.single(name, "Since the start", count).await?;
    }
    page.single("rabbitmq_global_messages_delivered_total", "Deliveries and fetches", sums.deliveries())
        .await?;
    let (to_confirm, confirmed) = app.registry.confirm_totals();
    page.single(
        "rabbitmq_global_messages_received_confirm_total",
        "Messages published in confirm mode",
        to_confirm,
    )
    .await?;
    page.single(
        "rabbitmq_global_messages_confirmed_total",
        "Messages confirmed to their publishers",
        confirmed,
    )
    .await?;
    for (name, help, count) in COUNTERS {
        page.single(name, help, sums[count]).await?;
    }
    let events = &app.core.events;
    page.single("leveret_events_total", "Events", events.recorded.get()).await?;
    page.single(
        "leveret_events_unpublished_total",
        "Events that an alarm kept from their exchange",
        events.unpublished.get(),
    )
    .await?;
    write_sizes(page, app).await?;
    Ok(sums)
}

async fn write_sizes(page: &mut Page<'_>, app: &App) -> Result<(), Failure> {
    // The dashboard selects buckets by this text.
    const BOUNDS: [&str; SIZE_BOUNDS.len() + 1] =
        ["100.0", "1000.0", "10000.0", "100000.0", "1e+06", "1e+07", "5e+07", "1e+08", "+Inf"];
    let (sizes, protocol) = (&app.registry.body_sizes, ("protocol", "amqp091"));
    page.typed_family("rabbitmq_message_size_bytes", "Bodies published over AMQP", "histogram").await?;
    let mut count = 0;
    for (bound, bucket) in BOUNDS.into_iter().zip(&sizes.buckets) {
        count += bucket.get();
        page.series("rabbitmq_message_size_bytes_bucket", &[protocol, ("le", bound)], count).await?;
    }
    page.series("rabbitmq_message_size_bytes_sum", &[protocol], sizes.total_bytes.get()).await?;
    page.series("rabbitmq_message_size_bytes_count", &[protocol], count).await
}

/// The name, meaning and value of each gauge. One that this system cannot give has no value.
#[rustfmt::skip]
fn gauges(app: &App, sums: &Counts, queues: u64) -> Vec<(&'static str, &'static str, Option<u64>)> {
    let (disk, meter) = (resources::disk(&app.core), &app.core.services.meter);
    let (connections, uptime_s) = (app.registry.connections(), app.started.elapsed().as_secs());
    let channels = || connections.iter().flat_map(|connection| connection.channels());
    let publishers = channels().filter(|channel| channel.published.get() > 0).count();
    vec![
        ("leveret_healthy", "1 while the health route passes", Some(resources::fault(&app.core).is_none().into())),
        ("leveret_uptime_seconds", "Time since the start", Some(uptime_s)),
        ("rabbitmq_erlang_uptime_seconds", "Time since the start", Some(uptime_s)),
        ("leveret_message_memory_bytes", "Memory that counts against the limit", Some(meter.used())),
        ("leveret_http_memory_bytes", "Memory reserved by large HTTP requests", Some(app.budget.used_bytes())),
        ("leveret_history_memory_bytes", "Memory of the history", Some(app.history.used_bytes() as u64)),
        ("leveret_store_bytes", "Size of the log on disk", disk.as_ref().map(|it| it.log_bytes)),
        ("rabbitmq_connections", "Open connections", Some(connections.len() as u64)),
        ("leveret_max_connections", "The limit on them", Some(app.max_connections)),
        ("rabbitmq_channels", "Open channels", Some(channels().count() as u64)),
        ("rabbitmq_global_publishers", "Open channels that have published", Some(publishers as u64)),
        ("rabbitmq_consumers", "Consumers", Some(sums[Count::Consumers])),
        ("rabbitmq_global_consumers", "Consumers", Some(sums[Count::Consumers])),
        ("rabbitmq_queues", "Queues", Some(queues)),
        ("rabbitmq_process_resident_memory_bytes", "Memory of the process", process::resident_bytes()),
        ("rabbitmq_resident_memory_limit_bytes", "The memory limit", Some(meter.limit())),
        ("rabbitmq_process_open_fds", "Open files and sockets", process::open_files()),
        ("rabbitmq_process_max_fds", "The limit on them", process::max_open_files()),
        ("rabbitmq_disk_space_available_bytes", "Free disk", disk.as_ref().map(|it| it.free_bytes)),
        ("rabbitmq_disk_space_available_limit_bytes", "The free-disk limit", disk.as_ref().map(|it| it.free_limit)),
        ("rabbitmq_alarms_memory_used_watermark", "1 during a memory alarm", Some(meter.is_over().into())),
        ("rabbitmq_alarms_free_disk_space_watermark", "1 during a disk alarm",
            Some(resources::is_low_on_disk(&app.core).into())),
    ]
}
