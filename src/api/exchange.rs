//! An exchange's handle: its bindings, and publishing through it.

use std::fmt;
use std::sync::Arc;

use super::publish::{Sent, set_defaults};
use super::{Queue, Receipt};
use crate::engine::topology::{self, Target, Vhost};
use crate::engine::{Owner, queues};
use crate::error::Error;
use crate::message::{Message, Table, Value};
use crate::session::Publisher;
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
    exchange: Arc<topology::Exchange>,
    vhost: Arc<Vhost>,
    pub(super) owner: Arc<Owner>,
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

/// What a binding can lead to: a [`Queue`] or another [`Exchange`]. No other type can implement it.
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
    /// The queue in which it holds what it delays.
    pub(super) fn holding(&self) -> Result<(&Arc<Vhost>, Arc<queues::Queue>), Error> {
        Ok((&self.vhost, self.vhost.holding_queue(&self.exchange)?))
    }

    pub(super) fn new(exchange: Arc<topology::Exchange>, vhost: &Arc<Vhost>, owner: &Arc<Owner>) -> Exchange {
        Exchange { exchange, vhost: Arc::clone(vhost), owner: Arc::clone(owner) }
    }

    /// Its name.
    #[must_use]
    pub fn name(&self) -> &str {
        &self.exchange.name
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
        let Binding { key, arguments } = binding.into();
        block_on(self.vhost.bind(self.name(), self.target(to.end())?, &key, &arguments))
    }

    /// Takes a binding out. One that is not there is no error.
    ///
    /// # Errors
    ///
    /// As for [`bind`](Exchange::bind).
    pub fn unbind(&self, to: &impl Destination, binding: impl Into<Binding>) -> Result<(), Error> {
        let Binding { key, arguments } = binding.into();
        block_on(self.vhost.unbind(self.name(), self.target(to.end())?, &key, &arguments))
    }

    fn target<'a>(&self, end: sealed::End<'a>) -> Result<Target<'a>, Error> {
        self.check_open()?;
        let (target, vhost): (Target<'a>, &Arc<Vhost>) = match end {
            sealed::End::Queue(to) => {
                to.check_open().map(|()| (Target::Queue(to.name(), None), &to.vhost))?
            }
            sealed::End::Exchange(to) => {
                to.check_open().map(|()| (Target::Exchange(to.name()), &to.vhost))?
            }
        };
        if !Arc::ptr_eq(vhost, &self.vhost) {
            return Err(Error::invalid("a binding cannot lead to another virtual host or another engine"));
        }
        Ok(target)
    }

    fn check_open(&self) -> Result<(), Error> {
        self.vhost.check_alive(&self.exchange)
    }

    /// Like [`Queue::publish`], to every queue that `routing_key` leads to. Returns how many that was: at
    /// zero, the message is dropped. A [delaying](crate::ExchangeBuilder::delayed) exchange that holds
    /// the message counts as one.
    ///
    /// # Errors
    ///
    /// As for [`Queue::publish`]. When one queue is full, the others have the message all the same; a
    /// [`Transaction`](crate::Transaction) makes it all or none. An internal exchange gives
    /// [`AccessRefused`](crate::ErrorKind::AccessRefused).
    pub fn publish(&self, routing_key: &str, message: impl Into<Message>) -> Result<usize, Error> {
        let sent = self.send(routing_key, message.into())?;
        if sent.must_wait() { block_on(sent.wait(&self.owner)) } else { sent.outcome() }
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
        self.send(routing_key, message.into())?.wait(&self.owner).await
    }

    /// Like [`Queue::publish_confirmed`], for [`publish`](Exchange::publish).
    pub fn publish_confirmed(&self, routing_key: &str, message: impl Into<Message>) -> Receipt {
        Receipt::send(&self.owner, super::publish::routed(), self.address(routing_key, message.into()))
    }

    /// Hands each queue its copy, without waiting for any.
    #[inline]
    fn send(&self, routing_key: &str, message: Message) -> Result<Sent, Error> {
        let mut sent = Sent::default();
        self.route(Publisher::local(&self.owner), routing_key, message, |queue, copy| {
            sent.publish(&self.owner, queue, copy);
        })?;
        Ok(sent)
    }

    /// Each queue that `message` reaches, with its copy.
    pub(super) fn address(
        &self,
        routing_key: &str,
        message: Message,
    ) -> Result<Vec<(Arc<queues::Queue>, Message)>, Error> {
        let mut copies = Vec::new();
        let publisher = Publisher::local(&self.owner);
        self.route(publisher, routing_key, message, |queue, copy| copies.push((Arc::clone(queue), copy)))?;
        Ok(copies)
    }

    /// [`Publisher::route`], with the library's defaults.
    #[inline]
    pub(super) fn route(
        &self,
        publisher: Publisher<'_>,
        routing_key: &str,
        mut message: Message,
        deliver: impl FnMut(&Arc<queues::Queue>, Message),
    ) -> Result<usize, Error> {
        set_defaults(&self.owner, &mut message);
        publisher.route(&self.vhost, &self.exchange, routing_key.as_bytes(), &message, deliver)
    }

    /// Deletes the exchange with its bindings, and any messages that it is delaying.
    ///
    /// # Errors
    ///
    /// [`Deleted`](crate::ErrorKind::Deleted) if it has gone already, and
    /// [`AccessRefused`](crate::ErrorKind::AccessRefused) for the default exchange and those named `amq.*`.
    pub fn delete(&self) -> Result<(), Error> {
        self.check_open()?;
        block_on(self.vhost.delete_exchange(self.name(), Some(&self.exchange), false))
    }

    /// Like [`delete`](Exchange::delete), unless a binding leads from it.
    ///
    /// # Errors
    ///
    /// As for [`delete`](Exchange::delete), and [`Conflict`](crate::ErrorKind::Conflict) if one does.
    pub fn delete_if_unused(&self) -> Result<(), Error> {
        self.check_open()?;
        block_on(self.vhost.delete_exchange(self.name(), Some(&self.exchange), true))
    }
}

impl fmt::Debug for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exchange")
            .field("name", &self.name())
            .field("kind", &self.exchange.spec.kind)
            .field("virtual_host", &self.vhost.name)
            .finish()
    }
}
