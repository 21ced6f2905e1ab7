//! A message that is out of its queue, and the ways to settle it.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use crate::engine::Owner;
use crate::engine::queues::{Acker, Cause, Entry, Outcome};
use crate::message::{DELIVERY_COUNT_HEADER, Message};
use crate::session::{self, holdings};
use crate::sync::BiasedArc;

/// A message that a queue has handed out, and that is to be settled exactly once.
///
/// | | The message |
/// | --- | --- |
/// | [`ack`](Delivery::ack) | is done |
/// | [`nack`](Delivery::nack) | goes back to its place in the queue |
/// | [`reject`](Delivery::reject) | is dead-lettered, or dropped if the queue has nowhere to send it |
/// | dropped, as by `?` or a panic | goes back to its place in the queue, and counts as a failure |
///
/// It can be sent to another thread and can outlive its consumer. Settling cannot fail, and waits only
/// if it drops the last handle on an engine, which then closes. It does nothing if the consumer acks by
/// itself or has timed out, or if the queue has stopped.
#[must_use = "a delivery that is dropped unsettled goes back to its queue"]
pub struct Delivery(Option<Parts>);

/// A delivery loses them only on the way to being dropped.
type Parts = (Entry, BiasedArc<Source>);

/// What one consumer's deliveries share.
pub(super) struct Source {
    pub(super) acker: Acker,
    auto_ack: bool,
    pub(super) owner: Arc<Owner>,
}

impl Source {
    #[inline(always)]
    pub(super) fn new(acker: Acker, auto_ack: bool, owner: &Arc<Owner>) -> Source {
        Source { acker, auto_ack, owner: Arc::clone(owner) }
    }
}

pub(super) fn exchange_of(message: &Message) -> &str {
    str::from_utf8(message.head().exchange).unwrap_or_default()
}

pub(super) fn routing_key_of<'a>(message: &'a Message, queue: &'a str) -> Cow<'a, str> {
    message.head().key.map_or(Cow::Borrowed(queue), String::from_utf8_lossy)
}

impl Delivery {
    #[inline(always)]
    pub(super) fn new(entry: Entry, source: BiasedArc<Source>) -> Delivery {
        if source.auto_ack {
            session::auto_ack(&source.acker, &entry);
        }
        holdings::hold_on_thread(&source.owner, &entry.message);
        Delivery(Some((entry, source)))
    }

    #[inline(always)]
    fn parts(&self) -> &Parts {
        self.0.as_ref().expect("settling consumes the delivery")
    }

    #[inline(always)]
    fn entry(&self) -> &Entry {
        &self.parts().0
    }

    pub(super) fn source(&self) -> &Source {
        &self.parts().1
    }

    /// The entry and what to settle it through, unless it was settled on delivery.
    #[inline(always)]
    pub(super) fn into_unsettled(mut self) -> Option<Parts> {
        let parts: Option<Parts> = self.0.take();
        // With no destructor to run, the delivery need not be copied to memory.
        std::mem::forget(self);
        if let Some((entry, source)) = &parts {
            holdings::release_on_thread(&source.owner, &entry.message, true);
        }
        parts.filter(|(_, source)| !source.auto_ack)
    }

    /// The payload.
    #[inline]
    #[must_use]
    pub fn body(&self) -> &[u8] {
        self.message().body()
    }

    /// The message, with its properties and headers. A clone of it is cheap, and can be published again.
    #[inline]
    #[must_use]
    pub fn message(&self) -> &Message {
        &self.entry().message
    }

    /// Whether a consumer may have seen it before: it was requeued, or was out when the engine stopped.
    #[must_use]
    pub fn is_redelivered(&self) -> bool {
        self.entry().is_redelivered()
    }

    /// How often the message has come back to this queue, so 0 at first. `None` unless the queue counts
    /// that, as one with a retry, a delivery limit or the quorum type does.
    #[must_use]
    pub fn delivery_count(&self) -> Option<u32> {
        // A message that is sent on keeps the header that its last queue gave it.
        let stated =
            || self.message().header(DELIVERY_COUNT_HEADER).filter(|_| self.is_redelivered())?.as_i64();
        let counts: bool = self.source().acker.queue().rules().counts_returns();
        counts.then(|| stated().and_then(|count| count.try_into().ok()).unwrap_or(0))
    }

    /// The exchange that it was published to. Empty if it was published straight to its queue.
    #[must_use]
    pub fn exchange(&self) -> &str {
        exchange_of(self.message())
    }

    /// The routing key that it was published with, or the queue's name if it was published straight
    /// there. Bytes from an AMQP client that are not UTF-8 are replaced.
    #[must_use]
    pub fn routing_key(&self) -> Cow<'_, str> {
        routing_key_of(self.message(), &self.source().acker.queue().name)
    }

    /// Says that the message is done.
    #[inline(always)]
    pub fn ack(self) {
        if let Some((entry, source)) = self.into_unsettled() {
            source.acker.ack(entry);
        }
    }

    /// Hands the message back, to be delivered again from its original place.
    pub fn nack(mut self) {
        self.settle(Outcome::Requeue(Cause::Nack));
    }

    /// Turns the message down for good. It goes to the queue's dead-letter exchange, if there is one.
    pub fn reject(mut self) {
        self.settle(Outcome::Reject);
    }

    #[inline]
    fn settle(&mut self, outcome: Outcome) {
        let Some((entry, source)) = self.0.take() else { return };
        holdings::release_on_thread(&source.owner, &entry.message, source.auto_ack);
        if !source.auto_ack {
            source.acker.settle([entry], outcome, None);
        }
    }
}

impl Drop for Delivery {
    #[inline]
    fn drop(&mut self) {
        self.settle(Outcome::Requeue(Cause::Failure));
    }
}

impl fmt::Debug for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delivery")
            .field("message", self.message())
            .field("exchange", &self.exchange())
            .field("routing_key", &self.routing_key())
            .field("is_redelivered", &self.is_redelivered())
            .finish()
    }
}
