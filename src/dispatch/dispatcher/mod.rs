//! Moves one queue's messages between its backlog and its consumers. Only the holder of the turn runs it.
//!
//! It touches no other queue, no store and no timer. What it decides for those it leaves in its [`Step`].

mod consuming;
mod reports;

use std::sync::Arc;

use futures_channel::oneshot;

use super::account::Account;
use super::consumers::{Consumers, Risk};
use super::deferred::Deferred;
use super::direct::DirectPath;
use super::fetches::{Fetches, Reply};
use super::outstanding::DELIVERY_BYTES;
use super::services::Services;
use super::shared_log::{Outlets, SharedLog};
use super::stats::Totals;
use super::subscriber::{End, SubscriberId};
use crate::error::Error;
use crate::message::Message;
use crate::queue::{Admission, Arrival, Backlog, Demand, Entry, Flag, Rules, Step, Storage, Tally};
use crate::sync::Gate;

/// After the consumers have changed, each publish pays for copying this many of them into the direct path's
/// snapshot, which is rebuilt once all are paid for. So adding consumers one by one takes linear time.
const CONSUMERS_PER_PUBLISH: u64 = 64;

pub(super) struct Dispatcher {
    backlog: Backlog,
    /// In a stream, what has the messages. The backlog then stays empty.
    log: Option<Box<dyn SharedLog>>,
    step: Step,
    consumers: Consumers,
    totals: Totals,
    /// The one answer to whether a message that needs no rule of its own may skip the queue's. Both the
    /// direct path and the turn's bulk moves rest on it. [`review`](Dispatcher::review) works it out.
    skips_rules: bool,
    /// Whether something has changed since messages were last handed out.
    is_dirty: bool,
    /// Whether a message that expires has come since the backlog was last empty.
    has_expiring: bool,
    has_ended: bool,
    /// Whether publishes are refused for good.
    is_sealed: bool,
    allows_fast_paths: bool,
    snapshot: SnapshotState,
    /// Whether direct publishers hold the count of sequence numbers.
    shares_sequence: bool,
    fetches: Fetches,
    /// Consumers that found their rings empty, and wait to hear whether a message is on its way.
    pollers: Vec<(SubscriberId, oneshot::Sender<()>)>,
}

/// What the direct path's snapshot of the consumers holds.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SnapshotState {
    Current,
    /// Nothing, as no consumer can be sent to directly.
    Empty,
    /// Something that is out of date since this many messages had been published.
    Stale(u64),
}

/// The positions, in a publisher's batch, of the messages that a queue did not take.
#[derive(Default)]
pub(super) struct Untaken {
    pub(super) refused: Vec<u32>,
    pub(super) duplicates: Vec<u32>,
}

impl Dispatcher {
    pub(super) fn new(id: u64, rules: Arc<Rules>, storage: Storage, services: &Services) -> Dispatcher {
        let mut step = Step::new(Arc::clone(&services.clock), Arc::clone(&services.sample_us), id);
        step.memory_limit = services.meter.limit();
        let mut dispatcher = Dispatcher {
            consumers: Consumers::new(&rules, &services.meter),
            backlog: Backlog::new(rules, storage, services.first_seq, &mut step),
            log: None,
            step,
            totals: Totals::default(),
            skips_rules: false,
            is_dirty: false,
            has_expiring: false,
            has_ended: false,
            is_sealed: false,
            allows_fast_paths: true,
            snapshot: SnapshotState::Empty,
            shares_sequence: false,
            fetches: Fetches::default(),
            pollers: Vec::new(),
        };
        dispatcher.review();
        dispatcher
    }

    #[inline(always)]
    pub(super) fn backlog(&self) -> &Backlog {
        &self.backlog
    }

    #[inline(always)]
    pub(super) fn step(&mut self) -> &mut Step {
        &mut self.step
    }

    pub(super) fn keep_log(&mut self, log: Box<dyn SharedLog>) {
        self.log = Some(log);
        self.review();
    }

    pub(super) fn log(&mut self) -> Option<(&mut dyn SharedLog, &mut Step)> {
        Some((self.log.as_deref_mut()?, &mut self.step))
    }

