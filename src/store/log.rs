//! The store as plain single-threaded code with no clock: apply a batch, flush a frame, plan a read, and
//! change the manifest. The [`Housekeeper`](super::housekeeping::Housekeeper) decides when to do the last.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::apply::Application;
use super::checkpoint::Checkpoint;
use super::disk::Disk;
use super::extent::Extent;
use super::files::{Files, Lease, Pin};
use super::folder::{Failure, Folder, FolderLock};
use super::frame::{Appender, SECTOR_BYTES};
use super::interface::{Batch, Health, Op, Role};
use super::job::{Job, Snapshot};
use super::load::{Loaded, Mode, load};
use super::manifest::{FileId, FileKind, ListedFile, Manifest, RAFT_FOLDER, RESERVE};
use super::page::PagePlan;
use super::record::NextIds;
use super::recovered::{Opened, Recovered};
use super::space::{Sizes, Space};
use super::state::State;
use super::writer::{Fault, Writer};
use crate::error::{Error, ErrorKind};

/// An open store.
pub(super) struct Log {
    role: Role,
    state: State,
    writer: Writer,
    files: Files,
    space: Space,
    /// The id just before the active segment's, if it was left free for a checkpoint that is not installed.
    checkpoint_slot: Option<FileId>,
    /// The files that the opening did not read.
    unverified: Vec<(ListedFile, FileKind)>,
    /// The last stop was unclean, and nobody has acted on that yet.
    needs_recovery: Arc<AtomicBool>,
    /// Last, so that the lock outlives every file.
    _lock: FolderLock,
}

/// Opening and closing.
impl Log {
    pub(super) fn open(disk: Arc<dyn Disk>, sizes: Sizes, role: Role) -> Result<(Log, Opened), Error> {
        let folder = Folder::new(disk);
        let mut lock = folder.lock()?;
        // A folder that is refused must not gain a lock file. What counts is read under the lock.
        Manifest::find(&folder)?;
        folder.lock_across_hosts(&mut lock, true)?;
        let found = Manifest::find(&folder)?;
        let is_new = found.is_none();
        let files = Lease::new(folder.clone(), found.map_or_else(|| Manifest::create(&folder), Ok)?);
        let active = files.manifest().active;
        let file = folder.open(&active.id.name(FileKind::Segment), true)?;
        // If the last user died just after a failed sync, the cache holds a frame that the disk does not.
        file.evict(active.bytes);
        let Loaded { state, active_bytes, closed, torn, unverified, .. } =
            load(&files, Mode::Open { verify_bytes: sizes.segment_bytes / 8, role })?;
        let was_replica = role == Role::Single && !state.position().is_empty();
        if was_replica && folder.list()?.iter().any(|name| name == RAFT_FOLDER) {
            return Err(Error::invalid(format!(
                "{} belongs to a node of a cluster: start it with --node and --peers, or if the cluster is gone \
                 for good, run `leveret cluster detach` on it",
                folder.root().display()
            )));
        }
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
            files.manifest().delete_unlisted(&folder)?;
            folder.discard(RESERVE);
        }
        let clean = is_new || closed;
        let segment = Appender::new(file, files.seed(active.id), active_bytes);
        let mut log = Log {
            role,
            state,
            writer: Writer::new(segment, active_bytes == active.bytes),
            files: Files::new(files),
            space: Space::new(folder, sizes),
            checkpoint_slot: None,
            unverified,
            needs_recovery: Arc::new(AtomicBool::new(!clean)),
            _lock: lock,
        };
        if was_replica {
            // A backup of a cluster, which goes its own way from here on.
            log.apply(&mut Application::new(Batch {
                ops: vec![Op::Position(Vec::new())],
                shares: Vec::new(),
            }));
        }
        let opened = log.contents();
        Ok((log, opened))
    }

    /// All that is durable. The buffer must hold no message.
    pub(super) fn contents(&mut self) -> Opened {
        let NextIds { next_id, next_seq } = self.state.next_ids();
        let (clean, position) = (!self.needs_recovery.load(Relaxed), self.state.position().to_vec());
        let contents = Recovered::new(self.snapshot(), Arc::clone(&self.needs_recovery));
        Opened { clean, next_id, next_seq, position, contents }
    }

    /// Makes a new store carry on from another: it uses no id below `next_ids`, and its first stop counts
    /// as `clean` or not.
    pub(super) fn continue_from(&mut self, next_ids: NextIds, clean: bool) {
        self.state.note_ids(next_ids);
        self.writer.begin_frame();
        self.needs_recovery.store(!clean, Relaxed);
    }

    /// Succeeds if all that was applied is on disk. No job may be running.
    pub(super) fn close(mut self) -> Result<(), Error> {
        self.delete_now();
        self.space.release_all();
        self.retry_write();
        self.flush();
        // Writing may have taken the reserve again.
        self.space.release_all();
        if let Some(fault) = self.fault() {
            return Err(fault.error().clone());
        }
        // With the length in the manifest, a segment that is cut short later is known for damage.
        let mut outcome = Ok(());
        if self.manifest().active != self.active() {
            outcome = self.files.install(self.manifest().clone(), self.active());
        }
        // That a replica has closed says nothing of how its cluster's engine stopped.
        if !self.needs_recovery.load(Relaxed) && self.state.position().is_empty() {
            outcome = outcome.and_then(|()| self.writer.write_closing_frame(self.state.next_ids()));
        }
        match outcome {
            Err(Failure::Fatal(error)) => return Err(error),
            Err(failure) => {
                tracing::warn!("all is synced, but not marked as closed: {}", Error::from(failure))
            }
            Ok(()) => {}
        }
        // What is left is deleted at the next start.
        let _ = self.manifest().delete_unlisted(self.files.current().folder());
        Ok(())
    }
}

