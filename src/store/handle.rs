//! The store as other threads see it. Submitting and reading take no lock, so a queue's turn may do both.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle, ThreadId};
use std::time::Instant;

use futures_channel::oneshot;

use super::copy::Export;
use super::disk::Disk;
use super::inbox::Sender;
use super::interface::{Batch, Health, Options, Read, Spawn, Usage};
use super::log::Log;
use super::reads::{PendingRead, closed};
use super::real_disk::real_disk;
use super::recovered::Opened;
use super::replay::StreamQuery;
use super::space::Sizes;
use super::worker::{Request, Status, Worker};
use crate::error::Error;
use crate::sync::{Counter, Receipt, lock};

const TRY_READ_ATTEMPTS: u32 = 9;

/// An open data folder. Dropping it closes it.
pub struct Store {
    pub(super) requests: Sender<Request>,
    pub(super) status: Arc<Status>,
    pub(super) disk: Arc<dyn Disk>,
    pub(super) free_limit: u64,
    pub(super) backing: Backing,
}

/// Where a handle's requests go.
pub(super) enum Backing {
    /// To the store's thread.
    Thread { handle: Mutex<Option<JoinHandle<()>>>, id: ThreadId },
    /// To a cluster, which passes them on once they are committed. `held_bytes` is their weight meanwhile.
    Front { held_bytes: Arc<Counter> },
}

/// Sends what [`Store::fence`] has submitted on its way, when dropped.
#[must_use = "dropping it at once costs the batch that follows a round of its own"]
pub struct Fence<'a>(&'a Store);

impl Store {
    /// Opens the store in `dir`, or makes one if `dir` is missing or empty.
    ///
    /// It reads the checkpoint and the log after it. Older files are checked in the background.
    pub fn open(dir: &Path, options: Options) -> Result<(Store, Opened), Error> {
        Store::open_on(real_disk(dir)?, options)
    }

    /// Like [`open`](Store::open), on any disk. Segments are sized to suit its volume.
    pub fn open_on(disk: Arc<dyn Disk>, options: Options) -> Result<(Store, Opened), Error> {
        let spawn = Arc::clone(&options.spawn);
        let (mut store, opened, worker) = Store::without_thread(disk, options, Some(Arc::clone(&spawn)))?;
        let thread = spawn("leveret-store", Box::new(move || worker.run()))
            .map_err(|cause| Error::io("cannot start the store's thread", &cause))?;
        store.requests.wake_on_send(thread.thread().clone());
        store.backing = Backing::Thread { id: thread.thread().id(), handle: Mutex::new(Some(thread)) };
        Ok((store, opened))
    }

    fn without_thread(
        disk: Arc<dyn Disk>,
        options: Options,
        spawn_helper: Option<Spawn>,
    ) -> Result<(Store, Opened, Worker), Error> {
        let sizes = Sizes::for_volume(disk.volume().ok(), options.free_disk_limit, options.meter.limit());
        let (log, opened) = Log::open(Arc::clone(&disk), sizes, options.role)?;
        let worker = Worker::new(log, options, spawn_helper, Instant::now());
        let store = Store {
            requests: worker.sender(),
            status: Arc::clone(worker.status()),
            disk,
            free_limit: sizes.free_limit,
            backing: Backing::Thread { handle: Mutex::new(None), id: thread::current().id() },
        };
        Ok((store, opened, worker))
    }

    /// Takes the contents of `batch`, and leaves it empty. Never waits.
    pub fn submit(&self, batch: &mut Batch) {
        if batch.ops.is_empty() && batch.shares.is_empty() {
            return;
        }
        let weight = batch.weight() as u64;
        match &self.backing {
            Backing::Thread { .. } => self.status.backlog_bytes.add(weight),
            Backing::Front { held_bytes } => held_bytes.add(weight),
        };
        self.requests.send(Request::Write { batch: std::mem::take(batch), weight });
    }

    /// Whether this handle submits to a cluster.
    #[inline]
    pub fn is_front(&self) -> bool {
        matches!(self.backing, Backing::Front { .. })
    }

    /// In a cluster, has `receipt` wait until a majority has shown that this node still leads. Otherwise a deposed
    /// leader would confirm what writes nothing, such as a message that its stale bindings route nowhere.
    #[inline]
    pub fn fence(&self, receipt: &Receipt) -> Option<Fence<'_>> {
        self.is_front().then(|| {
            let batch = Batch { ops: Vec::new(), shares: vec![receipt.share()] };
            self.requests.send_quietly(Request::Write { batch, weight: 0 });
            Fence(self)
        })
    }

    /// Begins a copy that holds all that was submitted before.
    pub async fn export(&self) -> Result<Export, Error> {
        self.look(Export::new).await
    }

    /// Has `look` called once all that was submitted before is synced.
    pub(super) async fn look<T: Send + 'static>(&self, look: fn(&mut Log) -> T) -> Result<T, Error> {
        let (reply, answer) = oneshot::channel();
        self.requests.send(Request::Look(Box::new(move |log| drop(reply.send(log.map(look))))));
        answer.await.map_err(|_| closed())?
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

    /// Asks about the stream of `scope`, as of every batch submitted before. The store tries it only once.
    pub(crate) fn query_stream(&self, scope: u64, query: StreamQuery) {
        self.requests.send(Request::Stream(scope, query));
    }

    /// The memory that is taken by what is submitted and not yet written. A closed store holds nothing.
    #[inline]
    pub fn backlog_bytes(&self) -> usize {
        match &self.backing {
            _ if self.is_closed() => 0,
            Backing::Thread { .. } => self.status.backlog_bytes.get() as usize,
            Backing::Front { held_bytes } => (self.status.backlog_bytes.get() + held_bytes.get()) as usize,
        }
    }

    /// Whether the store has closed, and freed its folder.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.status.outcome.get().is_some()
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
    /// The store's own threads cannot wait for themselves: called there, this only starts the closing. Closing
    /// a front leaves the store open, and waits for nothing.
    pub fn close(&self) -> Result<(), Error> {
        self.requests.send(Request::Close);
        let Backing::Thread { handle, id } = &self.backing else { return Ok(()) };
        let current = thread::current().id();
        if current == *id || self.status.reader_threads.iter().any(|reader| reader.get() == Some(&current)) {
            return self.status.outcome.get().cloned().unwrap_or(Ok(()));
        }
        let thread = lock(handle).take();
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

impl Drop for Fence<'_> {
    fn drop(&mut self) {
        self.0.requests.wake();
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
