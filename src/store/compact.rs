//! Copies the few live messages of neighbouring settled segments into one that takes their place.
//!
//! The copy stands where they stood, so every lane still ascends through the log. It is made a step
//! at a time between frames, and counts only once the manifest lists it.

use std::ops::ControlFlow;

use super::folder::Failure;
use super::frame::Appender;
use super::index::{Index, Key, Location};
use super::log::Log;
use super::manifest::{FileId, FileKind, ListedFile};
use super::record::{ChecksumSeed, Content, Enqueue, Link, Record};

/// This many small neighbours are joined even if that frees nothing.
const MAX_SMALL_SEGMENTS: usize = 8;
/// A busy store compacts only with more garbage than this many segments.
const BUSY_SLACK_SEGMENTS: u64 = 3;

pub(super) struct Compaction {
    /// The first and the last of the segments that go.
    range: (FileId, FileId),
    /// Their extents.
    keys: Vec<Key>,
    copied: usize,
    out: Appender,
    /// The extents of the new segment. Every removal is applied to them too.
    pub(super) copies: Index,
}

/// Neighbouring segments.
#[derive(Clone, Copy)]
struct SegmentRange {
    first: FileId,
    last: FileId,
    files: usize,
    bytes: u64,
    live_bytes: u64,
}

impl SegmentRange {
    fn garbage(&self) -> u64 {
        self.bytes.saturating_sub(self.live_bytes)
    }
}

impl Log {
    /// Returns whether there was anything worth compacting.
    pub(super) fn start_compaction(&mut self, eager: bool) -> Result<bool, Failure> {
        let Some(SegmentRange { first, last, .. }) = self.choose_range(eager) else { return Ok(false) };
        let Some(id) = first.next_generation() else { return Ok(false) };
        let file = self.folder.create(&id.name(FileKind::Segment))?;
        let inside =
            self.state.index.extents().filter(|(_, extent)| (first..=last).contains(&extent.segment));
        self.compaction = Some(Compaction {
            range: (first, last),
            keys: inside.map(|(key, _)| key).collect(),
            copied: 0,
            out: Appender::new(file, ChecksumSeed { salt: self.manifest.salt, file: id }, 0),
            copies: Index::default(),
        });
        Ok(true)
    }

    /// The range with the most garbage among those that free more than they copy.
    fn choose_range(&self, eager: bool) -> Option<SegmentRange> {
        let most_live = (self.sizes.segment_bytes / 2).min(self.space.free_and_reserved_bytes() / 2);
        let mut ranges: Vec<SegmentRange> = Vec::new();
        let (mut garbage, mut open) = (0, false);
        for &ListedFile { id, bytes } in
            self.manifest.sealed.iter().filter(|file| self.manifest.is_checkpointed(file.id))
        {
            let live_bytes = self.state.index.live_bytes(id);
            garbage += bytes.saturating_sub(live_bytes);
            let fits = live_bytes <= most_live && (live_bytes <= bytes / 2 || bytes < self.min_gain_bytes());
            match ranges.last_mut() {
                Some(range) if fits && open && range.live_bytes + live_bytes <= most_live => {
                    (range.last, range.files) = (id, range.files + 1);
                    (range.bytes, range.live_bytes) = (range.bytes + bytes, range.live_bytes + live_bytes);
                }
                _ if fits => ranges.push(SegmentRange { first: id, last: id, files: 1, bytes, live_bytes }),
                _ => {}
            }
            open = fits;
        }
        if !eager && garbage < BUSY_SLACK_SEGMENTS * self.sizes.segment_bytes {
            return None;
        }
        ranges.retain(|range| {
            range.garbage() >= range.live_bytes.max(self.min_gain_bytes())
                || range.files >= MAX_SMALL_SEGMENTS
        });
        ranges.into_iter().max_by_key(SegmentRange::garbage)
    }

    /// Copies one frame's worth, or puts the finished copy in place.
    pub(super) fn compact(&mut self) -> Result<(), Failure> {
        let Some(mut job) = self.compaction.take() else { return Ok(()) };
        if job.copied == job.keys.len() {
            return self.finish_compaction(job);
        }
        while job.copied < job.keys.len() && job.out.buffer().len() < self.sizes.frame_bytes / 2 {
            self.copy_extent(job.keys[job.copied], &mut job)?;
            job.copied += 1;
        }
        if !job.out.buffer().is_empty() {
            job.out.write(self.state.next_ids, false)?;
            // Step by step, as one long sync at the end would hold up confirms.
            job.out.file.sync()?;
            job.out.advance();
        }
        self.compaction = Some(job);
        Ok(())
    }

    fn copy_extent(&mut self, key: Key, job: &mut Compaction) -> Result<(), Failure> {
        let Some(extent) = self.state.index.get(key) else { return Ok(()) };
        let scope = key.0;
        Ok(self.fetcher.fetch(
            (&self.folder, &self.active),
            (key, &extent),
            extent.live,
            |stored, durable| {
                let content = Content::of(&stored.message);
                let location = Location {
                    segment: job.out.seed.file,
                    offset: job.out.next_offset(),
                    bytes: content.bytes(),
                };
                // Extents are copied in ascending order, so the index refuses none.
                let back = job.copies.add(scope, stored.seq, location).unwrap_or_default();
                let link = Link { seq: stored.seq, back };
                // The checkpoint says which messages still wait for a commit.
                job.out.push(&Record::Enqueue(Enqueue {
                    scope,
                    link,
                    meta: stored.meta,
                    durable,
                    group: None,
                    content,
                }));
                ControlFlow::Continue(())
            },
        )?)
    }

    fn finish_compaction(&mut self, job: Compaction) -> Result<(), Failure> {
        let (first, last) = job.range;
        let mut next = self.manifest.clone();
        let start = next.sealed.partition_point(|segment| segment.id < first);
        let end = next.sealed.partition_point(|segment| segment.id <= last);
        next.sealed.splice(start..end, [ListedFile { id: job.out.seed.file, bytes: job.out.written }]);
        self.install(next)?;
        self.state.index.replace(&job.keys, job.copies);
        Ok(())
    }

    pub(super) fn abandon_compaction(&mut self) {
        if let Some(job) = self.compaction.take() {
            self.folder.discard(&job.out.seed.file.name(FileKind::Segment));
        }
    }
}
