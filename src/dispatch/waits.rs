//! Waiting for a queue to have room or to fall idle, and ending it as a channel ends.
//!
//! A *sealed* queue refuses publishes. Once it is empty it ends its consumers, and any that come later.
//!
//! All of it is state of the turn. A consumer that holds something is marked as starved, so its last ack runs the queue.
//!
//! Models: `a_sealed_queue_delivers_all_that_it_took_and_then_ends_its_consumer`, `a_wait_for_an_empty_queue_always_ends`,
//! `a_publisher_that_waits_for_room_always_gets_it`, `room_that_is_given_up_goes_to_the_next_in_line`.

use std::iter::once;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_channel::oneshot;

use super::publish::Reservation;
use super::questions::{Answer, reply};
use super::queue::Queue;
use super::watchers::Condition;
use crate::error::{Error, ErrorKind};
use crate::message::Message;
use crate::queue::{Arrival, Rules, Tally};
use crate::sync::{Counter, Gate};

static NEXT_WATCH: Counter = Counter::new(0);

/// Ends once a condition of a queue holds, or fails once it never will. Dropping it leaves nothing in the queue.
pub struct Watch<T> {
    queue: Arc<Queue>,
    /// `None` once it has ended.
    id: Option<u64>,
    outcome: oneshot::Receiver<T>,
}

fn room_for(body_bytes: u64) -> Tally {
    Tally { count: 1, body_bytes, resident: 0 }
}

impl Queue {
    /// Whether a publish may be refused now.
    pub fn can_refuse(&self) -> bool {
        self.turn().gate() == Gate::Checked || self.has_rule(Rules::can_refuse)
    }

    /// Publishes `message` if the turn is free, and the queue has room that nobody waits for. Unlike a refusal, handing
    /// it back is not counted and makes no dead letter.
    pub fn publish_if_room(self: &Arc<Queue>, message: Message, arrival: Arrival) -> Result<(), Message> {
        let Some(held) = self.wait_for_turn(1) else { return Err(message) };
        let (room, mut unsent) = (room_for(message.body().len() as u64), Some(message));
        self.hold(held, |hold| {
            if self.ended().is_none() && !hold.is_room_awaited() && hold.dispatcher().has_room(room) {
                hold.publish(unsent.take().into_iter().map(|message| (0, message)), arrival, || None);
            }
        });
        unsent.map_or(Ok(()), Err)
    }

    /// Publishes a message into the `room` that was promised to it.
    pub fn publish_promised(self: &Arc<Queue>, mut message: Message, arrival: Arrival, room: Reservation) {
        if !self.publish_one(&mut message, arrival) {
            self.publish(once((0, message)), Arrival { is_reserved: true, ..arrival }, None);
        }
        drop(room);
    }

    /// Waits in line for room for one body of `body_bytes`. Fails if even the empty queue would have none.
    pub fn await_room(self: &Arc<Queue>, body_bytes: u64) -> Watch<Reservation> {
        let room = room_for(body_bytes);
        self.watch(Condition::Room(room), move |queue, _| Reservation::new(queue, room))
    }

    /// Waits until no message is ready, delayed or unsettled. Gives how many the queue had been sent by then.
    pub fn await_empty(self: &Arc<Queue>) -> Watch<u64> {
        self.watch(Condition::Empty, |_, published| published)
    }

    /// Answers once the dead letters that have left the queue so far are in their next queues.
    pub fn await_forwarded(self: &Arc<Queue>) -> Answer<()> {
        let (sender, answer) = Answer::pending(self);
        self.tell(Gate::Open, |hold| hold.after_forwarding(|hold| reply(hold, |_| Ok(()), sender)));
        answer
    }

    /// Waits until the queue has no consumer.
    pub fn await_unused(self: &Arc<Queue>) -> Watch<()> {
        self.watch(Condition::Unused, |_, _| ())
    }

    fn watch<T: Send + 'static>(
        self: &Arc<Queue>,
        condition: Condition,
        outcome_of: impl FnOnce(Arc<Queue>, u64) -> T + Send + 'static,
    ) -> Watch<T> {
        let (id, queue, (sender, outcome)) = (NEXT_WATCH.add(1), Arc::downgrade(self), oneshot::channel());
        let notify = Box::new(move |published: u64| {
            drop(queue.upgrade().map(|queue| sender.send(outcome_of(queue, published))));
        });
        self.tell(Gate::Open, move |hold| hold.watchers().add(id, condition, notify));
        Watch { queue: Arc::clone(self), id: Some(id), outcome }
    }

    /// Seals the queue. Messages that other queues forward to it, or that have been promised room, still go in.
    pub fn seal(self: &Arc<Queue>) -> Answer<()> {
        self.ask(Gate::Checked, |hold| {
            hold.queue().check_not_stream("closing")?;
            hold.queue().mark_sealed();
            hold.dispatcher().seal();
            hold.watchers();
            Ok(())
        })
    }

    /// Why the queue takes no publish: it has stopped, is sealed, or else is full.
    #[cold]
    pub fn why_refused(&self) -> Error {
        match self.ended() {
            Some(error) => error.clone(),
            None if self.is_sealed() => Error::new(ErrorKind::Closed, format!("{self} is closed")),
            None => Error::new(ErrorKind::QueueFull, format!("{self} is at its length limit")),
        }
    }
}

impl<T> Future for Watch<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T, Error>> {
        let outcome = ready!(Pin::new(&mut self.outcome).poll(context));
        self.id = None;
        Poll::Ready(outcome.map_err(|_| self.queue.why_refused()))
    }
}

impl<T> Drop for Watch<T> {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.queue.tell(Gate::Open, move |hold| {
                let notify = hold.watchers().remove(id);
                hold.deferred().drop_later(notify);
            });
        }
    }
}
