//! Order by key: messages with the same key go out in order, one or a few at a time.
//!
//! Keys are looked at only when a message reaches the front of the line. If its key has all the *holders* that it
//! may have, the message is *parked* behind them, and the line moves on. When a holder is done, the first parked
//! message becomes one and returns to the line at its original place.
//!
//! A key is known by a 64-bit hash with a random seed. Two keys that shared one would only go out one
//! at a time between them.

use std::collections::hash_map::Entry::Occupied;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use ahash::{AHashMap, RandomState};
use smallvec::SmallVec;

use super::entry::{Entry, Item, Tally};
use super::line::{LOAD_ITEMS, band_of, load_items};
use super::ranges::{extract_sorted, sorted_within};
use super::step::Step;
use crate::message::Message;

/// Roughly what a held key costs.
const KEY_BYTES: u64 = 96;
/// About how many parked messages are kept in memory for all keys together, however many more there are.
const NEAR_ITEMS: usize = 4096;
/// A parked message larger than this is not among the `NEAR_ITEMS`.
const NEAR_ITEM_BYTES: usize = 16 << 10;

pub(super) type KeyHash = u64;

pub(super) struct Keys {
    pub(super) header: String,
    hasher: RandomState,
    /// The most holders of one key.
    concurrency: usize,
    held: AHashMap<KeyHash, Held>,
    /// The last message that [`Keys::try_hold`] let go. The front of the line is checked on every pass, and
    /// this saves hashing its key each time.
    last_free: Option<u64>,
    /// The keys that have parked messages, by the sequence number of their first.
    blocked: BTreeMap<u64, KeyHash>,
    /// Messages that a group has extracted before they were holders. A crash before the commit brings them back, so
    /// until then each takes a share of its key from the later ones.
    leaving: BTreeSet<(KeyHash, u64)>,
    /// Present if a message could otherwise join the line ahead of an earlier one of its key.
    members: Option<AHashMap<KeyHash, Members>>,
    pub(super) tally: Tally,
}

#[derive(Default)]
struct Held {
    /// The messages that are out, or are next to go. They ascend.
    holders: SmallVec<[u64; 2]>,
    parked: VecDeque<Item>,
}

/// The messages of one key that are in the queue, from `first` on. Their sequence numbers ascend as they join.
struct Members {
    first: u64,
    /// The last that has joined, which may have left.
    last: u64,
    /// Each band that has any, and how many. The bands ascend.
    bands: SmallVec<[(u8, u32); 2]>,
}

/// The key of a message that has left the queue, which is still to be released.
#[derive(Clone, Copy, Debug)]
pub struct HeldKey {
    pub(super) key: KeyHash,
    pub(super) seq: u64,
}

/// How many of one key's parked messages are kept in memory.
fn near_items(blocked_keys: usize) -> usize {
    (NEAR_ITEMS / (blocked_keys + 1)).min(LOAD_ITEMS)
}

/// How many messages of `key` before `seq` are among [`Keys::leaving`], up to `limit`.
#[inline]
fn leaving_before(leaving: &BTreeSet<(KeyHash, u64)>, key: KeyHash, seq: u64, limit: usize) -> usize {
    if leaving.is_empty() { 0 } else { leaving.range((key, 0)..(key, seq)).take(limit).count() }
}

impl Held {
    fn add_holder(&mut self, seq: u64) {
        self.holders.insert(self.holders.partition_point(|holder| *holder < seq), seq);
    }
}

impl Members {
    fn add(&mut self, seq: u64) {
        let band = band_of(seq) as u8;
        self.last = self.last.max(seq);
        match self.bands.binary_search_by_key(&band, |(band, _)| *band) {
            Ok(at) => self.bands[at].1 += 1,
            Err(at) => self.bands.insert(at, (band, 1)),
        }
    }

    fn remove(&mut self, seq: u64) {
        self.bands.retain(|(band, count)| {
            *count -= u32::from(seq >= self.first && usize::from(*band) == band_of(seq));
            *count > 0
        });
    }
}

impl Keys {
    pub(super) fn new(header: String) -> Keys {
        Keys {
            header,
            hasher: RandomState::new(),
            concurrency: 1,
            held: AHashMap::new(),
            last_free: None,
            blocked: BTreeMap::new(),
            leaving: BTreeSet::new(),
            members: None,
            tally: Tally::default(),
        }
    }

