//! What a broker says of a queue.

use super::mailbox::Reply;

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
    pub(super) can_refuse: bool,
    pub(super) counts_returns: bool,
    pub(super) has_timeout: bool,
    /// Zero if it is unknown.
    pub(super) max_body_bytes: u64,
}

impl Description {
    pub(super) fn of(reply: &Reply) -> Description {
        let [ready, consumers, ready_bytes, behind_key, delayed, unacked, max_body_bytes, flags @ ..] =
            reply.numbers::<10>();
        let [can_refuse, counts_returns, has_timeout] = flags.map(|flag| flag != 0);
        Description {
            ready,
            consumers,
            ready_bytes,
            behind_key,
            delayed,
            unacked,
            can_refuse,
            counts_returns,
            has_timeout,
            max_body_bytes,
        }
    }
}
