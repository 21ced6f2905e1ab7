//! A map by deduplication key that knows its memory, and never moves much of itself in one step.
//!
//! One hash table would double at once, and take three times its memory meanwhile. So a large map is split into shards,
//! by the first byte of the digest.

use ahash::AHashMap;
use smallvec::{SmallVec, smallvec};

use crate::message::Digest;

/// A map of one shard is split once it has this many entries.
const SPLIT_AT: usize = 4096;
const SHARDS: usize = 256;
/// A shard keeps room for this many entries, however few it has.
const KEPT_CAPACITY: usize = 64;

pub(super) struct DigestMap<V> {
    /// One, or `SHARDS`.
    shards: SmallVec<[AHashMap<Digest, V>; 1]>,
    /// How many entries they have room for together.
    capacity: usize,
}

impl<V> Default for DigestMap<V> {
    fn default() -> DigestMap<V> {
        DigestMap { shards: smallvec![AHashMap::new()], capacity: 0 }
    }
}

impl<V> DigestMap<V> {
    /// The memory of the tables. They have a control byte for each slot, and keep an eighth of the slots free.
    pub(super) fn resident(&self) -> u64 {
        (self.capacity * (size_of::<(Digest, V)>() + 1) * 8 / 7) as u64
    }

    #[inline]
    pub(super) fn get(&self, key: &Digest) -> Option<&V> {
        self.shards[self.shard_of(key)].get(key)
    }

    pub(super) fn insert(&mut self, key: Digest, value: V) {
        if self.shards.len() == 1 && self.shards[0].len() >= SPLIT_AT {
            let shards = std::iter::repeat_with(AHashMap::new).take(SHARDS).collect();
            let whole = std::mem::replace(self, DigestMap { shards, capacity: 0 });
            whole.shards.into_iter().flatten().for_each(|(key, value)| self.insert(key, value));
        }
        self.edit(self.shard_of(&key), |shard| shard.insert(key, value));
    }

    pub(super) fn remove(&mut self, key: &Digest) -> Option<V> {
        self.edit(self.shard_of(key), |shard| shard.remove(key))
    }

    /// Removes the entries for which `is_gone` holds, and hands them to `take`.
    pub(super) fn extract(&mut self, is_gone: impl Fn(&V) -> bool, mut take: impl FnMut((Digest, V))) {
        for index in 0..self.shards.len() {
            self.edit(index, |shard| shard.extract_if(|_, value| is_gone(value)).for_each(&mut take));
        }
    }

    #[inline]
    fn shard_of(&self, key: &Digest) -> usize {
        usize::from(key[0]) & (self.shards.len() - 1)
    }

    #[inline]
    fn edit<R>(&mut self, index: usize, edit: impl FnOnce(&mut AHashMap<Digest, V>) -> R) -> R {
        let shard = &mut self.shards[index];
        self.capacity -= shard.capacity();
        let result = edit(shard);
        if shard.capacity() > KEPT_CAPACITY && shard.len() < shard.capacity() / 4 {
            let room = 2 * shard.len();
            shard.shrink_to(room);
        }
        self.capacity += shard.capacity();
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
        assert!(map.shards.iter().all(|shard| shard.len() < SPLIT_AT));

        let mut extracted = 0;
        map.extract(|number| *number >= 100, |_| extracted += 1);

        assert!(extracted == 49_900 && map.resident() < 50_000);
        assert!((0..200).all(|number| map.remove(&digest(number)) == (number < 100).then_some(number)));
    }
}
