//! The deliveries that a channel has not settled, by tag.
//!
//! Tags ascend, so they lie in a deque. One that is settled out of order leaves a hole, which lets later
//! tags give their places without a search. Holes are closed only to spare the deque from growing.

use std::collections::VecDeque;
use std::rc::Rc;

use crate::amqp::feeds::Origin;
use crate::queue::Entry;

/// An empty deque gives back room for more deliveries than this.
const KEPT_CAPACITY: usize = 8192;

/// One delivery.
pub(super) struct Out {
    pub(super) tag: u64,
    pub(super) entry: Entry,
    pub(super) origin: Rc<Origin>,
}

#[derive(Default)]
pub(super) struct Unacked {
    /// Never starts with a hole. A hole keeps its tag.
    places: VecDeque<Result<Out, u64>>,
    live: usize,
}

fn tag_of(place: &Result<Out, u64>) -> u64 {
    place.as_ref().map_or_else(|tag| *tag, |out| out.tag)
}

impl Unacked {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.live
    }

    /// What went to consumers, and so not what was fetched.
    pub(super) fn consumed(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.places.iter_mut().flatten().filter(|out| out.origin.tag.is_some()).map(|out| &mut out.entry)
    }

    /// Adds a delivery whose tag is above all others.
    #[inline(always)]
    pub(super) fn push(&mut self, out: Out) {
        if self.places.len() == self.places.capacity() {
            self.make_room();
        }
        self.live += 1;
        self.places.push_back(Ok(out));
    }

    /// Closes the holes if that frees half of the deque, so that the work is spread over as many pushes.
    #[cold]
    fn make_room(&mut self) {
        if self.live <= self.places.len() / 2 {
            self.places.retain(Result::is_ok);
        }
    }

    #[inline(always)]
    fn find(&self, tag: u64) -> Option<usize> {
        let guess: usize = usize::try_from(tag.checked_sub(tag_of(self.places.front()?))?).ok()?;
        let is_right: bool = self.places.get(guess).is_some_and(|place| tag_of(place) == tag);
        let at: usize = if is_right { guess } else { self.places.binary_search_by_key(&tag, tag_of).ok()? };
        self.places[at].is_ok().then_some(at)
    }

    #[inline]
    pub(super) fn contains(&self, tag: u64) -> bool {
        self.find(tag).is_some()
    }

    #[inline(always)]
    pub(super) fn take(&mut self, tag: u64) -> Option<Out> {
        let at: usize = self.find(tag)?;
        if at == 0 {
            return self.pop();
        }
        self.live -= 1;
        std::mem::replace(&mut self.places[at], Err(tag)).ok()
    }

    #[inline(always)]
    fn pop(&mut self) -> Option<Out> {
        let out: Out = self.places.pop_front()?.ok()?;
        self.live -= 1;
        while self.places.pop_front_if(|place| place.is_err()).is_some() {}
        if self.live == 0 && self.places.capacity() > KEPT_CAPACITY {
            self.places = VecDeque::new();
        }
        Some(out)
    }

    /// Takes the oldest delivery, if its tag is at most `tag`.
    #[inline]
    pub(super) fn pop_up_to(&mut self, tag: u64) -> Option<Out> {
        if tag_of(self.places.front()?) <= tag { self.pop() } else { None }
    }

    pub(super) fn take_up_to(&mut self, tag: u64) -> impl Iterator<Item = Out> {
        std::iter::from_fn(move || self.pop_up_to(tag))
    }

    /// Puts back deliveries that were taken.
    pub(super) fn restore(&mut self, taken: impl Iterator<Item = Out>) {
        self.places.retain(Result::is_ok);
        self.places.extend(taken.map(Ok));
        self.places.make_contiguous().sort_by_key(tag_of);
        self.live = self.places.len();
    }
}
