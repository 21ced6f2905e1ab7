//! The writer's thread: applies what has arrived, and flushes it as one frame. It only plans reads and
//! housekeeping, and leaves their slow parts to helpers, so that neither holds up a confirm.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use crossbeam_utils::atomic::AtomicCell;

use super::apply::Application;
use super::deferral::Deferral;
use super::fetch::Fetcher;
use super::helper::Helper;
use super::housekeeping::Housekeeper;
use super::inbox::{Inbox, Sender};
use super::interface::{BACKLOG_BYTES, Batch, Health, Options, Spawn};
use super::job::{Cancel, Outcome};
use super::log::Log;
use super::reads::{PendingRead, Retries};
use super::replay::{FileReader, Plan, StreamQuery, Tools};
use super::writer::Fault;
use crate::error::{Error, ErrorKind};
use crate::sync::{Counter, Gauge, Meter};

/// How long removals and paged messages may wait for a frame that somebody needs.
const LINGER: Duration = Duration::from_millis(50);
/// How long a replica waits for the removal of what it is given, and how much of that it keeps at most.
const DEFERRAL: Duration = Duration::from_millis(200);
const DEFERRED_BYTES: u64 = 4 << 20;
/// The quiet after which the store counts as idle, and the time between two polls.
const QUIET: Duration = Duration::from_millis(250);
/// The most requests that are taken between two looks at the buffer.
const MAX_REQUESTS: usize = 1 << 12;
/// How many threads may read stream files. A file always goes to the same one, which keeps its list of blocks.
const STREAM_READERS: usize = 3;

type Look = Box<dyn FnOnce(Result<&mut Log, Error>) + Send>;

pub(super) enum Request {
    Write {
        batch: Batch,
        weight: u64,
    },
    Read(PendingRead),
    /// About the stream of a scope.
    Stream(u64, StreamQuery),
    /// Runs once all earlier batches are synced, or with the reason why they cannot be.
    Look(Look),
    /// Another engine has begun to use the store.
    ReportTo(Options),
    Close,
    /// From the reader: a message fails its checksum.
    ReadDamaged(Error),
    /// From the reader: a read that is to be tried again.
    ReadFailed(PendingRead),
    /// From the housekeeper's thread. `None` if the job panicked.
    JobEnded(Option<Outcome>),
}

/// What the thread publishes for the handle.
pub(super) struct Status {
    /// The weight of the batches that are submitted and not yet written. The handle adds to it.
    pub(super) backlog_bytes: Counter,
    pub(super) log_bytes: Counter,
    pub(super) health: AtomicCell<Health>,
    /// Why the store has stopped. It is set before `health` says so.
    pub(super) fault: OnceLock<Error>,
    /// The helpers that answer reads, and so may run anybody's code.
    pub(super) reader_threads: Vec<Arc<OnceLock<ThreadId>>>,
    /// Set when the folder is free again.
    pub(super) outcome: OnceLock<Result<(), Error>>,
}

/// The times at which the thread has to wake by itself.
struct Deadlines {
    deferral: Option<Instant>,
    flush: Option<Instant>,
    idle: Option<Instant>,
    poll: Option<Instant>,
}

/// Drives a [`Log`] by requests and by the clock.
pub(super) struct Worker {
    log: Log,
    inbox: Inbox<Request>,
    /// For the helpers' answers.
    own_sender: Sender<Request>,
    deferral: Deferral,
    /// A large batch that is partly applied, with its weight. No later request is taken until it is done.
    unfinished: Option<(Application, u64)>,
    /// The weight of the batches in the log's buffer.
    buffered_weight: u64,
    /// Reads that are yet to be planned, in the order of their arrival.
    reads: VecDeque<PendingRead>,
    retries: Retries,
    reader: Helper<Fetcher>,
    stream_queries: VecDeque<(u64, StreamQuery)>,
    stream_readers: [Helper<FileReader>; STREAM_READERS],
    housekeeper: Housekeeper,
    jobs: Helper<()>,
    cancel: Arc<Cancel>,
    deadlines: Deadlines,
    status: Arc<Status>,
    meter: Arc<Meter>,
    gauge: Gauge,
    on_health: Box<dyn Fn(Health) + Send + Sync>,
    /// What `on_health` was last told.
    reported_health: Health,
}

