//! What the commands ask of a queue.

use super::Connection;
use crate::amqp::codec::Method;
use crate::error::{Error, ErrorKind};
use crate::message::TableBytes;

impl Connection {
    /// How many messages are ready in a queue. Fails with `NotFound` if there is no such queue.
    pub(crate) fn count_ready(&mut self, channel: u16, queue: &str) -> Result<u64, Error> {
        self.ask_count(channel, queue);
        self.expect("queue.declare", |reply| match reply {
            Method::QueueDeclareOk { message_count, .. } => Some(message_count.into()),
            _ => None,
        })
    }

    /// Asks for a `queue.declare-ok` with the queue's counts, without waiting for it.
    pub(crate) fn ask_count(&mut self, channel: u16, queue: &str) {
        self.send(channel, declaration(queue, true));
    }

    /// Declares a durable queue with no arguments, unless there is one of that name, of any sort.
    pub(crate) fn declare_if_missing(&mut self, channel: u16, queue: &str) -> Result<(), Error> {
        match self.count_ready(channel, queue) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                self.call(channel, Method::ChannelOpen)?;
                self.call(channel, declaration(queue, false))
            }
            found => found.map(drop),
        }
    }

    /// Returns how many messages were dropped.
    pub(crate) fn purge(&mut self, channel: u16, queue: &str) -> Result<u64, Error> {
        self.send(channel, Method::QueuePurge { queue: queue.as_bytes(), no_wait: false });
        self.expect("queue.purge", |reply| match reply {
            Method::QueuePurgeOk { message_count } => Some(message_count.into()),
            _ => None,
        })
    }

    /// Starts a consumer that has to ack.
    pub(crate) fn subscribe(
        &mut self,
        channel: u16,
        queue: &str,
        consumer_tag: &[u8],
        prefetch_count: u16,
    ) -> Result<(), Error> {
        self.call(channel, Method::BasicQos { prefetch_size: 0, prefetch_count, global: false })?;
        let consume: Method<'_> = Method::BasicConsume {
            queue: queue.as_bytes(),
            consumer_tag,
            no_local: false,
            no_ack: false,
            exclusive: false,
            no_wait: false,
            arguments: TableBytes::default(),
        };
        self.call(channel, consume)
    }
}

fn declaration(queue: &str, passive: bool) -> Method<'_> {
    Method::QueueDeclare {
        queue: queue.as_bytes(),
        passive,
        durable: !passive,
        exclusive: false,
        auto_delete: false,
        no_wait: false,
        arguments: TableBytes::default(),
    }
}
