//! A queue's handle: publishing to it, taking from it and ending it.

use std::fmt;
use std::iter::once;
use std::sync::Arc;

use super::delivery::Source;
use super::publish::{full, pace, publish_all_checked, publish_checked, set_defaults, unrouted};
use super::{ConsumerBuilder, Delivery, Receipt, Refused};
use crate::engine::Owner;
use crate::engine::publish::is_ahead;
use crate::engine::queues::{self, Fetched};
use crate::engine::topology::{Declared, Vhost};
use crate::error::{Error, ErrorKind};
use crate::message::{Head, Message};
use crate::session::{Publisher, holdings};
use crate::sync::{BiasedArc, block_on};

/// The most messages that share one turn.
const MAX_BATCH: usize = 1 << 20;

/// A handle on a queue. [`Engine::queue`](crate::Engine::queue) declares one.
///
/// Clones are cheap, and any number of threads may use one at once. A handle keeps the engine alive and
/// names one incarnation of a queue: once that is deleted, every call fails with
/// [`Deleted`](ErrorKind::Deleted), even if a new queue has the name. After
/// [`Engine::close`](crate::Engine::close) they fail with [`Closed`](ErrorKind::Closed).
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
    pub(super) queue: Arc<queues::Queue>,
    pub(super) vhost: Arc<Vhost>,
    pub(super) owner: Arc<Owner>,
}

impl Queue {
    pub(super) fn new(declared: &Declared, vhost: &Arc<Vhost>, owner: &Arc<Owner>) -> Queue {
        Queue { queue: Arc::clone(&declared.queue), vhost: Arc::clone(vhost), owner: Arc::clone(owner) }
    }

    /// Its name.
    #[must_use]
    pub fn name(&self) -> &str {
        &self.queue.name
    }

    /// Publishes text, bytes or a [`Message`] straight to this queue.
    ///
    /// `Ok` means that the message has its place in the order, not that it is on disk: for that, see
    /// [`publish_confirmed`](Queue::publish_confirmed). The call waits for a verdict only if the queue
    /// can refuse, and waits a moment if publishers have outrun the engine.
    ///
    /// # Errors
    ///
    /// - [`QueueFull`](ErrorKind::QueueFull) at a length limit that [refuses](crate::Overflow).
    /// - [`ResourceLimit`](ErrorKind::ResourceLimit) at the memory or free-disk limit. It does not wait
    ///   there, as this thread may be the only consumer. At the memory limit, a thread can still forward as
    ///   much as it holds in unsettled deliveries.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if the body is too large or the expiration too long.
    #[inline]
    pub fn publish(&self, message: impl Into<Message>) -> Result<(), Error> {
        let mut message: Message = message.into();
        self.prepare(&mut message)?;
        if let Err(message) = self.queue.publish_one(message, unrouted()) {
            self.wait_for_verdict(message)?;
        }
        if is_ahead(&self.owner.services, &self.queue) {
            self.wait_a_moment();
        }
        Ok(())
    }

    #[inline(never)]
    fn wait_for_verdict(&self, message: Message) -> Result<(), Error> {
        block_on(publish_checked(&self.queue, &message))
    }

    #[cold]
    fn wait_a_moment(&self) {
        block_on(pace(&self.owner.services, &self.queue));
    }

    /// Like [`publish`](Queue::publish), but where that would park the thread this yields to the runtime.
    ///
    /// The message is sent at the first poll, and dropping the future does not take it back. The future
    /// is usually ready at once, so a task that only publishes should yield now and then.
    ///
    /// # Errors
    ///
    /// As for [`publish`](Queue::publish).
    pub async fn publish_async(&self, message: impl Into<Message>) -> Result<(), Error> {
        let mut message: Message = message.into();
        self.prepare(&mut message)?;
        if let Err(message) = self.queue.publish_one(message, unrouted()) {
            publish_checked(&self.queue, &message).await?;
        }
        pace(&self.owner.services, &self.queue).await;
        Ok(())
    }

