//! Messages that leave a queue for others: dead letters, and what a delaying exchange held.
//!
//! They usually go on in the hold in which they leave. But one message may make thousands of copies, and nobody
//! who could be held back publishes them. So they wait here, in order, while
//!
//! 1. the next queues and the store have yet to take the last `ROUND_COPIES` copies,
//! 2. memory is overdrawn and passing them on would add to it, or their records would pile up for a full disk, or
//! 3. the store is asked for a body that was shed while its message was out.
//!
//! A queue with a store hands out nothing more while many wait, so a backlog on disk stays there.

use std::collections::{BTreeMap, VecDeque};
use std::task::Waker;

use smallvec::SmallVec;

use super::deferred::Deferred;
use super::group::Participant;
use super::services::Services;
use super::stats::Totals;
use crate::message::Message;
use crate::queue::{Backlog, Entry, Flag, Load, Outbound, Reason, Rules, Step, Tally};
use crate::store::{Op, Page};
use crate::sync::{Receipt, Share};

/// How often, at most, the log says that one queue's messages reach no other.
const WARNING_INTERVAL_MS: u64 = 60_000;
/// About how many further copies are made before the queues and the store have to catch up.
const ROUND_COPIES: usize = 16_384;
/// The most messages that one hold passes on.
pub(super) const MAX_FORWARDED: usize = 8192;
/// How often messages that wait for memory look again.
const MEMORY_POLL_MS: u64 = 100;
/// How many shed bodies are read back together, and about how many bytes.
const LOAD_ENTRIES: usize = 256;
const LOAD_BYTES: u64 = 1 << 20;

/// A batch of messages for one queue, each with its position in its publisher's batch.
pub(super) type Messages = SmallVec<[(u32, Message); 1]>;

#[derive(Default)]
pub(super) struct Forwarder {
    waiting: VecDeque<Batch>,
    /// Whether some batch may have a call to make.
    has_calls: bool,
    /// The copies of this round, beyond one for each message.
    copies: usize,
    /// Completes once those are in their queues, and then once more when the store has them.
    round: Receipt,
    awaits_store: bool,
    /// Whether the last message went to several queues.
    is_wide: bool,
    /// When the next message may go on although memory is overdrawn.
    next_trickle_us: u64,
    /// The sequence numbers of the bodies that the store was asked for.
    asked: Vec<u64>,
    /// When the log may next say that a message from this queue reached no other.
    next_warning_us: u64,
}

/// Messages that left in one step, and so share a group if they need one.
pub(super) struct Batch {
    /// Never empty while the batch waits.
    outbound: VecDeque<Outbound>,
    pub(super) participant: Option<Participant>,
    /// Whether the group is that of a command, which takes in all that follows from it.
    pub(super) is_in_command: bool,
    /// What is to be done once the batch has gone.
    then: Vec<Box<dyn FnOnce() + Send>>,
    /// The same, but not done early for a lack of memory.
    at_last: Option<Box<dyn FnOnce() + Send>>,
}

/// Where the messages go, by their next queue `Q`.
pub(super) struct Forwarded<Q> {
    pub(super) by_queue: BTreeMap<Q, Messages>,
    /// What each of those queues is to get a part of, if the round has to wait for them.
    pub(super) share: Option<Share>,
    pub(super) warning: Option<Warning>,
}

/// A line for the log, about a message that reached no queue.
pub(super) struct Warning {
    exchange: String,
    is_delayed: bool,
    waits: bool,
    dropped: u64,
}

/// Whether `entry` is on disk and would be there after a restart, so that only a group can move it safely.
pub(super) fn is_durable(entry: &Entry, backlog: &Backlog) -> bool {
    entry.is(Flag::Stored) && backlog.outlives_restart(&entry.message)
}

impl Forwarder {
    /// Takes the step's outbound messages. The durable ones are removed as part of `participant`'s group.
    pub(super) fn add(&mut self, step: &mut Step, participant: Option<Participant>, is_in_command: bool) {
        let outbound = VecDeque::from(std::mem::take(&mut step.outbound));
        outbound.iter().for_each(|outbound| step.unforwarded += Tally::of(&outbound.entry));
        self.waiting.push_back(Batch {
            outbound,
            participant,
            is_in_command,
            then: Vec::new(),
            at_last: None,
        });
    }

    /// Whether messages wait, and will go on by themselves.
    pub(super) fn is_busy(&self, services: &Services) -> bool {
        !self.waiting.is_empty() && !self.is_overdrawn(services)
    }

