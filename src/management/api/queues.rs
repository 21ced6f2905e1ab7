//! Queues and their consumers.

use std::sync::Arc;

use serde_json::{Map, Value as Json, json};

use super::connections;
use crate::dispatch::{ConsumerState, ConsumerStats};
use crate::engine::access::Right;
use crate::engine::topology::Policy;
use crate::management::call::Call;
use crate::management::definitions::{read, write};
use crate::management::failure::{OrMissing, Reply, done, stored};
use crate::management::fields::{Fields, from_table, merged};
use crate::management::listing::{self, Columns, Listing};
use crate::management::stats::{self, QueueSample};
use crate::management::waiting;

pub async fn list(call: Call) -> Reply {
    let mut listing = Listing::of(&call)?;
    let mut queues = stats::queues_of(&call.vhosts()?);
    let total = queues.len();
    queues.retain(|(_, declared)| listing.admits(&declared.queue.name));
    listing.narrow(&mut queues);
    let samples = stats::sample_with_rates(&call.app, &queues).await;
    listing.reply(total, &samples, |sample, columns| describe(&call, sample, columns))
}

pub async fn get(call: Call) -> Reply {
    let vhost = call.vhost()?;
    let declared = vhost.find_queue(call.named("queue")).or_missing()?;
    let sample = stats::sample_with_rates(&call.app, &[(vhost, declared)]).await.pop().or_missing()?;
    let consumers = sample.stats.consumers.iter().map(|consumer| describe_consumer(&call, &sample, consumer));
    let details = json!({ "consumer_details": consumers.collect::<Json>() });
    listing::one(&call, merged(describe(&call, &sample, &Columns::of(&call)?), details))
}

pub async fn put(call: Call) -> Reply {
    let (vhost, name) = (call.own_vhost()?, call.named("queue"));
    let spec = read::queue(Fields::of(&call.json().await?)?)?;
    call.user.check_queue_declaration(&vhost, name, &spec.arguments)?;
    stored(vhost.declare_queue(name, spec, None).await?.2)
}

pub async fn delete(call: Call) -> Reply {
    let vhost = call.vhost_with(Right::Configure, "queue", call.named("queue"))?;
    let (if_unused, if_empty) = (call.query_flag("if-unused")?, call.query_flag("if-empty")?);
    vhost
        .queue(call.named("queue"), None)
        .or_missing()?
        .queue
        .delete(if_unused, if_empty)
        .await
        .or_missing()?;
    done()
}

pub async fn purge(call: Call) -> Reply {
    let vhost = call.vhost_with(Right::Read, "queue", call.named("queue"))?;
    vhost.queue(call.named("queue"), None).or_missing()?.queue.purge().await.or_missing()?;
    done()
}

pub async fn consumers(call: Call) -> Reply {
    let samples = stats::read(&stats::queues_of(&call.vhosts()?)).await;
    let all =
        samples.iter().flat_map(|it| it.stats.consumers.iter().map(|one| describe_consumer(&call, it, one)));
    listing::list(&call, all)
}

/// Builds only the fields that `columns` want, as a sort renders one field of every queue.
fn describe(call: &Call, sample: &QueueSample, columns: &Columns<'_>) -> Json {
    let QueueSample { vhost, declared, stats, counts } = sample;
    let policy = || vhost.queue_policy(&declared.queue.name, declared.quorum);
    let tag_of = |test: &dyn Fn(&ConsumerStats) -> bool| {
        stats.consumers.iter().find(|it| test(it)).map(|it| &*it.link.spec.tag).into()
    };
    let has_room =
        stats.ready.count == 0 || stats.consumers.iter().any(|it| it.state == ConsumerState::Ready);
    let capacity = || f64::from(u8::from(has_room && !stats.consumers.is_empty())).into();
    let fields: [(&str, &dyn Fn() -> Json); 21] = [
        ("name", &|| (*declared.queue.name).into()),
        ("vhost", &|| (*vhost.name).into()),
        ("type", &|| write::queue_type(declared.quorum).into()),
        ("durable", &|| declared.is_durable().into()),
        ("auto_delete", &|| declared.spec.auto_delete.into()),
        ("exclusive", &|| declared.spec.exclusive.into()),
        ("arguments", &|| write::queue_arguments(declared)),
        ("node", &|| call.app.node.as_str().into()),
        ("state", &|| if declared.queue.ended().is_some() { "crashed" } else { "running" }.into()),
        ("policy", &|| policy().map(|policy: Arc<Policy>| policy.name.clone()).into()),
        ("effective_policy_definition", &|| policy().map_or(json!({}), |it| from_table(&it.definition))),
        ("consumers", &|| stats.consumers.len().into()),
        ("consumer_capacity", &capacity),
        ("consumer_utilisation", &capacity),
        ("exclusive_consumer_tag", &|| tag_of(&|it| it.link.spec.exclusive)),
        ("single_active_consumer_tag", &|| {
            tag_of(&|it| declared.queue.rules().single_active && it.state != ConsumerState::Standby)
        }),
        ("memory", &|| stats.resident_bytes.into()),
        ("message_bytes", &|| stats.ready.body_bytes.into()),
        ("message_bytes_ready", &|| stats.ready.body_bytes.into()),
        ("message_stats", &|| counts.of_queue()),
        ("waiting", &|| waiting::why(stats, declared.queue.ended(), call.core().alarm())),
    ];
    let wanted = fields.into_iter().filter(|(key, _)| columns.want(key));
    let mut row: Map<String, Json> = wanted.map(|(key, value)| (key.into(), value())).collect();
    for (key, depth) in counts.depths() {
        let details = [key, "_details"].concat();
        if columns.want(key) || columns.want(&details) {
            row.extend([(key.into(), depth.count.into()), (details, depth.details())]);
        }
    }
    row.into()
}

pub fn describe_consumer(call: &Call, sample: &QueueSample, consumer: &ConsumerStats) -> Json {
    let spec = &consumer.link.spec;
    let rules = sample.declared.queue.rules();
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
    json!({
        "consumer_tag": &*spec.tag,
        "queue": { "name": &*sample.declared.queue.name, "vhost": &*sample.vhost.name },
        "channel_details": connections::channel_details(call, spec),
        "arguments": from_table(&spec.arguments),
        "ack_required": !spec.auto_ack,
        "exclusive": spec.exclusive,
        "active": consumer.state != ConsumerState::Standby,
        "activity_status": activity,
        "prefetch_count": consumer.prefetch,
        "consumer_timeout": spec.timeout_ms.or(rules.consumer_timeout_ms).unwrap_or(0),
        "state": state,
        "messages_unacknowledged": consumer.unacked,
        "messages_delivered": consumer.delivered,
    })
}