impl Worker {
    /// Without `spawn`, the helpers' work is done on the worker's own thread.
    pub(super) fn new(mut log: Log, options: Options, spawn: Option<Spawn>, now: Instant) -> Worker {
        let housekeeper = Housekeeper::start(&mut log);
        let (inbox, reader) = (Inbox::new(), Helper::new("leveret-reader", spawn.clone(), Fetcher::release));
        let stream_readers =
            std::array::from_fn(|_| Helper::new("leveret-stream", spawn.clone(), FileReader::release));
        let status = Arc::new(Status {
            backlog_bytes: Counter::default(),
            log_bytes: Counter::new(log.log_bytes()),
            health: AtomicCell::new(log.health()),
            fault: OnceLock::new(),
            reader_threads: stream_readers
                .iter()
                .map(Helper::thread_id)
                .chain([reader.thread_id()])
                .collect(),
            outcome: OnceLock::new(),
        });
        let mut gauge = Gauge::new(&options.meter);
        gauge.set(log.state().memory_bytes());
        Worker {
            log,
            own_sender: inbox.sender(),
            inbox,
            deferral: Deferral::default(),
            unfinished: None,
            buffered_weight: 0,
            reads: VecDeque::new(),
            retries: Retries::default(),
            reader,
            stream_queries: VecDeque::new(),
            stream_readers,
            housekeeper,
            jobs: Helper::new("leveret-compact", spawn, |()| ()),
            cancel: Arc::default(),
            deadlines: Deadlines {
                deferral: None,
                flush: None,
                idle: Some(now + QUIET),
                poll: Some(now + QUIET),
            },
            status,
            meter: options.meter,
            gauge,
            on_health: options.on_health,
            reported_health: Health::Good,
        }
    }

    pub(super) fn sender(&self) -> Sender<Request> {
        self.inbox.sender()
    }

    pub(super) fn status(&self) -> &Arc<Status> {
        &self.status
    }

    /// Serves requests until the store is closed.
    pub(super) fn run(mut self) {
        self.own_sender.wake_on_send(std::thread::current());
        self.close_after(|worker| {
            worker.log.refresh_space();
            worker.publish_status();
            while worker.wait_and_serve() {}
        });
    }

    /// Calls `serve`, which returns at a close, and then closes the store.
    pub(super) fn close_after(mut self, serve: impl FnOnce(&mut Worker)) {
        let served = catch_unwind(AssertUnwindSafe(|| {
            serve(&mut self);
            self.dispatch_reads();
        }));
        let Worker { mut log, mut housekeeper, mut inbox, status, on_health, .. } = self;
        self.cancel.set();
        drop((self.jobs, self.reader, self.stream_readers, self.gauge));
        let close = || {
            // What came after the close fails, but a job's outcome still counts.
            while let Some(request) = inbox.try_next() {
                if let Request::JobEnded(Some(outcome)) = request {
                    housekeeper.finish(&mut log, outcome);
                }
            }
            housekeeper.close(&mut log);
            log.close()
        };
        let closed = catch_unwind(AssertUnwindSafe(|| served.map(|()| close()))).flatten();
        if closed.is_err() {
            status.fault.get_or_init(panicked);
            status.health.store(Health::Stopped);
            on_health(Health::Stopped);
        }
        status.outcome.get_or_init(|| closed.unwrap_or_else(|_| Err(panicked())));
    }

    /// Returns false when it is time to close.
    fn wait_and_serve(&mut self) -> bool {
        let Deadlines { deferral, flush, idle, poll } = self.deadlines;
        let deadline = [deferral, flush, idle, poll, self.retries.next_at()].into_iter().flatten().min();
        let first = if self.unfinished.is_some() { None } else { self.inbox.next_before(deadline) };
        self.serve(first, Instant::now())
    }

    /// Makes one pass without waiting. Returns whether there may be more to do, or `None` at a close.
    #[cfg(feature = "internals")]
    pub(super) fn step(&mut self, now: Instant) -> Option<bool> {
        let first = if self.unfinished.is_some() { None } else { self.inbox.try_next() };
        let had_work = first.is_some() || self.unfinished.is_some();
        self.serve(first, now).then(|| had_work || !self.inbox.is_empty())
    }

