//! The store's thread: takes what has arrived, flushes it as one frame, and does_housekeeping in between.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;
use crossbeam_utils::atomic::AtomicCell;

use super::interface::{Batch, Health};
use super::log::Log;
use super::reads::{PendingRead, Retries};
use crate::error::{Error, ErrorKind};
use crate::sync::lock;

/// How long removals and paged messages may wait for a frame that somebody needs.
const LINGER: Duration = Duration::from_millis(50);
/// The quiet after which the store counts as idle, and how often one that is low looks for room.
const QUIET: Duration = Duration::from_millis(250);
/// The most requests that are taken before the buffer is looked at.
const MAX_REQUESTS: usize = 1 << 14;
const SPARE_BATCHES: usize = 64;
/// A batch with room for more ops than this is freed and not recycled.
const SPARE_OPS: usize = 256;

pub(super) enum Request {
    /// With its weight.
    Write(Batch, usize),
    Read(PendingRead),
    Close,
}

/// What the handle and the thread both see.
pub(super) struct Shared {
    /// `None` once closed. Only recovery ever competes with the thread for it.
    log: Mutex<Option<Log>>,
    pub(super) spares: ArrayQueue<Batch>,
    pub(super) backlog_bytes: AtomicUsize,
    pub(super) log_bytes: AtomicU64,
    pub(super) health: AtomicCell<Health>,
    /// Set when the folder is free again.
    pub(super) outcome: OnceLock<Result<(), Error>>,
}

impl Shared {
    pub(super) fn new(log: Log) -> Shared {
        Shared {
            spares: ArrayQueue::new(SPARE_BATCHES),
            backlog_bytes: AtomicUsize::new(0),
            log_bytes: AtomicU64::new(log.log_bytes()),
            health: AtomicCell::new(log.health()),
            outcome: OnceLock::new(),
            log: Mutex::new(Some(log)),
        }
    }

    /// A visitor that panicked has changed nothing, so poison means nothing here.
    pub(super) fn log(&self) -> MutexGuard<'_, Option<Log>> {
        lock(&self.log)
    }
}

pub(super) struct Worker {
    shared: Arc<Shared>,
    on_health: Box<dyn Fn(Health) + Send + Sync>,
    /// As last told to `on_health`.
    told: Health,
    /// The weight of the batches in the buffer.
    buffered_weight: usize,
    retries: Retries,
    flush_at: Option<Instant>,
    idle_at: Option<Instant>,
    poll_at: Option<Instant>,
    /// There may be housekeeping to do.
    pub(super) has_housekeeping: bool,
}

impl Worker {
    pub(super) fn new(
        shared: Arc<Shared>,
        on_health: Box<dyn Fn(Health) + Send + Sync>,
        now: Instant,
    ) -> Worker {
        Worker {
            shared,
            on_health,
            told: Health::Good,
            buffered_weight: 0,
            retries: Retries::default(),
            flush_at: None,
            idle_at: Some(now + QUIET),
            poll_at: Some(now),
            has_housekeeping: false,
        }
    }

    pub(super) fn run(mut self, inbox: Receiver<Request>) {
        let served = catch_unwind(AssertUnwindSafe(|| {
            while self.pass(&inbox) {}
            let log = self.shared.log().take();
            log.map_or(Ok(()), Log::close)
        }));
        let panicked = served.is_err();
        drop(self.shared.log().take());
        self.shared.backlog_bytes.fetch_sub(self.buffered_weight, Relaxed);
        self.shared.outcome.get_or_init(|| {
            served.unwrap_or_else(|_| Err(Error::new(ErrorKind::Internal, "the store stopped after a panic")))
        });
        drop((inbox, std::mem::take(&mut self.retries)));
        if panicked {
            self.tell(Health::Stopped);
        }
    }

    /// Waits for work and does it. Returns false when it is time to close.
    fn pass(&mut self, inbox: &Receiver<Request>) -> bool {
        let first = match [self.flush_at, self.idle_at, self.poll_at, self.retries.next_at()]
            .into_iter()
            .flatten()
            .min()
        {
            _ if self.has_housekeeping => inbox.try_recv().ok(),
            Some(deadline) => inbox.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok(),
            None => Some(inbox.recv().unwrap_or(Request::Close)),
        };
        self.serve(first, inbox, Instant::now())
    }

    /// Takes `first` and what follows it, and does what is due. Returns false when it is time to close.
    pub(super) fn serve(&mut self, first: Option<Request>, inbox: &Receiver<Request>, now: Instant) -> bool {
        let shared = Arc::clone(&self.shared);
        let mut guard = shared.log();
        let Some(log) = guard.as_mut() else { return false };
        if let Some(first) = first {
            self.idle_at = Some(now + QUIET);
            if !self.take(log, [first].into_iter().chain(inbox.try_iter()), now) {
                return false;
            }
        }
        if let Some(read) = self.retries.pop_due(now) {
            self.read(log, read, now);
        }
        self.work(log, now);
        let health = log.health();
        drop(guard);
        self.tell(health);
        true
    }

    /// Takes requests until a frame's worth is written or read. Returns false at a close.
    fn take(&mut self, log: &mut Log, requests: impl Iterator<Item = Request>, now: Instant) -> bool {
        let (drafted, mut read_bytes) = (log.buffered_bytes(), 0);
        for request in requests.take(MAX_REQUESTS) {
            match request {
                Request::Write(mut batch, bytes) => {
                    log.apply(&mut batch);
                    self.buffered_weight += bytes;
                    if batch.ops.capacity() <= SPARE_OPS {
                        let _ = self.shared.spares.push(batch);
                    }
                }
                Request::Read(read) => read_bytes += self.read(log, read, now),
                Request::Close => return false,
            }
            if log.buffered_bytes() - drafted + read_bytes >= log.sizes.frame_bytes {
                break;
            }
        }
        true
    }

    /// Returns the weight of what was read.
    fn read(&mut self, log: &mut Log, read: PendingRead, now: Instant) -> usize {
        let request = read.request();
        let page = log.read(request.scope, request.first, request.last, request.max_bytes);
        let bytes = page.iter().flat_map(|page| &page.entries).map(|stored| stored.message.weight()).sum();
        if let Some(failed) = read.answer(page) {
            self.retries.push(failed, now);
        }
        bytes
    }

    fn work(&mut self, log: &mut Log, now: Instant) {
        let due = |deadline: &mut Option<Instant>| deadline.take_if(|at| *at <= now).is_some();
        if due(&mut self.poll_at) {
            log.poll();
        }
        if due(&mut self.flush_at) || log.is_urgent() {
            log.flush();
        }
        if due(&mut self.idle_at) {
            log.go_idle();
        }
        if !log.is_sync_proven && log.fault.is_none() {
            self.idle_at.get_or_insert(now + QUIET);
        }
        if log.buffered_bytes() == 0 {
            self.shared.backlog_bytes.fetch_sub(std::mem::take(&mut self.buffered_weight), Relaxed);
            self.flush_at = None;
        } else if log.fault.is_none() {
            self.flush_at.get_or_insert(now + LINGER);
        }
        self.has_housekeeping = log.housekeep(self.idle_at.is_none());
        if log.health() == Health::LowOnSpace || log.is_housekeeping_blocked && log.fault.is_none() {
            self.poll_at.get_or_insert(now + QUIET);
        }
        self.shared.log_bytes.store(log.log_bytes(), Relaxed);
    }

    fn tell(&mut self, health: Health) {
        if health != self.told || health != self.shared.health.load() {
            self.told = health;
            self.shared.health.store(health);
            (self.on_health)(health);
        }
    }
}
