//! The end of a ring that moves from thread to thread with its queue's turn.
//!
//! Models: `a_reader_follows_the_writer_after_a_sender`, `a_lanes_record_passes_its_values_on_to_the_reader`,
//! `two_senders_and_the_writer_share_a_ring`, `a_cancel_always_wakes_a_sleeping_consumer`,
//! `a_parked_thread_gets_every_message`, `a_direct_publish_never_follows_a_cancel`,
//! `a_turn_always_wakes_a_sleeping_consumer`, `a_consumer_that_sees_its_ring_closed_knows_why`.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use smallvec::SmallVec;

use super::credit::{Returned, Want};
use super::lane::{Measure, Producer};
use super::send::WRITE_AHEAD;
use super::shared::{CLOSED, Commit, LIGHT_BYTES, RESERVED, Ring};
use crate::sync::prefetch::prefetch;
use crate::sync::primitives::Arc;
use crate::sync::ready::SleepingOwner;

/// Writes to a ring with every other producer shut out, so that its commits cannot fail. It also keeps the
/// queue's account of the ring, as of its last [`refresh`](Writer::refresh).
pub struct Writer<T: Measure> {
    ring: Arc<Ring<T>>,
    producer: Producer<T>,
    /// The count of values sent, with those that are written and not committed.
    sent: u64,
    /// How many of them this writer wrote.
    written: u64,
    body_bytes: u64,
    /// While the ring is reserved, its commit word.
    reserved: Option<Commit>,
    is_closed: bool,
    max_bytes: u64,
    /// The memory and the body bytes of what was written since the ring was reserved. The lane's own totals
    /// get them when other producers are let in again.
    pending: (u64, u64),
}

// SAFETY: the cursor points into the ring, which the writer keeps alive, and is used only through `&mut`.
unsafe impl<T: Measure + Send> Send for Writer<T> {}

/// Readers that a turn has found asleep. Waking them runs users' code, so it waits for the turn's release.
pub struct Wakeups<T>(SmallVec<[Sleeper<T>; 16]>);

enum Sleeper<T> {
    Reader(Arc<Ring<T>>, u64),
    Loop(SleepingOwner),
}

impl<T: Measure> Writer<T> {
    pub(super) fn new(ring: Arc<Ring<T>>) -> Writer<T> {
        Writer {
            ring,
            producer: Producer::default(),
            sent: 0,
            written: 0,
            body_bytes: 0,
            reserved: None,
            is_closed: false,
            max_bytes: u64::MAX,
            pending: (0, 0),
        }
    }

    /// The ring, for those who send to it or return its credit.
    pub fn ring(&self) -> &Arc<Ring<T>> {
        &self.ring
    }

    /// Sets how many unsettled deliveries stop [`Ring::send`]. The writer's own caller counts for itself.
    pub fn set_max_unsettled(&mut self, count: u64) {
        self.ring.max_unsettled.set(count);
    }

    /// Sets how much memory the ring may hold and still take a value. At least [`LIGHT_BYTES`].
    pub fn set_max_bytes(&mut self, bytes: u64) {
        let bytes = bytes.max(LIGHT_BYTES);
        if std::mem::replace(&mut self.max_bytes, bytes) != bytes {
            self.ring.max_bytes.set(bytes);
        }
    }

    /// Shuts out other producers until [`unreserve`](Writer::unreserve).
    #[inline(always)]
    pub fn reserve(&mut self) {
        if self.reserved.is_none() {
            self.reserve_now();
        }
    }

    #[inline(never)]
    fn reserve_now(&mut self) {
        // Acquire pairs with the Release of the last commit, whose values `record_last_lane` vouches for.
        let commit = Commit(self.ring.head.commit.fetch_or(RESERVED, Acquire));
        self.reserved = Some(commit);
        if commit.sent() != self.sent {
            self.sent = commit.sent();
            self.refresh();
        }
    }

