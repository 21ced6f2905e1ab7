//! Calls each queue back at the earliest time that it has asked for, and runs the [`Evictor`]. It also
//! ends each sample of the time, so that the next queue to need one reads the clock.
//!
//! A queue leaves its request in its turn, which takes no lock, and wakes the thread after the release. The
//! thread starts with the first wake, and sleeps until the next deadline.
//!
//! Models: `the_timers_call_back_a_queue_that_has_paused`, `the_timers_hear_of_an_earlier_deadline`.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use ahash::AHashMap;

use super::clock::Manual;
use super::evictor::Evictor;
use super::threads::Threads;
use crate::dispatch::Queue;
use crate::queue::{Clock, NEVER, SAMPLE_US};
use crate::store::{BACKLOG_BYTES, Store};
use crate::sync::{Counter, Latch, Meter, Parker, Stack, block_on, lock};

/// The longest sleep while a deadline is pending. A sleep does not count the time of a suspend, and only
/// a reading of the clock notices that the wall clock was set.
const MAX_SLEEP_US: u64 = 1_000_000;

/// An engine that has not needed the thread reads the clock this often before the thread is worth starting.
const MAX_UNTIMED_SAMPLES: u64 = 4096;

/// The deadlines of all queues of an engine, and the thread that waits for them.
pub struct Timers {
    clock: Arc<dyn Clock>,
    is_manual: bool,
    sample_us: Arc<Counter>,
    /// How many samples were taken before the thread ran.
    untimed_samples: Counter,
    threads: Threads,
    /// A queue's id and a time. `NEVER` takes its request back.
    requests: Stack<(u64, u64, Weak<Queue>)>,
    /// Held while timers run, so that moving a manual clock waits for the thread.
    schedule: Mutex<Schedule>,
    /// Set before any queue is made, if there is a store.
    evictor: OnceLock<Evictor>,
    parker: Parker,
    starting: Mutex<()>,
    started: Latch<()>,
    stopped: Latch<()>,
}

#[derive(Default)]
struct Schedule {
    /// By time, then by order of request, so that busy queues take turns.
    by_time: BTreeMap<(u64, u64), (u64, Weak<Queue>)>,
    by_queue: AHashMap<u64, (u64, u64)>,
    requests: u64,
    /// About how much the ticks have given the store to write since they last kept pace with it.
    unpaced_bytes: usize,
}

impl Timers {
    pub(super) fn new(clock: Arc<dyn Clock>, manual: Option<&Manual>, threads: &Threads) -> Arc<Timers> {
        let timers = Arc::new(Timers {
            clock,
            is_manual: manual.is_some(),
            sample_us: Arc::default(),
            untimed_samples: Counter::default(),
            threads: threads.clone(),
            requests: Stack::default(),
            schedule: Mutex::default(),
            evictor: OnceLock::new(),
            parker: Parker::default(),
            starting: Mutex::new(()),
            started: Latch::default(),
            stopped: Latch::default(),
        });
        manual.inspect(|manual| manual.drive(&timers));
        timers
    }

    /// Timers that start no thread, as a model's own calls [`run`](Timers::run). Their clock must not need a
    /// sleep to end by itself.
    #[cfg(leveret_loom)]
    pub fn for_model(clock: Arc<dyn Clock>) -> Arc<Timers> {
        let timers = Timers::new(clock, None, &Threads::default());
        timers.started.set(());
        timers
    }

    /// What starts the engine's threads.
    pub(super) fn threads(&self) -> &Threads {
        &self.threads
    }

    /// Where queues keep their sample of the time. One that sets it must [ask](Timers::request_sample_end) for its end.
    pub(super) fn sample_us(&self) -> Arc<Counter> {
        Arc::clone(&self.sample_us)
    }

    /// Sees to it that the sample which was just taken ends. It takes no lock, and returns true if the caller
    /// has to [`wake`](Timers::wake) the timers for that.
    pub(super) fn request_sample_end(&self) -> bool {
        if self.is_manual {
            return false;
        }
        if self.started.get().is_some() {
            self.parker.unpark();
            return false;
        }
        self.sample_us.set(0);
        self.untimed_samples.add(1) % MAX_UNTIMED_SAMPLES == MAX_UNTIMED_SAMPLES - 1
    }

    /// Ends a sample that is old. Returns when the one that it leaves will be.
    fn end_sample(&self, now_us: u64) -> u64 {
        match self.sample_us.get() {
            0 => NEVER,
            sample_us if now_us < sample_us + SAMPLE_US => sample_us + SAMPLE_US,
            _ => {
                self.sample_us.set(0);
                NEVER
            }
        }
    }

    /// Asks for `queue` to be called at `at_us`. It counts once somebody has called [`wake`](Timers::wake).
    pub fn request(&self, queue: &Arc<Queue>, at_us: u64) {
        self.requests.push((queue.id, at_us, Arc::downgrade(queue)));
    }

