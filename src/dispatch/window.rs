//! A prefetch limit that consumers of any queues share.

use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use crate::queue::{Entry, Flag};
use crate::sync::{Chain, Window};

/// A limit on the unsettled deliveries of several consumers together: AMQP's global prefetch.
#[derive(Default)]
pub struct SharedWindow(Window<Waiter>);

/// A queue, as a window knows it.
pub(super) trait Resume: Send + Sync {
    /// Leaves word that the consumer at `index` may have room.
    fn leave_resume(&self, index: u32);

    /// Acts on what was left.
    fn run_inbox(self: Arc<Self>);
}

/// A consumer that found the window full.
#[derive(Clone)]
pub(super) struct Waiter {
    pub(super) queue: Weak<dyn Resume>,
    pub(super) index: u32,
    /// The window's count of deliveries when this consumer last got one.
    pub(super) last_served: u64,
}

/// The consumers that were waiting when a window gained room.
#[must_use = "the consumers stall unless they are resumed"]
pub(super) struct Waiters(Chain<Waiter>);

impl SharedWindow {
    /// The most unsettled deliveries, or zero for any number.
    #[inline]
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
        Waiters(self.0.set_limit(limit)).resume();
    }

    pub(super) fn is_full(&self) -> bool {
        self.0.is_full()
    }

    /// Spends one credit for `consumer`. If there is none, the consumer is resumed once there is.
    pub(super) fn spend_or_wait(&self, consumer: &mut Waiter) -> bool {
        self.0.spend_or_wait(|| consumer.clone()).map(|count| consumer.last_served = count).is_some()
    }

    pub(super) fn refund(&self, count: u64) -> Waiters {
        Waiters(self.0.refund(count))
    }
}

impl Waiters {
    /// Resumes them, the one served longest ago first. Not to be called in a turn.
    pub(super) fn resume(self) {
        let mut waiters: SmallVec<[Waiter; 8]> = self.0.collect();
        waiters.sort_by_key(|waiter| waiter.last_served);
        // Every resume is in place before any queue runs, so a queue's own round robin still chooses.
        let leave = |waiter: Waiter| waiter.queue.upgrade().inspect(|queue| queue.leave_resume(waiter.index));
        let queues: SmallVec<[Arc<dyn Resume>; 8]> = waiters.into_iter().filter_map(leave).collect();
        queues.into_iter().for_each(Resume::run_inbox);
    }
}
