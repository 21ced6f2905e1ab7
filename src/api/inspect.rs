//! Looking at a queue without changing it.

use std::borrow::Cow;
use std::sync::Arc;

use super::Queue;
use super::delivery::{exchange_of, routing_key_of};
use crate::engine::queues::{ConsumerState, ConsumerStats, Entry, Stats};
use crate::error::Error;
use crate::message::Message;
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
        let stats: Stats = block_on(self.queue.stats())?;
        Ok(Counts {
            ready: stats.ready.count,
            ready_bytes: stats.ready.body_bytes,
            behind_key: stats.behind_key,
            delayed: stats.delayed,
            unacked: stats.unacked,
            consumers: stats.consumers.len() as u64,
        })
    }

    /// The consumers, those on AMQP connections included, in no particular order.
    ///
    /// # Errors
    ///
    /// Why the queue has stopped, if it has.
    pub fn consumers(&self) -> Result<Vec<ConsumerInfo>, Error> {
        let describe = |consumer: ConsumerStats| ConsumerInfo {
            tag: consumer.subscriber.spec.tag.to_string(),
            prefetch: consumer.prefetch,
            unacked: consumer.unacked,
            delivered: consumer.delivered,
            priority: consumer.subscriber.spec.priority,
            auto_ack: consumer.subscriber.spec.auto_ack,
            exclusive: consumer.subscriber.spec.exclusive,
            active: !matches!(consumer.state, ConsumerState::Standby | ConsumerState::Paused),
        };
        Ok(block_on(self.queue.stats())?.consumers.into_iter().map(describe).collect())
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
        let copy = |entry: Entry| Peeked::new(entry, &self.queue.name);
        Ok(block_on(self.queue.peek(offset, limit))?.into_iter().map(copy).collect())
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
