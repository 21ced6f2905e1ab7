//! A consumer's options.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::place::{Place, QueuePlace};
use super::{CallbackConsumer, Consumer, Delivery, Wait};
use crate::engine::queues::{ConsumerSpec, SharedWindow};
use crate::engine::topology::consumer_options;
use crate::engine::unique_name;
use crate::error::Error;
use crate::message::wire::MAX_SHORT_BYTES;
use crate::message::{Value, whole_ms};
use crate::remote::{self, unsupported};
use crate::sync::block_on;

const DEFAULT_PREFETCH: u32 = 64;

/// The options of a consumer that is yet to start. [`Queue::consumer`](crate::Queue::consumer) makes one.
///
/// ```
/// let jobs = leveret::Engine::in_memory().queue("jobs").declare()?;
/// let timeout = std::time::Duration::from_secs(300);
/// let worker = jobs.consumer().tag("resizer").prefetch(1).timeout(timeout).start()?;
/// # Ok::<(), leveret::Error>(())
/// ```
#[derive(Clone)]
#[must_use = "a builder does nothing until `start` or `spawn`"]
pub struct ConsumerBuilder {
    spec: ConsumerSpec,
    wait: Wait,
    pub(super) queue: QueuePlace,
}

/// A limit on the unsettled deliveries of several consumers together, on any queues. It is what AMQP
/// calls global prefetch. Clones share the limit.
///
/// ```
/// use leveret::{Engine, SharedPrefetch};
///
/// let engine = Engine::in_memory();
/// let connections = SharedPrefetch::new(8);
/// let reads = engine.queue("reads").declare()?.consumer().shared_prefetch(&connections).start()?;
/// let writes = engine.queue("writes").declare()?.consumer().shared_prefetch(&connections).start()?;
/// # Ok::<(), leveret::Error>(())
/// ```
#[derive(Clone)]
pub struct SharedPrefetch(Arc<SharedWindow>);

impl ConsumerBuilder {
    pub(super) fn new(queue: QueuePlace) -> ConsumerBuilder {
        let spec: ConsumerSpec =
            ConsumerSpec { unique_tag: true, prefetch: DEFAULT_PREFETCH, ..ConsumerSpec::default() };
        ConsumerBuilder { spec, wait: Wait::default(), queue }
    }

    /// Limits how many unsettled deliveries it holds, counting those that it has yet to receive. The
    /// default is 64, and zero lifts the limit. Use 1 to share slow jobs evenly.
    pub fn prefetch(mut self, deliveries: u32) -> ConsumerBuilder {
        self.spec.prefetch = deliveries;
        self
    }

    /// Limits the sum of their bodies as well. A larger body goes out alone. Zero, the default, sets no
    /// limit.
    pub fn prefetch_bytes(mut self, bytes: u64) -> ConsumerBuilder {
        self.spec.prefetch_bytes = bytes;
        self
    }

    /// Counts its deliveries against `shared` as well.
    pub fn shared_prefetch(mut self, shared: &SharedPrefetch) -> ConsumerBuilder {
        self.spec.window = Some(Arc::clone(&shared.0));
        self
    }

    /// Names it, in at most 255 bytes. Without a name, or with an empty one, the engine chooses.
    pub fn tag(mut self, tag: impl Into<String>) -> ConsumerBuilder {
        self.spec.tag = tag.into().into();
        self
    }

    /// Has each delivery acked as it is received, so that one whose work fails is lost. No prefetch or
    /// timeout then applies.
    pub fn auto_ack(mut self, auto_ack: bool) -> ConsumerBuilder {
        self.spec.auto_ack = auto_ack;
        self
    }

    /// Sets its priority: `x-priority`. Consumers of a lower one get only what those above have no room
    /// for. The default is 0.
    pub fn priority(mut self, priority: i64) -> ConsumerBuilder {
        self.spec.arguments.insert("x-priority", priority);
        self
    }

    /// Makes it the queue's only consumer for as long as it runs.
    pub fn exclusive(mut self, exclusive: bool) -> ConsumerBuilder {
        self.spec.exclusive = exclusive;
        self
    }