    /// Like [`publish`](Queue::publish), but hands back a message that it did not send, and never waits for
    /// the engine to catch up. On a queue that can refuse it does wait for the verdict, which takes as long
    /// as the work that other threads have given the queue before it.
    ///
    /// # Errors
    ///
    /// As for [`publish`](Queue::publish), and [`WouldBlock`](ErrorKind::WouldBlock) if publishers have
    /// outrun the engine.
    pub fn try_publish(&self, message: impl Into<Message>) -> Result<(), Refused> {
        let mut message: Message = message.into();
        if let Err(error) = self.prepare(&mut message).and_then(|()| self.check_pace()) {
            return Err(Refused { error, unsent: message });
        }
        self.queue.publish_one(message, unrouted()).or_else(|unsent| {
            block_on(publish_checked(&self.queue, &unsent)).map_err(|error| Refused { error, unsent })
        })
    }

    fn check_pace(&self) -> Result<(), Error> {
        if !is_ahead(&self.owner.services, &self.queue) {
            return Ok(());
        }
        holdings::refund_on_thread();
        // If the inbox waits for a thread to run it, this one will do.
        self.queue.resume();
        Err(Error::new(ErrorKind::WouldBlock, format!("publishers have outrun {}; try again", self.queue)))
    }

    /// Publishes up to 1,048,576 messages in one turn of the queue, with no other publisher's between them.
    ///
    /// # Errors
    ///
    /// As for [`publish`](Queue::publish), with the messages that did not go in. A full queue takes what
    /// it has room for; any other error stops the whole batch.
    pub fn publish_batch<M: Into<Message>>(
        &self,
        messages: impl IntoIterator<Item = M>,
    ) -> Result<(), Refused<Vec<Message>>> {
        self.send_batch(messages.into_iter().map(Into::into).collect())
    }

    fn send_batch(&self, mut messages: Vec<Message>) -> Result<(), Refused<Vec<Message>>> {
        let checked: Result<(), Error> = match messages.len() {
            0 => return self.check_open().map_err(|error| Refused { error, unsent: messages }),
            1..=MAX_BATCH => messages.iter_mut().try_for_each(|message| self.prepare(message)),
            count => Err(Error::invalid(format!("a batch has {count} messages; the limit is {MAX_BATCH}"))),
        };
        if let Err(error) = checked {
            return Err(Refused { error, unsent: messages });
        }
        let indexed = (0..messages.len() as u32).zip(messages);
        let Err(unchecked) = self.queue.publish_unchecked(indexed, unrouted()) else {
            self.wait_a_moment();
            return Ok(());
        };
        let refused = block_on(publish_all_checked(&self.queue, unchecked.iter().cloned()));
        let messages: Vec<Message> = unchecked.into_iter().map(|(_, message)| message).collect();
        self.wait_a_moment();
        match refused {
            Ok(indexes) if indexes.is_empty() => Ok(()),
            Ok(indexes) => Err(Refused {
                error: full(&self.queue),
                unsent: indexes.into_iter().map(|index| messages[index as usize].clone()).collect(),
            }),
            Err(error) => Err(Refused { error, unsent: messages }),
        }
    }

