//! A consumer's side of a queue: joining it, taking deliveries from its ring, settling them, and leaving.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};

use futures_channel::oneshot;

use super::account::Subscribed;
use super::chunks::{Chunks, IntoItems};
use super::group::Participant;
use super::hold::{Hold, SLICE};
use super::questions::Answer;
use super::queue::{Command, Queue, Settlement};
use super::slices::in_slices;
use super::subscriber::{ConsumerSpec, End, Subscriber, SubscriberId};
use crate::error::Error;
use crate::queue::{Cause, Entry, Flag, Outcome, Storage};
use crate::sync::{Front, Gate, Reader, SharedRing, Then};

/// The receiving end of a consumer. Dropping it cancels the consumer, and puts back what it never took.
pub struct Subscription {
    acker: Acker,
    subscriber: Arc<Subscriber>,
    /// Gone once it has departed.
    reader: Option<Reader<Entry>>,
}

/// The next delivery of a [`Subscription`], which stays in its ring unless it is [taken](Next::take).
pub struct Next<'a> {
    front: Front<'a, Entry>,
    acker: &'a Acker,
}

impl Next<'_> {
    /// The delivery.
    #[inline(always)]
    pub fn entry(&self) -> &Entry {
        &self.front
    }

    /// Takes it from the ring.
    #[inline(always)]
    pub fn take(self) -> Entry {
        let mut then = Then::CarryOn;
        let entry = self.front.take(&mut then).by_words();
        self.acker.follow_up(then);
        entry
    }
}

/// What deliveries are settled through. Every entry that is taken must be settled exactly once.
#[derive(Clone)]
pub struct Acker {
    queue: Arc<Queue>,
    /// `None` for fetched messages.
    subscriber: Option<Arc<Subscriber>>,
    /// The ring whose credit an ack returns, unless the consumer needs no acks.
    credit: Option<SharedRing<Entry>>,
}

/// Acks of one consumer that are gathered to be sent together, and the resumes that earlier ones owe.
#[derive(Default)]
pub struct Acks {
    count: u64,
    body_bytes: u64,
    windowed: u64,
    tracked: Vec<Entry>,
    owed_to: Option<Arc<Queue>>,
    owed_indexes: Vec<u32>,
}

/// What a consumer that has gone gives back to its queue.
#[must_use = "its messages are lost unless it is released"]
pub struct Departure {
    consumer: Option<(SubscriberId, Reader<Entry>)>,
    held: Chunks<Held>,
    cause: Cause,
}

/// A delivery, after the consumer that held it.
type Held = (Option<SubscriberId>, Entry);

/// A [`Departure`] that is being applied.
type DeparturePart = (IntoItems<Held>, Option<(SubscriberId, Reader<Entry>)>, Cause);

/// Removing a consumer takes about as long as putting back this many messages.
const CONSUMER_COST: usize = 8;

/// A fetched message. Dropped unopened, it goes back as if it had never left.
pub struct Fetched {
    acker: Acker,
    entry: Option<Entry>,
    /// How many messages were ready after this one.
    pub remaining: u64,
}

impl Queue {
    /// Adds a consumer.
    pub fn subscribe(self: &Arc<Queue>, spec: ConsumerSpec) -> Answer<Subscription> {
        spec.window.iter().for_each(|window| window.tidy());
        self.ask(Gate::Shut, |hold| {
            let queue = Arc::clone(hold.queue());
            let added = hold.dispatcher().subscribe(spec, Arc::<Queue>::downgrade(&queue));
            let Subscribed { subscriber, ring, reader } =
                added.map_err(|(kind, why)| Error::new(kind, format!("{queue} {why}")))?;
            let credit = (!subscriber.spec.auto_ack).then_some(ring);
            let acker = Acker { queue, subscriber: Some(Arc::clone(&subscriber)), credit };
            Ok(Subscription { acker, subscriber, reader: Some(reader) })
        })
    }

    /// Cancels a consumer, and answers whether it was still running.
    pub fn cancel(self: &Arc<Queue>, consumer: &Subscriber) -> Answer<bool> {
        let id = consumer.id();
        self.ask(Gate::Shut, move |hold| Ok(hold.cancel(id, End::Cancelled, true)))
    }

