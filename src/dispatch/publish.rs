//! The ways to publish to a queue. Each tries the direct path if it may, and otherwise goes to the turn.

use std::hint::spin_loop;
use std::iter::once;
use std::sync::Arc;

use super::chunks::Chunks;
use super::direct::Gatekeeper;
use super::forward::Messages;
use super::group::Participant;
use super::hold::{HeldTurn, SLICE};
use super::queue::{Command, Queue, with_spares};
use super::slices::in_slices;
use crate::error::Error;
use crate::message::Message;
use crate::queue::{Arrival, Tally};
use crate::sync::{FastPath, Gate, Pledge, Receipt};

/// How often a publisher looks again at a held turn before it leaves a command. A hold is usually
/// shorter than the trip of a command between two cores, and a holder that is fed one command after
/// another never gets away to do its own work.
const LOOKS: u32 = if cfg!(leveret_loom) { 0 } else { 4 };
/// About a microsecond. Publishers that took turns message by message would spend their time moving the
/// queue's state between their cores.
const PAUSES_PER_LOOK: u32 = 48;
/// An inbox longer than this means that the holder is not running, so looking again would be in vain.
const SHORT_INBOX_BYTES: u64 = 1024;

/// Room that a queue has promised. Dropping it gives the room back.
pub struct Reservation {
    queue: Arc<Queue>,
    room: Tally,
}

/// Why [`Queue::offer`] did not publish a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unsent {
    /// The queue is at its length limit.
    Full,
    /// The queue has stopped.
    Ended,
    /// Another thread has the turn, so the verdict cannot be had at once.
    Busy,
}

/// Unlike `once((index, message))` it keeps the message apart from its index. The compiler copies that pair
/// in pieces that straddle words, which stalls the processor.
#[inline(always)]
fn single(index: u32, message: Message) -> impl ExactSizeIterator<Item = (u32, Message)> {
    once(message).map(move |message| (index, message))
}

impl Gatekeeper for Arc<Queue> {
    #[inline(always)]
    fn is_open(&self) -> bool {
        self.turn().gate() == Gate::Open
    }

    #[cold]
    fn weigh(&self, index: u32) {
        self.tell(Gate::Open, move |hold| hold.dispatcher().weigh(index));
    }
}

impl Queue {
    /// Publishes one message, if the queue is sure to take it. It never waits for the turn to be released.
    ///
    /// Returns false, and leaves `message` as it is, if the queue has a limit that refuses, or has stopped, or is about
    /// to do either. The message is lent and not moved, so that it is copied only once, to where it stays.
    #[inline(always)]
    #[must_use = "the message may not have been taken"]
    pub fn publish_one(self: &Arc<Queue>, message: &mut Message, arrival: Arrival) -> bool {
        match self.turn().gate() {
            Gate::Open if self.direct().send(message, arrival, self) => true,
            Gate::Open | Gate::Shut => self.publish_one_in_turn(message, arrival),
            Gate::Checked => false,
        }
    }

    #[inline(never)]
    fn publish_one_in_turn(self: &Arc<Queue>, message: &mut Message, arrival: Arrival) -> bool {
        let held = match self.wait_for_turn(1) {
            Some(held) => match self.hold_to_append(held, message, arrival) {
                Ok(()) => return true,
                Err(held) => Some(held),
            },
            None => None,
        };
        self.publish_one_by_rules(held, message, arrival)
    }

    #[inline(never)]
    fn publish_one_by_rules(
        self: &Arc<Queue>,
        held: Option<HeldTurn<'_>>,
        message: &mut Message,
        arrival: Arrival,
    ) -> bool {
        let sent = self.publish_in_turn(held, single(0, message.take()), arrival);
        sent.map_err(|mut unsent| (_, *message) = unsent.pop().expect("what is not sent comes back")).is_ok()
    }

    /// Publishes messages with no other's between them, if the queue is sure to take them.
    ///
    /// # Errors
    ///
    /// The messages, if the queue has a limit that refuses, or has stopped, or is about to do either.
    #[inline(always)]
    pub fn publish_unchecked(
        self: &Arc<Queue>,
        messages: impl ExactSizeIterator<Item = (u32, Message)>,
        arrival: Arrival,
    ) -> Result<(), Messages> {
        self.publish_in_turn(self.wait_for_turn(messages.len()), messages, arrival)
    }

