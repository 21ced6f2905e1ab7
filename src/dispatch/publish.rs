//! Messages into a queue, in batches that share one turn.

use std::hint::spin_loop;
use std::sync::Arc;
use std::task::Waker;

use smallvec::SmallVec;

use super::Queue;
use super::effects::Deed;
use super::group::Member;
use super::run::{Command, Core, Run};
use crate::error::{Error, ErrorKind};
use crate::message::Message;
use crate::queue::{Admission, Arrival, Entry, Flag, Storage, Tally};
use crate::store::Op;
use crate::sync::{Held, Pledge, Receipt, Share, contain};

/// Publishers wait for a queue whose inbox holds more than this.
const INBOX_BYTES: u64 = 1 << 20;
/// How often a publisher looks again at a held turn before it leaves a command. A hold is usually
/// shorter than the trip of a command between two cores, and a holder that is fed one command after
/// another never gets away to do its own work.
const LOOKS: u32 = if cfg!(leveret_loom) { 0 } else { 32 };
const PAUSES_PER_LOOK: u32 = 4;
/// An inbox longer than this means that the holder is not running, so looking again would be in vain.
const SHORT_INBOX_BYTES: u64 = 1024;

/// Messages that wait in an inbox, each with its place in the publisher's batch.
pub(super) struct Parcel {
    messages: SmallVec<[(u32, Message); 1]>,
    arrival: Arrival,
    share: Option<Share>,
    member: Option<Member>,
    weight: u64,
}

/// The places, in a publisher's batch, of the messages that a queue did not take.
#[derive(Default)]
struct Untaken {
    refused: Vec<u32>,
    duplicates: Vec<u32>,
}

/// Room that a queue has promised. Dropping it gives the room back.
pub struct Reservation {
    queue: Arc<Queue>,
    room: Tally,
}

impl Queue {
    /// Publishes messages in order. `receipt` learns which were refused, and completes once the rest
    /// are safe. The iterator may run in the turn, between a push and its count, so it must not panic.
    #[inline]
    pub fn publish(
        self: &Arc<Queue>,
        messages: impl ExactSizeIterator<Item = (u32, Message)>,
        arrival: Arrival,
        receipt: Option<&Receipt>,
    ) {
        match self.turn.try_hold().or_else(|| self.spin_for_turn()) {
            Some(held) => {
                let pledge = receipt.map(Receipt::pledge);
                self.hold(held, |run| {
                    run.publish(messages, arrival, || receipt.map(Receipt::share));
                    pledge.into_iter().for_each(Pledge::keep);
                });
            }
            None => self.submit(self.parcel(messages.collect(), arrival, receipt.map(Receipt::share), None)),
        }
    }

    /// Publishes one message whose fate the caller does not ask after.
    ///
    /// Most such messages go straight to a consumer of a plain queue. That has no effect but a wake-up,
    /// so it does without a [`Run`], and without its guard: nothing here runs a user's code or a queue's rules.
    #[inline]
    pub fn publish_one(self: &Arc<Queue>, message: Message, arrival: Arrival) {
        let Some(mut held) = self.turn.try_hold().or_else(|| self.spin_for_turn()) else {
            return self.submit(self.parcel([(0, message)].into(), arrival, None, None));
        };
        let Core { backlog, consumers, totals, gets, stirred, .. } = held.state();
        if !*stirred
            && backlog.is_idle()
            && gets.is_empty()
            && consumers.timed == 0
            && backlog.rules().consumer_timeout_ms.is_none()
            && backlog.is_simple(&message, arrival)
            && self.ended().is_none()
            && let Some(slot) = consumers.choose(message.body().len() as u64, false, self)
        {
            let mut entry: Entry = backlog.number(message);
            entry.mark(Flag::Windowed, slot.windowed);
            slot.push(entry);
            totals.published += 1;
            totals.published_directly += u64::from(arrival.is_unrouted);
            totals.count_deliveries(slot.link.spec.auto_ack, 1);
            if slot.has_gained() {
                let index: u32 = slot.link.place.slot;
                return self.finish_hold(held, Some(index));
            }
            let waker: Option<Waker> = slot.link.announce(&mut None);
            if let Err(held) = held.release() {
                self.finish_hold(held, None);
            }
            return waker.into_iter().for_each(|waker| contain(|| waker.wake()));
        }
        self.publish_held(held, message, arrival);
    }

