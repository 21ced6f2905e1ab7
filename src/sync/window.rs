//! Prefetch that several consumers share, and that several queues' turns therefore spend.
//!
//! 1. A turn that is refused joins the waiters, fences, and tries once more.
//! 2. Whoever frees credit or moves the limit fences, and takes all the waiters. It must resume
//!    them, or keep them for whoever frees credit next, once the credit is spent again.
//!
//! So either the second try sees the credit, or its giver sees the waiter.
//!
//! Model: `a_shared_prefetch_is_never_exceeded_and_never_stalls`.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::primitives::{AtomicU64, fence};
use super::stack::{Chain, Stack};

/// A limit on unsettled deliveries, and the waiters `W` that it has refused.
pub struct Window<W> {
    /// Zero for none.
    limit: AtomicU64,
    used: AtomicU64,
    tickets: AtomicU64,
    waiters: Stack<W>,
}

impl<W> Default for Window<W> {
    fn default() -> Window<W> {
        Window {
            limit: AtomicU64::new(0),
            used: AtomicU64::new(0),
            tickets: AtomicU64::new(0),
            waiters: Stack::default(),
        }
    }
}

impl<W> Window<W> {
    /// The limit, or zero for none.
    #[inline]
    pub fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    /// How much of the credit was left, a moment ago.
    pub fn room(&self) -> u64 {
        match self.limit() {
            0 => u64::MAX,
            limit => limit.saturating_sub(self.used.load(Relaxed)),
        }
    }

    /// Spends one credit, or else leaves a waiter. Returns a ticket that grows with each success, so
    /// that waiters can be served in the order in which they were last served.
    pub fn spend_or_wait(&self, waiter: impl FnOnce() -> W) -> Option<u64> {
        self.try_spend().or_else(|| {
            self.waiters.push(waiter());
            fence(SeqCst);
            self.try_spend()
        })
    }

    fn try_spend(&self) -> Option<u64> {
        let limit: u64 = self.limit();
        self.used
            .fetch_update(Relaxed, Relaxed, |used| (limit == 0 || used < limit).then_some(used + 1))
            .ok()?;
        Some(self.tickets.fetch_add(1, Relaxed) + 1)
    }

    /// Spends `count` whatever the limit is. That frees nothing, so it wakes nobody.
    pub fn charge(&self, count: u64) {
        self.used.fetch_add(count, Relaxed);
    }

    /// Returns credit, and the waiters to resume.
    #[must_use = "the waiters stall unless they are resumed"]
    pub fn refund(&self, count: u64) -> Chain<W> {
        self.used.fetch_sub(count, Relaxed);
        self.take_waiters()
    }

    /// Moves the limit, and returns the waiters to resume.
    #[must_use = "the waiters stall unless they are resumed"]
    pub fn set_limit(&self, limit: u64) -> Chain<W> {
        self.limit.store(limit, Relaxed);
        self.take_waiters()
    }

    fn take_waiters(&self) -> Chain<W> {
        fence(SeqCst);
        self.waiters.take()
    }
}
