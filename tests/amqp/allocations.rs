//! Counts what the server allocates. The counter is global, so this is a binary of its own, with one
//! test and a client that allocates nothing.

use std::alloc::System;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use leveret::internals::{Frame, FrameKind, Method, TableBytes, put_content};
use leveret::{Engine, Error, ExchangeKind, Server};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const BATCH: u64 = 50;
const ROUNDS: u64 = 20;
const NO_ARGUMENTS: TableBytes<'_> = TableBytes(&[]);

/// A steady stream of publishes.
#[derive(Clone, Copy)]
struct Flow {
    exchange: &'static str,
    /// They are used by turns, so with two no route is cached.
    keys: &'static [&'static str],
    /// How many queues each message reaches.
    copies: u64,
    body: &'static [u8],
}

const TO_QUEUE: Flow = Flow { exchange: "", keys: &["jobs"], copies: 1, body: &[7; 16] };
const SMALL_FLOWS: [Flow; 5] = [
    TO_QUEUE,
    Flow { exchange: "direct", keys: &["a"], ..TO_QUEUE },
    Flow { exchange: "direct", keys: &["a", "b"], ..TO_QUEUE },
    Flow { exchange: "fanout", keys: &[""], copies: 2, ..TO_QUEUE },
    Flow { exchange: "topic", keys: &["a.b.c", "a.d.c"], copies: 2, ..TO_QUEUE },
];

/// A server with the topology of the flows, a publisher, and a worker that consumes both queues.
struct Rig {
    publisher: Client,
    worker: Client,
    /// Whether the publisher has confirms, and the worker acks.
    is_safe: bool,
    _server: Server,
}

struct Client {
    stream: TcpStream,
    out: Vec<u8>,
    input: Vec<u8>,
    confirmed: u64,
    delivered: u64,
    answers: u64,
    acks: bool,
}

impl Client {
    fn open(server: &Server) -> Client {
        let stream = TcpStream::connect(server.local_addr()).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let (out, input) = (Vec::with_capacity(1 << 20), Vec::with_capacity(1 << 20));
        let mut client = Client { stream, out, input, confirmed: 0, delivered: 0, answers: 0, acks: true };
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

    /// Writes and reads, acking each delivery by itself if the client acks.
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
                        if self.acks {
                            Method::BasicAck { delivery_tag, multiple: false }.encode(1, &mut self.out);
                        }
                    }
                    Some(Method::ChannelClose { reply_text, .. }) => panic!("{}", reply_text.escape_ascii()),
                    Some(_) => self.answers += 1,
                    None => {}
                }
            }
            self.input.drain(..taken);
        }
    }

    fn declare_exclusive(&mut self) {
        let (queue, exclusive, auto_delete) = (b"", true, true);
        let (passive, durable, no_wait, arguments) = (false, false, false, NO_ARGUMENTS);
        self.call(
            1,
            Method::QueueDeclare { queue, passive, durable, exclusive, auto_delete, no_wait, arguments },
        );
    }

    fn consume(&mut self, queue: &[u8], consumer_tag: &[u8]) {
        let (no_local, no_ack, exclusive, no_wait, arguments) =
            (false, !self.acks, false, false, NO_ARGUMENTS);
        self.call(
            1,
            Method::BasicConsume { queue, consumer_tag, no_local, no_ack, exclusive, no_wait, arguments },
        );
    }
}