    #[inline(never)]
    fn finish_hold(self: &Arc<Queue>, held: Held<'_, Core, Command>, touched: Option<u32>) {
        self.hold(held, |run| run.core.touched.extend(touched));
    }

    #[inline(never)]
    fn publish_held(self: &Arc<Queue>, held: Held<'_, Core, Command>, message: Message, arrival: Arrival) {
        self.hold(held, |run| _ = run.publish(std::iter::once((0, message)), arrival, || None));
    }

    #[inline(never)]
    fn spin_for_turn(&self) -> Option<Held<'_, Core, Command>> {
        if self.inbox_bytes.get() > SHORT_INBOX_BYTES {
            return None;
        }
        (0..LOOKS).find(|_| {
            (0..PAUSES_PER_LOOK).for_each(|_| spin_loop());
            !self.turn.is_held()
        })?;
        self.turn.try_hold()
    }

    /// Publishes one message if that needs no waiting, and otherwise hands it back.
    pub fn try_publish(
        self: &Arc<Queue>,
        message: Message,
        arrival: Arrival,
    ) -> Result<(), (ErrorKind, Message)> {
        let Some(held) = self.turn.try_hold() else {
            if self.can_refuse() || self.is_crowded() {
                self.resume();
                return Err((ErrorKind::WouldBlock, message));
            }
            self.submit(self.parcel([(0, message)].into(), arrival, None, None));
            return Ok(());
        };
        let kept: Option<Message> = self.can_refuse().then(|| message.clone());
        let mut refused: bool = false;
        self.hold(held, |run| refused = run.publish([(0, message)].into_iter(), arrival, || None));
        kept.filter(|_| refused).map_or(Ok(()), |message| Err((ErrorKind::QueueFull, message)))
    }

    /// Publishes as part of a group. Messages under a reservation are not refused.
    pub fn publish_in(
        self: &Arc<Queue>,
        member: Member,
        messages: Vec<Message>,
        arrival: Arrival,
        room: Option<Reservation>,
    ) {
        let arrival: Arrival = Arrival { is_reserved: true, ..arrival };
        self.send(self.parcel(
            messages.into_iter().map(|message| (0, message)).collect(),
            arrival,
            None,
            Some(member),
        ));
        drop(room);
    }

    /// Asks for room for a transaction's messages. `None` if there is not enough.
    pub async fn reserve(self: &Arc<Queue>, room: Tally) -> Result<Option<Reservation>, Error> {
        self.ask(move |run| {
            Ok(run.core.backlog.reserve(room).then(|| Reservation { queue: Arc::clone(run.queue), room }))
        })
        .await
    }

    /// Whether publishers have outrun the holder of the turn.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.inbox_bytes.get() > INBOX_BYTES
    }

    pub(super) fn parcel(
        &self,
        messages: SmallVec<[(u32, Message); 1]>,
        arrival: Arrival,
        share: Option<Share>,
        member: Option<Member>,
    ) -> Command {
        let weight: u64 = messages.iter().map(|(_, message)| message.weight() as u64).sum();
        self.inbox_bytes.add(weight);
        Command::Publish(Parcel { messages, arrival, share, member, weight })
    }
}

impl Parcel {
    pub(super) fn len(&self) -> usize {
        self.messages.len()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let room: Tally = self.room;
        self.queue.tell(move |run| {
            if run.queue.ended().is_none() {
                run.core.backlog.unreserve(room);
            }
        });
    }
}

