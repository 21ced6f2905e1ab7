//! Taking from a queue, waiting for it, and ending it.

use std::sync::Arc;
use std::time::Duration;

use super::deadline::{Deadline, yield_now_and_then};
use super::delivery::Source;
use super::place::{LocalQueue, Place};
use super::{ConsumerBuilder, Delivery, Queue};
use crate::engine::portable::Fields;
use crate::error::{Error, ErrorKind};
use crate::remote::{Description, Request};
use crate::sync::{BiasedArc, block_on};

impl Queue {
    /// Begins to describe a consumer.
    pub fn consumer(&self) -> ConsumerBuilder {
        if let Place::Local(local) = &self.place {
            self.grant.watch(local);
        }
        ConsumerBuilder::new(self.place.clone())
    }

    /// Takes the next message, if one is ready. For more than a few, a [`consumer`](Queue::consumer) is
    /// much faster.
    ///
    /// # Errors
    ///
    /// Why the queue has stopped, if it has.
    pub fn get(&self) -> Result<Option<Delivery>, Error> {
        block_on(self.get_async())
    }

    /// [`get`](Queue::get), for a task. If the future is dropped, the message goes back unmarked.
    pub async fn get_async(&self) -> Result<Option<Delivery>, Error> {
        yield_now_and_then().await;
        let fetched = match &self.place {
            Place::Local(local) => local.queue.get(false).await?.map(|fetched| {
                let (entry, acker) = fetched.open();
                (entry, Source::local(acker, false, local))
            }),
            Place::Remote(remote) => {
                remote.check_not_stream("a get")?;
                remote.call(Request::Get).await?.fetched.map(|fetched| {
                    let (entry, settler) = fetched.open();
                    (entry, Source::remote(settler, None, false, remote))
                })
            }
        };
        Ok(fetched.map(|(entry, source)| Delivery::new(entry, BiasedArc::only(source))))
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
        block_on(self.cancel_consumer_async(tag))
    }

    /// [`cancel_consumer`](Queue::cancel_consumer), for a task.
    pub async fn cancel_consumer_async(&self, tag: &str) -> Result<(), Error> {
        let LocalQueue { queue, .. } = self.place.local("cancelling a consumer by its tag")?;
        let mut found: bool = false;
        for subscriber in queue.consumers().await? {
            if *subscriber.spec.tag == *tag {
                found |= queue.cancel(&subscriber).await?;
            }
        }
        let missing = || format!("{queue} has no consumer with the tag '{tag}'");
        if found { Ok(()) } else { Err(Error::new(ErrorKind::NotFound, missing())) }
    }

    /// Closes the queue to publishers, and lets its consumers finish what is there.
    ///
    /// Later publishes fail with [`Closed`](ErrorKind::Closed). Once no message is ready, delayed or unsettled,
    /// consumers end with [`Drained`](ErrorKind::Drained). Dead letters from other queues still come in. A durable
    /// queue is open again after a restart.
    ///
    /// ```
    /// let jobs = leveret::Engine::in_memory().queue("jobs").declare()?;
    /// let worker = jobs.consumer().auto_ack(true).start()?;
    /// jobs.publish_batch(["a", "b"])?;
    ///
    /// jobs.close()?;
    ///
    /// assert!(jobs.publish("c").is_err());
    /// assert_eq!(worker.into_iter().count(), 2);
    /// # Ok::<(), leveret::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Why the queue has stopped, if it has.
    pub fn close(&self) -> Result<(), Error> {
        block_on(self.close_async())
    }

    /// [`close`](Queue::close), for a task.
    pub async fn close_async(&self) -> Result<(), Error> {
        self.place.local("closing a queue")?.queue.seal().await
    }

    /// Waits until no message is ready, delayed or unsettled.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](ErrorKind::TimedOut), or why the queue has stopped.
    pub fn wait_until_empty(&self, timeout: Duration) -> Result<(), Error> {
        Deadline::block_on(timeout, |deadline| self.empty_by(deadline))
    }

    /// [`wait_until_empty`](Queue::wait_until_empty), for a task.
    pub async fn wait_until_empty_async(&self, timeout: Duration) -> Result<(), Error> {
        self.empty_by(Deadline::after(timeout)).await
    }

    async fn empty_by(&self, deadline: Deadline) -> Result<(), Error> {
        let awaited = "the queue to be empty";
        match &self.place {
            Place::Local(local) => deadline.bound(awaited, local.queue.await_empty()).await?.map(drop),
            Place::Remote(remote) => {
                remote.link.check_extensions("counting unacked messages")?;
                let is_empty = |it: Description| it.ready + it.delayed + it.unacked == 0;
                while !is_empty(deadline.bound_question(awaited, remote.describe()).await??) {
                    deadline.pause(awaited).await?;
                }
                Ok(())
            }
        }
    }

