//! The consumer's end of a ring.
//!
//! It reads the commit word only when it has taken all that it knew of. At the end of such a run it tells
//! the credit that it is idle, if the queue can be waiting for that: when the run had several values, or when
//! it has taken a ringful or [`LIGHT_BYTES`] since it last did so. A queue that finds the ring full or heavy
//! counts from no earlier than that last time, so the reader is sure to get there.
//!
//! Models: `a_ring_hands_over_every_value_once_and_in_order`, `two_senders_and_the_writer_share_a_ring`,
//! `a_publish_always_wakes_a_sleeping_consumer`, `a_drained_ring_always_resumes_its_queue`,
//! `a_consumer_that_sees_its_ring_closed_knows_why`.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::AcqRel;
use std::task::Waker;

use super::credit::Then;
use super::lane::{Lane, Measure};
use super::shared::{CLOSED, Commit, LIGHT_BYTES, Ring};
use super::slots::Cursor;
use crate::sync::prefetch::prefetch;
use crate::sync::primitives::Arc;

/// A reader that is behind asks for the cache line of the slot this far ahead.
const READ_AHEAD: u32 = 4;

/// Takes a ring's values in the order of their commits.
pub struct Reader<T> {
    ring: Arc<Ring<T>>,
    /// The ring's own, which lies on a cache line that the reader otherwise leaves alone.
    capacity: u32,
    /// How many values it may take one by one before it looks whether the queue waits for space.
    report_after: u32,
    /// The commit word as it was last read.
    known: Commit,
    taken: u64,
    taken_bytes: u64,
    /// The lane of the last value, the position in it, and a count that it is known to have committed up to.
    lane: NonNull<Lane<T>>,
    lane_index: u8,
    at: Cursor<T>,
    lane_end: u64,
    /// Whether more was known of after the last value was taken, and after the one before.
    is_busy: bool,
    was_busy: bool,
    /// `taken` and `taken_bytes` when the credit was last told that the reader is idle.
    reported: (u64, u64),
    waker: Option<Waker>,
}

// SAFETY: the pointers lead into the ring, which the reader keeps alive, and values only move through.
unsafe impl<T: Send> Send for Reader<T> {}
// SAFETY: a shared reader can only look at the commit word.
unsafe impl<T: Send> Sync for Reader<T> {}

/// The oldest value of a ring, which stays there unless it is [taken](Front::take).
pub struct Front<'a, T> {
    reader: &'a mut Reader<T>,
    value: NonNull<T>,
}

impl<T> Deref for Front<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: only the reader can take the value or free its slot, and that is borrowed.
        unsafe { self.value.as_ref() }
    }
}

impl<T: Measure> Front<'_, T> {
    /// Takes the value, and says in `then` what the caller must do next.
    #[inline(always)]
    pub fn take(self, then: &mut Then) -> T {
        let memory_bytes = self.memory_bytes();
        let value = self.reader.take_front(memory_bytes);
        self.reader.ring.credit.set_taken(self.reader.taken, self.reader.taken_bytes);
        *then = self.reader.report();
        value
    }
}

impl<T> Reader<T> {
    pub(super) fn new(ring: Arc<Ring<T>>) -> Reader<T> {
        Reader {
            lane: NonNull::from(&ring.first),
            capacity: ring.capacity,
            report_after: ring.capacity,
            ring,
            known: Commit::new(0, 0),
            taken: 0,
            taken_bytes: 0,
            lane_index: 0,
            at: Cursor::START,
            lane_end: 0,
            is_busy: false,
            was_busy: false,
            reported: (0, 0),
            waker: None,
        }
    }

    #[inline(always)]
    fn lane<'a>(&self) -> &'a Lane<T> {
        // SAFETY: the lane lives as long as the ring, and no reference to it leaves this file.
        unsafe { self.lane.as_ref() }
    }

