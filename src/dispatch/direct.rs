//! The direct path: a publisher hands its message to a consumer itself, and waits for no other thread.
//!
//! A publisher that finds the queue's gate open loads the snapshot of the consumers, takes a sequence
//! number, advances the round-robin counter and sends to that consumer's ring. It looks at the gate again
//! just before the commit, after it has read the consumer's credit. So it overtakes no message that was
//! left for the turn before it began, and never takes the credit of one that is being requeued.
//!
//! Whatever it cannot send goes back to its caller, who takes it to the turn under a new number.

use std::sync::Arc;

use super::window::SharedWindow;
use crate::message::Message;
use crate::queue::{Arrival, Entry, Intake};
use crate::sync::{RoundRobin, Sequence, SharedRing, Snapshot};

/// How many consumers a publisher tries before it leaves the search to the turn, which knows who has room.
const MAX_TRIES: usize = 16;

/// What direct publishers share.
#[derive(Default)]
pub(super) struct DirectPath {
    consumers: Snapshot<Option<ConsumerSet>>,
    sequence: Sequence,
}

/// The consumers of the highest priority that take deliveries.
pub(super) struct ConsumerSet {
    /// Ascending by index, and never empty.
    pub(super) targets: Box<[Target]>,
    pub(super) round_robin: Arc<RoundRobin>,
    pub(super) intake: Intake,
}

/// One consumer, as a direct publisher knows it.
pub(super) struct Target {
    pub(super) index: u32,
    pub(super) ring: SharedRing<Entry>,
    pub(super) window: Option<Arc<SharedWindow>>,
}

/// The queue, as one direct publish knows it.
pub(super) trait Gatekeeper {
    /// Whether the gate is open now.
    fn is_open(&self) -> bool;

    /// Has the turn count the memory in the ring of the consumer at `index`, without waiting for it.
    fn weigh(&self, index: u32);
}

impl DirectPath {
    /// For the turn, while the gate is shut.
    pub(super) fn set_consumers(&self, consumers: ConsumerSet) {
        self.consumers.store(Some(consumers));
    }

    /// For the turn, while the gate is shut.
    pub(super) fn clear_consumers(&self) {
        if self.consumers.load().is_some() {
            self.consumers.store(None);
        }
    }

    pub(super) fn sequence(&self) -> &Sequence {
        &self.sequence
    }

    /// For a caller that has found the gate open.
    ///
    /// # Errors
    ///
    /// The message, if it has to go through the turn.
    #[inline(always)]
    pub(super) fn send(
        &self,
        message: Message,
        arrival: Arrival,
        queue: &impl Gatekeeper,
    ) -> Result<(), Message> {
        let consumers = self.consumers.load();
        if let Some(consumers) = &**consumers
            && consumers.intake.needs_no_rule(&message, arrival)
            && let Some(seq) = self.sequence.take(1)
        {
            return consumers.send(Entry::plain(seq, message), arrival, queue).map_err(|entry| entry.message);
        }
        Err(message)
    }

    /// Like [`send`](DirectPath::send) for each of `messages` in order, until one fails. It and the rest stay.
    pub(super) fn send_all(
        &self,
        messages: &mut Vec<(u32, Message)>,
        arrival: Arrival,
        queue: &impl Gatekeeper,
    ) {
        let consumers = self.consumers.load();
        let Some(consumers) = &**consumers else { return };
        if !messages.iter().all(|(_, message)| consumers.intake.needs_no_rule(message, arrival)) {
            return;
        }
        let Some(first_seq) = self.sequence.take(messages.len() as u64) else { return };
        let mut sent = 0;
        if let [only] = &consumers.targets[..] {
            sent = consumers.send_run(only, first_seq, messages, arrival, queue);
        } else {
            for ((_, message), seq) in messages.iter_mut().zip(first_seq..) {
                if let Err(unsent) = consumers.send(Entry::plain(seq, message.take()), arrival, queue) {
                    *message = unsent.message;
                    break;
                }
                sent += 1;
            }
        }
        messages.drain(..sent);
    }
}

