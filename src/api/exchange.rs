//! An exchange's handle: its bindings, and publishing through it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::deadline::{Deadline, yield_now_and_then};
use super::grant::Grant;
use super::place::{ExchangePlace, Place};
use super::{Queue, Receipt, Refused};
use crate::engine::topology::Target;
use crate::error::Error;
use crate::message::{Message, Table, Value};
use crate::remote::{self, Kind, Request};
use crate::sync::block_on;

/// A handle on an exchange, which sends a copy of each message to the queues whose bindings match.
/// [`Engine::exchange`](crate::Engine::exchange) declares one.
///
/// Like a [`Queue`], it is cheap to clone, keeps the engine alive and names one incarnation.
///
/// ```
/// use leveret::{Engine, ExchangeKind};
///
/// let engine = Engine::in_memory();
/// let logs = engine.exchange("logs", ExchangeKind::Topic).declare()?;
/// let alerts = engine.queue("alerts").declare()?;
/// logs.bind(&alerts, "*.error")?;
///
/// assert_eq!(logs.publish("disk.error", "no space left")?, 1);
/// assert_eq!(logs.publish("disk.info", "mounted")?, 0);
/// # Ok::<(), leveret::Error>(())
/// ```
#[derive(Clone)]
pub struct Exchange {
    pub(super) place: ExchangePlace,
    pub(super) grant: Arc<Grant>,
}

/// Which messages a binding lets through. A string converts into one with that key or pattern.
///
/// ```
/// use leveret::{Binding, Engine, ExchangeKind, Message, Table};
///
/// let engine = Engine::in_memory();
/// let files = engine.exchange("files", ExchangeKind::Headers).declare()?;
/// let printer = engine.queue("printer").declare()?;
/// files.bind(&printer, Binding::all_headers(Table::new().with("format", "pdf")))?;
///
/// assert_eq!(files.publish("", Message::builder("%PDF").header("format", "pdf").build()?)?, 1);
/// # Ok::<(), leveret::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Binding {
    key: String,
    arguments: Table,
}

/// What a binding can lead to: a [`Queue`], a [`StreamQueue`](crate::StreamQueue) or another [`Exchange`]. No other type can implement it.
pub trait Destination: sealed::Sealed {}

mod sealed {
    pub trait Sealed {
        fn end(&self) -> End<'_>;
    }

    pub enum End<'a> {
        Queue(&'a super::Queue),
        Exchange(&'a super::Exchange),
    }
}

impl Destination for Queue {}

impl sealed::Sealed for Queue {
    fn end(&self) -> sealed::End<'_> {
        sealed::End::Queue(self)
    }
}

impl Destination for super::StreamQueue {}

impl sealed::Sealed for super::StreamQueue {
    fn end(&self) -> sealed::End<'_> {
        sealed::End::Queue(self.as_queue())
    }
}

impl Destination for Exchange {}

impl sealed::Sealed for Exchange {
    fn end(&self) -> sealed::End<'_> {
        sealed::End::Exchange(self)
    }
}

impl Binding {
    /// For a direct exchange, a key; for a topic exchange, a pattern. The other kinds ignore it.
    pub fn key(key: impl Into<String>) -> Binding {
        Binding { key: key.into(), arguments: Table::new() }
    }

    /// For a headers exchange: messages that have all of `headers`.
    pub fn all_headers(headers: Table) -> Binding {
        Binding { key: String::new(), arguments: headers.with("x-match", "all") }
    }

    /// For a headers exchange: messages that have at least one of `headers`.
    pub fn any_header(headers: Table) -> Binding {
        Binding { key: String::new(), arguments: headers.with("x-match", "any") }
    }

    /// Sets an argument as an AMQP client would.
    pub fn argument(mut self, name: impl Into<String>, value: impl Into<Value>) -> Binding {
        self.arguments.insert(name, value);
        self
    }
}

impl From<&str> for Binding {
    fn from(key: &str) -> Binding {
        Binding::key(key)
    }
}

impl From<&String> for Binding {
    fn from(key: &String) -> Binding {
        Binding::key(key)
    }
}

impl From<String> for Binding {
    fn from(key: String) -> Binding {
        Binding::key(key)
    }
}

impl Exchange {
    /// `engine` is the grant of the engine that gives the handle out.
    pub(super) fn new(place: ExchangePlace, engine: &Arc<Grant>) -> Exchange {
        let grant = match &place {
            Place::Local(local) => engine.narrowed_to(local.exchange.id),
            Place::Remote(_) => Arc::clone(engine),
        };
        Exchange { place, grant }
    }

