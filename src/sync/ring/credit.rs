//! What a consumer has given back to its queue: prefetch credit, and space in its ring.
//!
//! Producers keep a copy of these totals, and read them again only when the copy says that the consumer
//! is full. So a consumer that keeps up shares this cache line with nobody.
//!
//! One word holds three flags and the sum of the acks with their body bytes. So an ack is one addition,
//! from which it also learns whether the queue is waiting for it.
//!
//! 1. Only the holder of the queue's turn sets `WANTS_CREDIT` or `WANTS_SPACE`. It reads the totals
//!    again afterwards.
//! 2. Whoever clears those flags must resume the queue.
//! 3. The reader keeps `BUSY` set while it knows that its ring holds more. Acks then leave the resume to
//!    the reader, which sends one for all of them when it takes the last delivery.
//! 4. The reader states what it has taken before it changes the word, and the turn reads that after it has
//!    set a flag. So the turn sees the space, or the reader sees the flag.
//!
//! Models: `a_starved_writer_sees_the_space_or_is_resumed`,
//! `an_ack_always_resumes_a_starved_queue`, `a_drained_ring_always_resumes_its_queue`,
//! `a_ring_drained_in_bulk_always_resumes_its_queue`, `prefetch_by_bytes_is_never_exceeded_and_never_stalls`,
//! `a_ring_hands_over_every_value_once_and_in_order`, `a_direct_publish_never_overtakes_a_requeued_message`.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::cells::Counter;
use crate::sync::primitives::AtomicU64;

const WANTS_CREDIT: u64 = 1;
const WANTS_SPACE: u64 = 2;
const WANTS: u64 = WANTS_CREDIT | WANTS_SPACE;
const BUSY: u64 = 4;
const FLAG_BITS: u32 = 3;
/// An ack adds one, and its body bytes shifted by this. Both parts wrap; see [`Returned::unsettled`].
const COUNT_BITS: u32 = 26;
const COUNT_MASK: u64 = (1 << COUNT_BITS) - 1;

/// The most unsettled deliveries that a consumer can have, whatever its prefetch.
pub const MAX_UNSETTLED: u64 = 60_000_000;
/// The most body bytes among them that are counted correctly.
pub const MAX_UNSETTLED_BYTES: u64 = (1 << (63 - FLAG_BITS - COUNT_BITS)) - 1;

/// One consumer's totals of what it has settled and taken.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct Credit {
    word: AtomicU64,
    taken: AtomicU64,
    /// Written just before `taken`, and read just after it.
    taken_bytes: Counter,
}

/// What a starved queue waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Want {
    /// An ack.
    Credit,
    /// The reader to empty the ring.
    Space,
}

/// What the caller must do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a starved queue stalls unless it is resumed"]
pub enum Then {
    /// Nothing.
    CarryOn,
    /// Tell the queue that this consumer has room.
    Resume,
}

/// A copy of a [`Credit`]'s totals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Returned {
    /// The settlements and their body bytes, packed so that they can only be subtracted from what was sent.
    settled: u64,
    /// How many values the reader has taken from the ring.
    pub(super) taken: u64,
    /// The memory that those took.
    pub(super) taken_bytes: u64,
}

impl Returned {
    /// How many of `sent` deliveries are not settled. `sent` must include every delivery that is.
    #[inline(always)]
    pub(super) fn unsettled(&self, sent: u64) -> u64 {
        sent.wrapping_sub(self.settled) & COUNT_MASK
    }

    /// The body bytes of those, given the body bytes of all that were sent.
    #[inline]
    pub(super) fn unsettled_bytes(&self, sent: u64, sent_bytes: u64) -> u64 {
        let settled_bytes = self.settled.wrapping_sub(sent - self.unsettled(sent)) >> COUNT_BITS;
        let bytes = sent_bytes.wrapping_sub(settled_bytes) & (2 * MAX_UNSETTLED_BYTES + 1);
        // A larger figure is a negative one: an ack was seen whose delivery `sent_bytes` does not count yet.
        if bytes <= MAX_UNSETTLED_BYTES { bytes } else { 0 }
    }
}