    /// Takes `first` and the requests behind it, and does what is due. Returns false at a close.
    fn serve(&mut self, first: Option<Request>, now: Instant) -> bool {
        if !self.take_requests(first, now) {
            return false;
        }
        if self.deadlines.deferral.is_some_and(|at| at <= now) {
            self.end_deferral(now);
        }
        self.reads.extend(std::iter::from_fn(|| self.retries.pop_due(now)));
        self.dispatch_reads();
        self.dispatch_stream_queries();
        self.do_what_is_due(now);
        if let Some(job) = self.housekeeper.next_job(&mut self.log, self.deadlines.idle.is_none()) {
            let (cancel, worker) = (Arc::clone(&self.cancel), self.own_sender.clone());
            self.jobs.run(move |()| {
                worker.send(Request::JobEnded(catch_unwind(AssertUnwindSafe(|| job.run(&cancel))).ok()));
            });
        }
        if self.log.health() == Health::LowOnSpace || self.housekeeper.needs_poll(&self.log) {
            self.deadlines.poll.get_or_insert(now + QUIET);
        }
        self.publish_status();
        true
    }

    /// Takes requests until a frame's worth is buffered. Returns false at a close.
    fn take_requests(&mut self, mut first: Option<Request>, now: Instant) -> bool {
        let enough = self.log.buffered_bytes() + self.log.sizes().frame_bytes;
        if let Some((batch, weight)) = self.unfinished.take() {
            self.apply(batch, weight, now);
        }
        for _ in 0..MAX_REQUESTS {
            if self.unfinished.is_some() || self.log.buffered_bytes() >= enough {
                break;
            }
            let request = match first.take().or_else(|| self.inbox.try_next()) {
                Some(Request::Write { batch, weight }) if Deferral::may_take(&batch) => {
                    self.defer(batch, weight, now);
                    continue;
                }
                Some(
                    request @ (Request::Write { .. }
                    | Request::Read(_)
                    | Request::Stream(..)
                    | Request::Look(_)
                    | Request::Close),
                ) => {
                    self.end_deferral(now);
                    Some(request)
                }
                other => other,
            };
            match request {
                Some(Request::Write { batch, weight }) => self.apply(Application::new(batch), weight, now),
                Some(Request::Read(read)) => self.reads.push_back(read),
                Some(Request::Stream(scope, query)) => self.stream_queries.push_back((scope, query)),
                Some(Request::ReadFailed(read)) => self.retries.push(read, now),
                Some(Request::JobEnded(Some(outcome))) => self.housekeeper.finish(&mut self.log, outcome),
                Some(Request::JobEnded(None)) => self.log.stop(panicked()),
                Some(Request::ReadDamaged(error)) => self.log.stop_if_replica(error),
                Some(Request::Look(look)) => {
                    self.log.flush();
                    let fault: Option<Error> = self.log.fault().map(|fault| fault.error().clone());
                    look(fault.map_or(Ok(&mut self.log), Err));
                }
                Some(Request::ReportTo(Options { meter, on_health, .. })) => {
                    (self.gauge, self.meter, self.on_health) = (Gauge::new(&meter), meter, on_health);
                }
                Some(Request::Close) => return false,
                None => break,
            }
        }
        true
    }

    fn defer(&mut self, batch: Batch, weight: u64, now: Instant) {
        self.status.backlog_bytes.sub(self.deferral.push(batch.ops, weight));
        self.deadlines.deferral.get_or_insert(now + DEFERRAL);
        if self.deferral.weight() >= DEFERRED_BYTES.min(self.log.sizes().segment_bytes / 4) {
            self.end_deferral(now);
        }
    }

    /// What has waited opens with a position, so it is applied whole at once.
    fn end_deferral(&mut self, now: Instant) {
        if self.deadlines.deferral.take().is_some()
            && let Some((batch, weight)) = self.deferral.take()
        {
            self.apply(Application::new(batch), weight, now);
        }
    }

    fn apply(&mut self, mut batch: Application, weight: u64, now: Instant) {
        self.deadlines.idle = Some(now + QUIET);
        self.deadlines.poll.get_or_insert(now + QUIET);
        if self.log.apply(&mut batch) {
            self.buffered_weight += weight;
        } else {
            self.unfinished = Some((batch, weight));
        }
    }

