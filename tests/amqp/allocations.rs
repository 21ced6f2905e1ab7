//! Counts what the server allocates. The counter is global, so this is a binary of its own, with one
//! test and a client that allocates nothing.

use std::alloc::System;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use leveret::internals::{Frame, FrameKind, Method, TableBytes, put_content};
use leveret::{Engine, Server};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const BATCH: u64 = 50;
const ROUNDS: u64 = 20;
const NO_ARGUMENTS: TableBytes<'_> = TableBytes(&[]);

struct Client {
    stream: TcpStream,
    out: Vec<u8>,
    input: Vec<u8>,
    confirmed: u64,
    delivered: u64,
    answers: u64,
}

impl Client {
    fn open(server: &Server) -> Client {
        let stream = TcpStream::connect(server.local_addr()).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let (out, input) = (Vec::with_capacity(1 << 20), Vec::with_capacity(1 << 20));
        let mut client = Client { stream, out, input, confirmed: 0, delivered: 0, answers: 0 };
        client.out.extend(b"AMQP\x00\x00\x09\x01");
        client.until(|client| client.answers == 1);
        let (mechanism, response, locale) = (b"PLAIN", b"\0guest\0guest", b"en_US");
        client.call(
            0,
            Method::ConnectionStartOk { client_properties: NO_ARGUMENTS, mechanism, response, locale },
        );
        Method::ConnectionTuneOk { channel_max: 0, frame_max: 0, heartbeat: 0 }.encode(0, &mut client.out);
        client.call(0, Method::ConnectionOpen { virtual_host: b"/" });
        client.call(1, Method::ChannelOpen);
        client
    }

    fn call(&mut self, channel: u16, method: Method<'_>) {
        let before = self.answers;
        method.encode(channel, &mut self.out);
        self.until(|client| client.answers > before);
    }

    /// Writes and reads, acking each delivery by itself.
    fn until(&mut self, is_done: impl Fn(&Client) -> bool) {
        let mut piece = [0; 1 << 16];
        loop {
            self.stream.write_all(&self.out).unwrap();
            self.out.clear();
            if is_done(self) {
                return;
            }
            let length = self.stream.read(&mut piece).unwrap();
            assert_ne!(length, 0, "the server hung up");
            self.input.extend_from_slice(&piece[..length]);
            let mut taken = 0;
            while let Some((frame, length)) = Frame::parse(&self.input[taken..], 1 << 17).unwrap() {
                taken += length;
                match (frame.kind == FrameKind::Method).then(|| Method::parse(frame.payload).unwrap()) {
                    Some(Method::BasicAck { delivery_tag, .. }) => self.confirmed = delivery_tag,
                    Some(Method::BasicDeliver { delivery_tag, .. }) => {
                        self.delivered = delivery_tag;
                        Method::BasicAck { delivery_tag, multiple: false }.encode(1, &mut self.out);
                    }
                    Some(Method::ChannelClose { reply_text, .. }) => panic!("{}", reply_text.escape_ascii()),
                    Some(_) => self.answers += 1,
                    None => {}
                }
            }
            self.input.drain(..taken);
        }
    }

    fn declare(&mut self, queue: &[u8], exclusive: bool) {
        let (passive, durable, auto_delete, no_wait, arguments) =
            (false, false, exclusive, false, NO_ARGUMENTS);
        self.call(
            1,
            Method::QueueDeclare { queue, passive, durable, exclusive, auto_delete, no_wait, arguments },
        );
    }

    fn consume(&mut self, queue: &[u8]) {
        let (no_local, no_ack, exclusive, no_wait, arguments) = (false, false, false, false, NO_ARGUMENTS);
        self.call(
            1,
            Method::BasicConsume {
                queue,
                consumer_tag: b"t",
                no_local,
                no_ack,
                exclusive,
                no_wait,
                arguments,
            },
        );
    }
}

/// Allocations for each message in the best of a few runs, the first of which are the warm-up.
fn allocations(publisher: &mut Client, worker: &mut Client, body: &[u8]) -> f64 {
    let count = || ALLOCATOR.stats().allocations + ALLOCATOR.stats().reallocations;
    let measure = |_| {
        let before = count();
        for _ in 0..ROUNDS {
            let last = publisher.confirmed + BATCH;
            for _ in 0..BATCH {
                Method::BasicPublish {
                    exchange: b"",
                    routing_key: b"jobs",
                    mandatory: false,
                    immediate: false,
                }
                .encode(1, &mut publisher.out);
                put_content(&mut publisher.out, 1, &[0, 0], body, 0);
            }
            publisher.until(|publisher| publisher.confirmed == last);
            worker.until(|worker| worker.delivered == last);
        }
        count() - before
    };
    (0..10).map(measure).min().unwrap() as f64 / (ROUNDS * BATCH) as f64
}

/// The bytes in use after `count` exclusive queues have come and gone, by delete and by cancel.
fn bytes_after_queues(client: &mut Client, count: usize) -> i64 {
    for _ in 0..count / 2 {
        client.declare(b"", true);
        client.call(1, Method::QueueDelete { queue: b"", if_unused: false, if_empty: false, no_wait: false });
        client.declare(b"", true);
        client.consume(b"");
        client.call(1, Method::BasicCancel { consumer_tag: b"t", no_wait: false });
    }
    ALLOCATOR.stats().bytes_allocated as i64 - ALLOCATOR.stats().bytes_deallocated as i64
}

#[test]
fn a_message_costs_at_most_one_allocation_and_queues_that_come_and_go_leave_none() {
    let engine = Engine::in_memory();
    let server = Server::builder(&engine).threads(2).bind("127.0.0.1:0").unwrap();
    let (mut publisher, mut worker) = (Client::open(&server), Client::open(&server));
    publisher.declare(b"jobs", false);
    publisher.call(1, Method::ConfirmSelect { no_wait: false });
    worker.call(1, Method::BasicQos { prefetch_size: 0, prefetch_count: 20, global: false });
    worker.consume(b"jobs");

    assert_eq!(allocations(&mut publisher, &mut worker, &[7; 16]), 0.0, "a small body");
    assert_eq!(allocations(&mut publisher, &mut worker, &[7; 1024]), 1.0, "a body of 1 KiB");

    // Enough to fill the list of recent events.
    let warm = bytes_after_queues(&mut publisher, 3000);
    let growth = bytes_after_queues(&mut publisher, 2000) - warm;
    assert!(growth < 16 << 10, "2,000 exclusive queues left {growth} bytes");
}
