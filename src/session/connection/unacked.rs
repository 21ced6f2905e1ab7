//! The deliveries that a channel has not settled, by tag.
//!
//! Tags ascend, so they lie in a deque. One that is settled out of order leaves a hole, so that the slot of
//! a later tag is still found by subtraction. Holes are closed only to save memory.
//!
//! Past `RUN_SLOTS` they go on in further deques, so that none is large enough for its growth to matter. Each is a *run*.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::rc::Rc;

use super::{Delivered, Deliveries, Origin};
use crate::queue::{Entry, Flag};

/// A run of this many slots does not grow.
const RUN_SLOTS: usize = if cfg!(test) { 16 } else { 8192 };

/// A delivery, or the tag of a hole.
type Slot = Result<Delivered, u64>;

/// One channel's unsettled deliveries.
#[derive(Default)]
pub struct Unacked {
    /// The oldest, and usually all. It is empty only if `later` is.
    first: Run,
    /// None of these is empty.
    later: VecDeque<Run>,
    later_live: usize,
    /// The last tag that [`shed_bodies`](Unacked::shed_bodies) has looked at.
    shed_up_to: u64,
}

#[derive(Default)]
struct Run {
    /// Never starts with a hole.
    slots: VecDeque<Slot>,
    live: usize,
}

fn tag_of(slot: &Slot) -> u64 {
    slot.as_ref().map_or_else(|tag| *tag, |delivered| delivered.tag)
}

impl Run {
    #[inline(always)]
    fn is_full(&self) -> bool {
        self.slots.len() == self.slots.capacity()
    }

    fn starts_by(&self, tag: u64) -> bool {
        self.slots.front().is_some_and(|slot| tag_of(slot) <= tag)
    }

    fn ends_before(&self, tag: u64) -> bool {
        self.slots.back().is_none_or(|slot| tag_of(slot) < tag)
    }

    #[inline(always)]
    fn find(&self, tag: u64) -> Option<usize> {
        let guess = usize::try_from(tag.checked_sub(tag_of(self.slots.front()?))?).ok()?;
        let is_right = self.slots.get(guess).is_some_and(|slot| tag_of(slot) == tag);
        let at = if is_right { guess } else { self.slots.binary_search_by_key(&tag, tag_of).ok()? };
        self.slots[at].is_ok().then_some(at)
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
    }

    /// Takes the delivery at `at`, which is not the first.
    #[inline(always)]
    fn leave_hole(&mut self, at: usize, tag: u64) -> Option<Delivered> {
        self.live -= 1;
        std::mem::replace(&mut self.slots[at], Err(tag)).ok()
    }

    /// Puts back deliveries whose tags descend, and are all above the run's first.
    fn restore(&mut self, taken: impl Iterator<Item = Delivered>) {
        let mut without_hole = Vec::new();
        for delivered in taken {
            self.live += 1;
            match self.slots.binary_search_by_key(&delivered.tag, tag_of) {
                Ok(hole) => self.slots[hole] = Ok(delivered),
                Err(_) => without_hole.push(Ok(delivered)),
            }
        }
        if !without_hole.is_empty() {
            self.slots.extend(without_hole);
            self.slots.make_contiguous().sort_by_key(tag_of);
        }
    }
}

impl Unacked {
    /// How many there are.
    #[inline]
    pub fn len(&self) -> usize {
        self.first.live + self.later_live
    }

    /// What went to consumers, and so not what was fetched.
    pub fn consumed(&mut self) -> impl Iterator<Item = &mut Entry> {
        let slots = std::iter::once(&mut self.first).chain(&mut self.later).flat_map(|run| &mut run.slots);
        slots
            .flatten()
            .filter(|delivered| delivered.origin.tag.is_some())
            .map(|delivered| &mut delivered.entry)
    }

    /// Has up to `most` more deliveries leave their bodies to the store. Returns how many it has looked at.
    pub fn shed_bodies(&mut self, most: usize, deliveries: &mut Deliveries) -> usize {
        let (done, mut count) = (self.shed_up_to, 0);
        let later = self.later.range_mut(self.later.partition_point(|run| run.ends_before(done + 1))..);
        let slots = std::iter::once(&mut self.first).chain(later).flat_map(|Run { slots, .. }| {
            slots.range_mut(slots.partition_point(|slot| tag_of(slot) <= done)..)
        });
        for slot in slots.take(most) {
            (self.shed_up_to, count) = (tag_of(slot), count + 1);
            slot.iter_mut().for_each(|delivered| deliveries.shed_body(&mut delivered.entry));
        }
        count
    }

