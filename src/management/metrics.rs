//! Metrics in Prometheus's text format, under RabbitMQ's names where the meaning is the same.

use std::fmt::{Display, Write};

use axum::http::header;
use axum::response::IntoResponse;

use super::api::{connections, health};
use super::call::Call;
use super::failure::{Failure, Reply};
use super::stats::{self, Count, QueueSample, VhostSummary};
use super::{RABBITMQ_VERSION, VERSION, churn, process};
use crate::store::{Health, Store};

/// The name after `rabbitmq_`, the family that RabbitMQ puts it in, its meaning, and its value.
type OfQueue = (&'static str, &'static str, &'static str, fn(&QueueSample) -> u64);

const COARSE: &str = "queue_coarse_metrics";
const FINE: &str = "queue_metrics";
const DELIVERY: &str = "queue_delivery_metrics";
#[rustfmt::skip]
const OF_QUEUES: [OfQueue; 11] = [
    ("queue_messages", COARSE, "Messages that are ready, unacked or delayed", |it| it.counts.depths()[0].1.count),
    ("queue_messages_ready", COARSE, "Messages that wait for a consumer", |it| it.stats.ready.count),
    ("queue_messages_unacked", COARSE, "Messages that are out and not settled", |it| it.stats.unacked),
    ("queue_consumers", "queue_consumer_count", "Consumers", |it| it.stats.consumers.len() as u64),
    ("queue_messages_ready_bytes", FINE, "Body bytes of ready messages", |it| it.stats.ready.body_bytes),
    ("queue_process_memory_bytes", FINE, "Memory that the queue takes", |it| it.stats.resident_bytes),
    ("queue_messages_published_total", "channel_queue_exchange_metrics", "Messages sent to the queue",
        |it| it.stats.totals.published),
    ("queue_messages_delivered_ack_total", DELIVERY, "Deliveries to be acked", |it| it.stats.totals.delivered),
    ("queue_messages_delivered_total", DELIVERY, "Deliveries that need no ack",
        |it| it.stats.totals.delivered_auto_ack),
    ("queue_messages_redelivered_total", DELIVERY, "Repeated deliveries", |it| it.stats.totals.redelivered),
    ("queue_messages_acked_total", DELIVERY, "Acks", |it| it.stats.totals.acked),
];
#[rustfmt::skip]
const OF_THE_BROKER: [(&str, &str, Count); 11] = [
    ("received", "Messages published to an exchange", Count::Published),
    ("routed", "Messages sent to a queue, once for each queue", Count::Enqueued),
    ("unroutable_dropped", "Messages that reached no queue and were dropped", Count::Dropped),
    ("unroutable_returned", "Messages that reached no queue and were returned", Count::Returned),
    ("delivered_consume_manual_ack", "Deliveries to be acked", Count::Delivered),
    ("delivered_consume_auto_ack", "Deliveries that need no ack", Count::DeliveredAutoAck),
    ("delivered_get_manual_ack", "Fetches to be acked", Count::Got),
    ("delivered_get_auto_ack", "Fetches that need no ack", Count::GotAutoAck),
    ("get_empty", "Fetches that found no message", Count::GotNothing),
    ("redelivered", "Repeated deliveries", Count::Redelivered),
    ("acknowledged", "Acks", Count::Acked),
];

/// Everything, with a series for each queue.
pub(super) async fn per_queue(call: Call) -> Reply {
    let summaries = stats::summarise(&call.app, &call.vhosts()?).await;
    let mut page = Page::of_broker(&call, &summaries)?;
    let queues = labelled(&summaries);
    for (name, _, help, value) in OF_QUEUES {
        page.family(&format!("rabbitmq_{name}"), help, queues.iter().map(|(labels, it)| (labels, value(it))));
    }
    let delayed = queues.iter().map(|(labels, it)| (labels, it.stats.delayed));
    page.family("leveret_queue_messages_delayed", "Messages that wait out a delay", delayed);
    page.finish()
}

/// Everything, with all queues summed. Their counters are left out, as the broker's say the same.
pub(super) async fn aggregated(call: Call) -> Reply {
    let summaries = stats::summarise(&call.app, &call.vhosts()?).await;
    let mut page = Page::of_broker(&call, &summaries)?;
    let sum =
        |value: fn(&QueueSample) -> u64| summaries.iter().flat_map(|it| &it.queues).map(value).sum::<u64>();
    for (name, _, help, value) in OF_QUEUES.into_iter().filter(|(name, ..)| !name.ends_with("_total")) {
        page.single(&format!("rabbitmq_{name}"), help, sum(value));
    }
    page.single(
        "leveret_queue_messages_delayed",
        "Messages that wait out a delay",
        sum(|it| it.stats.delayed),
    );
    page.finish()
}

/// The families that the query names, for the virtual hosts that it names or else for all.
pub(super) async fn detailed(call: Call) -> Reply {
    let mut vhosts = call.vhosts()?;
    vhosts
        .retain(|it| call.query("vhost").is_none() || call.query_all("vhost").any(|name| *name == *it.name));
    let summaries = stats::summarise(&call.app, &vhosts).await;
    let (mut page, queues) = (Page::of_identity(&call), labelled(&summaries));
    let is_named = |family: &str| call.query_all("family").any(|named| named == family);
    for (name, family, help, value) in OF_QUEUES {
        if is_named(family) || (name == "queue_consumers" && is_named(FINE)) {
            let series = queues.iter().map(|(labels, it)| (labels, value(it)));
            page.family(&format!("rabbitmq_detailed_{name}"), help, series);
        }
    }
    page.finish()
}

fn labelled(summaries: &[VhostSummary]) -> Vec<(String, &QueueSample)> {
    let queues = summaries.iter().flat_map(|summary| &summary.queues);
    queues.map(|it| (labels(&[("vhost", &it.vhost.name), ("queue", &it.declared.queue.name)]), it)).collect()
}

fn labels(pairs: &[(&str, &str)]) -> String {
    let escaped = |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    let pairs: Vec<String> =
        pairs.iter().map(|(name, text)| format!("{name}=\"{}\"", escaped(text))).collect();
    format!("{{{}}}", pairs.join(","))
}

struct Page(String);

impl Page {
    fn of_identity(call: &Call) -> Page {
        let (mut page, node) = (Page(String::new()), &call.app.node);
        let endpoint = ("rabbitmq_endpoint", "aggregated");
        let identity = labels(&[("rabbitmq_node", node), ("rabbitmq_cluster", node), endpoint]);
        page.family("rabbitmq_identity_info", "The name of the broker", [(identity, 1)]);
        let versions = labels(&[("rabbitmq_version", RABBITMQ_VERSION), ("leveret_version", VERSION)]);
        page.family(
            "rabbitmq_build_info",
            "Leveret's version, and that of the API it follows",
            [(versions, 1)],
        );
        page
    }

    fn of_broker(call: &Call, summaries: &[VhostSummary]) -> Result<Page, Failure> {
        let (mut page, core) = (Page::of_identity(call), call.core());
        let (store, meter) = (core.services.store.as_ref(), &core.services.meter);
        let usage = store.map(Store::usage);
        let queues = || summaries.iter().flat_map(|summary| &summary.queues);
        let consumers: u64 = queues().map(|sample| sample.stats.consumers.len() as u64).sum();
        let (connections, channels) = connections::totals(call)?;
        let is_low_on_disk = store.is_some_and(|store| store.health() == Health::LowOnSpace);
        #[rustfmt::skip]
        let gauges: [(&str, &str, Option<u64>); 17] = [
            ("leveret_healthy", "1 while the health route passes", Some(health::fault(core).is_none().into())),
            ("leveret_uptime_seconds", "Time since the start", Some(call.app.started.elapsed().as_secs())),
            ("leveret_message_memory_bytes", "Memory that counts against the limit", Some(meter.used())),
            ("leveret_store_bytes", "Size of the log on disk", usage.as_ref().map(|it| it.log_bytes)),
            ("rabbitmq_connections", "Open connections", Some(connections as u64)),
            ("rabbitmq_channels", "Open channels", Some(channels as u64)),
            ("rabbitmq_consumers", "Consumers", Some(consumers)),
            ("rabbitmq_global_consumers", "Consumers", Some(consumers)),
            ("rabbitmq_queues", "Queues", Some(queues().count() as u64)),
            ("rabbitmq_process_resident_memory_bytes", "Memory of the process", process::resident_bytes()),
            ("rabbitmq_resident_memory_limit_bytes", "The memory limit", Some(meter.limit())),
            ("rabbitmq_process_open_fds", "Open files and sockets", process::open_files()),
            ("rabbitmq_process_max_fds", "The limit on them", process::max_open_files()),
            ("rabbitmq_disk_space_available_bytes", "Free disk", usage.as_ref().map(|it| it.free_bytes)),
            ("rabbitmq_disk_space_available_limit_bytes", "The free-disk limit",
                usage.as_ref().map(|it| it.free_limit)),
            ("rabbitmq_alarms_memory_used_watermark", "1 during a memory alarm", Some(meter.is_over().into())),
            ("rabbitmq_alarms_free_disk_space_watermark", "1 during a disk alarm", Some(is_low_on_disk.into())),
        ];
        for (name, help, value) in gauges {
            value.into_iter().for_each(|value| page.single(name, help, value));
        }
        for ((_, name), count) in churn::NAMES.into_iter().zip(churn::counts(call)) {
            page.single(name, "Since the start", count);
        }
        let sums = call.app.totals.sums();
        page.single(
            "rabbitmq_global_messages_delivered_total",
            "Deliveries and fetches",
            sums.handed_out().count,
        );
        for (name, help, count) in OF_THE_BROKER {
            page.single(&format!("rabbitmq_global_messages_{name}_total"), help, sums[count].count);
        }
        let dead = sums[Count::DeadLettered].count;
        page.single("leveret_messages_dead_lettered_total", "Messages sent to a dead-letter exchange", dead);
        Ok(page)
    }

    fn single(&mut self, name: &str, help: &str, value: u64) {
        self.family(name, help, [("", value)]);
    }

    /// A name that ends in `_total` is a counter.
    fn family(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (impl Display, u64)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let written = writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}");
        written
            .and_then(|()| {
                series.into_iter().try_for_each(|(labels, value)| writeln!(self.0, "{name}{labels} {value}"))
            })
            .expect("a string takes any text");
    }

    fn finish(self) -> Reply {
        Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], self.0).into_response())
    }
}
