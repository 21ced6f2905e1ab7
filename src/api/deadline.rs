//! Time limits and pauses that need no particular runtime.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures_timer::Delay;

use crate::error::{Error, ErrorKind};
use crate::sync::{block_on, park_until};

/// How many messages a task may publish or receive without a wait before it lets other tasks run.
pub(super) const TASK_BUDGET: u8 = 128;
/// How long it is between two looks at something that gives no notice of a change.
const POLL_PAUSE: Duration = Duration::from_millis(10);
/// More than a broker that is well takes to answer.
const ROUND_TRIP: Duration = Duration::from_secs(1);

/// When a call gives up.
#[derive(Clone, Copy)]
pub(super) struct Deadline {
    /// `None` if it is too far off to be named.
    at: Option<Instant>,
    timeout: Duration,
    /// False on a parked thread, which wakes at the deadline by itself.
    needs_timer: bool,
}

impl Deadline {
    /// For a task.
    pub(super) fn after(timeout: Duration) -> Deadline {
        Deadline { at: Instant::now().checked_add(timeout), timeout, needs_timer: true }
    }

    /// Runs `work` to its end on this thread, and gives it a deadline after `timeout`.
    pub(super) fn block_on<F: Future>(timeout: Duration, work: impl FnOnce(Deadline) -> F) -> F::Output {
        let deadline = Deadline { needs_timer: false, ..Deadline::after(timeout) };
        let mut work = pin!(work(deadline));
        let in_time = park_until(deadline.at, |waker| work.as_mut().poll(&mut Context::from_waker(waker)));
        in_time.unwrap_or_else(|| block_on(work))
    }

    /// Awaits `future`, or fails with `TimedOut`. `awaited` names what it waits for.
    pub(super) async fn bound<F: Future>(self, awaited: &str, future: F) -> Result<F::Output, Error> {
        let (mut future, mut timer) = (pin!(future), None::<Delay>);
        let outcome = poll_fn(|context| match (future.as_mut().poll(context), self.at) {
            (Poll::Ready(output), _) => Poll::Ready(Some(output)),
            (Poll::Pending, None) => Poll::Pending,
            (Poll::Pending, Some(at)) => match at.saturating_duration_since(Instant::now()) {
                Duration::ZERO => Poll::Ready(None),
                _ if !self.needs_timer => Poll::Pending,
                left => Pin::new(timer.get_or_insert_with(|| Delay::new(left))).poll(context).map(|()| None),
            },
        });
        let late = || Error::new(ErrorKind::TimedOut, format!("waited {:?} for {awaited}", self.timeout));
        outcome.await.ok_or_else(late)
    }

    /// Like [`bound`](Deadline::bound), for a question to a broker. However little time is left, that has
    /// [`ROUND_TRIP`] to answer.
    pub(super) async fn bound_question<F: Future>(
        self,
        awaited: &str,
        question: F,
    ) -> Result<F::Output, Error> {
        let at = self.at.map(|at| at.max(Instant::now() + ROUND_TRIP));
        Deadline { at, needs_timer: self.needs_timer || at != self.at, ..self }.bound(awaited, question).await
    }

    /// Pauses before the next look for what is `awaited`, or fails with `TimedOut`.
    pub(super) async fn pause(self, awaited: &str) -> Result<(), Error> {
        self.bound(awaited, Delay::new(POLL_PAUSE)).await
    }
}

/// Lets other tasks run, once in every [`TASK_BUDGET`] calls on a thread.
pub(super) async fn yield_now_and_then() {
    poll_fn(|context| poll_budget(context.waker())).await;
}

/// [`yield_now_and_then`], for a future that is written by hand.
pub(super) fn poll_budget(waker: &Waker) -> Poll<()> {
    thread_local!(static CALLS: Cell<u8> = const { Cell::new(0) });
    if CALLS.replace((CALLS.get() + 1) % TASK_BUDGET) < TASK_BUDGET - 1 {
        return Poll::Ready(());
    }
    waker.wake_by_ref();
    Poll::Pending
}
