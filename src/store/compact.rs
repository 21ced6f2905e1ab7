//! Copies the few live messages of neighbouring checkpointed segments into one that replaces them.
//!
//! The copy stands where they stood, so every lane still ascends through the log. It is made a step
//! at a time between frames, and counts only once the manifest lists it.

use std::ops::{ControlFlow, RangeInclusive};

use super::fetch::{Fetcher, SegmentEnd};
use super::files::Lease;
use super::folder::Failure;
use super::frame::Appender;
use super::index::{Index, Key, Location};
use super::manifest::{FileId, FileKind, Manifest};
use super::record::{Content, Enqueue, Link, Record};
use super::state::State;

/// A copy that is under way.
pub(super) struct Compaction {
    segments: RangeInclusive<FileId>,
    /// The extents of `segments`, and how many of them are copied.
    keys: Vec<Key>,
    copied: usize,
    fetcher: Fetcher,
    out: Appender,
    /// The extents of the new segment. Every removal is applied to them too.
    copies: Index,
}

impl Compaction {
    pub(super) fn start(
        segments: RangeInclusive<FileId>,
        index: &Index,
        files: &Lease,
    ) -> Result<Compaction, Failure> {
        let id = segments.start().next_generation().expect("the planner chooses no segment without one");
        let out = files.create(id, FileKind::Segment)?;
        let inside = index.extents().filter(|(_, extent)| segments.contains(&extent.segment));
        let keys = inside.map(|(key, _)| key).collect();
        Ok(Compaction {
            segments,
            keys,
            copied: 0,
            fetcher: Fetcher::default(),
            out,
            copies: Index::default(),
        })
    }

    pub(super) fn remove(&mut self, scope: u64, first: u64, last: u64) {
        self.copies.remove(scope, first, last);
    }

    pub(super) fn is_copied(&self) -> bool {
        self.copied == self.keys.len()
    }

    /// Copies about `step_bytes`.
    pub(super) fn step(&mut self, step_bytes: usize, state: &State, files: &Lease) -> Result<(), Failure> {
        while !self.is_copied() && self.out.buffer().len() < step_bytes {
            self.copy_extent(self.keys[self.copied], &state.index, files)?;
            self.copied += 1;
        }
        if !self.out.buffer().is_empty() {
            self.out.write(state.next_ids, false)?;
            // Step by step, as one long sync at the end would hold up confirms.
            self.out.file().sync()?;
            self.out.advance();
        }
        Ok(())
    }

    fn copy_extent(&mut self, key: Key, index: &Index, files: &Lease) -> Result<(), Failure> {
        let Some(extent) = index.get(key) else { return Ok(()) };
        let (scope, end) = (key.0, SegmentEnd { active: files.manifest().active, buffer: &[] });
        Ok(self.fetcher.fetch((files, end), (key, &extent), extent.live, |stored, durable| {
            let content = Content::of(&stored.message);
            let (segment, offset) = (self.out.listing().id, self.out.next_offset());
            // Extents are copied in ascending order, so the index refuses none.
            let back =
                self.copies.add(scope, stored.seq, Location { segment, offset, bytes: content.bytes() });
            let link = Link { seq: stored.seq, back: back.unwrap_or_default() };
            // The checkpoint says which messages still wait for a commit, so no copy names a group.
            let record = Enqueue { scope, link, meta: stored.meta, durable, group: None, content };
            self.out.push(&Record::Enqueue(record));
            ControlFlow::Continue(())
        })?)
    }

    /// `manifest` with the copy in place of the segments that it was made from.
    pub(super) fn manifest_after(&self, manifest: &Manifest) -> Manifest {
        let mut next = manifest.clone();
        let start = next.sealed.partition_point(|segment| segment.id < *self.segments.start());
        let end = next.sealed.partition_point(|segment| segment.id <= *self.segments.end());
        next.sealed.splice(start..end, [self.out.listing()]);
        next
    }

    /// Points `index` to the copies, once the manifest lists them.
    pub(super) fn finish(self, index: &mut Index) {
        index.replace(&self.keys, self.copies);
    }

    pub(super) fn abandon(self, files: &Lease) {
        files.folder().discard(&self.out.listing().id.name(FileKind::Segment));
    }
}
