//! Looking at a queue without changing it.

use std::borrow::Cow;
use std::sync::Arc;

use super::Queue;
use super::delivery::{exchange_of, routing_key_of};
use super::place::Place;
use crate::engine::portable::{Fields, entry_in};
use crate::engine::queues::{ConsumerStats, Entry, Stats};
use crate::error::Error;
use crate::message::{Message, Table, Value};
use crate::remote::{Description, Question};
use crate::sync::block_on;

/// What a queue held at one moment. [`Queue::counts`] gives it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Counts {
    /// Messages that wait for a consumer, those behind a key included.
    pub ready: u64,
    /// The sum of their bodies.
    pub ready_bytes: u64,
    /// Those of them that wait for another of their key. In a long queue, only those that were passed
    /// over and the next 10,000 are counted.
    pub behind_key: u64,
    /// Messages that wait out a delay or a retry.
    pub delayed: u64,
    /// Messages that were sent to a consumer, or fetched, and are not settled.
    pub unacked: u64,
    /// Consumers.
    pub consumers: u64,
}

/// What a queue has done since its engine started. [`Queue::totals`] gives it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Totals {
    /// Messages that were sent to it, taken or not.
    pub published: u64,
    /// Deliveries and fetches.
    pub delivered: u64,
    /// Those of them whose message had been out before.
    pub redelivered: u64,
    /// Acks, and deliveries that needed none.
    pub acked: u64,
    /// Dead letters that reached another queue.
    pub dead_lettered: u64,
    /// Messages that were rejected, expired or passed a limit, and reached no other queue.
    pub dropped: u64,
    /// Messages that were dropped as duplicates.
    pub duplicates: u64,
}

/// One consumer of a queue at one moment. [`Queue::consumers`] lists them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ConsumerInfo {
    /// Its name.
    pub tag: String,
    /// The most unsettled deliveries that it may hold, or zero for any number.
    pub prefetch: u32,
    /// How many it holds.
    pub unacked: u64,
    /// How many it was ever sent.
    pub delivered: u64,
    /// Its priority.
    pub priority: i64,
    /// Whether its deliveries need no ack.
    pub auto_ack: bool,
    /// Whether it must be the only consumer.
    pub exclusive: bool,
    /// False while it stands by for a single active consumer, or its AMQP channel is paused.
    pub active: bool,
}

/// A copy of a message that is still in its queue. [`Queue::peek`] gives them.
#[derive(Clone, Debug)]
pub struct Peeked {
    message: Message,
    is_redelivered: bool,
    queue: Arc<str>,
}

impl Queue {
    /// The counts, as of everything that was published and settled before the call.
    ///
    /// # Errors
    ///
    /// Why the queue has stopped, if it has.
    pub fn counts(&self) -> Result<Counts, Error> {
        block_on(self.counts_async())
    }

    /// [`counts`](Queue::counts), for a task.
    pub async fn counts_async(&self) -> Result<Counts, Error> {
        let stats: Stats = match &self.place {
            Place::Local(local) => local.queue.stats().await?,
            Place::Remote(remote) => {
                let Description { ready, ready_bytes, behind_key, delayed, unacked, consumers, .. } =
                    remote.describe().await?;
                return Ok(Counts { ready, ready_bytes, behind_key, delayed, unacked, consumers });
            }
        };
        Ok(Counts {
            ready: stats.ready.count,
            ready_bytes: stats.ready.body_bytes,
            behind_key: stats.behind_key,
            delayed: stats.delayed,
            unacked: stats.unacked,
            consumers: stats.consumers.len() as u64,
        })
    }

    /// The totals, as of the same moment as for [`counts`](Queue::counts).
    ///
    /// ```
    /// let jobs = leveret::Engine::in_memory().queue("jobs").declare()?;
    /// jobs.publish_batch(["a", "b"])?;
    /// jobs.get()?.expect("two are waiting").ack();
    ///
    /// let totals = jobs.totals()?;
    /// assert_eq!((totals.published, totals.acked), (2, 1));
    /// # Ok::<(), leveret::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Why the queue has stopped, if it has.
    pub fn totals(&self) -> Result<Totals, Error> {
        block_on(self.totals_async())
    }

    /// [`totals`](Queue::totals), for a task.
    pub async fn totals_async(&self) -> Result<Totals, Error> {
        let [published, delivered, redelivered, acked, dead_lettered, dropped, duplicates] = match &self.place
        {
            Place::Local(local) => local.queue.stats().await?.totals.summary(),
            Place::Remote(remote) => {
                let answer = remote.ask(Question::new("totals", Table::new())).await?;
                std::array::from_fn(|index| {
                    answer.list("totals").get(index).and_then(Value::as_u64).unwrap_or(0)
                })
            }
        };
        Ok(Totals { published, delivered, redelivered, acked, dead_lettered, dropped, duplicates })
    }

