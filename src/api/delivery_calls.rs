//! What can be done with one delivery that needs an answer from its queue.

use std::time::Duration;

use super::place::{Host, LocalExchange, Place, Remote};
use super::{Delivery, Transaction};
use crate::engine::portable::Fields;
use crate::error::Error;
use crate::message::{DELIVERY_COUNT_HEADER, MAX_TIME_MS, Message, whole_ms};
use crate::remote::Request;
use crate::sync::block_on;

/// Releases its delivery when it is dropped.
struct Untried(Option<Delivery>);

impl Drop for Untried {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Delivery::release);
    }
}

impl Delivery {
    /// Moves the delivery's [timeout](crate::ConsumerBuilder::timeout), if it has one, to at least `time` from now.
    /// A long job calls this now and then, to show that it is alive.
    ///
    /// # Errors
    ///
    /// [`ConsumerTimedOut`](crate::ErrorKind::ConsumerTimedOut) if it is too late, and the message has gone back.
    pub fn extend_timeout(&self, time: Duration) -> Result<(), Error> {
        block_on(self.extend_timeout_async(time))
    }

    /// [`extend_timeout`](Delivery::extend_timeout), for a task.
    pub fn extend_timeout_async(&self, time: Duration) -> impl Future<Output = Result<(), Error>> + use<> {
        let (entry, time_ms) = (self.entry(), whole_ms(time).min(MAX_TIME_MS).unsigned_abs());
        let asked = match &self.source().place {
            _ if self.source().auto_ack => Ok(None),
            Place::Local(local) => Ok(Some(Place::Local(local.acker.extend(entry, time_ms)))),
            Place::Remote(remote) => remote.queue.link.check_extensions("extending a timeout").map(|()| {
                let request = Request::Extend { source: remote.settler.source, seq: entry.seq, time_ms };
                Some(Place::Remote(remote.queue.link.call(request)))
            }),
        };
        async {
            match asked? {
                None => Ok(()),
                Some(Place::Local(answer)) => answer.await,
                Some(Place::Remote(answer)) => answer.await.map(drop),
            }
        }
    }

    /// Acks, and waits until the ack is on disk, so that no crash brings the message back.
    ///
    /// # Errors
    ///
    /// As for [`Transaction::commit`].
    pub fn ack_confirmed(self) -> Result<(), Error> {
        block_on(self.ack_confirmed_async())
    }

    /// [`ack_confirmed`](Delivery::ack_confirmed), for a task.
    pub async fn ack_confirmed_async(self) -> Result<(), Error> {
        let mut transaction = Transaction::new(self.source().queue().host().engine());
        transaction.ack(self)?;
        transaction.commit_async().await
    }

    /// Acks, and has the same message come again after `delay` with all of its attempts. Both are on disk together
    /// when this returns, so a recurring job is neither lost nor doubled by a crash. A full queue takes it too: when it
    /// is due, it waits for room.
    ///
    /// Give the job a [deduplication key](crate::MessageBuilder::deduplication_key), and every start of the program
    /// can publish it.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let chores = leveret::Engine::in_memory().queue("chores").deduplicate(true).declare()?;
    /// let sweep = leveret::Message::builder("sweep").deduplication_key("sweep").build()?;
    /// chores.publish(sweep.clone())?;
    ///
    /// chores.get()?.expect("one is waiting").repeat_after(Duration::from_secs(3600))?;
    /// chores.publish(sweep)?;
    ///
    /// assert_eq!((chores.counts()?.ready, chores.counts()?.delayed), (0, 1));
    /// # Ok::<(), leveret::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Transaction::commit`]. On a [closed](crate::Queue::close) queue it acks, and gives
    /// [`Closed`](crate::ErrorKind::Closed): the job is done, and does not come again.
    pub fn repeat_after(self, delay: Duration) -> Result<(), Error> {
        block_on(self.repeat_after_async(delay))
    }

