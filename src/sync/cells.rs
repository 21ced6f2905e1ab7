//! Values that are shared with no protocol of their own: snapshots, counters and a latch.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

use super::primitives::{ArcSwap, AtomicBool, AtomicU64, Loaded};

/// A value that is replaced whole. Readers never wait; writers take turns by some other means.
pub struct Snapshot<T>(ArcSwap<T>);

impl<T> Snapshot<T> {
    /// Starts from `value`.
    pub fn new(value: T) -> Snapshot<T> {
        Snapshot(ArcSwap::new(Arc::new(value)))
    }

    /// The current value. Meant to be held briefly.
    #[inline]
    pub fn load(&self) -> Loaded<T> {
        self.0.load()
    }

    /// Replaces the value.
    pub fn store(&self, value: T) {
        self.0.store(Arc::new(value));
    }

    /// Replaces the value with an edited copy.
    pub fn edit<R>(&self, edit: impl FnOnce(&mut T) -> R) -> R
    where
        T: Clone,
    {
        let mut copy: T = T::clone(&self.load());
        let result: R = edit(&mut copy);
        self.store(copy);
        result
    }
}

impl<T: Default> Default for Snapshot<T> {
    fn default() -> Snapshot<T> {
        Snapshot::new(T::default())
    }
}

/// A number for people, limits and ids. It orders nothing, so loom need not see it.
#[derive(Debug, Default)]
pub struct Counter(std::sync::atomic::AtomicU64);

impl Counter {
    /// Starts from `value`.
    pub const fn new(value: u64) -> Counter {
        Counter(std::sync::atomic::AtomicU64::new(value))
    }

    /// The value, perhaps a little old.
    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Replaces the value.
    #[inline]
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    /// Adds, and returns the value before.
    #[inline]
    pub fn add(&self, amount: u64) -> u64 {
        self.0.fetch_add(amount, Relaxed)
    }

    /// Adds to a counter that only one thread writes, which needs no atomic addition.
    #[inline]
    pub fn bump(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }

    /// Subtracts, and returns the value before.
    #[inline]
    pub fn sub(&self, amount: u64) -> u64 {
        self.0.fetch_sub(amount, Relaxed)
    }
}

/// Counts the changes to some snapshots, so that what was worked out from them can be kept.
///
/// Read it before the snapshots, and advance it after them.
///
/// Model: `a_generation_is_never_ahead_of_what_it_counts`.
#[derive(Default)]
pub struct Generation(AtomicU64);

impl Generation {
    /// Whoever sees a count also sees the changes that it counts.
    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Acquire)
    }

    /// Counts a change that has been made.
    pub fn advance(&self) {
        self.0.fetch_add(1, Release);
    }
}

/// A value that is set once. Whoever sees it also sees all that its setter did before.
///
/// Model: `a_cancel_always_wakes_a_sleeping_consumer`.
pub struct Latch<T> {
    /// Repeats what the `OnceLock` knows, where loom can see it.
    is_set: AtomicBool,
    value: OnceLock<T>,
}

impl<T> Default for Latch<T> {
    fn default() -> Latch<T> {
        Latch { is_set: AtomicBool::new(false), value: OnceLock::new() }
    }
}

impl<T> Latch<T> {
    /// Sets the value, and returns whether this was the first to do so.
    pub fn set(&self, value: T) -> bool {
        let first: bool = self.value.set(value).is_ok();
        self.is_set.store(true, Release);
        first
    }

    /// The value, if it is set.
    #[inline]
    pub fn get(&self) -> Option<&T> {
        if self.is_set.load(Acquire) { self.value.get() } else { None }
    }
}
