//! A message that is out of its queue, and the ways to settle it.

use std::any::Any;
use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::place::{LocalQueue, Place, QueuePlace, Remote};
use crate::engine::Owner;
use crate::engine::queues::{Acker, Acks, Cause, Entry, Next, Outcome, Services};
use crate::engine::topology::Vhost;
use crate::message::{DELIVERY_COUNT_HEADER, Message, whole_ms};
use crate::remote::{Canceller, Settler};
use crate::session::{self, holdings};
use crate::sync::BiasedArc;

/// A message that a queue has handed out, and that is to be settled exactly once.
///
/// | | The message |
/// | --- | --- |
/// | [`ack`](Delivery::ack) | is done |
/// | [`nack`](Delivery::nack) | goes back to its place in the queue |
/// | [`reject`](Delivery::reject) | is dead-lettered, or dropped if the queue has nowhere to send it |
/// | [`retry_after`](Delivery::retry_after) | goes back after a given time |
/// | [`release`](Delivery::release) | goes back at once, and uses up no attempt |
/// | dropped, as by `?` or a panic | goes back to its place in the queue, and counts as a failure |
///
/// It can be sent to another thread and can outlive its consumer. Settling cannot fail, and waits only
/// if it drops the last handle on an engine, which then closes. It does nothing if the consumer acks by
/// itself or has timed out, if the queue has stopped, or if the connection that it came by was lost.
///
/// ```
/// let jobs = leveret::Engine::in_memory().queue("jobs").declare()?;
/// let mut worker = jobs.consumer().start()?;
/// jobs.publish("resize 42.png")?;
///
/// worker.recv()?.nack();
///
/// let again = worker.recv()?;
/// assert!(again.is_redelivered());
/// again.ack();
/// # Ok::<(), leveret::Error>(())
/// ```
#[must_use = "a delivery that is dropped unsettled goes back to its queue"]
pub struct Delivery(Option<Parts>);

/// A delivery loses them only on the way to being dropped.
type Parts = (Entry, BiasedArc<Source>);

/// What one consumer's deliveries share.
pub(super) struct Source {
    pub(super) auto_ack: bool,
    pub(super) place: Place<LocalSource, RemoteSource>,
}

pub(super) struct LocalSource {
    pub(super) acker: Acker,
    /// The queue's own, one pointer nearer.
    services: Arc<Services>,
    vhost: Arc<Vhost>,
    owner: Arc<Owner>,
}

pub(super) struct RemoteSource {
    pub(super) settler: Settler,
    /// `None` for fetched messages.
    canceller: Option<Canceller>,
    pub(super) queue: Remote,
}

impl Source {
    #[inline(always)]
    fn note_received(&self, entry: &Entry) {
        match &self.place {
            Place::Local(local) => {
                if self.auto_ack {
                    session::auto_ack(&local.acker, entry);
                }
                holdings::hold_on_thread(&local.services, &entry.message);
            }
            Place::Remote(remote) if self.auto_ack => remote.settler.settle(entry.seq, Outcome::Ack),
            Place::Remote(_) => {}
        }
    }

    pub(super) fn local(
        acker: Acker,
        auto_ack: bool,
        LocalQueue { vhost, owner, .. }: &LocalQueue,
    ) -> Source {
        let (services, vhost, owner) = (Arc::clone(&owner.services), Arc::clone(vhost), Arc::clone(owner));
        Source { auto_ack, place: Place::Local(LocalSource { acker, services, vhost, owner }) }
    }

    pub(super) fn remote(
        settler: Settler,
        canceller: Option<Canceller>,
        auto_ack: bool,
        queue: &Remote,
    ) -> Source {
        Source { auto_ack, place: Place::Remote(RemoteSource { settler, canceller, queue: queue.clone() }) }
    }

    pub(super) fn queue(&self) -> QueuePlace {
        match &self.place {
            Place::Local(local) => Place::local_queue(local.acker.queue(), &local.vhost, &local.owner),
            Place::Remote(remote) => Place::Remote(remote.queue.clone()),
        }
    }

    pub(super) fn queue_name(&self) -> &str {
        match &self.place {
            Place::Local(local) => &local.acker.queue().name,
            Place::Remote(remote) => &remote.queue.target.name,
        }
    }

    /// Cancels the consumer now, and gives a future for its having all that it was sent.
    pub(super) fn cancel(&self) -> impl Future<Output = ()> + use<> {
        let answer = match &self.place {
            Place::Local(local) => Some(Place::Local(local.acker.cancel())),
            Place::Remote(remote) => remote.canceller.as_ref().map(|it| Place::Remote(it.cancel())),
        };
        async {
            match answer {
                // An error means that the queue has stopped, which the next receive reports.
                Some(Place::Local(answer)) => drop(answer.await),
                Some(Place::Remote(answer)) => answer.await,
                None => {}
            }
        }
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
        source.note_received(&entry);
        Delivery(Some((entry, source)))
    }

