//! Receiving deliveries, on a thread or in a task.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use futures_core::{FusedStream, Stream};

use super::deadline::TASK_BUDGET;
use super::delivery::Source;
use super::place::{LocalQueue, Place, Remote};
use super::wait::LocalFeed;
use super::{Delivery, Wait};
use crate::engine::queues::{Entry, Subscription};
use crate::error::{Error, ErrorKind};
use crate::remote;
use crate::sync::{BiasedOwner, block_on, park_until};

/// Receives a share of a queue's messages. [`Queue::consumer`](crate::Queue::consumer) starts one.
///
/// The queue sends to its consumers in turn, skipping those that are at their prefetch. Dropping a
/// consumer cancels it and puts back, unmarked, what it had been sent but had not received. Deliveries
/// that it had received can still be settled.
///
/// As a channel's receiver does, it ends when nothing more can come. That is when its queue has no message that is
/// ready, delayed or unsettled, and is either [closed](crate::Queue::close) or out of reach: no handle is left on the
/// engine, on the queue, or on an exchange or queue that leads to it.
///
/// ```
/// use std::thread;
///
/// let jobs = leveret::Engine::in_memory().queue("jobs").declare()?;
/// let consumer = jobs.consumer().prefetch(16).start()?;
/// let worker = thread::spawn(move || {
///     for delivery in consumer {
///         println!("{}", delivery.body().escape_ascii());
///         delivery.ack();
///     }
/// });
///
/// jobs.publish("resize 42.png")?;
/// drop(jobs);
/// worker.join().unwrap();
/// # Ok::<(), leveret::Error>(())
/// ```
///
/// It is also a [`Stream`] that needs no particular runtime. The stream gives the error that ended the
/// consumer once, unless that is [`Drained`](ErrorKind::Drained), and then `None`.
///
/// ```
/// use futures::StreamExt;
///
/// # futures::executor::block_on(async {
/// # let jobs = leveret::Engine::in_memory().queue("jobs").declare()?;
/// # jobs.publish("resize 42.png")?;
/// let mut consumer = jobs.consumer().start()?;
/// # consumer.cancel();
/// while let Some(Ok(delivery)) = consumer.next().await {
///     delivery.ack();
/// }
/// # Ok::<(), leveret::Error>(())
/// # }).unwrap();
/// ```
#[must_use = "dropping a consumer cancels it"]
pub struct Consumer {
    feed: Place<LocalFeed, remote::Subscription>,
    /// How many more deliveries a task gets before it is made to yield.
    budget: u8,
    /// Whether the stream has ended.
    is_terminated: bool,
    pub(super) source: BiasedOwner<Source>,
}

/// Whether a consumer that has ended with `error` has done so because somebody meant it to.
pub(super) fn is_orderly(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Drained)
}

pub(super) fn no_delivery(timeout: Duration) -> Error {
    Error::new(ErrorKind::TimedOut, format!("no delivery came within {timeout:?}"))
}

impl Consumer {
    pub(super) fn local(subscription: Subscription, wait: Wait, queue: &LocalQueue) -> Consumer {
        let source =
            Source::local(subscription.acker().clone(), subscription.subscriber().spec.auto_ack, queue);
        Consumer::new(Place::Local(LocalFeed::new(subscription, wait)), source)
    }

    pub(super) fn remote(subscription: remote::Subscription, queue: &Remote) -> Consumer {
        let (settler, canceller) = (subscription.settler(), subscription.canceller());
        let source = Source::remote(settler, Some(canceller), subscription.spec().auto_ack, queue);
        Consumer::new(Place::Remote(subscription), source)
    }

    fn new(feed: Place<LocalFeed, remote::Subscription>, source: Source) -> Consumer {
        Consumer { feed, budget: TASK_BUDGET, is_terminated: false, source: BiasedOwner::new(source) }
    }

    /// Its name, by which [`Queue::cancel_consumer`](crate::Queue::cancel_consumer) finds it.
    #[must_use]
    pub fn tag(&self) -> &str {
        match &self.feed {
            Place::Local(feed) => &feed.subscription.subscriber().spec.tag,
            Place::Remote(subscription) => &subscription.spec().tag,
        }
    }