    /// Its name.
    #[must_use]
    pub fn name(&self) -> &str {
        match &self.place {
            Place::Local(local) => &local.exchange.name,
            Place::Remote(remote) => &remote.target.name,
        }
    }

    /// Adds a binding to a queue or to another exchange, unless it is there. Between durable ends, it is
    /// on disk when this returns.
    ///
    /// # Errors
    ///
    /// [`Deleted`](crate::ErrorKind::Deleted) if either end has gone, [`AccessRefused`](crate::ErrorKind::AccessRefused)
    /// if either is the default exchange, and [`InvalidInput`](crate::ErrorKind::InvalidInput) if they are in
    /// different virtual hosts or the key is above 255 bytes.
    pub fn bind(&self, to: &impl Destination, binding: impl Into<Binding>) -> Result<(), Error> {
        block_on(self.bind_async(to, binding))
    }

    /// [`bind`](Exchange::bind), for a task.
    pub async fn bind_async(&self, to: &impl Destination, binding: impl Into<Binding>) -> Result<(), Error> {
        self.set_binding(to.end(), binding.into(), true).await
    }

    /// Takes a binding out. One that is not there is no error.
    ///
    /// # Errors
    ///
    /// As for [`bind`](Exchange::bind).
    pub fn unbind(&self, to: &impl Destination, binding: impl Into<Binding>) -> Result<(), Error> {
        block_on(self.unbind_async(to, binding))
    }

    /// [`unbind`](Exchange::unbind), for a task.
    pub async fn unbind_async(
        &self,
        to: &impl Destination,
        binding: impl Into<Binding>,
    ) -> Result<(), Error> {
        self.set_binding(to.end(), binding.into(), false).await.inspect(|()| self.grant.review())
    }

    async fn set_binding(&self, to: sealed::End<'_>, binding: Binding, binds: bool) -> Result<(), Error> {
        self.check_open()?;
        let (kind, name, host) = match to {
            sealed::End::Queue(to) => to.check_open().map(|()| (Kind::Queue, to.name(), to.place.host()))?,
            sealed::End::Exchange(to) => {
                to.check_open().map(|()| (Kind::Exchange, to.name(), to.place.host()))?
            }
        };
        let Binding { key, arguments } = binding;
        match (&self.place, host) {
            (Place::Local(local), Place::Local((vhost, _))) if Arc::ptr_eq(&vhost, &local.vhost) => {
                let target =
                    if kind == Kind::Queue { Target::Queue(name, None) } else { Target::Exchange(name) };
                match binds {
                    true => vhost.bind(self.name(), target, &key, &arguments).await,
                    false => vhost.unbind(self.name(), target, &key, &arguments).await,
                }
            }
            (Place::Remote(remote), Place::Remote(link)) if Arc::ptr_eq(&link, &remote.link) => {
                let binding =
                    |source| remote::Binding { source, destination: (kind, name.into()), key, arguments };
                let request = if binds { Request::Bind } else { Request::Unbind };
                let outcome = remote.call(|source| request(binding(source))).await;
                outcome.map(drop).map_err(|error| link.target(kind, name).explain(error))
            }
            _ => Err(Error::invalid("a binding cannot lead to another virtual host or another engine")),
        }
    }

    fn check_open(&self) -> Result<(), Error> {
        match &self.place {
            Place::Local(local) => local.vhost.check_alive(&local.exchange),
            Place::Remote(remote) => remote.target.check_alive(),
        }
    }

    /// Like [`Queue::publish`], to every queue that `routing_key` leads to. Returns how many that was: at
    /// zero, the message is dropped. A [delaying](crate::ExchangeBuilder::delayed) exchange that holds
    /// the message counts as one.
    ///
    /// A remote engine does not wait to hear, and returns 1 unless it knows of none. To be sure that a queue has the
    /// message, use [`publish_confirmed`](Exchange::publish_confirmed).
    ///
    /// # Errors
    ///
    /// As for [`Queue::publish`]. When one queue is full, the others have the message all the same; a
    /// [`Transaction`](crate::Transaction) makes it all or none. An internal exchange gives
    /// [`AccessRefused`](crate::ErrorKind::AccessRefused).
    pub fn publish(&self, routing_key: &str, message: impl Into<Message>) -> Result<usize, Error> {
        match &self.place {
            Place::Local(local) => {
                let sent = local.send(routing_key, message.into())?;
                if sent.must_wait() { block_on(sent.wait(&local.owner)) } else { sent.outcome() }
            }
            Place::Remote(remote) => remote.publish(routing_key, message.into()),
        }
    }

