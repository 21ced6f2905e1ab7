//! Queues.

use std::borrow::Cow;

use super::{consumers, streams};
use crate::engine::access::Right;
use crate::engine::queues::{ConsumerState, ConsumerStats, Overflow, Rules, Stats};
use crate::engine::topology::{QueueType, Tier, ignored_queue_arguments};
use crate::management::app::{App, node_name};
use crate::management::call::Call;
use crate::management::counts::Count;
use crate::management::definitions::{read, write};
use crate::management::failure::{Failure, OrMissing, Reply, done, ok, stored};
use crate::management::fields::{Fields, from_table};
use crate::management::json::{self, Limit};
use crate::management::listing::{self, Item, Listing, SortKey};
use crate::management::ranges::Ranges;
use crate::management::rates::Subject;
use crate::management::stats::{self, QueueRef};
use crate::management::waiting;

impl Item for QueueRef {
    fn name(&self) -> Option<Cow<'_, str>> {
        Some(Cow::Borrowed(&self.declared.queue.name))
    }
}

pub async fn list(call: Call) -> Reply {
    let (listing, ranges) = (Listing::of(&call)?, Ranges::of(&call).await?);
    let selection = listing.select(|| Ok(stats::queues_of(&call.vhosts()?))).await?;
    stats::prime_queues(&call.app, listing.candidates(&selection)).await;
    let key = |at: usize, path| sort_key(&call.app, &ranges, &selection.items[at], path);
    listing.reply_by_key(&selection, key, |at| row(&call.app, &ranges, &selection.items[at])).await
}

/// The field of a queue's row at `path`. The usual ones are found without the rest of the row.
async fn sort_key(app: &App, ranges: &Ranges<'_>, queue: &QueueRef, path: &str) -> Option<SortKey> {
    let (own, stats) = (&queue.declared.queue, stats::sample(&queue.declared).await?);
    let number = |count: u64| Some(SortKey::Number(count as f64));
    if let Some(inner) = path.strip_prefix("message_stats.") {
        let rated = stats::with_rates(app, Subject::Queue(own.id), queue.counts(&stats));
        return SortKey::of(&ranges.of_queue(own.id, &rated).1, inner);
    }
    match path {
        "name" => Some(SortKey::text(&own.name)),
        "vhost" => Some(SortKey::text(&queue.vhost.name)),
        "consumers" => number(stats.consumers.len() as u64),
        "messages" => number(stats.ready.count + stats.unacked + stats.delayed),
        "messages_ready" => number(stats.ready.count),
        "messages_unacknowledged" => number(stats.unacked),
        "messages_delayed" => number(stats.delayed),
        "waiting.reason" => {
            Some(SortKey::text(&waiting::why(&stats, &own.rules(), own.ended(), app.core.alarm()).reason))
        }
        _ => SortKey::of(&describe(app, ranges, queue, &stats), path),
    }
}

async fn row(app: &App, ranges: &Ranges<'_>, queue: &QueueRef) -> Option<json::Queue> {
    Some(describe(app, ranges, queue, &stats::sample(&queue.declared).await?))
}

pub async fn get(call: Call) -> Reply {
    let (vhost, ranges) = (call.vhost()?, Ranges::of(&call).await?);
    let queue = QueueRef { declared: vhost.find_queue(call.named("queue")).or_missing()?, vhost };
    stats::prime_queues(&call.app, std::slice::from_ref(&queue)).await;
    let count = stats::sample(&queue.declared).await.or_missing()?.consumers.len();
    let _reservation = call.app.budget.reserve(count * consumers::DETAILS_BYTES).await?;
    let stats = stats::sample(&queue.declared).await.or_missing()?;
    let details = stats.consumers.iter().map(|it| consumers::describe(&call.app, &queue, it)).collect();
    listing::one(
        &call,
        json::Queue { consumer_details: Some(details), ..describe(&call.app, &ranges, &queue, &stats) },
    )
    .await
}

