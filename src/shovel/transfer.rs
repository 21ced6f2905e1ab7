//! Moves messages from one consumer to one publisher, with no socket and no clock.
//!
//! 1. A message is acked at the source only after the target has confirmed it. A failure can leave a
//!    message at both ends, but never at neither.
//! 2. Messages are published in the order of their delivery. After a refusal nothing more is published, since
//!    it would overtake the refused message.
//! 3. A copy of each message is kept until it is confirmed, so that it can be published again after a refusal
//!    or to a new connection. Giving it back instead would use up its attempts at a source that counts them.
//! 4. Publishing starts again with one message at a time, and speeds up as they are confirmed.

use std::collections::VecDeque;
use std::time::Instant;

use super::forward::{Delivery, Forwarder};
use crate::amqp::codec::Method;
use crate::client::{Confirms, Content, Event, Intake};
use crate::error::Error;

pub(crate) struct Transfer<'a> {
    pub(crate) intake: Intake<'a>,
    /// How many more deliveries are taken. Any beyond those stay unacked.
    wanted: u64,
    /// The deliveries from the oldest unconfirmed one on. `None` stands for one that is confirmed.
    held: VecDeque<Option<Held>>,
    held_bytes: usize,
    /// The numbers, from 0, of the first of `held` and of the next to publish.
    first: u64,
    next: u64,
    /// The numbers of the published messages whose verdicts have not been taken from `confirms`.
    in_flight: VecDeque<u64>,
    max_in_flight: usize,
    confirms: Confirms,
    holdup: Option<Holdup>,
    source_fault: Option<Error>,
    confirmed: u64,
    unroutable: u64,
    in_doubt: u64,
}

/// Why nothing is being published.
#[derive(Clone, Debug)]
pub(crate) enum Holdup {
    /// The target has nacked a message.
    Refused,
    /// The target has returned a message for a queue. Its later acks mean nothing, as a return does not say
    /// which of them it belongs to.
    QueueGone,
    /// The next message cannot be published, or the transfer has been abandoned.
    Failed(Error),
}

/// A copy of a delivery, in one allocation.
struct Held {
    bytes: Box<[u8]>,
    /// Where the routing key, the properties and the body begin.
    starts: [usize; 3],
}

