//! The direct path: a publisher hands its message to a consumer itself, and waits for no other thread.
//!
//! A publisher that finds the queue's gate open loads the snapshot of the consumers, takes a sequence
//! number, advances the round-robin counter and sends to that consumer's ring. It looks at the gate again
//! just before the commit, after it has read the consumer's credit. So it overtakes no message that was
//! left for the turn before it began, and never takes the credit of one that is being requeued.
//!
//! Whatever it cannot send goes back to its caller, who takes it to the turn under a new number.

use std::cell::RefCell;
use std::sync::Arc;

use super::window::SharedWindow;
use crate::message::Message;
use crate::queue::{Arrival, Entry, Intake};
use crate::sync::{Counter, Generation, RoundRobin, Sent, Sequence, SharedRing, Snapshot, thread_local};

/// How many consumers a publisher tries before it leaves the search to the turn, which knows who has room.
const MAX_TRIES: usize = 16;

/// How many queues' consumers a thread keeps in its cache.
const CACHED_SETS: usize = 16;
const MAX_CACHED_TARGETS: usize = 16;

/// What direct publishers share.
pub(super) struct DirectPath {
    /// Unlike the queue's own id, it is unique among all engines of the process.
    id: u64,
    /// Counts the changes to `consumers`.
    generation: Generation,
    consumers: Snapshot<Option<ConsumerSet>>,
    sequence: Sequence,
}

/// A thread's own reference to a snapshot, which spares it the two atomic operations of loading one.
struct Cached {
    /// The direct path's id, and its generation.
    version: (u64, u64),
    consumers: Arc<Option<ConsumerSet>>,
}

thread_local! {
    static CACHE: [RefCell<Option<Cached>>; CACHED_SETS] = Default::default();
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
    /// Whether its ring leads to an event loop, and so keeps a file descriptor open.
    pub(super) is_remote: bool,
}

/// The queue, as one direct publish knows it.
pub(super) trait Gatekeeper {
    /// Whether the gate is open now.
    fn is_open(&self) -> bool;

    /// Has the turn count the memory in the ring of the consumer at `index`, without waiting for it.
    fn weigh(&self, index: u32);
}

impl Default for DirectPath {
    fn default() -> DirectPath {
        static IDS: Counter = Counter::new(0);
        let (generation, consumers, sequence) = Default::default();
        DirectPath { id: IDS.add(1), generation, consumers, sequence }
    }
}

impl DirectPath {
    /// For the turn, while the gate is shut.
    pub(super) fn set_consumers(&self, consumers: ConsumerSet) {
        self.consumers.store(Some(consumers));
        self.generation.advance();
    }

    /// For the turn, while the gate is shut.
    pub(super) fn clear_consumers(&self) {
        if self.consumers.load().is_some() {
            self.consumers.store(None);
            self.generation.advance();
        }
    }

    pub(super) fn sequence(&self) -> &Sequence {
        &self.sequence
    }

    /// For a caller that has found the gate open. Takes `message` and returns true, unless it has to go through the turn.
    #[inline(always)]
    pub(super) fn send(&self, message: &mut Message, arrival: Arrival, queue: &impl Gatekeeper) -> bool {
        let version = (self.id, self.generation.get());
        let is_sent = CACHE.try_with(
            #[inline(always)]
            |cache| match &*cache[self.id as usize % CACHED_SETS].borrow() {
                Some(cached) if cached.version == version => {
                    Some(self.send_to(&cached.consumers, message, arrival, queue))
                }
                _ => None,
            },
        );
        is_sent.ok().flatten().unwrap_or_else(|| self.send_and_cache(version, message, arrival, queue))
    }

    #[inline(never)]
    fn send_and_cache(
        &self,
        version: (u64, u64),
        message: &mut Message,
        arrival: Arrival,
        queue: &impl Gatekeeper,
    ) -> bool {
        let consumers = self.consumers.load();
        let is_sent = self.send_to(&consumers, message, arrival, queue);
        if (**consumers).as_ref().is_some_and(ConsumerSet::may_be_cached) {
            let cached = Cached { version, consumers: Arc::clone(&consumers) };
            // The entry is borrowed if this publish comes from a waker that another has called.
            let replace = |entry: &RefCell<Option<Cached>>| entry.try_borrow_mut().ok()?.replace(cached);
            drop(CACHE.try_with(|cache| replace(&cache[self.id as usize % CACHED_SETS])));
        }
        is_sent
    }

