//! Runs a future to its end without a runtime, on whichever thread wakes it.
//!
//! This is for short work that others depend on, such as a commit that holds room in their queues. If it
//! were left to its owner, a task that stops polling would keep that room for good.

use std::future::Future;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};

use futures_channel::oneshot;

use crate::sync::lock;

struct Task(Mutex<State>);

enum State {
    Waiting(Pin<Box<dyn Future<Output = ()> + Send>>),
    /// A thread is polling the future, with the lock released.
    Running,
    /// The same, and it was woken meanwhile, so that thread must poll it again.
    Woken,
    Done,
}

/// Starts `future` now. The result is a future for its output, or for `None` if it panicked. Dropping
/// that, or not polling it, does not stop the work.
pub fn detach<T: Send + 'static>(
    future: impl Future<Output = T> + Send + 'static,
) -> impl Future<Output = Option<T>> {
    let (sender, output) = oneshot::channel();
    let work = Box::pin(async move { drop(sender.send(future.await)) });
    Arc::new(Task(Mutex::new(State::Waiting(work)))).wake();
    async { output.await.ok() }
}

impl Wake for Task {
    fn wake(self: Arc<Task>) {
        let mut state = lock(&self.0);
        let mut future = match std::mem::replace(&mut *state, State::Running) {
            State::Waiting(future) => future,
            State::Running | State::Woken => return *state = State::Woken,
            State::Done => return *state = State::Done,
        };
        let waker = Waker::from(Arc::clone(&self));
        loop {
            drop(state);
            let is_done = future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready();
            state = lock(&self.0);
            match *state {
                _ if is_done => return *state = State::Done,
                State::Woken => *state = State::Running,
                _ => return *state = State::Waiting(future),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::Poll;

    use super::*;
    use crate::sync::block_on;

    #[test]
    fn work_goes_on_while_nobody_polls_for_its_result() {
        let ((answer, question), held) = (oneshot::channel(), Arc::new(()));
        let reservation = Arc::clone(&held);
        let result = detach(async move { question.await.inspect(|_| drop(reservation)) });
        assert_eq!(Arc::strong_count(&held), 2);

        answer.send(7).unwrap();

        assert_eq!(Arc::strong_count(&held), 1);
        assert_eq!(block_on(result), Some(Ok(7)));
    }

    #[test]
    fn a_wake_during_a_poll_is_not_lost() {
        let mut polls = 0;
        let restless = std::future::poll_fn(move |context| {
            polls += 1;
            context.waker().wake_by_ref();
            if polls < 3 { Poll::Pending } else { Poll::Ready(polls) }
        });
        assert_eq!(block_on(detach(restless)), Some(3));
    }
}