impl ConsumerSet {
    /// Sends to the next consumer that has room.
    #[inline(always)]
    fn send(&self, entry: Entry, arrival: Arrival, queue: &impl Gatekeeper) -> Result<(), Entry> {
        let (before, target) = self.advance();
        target
            .send_one(entry, arrival, queue)
            .or_else(|entry| self.send_to_another(entry, before, target, arrival, queue))
    }

    #[inline(never)]
    fn send_to_another<'a>(
        &'a self,
        mut entry: Entry,
        before: u32,
        mut tried: &'a Target,
        arrival: Arrival,
        queue: &impl Gatekeeper,
    ) -> Result<(), Entry> {
        let mut position = self.position_from(tried.index);
        for _ in 1..self.targets.len().min(MAX_TRIES) {
            // A consumer under a shared prefetch may well have room, and only the turn can spend that.
            if tried.is_windowed() || !queue.is_open() {
                break;
            }
            // The counter is not asked again: others may have moved it, and then a consumer would be missed.
            position = (position + 1) % self.targets.len();
            let next = &self.targets[position];
            self.round_robin.move_from(tried.index + 1, next.index + 1);
            match next.send_one(entry, arrival, queue) {
                Ok(()) => return Ok(()),
                Err(unsent) => (entry, tried) = (unsent, next),
            }
        }
        self.round_robin.move_from(tried.index + 1, before);
        Err(entry)
    }

    /// Sends as many of `messages` as `only` has room for, in one commit, and returns how many that was.
    #[inline(always)]
    fn send_run(
        &self,
        only: &Target,
        first_seq: u64,
        messages: &mut [(u32, Message)],
        arrival: Arrival,
        queue: &impl Gatekeeper,
    ) -> usize {
        let entries =
            messages.iter_mut().zip(first_seq..).map(|((_, message), seq)| Entry::plain(seq, message.take()));
        match only.send(entries, arrival, queue) {
            Ok(count) => {
                self.advance();
                count as usize
            }
            Err(drawn) => {
                messages.iter_mut().zip(drawn).for_each(|((_, message), entry)| *message = entry.message);
                0
            }
        }
    }

    /// Moves the round-robin counter past the next consumer. Returns what it was, and that consumer.
    #[inline(always)]
    fn advance(&self) -> (u32, &Target) {
        self.round_robin.advance(|from| {
            let target = &self.targets[self.position_from(from)];
            (target.index + 1, target)
        })
    }

    /// The position in `targets` of the first at or after `index`, going round to the start if need be.
    #[inline(always)]
    fn position_from(&self, index: u32) -> usize {
        let position = self.targets.partition_point(|target| target.index < index);
        if position == self.targets.len() { 0 } else { position }
    }
}

impl Target {
    #[inline(always)]
    fn is_windowed(&self) -> bool {
        self.window.as_ref().is_some_and(|window| window.limit() != 0)
    }

    #[inline(always)]
    fn send_one(&self, entry: Entry, arrival: Arrival, queue: &impl Gatekeeper) -> Result<(), Entry> {
        let mut entry = Some(entry).into_iter();
        match self.send(&mut entry, arrival, queue) {
            Ok(_) => Ok(()),
            Err(mut drawn) => Err(entry.next().or_else(|| drawn.pop()).expect("what is not sent comes back")),
        }
    }

    #[inline(always)]
    fn send(
        &self,
        entries: impl Iterator<Item = Entry>,
        arrival: Arrival,
        queue: &impl Gatekeeper,
    ) -> Result<u64, Vec<Entry>> {
        if self.is_windowed() {
            return Err(Vec::new());
        }
        let sent = self.ring.send(entries, arrival.is_unrouted, || queue.is_open())?;
        if sent.is_heavy {
            queue.weigh(self.index);
        }
        Ok(sent.count)
    }
}
