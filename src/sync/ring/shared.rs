//! The part of a ring that all of its ends share, and its commit word.
//!
//! Models: `a_ring_hands_over_every_value_once_and_in_order`, `two_senders_and_the_writer_share_a_ring`.

use std::iter::successors;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::bell::Bell;
use super::credit::{Credit, Then};
use super::lane::{Lane, Producer};
use crate::sync::cells::Counter;
use crate::sync::prefetch::prefetch;
use crate::sync::primitives::AtomicU64;
use crate::sync::ready::Signal;

/// A ring that holds more than this is *heavy*, and counts against the memory limit.
pub const LIGHT_BYTES: u64 = if cfg!(leveret_loom) { 1 << 10 } else { 32 << 10 };

pub(super) const CLOSED: u64 = 1;
pub(super) const RESERVED: u64 = 2;
const LANE_SHIFT: u32 = 2;
/// The writer's lane, and one for each thread that can be inside [`Ring::send`] at once.
pub(super) const MAX_LANES: u8 = 64;
/// That leaves 56 bits for the count: two years at a value every nanosecond.
const SENT_SHIFT: u32 = LANE_SHIFT + MAX_LANES.ilog2();

/// A value of the commit word.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Commit(pub(super) u64);

impl Commit {
    #[inline(always)]
    pub(super) fn new(sent: u64, lane: u8) -> Commit {
        Commit((sent << SENT_SHIFT) | (u64::from(lane) << LANE_SHIFT))
    }

    #[inline(always)]
    pub(super) fn sent(self) -> u64 {
        self.0 >> SENT_SHIFT
    }

    /// The lane that committed last.
    #[inline(always)]
    pub(super) fn lane(self) -> u8 {
        (self.0 >> LANE_SHIFT) as u8 % MAX_LANES
    }

    #[inline(always)]
    pub(super) fn has(self, flags: u64) -> bool {
        self.0 & flags != 0
    }
}

/// What producers write and the reader polls. A producer that has just committed finds the bell in cache.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct Head {
    pub(super) commit: AtomicU64,
    pub(super) bell: Bell,
    /// Not zero once a sender has found no room, until one finds some.
    pub(super) was_full: Counter,
}

/// What any thread can do with a consumer's ring: send to it, and return its credit.
pub struct Ring<T> {
    pub(super) head: Head,
    pub(super) credit: Credit,
    pub(super) capacity: u32,
    /// The most unsettled deliveries.
    pub(super) max_unsettled: Counter,
    /// A ring that holds more memory than this takes no further value.
    pub(super) max_bytes: Counter,
    pub(super) signal: Option<Signal>,
    pub(super) first: Lane<T>,
}

// SAFETY: values only move through. The ring's rules give each cell to one thread at a time.
unsafe impl<T: Send> Send for Ring<T> {}
// SAFETY: as above.
unsafe impl<T: Send> Sync for Ring<T> {}

impl<T> Ring<T> {
    pub(super) fn new(capacity: u32, signal: Option<Signal>) -> Ring<T> {
        Ring {
            head: Head::default(),
            credit: Credit::default(),
            capacity,
            max_unsettled: Counter::new(u64::MAX),
            max_bytes: Counter::new(u64::MAX),
            signal,
            first: Lane::new(0, capacity),
        }
    }

    /// Returns the credit of `count` deliveries.
    #[inline(always)]
    pub fn ack(&self, count: u64, body_bytes: u64) -> Then {
        self.credit.ack(count, body_bytes)
    }

    /// Asks for the cache line that an ack will write.
    #[inline]
    pub fn prefetch_credit(&self) {
        prefetch::<true, _>(&raw const self.credit);
    }

    #[inline(always)]
    pub(super) fn commit(&self) -> Commit {
        // Acquire pairs with the Release of each commit: the values are written.
        Commit(self.head.commit.load(Acquire))
    }

    #[inline]
    pub(super) fn lanes(&self) -> impl Iterator<Item = &Lane<T>> {
        successors(Some(&self.first), |lane| lane.next())
    }

    /// To be called before the lane at `index` replaces `commit` (rule 2).
    #[inline(always)]
    pub(super) fn record_last_lane(&self, commit: Commit, index: u8) {
        if commit.lane() != index {
            self.lanes().nth(commit.lane().into()).inspect(|last| last.record(commit.sent()));
        }
    }

    /// The count of values sent after the last commit of `lane`, or at least after its last up to `commit`.
    pub(super) fn end_of(&self, lane: &Lane<T>, commit: Commit) -> u64 {
        if lane.index == commit.lane() { commit.sent() } else { lane.committed() }
    }

    /// How many more values `producer` knows that there are slots for, after `sent` (rule 3).
    #[inline(always)]
    pub(super) fn space(&self, producer: &Producer<T>, sent: u64) -> u64 {
        (producer.returned.taken + u64::from(self.capacity)).saturating_sub(sent)
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        let (commit, taken) = (Commit(self.head.commit.load(Relaxed)), self.credit.returned().taken);
        for lane in self.lanes() {
            let (end, mut next) = (self.end_of(lane, commit), taken);
            // SAFETY: both ends have gone, the writer after a commit and the reader after storing its
            // cursor. Until the ticket before `end` has been met, the lane holds a value that was never taken.
            unsafe {
                let mut at = lane.read.with(|at| *at);
                while next < end {
                    next = at.peek(&lane.slots).0 + 1;
                    drop(at.take(&lane.slots));
                }
            }
        }
    }
}