    /// Starts or stops noting every message as it joins.
    pub(super) fn track_members(&mut self, is_tracking: bool) {
        self.members = is_tracking.then(|| self.members.take().unwrap_or_default());
    }

    /// Returns the parked messages that become holders by this. Those who hold a key already keep it.
    pub(super) fn set_concurrency(&mut self, concurrency: usize, step: &mut Step) -> Vec<Item> {
        let is_raised = std::mem::replace(&mut self.concurrency, concurrency) < concurrency;
        let (keys, mut promoted): (Vec<KeyHash>, _) =
            (self.blocked.values().copied().take_while(|_| is_raised).collect(), Vec::new());
        keys.into_iter().for_each(|key| promoted.extend(std::iter::from_fn(|| self.promote(key, step))));
        promoted
    }

    pub(super) fn resident(&self) -> u64 {
        let keys =
            self.held.len() + self.leaving.len() + self.members.as_ref().map_or(0, |members| members.len());
        self.tally.resident + keys as u64 * KEY_BYTES
    }

    #[inline]
    pub(super) fn hash(&self, key: &[u8]) -> KeyHash {
        self.hasher.hash_one(key)
    }

    #[inline]
    pub(super) fn key(&self, message: &Message) -> Option<KeyHash> {
        message.header_key(&self.header).map(|key| self.hash(&key))
    }

    /// The best band that `message` may take without overtaking another of its key.
    pub(super) fn best_band(&self, message: &Message) -> u8 {
        let members = self.members.as_ref().and_then(|members| members.get(&self.key(message)?));
        members.and_then(|members| members.bands.last()).map_or(0, |(band, _)| *band)
    }

    /// The last message to have joined with `key`, while any is in the queue.
    pub(super) fn last_of(&self, key: KeyHash) -> Option<u64> {
        self.members.as_ref()?.get(&key).map(|members| members.last)
    }

    /// Notes a message that has joined the queue.
    pub(super) fn joined(&mut self, seq: u64, message: &Message) {
        if self.tracks_members() {
            self.joined_with(seq, message.header_key(&self.header).as_deref());
        }
    }

    /// Like [`joined`](Keys::joined), given the message's key.
    pub(super) fn joined_with(&mut self, seq: u64, key: Option<&[u8]>) {
        if let Some((key, members)) = key.zip(self.members.as_mut()) {
            let new = || Members { first: seq, last: seq, bands: SmallVec::new() };
            members.entry(self.hasher.hash_one(key)).or_insert_with(new).add(seq);
        }
    }

    /// Whether every message has to be noted as it joins.
    pub(super) fn tracks_members(&self) -> bool {
        self.members.is_some()
    }

    /// Makes `entry` a holder of its key, unless that has enough. Returns whether it may go out.
    #[inline]
    pub(super) fn try_hold(&mut self, entry: &Entry) -> bool {
        self.is_known_free(entry.seq)
            || self.try_hold_with(entry.seq, entry.message.header_key(&self.header).as_deref())
    }

