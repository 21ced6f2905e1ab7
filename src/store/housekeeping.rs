//! Decides when to start a segment, write a checkpoint, delete and compact, and does the first three.
//!
//! All of it happens only while the buffer is empty, so that the state in memory is the state on disk:
//! a message is never given up on the strength of a removal that a power cut could undo.

use super::bodies::RecentBodies;
use super::fetch::Fetcher;
use super::folder::Failure;
use super::frame::{Appender, SECTOR_BYTES};
use super::log::{Fault, Log};
use super::manifest::{FileId, FileKind, ListedFile, Manifest};
use super::record::ChecksumSeed;

impl Log {
    /// Does one bounded piece of housekeeping. Returns whether there may be more.
    ///
    /// A busy store leaves more garbage lying than an `idle` one, as consumers may finish it off.
    pub(super) fn housekeep(&mut self, idle: bool) -> bool {
        if self.fault.is_some() || self.is_housekeeping_blocked || self.buffered_bytes() > 0 {
            return false;
        }
        self.housekeep_once(idle || self.space.low).unwrap_or_else(|failure| {
            self.abandon_housekeeping(failure);
            true
        })
    }

    /// The way out of a full disk: a checkpoint lets go of the segments that were drained meanwhile.
    ///
    /// It says all that the buffer does in less room, so the buffer is written first only if it holds a
    /// live message. The last of the reserve is spent only if enough comes back to take it again.
    pub(super) fn recover_from_full_disk(&mut self) {
        if !matches!(self.fault, Some(Fault::Stalled(_))) {
            return;
        }
        let (segment, written) = (self.active.seed.file, self.active.written);
        let is_buffer_needed =
            self.state.index.extents().any(|(_, at)| at.segment == segment && at.last_offset >= written);
        let buffered_bytes = if is_buffer_needed { self.buffered_bytes() as u64 } else { 0 };
        let cost: u64 = [buffered_bytes, self.state.checkpoint_bytes(), SECTOR_BYTES]
            .map(|bytes| bytes.next_multiple_of(SECTOR_BYTES))
            .iter()
            .sum();
        let Some(spare) = self.space.free_and_reserved_bytes().checked_sub(cost) else { return };
        if self.space.free_bytes < cost {
            if self.reclaimable_bytes(spare) < self.sizes.reserve_bytes {
                return;
            }
            self.space.release(&self.folder, 0);
        }
        self.abandon_compaction();
        if is_buffer_needed {
            self.write_buffer(false);
            if self.fault.is_some() {
                return;
            }
        }
        match self.roll(true) {
            Ok(()) => self.fault = None,
            Err(failure) => self.abandon_housekeeping(failure),
        }
    }

    /// The garbage that a checkpoint would let go of, with `spare_bytes` for copying what is live.
    fn reclaimable_bytes(&self, spare_bytes: u64) -> u64 {
        let active = ListedFile { id: self.active.seed.file, bytes: self.active.written };
        let garbage = |segment: &ListedFile| {
            let live = self.state.index.live_bytes(segment.id);
            (live <= segment.bytes.min(spare_bytes) / 2).then(|| segment.bytes - live)
        };
        self.manifest.sealed.iter().chain([&active]).filter_map(garbage).sum()
    }

    /// Clears away a piece of housekeeping that failed.
    fn abandon_housekeeping(&mut self, failure: Failure) {
        match failure {
            Failure::Full(error) => {
                tracing::debug!("housekeeping needs room: {error}");
                self.is_housekeeping_blocked = !self.space.release(&self.folder, 0);
            }
            Failure::Transient(error) => {
                if self.housekeeping_failure.replace(error.to_string()) != self.housekeeping_failure {
                    tracing::warn!("the store will try its housekeeping again: {error}");
                }
                self.is_housekeeping_blocked = true;
            }
            Failure::Fatal(error) => return self.stop(error),
        }
        self.compaction = None;
        // What is left behind is overwritten by the next attempt, or deleted at the next start.
        let _ = self.manifest.delete_unlisted(&self.folder);
    }

    fn housekeep_once(&mut self, eager: bool) -> Result<bool, Failure> {
        let full = self.active.written >= self.sizes.segment_bytes;
        if !full && self.compaction.is_some() {
            return self.compact().map(|()| true);
        }
        if !full && !eager && self.state.index.freed_bytes < self.min_gain_bytes() {
            return Ok(false);
        }
        let checkpoint = self.is_checkpoint_worthwhile(full, eager);
        if full || checkpoint {
            self.roll(checkpoint)?;
        } else if self.manifest.sealed.iter().any(|segment| self.is_dead(&self.manifest, segment.id)) {
            self.switch_to(self.manifest.clone())?;
        } else if !self.start_compaction(eager)? {
            self.state.index.freed_bytes = 0;
            return Ok(false);
        }
        // The next call looks again.
        self.state.index.freed_bytes = self.min_gain_bytes();
        Ok(true)
    }

