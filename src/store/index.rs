//! Which messages are live, where they are, and how much of each file they keep in use.
//!
//! Extents are held in shared *chunks*, so a clone of the index is a cheap snapshot: a chunk is copied only
//! when it changes while a snapshot has it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::extent::{Bits, Extent, Indexed, RowsLocation};
use super::manifest::FileId;

/// The low bits of a seq count; the top eight name a band.
pub const BAND_SHIFT: u32 = 56;
pub(super) const IN_BAND: u64 = (1 << BAND_SHIFT) - 1;
/// A chunk has the extents of seqs that differ only in this many low bits. No extent crosses into the next.
const CHUNK_SHIFT: u32 = 12;
/// Roughly what a chunk takes beside its extents.
const CHUNK_BYTES: usize = 128;

/// A scope, and the high bits of a chunk's seqs.
type ChunkKey = (u64, u64);

/// What the live messages amount to in one segment or index file.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct FileUsage {
    /// Zero exactly if nothing needs the file.
    pub(super) messages: u64,
    pub(super) record_bytes: u64,
    /// How many extents have totals that are only estimated, and how many share bodies.
    pub(super) estimated_extents: u64,
    pub(super) sharing_extents: u64,
}

#[derive(Clone, Debug, Default)]
struct Usage {
    files: BTreeMap<FileId, FileUsage>,
    extents: usize,
}

impl Usage {
    fn add(&mut self, extent: &Extent) {
        self.change(extent, u64::wrapping_add);
        self.extents += 1;
    }

    fn subtract(&mut self, extent: &Extent) {
        self.change(extent, u64::wrapping_sub);
        self.extents -= 1;
    }

    fn change(&mut self, extent: &Extent, by: fn(u64, u64) -> u64) {
        let messages = extent.live().count();
        let segment = self.files.entry(extent.segment()).or_default();
        *segment = FileUsage {
            messages: by(segment.messages, messages),
            record_bytes: by(segment.record_bytes, extent.record_bytes()),
            estimated_extents: by(segment.estimated_extents, extent.is_estimated().into()),
            sharing_extents: by(segment.sharing_extents, extent.shares_bodies().into()),
        };
        if let Some(rows) = extent.rows() {
            let index_file = self.files.entry(rows.file).or_default();
            index_file.messages = by(index_file.messages, messages);
        }
    }
}

/// The extents of all scopes.
#[derive(Clone, Debug, Default)]
pub(super) struct Index {
    /// No chunk is empty. The extents of each ascend, and do not overlap.
    chunks: BTreeMap<ChunkKey, Arc<VecDeque<Extent>>>,
    usage: Usage,
}

impl Index {
    /// Adds a message after all others of its band. Returns the offset that its record links back to,
    /// or `None`, with nothing added, if its seq is not above the others.
    pub(super) fn add(&mut self, scope: u64, record: Indexed) -> Option<u64> {
        let band =
            (scope, (record.seq & !IN_BAND) >> CHUNK_SHIFT)..=(scope, (record.seq | IN_BAND) >> CHUNK_SHIFT);
        let mut back = 0;
        if let Some((&(_, chunk_bits), chunk)) = self.chunks.range_mut(band).next_back()
            && let Some(last) = chunk.back()
        {
            if record.seq <= last.last_seq() {
                return None;
            }
            if last.segment() == record.segment {
                back = last.last_offset();
            }
            if chunk_bits == record.seq >> CHUNK_SHIFT && last.has_room_for(&record) {
                let last = Arc::make_mut(chunk).back_mut()?;
                let (was_estimated, was_sharing) = (last.is_estimated(), last.shares_bodies());
                last.push(record);
                // Only the active segment grows, and its extents have no rows yet.
                let usage = self.usage.files.entry(record.segment).or_default();
                usage.messages += 1;
                usage.record_bytes += u64::from(record.record_bytes);
                usage.estimated_extents += u64::from(last.is_estimated() && !was_estimated);
                usage.sharing_extents += u64::from(last.shares_bodies() && !was_sharing);
                return Some(back);
            }
        }
        self.append(scope, Extent::new(record.seq, record)).then_some(back)
    }

