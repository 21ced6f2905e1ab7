//! How a message reaches one queue with its routing key unchanged.
//!
//! The key matters even after delivery: a dead letter is routed by it. The default exchange serves a
//! message whose key is the queue's name. Any other goes through a temporary fanout exchange, which is
//! bound to the target queue alone and ignores both the key and a `CC` header.

use crate::amqp::codec::Method;
use crate::amqp::extensions::{TEMPORARY, TEMPORARY_EXCHANGES};
use crate::client::Connection;
use crate::error::{Error, ErrorKind};
use crate::message::{Table, TableBytes};

#[derive(Clone)]
pub(crate) struct Fanout {
    pub(crate) queue: String,
    /// The temporary exchange, or why the user may not have one.
    exchange: Result<String, Error>,
    channel: u16,
}

impl Fanout {
    /// Declares the temporary exchange `name` and binds `queue` to it, if the user has the rights.
    pub(crate) fn declare(
        target: &mut Connection,
        channel: u16,
        name: String,
        queue: &str,
    ) -> Result<Fanout, Error> {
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
        let declared = target.call(channel, declaration);
        let exchange = match declared.clone().and_then(|()| target.bind(channel, queue, &name, "")) {
            Ok(()) => Ok(name),
            Err(refusal) if refusal.kind() == ErrorKind::AccessRefused => {
                target.call(channel, Method::ChannelOpen)?;
                if declared.is_ok() {
                    target.call(channel, deletion(&name))?;
                }
                let text = format!(
                    "a message keeps its routing key only through a temporary exchange, and {refusal}"
                );
                Err(Error::new(refusal.kind(), text))
            }
            Err(cause) => return Err(cause),
        };
        Ok(Fanout { queue: queue.into(), exchange, channel })
    }

    /// The temporary exchange. Fails with `AccessRefused` if the user may not have one.
    pub(crate) fn exchange(&self) -> Result<&str, Error> {
        self.exchange.as_deref().map_err(Error::clone)
    }

    /// Deletes the temporary exchange, if there is one.
    pub(crate) fn delete(&self, target: &mut Connection) -> Result<(), Error> {
        self.exchange.iter().try_for_each(|name| target.call(self.channel, deletion(name)))
    }
}

fn deletion(exchange: &str) -> Method<'_> {
    Method::ExchangeDelete { exchange: exchange.as_bytes(), if_unused: false, no_wait: false }
}
