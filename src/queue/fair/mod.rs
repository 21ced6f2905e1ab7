//! Fairness: the values of a header take turns, each with its oldest message.
//!
//! A *tenant* is the ready messages of one priority that share a value. The tenants of a priority stand in a *round*.
//! A new one joins at its end, the first goes to the end whenever a message of its own is delivered or parked, and
//! one that has no message left is forgotten. A value is known by a 64-bit hash with a random seed. Two that shared
//! one would only share a turn.
//!
//! The line's tally counts these messages. Those that have been out, and those that a later one may replace, stay
//! among the line's returned messages, and their tenants have only their places.

mod paging;
mod tenant;

use std::cmp::Reverse;
use std::collections::hash_map::Entry::Occupied;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Range;

use ahash::{AHashMap, RandomState};
use slab::Slab;

use self::tenant::{Part, Slot, Tenant};
use super::entry::{Entry, Item, Tally};
use super::keys::{KeyHash, Keys};
use super::line::{Line, band_of};
use super::peek::Piece;
use super::ranges::sorted_within;
use crate::sync::prefetch_all;

/// Roughly the memory of a tenant, of a message that only the store has, and of an entry in a map or a set.
const TENANT_BYTES: usize = 256;
const SLOT_BYTES: usize = 12;
const MAP_ENTRY_BYTES: usize = 64;

pub(super) struct Fair {
    hasher: RandomState,
    tenants: Slab<Tenant>,
    by_value: AHashMap<(u8, u64), u32>,
    /// By band.
    rounds: Vec<Round>,
    /// No round before this one has a tenant.
    first_band: usize,
    /// By place, the tenant and the pinned key of each returned message that has been sorted.
    placed: AHashMap<u64, (u32, Option<KeyHash>)>,
    /// For each ordering key, the value that its messages go under, and how many there are. In two tenants they
    /// could overtake one another.
    pins: AHashMap<KeyHash, (u64, u64)>,
    /// Tenants that may be empty, and keep their turn for a replacement that is about to come.
    vacated: Vec<u32>,
    cold_count: usize,
    /// The largest [`Slot::max_bytes`] so far.
    max_cold_bytes: u64,
    /// The cold messages that the store was asked for, with their tenants.
    asked: BTreeMap<u64, u32>,
    /// How many more messages may leave before the next are asked for.
    until_read_ahead: usize,
    /// Whether a message that expires has come since the queue was last empty.
    pub(super) may_expire: bool,
    /// The sequence number and the expiry of the last message that each [`Pick`] saw in memory.
    seen: [Option<(u64, Option<u64>)>; 2],
}

#[derive(Default)]
struct Round {
    /// The tenant whose turn it is. Meaningless while `len` is zero.
    first: u32,
    len: usize,
    /// Has each tenant under a place that is at most that of its first message. It is made when it is needed.
    by_age: Option<BinaryHeap<Reverse<(u64, u32)>>>,
    /// Whether a message has come that the store lacks, and could still take.
    has_unrecorded: bool,
}

/// Which message of the highest priority is meant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pick {
    /// The first of the tenant whose turn it is.
    InTurn,
    /// The first of all.
    Oldest,
}

/// What decides a message's tenant, beside its band.
#[derive(Clone, Copy)]
pub(super) struct Owner {
    /// From [`Fair::hash`].
    pub(super) value: u64,
    /// Its ordering key, unless that is the same header.
    pub(super) key: Option<KeyHash>,
}

impl Fair {
    pub(super) fn new(band_count: usize) -> Fair {
        Fair {
            hasher: RandomState::new(),
            tenants: Slab::new(),
            by_value: AHashMap::new(),
            rounds: (0..band_count).map(|_| Round::default()).collect(),
            first_band: 0,
            placed: AHashMap::new(),
            pins: AHashMap::new(),
            vacated: Vec::new(),
            cold_count: 0,
            max_cold_bytes: 1,
            asked: BTreeMap::new(),
            until_read_ahead: 0,
            may_expire: false,
            seen: [None; 2],
        }
    }

    pub(super) fn resident(&self) -> u64 {
        let entries = self.placed.len() + self.pins.len() + self.asked.len();
        (self.tenants.len() * TENANT_BYTES + self.cold_count * SLOT_BYTES + entries * MAP_ENTRY_BYTES) as u64
    }

