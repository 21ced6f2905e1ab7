//! A queue's arguments in typed form.

use std::time::Duration;

use super::place::{Host, Place, QueuePlace, Remote};
use super::{Engine, Queue};
use crate::engine::queues::{Overflow, RetryOn};
use crate::engine::topology::QueueSpec;
use crate::engine::unique_name;
use crate::error::Error;
use crate::message::{Value, whole_ms};
use crate::remote::Request;
use crate::sync::block_on;

/// The settings of a [`Queue`] that is yet to be declared. [`Engine::queue`] makes one.
///
/// Each setting is the AMQP argument that it names, so a client that gives the same arguments declares
/// the same queue. Durations are rounded up to whole milliseconds, and may be up to ten years.
///
/// ```
/// use std::time::Duration;
/// use leveret::{Engine, Retry};
///
/// let engine = Engine::in_memory();
/// let failed = engine.queue("failed").declare()?;
/// let jobs = engine
///     .queue("jobs")
///     .retry(Retry::after(Duration::from_secs(1)).multiplier(2.0))
///     .delivery_limit(5)
///     .dead_letter_queue(failed.name())
///     .declare()?;
/// # Ok::<(), leveret::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until `declare`"]
pub struct QueueBuilder {
    name: String,
    spec: QueueSpec,
    /// Whether `max_length` or `max_length_bytes` was called.
    is_bounded: bool,
    engine: Engine,
}

/// How long a message that came back waits before it goes out again. See [`QueueBuilder::retry`].
///
/// ```
/// let doubling = leveret::Retry::after(std::time::Duration::from_secs(1)).multiplier(2.0);
/// let jobs = leveret::Engine::in_memory().queue("jobs").retry(doubling).delivery_limit(5).declare()?;
/// # Ok::<(), leveret::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Retry {
    min: Duration,
    max: Option<Duration>,
    multiplier: Option<f64>,
    on: Option<RetryOn>,
}

impl Retry {
    /// The nth return waits n times `min`: `x-delayed-retry-min`.
    pub fn after(min: Duration) -> Retry {
        Retry { min, max: None, multiplier: None, on: None }
    }

    /// Caps the wait: `x-delayed-retry-max`.
    pub fn max(self, max: Duration) -> Retry {
        Retry { max: Some(max), ..self }
    }

    /// Makes each wait `multiplier` times the last, which must be at least 1:
    /// `x-delayed-retry-multiplier`.
    pub fn multiplier(self, multiplier: f64) -> Retry {
        Retry { multiplier: Some(multiplier), ..self }
    }

    /// Narrows which returns wait: `x-delayed-retry-type`. By default all do.
    pub fn on(self, returns: RetryOn) -> Retry {
        Retry { on: Some(returns), ..self }
    }
}

fn count(count: u64) -> i64 {
    i64::try_from(count).unwrap_or(i64::MAX)
}

impl QueueBuilder {
    pub(super) fn new(engine: &Engine, name: String) -> QueueBuilder {
        QueueBuilder { name, spec: QueueSpec::default(), is_bounded: false, engine: engine.clone() }
    }

    /// Says whether the queue and its persistent messages are to outlive a restart. Unset, a new queue
    /// does under [`Engine::open`], unless it is auto-delete and has no name. One that exists is taken as it is.
    pub fn durable(mut self, durable: bool) -> QueueBuilder {
        self.spec.durable = Some(durable);
        self
    }

    /// Has the queue deleted when its last consumer goes.
    pub fn auto_delete(mut self, auto_delete: bool) -> QueueBuilder {
        self.spec.auto_delete = auto_delete;
        self
    }

    /// Has the queue deleted once it has gone this long with no consumer, [`get`](Queue::get) or
    /// declaration: `x-expires`.
    pub fn expires(self, unused: Duration) -> QueueBuilder {
        self.argument("x-expires", whole_ms(unused))
    }

    /// Gives the queue the behaviour of RabbitMQ's quorum type: `x-queue-type`. It counts returns, allows
    /// 20 by default and has two priorities. There is still one copy of it.
    pub fn quorum(self, quorum: bool) -> QueueBuilder {
        self.argument("x-queue-type", if quorum { "quorum" } else { "classic" })
    }

    /// Lets a message expire once it has waited this long: `x-message-ttl`.
    pub fn message_ttl(self, ttl: Duration) -> QueueBuilder {
        self.argument("x-message-ttl", whole_ms(ttl))
    }

    /// Limits how many messages may be ready: `x-max-length`.
    pub fn max_length(self, messages: u64) -> QueueBuilder {
        QueueBuilder { is_bounded: true, ..self }.argument("x-max-length", count(messages))
    }

    /// Limits the sum of the bodies that are ready: `x-max-length-bytes`.
    pub fn max_length_bytes(self, bytes: u64) -> QueueBuilder {
        QueueBuilder { is_bounded: true, ..self }.argument("x-max-length-bytes", count(bytes))
    }

