//! What each message holds, and the checks on each delivery.
//!
//! A body begins with its message's number and a scrambled copy of it. The rest is the same in all.

use std::collections::VecDeque;

use super::workload::{Route, Spec};
use crate::cli::client::Content;
use crate::error::{Error, ErrorKind};
use crate::message::Property;

pub(super) const STAMP_BYTES: usize = 16;

/// A body whose stamp is still to be set. No two of its words are equal, so swapped frames are noticed.
pub(super) fn blank_body(bytes: usize) -> Vec<u8> {
    (0..).flat_map(|word| scramble(word).to_le_bytes()).take(bytes).collect()
}

#[inline]
pub(super) fn stamp(number: u64) -> [u8; STAMP_BYTES] {
    (u128::from(scramble(number)) << 64 | u128::from(number)).to_le_bytes()
}

#[inline]
fn scramble(number: u64) -> u64 {
    (!number).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

/// The record of what has been delivered.
pub(super) struct Audit {
    spec: Spec,
    blank: Vec<u8>,
    consumers: Vec<Consumer>,
    queues: Vec<Queue>,
    deliveries: u64,
}

#[derive(Clone)]
struct Consumer {
    queue: usize,
    received: u64,
    /// How many of `received` have had their acks written to the socket.
    acked: u64,
    /// The least number that its next message may have.
    next: u64,
}

struct Queue {
    /// The number of the oldest message that this queue has yet to deliver.
    oldest: u64,
    /// For each message from `oldest` on, whether it has been delivered ahead of `oldest`.
    overtaken: VecDeque<bool>,
}

/// The fields of a `basic.deliver` that are checked.
#[derive(Clone, Copy)]
pub(super) struct Delivery<'a> {
    pub(super) consumer: usize,
    pub(super) tag: u64,
    pub(super) redelivered: bool,
    pub(super) content: Content<'a>,
}

impl Audit {
    pub(super) fn new(spec: &Spec) -> Audit {
        let consumer =
            |number: usize| Consumer { queue: number % spec.queues(), received: 0, acked: 0, next: 0 };
        let queue = |number: usize| Queue {
            oldest: if spec.route == Route::Topic { number as u64 } else { 0 },
            overtaken: VecDeque::new(),
        };
        Audit {
            spec: *spec,
            blank: blank_body(spec.body_bytes),
            consumers: (0..spec.consumers()).map(consumer).collect(),
            queues: (0..spec.queues()).map(queue).collect(),
            deliveries: 0,
        }
    }

    /// Checks a delivery, and returns the number of its message. `published` is how many there are.
    #[inline]
    pub(super) fn check(&mut self, delivery: Delivery<'_>, published: u64) -> Result<u64, Error> {
        let Delivery { tag, content: Content { properties, body }, .. } = delivery;
        let is_shared = self.consumers.len() > self.queues.len();
        let consumer = &mut self.consumers[delivery.consumer];
        let Some((front, rest)) = body.split_first_chunk::<STAMP_BYTES>() else {
            return Err(check_failed(format_args!("a body arrived with only {} bytes", body.len())));
        };
        let number = u128::from_le_bytes(*front) as u64;
        let is_rest_intact =
            body.len() == self.blank.len() && (rest.is_empty() || *rest == self.blank[STAMP_BYTES..]);
        if *front != stamp(number) || !is_rest_intact || number >= published {
            return Err(check_failed(format_args!("a body arrived that was not published")));
        }
        // The properties are not compared whole, as a broker may add headers of its own.
        if self.spec.durable && !Property::DeliveryMode.is_in(properties) {
            return Err(check_failed(format_args!("message {number} lost its delivery mode")));
        }
        if delivery.redelivered {
            return Err(check_failed(format_args!("message {number} came marked as redelivered")));
        }
        consumer.received += 1;
        if tag != consumer.received {
            return Err(check_failed(format_args!("delivery {} on a channel has tag {tag}", {
                consumer.received
            })));
        }
        if let Some(prefetch) = self.spec.prefetch
            && consumer.received - consumer.acked > prefetch.into()
        {
            return Err(check_failed(format_args!(
                "a consumer was sent more than its prefetch of {prefetch}"
            )));
        }
        if number < consumer.next {
            return Err(check_failed(format_args!("message {number} came twice or out of order")));
        }
        consumer.next = number + 1;
        let step = if self.spec.route == Route::Topic { self.spec.queues() as u64 } else { 1 };
        self.queues[consumer.queue].deliver(number, step, is_shared)?;
        self.deliveries += 1;
        Ok(number)
    }

    /// Notes that an ack has been sent for all that a consumer has received.
    #[inline]
    pub(super) fn acked(&mut self, consumer: usize) {
        self.consumers[consumer].acked = self.consumers[consumer].received;
    }

    /// The number of the oldest message that has yet to reach a consumer that it is meant for.
    pub(super) fn oldest_undelivered(&self) -> u64 {
        self.queues.iter().map(|queue| queue.oldest).min().unwrap_or(0)
    }

    pub(super) fn deliveries(&self) -> u64 {
        self.deliveries
    }

