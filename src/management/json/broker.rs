//! The broker as a whole, and failures.

use serde::{Deserialize, Serialize};

use super::definitions::Object;
use super::stats::{ChurnRates, Depths, MessageStats};

/// What a health check of listeners did not find.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Missing {
    Port(u16),
    Protocols(Vec<String>),
}

objects! {
    /// The body of an answer whose status is 400 or above.
    pub struct Failure {
        pub error: String,
        pub reason: String,
    }

    /// The answer of a health check. Each check fills in only its own details.
    pub struct Health {
        /// `ok` or `failed`.
        pub status: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reason: Option<String>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub alarms: Vec<Alarm>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub port: Option<u16>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub missing: Option<Missing>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub ports: Vec<u16>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub protocols: Vec<String>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub expired: Vec<ExpiringListener>,
    }

    pub struct Alarm {
        pub node: String,
        pub resource: String,
    }

    pub struct ExpiringListener {
        pub node: String,
        pub protocol: String,
        pub interface: String,
        pub port: u16,
        /// In seconds since 1970.
        pub certfile_expires_on: Vec<u64>,
    }

    pub struct Overview {
        pub product_name: String,
        pub product_version: String,
        pub management_version: String,
        pub rabbitmq_version: String,
        pub erlang_version: String,
        pub erlang_full_version: String,
        pub cluster_name: String,
        pub cluster_tags: Object,
        pub node: String,
        pub node_tags: Object,
        pub rates_mode: String,
        pub disable_stats: bool,
        pub enable_queue_totals: bool,
        pub default_queue_type: String,
        pub is_op_policy_updating_enabled: bool,
        pub statistics_db_event_queue: u64,
        pub exchange_types: Vec<ExchangeType>,
        /// The largest body, in bytes.
        pub max_message_size: u64,
        pub message_stats: MessageStats,
        pub queue_totals: Depths,
        pub churn_rates: ChurnRates,
        pub object_totals: ObjectTotals,
        pub listeners: Vec<Listener>,
        pub contexts: Vec<Object>,
        /// Why publishers are held.
        pub alarm: Option<String>,
        /// Why the broker cannot do its work.
        pub fault: Option<String>,
    }

    pub struct ExchangeType {
        pub name: String,
        pub description: String,
        pub enabled: bool,
    }

    pub struct ObjectTotals {
        pub connections: u64,
        pub channels: u64,
        pub exchanges: u64,
        pub queues: u64,
        pub consumers: u64,
    }

    pub struct Listener {
        pub node: String,
        pub protocol: String,
        pub ip_address: String,
        pub port: u16,
        pub tls: bool,
    }

    /// Something that was done.
    pub struct Event {
        /// Grows with each event.
        pub id: u64,
        /// In milliseconds since 1970.
        pub timestamp: u64,
        /// Such as `queue.created`.
        pub event: String,
        /// Who did it and from where, unless that was the broker.
        pub user: Option<String>,
        pub address: Option<String>,
        pub vhost: Option<String>,
        /// Of its object.
        pub name: Option<String>,
        pub details: Object,
    }

    pub struct ClusterName {
        pub name: String,
    }

    pub struct FeatureFlag {
        pub name: String,
        pub desc: String,
        pub doc_url: String,
        pub state: String,
        pub stability: String,
        pub provided_by: String,
    }

    pub struct Node {
        pub name: String,
        /// `disc`, or `ram` with no data folder.
        #[serde(rename = "type")]
        pub kind: String,
        pub running: bool,
        pub being_drained: bool,
        pub os_pid: String,
        /// In milliseconds.
        pub uptime: u64,
        pub processors: u64,
        pub rabbitmq_version: String,
        pub mem_used: u64,
        pub mem_limit: u64,
        pub mem_alarm: bool,
        pub mem_resident: Option<u64>,
        /// RabbitMQ does not give it.
        pub disk_used: Option<u64>,
        pub disk_free: u64,
        pub disk_free_limit: u64,
        pub disk_free_alarm: bool,
        pub fd_used: u64,
        pub fd_total: u64,
        pub sockets_used: u64,
        pub sockets_total: u64,
        // The rest describe Erlang and clusters. Tools need them, and divide by `proc_total`.
        pub proc_used: u64,
        pub proc_total: u64,
        pub run_queue: u64,
        pub rates_mode: String,
        pub partitions: Vec<String>,
        pub cluster_links: Vec<Object>,
        pub enabled_plugins: Vec<String>,
        pub applications: Vec<Object>,
    }

    pub struct NodeMemory {
        pub memory: Memory,
    }

    /// Where the process's memory is, in bytes or in percent.
    pub struct Memory {
        /// Messages.
        pub binary: u64,
        /// HTTP requests and answers.
        pub mgmt_db: u64,
        pub other_system: u64,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub strategy: Option<String>,
        pub total: MemoryTotal,
    }

    pub struct TableMemory {
        pub ets_tables_memory: String,
    }
}

/// The size of the process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum MemoryTotal {
    Bytes { erlang: u64, rss: u64, allocated: u64 },
    Percent(u64),
}

impl Default for MemoryTotal {
    fn default() -> MemoryTotal {
        MemoryTotal::Percent(100)
    }
}
