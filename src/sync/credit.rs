//! What a consumer has given back to its queue: prefetch credit, and space in its ring.
//!
//! The turn counts what it has sent in its own memory, and reads these totals only when that count
//! says that the consumer is full. So a consumer that keeps up shares no cache line with it but the
//! ring's.
//!
//! One word holds the number of acks and three flags, so an ack learns from its own addition
//! whether the queue is waiting for it.
//!
//! 1. Only the turn sets `WANTS_CREDIT` or `WANTS_SPACE`, and it looks at the totals again afterwards.
//! 2. Whoever clears those flags must resume the queue.
//! 3. The reader keeps `BUSY` set while its ring holds more. Acks then leave the resume to the reader,
//!    which sends one for all of them when it takes the last delivery.
//! 4. The byte totals are written before the word and read after it, so the word orders them.
//!
//! Models: `an_ack_always_resumes_a_starved_queue`, `a_drained_ring_always_resumes_its_queue`,
//! `a_skimmed_ring_always_resumes_its_queue`, `prefetch_by_bytes_is_never_exceeded_and_never_stalls`.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::primitives::AtomicU64;

const WANTS_CREDIT: u64 = 1;
const WANTS_SPACE: u64 = 2;
const WANTS: u64 = WANTS_CREDIT | WANTS_SPACE;
const BUSY: u64 = 4;
const ONE_ACK: u64 = 8;

/// See the module's description.
#[derive(Default)]
pub struct Credit {
    word: AtomicU64,
    acked_bytes: AtomicU64,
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
    pub acks: u64,
    /// Their body bytes, if the consumer has a limit in bytes.
    pub acked_bytes: u64,
    /// The weight of all that was taken from the ring.
    pub taken_bytes: u64,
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
        Returned {
            acks: word / ONE_ACK,
            acked_bytes: self.acked_bytes.load(Relaxed),
            taken_bytes: self.taken_bytes.load(Relaxed),
        }
    }

    /// For any thread: returns the credit of `count` deliveries.
    #[inline]
    pub fn ack(&self, count: u64, body_bytes: u64) -> Then {
        if body_bytes != 0 {
            self.acked_bytes.fetch_add(body_bytes, Relaxed);
        }
        let word: u64 = self.word.fetch_add(count * ONE_ACK, Release);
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