impl Run<'_> {
    pub(super) fn open(&mut self, parcel: Parcel) {
        let Parcel { messages, arrival, share, member, weight } = parcel;
        self.queue.inbox_bytes.sub(weight);
        if member.is_some() && arrival.may_wait {
            // A library's transaction mixes both kinds, and only an exchange gives a message a routing key.
            let unrouted = messages.iter().filter(|(_, message)| message.head().key.is_none());
            self.core.totals.published_directly += unrouted.count() as u64;
        }
        let publish = |run: &mut Self, share: Option<&Share>| {
            run.publish(messages.into_iter(), arrival, || share.map(Share::split));
        };
        match member {
            None => publish(self, share.as_ref()),
            Some(member) => self.take_part(member, |run, member| publish(run, member.share())),
        }
        if let Some(share) = share {
            self.after.push(Deed::Confirm(share));
        }
    }

    /// Returns whether any message was refused. `share` gives a part in the publisher's receipt.
    #[inline(always)]
    fn publish(
        &mut self,
        mut messages: impl ExactSizeIterator<Item = (u32, Message)>,
        arrival: Arrival,
        share: impl Fn() -> Option<Share>,
    ) -> bool {
        if self.queue.ended().is_some() {
            self.turn_away(messages.collect(), share());
            return false;
        }
        self.pump();
        self.core.totals.published += messages.len() as u64;
        self.core.totals.published_directly += if arrival.is_unrouted { messages.len() as u64 } else { 0 };
        self.core.step.needs_sync = false;
        let mut untaken = Untaken::default();
        while let Some((place, message)) = messages.next() {
            if self.core.backlog.is_simple(&message, arrival) {
                let entry: Entry = self.core.backlog.number(message);
                self.place(entry, self.core.backlog.is_clear());
                if messages.len() > 0
                    && let Some((place, message)) = self.follow(&mut messages, arrival)
                {
                    self.admit(place, message, arrival, &mut untaken);
                }
            } else {
                self.admit(place, message, arrival, &mut untaken);
            }
        }
        if (self.core.step.needs_sync || !untaken.refused.is_empty() || !untaken.duplicates.is_empty())
            && let Some(share) = share()
        {
            self.report(share, &untaken);
        }
        !untaken.refused.is_empty()
    }

    /// Sends simple messages the way that the one before them went, where there is no choice to make: to
    /// the end of the line, or to the only consumer with room. Returns any other message that it meets.
    #[inline(never)]
    fn follow(
        &mut self,
        messages: &mut impl Iterator<Item = (u32, Message)>,
        arrival: Arrival,
    ) -> Option<(u32, Message)> {
        let Core { backlog, step, consumers, totals, .. } = &mut *self.core;
        let mut other: Option<(u32, Message)> = None;
        if !backlog.is_clear() {
            backlog.enqueue_simple(messages, arrival, &mut other, step);
        } else if let Some(slot) = consumers.only_ready().filter(|_| backlog.can_pour()) {
            let count: u64 = slot.pour(backlog.number_simple(messages, arrival, &mut other));
            totals.count_deliveries(slot.link.spec.auto_ack, count);
        }
        other
    }

    #[inline(never)]
    fn admit(&mut self, place: u32, message: Message, arrival: Arrival, untaken: &mut Untaken) {
        self.make_way_for(&message);
        match self.core.backlog.admit(message, arrival, &mut self.core.step) {
            Admission::Ready(entry) => self.accept(entry),
            Admission::Held => self.core.stirred = true,
            Admission::Duplicate => {
                self.core.totals.duplicates += 1;
                return untaken.duplicates.push(place);
            }
            Admission::Refused => untaken.refused.push(place),
        }
        if !self.core.backlog.is_plain() {
            self.core.step.budget = self.core.step.budget.saturating_add(u32::from(self.core.stirred));
            self.pump();
        }
    }

    fn report(&mut self, share: Share, untaken: &Untaken) {
        untaken.refused.iter().for_each(|place| share.refuse(*place));
        untaken.duplicates.iter().for_each(|place| share.note_duplicate(*place));
        if self.core.step.needs_sync && self.queue.storage == Storage::Durable {
            self.core.batch.shares.push(share);
        } else {
            self.after.push(Deed::Confirm(share));
        }
    }

    /// A deleted queue drops messages as if it had been deleted a moment later. One that was deleted for
    /// being empty refuses them, as it would then have stayed. Any other end fails them.
    #[cold]
    fn turn_away(&mut self, messages: Vec<(u32, Message)>, share: Option<Share>) {
        if let Some(share) = share.as_ref().filter(|_| self.is_deleted()) {
            for (place, _) in &messages {
                share.note_deleted(*place);
                if self.core.was_deleted_as_empty {
                    share.refuse(*place);
                }
            }
        }
        self.after.push(Deed::Drop(Box::new(messages)));
        match share {
            // Until the delete is on disk, a crash would bring the queue back without these messages.
            Some(share) if self.is_deleted() && self.queue.storage == Storage::Durable => {
                self.core.step.ops.push(Op::Barrier);
                self.core.batch.shares.push(share);
            }
            Some(share) if self.is_deleted() => self.after.push(Deed::Confirm(share)),
            failed => self.after.push(Deed::Drop(Box::new(failed))),
        }
    }

    pub(super) fn is_deleted(&self) -> bool {
        self.queue.ended().is_some_and(|error| error.kind() == ErrorKind::Deleted)
    }
}