    #[inline(always)]
    fn send_to(
        &self,
        consumers: &Option<ConsumerSet>,
        message: &mut Message,
        arrival: Arrival,
        queue: &impl Gatekeeper,
    ) -> bool {
        if let Some(consumers) = consumers
            && consumers.intake.needs_no_rule(message, arrival)
            && let Some(seq) = self.sequence.take(1)
        {
            return consumers.send(seq, message, arrival, queue);
        }
        false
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
        if let [only] = &consumers.targets[..]
            && !only.is_windowed()
        {
            sent = consumers.send_run(only, first_seq, messages, arrival, queue);
        } else {
            for ((_, message), seq) in messages.iter_mut().zip(first_seq..) {
                if !consumers.send(seq, message, arrival, queue) {
                    break;
                }
                sent += 1;
            }
        }
        messages.drain(..sent);
    }
}

impl ConsumerSet {
    /// A thread that has stopped publishing keeps what it has cached, so that must be little.
    fn may_be_cached(&self) -> bool {
        self.targets.len() <= MAX_CACHED_TARGETS && !self.targets.iter().any(|target| target.is_remote)
    }

    /// Sends to the next consumer that has room.
    #[inline(always)]
    fn send(&self, seq: u64, message: &mut Message, arrival: Arrival, queue: &impl Gatekeeper) -> bool {
        let (before, Some(target)) = self.advance() else { return false };
        target.send(seq, message, arrival, queue)
            || self.send_to_another((seq, message), before, target, arrival, queue)
    }

    #[inline(never)]
    fn send_to_another<'a>(
        &'a self,
        (seq, message): (u64, &mut Message),
        before: u32,
        mut tried: &'a Target,
        arrival: Arrival,
        queue: &impl Gatekeeper,
    ) -> bool {
        let mut position = self.position_from(tried.index);
        for _ in 1..self.targets.len().min(MAX_TRIES) {
            // A consumer under a shared prefetch may well have room, and only the turn can spend that.
            if tried.is_windowed() || !queue.is_open() {
                break;
            }
            // The counter is not asked again: others may have moved it, and then a consumer would be missed.
            position = self.position_after(position);
            let next = &self.targets[position];
            self.round_robin.move_from(tried.index + 1, next.index + 1);
            if next.send(seq, message, arrival, queue) {
                return true;
            }
            tried = next;
        }
        self.round_robin.move_from(tried.index + 1, before);
        false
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
        match only.ring.send_all(
            messages.len(),
            #[inline(always)]
            |at| Entry::plain(first_seq + at as u64, messages[at].1.take()),
            arrival.is_unrouted,
            || queue.is_open(),
        ) {
            Ok(sent) => {
                only.follow_up(sent, queue);
                self.round_robin.advance(|_| (only.index + 1, ()));
                sent.count as usize
            }
            Err(drawn) => {
                messages.iter_mut().zip(drawn).for_each(|((_, message), entry)| *message = entry.message);
                0
            }
        }
    }

    /// Moves the round-robin counter past the next consumer that is not known to be full. Returns what the
    /// counter was, and that consumer.
    #[inline(always)]
    fn advance(&self) -> (u32, Option<&Target>) {
        if let [only] = &self.targets[..] {
            return self.round_robin.advance(|_| (only.index + 1, Some(only)));
        }
        self.round_robin.advance(
            #[inline(always)]
            |from| {
                let mut position = self.position_from(from);
                for _ in 0..self.targets.len().min(MAX_TRIES) {
                    let target = &self.targets[position];
                    if !target.ring.is_still_full() {
                        return (target.index + 1, Some(target));
                    }
                    position = self.position_after(position);
                }
                (from, None)
            },
        )
    }

    #[inline(always)]
    fn position_after(&self, position: usize) -> usize {
        if position + 1 == self.targets.len() { 0 } else { position + 1 }
    }

    /// The position in `targets` of the first at or after `index`, going round to the start if need be.
    #[inline(always)]
    fn position_from(&self, index: u32) -> usize {
        // Unless a consumer has left, each index is its own position.
        if self.targets.get(index as usize).is_some_and(|target| target.index == index) {
            return index as usize;
        }
        if self.targets.last().is_none_or(|last| last.index < index) {
            return 0;
        }
        self.targets.partition_point(|target| target.index < index)
    }
}

impl Target {
    #[inline(always)]
    fn is_windowed(&self) -> bool {
        self.window.as_ref().is_some_and(|window| window.limit() != 0)
    }

    /// Takes `message` if it returns true.
    #[inline(always)]
    fn send(&self, seq: u64, message: &mut Message, arrival: Arrival, queue: &impl Gatekeeper) -> bool {
        if self.is_windowed() {
            return false;
        }
        match self.ring.send(
            #[inline(always)]
            || Entry::plain(seq, message.take()),
            arrival.is_unrouted,
            || queue.is_open(),
        ) {
            Ok(sent) => {
                self.follow_up(sent, queue);
                true
            }
            Err(drawn) => {
                drawn.into_iter().for_each(|entry| *message = entry.message);
                false
            }
        }
    }

    #[inline(always)]
    fn follow_up(&self, sent: Sent, queue: &impl Gatekeeper) {
        if sent.is_heavy {
            queue.weigh(self.index);
        }
    }
}
