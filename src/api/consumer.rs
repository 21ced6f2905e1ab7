//! Receiving deliveries, on a thread or in a task.

use std::fmt;
use std::future::poll_fn;
use std::hint::spin_loop;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::thread;
use std::time::{Duration, Instant};

use futures_core::{FusedStream, Stream};

use super::Delivery;
use super::delivery::Source;
use crate::engine::Owner;
use crate::engine::queues::{End, Entry, Subscription};
use crate::error::{Error, ErrorKind};
use crate::sync::{BiasedOwner, block_on, park_until};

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

/// Receives a share of a queue's messages. [`Queue::consumer`](crate::Queue::consumer) starts one.
///
/// The queue sends to its consumers in turn, skipping those that are at their prefetch. Dropping a
/// consumer cancels it and puts back, unmarked, what it had been sent but had not received. Deliveries
/// that it had received can still be settled.
///
/// ```
/// use std::thread;
///
/// let jobs = leveret::Engine::in_memory().queue("jobs").declare()?;
/// let mut consumer = jobs.consumer().prefetch(16).start()?;
/// let worker = thread::spawn(move || {
///     while let Ok(delivery) = consumer.recv() {
///         println!("{}", delivery.body().escape_ascii());
///         delivery.ack();
///     }
/// });
///
/// jobs.publish("resize 42.png")?;
/// jobs.delete()?;
/// worker.join().unwrap();
/// # Ok::<(), leveret::Error>(())
/// ```
///
/// It is also a [`Stream`] that needs no particular runtime. The stream gives the error that ended the
/// consumer once, and then `None`.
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
    subscription: Subscription,
    wait: Wait,
    /// How many more times the thread lets deliveries gather before it looks at its ring.
    gathers_left: u8,
    /// Whether the stream has given its error.
    is_terminated: bool,
    pub(super) source: BiasedOwner<Source>,
}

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

impl Consumer {
    pub(super) fn new(subscription: Subscription, wait: Wait, owner: &Arc<Owner>) -> Consumer {
        let auto_ack: bool = subscription.subscriber().spec.auto_ack;
        let source: BiasedOwner<Source> =
            BiasedOwner::new(Source::new(subscription.acker().clone(), auto_ack, owner));
        Consumer { subscription, wait, gathers_left: 0, is_terminated: false, source }
    }

    /// Its name, by which [`Queue::cancel_consumer`](crate::Queue::cancel_consumer) finds it.
    #[must_use]
    pub fn tag(&self) -> &str {
        &self.subscription.subscriber().spec.tag
    }

    /// Waits for the next delivery. A consumer at its prefetch gets none until it settles one.
    ///
    /// # Errors
    ///
    /// Why there will never be another: [`Cancelled`](ErrorKind::Cancelled),
    /// [`ConsumerTimedOut`](ErrorKind::ConsumerTimedOut), [`Deleted`](ErrorKind::Deleted) or [`Closed`](ErrorKind::Closed).
    #[inline(always)]
    pub fn recv(&mut self) -> Result<Delivery, Error> {
        if self.gathers_left > 0 && !self.subscription.knows_of_more() {
            self.gather();
        }
        loop {
            if let Some(entry) = self.subscription.pop() {
                return Ok(Delivery::new(entry, self.source.new_ref()));
            }
            self.wait_for_delivery(None)?;
        }
    }

    /// The next delivery, or `None` if the queue has no message for this consumer now.
    ///
    /// It does not wait for a message to be published. If none has arrived, it does wait while another thread
    /// is at work on the queue or the backlog is being read from disk, as either may bring one.
    ///
    /// # Errors
    ///
    /// As for [`recv`](Consumer::recv).
    #[inline]
    pub fn try_recv(&mut self) -> Result<Option<Delivery>, Error> {
        if !self.subscription.has_news() {
            self.subscription.catch_up().map(block_on);
        }
        self.take_arrived()
    }

    #[inline]
    fn take_arrived(&mut self) -> Result<Option<Delivery>, Error> {
        self.subscription.try_next().transpose().map(|next| self.open(next)).transpose()
    }

    /// Waits at most `timeout` for the next delivery.
    ///
    /// # Errors
    ///
    /// As for [`recv`](Consumer::recv), and [`TimedOut`](ErrorKind::TimedOut), after which the consumer
    /// still runs.
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<Delivery, Error> {
        let deadline: Option<Instant> = Instant::now().checked_add(timeout);
        let late = || Error::new(ErrorKind::TimedOut, format!("no delivery came within {timeout:?}"));
        if !self.subscription.has_news() {
            self.wait_for_delivery(deadline)?;
        }
        self.take_arrived()?.ok_or_else(late)
    }

    /// Awaits the next delivery. Dropping the future loses nothing, so it is safe in a `select!`.
    ///
    /// # Errors
    ///
    /// As for [`recv`](Consumer::recv).
    pub async fn recv_async(&mut self) -> Result<Delivery, Error> {
        poll_fn(|context| self.poll_recv(context.waker())).await
    }

    /// Changes its [`prefetch`](crate::ConsumerBuilder::prefetch). It keeps what it holds above a lower one.
    pub fn set_prefetch(&self, deliveries: u32) {
        self.source.acker.set_prefetch(deliveries);
    }

    /// Has the queue send no more. It still gets what it had been sent, and then
    /// [`Cancelled`](ErrorKind::Cancelled).
    pub fn cancel(&self) {
        // An error means that the queue has stopped, which the next receive reports.
        drop(block_on(self.source.acker.cancel()));
    }

    #[inline]
    fn poll_recv(&mut self, waker: &Waker) -> Poll<Result<Delivery, Error>> {
        self.subscription.poll_next(waker).map(|next| self.open(next))
    }

    #[inline]
    fn open(&mut self, next: Result<Entry, End>) -> Result<Delivery, Error> {
        match next {
            Ok(entry) => Ok(Delivery::new(entry, self.source.new_ref())),
            Err(end) => Err(end.to_error(self.tag())),
        }
    }

    /// Returns once there is a delivery to take, or `deadline` has passed.
    #[inline(never)]
    fn wait_for_delivery(&mut self, deadline: Option<Instant>) -> Result<(), Error> {
        if !self.spin(deadline) {
            park_until(deadline, |waker| self.subscription.poll_news(waker));
        }
        self.subscription.end().map_or(Ok(()), |end| Err(end.to_error(self.tag())))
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
        if will_park && self.subscription.is_streaming() {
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

impl Stream for Consumer {
    type Item = Result<Delivery, Error>;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.is_terminated {
            return Poll::Ready(None);
        }
        let next: Result<Delivery, Error> = ready!(self.poll_recv(context.waker()));
        self.is_terminated = next.is_err();
        Poll::Ready(Some(next))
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
            .field("queue", &self.source.acker.queue().name)
            .field("tag", &self.tag())
            .finish_non_exhaustive()
    }
}
