//! Publishing: what a message must satisfy, batches, transactions, and a publisher's pace.

mod outbox;
mod transaction;

use std::sync::Arc;

pub use outbox::Outbox;
pub use transaction::Transaction;

use super::Core;
use super::topology::{Exchange, Vhost, without_bcc};
use super::visited::Visited;
use crate::dispatch::{Queue, Services};
use crate::error::{Error, ErrorKind};
use crate::message::{BCC, MAX_TIME_MS, Message, Property, whole_ms};

impl Core {
    /// Checks the size of a body.
    #[inline]
    pub fn check_size(&self, body_bytes: u64) -> Result<(), Error> {
        let limit = self.max_body_bytes;
        if body_bytes > limit as u64 {
            return Err(Error::invalid(format!(
                "message size {body_bytes} is larger than configured max size {limit}"
            )));
        }
        Ok(())
    }
}

/// Checks the properties that the engine acts on.
#[inline]
pub fn check_properties(message: &Message) -> Result<(), Error> {
    if message.is_bare() { Ok(()) } else { check_expiration(message) }
}

fn check_expiration(message: &Message) -> Result<(), Error> {
    let Some(text) = message.property(Property::Expiration) else { return Ok(()) };
    match message.expiration() {
        Some(ttl) if whole_ms(ttl) <= MAX_TIME_MS => Ok(()),
        _ => Err(Error::invalid(format!(
            "invalid expiration '{}': expected milliseconds from 0 to {MAX_TIME_MS}",
            text.escape_ascii()
        ))),
    }
}

impl Vhost {
    /// Fails if `exchange` or this virtual host has ended.
    pub fn check_alive(&self, exchange: &Exchange) -> Result<(), Error> {
        if exchange.is_deleted() {
            return Err(Error::new(
                ErrorKind::Deleted,
                format!("{} was deleted", self.title("exchange", &exchange.name)),
            ));
        }
        self.ended().cloned().map_or(Ok(()), Err)
    }

    /// Calls `deliver` once with each queue that `message` reaches from `exchange`, and that queue's copy.
    /// Returns how many there were. A publisher of many messages is better served by an [`Outbox`].
    #[inline]
    pub fn distribute(
        &self,
        exchange: &Exchange,
        key: &[u8],
        message: &Message,
        mut deliver: impl FnMut(&Arc<Queue>, Message),
    ) -> Result<usize, Error> {
        let (mut reached, has_bcc) = (Visited::default(), message.header_bytes().find(BCC).is_some());
        self.route(exchange, key, message, &mut |queue| {
            if reached.insert(queue.id) {
                let hidden = has_bcc.then(|| without_bcc(message, queue)).flatten();
                deliver(queue, hidden.unwrap_or_else(|| message.clone()));
            }
        })?;
        Ok(reached.len())
    }
}

/// Whether a publisher that has just sent to `queue` should wait for [`catch_up`].
#[inline]
pub fn is_ahead(services: &Services, queue: &Queue) -> bool {
    queue.is_crowded() || services.is_store_behind()
}

/// Waits until `queue` and the store have dealt with all that they were sent.
pub async fn catch_up(services: &Services, queue: &Arc<Queue>) {
    // A failure is for the messages' own receipts to report.
    drop(queue.catch_up().await);
    if services.is_store_behind() {
        drop(services.sync().await);
    }
}
