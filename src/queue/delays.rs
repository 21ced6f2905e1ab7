//! Messages that have not joined the line yet: they wait out a delay, or wait for room.
//!
//! A message that is left to the store costs 24 bytes here.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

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
            self.tally -= wait.tally();
            let is_warm = self.warm.get(wait.slot as usize).is_some_and(|entry| entry.seq == wait.seq);
            let item = match is_warm.then(|| self.warm.remove(wait.slot as usize)) {
                Some(entry) => {
                    self.tally.resident -= entry.message.own_weight() as u64;
                    Item::Warm(entry)
                }
                None => Item::Cold {
                    seq: wait.seq,
                    state: Flag::Stored as u64,
                    body_bytes: wait.body_bytes,
                    asked: false,
                },
            };
            self.tally += item.tally();
            self.due.push_back(item);
        }
        if self.heap.is_empty() && self.heap.capacity() > DUE_ITEMS {
            (self.heap, self.warm) = Default::default();
        }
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