    /// Adds a delivery whose tag is above all others.
    #[inline(always)]
    pub fn push(&mut self, tag: u64, origin: Rc<Origin>, entry: impl FnOnce() -> Entry) {
        let is_usual = !self.first.is_full() && self.later.is_empty();
        let run = if is_usual { &mut self.first } else { self.make_room() };
        // The slot is made first, so that the entry goes straight there.
        let slot = run.slots.push_back_mut(Err(tag));
        std::mem::forget(std::mem::replace(slot, Ok(Delivered { tag, entry: entry(), origin })));
        run.live += 1;
    }

    /// The run for the next delivery, which must follow. Holes are closed if that frees half of a run, so that the work
    /// is spread over as many pushes.
    #[inline(never)]
    fn make_room(&mut self) -> &mut Run {
        let last = self.later.back_mut().unwrap_or(&mut self.first);
        if last.is_full() && last.live <= last.slots.len() / 2 {
            last.slots.retain(Result::is_ok);
        } else if last.is_full() && last.slots.len() >= RUN_SLOTS {
            self.later.push_back(Run { slots: VecDeque::with_capacity(RUN_SLOTS), live: 0 });
        }
        self.later_live += usize::from(!self.later.is_empty());
        self.later.back_mut().unwrap_or(&mut self.first)
    }

    /// The later run that has `tag`, and its slot there.
    #[inline(never)]
    fn find_later(&self, tag: u64) -> Option<(usize, usize)> {
        let index = self.later.partition_point(|run| run.starts_by(tag)).checked_sub(1)?;
        Some((index, self.later[index].find(tag)?))
    }

    /// Whether `tag` is unsettled.
    #[inline]
    pub fn contains(&self, tag: u64) -> bool {
        self.first.find(tag).is_some() || self.find_later(tag).is_some()
    }

    /// Takes out the delivery with `tag`.
    #[inline(always)]
    pub fn take(&mut self, tag: u64) -> Option<Delivered> {
        match self.first.find(tag) {
            Some(0) => self.pop(),
            Some(at) => self.first.leave_hole(at, tag),
            None => self.take_later(tag),
        }
    }

    #[inline(never)]
    fn take_later(&mut self, tag: u64) -> Option<Delivered> {
        let (index, at) = self.find_later(tag)?;
        let (is_last, run) = (index + 1 == self.later.len(), &mut self.later[index]);
        let delivered = if at == 0 { run.pop() } else { run.leave_hole(at, tag) };
        self.later_live -= 1;
        if run.live == 0 {
            self.later.remove(index);
        } else if !is_last && run.live < run.slots.capacity() / 4 {
            run.slots.retain(Result::is_ok);
            run.slots.shrink_to_fit();
        }
        delivered
    }

    #[inline(always)]
    fn pop(&mut self) -> Option<Delivered> {
        let delivered = self.first.pop()?;
        self.check_first();
        Some(delivered)
    }

    /// Acks the oldest delivery if its tag `is_named`, and returns whether it has.
    #[inline(always)]
    pub fn ack_oldest(&mut self, is_named: impl FnOnce(u64) -> bool, deliveries: &mut Deliveries) -> bool {
        let Some(Ok(oldest)) = self.first.slots.front() else { return false };
        if !is_named(oldest.tag) {
            return false;
        }
        if oldest.entry.is(Flag::Tracked) {
            self.pop().into_iter().for_each(|oldest| deliveries.ack(oldest));
        } else {
            // It is read and dropped where it lies, as a move would cost as much as the rest.
            deliveries.ack_untracked(oldest);
            self.first.slots.pop_front();
            self.first.note_popped();
            self.check_first();
        }
        true
    }

    /// Drops the first run once it is empty, unless it is the only one and of the usual size.
    #[inline(always)]
    fn check_first(&mut self) {
        if self.first.live == 0 && !(self.later.is_empty() && self.first.slots.capacity() <= RUN_SLOTS) {
            self.drop_first();
        }
    }

