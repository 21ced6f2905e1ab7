//! How a moved message reaches the target queue with its routing key unchanged.
//!
//! The key matters even after delivery: a dead letter is routed by it. The default exchange serves a
//! message whose key is the queue's name. Any other goes through a temporary fanout exchange, which is
//! bound to the target queue alone and ignores both the key and a `CC` header.

use super::CHANNEL;
use crate::amqp::codec::Method;
use crate::amqp::extensions::{TEMPORARY, TEMPORARY_EXCHANGES};
use crate::cli::client::{Connection, unique_name};
use crate::error::{Error, ErrorKind};
use crate::message::{Table, TableBytes};

pub(super) struct Route<'a> {
    pub(super) queue: &'a str,
    /// The temporary exchange, or why the user may not have one.
    fanout: Result<String, Error>,
}

impl<'a> Route<'a> {
    /// Declares and binds the temporary exchange, if the user has the rights.
    pub(super) fn declare(target: &mut Connection, queue: &'a str) -> Result<Route<'a>, Error> {
        let name = unique_name("leveret-move");
        let exchange = name.as_bytes();
        // A broker that can is asked to delete the exchange itself, in case this process is killed.
        let mut temporary = Vec::new();
        if target.supports(TEMPORARY_EXCHANGES) {
            Table::new().with(TEMPORARY, true).encode(&mut temporary);
        }
        let declaration = Method::ExchangeDeclare {
            exchange,
            kind: b"fanout",
            passive: false,
            durable: false,
            auto_delete: true,
            internal: false,
            no_wait: false,
            arguments: TableBytes(&temporary),
        };
        let binding = Method::QueueBind {
            queue: queue.as_bytes(),
            exchange,
            routing_key: b"",
            no_wait: false,
            arguments: TableBytes::default(),
        };
        let declared = target.call(CHANNEL, declaration);
        let fanout = match declared.clone().and_then(|()| target.call(CHANNEL, binding)) {
            Ok(()) => Ok(name),
            Err(refusal) if refusal.kind() == ErrorKind::AccessRefused => {
                target.call(CHANNEL, Method::ChannelOpen)?;
                if declared.is_ok() {
                    target.call(CHANNEL, deletion(&name))?;
                }
                Err(refusal)
            }
            Err(cause) => return Err(cause),
        };
        Ok(Route { queue, fanout })
    }

    /// The exchange through which a message with this key, and perhaps a `CC` header, reaches only the
    /// target queue.
    pub(super) fn exchange_for(&self, routing_key: &[u8], has_cc: bool) -> Result<&str, Error> {
        match &self.fanout {
            _ if routing_key == self.queue.as_bytes() && !has_cc => Ok(""),
            Ok(name) => Ok(name),
            Err(refusal) => {
                let text = format!(
                    "a message keeps its routing key only through a temporary exchange, and {refusal}, \
                     or add --drop-routing-key"
                );
                Err(Error::new(refusal.kind(), text))
            }
        }
    }

    /// Whether `source` is in the target's virtual host, however each was addressed: only there can it
    /// see the temporary exchange. `None` if the users' rights do not allow the test.
    pub(super) fn is_visible_to(&self, source: &mut Connection) -> Result<Option<bool>, Error> {
        let Ok(name) = &self.fanout else { return Ok(None) };
        let is_visible = match source.check_exchange(CHANNEL, name) {
            Ok(()) => return Ok(Some(true)),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Some(false),
            Err(cause) if cause.kind() == ErrorKind::AccessRefused => None,
            Err(cause) => return Err(cause),
        };
        source.call(CHANNEL, Method::ChannelOpen).map(|()| is_visible)
    }

    /// Deletes the temporary exchange, if there is one.
    pub(super) fn delete(&self, target: &mut Connection) -> Result<(), Error> {
        self.fanout.iter().try_for_each(|name| target.call(CHANNEL, deletion(name)))
    }
}

fn deletion(exchange: &str) -> Method<'_> {
    Method::ExchangeDelete { exchange: exchange.as_bytes(), if_unused: false, no_wait: false }
}