impl Rig {
    /// With two loops, the publisher and the worker are on different ones.
    fn start(loops: usize, is_safe: bool) -> Result<Rig, Error> {
        let engine = Engine::in_memory();
        let (jobs, audit) = (engine.queue("jobs").declare()?, engine.queue("audit").declare()?);
        let direct = engine.exchange("direct", ExchangeKind::Direct).declare()?;
        let fanout = engine.exchange("fanout", ExchangeKind::Fanout).declare()?;
        let topic = engine.exchange("topic", ExchangeKind::Topic).declare()?;
        ["a", "b"].into_iter().try_for_each(|key| direct.bind(&jobs, key))?;
        [&jobs, &audit].into_iter().try_for_each(|queue| fanout.bind(queue, ""))?;
        // One pattern has a shape, and the other goes to the trie.
        topic.bind(&jobs, "a.*.c")?;
        topic.bind(&audit, "#.c")?;

        let server = Server::builder(&engine).threads(loops).bind("127.0.0.1:0")?;
        let (mut publisher, mut worker) = (Client::open(&server), Client::open(&server));
        worker.acks = is_safe;
        if is_safe {
            publisher.call(1, Method::ConfirmSelect { no_wait: false });
            // Less than a batch, so that part of each goes through the backlog.
            worker.call(1, Method::BasicQos { prefetch_size: 0, prefetch_count: 20, global: false });
        }
        [&b"jobs"[..], b"audit"].into_iter().for_each(|queue| worker.consume(queue, queue));
        Ok(Rig { publisher, worker, is_safe, _server: server })
    }

    /// Allocations for each message in the best of a few runs. The others have what happens once: buffers grow to
    /// their working size, and the timers' thread starts.
    fn allocations(&mut self, flow: Flow) -> f64 {
        let count = || ALLOCATOR.stats().allocations + ALLOCATOR.stats().reallocations;
        let measure = |_| {
            let before = count();
            (0..ROUNDS).for_each(|_| self.pass_batch(flow));
            count() - before
        };
        (0..10).map(measure).min().unwrap() as f64 / (ROUNDS * BATCH) as f64
    }

    fn pass_batch(&mut self, flow: Flow) {
        let Rig { publisher, worker, is_safe, .. } = self;
        for key in flow.keys.iter().cycle().take(BATCH as usize) {
            let (exchange, routing_key) = (flow.exchange.as_bytes(), key.as_bytes());
            Method::BasicPublish { exchange, routing_key, mandatory: false, immediate: false }
                .encode(1, &mut publisher.out);
            put_content(&mut publisher.out, 1, &[0, 0], flow.body, 0);
        }
        let (confirmed, delivered) = (publisher.confirmed + BATCH, worker.delivered + BATCH * flow.copies);
        publisher.until(|publisher| !*is_safe || publisher.confirmed == confirmed);
        worker.until(|worker| worker.delivered == delivered);
    }
}

/// The bytes in use after `count` exclusive queues have come and gone, by delete and by cancel.
fn bytes_after_queues(client: &mut Client, count: usize) -> i64 {
    for _ in 0..count / 2 {
        client.declare_exclusive();
        client.call(1, Method::QueueDelete { queue: b"", if_unused: false, if_empty: false, no_wait: false });
        client.declare_exclusive();
        client.consume(b"", b"t");
        client.call(1, Method::BasicCancel { consumer_tag: b"t", no_wait: false });
    }
    ALLOCATOR.stats().bytes_allocated as i64 - ALLOCATOR.stats().bytes_deallocated as i64
}

#[test]
fn a_small_message_costs_no_allocation_and_queues_that_come_and_go_leave_none() -> Result<(), Error> {
    for (loops, is_safe) in [(1, true), (1, false), (2, true), (2, false)] {
        let mut rig = Rig::start(loops, is_safe)?;
        let counts = SMALL_FLOWS.map(|flow| rig.allocations(flow));
        assert_eq!(counts, [0.0; SMALL_FLOWS.len()], "on {loops} loops, with confirms and acks: {is_safe}");
    }

    let mut rig = Rig::start(2, true)?;
    assert_eq!(rig.allocations(Flow { body: &[7; 1024], ..TO_QUEUE }), 1.0, "a body of 1 KiB");
    let long_key =
        Flow { exchange: "topic", keys: &["a.longer-than-fits-in-place.c"], copies: 2, ..TO_QUEUE };
    assert!(rig.allocations(long_key) <= 1.0, "a small body with a long key, to two queues");

    // Enough to fill the list of recent events.
    let warm = bytes_after_queues(&mut rig.publisher, 3000);
    let growth = bytes_after_queues(&mut rig.publisher, 2000) - warm;
    assert!(growth < 16 << 10, "2,000 exclusive queues left {growth} bytes");
    Ok(())
}
