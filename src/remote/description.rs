//! What a broker says of a queue.

use super::mailbox::Reply;
use crate::engine::portable::Fields;
use crate::message::Value;

/// A queue's counts and rules. A broker that is not Leveret gives only `ready` and `consumers`.
#[derive(Clone, Copy)]
pub struct Description {
    /// Messages that wait for a consumer.
    pub ready: u64,
    /// Consumers.
    pub consumers: u64,
    /// The body bytes of the ready messages.
    pub ready_bytes: u64,
    /// Ready messages that wait for another of their key.
    pub behind_key: u64,
    /// Messages that wait out a delay or a retry.
    pub delayed: u64,
    /// Messages that are out.
    pub unacked: u64,
    /// Whether deliveries are stopped.
    pub is_paused: bool,
    /// The ages of the oldest ready message, and of the oldest unacked one.
    pub ages_us: [Option<u64>; 2],
    /// For a stream, the offset that its next message will get.
    pub(super) next_offset: Option<u64>,
    pub(super) can_refuse: bool,
    pub(super) counts_returns: bool,
    pub(super) has_timeout: bool,
    /// Zero if it is unknown.
    pub(super) max_body_bytes: u64,
}

impl Description {
    pub(super) fn of(Reply { table, .. }: &Reply) -> Description {
        let optional = |name: &str| table.get(name).and_then(Value::as_u64);
        Description {
            ready: table.number("ready"),
            consumers: table.number("consumers"),
            ready_bytes: table.number("ready_bytes"),
            behind_key: table.number("behind_key"),
            delayed: table.number("delayed"),
            unacked: table.number("unacked"),
            is_paused: table.flag("is_paused"),
            ages_us: ["oldest_ready_us", "oldest_unacked_us"].map(optional),
            next_offset: optional("next_offset"),
            can_refuse: table.flag("can_refuse"),
            counts_returns: table.flag("counts_returns"),
            has_timeout: table.flag("has_timeout"),
            max_body_bytes: table.number("max_body_bytes"),
        }
    }
}
