//! The tracked deliveries that one consumer holds, for searches and for their age.
//!
//! Most are settled in the order in which they were sent, and then leave the front of a deque. Any other is only noted
//! as settled, until it comes to the front or those notes are many.

use std::collections::VecDeque;
use std::collections::hash_map::Entry::Occupied;

use ahash::AHashMap;

use crate::queue::{Entry, Flag, Step, Survey};

/// Roughly the memory that one delivery takes here. Its message is counted by whoever holds it.
pub(super) const DELIVERY_BYTES: u64 = 32;
/// An empty deque is freed if it has more slots than this.
const KEPT_CAPACITY: usize = 1024;

#[derive(Default)]
pub(super) struct Outstanding {
    /// The first is never settled.
    sent: VecDeque<Sent>,
    /// How often each sequence number in `sent` has been settled. That goes for its earliest deliveries.
    settled: AHashMap<u64, u32>,
    count: usize,
    /// The messages that the store lacks.
    copies: AHashMap<u64, Entry>,
}

#[derive(Clone, Copy)]
struct Sent {
    seq: u64,
    /// When it was sent, with the lowest bit saying whether it had been out before.
    stamp_us: u64,
}

/// Whether the delivery `seq` is among those that are `settled`. If so, it is taken off them.
fn take_settled(settled: &mut AHashMap<u64, u32>, seq: u64) -> bool {
    let Occupied(mut count) = settled.entry(seq) else { return false };
    *count.get_mut() -= 1;
    if *count.get() == 0 {
        count.remove();
    }
    true
}

impl Outstanding {
    #[inline]
    pub(super) fn add(&mut self, entry: &Entry, step: &mut Step) {
        let stamp_us = step.sampled_us() & !1 | u64::from(entry.is_redelivered());
        self.sent.push_back(Sent { seq: entry.seq, stamp_us });
        if !entry.is(Flag::Stored) {
            self.copies.insert(entry.seq, entry.clone());
        }
        self.count += 1;
        step.tracked_out += 1;
    }

    /// Takes off a delivery that was [added](Outstanding::add).
    #[inline]
    pub(super) fn remove(&mut self, entry: &Entry, step: &mut Step) {
        if !entry.is(Flag::Stored) {
            self.copies.remove(&entry.seq).into_iter().for_each(|copy| step.drop_later(copy.message));
        }
        self.count -= 1;
        step.tracked_out -= 1;
        if self.sent.pop_front_if(|first| first.seq == entry.seq).is_none() {
            *self.settled.entry(entry.seq).or_default() += 1;
        }
        while !self.settled.is_empty()
            && self.sent.pop_front_if(|it| take_settled(&mut self.settled, it.seq)).is_some()
        {}
        if self.sent.len() > 2 * self.count + 16 {
            self.sent.retain(|sent| !take_settled(&mut self.settled, sent.seq));
        }
        if self.count == 0 && self.sent.capacity() > KEPT_CAPACITY {
            *self = Outstanding::default();
        }
    }

    pub(super) fn count(&self) -> u64 {
        self.count as u64
    }

    /// When the oldest was sent.
    pub(super) fn oldest_us(&self) -> Option<u64> {
        self.sent.front().map(|first| first.stamp_us & !1)
    }

    /// Adds them to `survey`, as held by `holder`.
    pub(super) fn list(&mut self, survey: &mut Survey, holder: u32) {
        self.sent.retain(|sent| !take_settled(&mut self.settled, sent.seq));
        for Sent { seq, stamp_us } in &self.sent {
            survey.add_unacked(*seq, self.copies.get(seq), stamp_us & 1 == 1, holder);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::queue::Clock;

    struct Noon;

    impl Clock for Noon {
        fn now_us(&self) -> u64 {
            2
        }
    }

    #[test]
    fn it_holds_just_what_is_unsettled_in_whatever_order_that_is_settled_and_sent_again() {
        let (mut random, mut step) =
            (fastrand::Rng::with_seed(1), Step::new(Arc::new(Noon), Arc::default(), 1));
        let (mut outstanding, mut held) = (Outstanding::default(), Vec::new());
        for _ in 0..5000 {
            let entry = Entry::plain(random.u64(..40), "job".into());
            if let Some(at) = held.iter().position(|seq| *seq == entry.seq) {
                held.remove(at);
                outstanding.remove(&entry, &mut step);
            } else {
                held.push(entry.seq);
                outstanding.add(&entry, &mut step);
            }
            let mut settled = outstanding.settled.clone();
            let live =
                outstanding.sent.iter().map(|sent| sent.seq).filter(|seq| !take_settled(&mut settled, *seq));
            assert_eq!(live.collect::<Vec<u64>>(), held);
            assert_eq!(outstanding.sent.front().map(|first| &first.seq), held.first());
            assert!(outstanding.sent.len() <= 2 * held.len() + 17 && outstanding.copies.len() == held.len());
        }
    }
}
