//! Copies of one consumer's deliveries that have a timeout running, so that the queue can take them back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::queue::{Entry, Flag};
use crate::sync::{Gauge, Meter};

/// What a delivery takes in the two trees, whose nodes are half full when they are filled in order.
const TIMED_BYTES: u64 = 200;

pub(super) struct Ledger {
    by_seq: BTreeMap<u64, Timed>,
    /// Each deadline with its sequence number.
    deadlines: BTreeSet<(u64, u64)>,
    memory_bytes: u64,
    gauge: Gauge,
}

struct Timed {
    entry: Entry,
    deadline_us: u64,
    /// How many deliveries the consumer was sent before this one.
    position: u64,
}

impl Timed {
    /// A copy with its body shares the message of the delivery, which its holder counts.
    fn memory_bytes(&self) -> u64 {
        TIMED_BYTES + if self.entry.is(Flag::Bodiless) { self.entry.message.weight() as u64 } else { 0 }
    }
}

impl Ledger {
    pub(super) fn new(meter: &Arc<Meter>) -> Ledger {
        let (by_seq, deadlines) = Default::default();
        Ledger { by_seq, deadlines, memory_bytes: 0, gauge: Gauge::new(meter) }
    }

    /// Marks `entry` as timed, and keeps a copy until it is settled. If `is_memory_short`, the copy leaves its body to
    /// the store.
    pub(super) fn add(&mut self, entry: &mut Entry, deadline_us: u64, position: u64, is_memory_short: bool) {
        entry.mark(Flag::Tracked, true);
        let mut timed = Timed { entry: entry.clone(), deadline_us, position };
        if is_memory_short {
            timed.entry.shed_body();
        }
        entry.mark(Flag::Timed, true);
        timed.entry.mark(Flag::Timed, true);
        self.set_memory(self.memory_bytes + timed.memory_bytes());
        self.by_seq.insert(entry.seq, timed);
        self.deadlines.insert((deadline_us, entry.seq));
    }

    /// Stops a delivery's timeout. Returns false if the timeout has taken the delivery back already.
    pub(super) fn remove(&mut self, seq: u64) -> bool {
        let Some(timed) = self.by_seq.remove(&seq) else { return false };
        self.set_memory(self.memory_bytes - timed.memory_bytes());
        self.deadlines.remove(&(timed.deadline_us, seq))
    }

    fn set_memory(&mut self, bytes: u64) {
        self.memory_bytes = bytes;
        self.gauge.set(bytes);
    }

    /// Moves a delivery's deadline to `deadline_us`, if that is later. Returns false as `remove` does.
    pub(super) fn extend(&mut self, seq: u64, deadline_us: u64) -> bool {
        let Some(timed) = self.by_seq.get_mut(&seq) else { return false };
        self.deadlines.remove(&(timed.deadline_us, seq));
        timed.deadline_us = timed.deadline_us.max(deadline_us);
        self.deadlines.insert((timed.deadline_us, seq))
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