    /// For tests: [`release_among`](Queue::release_among) for a client that leaves only this queue.
    #[cfg(feature = "internals")]
    pub fn release(self: &Arc<Queue>, departures: Vec<Departure>) -> Answer<()> {
        self.release_among(0, departures)
    }

    /// Removes consumers and requeues what they held. Nothing is handed out in between. Their client has left `earlier`
    /// other queues in the same step, and if those are many, the timer thread does the work.
    pub fn release_among(self: &Arc<Queue>, earlier: usize, departures: Vec<Departure>) -> Answer<()> {
        // Not a question, since a queue that has ended must still give shared prefetch back.
        self.tell_among(earlier, Gate::Shut, |hold| Departure::apply_all(departures, hold));
        self.catch_up_among(earlier)
    }

    /// Fetches the next message. The caller settles it, with `auto_ack` too.
    pub fn get(self: &Arc<Queue>, auto_ack: bool) -> Answer<Option<Fetched>> {
        let (sender, answer) = Answer::pending(self);
        if let Err(refusal) = self.check_not_stream("a get") {
            drop(sender.send(Err(refusal)));
            return answer;
        }
        let queue = Arc::downgrade(self);
        let reply = Box::new(move |fetched: Option<(Entry, u64)>| {
            let acker = queue.upgrade().map(|queue| Acker { queue, subscriber: None, credit: None });
            let open = |((entry, remaining), acker)| Fetched { acker, entry: Some(entry), remaining };
            drop(sender.send(Ok(fetched.zip(acker).map(open))));
        });
        self.tell(Gate::Shut, move |hold| {
            hold.note_use();
            match hold.queue().ended() {
                Some(_) => hold.deferred().drop_later(reply),
                None => hold.dispatcher().fetch(auto_ack, reply),
            }
        });
        answer
    }

    /// Tells the queue that the consumers at `indexes` have room. If it has a backlog for them, its gate is
    /// shut already.
    #[inline(never)]
    fn resume_consumers(self: &Arc<Queue>, indexes: &[u32]) {
        match (self.turn().try_hold(Gate::Open), indexes.split_last()) {
            (Some(held), _) => self.hold(held, |hold| {
                let (dispatcher, deferred) = hold.parts();
                indexes.iter().for_each(|index| dispatcher.resume(*index, deferred));
            }),
            (None, Some((last, others))) => {
                others.iter().for_each(|index| self.leave(Command::Resume(*index), Gate::Open));
                self.submit(Command::Resume(*last), Gate::Open);
            }
            (None, None) => {}
        }
    }
}

/// One with no consumer and no delivery.
impl Default for Departure {
    fn default() -> Departure {
        Departure { consumer: None, held: Chunks::default(), cause: Cause::Failure }
    }
}

impl Departure {
    /// Whether it removes a consumer, beside giving back deliveries.
    pub fn has_consumer(&self) -> bool {
        self.consumer.is_some()
    }

    /// Says that the consumer goes through no fault of its own or its messages', as when its server stops.
    /// What it held then uses up no attempt, and a durable queue outlives it even if it is auto-delete,
    /// just as after a crash.
    pub fn mark_blameless(&mut self) {
        self.cause = Cause::Stop;
    }

    /// Adds a delivery from the same queue, which `acker` would have settled.
    #[inline]
    pub fn add(&mut self, acker: &Acker, entry: Entry) {
        self.held.push((acker.holder(), entry));
    }

    fn apply_all(departures: Vec<Departure>, hold: &mut Hold<'_>) {
        let parts = departures.into_iter().map(|it| (it.held.into_iter(), it.consumer, it.cause));
        Departure::apply_slice(parts.collect(), hold);
    }

    /// Nothing is handed out again until the last slice is done, so nothing goes to a consumer that is leaving too.
    fn apply_slice(mut parts: VecDeque<DeparturePart>, hold: &mut Hold<'_>) {
        let mut allowance = SLICE;
        while let Some((held, _, cause)) = parts.front_mut() {
            let count = held.len().min(allowance);
            allowance -= count;
            let (mut slice, (dispatcher, deferred)) = (held.take(count).peekable(), hold.parts());
            while let Some(&(holder, _)) = slice.peek() {
                let run =
                    std::iter::from_fn(|| slice.next_if(|next| next.0 == holder)).map(|(_, entry)| entry);
                dispatcher.settle(holder, Outcome::Requeue(*cause), run, deferred);
            }
            if allowance == 0 {
                return hold.continue_with(|hold| Departure::apply_slice(parts, hold));
            }
            if let Some((_, Some((id, reader)), cause)) = parts.pop_front() {
                allowance = allowance.saturating_sub(CONSUMER_COST);
                Departure::remove_consumer(id, reader, cause, hold);
            }
        }
    }