    /// Chooses what happens at either length limit: `x-overflow`. By default a queue that this builder
    /// makes refuses, as a bounded channel does. One that was made without `x-overflow` drops its oldest.
    pub fn overflow(self, overflow: Overflow) -> QueueBuilder {
        let word: &str = match overflow {
            Overflow::DropHead => "drop-head",
            Overflow::RejectPublish => "reject-publish",
            Overflow::RejectPublishDeadLetter => "reject-publish-dlx",
        };
        self.argument("x-overflow", word)
    }

    /// Sends messages that are rejected, expire or pass a limit to the exchange called `name`, where they
    /// would otherwise be dropped: `x-dead-letter-exchange`.
    pub fn dead_letter_exchange(self, name: impl Into<String>) -> QueueBuilder {
        self.argument("x-dead-letter-exchange", name.into())
    }

    /// Replaces the routing key of dead letters: `x-dead-letter-routing-key`.
    pub fn dead_letter_routing_key(self, key: impl Into<String>) -> QueueBuilder {
        self.argument("x-dead-letter-routing-key", key.into())
    }

    /// Sends dead letters straight to the queue called `name`: the default exchange, with that key.
    /// They are dropped while there is no such queue, so declare it first.
    pub fn dead_letter_queue(self, name: impl Into<String>) -> QueueBuilder {
        self.dead_letter_exchange("").dead_letter_routing_key(name)
    }

    /// Orders messages by their priority, up to `max`: `x-max-priority`.
    pub fn max_priority(self, max: u8) -> QueueBuilder {
        self.argument("x-max-priority", i64::from(max))
    }

    /// Has one consumer get everything while the others stand by: `x-single-active-consumer`.
    pub fn single_active_consumer(self, single: bool) -> QueueBuilder {
        self.optional("x-single-active-consumer", single.then_some(true))
    }

    /// Limits how often a message may come back before it is dead-lettered: `x-delivery-limit`. `None`
    /// lifts the default of a quorum queue.
    pub fn delivery_limit(self, returns: impl Into<Option<u32>>) -> QueueBuilder {
        self.argument("x-delivery-limit", returns.into().map_or(-1, i64::from))
    }

    /// Makes a message that came back wait, while others flow past it.
    pub fn retry(self, retry: Retry) -> QueueBuilder {
        let word = |returns: RetryOn| match returns {
            RetryOn::All => "all",
            RetryOn::Failed => "failed",
            RetryOn::Nacked => "returned",
        };
        self.argument("x-delayed-retry-min", whole_ms(retry.min))
            .optional("x-delayed-retry-max", retry.max.map(whole_ms))
            .optional("x-delayed-retry-multiplier", retry.multiplier)
            .optional("x-delayed-retry-type", retry.on.map(word))
    }

    /// Has messages with the same value in the header called `name` go out one at a time and in order:
    /// `x-group-header`.
    pub fn order_by_header(self, name: impl Into<String>) -> QueueBuilder {
        self.argument("x-group-header", name.into())
    }

    /// Lets this many messages of one [key](QueueBuilder::order_by_header) be out at once, started in order:
    /// `x-group-concurrency`. The default is 1, and the most is 65,535.
    pub fn key_concurrency(self, messages: u32) -> QueueBuilder {
        self.argument("x-group-concurrency", i64::from(messages))
    }

    /// Has the values of the header called `name` take turns, each with its oldest message: `x-fair-header`.
    /// So one tenant's flood does not hold up the others.
    pub fn fair_by_header(self, name: impl Into<String>) -> QueueBuilder {
        self.argument("x-fair-header", name.into())
    }

    /// Has a message replace the ready one with the same value in the header called `name`, and take its place in line:
    /// `x-latest-header`.
    pub fn latest_by_header(self, name: impl Into<String>) -> QueueBuilder {
        self.argument("x-latest-header", name.into())
    }

    /// Limits deliveries a second over all consumers and gets, redeliveries included: `x-max-delivery-rate`.
    pub fn max_delivery_rate(self, per_second: f64) -> QueueBuilder {
        self.argument("x-max-delivery-rate", per_second)
    }

    /// Says how many messages may go out at once after a lull, under a [rate](QueueBuilder::max_delivery_rate):
    /// `x-max-delivery-burst`. The default is a tenth of a second's worth, and at least 1.
    pub fn max_delivery_burst(self, messages: u64) -> QueueBuilder {
        self.argument("x-max-delivery-burst", count(messages))
    }

    /// Drops a message whose [key](crate::MessageBuilder::deduplication_key) matches that of one which
    /// is waiting or unacked: `x-message-deduplication`.
    pub fn deduplicate(self, deduplicate: bool) -> QueueBuilder {
        self.optional("x-message-deduplication", deduplicate.then_some(true))
    }

    /// Turns [`deduplicate`](QueueBuilder::deduplicate) on, and remembers a key this long after its
    /// message has gone: `x-cache-ttl`.
    pub fn deduplicate_for(self, ttl: Duration) -> QueueBuilder {
        self.deduplicate(true).argument("x-cache-ttl", whole_ms(ttl))
    }