    /// Publishes, and returns a [`Receipt`] that completes once the message is safe: on disk, if it is
    /// persistent and the queue durable.
    ///
    /// The call itself never waits, so it suits async code too. Receipts that are outstanding together
    /// share their syncs, and waiting for them is what paces the publisher: once more waits to be written
    /// than the memory limit allows, further receipts fail with
    /// [`ResourceLimit`](ErrorKind::ResourceLimit).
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
        let mut message: Message = message.into();
        let copy = self.prepare(&mut message).map(|()| once((Arc::clone(&self.queue), message)));
        Receipt::send(&self.owner, unrouted(), copy)
    }

    #[inline]
    pub(super) fn check_open(&self) -> Result<(), Error> {
        self.queue.ended().cloned().map_or(Ok(()), Err)
    }

    #[inline]
    pub(super) fn prepare(&self, message: &mut Message) -> Result<(), Error> {
        self.prepare_for(Publisher::local(&self.owner), message)
    }

    /// Checks that `publisher` may send `message` now, and makes it what the queue is to get.
    #[inline(always)]
    pub(super) fn prepare_for(&self, publisher: Publisher<'_>, message: &mut Message) -> Result<(), Error> {
        self.check_open()?;
        publisher.admit(message)?;
        set_defaults(&self.owner, message);
        // A message that was delivered before still has the address that it came by.
        let head: Head<'_> = message.head();
        if head.key.is_some() {
            *message = message.with_head(Head { properties: head.properties, ..Head::PLAIN });
        }
        Ok(())
    }

    /// Begins to describe a consumer.
    pub fn consumer(&self) -> ConsumerBuilder {
        ConsumerBuilder::new(self)
    }

    /// Takes the next message, if one is ready. For more than a few, a [`consumer`](Queue::consumer) is
    /// much faster.
    ///
    /// # Errors
    ///
    /// Why the queue has stopped, if it has.
    pub fn get(&self) -> Result<Option<Delivery>, Error> {
        let fetched = block_on(self.queue.get(false))?.map(Fetched::open);
        Ok(fetched.map(|(entry, acker)| {
            Delivery::new(entry, BiasedArc::only(Source::new(acker, false, &self.owner)))
        }))
    }

    /// Cancels the consumer called `tag`, whether it is in this process or on an AMQP connection. AMQP
    /// consumers on different channels can share a tag, and then all are cancelled.
    ///
    /// A [`Consumer`](crate::Consumer) still gets what it had been sent, and then
    /// [`Cancelled`](ErrorKind::Cancelled).
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound) if no consumer has the tag.
    pub fn cancel_consumer(&self, tag: &str) -> Result<(), Error> {
        self.check_open()?;
        let mut found: bool = false;
        for subscriber in
            block_on(self.queue.consumers())?.iter().filter(|subscriber| *subscriber.spec.tag == *tag)
        {
            found |= block_on(self.queue.cancel(subscriber))?;
        }
        let missing = || format!("{} has no consumer with the tag '{tag}'", self.queue);
        if found { Ok(()) } else { Err(Error::new(ErrorKind::NotFound, missing())) }
    }

    /// Removes every message that is not out with a consumer, delayed ones included, and returns how
    /// many that was. What a consumer has prefetched is out.
    ///
    /// # Errors
    ///
    /// [`Io`](ErrorKind::Io) if the change could not be written to disk.
    pub fn purge(&self) -> Result<u64, Error> {
        block_on(self.vhost.purge(&self.queue))
    }

    /// Deletes the queue with its bindings, and returns how many messages waited in it. Its consumers
    /// get what they had been sent, and then [`Deleted`](ErrorKind::Deleted).
    ///
    /// # Errors
    ///
    /// [`Deleted`](ErrorKind::Deleted) if it has gone already, and [`Io`](ErrorKind::Io) if the change
    /// could not be written to disk.
    pub fn delete(&self) -> Result<u64, Error> {
        block_on(self.vhost.delete_incarnation(&self.queue, false, false))
    }

    /// Like [`delete`](Queue::delete), unless the queue has a consumer.
    ///
    /// # Errors
    ///
    /// As for [`delete`](Queue::delete), and [`Conflict`](ErrorKind::Conflict) if it has one.
    pub fn delete_if_unused(&self) -> Result<u64, Error> {
        block_on(self.vhost.delete_incarnation(&self.queue, true, false))
    }

    /// Like [`delete`](Queue::delete), unless a message is ready or delayed.
    ///
    /// # Errors
    ///
    /// As for [`delete`](Queue::delete), and [`Conflict`](ErrorKind::Conflict) if one is.
    pub fn delete_if_empty(&self) -> Result<(), Error> {
        block_on(self.vhost.delete_incarnation(&self.queue, false, true)).map(drop)
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").field("name", &self.name()).field("virtual_host", &self.vhost.name).finish()
    }
}
