//! What goes into one step of a queue besides its command, and what comes out: time in, effects out.

use std::any::Any;
use std::num::NonZeroU64;
use std::sync::Arc;

use super::entry::{Entry, Flag, Tally};
use super::keys::HeldKey;
use crate::message::Message;
use crate::store::Op;
use crate::sync::Counter;

/// A source of the time.
pub trait Clock: Send + Sync {
    /// The time for deadlines, in microseconds. Never zero, and never less than before. It starts from
    /// [`wall_us`](Clock::wall_us), but does not follow when that is set.
    fn now_us(&self) -> u64;

    /// The time for timestamps that people read, in microseconds since 1970.
    fn wall_us(&self) -> u64 {
        self.now_us()
    }
}

/// Stands for "no deadline".
pub const NEVER: u64 = u64::MAX;
/// For how long one reading of the clock dates all that happens in an engine.
pub const SAMPLE_US: u64 = 100_000;
/// The budget ends once this many messages are outbound.
const MAX_OUTBOUND: usize = 256;
/// Dropping more messages than this takes too long for whoever happens to hold the turn.
const MAX_DROPPED_AT_ONCE: usize = 1 << 17;

/// The clock and the limits for one step of a queue, and the effects that the step has had. The caller
/// carries those out and empties them.
pub struct Step {
    clock: Arc<dyn Clock>,
    /// Zero until the step first needs the time. A plain queue needs only the sample.
    now_us: u64,
    /// The engine's latest reading of the clock, or zero once that is [`SAMPLE_US`] old.
    sample_us: Arc<Counter>,
    /// Whether this step has taken such a reading. The caller must see to it that the reading is set to zero in time.
    pub has_sampled: bool,
    /// How many deliveries are out whose end the queue will hear of.
    pub tracked_out: u64,
    /// The queue's id in the store.
    pub(super) scope: u64,
    /// How many more messages may be delivered, expired, dropped or parked before the queue's turn is released.
    pub budget: u32,
    /// The engine's memory limit.
    pub memory_limit: u64,
    /// Whether memory is short, so that messages should be paged out early.
    pub is_memory_short: bool,
    /// Whether the store cannot write the much that it has, so that no delay should end. Only kept up while there are delays.
    pub is_store_stuck: bool,
    /// The group that new records belong to.
    pub group: Option<NonZeroU64>,
    /// Records for the store, in order.
    pub ops: Vec<Op>,
    /// Whether a publisher must wait for the next sync.
    pub needs_sync: bool,
    /// Messages that leave for other queues. Their records are still to be removed.
    pub outbound: Vec<Outbound>,
    /// Ordering keys that stay held until the group that removes their messages has committed.
    pub held_keys: Vec<HeldKey>,
    /// The messages that were outbound in earlier steps, and that the caller has yet to pass on.
    pub unforwarded: Tally,
    /// Reads that the queue is waiting for.
    pub loads: Vec<Load>,
    /// Whether the backlog asks to be told to [evict](super::Backlog::evict) once memory is short.
    pub has_become_evictable: bool,
    /// When the queue next has something to do.
    pub wake_us: u64,
    /// Values to drop after the turn, as that is slow or may run a user's code.
    pub deferred_drops: Vec<Box<dyn Any + Send>>,
    /// The same, after the queue's next tick, as these hold very many messages.
    pub garbage: Vec<Box<dyn Any + Send>>,
}

/// A message that leaves for other queues: a dead letter, or one whose delay in an exchange is over.
#[derive(Debug)]
pub struct Outbound {
    /// The message.
    pub entry: Entry,
    /// Why it leaves.
    pub reason: Reason,
    /// Whether it reached no queue before, and is being offered again.
    pub has_waited: bool,
    /// What deletes its notes. Until it has gone on, a restart brings it back and needs them.
    pub erasures: Vec<Op>,
}

/// Why a message is [`Outbound`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// A consumer turned it down.
    Rejected,
    /// It waited too long.
    Expired,
    /// The queue was at its length limit.
    MaxLength,
    /// It came back too often.
    DeliveryLimit,
    /// Its delay in an exchange is over.
    Due,
}

/// How soon somebody will take the message at the front of a queue, which decides what is read back for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    /// There is no consumer.
    None,
    /// Every consumer is full.
    Later,
    /// A consumer may have room, or a fetch waits.
    Now,
}

/// A read of the stored messages from `first` to `last`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Load {
    /// The first sequence number.
    pub first: u64,
    /// The last sequence number.
    pub last: u64,
    /// Whether this is the next page of a band's paged range, and not a set of single items.
    pub is_range: bool,
}

