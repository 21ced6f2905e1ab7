//! A persistent hash map that is shaped for reading.
//!
//! A small map is one slice, in order of insertion. A larger one is a trie over the hash with such
//! slices for leaves. Entries lie in the leaves, with no box of their own, visiting them allocates
//! nothing, and a caller that looks for one key in many maps hashes it once. General-purpose
//! persistent maps offer none of these, and routing does little else.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use crate::sync::prefetch_all;

/// A leaf with more entries is split. A branch with half as many is folded back.
const LEAF_ENTRIES: usize = 15;
/// How much of the hash each level of the trie uses up.
const LEVEL_BITS: u32 = 4;
const BRANCH_WIDTH: usize = 1 << LEVEL_BITS;
const INLINE_TEXT_BYTES: usize = 22;

/// Keyed at random, so that a client cannot choose names that collide.
static HASHER: LazyLock<ahash::RandomState> = LazyLock::new(ahash::RandomState::new);

#[inline(always)]
pub(super) fn hash_of<Q: Hash + ?Sized>(key: &Q) -> u64 {
    HASHER.hash_one(key)
}

/// A value that can stand for "no entry". Its default does.
pub(super) trait Vacant: Default {
    fn is_vacant(&self) -> bool;
}

#[derive(Clone)]
enum Node<K, V> {
    Empty,
    /// With the [`fingerprint`] of each entry, so that a lookup seldom reads an entry that it does not want.
    Leaf([u8; LEAF_ENTRIES], Arc<[Entry<K, V>]>),
    Branch(Arc<Branch<K, V>>),
}

#[derive(Clone)]
struct Branch<K, V> {
    len: usize,
    children: [Node<K, V>; BRANCH_WIDTH],
}

#[derive(Clone)]
struct Entry<K, V> {
    hash: u64,
    key: K,
    value: V,
}

#[derive(Clone)]
pub(super) struct Map<K, V>(Node<K, V>);

/// The entries that may have a hash. Probing for many keys before finding any lets their cache misses overlap.
pub(super) struct Probe<'a, K, V> {
    hash: u64,
    entries: &'a [Entry<K, V>],
}

impl<'a, K, V> Probe<'a, K, V> {
    /// Whether it is sure to find nothing.
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Asks for the cache lines of the likeliest entry.
    #[inline(always)]
    pub(super) fn prefetch(&self) {
        if let Some(entry) = self.entries.first() {
            prefetch_all::<false, _>(entry);
        }
    }

    #[inline(always)]
    pub(super) fn find(&self, mut is_wanted: impl FnMut(&K) -> bool) -> Option<&'a V> {
        let found = self.entries.iter().find(|entry| entry.hash == self.hash && is_wanted(&entry.key));
        found.map(|entry| &entry.value)
    }
}

impl<K, V> Map<K, V> {
    #[inline]
    pub(super) fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        self.get_hashed(hash_of(key), key)
    }

    /// `hash` is [`hash_of`] the key.
    #[inline]
    pub(super) fn get_hashed<Q: Eq + ?Sized>(&self, hash: u64, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        self.find(hash, |known| known.borrow() == key)
    }

    /// The value whose key has `hash` and `is_wanted`.
    #[inline]
    pub(super) fn find(&self, hash: u64, is_wanted: impl FnMut(&K) -> bool) -> Option<&V> {
        self.probe(hash).find(is_wanted)
    }

    /// Asks for the cache line of the node two levels down, which is where a [`probe`](Map::probe) of some thousand
    /// entries ends. The levels above it are small enough to stay in cache.
    #[inline(always)]
    pub(super) fn prefetch(&self, hash: u64) {
        if let Node::Branch(root) = &self.0
            && let Node::Branch(branch) = &root.children[slot(hash, 0)]
        {
            prefetch_all::<false, _>(&branch.children[slot(hash, LEVEL_BITS)]);
        }
    }

    /// The first half of [`find`](Map::find), which reads no entry.
    #[inline(always)]
    pub(super) fn probe(&self, hash: u64) -> Probe<'_, K, V> {
        let (mut node, mut shift) = (&self.0, 0);
        while let Node::Branch(branch) = node {
            node = &branch.children[slot(hash, shift)];
            shift += LEVEL_BITS;
        }
        let Node::Leaf(fingerprints, entries) = node else { return Probe { hash, entries: &[] } };
        // Only equal hashes make a leaf longer than its fingerprints, and then the first fingerprint stands for all.
        let first: usize = position_of(fingerprints, fingerprint(hash)).unwrap_or(usize::MAX);
        Probe { hash, entries: &entries[first.min(entries.len())..] }
    }

    #[inline]
    pub(super) fn for_each<'a>(&'a self, visit: &mut impl FnMut(&'a K, &'a V)) {
        self.0.for_each(&mut |entry| visit(&entry.key, &entry.value));
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        matches!(self.0, Node::Empty)
    }
}

