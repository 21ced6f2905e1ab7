//! From a publish's frames to a delivery's, through one AMQP connection with no socket. The times leave out
//! the kernel's share, so a gain here is smaller in a broker.

use std::hint::black_box;
use std::sync::Arc;
use std::task::Waker;

use leveret::internals::amqp::{Connection, Peer};
use leveret::internals::engine::owner_of;
use leveret::internals::{Deliver, FastPath, Frame, FrameKind, Method, TableBytes, put_content};
use leveret::{Engine, ExchangeKind};

use super::Pair;
use super::support::Cost;

/// The messages in one read.
const BATCH: u64 = 128;
const FRAME_MAX: usize = 1 << 17;
const NO_PROPERTIES: &[u8] = &[0, 0];
const USUAL: Publish = Publish { key: "a", mandatory: false, body: &[7; 16] };
/// It has another method frame than `USUAL`, and the same route and delivery.
const MANDATORY: Publish = Publish { mandatory: true, ..USUAL };

pub(super) const PAIRS: &[Pair] = &[
    Pair {
        name: "burst of like publishes",
        plain: "a flag alternates, so each is parsed",
        run: |is_fast, count| relay([USUAL, if is_fast { USUAL } else { MANDATORY }], count),
    },
    Pair {
        name: "burst with several keys",
        plain: "each is parsed and routed",
        run: |is_fast, count| {
            FastPath::KeyedBurst.switched(is_fast, || relay([USUAL, Publish { key: "b", ..USUAL }], count))
        },
    },
    Pair {
        name: "a publish's frames in one step",
        plain: "frame by frame",
        run: |is_fast, count| FastPath::WholeContent.switched(is_fast, || relay([USUAL, MANDATORY], count)),
    },
    // The bodies alternate on both sides, as two keys would otherwise also turn the delivery template off.
    Pair {
        name: "cached route",
        plain: "two keys alternate, so each is routed",
        run: |is_fast, count| {
            relay(
                [USUAL, Publish { key: if is_fast { "a" } else { "b" }, body: &[7; 15], ..MANDATORY }],
                count,
            )
        },
    },
    Pair {
        name: "delivery template",
        plain: "two lengths alternate, so each is framed",
        run: |is_fast, count| {
            relay([USUAL, if is_fast { USUAL } else { Publish { body: &[7; 15], ..USUAL } }], count)
        },
    },
    Pair {
        name: "bundled signals, for 1,000 consumers",
        plain: "a flag for each",
        run: |is_fast, count| {
            FastPath::BundledSignals.switched(is_fast, || relay_to(1000, [USUAL, USUAL], count))
        },
    },
    Pair { name: "delivery in one append, by itself", plain: "frame by frame", run: framing },
];

struct Publish {
    key: &'static str,
    mandatory: bool,
    body: &'static [u8],
}

fn relay(publishes: [Publish; 2], count: u64) -> Cost {
    relay_to(1, publishes, count)
}

/// Sends `publishes` by turns through a direct exchange, to one queue that the same connection consumes without acks.
fn relay_to(consumers: u32, publishes: [Publish; 2], count: u64) -> Cost {
    let engine = Engine::in_memory();
    let exchange = engine.exchange("e", ExchangeKind::Direct).declare().unwrap();
    let jobs = engine.queue("jobs").declare().unwrap();
    ["a", "b"].into_iter().for_each(|key| exchange.bind(&jobs, key).unwrap());
    let (mut connection, mut read) = (consuming(&engine, consumers), Vec::new());
    for &Publish { key, mandatory, body } in publishes.iter().cycle().take(BATCH as usize) {
        Method::BasicPublish { exchange: b"e", routing_key: key.as_bytes(), mandatory, immediate: false }
            .encode(1, &mut read);
        put_content(&mut read, 1, NO_PROPERTIES, body, FRAME_MAX);
    }
    let mut first = Vec::new();
    serve(&mut connection, &read, |output| first.extend_from_slice(output));
    assert_eq!(deliveries_in(&first), BATCH);
    Cost::of(count, || {
        for _ in 0..count / BATCH {
            serve(&mut connection, &read, |output| assert_eq!(output.len(), first.len()));
        }
    })
}

/// A connection that has logged in, and has that many consumers of `jobs` on channel 1.
fn consuming(engine: &Engine, consumers: u32) -> Connection {
    let address = ([127, 0, 0, 1], 5672).into();
    let (core, peer) = (owner_of(engine).core(), Peer { remote: address, local: address, tls: None });
    let mut connection =
        Connection::new(core, &Arc::default(), &Arc::default(), peer, Waker::noop().clone(), 0);
    let (none, response) = (TableBytes::default(), b"\0guest\0guest");
    let (queue, no_ack, arguments) = (b"jobs", true, none);
    let (no_local, exclusive, no_wait) = (false, false, false);
    serve(&mut connection, b"AMQP\0\0\x09\x01", |_| ());
    let mut send = |channel: u16, method: Method<'_>| {
        let mut frame = Vec::new();
        method.encode(channel, &mut frame);
        serve(&mut connection, &frame, |_| ());
    };
    send(
        0,
        Method::ConnectionStartOk { client_properties: none, mechanism: b"PLAIN", response, locale: b"" },
    );
    send(0, Method::ConnectionTuneOk { channel_max: 1, frame_max: FRAME_MAX as u32, heartbeat: 0 });
    send(0, Method::ConnectionOpen { virtual_host: b"/" });
    send(1, Method::ChannelOpen);
    for tag in (0..consumers).map(|number| format!("{number:06}")) {
        let consumer_tag: &[u8] = tag.as_bytes();
        send(
            1,
            Method::BasicConsume { queue, consumer_tag, no_local, no_ack, exclusive, no_wait, arguments },
        );
    }
    connection
}

/// Does what a loop does for one read, and shows `write` the output.
fn serve(connection: &mut Connection, read: &[u8], write: impl FnOnce(&[u8])) {
    assert_eq!(connection.receive(read, 0), read.len());
    while connection.poll(1 << 20, 0) {}
    write(connection.output());
    let written = connection.output().drain(..).len();
    connection.sent(written);
}

fn deliveries_in(mut output: &[u8]) -> u64 {
    let mut count = 0;
    while let Some((frame, length)) = Frame::parse(output, FRAME_MAX).unwrap() {
        let is_method = frame.kind == FrameKind::Method;
        count +=
            u64::from(is_method && matches!(Method::parse(frame.payload), Ok(Method::BasicDeliver { .. })));
        output = &output[length..];
    }
    count
}

fn framing(is_fast: bool, count: u64) -> Cost {
    let mut out = Vec::new();
    Cost::of(count, || {
        for delivery_tag in 0..count {
            let [consumer_tag, exchange, routing_key, properties, body]: [&[u8]; 5] =
                black_box([b"worker", b"", b"jobs", NO_PROPERTIES, USUAL.body]);
            let redelivered = false;
            if is_fast {
                Deliver { consumer_tag, delivery_tag, redelivered, exchange, routing_key, properties, body }
                    .encode(1, FRAME_MAX, &mut out);
            } else {
                Method::BasicDeliver { consumer_tag, delivery_tag, redelivered, exchange, routing_key }
                    .encode(1, &mut out);
                put_content(&mut out, 1, properties, body, FRAME_MAX);
            }
            if delivery_tag % BATCH == 0 {
                black_box(&mut out).clear();
            }
        }
    })
}
