//! A consumer's side of a queue: taking deliveries from its ring, and settling them.

use std::sync::Arc;
use std::task::{Poll, Waker, ready};

use futures_channel::oneshot;

use super::Queue;
use super::deliver::Settlement;
use super::group::Member;
use super::link::{End, Link, Place, resume_all};
use super::questions::Answer;
use super::run::Command;
use crate::queue::{Cause, Entry, Flag, Outcome};
use crate::sync::{Reader, Then};

/// The receiving end of a consumer. Dropping it cancels the consumer, and puts back what it never took.
pub struct Subscription {
    handle: Handle,
    link: Arc<Link>,
    /// Gone once it has departed.
    reader: Option<Reader<Entry>>,
    taken_bytes: u64,
    /// Whether the ring held more after the last delivery was taken, and after the one before.
    is_busy: bool,
    was_busy: bool,
}

/// What deliveries are settled through. Every entry that is taken must be settled exactly once.
#[derive(Clone)]
pub struct Handle {
    queue: Arc<Queue>,
    /// `None` for fetched messages.
    link: Option<Arc<Link>>,
}

/// Acks of one consumer that are gathered to be sent together, and the resumes that earlier ones owe.
#[derive(Default)]
pub struct Acks {
    count: u64,
    body_bytes: u64,
    windowed: u64,
    tracked: Vec<Entry>,
    owed_to: Option<Arc<Queue>>,
    owed_slots: Vec<u32>,
}

/// What a consumer that has gone gives back to its queue.
#[must_use = "its messages are lost unless it is released"]
pub struct Departure {
    pub(super) holder: Option<Place>,
    pub(super) reader: Option<Reader<Entry>>,
    pub(super) held: Vec<Entry>,
    pub(super) cause: Cause,
}

impl Departure {
    /// Says that the consumer goes because its server stops. What it held then does not count as returned,
    /// and a durable queue outlives it even if it is auto-delete, just as after a crash.
    pub fn excuse(&mut self) {
        self.cause = Cause::Stop;
    }
}

impl Subscription {
    pub(super) fn new(queue: &Arc<Queue>, link: Arc<Link>, reader: Reader<Entry>) -> Subscription {
        let handle: Handle = Handle { queue: Arc::clone(queue), link: Some(Arc::clone(&link)) };
        Subscription { handle, link, reader: Some(reader), taken_bytes: 0, is_busy: false, was_busy: false }
    }

    /// What its deliveries are settled through.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// The consumer.
    pub fn link(&self) -> &Arc<Link> {
        &self.link
    }