    /// The hash of a value of the header, or of its absence.
    #[inline]
    pub(super) fn hash(&self, value: Option<&[u8]>) -> u64 {
        value.map_or(0, |value| self.hasher.hash_one(value))
    }

    /// The tenant that has the messages of `owner` in `band`.
    pub(super) fn find(&self, band: usize, owner: Owner) -> Option<u32> {
        let value = owner.key.and_then(|key| self.pins.get(&key)).map_or(owner.value, |(value, _)| *value);
        self.by_value.get(&(band as u8, value)).copied()
    }

    /// Finds or makes the tenant of a message that is about to be added at `place`.
    #[inline]
    fn admit(&mut self, place: u64, owner: Owner) -> u32 {
        let value = owner.key.map_or(owner.value, |key| {
            let (value, count) = self.pins.entry(key).or_insert((owner.value, 0));
            *count += 1;
            *value
        });
        let (band, vacant) = (band_of(place), self.tenants.vacant_key() as u32);
        let index = *self.by_value.entry((band as u8, value)).or_insert(vacant);
        let round = &mut self.rounds[band];
        if index == vacant {
            self.tenants.insert(Tenant::new(band as u8, value, index));
            if round.len == 0 {
                round.first = index;
            }
            let last = std::mem::replace(&mut self.tenants[round.first as usize].previous, index);
            self.tenants[last as usize].next = index;
            let tenant = &mut self.tenants[index as usize];
            (tenant.previous, tenant.next) = (last, round.first);
            round.len += 1;
            self.first_band = self.first_band.min(band);
        }
        round.by_age.take_if(|heap| heap.len() > 2 * round.len + 16);
        if let Some(heap) = &mut round.by_age
            && self.tenants[index as usize].first().is_none_or(|(first, _)| place < first)
        {
            heap.push(Reverse((place, index)));
        }
        index
    }

    /// Adds a message that was never out, and is later than all such of its band.
    #[inline]
    pub(super) fn push(&mut self, entry: Entry, owner: Owner, tally: &mut Tally) {
        *tally += Tally::of(&entry);
        let index = self.admit(entry.seq, owner);
        self.tenants[index as usize].warm.push_back(entry);
    }

    /// Like [`push`](Fair::push), for a message that only the store is to hold.
    pub(super) fn push_cold(&mut self, seq: u64, body_bytes: u64, owner: Owner, tally: &mut Tally) {
        *tally += Tally { count: 1, body_bytes, resident: 0 };
        let (index, slot) = (self.admit(seq, owner), Slot::new(seq, body_bytes));
        self.tenants[index as usize].push_cold(slot);
        self.cold_count += 1;
        self.max_cold_bytes = self.max_cold_bytes.max(slot.max_bytes());
    }

    /// Gives a tenant the line's returned message at `place`.
    pub(super) fn place(&mut self, place: u64, owner: Owner) {
        let index = self.admit(place, owner);
        self.tenants[index as usize].placed.insert(place);
        self.placed.insert(place, (index, owner.key));
    }

    /// Undoes [`place`](Fair::place), if that was done. The tenant keeps its turn until the next pick.
    pub(super) fn unplace(&mut self, place: u64) {
        if let Some((index, key)) = self.placed.remove(&place) {
            self.tenants[index as usize].placed.remove(&place);
            self.unpin(key);
            self.vacated.push(index);
        }
    }

    #[inline]
    pub(super) fn unpin(&mut self, key: Option<KeyHash>) {
        if let Some(Occupied(mut pin)) = key.map(|key| self.pins.entry(key)) {
            pin.get_mut().1 -= 1;
            if pin.get().1 == 0 {
                pin.remove();
            }
        }
    }

    /// Forgets a tenant if it has no message left.
    #[inline]
    fn tidy(&mut self, index: u32) {
        let Some(tenant) = self.tenants.get_mut(index as usize) else { return };
        if tenant.first().is_some() {
            return tenant.shrink();
        }
        let Tenant { band, value, previous, next, .. } = *tenant;
        self.tenants[previous as usize].next = next;
        self.tenants[next as usize].previous = previous;
        self.tenants.remove(index as usize);
        self.by_value.remove(&(band, value));
        let round = &mut self.rounds[usize::from(band)];
        round.len -= 1;
        if round.first == index {
            round.first = next;
        }
        if self.tenants.is_empty() {
            self.may_expire = false;
            if self.tenants.capacity() > 1024 {
                *self = Fair { hasher: self.hasher.clone(), ..Fair::new(self.rounds.len()) };
            }
        }
    }

