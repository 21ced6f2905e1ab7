//! The store as other threads see it. Submitting and reading take no lock, so a queue's turn may do both.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle, ThreadId};
use std::time::Instant;

use super::disk::{Disk, RealDisk};
use super::inbox::Sender;
use super::interface::{Batch, Health, Options, Read, Spawn, Usage};
use super::log::Log;
use super::reads::PendingRead;
use super::recovered::Opened;
use super::space::Sizes;
use super::worker::{Request, Status, Worker};
use crate::error::Error;
use crate::sync::lock;

const TRY_READ_ATTEMPTS: u32 = 9;

/// An open data folder. Dropping it closes it.
pub struct Store {
    requests: Sender<Request>,
    status: Arc<Status>,
    disk: Arc<dyn Disk>,
    free_limit: u64,
    thread: Mutex<Option<JoinHandle<()>>>,
    thread_id: ThreadId,
}

impl Store {
    /// Opens the store in `dir`, or makes one if `dir` is missing or empty.
    ///
    /// It reads the checkpoint and the log after it. Older files are checked in the background.
    pub fn open(dir: &Path, options: Options) -> Result<(Store, Opened), Error> {
        let disk = RealDisk::made_if_missing(dir)
            .map_err(|cause| Error::io(format_args!("cannot create the folder {}", dir.display()), &cause))?;
        Store::open_on(Arc::new(disk), options)
    }

    /// Like [`open`](Store::open), on any disk. Segments are sized to suit its volume.
    pub fn open_on(disk: Arc<dyn Disk>, options: Options) -> Result<(Store, Opened), Error> {
        let spawn = Arc::clone(&options.spawn);
        let (mut store, opened, worker) = Store::without_thread(disk, options, Some(Arc::clone(&spawn)))?;
        let thread = spawn("leveret-store", Box::new(move || worker.run()))
            .map_err(|cause| Error::io("cannot start the store's thread", &cause))?;
        store.requests.wake_on_send(thread.thread().clone());
        store.thread_id = thread.thread().id();
        store.thread = Mutex::new(Some(thread));
        Ok((store, opened))
    }

    fn without_thread(
        disk: Arc<dyn Disk>,
        options: Options,
        spawn_helper: Option<Spawn>,
    ) -> Result<(Store, Opened, Worker), Error> {
        let sizes = Sizes::for_volume(disk.volume().ok(), options.free_disk_limit, options.meter.limit());
        let (log, opened) = Log::open(Arc::clone(&disk), sizes)?;
        let worker = Worker::new(log, options, spawn_helper, Instant::now());
        let store = Store {
            requests: worker.sender(),
            status: Arc::clone(worker.status()),
            disk,
            free_limit: sizes.free_limit,
            thread: Mutex::new(None),
            thread_id: thread::current().id(),
        };
        Ok((store, opened, worker))
    }

    /// Takes the contents of `batch`, and leaves it empty. Never waits.
    pub fn submit(&self, batch: &mut Batch) {
        if batch.ops.is_empty() && batch.shares.is_empty() {
            return;
        }
        let weight = batch.weight() as u64;
        self.status.backlog_bytes.add(weight);
        self.requests.send(Request::Write { batch: std::mem::take(batch), weight });
    }

    /// Asks for a page of messages, as of every batch submitted before. If a system call fails, the store
    /// tries again for as long as it is open, so the only errors are damage and a close.
    pub fn read(&self, read: Read) {
        self.requests.send(Request::Read(PendingRead::new(read, u32::MAX)));
    }

    /// Like [`read`](Store::read), for a caller who cannot wait: it gives up after about half a second.
    pub fn try_read(&self, read: Read) {
        self.requests.send(Request::Read(PendingRead::new(read, TRY_READ_ATTEMPTS)));
    }

    /// The memory that is taken by what is submitted and not yet written. A closed store holds nothing.
    #[inline]
    pub fn backlog_bytes(&self) -> usize {
        if self.status.outcome.get().is_some() { 0 } else { self.status.backlog_bytes.get() as usize }
    }

    /// How much room the store takes and has. Asks the file system.
    pub fn usage(&self) -> Usage {
        Usage {
            log_bytes: self.status.log_bytes.get(),
            free_bytes: self.disk.volume().map_or(0, |volume| volume.free_bytes),
            free_limit: self.free_limit,
        }
    }

    /// Whether the store can take more.
    pub fn health(&self) -> Health {
        self.status.health.load()
    }

    /// Why the store has [stopped](Health::Stopped). [`ErrorKind::Damaged`](crate::ErrorKind::Damaged) names a
    /// file and an offset, and means that this copy of the data has to be replaced or salvaged.
    pub fn fault(&self) -> Option<&Error> {
        self.status.fault.get()
    }

    /// Syncs all that was submitted, marks a clean stop and frees the folder. Later batches fail.
    ///
    /// The store's own threads cannot wait for themselves: called there, this only starts the closing.
    pub fn close(&self) -> Result<(), Error> {
        self.requests.send(Request::Close);
        let current = thread::current().id();
        if current == self.thread_id || self.status.reader_thread.get() == Some(&current) {
            return self.status.outcome.get().cloned().unwrap_or(Ok(()));
        }
        let thread = lock(&self.thread).take();
        if let Some(thread) = thread {
            let _ = thread.join();
        }
        self.status.outcome.wait().clone()
    }
}

#[cfg(feature = "internals")]
impl Store {
    /// A store with no thread: the calling one does the work, through the [`Stepper`](super::Stepper).
    pub fn stepped(disk: Arc<dyn Disk>, options: Options) -> Result<(Store, Opened, super::Stepper), Error> {
        let (store, opened, worker) = Store::without_thread(disk, options, None)?;
        Ok((store, opened, super::Stepper::new(worker)))
    }
}

#[cfg(leveret_loom)]
impl Store {
    /// A store with no thread, and the way for a model to take each batch instead of it.
    pub fn unattended() -> Result<(Store, impl FnMut() -> Option<Batch> + Send), Error> {
        let disk = Arc::new(super::FakeDisk::new(0, 1 << 14));
        let (mut store, ..) = Store::without_thread(disk, Options::default(), None)?;
        let mut inbox = super::inbox::Inbox::new();
        store.requests = inbox.sender();
        let next_batch = move || match inbox.try_next() {
            Some(Request::Write { batch, .. }) => Some(batch),
            _ => None,
        };
        Ok((store, next_batch))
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