    /// Has the thread look at the requests, the earliest of which is for `at_us`.
    pub fn wake(self: &Arc<Timers>, at_us: u64) {
        // Moving a manual clock runs what falls due.
        if self.is_manual && at_us > self.clock.now_us() {
            return;
        }
        if self.started.get().is_none() {
            self.start();
        }
        self.parker.unpark();
    }

    /// Has queues evicted whenever `meter` finds memory short. With a manual clock, that waits until it is moved.
    pub(super) fn evict_by(self: &Arc<Timers>, meter: &Arc<Meter>) {
        self.evictor.get_or_init(|| Evictor::new(meter));
        if !self.is_manual {
            let timers = Arc::downgrade(self);
            meter
                .on_half_full(move || timers.upgrade().into_iter().for_each(|timers| timers.parker.unpark()));
        }
    }

    /// Asks for `queue` to be evicted once memory is short.
    pub(super) fn request_eviction(self: &Arc<Timers>, queue: &Arc<Queue>) {
        let Some(evictor) = self.evictor.get() else { return };
        evictor.add(queue);
        // Memory runs short in a queue's turn, which can wake the thread but not start it.
        if !self.is_manual && (self.started.get().is_none() || evictor.has_work()) {
            self.wake(0);
        }
    }

    /// Takes back the request of a queue that was deleted.
    pub(super) fn forget(&self, queue: &Queue) {
        if self.started.get().is_some() {
            self.requests.push((queue.id, NEVER, Weak::new()));
            self.parker.unpark();
        }
    }

    #[cold]
    fn start(self: &Arc<Timers>) {
        let _starting = lock(&self.starting);
        if self.started.get().is_none() && self.stopped.get().is_none() {
            let timers = Arc::clone(self);
            match self.threads.spawn("leveret-timer", move || timers.run()) {
                Ok(_) => drop(self.started.set(())),
                // The request stays, and the next wake tries again.
                Err(error) => tracing::error!("cannot start the timer thread: {error}"),
            }
        }
    }

    /// Ends the thread. No queue is called after the one that it is at.
    pub fn stop(&self) {
        self.stopped.set(());
        self.parker.unpark();
    }

    /// The thread's work, until [`stop`](Timers::stop).
    pub fn run(&self) {
        loop {
            let seen = self.parker.wake_count();
            if self.stopped.get().is_some() {
                return;
            }
            let next_us = Some(self.run_due()).filter(|next_us| *next_us != NEVER && !self.is_manual);
            let sleep_us =
                next_us.map(|next_us| next_us.saturating_sub(self.clock.now_us()).min(MAX_SLEEP_US));
            self.parker.park(seen, sleep_us.map(Duration::from_micros));
        }
    }

    /// Calls the queues whose time has come, and returns the next deadline.
    pub(super) fn run_due(&self) -> u64 {
        let mut schedule = lock(&self.schedule);
        loop {
            let now_us = self.clock.now_us();
            // A manual clock must not stop at every round while a queue cannot be evicted.
            let evict_us =
                self.evictor.get().map(|it| it.run(now_us)).filter(|_| !self.is_manual).unwrap_or(NEVER);
            let idle_us = evict_us.min(self.end_sample(now_us));
            for (id, at_us, queue) in self.requests.take() {
                schedule.add(id, at_us.max(now_us), queue);
            }
            let Some(first) = schedule.by_time.first_entry().filter(|_| self.stopped.get().is_none()) else {
                return idle_us;
            };
            if first.key().0 > self.clock.now_us() {
                return first.key().0.min(idle_us);
            }
            let (id, queue) = first.remove();
            schedule.by_queue.remove(&id);
            if let Some(queue) = queue.upgrade() {
                schedule.tick(&queue);
            }
        }
    }
}

impl Schedule {
    /// Expiry and delays make work for the store, so they wait for it as a publisher does. They wait only
    /// after work of their own, or busy publishers would hold up every timer.
    fn tick(&mut self, queue: &Arc<Queue>) {
        let unwritten = || queue.services().store.as_ref().map_or(0, Store::backlog_bytes);
        let before = unwritten();
        queue.tick();
        self.unpaced_bytes += unwritten().saturating_sub(before);
        if self.unpaced_bytes > BACKLOG_BYTES / 8 {
            self.unpaced_bytes = 0;
            block_on(queue.services().end_burst());
        }
    }

    fn add(&mut self, id: u64, at_us: u64, queue: Weak<Queue>) {
        if at_us != NEVER && self.by_queue.get(&id).is_some_and(|(earlier_us, _)| *earlier_us <= at_us) {
            return;
        }
        self.by_queue.remove(&id).map(|key| self.by_time.remove(&key));
        if at_us != NEVER {
            self.requests += 1;
            self.by_queue.insert(id, (at_us, self.requests));
            self.by_time.insert((at_us, self.requests), (id, queue));
        }
    }
}
