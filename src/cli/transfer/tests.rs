use std::collections::BTreeSet;

use clap::Parser;

use super::*;
use crate::amqp::codec::put_content;
use crate::cli::client::fake::{self, Peer};

const PROPERTIES: &[u8] = b"\xb0\0\x04text\0\0\0\x04\x01nb\x07\x02";

#[derive(Parser)]
struct Line {
    #[command(flatten)]
    options: Options,
}

/// What the target does with a message.
#[derive(Clone, Copy)]
enum Fate {
    Accept,
    Refuse,
    Return,
    HangUp,
}

struct Outcome {
    failure: Option<ErrorKind>,
    /// The numbers, from 1, of the messages that the source delivered and had acked.
    delivered: u64,
    acked: Vec<u64>,
    /// The numbers of the messages that the target took, in order.
    accepted: Vec<u64>,
}

/// Long enough to need two frames.
fn body(number: u64) -> Vec<u8> {
    number.to_be_bytes().repeat(600)
}

/// A queue that claims `claimed` messages at first, and holds `held`.
fn source(peer: &mut Peer, mut claimed: Option<u32>, held: u64) -> (u64, Vec<u64>) {
    peer.accept();
    let (mut delivered, mut acked, mut prefetch, mut is_consuming) = (0, BTreeSet::new(), 0, false);
    let mut tag = Vec::new();
    loop {
        let answer = peer.next(|event| match event.method {
            Method::QueueDeclare { .. } => {
                let message_count = claimed.take().unwrap_or((held - delivered) as u32);
                Some(Method::QueueDeclareOk { queue: b"", message_count, consumer_count: 0 })
            }
            Method::BasicQos { prefetch_count, .. } => {
                prefetch = prefetch_count.into();
                Some(Method::BasicQosOk)
            }
            Method::BasicConsume { .. } => {
                is_consuming = true;
                Some(Method::BasicConsumeOk { consumer_tag: b"" })
            }
            Method::ExchangeDeclare { .. } => {
                Some(Method::ChannelClose { reply_code: 404, reply_text: b"", class_id: 40, method_id: 10 })
            }
            Method::ChannelCloseOk => None,
            Method::BasicCancel { consumer_tag, .. } => {
                tag = consumer_tag.into();
                is_consuming = false;
                Some(Method::BasicCancelOk { consumer_tag: b"" })
            }
            Method::BasicAck { delivery_tag, multiple } => {
                acked.extend(if multiple { 1 } else { delivery_tag }..=delivery_tag);
                None
            }
            Method::ChannelClose { .. } => Some(Method::ChannelCloseOk),
            Method::ChannelOpen => Some(Method::ChannelOpenOk),
            Method::ConnectionClose { .. } => Some(Method::ConnectionCloseOk),
            other => panic!("{other:?}"),
        });
        let Some(answer) = answer else { return (delivered, acked.into_iter().collect()) };
        let mut out = Vec::new();
        let answer = answer.map(|answer| match answer {
            Method::BasicCancelOk { .. } => Method::BasicCancelOk { consumer_tag: &tag },
            other => other,
        });
        answer.inspect(|answer| answer.encode((answer.ids().0 != 10).into(), &mut out));
        while is_consuming && delivered < held.min(acked.len() as u64 + prefetch) {
            delivered += 1;
            let (delivery_tag, redelivered) = (delivered, false);
            Method::BasicDeliver {
                consumer_tag: b"",
                delivery_tag,
                redelivered,
                exchange: b"",
                routing_key: b"key",
            }
            .encode(1, &mut out);
            put_content(&mut out, 1, PROPERTIES, &body(delivered), 4096);
        }
        peer.write(&out);
    }
}

