//! A map by deduplication key that knows its memory, and never moves much of itself in one step.
//!
//! One hash table would double at once, and take three times its memory meanwhile. So a large map is split into shards,
//! by the first bytes of the digest. The shards' shares differ by up to a factor of two, so they double one after the other
//! and not all together, and what one frees can be used again.
//!
//! A shard's table is built at the first look into it, and until then its entries are only listed. So a start, which adds
//! every key and looks for none, writes them one after the other and never misses the cache.

use std::cell::{Cell, OnceCell};

use ahash::AHashMap;
use smallvec::{SmallVec, smallvec};

use crate::message::Digest;

/// A map of one shard is split once it has this many entries.
const SPLIT_AT: usize = 4096;
const SHARDS: usize = 256;
/// A shard keeps room for this many entries, however few it has.
const KEPT_CAPACITY: usize = 64;
/// The entries in a shard's first list. Each further one is twice as long, up to the second figure.
const MIN_LISTED: usize = 8;
const MAX_LISTED: usize = 512;

pub(super) struct DigestMap<V> {
    /// One, or `SHARDS`.
    shards: SmallVec<[Shard<V>; 1]>,
    /// How many entries their tables and lists have room for together.
    capacity: Cell<usize>,
}

struct Shard<V> {
    table: OnceCell<AHashMap<Digest, V>>,
    /// While there is no table: the entries, oldest first. A full list is followed by another, so none is copied.
    lists: Cell<Vec<Vec<(Digest, V)>>>,
}

impl<V> Default for DigestMap<V> {
    fn default() -> DigestMap<V> {
        let shard = Shard { table: AHashMap::new().into(), lists: Cell::default() };
        DigestMap { shards: smallvec![shard], capacity: Cell::new(0) }
    }
}

impl<V> DigestMap<V> {
    /// The memory of the tables. They have a control byte for each slot, and keep an eighth of the slots free.
    pub(super) fn resident(&self) -> u64 {
        (self.capacity.get() * (size_of::<(Digest, V)>() + 1) * 8 / 7) as u64
    }

    #[inline]
    pub(super) fn get(&self, key: &Digest) -> Option<&V> {
        self.table(self.shard_of(key)).get(key)
    }

    /// Replaces an earlier value of `key`.
    pub(super) fn insert(&mut self, key: Digest, value: V) {
        if self.shards.len() == 1 && self.table(0).len() >= SPLIT_AT {
            self.split();
        }
        let index = self.shard_of(&key);
        if self.shards[index].table.get().is_some() {
            return self.edit(index, |table| drop(table.insert(key, value)));
        }
        let lists = self.shards[index].lists.get_mut();
        match lists.last_mut() {
            Some(list) if list.len() < list.capacity() => list.push((key, value)),
            full => {
                let mut list =
                    Vec::with_capacity(full.map_or(MIN_LISTED, |full| MAX_LISTED.min(2 * full.len())));
                *self.capacity.get_mut() += list.capacity();
                list.push((key, value));
                lists.push(list);
            }
        }
    }

    pub(super) fn remove(&mut self, key: &Digest) -> Option<V> {
        self.edit(self.shard_of(key), |table| table.remove(key))
    }

    /// Removes the entries for which `is_gone` holds, and hands them to `take`.
    pub(super) fn extract(&mut self, is_gone: impl Fn(&V) -> bool, mut take: impl FnMut((Digest, V))) {
        for index in 0..self.shards.len() {
            self.edit(index, |table| table.extract_if(|_, value| is_gone(value)).for_each(&mut take));
        }
    }

    /// Builds the tables that are not built yet.
    pub(super) fn build_all(&self) {
        (0..self.shards.len()).for_each(|index| _ = self.table(index));
    }

    #[cold]
    fn split(&mut self) {
        let shards = (0..SHARDS).map(|_| Shard { table: OnceCell::new(), lists: Cell::default() }).collect();
        let whole = std::mem::replace(self, DigestMap { shards, capacity: Cell::new(0) });
        let entries = whole.shards.into_iter().filter_map(|shard| shard.table.into_inner()).flatten();
        entries.for_each(|(key, value)| self.insert(key, value));
    }

    #[inline]
    fn shard_of(&self, key: &Digest) -> usize {
        // For `x` from 0 to 1, `x * (4 - x) / 3` also goes from 0 to 1, and its slope halves on the way.
        let x = u64::from(u16::from_le_bytes([key[0], key[1]]));
        ((x * ((4 << 16) - x) / 3 * self.shards.len() as u64) >> 32) as usize
    }

    #[inline]
    fn table(&self, index: usize) -> &AHashMap<Digest, V> {
        let shard = &self.shards[index];
        shard.table.get_or_init(|| {
            let lists = shard.lists.take();
            let listed_capacity: usize = lists.iter().map(Vec::capacity).sum();
            let mut table = AHashMap::with_capacity(lists.iter().map(Vec::len).sum());
            lists.into_iter().flatten().for_each(|(key, value)| drop(table.insert(key, value)));
            self.capacity.set(self.capacity.get() - listed_capacity + table.capacity());
            table
        })
    }

    #[inline]
    fn edit<R>(&mut self, index: usize, edit: impl FnOnce(&mut AHashMap<Digest, V>) -> R) -> R {
        let capacity_before = self.table(index).capacity();
        let table = self.shards[index].table.get_mut().expect("it has just been built");
        let result = edit(table);
        if table.capacity() > KEPT_CAPACITY && table.len() < table.capacity() / 4 {
            let room = 2 * table.len();
            table.shrink_to(room);
        }
        self.capacity.set(self.capacity.get() - capacity_before + table.capacity());
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::digest_of;

    #[test]
    fn a_map_keeps_its_entries_as_it_is_split_and_gives_its_memory_back() {
        let (mut map, digest) = (DigestMap::default(), |number: u64| digest_of(&number.to_be_bytes()));
        (0..50_000).for_each(|number| map.insert(digest(number), number));
        assert!((50_000 * 25..50_000 * 58).contains(&map.resident()));
        assert!((0..SHARDS).all(|index| map.table(index).len() < SPLIT_AT));

        let mut extracted = 0;
        map.extract(|number| *number >= 100, |_| extracted += 1);

        assert!(extracted == 49_900 && map.resident() < 50_000);
        assert!((0..200).all(|number| map.remove(&digest(number)) == (number < 100).then_some(number)));
    }

    #[test]
    fn a_look_builds_only_its_own_shard_and_finds_the_latest_value() {
        let (mut map, digest) = (DigestMap::default(), |number: u64| digest_of(&number.to_be_bytes()));
        (0..20_000).for_each(|number| map.insert(digest(number % 10_000), number));

        assert_eq!(map.get(&digest(7)), Some(&10_007));

        assert_eq!(map.shards.iter().filter(|shard| shard.table.get().is_some()).count(), 1);
        assert!((0..10_000).all(|number| map.remove(&digest(number)) == Some(10_000 + number)));
        assert_eq!(map.get(&digest(7)), None);
    }

    #[test]
    fn a_large_map_grows_by_small_steps() {
        let (mut map, mut sizes) = (DigestMap::default(), Vec::new());
        for number in 0..130_000_u64 {
            let key = digest_of(&number.to_be_bytes());
            assert_eq!(map.get(&key), None);
            map.insert(key, ());
            sizes.extend((number >= 50_000 && number % 10_000 == 0).then(|| map.resident()));
        }
        assert!(sizes.windows(2).all(|pair| pair[1] < pair[0] * 13 / 10), "{sizes:?}");
    }
}
