//! The broker as a whole.

use serde_json::Value as Json;

use super::connections;
use crate::engine::Alarm;
use crate::engine::access::Role;
use crate::management::app::{CLUSTER_NAME, Listener};
use crate::management::call::Call;
use crate::management::counts::{Count, RatedCounts};
use crate::management::failure::{Reply, done, ok};
use crate::management::fields::Fields;
use crate::management::ranges::Ranges;
use crate::management::rates::{MIN_SPAN, Subject};
use crate::management::version::{RABBITMQ_VERSION, VERSION};
use crate::management::{churn, json, listing, resources, stats};

const EXCHANGE_TYPES: [(&str, &str); 6] = [
    ("direct", "Routes by the whole key"),
    ("fanout", "Routes to every binding"),
    ("headers", "Routes by headers"),
    ("topic", "Routes by a pattern of words"),
    ("x-consistent-hash", "Routes each key to one binding, by their weights"),
    ("x-delayed-message", "Holds a message for its x-delay, then routes as its x-delayed-type"),
];

pub async fn overview(call: Call) -> Reply {
    let (app, ranges) = (&call.app, Ranges::of(&call).await?);
    let of_deleted = stats::of_deleted_vhosts(app);
    let has_churn_rates = churn::sample(app);
    let summaries = stats::summarise_with_rates(app, &call.vhosts()?).await?;
    // The summaries may have paused for a second sample already.
    if !has_churn_rates && !churn::sample(app) {
        tokio::time::sleep(MIN_SPAN).await;
    }
    let mut counts = RatedCounts::default();
    summaries.iter().for_each(|summary| counts.add(&summary.counts));
    let is_monitor = call.user.has_role(Role::Monitoring);
    let mut subjects: Vec<Subject> = summaries.iter().map(|it| Subject::Vhost(it.vhost.id)).collect();
    if is_monitor && call.param("vhost").is_none() {
        let mut sum = counts.without_rates();
        sum.add(&of_deleted);
        counts.set_counts(app.totals.raise(Subject::Broker, sum));
        subjects = vec![Subject::Broker];
    }
    let (queue_totals, message_stats) = ranges.of_totals(&subjects, &counts);
    let (connections, channels) = connections::totals(&call)?;
    let listener = |Listener { protocol, addr, .. }: &Listener| json::Listener {
        node: app.node.clone(),
        protocol: protocol.to_string(),
        ip_address: addr.ip().to_string(),
        port: addr.port(),
        tls: matches!(*protocol, "amqp/ssl" | "https"),
    };
    let exchange_type = |(name, text): (&str, &str)| json::ExchangeType {
        name: name.into(),
        description: text.into(),
        enabled: true,
    };
    let overview = json::Overview {
        product_name: "Leveret".into(),
        product_version: VERSION.into(),
        management_version: RABBITMQ_VERSION.into(),
        rabbitmq_version: RABBITMQ_VERSION.into(),
        erlang_version: "none".into(),
        erlang_full_version: "none".into(),
        cluster_name: app.cluster_name(),
        node: app.node.clone(),
        rates_mode: "basic".into(),
        default_queue_type: "classic".into(),
        is_op_policy_updating_enabled: true,
        exchange_types: EXCHANGE_TYPES.map(exchange_type).into(),
        max_message_size: app.core.max_body_bytes as u64,
        message_stats,
        queue_totals,
        churn_rates: churn::rates(app),
        object_totals: json::ObjectTotals {
            connections,
            channels,
            exchanges: summaries.iter().map(|summary| summary.exchanges).sum(),
            queues: summaries.iter().map(|summary| summary.queues).sum(),
            consumers: counts[Count::Consumers].count,
        },
        listeners: app.listeners.iter().filter(|_| is_monitor).map(listener).collect(),
        alarm: app.core.alarm().as_ref().map(Alarm::to_string),
        fault: resources::fault(&app.core).map(String::from),
        ..json::Overview::default()
    };
    listing::one(&call, overview).await
}

pub async fn version(_: Call) -> Reply {
    ok(&RABBITMQ_VERSION)
}

pub async fn cluster_name(call: Call) -> Reply {
    ok(&json::ClusterName { name: call.app.cluster_name() })
}

pub async fn put_cluster_name(call: Call) -> Reply {
    let name = Json::from(Fields::of(&call.json().await?)?.needed("name")?);
    call.core().globals.put(CLUSTER_NAME, &name.to_string()).await?;
    done()
}
