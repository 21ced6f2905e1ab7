//! Keeps the counters of virtual hosts and of the broker from falling.
//!
//! A sum over queues is not taken at one instant, so it can miss a queue that is being deleted. The
//! next sum has it again, but Prometheus would take the dip for a restart.

use std::sync::Mutex;

use ahash::AHashMap;

use super::counts::Counts;
use super::rates::Subject;
use crate::sync::lock;

/// The highest values that have been reported.
#[derive(Default)]
pub(super) struct RunningTotals {
    counts: Mutex<AHashMap<Subject, Counts>>,
    closed: Mutex<[u64; 2]>,
}

impl RunningTotals {
    /// Returns `counts` with each counter raised to the highest value that `subject` has had.
    pub(super) fn raise(&self, subject: Subject, mut counts: Counts) -> Counts {
        let mut all = lock(&self.counts);
        let highest = all.entry(subject).or_default();
        for (now, before) in counts.counters().iter_mut().zip(highest.counters()) {
            *now = (*now).max(*before);
        }
        *highest = counts;
        counts
    }

    /// The same for the numbers of closed connections and channels.
    pub(super) fn raise_closed(&self, seen: [u64; 2]) -> [u64; 2] {
        let mut closed = lock(&self.closed);
        *closed = [0, 1].map(|at| closed[at].max(seen[at]));
        *closed
    }

    /// Forgets the virtual hosts whose ids are not in `live`, which is sorted.
    pub(super) fn retain_vhosts(&self, live: &[u64]) {
        let is_gone =
            |subject: &Subject| matches!(subject, Subject::Vhost(id) if live.binary_search(id).is_err());
        lock(&self.counts).retain(|subject, _| !is_gone(subject));
    }
}
