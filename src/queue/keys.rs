//! Order by key: messages with the same key go out one at a time.
//!
//! Keys are looked at only when a message reaches the front of the line. If its key is held it is
//! *parked* behind the holder, and the line moves on. When the holder is done, the first parked
//! message becomes the holder and returns to the line at its original place.
//!
//! A key is known by a 64-bit hash with a random seed. Two keys that shared one would only go out one
//! at a time between them.

use std::collections::hash_map::Entry::Occupied;
use std::collections::{BTreeMap, VecDeque};

use ahash::{AHashMap, AHashSet, RandomState};

use super::entry::{Entry, Item, Tally};
use super::line::{LOAD_ITEMS, band_of, load_items};
use super::step::Step;
use crate::message::Message;

/// Roughly what a held key costs.
const KEY_BYTES: u64 = 80;
/// About how many parked messages are kept in memory for all keys together, however many more there are.
const NEAR_ITEMS: usize = 4096;
/// A parked message larger than this is not among the `NEAR_ITEMS`.
const NEAR_ITEM_BYTES: usize = 16 << 10;

type KeyHash = u64;

pub(super) struct Keys {
    pub(super) header: String,
    hasher: RandomState,
    held: AHashMap<KeyHash, Held>,
    /// The last message that [`Keys::try_hold`] let go. The front of the line is checked on every pass, and
    /// this saves hashing its key each time.
    last_free: Option<u64>,
    /// The keys that have parked messages, by the sequence number of their first.
    blocked: BTreeMap<u64, KeyHash>,
    /// On a queue with priorities, each key's newest message. A later one may not take a higher priority.
    newest: Option<AHashMap<KeyHash, u64>>,
    pub(super) tally: Tally,
}

struct Held {
    /// The message that is out, or is next to go.
    holder: u64,
    parked: VecDeque<Item>,
}

/// The key of a message that has left the queue, which is still to be released.
#[derive(Clone, Copy, Debug)]
pub struct HeldKey {
    key: KeyHash,
    seq: u64,
}

/// How many of one key's parked messages are kept in memory.
fn near_items(blocked_keys: usize) -> usize {
    (NEAR_ITEMS / (blocked_keys + 1)).min(LOAD_ITEMS)
}

impl Held {
    fn last_seq(&self) -> u64 {
        self.parked.back().map_or(self.holder, Item::seq)
    }
}

impl Keys {
    pub(super) fn new(header: String, has_priorities: bool) -> Keys {
        Keys {
            header,
            hasher: RandomState::new(),
            held: AHashMap::new(),
            last_free: None,
            blocked: BTreeMap::new(),
            newest: has_priorities.then(AHashMap::new),
            tally: Tally::default(),
        }
    }

    pub(super) fn resident(&self) -> u64 {
        let keys = self.held.len() + self.newest.as_ref().map_or(0, |newest| newest.len());
        self.tally.resident + keys as u64 * KEY_BYTES
    }

    #[inline]
    fn key(&self, message: &Message) -> Option<KeyHash> {
        message.header_key(&self.header).map(|key| self.hasher.hash_one(&*key))
    }

    /// The best band that `message` may take without overtaking another of its key.
    pub(super) fn best_band(&self, message: &Message) -> u8 {
        let newest = self.newest.as_ref().and_then(|newest| newest.get(&self.key(message)?));
        newest.map_or(0, |seq| band_of(*seq) as u8)
    }

    /// Notes a message that has joined the queue.
    pub(super) fn joined(&mut self, seq: u64, message: &Message) {
        if self.tracks_newest() {
            self.joined_with(seq, message.header_key(&self.header).as_deref());
        }
    }

    /// Like [`joined`](Keys::joined), given the message's key.
    pub(super) fn joined_with(&mut self, seq: u64, key: Option<&[u8]>) {
        if let Some((key, newest)) = key.zip(self.newest.as_mut()) {
            let known = newest.entry(self.hasher.hash_one(key)).or_default();
            *known = seq.max(*known);
        }
    }