    #[inline]
    fn tidy_vacated(&mut self) {
        while let Some(index) = self.vacated.pop() {
            self.tidy(index);
        }
    }

    /// The tenant whose first message `pick` means.
    #[inline]
    fn pick(&mut self, pick: Pick) -> Option<u32> {
        self.tidy_vacated();
        if self.tenants.is_empty() {
            return None;
        }
        while self.rounds[self.first_band].len == 0 {
            self.first_band += 1;
        }
        match pick {
            Pick::InTurn => Some(self.rounds[self.first_band].first),
            Pick::Oldest => self.oldest(self.first_band).map(|(_, index)| index),
        }
    }

    /// The tenants of `band`, from the one whose turn it is.
    fn round(&self, band: usize) -> impl Iterator<Item = u32> {
        let Round { first, len, .. } = self.rounds[band];
        let next = |index: &u32| self.tenants.get(*index as usize).map(|tenant| tenant.next);
        std::iter::successors(Some(first), next).take(len)
    }

    /// The first place in `band`, and its tenant.
    fn oldest(&mut self, band: usize) -> Option<(u64, u32)> {
        let first_of = |tenants: &Slab<Tenant>, index: u32| {
            let tenant = tenants.get(index as usize).filter(|tenant| usize::from(tenant.band) == band)?;
            tenant.first().map(|(place, _)| Reverse((place, index)))
        };
        if self.rounds[band].by_age.is_none() {
            let heap = self.round(band).filter_map(|index| first_of(&self.tenants, index)).collect();
            self.rounds[band].by_age = Some(heap);
        }
        let heap = self.rounds[band].by_age.as_mut()?;
        loop {
            let listed = *heap.peek()?;
            let actual = first_of(&self.tenants, listed.0.1);
            if actual == Some(listed) {
                return Some(listed.0);
            }
            heap.pop();
            heap.extend(actual);
        }
    }

    /// The first place among the messages of `band`.
    pub(super) fn oldest_place(&mut self, band: usize) -> Option<u64> {
        self.oldest(band).map(|(place, _)| place)
    }

    /// The sequence number of the message that `pick` means.
    pub(super) fn front_seq(&mut self, pick: Pick, line: &Line) -> Option<u64> {
        let index = self.pick(pick)?;
        match self.tenants[index as usize].first()? {
            (place, Part::Placed) => line.returned.get(&place).map(Item::seq),
            (seq, _) => Some(seq),
        }
    }

    /// Takes the message that `pick` means, if it is in memory. One that `has_had_turn` sends its tenant to the end of the round.
    #[inline]
    pub(super) fn pop(
        &mut self,
        pick: Pick,
        has_had_turn: bool,
        line: &mut Line,
        keys: Option<&Keys>,
    ) -> Option<Entry> {
        let index = self.pick(pick)?;
        let tenant = &mut self.tenants[index as usize];
        let next = tenant.next;
        let entry = match tenant.first()? {
            (_, Part::Cold) => return None,
            (_, Part::Warm) => {
                let entry = tenant.warm.pop_front()?;
                line.tally -= Tally::of(&entry);
                self.unpin(keys.filter(|_| !self.pins.is_empty()).and_then(|keys| keys.key(&entry.message)));
                entry
            }
            (place, Part::Placed) => {
                let entry = line.pop_at(place)?;
                self.unplace(place);
                self.vacated.pop();
                entry
            }
        };
        if has_had_turn {
            self.rounds[self.first_band].first = next;
            self.prefetch_after(next);
        }
        self.until_read_ahead = self.until_read_ahead.saturating_sub(1);
        self.tidy(index);
        Some(entry)
    }

    /// With many tenants, all that a turn touches is out of cache. So while the one at `index` has its turn, the next
    /// three are each brought one step nearer: the message's own memory, its entry, and the tenant.
    #[inline]
    fn prefetch_after(&self, index: u32) {
        let after = |tenant: &Tenant| self.tenants.get(tenant.next as usize);
        let Some(first) = self.tenants.get(index as usize).and_then(after) else { return };
        first.warm.front().into_iter().for_each(|entry| entry.message.prefetch());
        let Some(second) = after(first) else { return };
        second.warm.front().into_iter().for_each(prefetch_all::<true, _>);
        after(second).into_iter().for_each(prefetch_all::<true, _>);
    }

