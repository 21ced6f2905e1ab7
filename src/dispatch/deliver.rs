//! Messages out of a queue, to consumers and fetches, and their way back when they are settled.

use std::sync::Arc;

use futures_channel::oneshot;
use smallvec::SmallVec;

use super::Queue;
use super::effects::Deed;
use super::group::Member;
use super::link::{Place, resume_all};
use super::run::{Core, Run};
use super::slot::Slot;
use super::stats::Totals;
use super::subscription::Handle;
use crate::error::Error;
use crate::message::Message;
use crate::queue::{Backlog, Cause, Entry, Flag, Outcome, Step};

/// A fetch that waits for its answer.
pub(super) struct Get {
    pub(super) auto_ack: bool,
    pub(super) reply: oneshot::Sender<Result<Option<Got>, Error>>,
}

/// A fetched message. Dropped unopened, it goes back as if it had never left.
pub struct Got {
    queue: Arc<Queue>,
    entry: Option<Entry>,
    /// How many messages were ready after this one.
    pub remaining: u64,
}

/// Deliveries of one consumer that end the same way.
pub(super) struct Settlement {
    /// `None` for fetched messages.
    pub(super) holder: Option<Place>,
    pub(super) outcome: Outcome,
    pub(super) entries: SmallVec<[Entry; 1]>,
    pub(super) member: Option<Member>,
}

impl Totals {
    #[inline(always)]
    pub(super) fn count_deliveries(&mut self, auto_ack: bool, count: u64) {
        *(if auto_ack { &mut self.delivered_auto_ack } else { &mut self.delivered }) += count;
    }
}

impl Got {
    /// The message, and what it must be settled through.
    pub fn open(mut self) -> (Entry, Handle) {
        (self.entry.take().expect("only `open` takes the entry"), Handle::for_fetches(&self.queue))
    }
}

impl Drop for Got {
    fn drop(&mut self) {
        if let Some(entry) = self.entry.take() {
            Handle::for_fetches(&self.queue).settle([entry], Outcome::Requeue(Cause::Unseen), None);
        }
    }
}

/// Puts an entry in room that was claimed for it.
#[inline(always)]
fn push(
    slot: &mut Slot,
    entry: Entry,
    backlog: &Backlog,
    step: &mut Step,
    totals: &mut Totals,
    touched: &mut SmallVec<[u32; 4]>,
) {
    totals.count_deliveries(slot.link.spec.auto_ack, 1);
    totals.redelivered += u64::from(entry.is(Flag::Redelivered));
    if !std::mem::replace(&mut slot.touched, true) {
        touched.push(slot.link.place.slot);
    }
    let timeout_ms: Option<u64> = slot.link.spec.timeout_ms.or(backlog.rules().consumer_timeout_ms);
    if timeout_ms.is_none() && backlog.is_untracked(&entry) && !slot.windowed {
        slot.push(entry);
    } else {
        push_marked(slot, entry, timeout_ms, backlog, step);
    }
}

#[inline(never)]
fn push_marked(
    slot: &mut Slot,
    mut entry: Entry,
    timeout_ms: Option<u64>,
    backlog: &Backlog,
    step: &mut Step,
) {
    backlog.hand_out(&mut entry);
    entry.mark(Flag::Windowed, slot.windowed);
    if let Some(timeout_ms) = timeout_ms.filter(|_| !slot.link.spec.auto_ack) {
        let deadline_us: u64 = step.after_ms(timeout_ms);
        step.wake_us = step.wake_us.min(deadline_us);
        slot.ledger.add(&mut entry, deadline_us, slot.delivered);
    }
    slot.push(entry);
}