    /// Whether every message has to be noted as it joins.
    pub(super) fn tracks_newest(&self) -> bool {
        self.newest.is_some()
    }

    /// Makes `entry` the holder of its key, unless another message is. Returns whether it may go out.
    #[inline]
    pub(super) fn try_hold(&mut self, entry: &Entry) -> bool {
        self.is_known_free(entry.seq)
            || self.try_hold_with(entry.seq, entry.message.header_key(&self.header).as_deref())
    }

    /// Like [`try_hold`](Keys::try_hold), given the message's key.
    #[inline]
    pub(super) fn try_hold_with(&mut self, seq: u64, key: Option<&[u8]>) -> bool {
        let new = || Held { holder: seq, parked: VecDeque::new() };
        let is_free = key
            .is_none_or(|key| self.held.entry(self.hasher.hash_one(key)).or_insert_with(new).holder == seq);
        self.last_free = is_free.then_some(seq);
        is_free
    }

    /// True only if the message `seq` has no key, or holds its key.
    #[inline]
    pub(super) fn is_known_free(&self, seq: u64) -> bool {
        self.last_free == Some(seq)
    }

    /// Parks a message that [`try_hold`](Keys::try_hold) has just turned away.
    pub(super) fn park(&mut self, entry: Entry, is_heavy: bool, step: &mut Step) {
        let key = self.key(&entry.message).unwrap_or_default();
        let held: &mut Held = self.held.get_mut(&key).expect("only a held key turns a message away");
        // A long wait behind one key must not send the short waits of the others through the store.
        let is_near = !step.is_memory_short
            && entry.message.weight() <= NEAR_ITEM_BYTES
            && held.parked.len() < near_items(self.blocked.len());
        let item = Item::new(entry, is_heavy && !is_near, step);
        self.tally += item.tally();
        if held.parked.back().is_some_and(|last| last.seq() < item.seq()) {
            return held.parked.push_back(item);
        }
        let index = held.parked.partition_point(|other| other.seq() < item.seq());
        if index == 0 {
            held.parked.front().map(|first| self.blocked.remove(&first.seq()));
            self.blocked.insert(item.seq(), key);
        }
        held.parked.insert(index, item);
    }

    /// What [`release`](Keys::release) needs of a message that leaves for good, if it has a key.
    pub(super) fn held_by(&self, entry: &Entry) -> Option<HeldKey> {
        self.key(&entry.message).map(|key| HeldKey { key, seq: entry.seq })
    }

    /// Frees a key. Returns the parked message that holds it next.
    pub(super) fn release(&mut self, HeldKey { key, seq: left }: HeldKey, step: &mut Step) -> Option<Item> {
        if let Some(newest) = &mut self.newest
            && let Some(seq) = newest.get_mut(&key).filter(|seq| **seq == left)
        {
            // It may have expired before the others of its key, which have all left their bands.
            match self.held.get(&key).map(Held::last_seq).filter(|last| *last != left) {
                Some(last) => *seq = last,
                None => drop(newest.remove(&key)),
            }
        }
        let Occupied(mut held) = self.held.entry(key) else { return None };
        if held.get().holder != left {
            return None;
        }
        let Some(next) = held.get().parked.front().map(Item::seq) else {
            held.remove();
            return None;
        };
        held.get_mut().holder = next;
        self.unpark(next, step)
    }

    /// Takes the item numbered `seq`, which is the first that is parked behind its key.
    fn unpark(&mut self, seq: u64, step: &mut Step) -> Option<Item> {
        let key = self.blocked.remove(&seq)?;
        let parked: &mut VecDeque<Item> = &mut self.held.get_mut(&key)?.parked;
        if parked.iter().take(2).any(Item::is_unasked) {
            load_items(parked.iter_mut().take(near_items(self.blocked.len()).max(2)), step);
        }
        let item = parked.pop_front()?;
        self.tally -= item.tally();
        match parked.front() {
            Some(next) => drop(self.blocked.insert(next.seq(), key)),
            None => parked.shrink_to(4),
        }
        Some(item)
    }

