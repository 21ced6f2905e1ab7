//! A publisher's wait for its message to be safe.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use super::deadline::poll_budget;
use super::publish::full;
use crate::engine::Core;
use crate::engine::queues::{self, Arrival, Targets};
use crate::error::{Error, ErrorKind};
use crate::message::Message;
use crate::remote::{Confirmation, unsupported};
use crate::session::Publisher;
use crate::sync::{self, Verdict, block_on, park_until};

/// Completes once a message is safe in every queue that it reached, or is known not to be.
///
/// [`Queue::publish_confirmed`](crate::Queue::publish_confirmed) and [`Exchange::publish_confirmed`](crate::Exchange::publish_confirmed)
/// return one.
/// Call [`wait`](Receipt::wait), or `.await` it under any runtime. Dropping it does not take the message
/// back.
///
/// ```
/// let jobs = leveret::Engine::in_memory().queue("jobs").max_length(1).declare()?;
///
/// let [first, second] = ["a", "b"].map(|job| jobs.publish_confirmed(job));
///
/// first.wait()?;
/// assert_eq!(second.wait().unwrap_err().kind(), leveret::ErrorKind::QueueFull);
/// # Ok::<(), leveret::Error>(())
/// ```
#[must_use = "only the receipt says whether the message was published"]
pub struct Receipt {
    /// The verdict names each copy by the index of its queue here.
    queues: Targets,
    state: State,
    duplicates: usize,
    /// For a remote engine: whether the message may have reached a queue.
    is_routed_remotely: Option<bool>,
}

enum State {
    Waiting(sync::Receipt),
    Remote(Confirmation),
    Done(Result<(), Error>),
}

impl Receipt {
    /// Hands each queue its copy, unless the message has failed already.
    pub(super) fn send(
        core: &Core,
        arrival: Arrival,
        copies: Result<impl IntoIterator<Item = (Arc<queues::Queue>, Message)>, Error>,
    ) -> Receipt {
        let mut queues: Targets = Targets::new();
        let copies = match copies.and_then(|copies| Publisher::local(core).check_unwritten().map(|()| copies))
        {
            Ok(copies) => copies,
            Err(error) => return Receipt::failed(error),
        };
        let receipt: sync::Receipt = sync::Receipt::default();
        let _fence = core.services.fence(&receipt);
        for (index, (queue, message)) in (0..).zip(copies) {
            queue.publish_confirmed(index, message, arrival, &receipt);
            queues.push(queue);
        }
        if queues.is_empty() {
            let error = Error::new(
                ErrorKind::NotFound,
                "the exchange has no queue for the message, which was dropped",
            );
            return Receipt::failed(error);
        }
        Receipt { queues, state: State::Waiting(receipt), duplicates: 0, is_routed_remotely: None }
    }

    pub(super) fn failed(error: Error) -> Receipt {
        Receipt {
            queues: Targets::new(),
            state: State::Done(Err(error)),
            duplicates: 0,
            is_routed_remotely: None,
        }
    }

    pub(super) fn remote(sent: Result<Confirmation, Error>) -> Receipt {
        let is_routed_remotely = Some(sent.is_ok());
        let state = sent.map_or_else(|error| State::Done(Err(error)), State::Remote);
        Receipt { queues: Targets::new(), state, duplicates: 0, is_routed_remotely }
    }

    /// How many queues the message was sent to. A remote engine says 1 until it knows of none.
    #[must_use]
    pub fn queue_count(&self) -> usize {
        self.is_routed_remotely.map_or(self.queues.len(), usize::from)
    }

    /// Parks the thread until the outcome is known.
    ///
    /// # Errors
    ///
    /// As for [`Queue::publish`](crate::Queue::publish), and [`Io`](ErrorKind::Io) if the message could
    /// not be written to disk. It may be delivered all the same, and other queues may have taken a
    /// message that one has refused. [`NotFound`](ErrorKind::NotFound) if an exchange had no queue for it,
    /// and [`Deleted`](ErrorKind::Deleted) if its queues had all been deleted when it came. With a remote engine,
    /// [`Io`](ErrorKind::Io) also says that the connection was lost, and the message may or may not have been taken.
    pub fn wait(self) -> Result<(), Error> {
        block_on(self)
    }

    /// Like [`wait`](Receipt::wait), for at most `timeout`. It can be called again.
    ///
    /// # Errors
    ///
    /// As for [`wait`](Receipt::wait), and [`TimedOut`](ErrorKind::TimedOut).
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<(), Error> {
        let late = || Error::new(ErrorKind::TimedOut, format!("no confirm came within {timeout:?}"));
        park_until(Instant::now().checked_add(timeout), |waker| self.poll_outcome(waker)).ok_or_else(late)?
    }

    /// Like [`wait`](Receipt::wait), and returns how many of the message's queues dropped it as a duplicate.
    /// It does not park once the outcome is known, so a task can call it after `(&mut receipt).await`.
    ///
    /// ```
    /// let jobs = leveret::Engine::in_memory().queue("jobs").deduplicate(true).declare()?;
    /// let job = leveret::Message::builder("resize").deduplication_key("42.png").build()?;
    ///
    /// assert_eq!(jobs.publish_confirmed(job.clone()).duplicate_count()?, 0);
    /// assert_eq!(jobs.publish_confirmed(job).duplicate_count()?, 1);
    /// # Ok::<(), leveret::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`wait`](Receipt::wait).
    pub fn duplicate_count(&mut self) -> Result<usize, Error> {
        if self.is_routed_remotely.is_some() {
            return Err(unsupported("counting duplicates"));
        }
        block_on(&mut *self).map(|()| self.duplicates)
    }

    fn poll_outcome(&mut self, waker: &Waker) -> Poll<Result<(), Error>> {
        let verdict: Verdict = match &mut self.state {
            State::Waiting(receipt) => ready!(receipt.poll(waker)),
            State::Remote(confirmation) => {
                let outcome = ready!(Pin::new(confirmation).poll(&mut Context::from_waker(waker)));
                let is_unrouted = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound);
                (self.state, self.is_routed_remotely) = (State::Done(outcome.clone()), Some(!is_unrouted));
                return Poll::Ready(outcome);
            }
            State::Done(outcome) => return Poll::Ready(outcome.clone()),
        };
        let refuser = verdict.refused.iter().find(|index| !verdict.deleted.contains(index));
        let outcome = match refuser {
            _ if verdict.failed => Err(self.why_failed()),
            Some(index) => Err(full(&self.queues[*index as usize])),
            None if verdict.deleted.len() == self.queues.len() => {
                self.queues[0].ended().cloned().map_or(Ok(()), Err)
            }
            None => Ok(()),
        };
        (self.state, self.duplicates) = (State::Done(outcome.clone()), verdict.duplicates.len());
        Poll::Ready(outcome)
    }

    fn why_failed(&self) -> Error {
        let mut ends = self.queues.iter().filter_map(|queue| queue.ended());
        ends.find(|end| end.kind() != ErrorKind::Deleted).cloned().unwrap_or_else(|| {
            Error::new(ErrorKind::Io, "the message could not be written to disk; the log says why")
        })
    }
}

impl Future for Receipt {
    type Output = Result<(), Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let outcome = ready!(self.poll_outcome(context.waker()));
        poll_budget(context.waker()).map(|()| outcome)
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipt").field("queue_count", &self.queue_count()).finish_non_exhaustive()
    }
}