    /// How many messages are ready, or are kept in a stream.
    pub(super) fn ready_count(&self) -> u64 {
        self.log.as_ref().map_or(self.backlog.ready().count, |log| log.count())
    }

    /// For what changes the backlog without involving a consumer.
    pub(super) fn edit<R>(&mut self, edit: impl FnOnce(&mut Backlog, &mut Step, &mut Totals) -> R) -> R {
        edit(&mut self.backlog, &mut self.step, &mut self.totals)
    }

    /// Has the next [`pump`](Dispatcher::pump) look for something to hand out.
    #[inline]
    pub(super) fn mark_dirty(&mut self) {
        self.is_dirty = true;
    }

    pub(super) fn consumer_count(&self) -> u32 {
        self.consumers.count()
    }

    /// How many messages a delete would drop.
    pub(super) fn undelivered(&mut self) -> u64 {
        let overflow: u64 = self.consumers.iter().map(|account| account.overflow_count()).sum();
        self.ready_count() + self.backlog.delayed() + self.step.unforwarded.count + overflow
    }

    #[inline(always)]
    pub(super) fn memory_bytes(&self) -> u64 {
        let listed_bytes = self.step.tracked_out * DELIVERY_BYTES;
        self.backlog.resident_bytes()
            + self.consumers.heavy_bytes()
            + self.step.unforwarded.resident
            + listed_bytes
    }

    pub(super) fn set_rules(&mut self, rules: Arc<Rules>) {
        self.backlog.set_rules(rules, &mut self.step);
        self.review();
    }

    /// Stops or resumes all deliveries. Returns whether that is a change.
    pub(super) fn pause(&mut self, is_paused: bool) -> bool {
        let is_change = self.backlog.set_paused(is_paused, &mut self.step);
        self.review();
        is_change
    }

    #[cfg(feature = "internals")]
    pub(super) fn allow_fast_paths(&mut self, is_allowed: bool) {
        self.allows_fast_paths = is_allowed;
        self.review();
    }

    /// To be called whenever the rules or the consumers have changed.
    pub(super) fn review(&mut self) {
        self.skips_rules = self.allows_fast_paths
            && !self.is_sealed
            && self.log.is_none()
            && self.backlog.is_plain()
            && self.backlog.rules().consumer_timeout_ms.is_none()
            && self.consumers.are_plain();
        if !matches!(self.snapshot, SnapshotState::Stale(_)) {
            self.snapshot = SnapshotState::Stale(self.totals.published);
        }
    }

    /// Takes in messages in order, and hands each to a consumer or to the backlog.
    #[inline(always)]
    pub(super) fn publish(
        &mut self,
        mut messages: impl ExactSizeIterator<Item = (u32, Message)>,
        arrival: Arrival,
        direct: &DirectPath,
        deferred: &mut Deferred,
    ) -> Untaken {
        if self.shares_sequence {
            self.shares_sequence = false;
            self.backlog.set_next_number(direct.sequence().claim());
        }
        self.pump(deferred);
        self.totals.published += messages.len() as u64;
        self.totals.published_directly += if arrival.is_unrouted { messages.len() as u64 } else { 0 };
        self.step.needs_sync = false;
        let mut untaken = Untaken::default();
        if !self.skips_rules && self.log.is_some() {
            self.append(messages, arrival);
            return untaken;
        }
        while let Some((index, message)) = messages.next() {
            if !(self.skips_rules && self.backlog.intake().needs_no_rule(&message, arrival)) {
                self.admit(index, message, arrival, &mut untaken, deferred);
                continue;
            }
            let entry = self.backlog.number(message);
            self.deliver_or_enqueue(entry, self.backlog.is_clear());
            if messages.len() > 0
                && let Some((index, message)) = self.move_in_bulk(&mut messages, arrival)
            {
                self.admit(index, message, arrival, &mut untaken, deferred);
            }
        }
        if self.skips_rules {
            self.backlog.date_plain(&mut self.step);
        }
        untaken
    }

