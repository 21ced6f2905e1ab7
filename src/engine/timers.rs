//! Calls each queue back at the earliest time that it has asked for.
//!
//! The thread starts with the first request, and sleeps until the next deadline.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use ahash::AHashMap;
use crossbeam_queue::SegQueue;

use super::clock::Manual;
use super::threads::Threads;
use crate::dispatch::Queue;
use crate::queue::{Clock, NEVER};
use crate::sync::{Latch, lock};

/// The longest sleep while a deadline is pending. A sleep does not count the time of a suspend, and only
/// a reading of the clock notices that the wall clock was set.
const MAX_SLEEP_US: u64 = 1_000_000;

/// The deadlines of all queues of an engine, and the thread that waits for them.
pub struct Timers {
    clock: Arc<dyn Clock>,
    is_manual: bool,
    threads: Threads,
    /// A queue's id and a time. `NEVER` takes its request back.
    requests: SegQueue<(u64, u64, Weak<Queue>)>,
    /// Held while timers run, so that moving a manual clock waits for the thread.
    schedule: Mutex<Schedule>,
    thread: OnceLock<Thread>,
    starting: Mutex<()>,
    stopped: Latch<()>,
}

#[derive(Default)]
struct Schedule {
    /// By time, then by order of request, so that busy queues take turns.
    by_time: BTreeMap<(u64, u64), (u64, Weak<Queue>)>,
    by_queue: AHashMap<u64, (u64, u64)>,
    requests: u64,
}

impl Timers {
    pub(super) fn new(clock: Arc<dyn Clock>, manual: Option<&Manual>, threads: &Threads) -> Arc<Timers> {
        let timers = Arc::new(Timers {
            clock,
            is_manual: manual.is_some(),
            threads: threads.clone(),
            requests: SegQueue::new(),
            schedule: Mutex::default(),
            thread: OnceLock::new(),
            starting: Mutex::new(()),
            stopped: Latch::default(),
        });
        manual.inspect(|manual| manual.drive(&timers));
        timers
    }

    pub(super) fn wake_at(self: &Arc<Timers>, queue: &Arc<Queue>, at_us: u64) {
        self.requests.push((queue.id, at_us, Arc::downgrade(queue)));
        if self.is_manual && at_us > self.clock.now_us() {
            return;
        }
        match self.thread.get() {
            Some(thread) => thread.unpark(),
            None => self.start(),
        }
    }

    pub(super) fn forget(&self, queue: &Queue) {
        if let Some(thread) = self.thread.get() {
            self.requests.push((queue.id, NEVER, Weak::new()));
            thread.unpark();
        }
    }

    #[cold]
    fn start(self: &Arc<Timers>) {
        let _starting = lock(&self.starting);
        if self.thread.get().is_none() && self.stopped.get().is_none() {
            let timers = Arc::clone(self);
            match self.threads.spawn("leveret-timer", move || timers.run()) {
                Ok(handle) => drop(self.thread.set(handle.thread().clone())),
                // The request stays, and the next one tries again.
                Err(error) => tracing::error!("cannot start the timer thread: {error}"),
            }
        }
        self.thread.get().inspect(|thread| thread.unpark());
    }

    pub(super) fn stop(&self) {
        let _starting = lock(&self.starting);
        self.stopped.set(());
        self.thread.get().inspect(|thread| thread.unpark());
    }

    fn run(&self) {
        while self.stopped.get().is_none() {
            match self.run_due() {
                next_us if next_us == NEVER || self.is_manual => thread::park(),
                next_us => {
                    let sleep_us = next_us.saturating_sub(self.clock.now_us()).min(MAX_SLEEP_US);
                    thread::park_timeout(Duration::from_micros(sleep_us));
                }
            }
        }
    }

    /// Calls the queues whose time has come, and returns the next deadline.
    pub(super) fn run_due(&self) -> u64 {
        let mut schedule = lock(&self.schedule);
        loop {
            let now_us = self.clock.now_us();
            while let Some((id, at_us, queue)) = self.requests.pop() {
                schedule.add(id, at_us.max(now_us), queue);
            }
            let Some(first) = schedule.by_time.first_entry().filter(|_| self.stopped.get().is_none()) else {
                return NEVER;
            };
            if first.key().0 > self.clock.now_us() {
                return first.key().0;
            }
            let (id, queue) = first.remove();
            schedule.by_queue.remove(&id);
            queue.upgrade().inspect(|queue| queue.tick());
        }
    }
}

impl Schedule {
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