    /// Whether a pop would give a value.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.knows_of_more() || self.ring.commit().sent() > self.taken
    }

    /// Whether a pop would give a value without a look at the commit word.
    #[inline(always)]
    pub fn knows_of_more(&self) -> bool {
        self.known.sent() > self.taken
    }

    /// How many values the ring can hold.
    #[inline]
    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    /// Whether the ring holds several values, and has space for many more.
    #[inline]
    pub fn is_partly_full(&self) -> bool {
        (2..u64::from(self.capacity) * 3 / 4).contains(&(self.ring.commit().sent() - self.taken))
    }

    /// Whether a value has come or the ring is closed. Meant to be spun on.
    #[inline]
    pub fn has_news(&self) -> bool {
        // The cache lines of the value and of its ack then travel beside the commit word's, and not after it.
        self.at.prefetch::<false>(0);
        self.ring.prefetch_credit();
        self.knows_of_more() || self.is_news(self.ring.commit())
    }

    #[inline(always)]
    fn is_news(&self, commit: Commit) -> bool {
        commit.sent() > self.taken || commit.has(CLOSED)
    }

    /// Whether the ring is closed and empty, so that no value will ever come.
    #[inline]
    pub fn is_finished(&self) -> bool {
        let commit = self.ring.commit();
        commit.has(CLOSED) && commit.sent() == self.taken
    }

    /// Whether the last value was waiting already when the one before it was taken.
    #[inline]
    pub fn is_streaming(&self) -> bool {
        self.was_busy
    }

    /// Has `waker` woken at the next news. Returns false if there is [news](Reader::has_news) already.
    pub fn listen(&mut self, waker: &Waker) -> bool {
        let head = &self.ring.head;
        if !self.waker.as_ref().is_some_and(|known| known.will_wake(waker)) {
            self.waker = Some(waker.clone());
            head.bell.set_waker(self.waker.clone());
        }
        head.bell.wait_for(self.taken + 1);
        // Release pairs with the Acquire of the next commit, which then sees the bell set. Acquire pairs
        // with the Release of an earlier one, or of the close.
        let is_quiet = !self.is_news(Commit(head.commit.fetch_add(0, AcqRel)));
        if !is_quiet {
            head.bell.stop_waiting();
        }
        is_quiet
    }

    /// For a consumer that is leaving: drops its waker, and stops holding back the resumes of acks. The
    /// caller must have the queue look at the consumer.
    pub fn retire(&mut self) {
        if self.waker.take().is_some() {
            self.ring.head.bell.set_waker(None);
        }
        let _: Then = self.ring.credit.become_idle(std::mem::take(&mut self.is_busy));
    }

    /// Asks for the cache lines that the next pop will touch.
    #[inline]
    pub fn prefetch(&self) {
        prefetch::<false, _>(&raw const self.ring.head);
        self.at.prefetch::<false>(0);
        self.ring.prefetch_credit();
    }
}

