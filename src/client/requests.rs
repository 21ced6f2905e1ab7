//! Requests about a queue or an exchange, each of which waits for its answer.

use super::connection::Connection;
use crate::amqp::codec::Method;
use crate::amqp::extensions::{CHECK_TYPE, COUNT_DELAYED, PASSIVE_ARGUMENTS};
use crate::error::{Error, ErrorKind};
use crate::message::{Table, TableBytes};

/// A queue's counts, as `queue.declare-ok` gives them.
#[derive(Clone, Copy)]
pub(crate) struct Counts {
    pub(crate) messages: u64,
    pub(crate) consumers: u32,
}

impl Connection {
    /// Counts a queue's ready messages and its consumers. Fails with `NotFound` if there is no such queue.
    pub(crate) fn count(&mut self, channel: u16, queue: &str) -> Result<Counts, Error> {
        self.send(channel, queue_declaration(queue, true, &[]));
        self.expect_counts()
    }

    /// Counts the ready messages together with those that wait out a delay or a retry. A broker without
    /// [`PASSIVE_ARGUMENTS`] counts only the ready ones.
    pub(crate) fn count_with_delayed(&mut self, channel: u16, queue: &str) -> Result<u64, Error> {
        self.send(channel, queue_declaration(queue, true, &flag(COUNT_DELAYED)));
        self.expect_counts().map(|counts| counts.messages)
    }

    fn expect_counts(&mut self) -> Result<Counts, Error> {
        self.expect("queue.declare", |reply| match reply {
            Method::QueueDeclareOk { message_count, consumer_count, .. } => {
                Some(Counts { messages: message_count.into(), consumers: consumer_count })
            }
            _ => None,
        })
    }

    /// Declares a durable queue with no arguments, unless there is one of that name, of any sort.
    pub(crate) fn declare_if_missing(&mut self, channel: u16, queue: &str) -> Result<(), Error> {
        self.declare_if_missing_with(channel, queue, &Table::new()).map(drop)
    }

    /// Like [`declare_if_missing`](Connection::declare_if_missing), with `arguments`. Returns the queue's counts.
    pub(crate) fn declare_if_missing_with(
        &mut self,
        channel: u16,
        queue: &str,
        arguments: &Table,
    ) -> Result<Counts, Error> {
        match self.count(channel, queue) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                self.call(channel, Method::ChannelOpen)?;
                let mut encoded = Vec::new();
                arguments.encode(&mut encoded);
                self.send(channel, queue_declaration(queue, false, &encoded));
                self.expect_counts()
            }
            found => found,
        }
    }

    /// Declares a queue that goes when the connection does. Returns the name that the broker chose.
    pub(crate) fn declare_exclusive(&mut self, channel: u16) -> Result<String, Error> {
        let declaration = Method::QueueDeclare {
            queue: b"",
            passive: false,
            durable: false,
            exclusive: true,
            auto_delete: false,
            no_wait: false,
            arguments: TableBytes::default(),
        };
        self.send(channel, declaration);
        self.expect("queue.declare", |reply| match reply {
            Method::QueueDeclareOk { queue, .. } => str::from_utf8(queue).ok().map(String::from),
            _ => None,
        })
    }

    /// Binds `queue` to `exchange`, with no arguments.
    pub(crate) fn bind(&mut self, channel: u16, queue: &str, exchange: &str, key: &str) -> Result<(), Error> {
        let [queue, exchange, routing_key] = [queue, exchange, key].map(str::as_bytes);
        let arguments = TableBytes::default();
        self.call(channel, Method::QueueBind { queue, exchange, routing_key, no_wait: false, arguments })
    }

    /// Returns how many messages were dropped.
    pub(crate) fn purge(&mut self, channel: u16, queue: &str) -> Result<u64, Error> {
        self.send(channel, Method::QueuePurge { queue: queue.as_bytes(), no_wait: false });
        self.expect("queue.purge", |reply| match reply {
            Method::QueuePurgeOk { message_count } => Some(message_count.into()),
            _ => None,
        })
    }

    /// Fails with `NotFound` unless the exchange exists. A failure closes the channel.
    pub(crate) fn check_exchange(&mut self, channel: u16, exchange: &str) -> Result<(), Error> {
        self.call(channel, passive_exchange(exchange, "", &[]))
    }

    /// Fails with `Conflict` unless the exchange is of the type `kind`, and with `Unsupported` if the
    /// broker cannot be asked.
    pub(crate) fn check_exchange_type(
        &mut self,
        channel: u16,
        exchange: &str,
        kind: &str,
    ) -> Result<(), Error> {
        if !self.supports(PASSIVE_ARGUMENTS) {
            let text = format!("{} does not tell an exchange's type", self.product());
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        self.call(channel, passive_exchange(exchange, kind, &flag(CHECK_TYPE)))
    }
}

/// An encoded table in which `name` is true.
fn flag(name: &str) -> Vec<u8> {
    let mut encoded = Vec::new();
    Table::new().with(name, true).encode(&mut encoded);
    encoded
}

pub(super) fn queue_declaration<'a>(queue: &'a str, passive: bool, arguments: &'a [u8]) -> Method<'a> {
    Method::QueueDeclare {
        queue: queue.as_bytes(),
        passive,
        durable: !passive,
        exclusive: false,
        auto_delete: false,
        no_wait: false,
        arguments: TableBytes(arguments),
    }
}

fn passive_exchange<'a>(exchange: &'a str, kind: &'a str, arguments: &'a [u8]) -> Method<'a> {
    Method::ExchangeDeclare {
        exchange: exchange.as_bytes(),
        kind: kind.as_bytes(),
        passive: true,
        durable: false,
        auto_delete: false,
        internal: false,
        no_wait: false,
        arguments: TableBytes(arguments),
    }
}
