//! A stream's handle and builder, and the options of its consumers.

use std::time::{Duration, SystemTime};

use super::place::Place;
use super::{ConsumerBuilder, Delivery, Engine, Queue, QueueBuilder, Receipt, Refused};
use crate::engine::portable::{self, Fields};
use crate::engine::queues::{GroupStats, OFFSET_HEADER, StreamStats, delete_group};
use crate::error::Error;
use crate::message::{Message, Table, Value};
use crate::remote::Question;
use crate::sync::block_on;

/// A handle on a stream: a log that keeps its messages, and that each consumer reads from an offset of its own.
/// [`Engine::stream`] declares one.
///
/// Offsets count from 0 and have no gaps. Under [`Engine::open`] every message is stored, persistent or not, and
/// consumers get it only once it is on disk. Like a [`Queue`], the handle is cheap to clone and keeps the engine alive.
///
/// ```
/// use leveret::{Engine, Offset};
///
/// let events = Engine::in_memory().stream("events").declare()?;
/// events.publish("signed up")?;
/// events.publish("paid")?;
///
/// let mut billing = events.consumer().group("billing").start_at(Offset::First).start()?;
/// billing.recv()?.ack();
/// drop(billing);
///
/// // The group goes on after its last ack.
/// let delivery = events.consumer().group("billing").start()?.recv()?;
/// assert_eq!((delivery.offset(), delivery.body()), (Some(1), &b"paid"[..]));
/// # Ok::<(), leveret::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct StreamQueue(Queue);

/// The settings of a [`StreamQueue`] that is yet to be declared. With neither limit, it keeps every message.
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until `declare`"]
pub struct StreamBuilder(QueueBuilder);

/// Where a stream's consumer starts. See [`ConsumerBuilder::start_at`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Offset {
    /// With the oldest message that is kept.
    First,
    /// With the newest message.
    Last,
    /// With the next message to be published.
    #[default]
    Next,
    /// At this offset, once it is written. If retention has taken it, with the oldest message that is kept.
    At(u64),
    /// With the first message that the stream took at or after this time, or else with the next.
    Since(SystemTime),
}

/// A stream at one moment. [`StreamQueue::info`] gives it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct StreamInfo {
    /// The offset of the oldest message that is kept, or `next_offset` if there is none.
    pub first_offset: u64,
    /// The offset that the next message will get.
    pub next_offset: u64,
    /// The size of the messages that are kept, as [`StreamBuilder::max_bytes`] counts it.
    pub bytes: u64,
    /// How many messages running consumers have missed since the engine started, as retention took them first.
    pub skipped: u64,
    /// In order of name.
    pub groups: Vec<GroupInfo>,
}

/// One [group](ConsumerBuilder::group) of a stream's consumers at one moment.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct GroupInfo {
    /// Its name.
    pub name: String,
    /// Where its next consumer will start. All before this offset is acked.
    pub offset: u64,
    /// How many messages the stream keeps from there on.
    pub lag: u64,
    /// How many consumers it has. One is active, and the others stand by.
    pub consumers: u64,
}

fn signed(number: impl TryInto<i64>) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

impl Engine {
    /// Begins to declare the stream called `name`. Streams and queues share one set of names.
    pub fn stream(&self, name: impl Into<String>) -> StreamBuilder {
        StreamBuilder(self.queue(name).argument("x-queue-type", "stream"))
    }
}

impl StreamBuilder {
    /// Drops the oldest messages once all take more than this, each with its properties and about 50 bytes:
    /// `x-max-length-bytes`.
    pub fn max_bytes(self, bytes: u64) -> StreamBuilder {
        self.argument("x-max-length-bytes", signed(bytes))
    }

    /// Lets the stream grow this far past [`max_bytes`](StreamBuilder::max_bytes) to keep what a running consumer has
    /// yet to get: `x-stream-max-segment-size-bytes`. The default is 500 MB, and the most is 3 GB.
    pub fn grace_bytes(self, bytes: u64) -> StreamBuilder {
        self.argument("x-stream-max-segment-size-bytes", signed(bytes))
    }