impl<'a> Transfer<'a> {
    /// Moves at most `wanted` of the deliveries that `intake` gets once it is started.
    pub(crate) fn new(intake: Intake<'a>, wanted: u64) -> Transfer<'a> {
        Transfer {
            intake,
            wanted,
            held: VecDeque::new(),
            held_bytes: 0,
            first: 0,
            next: 0,
            in_flight: VecDeque::new(),
            max_in_flight: usize::MAX,
            confirms: Confirms::default(),
            holdup: None,
            source_fault: None,
            confirmed: 0,
            unroutable: 0,
            in_doubt: 0,
        }
    }

    /// Takes an event from the source.
    pub(super) fn on_source(&mut self, Event { method, content, .. }: Event<'_>) {
        match (self.intake.on_method(method), method) {
            (Ok(true), Method::BasicDeliver { exchange, routing_key, .. }) if self.wanted > 0 => {
                let held = Held::new(Delivery { exchange, routing_key, content });
                self.wanted -= 1;
                self.held_bytes += held.weight();
                self.held.push_back(Some(held));
            }
            (Err(cause), _) => _ = self.source_fault.get_or_insert(cause),
            _ => {}
        }
    }

    /// Takes a method from the target, to which `forwarder` publishes. Fails if it breaks the protocol.
    pub(super) fn on_target(&mut self, method: Method<'_>, forwarder: &Forwarder) -> Result<(), Error> {
        match method {
            _ if matches!(self.holdup, Some(Holdup::QueueGone)) => {}
            Method::BasicAck { delivery_tag, multiple } => {
                self.confirms.record(delivery_tag, multiple, true)?
            }
            Method::BasicNack { delivery_tag, multiple, .. } => {
                self.confirms.record(delivery_tag, multiple, false)?;
                self.holdup.get_or_insert(Holdup::Refused);
            }
            Method::BasicReturn { .. } if forwarder.leads_to_a_queue() => {
                self.holdup = Some(Holdup::QueueGone);
                self.give_up_on_confirms();
            }
            Method::BasicReturn { .. } => self.unroutable += 1,
            _ => {}
        }
        self.take_verdicts();
        Ok(())
    }

    /// Appends what can be published to the target's `output`.
    pub(super) fn publish(&mut self, forwarder: &mut Forwarder, output: &mut Vec<u8>) {
        self.next = self.next.max(self.first);
        while self.holdup.is_none()
            && self.in_flight.len() < self.max_in_flight
            && let Some(held) = self.held.get((self.next - self.first) as usize)
        {
            if let Some(held) = held {
                if let Err(cause) = forwarder.forward(held.delivery(), output) {
                    self.holdup = Some(Holdup::Failed(cause));
                    return;
                }
                self.confirms.expect(1);
                self.in_flight.push_back(self.next);
            }
            self.next += 1;
        }
    }

    /// Appends what is due to the source's `output`: acks above all.
    pub(super) fn advance(&mut self, output: &mut Vec<u8>, now: Instant) {
        if self.wanted == 0 {
            self.intake.stop();
        }
        self.intake.advance(output, now);
    }

    /// Has all that is unconfirmed published again. Only for when nothing is [in flight](Transfer::in_flight).
    pub(super) fn retry(&mut self) {
        debug_assert!(self.in_flight.is_empty());
        (self.next, self.max_in_flight, self.holdup) = (self.first, 1, None);
    }

    /// Forgets the target's connection. All that it has not confirmed will be published to the next one.
    pub(super) fn lose_target(&mut self) {
        self.give_up_on_confirms();
        self.confirms = Confirms::default();
        self.retry();
    }

    /// Publishes no more, because of `cause`, and has the consumer cancelled. Verdicts are still taken.
    pub(crate) fn abandon(&mut self, cause: Error) {
        self.wanted = 0;
        self.holdup.get_or_insert(Holdup::Failed(cause));
    }

    /// Ends the transfer, and appends an ack for all that is confirmed to the source's `output`. Closing the
    /// source's channel then gives back the rest.
    pub(crate) fn finish(&mut self, output: &mut Vec<u8>) {
        self.give_up_on_confirms();
        self.held.drain(..).for_each(|held| self.intake.decide(held.is_none()));
        self.first = self.confirmed;
        self.held_bytes = 0;
        self.intake.ack_the_rest(output);
    }

    fn give_up_on_confirms(&mut self) {
        self.in_doubt += self.confirms.undecided() as u64;
        self.confirms.refuse_undecided();
        self.take_verdicts();
    }

    fn take_verdicts(&mut self) {
        while let Some(is_accepted) = self.confirms.take()
            && let Some(number) = self.in_flight.pop_front()
        {
            if is_accepted && let Some(held) = self.held[(number - self.first) as usize].take() {
                self.held_bytes -= held.weight();
                self.confirmed += 1;
                self.max_in_flight = self.max_in_flight.saturating_add(1);
            }
        }
        while self.held.pop_front_if(|held| held.is_none()).is_some() {
            self.first += 1;
            self.intake.decide(true);
        }
    }

    /// Whether the source should be read, given that the copies may take about `max_bytes`.
    pub(super) fn wants_input(&self, max_bytes: usize) -> bool {
        self.wanted == 0 || self.held_bytes <= max_bytes
    }

    /// Whether the consumer has ended, and all that it got is confirmed.
    pub(crate) fn is_complete(&self) -> bool {
        self.intake.is_over() && self.held.is_empty()
    }

    pub(crate) fn holdup(&self) -> Option<&Holdup> {
        self.holdup.as_ref()
    }

    /// Why the source has cancelled the consumer, if it has.
    pub(crate) fn source_fault(&self) -> Option<&Error> {
        self.source_fault.as_ref()
    }

    /// How many published messages wait for a verdict.
    pub(crate) fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// How many messages have been taken from the source, and not confirmed.
    pub(super) fn pending(&self) -> u64 {
        self.first + self.held.len() as u64 - self.confirmed
    }

    pub(super) fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    pub(crate) fn confirmed(&self) -> u64 {
        self.confirmed
    }

    /// How many messages the target's exchange has routed to no queue.
    pub(super) fn unroutable(&self) -> u64 {
        self.unroutable
    }

    /// How many messages were published, and never got a verdict that could be believed.
    pub(crate) fn in_doubt(&self) -> u64 {
        self.in_doubt
    }
}

impl Held {
    fn new(Delivery { exchange, routing_key, content }: Delivery<'_>) -> Held {
        let properties_at = exchange.len() + routing_key.len();
        Held {
            bytes: [exchange, routing_key, content.properties, content.body].concat().into(),
            starts: [exchange.len(), properties_at, properties_at + content.properties.len()],
        }
    }

    fn delivery(&self) -> Delivery<'_> {
        let (bytes, [key_at, properties_at, body_at]) = (&self.bytes, self.starts);
        Delivery {
            exchange: &bytes[..key_at],
            routing_key: &bytes[key_at..properties_at],
            content: Content { properties: &bytes[properties_at..body_at], body: &bytes[body_at..] },
        }
    }

    fn weight(&self) -> usize {
        size_of::<Held>() + self.bytes.len()
    }
}

#[cfg(test)]
mod tests;
