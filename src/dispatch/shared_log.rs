//! The seam between a queue and a log that takes the place of its backlog, as a stream's does.
//!
//! A backlog gives each message to one consumer. A shared log keeps it, and decides for each consumer what that one
//! gets next. The queue still runs the turn, the rings and the prefetch.

use std::any::Any;
use std::num::NonZeroU64;
use std::pin::Pin;

use super::account::Account;
use super::consumers::Consumers;
use super::deferred::Deferred;
use super::stats::Stats;
use super::subscriber::{ConsumerSpec, SubscriberId};
use crate::error::{Error, ErrorKind};
use crate::message::Message;
use crate::queue::{Arrival, Entry, Outcome, Rules, Step};

/// Copies of some of a log's messages, on their way.
pub type Peek = Pin<Box<dyn Future<Output = Result<Vec<Entry>, Error>> + Send>>;

/// A log that every consumer of a queue reads for itself. All of it runs in the queue's turn, and a
/// [`pump`](SharedLog::pump) follows every change.
pub trait SharedLog: Any + Send {
    /// Takes messages, and sets [`Step::needs_sync`] if their publisher is to wait for the store.
    fn append(&mut self, messages: &mut dyn Iterator<Item = Message>, arrival: Arrival, step: &mut Step);

    /// Why it would not take a consumer, as the end of a sentence about the queue.
    fn check(&self, spec: &ConsumerSpec) -> Result<(), (ErrorKind, String)>;

    /// A consumer has come.
    fn join(&mut self, id: SubscriberId, spec: &ConsumerSpec);

    /// A consumer was cancelled. It may still settle what it has.
    fn leave(&mut self, id: SubscriberId);

    /// The consumer at `index` may have room again.
    fn resume(&mut self, index: u32);

    /// A delivery has ended. The log hears of an ack only if the entry was tracked.
    fn settle(&mut self, id: SubscriberId, seq: u64, outcome: Outcome, step: &Step);

    /// Does all that is due, within the step's budget.
    fn pump(&mut self, outlets: &mut Outlets<'_>);

    /// Whether messages may be on their way to any consumer.
    fn is_busy(&self) -> bool;

    /// The same for the consumer at `index`.
    fn is_busy_for(&self, index: u32) -> bool;

    /// Whether it needs to hear how a [group](super::Group) ends.
    fn awaits(&self, group: NonZeroU64) -> bool;

    /// That group has failed, or its commit record is with the store.
    fn close_group(&mut self, group: NonZeroU64, has_committed: bool);

    /// Memory is short.
    fn evict(&mut self);

    /// The queue stops, and these are its last records.
    fn end(&mut self, step: &mut Step);

    /// How many messages it holds.
    fn count(&self) -> u64;

    /// Puts its own counts in `stats`, which has the consumers already.
    fn report(&self, stats: &mut Stats);

    /// Up to `limit` messages after the first `skip`.
    fn peek(&self, skip: u64, limit: usize) -> Peek;
}

/// What a log can reach of its queue while it pumps.
pub struct Outlets<'a> {
    /// The time and the budget, and the records so far.
    pub step: &'a mut Step,
    rules: &'a Rules,
    consumers: &'a mut Consumers,
    deferred: &'a mut Deferred,
}

impl<'a> Outlets<'a> {
    pub(super) fn new(
        step: &'a mut Step,
        rules: &'a Rules,
        consumers: &'a mut Consumers,
        deferred: &'a mut Deferred,
    ) -> Outlets<'a> {
        Outlets { step, rules, consumers, deferred }
    }

    /// The rules in force.
    pub fn rules(&self) -> &'a Rules {
        self.rules
    }

    /// Delivers `entry`, whose body has that size, to the consumer at `index`. Returns false if that has no
    /// room, and the log is then [resumed](SharedLog::resume) once it has.
    #[inline]
    pub fn deliver(&mut self, index: u32, body_bytes: u64, entry: impl FnOnce() -> Entry) -> bool {
        let Some(account): Option<&mut Account> = self.consumers.claim(index, body_bytes) else {
            return false;
        };
        account.deliver_timed(entry(), self.rules.consumer_timeout_ms, self.step);
        true
    }

    /// Has `call` made after the turn's release, and so once the store has the records of this hold.
    pub fn after_records(&mut self, call: impl FnOnce() + Send + 'static) {
        self.deferred.call(call);
    }
}
