//! Wakes a consumer, but only if it sleeps.
//!
//! 1. The sleeper calls [`Bell::listen`], and then looks for work once more before it sleeps.
//! 2. The waker publishes its work, and then asks [`Published::waker`] of each bell concerned.
//!
//! Both sides fence between their write and their read, so at least one sees the other.
//!
//! Models: `a_publish_always_wakes_a_sleeping_consumer`, `a_cancel_always_wakes_a_sleeping_consumer`.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::task::Waker;

use super::primitives::{AtomicBool, AtomicWaker, fence};

/// See the module's description.
pub struct Bell {
    listening: AtomicBool,
    waker: AtomicWaker,
}

/// Proof of the waker's fence. One serves any number of bells.
pub struct Published(());

impl Default for Bell {
    fn default() -> Bell {
        Bell { listening: AtomicBool::new(false), waker: AtomicWaker::new() }
    }
}

impl Bell {
    /// Asks for `waker` to be woken at the next work.
    #[inline]
    pub fn listen(&self, waker: &Waker) {
        self.waker.register(waker);
        // A swap and not a store, to keep its place among the wakers' swaps under loom.
        self.listening.swap(true, Release); // loom-blind: loom never lets a swap pass an earlier one
        fence(SeqCst);
    }
}

impl Published {
    /// To be called after the work is in place.
    #[inline]
    pub fn now() -> Published {
        fence(SeqCst);
        Published(())
    }

    /// The waker to wake, if the bell's owner may be asleep.
    #[inline]
    pub fn waker(&self, bell: &Bell) -> Option<Waker> {
        if !bell.listening.load(Relaxed) {
            return None;
        }
        // Acquire pairs with the Release in `listen`: the waker is registered before it is taken. Without
        // them, that would rest on the orderings inside `AtomicWaker`.
        let asleep: bool = bell.listening.swap(false, Acquire); // loom-blind: as in `listen`, no swap passes another
        if asleep { bell.waker.take() } else { None }
    }
}
