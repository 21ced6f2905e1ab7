//! What a consumer and its queue both know of the consumer.

use std::any::Any;
use std::sync::Arc;

use super::window::SharedWindow;
use crate::error::{Error, ErrorKind};
use crate::message::Table;
use crate::sync::{Latch, Signal, prefetch};

/// What a consumer asks for.
#[derive(Clone, Default)]
pub struct ConsumerSpec {
    /// Its name.
    pub tag: Arc<str>,
    /// Whether to refuse a tag that another consumer of the queue has.
    pub unique_tag: bool,
    /// Whether a delivery counts as done once it is taken. Prefetch then does not apply.
    pub auto_ack: bool,
    /// The most unsettled deliveries, or zero for any number.
    pub prefetch: u32,
    /// The most body bytes among them, or zero for any amount.
    pub prefetch_bytes: u64,
    /// Prefetch that it shares with other consumers.
    pub window: Option<Arc<SharedWindow>>,
    /// Whether its ring is to take little memory, at some cost in speed.
    pub has_small_ring: bool,
    /// Consumers of a lower priority get only what these have no room for.
    pub priority: i64,
    /// Whether it must be the only consumer.
    pub exclusive: bool,
    /// Whether it starts paused.
    pub paused: bool,
    /// How long it may hold a delivery. Without one, the queue's own applies.
    pub timeout_ms: Option<u64>,
    /// What to raise at each delivery and at the end, for a consumer that never waits on its own.
    pub signal: Option<Signal>,
    /// The arguments as they were given, for listings.
    pub arguments: Table,
    /// What it asks of a stream, in that room's own terms.
    pub reading: Option<Arc<dyn Any + Send + Sync>>,
    /// What the door that made it wants listings to know, such as its channel.
    pub origin: Option<Arc<dyn Any + Send + Sync>>,
}

/// One consumer of one queue.
pub struct Subscriber {
    /// What it asked for.
    pub spec: ConsumerSpec,
    id: SubscriberId,
    ended: Latch<End>,
}

/// Names a consumer in its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SubscriberId {
    /// Its position in the round robin, which a later consumer may get once this one has gone.
    pub index: u32,
    /// How many consumers the queue had before it.
    pub order: u64,
}

/// Why a consumer gets no more.
#[derive(Clone, Debug)]
pub enum End {
    /// Somebody cancelled it.
    Cancelled,
    /// It held a delivery for too long, and all that it held has gone to others.
    TimedOut,
    /// Its queue has stopped.
    Queue(Error),
}

impl Subscriber {
    pub(super) fn new(spec: ConsumerSpec, id: SubscriberId) -> Subscriber {
        Subscriber { spec, id, ended: Latch::default() }
    }

    /// Its name in its queue.
    #[inline]
    pub fn id(&self) -> SubscriberId {
        self.id
    }

    #[inline]
    pub(super) fn ended(&self) -> Option<&End> {
        self.ended.get()
    }

    #[inline]
    pub(super) fn prefetch_ended(&self) {
        prefetch::<false, _>(&raw const self.ended);
    }

    /// States why the consumer's ring is about to be closed. Only the first reason counts.
    pub(super) fn set_ended(&self, end: End) {
        self.ended.set(end);
    }

    /// Whether a door takes its deliveries to pass them on, so that its application may not have seen them.
    pub(super) fn is_remote(&self) -> bool {
        self.spec.signal.is_some()
    }
}

impl End {
    /// Whether what is left in the ring may still be taken.
    #[inline]
    pub(super) fn lets_ring_drain(&self) -> bool {
        match self {
            End::Cancelled => true,
            End::TimedOut => false,
            End::Queue(error) => matches!(error.kind(), ErrorKind::Deleted | ErrorKind::Drained),
        }
    }

    /// The same as an error, for the consumer called `tag`.
    pub fn to_error(&self, tag: &str) -> Error {
        match self {
            End::Cancelled => Error::new(ErrorKind::Cancelled, format!("consumer '{tag}' was cancelled")),
            End::TimedOut => Error::new(
                ErrorKind::ConsumerTimedOut,
                format!("consumer '{tag}' was cancelled, as it held a delivery past its timeout"),
            ),
            End::Queue(error) => error.clone(),
        }
    }
}
