//! The store as plain single-threaded code with no clock: apply a batch, flush a frame, read a page.
//!
//! [`Log`] puts the parts together. Housekeeping runs only while the buffer is empty, so that the state in
//! memory is the state on disk: a message is never given up on the strength of a removal that a power cut
//! could undo.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::apply::apply;
use super::compact::Compaction;
use super::disk::Disk;
use super::fetch::{Fetcher, SegmentEnd};
use super::files::{Files, Lease};
use super::folder::{Failure, Folder, FolderLock};
use super::frame::{Appender, SECTOR_BYTES};
use super::housekeeping::{Planner, Task};
use super::interface::{Batch, Health, Op, Page};
use super::load::{Loaded, OnDamage, load};
use super::manifest::{FileId, FileKind, ListedFile, Manifest, RESERVE};
use super::record::NextIds;
use super::recovered::{Opened, Recovered};
use super::space::{Sizes, Space};
use super::state::State;
use super::writer::{Fault, Writer};
use crate::error::Error;

/// An open store.
pub(super) struct Log {
    state: State,
    writer: Writer,
    files: Files,
    space: Space,
    fetcher: Fetcher,
    compaction: Option<Compaction>,
    /// The failure of housekeeping that was logged last, so that a lasting one is logged once.
    housekeeping_failure: Option<String>,
    /// Housekeeping has failed, and waits for the next [`poll`](Log::poll).
    is_housekeeping_blocked: bool,
    /// The last stop was unclean, and nobody has acted on that yet.
    needs_recovery: Arc<AtomicBool>,
    /// Last, so that the lock outlives every file.
    _lock: FolderLock,
}

impl Log {
    pub(super) fn open(disk: Arc<dyn Disk>, sizes: Sizes) -> Result<(Log, Opened), Error> {
        let folder = Folder::new(disk);
        let mut lock = folder.lock()?;
        // A folder that is refused must not gain a lock file. What counts is read under the lock.
        Manifest::find(&folder)?;
        folder.lock_across_hosts(&mut lock, true)?;
        let found = Manifest::find(&folder)?;
        let is_new = found.is_none();
        let manifest = found.map_or_else(|| Manifest::create(&folder), Ok)?;
        let file = folder.open(&manifest.active.id.name(FileKind::Segment), true)?;
        // If the last user died just after a failed sync, the cache holds a frame that the disk does not.
        file.evict(manifest.active.bytes);
        let Loaded { state, active_bytes, closed, torn, .. } = load(&folder, &manifest, OnDamage::Fail)?;
        if let Some(gap) = torn {
            let (path, bytes) = (file.path().display(), gap.end - gap.start);
            tracing::warn!("dropping an unsynced tail of {bytes} bytes at offset {} of {path}", gap.start);
        }
        if !is_new {
            // Cutting off the closing frame makes the next stop unclean by default, and needs no room.
            file.truncate(active_bytes)?;
            // A killed process leaves writes and renames that can be seen but are not yet durable.
            file.sync()?;
            folder.sync_names()?;
            manifest.delete_unlisted(&folder)?;
            folder.discard(RESERVE);
        }
        let (active, clean) = (manifest.active, is_new || closed);
        let files = Lease::new(folder.clone(), manifest);
        let segment = Appender::new(file, files.seed(active.id), active_bytes);
        let needs_recovery = Arc::new(AtomicBool::new(!clean));
        let contents =
            Recovered::new(state.clone(), files.clone(), segment.listing(), needs_recovery.clone());
        let NextIds { next_id, next_seq } = state.next_ids;
        let log = Log {
            state,
            writer: Writer::new(segment, active_bytes == active.bytes),
            files: Files::new(files),
            space: Space::new(folder, sizes),
            fetcher: Fetcher::default(),
            compaction: None,
            housekeeping_failure: None,
            is_housekeeping_blocked: false,
            needs_recovery,
            _lock: lock,
        };
        Ok((log, Opened { clean, next_id, next_seq, contents }))
    }

    /// Makes a new store carry on from another: it uses no id below `next_ids`, and its first stop counts
    /// as `clean` or not.
    pub(super) fn continue_from(&mut self, next_ids: NextIds, clean: bool) {
        self.state.next_ids = next_ids;
        self.writer.begin_frame();
        self.needs_recovery.store(!clean, Relaxed);
    }

    /// Empties `batch` into the state and the buffer.
    pub(super) fn apply(&mut self, batch: &mut Batch) {
        if let Some(compaction) = &mut self.compaction {
            for op in &batch.ops {
                match *op {
                    Op::Remove { scope, first, last } => compaction.remove(scope, first, last),
                    Op::Drop { scope } if scope != 0 => compaction.remove(scope, 0, u64::MAX),
                    _ => {}
                }
            }
        }
        apply(batch, &mut self.state, &mut self.writer);
    }

    pub(super) fn read(
        &mut self,
        scope: u64,
        first: u64,
        last: u64,
        max_bytes: usize,
    ) -> Result<Page, Error> {
        let end = SegmentEnd { active: self.writer.segment(), buffer: self.writer.buffer() };
        self.fetcher.page((self.files.current(), end), &self.state.index, (scope, first, last), max_bytes)
    }

