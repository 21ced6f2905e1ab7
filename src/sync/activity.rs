//! Wakes a sleeping observer at the next sign of work. While nobody waits, a sign costs one load.
//!
//! It orders nothing: an observer may be woken before the work shows, or miss work that overlaps its call of
//! [`Activity::watch`]. So it must look once more a while after each call. The wake-up is that of [`Notices`].

use super::{Counter, Notices};

/// Tells observers that an idle engine has been used again.
#[derive(Default)]
pub struct Activity {
    /// Posted whenever the count that [`watch`](Activity::watch) returns has grown.
    pub notices: Notices,
    is_watched: Counter,
    count: Counter,
}

impl Activity {
    /// Notes work that may change what a queue holds or has done.
    #[inline(always)]
    pub fn note(&self) {
        if self.is_watched.get() != 0 {
            self.report();
        }
    }

    #[cold]
    #[inline(never)]
    fn report(&self) {
        // An observer that this overlaps with has read the count before it grows here.
        self.is_watched.set(0);
        self.count.add(1);
        self.notices.post();
    }

    /// Has the next [`note`](Activity::note) raise the count, and returns the count so far.
    pub fn watch(&self) -> u64 {
        let count = self.count.get();
        self.is_watched.set(1);
        count
    }
}