impl Step {
    /// For the queue whose id is `scope`.
    pub fn new(clock: Arc<dyn Clock>, sample_us: Arc<Counter>, scope: u64) -> Step {
        Step {
            clock,
            sample_us,
            has_sampled: false,
            tracked_out: 0,
            now_us: 0,
            scope,
            budget: 0,
            memory_limit: 0,
            is_memory_short: false,
            is_store_stuck: false,
            group: None,
            ops: Vec::new(),
            needs_sync: false,
            outbound: Vec::new(),
            unforwarded: Tally::default(),
            held_keys: Vec::new(),
            loads: Vec::new(),
            has_become_evictable: false,
            wake_us: NEVER,
            deferred_drops: Vec::new(),
            garbage: Vec::new(),
        }
    }

    /// Starts a step, which will read the clock again.
    #[inline]
    pub fn begin(&mut self) {
        self.now_us = 0;
    }

    /// Whether any list of effects holds something.
    #[inline]
    pub fn has_effects(&self) -> bool {
        self.ops.len()
            | self.outbound.len()
            | self.unforwarded.count as usize
            | self.loads.len()
            | self.deferred_drops.len()
            | usize::from(self.has_become_evictable)
            != 0
    }

    /// The time, which stands still during a step.
    #[inline]
    pub fn now_us(&mut self) -> u64 {
        if self.now_us == 0 {
            self.now_us = self.clock.now_us();
        }
        self.now_us
    }

    /// The time as of up to [`SAMPLE_US`] ago. It costs a load, and one step of an engine in that time a reading.
    #[inline(always)]
    pub fn sampled_us(&mut self) -> u64 {
        match self.sample_us.get() {
            0 => self.take_sample(),
            sample_us => sample_us,
        }
    }

    #[cold]
    fn take_sample(&mut self) -> u64 {
        let now_us = self.now_us();
        self.sample_us.set(now_us);
        self.has_sampled = true;
        now_us
    }

    /// The deadline for the moment at which the wall clock will show `wall_us`, unless that has come.
    pub(super) fn at_wall_us(&mut self, wall_us: u64) -> Option<u64> {
        let wait_us = wall_us.checked_sub(self.clock.wall_us()).filter(|wait_us| *wait_us > 0)?;
        // The step's own time was read earlier, and would make the deadline early.
        Some(self.clock.now_us().saturating_add(wait_us))
    }

    /// The time `wait_ms` from now.
    pub fn after_ms(&mut self, wait_ms: u64) -> u64 {
        self.now_us().saturating_add(wait_ms.saturating_mul(1000)).min(NEVER - 1)
    }

    /// Whether `time_us` has come. If not, asks to be woken then.
    #[inline]
    pub fn has_come(&mut self, time_us: u64) -> bool {
        let has_come = time_us <= self.now_us();
        if !has_come {
            self.wake_us = self.wake_us.min(time_us);
        }
        has_come
    }

    /// Takes one unit of the budget. Returns false if none was left, or enough is outbound for one step.
    #[inline]
    pub fn spend(&mut self) -> bool {
        if self.outbound.len() >= MAX_OUTBOUND {
            self.budget = 0;
        }
        let had_budget = self.budget > 0;
        self.budget = self.budget.saturating_sub(1);
        had_budget
    }

    /// Removes the records from `first` to `last`.
    pub fn remove(&mut self, first: u64, last: u64) {
        match self.ops.last_mut() {
            Some(Op::Remove { last: end, .. }) if end.wrapping_add(1) == first => *end = last,
            _ => self.ops.push(Op::Remove { scope: self.scope, first, last }),
        }
    }

    /// Ends an entry: its record goes, and its message is dropped.
    #[inline]
    pub fn discard(&mut self, entry: Entry) {
        if entry.is(Flag::Stored) {
            self.remove(entry.seq, entry.seq);
        }
        self.drop_later(entry.message);
    }

    /// Drops a message, after the turn if that could run a user's code.
    #[inline]
    pub fn drop_later(&mut self, message: Message) {
        if message.has_foreign_body() {
            self.deferred_drops.push(Box::new(message));
        }
    }

    /// Drops a value that holds about `count` messages, after the turn.
    pub(super) fn drop_all(&mut self, messages: Box<dyn Any + Send>, count: usize) {
        if count > MAX_DROPPED_AT_ONCE {
            self.garbage.push(messages);
            self.wake_us = 0;
        } else {
            self.deferred_drops.push(messages);
        }
    }

    /// Asks the store for one message. Neighbours share a read.
    pub fn load(&mut self, seq: u64) {
        match self.loads.last_mut() {
            Some(Load { last, is_range: false, .. }) if *last + 1 == seq => *last = seq,
            _ => self.loads.push(Load { first: seq, last: seq, is_range: false }),
        }
    }
}
