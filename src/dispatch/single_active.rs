//! Which consumer is the active one, on a queue that gives all of its messages to one at a time.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::subscriber::Subscriber;

pub(super) struct SingleActive {
    active: Option<Rank>,
    standby: BTreeSet<Rank>,
    /// Whether a consumer of a higher priority takes over, as on RabbitMQ's quorum queues.
    is_preemptive: bool,
}

/// Sorts the highest priority first, and then the consumer that has waited longest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    priority: Reverse<i64>,
    order: u64,
    index: u32,
}

fn rank(consumer: &Subscriber) -> Rank {
    Rank { priority: Reverse(consumer.spec.priority), order: consumer.id().order, index: consumer.id().index }
}

impl SingleActive {
    pub(super) fn new(is_preemptive: bool) -> SingleActive {
        SingleActive { active: None, standby: BTreeSet::new(), is_preemptive }
    }

    pub(super) fn add(&mut self, consumer: &Subscriber) {
        self.standby.insert(rank(consumer));
    }

    pub(super) fn remove(&mut self, consumer: &Subscriber) {
        self.standby.remove(&rank(consumer));
        self.active.take_if(|active| *active == rank(consumer));
    }

    pub(super) fn active(&self) -> Option<u32> {
        self.active.map(|active| active.index)
    }

    /// The index of the active consumer, if it is to make way for one of a higher priority.
    pub(super) fn outranked(&self) -> Option<u32> {
        let best = self.standby.first().filter(|_| self.is_preemptive)?;
        self.active.filter(|active| best.priority < active.priority).map(|active| active.index)
    }

    /// Puts the active consumer on standby.
    pub(super) fn demote(&mut self) {
        self.standby.extend(self.active.take());
    }

    /// If no consumer is active, makes the best one so.
    pub(super) fn elect(&mut self) {
        self.active = self.active.or_else(|| self.standby.pop_first());
    }
}