    /// The same, straight from a ring in this process.
    #[inline(always)]
    pub(super) fn take(next: Next<'_>, source: BiasedArc<Source>) -> Delivery {
        // The queue hears of an automatic ack at once, and must then find the message gone from the ring.
        if source.auto_ack {
            return Delivery::new(next.take(), source);
        }
        source.note_received(next.entry());
        Delivery(Some((next.take(), source)))
    }

    #[inline(always)]
    fn parts(&self) -> &Parts {
        self.0.as_ref().expect("settling consumes the delivery")
    }

    #[inline(always)]
    pub(super) fn entry(&self) -> &Entry {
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
        let (entry, source) = parts?;
        let entry: Entry = entry.by_words();
        if let Place::Local(local) = &source.place {
            holdings::release_on_thread(&local.services, &entry.message, true);
        }
        if source.auto_ack { None } else { Some((entry, source)) }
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

    /// The [Rust value](Message::from_value) that it carries, if that is a `T`.
    #[inline]
    #[must_use]
    pub fn value<T: Any>(&self) -> Option<&T> {
        self.message().value()
    }

    /// The name of the queue that it came from.
    #[must_use]
    pub fn queue(&self) -> &str {
        self.source().queue_name()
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
        let counts: bool = match &self.source().place {
            Place::Local(local) => local.acker.queue().has_rule(|rules| rules.counts_returns()),
            Place::Remote(remote) => remote.queue.target.counts_returns.get().is_some(),
        };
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
        routing_key_of(self.message(), self.queue())
    }

    /// Says that the message is done.
    #[inline(always)]
    pub fn ack(self) {
        if let Some((entry, source)) = self.into_unsettled() {
            match &source.place {
                Place::Local(local) => local.acker.ack(entry),
                Place::Remote(remote) => remote.settler.settle(entry.seq, Outcome::Ack),
            }
        }
    }

    /// Acks all of `deliveries`. Each run of them that came to one consumer is settled in one step.
    pub fn ack_all(deliveries: impl IntoIterator<Item = Delivery>) {
        /// Sends its acks when it is dropped, so that a panic of the iterator loses none.
        struct Run(BiasedArc<Source>, Acks);
        impl Drop for Run {
            fn drop(&mut self) {
                if let Place::Local(local) = &self.0.place {
                    local.acker.ack_all(&mut self.1);
                }
            }
        }
        let mut run: Option<Run> = None;
        for (entry, source) in deliveries.into_iter().filter_map(Delivery::into_unsettled) {
            if let Place::Remote(remote) = &source.place {
                remote.settler.settle(entry.seq, Outcome::Ack);
                continue;
            }
            run.take_if(|run| !std::ptr::eq::<Source>(&*run.0, &*source));
            run.get_or_insert_with(|| Run(source, Acks::default())).1.add(entry);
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

    /// Like [`reject`](Delivery::reject), and the dead letter has the first 1 KiB of `reason` in its header
    /// `x-reject-reason`.
    pub fn reject_because(mut self, reason: impl fmt::Display) {
        self.settle_because(Outcome::Reject, Some(&reason.to_string()));
    }

    /// Hands the message back to wait for `delay`, of up to 49 days, in place of the queue's own
    /// [retry](crate::QueueBuilder::retry). It counts against the delivery limit, as a nack does.
    pub fn retry_after(mut self, delay: Duration) {
        self.settle(Outcome::Requeue(Cause::Postponed(whole_ms(delay).try_into().unwrap_or(u32::MAX))));
    }

    /// Hands the message back with no wait, and with no attempt used up. This is for work that was never tried, or
    /// that a shutdown has cut short.
    pub fn release(mut self) {
        self.settle(Outcome::Requeue(Cause::Stop));
    }

    #[inline]
    fn settle(&mut self, outcome: Outcome) {
        if self.0.is_some() {
            self.settle_because(outcome, None);
        }
    }

    fn settle_because(&mut self, outcome: Outcome, reason: Option<&str>) {
        let Some((mut entry, source)) = self.0.take() else { return };
        if let Place::Local(local) = &source.place {
            holdings::release_on_thread(&local.services, &entry.message, source.auto_ack);
        }
        match (&source.place, reason) {
            _ if source.auto_ack => {}
            (Place::Local(local), _) => {
                if let Some(reason) = reason {
                    entry.message = entry.message.with_reject_reason(reason);
                }
                local.acker.settle([entry], outcome, None);
            }
            (Place::Remote(remote), Some(reason)) => remote.settler.reject(entry.seq, reason),
            (Place::Remote(remote), None) => remote.settler.settle(entry.seq, outcome),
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
