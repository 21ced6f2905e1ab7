//! A message in a queue, with or without its body at hand.

use super::step::Step;
use crate::message::Message;
pub(super) use crate::store::BAND_SHIFT;
use crate::store::ROW_FLAG;

/// The low bits of an entry's state are a time; the top eight are flags.
const TIME_MASK: u64 = (1 << 56) - 1;

/// A shorter body is not worth shedding.
const MIN_SHED_BYTES: u64 = 64;

/// A message with its sequence number, flags and expiry in one queue. With the ticket of a ring's slot it
/// fills a cache line.
#[derive(Clone, Debug)]
#[repr(C)]
pub struct Entry {
    /// Orders the queue: lower goes first. Never used twice.
    pub seq: u64,
    pub(super) state: u64,
    /// What was published.
    pub message: Message,
}

/// One fact about an [`Entry`].
#[derive(Clone, Copy, Debug)]
#[repr(u64)]
pub enum Flag {
    /// A consumer may have received it before.
    Redelivered = 1 << 56,
    /// The store has a record of it.
    Stored = 1 << 57,
    /// Its queue must hear how it is settled. Other entries are acked without the turn.
    Tracked = 1 << 58,
    /// Its delivery spent shared prefetch.
    Windowed = 1 << 59,
    /// Its delivery has a consumer timeout running.
    Timed = 1 << 60,
    /// It came from another queue, so its `x-death` header is the engine's own and not a client's.
    Forwarded = 1 << 61,
    /// It is out with a consumer, and has left its body to the store. See [`Entry::shed_body`].
    Bodiless = 1 << 62,
}

/// In a record's `meta`: the message has not joined the line, and the time bits say when it may. A start
/// needs that time, so the store keeps a row for the message.
pub(super) const WAITING: u64 = ROW_FLAG;
/// Beside [`WAITING`]: the record is the backup of a duplicate.
pub(super) const BACKUP: u64 = 1 << 56;
/// Beside [`WAITING`]: the record is a dead letter that has reached no queue yet.
pub(super) const UNROUTED: u64 = 1 << 57;

impl Entry {
    /// An entry with no flag and no expiry.
    #[inline(always)]
    pub fn plain(seq: u64, message: Message) -> Entry {
        Entry { seq, state: 0, message }
    }

    /// The same entry, moved through registers and not through the stack.
    #[inline(always)]
    pub fn by_words(self) -> Entry {
        Entry { seq: self.seq, state: self.state, message: self.message.by_words() }
    }

    /// Whether `flag` holds.
    #[inline]
    pub fn is(&self, flag: Flag) -> bool {
        self.state & flag as u64 != 0
    }

    /// Whether somebody may have seen it before.
    #[inline]
    pub fn is_redelivered(&self) -> bool {
        self.is(Flag::Redelivered)
    }

    /// Sets or clears `flag`.
    #[inline]
    pub fn mark(&mut self, flag: Flag, holds: bool) {
        self.state = if holds { self.state | flag as u64 } else { self.state & !(flag as u64) };
    }

    /// The size that limits and prefetch count.
    #[inline(always)]
    pub fn body_bytes(&self) -> u64 {
        self.message.body().len() as u64
    }

    /// For a delivery that has been sent: drops the body if the store has it, and returns whether it did. The head
    /// stays, as settling needs the keys in it. In the body's place are its size and the weight that was shed.
    ///
    /// A timed delivery is left alone while its queue may hold the body too, as nothing would count it then.
    pub fn shed_body(&mut self) -> bool {
        let is_shed = self.is(Flag::Stored)
            && !(self.is(Flag::Bodiless) || (self.is(Flag::Timed) && self.message.holders() > 1))
            && self.body_bytes() >= MIN_SHED_BYTES;
        if is_shed {
            let stub = |shed_bytes: usize| {
                Message::copied(
                    self.message.head(),
                    &(self.body_bytes() | (shed_bytes as u64) << 32).to_le_bytes(),
                )
            };
            self.message = stub(self.message.weight() - stub(0).weight());
            self.mark(Flag::Bodiless, true);
        }
        is_shed
    }

    /// Undoes [`shed_body`](Entry::shed_body), given the message as the store has it.
    pub fn restore_body(&mut self, stored: &Message) {
        self.message = stored.with_head(self.message.head());
        self.mark(Flag::Bodiless, false);
    }

    /// Like [`body_bytes`](Entry::body_bytes), for an entry that may have shed its body.
    #[inline]
    pub fn sent_body_bytes(&self) -> u64 {
        if self.is(Flag::Bodiless) { self.stub() & u64::from(u32::MAX) } else { self.body_bytes() }
    }

    /// How much more it weighed before it shed its body, if it has.
    pub fn shed_bytes(&self) -> u64 {
        if self.is(Flag::Bodiless) { self.stub() >> 32 } else { 0 }
    }

