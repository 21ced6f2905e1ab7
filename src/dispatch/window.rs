//! A prefetch limit that consumers of any queues share.
//!
//! Consumers that find the window full wait in a line. Whoever makes room resumes as many as there is room
//! for, until the window is full again. So an ack costs the same however many wait.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, PoisonError, Weak};

use ahash::AHashMap;
use smallvec::SmallVec;

use crate::queue::{Entry, Flag};
use crate::sync::{Chain, Mutex, Window};

/// The fewest waiters that join a line between two sweeps of it.
const SWEEP_ARRIVALS: u64 = 256;

/// A limit on the unsettled deliveries of several consumers together: AMQP's global prefetch.
#[derive(Default)]
pub struct SharedWindow {
    credit: Window<Waiter>,
    /// The waiters that `credit` has handed over. It is never locked in a turn.
    line: Mutex<Line>,
}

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
    /// Only tells whether the consumer still exists.
    pub(super) subscriber: Weak<dyn Send + Sync>,
    pub(super) index: u32,
    pub(super) priority: i64,
    /// The window's count of deliveries when this consumer last got one.
    pub(super) last_served: u64,
}

/// Room that was made in a window.
#[must_use = "the window's consumers stall unless they are resumed"]
pub(super) struct Refund(Arc<SharedWindow>, Chain<Waiter>);

/// The waiters, by queue. A queue is known by its address, which its waiters keep from being reused.
#[derive(Default)]
struct Line {
    by_queue: AHashMap<usize, BTreeMap<Rank, Waiter>>,
    /// For each queue, when its first waiter was last served, that waiter's order of arrival, and the queue.
    firsts: BTreeSet<(u64, u64, usize)>,
    arrivals: u64,
    /// At this many arrivals, the waiters whose consumers have gone are cleared out.
    next_sweep: u64,
}

/// Sorts the highest priority first, then the consumer that was served longest ago, then by order of arrival.
type Rank = (Reverse<i64>, u64, u64);

impl SharedWindow {
    /// The most unsettled deliveries, or zero for any number.
    #[inline]
    pub fn limit(&self) -> u64 {
        self.credit.limit()
    }

    /// Counts deliveries of its consumers that went out while there was no limit.
    pub fn adopt<'a>(&self, deliveries: impl Iterator<Item = &'a mut Entry>) {
        // A timeout would settle the queue's own copy, which has no mark and so would refund nothing.
        let uncounted = deliveries.filter(|entry| !entry.is(Flag::Windowed) && !entry.is(Flag::Timed));
        self.credit.charge(uncounted.map(|entry| entry.mark(Flag::Windowed, true)).count() as u64);
    }

    /// Moves the limit, for consumers that are running too.
    pub fn set_limit(&self, limit: u64) {
        self.resume(self.credit.set_limit(limit));
    }

    /// To be called before a consumer joins, and not in a turn. While a window stays full nothing else looks at its
    /// waiters, so those of consumers that have gone would pile up.
    pub(super) fn tidy(&self) {
        if self.is_full() {
            self.resume(self.credit.refund(0));
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.credit.room() == 0
    }

    /// Spends one credit for `consumer`. If there is none, the consumer is resumed once there is some for it.
    pub(super) fn spend_or_wait(&self, consumer: &mut Waiter) -> bool {
        self.credit.spend_or_wait(|| consumer.clone()).map(|count| consumer.last_served = count).is_some()
    }

    pub(super) fn refund(self: &Arc<SharedWindow>, count: u64) -> Refund {
        Refund(Arc::clone(self), self.credit.refund(count))
    }

    fn resume(&self, mut arrived: Chain<Waiter>) {
        loop {
            let mut line = self.line.lock().unwrap_or_else(PoisonError::into_inner);
            arrived.by_ref().for_each(|waiter| line.join(waiter));
            // If the window is full, whoever has filled it will come here with the refund.
            let next: SmallVec<[Waiter; 8]> =
                (0..self.credit.room()).map_while(|_| line.take_next()).collect();
            drop(line);
            if next.is_empty() {
                return;
            }
            // Every resume is in place before any queue runs, so a queue's own round robin shares the room out.
            let leave =
                |waiter: Waiter| waiter.queue.upgrade().inspect(|queue| queue.leave_resume(waiter.index));
            let queues: SmallVec<[Arc<dyn Resume>; 8]> = next.into_iter().filter_map(leave).collect();
            queues.into_iter().for_each(Resume::run_inbox);
        }
    }
}

impl Refund {
    /// Resumes as many waiters as there is room for. Not to be called in a turn.
    pub(super) fn resume(self) {
        self.0.resume(self.1);
    }
}

impl Line {
    fn join(&mut self, waiter: Waiter) {
        self.arrivals += 1;
        let rank = (Reverse(waiter.priority), waiter.last_served, self.arrivals);
        self.edit(waiter.queue.as_ptr().addr(), |waiters| waiters.insert(rank, waiter));
        if self.arrivals > self.next_sweep {
            self.sweep();
        }
    }

    #[cold]
    fn sweep(&mut self) {
        let is_running = |waiter: &Waiter| waiter.subscriber.strong_count() > 0;
        let mut kept = 0;
        for queue in Vec::from_iter(self.by_queue.keys().copied()) {
            kept += self.edit(queue, |waiters| {
                waiters.retain(|_, waiter| is_running(waiter));
                waiters.len() as u64
            });
        }
        self.next_sweep = self.arrivals + kept.max(SWEEP_ARRIVALS);
    }

    /// Of the queues' first waiters, the one that was served longest ago.
    fn take_next(&mut self) -> Option<Waiter> {
        let (_, _, queue) = *self.firsts.first()?;
        self.edit(queue, |waiters| waiters.pop_first().map(|(_, waiter)| waiter))
    }

    /// Changes one queue's waiters, and keeps `firsts` in step.
    fn edit<R>(&mut self, queue: usize, edit: impl FnOnce(&mut BTreeMap<Rank, Waiter>) -> R) -> R {
        let first =
            |waiters: &BTreeMap<Rank, Waiter>| waiters.keys().next().map(|rank| (rank.1, rank.2, queue));
        let waiters = self.by_queue.entry(queue).or_default();
        first(waiters).map(|before| self.firsts.remove(&before));
        let result = edit(waiters);
        match first(waiters) {
            Some(after) => _ = self.firsts.insert(after),
            None => _ = self.by_queue.remove(&queue),
        }
        result
    }
}