    /// [`repeat_after`](Delivery::repeat_after), for a task.
    pub async fn repeat_after_async(self, delay: Duration) -> Result<(), Error> {
        let again =
            Message::builder(self.message().clone()).remove_header(DELIVERY_COUNT_HEADER).delay(delay);
        let queue = self.source().queue();
        if let Place::Local(local) = &queue
            && local.queue.is_sealed()
        {
            self.ack_confirmed_async().await?;
            return Err(local.queue.why_refused());
        }
        let mut transaction = Transaction::new(queue.host().engine());
        transaction.ack(self)?;
        transaction.publish_at(&queue, again.build()?)?;
        transaction.commit_async().await
    }

    /// Writes to disk that this attempt has begun, so that it counts even if it kills the process. Without that, a
    /// message that was out at a crash comes back with no attempt used, however often it happens.
    ///
    /// Gives `None` if crashes have used up the queue's [delivery limit](crate::QueueBuilder::delivery_limit); the
    /// message has then been dead-lettered. It costs a sync, which deliveries that call it together share.
    ///
    /// # Errors
    ///
    /// [`Io`](crate::ErrorKind::Io) if it could not be written, or why the queue has stopped. The delivery is released.
    pub fn record_attempt(self) -> Result<Option<Delivery>, Error> {
        block_on(self.record_attempt_async())
    }

    /// [`record_attempt`](Delivery::record_attempt), for a task.
    pub async fn record_attempt_async(self) -> Result<Option<Delivery>, Error> {
        let recorded = self.has_attempt();
        let mut untried = Untried(Some(self));
        if recorded.await? {
            return Ok(untried.0.take());
        }
        untried.0.take().into_iter().for_each(Delivery::nack);
        Ok(None)
    }

    /// Records the attempt, and gives whether there was one left.
    pub(super) fn has_attempt(&self) -> impl Future<Output = Result<bool, Error>> + use<> {
        let asked = match &self.source().place {
            _ if self.source().auto_ack => Ok(None),
            Place::Local(local) => Ok(Some(Place::Local(local.acker.record_attempt(self.entry())))),
            Place::Remote(remote) => remote.queue.link.check_extensions("recording an attempt").map(|()| {
                let request = Request::RecordAttempt { source: remote.settler.source, seq: self.entry().seq };
                Some(Place::Remote(remote.queue.link.call(request)))
            }),
        };
        async {
            match asked? {
                None => Ok(true),
                Some(Place::Local(answer)) => answer.await,
                Some(Place::Remote(answer)) => Ok(answer.await?.table.flag("has_attempt")),
            }
        }
    }

    /// Answers a [request](crate::Queue::request): sends `message` to the delivery's `reply_to`, under its
    /// `correlation_id`. The delivery is still to be settled. An answer that nobody waits for is dropped.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it has no `reply_to`, or as for
    /// [`Queue::publish`](crate::Queue::publish).
    pub fn reply(&self, message: impl Into<Message>) -> Result<(), Error> {
        block_on(self.reply_async(message))
    }

    /// [`reply`](Delivery::reply), for a task.
    pub async fn reply_async(&self, message: impl Into<Message>) -> Result<(), Error> {
        let request = self.message();
        let address = request.reply_to().ok_or_else(|| Error::invalid("the message has no reply_to"))?;
        let reply = match request.correlation_id() {
            Some(id) => Message::builder(message).correlation_id(id).build()?,
            None => message.into(),
        };
        send_by_name(self.source().queue().host(), address, reply).await.map(drop)
    }
}

/// Publishes through the default exchange.
async fn send_by_name(host: Host, queue: &str, message: Message) -> Result<usize, Error> {
    match host {
        Place::Local((vhost, owner)) => {
            let default = LocalExchange { exchange: vhost.exchange("")?, vhost, owner };
            default.send(queue, message)?.wait(&default.owner).await
        }
        Place::Remote(link) => {
            let default = Remote::exchange(&link, "");
            if link.publish(default.addressed(queue, message))? {
                link.pace().await;
            }
            Ok(1)
        }
    }
}
