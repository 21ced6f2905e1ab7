//! An engine's metrics as text, for a program that has an HTTP server of its own.

use std::fmt::Write;

use super::Engine;
use crate::engine::queues::Stats;
use crate::error::{Error, ErrorKind};
use crate::sync::block_on;

/// A series for each queue: its name, its help, and its value. The names are those of the broker's `/metrics`.
type Family = (&'static str, &'static str, fn(&Stats) -> u64);

#[rustfmt::skip]
const FAMILIES: [Family; 14] = [
    ("rabbitmq_queue_messages_ready", "Ready messages", |it| it.ready.count),
    ("rabbitmq_queue_messages_unacked", "Unsettled deliveries", |it| it.unacked),
    ("leveret_queue_messages_delayed", "Delayed messages", |it| it.delayed),
    ("rabbitmq_queue_messages_ready_bytes", "The size of the ready bodies", |it| it.ready.body_bytes),
    ("rabbitmq_queue_process_memory_bytes", "The queue's memory", |it| it.resident_bytes),
    ("rabbitmq_queue_consumers", "Running consumers", |it| it.consumers.len() as u64),
    ("rabbitmq_queue_messages_published_total", "Publishes", |it| it.totals.published),
    ("rabbitmq_queue_messages_delivered_ack_total", "Deliveries that need an ack", |it| it.totals.delivered),
    ("rabbitmq_queue_messages_delivered_total", "Deliveries without an ack", |it| it.totals.delivered_auto_ack),
    ("rabbitmq_queue_messages_redelivered_total", "Redeliveries", |it| it.totals.redelivered),
    ("rabbitmq_queue_messages_acked_total", "Acked deliveries", |it| it.totals.acked),
    ("leveret_queue_dead_letters_dropped_total", "Unroutable dead letters", |it| it.totals.unroutable),
    ("leveret_queue_messages_discarded_total", "Deaths with no dead-letter exchange", |it| it.totals.dropped),
    ("leveret_queue_duplicates_dropped_total", "Duplicates", |it| it.totals.duplicates),
];

impl Engine {
    /// The metrics of every queue in every virtual host, and of the engine's memory, in Prometheus's text format. It
    /// opens no port: serve the text from the program's own HTTP server.
    ///
    /// ```
    /// let engine = leveret::Engine::in_memory();
    /// engine.queue("jobs").declare()?.publish("resize 42.png")?;
    ///
    /// assert!(engine.metrics()?.contains(r#"rabbitmq_queue_messages_ready{vhost="/",queue="jobs"} 1"#));
    /// # Ok::<(), leveret::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Closed`](ErrorKind::Closed).
    pub fn metrics(&self) -> Result<String, Error> {
        block_on(self.metrics_async())
    }

    /// [`metrics`](Engine::metrics), for a task.
    pub async fn metrics_async(&self) -> Result<String, Error> {
        let owner = self.place.local("writing metrics")?;
        let mut rows = Vec::new();
        for vhost in owner.vhosts.all() {
            for declared in vhost.queues() {
                let labels = format!(
                    r#"{{vhost="{}",queue="{}"}}"#,
                    escaped(&vhost.name),
                    escaped(&declared.queue.name)
                );
                match declared.queue.stats().await {
                    Ok(stats) => rows.push((labels, FAMILIES.map(|(.., value)| value(&stats)))),
                    Err(error) if error.kind() == ErrorKind::Closed => return Err(error),
                    // One queue that has gone or failed must not hide the others.
                    Err(_) => {}
                }
            }
        }
        let (mut page, meter) = (String::new(), &owner.services.meter);
        write_family(
            &mut page,
            "leveret_message_memory_bytes",
            "Memory that messages take",
            [("", meter.used())],
        );
        write_family(
            &mut page,
            "rabbitmq_resident_memory_limit_bytes",
            "The limit on that",
            [("", meter.limit())],
        );
        for (column, (name, help, _)) in FAMILIES.iter().enumerate() {
            write_family(
                &mut page,
                name,
                help,
                rows.iter().map(|(labels, values)| (&**labels, values[column])),
            );
        }
        Ok(page)
    }
}

fn write_family<'a>(
    page: &mut String,
    name: &str,
    help: &str,
    series: impl IntoIterator<Item = (&'a str, u64)>,
) {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    // Writing to a `String` cannot fail.
    _ = writeln!(page, "# HELP {name} {help}\n# TYPE {name} {kind}");
    series.into_iter().for_each(|(labels, value)| _ = writeln!(page, "{name}{labels} {value}"));
}

fn escaped(label: &str) -> String {
    label.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n")
}