    #[inline(always)]
    fn publish_in_turn(
        self: &Arc<Queue>,
        held: Option<HeldTurn<'_>>,
        messages: impl ExactSizeIterator<Item = (u32, Message)>,
        arrival: Arrival,
    ) -> Result<(), Messages> {
        match held {
            Some(held) if held.gate() != Gate::Checked => {
                self.hold(held, |hold| _ = hold.publish(messages, arrival, || None));
                Ok(())
            }
            held => self.leave_unchecked(held, messages.collect(), arrival),
        }
    }

    #[inline(never)]
    fn leave_unchecked(
        self: &Arc<Queue>,
        held: Option<HeldTurn<'_>>,
        messages: Messages,
        arrival: Arrival,
    ) -> Result<(), Messages> {
        self.run_won(held);
        let command = self.queued(messages, arrival, None, None);
        match with_spares(|spares| self.turn().submit_unchecked(command, spares)) {
            Ok(held) => {
                self.run_won(held);
                Ok(())
            }
            Err(Some(Command::Publish(publish))) => {
                self.unqueue(&publish);
                Err(publish.messages)
            }
            Err(_) => unreachable!("the turn hands back the command that it was given"),
        }
    }

    /// Publishes one message if its verdict can be had at once.
    ///
    /// # Errors
    ///
    /// Why the message did not go in.
    pub fn offer(self: &Arc<Queue>, message: &Message, arrival: Arrival) -> Result<(), Unsent> {
        let copy = message.clone();
        let held = self.wait_for_turn(1).ok_or(Unsent::Busy)?;
        let mut unsent = Some(Unsent::Ended);
        self.hold(held, |hold| match self.ended() {
            Some(_) => hold.deferred().drop_later(copy),
            None => unsent = hold.publish(single(0, copy), arrival, || None).then_some(Unsent::Full),
        });
        unsent.map_or(Ok(()), Err)
    }

    /// Publishes one message, which `receipt` knows by `index`.
    pub fn publish_confirmed(
        self: &Arc<Queue>,
        index: u32,
        mut message: Message,
        arrival: Arrival,
        receipt: &Receipt,
    ) {
        if !(self.is_open() && self.direct().send(&mut message, arrival, self)) {
            self.publish(single(index, message), arrival, Some(receipt));
        }
    }

    /// Like [`publish`](Queue::publish), but other publishers' messages may come between these, which
    /// lets them take the direct path. Leaves `messages` empty.
    #[inline]
    pub fn publish_each(
        self: &Arc<Queue>,
        messages: &mut Vec<(u32, Message)>,
        arrival: Arrival,
        receipt: Option<&Receipt>,
    ) {
        if self.is_open() {
            self.direct().send_all(messages, arrival, self);
        }
        if !messages.is_empty() {
            self.publish(messages.drain(..), arrival, receipt);
        }
    }

    /// Publishes messages in order, in one hold of the turn. `receipt` learns by their indexes which were
    /// not taken, and completes once the rest are safe. The iterator may run in the turn, and must not panic.
    #[inline]
    pub fn publish(
        self: &Arc<Queue>,
        messages: impl ExactSizeIterator<Item = (u32, Message)>,
        arrival: Arrival,
        receipt: Option<&Receipt>,
    ) {
        let share = || receipt.map(Receipt::share);
        let Some(held) = self.wait_for_turn(messages.len()) else {
            return self.submit(self.queued(messages.collect(), arrival, share(), None), Gate::Shut);
        };
        let pledge = receipt.map(Receipt::pledge);
        self.hold(held, |hold| {
            hold.publish(messages, arrival, share);
            pledge.into_iter().for_each(Pledge::keep);
        });
    }

