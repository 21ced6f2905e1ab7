//! The store as plain single-threaded code: apply a batch, flush a frame, read a page.
//!
//! 1. A batch changes the state at once, and its records join the buffer of the next frame.
//! 2. Every frame is synced before the next is written, and only then are its shares done.
//! 3. A frame that finds no room fails its shares and stays the buffer, so it can still be read.
//!    It is cut off the file and written anew later: a failed sync is never just repeated.

use std::ops::ControlFlow;
use std::sync::Arc;

use super::bodies::RecentBodies;
use super::compact::Compaction;
use super::disk::Disk;
use super::fetch::Fetcher;
use super::folder::{Failure, Folder};
use super::frame::{Appender, SECTOR_BYTES};
use super::index::{IN_LANE, Location};
use super::interface::{Batch, Health, Op, Opened, Page, Visitor};
use super::load::{Loaded, OnDamage, load};
use super::manifest::{FileKind, Manifest, RESERVE};
use super::record::{ChecksumSeed, Content, Enqueue, HEADER_BYTES, Link, MAX_OP_BYTES, Record};
use super::space::{Sizes, Space};
use super::state::State;
use crate::error::Error;
use crate::message::Message;
use crate::sync::{Share, contain};

/// Why the buffer cannot be written.
#[derive(Clone, Debug)]
pub(super) enum Fault {
    /// Until there is room.
    Stalled(Error),
    Stopped(Error),
}

pub(super) struct Log {
    pub(super) manifest: Manifest,
    pub(super) state: State,
    pub(super) active: Appender,
    pub(super) bodies: RecentBodies,
    pub(super) fetcher: Fetcher,
    pub(super) compaction: Option<Compaction>,
    pub(super) sizes: Sizes,
    pub(super) space: Space,
    pub(super) fault: Option<Fault>,
    /// The failure of housekeeping that was logged last, so that a lasting one is logged once.
    pub(super) housekeeping_failure: Option<String>,
    /// Tidying has failed, and waits for the next [`poll`](Log::poll).
    pub(super) is_housekeeping_blocked: bool,
    /// A later frame or the manifest shows that the last frame with records was synced.
    pub(super) is_sync_proven: bool,
    /// The last stop was unclean, and nobody has acted on that yet.
    pub(super) needs_recovery: bool,
    /// Someone waits for the buffer, or it holds more than removals and paging.
    urgent: bool,
    waiting: Vec<Share>,
    /// Last, so that the lock outlives every file.
    pub(super) folder: Folder,
}

impl Log {
    pub(super) fn open(disk: Arc<dyn Disk>, sizes: Sizes) -> Result<(Log, Opened), Error> {
        let mut folder = Folder::lock(disk)?;
        // A folder that is refused must not gain a lock file. What counts is read under the lock.
        Manifest::find(&folder)?;
        folder.lock_across_hosts(true)?;
        let found = Manifest::find(&folder)?;
        let new = found.is_none();
        let manifest = found.map_or_else(|| Manifest::create(&folder), Ok)?;
        let file = folder.open(&manifest.active.id.name(FileKind::Segment), true)?;
        // If the last user died just after a failed sync, the cache holds a frame that the disk does not.
        file.evict(manifest.active.bytes);
        let Loaded { state, active_bytes, closed, torn, .. } = load(&folder, &manifest, OnDamage::Fail)?;
        if let Some(gap) = torn {
            let (path, bytes) = (file.path.display(), gap.end - gap.start);
            tracing::warn!("dropping an unsynced tail of {bytes} bytes at offset {} of {path}", gap.start);
        }
        if !new {
            // Cutting off the closing frame makes the next stop unclean by default, and needs no room.
            file.truncate(active_bytes)?;
            // A killed process leaves writes and renames that can be seen but are not yet durable.
            file.sync()?;
            folder.sync_names()?;
            manifest.delete_unlisted(&folder)?;
            folder.discard(RESERVE);
        }
        let opened = Opened {
            clean: new || closed,
            next_id: state.next_ids.next_id,
            next_seq: state.next_ids.next_seq,
        };
        let log = Log {
            active: Appender::new(
                file,
                ChecksumSeed { salt: manifest.salt, file: manifest.active.id },
                active_bytes,
            ),
            is_sync_proven: active_bytes == manifest.active.bytes,
            manifest,
            state,
            bodies: RecentBodies::default(),
            fetcher: Fetcher::default(),
            compaction: None,
            sizes,
            space: Space::new(),
            fault: None,
            housekeeping_failure: None,
            is_housekeeping_blocked: false,
            needs_recovery: !opened.clean,
            urgent: false,
            waiting: Vec::new(),
            folder,
        };
        Ok((log, opened))
    }

    pub(super) fn recover(&mut self, visitor: &mut dyn Visitor) -> Result<(), Error> {
        for scope in self.state.durable_scopes() {
            let entries = self.state.entries(scope).map(|(key, value)| (key.to_vec(), value.to_vec()));
            visitor.scope(scope, entries.collect())?;
        }
        for (key, extent) in self.state.index.extents() {
            self.fetcher.fetch(
                (&self.folder, &self.active),
                (key, extent),
                extent.live,
                |stored, durable| {
                    if durable {
                        visitor.message(key.0, stored);
                    }
                    ControlFlow::Continue(())
                },
            )?;
        }
        self.needs_recovery = false;
        Ok(())
    }