    /// Like [`Queue::publish_async`], for [`publish`](Exchange::publish).
    ///
    /// # Errors
    ///
    /// As for [`publish`](Exchange::publish).
    pub async fn publish_async(
        &self,
        routing_key: &str,
        message: impl Into<Message>,
    ) -> Result<usize, Error> {
        let count = match &self.place {
            Place::Local(local) => local.send(routing_key, message.into())?.wait(&local.owner).await?,
            Place::Remote(remote) => remote.publish_async(routing_key, message.into()).await?,
        };
        yield_now_and_then().await;
        Ok(count)
    }

    /// Like [`Queue::publish_timeout`], for [`publish`](Exchange::publish). It waits until all of the message's
    /// queues have room, so the slowest sets the pace, and none of them has the message if it fails.
    ///
    /// # Errors
    ///
    /// As for [`Queue::publish_timeout`].
    pub fn publish_timeout(
        &self,
        routing_key: &str,
        message: impl Into<Message>,
        timeout: Duration,
    ) -> Result<usize, Refused> {
        Deadline::block_on(timeout, |deadline| self.publish_by(routing_key, message.into(), deadline))
    }

    /// [`publish_timeout`](Exchange::publish_timeout), for a task.
    pub async fn publish_timeout_async(
        &self,
        routing_key: &str,
        message: impl Into<Message>,
        timeout: Duration,
    ) -> Result<usize, Refused> {
        let (message, deadline) = (message.into(), Deadline::after(timeout));
        yield_now_and_then().await;
        self.publish_by(routing_key, message, deadline).await
    }

    async fn publish_by(
        &self,
        routing_key: &str,
        message: Message,
        deadline: Deadline,
    ) -> Result<usize, Refused> {
        let sent = match &self.place {
            Place::Local(local) => local.publish_when_room(routing_key, &message, deadline).await,
            Place::Remote(remote) => remote.publish_when_room(routing_key, &message, deadline).await,
        };
        sent.map_err(|error| Refused { error, unsent: message })
    }

    /// Like [`Queue::publish_confirmed`], for [`publish`](Exchange::publish).
    pub fn publish_confirmed(&self, routing_key: &str, message: impl Into<Message>) -> Receipt {
        match &self.place {
            Place::Local(local) => local.publish_confirmed(routing_key, message.into()),
            Place::Remote(remote) => Receipt::remote(remote.publish_confirmed(routing_key, message.into())),
        }
    }

    /// Deletes the exchange with its bindings, and any messages that it is delaying.
    ///
    /// # Errors
    ///
    /// [`Deleted`](crate::ErrorKind::Deleted) if it has gone already, and
    /// [`AccessRefused`](crate::ErrorKind::AccessRefused) for the default exchange and those named `amq.*`.
    pub fn delete(&self) -> Result<(), Error> {
        block_on(self.delete_async())
    }

    /// [`delete`](Exchange::delete), for a task.
    pub async fn delete_async(&self) -> Result<(), Error> {
        self.delete_if(false).await
    }

    /// Like [`delete`](Exchange::delete), unless a binding leads from it.
    ///
    /// # Errors
    ///
    /// As for [`delete`](Exchange::delete), and [`Conflict`](crate::ErrorKind::Conflict) if one does.
    pub fn delete_if_unused(&self) -> Result<(), Error> {
        block_on(self.delete_if_unused_async())
    }

    /// [`delete_if_unused`](Exchange::delete_if_unused), for a task.
    pub async fn delete_if_unused_async(&self) -> Result<(), Error> {
        self.delete_if(true).await
    }

    async fn delete_if(&self, if_unused: bool) -> Result<(), Error> {
        self.check_open()?;
        match &self.place {
            Place::Local(local) => {
                local.vhost.delete_exchange(self.name(), Some(&local.exchange), if_unused).await?;
                self.grant.review();
            }
            Place::Remote(remote) => {
                remote.call(|name| Request::DeleteExchange { name, if_unused }).await?;
                remote.target.mark_deleted();
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Exchange");
        fields.field("name", &self.name());
        if let Place::Local(local) = &self.place {
            fields.field("kind", &local.exchange.spec.kind);
        }
        fields.field("virtual_host", self.place.host().name()).finish()
    }
}