    /// The parked message that would go out first.
    pub(super) fn oldest(&self) -> Option<&Item> {
        self.held.get(self.blocked.values().next()?)?.parked.front()
    }

    /// Takes [`oldest`](Keys::oldest), or asks for it if only the store has it.
    pub(super) fn take_oldest(&mut self, step: &mut Step) -> Option<Entry> {
        let near_items = near_items(self.blocked.len()).max(2);
        let (seq, key): (&u64, &KeyHash) = self.blocked.first_key_value()?;
        let parked: &mut VecDeque<Item> = &mut self.held.get_mut(key)?.parked;
        if let Some(Item::Cold { .. }) = parked.front() {
            load_items(parked.iter_mut().take(near_items), step);
            return None;
        }
        match self.unpark(*seq, step) {
            Some(Item::Warm(entry)) => Some(entry),
            _ => None,
        }
    }

    /// Gives a parked item its message.
    pub(super) fn fill(&mut self, seq: u64, message: Message) {
        if let Some(held) = self.key(&message).and_then(|key| self.held.get_mut(&key))
            && let Ok(index) = held.parked.binary_search_by_key(&seq, Item::seq)
        {
            held.parked[index].fill(message, &mut self.tally);
        }
    }

    /// Evicts parked messages while there is `allowance`, and returns where that ran out. A place is the first message
    /// behind a key, and how many of that key's are done.
    pub(super) fn evict(
        &mut self,
        (from, done): (u64, usize),
        allowance: &mut usize,
        step: &mut Step,
    ) -> Option<(u64, usize)> {
        for (&first, key) in self.blocked.range(from..) {
            let parked = &mut self.held.get_mut(key)?.parked;
            let start = if first == from { done.min(parked.len()) } else { 0 };
            let end = parked.len().min(start + *allowance);
            parked.range_mut(start..end).for_each(|item| item.evict(&mut self.tally, step));
            *allowance -= end - start;
            if end < parked.len() {
                return Some((first, end));
            }
        }
        None
    }

    /// Takes everything that is parked. The keys stay held.
    pub(super) fn take_parked(&mut self) -> Vec<Item> {
        self.tally = Tally::default();
        let keys: BTreeMap<u64, KeyHash> = std::mem::take(&mut self.blocked);
        keys.values()
            .filter_map(|key| self.held.get_mut(key).map(|held| std::mem::take(&mut held.parked)))
            .flatten()
            .collect()
    }

    /// Forgets the messages for which `is_gone` holds. Nothing may be parked.
    pub(super) fn forget(&mut self, is_gone: impl Fn(u64) -> bool) {
        self.held.retain(|_, held| !is_gone(held.holder));
        if let Some(newest) = &mut self.newest {
            *newest = self.held.iter().map(|(key, held)| (*key, held.holder)).collect();
        }
    }

    /// Some parked items, in no order, among which are the `count` that would go out first.
    pub(super) fn first_parked(&self, count: usize) -> impl Iterator<Item = &Item> {
        let keys = self.blocked.values().take(count).filter_map(|key| self.held.get(key));
        keys.flat_map(move |held| held.parked.iter().take(count))
    }

    /// How many of `entries`, which are next in the line, will find their key held.
    pub(super) fn count_blocked<'a>(&self, entries: impl Iterator<Item = &'a Entry>) -> u64 {
        let mut seen: AHashSet<KeyHash> = AHashSet::new();
        let is_blocked = |entry: &&Entry| {
            self.key(&entry.message).is_some_and(|key| match self.held.get(&key) {
                Some(held) => held.holder != entry.seq,
                None => !seen.insert(key),
            })
        };
        entries.filter(is_blocked).count() as u64
    }
}