    /// Lets other producers in again. Everything that was written must have been committed.
    pub fn unreserve(&mut self) {
        if let Some(commit) = self.reserved.take() {
            assert_eq!(commit.sent(), self.sent, "a value is written and not committed");
            let (memory_bytes, body_bytes) = std::mem::take(&mut self.pending);
            self.ring.first.write.memory_bytes.bump(memory_bytes);
            self.ring.first.write.body_bytes.bump(body_bytes);
            self.ring.head.commit.fetch_and(!RESERVED, Relaxed);
        }
    }

    /// Reads again what the consumer has returned, and what other producers have sent.
    #[inline]
    pub fn refresh(&mut self) {
        self.update(self.ring.credit.returned());
    }

    /// For a ring that is reserved, and so gets nothing from others: reads again what the consumer has returned.
    #[inline(always)]
    pub fn refresh_credit(&mut self) {
        self.producer.returned = self.ring.credit.returned();
    }

    /// Like [`refresh`](Writer::refresh), and has the consumer resume the queue once it returns more.
    #[inline]
    pub fn starve(&mut self, want: Want) {
        let returned = self.ring.credit.starve(want);
        if self.reserved.is_some() { self.producer.returned = returned } else { self.update(returned) }
    }

    fn update(&mut self, returned: Returned) {
        // The count is read after the credit, so that it includes every delivery that was acked.
        if self.reserved.is_none() {
            self.sent = self.ring.commit().sent();
        }
        let sides =
            self.ring.lanes().map(|lane| (lane.write.memory_bytes.get(), lane.write.body_bytes.get()));
        let totals = sides.fold(self.pending, |sum, side| (sum.0 + side.0, sum.1 + side.1));
        (self.producer.returned, (self.producer.sent_bytes, self.body_bytes)) = (returned, totals);
    }

    /// Returns the credit of deliveries that were settled through the turn, and refreshes.
    pub fn settle(&mut self, count: u64, body_bytes: u64) {
        self.ring.credit.add(count, body_bytes);
        self.refresh();
    }

    /// How many values the ring was ever sent.
    #[inline]
    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// How many of those came through [`Ring::send`].
    pub fn sent_by_others(&self) -> u64 {
        self.sent - self.written
    }

    /// How many of those were sent as marked, a moment ago.
    pub fn marked(&self) -> u64 {
        self.ring.lanes().map(|lane| lane.write.marked.get()).sum()
    }

    /// How many the reader has taken.
    #[inline]
    pub fn taken(&self) -> u64 {
        self.producer.returned.taken
    }

    /// How many are not settled.
    #[inline(always)]
    pub fn unsettled(&self) -> u64 {
        self.producer.returned.unsettled(self.sent)
    }

    /// Their body bytes.
    #[inline]
    pub fn unsettled_bytes(&self) -> u64 {
        self.producer.returned.unsettled_bytes(self.sent, self.body_bytes)
    }

    /// The memory of the values that are in the ring.
    #[inline]
    pub fn held_bytes(&self) -> u64 {
        self.producer.held_bytes()
    }

    /// Whether the writer has written more than [`LIGHT_BYTES`] since this last said so.
    #[inline(always)]
    pub fn is_due_for_weighing(&mut self) -> bool {
        self.producer.unweighed_bytes > LIGHT_BYTES && std::mem::take(&mut self.producer.unweighed_bytes) > 0
    }

    /// Asks for the cache lines that a write and its commit will touch.
    #[inline]
    pub fn prefetch(&self) {
        prefetch::<true, _>(&raw const self.ring.head);
        prefetch::<false, _>(&raw const self.ring.capacity);
        prefetch::<false, _>(&raw const self.ring.first.slots);
        self.producer.at.prefetch::<true>(0);
    }

    /// Whether the ring is known to take another value.
    #[inline(always)]
    pub fn has_space(&self) -> bool {
        self.ring.space(&self.producer, self.sent) > 0 && self.held_bytes() <= self.max_bytes
    }

    /// Whether some value is written and not committed.
    #[inline(always)]
    pub fn has_uncommitted(&self) -> bool {
        self.reserved.is_some_and(|last| last.sent() != self.sent)
    }