    /// Writes and syncs the buffer, and ends the shares that wait for it.
    pub(super) fn flush(&mut self) {
        self.writer.flush(self.state.next_ids, &mut self.space);
    }

    /// Looks whether there is room again, and if so catches up.
    pub(super) fn poll(&mut self) {
        self.is_housekeeping_blocked = false;
        self.delete_unused();
        if let Some(Fault::Stalled(_)) = self.fault() {
            if self.space.measure() >= (self.buffered_bytes() as u64).next_multiple_of(SECTOR_BYTES) {
                self.writer.write_buffer(self.state.next_ids, &mut self.space);
            }
            self.recover_from_full_disk();
        }
        if self.fault().is_none() {
            self.space.refresh();
        }
    }

    /// For when nothing has come for a while: shows that the last frame was synced, and frees buffers.
    pub(super) fn go_idle(&mut self) {
        self.flush();
        if self.writer.needs_sync_proof() {
            self.writer.begin_frame();
            self.flush();
        }
        self.fetcher = Fetcher::default();
        self.writer.release_memory();
    }

    /// Succeeds if all that was applied is on disk.
    pub(super) fn close(mut self) -> Result<(), Error> {
        self.abandon_compaction();
        self.space.release_all();
        if self.fault().is_some() {
            self.poll();
        }
        self.flush();
        // Writing may have taken the reserve again.
        self.space.release_all();
        if let Some(Fault::Stalled(error) | Fault::Stopped(error)) = self.fault() {
            return Err(error.clone());
        }
        // With the length in the manifest, a segment that is cut short later is known for damage.
        let mut outcome = Ok(());
        if self.files.manifest().active != self.writer.segment() {
            outcome = self.install(self.files.manifest().clone());
        }
        if !self.needs_recovery.load(Relaxed) {
            outcome = outcome.and_then(|()| self.writer.write_closing_frame(self.state.next_ids));
        }
        match outcome {
            Err(Failure::Fatal(error)) => return Err(error),
            Err(Failure::Full(error) | Failure::Transient(error)) => {
                tracing::warn!("all is synced, but not marked as closed: {error}");
            }
            Ok(()) => {}
        }
        Ok(())
    }

    /// Does one bounded piece of housekeeping. Returns whether there may be more.
    pub(super) fn housekeep(&mut self, is_idle: bool) -> bool {
        if self.fault().is_some() || self.is_housekeeping_blocked || self.buffered_bytes() > 0 {
            return false;
        }
        self.housekeep_once(is_idle || self.space.is_low()).unwrap_or_else(|failure| {
            self.abandon_housekeeping(failure);
            true
        })
    }

    fn housekeep_once(&mut self, eager: bool) -> Result<bool, Failure> {
        let sizes = self.sizes();
        let is_full = self.writer.segment().bytes >= sizes.segment_bytes;
        if let Some(mut compaction) = self.compaction.take_if(|_| !is_full) {
            if compaction.is_copied() {
                self.install(compaction.manifest_after(self.files.manifest()))?;
                compaction.finish(&mut self.state.index);
            } else {
                compaction.step(sizes.frame_bytes / 2, &self.state, self.files.current())?;
                self.compaction = Some(compaction);
            }
            return Ok(true);
        }
        if !is_full && !eager && self.state.index.freed_bytes < sizes.min_gain_bytes() {
            return Ok(false);
        }
        match self.planner().next_task(eager) {
            Some(Task::Roll { checkpoint }) => self.roll(checkpoint)?,
            Some(Task::DropDead) => self.install_without_dead(self.files.manifest().clone())?,
            Some(Task::Compact { first, last }) => {
                self.compaction =
                    Some(Compaction::start(first..=last, &self.state.index, self.files.current())?);
            }
            None => {
                self.state.index.freed_bytes = 0;
                return Ok(false);
            }
        }
        // The next call looks again.
        self.state.index.freed_bytes = sizes.min_gain_bytes();
        Ok(true)
    }

    /// The way out of a full disk: a checkpoint frees the segments that were drained meanwhile.
    ///
    /// It says all that the buffer does in less room, so the buffer is written first only if it holds a
    /// live message. The last of the reserve is spent only if enough comes back to take it again.
    fn recover_from_full_disk(&mut self) {
        let (Some(Fault::Stalled(_)), active) = (self.fault(), self.writer.segment()) else { return };
        let is_buffer_needed = self
            .state
            .index
            .extents()
            .any(|(_, at)| at.segment == active.id && at.last_offset >= active.bytes);
        let cost =
            self.planner().checkpoint_cost(if is_buffer_needed { self.buffered_bytes() as u64 } else { 0 });
        let Some(spare) = self.space.free_and_reserved_bytes().checked_sub(cost) else { return };
        if self.space.free_bytes() < cost {
            if self.planner().reclaimable_bytes(spare) < self.sizes().reserve_bytes {
                return;
            }
            self.space.release_all();
        }
        self.abandon_compaction();
        if is_buffer_needed {
            self.writer.write_buffer(self.state.next_ids, &mut self.space);
            if self.fault().is_some() {
                return;
            }
        }
        if let Err(failure) = self.roll(true) {
            self.abandon_housekeeping(failure);
        }
    }

