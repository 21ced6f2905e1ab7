//! A consumer's side of a queue: taking deliveries from its ring, and settling them.

use std::sync::Arc;
use std::task::{Poll, Waker};

use super::Queue;
use super::deliver::Settlement;
use super::group::Member;
use super::link::{End, Link, Place, resume_all};
use super::questions::Answer;
use super::run::Command;
use crate::queue::{Entry, Flag, Outcome};
use crate::sync::{Reader, Then};

/// The receiving end of a consumer. Dropping it cancels the consumer, and puts back what it never took.
pub struct Subscription {
    handle: Handle,
    link: Arc<Link>,
    /// Gone once it has departed.
    reader: Option<Reader<Entry>>,
    taken_bytes: u64,
    is_busy: bool,
}

/// What deliveries are settled through. Every entry that is taken must be settled exactly once.
#[derive(Clone)]
pub struct Handle {
    queue: Arc<Queue>,
    /// `None` for fetched messages.
    link: Option<Arc<Link>>,
}

/// Acks of one consumer that are gathered to be sent together.
#[derive(Default)]
pub struct Acks {
    count: u64,
    body_bytes: u64,
    windowed: u64,
    tracked: Vec<Entry>,
}

/// What a consumer that has gone gives back to its queue.
#[must_use = "its messages are lost unless it is released"]
pub struct Departure {
    pub(super) holder: Option<Place>,
    pub(super) reader: Option<Reader<Entry>>,
    pub(super) held: Vec<Entry>,
}

impl Subscription {
    pub(super) fn new(queue: &Arc<Queue>, link: Arc<Link>, reader: Reader<Entry>) -> Subscription {
        let handle: Handle = Handle { queue: Arc::clone(queue), link: Some(Arc::clone(&link)) };
        Subscription { handle, link, reader: Some(reader), taken_bytes: 0, is_busy: false }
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

    /// The next delivery, if there is one.
    ///
    /// # Errors
    ///
    /// Why there will never be another.
    #[inline]
    pub fn try_next(&mut self) -> Result<Option<Entry>, End> {
        // Read before the ring, so that a delivery which came before the end is not missed.
        let end: Option<&End> = self.link.ended.get();
        let reader: Option<&mut Reader<Entry>> =
            self.reader.as_mut().filter(|_| end.is_none_or(End::lets_ring_drain));
        let Some((entry, has_more)) = reader.and_then(|reader| Some((reader.pop()?, reader.is_ready())))
        else {
            return end.cloned().map_or(Ok(None), Err);
        };
        self.taken_bytes += entry.message.weight() as u64;
        self.link.credit.took(self.taken_bytes);
        let was_busy: bool = std::mem::replace(&mut self.is_busy, has_more);
        if !has_more {
            self.handle.follow(&self.link, self.link.credit.rest(was_busy));
        } else if !was_busy {
            self.link.credit.work();
        }
        Ok(Some(entry))
    }

    /// Like [`try_next`](Subscription::try_next), and otherwise has `waker` woken when that changes.
    #[inline]
    pub fn poll_next(&mut self, waker: &Waker) -> Poll<Result<Entry, End>> {
        if let Some(next) = self.try_next().transpose() {
            return Poll::Ready(next);
        }
        self.link.bell.listen(waker);
        self.try_next().transpose().map_or(Poll::Pending, Poll::Ready)
    }

    /// Ends the subscription. The result must go to [`Queue::release`].
    pub fn depart(mut self) -> Departure {
        self.take_departure()
    }

    fn take_departure(&mut self) -> Departure {
        // The departure itself makes the queue look at this consumer.
        let _: Then = self.link.credit.rest(std::mem::take(&mut self.is_busy));
        Departure { holder: Some(self.link.place), reader: self.reader.take(), held: Vec::new() }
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
    #[inline]
    pub fn add(&mut self, entry: Entry) {
        if entry.is(Flag::Tracked) {
            return self.tracked.push(entry);
        }
        self.count += 1;
        self.body_bytes += entry.body_bytes();
        self.windowed += u64::from(entry.is(Flag::Windowed));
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
    fn holder(&self) -> Option<Place> {
        self.link.as_ref().map(|link| link.place)
    }

    /// Acks one delivery. On a plain queue that is one atomic operation.
    #[inline]
    pub fn ack(&self, entry: Entry) {
        if entry.is(Flag::Tracked) {
            self.settle([entry], Outcome::Ack, None);
        } else {
            self.give_back(1, entry.body_bytes(), entry.is(Flag::Windowed).into());
        }
    }

    /// Acks what was gathered, and leaves `acks` empty.
    #[inline]
    pub fn ack_all(&self, acks: &mut Acks) {
        if !acks.tracked.is_empty() {
            self.settle(acks.tracked.drain(..), Outcome::Ack, None);
        }
        if acks.count > 0 {
            self.give_back(acks.count, acks.body_bytes, acks.windowed);
            (acks.count, acks.body_bytes, acks.windowed) = (0, 0, 0);
        }
    }

    #[inline]
    fn give_back(&self, count: u64, body_bytes: u64, windowed: u64) {
        let Some(link) = self.link.as_ref().filter(|link| !link.spec.auto_ack) else { return };
        self.follow(link, link.credit.ack(count, if link.spec.prefetch_bytes == 0 { 0 } else { body_bytes }));
        if windowed > 0
            && let Some(window) = &link.spec.window
        {
            resume_all(window.0.refund(windowed));
        }
    }

    #[inline]
    fn follow(&self, link: &Link, then: Then) {
        if then == Then::Resume {
            self.resume(link.place.slot);
        }
    }

    #[inline(never)]
    fn resume(&self, slot: u32) {
        self.queue.send(Command::Resume(slot));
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
        Departure { holder: self.holder(), reader: None, held }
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
