//! Decides when to start a segment, write a checkpoint, delete and compact, and does the first three.
//!
//! All of it happens only while the draft is empty, so that the state in memory is the state on disk:
//! a message is never given up on the strength of a removal that a power cut could undo.

use super::bodies::Bodies;
use super::fetch::Fetcher;
use super::folder::{Failure, NamedFile};
use super::frame::{Appender, SECTOR_BYTES};
use super::log::{Log, Trouble};
use super::manifest::{FileId, FileKind, Listed, Manifest};
use super::record::Seal;

impl Log {
    /// Does one bounded piece of housekeeping. Returns whether there may be more.
    ///
    /// A busy store leaves more garbage lying than an `idle` one, as consumers may finish it off.
    pub(super) fn tidy(&mut self, idle: bool) -> bool {
        if self.trouble.is_some() || self.tidy_blocked || self.draft_bytes() > 0 {
            return false;
        }
        self.tidy_once(idle || self.space.low).unwrap_or_else(|failure| {
            self.give_up(failure);
            true
        })
    }

    /// The way out of a full disk: a checkpoint lets go of the segments that were drained meanwhile.
    ///
    /// It says all that the draft does in less room, so the draft is written first only if it holds a
    /// live message. The last of the reserve is spent only if enough comes back to take it again.
    pub(super) fn break_stall(&mut self) {
        if !matches!(self.trouble, Some(Trouble::Stalled(_))) {
            return;
        }
        let (segment, written): (FileId, u64) = (self.active.seal.file, self.active.written);
        let is_draft_needed: bool =
            self.state.index.extents().any(|(_, at)| at.segment == segment && at.last_offset >= written);
        let draft_bytes: u64 = if is_draft_needed { self.draft_bytes() as u64 } else { 0 };
        let cost: u64 = [draft_bytes, self.state.checkpoint_bytes(), SECTOR_BYTES]
            .map(|bytes| bytes.next_multiple_of(SECTOR_BYTES))
            .iter()
            .sum();
        let Some(spare) = self.space.reachable_bytes().checked_sub(cost) else { return };
        if self.space.free_bytes < cost {
            if self.reclaimable_bytes(spare) < self.sizes.reserve_bytes {
                return;
            }
            self.space.release(&self.folder, 0);
        }
        self.abandon_compaction();
        if is_draft_needed {
            self.write_draft(false);
            if self.trouble.is_some() {
                return;
            }
        }
        match self.roll(true) {
            Ok(()) => self.trouble = None,
            Err(failure) => self.give_up(failure),
        }
    }

    /// The garbage that a checkpoint would let go of, with `spare_bytes` for copying what is live.
    fn reclaimable_bytes(&self, spare_bytes: u64) -> u64 {
        let active: Listed = Listed { id: self.active.seal.file, bytes: self.active.written };
        let garbage = |segment: &Listed| {
            let live: u64 = self.state.index.live_bytes(segment.id);
            (live <= segment.bytes.min(spare_bytes) / 2).then(|| segment.bytes - live)
        };
        self.manifest.sealed.iter().chain([&active]).filter_map(garbage).sum()
    }

    /// Clears away a piece of housekeeping that failed.
    fn give_up(&mut self, failure: Failure) {
        match failure {
            Failure::Full(error) => {
                tracing::debug!("housekeeping needs room: {error}");
                self.tidy_blocked = !self.space.release(&self.folder, 0);
            }
            Failure::Transient(error) => {
                if self.tidy_failure.replace(error.to_string()) != self.tidy_failure {
                    tracing::warn!("the store will try its housekeeping again: {error}");
                }
                self.tidy_blocked = true;
            }
            Failure::Fatal(error) => return self.stop(error),
        }
        self.compaction = None;
        // What is left behind is overwritten by the next attempt, or deleted at the next start.
        let _ = self.manifest.sweep(&self.folder);
    }