/// The members of a quorum queue.
pub async fn replicas(call: Call) -> Reply {
    if call.vhost()?.find_queue(call.named("queue")).or_missing()?.kind != QueueType::Quorum {
        return Err(Failure::unavailable("classic_queue_not_supported"));
    }
    let status = |node: String, role: &str| json::ReplicaStatus {
        node,
        state: if role == "leader" { "leader" } else { "follower" }.into(),
        membership: if role == "learner" { "promotable" } else { "voter" }.into(),
    };
    match &call.app.members()[..] {
        [] => ok(&[status(call.app.node.clone(), "leader")]),
        members => ok(&Vec::from_iter(members.iter().map(|it| status(node_name(&it.name), &it.role)))),
    }
}

pub async fn put(call: Call) -> Reply {
    let (vhost, name) = (call.own_vhost()?, call.named("queue"));
    let spec = read::queue(Fields::of(&call.json().await?)?, false)?;
    call.user.check_queue_declaration(&vhost, name, &spec.arguments)?;
    stored(vhost.declare_queue(name, spec, None).await?.2)
}

pub async fn delete(call: Call) -> Reply {
    let vhost = call.vhost_with(Right::Configure, "queue", call.named("queue"))?;
    let (if_unused, if_empty) = (call.query_flag("if-unused")?, call.query_flag("if-empty")?);
    let declared = vhost.queue(call.named("queue"), None).or_missing()?;
    vhost.delete_incarnation(&declared.queue, if_unused, if_empty).await.or_missing()?;
    done()
}

pub async fn purge(call: Call) -> Reply {
    let vhost = call.vhost_with(Right::Read, "queue", call.named("queue"))?;
    vhost.purge(&vhost.queue(call.named("queue"), None).or_missing()?.queue).await.or_missing()?;
    done()
}

pub async fn pause(call: Call) -> Reply {
    set_paused(&call, true).await
}

pub async fn resume(call: Call) -> Reply {
    set_paused(&call, false).await
}

async fn set_paused(call: &Call, is_paused: bool) -> Reply {
    let vhost = call.vhost_with(Right::Read, "queue", call.named("queue"))?;
    vhost
        .set_paused(&vhost.queue(call.named("queue"), None).or_missing()?.queue, is_paused)
        .await
        .or_missing()?;
    done()
}

fn seconds(age_us: u64) -> f64 {
    (age_us / 1000) as f64 / 1000.0
}