/// Batches and reads.
impl Log {
    /// Applies `batch` to the state and the buffer. Returns false if it needs a flush and another call.
    pub(super) fn apply(&mut self, batch: &mut Application) -> bool {
        let is_done = batch.advance(&mut self.state, &mut self.writer, self.space.sizes().frame_bytes);
        if batch.is_refused() {
            let path = self.files.current().folder().root().display();
            self.stop_if_replica(Error::new(
                ErrorKind::Damaged,
                format!("{path} no longer agrees with its cluster"),
            ));
        }
        is_done
    }

    /// Plans a read of the live messages of `scope` from `first` to `last`.
    pub(super) fn plan_page(&self, (scope, first, last): (u64, u64, u64), max_bytes: usize) -> PagePlan {
        PagePlan::new((self.lease(), self.active()), self.state.index(), (scope, first, last), max_bytes)
    }

    /// Writes and syncs the buffer, and ends the shares that wait for it.
    pub(super) fn flush(&mut self) {
        self.fit_reserve();
        self.writer.flush(self.state.next_ids(), &mut self.space);
    }

    /// For when nothing has come for a while: shows that the last frame was synced, and frees buffers.
    pub(super) fn go_idle(&mut self) {
        self.flush();
        if self.writer.needs_sync_proof() {
            self.writer.begin_frame();
            self.flush();
        }
        self.writer.release_memory();
    }

    pub(super) fn release_unused_bodies(&mut self) {
        self.writer.release_unused_bodies();
    }

    /// Ends a stall, if the buffer fits on the disk by now.
    pub(super) fn retry_write(&mut self) {
        let needed = (self.buffered_bytes() as u64).next_multiple_of(SECTOR_BYTES);
        if matches!(self.fault(), Some(Fault::Stalled(_))) && self.space.measure() >= needed {
            self.write_stalled_buffer();
        }
    }