    /// Adds `extent` after the others of its chunk. Returns false, with nothing added, if it does not fit there.
    pub(super) fn append(&mut self, scope: u64, extent: Extent) -> bool {
        if extent.start() >> CHUNK_SHIFT != extent.last_seq() >> CHUNK_SHIFT {
            return false;
        }
        let chunk = Arc::make_mut(self.chunks.entry((scope, extent.start() >> CHUNK_SHIFT)).or_default());
        if chunk.back().is_some_and(|last| last.last_seq() >= extent.start()) {
            return false;
        }
        if chunk.len() == chunk.capacity() {
            chunk.reserve_exact(1 + chunk.len() / 8);
        }
        chunk.push_back(extent);
        self.usage.add(&extent);
        true
    }

    /// Returns whether any message of `first..=last` was live.
    pub(super) fn remove(&mut self, scope: u64, first: u64, last: u64) -> bool {
        if first > last {
            return false;
        }
        let mut any = false;
        let keys = (scope, first >> CHUNK_SHIFT)..=(scope, last >> CHUNK_SHIFT);
        let emptied = self.chunks.extract_if(keys, |_, chunk| {
            let mut at = chunk.partition_point(|extent| extent.last_seq() < first);
            while let Some(extent) = chunk.get(at).filter(|extent| extent.start() <= last) {
                let going = extent.live_within(first, last);
                if going.is_empty() {
                    at += 1;
                    continue;
                }
                any = true;
                self.usage.subtract(extent);
                let chunk = Arc::make_mut(chunk);
                if going == chunk[at].live() {
                    chunk.remove(at);
                    if !chunk.is_empty() && chunk.len() < chunk.capacity() / 2 {
                        chunk.shrink_to_fit();
                    }
                } else {
                    chunk[at].retain(!going);
                    self.usage.add(&chunk[at]);
                    at += 1;
                }
            }
            chunk.is_empty()
        });
        emptied.for_each(drop);
        any
    }

    /// Takes out every message that serves only for paging.
    pub(super) fn remove_transient(&mut self) {
        let has_transient = |extent: &Extent| extent.durable() != extent.live();
        self.chunks.retain(|_, chunk| {
            if chunk.iter().any(has_transient) {
                Arc::make_mut(chunk).retain_mut(|extent| {
                    self.usage.subtract(extent);
                    extent
                        .durable_part()
                        .inspect(|part| self.usage.add(part))
                        .map(|part| *extent = part)
                        .is_some()
                });
            }
            !chunk.is_empty()
        });
    }

    /// Replaces an extent by `updated`, which housekeeping made from an earlier state of it. What was removed
    /// since stays removed. An extent that has grown since is left alone. `rows` is given the present extent, and
    /// says where the rows of the new one are.
    pub(super) fn update(
        &mut self,
        scope: u64,
        updated: Extent,
        rows: impl FnOnce(&Extent) -> Option<RowsLocation>,
    ) {
        let Some(chunk) = self.chunks.get_mut(&(scope, updated.start() >> CHUNK_SHIFT)) else { return };
        let Ok(at) = chunk.binary_search_by_key(&updated.start(), Extent::start) else { return };
        if (chunk[at].live() & !updated.live()).is_empty() {
            let mut updated = updated.with_rows(rows(&chunk[at]));
            updated.retain(chunk[at].live());
            self.usage.subtract(&chunk[at]);
            self.usage.add(&updated);
            Arc::make_mut(chunk)[at] = updated;
        }
    }

    /// Forgets where the rows of the messages of `scope` are.
    pub(super) fn forget_rows(&mut self, scope: u64) {
        let chunks = self.chunks.range_mut((scope, 0)..=(scope, u64::MAX)).map(|(_, chunk)| chunk);
        for extent in chunks.flat_map(Arc::make_mut) {
            self.usage.subtract(extent);
            *extent = extent.with_rows(None);
            self.usage.add(extent);
        }
    }