    /// Hands the reads to the reader, which sees only what is written.
    fn dispatch_reads(&mut self) {
        while let Some(read) = self.reads.pop_front() {
            let mut plan = self.log.plan_page(read.range(), read.max_bytes(&self.meter));
            if plan.needs_buffer() {
                self.log.flush();
                plan = self.log.plan_page(read.range(), read.max_bytes(&self.meter));
            }
            let (meter, worker) = (Arc::clone(&self.meter), self.own_sender.clone());
            let needs_buffer = plan.needs_buffer();
            let answer = move |fetcher: &mut Fetcher, buffer: &[u8]| {
                fetcher.count_on(&meter);
                let page = plan.read(fetcher, buffer, read.max_bytes(&meter));
                drop(plan);
                if let Some(error) = page.as_ref().err().filter(|error| error.kind() == ErrorKind::Damaged) {
                    worker.send(Request::ReadDamaged(error.clone()));
                }
                if let Some(failed) = read.answer(page) {
                    worker.send(Request::ReadFailed(failed));
                }
            };
            if needs_buffer {
                // The buffer cannot be written, so there is no confirm that this could hold up.
                answer(&mut Fetcher::default(), self.log.buffer());
            } else {
                self.reader.run(move |fetcher| answer(fetcher, &[]));
            }
        }
    }

    /// Stream files have readers of their own, so that a long replay holds up no read of the log.
    fn dispatch_stream_queries(&mut self) {
        while let Some((scope, query)) = self.stream_queries.pop_front() {
            let mut plan = Plan::new(&self.log, scope, &query);
            if plan.needs_flush() {
                self.log.flush();
                plan = Plan::new(&self.log, scope, &query);
            }
            let (file, needs_buffer, worker) = (plan.file(), plan.needs_buffer(), self.own_sender.clone());
            let answer = move |fetcher: &mut Fetcher, files: &mut FileReader, buffer: &[u8]| {
                let damage = plan.answer(query, Tools { fetcher, files, buffer });
                damage.map(|error| worker.send(Request::ReadDamaged(error)));
            };
            match file {
                // No confirm waits for this thread: the cluster gives those, or the buffer cannot be written.
                _ if needs_buffer => {
                    answer(&mut Fetcher::default(), &mut FileReader::default(), self.log.buffer())
                }
                None => self.reader.run(move |fetcher| answer(fetcher, &mut FileReader::default(), &[])),
                Some(file) => self.stream_readers[file.spread(STREAM_READERS)]
                    .run(move |files| answer(&mut Fetcher::default(), files, &[])),
            }
        }
    }

    fn do_what_is_due(&mut self, now: Instant) {
        let (log, deadlines) = (&mut self.log, &mut self.deadlines);
        let is_due = |deadline: &mut Option<Instant>| deadline.take_if(|at| *at <= now).is_some();
        if is_due(&mut deadlines.poll) {
            self.housekeeper.poll(log);
        }
        if is_due(&mut deadlines.flush) || log.is_urgent() || self.housekeeper.needs_flush() {
            log.flush();
        }
        if is_due(&mut deadlines.idle) {
            log.go_idle();
            self.housekeeper.wake();
        }
        if log.needs_sync_proof() {
            deadlines.idle.get_or_insert(now + QUIET);
        }
        if log.buffered_bytes() == 0 {
            deadlines.flush = None;
        } else if log.fault().is_none() {
            deadlines.flush.get_or_insert(now + LINGER);
        }
    }

    fn publish_status(&mut self) {
        if self.log.buffered_bytes() == 0 {
            self.status.backlog_bytes.sub(std::mem::take(&mut self.buffered_weight));
        }
        // Publishers are slowed before the backlog counts, so that a burst is no cause for an alarm.
        let excess = self.status.backlog_bytes.get().saturating_sub(2 * BACKLOG_BYTES as u64);
        self.gauge.set(self.log.state().memory_bytes() + excess);
        self.status.log_bytes.set(self.log.log_bytes());
        if let Some(Fault::Stopped(error)) = self.log.fault() {
            self.status.fault.get_or_init(|| error.clone());
        }
        let health = self.log.health();
        self.status.health.store(health);
        if std::mem::replace(&mut self.reported_health, health) != health {
            (self.on_health)(health);
        }
    }
}

fn panicked() -> Error {
    Error::new(ErrorKind::Internal, "the store stopped after a panic")
}
