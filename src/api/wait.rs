//! How a thread waits at the ring of a consumer in this process.

use std::hint::spin_loop;
use std::thread;
use std::time::{Duration, Instant};

use crate::engine::queues::Subscription;
use crate::error::Error;
use crate::sync::{FastPath, park_until};

/// How long a thread spins before it parks: about what parking and being woken would cost.
const SPIN: Duration = Duration::from_micros(10);
/// How much of that passes before it first offers its core to others. An offer is a system call, and an
/// answer from another core usually comes sooner than that would return.
const SPIN_ALONE: Duration = Duration::from_nanos(1500);
/// How long a thread that has caught up with a stream keeps away from its ring, for each slot of the ring.
/// Each look takes a cache line from the publisher, who then pays a trip between cores for every message.
const GATHER_PER_SLOT: Duration = Duration::from_nanos(12);
/// How many times in a row it does so before it checks that it is still ahead of the publisher.
const MAX_GATHERS: u8 = 32;
/// How often a spinning thread looks at its ring between two looks at the clock.
const LOOKS: u32 = 32;

/// How a thread waits for a delivery. See [`ConsumerBuilder::wait`](crate::ConsumerBuilder::wait).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Wait {
    /// Spins for a few microseconds and then parks: quick under load, and free when idle.
    #[default]
    SpinThenPark,
    /// Parks at once, which leaves the core to others but may cost each publish a system call.
    Park,
    /// Never parks. The lowest latency, for a thread that has a core to itself.
    Spin,
}

/// A subscription, and how to wait for it.
pub(super) struct LocalFeed {
    pub(super) subscription: Subscription,
    wait: Wait,
    /// How many more times the thread lets deliveries gather before it looks at its ring.
    gathers_left: u8,
}

impl LocalFeed {
    pub(super) fn new(subscription: Subscription, wait: Wait) -> LocalFeed {
        LocalFeed { subscription, wait, gathers_left: 0 }
    }

    /// To be called before a thread that would otherwise wait looks at the ring.
    #[inline(always)]
    pub(super) fn let_gather(&mut self) {
        if self.gathers_left > 0 && !self.subscription.knows_of_more() {
            self.gather();
        }
    }

    /// For a thread that has found the ring empty: returns once it is worth another look.
    ///
    /// # Errors
    ///
    /// Why there will never be another delivery.
    #[inline(never)]
    pub(super) fn wait(&mut self) -> Result<(), Error> {
        if let Some(end) = self.subscription.end() {
            return Err(end.to_error(&self.subscription.subscriber().spec.tag));
        }
        if !self.subscription.has_news() {
            self.wait_for_news(None);
        }
        Ok(())
    }

    /// Returns once a delivery or the end has come, or `deadline` has passed.
    pub(super) fn wait_for_news(&mut self, deadline: Option<Instant>) {
        if !self.spin(deadline) {
            park_until(deadline, |waker| self.subscription.poll_news(waker));
        }
    }

    /// Keeps away from the ring for a moment. It will do so again for as long as that gathers several
    /// deliveries, and does not leave the publisher short of space.
    #[inline(never)]
    fn gather(&mut self) {
        let (started, pause) = (Instant::now(), GATHER_PER_SLOT * self.subscription.ring_slots());
        while started.elapsed() < pause {
            spin_loop();
        }
        self.gathers_left = if self.subscription.is_partly_full() { self.gathers_left - 1 } else { 0 };
    }

    /// Spins for as long as the consumer's way of waiting says. Returns whether there is news.
    fn spin(&mut self, deadline: Option<Instant>) -> bool {
        if self.wait == Wait::Park {
            return self.subscription.has_news();
        }
        let (started, will_park) = (Instant::now(), self.wait == Wait::SpinThenPark);
        if will_park && self.subscription.is_streaming() && FastPath::Gather.is_on() {
            self.gathers_left = MAX_GATHERS;
            self.gather();
        }
        loop {
            for _ in 0..LOOKS {
                if self.subscription.has_news() {
                    return true;
                }
                spin_loop();
            }
            let now: Instant = Instant::now();
            if (will_park && now - started >= SPIN) || deadline.is_some_and(|deadline| now >= deadline) {
                return false;
            } else if will_park && now - started >= SPIN_ALONE {
                thread::yield_now();
            }
        }
    }
}
