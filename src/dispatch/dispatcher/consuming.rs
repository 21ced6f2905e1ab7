//! What consumers do to a dispatcher: join it, settle deliveries, time out and leave.

use std::sync::{Arc, Weak};

use super::Dispatcher;
use crate::dispatch::account::{Account, Subscribed};
use crate::dispatch::deferred::Deferred;
use crate::dispatch::subscriber::{ConsumerSpec, End, Subscriber, SubscriberId};
use crate::dispatch::window::Resume;
use crate::error::ErrorKind;
use crate::queue::{Cause, Entry, Flag, Outcome};
use crate::sync::Reader;

impl Dispatcher {
    pub(in crate::dispatch) fn subscribe(
        &mut self,
        spec: ConsumerSpec,
        queue: Weak<dyn Resume>,
    ) -> Result<Subscribed, (ErrorKind, String)> {
        self.log.as_ref().map_or(Ok(()), |log| log.check(&spec))?;
        let subscribed = self.consumers.add(spec, queue)?;
        if let Some(log) = &mut self.log {
            log.join(subscribed.subscriber.id(), &subscribed.subscriber.spec);
        }
        self.review();
        Ok(subscribed)
    }

    pub(in crate::dispatch) fn set_prefetch(
        &mut self,
        id: SubscriberId,
        prefetch: u32,
        deferred: &mut Deferred,
    ) {
        if let Some(account) = self.consumers.get(id) {
            account.set_prefetch(prefetch);
        }
        self.resume(id.index, deferred);
    }

    pub(in crate::dispatch) fn set_paused(
        &mut self,
        id: SubscriberId,
        is_paused: bool,
        deferred: &mut Deferred,
    ) {
        if let Some(account) = self.consumers.get(id) {
            account.set_paused(is_paused);
        }
        self.resume(id.index, deferred);
        self.review();
    }

    /// Looks again at the consumer at `index`, which may have room, or nothing left to wait for.
    #[inline]
    pub(in crate::dispatch) fn resume(&mut self, index: u32, deferred: &mut Deferred) {
        self.is_dirty = true;
        if let Some(log) = &mut self.log {
            log.resume(index);
        }
        if let Some(mut closed) = self.consumers.resume(index) {
            closed.add_to(&mut self.totals);
            deferred.drop_later(closed);
        }
    }

    pub(in crate::dispatch) fn weigh(&mut self, index: u32) {
        self.consumers.weigh(index);
    }

    /// Takes back deliveries of the consumer `holder`, or fetched ones, and their credit. What they free
    /// is handed out by the next pump, so a requeued message is in its place before any can overtake it.
    pub(in crate::dispatch) fn settle(
        &mut self,
        holder: Option<SubscriberId>,
        outcome: Outcome,
        entries: impl IntoIterator<Item = Entry>,
        deferred: &mut Deferred,
    ) {
        let (count, body_bytes) = self.take_back(holder, outcome, entries, deferred);
        let Some(id) = holder else { return self.fetches.settle(count, body_bytes) };
        if let Some(account) = self.consumers.get(id) {
            account.settle(count, body_bytes);
        }
        self.resume(id.index, deferred);
    }

    /// Returns how many of `entries` were still the holder's to settle, and their body bytes.
    fn take_back(
        &mut self,
        holder: Option<SubscriberId>,
        outcome: Outcome,
        entries: impl IntoIterator<Item = Entry>,
        deferred: &mut Deferred,
    ) -> (u64, u64) {
        let mut account = holder.and_then(|id| self.consumers.get(id));
        let (mut count, mut body_bytes, mut windowed) = (0, 0, 0);
        for entry in entries {
            let is_late =
                entry.is(Flag::Timed) && !account.as_mut().is_some_and(|it| it.ledger().remove(entry.seq));
            if !is_late {
                count += 1;
                body_bytes += entry.sent_body_bytes();
                windowed += u64::from(entry.is(Flag::Windowed));
                let outstanding = match &mut account {
                    Some(account) => account.tracked(),
                    None => self.fetches.outstanding.as_deref_mut().filter(|_| holder.is_none()),
                };
                if let Some(outstanding) = outstanding.filter(|_| entry.is(Flag::Tracked)) {
                    outstanding.remove(&entry, &mut self.step);
                }
            }
            if is_late || self.has_ended {
                self.step.drop_later(entry.message);
            } else if let Some((log, id)) = self.log.as_mut().zip(holder) {
                log.settle(id, entry.seq, outcome, &self.step);
            } else {
                self.backlog.settle(entry, outcome, &mut self.step);
            }
        }
        let needs_ack = holder.is_none() || account.as_ref().is_some_and(|account| account.needs_ack());
        self.totals.acked += if needs_ack && outcome == Outcome::Ack && !self.has_ended { count } else { 0 };
        if let Some(window) = account.and_then(|account| account.window()).filter(|_| windowed > 0) {
            let refund = window.refund(windowed);
            deferred.call(move || refund.resume());
        }
        self.is_dirty = true;
        (count, body_bytes)
    }

