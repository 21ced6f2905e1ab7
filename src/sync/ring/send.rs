//! Sending to a ring from any thread, without waiting for any other.
//!
//! Models: `a_reader_follows_the_writer_after_a_sender`, `a_lanes_record_passes_its_values_on_to_the_reader`,
//! `two_senders_and_the_writer_share_a_ring`, `a_sender_that_stops_before_its_commit_holds_up_nobody`,
//! `a_publish_always_wakes_a_sleeping_consumer`.

use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::credit::MAX_UNSETTLED;
use super::lane::{Lane, Measure, Producer};
use super::shared::{CLOSED, Commit, LIGHT_BYTES, MAX_LANES, RESERVED, Ring};
use super::slots::Cursor;
use crate::sync::prefetch::prefetch;

/// A producer asks for the cache line of the slot this far ahead, which the reader had on the last lap.
pub(super) const WRITE_AHEAD: u32 = 8;

/// A commit of [`Ring::send`].
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    /// How many values it had.
    pub count: u64,
    /// Whether the ring has grown heavy, or heavier, since it was last said to be so.
    pub is_heavy: bool,
}

/// A borrowed lane, and the values that its borrower has written to it and not committed.
struct Draft<'a, T> {
    ring: &'a Ring<T>,
    lane: &'a Lane<T>,
    producer: &'a mut Producer<T>,
    /// The commit word that the values are to follow.
    after: Commit,
    /// The position after the values.
    end: Cursor<T>,
    count: u64,
    memory_bytes: u64,
    body_bytes: u64,
}

impl<T: Measure> Ring<T> {
    /// Sends what `draw` gives if there is credit and space for it, and wakes the reader. `may_commit` is asked just
    /// before each try, after the credit has been read. Neither may panic. Values that are `is_marked` are
    /// also counted by themselves, which here needs no atomic addition.
    ///
    /// # Errors
    ///
    /// The value, if it was drawn and not sent.
    #[inline(always)]
    pub fn send(
        &self,
        draw: impl FnOnce() -> T,
        is_marked: bool,
        may_commit: impl Fn() -> bool,
    ) -> Result<Sent, Option<T>> {
        let Some((mut draft, _)) = self.begin(1) else { return Err(None) };
        draft.write(draw);
        match draft.commit(is_marked, may_commit) {
            Ok(sent) => Ok(sent),
            Err(mut unsent) => Err(unsent.pop()),
        }
    }

    /// Like [`send`](Ring::send), for up to `wanted` values in one commit. `draw` is given the position of each.
    ///
    /// # Errors
    ///
    /// The values that it had drawn, if any, when it found that it could not send them.
    #[inline(always)]
    pub fn send_all(
        &self,
        wanted: usize,
        mut draw: impl FnMut(usize) -> T,
        is_marked: bool,
        may_commit: impl Fn() -> bool,
    ) -> Result<Sent, Vec<T>> {
        let (mut draft, room) = self.begin(wanted as u64).ok_or_else(Vec::new)?;
        let room_bytes = self.max_bytes.get().saturating_sub(draft.producer.held_bytes());
        while draft.count < room.min(wanted as u64) && draft.memory_bytes <= room_bytes {
            let position = draft.count as usize;
            draft.write(
                #[inline(always)]
                || draw(position),
            );
        }
        draft.commit(is_marked, may_commit)
    }

    /// Borrows a lane if there is room for a value, and says for how many.
    #[inline(always)]
    fn begin(&self, wanted: u64) -> Option<(Draft<'_, T>, u64)> {
        let lane = self.borrow_lane()?;
        // SAFETY: the lane is borrowed, so its producer is ours until it is given back.
        let producer = lane.write.producer.with_mut(|producer| unsafe { &mut *producer });
        let mut after = self.commit();
        let mut room = self.room(producer, after);
        if room < wanted {
            // A consumer this near its prefetch is probably waiting, and so has the slot in its cache.
            producer.at.prefetch::<true>(0);
            after = self.look_again(producer, after);
            room = self.room(producer, after);
            if room == 0 {
                self.head.was_full.set(1);
                lane.give_back();
                return None;
            }
        }
        // The commit word's cache line then travels beside the slot's, and not after it.
        prefetch::<true, _>(&raw const self.head);
        let end = producer.at;
        Some((
            Draft { ring: self, lane, producer, after, end, count: 0, memory_bytes: 0, body_bytes: 0 },
            room,
        ))
    }

    /// Whether a sender has found no room, and there is still none. It writes nothing to a ring that stays
    /// full, and does not read the credit of one that was not.
    #[inline(always)]
    pub fn is_still_full(&self) -> bool {
        self.head.was_full.get() != 0 && self.is_full()
    }

    #[inline]
    fn is_full(&self) -> bool {
        // The totals are newer than the count, so a ring that looks full was so when they were read.
        let (sent, returned) = (self.commit().sent(), self.credit.returned());
        let is_full = (self.max_unsettled.get()..=MAX_UNSETTLED).contains(&returned.unsettled(sent))
            || sent >= returned.taken + u64::from(self.capacity);
        if !is_full {
            self.head.was_full.set(0);
        }
        is_full
    }

