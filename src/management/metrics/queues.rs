//! The metrics of queues.

use std::sync::Arc;

use tokio::task::coop::consume_budget;

use super::page::Page;
use super::streams;
use crate::engine::topology::Vhost;
use crate::management::app::App;
use crate::management::counts::{Count, Counts};
use crate::management::failure::Failure;
use crate::management::stats::{self, QueueRef};

/// The name, the families of `/metrics/detailed` that have it, its meaning, and the counts that it sums.
/// A name without `leveret_` gets RabbitMQ's prefix.
type Metric = (&'static str, &'static [&'static str], &'static str, &'static [Count]);

const COARSE: &[&str] = &["queue_coarse_metrics"];
const FINE: &[&str] = &["queue_metrics"];
const DELIVERY: &[&str] = &["queue_delivery_metrics"];
#[rustfmt::skip]
static METRICS: [Metric; 24] = {
    use Count::*;
    [
        ("queue_messages", COARSE, "Messages that are ready, unacked or delayed", &[Ready, Unacked, Delayed]),
        ("queue_messages_ready", COARSE, "Messages that wait for a consumer", &[Ready]),
        ("queue_messages_unacked", COARSE, "Messages that are out and not settled", &[Unacked]),
        ("queue_consumers", &["queue_consumer_count", "queue_metrics"], "Consumers", &[Consumers]),
        ("queue_messages_bytes", FINE, "Body bytes of ready and unacked messages", &[ReadyBytes, UnackedBytes]),
        ("queue_messages_ready_bytes", FINE, "Body bytes of ready messages", &[ReadyBytes]),
        ("queue_messages_unacked_bytes", FINE, "Body bytes of unacked messages", &[UnackedBytes]),
        ("queue_process_memory_bytes", FINE, "Memory that the queue takes", &[MemoryBytes]),
        ("queue_messages_published_total", &["channel_queue_exchange_metrics"], "Messages sent to the queue",
            &[Enqueued]),
        ("queue_messages_delivered_ack_total", DELIVERY, "Deliveries to be acked", &[Delivered]),
        ("queue_messages_delivered_total", DELIVERY, "Deliveries that need no ack", &[DeliveredAutoAck]),
        ("queue_messages_redelivered_total", DELIVERY, "Repeated deliveries", &[Redelivered]),
        ("queue_messages_acked_total", DELIVERY, "Acks", &[Acked]),
        ("leveret_queue_messages_delayed", &[], "Messages that wait out a delay", &[Delayed]),
        ("leveret_queue_dead_letters_waiting", &[], "Dead letters that wait for a queue to go to",
            &[DeadLettersWaiting]),
        ("leveret_queue_dead_letter_exchange_missing", &[], "1 while the dead-letter exchange does not exist",
            &[MissingDeadLetterExchange]),
        ("leveret_queue_dead_letters_dropped_total", &[], "Dead letters that reached no queue",
            &[DeadLettersDropped]),
        ("leveret_queue_messages_discarded_total", &[], "Messages that died with no dead-letter exchange",
            &[Discarded]),
        ("leveret_queue_duplicates_dropped_total", &[], "Messages dropped as duplicates", &[Duplicates]),
        ("leveret_queue_messages_replaced_total", &[], "Messages replaced by later ones", &[Replaced]),
        ("leveret_queue_messages_removed_total", &[], "Messages removed or redriven by a condition", &[Removed]),
        ("leveret_queue_paused", &[], "1 while deliveries are stopped", &[Paused]),
        ("leveret_queue_oldest_ready_seconds", &[], "Age of the oldest ready message", &[OldestReadyMs]),
        ("leveret_queue_oldest_unacked_seconds", &[], "Time for which the oldest unacked message has been out",
            &[OldestUnackedMs]),
    ]
};

fn full_name(prefix: &str, name: &str) -> String {
    if name.starts_with("leveret_") { name.into() } else { [prefix, name].concat() }
}

/// The value of the metric called `name`. Ages are counted in milliseconds.
fn sum(name: &str, counts: &Counts, parts: &[Count]) -> String {
    let sum: u64 = parts.iter().map(|part| counts[*part]).sum();
    if name.ends_with("_seconds") { (sum as f64 / 1000.0).to_string() } else { sum.to_string() }
}

/// Writes a series for each queue of `vhosts`, for the metrics whose families are wanted.
pub(super) async fn write_each(
    page: &mut Page<'_>,
    app: &App,
    vhosts: &[Arc<Vhost>],
    prefix: &str,
    is_wanted: impl Fn(&[&str]) -> bool,
) -> Result<(), Failure> {
    // The format keeps a metric's series together, so every queue is sampled before the first is written.
    let build = || {
        let queues = stats::queues_of(vhosts);
        let bytes = queues.len() * (size_of::<QueueRef>() + size_of::<Option<Counts>>());
        Ok((queues, bytes))
    };
    let (queues, _reservation) = app.budget.hold(build).await?;
    let (mut samples, mut of_streams) = (Vec::with_capacity(queues.len()), Vec::new());
    for queue in &queues {
        let stats = stats::sample(&queue.declared).await;
        samples.push(stats.as_ref().map(|stats| queue.counts(stats)));
        of_streams.extend(stats.and_then(|stats| Some((queue, stats.stream?))));
    }
    if is_wanted(&["stream_consumer_metrics"]) {
        streams::write(page, &of_streams).await?;
    }
    for (name, families, help, parts) in &METRICS {
        if !is_wanted(families) {
            continue;
        }
        let name = full_name(prefix, name);
        page.family(&name, help).await?;
        for (QueueRef { vhost, declared }, counts) in queues.iter().zip(&samples) {
            let Some(counts) = counts else { continue };
            consume_budget().await;
            page.series(
                &name,
                &[("vhost", &vhost.name), ("queue", &declared.queue.name)],
                sum(&name, counts, parts),
            )
            .await?;
        }
    }
    Ok(())
}

/// Writes the gauges, summed over all queues.
pub(super) async fn write_sums(page: &mut Page<'_>, sums: &Counts) -> Result<(), Failure> {
    for (name, _, help, parts) in &METRICS {
        if !name.ends_with("_total") {
            page.single(&full_name("rabbitmq_", name), help, sum(name, sums, parts)).await?;
        }
    }
    Ok(())
}
