//! Running an async handler over a queue's messages.

use std::fmt;
use std::future::{pending, poll_fn};
use std::panic::AssertUnwindSafe;
use std::task::{Poll, ready};
use std::time::Duration;

use futures_timer::Delay;
use futures_util::future::{BoxFuture, select};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tracing::{Instrument, Span};

use super::consumer::is_orderly;
use super::deadline::Deadline;
use super::place::Place;
use super::trace::scoped;
use super::typed::reject_undecodable;
use super::{Consumer, ConsumerBuilder, Delivery, Job, Queue, TraceContext};
use crate::error::{Error, ErrorKind};
use crate::message::Message;

/// The wait after an attempt could not be recorded, or a start found no broker. Either would otherwise fail again at once.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Calls an async handler with each message of a queue, several at a time. [`Queue::worker`] and
/// [`TypedQueue::worker`](crate::TypedQueue::worker) make one.
///
/// `Ok` acks the message. `Err` or a panic is logged, and gives it back as a failure, so the queue's
/// [retry](crate::QueueBuilder::retry) and [delivery limit](crate::QueueBuilder::delivery_limit) say what comes next.
/// Without those it is tried again at once, and for ever.
///
/// It needs no particular runtime. Its handlers share the task that awaits [`run`](Worker::run), so to use more
/// cores, spawn several workers. Each handler runs in a `tracing` span called `job`, and in its message's
/// [`TraceContext`].
///
/// ```
/// # futures::executor::block_on(async {
/// let jobs = leveret::Engine::in_memory().queue("jobs").delivery_limit(3).declare_async().await?;
/// jobs.publish_async("resize 42.png").await?;
/// jobs.close_async().await?;
///
/// jobs.worker()
///     .concurrency(8)
///     .run(async |message, job| {
///         println!("attempt {} at {}", job.attempt(), str::from_utf8(message.body())?);
///         Ok::<(), leveret::BoxError>(())
///     })
///     .await?;
///
/// assert_eq!(jobs.totals_async().await?.acked, 1);
/// # Ok::<(), leveret::Error>(())
/// # }).unwrap();
/// ```
#[must_use = "a worker does nothing until `run` is awaited"]
pub struct Worker<T = Message> {
    consumer: ConsumerBuilder,
    decode: Box<Decode<T>>,
    concurrency: u32,
    counts_crashes: bool,
    shutdown: BoxFuture<'static, ()>,
    grace: Duration,
}

type Decode<T> = dyn Fn(&Message) -> Result<T, Error> + Send + Sync;

/// Releases a job whose handler is dropped before it has finished.
struct Unfinished(Job);

impl Queue {
    /// Begins to describe a worker whose handler gets the messages.
    pub fn worker(&self) -> Worker {
        Worker::new(self.consumer(), |message| Ok(message.clone()))
    }
}

impl<T> Worker<T> {
    pub(super) fn new(
        consumer: ConsumerBuilder,
        decode: impl Fn(&Message) -> Result<T, Error> + Send + Sync + 'static,
    ) -> Worker<T> {
        let (decode, shutdown) = (Box::new(decode), pending().boxed());
        Worker { consumer, decode, concurrency: 1, counts_crashes: false, shutdown, grace: Duration::MAX }
    }

    /// Sets how many handlers may run at once. The default is 1. It is also the prefetch, so no message waits in a
    /// busy worker while another is idle.
    pub fn concurrency(self, handlers: u32) -> Worker<T> {
        Worker { concurrency: handlers, ..self }
    }

    /// Sets [`ConsumerBuilder::timeout`]. When a job passes it, all that the worker holds goes back to the queue. The
    /// handlers run on, what they return no longer counts, and the worker takes new jobs as they finish.
    pub fn timeout(self, timeout: Duration) -> Worker<T> {
        Worker { consumer: self.consumer.timeout(timeout), ..self }
    }

    /// Has each attempt [recorded](Delivery::record_attempt) before its handler runs, so that a job which kills the
    /// process reaches the delivery limit too. The jobs that ran beside it also use up an attempt.
    pub fn count_crashes(self, counts_crashes: bool) -> Worker<T> {
        Worker { counts_crashes, ..self }
    }

    /// Has the worker take no more jobs once `signal` is ready, and give those that are running `grace` to finish.
    /// After that they are dropped, and their messages go back with no attempt used.
    pub fn shutdown_on(self, signal: impl Future + Send + 'static, grace: Duration) -> Worker<T> {
        Worker { shutdown: signal.map(drop).boxed(), grace, ..self }
    }