fn target(peer: &mut Peer, fate: fn(u64) -> Fate) -> Vec<u64> {
    peer.accept();
    let (mut delivery_tag, mut accepted) = (0, Vec::new());
    while let Some(name) = peer.next(|event| {
        if let Method::BasicPublish { routing_key, mandatory, .. } = event.method {
            delivery_tag += 1;
            assert_eq!((routing_key, mandatory, event.content.properties), (&b"key"[..], true, PROPERTIES));
            assert_eq!(event.content.body, body(delivery_tag));
        }
        event.method.name()
    }) {
        let ack = Method::BasicAck { delivery_tag, multiple: false };
        match (name, fate(delivery_tag)) {
            ("queue.declare", _) => {
                peer.send(1, Method::QueueDeclareOk { queue: b"", message_count: 0, consumer_count: 0 });
            }
            ("exchange.declare", _) => peer.send(1, Method::ExchangeDeclareOk),
            ("queue.bind", _) => peer.send(1, Method::QueueBindOk),
            ("exchange.delete", _) => peer.send(1, Method::ExchangeDeleteOk),
            ("confirm.select", _) => peer.send(1, Method::ConfirmSelectOk),
            ("connection.close", _) => peer.send(0, Method::ConnectionCloseOk),
            (_, Fate::Accept) => {
                accepted.push(delivery_tag);
                peer.send(1, ack);
            }
            (_, Fate::Refuse) => {
                peer.send(1, Method::BasicNack { delivery_tag, multiple: false, requeue: false })
            }
            (_, Fate::Return) => {
                let mut out = Vec::new();
                Method::BasicReturn { reply_code: 312, reply_text: b"", exchange: b"", routing_key: b"" }
                    .encode(1, &mut out);
                put_content(&mut out, 1, PROPERTIES, &body(delivery_tag), 4096);
                ack.encode(1, &mut out);
                peer.write(&out);
            }
            (_, Fate::HangUp) => break,
        }
    }
    accepted
}

fn moving(flags: &str, claimed: u32, held: u64, fate: fn(u64) -> Fate) -> Outcome {
    let options = Line::parse_from(format!("move jobs {flags}").split_whitespace()).options;
    let (from, source) = fake::broker(move |peer| source(peer, Some(claimed), held));
    let (to, target) = fake::broker(move |peer| target(peer, fate));
    let (summary, failure) = move_queue(&options, &from, &to, &Interrupt::default()).unwrap();
    let (delivered, acked) = source.join().unwrap();
    assert_eq!(summary.moved, acked.len() as u64);
    let failure = failure.map(|failure| failure.kind());
    Outcome { failure, delivered, acked, accepted: target.join().unwrap() }
}

#[test]
fn every_message_arrives_in_order_with_its_properties() {
    for held in [0, 1, 100] {
        let Outcome { failure, acked, accepted, .. } =
            moving("--window 7", held as u32, held, |_| Fate::Accept);
        assert_eq!((failure, &acked, &accepted), (None, &Vec::from_iter(1..=held), &acked));
    }
}

#[test]
fn no_message_beyond_the_count_is_fetched() {
    for flags in ["--count 20 --window 7", "--count 20"] {
        let Outcome { failure, delivered, acked, .. } = moving(flags, 100, 100, |_| Fate::Accept);
        assert_eq!((failure, delivered, acked.len()), (None, 20, 20));
    }
}

#[test]
fn the_move_ends_when_the_queue_held_less_than_it_said() {
    let Outcome { failure, acked, .. } = moving("--window 7", 100, 10, |_| Fate::Accept);
    assert_eq!((failure, acked.len()), (None, 10));
}

#[test]
fn a_refused_message_stays_at_the_source_and_those_around_it_do_not() {
    let Outcome { failure, acked, accepted, .. } =
        moving("--window 9", 100, 100, |number| if number == 23 { Fate::Refuse } else { Fate::Accept });
    assert_eq!((failure, &acked), (Some(ErrorKind::QueueFull), &accepted));
    assert!((22..40).contains(&acked.len()));
}

#[test]
fn the_ack_that_follows_a_return_is_not_believed() {
    let Outcome { failure, acked, .. } =
        moving("--window 9", 100, 100, |number| if number < 23 { Fate::Accept } else { Fate::Return });
    assert_eq!((failure, acked), (Some(ErrorKind::NotFound), Vec::from_iter(1..23)));
}

#[test]
fn a_target_that_hangs_up_loses_nothing() {
    let Outcome { failure, acked, accepted, .. } =
        moving("--window 9", 100, 100, |number| if number < 23 { Fate::Accept } else { Fate::HangUp });
    assert_eq!(failure, Some(ErrorKind::Io));
    assert!(accepted.starts_with(&acked) && acked.len() >= 23 - 9);
}
