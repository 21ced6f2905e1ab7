//! Lets a plain thread wait for what a task would await.
//!
//! `std`'s `unpark` marks a thread as notified before it makes the system call, so if its caller stops
//! in between, later callers skip the call and the thread sleeps on. Here only the sleeper clears the mark.
//!
//! 1. Every wake adds to the word. The sleeper reads it before it polls, and sleeps only if it can set
//!    `PARKED` on that same value.
//! 2. Whoever finds `PARKED` makes the system call.
//!
//! Models: `a_parked_thread_gets_every_message`, `a_parked_thread_sees_what_came_before_its_wake`.

use std::future::Future;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use super::futex::Futex;
use super::primitives::thread_local;

const PARKED: u32 = 1;
const ONE_WAKE: u32 = 2;

/// Where one thread at a time sleeps until another wakes it.
#[derive(Default)]
pub struct Parker(Futex);

/// How many wakes a [`Parker`] had had when its thread began to look for work.
#[derive(Clone, Copy)]
pub struct WakeCount(u32);

impl Parker {
    /// To be called before looking for work.
    pub fn wake_count(&self) -> WakeCount {
        // Acquire pairs with the Release in `unpark`: the look sees what those wakes were for.
        WakeCount(self.0.word.load(Acquire))
    }

    /// Sleeps, unless there has been a wake since `seen`. It may return early for no reason.
    pub fn park(&self, seen: WakeCount, timeout: Option<Duration>) {
        if self.0.word.compare_exchange(seen.0, seen.0 | PARKED, Relaxed, Relaxed).is_ok() {
            self.0.wait(seen.0 | PARKED, timeout);
            self.0.word.fetch_sub(PARKED, Relaxed);
        }
    }

    /// Ends the thread's sleep, or keeps it from the next one.
    pub fn unpark(&self) {
        if self.0.word.fetch_add(ONE_WAKE, Release) & PARKED != 0 {
            self.0.wake();
        }
    }
}

impl Wake for Parker {
    fn wake(self: Arc<Parker>) {
        self.unpark();
    }

    fn wake_by_ref(self: &Arc<Parker>) {
        self.unpark();
    }
}

fn new_parker() -> (Arc<Parker>, Waker) {
    let parker = Arc::new(Parker::default());
    (Arc::clone(&parker), Waker::from(parker))
}

thread_local! {
    static PARKER: (Arc<Parker>, Waker) = new_parker();
}

/// Polls until ready, parking in between. Gives up at `deadline`.
pub fn park_until<T>(deadline: Option<Instant>, mut poll: impl FnMut(&Waker) -> Poll<T>) -> Option<T> {
    let mut wait = |(parker, waker): &(Arc<Parker>, Waker)| loop {
        let seen = parker.wake_count();
        if let Poll::Ready(value) = poll(waker) {
            return Some(value);
        }
        match deadline {
            Some(deadline) => parker.park(seen, Some(deadline.checked_duration_since(Instant::now())?)),
            None => parker.park(seen, None),
        }
    };
    // A thread that is ending has lost its own parker.
    PARKER.try_with(&mut wait).unwrap_or_else(|_| wait(&new_parker()))
}

/// Runs a future to its end on this thread.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    park_until(None, |waker| future.as_mut().poll(&mut Context::from_waker(waker)))
        .expect("a wait with no deadline ends only with a value")
}
