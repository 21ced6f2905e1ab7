//! Queues and their messages.

use serde::{Deserialize, Serialize};

use super::clients::{ChannelDetails, Consumer};
use super::definitions::Object;
use super::stats::{MessageStats, Rate};

/// A number, or the word `unlimited`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Limit {
    Number(u64),
    Word(String),
}

objects! {
    pub struct Queue {
        pub name: String,
        pub vhost: String,
        #[serde(rename = "type")]
        pub kind: String,
        pub durable: bool,
        pub auto_delete: bool,
        pub exclusive: bool,
        pub arguments: Object,
        /// A sentence for each argument that has no effect.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub ignored_arguments: Vec<String>,
        pub node: String,
        pub state: String,
        pub policy: Option<String>,
        pub operator_policy: Option<String>,
        pub effective_policy_definition: Object,
        /// Absent on a classic queue that has none.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub delivery_limit: Option<Limit>,
        pub limits: QueueLimits,
        /// A classic queue has none.
        #[serde(flatten)]
        pub replicas: Option<Replicas>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub stream: Option<Stream>,
        pub consumers: u64,
        pub consumer_capacity: f64,
        pub consumer_utilisation: f64,
        pub exclusive_consumer_tag: Option<String>,
        pub single_active_consumer_tag: Option<String>,
        pub memory: u64,
        pub message_bytes: u64,
        pub message_bytes_ready: u64,
        pub message_bytes_unacknowledged: u64,
        pub message_stats: MessageStats,
        pub waiting: Waiting,
        pub paused: bool,
        /// `null` while there is no such message.
        pub oldest_ready_seconds: Option<f64>,
        pub oldest_unacked_seconds: Option<f64>,
        /// How many messages later ones with their value have replaced.
        pub messages_replaced: u64,
        /// How many messages were removed or redriven by a condition.
        pub messages_removed: u64,
        /// Whether the queue names a dead-letter exchange that does not exist.
        pub dead_letter_exchange_missing: bool,
        /// Those of `messages_delayed` that are dead letters with no queue to go to yet.
        pub dead_letters_waiting: u64,
        pub messages: u64,
        #[serde(skip_serializing_if = "Rate::is_empty")]
        pub messages_details: Rate,
        pub messages_ready: u64,
        #[serde(skip_serializing_if = "Rate::is_empty")]
        pub messages_ready_details: Rate,
        pub messages_unacknowledged: u64,
        #[serde(skip_serializing_if = "Rate::is_empty")]
        pub messages_unacknowledged_details: Rate,
        pub messages_delayed: u64,
        #[serde(skip_serializing_if = "Rate::is_empty")]
        pub messages_delayed_details: Rate,
        /// Absent in lists.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub consumer_details: Option<Vec<Consumer>>,
    }

    /// The limits in force on a queue, whether an argument, a policy or a default sets them. Each has
    /// the name of its policy key.
    #[serde(rename_all = "kebab-case")]
    pub struct QueueLimits {
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_length: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_length_bytes: Option<u64>,
        /// In milliseconds.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_age: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub overflow: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub message_ttl: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub expires: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub delivery_limit: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub consumer_timeout: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub cache_ttl: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub cache_size: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_delivery_rate: Option<f64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_delivery_burst: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub group_header: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub group_concurrency: Option<u16>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub fair_header: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub latest_header: Option<String>,
    }

    /// What only a stream has.
    pub struct Stream {
        pub first_offset: u64,
        pub next_offset: u64,
        /// How often a reader has missed a message that retention had taken.
        pub messages_skipped: u64,
        pub groups: Vec<StreamGroup>,
    }

    /// A group of a stream's readers. All before `offset` is acked.
    pub struct StreamGroup {
        pub name: String,
        pub offset: u64,
        pub lag: u64,
        pub consumers: u32,
    }

    /// The nodes that hold a quorum queue or a stream, or in a cluster any durable queue.
    pub struct Replicas {
        pub leader: String,
        pub members: Vec<String>,
        pub online: Vec<String>,
    }

    /// One node's part in a quorum queue.
    pub struct ReplicaStatus {
        #[serde(rename = "Node Name")]
        pub node: String,
        #[serde(rename = "Raft State")]
        pub state: String,
        #[serde(rename = "Membership")]
        pub membership: String,
    }

    /// Why a queue's messages wait.
    pub struct Waiting {
        /// A word for programs.
        pub reason: String,
        /// A sentence for people.
        pub text: String,
    }

    /// A message from a get, a peek or a find.
    pub struct FetchedMessage {
        pub payload_bytes: u64,
        pub redelivered: bool,
        pub exchange: String,
        pub routing_key: String,
        /// How many are ready behind this one, or in a find how many match.
        pub message_count: u64,
        pub properties: Object,
        /// Only from a find: `ready`, `delayed` or `unacked`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub state: Option<String>,
        /// Only for an unacked message.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub holder: Option<Holder>,
        /// `string` or `base64`.
        pub payload_encoding: String,
        /// Must stay the last field: the server writes it in pieces after the others.
        pub payload: String,
    }

    /// Who has an unacked message.
    pub struct Holder {
        /// `null` if the message was fetched with a get.
        pub consumer_tag: Option<String>,
        /// `null` then too, and for a consumer in the library.
        pub channel_details: Option<ChannelDetails>,
    }

    /// The answer to a publish.
    pub struct Published {
        pub routed: bool,
        /// There if the request asks for `outcomes`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub queues: Option<Vec<super::effects::PublishOutcome>>,
    }
}
