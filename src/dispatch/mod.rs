//! Runs one queue: its turn, its consumers, and the effects of what its backlog decides.
//!
//! Everything that changes a [`Queue`] happens in its turn, in one order. A caller that wins the turn
//! does its work at once and then a bounded amount of others'. One that does not leaves a command.

mod bitmap;
mod consumers;
mod deliver;
mod effects;
mod forward;
mod group;
mod link;
mod membership;
mod pending;
mod publish;
mod questions;
mod recover;
mod run;
mod services;
mod slot;
mod stats;
mod subscription;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Weak};

use rpds::RedBlackTreeMapSync;

pub use deliver::Got;
pub use group::Group;
pub use link::{ConsumerSpec, End, Link, SharedWindow};
pub use pending::PendingSettlement;
pub use publish::Reservation;
pub use questions::{Answer, Depth, all_applied};
pub use recover::Recovering;
use run::{Command, Core};
pub use services::{Host, Services, Targets};
pub use stats::{ConsumerState, ConsumerStats, Stats, Totals};
pub use subscription::{Acks, Departure, Handle, Subscription};

use crate::error::Error;
use crate::queue::{Rules, Storage};
use crate::sync::{Counter, Latch, Snapshot, Turn};

/// One incarnation of a queue. Two are equal only if they are the same.
pub struct Queue {
    turn: Turn<Core, Command>,
    /// Never used for anything else, also after a restart. The queue's scope in the store.
    pub id: u64,
    /// Its name in its virtual host.
    pub name: Arc<str>,
    /// What the store does for it.
    pub storage: Storage,
    services: Arc<Services>,
    host: Weak<dyn Host>,
    /// Why it takes no more commands.
    ended: Latch<Error>,
    final_totals: Latch<Box<Totals>>,
    rules: Snapshot<Arc<Rules>>,
    /// Repeats `Rules::can_refuse`, which every publish from the library asks.
    can_refuse: Counter,
    /// The consumers, in order of subscription. Only the turn writes it.
    roster: Snapshot<RedBlackTreeMapSync<u64, Arc<Link>>>,
    /// The weight of the messages that wait in the inbox.
    inbox_bytes: Counter,
    /// Whether messages waited at the last release although a consumer had room: they were being read back.
    is_behind: Counter,
}

impl Queue {
    /// An empty queue. A durable one needs its scope created in the store before its first message.
    pub fn new(
        id: u64,
        name: Arc<str>,
        durable: bool,
        rules: Rules,
        services: &Arc<Services>,
        host: Weak<dyn Host>,
    ) -> Arc<Queue> {
        let storage: Storage = match services.store {
            None => Storage::Memory,
            Some(_) if durable => Storage::Durable,
            Some(_) => Storage::Paged,
        };
        let rules: Arc<Rules> = Arc::new(rules);
        Arc::new(Queue {
            turn: Turn::new(Core::new(id, Arc::clone(&rules), storage, services)),
            id,
            name,
            storage,
            services: Arc::clone(services),
            host,
            ended: Latch::default(),
            final_totals: Latch::default(),
            can_refuse: Counter::new(rules.can_refuse().into()),
            rules: Snapshot::new(rules),
            roster: Snapshot::default(),
            inbox_bytes: Counter::default(),
            is_behind: Counter::default(),
        })
    }

    /// Why the queue has stopped, if it has: it was deleted, the engine closed, or it failed.
    #[inline]
    pub fn ended(&self) -> Option<&Error> {
        self.ended.get()
    }

    /// All that the queue did, once it has stopped.
    pub fn final_totals(&self) -> Option<Totals> {
        self.final_totals.get().map(|totals| **totals)
    }

    /// The rules in force.
    pub fn rules(&self) -> Arc<Rules> {
        Arc::clone(&**self.rules.load())
    }

    /// Whether a publisher has to wait for this queue's verdict.
    #[inline]
    pub fn can_refuse(&self) -> bool {
        self.can_refuse.get() != 0
    }

    /// The consumers, in order of subscription.
    pub fn consumers(&self) -> Vec<Arc<Link>> {
        self.roster.load().values().cloned().collect()
    }
}

/// As errors name it: `queue 'jobs' in vhost '/'`.
impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "queue '{}'", self.name)?;
        self.host.upgrade().map_or(Ok(()), |host| write!(f, " in vhost '{}'", host.name()))
    }
}

impl PartialEq for Queue {
    fn eq(&self, other: &Queue) -> bool {
        self.id == other.id
    }
}

impl Eq for Queue {}

/// By age. What is done to several queues is done in this order, so that a simulation can be replayed.
impl Ord for Queue {
    fn cmp(&self, other: &Queue) -> Ordering {
        self.id.cmp(&other.id)
    }
}

impl PartialOrd for Queue {
    fn partial_cmp(&self, other: &Queue) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Queue {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}