    /// Less than this is not worth the syncs that it takes to get it back.
    pub(super) fn min_gain_bytes(&self) -> u64 {
        (self.sizes.segment_bytes / 16).max(2 * SECTOR_BYTES)
    }

    /// A checkpoint must make at least twice its own size fit for reclaiming.
    fn is_checkpoint_worthwhile(&self, full: bool, eager: bool) -> bool {
        let active = ListedFile { id: self.active.seed.file, bytes: self.active.written };
        let (mut garbage, mut any_dead) = (0, false);
        for segment in self.manifest.sealed.iter().chain([&active]) {
            if !self.manifest.is_checkpointed(segment.id) {
                let live = self.state.index.live_bytes(segment.id);
                garbage += segment.bytes.saturating_sub(live);
                any_dead |= live == 0 && segment.id != active.id;
            }
        }
        let least = if eager { self.min_gain_bytes() } else { self.sizes.segment_bytes / 2 };
        (full || eager || any_dead) && garbage >= least.max(2 * self.state.checkpoint_bytes())
    }

    /// Seals the active segment and starts another, with a checkpoint between them if asked.
    fn roll(&mut self, checkpoint: bool) -> Result<(), Failure> {
        let mut next = self.manifest.clone();
        let mut id = next.active.id.next_number()?;
        if checkpoint {
            next.checkpoint = Some(self.write_checkpoint(id)?);
            id = id.next_number()?;
        }
        let file = self.folder.create(&id.name(FileKind::Segment))?;
        next.sealed.push(ListedFile { id: next.active.id, bytes: self.active.written });
        next.active = ListedFile { id, bytes: 0 };
        self.switch_to(next)?;
        self.active = Appender::new(file, ChecksumSeed { salt: self.manifest.salt, file: id }, 0);
        self.bodies = RecentBodies::default();
        self.is_sync_proven = true;
        Ok(())
    }

    fn write_checkpoint(&mut self, id: FileId) -> Result<ListedFile, Failure> {
        self.state.prune_groups();
        let file = self.folder.create(&id.name(FileKind::Checkpoint))?;
        let mut out = Appender::new(file, ChecksumSeed { salt: self.manifest.salt, file: id }, 0);
        self.state.describe(|record| {
            if out.buffer().len() >= self.sizes.frame_bytes / 8 {
                out.write(self.state.next_ids, false)?;
                out.advance();
            }
            out.push(&record);
            Ok(())
        })?;
        out.write(self.state.next_ids, false)?;
        out.advance();
        out.file.sync()?;
        Ok(ListedFile { id, bytes: out.written })
    }

    fn is_dead(&self, manifest: &Manifest, segment: FileId) -> bool {
        manifest.is_checkpointed(segment) && self.state.index.live_bytes(segment) == 0
    }

    /// Installs `next` without its spent segments, and deletes what that leaves out.
    fn switch_to(&mut self, mut next: Manifest) -> Result<(), Failure> {
        let all = std::mem::take(&mut next.sealed);
        next.sealed = all.into_iter().filter(|segment| !self.is_dead(&next, segment.id)).collect();
        self.install(next)
    }

    /// Installs `next`, and deletes the files that it no longer lists.
    pub(super) fn install(&mut self, mut next: Manifest) -> Result<(), Failure> {
        // Those files go on the strength of removals in the active segment, so losing these is damage.
        if next.active.id == self.active.seed.file {
            next.active.bytes = self.active.written;
        }
        next.install(&self.folder)?;
        let old = std::mem::replace(&mut self.manifest, next);
        // An open file would keep its room.
        self.fetcher = Fetcher::default();
        for ListedFile { id, .. } in old.segments() {
            if id != self.manifest.active.id && self.manifest.sealed_bytes(id).is_none() {
                self.state.index.forget(id);
                self.folder.discard(&id.name(FileKind::Segment));
            }
        }
        if let Some(checkpoint) = old.checkpoint.filter(|_| old.checkpoint != self.manifest.checkpoint) {
            self.folder.discard(&checkpoint.id.name(FileKind::Checkpoint));
        }
        Ok(())
    }
}