    #[cold]
    fn drop_first(&mut self) {
        self.first = self.later.pop_front().unwrap_or_default();
        self.later_live -= self.first.live;
    }

    /// Takes out every delivery whose tag is at most `tag`, oldest first.
    #[inline]
    pub fn take_up_to(&mut self, tag: u64) -> impl Iterator<Item = Delivered> {
        std::iter::from_fn(move || if self.first.starts_by(tag) { self.pop() } else { None })
    }

    /// Puts back deliveries that were taken, at a cost that does not grow with the others. Where there are several
    /// lists, the newest should come first.
    pub fn restore(&mut self, mut taken: Vec<Delivered>) {
        self.later_live += self.first.live + taken.len();
        let runs = &mut self.later;
        if self.first.live > 0 {
            runs.push_front(std::mem::take(&mut self.first));
        }
        taken.sort_unstable_by_key(|delivered| Reverse(delivered.tag));
        let mut taken = taken.into_iter().peekable();
        while let Some(tag) = taken.peek().map(|delivered| delivered.tag) {
            let next = runs.partition_point(|run| run.starts_by(tag));
            let before = next.checked_sub(1).map(|index| &mut runs[index]);
            if let Some(run) = before.filter(|run| run.slots.len() < RUN_SLOTS || !run.ends_before(tag)) {
                let start = tag_of(&run.slots[0]);
                run.restore(std::iter::from_fn(|| taken.next_if(|delivered| delivered.tag > start)));
                continue;
            }
            if runs.get(next).is_none_or(|run| run.slots.len() >= RUN_SLOTS) {
                runs.insert(next, Run::default());
            }
            runs[next].live += 1;
            taken.next().into_iter().for_each(|delivered| runs[next].slots.push_front(Ok(delivered)));
        }
        self.drop_first();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::engine::topology::QueueSpec;
    use crate::engine::{DEFAULT_VHOST, Owner, Settings};
    use crate::queue::Arrival;
    use crate::sync::block_on;

    #[test]
    fn it_holds_just_what_is_unsettled_in_whatever_order_that_is_taken_and_put_back() {
        let engine = Owner::in_memory(Settings::default()).unwrap();
        let vhost = engine.vhosts.get(DEFAULT_VHOST).unwrap();
        let queue =
            block_on(vhost.declare_queue("jobs", QueueSpec::default(), None)).unwrap().0.queue.clone();
        assert!(queue.publish_one(&mut "job".into(), Arrival::default()));
        let (entry, acker) = block_on(queue.get(false)).unwrap().unwrap().open();
        let origin = Rc::new(Origin { acker, tag: None });
        for seed in 0..40 {
            let (mut random, mut unacked) = (fastrand::Rng::with_seed(seed), Unacked::default());
            let (mut expected, mut taken, mut last_tag) = (BTreeSet::new(), Vec::new(), 0);
            for _ in 0..600 {
                let (tag, before) = (random.u64(..last_tag + 2), taken.len());
                match random.u8(..100) {
                    0..20 => (0..random.u8(..8)).for_each(|_| {
                        last_tag += 1;
                        expected.insert(last_tag);
                        unacked.push(last_tag, Rc::clone(&origin), || entry.clone());
                    }),
                    20 => taken.extend(unacked.take_up_to(tag)),
                    21 => taken.clear(),
                    22 | 23 => {
                        expected.extend(taken.iter().map(|delivered: &Delivered| delivered.tag));
                        unacked.restore(std::mem::take(&mut taken));
                    }
                    _ => (tag..tag + 3).for_each(|tag| {
                        assert_eq!(unacked.contains(tag), expected.contains(&tag), "seed {seed}");
                        taken.extend(unacked.take(tag));
                    }),
                }
                assert!(taken.iter().skip(before).all(|delivered| expected.remove(&delivered.tag)));
                assert_eq!(unacked.len(), expected.len(), "seed {seed}");
            }
            assert!(unacked.shed_bodies(usize::MAX, &mut Deliveries::default()) >= expected.len());
            assert!(unacked.take_up_to(u64::MAX).map(|delivered| delivered.tag).eq(expected), "seed {seed}");
        }
    }
}