    /// Takes `message` and returns true if all that [`publish`](Dispatcher::publish) and a pump would do is to put it
    /// behind others that wait for room.
    #[inline(always)]
    pub(super) fn append_plain(&mut self, message: &mut Message, arrival: Arrival) -> bool {
        let is_appended = self.skips_rules
            && !(self.is_dirty
                || self.has_expiring
                || self.shares_sequence
                || self.backlog.is_clear()
                || self.consumers.any_ready())
            && self.backlog.intake().needs_no_rule(message, arrival)
            && self.backlog.append_plain(message, &mut self.step);
        self.totals.published += u64::from(is_appended);
        self.totals.published_directly += u64::from(is_appended && arrival.is_unrouted);
        is_appended
    }

    #[inline(never)]
    fn append(&mut self, messages: impl Iterator<Item = (u32, Message)>, arrival: Arrival) {
        if let Some(log) = &mut self.log {
            log.append(&mut messages.map(|(_, message)| message), arrival, &mut self.step);
        }
        self.is_dirty = true;
    }

    /// Sends messages the way that the one before them went, where there is no choice to make: to the end
    /// of the line, or to the only consumer with room. Stops at one that needs a rule, and returns it.
    #[inline(never)]
    fn move_in_bulk(
        &mut self,
        messages: &mut impl Iterator<Item = (u32, Message)>,
        arrival: Arrival,
    ) -> Option<(u32, Message)> {
        let mut ruled = None;
        if !self.backlog.is_clear() {
            self.backlog.enqueue_plain(messages, arrival, &mut ruled, &self.step);
        } else if let Some(account) = self.consumers.only_ready() {
            account.deliver_all(&mut self.backlog.number_plain(messages, arrival, &mut ruled), u64::MAX);
        }
        ruled
    }

    #[inline(never)]
    fn admit(
        &mut self,
        index: u32,
        message: Message,
        arrival: Arrival,
        untaken: &mut Untaken,
        deferred: &mut Deferred,
    ) {
        if self.is_sealed && !(arrival.is_forwarded || arrival.is_reserved) {
            self.step.drop_later(message);
            return untaken.refused.push(index);
        }
        self.count_unreceived();
        // Those ahead of a message that expires go to any consumer with credit now, so that it does not
        // wait behind them for nothing.
        if !self.has_expiring && !self.backlog.is_clear() && message.expiration().is_some() {
            self.has_expiring = true;
            self.pump_backlog(deferred);
        }
        let replaced = self.backlog.replaced();
        let admission = self.backlog.admit(message, arrival, &mut self.step);
        // What it has replaced may leave room, or free a key.
        self.is_dirty |= self.backlog.replaced() != replaced;
        match admission {
            Admission::Ready(entry) => self.accept(entry),
            Admission::Held => self.is_dirty = true,
            Admission::Duplicate => {
                self.totals.duplicates += 1;
                return untaken.duplicates.push(index);
            }
            Admission::Refused => untaken.refused.push(index),
        }
        if !self.backlog.is_plain() {
            self.step.budget = self.step.budget.saturating_add(u32::from(self.is_dirty));
            self.pump(deferred);
        }
    }

    /// Hands an entry that the rules have admitted to a consumer, or else to the backlog.
    fn accept(&mut self, entry: Entry) {
        let is_next = self.backlog.offer(&entry, &mut self.step);
        self.has_expiring |= entry.expires_us().is_some();
        self.deliver_or_enqueue(entry, is_next);
        self.has_expiring &= self.backlog.ready().count > 0;
    }

    /// `is_next` says whether the entry may pass by the line.
    #[inline(always)]
    fn deliver_or_enqueue(&mut self, entry: Entry, is_next: bool) {
        if is_next
            && let Some(account) =
                self.consumers.choose(entry.body_bytes(), risk(&self.backlog, self.has_expiring))
        {
            return deliver(account, entry, &mut self.backlog, &mut self.step, &mut self.totals);
        }
        self.backlog.enqueue(entry, &mut self.step);
        self.is_dirty = true;
    }

    /// Hands out all that can go, if anything has changed.
    #[inline(always)]
    pub(super) fn pump(&mut self, deferred: &mut Deferred) {
        if !std::mem::take(&mut self.is_dirty) {
            return;
        }
        if self.log.is_some() {
            self.pump_log(deferred);
        } else if !(self.backlog.is_idle() && self.fetches.is_empty()) {
            self.pump_backlog(deferred);
        }
    }