    /// Works until the [shutdown](Worker::shutdown_on), or until its consumer is cancelled or has
    /// [drained](ErrorKind::Drained) the queue. Dropping the future is a shutdown with no grace.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](ErrorKind::TimedOut) if jobs were still running at the end of the grace,
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a concurrency of zero, and those of
    /// [`ConsumerBuilder::start`] and [`Consumer::recv`].
    pub async fn run<F, E>(self, handler: impl Fn(T, Job) -> F) -> Result<(), Error>
    where
        F: Future<Output = Result<(), E>>,
        E: fmt::Display,
    {
        let Worker { consumer: options, decode, concurrency, counts_crashes, mut shutdown, grace } = self;
        if concurrency == 0 {
            return Err(Error::invalid("a worker needs a concurrency of at least 1"));
        }
        if counts_crashes && let Place::Remote(remote) = &options.queue {
            remote.link.check_extensions("counting crashes")?;
        }
        let options = options.prefetch(concurrency);
        // A start may wait for a broker. The handlers and the shutdown do not wait with it.
        let mut starting = Some(options.clone().start_async().boxed());
        let (mut consumer, mut running) = (None::<Consumer>, FuturesUnordered::new());
        let end = loop {
            let next = poll_fn(|context| {
                while let Poll::Ready(Some(())) = running.poll_next_unpin(context) {}
                if shutdown.poll_unpin(context).is_ready() {
                    return Poll::Ready(None);
                }
                if let Some(start) = &mut starting {
                    consumer = Some(ready!(start.poll_unpin(context))?);
                    starting = None;
                }
                let consumer = consumer.as_mut().filter(|_| running.len() < concurrency as usize);
                consumer.map_or(Poll::Pending, |consumer| consumer.poll_recv(context.waker()).map(Some))
            });
            match next.await {
                Some(Ok(delivery)) => {
                    running.push(work(Unfinished(Job::new(delivery)), counts_crashes, &*decode, &handler));
                }
                // A worker that has run outlasts any outage, as its consumer would have.
                Some(Err(error))
                    if error.kind() == ErrorKind::ConsumerTimedOut
                        || (error.kind() == ErrorKind::Io && starting.is_some() && consumer.is_some()) =>
                {
                    tracing::warn!(queue = ?options.queue.name(), "a worker starts again: {error}");
                    let pause = if error.kind() == ErrorKind::Io { RETRY_PAUSE } else { Duration::ZERO };
                    let again = options.clone();
                    starting = Some(Delay::new(pause).then(|()| again.start_async()).boxed());
                }
                Some(Err(error)) => break Some(error),
                None => break None,
            }
        };
        drop((starting, consumer));
        // The grace begins only with the shutdown.
        if end.is_some() {
            select(running.by_ref().collect::<()>(), shutdown).await;
        }
        let rest = Deadline::after(grace).bound("jobs", running.by_ref().collect::<()>()).await;
        if rest.is_err() {
            let text =
                format!("{} jobs were still running after {grace:?}, and have gone back", running.len());
            return Err(Error::new(ErrorKind::TimedOut, text));
        }
        end.filter(|error| !is_orderly(error)).map_or(Ok(()), Err)
    }
}

async fn work<T, F, E>(
    unfinished: Unfinished,
    counts_crashes: bool,
    decode: &Decode<T>,
    handler: &impl Fn(T, Job) -> F,
) where
    F: Future<Output = Result<(), E>>,
    E: fmt::Display,
{
    let Unfinished(job) = &unfinished;
    if let Some(recorded) = counts_crashes.then(|| job.look(Delivery::has_attempt)).flatten() {
        match recorded.await {
            Ok(true) => {}
            Ok(false) => {
                job.take_delivery().into_iter().for_each(Delivery::nack);
                return tracing::error!("a job has reached its delivery limit by crashes");
            }
            Err(error) => {
                tracing::error!("a job goes back, as its attempt was not recorded: {error}");
                return Delay::new(RETRY_PAUSE).await;
            }
        }
    }
    let trace = job.message().trace_context();
    let span = job.look(|delivery| {
        tracing::info_span!(
            "job",
            queue = ?delivery.queue(),
            trace_id = trace.as_ref().map(TraceContext::trace_id),
            message_id = delivery.message().message_id(),
        )
    });
    let span = span.unwrap_or_else(Span::none);
    let handled = async {
        let running = match decode(job.message()) {
            Ok(value) => handler(value, job.clone()),
            Err(error) => {
                job.take_delivery().into_iter().for_each(|delivery| reject_undecodable(delivery, &error));
                return Ok(());
            }
        };
        running.await.map_err(|error| error.to_string())
    };
    let outcome = AssertUnwindSafe(scoped(trace, handled)).catch_unwind().instrument(span.clone()).await;
    let delivery = job.take_delivery();
    match outcome.unwrap_or_else(|_| Err("its handler panicked".into())) {
        Ok(()) => delivery.into_iter().for_each(Delivery::ack),
        Err(reason) => tracing::warn!(parent: &span, attempt = job.attempt(), ?reason, "a job has failed"),
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.0.take_delivery().into_iter().for_each(Delivery::release);
    }
}

impl<T> fmt::Debug for Worker<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("queue", self.consumer.queue.name())
            .field("concurrency", &self.concurrency)
            .finish_non_exhaustive()
    }
}