    /// Like [`try_hold`](Keys::try_hold), given the message's key.
    #[inline]
    pub(super) fn try_hold_with(&mut self, seq: u64, key: Option<&[u8]>) -> bool {
        let is_free = key.is_none_or(|key| {
            let key = self.hasher.hash_one(key);
            let leaving = leaving_before(&self.leaving, key, seq, self.concurrency);
            let held = self.held.entry(key).or_default();
            let is_holder = held.holders.binary_search(&seq).is_ok();
            let has_room = !is_holder && held.holders.len() + leaving < self.concurrency;
            if has_room {
                held.add_holder(seq);
            }
            is_holder || has_room
        });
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

    /// Has an extracted message hold up the later ones of its key until its [`release`](Keys::release).
    pub(super) fn hold_for_leaving(&mut self, HeldKey { key, seq }: HeldKey) {
        if self.held.get(&key).is_none_or(|held| held.holders.binary_search(&seq).is_err()) {
            self.leaving.insert((key, seq));
        }
    }

    /// Frees a key. Returns the parked message that holds it next.
    pub(super) fn release(&mut self, HeldKey { key, seq: left }: HeldKey, step: &mut Step) -> Option<Item> {
        if let Some(Occupied(mut members)) = self.members.as_mut().map(|members| members.entry(key)) {
            members.get_mut().remove(left);
            if members.get().bands.is_empty() {
                members.remove();
            }
        }
        let was_leaving = !self.leaving.is_empty() && self.leaving.remove(&(key, left));
        let Occupied(mut held) = self.held.entry(key) else { return None };
        if !was_leaving {
            let at = held.get().holders.binary_search(&left).ok()?;
            held.get_mut().holders.remove(at);
        }
        if held.get().holders.is_empty() && held.get().parked.is_empty() {
            held.remove();
            return None;
        }
        self.promote(key, step)
    }

    /// Makes the first message that is parked behind `key` a holder, if there is room for one.
    fn promote(&mut self, key: KeyHash, step: &mut Step) -> Option<Item> {
        let held = self.held.get_mut(&key)?;
        let next = held.parked.front()?.seq();
        if held.holders.len() + leaving_before(&self.leaving, key, next, self.concurrency) >= self.concurrency
        {
            return None;
        }
        held.add_holder(next);
        self.unpark(next, step)
    }

    /// Takes out those of `seqs`, which ascend, that are parked behind `key`.
    pub(super) fn extract(&mut self, key: KeyHash, seqs: &[u64]) -> Vec<Item> {
        let Some(Held { parked, .. }) = self.held.get_mut(&key) else { return Vec::new() };
        parked.front().map(|first| self.blocked.remove(&first.seq()));
        let items = extract_sorted(parked, seqs, Item::seq);
        self.blocked.extend(parked.front().map(|first| (first.seq(), key)));
        items.iter().for_each(|item| self.tally -= item.tally());
        items
    }

    /// The first parked message from `first` on that leads those of its key.
    pub(super) fn first_parked_from(&self, first: u64) -> Option<u64> {
        self.blocked.range(first..).next().map(|(seq, _)| *seq)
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
            // Those of other keys are likely to be next, and nothing is delivered until enough have gone.
            for key in self.blocked.values().take(LOAD_ITEMS) {
                let first = self.held.get_mut(key).and_then(|held| held.parked.front_mut());
                load_items(
                    first.filter(|item| item.tally().body_bytes <= NEAR_ITEM_BYTES as u64).into_iter(),
                    step,
                );
            }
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
        self.held.retain(|_, held| {
            held.holders.retain(|holder| !is_gone(*holder));
            !held.holders.is_empty()
        });
        for all in &mut self.members.iter_mut() {
            all.retain(|key, members| {
                let (holders, first) =
                    (self.held.get(key).into_iter().flat_map(|held| &held.holders), members.first);
                members.bands.clear();
                let leaving = self.leaving.range((*key, 0)..=(*key, u64::MAX)).map(|(_, seq)| seq);
                holders.chain(leaving).filter(|seq| **seq >= first).for_each(|seq| members.add(*seq));
                !members.bands.is_empty()
            });
        }
    }

    /// Some parked items, in no order, among which are the `count` that would go out first.
    pub(super) fn first_parked(&self, count: usize) -> impl Iterator<Item = &Item> {
        let keys = self.blocked.values().take(count).filter_map(|key| self.held.get(key));
        keys.flat_map(move |held| held.parked.iter().take(count))
    }

    /// The parked items among `seqs`, in no order.
    pub(super) fn parked_within(&self, seqs: Range<u64>) -> impl Iterator<Item = &Item> {
        let keys = self.blocked.range(..seqs.end).filter_map(|(_, key)| self.held.get(key));
        keys.flat_map(move |held| sorted_within(&held.parked, seqs.clone(), Item::seq))
    }

    /// How many of `entries`, which are next in the line, will find their key held.
    pub(super) fn count_blocked<'a>(&self, entries: impl Iterator<Item = &'a Entry>) -> u64 {
        let mut taken: AHashMap<KeyHash, usize> = AHashMap::new();
        let is_blocked = |entry: &&Entry| {
            self.key(&entry.message).is_some_and(|key| {
                let holders = self.held.get(&key).map_or(&[][..], |held| &held.holders);
                holders.binary_search(&entry.seq).is_err() && {
                    let taken = taken.entry(key).or_insert(holders.len());
                    *taken += 1;
                    *taken + leaving_before(&self.leaving, key, entry.seq, self.concurrency)
                        > self.concurrency
                }
            })
        };
        entries.filter(is_blocked).count() as u64
    }
}
