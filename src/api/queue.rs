//! A queue's handle, and publishing to it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::deadline::{Deadline, yield_now_and_then};
use super::grant::Grant;
use super::place::{Place, QueuePlace};
use super::{Receipt, Refused};
use crate::error::Error;
use crate::message::Message;
use crate::sync::block_on;

/// The most messages that share one turn.
const MAX_BATCH: usize = 1 << 20;

/// A handle on a queue. [`Engine::queue`](crate::Engine::queue) declares one.
///
/// Clones are cheap, and any number of threads may use one at once. A handle keeps the engine alive and
/// names one incarnation of a queue: once that is deleted, every call fails with
/// [`Deleted`](crate::ErrorKind::Deleted), even if a new queue has the name. After
/// [`Engine::close`](crate::Engine::close) they fail with [`Closed`](crate::ErrorKind::Closed).
///
/// ```
/// let engine = leveret::Engine::in_memory();
/// let jobs = engine.queue("jobs").declare()?;
///
/// jobs.publish("resize 42.png")?;
///
/// let delivery = jobs.get()?.expect("one is waiting");
/// assert_eq!(delivery.body(), b"resize 42.png");
/// delivery.ack();
/// # Ok::<(), leveret::Error>(())
/// ```
#[derive(Clone)]
pub struct Queue {
    pub(super) place: QueuePlace,
    pub(super) grant: Arc<Grant>,
}

impl Queue {
    /// `engine` is the grant of the engine that gives the handle out.
    pub(super) fn new(place: QueuePlace, engine: &Arc<Grant>) -> Queue {
        let grant = match &place {
            Place::Local(local) => engine.narrowed_to(local.queue.id),
            Place::Remote(_) => Arc::clone(engine),
        };
        Queue { place, grant }
    }

    pub(super) fn check_open(&self) -> Result<(), Error> {
        match &self.place {
            Place::Local(local) => local.check_open(),
            Place::Remote(remote) => remote.target.check_alive(),
        }
    }

    /// Its name.
    #[must_use]
    pub fn name(&self) -> &str {
        self.place.name()
    }

    /// Publishes text, bytes or a [`Message`] straight to this queue.
    ///
    /// `Ok` means that the message has its place in the order, not that it is on disk: for that, see
    /// [`publish_confirmed`](Queue::publish_confirmed). The call waits for a verdict only if the queue
    /// can refuse, and waits a moment if publishers have outrun the engine.
    ///
    /// # Errors
    ///
    /// - [`QueueFull`](crate::ErrorKind::QueueFull) at a length limit that [refuses](crate::Overflow).
    /// - [`ResourceLimit`](crate::ErrorKind::ResourceLimit) at the memory or free-disk limit. It does not wait
    ///   there, as this thread may be the only consumer. At the memory limit, a thread can still forward as
    ///   much as it holds in unsettled deliveries.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the body is too large or the expiration too long.
    #[inline]
    pub fn publish(&self, message: impl Into<Message>) -> Result<(), Error> {
        match &self.place {
            Place::Local(local) => local.publish(message.into()),
            Place::Remote(remote) => remote.publish("", message.into()).map(drop),
        }
    }

    /// Like [`publish`](Queue::publish), but where that would park the thread this yields to the runtime.
    ///
    /// The message is sent at the first poll, and dropping the future does not take it back. The future
    /// is usually ready at once. One in 128 yields, so that a task which only publishes starves no other.
    ///
    /// # Errors
    ///
    /// As for [`publish`](Queue::publish).
    pub async fn publish_async(&self, message: impl Into<Message>) -> Result<(), Error> {
        match &self.place {
            Place::Local(local) => local.publish_async(message.into()).await?,
            Place::Remote(remote) => remote.publish_async("", message.into()).await.map(drop)?,
        }
        yield_now_and_then().await;
        Ok(())
    }

    /// Like [`publish`](Queue::publish), but waits up to `timeout` for room, as a bounded channel's sender does.
    /// Publishers that wait get room in the order in which they came. It waits out the memory and free-disk limits
    /// too. `Duration::MAX` waits for ever.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let jobs = leveret::Engine::in_memory().queue("jobs").max_length(1).declare()?;
    /// let worker = jobs.consumer().prefetch(1).spawn(|job| job.ack())?;
    ///
    /// for number in 0..100_u32 {
    ///     jobs.publish_timeout(number.to_le_bytes(), Duration::from_secs(60))?;
    /// }
    /// # Ok::<(), leveret::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`publish`](Queue::publish), with [`TimedOut`](crate::ErrorKind::TimedOut) in place of a refusal. The
    /// message is handed back. One that even the empty queue would refuse gives [`QueueFull`](crate::ErrorKind::QueueFull).
    pub fn publish_timeout(&self, message: impl Into<Message>, timeout: Duration) -> Result<(), Refused> {
        Deadline::block_on(timeout, |deadline| self.publish_by(message.into(), deadline))
    }