    /// Where consumers share a queue, what the least served of them got, over the mean.
    pub(super) fn least_share(&self) -> Option<f64> {
        let least = self.consumers.iter().map(|consumer| consumer.received).min()?;
        (self.consumers.len() > self.queues.len() && self.deliveries > 0)
            .then(|| least as f64 * self.consumers.len() as f64 / self.deliveries as f64)
    }
}

impl Queue {
    /// The queue's messages are `step` apart. They may arrive out of order only if it `is_shared` by several consumers.
    #[inline]
    fn deliver(&mut self, number: u64, step: u64, is_shared: bool) -> Result<(), Error> {
        let oldest = self.oldest;
        if number == oldest && self.overtaken.is_empty() {
            self.oldest += step;
            return Ok(());
        }
        if !is_shared {
            let fate = "lost, misrouted or out of order";
            return Err(check_failed(format_args!(
                "message {number} came when {oldest} was due: one is {fate}"
            )));
        }
        let Some(offset) = number.checked_sub(oldest).map(|offset| offset as usize) else {
            return Err(check_failed(format_args!("message {number} came twice")));
        };
        if offset >= self.overtaken.len() {
            self.overtaken.resize(offset + 1, false);
        }
        if std::mem::replace(&mut self.overtaken[offset], true) {
            return Err(check_failed(format_args!("message {number} came twice")));
        }
        while self.overtaken.pop_front_if(|delivered| *delivered).is_some() {
            self.oldest += 1;
        }
        Ok(())
    }
}

/// The error for a delivery or a confirm that breaks one of the checks.
#[cold]
pub(super) fn check_failed(what: std::fmt::Arguments<'_>) -> Error {
    Error::new(ErrorKind::Damaged, format!("check failed: {what}"))
}

#[cfg(test)]
mod tests {
    use super::super::workload::{Pace, Workload};
    use super::*;

    const SHARED: Spec = Spec {
        workload: Workload::Work,
        route: Route::Shared,
        pace: Pace::Unthrottled,
        body_bytes: 40,
        connections: 2,
        channels: 1,
        prefetch: Some(3),
        durable: false,
        window: 10,
    };

    fn body(number: u64) -> Vec<u8> {
        [&stamp(number), &blank_body(40)[STAMP_BYTES..]].concat()
    }

    fn delivery(consumer: usize, tag: u64, body: &[u8]) -> Delivery<'_> {
        Delivery { consumer, tag, redelivered: false, content: Content { properties: &[0, 0], body } }
    }

    /// Delivers each message to its consumer, and gives the oldest undelivered or the complaint.
    fn audited(route: Route, deliveries: &[(usize, u64)]) -> Result<u64, String> {
        let (mut audit, mut tags) = (Audit::new(&Spec { route, ..SHARED }), [0; 2]);
        for &(consumer, number) in deliveries {
            tags[consumer] += 1;
            audit
                .check(delivery(consumer, tags[consumer], &body(number)), 10)
                .map_err(|check_failed| check_failed.to_string())?;
        }
        Ok(audit.oldest_undelivered())
    }

    #[test]
    fn a_message_counts_once_it_and_all_before_it_have_reached_their_consumers() {
        assert_eq!(audited(Route::Shared, &[(0, 1), (0, 3), (1, 0)]), Ok(2));
        assert_eq!(audited(Route::Shared, &[(0, 1), (0, 3), (1, 0), (1, 2)]), Ok(4));
        assert_eq!(audited(Route::Fanout, &[(0, 0), (0, 1), (1, 0)]), Ok(1));
        assert_eq!(audited(Route::Topic, &[(1, 1), (1, 3), (0, 0)]), Ok(2));
    }

    #[test]
    fn each_broken_promise_is_named() {
        let cases: [(_, &[_], _); 7] = [
            (Route::Shared, &[(0, 0), (1, 0)], "twice"),
            (Route::Shared, &[(0, 2), (1, 2)], "twice"),
            (Route::Shared, &[(0, 1), (0, 0)], "out of order"),
            (Route::Shared, &[(0, 0), (0, 1), (0, 2), (0, 3)], "prefetch"),
            (Route::Shared, &[(0, 10)], "not published"),
            (Route::Fanout, &[(0, 0), (0, 2)], "lost"),
            (Route::Topic, &[(0, 1)], "misrouted"),
        ];
        for (route, deliveries, words) in cases {
            let complaint = audited(route, deliveries).unwrap_err();
            assert!(complaint.contains(words), "{complaint}");
        }
    }

    #[test]
    fn any_change_to_a_delivery_is_noticed() {
        let passes = |delivery: Delivery<'_>| Audit::new(&SHARED).check(delivery, 10).is_ok();
        assert!(passes(delivery(0, 1, &body(0))) && !passes(delivery(0, 2, &body(0))));
        assert!(!passes(Delivery { redelivered: true, ..delivery(0, 1, &body(0)) }));
        for at in 0..40 {
            let mut altered = body(0);
            altered[at] ^= 1;
            assert!(
                !passes(delivery(0, 1, &altered)) && !passes(delivery(0, 1, &body(0)[..at])),
                "byte {at}"
            );
        }
    }
}