    /// Moves a running timeout to at least `time_ms` from now. Returns false if it has taken its delivery back.
    pub(in crate::dispatch) fn extend_timeout(&mut self, id: SubscriberId, seq: u64, time_ms: u64) -> bool {
        let deadline_us = self.step.after_ms(time_ms);
        self.consumers.get(id).is_some_and(|account| account.ledger().extend(seq, deadline_us))
    }

    /// Stops the timeouts of `entries`. Those that a timeout has taken back already stay marked as timed.
    pub(in crate::dispatch) fn stop_timeouts<'a>(
        &mut self,
        id: SubscriberId,
        entries: impl Iterator<Item = &'a mut Entry>,
    ) {
        let Some(account) = self.consumers.get(id) else { return };
        for entry in entries.filter(|entry| entry.is(Flag::Timed)) {
            entry.mark(Flag::Timed, !account.ledger().remove(entry.seq));
        }
    }

    /// Stops deliveries to a consumer, and puts back those that never reached its ring. Returns false if
    /// they had stopped already.
    pub(in crate::dispatch) fn cancel(
        &mut self,
        id: SubscriberId,
        end: End,
        deferred: &mut Deferred,
    ) -> bool {
        if !self.consumers.cancel(id, end, deferred.wakeups()) {
            return false;
        }
        if let Some(log) = &mut self.log {
            log.leave(id);
        }
        self.review();
        let overflow = self.consumers.get(id).map(Account::take_overflow).unwrap_or_default();
        self.take_back(Some(id), Outcome::Requeue(Cause::Unseen), overflow, deferred);
        self.resume(id.index, deferred);
        true
    }

    /// Puts back what is left in the ring of a cancelled consumer that has gone.
    pub(in crate::dispatch) fn detach(
        &mut self,
        id: SubscriberId,
        mut reader: Reader<Entry>,
        deferred: &mut Deferred,
    ) {
        self.consumers.get(id).map(Account::detach);
        let unseen = std::iter::from_fn(|| reader.pop().map(|(entry, _)| entry));
        self.settle(Some(id), Outcome::Requeue(Cause::Unseen), unseen, deferred);
        deferred.drop_later(reader);
    }

    /// The consumers that have held a delivery past its deadline. `step` asks for a tick at the next one.
    pub(in crate::dispatch) fn overdue(&mut self) -> Vec<Arc<Subscriber>> {
        let mut is_late = |account: &mut Account| {
            account.ledger().deadline_us().is_some_and(|at_us| self.step.has_come(at_us))
        };
        self.consumers
            .iter()
            .filter_map(|account| is_late(account).then(|| Arc::clone(account.subscriber())))
            .collect()
    }

    /// Takes back all that a consumer which has timed out holds.
    pub(in crate::dispatch) fn reclaim(&mut self, consumer: &Subscriber, deferred: &mut Deferred) {
        let Some(account) = self.consumers.get(consumer.id()) else { return };
        let taken = account.taken();
        let (mut failed, received) = account.ledger().deliveries(taken);
        // Only what the consumer has received can have failed. A client's socket receives ahead of its
        // application, so there that is known only of the oldest.
        let blameless = failed.split_off(if consumer.is_remote() { received.min(1) } else { received });
        // Those that are past a delivery limit are dead-lettered in the queue's order.
        failed.sort_unstable_by_key(|entry| entry.seq);
        self.settle(Some(consumer.id()), Outcome::Requeue(Cause::Failure), failed, deferred);
        self.settle(Some(consumer.id()), Outcome::Requeue(Cause::Stop), blameless, deferred);
    }
}