impl<K: Clone + Hash + Eq, V: Clone + Vacant> Map<K, V> {
    /// Edits the value under `key`, which starts as the default. An entry left vacant is removed.
    pub(super) fn alter(&mut self, key: K, edit: impl FnOnce(&mut V)) {
        self.alter_hashed(hash_of(&key), key, edit);
    }

    /// For a map whose user hashes the keys in a way of its own, and reads it with [`find`](Map::find).
    pub(super) fn alter_hashed(&mut self, hash: u64, key: K, edit: impl FnOnce(&mut V)) {
        self.0.alter(hash, 0, key, edit);
    }
}

impl<K, V> Node<K, V> {
    /// The entries of a leaf. Other nodes have none of their own.
    #[inline]
    fn entries(&self) -> &[Entry<K, V>] {
        if let Node::Leaf(_, entries) = self { entries } else { &[] }
    }

    fn len(&self) -> usize {
        if let Node::Branch(branch) = self { branch.len } else { self.entries().len() }
    }

    /// The recursion is left to [`Branch::for_each`], so that this inlines to a loop over a slice.
    #[inline]
    fn for_each<'a>(&'a self, visit: &mut impl FnMut(&'a Entry<K, V>)) {
        match self {
            Node::Branch(branch) => branch.for_each(visit),
            leaf => leaf.entries().iter().for_each(visit),
        }
    }

    /// A node for `entries`, whose hashes agree below bit `shift`.
    fn from_entries(entries: Vec<Entry<K, V>>, shift: u32) -> Node<K, V> {
        let len = entries.len();
        if len == 0 {
            return Node::Empty;
        }
        if len <= LEAF_ENTRIES || shift == u64::BITS {
            let fingerprints =
                std::array::from_fn(|at| entries.get(at).map_or(0, |entry| fingerprint(entry.hash)));
            return Node::Leaf(fingerprints, entries.into());
        }
        let mut buckets: [Vec<Entry<K, V>>; BRANCH_WIDTH] = Default::default();
        for entry in entries {
            buckets[slot(entry.hash, shift)].push(entry);
        }
        let children = buckets.map(|bucket| Node::from_entries(bucket, shift + LEVEL_BITS));
        Node::Branch(Arc::new(Branch { len, children }))
    }
}

impl<K: Clone + Eq, V: Clone + Vacant> Node<K, V> {
    fn alter(&mut self, hash: u64, shift: u32, key: K, edit: impl FnOnce(&mut V)) {
        let mut entries = Vec::new();
        if let Node::Branch(branch) = self {
            let branch = Arc::make_mut(branch);
            let child = &mut branch.children[slot(hash, shift)];
            branch.len -= child.len();
            child.alter(hash, shift + LEVEL_BITS, key, edit);
            branch.len += child.len();
            if branch.len > LEAF_ENTRIES / 2 {
                return;
            }
            branch.for_each(&mut |entry| entries.push(entry.clone()));
        } else if let Some(at) = self.entries().iter().position(|old| old.hash == hash && old.key == key)
            && let Node::Leaf(_, leaf) = self
        {
            let value = &mut Arc::make_mut(leaf)[at].value;
            edit(value);
            if !value.is_vacant() {
                return;
            }
            entries = [&leaf[..at], &leaf[at + 1..]].concat();
        } else {
            let mut value = V::default();
            edit(&mut value);
            if value.is_vacant() {
                return;
            }
            entries.extend(self.entries().iter().cloned().chain([Entry { hash, key, value }]));
        }
        *self = Node::from_entries(entries, shift);
    }
}

impl<K, V> Branch<K, V> {
    #[inline(never)]
    fn for_each<'a>(&'a self, visit: &mut impl FnMut(&'a Entry<K, V>)) {
        self.children.iter().for_each(|child| child.for_each(visit));
    }
}

/// The top byte of a hash.
#[inline]
fn fingerprint(hash: u64) -> u8 {
    (hash >> 56) as u8
}

