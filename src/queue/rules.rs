//! What a queue was asked to do, from its arguments and its policy.

use std::sync::{Arc, LazyLock};

/// A queue's settings. The default is a plain queue, which pays for none of them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules {
    /// How long a message may wait.
    pub message_ttl_ms: Option<u64>,
    /// Whether the queue goes with its last consumer.
    pub auto_delete: bool,
    /// How long the queue may go unused.
    pub expires_ms: Option<u64>,
    /// The most messages that may be ready.
    pub max_length: Option<u64>,
    /// The most body bytes that may be ready.
    pub max_bytes: Option<u64>,
    /// What happens at either limit.
    pub overflow: Overflow,
    /// Where dead letters go. Without one they are dropped.
    pub dead_letter_exchange: Option<String>,
    /// Replaces a dead letter's routing key.
    pub dead_letter_key: Option<String>,
    /// Whether a dead letter that reaches no queue waits until it does. Otherwise it is dropped.
    pub at_least_once: bool,
    /// How message priorities map to bands. Fixed when the queue is made.
    pub priorities: Priorities,
    /// Whether one consumer at a time gets everything.
    pub single_active: bool,
    /// Whether the queue behaves as RabbitMQ's quorum type does.
    pub quorum: bool,
    /// How often a message may come back.
    pub delivery_limit: Option<u64>,
    /// How long a message that came back waits.
    pub retry: Option<Retry>,
    /// The header whose value messages are ordered by.
    pub order_header: Option<String>,
    /// How many messages of one such value may be out at once, if it is not just one.
    pub key_concurrency: Option<u16>,
    /// The header whose values take turns.
    pub fair_header: Option<String>,
    /// The header in which a message replaces the ready one with the same value.
    pub latest_header: Option<String>,
    /// How fast messages may go out.
    pub rate: Option<Rate>,
    /// Whether duplicates are dropped.
    pub deduplication: Option<Deduplication>,
    /// How long a consumer may hold a delivery, unless it says otherwise itself.
    pub consumer_timeout_ms: Option<u64>,
    /// Whether this is the hidden queue of a delaying exchange, which passes on what falls due.
    pub forwards: bool,
    /// What a stream keeps. Only a stream has this, and of the other rules only the consumer timeout.
    pub stream: Option<Retention>,
}

/// How much of a stream is kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retention {
    /// The most that its messages take together.
    pub max_bytes: Option<u64>,
    /// How far past that it may grow, to keep what a connected reader has yet to get.
    pub grace_bytes: u64,
    /// How long a message is kept.
    pub max_age_us: Option<u64>,
}

impl Retention {
    /// Whether a message is ever dropped.
    pub fn is_limited(&self) -> bool {
        self.max_bytes.is_some() || self.max_age_us.is_some()
    }
}

/// What a queue does with a message that would take it past its length limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Overflow {
    /// Takes it, and drops or dead-letters the oldest messages.
    #[default]
    DropHead,
    /// Refuses it.
    RejectPublish,
    /// Refuses it, and dead-letters it as well.
    RejectPublishDeadLetter,
}

/// How many bands a queue has, and which message takes which.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Priorities {
    /// One band.
    #[default]
    Ignored,
    /// A band for each priority up to this one.
    UpTo(u8),
    /// Two bands: priorities above 4, and the rest.
    HighAndNormal,
}

/// In any *t* seconds, at most `per_second` × *t* + `burst` messages go out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    /// Above zero.
    pub per_second: f64,
    /// At least one.
    pub burst: u64,
}

/// The wait of a message that came back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Retry {
    /// The first wait.
    pub min_ms: u64,
    /// The longest wait.
    pub max_ms: Option<u64>,
    /// Each wait is this many times the last. Without it they grow by `min_ms`.
    pub multiplier: Option<f64>,
    /// Which returns wait.
    pub on: RetryOn,
}

/// Which returns make a message wait before it is delivered again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RetryOn {
    /// Every return.
    #[default]
    All,
    /// A delivery that was dropped unsettled, AMQP's `basic.reject` with requeue, or a consumer that was
    /// lost or timed out; not a nack.
    Failed,
    /// A nack alone. AMQP clients call this `returned`.
    Nacked,
}

/// How long the keys of messages that were acked or purged are remembered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deduplication {
    /// Zero forgets a key with its message.
    pub cache_ttl_ms: u64,
    /// The most such keys. The oldest goes first.
    pub cache_size: u64,
}

impl Rules {
    /// These rules, to be held by a queue. All queues that have the default ones hold the same copy.
    pub fn shared(self) -> Arc<Rules> {
        static DEFAULT: LazyLock<Arc<Rules>> = LazyLock::new(Arc::default);
        if self == **DEFAULT { Arc::clone(&DEFAULT) } else { Arc::new(self) }
    }

    /// Whether a publisher has to wait for this queue's verdict.
    pub fn can_refuse(&self) -> bool {
        self.is_limited() && self.overflow != Overflow::DropHead
    }

    /// Whether the queue has a length limit.
    #[inline]
    pub fn is_limited(&self) -> bool {
        self.max_length.is_some() || self.max_bytes.is_some()
    }

    /// Whether that many messages and bytes are more than the limits allow.
    #[inline]
    pub fn is_exceeded_by(&self, count: u64, body_bytes: u64) -> bool {
        self.max_length.is_some_and(|max| count > max) || self.max_bytes.is_some_and(|max| body_bytes > max)
    }

    /// Whether the queue keeps count of how often each message came back.
    pub fn counts_returns(&self) -> bool {
        self.quorum || self.delivery_limit.is_some() || self.retry.is_some()
    }
}

impl Priorities {
    pub(super) fn band_count(self) -> usize {
        match self {
            Priorities::Ignored => 1,
            Priorities::UpTo(max) => usize::from(max) + 1,
            Priorities::HighAndNormal => 2,
        }
    }

    /// Band 0 goes first.
    #[inline]
    pub(super) fn band_of(self, priority: impl FnOnce() -> u8) -> u8 {
        match self {
            Priorities::Ignored => 0,
            Priorities::UpTo(max) => max.saturating_sub(priority()),
            Priorities::HighAndNormal => u8::from(priority() <= 4),
        }
    }
}

impl Retry {
    /// The wait after the `nth` return, counting from 1.
    pub(super) fn wait_ms(&self, nth: u32) -> u64 {
        let wait_ms: u64 = match self.multiplier {
            None => self.min_ms.saturating_mul(nth.into()),
            // The cast saturates.
            Some(multiplier) => (self.min_ms as f64 * multiplier.powf(f64::from(nth) - 1.0)).ceil() as u64,
        };
        wait_ms.min(self.max_ms.unwrap_or(u64::MAX))
    }
}