    /// [`publish_timeout`](Queue::publish_timeout), for a task. A future that is dropped gives up its place in the line,
    /// and has not published, so it is safe in a `select!`. With a remote engine, a try that is under way may succeed.
    pub async fn publish_timeout_async(
        &self,
        message: impl Into<Message>,
        timeout: Duration,
    ) -> Result<(), Refused> {
        let (message, deadline) = (message.into(), Deadline::after(timeout));
        yield_now_and_then().await;
        self.publish_by(message, deadline).await
    }

    async fn publish_by(&self, message: Message, deadline: Deadline) -> Result<(), Refused> {
        let sent = match &self.place {
            Place::Local(local) => local.publish_when_room(&message, deadline).await,
            Place::Remote(remote) => remote.publish_when_room("", &message, deadline).await.map(drop),
        };
        sent.map_err(|error| Refused { error, unsent: message })
    }

    /// Like [`publish`](Queue::publish), but hands back a message that it did not send, and never waits for
    /// the engine to catch up. On a queue that can refuse it does wait for the verdict, which takes as long
    /// as the work that other threads have given the queue before it.
    ///
    /// # Errors
    ///
    /// As for [`publish`](Queue::publish), and [`WouldBlock`](crate::ErrorKind::WouldBlock) if publishers have
    /// outrun the engine.
    pub fn try_publish(&self, message: impl Into<Message>) -> Result<(), Refused> {
        match &self.place {
            Place::Local(local) => local.try_publish(message.into()),
            Place::Remote(remote) => remote.try_publish(message.into()),
        }
    }

    /// Publishes up to 1,048,576 messages in one turn of the queue, with no other publisher's between them. A
    /// remote engine keeps their order, but may let others' come between.
    ///
    /// # Errors
    ///
    /// As for [`publish`](Queue::publish), with the messages that did not go in. A full queue takes what
    /// it has room for; any other error stops the whole batch.
    pub fn publish_batch<M: Into<Message>>(
        &self,
        messages: impl IntoIterator<Item = M>,
    ) -> Result<(), Refused<Vec<Message>>> {
        block_on(self.send_batch(messages.into_iter().map(Into::into).collect()))
    }

    /// [`publish_batch`](Queue::publish_batch), for a task.
    pub async fn publish_batch_async<M: Into<Message>>(
        &self,
        messages: impl IntoIterator<Item = M>,
    ) -> Result<(), Refused<Vec<Message>>> {
        let messages = messages.into_iter().map(Into::into).collect();
        let sent = self.send_batch(messages).await;
        yield_now_and_then().await;
        sent
    }

    async fn send_batch(&self, messages: Vec<Message>) -> Result<(), Refused<Vec<Message>>> {
        if messages.len() > MAX_BATCH {
            let error =
                Error::invalid(format!("a batch has {} messages; the limit is {MAX_BATCH}", messages.len()));
            return Err(Refused { error, unsent: messages });
        }
        match &self.place {
            Place::Local(local) => local.publish_batch(messages).await,
            Place::Remote(remote) => remote.publish_batch(messages).await,
        }
    }

    /// Publishes, and returns a [`Receipt`] that completes once the message is safe: on disk, if it is
    /// persistent and the queue durable.
    ///
    /// The call itself never waits, so it suits async code too. Receipts that are outstanding together
    /// share their syncs, and waiting for them is what paces the publisher: once more waits to be written
    /// than the memory limit allows, further receipts fail with
    /// [`ResourceLimit`](crate::ErrorKind::ResourceLimit).
    ///
    /// ```
    /// # let folder = tempfile::tempdir().unwrap();
    /// let engine = leveret::Engine::open(folder.path())?;
    /// let orders = engine.queue("orders").declare()?;
    ///
    /// let receipts = ["tea", "milk", "sugar"].map(|order| orders.publish_confirmed(order));
    /// for receipt in receipts {
    ///     receipt.wait()?;
    /// }
    /// # Ok::<(), leveret::Error>(())
    /// ```
    pub fn publish_confirmed(&self, message: impl Into<Message>) -> Receipt {
        match &self.place {
            Place::Local(local) => local.publish_confirmed(message.into()),
            Place::Remote(remote) => Receipt::remote(remote.publish_confirmed("", message.into())),
        }
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue")
            .field("name", &self.name())
            .field("virtual_host", self.place.host().name())
            .finish()
    }
}