    /// Takes out those of `seqs`, which ascend, that the tenant at `index` has and that were never out. Returns
    /// the ones that were in memory, and the numbers of the others. The caller must [`unpin`](Fair::unpin) them.
    pub(super) fn extract(&mut self, index: u32, seqs: &[u64]) -> (Vec<Entry>, Vec<u64>) {
        let (warm, cold) = self.tenants[index as usize].extract(seqs);
        self.cold_count -= cold.len();
        cold.iter().for_each(|seq| _ = self.asked.remove(seq));
        self.vacated.push(index);
        (warm, cold)
    }

    /// The messages that were never out and are in memory, in order within each tenant.
    pub(super) fn warm(&self) -> impl Iterator<Item = &Entry> {
        self.tenants.iter().flat_map(|(_, tenant)| &tenant.warm)
    }

    /// Those of [`warm`](Fair::warm) that are among `seqs`.
    pub(super) fn warm_within(&self, seqs: Range<u64>) -> impl Iterator<Item = &Entry> {
        self.tenants.iter().flat_map(move |(_, it)| sorted_within(&it.warm, seqs.clone(), |entry| entry.seq))
    }

    /// The numbers of all messages that were never out, in no order.
    pub(super) fn seqs(&self) -> impl Iterator<Item = u64> {
        let cold = self.tenants.iter().flat_map(|(_, it)| it.cold.iter().map(|slot| slot.seq(it.band)));
        self.warm().map(|entry| entry.seq).chain(cold)
    }

    /// The oldest `count` of the messages that were never out.
    pub(super) fn pieces(&self, count: usize, line: &Line) -> Vec<Piece> {
        let cursor = |index: usize, part: Part, at: usize| {
            let tenant = &self.tenants[index];
            let seq = match part {
                Part::Warm => tenant.warm.get(at)?.seq,
                _ => tenant.cold.get(at)?.seq(tenant.band),
            };
            Some(Reverse((seq, index, part, at)))
        };
        let firsts = self
            .tenants
            .iter()
            .flat_map(|(index, _)| [Part::Warm, Part::Cold].map(|it| cursor(index, it, 0)));
        let (mut cursors, mut pieces): (BinaryHeap<_>, Vec<Piece>) = (firsts.flatten().collect(), Vec::new());
        for _ in 0..count {
            let Some(Reverse((seq, index, part, at))) = cursors.pop() else { break };
            cursors.extend(cursor(index, part, at + 1));
            match (part, pieces.last_mut()) {
                (Part::Warm, _) => pieces.push(Piece::Warm(self.tenants[index].warm[at].clone())),
                (_, Some(Piece::Cold { last, count, .. })) if *last + 1 == seq => {
                    (*last, *count) = (seq, *count + 1)
                }
                _ => {
                    let redelivered_below = line.bands[band_of(seq)].redelivered_below;
                    pieces.push(Piece::Cold { first: seq, last: seq, count: 1, redelivered_below });
                }
            }
        }
        pieces
    }

    /// The messages that were never out, in order. Each comes with its entry, if that is in memory.
    pub(super) fn into_sorted(self) -> impl Iterator<Item = (u64, Option<Entry>)> {
        // Those on disk may be very many, so they stay mere numbers.
        let (mut entries, mut seqs): (Vec<Entry>, Vec<u64>) =
            (Vec::new(), Vec::with_capacity(self.cold_count));
        for (_, Tenant { band, warm, cold, .. }) in self.tenants {
            entries.extend(warm);
            seqs.extend(cold.into_iter().map(|slot| slot.seq(band)));
        }
        entries.sort_unstable_by_key(|entry| entry.seq);
        seqs.sort_unstable();
        let (mut entries, mut seqs) = (entries.into_iter().peekable(), seqs.into_iter().peekable());
        std::iter::from_fn(move || match entries.next_if(|it| seqs.peek().is_none_or(|seq| it.seq < *seq)) {
            Some(entry) => Some((entry.seq, Some(entry))),
            None => seqs.next().map(|seq| (seq, None)),
        })
    }
}
