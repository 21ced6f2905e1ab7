//! What only a stream has: its offsets and its groups.

use crate::engine::access::Right;
use crate::engine::queues::{self, GroupStats, StreamStats};
use crate::management::call::Call;
use crate::management::failure::{OrMissing, Reply, done};
use crate::management::json;

/// Whoever may read a stream can move a group's place, and so may also forget it.
pub async fn delete_group(call: Call) -> Reply {
    let vhost = call.vhost_with(Right::Read, "queue", call.named("queue"))?;
    let declared = vhost.queue(call.named("queue"), None).or_missing()?;
    queues::delete_group(&declared.queue, call.named("group")).await.or_missing()?;
    done()
}

pub fn describe(stats: &StreamStats) -> json::Stream {
    let group = |GroupStats { name, offset, lag, consumers }: &GroupStats| json::StreamGroup {
        name: name.to_string(),
        offset: *offset,
        lag: *lag,
        consumers: *consumers,
    };
    json::Stream {
        first_offset: stats.first_offset,
        next_offset: stats.next_offset,
        messages_skipped: stats.skipped,
        groups: stats.groups.iter().map(group).collect(),
    }
}
