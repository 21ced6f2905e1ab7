//! An exchange's settings in typed form.

use super::place::{Place, Remote};
use super::{Engine, Exchange};
use crate::engine::topology::ExchangeSpec;
use crate::error::Error;
use crate::message::Value;
use crate::sync::block_on;

/// How an [`Exchange`] chooses among its bindings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ExchangeKind {
    /// Those whose key is the routing key.
    Direct,
    /// All of them.
    Fanout,
    /// Those whose pattern matches the routing key. Dots part words; `*` stands for one, and `#` for any
    /// number.
    Topic,
    /// Those whose [headers](crate::Binding::all_headers) the message has.
    Headers,
    /// One queue for each routing key, or for each value of the [argument](ExchangeBuilder::argument) `hash-header` or
    /// `hash-property`. A binding's key is its weight, such as `"1"`.
    ///
    /// ```
    /// let engine = leveret::Engine::in_memory();
    /// let orders = engine.exchange("orders", leveret::ExchangeKind::ConsistentHash).declare()?;
    /// for name in ["shard-1", "shard-2"] {
    ///     orders.bind(&engine.queue(name).declare()?, "1")?;
    /// }
    /// assert_eq!(orders.publish("customer-17", "paid")?, 1);
    /// # Ok::<(), leveret::Error>(())
    /// ```
    ConsistentHash,
}

/// The settings of an [`Exchange`] that is yet to be declared. [`Engine::exchange`] makes one.
///
/// ```
/// use leveret::{Engine, ExchangeKind};
///
/// let engine = Engine::in_memory();
/// engine.exchange("unmatched", ExchangeKind::Fanout).declare()?;
/// let logs = engine.exchange("logs", ExchangeKind::Topic).alternate("unmatched").declare()?;
/// # Ok::<(), leveret::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until `declare`"]
pub struct ExchangeBuilder {
    name: String,
    spec: ExchangeSpec,
    is_delayed: bool,
    engine: Engine,
}

impl ExchangeBuilder {
    pub(super) fn new(engine: &Engine, name: String, kind: ExchangeKind) -> ExchangeBuilder {
        let kind: &str = match kind {
            ExchangeKind::Direct => "direct",
            ExchangeKind::Fanout => "fanout",
            ExchangeKind::Topic => "topic",
            ExchangeKind::Headers => "headers",
            ExchangeKind::ConsistentHash => "x-consistent-hash",
        };
        let spec: ExchangeSpec = ExchangeSpec { kind: kind.into(), ..ExchangeSpec::default() };
        ExchangeBuilder { name, spec, is_delayed: false, engine: engine.clone() }
    }

    /// Says whether the exchange is to outlive a restart. Unset, a new one does under [`Engine::open`],
    /// and one that exists is taken as it is.
    pub fn durable(mut self, durable: bool) -> ExchangeBuilder {
        self.spec.durable = Some(durable);
        self
    }

    /// Has the exchange deleted with the last binding that leads from it.
    pub fn auto_delete(mut self, auto_delete: bool) -> ExchangeBuilder {
        self.spec.auto_delete = auto_delete;
        self
    }

    /// Lets only other exchanges, and queues' dead letters, send to it.
    pub fn internal(mut self, internal: bool) -> ExchangeBuilder {
        self.spec.internal = internal;
        self
    }

    /// Has the exchange hold a message for its [delay](crate::MessageBuilder::delay) and only then route
    /// it: type `x-delayed-message`. AMQP clients need this to delay anything. A delayed message that the
    /// library sends through any other exchange is routed at once, and waits in its queues.
    pub fn delayed(mut self, delayed: bool) -> ExchangeBuilder {
        self.is_delayed = delayed;
        self
    }

    /// Sends what matches no binding to the exchange called `name`: `alternate-exchange`.
    pub fn alternate(self, name: impl Into<String>) -> ExchangeBuilder {
        self.argument("alternate-exchange", name.into())
    }

    /// Sets an argument as an AMQP client would.
    pub fn argument(mut self, name: impl Into<String>, value: impl Into<Value>) -> ExchangeBuilder {
        self.spec.arguments.insert(name, value);
        self
    }

    /// Makes the exchange, or finds the one that has this name and these settings. A durable exchange is
    /// on disk when this returns.
    ///
    /// # Errors
    ///
    /// [`Conflict`](crate::ErrorKind::Conflict) if the exchange exists with other settings,
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a bad argument or a name above 255 bytes, and
    /// [`AccessRefused`](crate::ErrorKind::AccessRefused) for an empty name or a new one that starts with
    /// `amq.`.
    pub fn declare(self) -> Result<Exchange, Error> {
        block_on(self.declare_async())
    }

    /// [`declare`](ExchangeBuilder::declare), for a task.
    pub async fn declare_async(mut self) -> Result<Exchange, Error> {
        if self.is_delayed {
            let routes_as: String = std::mem::replace(&mut self.spec.kind, "x-delayed-message".into());
            self.spec.arguments.insert("x-delayed-type", routes_as);
        }
        let place = match self.engine.ensure_host()? {
            Place::Local((vhost, owner)) => {
                Place::local_exchange(vhost.declare_exchange(&self.name, self.spec).await?.0, &vhost, &owner)
            }
            Place::Remote(link) => {
                Place::Remote(Remote::declare_exchange(&link, &self.name, self.spec).await?)
            }
        };
        Ok(Exchange::new(place, &self.engine.grant))
    }
}