impl Run<'_> {
    /// To be called before `message` is admitted. If it expires, those ahead of it go to any consumer with
    /// credit now, so that it does not wait behind them for nothing.
    pub(super) fn make_way_for(&mut self, message: &Message) {
        if !self.core.has_expiring && !self.core.backlog.is_clear() && message.expiration().is_some() {
            self.core.has_expiring = true;
            self.pump_backlog();
        }
    }

    /// Hands an entry just admitted to a consumer, or else to the backlog.
    pub(super) fn accept(&mut self, entry: Entry) {
        let is_next: bool = self.core.backlog.offer(&entry);
        self.core.has_expiring |= entry.expires_us().is_some();
        self.place(entry, is_next);
    }

    /// `is_next` says whether the entry may pass by the line.
    #[inline(always)]
    pub(super) fn place(&mut self, entry: Entry, is_next: bool) {
        let Core { backlog, step, consumers, totals, touched, stirred, has_expiring, .. } = &mut *self.core;
        let is_at_risk = *has_expiring || backlog.rules().is_limited();
        if is_next && let Some(slot) = consumers.choose(entry.body_bytes(), is_at_risk, self.queue) {
            return push(slot, entry, backlog, step, totals, touched);
        }
        backlog.enqueue(entry, step);
        *stirred = true;
    }

    /// Hands out all that can go, if anything has changed.
    #[inline(always)]
    pub(super) fn pump(&mut self) {
        if std::mem::take(&mut self.core.stirred)
            && !(self.core.backlog.is_idle() && self.core.gets.is_empty())
        {
            self.pump_backlog();
        }
    }

    fn pump_backlog(&mut self) {
        self.core.backlog.wake(&mut self.core.step);
        loop {
            let Core { backlog, step, consumers, totals, touched, gets, has_expiring, .. } = &mut *self.core;
            let is_at_risk = *has_expiring || backlog.rules().is_limited();
            backlog.trim(step);
            while gets.is_empty()
                && let Some(body_bytes) = backlog.front(step)
                && step.budget > 0
                && let Some(slot) = consumers.choose(body_bytes, is_at_risk, self.queue)
            {
                step.budget -= 1;
                push(slot, backlog.take().expect("`front` has shown it"), backlog, step, totals, touched);
                if let Some(slot) = consumers.only_ready()
                    && let Some(entries) = backlog.pour()
                {
                    let count: u64 = slot.pour(entries.take(step.budget as usize));
                    step.budget -= count as u32;
                    totals.count_deliveries(slot.link.spec.auto_ack, count);
                }
            }
            if let Some(entry) = backlog.next_due(step) {
                self.accept(entry);
            } else if gets.is_empty() || !self.answer_get() {
                break;
            }
        }
        self.core.stirred = self.core.step.budget == 0;
        self.core.has_expiring &= self.core.backlog.ready().count > 0;
    }

    /// Tells those who wait in [`Handle::catch_up`] once the queue has nothing more for their consumers.
    #[inline(always)]
    pub(super) fn answer_pollers(&mut self) {
        let Core { backlog, consumers, pollers, .. } = &mut *self.core;
        let is_behind = !backlog.is_clear() && consumers.any_ready();
        if self.queue.is_behind.get() != u64::from(is_behind) {
            self.queue.is_behind.set(is_behind.into());
        }
        if !pollers.is_empty() {
            let served = pollers.extract_if(.., |(place, _)| !(is_behind && consumers.is_waiting(*place)));
            self.after.push(Deed::Drop(Box::new(served.collect::<Vec<_>>())));
        }
    }

    /// Returns false if the first fetch has to wait.
    fn answer_get(&mut self) -> bool {
        let Core { backlog, step, totals, gets, got, got_bytes, .. } = &mut *self.core;
        let entry: Option<Entry> = backlog.front(step).and_then(|_| backlog.take());
        let Some(Get { auto_ack, reply }) = gets.pop_front_if(|_| entry.is_some() || backlog.is_clear())
        else {
            return false;
        };
        let answer: Option<Got> = entry.map(|mut entry| {
            backlog.hand_out(&mut entry);
            entry.mark(Flag::Tracked, true);
            *got += 1;
            *got_bytes += entry.body_bytes();
            *(if auto_ack { &mut totals.got_auto_ack } else { &mut totals.got }) += 1;
            totals.redelivered += u64::from(entry.is(Flag::Redelivered));
            Got { queue: Arc::clone(self.queue), entry: Some(entry), remaining: backlog.ready().count }
        });
        totals.got_nothing += u64::from(answer.is_none());
        self.after.call(move || drop(reply.send(Ok(answer))));
        true
    }

    pub(super) fn apply_settlement(&mut self, settlement: Settlement) {
        let Settlement { holder, outcome, entries, member } = settlement;
        match member {
            None => self.settle(holder, outcome, entries),
            Some(member) => self.take_part(member, |run, _| run.settle(holder, outcome, entries)),
        }
    }

    /// Takes back deliveries and their credit. What they free is handed out by the next pump, so a
    /// requeued message is in its place before any other can overtake it.
    pub(super) fn settle(
        &mut self,
        holder: Option<Place>,
        outcome: Outcome,
        entries: impl IntoIterator<Item = Entry>,
    ) {
        let has_ended: bool = self.queue.ended().is_some();
        let Core { backlog, step, consumers, totals, got, got_bytes, stirred, .. } = &mut *self.core;
        let mut slot: Option<&mut Slot> = holder.and_then(|place| consumers.at(place));
        let mut windowed: u64 = 0;
        for entry in entries {
            if entry.is(Flag::Timed) && !slot.as_mut().is_some_and(|slot| slot.ledger.remove(entry.seq)) {
                step.drop_later(entry.message);
                continue;
            }
            match &mut slot {
                Some(slot) => slot.take_back(&entry),
                None if holder.is_none() => (*got, *got_bytes) = (*got - 1, *got_bytes - entry.body_bytes()),
                None => {}
            }
            windowed += u64::from(entry.is(Flag::Windowed));
            if has_ended {
                step.drop_later(entry.message);
                continue;
            }
            let is_manual: bool =
                holder.is_none() || slot.as_ref().is_some_and(|slot| !slot.link.spec.auto_ack);
            totals.acked += u64::from(outcome == Outcome::Ack && is_manual);
            backlog.settle(entry, outcome, step);
        }
        *stirred = true;
        if let Some(window) = slot.and_then(|slot| slot.link.spec.window.as_ref()).filter(|_| windowed > 0) {
            let waiters = window.0.refund(windowed);
            self.after.call(move || resume_all(waiters));
        }
        if let Some(place) = holder {
            self.resume_slot(place.slot);
        }
    }
}