impl Credit {
    /// The totals, which may be a little old.
    #[inline]
    pub(super) fn returned(&self) -> Returned {
        // Acquire pairs with the Release in `add`: a direct publisher that sees the credit of a requeued
        // message also sees that the queue's gate is shut.
        self.totals(self.word.load(Acquire))
    }

    /// Marks the queue as starved, so that the consumer resumes it once it has what the queue wants.
    ///
    /// Returns the totals so far. Those came before the mark and will not resume the queue, so the caller
    /// must check them for room.
    #[inline]
    pub(super) fn starve(&self, want: Want) -> Returned {
        let flag = if want == Want::Credit { WANTS_CREDIT } else { WANTS_SPACE };
        // Acquire pairs with the Release in `become_idle` (rule 4).
        self.totals(self.word.fetch_or(flag, Acquire))
    }

    #[inline]
    fn totals(&self, word: u64) -> Returned {
        // Acquire pairs with the Release in `set_taken`: a slot is read before it is written again.
        let taken = self.taken.load(Acquire);
        Returned { settled: word >> FLAG_BITS, taken, taken_bytes: self.taken_bytes.get() }
    }

    /// Returns the credit of `count` deliveries, from any thread.
    #[inline]
    pub(super) fn ack(&self, count: u64, body_bytes: u64) -> Then {
        let word = self.add(count, body_bytes);
        if word & (WANTS_CREDIT | BUSY) == WANTS_CREDIT { self.claim_resume() } else { Then::CarryOn }
    }

    /// Returns credit without resuming the queue, and gives the word as it was.
    #[inline]
    pub(super) fn add(&self, count: u64, body_bytes: u64) -> u64 {
        self.word.fetch_add(count.wrapping_add(body_bytes << COUNT_BITS) << FLAG_BITS, Release)
    }

    /// States how many values the reader has taken in all, and the memory that they took.
    #[inline]
    pub(super) fn set_taken(&self, count: u64, bytes: u64) {
        self.taken_bytes.set(bytes);
        self.taken.store(count, Release);
    }

    /// Says that the reader's ring holds more, so that resumes can wait for [`become_idle`](Credit::become_idle).
    #[inline]
    pub(super) fn become_busy(&self) {
        self.word.fetch_or(BUSY, Relaxed);
    }

    /// Says that the reader has taken all that it could see. `was_busy` is whether it has called
    /// [`become_busy`](Credit::become_busy) since it last called this.
    #[inline]
    pub(super) fn become_idle(&self, was_busy: bool) -> Then {
        let word = self.word.fetch_sub(if was_busy { BUSY } else { 0 }, Release);
        let owed = if was_busy { WANTS } else { WANTS_SPACE };
        if word & owed != 0 { self.claim_resume() } else { Then::CarryOn }
    }

    fn claim_resume(&self) -> Then {
        // Relaxed: a resumed turn that sees too little starves again, and `starve` acquires the rest.
        if self.word.fetch_and(!WANTS, Relaxed) & WANTS != 0 { Then::Resume } else { Then::CarryOn }
    }
}

#[cfg(all(test, not(leveret_loom)))]
mod tests {
    use super::*;

    #[test]
    fn what_is_unsettled_stays_exact_while_the_totals_wrap() {
        let (credit, mut sent, mut sent_bytes) = (Credit::default(), 7, 7000);
        for _ in 0..1000 {
            (sent, sent_bytes) = (sent + 40_000_000, sent_bytes + 9_000_000_001);
            assert_eq!(credit.ack(40_000_000, 9_000_000_001), Then::CarryOn);
            let returned = credit.returned();
            assert_eq!((returned.unsettled(sent), returned.unsettled_bytes(sent, sent_bytes)), (7, 7000));
        }
    }
}
