//! The metrics that only streams have.

use super::page::Page;
use crate::engine::queues::{GroupStats, StreamStats};
use crate::management::failure::Failure;
use crate::management::stats::QueueRef;

/// The name, the meaning, and how to read it from a `T`.
type Metric<T> = (&'static str, &'static str, fn(&T) -> u64);

const OF_STREAMS: [Metric<StreamStats>; 3] = [
    ("leveret_stream_first_offset", "The offset of the oldest message that is kept", |it| it.first_offset),
    ("leveret_stream_next_offset", "The offset that the next message will get", |it| it.next_offset),
    (
        "leveret_stream_messages_skipped_total",
        "Messages that retention took before a reader got them",
        |it| it.skipped,
    ),
];
const OF_GROUPS: [Metric<GroupStats>; 3] = [
    ("leveret_stream_group_offset", "The offset before which the group has acked everything", |it| it.offset),
    ("leveret_stream_group_lag", "Messages that are kept from the group's offset on", |it| it.lag),
    ("leveret_stream_group_consumers", "The group's consumers, active or on standby", |it| {
        it.consumers.into()
    }),
];

pub(super) async fn write(
    page: &mut Page<'_>,
    streams: &[(&QueueRef, Box<StreamStats>)],
) -> Result<(), Failure> {
    if streams.is_empty() {
        return Ok(());
    }
    for (name, help, read) in OF_STREAMS {
        page.family(name, help).await?;
        for (QueueRef { vhost, declared }, stats) in streams {
            page.series(name, &[("vhost", &vhost.name), ("queue", &declared.queue.name)], read(stats))
                .await?;
        }
    }
    for (name, help, read) in OF_GROUPS {
        page.family(name, help).await?;
        for (QueueRef { vhost, declared }, stats) in streams {
            for group in &stats.groups {
                let labels =
                    [("vhost", &*vhost.name), ("queue", &declared.queue.name), ("group", &group.name)];
                page.series(name, &labels, read(group)).await?;
            }
        }
    }
    Ok(())
}