    /// For a forwarder that [is busy](Forwarder::is_busy): has `call` made once the messages that wait now have gone
    /// on, or wait for memory.
    pub(super) fn then(&mut self, call: impl FnOnce() + Send + 'static) {
        self.has_calls = true;
        self.waiting.back_mut().expect("it is busy").then.push(Box::new(call));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// For a forwarder that is not empty: has `call` made once the messages that wait now have gone on, however long
    /// that takes. It takes the place of the last such call, if no message has come since.
    pub(super) fn at_last(&mut self, call: impl FnOnce() + Send + 'static) {
        self.waiting.back_mut().expect("it is not empty").at_last = Some(Box::new(call));
    }

    fn is_overdrawn(&self, services: &Services) -> bool {
        services.meter.is_overdrawn() && (self.is_wide || services.is_store_behind())
    }

    /// A full disk does not hold back the messages that a delete waits for, as that would drop them.
    fn lacks_memory(&self, services: &Services) -> bool {
        (services.is_store_stuck() && !self.has_calls) || self.is_overdrawn(services)
    }

    /// Has later messages wait until the next queues have taken those that were just `forwarded`.
    pub(super) fn end_round<Q>(&mut self, forwarded: &mut Forwarded<Q>) {
        self.copies = ROUND_COPIES;
        forwarded.share.get_or_insert_with(|| self.round.share());
    }

    /// Takes the oldest batch, if its first message can go on now. It is for [`forward`](Forwarder::forward) and then
    /// [`put_back`](Forwarder::put_back). Otherwise `step`, or the waker, sees to it that the queue runs again.
    pub(super) fn take_next(
        &mut self,
        services: &Services,
        (step, deferred): (&mut Step, &mut Deferred),
        waker: impl Fn() -> Waker,
    ) -> Option<Batch> {
        let is_bodiless = self.waiting.front()?.outbound[0].entry.is(Flag::Bodiless);
        // The messages that wait may themselves be what overdraws the memory, and their copies can go to disk.
        if self.lacks_memory(services) && services.store.is_some() && step.now_us() >= self.next_trickle_us {
            (self.is_wide, self.next_trickle_us) = (false, step.after_ms(MEMORY_POLL_MS));
        }
        if self.lacks_memory(services) {
            step.wake_us = step.wake_us.min(step.after_ms(MEMORY_POLL_MS));
            if std::mem::take(&mut self.has_calls) {
                self.waiting
                    .iter_mut()
                    .flat_map(|batch| batch.then.drain(..))
                    .for_each(|call| deferred.call(call));
            }
            return None;
        }
        while self.copies >= ROUND_COPIES {
            if self.round.poll(&waker()).is_pending() {
                return None;
            }
            if !std::mem::take(&mut self.awaits_store) && services.has_unwritten_burst() {
                (self.round, self.awaits_store) = (services.record(vec![Op::Barrier]), true);
            } else {
                self.copies = 0;
            }
        }
        if is_bodiless {
            self.ask_for_bodies(step);
            return None;
        }
        self.waiting.pop_front()
    }

    /// Keeps what is left of `batch`, or ends it.
    pub(super) fn put_back(&mut self, batch: Batch, deferred: &mut Deferred) {
        if batch.outbound.is_empty() {
            batch.end(true, deferred)
        } else {
            self.waiting.push_front(batch)
        }
        self.has_calls = self.has_calls && self.waiting.iter().any(|batch| !batch.then.is_empty());
    }

    fn first_bodiless(waiting: &mut VecDeque<Batch>) -> impl Iterator<Item = &mut Entry> {
        let first = waiting.iter_mut().flat_map(|batch| &mut batch.outbound).take(LOAD_ENTRIES);
        first.map(|outbound| &mut outbound.entry).filter(|entry| entry.is(Flag::Bodiless))
    }

    fn ask_for_bodies(&mut self, step: &mut Step) {
        if !self.asked.is_empty() {
            return;
        }
        let mut body_bytes = 0;
        for entry in Forwarder::first_bodiless(&mut self.waiting) {
            step.load(entry.seq);
            self.asked.push(entry.seq);
            body_bytes += entry.sent_body_bytes();
            if body_bytes > LOAD_BYTES {
                break;
            }
        }
    }

    /// Takes the bodies that it has asked for from `page`. Returns false if the store lacks one.
    pub(super) fn restore_bodies(&mut self, load: Load, page: &Page, step: &mut Step) -> bool {
        let is_loaded = |seq: &u64| !load.is_range && (load.first..=load.last).contains(seq);
        let answered: Vec<u64> = self.asked.extract_if(.., |seq| is_loaded(seq)).collect();
        for entry in
            Forwarder::first_bodiless(&mut self.waiting).filter(|entry| answered.contains(&entry.seq))
        {
            let Ok(at) = page.entries.binary_search_by_key(&entry.seq, |stored| stored.seq) else {
                return false;
            };
            step.unforwarded -= Tally::of(entry);
            entry.restore_body(&page.entries[at].message);
            step.unforwarded += Tally::of(entry);
        }
        true
    }

    /// Gives up all that waits, as the queue ends. Unless it `is_deleted`, their groups fail, so that the durable
    /// ones are in the queue again after a restart.
    pub(super) fn abandon(&mut self, is_deleted: bool, step: &mut Step, deferred: &mut Deferred) {
        step.unforwarded = Tally::default();
        self.waiting.drain(..).for_each(|batch| batch.end(is_deleted, deferred));
    }

    /// Routes messages of `batch` and removes their records, until one has to wait or `allowance` is used up.
    /// `route` finds a message's next queues, and returns it as they are to get it.
    pub(super) fn forward<Q: Ord>(
        &mut self,
        (backlog, step, totals): (&mut Backlog, &mut Step, &mut Totals),
        (scope, services): (u64, &Services),
        (batch, allowance): (&mut Batch, &mut usize),
        route: impl Fn(&Rules, &Outbound, &mut SmallVec<[Q; 4]>) -> Message,
    ) -> Forwarded<Q> {
        let mut forwarded: Forwarded<Q> = Forwarded { by_queue: BTreeMap::new(), share: None, warning: None };
        let (mut targets, mut has_unrouted, participant) =
            (SmallVec::new(), false, batch.participant.as_ref());
        while *allowance > 0
            && self.copies < ROUND_COPIES
            && !self.lacks_memory(services)
            && let Some(mut outbound) =
                batch.outbound.pop_front_if(|outbound| !outbound.entry.is(Flag::Bodiless))
        {
            *allowance -= 1;
            step.unforwarded -= Tally::of(&outbound.entry);
            let message =
                route(backlog.rules(), &outbound, &mut targets).shared_by(targets.len(), &services.meter);
            self.is_wide = targets.len() > 1;
            if self.is_wide {
                self.copies += targets.len() - 1;
                forwarded.share.get_or_insert_with(|| self.round.share());
            }
            let mut erasures: Vec<Op> = std::mem::take(&mut outbound.erasures);
            if targets.is_empty() {
                has_unrouted = true;
                if let Err(outbound) = backlog.keep_unrouted(outbound, step) {
                    totals.unroutable += 1;
                    step.discard(outbound.entry);
                }
            } else {
                totals.dead_lettered += u64::from(outbound.reason != Reason::Due);
                match participant.filter(|_| is_durable(&outbound.entry, backlog)) {
                    // A durable record goes only with the group's commit, once the next queues have theirs.
                    Some(participant) => {
                        participant.hold_back(Op::Remove {
                            scope,
                            first: outbound.entry.seq,
                            last: outbound.entry.seq,
                        });
                        erasures.drain(..).for_each(|op| participant.hold_back(op));
                        step.drop_later(outbound.entry.message);
                    }
                    None => step.discard(outbound.entry),
                }
            }
            step.ops.append(&mut erasures);
            for target in targets.drain(..) {
                forwarded.by_queue.entry(target).or_default().push((0, message.clone()));
            }
            step.drop_later(message);
        }
        if has_unrouted && step.now_us() >= self.next_warning_us {
            self.next_warning_us = step.after_ms(WARNING_INTERVAL_MS);
            let rules = backlog.rules();
            forwarded.warning = Some(Warning {
                exchange: rules.dead_letter_exchange.clone().unwrap_or_default(),
                is_delayed: rules.forwards,
                waits: rules.at_least_once,
                dropped: totals.unroutable,
            });
        }
        forwarded
    }
}

impl Batch {
    fn end(self, is_done: bool, deferred: &mut Deferred) {
        let Batch { outbound, participant, then, at_last, .. } = self;
        if participant.is_some() || !outbound.is_empty() {
            // By the time that the participant is done, the records of this hold are with the store.
            deferred.call(move || drop((outbound, participant.filter(|_| is_done).map(Participant::done))));
        }
        then.into_iter().chain(at_last).for_each(|call| deferred.call(call));
    }
}

impl Warning {
    /// `name` is that of the queue, or of the delaying exchange. Not to be called in a turn.
    pub(super) fn log(self, vhost: &str, name: &str) {
        let Warning { exchange, dropped, .. } = self;
        if self.is_delayed {
            tracing::warn!(?vhost, exchange = ?name, dropped, "a delayed message reached no queue, and was dropped");
        } else if self.waits {
            tracing::warn!(?vhost, queue = ?name, ?exchange, "a dead letter reached no queue, and waits for one");
        } else {
            tracing::warn!(?vhost, queue = ?name, ?exchange, dropped, "a dead letter reached no queue, and was dropped");
        }
    }
}
