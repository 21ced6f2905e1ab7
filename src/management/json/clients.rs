//! Connections, channels, consumers and logins.

use super::definitions::Object;
use super::stats::{ChannelStats, Octets};

objects! {
    pub struct Connection {
        pub name: String,
        pub vhost: String,
        pub user: String,
        pub node: String,
        #[serde(rename = "type")]
        pub kind: String,
        pub protocol: String,
        pub state: String,
        pub host: String,
        pub port: u16,
        pub peer_host: String,
        pub peer_port: u16,
        pub auth_mechanism: String,
        pub ssl: bool,
        pub ssl_protocol: Option<String>,
        pub ssl_cipher: Option<String>,
        pub peer_cert_subject: Option<String>,
        /// In milliseconds since 1970.
        pub connected_at: u64,
        /// The heartbeat interval, in seconds.
        pub timeout: u16,
        pub frame_max: u64,
        pub channel_max: u16,
        pub channels: u64,
        pub client_properties: Object,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub user_provided_name: Option<String>,
        #[serde(flatten)]
        pub octets: Octets,
    }

    pub struct Channel {
        pub name: String,
        pub number: u16,
        pub vhost: String,
        pub user: String,
        pub node: String,
        pub state: String,
        pub connection_details: ConnectionDetails,
        pub confirm: bool,
        pub transactional: bool,
        pub prefetch_count: u64,
        pub global_prefetch_count: u64,
        pub consumer_count: u64,
        pub messages_unacknowledged: u64,
        pub messages_unconfirmed: u64,
        pub message_stats: ChannelStats,
        /// Absent in lists.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub consumer_details: Option<Vec<Consumer>>,
    }

    pub struct ConnectionDetails {
        pub name: String,
        pub peer_host: String,
        pub peer_port: u16,
    }

    pub struct Consumer {
        pub consumer_tag: String,
        pub queue: QueueName,
        pub channel_details: ChannelDetails,
        pub arguments: Object,
        pub ack_required: bool,
        pub exclusive: bool,
        pub active: bool,
        pub activity_status: String,
        pub prefetch_count: u32,
        /// In milliseconds. Zero for none.
        pub consumer_timeout: u64,
        pub state: String,
        pub messages_unacknowledged: u64,
        pub messages_delivered: u64,
        /// On a stream, how many messages lie ahead of it.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub lag: Option<u64>,
    }

    pub struct QueueName {
        pub name: String,
        pub vhost: String,
    }

    /// A consumer's channel. For a consumer in the library only `node` is filled in.
    pub struct ChannelDetails {
        pub name: String,
        pub number: u16,
        pub connection_name: String,
        pub user: String,
        pub peer_host: String,
        pub peer_port: u16,
        pub node: String,
    }

    pub struct WhoAmI {
        pub name: String,
        pub tags: Vec<String>,
        pub is_internal_user: bool,
    }

    pub struct Session {
        pub token: String,
    }

    pub struct AuthSettings {
        pub oauth_enabled: bool,
    }

    pub struct AuthAttempts {
        pub protocol: String,
        pub auth_attempts: u64,
        pub auth_attempts_failed: u64,
        pub auth_attempts_succeeded: u64,
    }

    pub struct HashedPassword {
        /// In base64.
        pub ok: String,
    }
}