/// Where `fingerprint` first comes, found without a branch for each byte.
#[inline]
fn position_of(fingerprints: &[u8; LEAF_ENTRIES], fingerprint: u8) -> Option<usize> {
    const ONES: u128 = u128::from_le_bytes([1; 16]) >> 8;
    let mut bytes: [u8; 16] = [0; 16];
    bytes[..LEAF_ENTRIES].copy_from_slice(fingerprints);
    let differences = u128::from_le_bytes(bytes) ^ (ONES * u128::from(fingerprint));
    let zeros = differences.wrapping_sub(ONES) & !differences & ONES << 7;
    (zeros != 0).then(|| zeros.trailing_zeros() as usize / 8)
}

#[inline]
fn slot(hash: u64, shift: u32) -> usize {
    (hash >> shift) as usize % BRANCH_WIDTH
}

impl<K, V> Default for Map<K, V> {
    fn default() -> Map<K, V> {
        Map(Node::Empty)
    }
}

impl Vacant for usize {
    fn is_vacant(&self) -> bool {
        *self == 0
    }
}

impl<V: Vacant> Vacant for Arc<V> {
    fn is_vacant(&self) -> bool {
        V::is_vacant(self)
    }
}

/// A key of bytes. A short one lies in its entry, so comparing it follows no pointer. A long one is shared, so
/// copying a leaf allocates nothing for its keys.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Text {
    /// The length, and the bytes with zeros after them.
    Short(u8, [u8; INLINE_TEXT_BYTES]),
    Long(Arc<[u8]>),
}

impl Text {
    pub(super) fn new(bytes: &[u8]) -> Text {
        let mut inline = [0; INLINE_TEXT_BYTES];
        let Some(start) = inline.get_mut(..bytes.len()) else { return Text::Long(bytes.into()) };
        start.copy_from_slice(bytes);
        Text::Short(bytes.len() as u8, inline)
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        match self {
            Text::Short(len, bytes) => &bytes[..usize::from(*len)],
            Text::Long(bytes) => bytes,
        }
    }
}

impl Borrow<[u8]> for Text {
    #[inline]
    fn borrow(&self) -> &[u8] {
        self.bytes()
    }
}

impl Hash for Text {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bytes().hash(state);
    }
}

impl Ord for Text {
    fn cmp(&self, other: &Text) -> Ordering {
        self.bytes().cmp(other.bytes())
    }
}

impl PartialOrd for Text {
    fn partial_cmp(&self, other: &Text) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// Only three hashes among all keys, so that the trie runs out of bits.
    #[derive(Clone, PartialEq, Eq)]
    struct Colliding(u32);

    impl Hash for Colliding {
        fn hash<H: Hasher>(&self, state: &mut H) {
            state.write_u32(self.0 % 3);
        }
    }

    fn agrees_with_a_btree<K: Clone + Hash + Eq>(keys: u32, key: fn(u32) -> K) {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut map, mut model) = (Map::<K, usize>::default(), BTreeMap::new());
        let mut snapshots = Vec::new();
        for step in 0..keys * 20 {
            let number = random.u32(..keys);
            let value = if step < keys * 5 { random.usize(..4) } else { 0 };
            map.alter(key(number), |old| *old = value);
            model.insert(number, value);
            if step % (keys / 4) == 0 {
                snapshots.push((map.clone(), model.clone()));
            }
        }
        for (map, mut model) in snapshots {
            model.retain(|_, value| *value != 0);
            let mut visited = 0;
            map.for_each(&mut |_, _| visited += 1);
            assert_eq!((map.0.len(), visited, map.is_empty()), (model.len(), model.len(), model.is_empty()));
            assert!((0..keys).all(|number| map.get(&key(number)) == model.get(&number)));
            assert!(map.0.len() > LEAF_ENTRIES / 2 || !matches!(map.0, Node::Branch(_)));
        }
    }

    #[test]
    fn every_snapshot_keeps_its_entries_as_the_map_grows_and_shrinks() {
        agrees_with_a_btree(1000, |number| number);
    }

    #[test]
    fn a_mark_is_found_where_a_plain_search_finds_it() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut byte = || [0, 1, 127, 128, 129, 255, random.u8(..)][random.usize(..7)];
        for _ in 0..10_000 {
            let (fingerprints, fingerprint) = (std::array::from_fn(|_| byte()), byte());
            assert_eq!(
                position_of(&fingerprints, fingerprint),
                fingerprints.iter().position(|other| *other == fingerprint)
            );
        }
    }

    #[test]
    fn keys_with_one_hash_stay_apart() {
        agrees_with_a_btree(120, Colliding);
    }
}