    /// Empties `batch` into the state and the buffer.
    pub(super) fn apply(&mut self, batch: &mut Batch) {
        if batch.ops.iter().any(|op| op.weight() > MAX_OP_BYTES) {
            tracing::error!("the store refused a batch: a message or entry is over {MAX_OP_BYTES} bytes");
            batch.ops.clear();
            batch.shares.clear();
        }
        for op in batch.ops.drain(..) {
            if !self.apply_op(op) {
                batch.shares.clear();
            }
        }
        self.urgent |= !batch.shares.is_empty();
        self.waiting.append(&mut batch.shares);
    }

    /// Returns false if the op breaks the rules.
    fn apply_op(&mut self, op: Op) -> bool {
        match op {
            Op::Create { scope, durable } => {
                if self.state.create(scope, durable) && durable {
                    self.push_urgent(&Record::Create { scope });
                }
            }
            Op::Drop { scope } => {
                self.remove_copies(scope, 0, u64::MAX);
                if self.state.drop_scope(scope) {
                    self.push_urgent(&Record::Drop { scope });
                }
            }
            Op::Put { scope, key, value } => {
                if self.state.is_durable(scope) {
                    self.push_urgent(&Record::Put { scope, key: &key, value: &value });
                    self.state.put(scope, key, value);
                }
            }
            Op::Delete { scope, key } => {
                if let Some(key) = self.state.delete(scope, key) {
                    self.push_urgent(&Record::Delete { scope, key: &key });
                }
            }
            Op::Enqueue { scope, seq, meta, message, durable, group } => {
                let is_taken = self.enqueue((scope, seq), meta, &message, durable, group.map(u64::from));
                contain(|| drop(message));
                return is_taken;
            }
            Op::Remove { scope, first, last } => {
                // An end in the upper half of a lane means "all the rest", and names no message.
                if last & IN_LANE <= IN_LANE / 2 {
                    self.state.note_seq(last);
                }
                self.remove_copies(scope, first, last);
                if self.state.index.remove(scope, first, last) && self.state.is_durable(scope) {
                    self.active.push(&Record::Remove { scope, first, last });
                }
            }
            Op::Commit { group } => {
                self.state.note_id(group.get());
                if self.state.commit(group.get()) {
                    self.push_urgent(&Record::Commit { group: group.get() });
                }
            }
            Op::Barrier => self.urgent = true,
        }
        true
    }

    fn enqueue(
        &mut self,
        (scope, seq): (u64, u64),
        meta: u64,
        message: &Message,
        durable: bool,
        group: Option<u64>,
    ) -> bool {
        let Some(found) = self.state.scopes.get_mut(&scope) else { return true };
        let durable = durable && found.durable;
        let own = Content::of(message);
        let location = Location {
            segment: self.active.seed.file,
            offset: self.active.next_offset(),
            bytes: own.bytes(),
        };
        let Some(back) = found.advance(seq).then(|| self.state.index.add(scope, seq, location)).flatten()
        else {
            tracing::error!("the store refused message {seq} of scope {scope}: it is out of order");
            return false;
        };
        self.state.note_seq(seq);
        if let Some(group) = group {
            self.state.note_id(group);
            if durable {
                self.state.join(group, scope, seq);
            }
        }
        let content = (self.bodies.find_or_note(message, location.offset))
            .map_or(own, |offset| Content::Shared { offset, bytes: location.bytes });
        let link = Link { seq, back };
        self.active.push(&Record::Enqueue(Enqueue { scope, link, meta, durable, group, content }));
        self.urgent |= durable;
        true
    }

    fn push_urgent(&mut self, record: &Record<'_>) {
        self.active.push(record);
        self.urgent = true;
    }

    fn remove_copies(&mut self, scope: u64, first: u64, last: u64) {
        if let Some(compaction) = &mut self.compaction {
            compaction.copies.remove(scope, first, last);
        }
    }

