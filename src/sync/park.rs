//! Lets a plain thread wait for what a task would await.
//!
//! Model: `a_parked_thread_gets_every_message`.

use std::future::Future;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use super::primitives::thread::{self, Thread};
use super::primitives::thread_local;

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Unpark>) {
        self.0.unpark();
    }
}

fn unparker() -> Waker {
    Waker::from(Arc::new(Unpark(thread::current())))
}

thread_local! {
    static UNPARK: Waker = unparker();
}

/// Polls until ready, parking in between. Gives up at `deadline`.
pub fn park_until<T>(deadline: Option<Instant>, mut poll: impl FnMut(&Waker) -> Poll<T>) -> Option<T> {
    let waker: Waker = UNPARK.try_with(Waker::clone).unwrap_or_else(|_| unparker());
    loop {
        if let Poll::Ready(value) = poll(&waker) {
            return Some(value);
        }
        match deadline {
            Some(deadline) => thread::park_timeout(deadline.checked_duration_since(Instant::now())?),
            None => thread::park(),
        }
    }
}

/// Runs a future to its end on this thread.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    park_until(None, |waker| future.as_mut().poll(&mut Context::from_waker(waker)))
        .expect("a wait with no deadline ends only with a value")
}
