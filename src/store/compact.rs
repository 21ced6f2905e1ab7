//! Copies the few live messages of neighbouring settled segments into one that takes their place.
//!
//! The copy stands where they stood, so every lane still ascends through the log. It is made a step
//! at a time between frames, and counts only once the manifest lists it.

use std::ops::ControlFlow;

use super::folder::{Failure, NamedFile};
use super::frame::Appender;
use super::index::{Index, Key, Place};
use super::log::Log;
use super::manifest::{FileId, FileKind, Listed, Manifest};
use super::record::{Content, Entry, Link, Record, Seal};

/// This many small neighbours are joined even if that frees nothing.
const CLUTTER_FILES: usize = 8;
/// A busy store compacts only with more garbage than this many segments.
const BUSY_SLACK_SEGMENTS: u64 = 3;

pub(super) struct Compaction {
    /// The first and the last of the segments that go.
    run: (FileId, FileId),
    /// Their extents.
    keys: Vec<Key>,
    copied: usize,
    out: Appender,
    /// The extents of the new segment. Every removal is applied to them too.
    pub(super) copies: Index,
}

/// Neighbouring segments.
#[derive(Clone, Copy)]
struct Run {
    first: FileId,
    last: FileId,
    files: usize,
    bytes: u64,
    live_bytes: u64,
}

impl Run {
    fn garbage(&self) -> u64 {
        self.bytes.saturating_sub(self.live_bytes)
    }
}

impl Log {
    /// Returns whether there was anything worth compacting.
    pub(super) fn start_compaction(&mut self, eager: bool) -> Result<bool, Failure> {
        let Some(Run { first, last, .. }) = self.choose_run(eager) else { return Ok(false) };
        let Some(id) = first.next_generation() else { return Ok(false) };
        let file: NamedFile = self.folder.create(&id.name(FileKind::Segment))?;
        let inside =
            self.state.index.extents().filter(|(_, extent)| (first..=last).contains(&extent.segment));
        self.compaction = Some(Compaction {
            run: (first, last),
            keys: inside.map(|(key, _)| key).collect(),
            copied: 0,
            out: Appender::new(file, Seal { salt: self.manifest.salt, file: id }, 0),
            copies: Index::default(),
        });
        Ok(true)
    }

    /// The run with the most garbage among those that free more than they copy.
    fn choose_run(&self, eager: bool) -> Option<Run> {
        let most_live: u64 = (self.sizes.segment_bytes / 2).min(self.space.reachable_bytes() / 2);
        let mut runs: Vec<Run> = Vec::new();
        let (mut garbage, mut open): (u64, bool) = (0, false);
        for &Listed { id, bytes } in
            self.manifest.sealed.iter().filter(|file| self.manifest.is_settled(file.id))
        {
            let live_bytes: u64 = self.state.index.live_bytes(id);
            garbage += bytes.saturating_sub(live_bytes);
            let fits: bool =
                live_bytes <= most_live && (live_bytes <= bytes / 2 || bytes < self.least_gain());
            match runs.last_mut() {
                Some(run) if fits && open && run.live_bytes + live_bytes <= most_live => {
                    (run.last, run.files) = (id, run.files + 1);
                    (run.bytes, run.live_bytes) = (run.bytes + bytes, run.live_bytes + live_bytes);
                }
                _ if fits => runs.push(Run { first: id, last: id, files: 1, bytes, live_bytes }),
                _ => {}
            }
            open = fits;
        }
        if !eager && garbage < BUSY_SLACK_SEGMENTS * self.sizes.segment_bytes {
            return None;
        }
        runs.retain(|run| {
            run.garbage() >= run.live_bytes.max(self.least_gain()) || run.files >= CLUTTER_FILES
        });
        runs.into_iter().max_by_key(Run::garbage)
    }

    /// Copies one frame's worth, or puts the finished copy in place.
    pub(super) fn compact(&mut self) -> Result<(), Failure> {
        let Some(mut job) = self.compaction.take() else { return Ok(()) };
        if job.copied == job.keys.len() {
            return self.finish_compaction(job);
        }
        while job.copied < job.keys.len() && job.out.draft().len() < self.sizes.frame_bytes / 2 {
            self.copy_extent(job.keys[job.copied], &mut job)?;
            job.copied += 1;
        }
        if !job.out.draft().is_empty() {
            job.out.write(self.state.marks, false)?;
            // Step by step, as one long sync at the end would hold up confirms.
            job.out.file.sync()?;
            job.out.advance();
        }
        self.compaction = Some(job);
        Ok(())
    }

    fn copy_extent(&mut self, key: Key, job: &mut Compaction) -> Result<(), Failure> {
        let Some(extent) = self.state.index.get(key) else { return Ok(()) };
        let scope: u64 = key.0;
        Ok(self.fetcher.fetch(
            (&self.folder, &self.active),
            (key, &extent),
            extent.live,
            |stored, durable| {
                let content: Content<'_> = Content::of(&stored.message);
                let place: Place = Place {
                    segment: job.out.seal.file,
                    offset: job.out.next_offset(),
                    bytes: content.bytes(),
                };
                // Extents are copied in ascending order, so the index refuses none.
                let back: u64 = job.copies.add(scope, stored.seq, place).unwrap_or_default();
                let link: Link = Link { seq: stored.seq, back };
                // The checkpoint says which messages still wait for a commit.
                job.out.push(&Record::Enqueue(Entry {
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
        let (first, last): (FileId, FileId) = job.run;
        let mut next: Manifest = self.manifest.clone();
        let start: usize = next.sealed.partition_point(|segment| segment.id < first);
        let end: usize = next.sealed.partition_point(|segment| segment.id <= last);
        next.sealed.splice(start..end, [Listed { id: job.out.seal.file, bytes: job.out.written }]);
        self.install(next)?;
        self.state.index.replace(&job.keys, job.copies);
        Ok(())
    }

    pub(super) fn abandon_compaction(&mut self) {
        if let Some(job) = self.compaction.take() {
            self.folder.discard(&job.out.seal.file.name(FileKind::Segment));
        }
    }
}