    fn tidy_once(&mut self, eager: bool) -> Result<bool, Failure> {
        let full: bool = self.active.written >= self.sizes.segment_bytes;
        if !full && self.compaction.is_some() {
            return self.compact().map(|()| true);
        }
        if !full && !eager && self.state.index.freed_bytes < self.least_gain() {
            return Ok(false);
        }
        let checkpoint: bool = self.checkpoint_pays(full, eager);
        if full || checkpoint {
            self.roll(checkpoint)?;
        } else if self.manifest.sealed.iter().any(|segment| self.is_spent(&self.manifest, segment.id)) {
            self.switch_to(self.manifest.clone())?;
        } else if !self.start_compaction(eager)? {
            self.state.index.freed_bytes = 0;
            return Ok(false);
        }
        // The next call looks again.
        self.state.index.freed_bytes = self.least_gain();
        Ok(true)
    }

    /// Less than this is not worth the syncs that it takes to get it back.
    pub(super) fn least_gain(&self) -> u64 {
        (self.sizes.segment_bytes / 16).max(2 * SECTOR_BYTES)
    }

    /// A checkpoint must make at least twice its own size fit for reclaiming.
    fn checkpoint_pays(&self, full: bool, eager: bool) -> bool {
        let active: Listed = Listed { id: self.active.seal.file, bytes: self.active.written };
        let (mut garbage, mut any_dead): (u64, bool) = (0, false);
        for segment in self.manifest.sealed.iter().chain([&active]) {
            if !self.manifest.is_settled(segment.id) {
                let live: u64 = self.state.index.live_bytes(segment.id);
                garbage += segment.bytes.saturating_sub(live);
                any_dead |= live == 0 && segment.id != active.id;
            }
        }
        let least: u64 = if eager { self.least_gain() } else { self.sizes.segment_bytes / 2 };
        (full || eager || any_dead) && garbage >= least.max(2 * self.state.checkpoint_bytes())
    }

    /// Seals the active segment and starts another, with a checkpoint between them if asked.
    fn roll(&mut self, checkpoint: bool) -> Result<(), Failure> {
        let mut next: Manifest = self.manifest.clone();
        let mut id: FileId = next.active.id.next_number()?;
        if checkpoint {
            next.checkpoint = Some(self.write_checkpoint(id)?);
            id = id.next_number()?;
        }
        let file: NamedFile = self.folder.create(&id.name(FileKind::Segment))?;
        next.sealed.push(Listed { id: next.active.id, bytes: self.active.written });
        next.active = Listed { id, bytes: 0 };
        self.switch_to(next)?;
        self.active = Appender::new(file, Seal { salt: self.manifest.salt, file: id }, 0);
        self.bodies = Bodies::default();
        self.vouched = true;
        Ok(())
    }

    fn write_checkpoint(&mut self, id: FileId) -> Result<Listed, Failure> {
        self.state.prune_groups();
        let file: NamedFile = self.folder.create(&id.name(FileKind::Checkpoint))?;
        let mut out: Appender = Appender::new(file, Seal { salt: self.manifest.salt, file: id }, 0);
        self.state.describe(|record| {
            if out.draft().len() >= self.sizes.frame_bytes / 8 {
                out.write(self.state.marks, false)?;
                out.advance();
            }
            out.push(&record);
            Ok(())
        })?;
        out.write(self.state.marks, false)?;
        out.advance();
        out.file.sync()?;
        Ok(Listed { id, bytes: out.written })
    }

    fn is_spent(&self, manifest: &Manifest, segment: FileId) -> bool {
        manifest.is_settled(segment) && self.state.index.live_bytes(segment) == 0
    }

    /// Installs `next` without its spent segments, and deletes what that leaves out.
    fn switch_to(&mut self, mut next: Manifest) -> Result<(), Failure> {
        let all: Vec<Listed> = std::mem::take(&mut next.sealed);
        next.sealed = all.into_iter().filter(|segment| !self.is_spent(&next, segment.id)).collect();
        self.install(next)
    }

    /// Installs `next`, and deletes the files that it no longer lists.
    pub(super) fn install(&mut self, mut next: Manifest) -> Result<(), Failure> {
        // Those files go on the strength of removals in the active segment, so losing these is damage.
        if next.active.id == self.active.seal.file {
            next.active.bytes = self.active.written;
        }
        next.install(&self.folder)?;
        let old: Manifest = std::mem::replace(&mut self.manifest, next);
        // An open file would keep its room.
        self.fetcher = Fetcher::default();
        for Listed { id, .. } in old.segments() {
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