    /// Whether [`close`](Writer::close) was called.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Writes up to `most` of `values`, for as long as the ring [has space](Writer::has_space), and returns
    /// how many. The reader sees them at the next [`commit`](Writer::commit).
    ///
    /// # Panics
    ///
    /// If the ring is not [reserved](Writer::reserve), or is closed.
    #[inline(always)]
    pub fn write(&mut self, values: &mut impl Iterator<Item = T>, most: u64) -> u64 {
        assert!(self.reserved.is_some() && !self.is_closed, "a write to a ring that is not reserved");
        let room = most.min(self.ring.space(&self.producer, self.sent));
        let (slots, first, held_bytes) = (&self.ring.first.slots, self.sent, self.held_bytes());
        let (mut at, mut count, mut memory_bytes, mut body_bytes) = (self.producer.at, 0, 0, 0);
        while count < room
            && held_bytes + memory_bytes <= self.max_bytes
            // SAFETY: the first lane is never lent out, so we are its producer. `room` keeps the ring's rule 3.
            && let Some(value) = unsafe { at.write(slots, first + count, #[inline(always)] || values.next()) }
        {
            memory_bytes += value.memory_bytes();
            body_bytes += value.body_bytes();
            at.prefetch::<true>(WRITE_AHEAD);
            count += 1;
        }
        self.producer.at = at;
        self.producer.sent_bytes += memory_bytes;
        self.producer.unweighed_bytes += memory_bytes;
        self.pending = (self.pending.0 + memory_bytes, self.pending.1 + body_bytes);
        self.body_bytes += body_bytes;
        self.sent += count;
        self.written += count;
        count
    }

    /// Publishes what was written since the last commit, and wakes a reader that has anything to take.
    #[inline]
    pub fn commit(&mut self, wakeups: &mut Wakeups<T>) {
        self.publish();
        if self.taken() < self.sent {
            self.notify(self.sent, wakeups);
        }
    }

    #[inline]
    fn publish(&mut self) {
        let Some(last) = self.reserved.filter(|last| last.sent() != self.sent) else { return };
        let (ring, commit) = (&*self.ring, Commit::new(self.sent, 0));
        ring.record_last_lane(last, 0);
        // Release publishes the values. Acquire pairs with the Release in `Reader::listen`, for the bell.
        ring.head.commit.swap(commit.0 | RESERVED, AcqRel);
        self.reserved = Some(commit);
    }

    /// Commits, and then ends the ring for every producer. The reader can still take what is in it.
    pub fn close(&mut self, wakeups: &mut Wakeups<T>) {
        self.publish();
        // Release passes on why the ring is closed. Acquire pairs with the Release in `Reader::listen`.
        self.ring.head.commit.fetch_or(CLOSED, AcqRel);
        self.is_closed = true;
        self.refresh();
        self.notify(u64::MAX, wakeups);
    }

    #[inline]
    fn notify(&self, sent: u64, wakeups: &mut Wakeups<T>) {
        match &self.ring.signal {
            // One loop usually has many of a turn's consumers, and needs waking only once.
            Some(signal) => {
                let is_known =
                    || matches!(wakeups.0.last(), Some(Sleeper::Loop(owner)) if owner.owns(signal));
                if signal.raise() && !is_known() {
                    wakeups.0.push(Sleeper::Loop(signal.owner()));
                }
            }
            None => {
                let due = self.ring.head.bell.due(sent);
                wakeups.0.extend(due.map(|awaited| Sleeper::Reader(Arc::clone(&self.ring), awaited)));
            }
        }
    }
}

/// The ring drops only values that are committed.
impl<T: Measure> Drop for Writer<T> {
    fn drop(&mut self) {
        self.publish();
    }
}

impl<T> Default for Wakeups<T> {
    #[inline(always)]
    fn default() -> Wakeups<T> {
        Wakeups(SmallVec::new())
    }
}

impl<T> Wakeups<T> {
    /// Whether there is nobody to wake.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Wakes them all.
    pub fn wake(&mut self) {
        for sleeper in self.0.drain(..) {
            match sleeper {
                Sleeper::Reader(ring, awaited) => ring.head.bell.wake(awaited),
                Sleeper::Loop(owner) => owner.wake(),
            }
        }
    }
}
