//! Consumers, as their own list and as the details of a queue or channel show them.

use std::sync::Arc;

use crate::engine::queues::{ConsumerSpec, ConsumerState, ConsumerStats};
use crate::engine::topology::Vhost;
use crate::management::app::App;
use crate::management::budget::Reservation;
use crate::management::call::Call;
use crate::management::failure::{Failure, Reply};
use crate::management::fields::from_table;
use crate::management::json;
use crate::management::listing::{Listing, Selection};
use crate::management::stats::{self, QueueRef};
use crate::session::{ChannelInfo, ConnectionInfo};

/// Roughly the memory of one consumer in the details of a queue or channel, as a struct, a tree and text.
pub const DETAILS_BYTES: usize = 4096;

pub async fn list(call: Call) -> Reply {
    list_some(&call, &call.vhosts()?, |_| true).await
}

/// Answers with the consumers in `vhosts` that `is_wanted`.
pub async fn list_some(
    call: &Call,
    vhosts: &[Arc<Vhost>],
    is_wanted: impl Fn(&ConsumerSpec) -> bool,
) -> Reply {
    let listing = Listing::of(call)?;
    let row_bytes = size_of::<(QueueRef, ConsumerStats)>() + listing.order_bytes();
    let (rows, reservation) = gather(&call.app, vhosts, row_bytes, is_wanted).await?;
    let selection = Selection::unfiltered(rows, reservation);
    let row = |at: usize| {
        let (queue, consumer) = &selection.items[at];
        std::future::ready(Some(describe(&call.app, queue, consumer)))
    };
    listing.reply(&selection, row).await
}

/// The consumers in `vhosts` that `is_wanted`, with `row_bytes` of memory reserved for each.
pub async fn gather(
    app: &App,
    vhosts: &[Arc<Vhost>],
    row_bytes: usize,
    is_wanted: impl Fn(&ConsumerSpec) -> bool,
) -> Result<(Vec<(QueueRef, ConsumerStats)>, Reservation), Failure> {
    let consumers: u64 = {
        let connections = app.registry.connections();
        connections.iter().flat_map(|it| it.channels()).map(|channel| channel.consumers.get()).sum()
    };
    let build = || {
        let queues = stats::queues_of(vhosts);
        let bytes = size_of_val(&queues[..]) + consumers as usize * row_bytes;
        Ok((queues, bytes))
    };
    let (queues, mut reservation) = app.budget.hold(build).await?;
    let mut rows = Vec::new();
    for queue in queues {
        let consumers = stats::sample(&queue.declared).await.unwrap_or_default().consumers;
        rows.extend(
            consumers.into_iter().filter(|it| is_wanted(&it.subscriber.spec)).map(|it| (queue.clone(), it)),
        );
    }
    reservation.shrink_to(rows.len() * row_bytes);
    Ok((rows, reservation))
}

pub fn describe(app: &App, queue: &QueueRef, consumer: &ConsumerStats) -> json::Consumer {
    let (spec, rules) = (&consumer.subscriber.spec, queue.declared.queue.rules());
    let state = match consumer.state {
        ConsumerState::Ready => "ready",
        ConsumerState::AtPrefetch => "prefetch",
        ConsumerState::Slow => "slow",
        ConsumerState::Paused => "paused",
        ConsumerState::Standby => "standby",
    };
    let activity = match consumer.state {
        ConsumerState::Standby => "waiting",
        _ if rules.single_active => "single_active",
        _ => "up",
    };
    json::Consumer {
        consumer_tag: spec.tag.to_string(),
        queue: json::QueueName {
            name: queue.declared.queue.name.to_string(),
            vhost: queue.vhost.name.to_string(),
        },
        channel_details: json::ChannelDetails {
            node: app.node.clone(),
            ..channel_details(app, spec).unwrap_or_default()
        },
        arguments: from_table(&spec.arguments),
        ack_required: !spec.auto_ack,
        exclusive: spec.exclusive,
        active: consumer.state != ConsumerState::Standby,
        activity_status: activity.into(),
        prefetch_count: consumer.prefetch,
        consumer_timeout: spec.timeout_ms.or(rules.consumer_timeout_ms).unwrap_or(0),
        state: state.into(),
        messages_unacknowledged: consumer.unacked,
        messages_delivered: consumer.delivered,
        lag: consumer.lag,
    }
}

/// A consumer in the library has no channel.
pub fn channel_of(spec: &ConsumerSpec) -> Option<&ChannelInfo> {
    spec.origin.as_deref()?.downcast_ref()
}

pub fn channel_name(connection: &ConnectionInfo, channel: &ChannelInfo) -> String {
    format!("{} ({})", connection.name, channel.number)
}

pub(super) fn channel_details(app: &App, spec: &ConsumerSpec) -> Option<json::ChannelDetails> {
    let channel = channel_of(spec)?;
    let connection = app.registry.connection(channel.connection_id)?;
    Some(json::ChannelDetails {
        name: channel_name(&connection, channel),
        number: channel.number,
        connection_name: connection.name.to_string(),
        user: connection.user.to_string(),
        peer_host: connection.peer.remote.ip().to_canonical().to_string(),
        peer_port: connection.peer.remote.port(),
        node: String::new(),
    })
}