    /// The consumers, those on AMQP connections included, in no particular order.
    ///
    /// # Errors
    ///
    /// Why the queue has stopped, if it has.
    pub fn consumers(&self) -> Result<Vec<ConsumerInfo>, Error> {
        block_on(self.consumers_async())
    }

    /// [`consumers`](Queue::consumers), for a task.
    pub async fn consumers_async(&self) -> Result<Vec<ConsumerInfo>, Error> {
        let queue = match &self.place {
            Place::Local(local) => &local.queue,
            Place::Remote(remote) => {
                let answer = remote.ask(Question::new("consumers", Table::new())).await?;
                return Ok(answer.tables("consumers").map(ConsumerInfo::read).collect());
            }
        };
        let describe = |consumer: ConsumerStats| ConsumerInfo {
            tag: consumer.subscriber.spec.tag.to_string(),
            prefetch: consumer.prefetch,
            unacked: consumer.unacked,
            delivered: consumer.delivered,
            priority: consumer.subscriber.spec.priority,
            auto_ack: consumer.subscriber.spec.auto_ack,
            exclusive: consumer.subscriber.spec.exclusive,
            active: consumer.is_active(),
        };
        Ok(queue.stats().await?.consumers.into_iter().map(describe).collect())
    }

    /// Copies up to `limit` ready messages after the first `offset`, in the order in which they wait.
    /// No order, flag or count changes. A page ends early once its bodies add up to 64 MiB.
    ///
    /// ```
    /// let jobs = leveret::Engine::in_memory().queue("jobs").declare()?;
    /// jobs.publish_batch(["a", "b", "c"])?;
    ///
    /// assert_eq!(jobs.peek(1, 10)?[0].body(), b"b");
    /// assert_eq!(jobs.counts()?.ready, 3);
    /// # Ok::<(), leveret::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `offset + limit` is above 100,000.
    pub fn peek(&self, offset: usize, limit: usize) -> Result<Vec<Peeked>, Error> {
        block_on(self.peek_async(offset, limit))
    }

    /// [`peek`](Queue::peek), for a task.
    pub async fn peek_async(&self, offset: usize, limit: usize) -> Result<Vec<Peeked>, Error> {
        let entries: Vec<Entry> = match &self.place {
            Place::Local(local) => local.queue.peek(offset, limit).await?,
            Place::Remote(remote) => {
                let page = Table::new().with("offset", offset).with("limit", limit);
                let answer = remote.ask(Question::new("peek", page).search()).await?;
                answer.tables("found").map(entry_in).collect::<Result<_, _>>()?
            }
        };
        Ok(entries.into_iter().map(|entry| Peeked::new(entry, self.place.name())).collect())
    }
}

impl ConsumerInfo {
    fn read(consumer: &Table) -> ConsumerInfo {
        ConsumerInfo {
            tag: consumer.text("tag").into(),
            prefetch: consumer.number("prefetch") as u32,
            unacked: consumer.number("unacked"),
            delivered: consumer.number("delivered"),
            priority: consumer.get("priority").and_then(Value::as_i64).unwrap_or(0),
            auto_ack: consumer.flag("auto_ack"),
            exclusive: consumer.flag("exclusive"),
            active: consumer.flag("active"),
        }
    }
}

impl Peeked {
    pub(super) fn new(entry: Entry, queue: &Arc<str>) -> Peeked {
        Peeked { is_redelivered: entry.is_redelivered(), message: entry.message, queue: Arc::clone(queue) }
    }

    /// The payload.
    #[must_use]
    pub fn body(&self) -> &[u8] {
        self.message.body()
    }

    /// The message, with its properties and headers.
    #[must_use]
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// Whether a consumer may have seen it before.
    #[must_use]
    pub fn is_redelivered(&self) -> bool {
        self.is_redelivered
    }

    /// As [`Delivery::exchange`](crate::Delivery::exchange).
    #[must_use]
    pub fn exchange(&self) -> &str {
        exchange_of(&self.message)
    }

    /// As [`Delivery::routing_key`](crate::Delivery::routing_key).
    #[must_use]
    pub fn routing_key(&self) -> Cow<'_, str> {
        routing_key_of(&self.message, &self.queue)
    }
}