    /// Wins the turn with the gate shut, unless it stays held or publishes have to wait in the inbox. `count` is how
    /// many messages there are to publish.
    #[inline(always)]
    pub(super) fn wait_for_turn(self: &Arc<Queue>, count: usize) -> Option<HeldTurn<'_>> {
        let mut held = self.turn().try_hold(Gate::Shut).or_else(|| self.retry_turn(count == 1))?;
        if held.state().dispatcher.backlog().holds_publishes() {
            self.run_won(Some(held));
            return None;
        }
        Some(held)
    }

    /// A command costs a single message far more than its publish would, so that is worth offering the core
    /// to the holder, which may be waiting for one.
    #[inline(never)]
    fn retry_turn(&self, may_yield: bool) -> Option<HeldTurn<'_>> {
        if self.inbox_bytes() > SHORT_INBOX_BYTES || !FastPath::LookAgain.is_on() {
            return None;
        }
        (0..LOOKS).find_map(|look| {
            if may_yield && look > 0 {
                std::thread::yield_now();
            }
            (0..PAUSES_PER_LOOK).for_each(|_| spin_loop());
            (!self.turn().is_held()).then(|| self.turn().try_hold(Gate::Shut)).flatten()
        })
    }

    /// Publishes as part of a group. The messages are not refused: `room` stands for them if they could be.
    pub fn publish_in(
        self: &Arc<Queue>,
        participant: Participant,
        messages: impl Into<Chunks<Message>>,
        arrival: Arrival,
        room: Option<Reservation>,
    ) {
        self.submit(self.queued_in(participant, messages.into(), arrival), Gate::Shut);
        drop(room);
    }

    /// Like [`publish_in`](Queue::publish_in), but leaves the work to the timer thread.
    pub fn publish_in_later(
        self: &Arc<Queue>,
        participant: Participant,
        messages: impl Into<Chunks<Message>>,
        arrival: Arrival,
        room: Option<Reservation>,
    ) {
        self.leave(self.queued_in(participant, messages.into(), arrival), Gate::Shut);
        self.leave(Command::Call(Box::new(|_, _, after| after.deferred.drop_later(room))), Gate::Shut);
        self.run_later();
    }

    fn queued_in(&self, participant: Participant, messages: Chunks<Message>, arrival: Arrival) -> Command {
        let queued = move |queue: &Queue, chunk: Vec<Message>, participant: Option<Participant>| {
            let messages = chunk.into_iter().map(|message| (0, message)).collect();
            queue.queued(messages, Arrival { is_reserved: true, ..arrival }, None, participant)
        };
        if messages.len() <= SLICE {
            return queued(self, messages.into_chunks().next().unwrap_or_default(), Some(participant));
        }
        in_slices(messages, Some(participant), move |hold, chunk, participant| {
            let command = queued(hold.queue(), chunk, participant);
            hold.apply(command);
        })
    }

    /// Asks for room for a transaction's messages. `None` if there is not enough.
    pub async fn reserve(self: &Arc<Queue>, room: Tally) -> Result<Option<Reservation>, Error> {
        self.ask(Gate::Shut, move |hold| {
            let fits = hold.dispatcher().reserve(room);
            Ok(fits.then(|| Reservation::new(Arc::clone(hold.queue()), room)))
        })
        .await
    }

    /// Like [`reserve`](Queue::reserve), but only a queue that is sealed says no.
    pub async fn reserve_past_limit(self: &Arc<Queue>, room: Tally) -> Result<Option<Reservation>, Error> {
        self.ask(Gate::Shut, move |hold| {
            Ok((!hold.dispatcher().is_sealed()).then(|| {
                hold.dispatcher().edit(|backlog, _, _| backlog.reserve(room));
                Reservation::new(Arc::clone(hold.queue()), room)
            }))
        })
        .await
    }
}

impl Reservation {
    /// For `room` that `queue` has just reserved.
    pub(super) fn new(queue: Arc<Queue>, room: Tally) -> Reservation {
        Reservation { queue, room }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let room = self.room;
        self.queue.tell(Gate::Shut, move |hold| {
            if hold.queue().ended().is_none() {
                hold.dispatcher().edit(|backlog, _, _| backlog.unreserve(room));
            }
        });
    }
}