    fn stub(&self) -> u64 {
        self.message.body().try_into().map_or(0, u64::from_le_bytes)
    }

    /// When it expires, in microseconds since 1970.
    #[inline]
    pub fn expires_us(&self) -> Option<u64> {
        expires_us(self.state)
    }
}

/// The part of an entry's state that the store keeps.
#[inline]
pub(super) fn stored_state(state: u64) -> u64 {
    state & (TIME_MASK | Flag::Forwarded as u64)
}

/// A time as an entry's state holds it.
#[inline]
pub(super) fn time_state(time_us: u64) -> u64 {
    time_us.min(TIME_MASK)
}

#[inline]
pub(super) fn expires_us(state: u64) -> Option<u64> {
    Some(state & TIME_MASK).filter(|time| *time != 0)
}

/// What an [`Item`] takes by itself. The tree or deque that holds it may be half empty, and so take as much again.
const ITEM_BYTES: u64 = 64;

/// An entry that waits outside the bands. It is `Cold` while only the store has its message, and `asked`
/// once a read of that is under way.
#[derive(Debug)]
pub(super) enum Item {
    Warm(Entry),
    Cold { seq: u64, state: u64, body_bytes: u32, asked: bool },
}

impl Item {
    /// With `evict`, drops the message from memory if the store has it.
    pub(super) fn new(entry: Entry, evict: bool, step: &mut Step) -> Item {
        if (evict && entry.is(Flag::Stored)) || entry.is(Flag::Bodiless) {
            let (body_bytes, state) =
                (entry.sent_body_bytes() as u32, entry.state & !(Flag::Bodiless as u64));
            step.drop_later(entry.message);
            Item::Cold { seq: entry.seq, state, body_bytes, asked: false }
        } else {
            Item::Warm(entry)
        }
    }

    #[inline]
    pub(super) fn seq(&self) -> u64 {
        let (Item::Warm(Entry { seq, .. }) | Item::Cold { seq, .. }) = self;
        *seq
    }

    fn state(&self) -> u64 {
        let (Item::Warm(Entry { state, .. }) | Item::Cold { state, .. }) = self;
        *state
    }

    pub(super) fn is(&self, flag: Flag) -> bool {
        self.state() & flag as u64 != 0
    }

    pub(super) fn expires_us(&self) -> Option<u64> {
        expires_us(self.state())
    }

    pub(super) fn tally(&self) -> Tally {
        match self {
            Item::Warm(entry) => {
                Tally { resident: ITEM_BYTES + entry.message.own_weight() as u64, ..Tally::of(entry) }
            }
            Item::Cold { body_bytes, .. } => {
                Tally { count: 1, body_bytes: (*body_bytes).into(), resident: 2 * ITEM_BYTES }
            }
        }
    }

    /// Drops the message from memory if the store has it, and updates the `tally` that counts the item.
    pub(super) fn evict(&mut self, tally: &mut Tally, step: &mut Step) {
        if let Item::Warm(entry) = self
            && entry.is(Flag::Stored)
        {
            let cold = Item::new(entry.clone(), true, step);
            *tally -= self.tally();
            *tally += cold.tally();
            *self = cold;
        }
    }

    /// Marks a cold item as asked for. Returns true if it was not yet, so that the caller must start the read.
    pub(super) fn ask(&mut self) -> bool {
        match self {
            Item::Cold { asked, .. } => !std::mem::replace(asked, true),
            Item::Warm(_) => false,
        }
    }

    pub(super) fn is_unasked(&self) -> bool {
        matches!(self, Item::Cold { asked: false, .. })
    }

    /// Gives a cold item the message that was read for it, and updates the `tally` that counts the item.
    pub(super) fn fill(&mut self, message: Message, tally: &mut Tally) {
        *tally -= self.tally();
        *self = Item::Warm(Entry { seq: self.seq(), state: self.state(), message });
        *tally += self.tally();
    }
}

/// How much a part of a queue holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Messages.
    pub count: u64,
    /// The sum of their bodies.
    pub body_bytes: u64,
    /// The memory that they take, without the bodies that are on the meter by themselves.
    pub resident: u64,
}

impl Tally {
    /// For one entry that is in memory.
    #[inline(always)]
    pub fn of(entry: &Entry) -> Tally {
        Tally { count: 1, body_bytes: entry.body_bytes(), resident: entry.message.own_weight() as u64 }
    }
}

impl std::ops::AddAssign for Tally {
    #[inline]
    fn add_assign(&mut self, other: Tally) {
        self.count += other.count;
        self.body_bytes += other.body_bytes;
        self.resident += other.resident;
    }
}

impl std::ops::SubAssign for Tally {
    #[inline]
    fn sub_assign(&mut self, other: Tally) {
        self.count -= other.count;
        self.body_bytes -= other.body_bytes;
        self.resident -= other.resident;
    }
}