    /// The name of its queue.
    #[must_use]
    pub fn queue(&self) -> &str {
        self.source.queue_name()
    }

    /// Waits for the next delivery. A consumer at its prefetch gets none until it settles one.
    ///
    /// # Errors
    ///
    /// Why there will never be another: [`Drained`](ErrorKind::Drained), [`Cancelled`](ErrorKind::Cancelled),
    /// [`ConsumerTimedOut`](ErrorKind::ConsumerTimedOut), [`Deleted`](ErrorKind::Deleted) or [`Closed`](ErrorKind::Closed).
    #[inline(always)]
    pub fn recv(&mut self) -> Result<Delivery, Error> {
        let Place::Local(feed) = &mut self.feed else { return self.recv_remote() };
        feed.let_gather();
        loop {
            if let Some(next) = feed.subscription.front() {
                return Ok(Delivery::take(next, self.source.new_ref()));
            }
            feed.wait()?;
        }
    }

    #[inline(never)]
    fn recv_remote(&mut self) -> Result<Delivery, Error> {
        loop {
            if let Some(delivery) = self.recv_by(None)? {
                return Ok(delivery);
            }
        }
    }

    /// Waits for the next delivery, and gives `None` at `deadline`.
    #[inline(never)]
    fn recv_by(&mut self, deadline: Option<Instant>) -> Result<Option<Delivery>, Error> {
        match &mut self.feed {
            Place::Local(feed) if feed.subscription.has_news() => {}
            Place::Local(feed) => feed.wait_for_news(deadline),
            Place::Remote(_) => {
                if let Some(delivery) = self.take_arrived()? {
                    return Ok(Some(delivery));
                }
                return park_until(deadline, |waker| self.poll_arrival(waker)).transpose();
            }
        }
        self.take_arrived()
    }

    /// The next delivery, or `None` if the queue has no message for this consumer now.
    ///
    /// It does not wait for a message to be published. If none has arrived, it does wait while another thread
    /// is at work on the queue or the backlog is being read from disk, as either may bring one. With a remote
    /// engine it then waits for the broker to deal with what this process has sent.
    ///
    /// # Errors
    ///
    /// As for [`recv`](Consumer::recv).
    #[inline]
    pub fn try_recv(&mut self) -> Result<Option<Delivery>, Error> {
        match &mut self.feed {
            Place::Local(feed) if feed.subscription.has_news() => {}
            Place::Local(feed) => drop(feed.subscription.catch_up().map(block_on)),
            Place::Remote(subscription) => block_on(subscription.catch_up()),
        }
        self.take_arrived()
    }

    #[inline]
    pub(super) fn take_arrived(&mut self) -> Result<Option<Delivery>, Error> {
        let entry: Option<Entry> = match &mut self.feed {
            Place::Local(feed) => feed.subscription.try_next().map_err(|end| end.to_error(self.tag()))?,
            Place::Remote(subscription) => match subscription.poll_next(None) {
                Poll::Ready(next) => Some(next?),
                Poll::Pending => None,
            },
        };
        Ok(entry.map(|entry| Delivery::new(entry, self.source.new_ref())))
    }

    /// Waits at most `timeout` for the next delivery.
    ///
    /// # Errors
    ///
    /// As for [`recv`](Consumer::recv), and [`TimedOut`](ErrorKind::TimedOut), after which the consumer
    /// still runs.
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<Delivery, Error> {
        self.recv_by(Instant::now().checked_add(timeout))?.ok_or_else(|| no_delivery(timeout))
    }

    /// Awaits the next delivery. Dropping the future loses nothing, so it is safe in a `select!`. After 128
    /// deliveries in a row it yields once, so that a long backlog starves no other task.
    ///
    /// # Errors
    ///
    /// As for [`recv`](Consumer::recv).
    pub async fn recv_async(&mut self) -> Result<Delivery, Error> {
        poll_fn(|context| self.poll_recv(context.waker())).await
    }

