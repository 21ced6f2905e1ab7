//! The counter of a round robin, which direct publishers advance together and a queue's turn alone.
//!
//! It orders nothing: a publisher that acts on an old value only serves consumers in another order.
//!
//! Model: `two_direct_publishers_take_turns_among_consumers`.

use std::sync::atomic::Ordering::Relaxed;

use super::primitives::AtomicU32;

/// The index from which to look for the next consumer.
#[derive(Default)]
#[repr(align(64))]
pub struct RoundRobin(AtomicU32);

impl RoundRobin {
    /// For the turn, while the gate is shut.
    #[inline(always)]
    pub fn get(&self) -> u32 {
        self.0.load(Relaxed)
    }

    /// For the turn, while the gate is shut. A publisher that is just giving up may undo it, or be undone.
    #[inline(always)]
    pub fn set(&self, index: u32) {
        if self.get() != index {
            self.0.store(index, Relaxed);
        }
    }

    /// Moves the counter to what `choose` makes of it, so that no two callers choose from the same value.
    /// Returns what it was, and the choice.
    #[inline(always)]
    pub fn advance<T>(&self, choose: impl Fn(u32) -> (u32, T)) -> (u32, T) {
        let mut from = self.0.load(Relaxed);
        loop {
            let (to, choice) = choose(from);
            // With one consumer the counter stands still, and is not written at all.
            let moved =
                if to == from { Ok(from) } else { self.0.compare_exchange(from, to, Relaxed, Relaxed) };
            match moved {
                Ok(_) => return (from, choice),
                Err(seen) => from = seen,
            }
        }
    }

    /// Moves the counter, unless somebody else has moved it from `from` first.
    pub fn move_from(&self, from: u32, to: u32) {
        if from != to {
            let _ = self.0.compare_exchange(from, to, Relaxed, Relaxed);
        }
    }
}
