//! The key-value maps of the scopes.
//!
//! Nothing looks an entry up while the store runs, so the maps are not held in memory. They are the sorted Put
//! records of the checkpoint, and a list of the changes since. The next checkpoint merges the two.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::files::Lease;
use super::folder::Failure;
use super::manifest::FileKind;
use super::record::Record;
use super::scan;
use crate::message::wire::{Cursor, put_long};

/// About what a Put record takes beside its key and value.
pub(super) const RECORD_BYTES: u64 = 21;
/// The list of changes is cut into blocks of about this size, so that it never has to be moved.
const BLOCK_BYTES: usize = 1 << 16;
/// A value of at least this size is kept as it came. A copy would take new pages, while confirms wait.
const LONG_VALUE_BYTES: usize = 1 << 10;

const PUT: u8 = 0;
const DELETE: u8 = 1;
const DELETE_RANGE: u8 = 2;
/// A put whose value is the next of its block's `long_values`.
const PUT_LONG: u8 = 3;

/// A scope, and a key of its map.
type Key<'a> = (u64, &'a [u8]);

/// How many bytes of a checkpoint the entries of each scope take.
#[derive(Clone, Debug, Default)]
pub(super) struct EntrySizes {
    by_scope: BTreeMap<u64, u64>,
    total: u64,
}

impl EntrySizes {
    pub(super) fn add(&mut self, scope: u64, key: &[u8], value: &[u8]) {
        let bytes = RECORD_BYTES + (key.len() + value.len()) as u64;
        *self.by_scope.entry(scope).or_default() += bytes;
        self.total += bytes;
    }
}

#[derive(Debug, Default)]
struct Block {
    /// Each change is its kind, its scope and two byte strings.
    bytes: Vec<u8>,
    long_values: Vec<Vec<u8>>,
    long_value_bytes: usize,
    changes: usize,
    /// What its puts may add to a checkpoint.
    put_bytes: u64,
}

impl Block {
    /// With what it takes to sort the changes.
    fn memory_bytes(&self) -> u64 {
        (self.bytes.capacity() + self.long_value_bytes + self.changes * size_of::<Latest<'_>>()) as u64
    }

    fn changes(&self) -> impl Iterator<Item = (u8, Key<'_>, &[u8])> {
        let (mut from, mut long_values) = (Cursor::new(&self.bytes), self.long_values.iter());
        std::iter::from_fn(move || {
            let (kind, key, rest) =
                (from.u8().ok()?, (from.u64().ok()?, from.long().ok()?), from.long().ok()?);
            Some(if kind == PUT_LONG { (PUT, key, &**long_values.next()?) } else { (kind, key, rest) })
        })
    }
}

/// A change to one key, with its value unless it is deleted, and how many changes came after it.
type Latest<'a> = (Key<'a>, usize, Option<&'a [u8]>);

/// The maps of the durable scopes.
#[derive(Debug, Default)]
pub(super) struct Entries {
    /// What the checkpoint holds for the scopes that still exist, and for those that are gone.
    checkpointed: EntrySizes,
    dropped_bytes: u64,
    /// The changes since the checkpoint, oldest first, with the totals of `closed`.
    closed: Vec<Arc<Block>>,
    closed_memory_bytes: u64,
    closed_put_bytes: u64,
    open: Block,
    /// What a new checkpoint would hold, if that was measured after the last change.
    measured_bytes: Option<u64>,
}

impl Entries {
    pub(super) fn put(&mut self, scope: u64, key: &[u8], value: Cow<'_, [u8]>) {
        self.open.put_bytes += RECORD_BYTES + (key.len() + value.len()) as u64;
        if value.len() < LONG_VALUE_BYTES {
            return self.push(PUT, scope, key, &value);
        }
        let value: Vec<u8> = value.into_owned();
        self.open.long_value_bytes += size_of::<Vec<u8>>() + value.capacity();
        self.open.long_values.push(value);
        self.push(PUT_LONG, scope, key, &[]);
    }

    pub(super) fn delete(&mut self, scope: u64, key: &[u8]) {
        self.push(DELETE, scope, key, &[]);
    }

    pub(super) fn delete_range(&mut self, scope: u64, first: &[u8], last: &[u8]) {
        self.push(DELETE_RANGE, scope, first, last);
    }

    fn push(&mut self, kind: u8, scope: u64, key: &[u8], rest: &[u8]) {
        self.measured_bytes = None;
        self.open.bytes.push(kind);
        self.open.bytes.extend_from_slice(&scope.to_be_bytes());
        put_long(&mut self.open.bytes, key);
        put_long(&mut self.open.bytes, rest);
        self.open.changes += 1;
        if self.open.bytes.len() >= BLOCK_BYTES {
            self.close_block();
        }
    }

    fn close_block(&mut self) {
        let mut block = std::mem::take(&mut self.open);
        if block.changes > 0 {
            block.bytes.shrink_to_fit();
            block.long_values.shrink_to_fit();
            self.closed_memory_bytes += block.memory_bytes();
            self.closed_put_bytes += block.put_bytes;
            self.closed.push(Arc::new(block));
        }
    }

    /// Notes an entry of the checkpoint that is being loaded.
    pub(super) fn note_checkpointed(&mut self, scope: u64, key: &[u8], value: &[u8]) {
        self.checkpointed.add(scope, key, value);
    }

    /// Notes that `scope` is gone. Its entries stay until a checkpoint leaves them out.
    pub(super) fn note_dropped(&mut self, scope: u64) {
        let bytes = self.checkpointed.by_scope.remove(&scope).unwrap_or(0);
        self.checkpointed.total -= bytes;
        self.dropped_bytes += bytes;
        self.measured_bytes = None;
    }