    #[inline(always)]
    fn borrow_lane(&self) -> Option<&Lane<T>> {
        let mut lane = &self.first;
        loop {
            match lane.next() {
                Some(next) if next.try_borrow() => return Some(next),
                Some(next) => lane = next,
                None if lane.index + 1 == MAX_LANES => return None,
                None => {
                    if let Some(added) = lane.append(lane.index + 1, self.capacity) {
                        return Some(added);
                    }
                }
            }
        }
    }

    /// How many values `producer` knows that it may send after `commit`.
    #[inline(always)]
    fn room(&self, producer: &Producer<T>, commit: Commit) -> u64 {
        if commit.has(CLOSED | RESERVED) || producer.held_bytes() > self.max_bytes.get() {
            return 0;
        }
        let credit = self.max_unsettled.get().saturating_sub(producer.returned.unsettled(commit.sent()));
        credit.min(self.space(producer, commit.sent()))
    }

    /// Reads what the consumer has returned, and gives the commit word of that same moment, starting from
    /// a `commit` that was read before. An older word or older totals would make a consumer with room look full.
    #[inline(never)]
    fn look_again(&self, producer: &mut Producer<T>, mut commit: Commit) -> Commit {
        loop {
            let sent_before = self.lanes().map(|lane| lane.write.memory_bytes.get()).sum();
            (producer.returned, producer.sent_bytes) = (self.credit.returned(), sent_before);
            match self.commit() {
                again if again == commit => return commit,
                again => commit = again,
            }
        }
    }

    /// After another commit has come first: gives the `count` values that are written their new tickets,
    /// and returns the word that those follow. `None` if there is no longer room for them.
    #[cold]
    fn renumber(
        &self,
        lane: &Lane<T>,
        producer: &mut Producer<T>,
        seen: Commit,
        count: u64,
    ) -> Option<Commit> {
        let commit = if self.room(producer, seen) < count { self.look_again(producer, seen) } else { seen };
        if self.room(producer, commit) < count {
            return None;
        }
        let mut at = producer.at;
        // SAFETY: we are the lane's producer, and have written these slots but not committed them.
        (commit.sent()..commit.sent() + count).for_each(|ticket| unsafe { at.renumber(&lane.slots, ticket) });
        Some(commit)
    }

    #[cold]
    fn weigh(&self, producer: &mut Producer<T>) -> bool {
        self.look_again(producer, self.commit());
        producer.unweighed_bytes = 0;
        producer.held_bytes() > LIGHT_BYTES
    }
}

impl<T: Measure> Draft<'_, T> {
    /// To be called no more often than [`Ring::begin`] has found room for.
    #[inline(always)]
    fn write(&mut self, draw: impl FnOnce() -> T) {
        self.end.prefetch::<true>(WRITE_AHEAD);
        let ticket: u64 = self.after.sent() + self.count;
        // SAFETY: we are the lane's producer, and the room keeps the ring's rule 3.
        if let Some(value) = unsafe {
            self.end.write(
                &self.lane.slots,
                ticket,
                #[inline(always)]
                || Some(draw()),
            )
        } {
            self.memory_bytes += value.memory_bytes();
            self.body_bytes += value.body_bytes();
            self.count += 1;
        }
    }

    /// Publishes the values, gives the lane back, and wakes the reader.
    #[inline(always)]
    fn commit(self, is_marked: bool, may_commit: impl Fn() -> bool) -> Result<Sent, Vec<T>> {
        let Draft { ring, lane, producer, mut after, end, count, memory_bytes, body_bytes } = self;
        let sent = loop {
            if count == 0 || !may_commit() {
                return Err(take_back(lane, producer.at, count));
            }
            ring.record_last_lane(after, lane.index);
            let sent = after.sent() + count;
            // Release publishes the values, and passes on the record. Acquire pairs with the Release in
            // `Reader::listen`, for the bell, and on failure with that of the commit that came first.
            match ring.head.commit.compare_exchange(after.0, Commit::new(sent, lane.index).0, AcqRel, Acquire)
            {
                Ok(_) => break sent,
                Err(seen) => match ring.renumber(lane, producer, Commit(seen), count) {
                    Some(seen) => after = seen,
                    None => return Err(take_back(lane, producer.at, count)),
                },
            }
        };
        producer.at = end;
        producer.sent_bytes += memory_bytes;
        producer.unweighed_bytes += memory_bytes;
        lane.write.memory_bytes.bump(memory_bytes);
        lane.write.body_bytes.bump(body_bytes);
        lane.write.marked.bump(if is_marked { count } else { 0 });
        let is_heavy = producer.unweighed_bytes > LIGHT_BYTES && ring.weigh(producer);
        lane.give_back();
        match &ring.signal {
            Some(signal) => signal.wake(),
            None => ring.head.bell.due(sent).into_iter().for_each(|awaited| ring.head.bell.wake(awaited)),
        }
        Ok(Sent { count, is_heavy })
    }
}

/// For the borrower of `lane`, which has written `count` values from `at` on and has not committed them.
/// Gives the lane back.
#[cold]
fn take_back<T>(lane: &Lane<T>, mut at: Cursor<T>, count: u64) -> Vec<T> {
    // SAFETY: the reader never looks at a value that is not committed, so these are still ours.
    let values = (0..count).map(|_| unsafe { at.take(&lane.slots) }).collect();
    lane.give_back();
    values
}
