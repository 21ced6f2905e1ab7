//! What a connection owes its queues: the deliveries that it holds, and the acks that it has gathered.

use std::rc::Rc;

use smallvec::SmallVec;

use crate::dispatch::{Acker, Acks, Chunks};
use crate::queue::{Entry, Flag, Outcome};
use crate::session::holdings::Holdings;

/// What a delivery takes beyond the place in a queue that its weight includes: its slot among its channel's unsettled
/// ones, and another in the list that takes it back. A connection may be lost at any time, with all of them.
const SLOT_BYTES: u64 = 128;

/// Where a delivery came from. It is in an `Rc`, so that each delivery can hold it without an atomic.
pub struct Origin {
    /// What the delivery is settled through.
    pub acker: Acker,
    /// The consumer's tag, or `None` for a fetch. A tag of the usual length is inline.
    pub tag: Option<SmallVec<[u8; 40]>>,
}

/// A delivery that the client has yet to settle.
pub struct Delivered {
    /// The number by which the client names it.
    pub tag: u64,
    /// The message, and its place in its queue.
    pub entry: Entry,
    /// The consumer or fetch that it went to.
    pub origin: Rc<Origin>,
}

/// Counts the memory of unsettled deliveries, and gathers acks so that a run of them costs its queue one.
///
/// Each entry that goes to the client passes through [`hold`](Deliveries::hold) and is later released
/// here, or else through [`auto_ack`](Deliveries::auto_ack).
#[derive(Default)]
pub struct Deliveries {
    /// It has each delivery at the weight that it had when it was sent.
    holdings: Holdings,
    count: u64,
    /// How much of that weight has been left to the store since, and how much is on the meter by itself.
    shed_bytes: u64,
    metered_bytes: u64,
    acks: Acks,
    /// The origin that `acks` belong to.
    acks_for: Option<Rc<Origin>>,
}

impl Deliveries {
    #[inline]
    pub(super) fn holdings(&self) -> &Holdings {
        &self.holdings
    }

    pub(super) fn holdings_mut(&mut self) -> &mut Holdings {
        &mut self.holdings
    }

    /// Counts a delivery that the client has to settle.
    #[inline(always)]
    pub fn hold(&mut self, entry: &Entry) {
        self.holdings.hold(&entry.message);
        self.count += 1;
        self.metered_bytes += entry.message.metered_bytes() as u64;
    }

    /// Stops counting a delivery.
    #[inline(always)]
    pub(super) fn release_one(&mut self, entry: &Entry, is_acked: bool) {
        self.holdings.release(&entry.message, is_acked);
        self.count -= 1;
        self.metered_bytes -= entry.message.metered_bytes() as u64;
        if entry.is(Flag::Bodiless) {
            self.holdings.release_bytes(entry.shed_bytes(), is_acked);
            self.shed_bytes -= entry.shed_bytes();
        }
    }

    /// Leaves the body of an unsettled delivery to the store, if that has it.
    pub fn shed_body(&mut self, entry: &mut Entry) {
        let metered_bytes = entry.message.metered_bytes() as u64;
        if entry.shed_body() {
            self.metered_bytes -= metered_bytes;
            self.shed_bytes += entry.shed_bytes();
        }
    }

    /// The memory that the unsettled deliveries keep in use.
    #[inline]
    pub(super) fn memory_bytes(&self) -> u64 {
        self.holdings.held_bytes() + self.count * SLOT_BYTES - self.shed_bytes
    }

    /// The part of that which is on the meter by itself.
    #[inline]
    pub(super) fn metered_bytes(&self) -> u64 {
        self.metered_bytes
    }

    /// Whether the client has nothing to settle.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Gives a delivery that is held an edited copy of its message, unless its body was left to the store.
    pub fn replace_message(&mut self, delivered: &mut Delivered, message: crate::message::Message) {
        if delivered.has_body() {
            self.release_one(&delivered.entry, false);
            delivered.entry.message = message;
            self.hold(&delivered.entry);
        }
    }

    /// Gathers an ack. [`flush_acks`](Deliveries::flush_acks) must follow before the read is over.
    #[inline(always)]
    pub fn ack(&mut self, delivered: Delivered) {
        self.begin_ack(&delivered);
        self.acks.add(delivered.entry);
    }

    /// The same for a delivery that is not tracked, which the caller then drops.
    #[inline(always)]
    pub(super) fn ack_untracked(&mut self, delivered: &Delivered) {
        self.begin_ack(delivered);
        self.acks.add_untracked(&delivered.entry);
    }

    #[inline(always)]
    fn begin_ack(&mut self, Delivered { entry, origin, .. }: &Delivered) {
        self.release_one(entry, true);
        if !self.acks_for.as_ref().is_some_and(|known| Rc::ptr_eq(known, origin)) {
            origin.acker.prefetch();
            self.stage_acks();
            self.acks_for = Some(Rc::clone(origin));
        }
    }

    /// Returns the credit of the gathered acks, and leaves it to the next flush to resume their queue.
    #[inline]
    pub fn stage_acks(&mut self) {
        if let Some(origin) = self.acks_for.take() {
            origin.acker.stage(&mut self.acks);
        }
    }

    /// Sends the gathered acks to their queue.
    #[inline]
    pub fn flush_acks(&mut self) {
        self.stage_acks();
        self.acks.resume();
    }

    /// Gathers the ack of a delivery that needs none from the client. No other acks may be waiting, and
    /// [`flush_auto_acks`](Deliveries::flush_auto_acks) must follow.
    #[inline(always)]
    pub fn auto_ack(&mut self, entry: Entry) {
        // It spent no credit, so only a queue that tracks it has to hear of it.
        if entry.is(Flag::Tracked) {
            self.acks.add(entry);
        }
    }

    /// Sends what [`auto_ack`](Deliveries::auto_ack) has gathered from `origin`.
    #[inline]
    pub fn flush_auto_acks(&mut self, origin: &Origin) {
        origin.acker.ack_all(&mut self.acks);
    }

    /// Settles deliveries at once.
    pub fn settle(&mut self, all: impl IntoIterator<Item = Delivered>, outcome: Outcome) {
        let mut all = all.into_iter().peekable();
        while let Some(Delivered { entry, origin, .. }) = all.next() {
            let more = std::iter::from_fn(|| all.next_if(|next| Rc::ptr_eq(&next.origin, &origin)));
            let entries = std::iter::once(entry).chain(more.map(|next| next.entry));
            let entries: Chunks<Entry> =
                entries.inspect(|entry| self.release_one(entry, outcome == Outcome::Ack)).collect();
            origin.acker.settle(entries, outcome, None);
        }
    }
}

impl Delivered {
    /// Whether it could be sent again as it is.
    pub fn has_body(&self) -> bool {
        !self.entry.is(Flag::Bodiless)
    }

    /// Notes that the client is sent this delivery a second time, without its queue hearing of it.
    pub fn mark_redelivered(&mut self) {
        self.entry.mark(Flag::Redelivered, true);
    }
}
