//! Copies of one consumer's deliveries that have a timeout running, so that the queue can take them back.

use std::collections::{BTreeMap, BTreeSet};

use crate::queue::{Entry, Flag};

#[derive(Default)]
pub(super) struct Ledger {
    by_seq: BTreeMap<u64, Timed>,
    /// Each deadline with its sequence number.
    deadlines: BTreeSet<(u64, u64)>,
}

struct Timed {
    entry: Entry,
    deadline_us: u64,
    /// How many deliveries the consumer was sent before this one.
    position: u64,
}

impl Ledger {
    /// Marks `entry` as timed, and keeps a copy until it is settled. If `is_memory_short`, the copy leaves its body to
    /// the store.
    pub(super) fn add(&mut self, entry: &mut Entry, deadline_us: u64, position: u64, is_memory_short: bool) {
        entry.mark(Flag::Tracked, true);
        let mut copy = entry.clone();
        if is_memory_short {
            copy.shed_body();
        }
        [entry, &mut copy].into_iter().for_each(|entry| entry.mark(Flag::Timed, true));
        let seq = copy.seq;
        self.by_seq.insert(seq, Timed { entry: copy, deadline_us, position });
        self.deadlines.insert((deadline_us, seq));
    }

    /// Stops a delivery's timeout. Returns false if the timeout has taken the delivery back already.
    pub(super) fn remove(&mut self, seq: u64) -> bool {
        self.by_seq.remove(&seq).is_some_and(|timed| self.deadlines.remove(&(timed.deadline_us, seq)))
    }

    /// The earliest deadline.
    pub(super) fn deadline_us(&self) -> Option<u64> {
        self.deadlines.first().map(|(deadline_us, _)| *deadline_us)
    }

    /// Copies of the deliveries, in the order in which they were sent, and how many of them are among the
    /// first `taken` that the consumer was sent.
    pub(super) fn deliveries(&self, taken: u64) -> (Vec<Entry>, usize) {
        let mut all: Vec<&Timed> = self.by_seq.values().collect();
        all.sort_unstable_by_key(|timed| timed.position);
        let received = all.partition_point(|timed| timed.position < taken);
        (all.into_iter().map(|timed| timed.entry.clone()).collect(), received)
    }
}
