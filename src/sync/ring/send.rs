//! Sending to a ring from any thread, without waiting for any other.
//!
//! Models: `two_senders_and_the_writer_share_a_ring`, `a_sender_that_stops_before_its_commit_holds_up_nobody`,
//! `a_publish_always_wakes_a_sleeping_consumer`.

use std::sync::atomic::Ordering::{AcqRel, Acquire};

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

impl<T: Measure> Ring<T> {
    /// Sends as many of `values` as there is credit and space for, in one commit, and wakes the reader.
    /// `may_commit` is asked just before each try, after the credit has been read. Neither may panic.
    /// Values that are `is_marked` are also counted by themselves, which here needs no atomic addition.
    ///
    /// # Errors
    ///
    /// The values that it had drawn from `values`, if any, when it found that it could not send them.
    #[inline(always)]
    pub fn send(
        &self,
        values: impl Iterator<Item = T>,
        is_marked: bool,
        may_commit: impl Fn() -> bool,
    ) -> Result<Sent, Vec<T>> {
        prefetch::<true, _>(&raw const self.head);
        let Some(lane) = self.borrow_lane() else { return Err(Vec::new()) };
        // SAFETY: the lane is borrowed, so its producer is ours until it is given back.
        let producer = lane.write.producer.with_mut(|producer| unsafe { &mut *producer });
        let committed = self.send_through(lane, producer, values, may_commit);
        let is_heavy = producer.unweighed_bytes > LIGHT_BYTES && self.weigh(producer);
        if is_marked && let Ok((count, _)) = &committed {
            lane.write.marked.bump(*count);
        }
        lane.give_back();
        let (count, sent) = committed?;
        match &self.signal {
            Some(signal) => signal.wake(),
            None => self.head.bell.due(sent).into_iter().for_each(|awaited| self.head.bell.wake(awaited)),
        }
        Ok(Sent { count, is_heavy })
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

    /// Returns how many values it has committed, and the ring's count after them.
    #[inline(always)]
    fn send_through(
        &self,
        lane: &Lane<T>,
        producer: &mut Producer<T>,
        mut values: impl Iterator<Item = T>,
        may_commit: impl Fn() -> bool,
    ) -> Result<(u64, u64), Vec<T>> {
        let mut commit = self.commit();
        let wanted = values.size_hint().1.map_or(u64::MAX, |most| most as u64);
        if self.room(producer, commit) < wanted {
            commit = self.look_again(producer);
        }
        let room = self.room(producer, commit).min(wanted);
        let room_bytes = self.max_bytes.get().saturating_sub(producer.held_bytes());
        let (mut at, mut count, mut memory_bytes, mut body_bytes) = (producer.at, 0, 0, 0);
        while count < room
            && memory_bytes <= room_bytes
            && let Some(value) = values.next()
        {
            memory_bytes += value.memory_bytes();
            body_bytes += value.body_bytes();
            at.prefetch::<true>(WRITE_AHEAD);
            // SAFETY: we are the lane's producer, and `room` keeps the ring's rule 3.
            unsafe { at.write(&lane.slots, commit.sent() + count, value) };
            count += 1;
        }
        loop {
            if count == 0 || !may_commit() {
                break;
            }
            self.record_last_lane(commit, lane);
            let sent = commit.sent() + count;
            // Release publishes the values, and passes on the record. Acquire pairs with the Release in
            // `Reader::listen`, for the bell, and on failure with that of the commit that came first.
            match self.head.commit.compare_exchange(
                commit.0,
                Commit::new(sent, lane.index).0,
                AcqRel,
                Acquire,
            ) {
                Ok(_) => {
                    producer.at = at;
                    producer.sent_bytes += memory_bytes;
                    producer.unweighed_bytes += memory_bytes;
                    lane.write.memory_bytes.bump(memory_bytes);
                    lane.write.body_bytes.bump(body_bytes);
                    return Ok((count, sent));
                }
                Err(seen) => match self.renumber(lane, producer, Commit(seen), count) {
                    Some(seen) => commit = seen,
                    None => break,
                },
            }
        }
        Err(take_back(lane, producer.at, count))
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

    /// Reads what the consumer has returned, and gives the commit word of that same moment. An older word
    /// or older totals would make a consumer with room look full.
    #[inline(never)]
    fn look_again(&self, producer: &mut Producer<T>) -> Commit {
        let mut commit = self.commit();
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
        let commit = if self.room(producer, seen) < count { self.look_again(producer) } else { seen };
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
        self.look_again(producer);
        producer.unweighed_bytes = 0;
        producer.held_bytes() > LIGHT_BYTES
    }
}

/// For the producer of `lane`, which has written `count` values from `at` on and has not committed them.
#[cold]
fn take_back<T>(lane: &Lane<T>, mut at: Cursor<T>, count: u64) -> Vec<T> {
    // SAFETY: the reader never looks at a value that is not committed, so these are still ours.
    (0..count).map(|_| unsafe { at.take(&lane.slots) }).collect()
}