    /// A copy that shares its changes with this.
    pub(super) fn snapshot(&mut self) -> Entries {
        self.close_block();
        let checkpointed = EntrySizes { by_scope: BTreeMap::new(), total: self.checkpointed.total };
        Entries { checkpointed, closed: self.closed.clone(), open: Block::default(), ..*self }
    }

    /// Forgets the changes of `snapshot`, which are in a new checkpoint with entries of these `sizes`.
    pub(super) fn rebase(&mut self, snapshot: &Entries, sizes: EntrySizes, exists: impl Fn(u64) -> bool) {
        self.closed.drain(..snapshot.closed.len());
        self.closed_memory_bytes -= snapshot.closed_memory_bytes;
        self.closed_put_bytes -= snapshot.closed_put_bytes;
        let gone: Vec<u64> = sizes.by_scope.keys().copied().filter(|&scope| !exists(scope)).collect();
        (self.checkpointed, self.dropped_bytes) = (sizes, 0);
        gone.into_iter().for_each(|scope| self.note_dropped(scope));
    }

    /// What the entries take in the checkpoint.
    pub(super) fn checkpointed_bytes(&self) -> u64 {
        self.checkpointed.total
    }

    /// The most that the entries would take in a new checkpoint.
    pub(super) fn max_bytes(&self) -> u64 {
        self.measured_bytes.unwrap_or(self.checkpointed.total + self.closed_put_bytes + self.open.put_bytes)
    }

    /// Makes [`max_bytes`](Entries::max_bytes) exact until the next change. Otherwise it counts every put since the
    /// checkpoint, also those that were replaced or deleted.
    pub(super) fn measure(&mut self, files: &Lease, exists: impl Fn(u64) -> bool) -> Result<(), Failure> {
        if self.measured_bytes.is_none() {
            let mut sizes = EntrySizes::default();
            self.for_each(files, |scope, key, value| {
                if exists(scope) {
                    sizes.add(scope, key, value);
                }
                Ok(())
            })?;
            self.measured_bytes = Some(sizes.total);
        }
        Ok(())
    }

    /// What a new checkpoint would save by leaving out the scopes that are gone.
    pub(super) fn dropped_bytes(&self) -> u64 {
        self.dropped_bytes
    }

    /// The memory that a checkpoint would free.
    pub(super) fn memory_bytes(&self) -> u64 {
        self.closed_memory_bytes + self.open.memory_bytes()
    }

    /// Hands `visit` every entry, ascending by scope and key. `files` has the checkpoint that this is based on.
    /// The entries of scopes that are gone may be among them.
    pub(super) fn for_each(
        &self,
        files: &Lease,
        mut visit: impl FnMut(u64, &[u8], &[u8]) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let (latest, deleted) = self.latest_changes();
        let mut latest = latest.into_iter().peekable();
        let mut emit =
            |(scope, key): Key<'_>, value: Option<&[u8]>| value.map_or(Ok(()), |it| visit(scope, key, it));
        if let Some(checkpoint) = files.manifest().checkpoint.filter(|_| self.checkpointed.total > 0) {
            scan::records(files, checkpoint, FileKind::Checkpoint, |record| {
                let Record::Put { scope, key, value } = record else {
                    // The extents come after the last entry.
                    return Ok(!matches!(record, Record::Extent { .. } | Record::Live { .. }));
                };
                let mut is_replaced = false;
                while let Some((changed, _, value)) = latest.next_if(|(changed, ..)| *changed <= (scope, key))
                {
                    is_replaced = changed == (scope, key);
                    emit(changed, value)?;
                }
                emit((scope, key), Some(value).filter(|_| !is_replaced && !deleted.covers((scope, key))))?;
                Ok(true)
            })?;
        }
        latest.try_for_each(|(key, _, value)| emit(key, value))
    }

    /// The last change to each key, ascending, and the ranges that were deleted.
    fn latest_changes(&self) -> (Vec<Latest<'_>>, KeyRanges<'_>) {
        let blocks = || self.closed.iter().map(|block| &**block).chain([&self.open]);
        let mut latest = Vec::with_capacity(blocks().map(|block| block.changes).sum());
        let mut deleted = KeyRanges::default();
        // Newest first, so `deleted` has just the ranges that came after each change.
        for (kind, key, rest) in
            blocks().rev().flat_map(|block| block.changes().collect::<Vec<_>>().into_iter().rev())
        {
            if kind == DELETE_RANGE {
                deleted.insert(key, rest);
            } else if !deleted.covers(key) {
                latest.push((key, latest.len(), (kind == PUT).then_some(rest)));
            }
        }
        latest.sort_unstable();
        latest.dedup_by_key(|(key, ..)| *key);
        (latest, deleted)
    }
}

/// Ranges of keys that do not overlap: the last key of each, by its first.
#[derive(Default)]
struct KeyRanges<'a>(BTreeMap<Key<'a>, &'a [u8]>);

impl<'a> KeyRanges<'a> {
    fn insert(&mut self, (scope, mut first): Key<'a>, mut last: &'a [u8]) {
        while let Some((&(of, start), &end)) = self.0.range(..=(scope, last)).next_back()
            && of == scope
            && end >= first
        {
            self.0.remove(&(scope, start));
            (first, last) = (first.min(start), last.max(end));
        }
        self.0.insert((scope, first), last);
    }

    fn covers(&self, (scope, key): Key<'_>) -> bool {
        let ranges: &BTreeMap<Key<'_>, &[u8]> = &self.0;
        ranges.range(..=(scope, key)).next_back().is_some_and(|(&(of, _), &last)| of == scope && key <= last)
    }
}