    /// Drops each message once it is this old, rounded up to whole seconds: `x-max-age`.
    pub fn max_age(self, age: Duration) -> StreamBuilder {
        self.argument(
            "x-max-age",
            format!("{}s", age.as_secs().saturating_add((age.subsec_nanos() > 0).into())),
        )
    }

    /// Sets an argument as an AMQP client would.
    pub fn argument(self, name: impl Into<String>, value: impl Into<Value>) -> StreamBuilder {
        StreamBuilder(self.0.argument(name, value))
    }

    /// Makes the stream, or finds the one that has this name and these settings.
    ///
    /// # Errors
    ///
    /// As for [`QueueBuilder::declare`]. A queue of this name is a [`Conflict`](crate::ErrorKind::Conflict).
    pub fn declare(self) -> Result<StreamQueue, Error> {
        block_on(self.declare_async())
    }

    /// [`declare`](StreamBuilder::declare), for a task.
    pub async fn declare_async(self) -> Result<StreamQueue, Error> {
        self.0.argument("x-queue-type", "stream").declare_async().await.map(StreamQueue)
    }
}

impl StreamQueue {
    /// Its name.
    #[must_use]
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// Appends a message, without waiting for the disk.
    ///
    /// # Errors
    ///
    /// As for [`Queue::publish`].
    pub fn publish(&self, message: impl Into<Message>) -> Result<(), Error> {
        self.0.publish(message)
    }

    /// Like [`publish`](StreamQueue::publish), but where that would park the thread this yields to the runtime.
    ///
    /// # Errors
    ///
    /// As for [`Queue::publish`].
    pub async fn publish_async(&self, message: impl Into<Message>) -> Result<(), Error> {
        self.0.publish_async(message).await
    }

    /// Appends many messages at once.
    ///
    /// # Errors
    ///
    /// As for [`Queue::publish_batch`].
    pub fn publish_batch<M: Into<Message>>(
        &self,
        messages: impl IntoIterator<Item = M>,
    ) -> Result<(), Refused<Vec<Message>>> {
        self.0.publish_batch(messages)
    }

    /// [`publish_batch`](StreamQueue::publish_batch), for a task.
    pub async fn publish_batch_async<M: Into<Message>>(
        &self,
        messages: impl IntoIterator<Item = M>,
    ) -> Result<(), Refused<Vec<Message>>> {
        self.0.publish_batch_async(messages).await
    }

    /// Appends a message, and returns a [`Receipt`] that completes once it is on disk.
    pub fn publish_confirmed(&self, message: impl Into<Message>) -> Receipt {
        self.0.publish_confirmed(message)
    }

    /// Begins to describe a consumer. It starts with the next message, unless it is given an
    /// [offset](ConsumerBuilder::start_at) or a [group](ConsumerBuilder::group).
    ///
    /// Settling a delivery makes room for another and removes nothing. A consumer is never sent a message twice.
    pub fn consumer(&self) -> ConsumerBuilder {
        self.0.consumer()
    }

    /// The offsets and the groups, as of everything that was published and settled before the call.
    ///
    /// # Errors
    ///
    /// Why the stream has stopped, if it has.
    pub fn info(&self) -> Result<StreamInfo, Error> {
        block_on(self.info_async())
    }

    /// [`info`](StreamQueue::info), for a task.
    pub async fn info_async(&self) -> Result<StreamInfo, Error> {
        let (stream, bytes): (StreamStats, u64) = match &self.0.place {
            Place::Local(local) => {
                let stats = local.queue.stats().await?;
                (*stats.stream.unwrap_or_default(), stats.ready.body_bytes)
            }
            Place::Remote(remote) => {
                let answer = remote.ask(Question::new("stream", Table::new())).await?;
                (portable::stream_in(&answer), answer.number("bytes"))
            }
        };
        let describe = |GroupStats { name, offset, lag, consumers }| GroupInfo {
            name: name.to_string(),
            offset,
            lag,
            consumers: consumers.into(),
        };
        Ok(StreamInfo {
            first_offset: stream.first_offset,
            next_offset: stream.next_offset,
            bytes,
            skipped: stream.skipped,
            groups: stream.groups.into_iter().map(describe).collect(),
        })
    }

