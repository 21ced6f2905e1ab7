//! The deliveries that a channel has not settled, by tag.
//!
//! Tags ascend, so they lie in a deque. One that is settled out of order leaves a hole, so that the slot of
//! a later tag is still found by subtraction. Holes are closed only to spare the deque from growing.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::rc::Rc;

use super::{Delivered, Deliveries, Origin};
use crate::queue::{Entry, Flag};

/// An empty deque is freed if it has more slots than this.
const KEPT_CAPACITY: usize = 8192;

/// One channel's unsettled deliveries.
#[derive(Default)]
pub struct Unacked {
    /// Never starts with a hole. A hole keeps its tag.
    slots: VecDeque<Result<Delivered, u64>>,
    live: usize,
    /// The last tag that [`shed_bodies`](Unacked::shed_bodies) has looked at.
    shed_up_to: u64,
}

fn tag_of(slot: &Result<Delivered, u64>) -> u64 {
    slot.as_ref().map_or_else(|tag| *tag, |delivered| delivered.tag)
}

impl Unacked {
    /// How many there are.
    #[inline]
    pub fn len(&self) -> usize {
        self.live
    }

    /// What went to consumers, and so not what was fetched.
    pub fn consumed(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.slots
            .iter_mut()
            .flatten()
            .filter(|delivered| delivered.origin.tag.is_some())
            .map(|delivered| &mut delivered.entry)
    }

    /// Has up to `most` more deliveries leave their bodies to the store. Returns how many it has looked at.
    pub fn shed_bodies(&mut self, most: usize, deliveries: &mut Deliveries) -> usize {
        let start = self.slots.partition_point(|slot| tag_of(slot) <= self.shed_up_to);
        let end = self.slots.len().min(start + most);
        for slot in self.slots.range_mut(start..end) {
            self.shed_up_to = tag_of(slot);
            slot.iter_mut().for_each(|delivered| deliveries.shed_body(&mut delivered.entry));
        }
        end - start
    }

    /// Adds a delivery whose tag is above all others.
    #[inline(always)]
    pub fn push(&mut self, tag: u64, origin: Rc<Origin>, entry: impl FnOnce() -> Entry) {
        if self.slots.len() == self.slots.capacity() {
            self.make_room();
        }
        // The slot is made first, so that the entry goes straight there.
        let slot = self.slots.push_back_mut(Err(tag));
        std::mem::forget(std::mem::replace(slot, Ok(Delivered { tag, entry: entry(), origin })));
        self.live += 1;
    }

    /// Closes the holes if that frees half of the deque, so that the work is spread over as many pushes. Otherwise
    /// a large deque grows by a quarter, as only its slots in use are counted.
    #[cold]
    fn make_room(&mut self) {
        if self.live <= self.slots.len() / 2 {
            self.slots.retain(Result::is_ok);
        } else if self.slots.len() >= KEPT_CAPACITY {
            self.slots.reserve_exact(self.slots.len() / 4);
        }
    }

    #[inline(always)]
    fn find(&self, tag: u64) -> Option<usize> {
        let guess = usize::try_from(tag.checked_sub(tag_of(self.slots.front()?))?).ok()?;
        let is_right = self.slots.get(guess).is_some_and(|slot| tag_of(slot) == tag);
        let at = if is_right { guess } else { self.slots.binary_search_by_key(&tag, tag_of).ok()? };
        self.slots[at].is_ok().then_some(at)
    }

    /// Whether `tag` is unsettled.
    #[inline]
    pub fn contains(&self, tag: u64) -> bool {
        self.find(tag).is_some()
    }

    /// Takes out the delivery with `tag`.
    #[inline(always)]
    pub fn take(&mut self, tag: u64) -> Option<Delivered> {
        let at = self.find(tag)?;
        if at == 0 {
            return self.pop();
        }
        self.live -= 1;
        std::mem::replace(&mut self.slots[at], Err(tag)).ok()
    }

    #[inline(always)]
    fn pop(&mut self) -> Option<Delivered> {
        let delivered = self.slots.pop_front()?.ok()?;
        self.note_popped();
        Some(delivered)
    }

    #[inline(always)]
    fn note_popped(&mut self) {
        self.live -= 1;
        while let Some(Err(_)) = self.slots.front() {
            self.slots.pop_front();
        }
        if self.live == 0 && self.slots.capacity() > KEPT_CAPACITY {
            self.slots = VecDeque::new();
        }
    }

    /// Acks the oldest delivery if its tag `is_named`, and returns whether it has.
    #[inline(always)]
    pub fn ack_oldest(&mut self, is_named: impl FnOnce(u64) -> bool, deliveries: &mut Deliveries) -> bool {
        let Some(Ok(oldest)) = self.slots.front() else { return false };
        if !is_named(oldest.tag) {
            return false;
        }
        if oldest.entry.is(Flag::Tracked) {
            self.pop().into_iter().for_each(|oldest| deliveries.ack(oldest));
        } else {
            // It is read and dropped where it lies, as a move would cost as much as the rest.
            deliveries.ack_untracked(oldest);
            self.slots.pop_front();
            self.note_popped();
        }
        true
    }

    /// Takes the oldest delivery, if its tag is at most `tag`.
    #[inline]
    fn pop_up_to(&mut self, tag: u64) -> Option<Delivered> {
        if tag_of(self.slots.front()?) <= tag { self.pop() } else { None }
    }

    /// Takes out every delivery whose tag is at most `tag`, oldest first.
    pub fn take_up_to(&mut self, tag: u64) -> impl Iterator<Item = Delivered> {
        std::iter::from_fn(move || self.pop_up_to(tag))
    }

    /// Puts back deliveries that were taken, at a cost that does not grow with the others.
    pub fn restore(&mut self, mut taken: Vec<Delivered>) {
        self.live += taken.len();
        taken.sort_unstable_by_key(|delivered| Reverse(delivered.tag));
        let mut without_hole = Vec::new();
        for delivered in taken {
            match self.slots.binary_search_by_key(&delivered.tag, tag_of) {
                Ok(hole) => self.slots[hole] = Ok(delivered),
                Err(0) => self.slots.push_front(Ok(delivered)),
                Err(_) => without_hole.push(Ok(delivered)),
            }
        }
        // Only `make_room` closes a hole, and that took as long as this does.
        if !without_hole.is_empty() {
            self.slots.extend(without_hole);
            self.slots.make_contiguous().sort_by_key(tag_of);
        }
    }
}
