//! The work of the store's thread, one pass at a time and on a made-up clock, for a simulation.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use super::interface::Health;
use super::worker::{Request, Shared, Worker};

/// Stands in for the thread of a [`Store::stepped`](super::Store::stepped).
pub struct Stepper {
    worker: Worker,
    inbox: Receiver<Request>,
    now: Instant,
}

impl Stepper {
    pub(super) fn new(
        shared: &Arc<Shared>,
        on_health: Box<dyn Fn(Health) + Send + Sync>,
        inbox: Receiver<Request>,
    ) -> Stepper {
        let now = Instant::now();
        Stepper { worker: Worker::new(Arc::clone(shared), on_health, now), inbox, now }
    }

    /// Lets time pass, and makes one pass. Returns whether there may be more to do at once.
    ///
    /// # Panics
    ///
    /// If the store was closed. That calls for [`finish`](Stepper::finish).
    pub fn step(&mut self, elapsed: Duration) -> bool {
        self.now += elapsed;
        let first = self.inbox.try_recv().ok();
        let had_work = first.is_some();
        assert!(self.worker.serve(first, &self.inbox, self.now), "a closed store was stepped");
        had_work || self.worker.has_housekeeping
    }

    /// Does all that is left, once the store has been closed or dropped.
    pub fn finish(self) {
        self.worker.run(self.inbox);
    }
}
