//! Feature flags.
//!
//! On RabbitMQ a flag says that a cluster has finished an upgrade, and frameworks read one to learn how
//! recent the broker is: NServiceBus dead-letters safely only if `stream_queue` is enabled. So all the
//! flags of the followed release are listed as enabled, whether or not Leveret has what they name.

use std::borrow::Cow;

use crate::management::call::Call;
use crate::management::failure::{Failure, Reply, done};
use crate::management::json::FeatureFlag;
use crate::management::listing::{self, Item};
use crate::management::version::RABBITMQ_VERSION;

/// Lets a client tell that `dry_run` and `strict` will not be ignored.
const DRY_RUN: &str = "leveret_import_dry_run";
const FLAGS: [&str; 29] = [
    "classic_mirrored_queue_version",
    "classic_queue_type_delivery_support",
    "detailed_queues_endpoint",
    "direct_exchange_routing_v2",
    "drop_unroutable_metric",
    "empty_basic_get_metric",
    "feature_flags_v2",
    "implicit_default_bindings",
    "khepri_db",
    DRY_RUN,
    "listener_records_in_ets",
    "maintenance_mode_status",
    "message_containers",
    "message_containers_deaths_v2",
    "quorum_queue",
    "quorum_queue_non_voters",
    "rabbit_exchange_type_local_random",
    "rabbitmq_4.0.0",
    "rabbitmq_4.1.0",
    "rabbitmq_4.2.0",
    "restart_streams",
    "stream_filtering",
    "stream_queue",
    "stream_sac_coordinator_unblock_group",
    "stream_single_active_consumer",
    "stream_update_config_command",
    "tracking_records_in_ets",
    "user_limits",
    "virtual_host_metadata",
];

impl Item for FeatureFlag {
    fn name(&self) -> Option<Cow<'_, str>> {
        Some(self.name.as_str().into())
    }
}

pub async fn list(call: Call) -> Reply {
    listing::list(&call, || Ok(FLAGS.map(describe).into()), FeatureFlag::clone).await
}

/// Every flag is enabled already.
pub async fn enable(call: Call) -> Reply {
    if FLAGS.contains(&call.named("name")) { done() } else { Err(Failure::bad_request("unsupported")) }
}

fn describe(name: &str) -> FeatureFlag {
    let (desc, provided_by) = match name {
        DRY_RUN => ("An import takes dry_run and strict".into(), "leveret"),
        _ => (format!("A flag of RabbitMQ {RABBITMQ_VERSION}, whose API Leveret follows"), "rabbit"),
    };
    FeatureFlag {
        name: name.into(),
        desc,
        doc_url: String::new(),
        state: "enabled".into(),
        stability: "required".into(),
        provided_by: provided_by.into(),
    }
}
