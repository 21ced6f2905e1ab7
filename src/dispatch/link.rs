//! What a consumer and its queue's turn both hold.

use std::any::Any;
use std::sync::{Arc, Weak};
use std::task::Waker;

use crossbeam_utils::CachePadded;
use smallvec::SmallVec;

use super::Queue;
use super::run::Command;
use crate::error::{Error, ErrorKind};
use crate::message::Table;
use crate::queue::{Entry, Flag};
use crate::sync::{Bell, Chain, Credit, Latch, Published, Signal, Window, prefetch};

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
    /// What the door that made it wants listings to know, such as its channel.
    pub origin: Option<Arc<dyn Any + Send + Sync>>,
}

/// One consumer of one queue.
pub struct Link {
    /// What it asked for.
    pub spec: ConsumerSpec,
    pub(super) place: Place,
    pub(super) ended: Latch<End>,
    pub(super) credit: CachePadded<Credit>,
    pub(super) bell: CachePadded<Bell>,
}

/// Names a consumer in its queue. Slots are used again; the order of subscription never is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) slot: u32,
    pub(super) order: u64,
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

impl Link {
    /// Asks for the cache lines that taking or acking a delivery will touch.
    #[inline]
    pub(super) fn warm(&self) {
        prefetch::<true, _>(&raw const self.credit);
        prefetch::<false, _>(&raw const self.ended);
        prefetch::<false, _>(&raw const self.spec.auto_ack);
    }

    /// Ends the consumer and wakes it. Not to be called in a turn.
    pub(super) fn end(&self, end: End) {
        self.ended.set(end);
        self.announce(&mut None).into_iter().for_each(Waker::wake);
    }

    /// Tells the consumer that it has news, and returns what must be woken for that. One fence, in
    /// `published`, serves all who got their news before it.
    #[inline(always)]
    pub(super) fn announce(&self, published: &mut Option<Published>) -> Option<Waker> {
        match &self.spec.signal {
            Some(signal) => signal.raise().cloned(),
            None => published.get_or_insert_with(Published::now).waker(&self.bell),
        }
    }
}

impl End {
    /// Whether what is left in the ring may still be taken.
    #[inline]
    pub(super) fn lets_ring_drain(&self) -> bool {
        match self {
            End::Cancelled => true,
            End::TimedOut => false,
            End::Queue(error) => error.kind() == ErrorKind::Deleted,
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

/// Prefetch that consumers of any queues share.
#[derive(Default)]
pub struct SharedWindow(pub(super) Window<Waiter>);

/// A consumer that a window has refused.
pub(super) struct Waiter {
    pub(super) queue: Weak<Queue>,
    pub(super) slot: u32,
    /// The ticket of its last delivery.
    pub(super) ticket: u64,
}

impl SharedWindow {
    /// The most unsettled deliveries, or zero for any number.
    pub fn limit(&self) -> u64 {
        self.0.limit()
    }

    /// Counts deliveries of its consumers that went out while there was no limit.
    pub fn adopt<'a>(&self, deliveries: impl Iterator<Item = &'a mut Entry>) {
        // A timeout would settle the queue's own copy, which has no mark and so would refund nothing.
        let uncounted = deliveries.filter(|entry| !entry.is(Flag::Windowed) && !entry.is(Flag::Timed));
        self.0.charge(uncounted.map(|entry| entry.mark(Flag::Windowed, true)).count() as u64);
    }

    /// Moves the limit, for consumers that are running too.
    pub fn set_limit(&self, limit: u64) {
        resume_all(self.0.set_limit(limit));
    }
}

/// Resumes a window's waiters, the one served longest ago first. Not to be called in a turn.
pub(super) fn resume_all(waiters: Chain<Waiter>) {
    let mut waiters: SmallVec<[Waiter; 8]> = waiters.collect();
    waiters.sort_by_key(|waiter| waiter.ticket);
    // Every resume is in place before any queue runs, so a queue's own round robin still chooses.
    let leave =
        |waiter: Waiter| waiter.queue.upgrade().inspect(|queue| queue.leave(Command::Resume(waiter.slot)));
    let queues: SmallVec<[Arc<Queue>; 8]> = waiters.into_iter().filter_map(leave).collect();
    queues.iter().for_each(Queue::resume);
}
