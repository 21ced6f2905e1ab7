//! Consumers coming and going, and the end of the queue itself.

use std::sync::Arc;

use crossbeam_utils::CachePadded;

use super::Queue;
use super::consumers::Consumers;
use super::effects::Deed;
use super::link::{ConsumerSpec, End, Link, Place};
use super::run::Run;
use super::slot::{Slot, Timed};
use super::subscription::{Departure, Subscription};
use crate::error::{Error, ErrorKind};
use crate::queue::{Backlog, Cause, Entry, NEVER, Outcome, Storage};
use crate::store::Op;
use crate::sync::{Latch, MAX_RING_SLOTS, Writer, contain, ring};

/// The most consumers of one queue.
const MAX_CONSUMERS: u32 = 1_000_000;

impl Queue {
    /// For the host: a time that the queue asked for has come.
    pub fn tick(self: &Arc<Queue>) {
        self.tell(|run| {
            (run.core.armed_us, run.core.step.wake_us) = (NEVER, NEVER);
            run.time_out_consumers();
            run.expire_if_unused();
        });
    }
}

impl Run<'_> {
    pub(super) fn subscribe(&mut self, mut spec: ConsumerSpec) -> Result<Subscription, Error> {
        let (consumers, queue): (&mut Consumers, &Queue) = (&mut self.core.consumers, self.queue);
        if consumers.has_exclusive || (spec.exclusive && consumers.count > 0) {
            return Err(Error::new(ErrorKind::AccessRefused, format!("{queue} in exclusive use")));
        }
        if spec.exclusive && self.core.backlog.rules().single_active {
            let text: String = format!("{queue} has a single active consumer, so none can be exclusive");
            return Err(Error::new(ErrorKind::AccessRefused, text));
        }
        if spec.unique_tag && consumers.has_tag(&spec.tag) {
            let text: String = format!("{queue} has a consumer with the tag '{}' already", spec.tag);
            return Err(Error::new(ErrorKind::TagInUse, text));
        }
        if consumers.count >= MAX_CONSUMERS {
            let text: String = format!("{queue} has {MAX_CONSUMERS} consumers, which is the limit");
            return Err(Error::new(ErrorKind::ResourceLimit, text));
        }
        spec.window.take_if(|_| spec.auto_ack);
        // A little above a small prefetch, so that raising it later has some effect at once.
        let (writer, reader) =
            ring(if spec.auto_ack || spec.prefetch == 0 { MAX_RING_SLOTS } else { spec.prefetch.max(4) });
        let link: Arc<Link> = Arc::new(Link {
            spec,
            place: consumers.next_place(),
            ended: Latch::default(),
            credit: CachePadded::default(),
            bell: CachePadded::default(),
        });
        consumers.add(Slot::new(Arc::clone(&link), writer));
        self.queue.roster.edit(|roster| roster.insert_mut(link.place.order, Arc::clone(&link)));
        Ok(Subscription::new(self.queue, link, reader))
    }

    /// Stops deliveries to a consumer. Returns false if they had stopped already.
    pub(super) fn cancel(&mut self, place: Place, end: End) -> bool {
        self.dismiss(place, end, self.core.backlog.rules().auto_delete)
    }

    fn dismiss(&mut self, place: Place, end: End, deletes_if_last: bool) -> bool {
        let Some(slot) = self.core.consumers.at(place).filter(|slot| slot.ring.is_some()) else {
            return false;
        };
        let link: Arc<Link> = Arc::clone(&slot.link);
        link.ended.set(end);
        self.core.touched.push(place.slot);
        self.core.consumers.cancel(&link);
        self.return_overflow(place);
        self.queue.roster.edit(|roster| roster.remove_mut(&place.order));
        if self.core.consumers.count == 0 {
            if deletes_if_last {
                self.delete();
            }
            self.note_use();
        }
        true
    }

    /// Puts back the deliveries that never reached a consumer's ring.
    fn return_overflow(&mut self, place: Place) {
        if let Some(overflow) = self.core.consumers.at(place).map(Slot::take_overflow) {
            self.settle(Some(place), Outcome::Requeue(Cause::Unseen), overflow);
        }
    }

    /// Takes back the rings and the deliveries of consumers that have gone. All are cancelled before
    /// anything is handed out again, so nothing goes to one that is leaving.
    pub(super) fn release(&mut self, departures: Vec<Departure>) {
        for Departure { holder, reader, held, cause } in departures {
            self.settle(holder, Outcome::Requeue(cause), held);
            let (Some(place), Some(mut reader)) = (holder, reader) else { continue };
            self.return_overflow(place);
            self.settle(holder, Outcome::Requeue(Cause::Unseen), std::iter::from_fn(|| reader.pop()));
            let is_spared: bool = cause == Cause::Stop && self.queue.storage == Storage::Durable;
            self.dismiss(place, End::Cancelled, self.core.backlog.rules().auto_delete && !is_spared);
            if let Some(slot) = self.core.consumers.at(place) {
                slot.detached = true;
                self.resume_slot(place.slot);
            }
        }
    }

    /// Looks again at a slot, which may have room, or may have nothing left to wait for.
    #[inline]
    pub(super) fn resume_slot(&mut self, index: u32) {
        let consumers: &mut Consumers = &mut self.core.consumers;
        if consumers.slots.get_mut(index as usize).is_some_and(Slot::drain_overflow) {
            self.core.touched.push(index);
        }
        consumers.elect();
        consumers.review(index);
        consumers.weigh_if(index, Slot::is_heavy, &self.queue.services);
        self.core.stirred = true;
        if consumers.slots.get_mut(index as usize).is_some_and(|slot| slot.detached && slot.is_settled()) {
            let slot: Slot = consumers.slots.remove(index as usize);
            self.core.totals.acked += slot.acks();
            self.after.push(Deed::Drop(Box::new(slot)));
        }
    }

    fn time_out_consumers(&mut self) {
        let step = &mut self.core.step;
        let is_late =
            |slot: &&Slot| slot.ledger.deadline_us().is_some_and(|deadline_us| step.has_come(deadline_us));
        let slots = self.core.consumers.slots.iter().map(|(_, slot)| slot).filter(is_late);
        let late: Vec<(Arc<Link>, u64, Vec<Timed>)> =
            slots.map(|slot| (Arc::clone(&slot.link), slot.taken(), slot.ledger.deliveries())).collect();
        for (link, taken, mut held) in late {
            let (queue, tag): (&str, &str) = (&self.queue.name, &link.spec.tag);
            tracing::warn!(?queue, ?tag, "a consumer held a delivery past its timeout, and is cancelled");
            self.cancel(link.place, End::TimedOut);
            // Only what the consumer has received can have failed. A client's socket receives ahead of
            // its application, so there that is known only of the oldest.
            let most = if link.spec.signal.is_some() { 1 } else { held.len() };
            let has_failed = |timed: &&Timed| timed.position < taken;
            let blameless = held.split_off(held.iter().take(most).take_while(has_failed).count());
            for (cause, deliveries) in [(Cause::Failure, held), (Cause::Stop, blameless)] {
                let entries = deliveries.into_iter().map(|timed| timed.entry);
                self.settle(Some(link.place), Outcome::Requeue(cause), entries);
            }
        }
    }

    /// Starts the count of `x-expires` again.
    pub(super) fn note_use(&mut self) {
        if self.core.backlog.rules().expires_ms.is_some() {
            self.core.used_us = self.core.step.now_us();
            self.expire_if_unused();
        }
    }

    fn expire_if_unused(&mut self) {
        let Some(expires_ms) =
            self.core.backlog.rules().expires_ms.filter(|_| self.core.consumers.count == 0)
        else {
            return;
        };
        if self
            .core
            .step
            .has_come(self.core.used_us.saturating_add(expires_ms.saturating_mul(1000)).min(NEVER - 1))
        {
            self.delete();
        }
    }

    pub(super) fn delete(&mut self) {
        let had_scope: bool = self.core.backlog.has_scope();
        if !self.end(Error::new(ErrorKind::Deleted, format!("{} was deleted", self.queue))) {
            return;
        }
        self.forget(had_scope);
    }

    /// Removes a queue that has ended from the store and from its host.
    pub(super) fn forget(&mut self, has_scope: bool) {
        if has_scope {
            self.core.step.ops.push(Op::Drop { scope: self.queue.id });
        }
        let queue: Arc<Queue> = Arc::clone(self.queue);
        self.after.call(move || queue.host.upgrade().into_iter().for_each(|host| host.forget(&queue)));
    }

    /// Stops a queue that cannot go on. What it has on disk is there again after a restart.
    #[cold]
    pub(super) fn fail(&mut self, error: Error) {
        tracing::error!(queue = ?self.queue.name, "{error}");
        self.end(error);
    }

    /// Stops the queue and all who wait for it. Returns false if it had stopped already.
    pub(super) fn end(&mut self, error: Error) -> bool {
        self.forward_outbound(None);
        self.queue.final_totals.set(Box::new(self.stats().totals));
        if !self.queue.ended.set(error.clone()) {
            return false;
        }
        let places: Vec<Place> = self.core.consumers.slots.iter().map(|(_, slot)| slot.link.place).collect();
        places.into_iter().for_each(|place| self.return_overflow(place));
        let core = &mut *self.core;
        // The slots stay until they have settled, as they owe their shared prefetch to other queues.
        let slots = core.consumers.slots.iter_mut();
        let consumers: Vec<(Arc<Link>, Option<Writer<Entry>>)> =
            slots.map(|(_, slot)| (Arc::clone(&slot.link), slot.close())).collect();
        let empty: Backlog = Backlog::new(Arc::default(), Storage::Memory, 0, &mut core.step);
        let remains = (std::mem::replace(&mut core.backlog, empty), std::mem::take(&mut core.gets));
        self.queue.roster.store(Default::default());
        self.after.call(move || {
            consumers.iter().for_each(|(link, _)| contain(|| link.end(End::Queue(error.clone()))));
            drop(remains);
        });
        true
    }
}