fn describe(app: &App, ranges: &Ranges<'_>, queue: &QueueRef, stats: &Stats) -> json::Queue {
    let QueueRef { vhost, declared } = queue;
    let (rules, counts) = (declared.queue.rules(), queue.counts(stats));
    let rated = stats::with_rates(app, Subject::Queue(declared.queue.id), counts);
    let (depths, message_stats) = ranges.of_queue(declared.queue.id, &rated);
    let [policy, operator_policy] = Tier::ALL
        .map(|tier| Some(vhost.queue_policy(tier, &declared.queue.name, declared.kind)?.name.clone()));
    let effective = vhost.effective_policy(&declared.queue.name, declared.kind);
    let tag_of = |test: &dyn Fn(&ConsumerStats) -> bool| {
        stats.consumers.iter().find(|it| test(it)).map(|it| it.subscriber.spec.tag.to_string())
    };
    let has_room =
        stats.ready.count == 0 || stats.consumers.iter().any(|it| it.state == ConsumerState::Ready);
    let capacity = f64::from(u8::from(has_room && !stats.consumers.is_empty()));
    let unlimited = || rules.quorum.then(|| Limit::Word("unlimited".into()));
    let is_replicated = app.cluster.is_some() && declared.is_durable();
    json::Queue {
        name: declared.queue.name.to_string(),
        vhost: vhost.name.to_string(),
        kind: declared.kind.as_str().into(),
        durable: declared.is_durable(),
        auto_delete: declared.spec.auto_delete,
        exclusive: declared.spec.exclusive,
        arguments: write::queue_arguments(declared),
        ignored_arguments: ignored_queue_arguments(&declared.spec.arguments, &rules),
        node: app.node.clone(),
        state: if declared.queue.ended().is_some() { "crashed" } else { "running" }.into(),
        policy,
        operator_policy,
        effective_policy_definition: effective
            .map(|policy| from_table(&policy.definition))
            .unwrap_or_default(),
        delivery_limit: rules.delivery_limit.map(Limit::Number).or_else(unlimited),
        limits: limits(&rules),
        replicas: (declared.kind != QueueType::Classic || is_replicated).then(|| app.replicas()),
        stream: stats.stream.as_deref().map(streams::describe),
        consumers: counts[Count::Consumers],
        consumer_capacity: capacity,
        consumer_utilisation: capacity,
        exclusive_consumer_tag: tag_of(&|it| it.subscriber.spec.exclusive),
        single_active_consumer_tag: tag_of(&|it| rules.single_active && it.state != ConsumerState::Standby),
        memory: counts[Count::MemoryBytes],
        message_bytes: counts[Count::ReadyBytes] + counts[Count::UnackedBytes],
        message_bytes_ready: counts[Count::ReadyBytes],
        message_bytes_unacknowledged: counts[Count::UnackedBytes],
        message_stats,
        paused: stats.is_paused,
        oldest_ready_seconds: stats.oldest_ready_us.map(seconds),
        oldest_unacked_seconds: stats.oldest_unacked_us.map(seconds),
        messages_replaced: counts[Count::Replaced],
        messages_removed: counts[Count::Removed],
        waiting: waiting::why(stats, &rules, declared.queue.ended(), app.core.alarm()),
        dead_letter_exchange_missing: counts[Count::MissingDeadLetterExchange] > 0,
        dead_letters_waiting: counts[Count::DeadLettersWaiting],
        messages: depths.messages,
        messages_details: depths.messages_details,
        messages_ready: depths.messages_ready,
        messages_ready_details: depths.messages_ready_details,
        messages_unacknowledged: depths.messages_unacknowledged,
        messages_unacknowledged_details: depths.messages_unacknowledged_details,
        messages_delayed: depths.messages_delayed,
        messages_delayed_details: depths.messages_delayed_details,
        consumer_details: None,
    }
}

fn limits(rules: &Rules) -> json::QueueLimits {
    let overflow = match rules.overflow {
        Overflow::DropHead => "drop-head",
        Overflow::RejectPublish => "reject-publish",
        Overflow::RejectPublishDeadLetter => "reject-publish-dlx",
    };
    json::QueueLimits {
        max_length: rules.max_length,
        max_length_bytes: rules.max_bytes.or(rules.stream.and_then(|it| it.max_bytes)),
        max_age: rules.stream.and_then(|it| it.max_age_us).map(|age_us| age_us / 1000),
        overflow: rules.max_length.or(rules.max_bytes).map(|_| overflow.into()),
        message_ttl: rules.message_ttl_ms,
        expires: rules.expires_ms,
        delivery_limit: rules.delivery_limit,
        consumer_timeout: rules.consumer_timeout_ms,
        cache_ttl: rules.deduplication.map(|it| it.cache_ttl_ms),
        cache_size: rules.deduplication.map(|it| it.cache_size).filter(|size| *size != u64::MAX),
        max_delivery_rate: rules.rate.map(|rate| rate.per_second),
        max_delivery_burst: rules.rate.map(|rate| rate.burst),
        group_header: rules.order_header.clone(),
        group_concurrency: rules.key_concurrency.filter(|_| rules.order_header.is_some()),
        fair_header: rules.fair_header.clone(),
        latest_header: rules.latest_header.clone(),
    }
}
