//! The store as other threads see it.

use std::fmt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle, ThreadId};
use std::time::Instant;

use super::disk::{Disk, RealDisk};
use super::interface::{Batch, Health, Op, Opened, Options, Read, Usage, Visitor};
use super::log::Log;
use super::reads::{PendingRead, closed};
use super::space::Sizes;
use super::worker::{Request, Shared, Worker};
use crate::error::Error;

const TRY_READ_ATTEMPTS: u32 = 9;

/// An open data folder. Dropping it closes it.
pub struct Store {
    inbox: Sender<Request>,
    shared: Arc<Shared>,
    disk: Arc<dyn Disk>,
    free_limit: u64,
    thread: Mutex<Option<JoinHandle<()>>>,
    thread_id: ThreadId,
}

impl Store {
    /// Opens the store in `dir`, or makes one if `dir` is missing or empty. Checks every file.
    pub fn open(dir: &Path, options: Options) -> Result<(Store, Opened), Error> {
        let disk = RealDisk::made_if_missing(dir)
            .map_err(|cause| Error::io(format_args!("cannot create the folder {}", dir.display()), &cause))?;
        Store::open_on(Arc::new(disk), options)
    }

    /// Like [`open`](Store::open), on any disk. Segments are sized to suit its volume.
    pub fn open_on(disk: Arc<dyn Disk>, options: Options) -> Result<(Store, Opened), Error> {
        let (log, opened) = open_log(&disk, &options)?;
        let free_limit = log.sizes.free_limit;
        let shared = Arc::new(Shared::new(log));
        let worker = Worker::new(Arc::clone(&shared), options.on_health, Instant::now());
        let (inbox, requests) = mpsc::channel();
        let thread = (options.spawn)("leveret-store", Box::new(move || worker.run(requests)))
            .map_err(|cause| Error::io("cannot start the store's thread", &cause))?;
        let thread_id = thread.thread().id();
        let thread = Mutex::new(Some(thread));
        Ok((Store { inbox, shared, disk, free_limit, thread, thread_id }, opened))
    }

    /// Shows `visitor` all that is durable, on the calling thread. The visitor may submit and read, but
    /// nothing is written or answered until this returns.
    pub fn recover(&self, visitor: &mut dyn Visitor) -> Result<(), Error> {
        self.shared.log().as_mut().ok_or_else(closed)?.recover(visitor)
    }

    /// Takes the contents of `batch`, and leaves it empty. Never waits for the disk.
    pub fn submit(&self, batch: &mut Batch) {
        if batch.ops.is_empty() && batch.shares.is_empty() {
            return;
        }
        let bytes: usize = batch.ops.iter().map(Op::weight).sum();
        let full = std::mem::replace(batch, self.shared.spares.pop().unwrap_or_default());
        self.shared.backlog_bytes.fetch_add(bytes, Relaxed);
        if self.inbox.send(Request::Write(full, bytes)).is_err() {
            self.shared.backlog_bytes.fetch_sub(bytes, Relaxed);
        }
    }

    /// Asks for a page of messages, as of every batch submitted before. If a system call fails, the store
    /// tries again for as long as it is open, so the only errors are damage and a close.
    pub fn read(&self, read: Read) {
        let _ = self.inbox.send(Request::Read(PendingRead::new(read, u32::MAX)));
    }

    /// Like [`read`](Store::read), for a caller who cannot wait: it gives up after about half a second.
    pub fn try_read(&self, read: Read) {
        let _ = self.inbox.send(Request::Read(PendingRead::new(read, TRY_READ_ATTEMPTS)));
    }

    /// The weight of what is submitted and not yet written.
    pub fn backlog_bytes(&self) -> usize {
        self.shared.backlog_bytes.load(Relaxed)
    }

    /// How much room the store takes and has. Asks the file system.
    pub fn usage(&self) -> Usage {
        Usage {
            log_bytes: self.shared.log_bytes.load(Relaxed),
            free_bytes: self.disk.volume().map_or(0, |volume| volume.free_bytes),
            free_limit: self.free_limit,
        }
    }

    /// Whether the store can take more.
    pub fn health(&self) -> Health {
        self.shared.health.load()
    }

    /// Syncs all that was submitted, next_ids a clean stop and frees the folder. Later batches fail.
    ///
    /// The store's own thread cannot wait for itself: called there, this only starts the closing.
    pub fn close(&self) -> Result<(), Error> {
        let _ = self.inbox.send(Request::Close);
        if thread::current().id() == self.thread_id {
            return self.shared.outcome.get().cloned().unwrap_or(Ok(()));
        }
        let thread = self.thread.lock().ok().and_then(|mut thread| thread.take());
        if let Some(thread) = thread {
            let _ = thread.join();
        }
        self.shared.outcome.wait().clone()
    }
}

fn open_log(disk: &Arc<dyn Disk>, options: &Options) -> Result<(Log, Opened), Error> {
    let sizes = Sizes::for_volume(disk.volume().ok(), options.free_disk_limit);
    let (mut log, opened) = Log::open(Arc::clone(disk), sizes)?;
    // The first publisher may come before the thread's first look.
    log.space.measure(&log.folder);
    log.space.low = log.space.free_bytes < sizes.free_limit;
    Ok((log, opened))
}

#[cfg(feature = "internals")]
impl Store {
    /// A store with no thread: the calling one does the work, through the [`Stepper`](super::Stepper).
    pub fn stepped(disk: Arc<dyn Disk>, options: Options) -> Result<(Store, Opened, super::Stepper), Error> {
        let (log, opened) = open_log(&disk, &options)?;
        let free_limit = log.sizes.free_limit;
        let shared = Arc::new(Shared::new(log));
        let (inbox, requests) = mpsc::channel();
        let stepper = super::Stepper::new(&shared, options.on_health, requests);
        let (thread, thread_id) = (Mutex::new(None), thread::current().id());
        Ok((Store { inbox, shared, disk, free_limit, thread, thread_id }, opened, stepper))
    }
}

#[cfg(leveret_loom)]
impl Store {
    /// A store with no thread, and the way for a model to take each batch in its place.
    pub fn unattended() -> Result<(Store, impl FnMut() -> Option<Batch> + Send), Error> {
        let disk = Arc::new(super::FakeDisk::new(0, 1 << 14));
        let (log, _) = Log::open(Arc::clone(&disk), Sizes::for_volume(disk.volume().ok(), None))?;
        let (inbox, requests) = mpsc::channel();
        let next_batch = move || match requests.try_recv() {
            Ok(Request::Write(batch, _)) => Some(batch),
            _ => None,
        };
        let (shared, thread_id) = (Arc::new(Shared::new(log)), thread::current().id());
        Ok((Store { inbox, shared, disk, free_limit: 0, thread: Mutex::new(None), thread_id }, next_batch))
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // The failure was logged when it happened.
        let _ = self.close();
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").field("path", &self.disk.path()).field("health", &self.health()).finish()
    }
}