    #[inline(never)]
    fn pump_log(&mut self, deferred: &mut Deferred) {
        if let Some(log) = &mut self.log {
            log.pump(&mut Outlets::new(&mut self.step, self.backlog.rules(), &mut self.consumers, deferred));
        }
        self.is_dirty = self.step.budget == 0;
    }

    fn pump_backlog(&mut self, deferred: &mut Deferred) {
        if self.backlog.is_congested(&self.step) {
            return self.backlog.offer_for_eviction(&mut self.step);
        }
        self.backlog.wake(&mut self.step);
        loop {
            let Dispatcher { backlog, step, consumers, totals, fetches, .. } = self;
            let risk = risk(backlog, self.has_expiring);
            let demand = match consumers.count() {
                0 => Demand::None,
                _ if backlog.is_paused() => Demand::None,
                _ if consumers.any_ready() => Demand::Now,
                _ => Demand::Later,
            };
            backlog.trim(step);
            while fetches.is_empty()
                && let Some(body_bytes) = backlog.front(demand, step)
                && step.budget > 0
                && (backlog.is_plain() || (consumers.may_take(risk) && backlog.may_deliver(step)))
                && let Some(account) = consumers.choose(body_bytes, risk)
            {
                step.budget -= 1;
                deliver(account, backlog.take().expect("`front` has shown it"), backlog, step, totals);
                if self.skips_rules
                    && let Some(entries) = backlog.take_plain()
                {
                    step.budget -= consumers.deal(entries, step.budget);
                }
            }
            if let Some(entry) = backlog.next_due(step) {
                self.accept(entry);
            } else if fetches.is_empty() || !fetches.answer(backlog, step, totals, deferred) {
                break;
            }
        }
        self.is_dirty = self.step.budget == 0;
        self.has_expiring &= self.backlog.ready().count > 0;
    }

    /// Shows consumers what they were delivered. Returns whether the queue is *behind*: messages wait
    /// although a consumer may have room, as they are being read back or the hold's budget is spent.
    #[inline(always)]
    pub(super) fn commit(&mut self, deferred: &mut Deferred) -> bool {
        self.consumers.commit(deferred.wakeups(), &mut self.step);
        if self.log.is_some() {
            return self.serve_log_pollers(deferred);
        }
        let is_behind = !self.backlog.is_clear()
            && self.consumers.any_ready()
            && !self.backlog.is_congested(&self.step)
            && !self.backlog.is_throttled(&mut self.step);
        if !self.pollers.is_empty() {
            let served =
                self.pollers.extract_if(.., |(id, _)| !(is_behind && self.consumers.is_waiting(*id)));
            deferred.drop_later(Vec::from_iter(served));
        }
        is_behind
    }

    #[inline(never)]
    fn serve_log_pollers(&mut self, deferred: &mut Deferred) -> bool {
        let Some(log) = &self.log else { return false };
        if !self.pollers.is_empty() {
            let served = self.pollers.extract_if(.., |(id, _)| {
                !(log.is_busy_for(id.index) && self.consumers.get(*id).is_some_and(Account::is_drained))
            });
            deferred.drop_later(Vec::from_iter(served));
        }
        log.is_busy()
    }

    /// The gate to release the turn with. If that is open, all is ready for direct publishers.
    #[inline(always)]
    pub(super) fn gate(&mut self, direct: &DirectPath) -> Gate {
        if let SnapshotState::Stale(published) = self.snapshot {
            self.refresh_snapshot(self.totals.published - published, direct);
        }
        if self.snapshot == SnapshotState::Current && self.backlog.is_idle() && self.fetches.is_empty() {
            self.consumers.unreserve();
            if !std::mem::replace(&mut self.shares_sequence, true) {
                direct.sequence().share(self.backlog.next_number());
            }
            return Gate::Open;
        }
        if self.has_ended || self.is_sealed || self.backlog.rules().can_refuse() {
            Gate::Checked
        } else {
            Gate::Shut
        }
    }

