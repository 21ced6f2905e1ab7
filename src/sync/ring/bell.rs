//! Wakes a ring's reader, but only if it sleeps. A waker that stops halfway holds up no other.
//!
//! 1. The reader states the count that it waits for, and then looks at the commit word with an exchange.
//!    A producer commits with an exchange, and then reads that count. So one of them sees the other.
//! 2. The waker is never taken out, and the count is cleared only after a wake has returned. Whoever finds
//!    it still set wakes the reader again.
//! 3. A reader that sleeps again waits for a higher count, so a late clearing does nothing.
//!
//! Models: `a_publish_always_wakes_a_sleeping_consumer`, `a_cancel_always_wakes_a_sleeping_consumer`,
//! `a_publisher_that_stops_in_a_wake_up_holds_up_no_other`.

use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use crate::sync::cells::Snapshot;
use crate::sync::contain::contain;
use crate::sync::primitives::AtomicU64;

const AWAKE: u64 = 0;

#[derive(Default)]
pub(super) struct Bell {
    /// `AWAKE`, or the count of values sent that ends the reader's sleep.
    awaited: AtomicU64,
    waker: Snapshot<Option<Waker>>,
}

impl Bell {
    pub(super) fn set_waker(&self, waker: Option<Waker>) {
        self.waker.store(waker);
    }

    /// Asks for a wake once `count` values have been sent.
    #[inline]
    pub(super) fn wait_for(&self, count: u64) {
        // Swaps and not stores, here and below, to keep their places among the wakers' exchanges under loom.
        self.awaited.swap(count, Relaxed);
    }

    #[inline]
    pub(super) fn stop_waiting(&self) {
        self.awaited.swap(AWAKE, Relaxed);
    }

    /// The count that the reader sleeps for, if `sent` has reached it.
    #[inline(always)]
    pub(super) fn due(&self, sent: u64) -> Option<u64> {
        Some(self.awaited.load(Relaxed)).filter(|awaited| *awaited != AWAKE && *awaited <= sent)
    }

    /// Ends the sleep that [`due`](Bell::due) has found. This runs the user's waker.
    #[inline(never)]
    pub(super) fn wake(&self, awaited: u64) {
        contain(|| self.waker.load().iter().for_each(Waker::wake_by_ref));
        let _ = self.awaited.compare_exchange(awaited, AWAKE, Relaxed, Relaxed);
    }
}