    /// Whether [`try_next`](Subscription::try_next) has a delivery. Cheap enough to spin on.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.reader.as_ref().is_some_and(Reader::is_ready)
    }

    /// Says that a delivery will soon be taken. Among many consumers, each is out of cache when its turn comes.
    #[inline]
    pub fn warm(&self) {
        self.link.warm();
        self.reader.iter().for_each(Reader::warm);
    }

    /// The next delivery, if there is one. Does not say why there is none.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Entry> {
        self.pop_after(|_| ())
    }

    /// Like [`pop`](Subscription::pop), but first shows the delivery where it lies, which is cheaper
    /// than reading a copy that was only just made.
    #[inline(always)]
    pub fn pop_after(&mut self, look: impl FnOnce(&Entry)) -> Option<Entry> {
        if self.link.ended.get().is_some_and(|end| !end.lets_ring_drain()) {
            return None;
        }
        let reader: &mut Reader<Entry> = self.reader.as_mut()?;
        let front: &Entry = reader.front()?;
        look(front);
        self.taken_bytes += front.message.weight() as u64;
        let is_filling: bool = front.is(Flag::Filling);
        let entry: Entry = reader.pop()?;
        let has_more: bool = reader.is_ready();
        self.link.credit.took(self.taken_bytes);
        self.was_busy = std::mem::replace(&mut self.is_busy, has_more);
        if has_more && !self.was_busy {
            self.link.credit.work();
        } else if !has_more && (self.was_busy || is_filling) {
            self.rest();
        }
        Some(entry)
    }

    /// Goes on from a [`pop`](Subscription::pop) that left more: drops deliveries for as long as `finish` says
    /// that it is done with them. The consumer is busy throughout, so its queue need only hear at the end.
    #[inline(always)]
    pub fn skim(&mut self, mut finish: impl FnMut(&Entry) -> bool) {
        let Some(reader) = self.reader.as_mut().filter(|_| self.is_busy) else { return };
        let mut taken_bytes: u64 = self.taken_bytes;
        while let Some(front) = reader.front()
            && finish(front)
        {
            taken_bytes += front.message.weight() as u64;
            reader.pop();
        }
        (self.taken_bytes, self.was_busy, self.is_busy) = (taken_bytes, true, reader.is_ready());
        self.link.credit.took(taken_bytes);
        if !self.is_busy {
            self.rest();
        }
    }

    #[inline(never)]
    fn rest(&self) {
        if self.link.credit.rest(self.was_busy) == Then::Resume {
            self.handle.queue.resume_slots(&[self.link.place.slot]);
        }
    }

    /// Whether the last delivery was waiting already when the one before it was taken.
    #[inline]
    pub fn is_streaming(&self) -> bool {
        self.was_busy
    }

    /// Why there will never be another delivery, once the last has been taken.
    #[inline]
    pub fn end(&self) -> Option<&End> {
        // The ring is looked at afterwards, so that a delivery which came before the end is not missed.
        self.link.ended.get().filter(|end| !(end.lets_ring_drain() && self.is_ready()))
    }

    /// Whether a delivery or the end has come.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.is_ready() || self.link.ended.get().is_some()
    }

    /// Like [`has_news`](Subscription::has_news), and otherwise has `waker` woken when that changes.
    #[inline]
    pub fn poll_news(&self, waker: &Waker) -> Poll<()> {
        if !self.has_news() {
            self.link.bell.listen(waker);
            if !self.has_news() {
                return Poll::Pending;
            }
        }
        Poll::Ready(())
    }

    /// The next delivery, if there is one.
    ///
    /// # Errors
    ///
    /// Why there will never be another.
    #[inline]
    pub fn try_next(&mut self) -> Result<Option<Entry>, End> {
        self.end().cloned().map_or_else(|| Ok(self.pop()), Err)
    }

    /// Like [`try_next`](Subscription::try_next), and otherwise has `waker` woken when that changes.
    pub fn poll_next(&mut self, waker: &Waker) -> Poll<Result<Entry, End>> {
        loop {
            match self.try_next().transpose() {
                Some(next) => return Poll::Ready(next),
                None => ready!(self.poll_news(waker)),
            }
        }
    }

    /// Ends the subscription. The result must go to [`Queue::release`].
    pub fn depart(mut self) -> Departure {
        self.take_departure()
    }

    fn take_departure(&mut self) -> Departure {
        // The departure itself makes the queue look at this consumer.
        let _: Then = self.link.credit.rest(std::mem::take(&mut self.is_busy));
        Departure {
            holder: Some(self.link.place),
            reader: self.reader.take(),
            held: Vec::new(),
            cause: Cause::Failure,
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if self.reader.is_some() {
            let departure: Departure = self.take_departure();
            self.handle.queue.tell(|run| run.release(vec![departure]));
        }
    }
}

impl Acks {
    /// Adds a delivery.
    #[inline(always)]
    pub fn add(&mut self, entry: Entry) {
        if entry.is(Flag::Tracked) {
            return self.tracked.push(entry);
        }
        self.count += 1;
        self.body_bytes += entry.body_bytes();
        self.windowed += u64::from(entry.is(Flag::Windowed));
    }

    #[inline]
    fn owe(&mut self, queue: &Arc<Queue>, slot: u32) {
        if !self.owed_to.as_ref().is_some_and(|owed_to| Arc::ptr_eq(owed_to, queue)) {
            self.resume();
            self.owed_to = Some(Arc::clone(queue));
        }
        self.owed_slots.push(slot);
    }

    /// Sends the resumes that [`Handle::stage`] has put off, in one turn.
    #[inline]
    pub fn resume(&mut self) {
        if let Some(queue) = self.owed_to.take() {
            queue.resume_slots(&self.owed_slots);
            self.owed_slots.clear();
        }
    }
}

impl Drop for Acks {
    fn drop(&mut self) {
        self.resume();
    }
}

impl Queue {
    /// Tells the queue that the consumers in `slots` have room.
    #[inline(never)]
    fn resume_slots(self: &Arc<Queue>, slots: &[u32]) {
        match (self.turn.try_hold(), slots.split_last()) {
            (Some(held), _) => self.hold(held, |run| slots.iter().for_each(|slot| run.resume_slot(*slot))),
            (None, Some((last, others))) => {
                others.iter().for_each(|slot| self.leave(Command::Resume(*slot)));
                self.submit(Command::Resume(*last));
            }
            (None, None) => {}
        }
    }
}

impl Handle {
    pub(super) fn for_fetches(queue: &Arc<Queue>) -> Handle {
        Handle { queue: Arc::clone(queue), link: None }
    }

    /// The queue that the deliveries come from.
    #[inline]
    pub fn queue(&self) -> &Arc<Queue> {
        &self.queue
    }