    #[inline(never)]
    fn refresh_snapshot(&mut self, published_since: u64, direct: &DirectPath) {
        let may_open = self.skips_rules && !self.has_ended && self.consumers.count() > 0;
        if may_open && self.consumers.snapshot_cost() > (published_since + 1) * CONSUMERS_PER_PUBLISH {
            // An old snapshot would keep the rings of consumers that have gone.
            return direct.clear_consumers();
        }
        let consumers = may_open.then(|| self.consumers.snapshot(self.backlog.intake())).flatten();
        self.snapshot = if consumers.is_some() { SnapshotState::Current } else { SnapshotState::Empty };
        consumers.map_or_else(|| direct.clear_consumers(), |consumers| direct.set_consumers(consumers));
    }

    pub(super) fn fetch(&mut self, auto_ack: bool, reply: Reply) {
        self.fetches.push(auto_ack, reply);
    }

    /// Drops `poller` once the queue has sent the consumer `id` all that it can.
    pub(super) fn poll(&mut self, id: SubscriberId, poller: oneshot::Sender<()>) {
        self.pollers.push((id, poller));
    }

    /// Refuses all later publishes.
    pub(super) fn seal(&mut self) {
        self.is_sealed = true;
        self.shut_out_direct();
        self.review();
    }

    /// Has the direct publishers that passed the gate before it shut fall back to the turn. Until then, an empty queue
    /// may still get a message.
    pub(super) fn shut_out_direct(&mut self) {
        self.consumers.reserve_all();
    }

    pub(super) fn is_sealed(&self) -> bool {
        self.is_sealed
    }

    /// Whether no message is ready, delayed, promised room or unsettled. If a consumer holds one, it resumes the queue.
    pub(super) fn is_empty(&mut self) -> bool {
        self.ready_count() + self.backlog.delayed() == 0
            && !self.backlog.has_reservations()
            && self.fetches.are_settled()
            && self.consumers.iter().all(Account::holds_nothing)
    }

    pub(super) fn running_consumers(&mut self) -> Vec<SubscriberId> {
        self.consumers.iter().filter(|it| !it.is_cancelled()).map(|it| it.subscriber().id()).collect()
    }

    pub(super) fn has_room(&mut self, room: Tally) -> bool {
        self.count_unreceived();
        !self.is_sealed && self.backlog.has_room(room.count, room.body_bytes)
    }

    /// Promises room, if there is any.
    pub(super) fn reserve(&mut self, room: Tally) -> bool {
        let fits = self.has_room(room);
        if fits {
            self.backlog.reserve(room);
        }
        fits
    }

    /// A consumer in this process that never acks has no prefetch to stop it. So on a queue that can refuse,
    /// what it has yet to receive counts against the length limit.
    #[inline]
    fn count_unreceived(&mut self) {
        if self.backlog.rules().can_refuse() {
            self.backlog.set_unreceived(self.consumers.unreceived());
        }
    }

    /// Drops the backlog and ends every consumer. Their accounts stay until they have settled, as they owe
    /// their shared prefetch to other queues.
    pub(super) fn end(&mut self, error: &Error, deferred: &mut Deferred) {
        self.has_ended = true;
        if let Some(mut log) = self.log.take() {
            log.end(&mut self.step);
            deferred.drop_later(log);
        }
        let ids: Vec<SubscriberId> = self.consumers.iter().map(|account| account.subscriber().id()).collect();
        for id in ids {
            self.cancel(id, End::Queue(error.clone()), deferred);
        }
        let empty = Backlog::new(Arc::default(), Storage::Memory, 0, &mut self.step);
        deferred.drop_later(std::mem::replace(&mut self.backlog, empty));
        self.fetches.abandon(deferred);
        self.review();
    }
}

#[inline(always)]
fn risk(backlog: &Backlog, has_expiring: bool) -> Risk {
    match backlog.rules() {
        _ if has_expiring => Risk::Loss,
        _ if backlog.is_plain() => Risk::None,
        rules if rules.can_refuse() => Risk::Refusal,
        rules if rules.is_limited() => Risk::Loss,
        _ => Risk::None,
    }
}

/// Delivers an entry into room that was claimed for it.
#[inline(always)]
fn deliver(
    account: &mut Account,
    mut entry: Entry,
    backlog: &mut Backlog,
    step: &mut Step,
    totals: &mut Totals,
) {
    totals.redelivered += u64::from(entry.is(Flag::Redelivered));
    backlog.hand_out(&mut entry, step);
    account.deliver_timed(entry, backlog.rules().consumer_timeout_ms, step);
}