    /// Limits how many keys [`deduplicate_for`](QueueBuilder::deduplicate_for) remembers: `x-cache-size`.
    /// The oldest is forgotten first. The default is a million.
    pub fn deduplication_cache_size(self, keys: u64) -> QueueBuilder {
        self.argument("x-cache-size", count(keys))
    }

    /// Cancels a consumer that holds a delivery longer than this, unless it has a
    /// [timeout](crate::ConsumerBuilder::timeout) of its own: `x-consumer-timeout`.
    pub fn consumer_timeout(self, timeout: Duration) -> QueueBuilder {
        self.argument("x-consumer-timeout", whole_ms(timeout))
    }

    /// Sets an argument as an AMQP client would.
    pub fn argument(mut self, name: impl Into<String>, value: impl Into<Value>) -> QueueBuilder {
        self.spec.arguments.insert(name, value);
        self
    }

    fn optional(mut self, name: &str, value: Option<impl Into<Value>>) -> QueueBuilder {
        match value {
            Some(value) => self.spec.arguments.insert(name, value),
            None => self.spec.arguments.remove(name),
        };
        self
    }

    /// Makes the queue, or finds the one that has this name and these settings. A durable queue is on
    /// disk when this returns.
    ///
    /// # Errors
    ///
    /// [`Conflict`](crate::ErrorKind::Conflict) if the queue exists with other settings,
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) with the name of an argument that is out of
    /// range, and [`AccessRefused`](crate::ErrorKind::AccessRefused) for a name that starts with `amq.`.
    pub fn declare(self) -> Result<Queue, Error> {
        block_on(self.declare_async())
    }

    /// [`declare`](QueueBuilder::declare), for a task.
    pub async fn declare_async(mut self) -> Result<Queue, Error> {
        // After a restart nobody would know its name, so it would never have a consumer to go with.
        if self.name.is_empty() && self.spec.auto_delete {
            self.spec.durable.get_or_insert(false);
        }
        let default_argument = self.refuse_by_default();
        let place = self.engine.ensure_host()?.declare_queue(&self.name, self.spec, default_argument).await?;
        Ok(Queue::new(place, &self.engine.grant))
    }

    /// Like [`declare`](QueueBuilder::declare), but a queue that exists is given these settings, and keeps its
    /// messages and consumers. A setting that is left out is taken away. Use it where a deploy may change them.
    ///
    /// ```
    /// let engine = leveret::Engine::in_memory();
    /// engine.queue("jobs").delivery_limit(3).declare()?.publish("resize 42.png")?;
    ///
    /// let jobs = engine.queue("jobs").delivery_limit(10).declare_or_update()?;
    ///
    /// assert_eq!(jobs.counts()?.ready, 1);
    /// # Ok::<(), leveret::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`declare`](QueueBuilder::declare). [`Conflict`](crate::ErrorKind::Conflict) is left for what cannot
    /// change: `durable`, `auto_delete`, the type, `max_priority` and `single_active_consumer`.
    pub fn declare_or_update(self) -> Result<Queue, Error> {
        block_on(self.declare_or_update_async())
    }

    /// [`declare_or_update`](QueueBuilder::declare_or_update), for a task.
    pub async fn declare_or_update_async(mut self) -> Result<Queue, Error> {
        self.refuse_by_default();
        match self.engine.ensure_host()? {
            _ if self.name.is_empty() => {}
            Place::Local((vhost, _)) => vhost.update_queue(&self.name, &self.spec, None).await?,
            Place::Remote(link) => {
                link.check_extensions("changing a queue's settings")?;
                link.call(Request::UpdateQueue(self.name.as_str().into(), self.spec.clone())).await?;
            }
        }
        self.declare_async().await
    }

    /// Has a bounded queue refuse, unless it says otherwise. Returns the name of the argument, if that added it.
    fn refuse_by_default(&mut self) -> Option<&'static str> {
        (self.is_bounded && self.spec.arguments.get("x-overflow").is_none()).then(|| {
            self.spec.arguments.insert("x-overflow", "reject-publish");
            "x-overflow"
        })
    }
}

impl Host {
    /// `default_argument` is left out if the queue exists without it, as AMQP clients declare theirs.
    pub(super) async fn declare_queue(
        &self,
        name: &str,
        mut spec: QueueSpec,
        default_argument: Option<&str>,
    ) -> Result<QueuePlace, Error> {
        match self {
            Place::Local((vhost, owner)) => {
                let existing = vhost.find_queue(name).ok();
                let is_missing =
                    |argument: &&str| existing.is_some_and(|it| it.spec.arguments.get(argument).is_none());
                default_argument.filter(is_missing).map(|argument| spec.arguments.remove(argument));
                let (declared, ..) = vhost.declare_queue(name, spec, None).await?;
                Ok(Place::local_queue(&declared.queue, vhost, owner))
            }
            Place::Remote(link) => {
                // A name that the broker chose could not be declared again after a reconnect.
                let name = if name.is_empty() { &unique_name("leveret.gen-") } else { name };
                Remote::declare_queue(link, name, spec, default_argument).await.map(Place::Remote)
            }
        }
    }
}
