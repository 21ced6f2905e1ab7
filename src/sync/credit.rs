//! What a consumer has given back to its queue: prefetch credit, and space in its ring.
//!
//! The turn counts what it has sent in its own memory, and reads these totals only when that count
//! says that the consumer is full. So a consumer that keeps up shares no cache line with it but the
//! ring's.
//!
//! One word holds three flags and the sum of the acks with their body bytes. So an ack is one addition,
//! from which it also learns whether the queue is waiting for it.
//!
//! 1. Only the turn sets `WANTS_CREDIT` or `WANTS_SPACE`, and it looks at the totals again afterwards.
//! 2. Whoever clears those flags must resume the queue.
//! 3. The reader keeps `BUSY` set while its ring holds more. Acks then leave the resume to the reader,
//!    which sends one for all of them when it takes the last delivery.
//! 4. The total that was taken is written before the word and read after it, so the word orders it.
//!
//! Models: `an_ack_always_resumes_a_starved_queue`, `a_drained_ring_always_resumes_its_queue`,
//! `a_skimmed_ring_always_resumes_its_queue`, `prefetch_by_bytes_is_never_exceeded_and_never_stalls`.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::primitives::AtomicU64;

const WANTS_CREDIT: u64 = 1;
const WANTS_SPACE: u64 = 2;
const WANTS: u64 = WANTS_CREDIT | WANTS_SPACE;
const BUSY: u64 = 4;
const FLAG_BITS: u32 = 3;
/// An ack adds one, and its body bytes shifted by this. Both parts wrap; see [`Acked::unsettled`].
const COUNT_BITS: u32 = 26;

/// The most unsettled deliveries that a consumer can have, whatever its prefetch.
pub const MAX_UNSETTLED: u64 = 60_000_000;
/// The most body bytes among them that are counted correctly.
pub const MAX_UNSETTLED_BYTES: u64 = (1 << (63 - FLAG_BITS - COUNT_BITS)) - 1;

/// See the module's description.
#[derive(Default)]
pub struct Credit {
    word: AtomicU64,
    taken_bytes: AtomicU64,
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

/// Totals since the consumer began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Returned {
    /// Deliveries acked.
    pub acked: Acked,
    /// The weight of all that was taken from the ring.
    pub taken_bytes: u64,
}

/// A consumer's acks and their body bytes, packed so that they can only be subtracted from what was sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Acked(u64);

impl Acked {
    /// How many of `sent` deliveries are not acked. `sent` must include every delivery that is.
    #[inline(always)]
    pub fn unsettled(self, sent: u64) -> u64 {
        sent.wrapping_sub(self.0) & ((1 << COUNT_BITS) - 1)
    }

    /// The body bytes of those, given the body bytes of all that were sent.
    #[inline]
    pub fn unsettled_bytes(self, sent: u64, sent_bytes: u64) -> u64 {
        let acked_bytes = self.0.wrapping_sub(sent - self.unsettled(sent)) >> COUNT_BITS;
        let bytes = sent_bytes.wrapping_sub(acked_bytes) & (2 * MAX_UNSETTLED_BYTES + 1);
        // A larger figure is a negative one: an ack was seen whose delivery `sent_bytes` does not count yet.
        if bytes <= MAX_UNSETTLED_BYTES { bytes } else { 0 }
    }
}

impl Credit {
    /// For the turn: the totals, perhaps a little old.
    #[inline]
    pub fn returned(&self) -> Returned {
        self.totals(self.word.load(Relaxed))
    }

    /// For the turn: asks to be resumed, and returns totals that include all who will not do so.
    #[inline]
    pub fn starve(&self, want: Want) -> Returned {
        let flag: u64 = if want == Want::Credit { WANTS_CREDIT } else { WANTS_SPACE };
        // Acquire pairs with the Release in `ack` and `rest` (rule 4, and the ring's own count).
        self.totals(self.word.fetch_or(flag, Acquire))
    }

    #[inline]
    fn totals(&self, word: u64) -> Returned {
        Returned { acked: Acked(word >> FLAG_BITS), taken_bytes: self.taken_bytes.load(Relaxed) }
    }

    /// For any thread: returns the credit of `count` deliveries.
    #[inline]
    pub fn ack(&self, count: u64, body_bytes: u64) -> Then {
        let word = self.word.fetch_add(count.wrapping_add(body_bytes << COUNT_BITS) << FLAG_BITS, Release);
        if word & (WANTS_CREDIT | BUSY) == WANTS_CREDIT { self.claim() } else { Then::CarryOn }
    }

    /// For the reader: states the weight of all that it has taken.
    #[inline]
    pub fn took(&self, total_bytes: u64) {
        self.taken_bytes.store(total_bytes, Relaxed);
    }

    /// For the reader: its ring holds more, so resumes can wait. It must [`rest`](Credit::rest) later.
    #[inline]
    pub fn work(&self) {
        self.word.fetch_or(BUSY, Relaxed);
    }

    /// For the reader: it has taken all that it could see, and was busy or the ring may have been full.
    /// `was_busy` says whether it has called [`work`](Credit::work) since it last rested.
    #[inline]
    pub fn rest(&self, was_busy: bool) -> Then {
        let word: u64 = self.word.fetch_sub(if was_busy { BUSY } else { 0 }, Release);
        let owed: u64 = if was_busy { WANTS } else { WANTS_SPACE };
        if word & owed != 0 { self.claim() } else { Then::CarryOn }
    }

    fn claim(&self) -> Then {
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
            let acked = credit.returned().acked;
            assert_eq!((acked.unsettled(sent), acked.unsettled_bytes(sent, sent_bytes)), (7, 7000));
        }
    }
}
