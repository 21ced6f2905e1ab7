//! The frames that come with every message: publish and ack in, deliver out.
//!
//! Each iteration handles a buffer of many messages, as a read does. The rate is messages a second.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use leveret::Table;
use leveret::internals::{ContentHeader, Frame, FrameKind, Method, put_content, table};

const MESSAGES: u64 = 100;
const FRAME_MAX: usize = 131_072;
const NO_PROPERTIES: &[u8] = &[0, 0];

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    parse(&mut criterion);
    encode(&mut criterion);
    criterion.final_summary();
}

fn parse(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("parse");
    group.throughput(Throughput::Elements(MESSAGES));
    let rich = rich_properties();
    let inputs = [
        ("ack", repeated(put_ack)),
        ("publish method", repeated(put_publish)),
        ("deliver method", repeated(put_deliver)),
        ("publish with 16 B", repeated(with_content(put_publish, NO_PROPERTIES, &[7; 16]))),
        ("publish with headers and 1 KiB", repeated(with_content(put_publish, &rich, &[7; 1024]))),
    ];
    for (name, input) in inputs {
        group.bench_function(name, |bencher| bencher.iter(|| read_all(black_box(&input))));
    }
}

fn encode(criterion: &mut Criterion) {
    measure_encoding(criterion, "ack", put_ack);
    measure_encoding(criterion, "publish method", put_publish);
    measure_encoding(criterion, "deliver method", put_deliver);
    measure_encoding(criterion, "deliver with 16 B", with_content(put_deliver, NO_PROPERTIES, &[7; 16]));
    let rich = rich_properties();
    measure_encoding(
        criterion,
        "deliver with headers and 1 KiB",
        with_content(put_deliver, &rich, &[7; 1024]),
    );
}

fn measure_encoding(criterion: &mut Criterion, name: &str, put: impl Fn(u64, &mut Vec<u8>)) {
    let mut out = Vec::new();
    let mut group = criterion.benchmark_group("encode");
    group.throughput(Throughput::Elements(MESSAGES)).bench_function(name, |bencher| {
        bencher.iter(|| {
            out.clear();
            (1..=MESSAGES).for_each(|tag| put(tag, &mut out));
            black_box(&out);
        });
    });
}

/// Returns a sum of what was read, so that none of the reading is optimised away.
fn read_all(mut input: &[u8]) -> usize {
    let mut sum = 0;
    while let Some((frame, used)) = Frame::parse(input, FRAME_MAX).unwrap() {
        input = &input[used..];
        sum += match frame.kind {
            FrameKind::Method => match Method::parse(frame.payload) {
                Ok(Method::BasicPublish { exchange, routing_key, mandatory: flag, .. })
                | Ok(Method::BasicDeliver { exchange, routing_key, redelivered: flag, .. }) => {
                    exchange.len() + routing_key.len() + usize::from(flag)
                }
                Ok(Method::BasicAck { delivery_tag, multiple }) => {
                    delivery_tag as usize + usize::from(multiple)
                }
                _ => unreachable!("the input holds no other method"),
            },
            FrameKind::Header => ContentHeader::parse(frame.payload).unwrap().body_bytes as usize,
            FrameKind::Body | FrameKind::Heartbeat => frame.payload.len(),
        };
    }
    sum
}

fn repeated(put: impl Fn(u64, &mut Vec<u8>)) -> Vec<u8> {
    let mut out = Vec::new();
    (1..=MESSAGES).for_each(|tag| put(tag, &mut out));
    out
}

fn put_ack(delivery_tag: u64, out: &mut Vec<u8>) {
    Method::BasicAck { delivery_tag, multiple: false }.encode(1, out);
}

fn put_publish(_: u64, out: &mut Vec<u8>) {
    let (exchange, routing_key) = (black_box(&b""[..]), black_box(&b"jobs"[..]));
    Method::BasicPublish { exchange, routing_key, mandatory: false, immediate: false }.encode(1, out);
}

fn put_deliver(delivery_tag: u64, out: &mut Vec<u8>) {
    let (exchange, routing_key) = (black_box(&b""[..]), black_box(&b"jobs"[..]));
    let consumer_tag = black_box(&b"worker-1"[..]);
    Method::BasicDeliver { consumer_tag, delivery_tag, redelivered: false, exchange, routing_key }
        .encode(1, out);
}

fn with_content(
    put_method: impl Fn(u64, &mut Vec<u8>),
    properties: &[u8],
    body: &[u8],
) -> impl Fn(u64, &mut Vec<u8>) {
    move |tag, out| {
        put_method(tag, out);
        put_content(out, 1, black_box(properties), black_box(body), FRAME_MAX);
    }
}

/// A content type, three headers and the persistent delivery mode.
fn rich_properties() -> Vec<u8> {
    let headers = table::encode(&Table::new().with("task", "resize").with("retries", 0).with("lang", "rs"));
    [b"\xb0\0\x10application/json", &(headers.len() as u32).to_be_bytes()[..], &headers, &[2]].concat()
}
