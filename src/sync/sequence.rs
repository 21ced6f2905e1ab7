//! The next sequence number of a queue, which direct publishers share while its turn does not need it.
//!
//! The turn counts in its own memory. So that no number is given twice, the count is in one place at a time:
//! the turn [`claim`](Sequence::claim)s it before it numbers a message, and [`share`](Sequence::share)s it
//! again before it opens its gate. The gate orders the two, so nothing here needs an ordering of its own.
//!
//! Model: `direct_publishers_and_the_turn_never_give_a_number_twice`.

use std::sync::atomic::Ordering::Relaxed;

use super::primitives::AtomicU64;

const CLAIMED: u64 = 1;
const ONE: u64 = 2;

/// A count that starts out claimed by the turn.
#[repr(align(64))]
pub struct Sequence(AtomicU64);

impl Default for Sequence {
    fn default() -> Sequence {
        Sequence(AtomicU64::new(CLAIMED))
    }
}

impl Sequence {
    /// The first of `count` new numbers, unless the turn has claimed the count.
    #[inline(always)]
    pub fn take(&self, count: u64) -> Option<u64> {
        let word = self.0.fetch_add(count * ONE, Relaxed);
        (word & CLAIMED == 0).then_some(word / ONE)
    }

    /// For the turn, on a count that is shared: stops [`take`](Sequence::take), and returns the next number.
    pub fn claim(&self) -> u64 {
        self.0.swap(CLAIMED, Relaxed) / ONE
    }

    /// For the turn: lets [`take`](Sequence::take) go on from `next`.
    pub fn share(&self, next: u64) {
        // A swap and not a store, to keep its place among the publishers' additions under loom.
        self.0.swap(next * ONE, Relaxed);
    }
}