    /// Waits for one delivery, and adds it and those that have arrived behind it to `buffer`, up to `limit` in all.
    /// Returns how many that was. The prefetch has to be at least as large as the batches that are wanted.
    ///
    /// ```
    /// let rows = leveret::Engine::in_memory().queue("rows").declare()?;
    /// let mut writer = rows.consumer().start()?;
    /// rows.publish_batch(["a", "b", "c"])?;
    ///
    /// let mut batch = Vec::new();
    /// assert_eq!(writer.recv_many(&mut batch, 50)?, 3);
    /// leveret::Delivery::ack_all(batch.drain(..));
    /// # Ok::<(), leveret::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`recv`](Consumer::recv), if there was not even one.
    pub fn recv_many(&mut self, buffer: &mut Vec<Delivery>, limit: usize) -> Result<usize, Error> {
        if limit == 0 { Ok(0) } else { self.recv().map(|first| self.fill(first, buffer, limit)) }
    }

    /// [`recv_many`](Consumer::recv_many), for a task. It is safe in a `select!`.
    pub async fn recv_many_async(
        &mut self,
        buffer: &mut Vec<Delivery>,
        limit: usize,
    ) -> Result<usize, Error> {
        if limit == 0 {
            return Ok(0);
        }
        let count = self.recv_async().await.map(|first| self.fill(first, buffer, limit))?;
        self.budget = self.budget.saturating_sub((count - 1).try_into().unwrap_or(u8::MAX));
        Ok(count)
    }

    fn fill(&mut self, first: Delivery, buffer: &mut Vec<Delivery>, limit: usize) -> usize {
        let before = buffer.len();
        buffer.push(first);
        // An error is there again for the next call.
        buffer.extend(std::iter::from_fn(|| self.take_arrived().ok()?).take(limit - 1));
        buffer.len() - before
    }

    /// Changes its [`prefetch`](crate::ConsumerBuilder::prefetch). It keeps what it holds above a lower one.
    pub fn set_prefetch(&self, deliveries: u32) {
        match &self.feed {
            Place::Local(feed) => feed.subscription.acker().set_prefetch(deliveries),
            Place::Remote(subscription) => subscription.set_prefetch(deliveries),
        }
    }

    /// Has the queue send no more. It still gets what it had been sent, and then
    /// [`Cancelled`](ErrorKind::Cancelled).
    pub fn cancel(&self) {
        block_on(self.cancel_async());
    }

    /// [`cancel`](Consumer::cancel), for a task.
    pub fn cancel_async(&self) -> impl Future<Output = ()> + use<> {
        self.source.cancel()
    }

    /// [`poll_arrival`](Consumer::poll_arrival), within a task's budget.
    #[inline]
    pub(super) fn poll_recv(&mut self, waker: &Waker) -> Poll<Result<Delivery, Error>> {
        let next = match self.budget {
            0 => {
                waker.wake_by_ref();
                Poll::Pending
            }
            _ => self.poll_arrival(waker),
        };
        self.budget = if next.is_ready() { self.budget - 1 } else { TASK_BUDGET };
        next
    }

    #[inline]
    pub(super) fn poll_arrival(&mut self, waker: &Waker) -> Poll<Result<Delivery, Error>> {
        let entry: Entry = match &mut self.feed {
            Place::Local(feed) => {
                ready!(feed.subscription.poll_next(waker)).map_err(|end| end.to_error(self.tag()))?
            }
            Place::Remote(subscription) => ready!(subscription.poll_next(Some(waker)))?,
        };
        Poll::Ready(Ok(Delivery::new(entry, self.source.new_ref())))
    }
}

/// What a stream gives for `next`. Notes in `is_terminated` that it is the last.
pub(super) fn stream_item<T>(next: Result<T, Error>, is_terminated: &mut bool) -> Option<Result<T, Error>> {
    *is_terminated = next.is_err();
    Some(next).filter(|next| !next.as_ref().is_err_and(|error| error.kind() == ErrorKind::Drained))
}

impl Stream for Consumer {
    type Item = Result<Delivery, Error>;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.is_terminated {
            return Poll::Ready(None);
        }
        self.poll_recv(context.waker()).map(|next| stream_item(next, &mut self.is_terminated))
    }
}

impl FusedStream for Consumer {
    fn is_terminated(&self) -> bool {
        self.is_terminated
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer")
            .field("queue", &self.queue())
            .field("tag", &self.tag())
            .finish_non_exhaustive()
    }
}