    #[inline]
    pub(super) fn holder(&self) -> Option<Place> {
        self.link.as_ref().map(|link| link.place)
    }

    /// For a consumer whose ring is empty. `None` if the queue has nothing for it now. Otherwise the
    /// queue is at work or is reading its backlog, and the future ends once it has sent what it can.
    #[inline]
    pub fn catch_up(&self) -> Option<impl Future + use<>> {
        let place =
            self.holder().filter(|_| !self.queue.turn.is_idle() || self.queue.is_behind.get() != 0)?;
        let (sender, served) = oneshot::channel::<()>();
        self.queue.tell(move |run| run.core.pollers.push((place, sender)));
        Some(served)
    }

    /// Says that an ack will soon come. See [`Subscription::warm`].
    #[inline]
    pub fn warm(&self) {
        self.link.iter().for_each(|link| link.warm());
    }

    /// Acks one delivery. On a plain queue that is one atomic operation.
    #[inline(always)]
    pub fn ack(&self, entry: Entry) {
        if entry.is(Flag::Tracked) {
            self.settle([entry], Outcome::Ack, None);
        } else if let Some(slot) = self.give_back(1, entry.body_bytes(), entry.is(Flag::Windowed).into()) {
            self.queue.resume_slots(&[slot]);
        }
    }

    /// Acks what was gathered, and leaves `acks` empty.
    #[inline]
    pub fn ack_all(&self, acks: &mut Acks) {
        self.stage(acks);
        acks.resume();
    }

    /// Like [`ack_all`](Handle::ack_all), but leaves the queue's resume to [`Acks::resume`], so that
    /// many consumers can share it.
    #[inline]
    pub fn stage(&self, acks: &mut Acks) {
        if !acks.tracked.is_empty() {
            self.settle(acks.tracked.drain(..), Outcome::Ack, None);
        }
        if acks.count > 0 {
            if let Some(slot) = self.give_back(acks.count, acks.body_bytes, acks.windowed) {
                acks.owe(&self.queue, slot);
            }
            (acks.count, acks.body_bytes, acks.windowed) = (0, 0, 0);
        }
    }

    /// Returns the consumer's slot if the queue must be resumed for it.
    #[inline(always)]
    fn give_back(&self, count: u64, body_bytes: u64, windowed: u64) -> Option<u32> {
        let link: &Link = self.link.as_ref().filter(|link| !link.spec.auto_ack)?;
        let then: Then = link.credit.ack(count, body_bytes);
        if windowed > 0
            && let Some(window) = &link.spec.window
        {
            resume_all(window.0.refund(windowed));
        }
        (then == Then::Resume).then_some(link.place.slot)
    }

    /// Settles deliveries through the turn, alone or as part of a group. The iterator may run in the turn.
    #[inline(never)]
    pub fn settle(&self, entries: impl IntoIterator<Item = Entry>, outcome: Outcome, member: Option<Member>) {
        let holder: Option<Place> = self.holder();
        match member.is_none().then(|| self.queue.turn.try_hold()).flatten() {
            Some(held) => self.queue.hold(held, |run| run.settle(holder, outcome, entries)),
            None => {
                let entries = entries.into_iter().collect();
                self.queue.submit(Command::Settle(Settlement { holder, outcome, entries, member }));
            }
        }
    }

    /// Gives up deliveries whose consumer was lost. The result must go to [`Queue::release`].
    pub fn give_up(&self, held: Vec<Entry>) -> Departure {
        Departure { holder: self.holder(), reader: None, held, cause: Cause::Failure }
    }

    /// Stops deliveries. What is in the ring can still be taken.
    pub fn cancel(&self) -> Answer<bool> {
        let holder: Option<Place> = self.holder();
        self.queue.ask(move |run| Ok(holder.is_some_and(|place| run.cancel(place, End::Cancelled))))
    }

    /// Changes the consumer's prefetch.
    pub fn set_prefetch(&self, prefetch: u32) {
        self.adjust(move |slot| slot.set_prefetch(prefetch));
    }

    /// Pauses or resumes deliveries.
    pub fn set_paused(&self, paused: bool) -> Answer<()> {
        self.adjust(move |slot| slot.paused = paused)
    }

    fn adjust(&self, adjust: impl FnOnce(&mut super::slot::Slot) + Send + 'static) -> Answer<()> {
        let holder: Option<Place> = self.holder();
        self.queue.ask(move |run| {
            if let Some(place) = holder {
                run.core.consumers.at(place).map(adjust);
                run.resume_slot(place.slot);
            }
            Ok(())
        })
    }
}

impl PartialEq for Handle {
    fn eq(&self, other: &Handle) -> bool {
        self.queue == other.queue && self.holder() == other.holder()
    }
}