    fn remove_consumer(id: SubscriberId, reader: Reader<Entry>, cause: Cause, hold: &mut Hold<'_>) {
        let is_spared = cause == Cause::Stop && hold.queue().storage == Storage::Durable;
        // The ring is closed before it is emptied, or a direct publisher could slip a message in behind.
        hold.cancel(id, End::Cancelled, !is_spared);
        let (dispatcher, deferred) = hold.parts();
        dispatcher.detach(id, reader, deferred);
    }
}

impl Fetched {
    /// The message, and what it must be settled through.
    pub fn open(mut self) -> (Entry, Acker) {
        (self.entry.take().expect("only `open` takes the entry"), self.acker.clone())
    }
}

impl Drop for Fetched {
    fn drop(&mut self) {
        if let Some(entry) = self.entry.take() {
            self.acker.settle([entry], Outcome::Requeue(Cause::Unseen), None);
        }
    }
}

impl Subscription {
    /// What its deliveries are settled through.
    pub fn acker(&self) -> &Acker {
        &self.acker
    }

    /// The consumer.
    pub fn subscriber(&self) -> &Arc<Subscriber> {
        &self.subscriber
    }

    /// Whether a delivery is in the ring.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.reader.as_ref().is_some_and(Reader::is_ready)
    }

    /// How many deliveries the ring can hold.
    #[inline]
    pub fn ring_slots(&self) -> u32 {
        self.reader.as_ref().map_or(0, Reader::capacity)
    }

    /// Whether the ring holds several deliveries, and has space for many more.
    #[inline]
    pub fn is_partly_full(&self) -> bool {
        self.reader.as_ref().is_some_and(Reader::is_partly_full)
    }

    /// Whether a delivery is known to be in the ring, without a look at what publishers write.
    #[inline(always)]
    pub fn knows_of_more(&self) -> bool {
        self.reader.as_ref().is_some_and(Reader::knows_of_more)
    }

    /// Asks for the cache lines that taking a delivery will touch. Among many consumers, each is out of
    /// cache when its turn comes.
    #[inline]
    pub fn prefetch(&self) {
        self.subscriber.prefetch_ended();
        self.reader.iter().for_each(Reader::prefetch);
    }

    /// The next delivery, if there is one. Does not say why there is none.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Entry> {
        Some(self.front()?.take())
    }

    /// Like [`pop`](Subscription::pop), but shows the delivery where it lies, so that it can be read there and
    /// then moved once.
    #[inline(always)]
    pub fn front(&mut self) -> Option<Next<'_>> {
        if self.subscriber.ended().is_some_and(|end| !end.lets_ring_drain()) {
            return None;
        }
        Some(Next { front: self.reader.as_mut()?.front()?, acker: &self.acker })
    }

    /// Right after a [`pop`](Subscription::pop): drops further deliveries from the ring for as long as
    /// `finish` returns true, which says that the caller has dealt with that one.
    #[inline(always)]
    pub fn drop_while(&mut self, finish: impl FnMut(&Entry) -> bool) {
        if let Some(reader) = &mut self.reader {
            self.acker.follow_up(reader.drop_while(finish));
        }
    }

    /// Whether the last delivery was waiting already when the one before it was taken.
    #[inline]
    pub fn is_streaming(&self) -> bool {
        self.reader.as_ref().is_some_and(Reader::is_streaming)
    }

    /// Why there will never be another delivery, once the last has been taken.
    #[inline]
    pub fn end(&self) -> Option<&End> {
        let is_finished = || self.reader.as_ref().is_none_or(Reader::is_finished);
        self.subscriber.ended().filter(|end| !end.lets_ring_drain() || is_finished())
    }

    /// Whether a delivery or the end has come. Cheap enough to spin on.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.reader.as_ref().is_none_or(Reader::has_news)
    }

    /// Like [`has_news`](Subscription::has_news), and otherwise has `waker` woken when that changes.
    #[inline]
    pub fn poll_news(&mut self, waker: &Waker) -> Poll<()> {
        let is_asleep = self.reader.as_mut().is_some_and(|reader| !reader.has_news() && reader.listen(waker));
        if is_asleep { Poll::Pending } else { Poll::Ready(()) }
    }

    /// The next delivery, if there is one.
    ///
    /// # Errors
    ///
    /// Why there will never be another.
    #[inline]
    pub fn try_next(&mut self) -> Result<Option<Entry>, End> {
        match self.pop() {
            None => self.end().cloned().map_or(Ok(None), Err),
            entry => Ok(entry),
        }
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

    /// For a consumer that has found its ring empty, and is about to look once more. `None` if that look is
    /// final. Otherwise the queue is at work or is reading its backlog, and the future ends once it has
    /// sent the consumer what it can.
    #[inline]
    pub fn catch_up(&self) -> Option<impl Future + use<>> {
        let (queue, id) = (&self.acker.queue, self.subscriber.id());
        (queue.turn().is_shut_and_busy() || queue.is_behind()).then(|| {
            let (sender, served) = oneshot::channel();
            queue.tell(Gate::Open, move |hold| hold.dispatcher().poll(id, sender));
            served
        })
    }

    /// Ends the subscription. The result must go to [`Queue::release_among`].
    pub fn depart(mut self) -> Departure {
        Departure { consumer: self.retire(), ..Departure::default() }
    }

    fn retire(&mut self) -> Option<(SubscriberId, Reader<Entry>)> {
        let mut reader = self.reader.take()?;
        reader.retire();
        Some((self.subscriber.id(), reader))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if let Some((id, reader)) = self.retire() {
            self.acker
                .queue
                .tell(Gate::Shut, move |hold| Departure::remove_consumer(id, reader, Cause::Failure, hold));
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
        self.add_untracked(&entry);
    }

    /// The same for a delivery that is not tracked, which the caller then drops.
    #[inline(always)]
    pub fn add_untracked(&mut self, entry: &Entry) {
        self.count += 1;
        self.body_bytes += entry.body_bytes();
        self.windowed += u64::from(entry.is(Flag::Windowed));
    }

    #[inline]
    fn owe(&mut self, queue: &Arc<Queue>, index: u32) {
        if !self.owed_to.as_ref().is_some_and(|owed_to| Arc::ptr_eq(owed_to, queue)) {
            self.resume();
            self.owed_to = Some(Arc::clone(queue));
        }
        self.owed_indexes.push(index);
    }

    /// Sends the resumes that [`Acker::stage`] has put off, in one hold of the turn.
    #[inline]
    pub fn resume(&mut self) {
        if let Some(queue) = self.owed_to.take() {
            queue.resume_consumers(&self.owed_indexes);
            self.owed_indexes.clear();
        }
    }
}

impl Drop for Acks {
    fn drop(&mut self) {
        self.resume();
    }
}

impl Acker {
    /// The queue that the deliveries come from.
    #[inline]
    pub fn queue(&self) -> &Arc<Queue> {
        &self.queue
    }

    #[inline]
    pub(super) fn holder(&self) -> Option<SubscriberId> {
        self.subscriber.as_ref().map(|subscriber| subscriber.id())
    }

    #[inline(always)]
    fn follow_up(&self, then: Then) {
        if then == Then::Resume {
            self.resume();
        }
    }

    #[inline(never)]
    fn resume(&self) {
        self.holder().into_iter().for_each(|id| self.queue.resume_consumers(&[id.index]));
    }

    /// Asks for the cache line that an ack will write. See [`Subscription::prefetch`].
    #[inline]
    pub fn prefetch(&self) {
        self.credit.iter().for_each(|ring| ring.prefetch_credit());
    }

    /// Acks one delivery. On a plain queue that is one atomic operation.
    #[inline(always)]
    pub fn ack(&self, entry: Entry) {
        if entry.is(Flag::Tracked) {
            self.settle([entry.by_words()], Outcome::Ack, None);
        } else if let Some(index) = self.return_credit(1, entry.body_bytes(), entry.is(Flag::Windowed).into())
        {
            self.queue.resume_consumers(&[index]);
        }
    }

    /// Acks what was gathered, and leaves `acks` empty.
    #[inline]
    pub fn ack_all(&self, acks: &mut Acks) {
        self.stage(acks);
        acks.resume();
    }

    /// Like [`ack_all`](Acker::ack_all), but leaves the queue's resume to [`Acks::resume`], so that
    /// many consumers can share it.
    #[inline]
    pub fn stage(&self, acks: &mut Acks) {
        if !acks.tracked.is_empty() {
            self.settle(acks.tracked.drain(..), Outcome::Ack, None);
        }
        if acks.count > 0 {
            if let Some(index) = self.return_credit(acks.count, acks.body_bytes, acks.windowed) {
                acks.owe(&self.queue, index);
            }
            (acks.count, acks.body_bytes, acks.windowed) = (0, 0, 0);
        }
    }

    /// Returns the consumer's index if the queue must be resumed for it.
    #[inline(always)]
    fn return_credit(&self, count: u64, body_bytes: u64, windowed: u64) -> Option<u32> {
        let then = self.credit.as_ref()?.ack(count, body_bytes);
        if windowed > 0
            && let Some(window) = &self.subscriber.as_ref()?.spec.window
        {
            window.refund(windowed).resume();
        }
        if then == Then::Resume { self.holder().map(|id| id.index) } else { None }
    }

    /// Settles deliveries through the turn, alone or as part of a group. The iterator may run in the turn.
    #[inline(never)]
    pub fn settle(
        &self,
        entries: impl IntoIterator<Item = Entry>,
        outcome: Outcome,
        participant: Option<Participant>,
    ) {
        let (holder, entries) = (self.holder(), entries.into_iter());
        if entries.size_hint().0 > SLICE {
            return self.settle_in_slices(entries.collect(), outcome, participant);
        }
        match participant.is_none().then(|| self.queue.turn().try_hold(Gate::Shut)).flatten() {
            Some(held) => self.queue.hold(held, |hold| {
                let (dispatcher, deferred) = hold.parts();
                dispatcher.settle(holder, outcome, entries, deferred);
            }),
            None => {
                let entries = entries.collect();
                self.queue.submit(
                    Command::Settle(Settlement { holder, outcome, entries, participant }),
                    Gate::Shut,
                );
            }
        }
    }

    #[cold]
    fn settle_in_slices(&self, entries: Chunks<Entry>, outcome: Outcome, participant: Option<Participant>) {
        let holder = self.holder();
        let command = in_slices(entries, participant, move |hold, entries, participant| {
            // No message may overtake one that a later slice puts back.
            hold.dispatcher().step().budget = 0;
            hold.apply(Command::Settle(Settlement { holder, outcome, entries: entries.into(), participant }));
        });
        self.queue.submit(command, Gate::Shut);
    }

    /// For tests: gives up deliveries whose consumer was lost. The result must go to [`Queue::release_among`].
    #[cfg(any(test, feature = "internals"))]
    pub fn give_up(&self, held: Vec<Entry>) -> Departure {
        let mut departure = Departure::default();
        held.into_iter().for_each(|entry| departure.add(self, entry));
        departure
    }

    /// Stops deliveries. What is in the ring can still be taken.
    pub fn cancel(&self) -> Answer<bool> {
        let holder = self.holder();
        self.queue
            .ask(Gate::Shut, move |hold| Ok(holder.is_some_and(|id| hold.cancel(id, End::Cancelled, true))))
    }

    /// Changes the consumer's prefetch.
    pub fn set_prefetch(&self, prefetch: u32) {
        let Some(id) = self.holder() else { return };
        self.queue.tell(Gate::Shut, move |hold| {
            let (dispatcher, deferred) = hold.parts();
            dispatcher.set_prefetch(id, prefetch, deferred);
        });
    }

    /// Pauses or resumes deliveries.
    pub fn set_paused(&self, is_paused: bool) -> Answer<()> {
        let holder = self.holder();
        self.queue.ask(Gate::Shut, move |hold| {
            let (dispatcher, deferred) = hold.parts();
            holder.into_iter().for_each(|id| dispatcher.set_paused(id, is_paused, deferred));
            Ok(())
        })
    }
}

impl PartialEq for Acker {
    fn eq(&self, other: &Acker) -> bool {
        self.queue == other.queue && self.holder() == other.holder()
    }
}