    /// Returns whether that ended the stall.
    pub(super) fn write_stalled_buffer(&mut self) -> bool {
        self.writer.write_buffer(self.state.next_ids(), &mut self.space);
        self.fault().is_none()
    }

    pub(super) fn stop(&mut self, error: Error) {
        self.writer.stop(error);
    }

    /// For a fault that a single store works around. A replica had better be replaced by a sound copy.
    pub(super) fn stop_if_replica(&mut self, error: Error) {
        if self.role == Role::Replica && self.health() != Health::Stopped {
            self.stop(error);
        }
    }
}

/// What housekeeping does to the log.
impl Log {
    pub(super) fn snapshot(&mut self) -> Snapshot {
        Snapshot { state: self.state.snapshot(), files: self.lease(), active: self.active() }
    }

    /// Seals the active segment and starts another. With `leaves_slot`, an id is left free between the two.
    pub(super) fn roll(&mut self, leaves_slot: bool) -> Result<(), Failure> {
        let first_free = self.active().id.next_number()?;
        let id = if leaves_slot { first_free.next_number()? } else { first_free };
        self.install(self.manifest().clone(), Some(id))?;
        self.checkpoint_slot = leaves_slot.then_some(first_free);
        Ok(())
    }

    /// Returns the id for a checkpoint of the state as it is now.
    pub(super) fn roll_for_checkpoint(&mut self) -> Result<FileId, Failure> {
        loop {
            match self.checkpoint_slot.filter(|_| self.active().bytes == 0) {
                Some(slot) => return Ok(slot),
                None => self.roll(true)?,
            }
        }
    }

    /// Puts `checkpoint` in force. With `next_active`, that segment is started in the same step, and the
    /// buffer is dropped, since the checkpoint says all that it does.
    pub(super) fn install_checkpoint(
        &mut self,
        checkpoint: Checkpoint,
        next_active: Option<FileId>,
    ) -> Result<(), Failure> {
        let mut next = self.manifest().clone();
        checkpoint.add_to(&mut next, |manifest, file, kind| self.state.is_dead(manifest, file, kind));
        if let Err(failure) = self.install(next, next_active) {
            if !matches!(failure, Failure::Fatal(_)) {
                self.delete_later(checkpoint.file_names());
            }
            return Err(failure);
        }
        self.checkpoint_slot = None;
        checkpoint.rebase(&mut self.state);
        Ok(())
    }

    /// Takes the files that hold nothing of use out of the manifest.
    pub(super) fn drop_dead_files(&mut self) -> Result<(), Failure> {
        let mut next = self.manifest().clone();
        next.remove_if(|manifest, file, kind| self.state.is_dead(manifest, file, kind));
        if next == *self.manifest() { Ok(()) } else { self.install(next, None) }
    }

    fn install(&mut self, mut next: Manifest, next_active: Option<FileId>) -> Result<(), Failure> {
        let active = self.active();
        let Some(id) = next_active else { return self.files.install(next, active) };
        let segment = self.files.current().create(id, FileKind::Segment)?;
        if !self.state.is_dead(&next, active.id, FileKind::Segment) {
            next.sealed.push(active);
        }
        next.active = segment.listing();
        self.files.install(next, active)?;
        self.writer.switch_to(segment);
        Ok(())
    }

    pub(super) fn note_measured(&mut self, measured: &[(u64, Extent)]) {
        self.state.note_measured(measured);
    }

    /// A job that deletes the files that are neither listed nor leased, if there are any.
    pub(super) fn take_deletions(&mut self) -> Option<Job> {
        let names = self.files.take_unused();
        (!names.is_empty()).then(|| Job::Delete(self.files.current().folder().clone(), names))
    }

    /// Deletes those files on this thread.
    pub(super) fn delete_now(&mut self) {
        for name in self.files.take_unused() {
            self.files.current().folder().discard(&name);
        }
        self.space.measure();
    }

