//! A clock for tests, which stands still until it is moved.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::{wall_us, whole_us};
use crate::engine::timers::Timers;
use crate::queue::{Clock, NEVER};
use crate::sync::{Counter, lock};

/// A clock that only [`advance`](Manual::advance) moves.
pub struct Manual {
    now_us: Counter,
    timers: Mutex<Vec<Weak<Timers>>>,
}

impl Default for Manual {
    fn default() -> Manual {
        Manual::starting_at(wall_us())
    }
}

impl Manual {
    /// A clock that shows `now_us`, which is not zero.
    pub fn starting_at(now_us: u64) -> Manual {
        Manual { now_us: Counter::new(now_us), timers: Mutex::default() }
    }

    pub(in crate::engine) fn drive(&self, timers: &Arc<Timers>) {
        let mut all = lock(&self.timers);
        all.retain(|timers| timers.strong_count() > 0);
        all.push(Arc::downgrade(timers));
    }

    /// Moves on, stopping at each deadline on the way to do what falls due there.
    pub fn advance(&self, by: Duration) {
        let all = lock(&self.timers);
        let timers: Vec<Arc<Timers>> = all.iter().filter_map(Weak::upgrade).collect();
        // Far below the end of an entry's time field.
        let end_us = self.now_us().saturating_add(whole_us(by)).min(1 << 55);
        loop {
            let next_us = timers.iter().map(|timers| timers.run_due()).min().unwrap_or(NEVER);
            if self.now_us() >= end_us {
                return;
            }
            self.now_us.set(next_us.clamp(self.now_us(), end_us));
        }
    }
}

impl Clock for Manual {
    fn now_us(&self) -> u64 {
        self.now_us.get()
    }
}