    fn roll(&mut self, checkpoint: bool) -> Result<(), Failure> {
        let mut next = self.files.manifest().clone();
        let mut id = next.active.id.next_number()?;
        if checkpoint {
            next.checkpoint = Some(self.write_checkpoint(id)?);
            id = id.next_number()?;
        }
        let segment = self.files.current().create(id, FileKind::Segment)?;
        next.sealed.push(self.writer.segment());
        next.active = segment.listing();
        self.install_without_dead(next)?;
        self.writer.switch_to(segment);
        self.delete_unused();
        Ok(())
    }

    fn write_checkpoint(&mut self, id: FileId) -> Result<ListedFile, Failure> {
        self.state.prune_groups();
        let mut out = self.files.current().create(id, FileKind::Checkpoint)?;
        self.state.describe(|record| {
            if out.buffer().len() >= self.sizes().frame_bytes / 8 {
                out.write(self.state.next_ids, false)?;
                out.advance();
            }
            out.push(&record);
            Ok(())
        })?;
        out.write(self.state.next_ids, false)?;
        out.advance();
        out.file().sync()?;
        Ok(out.listing())
    }

    fn install_without_dead(&mut self, mut next: Manifest) -> Result<(), Failure> {
        let all = std::mem::take(&mut next.sealed);
        next.sealed = all.into_iter().filter(|segment| !self.state.is_dead(&next, segment.id)).collect();
        self.install(next)
    }

    fn install(&mut self, next: Manifest) -> Result<(), Failure> {
        self.files.install(next, self.writer.segment())?;
        self.state.index.retain_segments(|id| self.files.manifest().lists(id, FileKind::Segment));
        self.delete_unused();
        Ok(())
    }

    fn delete_unused(&mut self) {
        for name in self.files.take_unused() {
            // An open file would keep its room.
            self.fetcher = Fetcher::default();
            self.files.current().folder().discard(&name);
        }
    }

    fn abandon_housekeeping(&mut self, failure: Failure) {
        self.compaction = None;
        match failure {
            Failure::Full(error) => {
                tracing::debug!("housekeeping needs room: {error}");
                self.is_housekeeping_blocked = !self.space.release_all();
            }
            Failure::Transient(error) => {
                if self.housekeeping_failure.replace(error.to_string()) != self.housekeeping_failure {
                    tracing::warn!("the store will try its housekeeping again: {error}");
                }
                self.is_housekeeping_blocked = true;
            }
            Failure::Fatal(error) => return self.writer.stop(error),
        }
        // What is left behind is overwritten by the next attempt, or deleted at the next start.
        if !self.files.has_unlisted() {
            let _ = self.files.manifest().delete_unlisted(self.files.current().folder());
        }
    }

    fn abandon_compaction(&mut self) {
        if let Some(compaction) = self.compaction.take() {
            compaction.abandon(self.files.current());
        }
    }

    fn planner(&self) -> Planner<'_> {
        let (manifest, active) = (self.files.manifest(), self.writer.segment());
        Planner { manifest, active, state: &self.state, space: &self.space }
    }

    pub(super) fn sizes(&self) -> Sizes {
        self.space.sizes()
    }

    pub(super) fn fault(&self) -> Option<&Fault> {
        self.writer.fault()
    }

    pub(super) fn health(&self) -> Health {
        match self.fault() {
            Some(Fault::Stopped(_)) => Health::Stopped,
            None if !self.space.is_low() => Health::Good,
            _ => Health::LowOnSpace,
        }
    }

    pub(super) fn buffered_bytes(&self) -> usize {
        self.writer.buffer().len()
    }

    /// Whether the buffer should be flushed now, and not some time soon.
    pub(super) fn is_urgent(&self) -> bool {
        self.writer.is_urgent()
            || self.compaction.is_some()
            || self.buffered_bytes() >= self.sizes().frame_bytes / 8
    }

    /// Whether [`go_idle`](Log::go_idle) has something to write.
    pub(super) fn needs_sync_proof(&self) -> bool {
        self.writer.needs_sync_proof()
    }

    /// Whether [`poll`](Log::poll) should be called before long.
    pub(super) fn needs_poll(&self) -> bool {
        self.health() == Health::LowOnSpace
            || self.fault().is_none() && (self.is_housekeeping_blocked || self.files.has_unlisted())
    }

    pub(super) fn log_bytes(&self) -> u64 {
        let manifest = self.files.manifest();
        let listed: u64 = manifest.files().map(|(file, _)| file.bytes).sum();
        listed - manifest.active.bytes + self.writer.segment().bytes
    }

    #[cfg(test)]
    pub(super) fn state(&self) -> &State {
        &self.state
    }
}
