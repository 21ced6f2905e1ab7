//! What an export holds, and the answer to an import.

use std::collections::BTreeMap;

use super::stats::{Depths, ExchangeStats, MessageStats};

/// A field table, such as a queue's arguments.
pub type Object = serde_json::Map<String, serde_json::Value>;

objects! {
    /// What an import did, or in a dry run would do.
    pub struct ImportReport {
        /// Whether nothing was changed.
        pub dry_run: bool,
        /// How many objects were made, replaced or found to be there already.
        pub imported: u64,
        /// How many of `imported` were there already.
        pub unchanged: u64,
        /// A sentence for each thing that could not be honoured.
        pub skipped: Vec<String>,
        /// A sentence for each right that a user gains, or that the file limits and Leveret cannot.
        pub widened: Vec<String>,
        /// A sentence for each value that the broker refused.
        pub failed: Vec<String>,
        /// Of a dry run: a sentence for each password, tag, permission or policy that would be overwritten, and
        /// for each queue that a policy would take messages from.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub overwritten: Vec<String>,
    }

    /// The body of a 400 for an import that was understood.
    pub struct ImportFailure {
        pub error: String,
        pub reason: String,
        #[serde(flatten)]
        pub report: ImportReport,
    }

    /// The fields of an export that come before its lists.
    pub struct ExportHeader {
        pub rabbit_version: String,
        pub rabbitmq_version: String,
        pub product_name: String,
        pub product_version: String,
        pub rabbitmq_definition_format: String,
        /// The dialect of each policy that names none.
        pub policy_dialect: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub original_vhost_name: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub metadata: Option<VhostMetadata>,
    }

    pub struct User {
        pub name: String,
        /// In base64. Empty for a user with no password.
        pub password_hash: String,
        pub hashing_algorithm: String,
        pub tags: Vec<String>,
        pub limits: Object,
    }

    pub struct Permission {
        pub user: String,
        pub vhost: String,
        pub configure: String,
        pub write: String,
        pub read: String,
    }

    pub struct TopicPermission {
        pub user: String,
        pub vhost: String,
        pub exchange: String,
        pub write: String,
        pub read: String,
    }

    /// The limits of a virtual host, or of a user.
    pub struct Limits {
        #[serde(skip_serializing_if = "Option::is_none")]
        pub vhost: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub user: Option<String>,
        pub value: Object,
    }

    pub struct GlobalParameter {
        pub name: String,
        pub value: serde_json::Value,
    }

    pub struct VhostMetadata {
        pub description: String,
        pub tags: Vec<String>,
        pub default_queue_type: String,
    }

    /// Releases of RabbitMQ differ in where they look for the metadata, so it is there twice.
    pub struct VhostDefinition {
        pub name: String,
        #[serde(flatten)]
        pub inline: VhostMetadata,
        pub metadata: VhostMetadata,
    }

    /// A virtual host with its counts.
    pub struct Vhost {
        #[serde(flatten)]
        pub definition: VhostDefinition,
        pub tracing: bool,
        pub protected_from_deletion: bool,
        pub cluster_state: BTreeMap<String, String>,
        pub queues: u64,
        pub message_stats: MessageStats,
        #[serde(flatten)]
        pub depths: Depths,
    }

    pub struct Policy {
        /// Absent in the export of one virtual host, here and in the types below.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub vhost: Option<String>,
        pub name: String,
        pub pattern: String,
        #[serde(rename = "apply-to")]
        pub apply_to: String,
        pub definition: Object,
        pub priority: i64,
        /// Absent for `leveret`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub dialect: Option<String>,
    }

    pub struct QueueDefinition {
        pub name: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub vhost: Option<String>,
        pub durable: bool,
        pub auto_delete: bool,
        pub arguments: Object,
    }

    pub struct ExchangeDefinition {
        pub name: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub vhost: Option<String>,
        #[serde(rename = "type")]
        pub kind: String,
        pub durable: bool,
        pub auto_delete: bool,
        pub internal: bool,
        pub arguments: Object,
    }

    /// An exchange with its counts.
    pub struct Exchange {
        #[serde(flatten)]
        pub definition: ExchangeDefinition,
        pub message_stats: ExchangeStats,
        /// A sentence for each argument that has no effect.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub ignored_arguments: Vec<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub policy: Option<String>,
        /// What a delaying exchange holds.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub messages_delayed: Option<u64>,
    }

    pub struct Binding {
        pub source: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub vhost: Option<String>,
        pub destination: String,
        pub destination_type: String,
        pub routing_key: String,
        pub arguments: Object,
        /// Names the binding in a path. Absent in an export.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub properties_key: Option<String>,
    }
}