    /// The extents of `scope` with live messages in `first..=last`, ascending, each with those messages.
    pub(super) fn within(&self, scope: u64, first: u64, last: u64) -> impl Iterator<Item = (&Extent, Bits)> {
        let chunks =
            self.chunks.range((scope, first.min(last) >> CHUNK_SHIFT)..=(scope, last >> CHUNK_SHIFT));
        chunks
            .flat_map(move |(_, chunk)| {
                chunk.range(chunk.partition_point(|extent| extent.last_seq() < first)..)
            })
            .take_while(move |extent| extent.start() <= last)
            .map(move |extent| (extent, extent.live_within(first, last)))
            .filter(|(_, wanted)| !wanted.is_empty())
    }

    pub(super) fn has_any(&self, scope: u64, first: u64, last: u64) -> bool {
        self.within(scope, first, last).next().is_some()
    }

    /// Every extent with its scope, ascending by scope and then by seq.
    pub(super) fn extents(&self) -> impl Iterator<Item = (u64, &Extent)> {
        self.chunks.iter().flat_map(|(&(scope, _), chunk)| chunk.iter().map(move |extent| (scope, extent)))
    }

    pub(super) fn extent_count(&self) -> usize {
        self.usage.extents
    }

    pub(super) fn usage(&self, file: FileId) -> FileUsage {
        self.usage.files.get(&file).copied().unwrap_or_default()
    }

    /// Drops the totals of files that nothing needs.
    pub(super) fn forget_unused_files(&mut self) {
        self.usage.files.retain(|_, usage| usage.messages > 0);
    }

    pub(super) fn memory_bytes(&self) -> u64 {
        (self.usage.extents * size_of::<Extent>() * 9 / 8 + self.chunks.len() * CHUNK_BYTES) as u64
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn record(seq: u64, offset: u64) -> Indexed {
        Indexed {
            seq,
            segment: FileId(1 + offset / 2_000_000),
            offset,
            record_bytes: 1024,
            body_bytes: Some(1000),
            is_durable: true,
            is_shared: false,
            meta: 0,
        }
    }

    fn index_of(seqs: impl Iterator<Item = u64>) -> Index {
        let mut index = Index::default();
        seqs.for_each(|seq| assert!(index.add(1, record(seq, seq + 1)).is_some()));
        index
    }

    #[test]
    fn the_index_agrees_with_a_set_of_messages() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut index, mut model) = (Index::default(), BTreeSet::new());
        let mut seq = 0;
        for step in 1..20_000 {
            seq += [1, 1, 1, 2, 70, 300][random.usize(..6)];
            index.add(7, record(seq, step * 1024)).unwrap();
            model.insert(seq);
            let first = random.u64(..=seq);
            let last = first + random.u64(..100);
            let found = index.within(7, first, last).next();
            assert_eq!(
                found.map(|(extent, wanted)| extent.start() + wanted.lowest().unwrap()),
                model.range(first..=last).next().copied()
            );
            assert_eq!(index.remove(7, first, last), model.extract_if(first..=last, |_| true).count() > 0);
        }
        index.remove(7, 0, u64::MAX);
        assert_eq!(index.memory_bytes(), 0);
        assert!(index.usage.files.values().all(|usage| usage.messages + usage.record_bytes == 0));
    }

    #[test]
    fn one_message_is_found_within_its_stripe() {
        let index = index_of((0..200).filter(|seq| !(32..64).contains(seq)));
        let (_, extent) = index.extents().next().unwrap();
        let around = |first, last| extent.offsets_around(extent.live_within(first, last));
        assert_eq!([around(3, 3), around(70, 70), around(20, 199)], [(1, 16), (32, 80), (16, 200)]);
    }

    #[test]
    fn removing_every_other_message_adds_nothing_to_the_index() {
        let mut index = index_of(0..1024);
        (0..1024).step_by(2).for_each(|seq| assert!(index.remove(1, seq, seq)));
        assert_eq!(index.extent_count(), 4);
    }

    #[test]
    fn a_snapshot_keeps_its_messages_and_an_update_from_it_brings_none_back() {
        let mut index = index_of(0..10);
        let snapshot = index.clone();
        index.remove(1, 0, 4);

        let (_, extent) = snapshot.extents().next().unwrap();
        index.update(1, *extent, Extent::rows);

        assert!(snapshot.has_any(1, 0, 4) && !index.has_any(1, 0, 4));
        assert_eq!(index.usage(FileId(1)).record_bytes, 5 * 1024);
    }
}