    /// Has it cancelled if a delivery stays unsettled this long, and all that it holds sent to others:
    /// `x-consumer-timeout`. The time runs from when the queue sends, so it includes the wait behind
    /// other prefetched deliveries.
    pub fn timeout(mut self, timeout: Duration) -> ConsumerBuilder {
        self.spec.timeout_ms = Some(whole_ms(timeout).unsigned_abs());
        self.spec.arguments.insert("x-consumer-timeout", whole_ms(timeout));
        self
    }

    /// Chooses how its thread waits for a delivery. A task that awaits one never spins.
    pub fn wait(mut self, wait: Wait) -> ConsumerBuilder {
        self.wait = wait;
        self
    }

    /// Sets an argument, or takes it away.
    pub(super) fn optional(mut self, name: &str, value: Option<impl Into<Value>>) -> ConsumerBuilder {
        match value {
            Some(value) => self.spec.arguments.insert(name, value),
            None => self.spec.arguments.remove(name),
        };
        self
    }

    /// Starts the consumer. The queue begins to send at once.
    ///
    /// # Errors
    ///
    /// [`TagInUse`](crate::ErrorKind::TagInUse) if the queue has a consumer with this tag,
    /// [`AccessRefused`](crate::ErrorKind::AccessRefused) if this or a running consumer is exclusive and
    /// would not be alone, and [`InvalidInput`](crate::ErrorKind::InvalidInput) if the tag is too long
    /// or the timeout is zero or above ten years.
    pub fn start(self) -> Result<Consumer, Error> {
        block_on(self.start_async())
    }

    /// [`start`](ConsumerBuilder::start), for a task.
    pub async fn start_async(self) -> Result<Consumer, Error> {
        let ConsumerBuilder { mut spec, wait, queue } = self;
        match spec.tag.len() {
            0 => spec.tag = unique_name("amq.ctag-").into(),
            1..=MAX_SHORT_BYTES => {}
            length => {
                return Err(Error::invalid(format!("a consumer tag has {length} bytes; the limit is 255")));
            }
        }
        match queue {
            Place::Local(local) => {
                let spec = consumer_options(spec, &local.queue, &format!("a consumer of {}", local.queue))?;
                Ok(Consumer::local(local.queue.subscribe(spec).await?, wait, &local))
            }
            Place::Remote(_) if spec.window.is_some() => Err(unsupported("a shared prefetch")),
            Place::Remote(queue) => Ok(Consumer::remote(
                remote::Subscription::start(&queue.link, &queue.target, spec).await?,
                &queue,
            )),
        }
    }

    /// Starts the consumer on a thread of its own, which calls `callback` with each delivery.
    ///
    /// # Errors
    ///
    /// As for [`start`](ConsumerBuilder::start), and [`Io`](crate::ErrorKind::Io) if the thread cannot
    /// be started.
    pub fn spawn(self, callback: impl FnMut(Delivery) + Send + 'static) -> Result<CallbackConsumer, Error> {
        CallbackConsumer::spawn(self.start()?, callback)
    }
}

impl SharedPrefetch {
    /// A limit of `deliveries`. Zero sets none.
    #[must_use]
    pub fn new(deliveries: u32) -> SharedPrefetch {
        let shared: SharedPrefetch = SharedPrefetch(Arc::default());
        shared.set_limit(deliveries);
        shared
    }

    /// The limit.
    #[must_use]
    pub fn limit(&self) -> u32 {
        u32::try_from(self.0.limit()).unwrap_or(u32::MAX)
    }

    /// Moves the limit, for consumers that are running too.
    pub fn set_limit(&self, deliveries: u32) {
        self.0.set_limit(deliveries.into());
    }
}

impl fmt::Debug for ConsumerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConsumerBuilder")
            .field("queue", self.queue.name())
            .field("tag", &self.spec.tag)
            .field("prefetch", &self.spec.prefetch)
            .field("auto_ack", &self.spec.auto_ack)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for SharedPrefetch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedPrefetch").field("limit", &self.limit()).finish()
    }
}
