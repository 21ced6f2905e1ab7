//! Messages that have not joined the line yet: they wait out a delay, or wait for room.
//!
//! A message that is left to the store costs 24 bytes here.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use ahash::AHashSet;
use slab::Slab;

use super::entry::{Entry, Flag, Item, Tally};
use super::line::load_items;
use super::step::Step;
use crate::message::Message;

/// The band in the sequence numbers of messages that have not joined the line.
pub(super) const WAITING_BAND: u8 = u8::MAX;
/// How many due messages are lined up, so that the store can be asked for them together.
const DUE_ITEMS: usize = 256;
const COLD: u32 = u32::MAX;

#[derive(Default)]
pub(super) struct Delays {
    heap: BinaryHeap<Reverse<Wait>>,
    /// Messages that were extracted, and are still in `heap`. Its first is never one of them.
    extracted: Option<Box<AHashSet<u64>>>,
    warm: Slab<Entry>,
    /// The messages whose time has come, in order.
    due: VecDeque<Item>,
    pub(super) tally: Tally,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Wait {
    due_us: u64,
    seq: u64,
    /// Its index in `warm`, or `COLD`. After an eviction the slot may be empty, or hold another message.
    slot: u32,
    body_bytes: u32,
}

/// What finds a waiting message again.
#[derive(Clone, Copy, Debug)]
pub(super) struct Due {
    at_us: u64,
    slot: u32,
}

impl Due {
    /// For a message that was not in memory.
    pub(super) fn cold(at_us: u64) -> Due {
        Due { at_us, slot: COLD }
    }
}

impl Wait {
    fn tally(&self) -> Tally {
        Tally { count: 1, body_bytes: self.body_bytes.into(), resident: size_of::<Wait>() as u64 }
    }
}

impl Delays {
    /// With `evict`, only the store is to hold the message.
    pub(super) fn push(&mut self, entry: Entry, due_us: u64, evict: bool, step: &mut Step) {
        let mut wait = Wait { due_us, seq: entry.seq, slot: COLD, body_bytes: entry.body_bytes() as u32 };
        if evict {
            step.drop_later(entry.message);
        } else {
            self.tally.resident += entry.message.own_weight() as u64;
            wait.slot = self.warm.insert(entry) as u32;
        }
        self.tally += wait.tally();
        self.heap.push(Reverse(wait));
    }

    /// Adds a message that only the store holds.
    pub(super) fn push_cold(&mut self, seq: u64, body_bytes: u32, due_us: u64) {
        let wait = Wait { due_us, seq, slot: COLD, body_bytes };
        self.tally += wait.tally();
        self.heap.push(Reverse(wait));
    }

    /// What `count` messages on disk take, apart from their bodies.
    pub(super) fn tally_of_cold(count: u64) -> Tally {
        Tally { count, body_bytes: 0, resident: count * size_of::<Wait>() as u64 }
    }

    /// Drops from memory the messages that the store has, and that are not lined up.
    pub(super) fn evict(&mut self, step: &mut Step) {
        self.warm.retain(|_, entry| {
            if entry.is(Flag::Stored) {
                self.tally.resident -= entry.message.own_weight() as u64;
                step.drop_later(entry.message.clone());
            }
            !entry.is(Flag::Stored)
        });
        self.warm.shrink_to_fit();
    }

    /// The first message whose time has come, if it is in memory.
    pub(super) fn front(&mut self, step: &mut Step) -> Option<&Entry> {
        if self.due.is_empty() {
            self.line_up(step);
        }
        if self.due.front().is_some_and(Item::is_unasked) {
            load_items(self.due.iter_mut(), step);
        }
        match self.due.front() {
            Some(Item::Warm(entry)) => Some(entry),
            _ => None,
        }
    }

    pub(super) fn has_due(&self, step: &mut Step) -> bool {
        !self.due.is_empty() || self.heap.peek().is_some_and(|first| step.has_come(first.0.due_us))
    }

