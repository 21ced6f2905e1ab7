//! The store's thread: applies what has arrived, flushes it as one frame, and does housekeeping in between.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_utils::atomic::AtomicCell;

use super::inbox::Inbox;
use super::interface::{Batch, Health};
use super::log::Log;
use super::reads::{PendingRead, Retries};
use crate::error::{Error, ErrorKind};
use crate::sync::Counter;

/// How long removals and paged messages may wait for a frame that somebody needs.
const LINGER: Duration = Duration::from_millis(50);
/// The quiet after which the store counts as idle, and how often one that is low looks for room.
const QUIET: Duration = Duration::from_millis(250);
/// The most requests that are taken between two looks at the buffer.
const MAX_REQUESTS: usize = 1 << 14;

pub(super) enum Request {
    Write { batch: Batch, weight: u64 },
    Read(PendingRead),
    Close,
}

/// What the thread publishes for the handle.
pub(super) struct Status {
    /// The weight of the batches that are submitted and not yet written. The handle adds to it.
    pub(super) backlog_bytes: Counter,
    pub(super) log_bytes: Counter,
    pub(super) health: AtomicCell<Health>,
    /// Set when the folder is free again.
    pub(super) outcome: OnceLock<Result<(), Error>>,
}

/// The times at which the thread has to wake by itself.
struct Deadlines {
    flush: Option<Instant>,
    idle: Option<Instant>,
    poll: Option<Instant>,
}

/// Drives a [`Log`] by requests and by the clock.
pub(super) struct Worker {
    log: Log,
    inbox: Inbox<Request>,
    status: Arc<Status>,
    on_health: Box<dyn Fn(Health) + Send + Sync>,
    /// What `on_health` was last told.
    reported_health: Health,
    /// The weight of the batches in the log's buffer.
    buffered_weight: u64,
    retries: Retries,
    deadlines: Deadlines,
    has_housekeeping: bool,
}

impl Worker {
    pub(super) fn new(
        log: Log,
        inbox: Inbox<Request>,
        on_health: Box<dyn Fn(Health) + Send + Sync>,
        now: Instant,
    ) -> Worker {
        let status = Arc::new(Status {
            backlog_bytes: Counter::default(),
            log_bytes: Counter::new(log.log_bytes()),
            health: AtomicCell::new(log.health()),
            outcome: OnceLock::new(),
        });
        Worker {
            log,
            inbox,
            status,
            on_health,
            reported_health: Health::Good,
            buffered_weight: 0,
            retries: Retries::default(),
            deadlines: Deadlines { flush: None, idle: Some(now + QUIET), poll: Some(now) },
            has_housekeeping: false,
        }
    }

    pub(super) fn status(&self) -> &Arc<Status> {
        &self.status
    }

    /// Serves requests until the store is closed.
    pub(super) fn run(mut self) {
        let served = catch_unwind(AssertUnwindSafe(|| while self.wait_and_serve() {}));
        let Worker { log, inbox, status, on_health, buffered_weight, retries, .. } = self;
        let closed = catch_unwind(AssertUnwindSafe(|| served.map(|()| log.close()))).flatten();
        let has_panicked = closed.is_err();
        status.backlog_bytes.sub(buffered_weight);
        status.outcome.get_or_init(|| {
            closed.unwrap_or_else(|_| Err(Error::new(ErrorKind::Internal, "the store stopped after a panic")))
        });
        drop((inbox, retries));
        if has_panicked {
            status.health.store(Health::Stopped);
            on_health(Health::Stopped);
        }
    }

    /// Returns false when it is time to close.
    fn wait_and_serve(&mut self) -> bool {
        let Deadlines { flush, idle, poll } = self.deadlines;
        let first = if self.has_housekeeping {
            self.inbox.try_next()
        } else {
            self.inbox.next_before([flush, idle, poll, self.retries.next_at()].into_iter().flatten().min())
        };
        self.serve(first, Instant::now())
    }

    /// Makes one pass without waiting. Returns whether there may be more to do, or `None` at a close.
    #[cfg(feature = "internals")]
    pub(super) fn step(&mut self, now: Instant) -> Option<bool> {
        let first = self.inbox.try_next();
        let had_request = first.is_some();
        self.serve(first, now).then_some(had_request || self.has_housekeeping)
    }

    /// Takes `first` and the requests behind it, and does what is due. Returns false at a close.
    fn serve(&mut self, first: Option<Request>, now: Instant) -> bool {
        if first.is_some() {
            self.deadlines.idle = Some(now + QUIET);
            if !self.take_requests(first, now) {
                return false;
            }
        }
        if let Some(read) = self.retries.pop_due(now) {
            self.read(read, now);
        }
        self.do_what_is_due(now);
        let health = self.log.health();
        self.status.health.store(health);
        if std::mem::replace(&mut self.reported_health, health) != health {
            (self.on_health)(health);
        }
        true
    }

    /// Takes requests until a frame's worth is buffered or read. Returns false at a close.
    fn take_requests(&mut self, mut first: Option<Request>, now: Instant) -> bool {
        let (buffered_before, mut read_bytes) = (self.log.buffered_bytes(), 0);
        for _ in 0..MAX_REQUESTS {
            match first.take().or_else(|| self.inbox.try_next()) {
                Some(Request::Write { mut batch, weight }) => {
                    self.log.apply(&mut batch);
                    self.buffered_weight += weight;
                }
                Some(Request::Read(read)) => read_bytes += self.read(read, now),
                Some(Request::Close) => return false,
                None => break,
            }
            if self.log.buffered_bytes() - buffered_before + read_bytes >= self.log.sizes().frame_bytes {
                break;
            }
        }
        true
    }

    /// Returns the weight of the messages that were read.
    fn read(&mut self, read: PendingRead, now: Instant) -> usize {
        let request = read.request();
        let page = self.log.read(request.scope, request.first, request.last, request.max_bytes);
        let bytes = page.iter().flat_map(|page| &page.entries).map(|stored| stored.message.weight()).sum();
        if let Some(failed) = read.answer(page) {
            self.retries.push(failed, now);
        }
        bytes
    }

    fn do_what_is_due(&mut self, now: Instant) {
        let (log, deadlines) = (&mut self.log, &mut self.deadlines);
        let is_due = |deadline: &mut Option<Instant>| deadline.take_if(|at| *at <= now).is_some();
        if is_due(&mut deadlines.poll) {
            log.poll();
        }
        if is_due(&mut deadlines.flush) || log.is_urgent() {
            log.flush();
        }
        if is_due(&mut deadlines.idle) {
            log.go_idle();
        }
        if log.needs_sync_proof() {
            deadlines.idle.get_or_insert(now + QUIET);
        }
        if log.buffered_bytes() == 0 {
            self.status.backlog_bytes.sub(std::mem::take(&mut self.buffered_weight));
            deadlines.flush = None;
        } else if log.fault().is_none() {
            deadlines.flush.get_or_insert(now + LINGER);
        }
        self.has_housekeeping = log.housekeep(deadlines.idle.is_none());
        if log.needs_poll() {
            deadlines.poll.get_or_insert(now + QUIET);
        }
        self.status.log_bytes.set(log.log_bytes());
    }
}