    /// Has files deleted that no manifest has listed.
    pub(super) fn delete_later(&mut self, names: Vec<String>) {
        self.files.delete_later(names);
    }

    pub(super) fn measure_entries(&mut self) -> Result<(), Failure> {
        self.state.measure_entries(self.files.current())
    }

    /// The changes to entries are left out: most are soon undone, and many of them bring on a checkpoint.
    fn fit_reserve(&mut self) {
        self.space.fit_reserve_to(self.state.index_bytes() + self.state.entries().checkpointed_bytes());
    }

    pub(super) fn measure_space(&mut self) {
        self.space.measure();
    }

    pub(super) fn refresh_space(&mut self) {
        self.fit_reserve();
        if self.fault().is_none() {
            self.space.refresh();
        }
    }

    /// Returns whether that freed anything.
    pub(super) fn release_reserve(&mut self) -> bool {
        self.space.release_all()
    }

    /// Gives up all but the last of the reserve. Returns whether that freed anything.
    pub(super) fn release_reserve_for_frames(&mut self) -> bool {
        self.space.release_for_frames()
    }

    pub(super) fn take_unverified(&mut self) -> Vec<(ListedFile, FileKind)> {
        std::mem::take(&mut self.unverified)
    }

    pub(super) fn take_has_new_headers(&mut self) -> bool {
        self.state.take_has_new_headers()
    }
}

/// How the log stands.
impl Log {
    pub(super) fn role(&self) -> Role {
        self.role
    }

    pub(super) fn state(&self) -> &State {
        &self.state
    }

    pub(super) fn space(&self) -> &Space {
        &self.space
    }

    pub(super) fn sizes(&self) -> Sizes {
        self.space.sizes()
    }

    pub(super) fn manifest(&self) -> &Manifest {
        self.files.manifest()
    }

    pub(super) fn lease(&self) -> Lease {
        self.files.current().clone()
    }

    pub(super) fn pin(&mut self, name: String) -> Pin {
        self.files.pin(name)
    }

    /// The active segment, with the length that is synced.
    pub(super) fn active(&self) -> ListedFile {
        self.writer.segment()
    }

    /// Every segment in order, the active one last.
    pub(super) fn segments(&self) -> impl Iterator<Item = ListedFile> {
        self.manifest().sealed.iter().copied().chain([self.active()])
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

    /// The records that follow the synced part of the active segment.
    pub(super) fn buffer(&self) -> &[u8] {
        self.writer.buffer()
    }

    pub(super) fn buffered_bytes(&self) -> usize {
        self.buffer().len()
    }

    /// Whether reading a live message may take a record that is only in the buffer.
    pub(super) fn has_buffered_messages(&self) -> bool {
        let active = self.active();
        self.state
            .index()
            .extents()
            .any(|(_, it)| it.segment() == active.id && it.last_offset() >= active.bytes)
    }

    /// Whether the buffer should be flushed now, and not some time soon.
    pub(super) fn is_urgent(&self) -> bool {
        match self.role {
            Role::Single => self.writer.is_urgent() || self.buffered_bytes() >= self.sizes().frame_bytes / 8,
            Role::Replica => self.writer.is_awaited() || self.buffered_bytes() >= self.sizes().frame_bytes,
        }
    }

    /// Whether [`go_idle`](Log::go_idle) has something to write.
    pub(super) fn needs_sync_proof(&self) -> bool {
        self.writer.needs_sync_proof()
    }

    /// Whether [`take_deletions`](Log::take_deletions) has something to give.
    pub(super) fn can_delete(&self) -> bool {
        self.files.has_unused()
    }

    /// Whether some file waits to be deleted, now or when a lease ends.
    pub(super) fn has_files_to_delete(&self) -> bool {
        self.files.has_unlisted()
    }

    /// The size of the files that the manifest lists.
    pub(super) fn log_bytes(&self) -> u64 {
        self.files.inactive_bytes() + self.active().bytes
    }
}