    /// Forgets a group's offset, so that its next consumer starts where that asks to.
    ///
    /// # Errors
    ///
    /// [`NotFound`](crate::ErrorKind::NotFound) if there is no such group, and
    /// [`Conflict`](crate::ErrorKind::Conflict) while it has a consumer.
    pub fn delete_group(&self, name: &str) -> Result<(), Error> {
        block_on(self.delete_group_async(name))
    }

    /// [`delete_group`](StreamQueue::delete_group), for a task.
    pub async fn delete_group_async(&self, name: &str) -> Result<(), Error> {
        match &self.0.place {
            Place::Local(local) => delete_group(&local.queue, name).await,
            Place::Remote(remote) => {
                let question = Question::new("delete-group", Table::new().with("group", name));
                remote.ask(question.once_only()).await.map(drop)
            }
        }
    }

    /// Deletes the stream with its groups and bindings, and returns how many messages it held.
    ///
    /// # Errors
    ///
    /// As for [`Queue::delete`].
    pub fn delete(&self) -> Result<u64, Error> {
        self.0.delete()
    }

    /// [`delete`](StreamQueue::delete), for a task.
    pub async fn delete_async(&self) -> Result<u64, Error> {
        self.0.delete_async().await
    }

    /// The same stream for whatever takes a queue, such as a [`Transaction`](crate::Transaction), and for
    /// [`peek`](Queue::peek). Calls that would take messages out fail with
    /// [`Unsupported`](crate::ErrorKind::Unsupported).
    #[must_use]
    pub fn as_queue(&self) -> &Queue {
        &self.0
    }
}

/// The options that only a [`StreamQueue`]'s consumer takes. On a queue they make [`start`](ConsumerBuilder::start) fail.
impl ConsumerBuilder {
    /// Chooses where it starts, unless its group has an offset already: `x-stream-offset`.
    pub fn start_at(self, offset: Offset) -> ConsumerBuilder {
        let (start, since_us): (Option<Value>, Option<i64>) = match offset {
            Offset::First => (Some("first".into()), None),
            Offset::Last => (Some("last".into()), None),
            Offset::Next => (Some("next".into()), None),
            Offset::At(offset) => (Some(signed(offset).into()), None),
            Offset::Since(time) => match time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default() {
                // An AMQP timestamp, which RabbitMQ takes too, has only whole seconds.
                since if since.subsec_nanos() == 0 => (Some(Value::Timestamp(since.as_secs())), None),
                since => (None, Some(signed(since.as_micros()))),
            },
        };
        self.optional("x-stream-offset", start).optional("x-stream-since-us", since_us)
    }

    /// Makes it a member of the group called `name`, whose offset the stream keeps: `x-stream-group`.
    ///
    /// One member is active at a time. When it goes, the next takes over from the first message that was neither
    /// acked nor rejected. That also holds across a restart.
    pub fn group(self, name: impl Into<String>) -> ConsumerBuilder {
        self.optional("x-stream-group", Some(name.into()))
    }

    /// Has it get only the messages whose header `x-stream-filter-value` is one of `values`: `x-stream-filter`.
    /// With no values it gets all.
    pub fn filter(self, values: impl IntoIterator<Item = impl Into<String>>) -> ConsumerBuilder {
        let values = values.into_iter().map(|value| Value::from(value.into())).collect();
        self.optional("x-stream-filter", Some(Value::Array(values)))
    }

    /// Has its [`filter`](ConsumerBuilder::filter) also pass messages without that header: `x-stream-match-unfiltered`.
    pub fn match_unfiltered(self, passes: bool) -> ConsumerBuilder {
        self.optional("x-stream-match-unfiltered", passes.then_some(true))
    }
}

impl Delivery {
    /// Its offset in the [`StreamQueue`] that it was read from, which is its header `x-stream-offset`. A message that is
    /// sent on to a queue keeps that header.
    #[must_use]
    pub fn offset(&self) -> Option<u64> {
        self.message().header(OFFSET_HEADER)?.as_i64()?.try_into().ok()
    }
}