    /// Waits until the queue has no consumer, so that a publisher learns that nobody is left to receive. To have
    /// its publishes fail from then on, as on a channel, make the queue [auto-delete](crate::QueueBuilder::auto_delete).
    ///
    /// # Errors
    ///
    /// [`TimedOut`](ErrorKind::TimedOut), or why the queue has stopped.
    pub fn wait_until_unused(&self, timeout: Duration) -> Result<(), Error> {
        Deadline::block_on(timeout, |deadline| self.unused_by(deadline))
    }

    /// [`wait_until_unused`](Queue::wait_until_unused), for a task.
    pub async fn wait_until_unused_async(&self, timeout: Duration) -> Result<(), Error> {
        self.unused_by(Deadline::after(timeout)).await
    }

    async fn unused_by(&self, deadline: Deadline) -> Result<(), Error> {
        let awaited = "the queue's consumers to go";
        match &self.place {
            Place::Local(local) => deadline.bound(awaited, local.queue.await_unused()).await?,
            Place::Remote(remote) => {
                while deadline.bound_question(awaited, remote.describe()).await??.consumers > 0 {
                    deadline.pause(awaited).await?;
                }
                Ok(())
            }
        }
    }

    /// Removes every message that is not out with a consumer, delayed ones included, and returns how
    /// many that was. What a consumer has prefetched is out.
    ///
    /// # Errors
    ///
    /// [`Io`](ErrorKind::Io) if the change could not be written to disk.
    pub fn purge(&self) -> Result<u64, Error> {
        block_on(self.purge_async())
    }

    /// [`purge`](Queue::purge), for a task.
    pub async fn purge_async(&self) -> Result<u64, Error> {
        match &self.place {
            Place::Local(local) => local.vhost.purge(&local.queue).await,
            Place::Remote(remote) => {
                remote.check_not_stream("a purge")?;
                Ok(remote.call(Request::Purge).await?.table.number("count"))
            }
        }
    }

    /// Deletes the queue with its bindings, and returns how many messages waited in it. Its consumers
    /// get what they had been sent, and then [`Deleted`](ErrorKind::Deleted).
    ///
    /// # Errors
    ///
    /// [`Deleted`](ErrorKind::Deleted) if it has gone already, and [`Io`](ErrorKind::Io) if the change
    /// could not be written to disk.
    pub fn delete(&self) -> Result<u64, Error> {
        block_on(self.delete_async())
    }

    /// [`delete`](Queue::delete), for a task.
    pub async fn delete_async(&self) -> Result<u64, Error> {
        self.delete_if(false, false).await
    }

    /// Like [`delete`](Queue::delete), unless the queue has a consumer.
    ///
    /// # Errors
    ///
    /// As for [`delete`](Queue::delete), and [`Conflict`](ErrorKind::Conflict) if it has one.
    pub fn delete_if_unused(&self) -> Result<u64, Error> {
        block_on(self.delete_if_unused_async())
    }

    /// [`delete_if_unused`](Queue::delete_if_unused), for a task.
    pub async fn delete_if_unused_async(&self) -> Result<u64, Error> {
        self.delete_if(true, false).await
    }

    /// Like [`delete`](Queue::delete), unless a message is ready, delayed or unsettled.
    ///
    /// # Errors
    ///
    /// As for [`delete`](Queue::delete), and [`Conflict`](ErrorKind::Conflict) if one is.
    pub fn delete_if_empty(&self) -> Result<(), Error> {
        block_on(self.delete_if_empty_async())
    }

    /// [`delete_if_empty`](Queue::delete_if_empty), for a task.
    pub async fn delete_if_empty_async(&self) -> Result<(), Error> {
        self.delete_if(false, true).await.map(drop)
    }

    async fn delete_if(&self, if_unused: bool, if_empty: bool) -> Result<u64, Error> {
        match &self.place {
            Place::Local(local) => {
                let count = match if_empty {
                    true => local.queue.delete_if_settled().await.map(|()| 0)?,
                    false => local.vhost.delete_incarnation(&local.queue, if_unused, false).await?,
                };
                self.grant.review();
                Ok(count)
            }
            Place::Remote(remote) => {
                let reply =
                    remote.call(|name: Arc<str>| Request::DeleteQueue { name, if_unused, if_empty }).await?;
                remote.target.mark_deleted();
                Ok(reply.table.number("count"))
            }
        }
    }
}
