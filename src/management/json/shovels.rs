//! Shovels: their definitions, and what they are doing.

use super::definitions::Object;

objects! {
    /// A runtime parameter. Its `value` may hold passwords.
    pub struct Parameter {
        /// Absent in the export of one virtual host.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub vhost: Option<String>,
        pub component: String,
        pub name: String,
        pub value: Object,
        /// The user whose rights limit it. Absent for an administrator's.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub author: Option<String>,
    }

    pub struct Shovel {
        pub node: String,
        pub vhost: String,
        pub name: String,
        #[serde(rename = "type")]
        pub kind: String,
        /// `starting`, `running` or `terminated`.
        pub state: String,
        /// `running` or `blocked`, while that is the state.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub blocked_status: Option<String>,
        /// Why it is terminated or blocked.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reason: Option<String>,
        /// When it came into that state, in UTC.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub timestamp: Option<String>,
        #[serde(flatten)]
        pub ends: ShovelEnds,
        pub forwarded: u64,
        pub unroutable: u64,
        pub pending: u64,
        /// A number, or `unlimited`.
        pub remaining: serde_json::Value,
        pub failures: u64,
    }

    pub struct ShovelEnds {
        pub src_protocol: String,
        pub src_uri: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub src_queue: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub src_exchange: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub src_exchange_key: Option<String>,
        pub dest_protocol: String,
        pub dest_uri: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub dest_queue: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub dest_exchange: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub dest_exchange_key: Option<String>,
    }
}