    pub(super) fn read(
        &mut self,
        scope: u64,
        first: u64,
        last: u64,
        max_bytes: usize,
    ) -> Result<Page, Error> {
        let mut page = Page::default();
        let mut bytes: usize = 0;
        let mut from = Some(first);
        while let Some((start, extent, seq)) = from.and_then(|from| self.state.index.find(scope, from, last))
        {
            if bytes >= max_bytes.max(1) {
                page.next = Some(seq);
                break;
            }
            let wanted = extent.live_within(start, seq, last);
            self.fetcher.fetch(
                (&self.folder, &self.active),
                ((scope, start), &extent),
                wanted,
                |stored, _| {
                    bytes += stored.message.weight();
                    from = stored.seq.checked_add(1);
                    page.entries.push(stored);
                    if bytes < max_bytes { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
                },
            )?;
        }
        Ok(page)
    }

    pub(super) fn buffered_bytes(&self) -> usize {
        self.active.buffer().len()
    }

    /// Whether the buffer should be flushed now, and not some time soon.
    pub(super) fn is_urgent(&self) -> bool {
        self.urgent || self.compaction.is_some() || self.buffered_bytes() >= self.sizes.frame_bytes / 8
    }

    /// Writes and syncs the buffer, and settles the shares that wait for it.
    pub(super) fn flush(&mut self) {
        self.urgent = false;
        let writes = self.buffered_bytes() > 0 && self.fault.is_none();
        if writes {
            self.write_buffer(false);
        }
        if self.fault.is_none() {
            self.waiting.drain(..).for_each(Share::done);
        }
        self.waiting.clear();
        if writes && self.fault.is_none() {
            self.space.refresh(&self.folder, &self.sizes);
        }
    }

    pub(super) fn write_buffer(&mut self, closed: bool) {
        let mut outcome = self.write_frame(closed);
        let is_worth_retrying = match outcome {
            Err(Failure::Full(_)) => self.space.release(&self.folder, self.sizes.last_reserve_bytes()),
            Err(Failure::Transient(_)) => true,
            _ => false,
        };
        if is_worth_retrying {
            outcome = self.write_frame(closed);
        }
        match outcome {
            Ok(()) => {
                self.is_sync_proven = self.buffered_bytes() == HEADER_BYTES;
                self.active.advance();
                self.active.shrink_to(2 * self.sizes.frame_bytes);
                self.fault = None;
            }
            Err(Failure::Full(error) | Failure::Transient(error)) => {
                if self.fault.is_none() {
                    tracing::warn!("the store confirms nothing until it can write again: {error}");
                }
                self.fault = Some(Fault::Stalled(error));
            }
            Err(Failure::Fatal(error)) => self.stop(error),
        }
    }

    fn write_frame(&mut self, closed: bool) -> Result<(), Failure> {
        let outcome = self.active.write(self.state.next_ids, closed).and_then(|()| self.active.file.sync());
        if let Err(failure) = &outcome {
            // After a failed sync the system may show bytes that it will never write.
            let cut = self.active.file.truncate(self.active.written);
            if !matches!(failure, Failure::Fatal(_)) {
                cut.map_err(|failure| Failure::Fatal(failure.into()))?;
            }
        }
        outcome
    }

    pub(super) fn stop(&mut self, error: Error) {
        tracing::error!("the store has stopped, and confirms nothing more: {error}");
        self.fault = Some(Fault::Stopped(error));
        self.compaction = None;
    }

    /// Looks whether there is room again, and if so catches up.
    pub(super) fn poll(&mut self) {
        self.is_housekeeping_blocked = false;
        if matches!(self.fault, Some(Fault::Stalled(_))) {
            self.space.measure(&self.folder);
            if self.space.free_bytes >= (self.buffered_bytes() as u64).next_multiple_of(SECTOR_BYTES) {
                self.write_buffer(false);
            }
            self.recover_from_full_disk();
        }
        if self.fault.is_none() {
            self.space.refresh(&self.folder, &self.sizes);
        }
    }

    /// For when nothing has come for a while: shows that the last frame was synced, and frees buffers.
    pub(super) fn go_idle(&mut self) {
        self.flush();
        if !self.is_sync_proven && self.fault.is_none() {
            self.active.begin();
            self.flush();
        }
        self.bodies = RecentBodies::default();
        self.fetcher = Fetcher::default();
        self.active.shrink_to(0);
    }

    /// Returns whether all that was applied is on disk.
    pub(super) fn close(mut self) -> Result<(), Error> {
        self.abandon_compaction();
        self.space.release(&self.folder, 0);
        if self.fault.is_some() {
            self.poll();
        }
        self.flush();
        // Writing may have taken it again.
        self.space.release(&self.folder, 0);
        if let Some(Fault::Stalled(error) | Fault::Stopped(error)) = self.fault.take() {
            return Err(error);
        }
        // With the length in the manifest, a segment that is cut short later is known for damage.
        let mut outcome = Ok(());
        if self.manifest.active.bytes != self.active.written {
            self.manifest.active.bytes = self.active.written;
            outcome = self.manifest.install(&self.folder);
        }
        if !self.needs_recovery {
            outcome = outcome.and_then(|()| self.write_frame(true));
        }
        match outcome {
            Err(Failure::Fatal(error)) => return Err(error),
            Err(Failure::Full(error) | Failure::Transient(error)) => {
                tracing::warn!("all is synced, but not marked as closed: {error}")
            }
            Ok(()) => {}
        }
        Ok(())
    }

    pub(super) fn health(&self) -> Health {
        match self.fault {
            Some(Fault::Stopped(_)) => Health::Stopped,
            None if !self.space.low => Health::Good,
            _ => Health::LowOnSpace,
        }
    }

    pub(super) fn log_bytes(&self) -> u64 {
        let sealed: u64 =
            self.manifest.sealed.iter().chain(&self.manifest.checkpoint).map(|file| file.bytes).sum();
        sealed + self.active.written
    }
}