impl<T: Measure> Reader<T> {
    /// Takes the oldest value.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<(T, Then)> {
        let mut then = Then::CarryOn;
        let value = self.front()?.take(&mut then);
        Some((value, then))
    }

    /// Shows the oldest value where it lies, which is cheaper than reading a copy that was only just made.
    #[inline(always)]
    pub fn front(&mut self) -> Option<Front<'_, T>> {
        let value: NonNull<T> = self.find_front()?.into();
        Some(Front { reader: self, value })
    }

    /// Drops values from the front for as long as `finish` says that it is done with them.
    #[inline(always)]
    pub fn drop_while(&mut self, mut finish: impl FnMut(&T) -> bool) -> Then {
        let mut is_done: bool = true;
        while is_done && self.find_front().is_some() {
            // Those that follow in the same lane need no search.
            let (slots, mut at, mut taken, mut taken_bytes) =
                (&self.lane().slots, self.at, self.taken, self.taken_bytes);
            while taken < self.lane_end.min(self.known.sent()) {
                // SAFETY: as in `find_front`.
                let (ticket, value) = unsafe { at.peek(slots) };
                if *ticket != taken {
                    break;
                }
                is_done = finish(value);
                if !is_done {
                    break;
                }
                (taken, taken_bytes) = (taken + 1, taken_bytes + value.memory_bytes());
                at.prefetch::<false>(READ_AHEAD);
                // SAFETY: as in `find_front`. The cursor moves on, so the value is taken once.
                let value = unsafe { at.take_peeked() };
                (self.at, self.taken, self.taken_bytes) = (at, taken, taken_bytes);
                drop(value);
            }
        }
        self.ring.credit.set_taken(self.taken, self.taken_bytes);
        self.report()
    }

    /// Moves to the lane of the oldest value, and shows that value.
    #[inline(always)]
    fn find_front(&mut self) -> Option<&T> {
        if !self.knows_of_more() {
            self.known = self.ring.commit();
            if self.known.lane() == self.lane_index {
                self.lane_end = self.known.sent();
            }
            if !self.knows_of_more() {
                return None;
            }
        }
        // SAFETY: a lane that has committed past `taken` has a value that is not taken, and the reader's
        // cursor is at the oldest of those. No producer writes that slot until `set_taken` frees it.
        unsafe {
            if self.lane_end <= self.taken || self.at.peek(&self.lane().slots).0 != self.taken {
                self.change_lane();
            }
            Some(&self.at.peek(&self.lane().slots).1)
        }
    }

    /// To be called only after [`find_front`](Reader::find_front) has given a value, which takes `memory_bytes`.
    #[inline(always)]
    fn take_front(&mut self, memory_bytes: u64) -> T {
        // SAFETY: as in `find_front`. The cursor moves on, so the value is taken once.
        let value = unsafe { self.at.take_peeked() };
        self.taken += 1;
        self.taken_bytes += memory_bytes;
        if self.known.sent() - self.taken > READ_AHEAD.into() {
            self.at.prefetch::<false>(READ_AHEAD);
        }
        value
    }

    /// Finds the lane that committed the ticket `taken`.
    #[inline(never)]
    fn change_lane(&mut self) {
        self.store_cursor();
        for lane in self.ring.lanes() {
            // SAFETY: only the reader touches the cell.
            let (mut at, end) = (lane.read.with(|at| unsafe { *at }), self.ring.end_of(lane, self.known));
            // SAFETY: as in `find_front`.
            if end > self.taken && unsafe { at.peek(&lane.slots).0 } == self.taken {
                (self.lane, self.lane_index, self.at, self.lane_end) =
                    (NonNull::from(lane), lane.index, at, end);
                return;
            }
        }
        unreachable!("every committed ticket is in some lane");
    }

    /// Has the reader resume a queue that waits for space whenever it empties the ring, however little that held.
    pub fn report_every_drain(&mut self) {
        self.report_after = 1;
    }

    /// Tells the credit whether the reader is busy, if that has changed or the queue may be waiting.
    #[inline(always)]
    fn report(&mut self) -> Then {
        let has_more = self.knows_of_more();
        self.was_busy = std::mem::replace(&mut self.is_busy, has_more);
        if has_more {
            if !self.was_busy {
                self.ring.credit.become_busy();
            }
            return Then::CarryOn;
        }
        let (count, bytes) = (self.taken - self.reported.0, self.taken_bytes - self.reported.1);
        if !self.was_busy && count < self.report_after.into() && bytes <= LIGHT_BYTES {
            return Then::CarryOn;
        }
        self.reported = (self.taken, self.taken_bytes);
        self.ring.credit.become_idle(self.was_busy)
    }
}

impl<T> Reader<T> {
    fn store_cursor(&self) {
        // SAFETY: only the reader touches the cell.
        self.lane().read.with_mut(|at| unsafe { *at = self.at });
    }
}

impl<T> Drop for Reader<T> {
    fn drop(&mut self) {
        self.store_cursor();
    }
}