    fn line_up(&mut self, step: &mut Step) {
        while self.due.len() < DUE_ITEMS
            && self.heap.peek().is_some_and(|first| step.has_come(first.0.due_us))
            && let Some(Reverse(wait)) = self.heap.pop()
        {
            let item = self.take(&wait);
            self.tally += item.tally();
            self.due.push_back(item);
            self.skip_extracted();
        }
        if self.heap.is_empty() && self.heap.capacity() > DUE_ITEMS {
            (self.heap, self.warm) = Default::default();
        }
    }

    /// Takes the message of a wait that ends.
    fn take(&mut self, wait: &Wait) -> Item {
        self.tally -= wait.tally();
        if self.warm_of(wait).is_none() {
            return Item::Cold {
                seq: wait.seq,
                state: Flag::Stored as u64,
                body_bytes: wait.body_bytes,
                asked: false,
            };
        }
        let entry = self.warm.remove(wait.slot as usize);
        self.tally.resident -= entry.message.own_weight() as u64;
        Item::Warm(entry)
    }

    fn warm_of(&self, wait: &Wait) -> Option<&Entry> {
        self.warm.get(wait.slot as usize).filter(|entry| entry.seq == wait.seq)
    }

    /// Takes the message that `copy` stands for, if it still waits. It must not have been extracted before.
    pub(super) fn extract(&mut self, copy: &Entry, Due { at_us, slot }: Due) -> Option<Item> {
        if let Some(at) = self.due.iter().position(|item| item.seq() == copy.seq) {
            return self.due.remove(at).inspect(|item| self.tally -= item.tally());
        }
        // No wait is added that ends before one which has ended. So only those before the first have left the heap.
        self.heap.peek().filter(|Reverse(first)| (first.due_us, first.seq) <= (at_us, copy.seq))?;
        let item =
            self.take(&Wait { due_us: at_us, seq: copy.seq, slot, body_bytes: copy.body_bytes() as u32 });
        self.extracted.get_or_insert_default().insert(copy.seq);
        self.skip_extracted();
        Some(item)
    }

    fn skip_extracted(&mut self) {
        let Some(extracted) = &mut self.extracted else { return };
        while self.heap.peek().is_some_and(|first| extracted.remove(&first.0.seq)) {
            self.heap.pop();
        }
        if extracted.is_empty() {
            self.extracted = None;
        } else if extracted.len() * 4 > self.heap.len() {
            self.heap.retain(|wait| !extracted.contains(&wait.0.seq));
            self.heap.shrink_to_fit();
            self.extracted = None;
        }
    }

    /// The messages that are in memory, in no order.
    pub(super) fn warm(&self) -> impl Iterator<Item = (&Entry, Due)> {
        let waits = self.heap.iter().take_while(|_| !self.warm.is_empty());
        let waiting = waits
            .filter_map(|Reverse(it)| Some((self.warm_of(it)?, Due { at_us: it.due_us, slot: it.slot })));
        let due =
            self.due.iter().filter_map(|item| if let Item::Warm(entry) = item { Some(entry) } else { None });
        waiting.chain(due.map(|entry| (entry, Due::cold(0))))
    }

    /// Takes what [`front`](Delays::front) has just shown.
    pub(super) fn pop(&mut self) -> Option<Entry> {
        let item = self.due.pop_front_if(|item| matches!(item, Item::Warm(_)))?;
        self.tally -= item.tally();
        match item {
            Item::Warm(entry) => Some(entry),
            Item::Cold { .. } => None,
        }
    }

    pub(super) fn fill(&mut self, seq: u64, meta: u64, message: Message) {
        if let Some(item) = self.due.iter_mut().find(|item| item.seq() == seq) {
            if let Item::Cold { state, .. } = item {
                *state |= meta & Flag::Forwarded as u64;
            }
            item.fill(message, &mut self.tally);
        }
    }

    /// Whether a message that `is_asked_for` picks out is still missing.
    pub(super) fn lacks(&self, is_asked_for: impl Fn(u64) -> bool) -> bool {
        self.due.iter().any(|item| matches!(item, Item::Cold { asked: true, .. }) && is_asked_for(item.seq()))
    }

    pub(super) fn seqs(&self) -> impl Iterator<Item = u64> {
        self.heap.iter().map(|wait| wait.0.seq).chain(self.due.iter().map(Item::seq))
    }
}
