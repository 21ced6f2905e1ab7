use std::collections::BTreeSet;

use super::*;
use crate::amqp::codec::{Frame, FrameKind};
use crate::client::Demand;
use crate::message::NO_PROPERTIES;
use crate::shovel::{CHANNEL, Edits, Route};

const MESSAGES: u64 = 200;
const PREFETCH: u16 = 16;

/// A transfer between two brokers that exist only as numbers. A message's body is its delivery tag.
struct Rig {
    transfer: Transfer<'static>,
    forwarder: Forwarder,
    delivered: u64,
    acked: BTreeSet<u64>,
    /// What the target's connection has been sent and has not answered: each tag with its message.
    unanswered: Vec<(u64, u64)>,
    last_tag: u64,
    /// What the target has confirmed, in the order of its confirms.
    stored: Vec<u64>,
}

fn frames(mut bytes: &[u8]) -> impl Iterator<Item = Frame<'_>> {
    std::iter::from_fn(move || {
        let (frame, used) = Frame::parse(bytes, 4096).unwrap()?;
        bytes = &bytes[used..];
        Some(frame)
    })
}

impl Rig {
    fn new() -> Rig {
        let demand =
            Demand { queue: "in", label: "t", messages: u64::MAX, prefetch: PREFETCH, until_empty: false };
        let mut transfer = Transfer::new(Intake::new(CHANNEL, demand), u64::MAX);
        transfer.intake.start(|_, _| Ok(())).unwrap();
        let forwarder = Forwarder::new(Route::Queue("out".into()), Edits::default(), "ann", 4096);
        let (acked, unanswered, stored) = Default::default();
        Rig { transfer, forwarder, delivered: 0, acked, unanswered, last_tag: 0, stored }
    }

    /// Delivers all that the prefetch allows, and takes the publishes and acks that follow.
    fn pump(&mut self) {
        while self.delivered < MESSAGES.min(self.acked.len() as u64 + u64::from(PREFETCH)) {
            self.delivered += 1;
            let method = Method::BasicDeliver {
                consumer_tag: b"",
                delivery_tag: self.delivered,
                redelivered: false,
                exchange: b"",
                routing_key: b"in",
            };
            let content = Content { properties: NO_PROPERTIES, body: &self.delivered.to_be_bytes() };
            self.transfer.on_source(Event { channel: CHANNEL, method, content });
        }
        let (mut publishes, mut acks) = (Vec::new(), Vec::new());
        self.transfer.publish(&mut self.forwarder, &mut publishes);
        for body in frames(&publishes).filter(|frame| frame.kind == FrameKind::Body) {
            self.last_tag += 1;
            self.unanswered.push((self.last_tag, u64::from_be_bytes(body.payload.try_into().unwrap())));
        }
        self.transfer.advance(&mut acks, Instant::now());
        self.take_acks(&acks);
    }

    fn take_acks(&mut self, bytes: &[u8]) {
        for frame in frames(bytes) {
            let Ok(Method::BasicAck { delivery_tag, multiple }) = Method::parse(frame.payload) else {
                panic!()
            };
            self.acked.extend(if multiple { 1 } else { delivery_tag }..=delivery_tag);
        }
    }

    fn answer(&mut self, at: usize, is_accepted: bool) {
        let ((delivery_tag, message), multiple) = (self.unanswered.remove(at), false);
        self.stored.extend(is_accepted.then_some(message));
        let verdict = match is_accepted {
            true => Method::BasicAck { delivery_tag, multiple },
            false => Method::BasicNack { delivery_tag, multiple, requeue: false },
        };
        self.transfer.on_target(verdict, &self.forwarder).unwrap();
    }

    fn reconnect(&mut self) {
        self.transfer.lose_target();
        (self.unanswered, self.last_tag) = (Vec::new(), 0);
    }
}

#[test]
fn just_what_is_confirmed_is_acked_whatever_the_target_does() {
    for seed in 0..200 {
        let (mut rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(seed));
        for _ in 0..random.usize(..600) {
            match random.u8(..40) {
                0 => rig.reconnect(),
                1..10 => rig.pump(),
                _ if !rig.unanswered.is_empty() => {
                    rig.answer(random.usize(..rig.unanswered.len()), random.u8(..8) > 0);
                }
                _ if rig.transfer.holdup().is_some() => rig.transfer.retry(),
                _ => {}
            }
            assert!(rig.acked.iter().all(|message| rig.stored.contains(message)), "seed {seed}");
        }
        let mut acks = Vec::new();
        rig.transfer.finish(&mut acks);
        rig.take_acks(&acks);
        assert_eq!(rig.acked, BTreeSet::from_iter(rig.stored.iter().copied()), "seed {seed}");
        assert_eq!(rig.acked.len(), rig.stored.len(), "a confirmed message was sent again; seed {seed}");
    }
}

#[test]
fn a_target_that_is_full_or_lost_gets_everything_in_order_and_nothing_goes_back() {
    let mut rig = Rig::new();
    for round in 0..1000 {
        rig.pump();
        let room = round % 7;
        (0..rig.unanswered.len()).for_each(|at| rig.answer(0, at < room));
        if rig.transfer.holdup().is_some() {
            rig.transfer.retry();
        } else if round % 5 == 0 {
            rig.pump();
            rig.reconnect();
        }
    }
    assert_eq!(rig.stored, Vec::from_iter(1..=MESSAGES));
    assert_eq!((rig.acked.len() as u64, rig.transfer.held_bytes()), (MESSAGES, 0));
}
