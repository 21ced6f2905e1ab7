//! The work of the store's thread, one pass at a time and on a made-up clock, for a simulation.

use std::time::{Duration, Instant};

use super::worker::Worker;

/// Stands in for the thread of a [`Store::stepped`](super::Store::stepped).
pub struct Stepper {
    worker: Worker,
    now: Instant,
}

impl Stepper {
    pub(super) fn new(worker: Worker) -> Stepper {
        Stepper { worker, now: Instant::now() }
    }

    /// Lets time pass, and makes one pass. Returns whether there may be more to do at once.
    ///
    /// # Panics
    ///
    /// If the store was closed. That calls for [`finish`](Stepper::finish).
    pub fn step(&mut self, elapsed: Duration) -> bool {
        self.now += elapsed;
        self.worker.step(self.now).expect("a closed store was stepped")
    }

    /// Like [`step`](Stepper::step), for a store that may have been closed. Then it does all that is left, and
    /// returns `None`.
    pub fn step_or_finish(mut self, elapsed: Duration) -> Option<Stepper> {
        self.now += elapsed;
        if self.worker.step(self.now).is_some() {
            return Some(self);
        }
        self.worker.close_after(|_| ());
        None
    }

    /// Does all that is left, once the store has been closed or dropped.
    pub fn finish(self) {
        self.worker.run();
    }
}
