//! When memory is short, has queues leave their backlogs to the store, whether or not anybody uses them.
//!
//! It knows only the queues that have asked, so its work does not grow with those that hold nothing.

use std::sync::{Arc, Mutex, Weak};

use crossbeam_queue::SegQueue;

use crate::dispatch::Queue;
use crate::queue::NEVER;
use crate::sync::{Meter, lock};

/// The pause between two rounds. A queue that is being read back is evicted no more often.
const PAUSE_US: u64 = 100_000;
/// How many queues are evicted between two looks at the timers.
const QUEUES_AT_ONCE: usize = 16;

pub(super) struct Evictor {
    meter: Arc<Meter>,
    queues: SegQueue<Weak<Queue>>,
    round: Mutex<Round>,
}

/// One pass over the queues.
#[derive(Default)]
struct Round {
    queues_left: usize,
    next_us: u64,
}

impl Evictor {
    pub(super) fn new(meter: &Arc<Meter>) -> Evictor {
        Evictor { meter: Arc::clone(meter), queues: SegQueue::new(), round: Mutex::default() }
    }

    /// Has `queue` evicted once.
    pub(super) fn add(&self, queue: &Arc<Queue>) {
        // Looking at two for each that comes keeps deleted queues from piling up.
        for _ in 0..2 {
            self.queues
                .pop()
                .filter(|other| other.strong_count() > 0)
                .into_iter()
                .for_each(|other| self.queues.push(other));
        }
        self.queues.push(Arc::downgrade(queue));
    }

    pub(super) fn has_work(&self) -> bool {
        self.meter.is_half_full() && !self.queues.is_empty()
    }

    /// Evicts some queues if that is due, and returns when to call again.
    pub(super) fn run(&self, now_us: u64) -> u64 {
        let mut round = lock(&self.round);
        if round.queues_left == 0 && round.next_us <= now_us && self.has_work() {
            *round = Round { queues_left: self.queues.len(), next_us: now_us + PAUSE_US };
        }
        for _ in 0..round.queues_left.min(QUEUES_AT_ONCE) {
            // Going well below half keeps memory from being short again with the next message.
            if self.meter.used() < self.meter.limit() / 8 * 3 {
                round.queues_left = 0;
                break;
            }
            round.queues_left -= 1;
            self.queues.pop().and_then(|queue| queue.upgrade()).inspect(|queue| queue.evict());
        }
        match round.queues_left {
            0 if self.has_work() => round.next_us,
            0 => NEVER,
            _ => now_us,
        }
    }
}
