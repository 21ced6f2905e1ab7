//! One connection's state machine, on an engine of its own, from just after the login.
//!
//! The input is steps, each a code, a length and that many bytes. The code's low three bits say what the
//! bytes are, the next two name a channel, and the top three say how the bytes are split into reads.
//!
//! 1. The output is whole frames within the agreed size, on channels that are open, with tags in order.
//! 2. A request gets its own answer or a close, and nothing else gets an answer.
//! 3. The connection ends with its socket, and leaves no consumer, unacked message or exclusive queue.
//! 4. A message that was in a queue beforehand is still there once, unless the client did away with it.

#![no_main]

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Duration;

use leveret::Message;
use leveret::internals::amqp::{Connection, Peer, Registry};
use leveret::internals::engine::{Arrival, Manual, Owner, QueueSpec, Settings, block_on};
use leveret::internals::{ContentHeader, Frame, FrameKind, Method, TableBytes, put_content};

const MAX_STEPS: usize = 100;
const MAX_FRAME_BYTES: usize = 131_072;
/// The messages in the queue `q`. Each is its number, over and over, for longer than the smallest frame.
const PLACED: u8 = 3;
const PLACED_BYTES: usize = 5000;

type Ids = (u16, u16);

struct Run {
    engine: Owner,
    clock: Arc<Manual>,
    connection: Connection,
    now_ms: u64,
    unread: Vec<u8>,
    listener: Listener,
}

/// What the client knows from what it has sent and heard.
#[derive(Default)]
struct Listener {
    frame_max: Option<usize>,
    /// Whether either side's close has been heard or answered.
    is_closed: bool,
    channels: [Channel; 4],
    /// The channel and method of the request that has no answer yet.
    asked: Option<(usize, Ids)>,
    delivered: BTreeSet<u8>,
    has_settled: bool,
    has_purged: bool,
}

#[derive(Clone, Copy, Default)]
struct Channel {
    state: State,
    delivery_tag: u64,
    published: u64,
    confirmed: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum State {
    #[default]
    Closed,
    Open,
    /// By the server, which waits for the answer.
    Closing,
    /// By both at once. The server has answered, and discards the channel's frames until the client does.
    Crossed,
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // The timer thread waits for this before it does anything. Moving the clock does its work.
    let stopped = Arc::new(OnceLock::new());
    let registry = Arc::default();
    let mut run = Run::start(&registry, stopped.clone());
    let mut rest = input;
    for _ in 0..MAX_STEPS {
        let Some((&[code, length], after)) = rest.split_first_chunk() else { break };
        let bytes;
        (bytes, rest) = after.split_at(after.len().min(length.into()));
        if run.listener.is_closed || run.connection.is_over() || !run.step(code, bytes) {
            break;
        }
    }
    run.end(&registry);
    stopped.set(()).unwrap();
});

impl Run {
    fn start(registry: &Arc<Registry>, stopped: Arc<OnceLock<()>>) -> Run {
        let clock = Arc::new(Manual::starting_at(1));
        let mut settings =
            Settings { clock: Some(clock.clone()), memory_limit: Some(1 << 30), ..Settings::default() };
        settings.threads.on_start = Some(Arc::new(move |_| *stopped.wait()));
        let engine = Owner::in_memory(settings).unwrap();
        let vhost = engine.vhosts.get("/").unwrap();
        let queue = block_on(vhost.declare_queue("q", QueueSpec::default(), None)).unwrap().0.queue.clone();
        let placed = (0..PLACED).map(|number| (0, Message::from(vec![number; PLACED_BYTES])));
        queue.publish(placed, Arrival::default(), None);

        let address = ([127, 0, 0, 1], 5672).into();
        let peer = Peer { remote: address, local: address, tls: None };
        let mut connection =
            Connection::new(engine.core(), &Arc::default(), registry, peer, Waker::noop().clone(), 0);
        let mut login = b"AMQP\0\0\x09\x01".to_vec();
        let client_properties = TableBytes(b"\x0ccapabilitiesF\0\0\0\x19\x16consumer_cancel_notifyt\x01");
        let (mechanism, response) = (b"PLAIN", b"\0guest\0guest");
        Method::ConnectionStartOk { client_properties, mechanism, response, locale: b"" }
            .encode(0, &mut login);
        assert_eq!(connection.receive(&login, 0), login.len());
        connection.output().clear();
        Run { engine, clock, connection, now_ms: 0, unread: Vec::new(), listener: Listener::default() }
    }

    /// Returns false if no step can follow.
    fn step(&mut self, code: u8, bytes: &[u8]) -> bool {
        let (channel, read_bytes) =
            (u16::from(code >> 3 & 3), usize::MAX >> [0, 0, 0, 0, 58, 60, 62, 63][usize::from(code >> 5)]);
        let frame = |kind: FrameKind| Frame { kind, channel, payload: bytes };
        match code & 7 {
            0..3 => match Method::parse(bytes) {
                Ok(method) => self.send(channel, method, read_bytes),
                Err(_) => frame(FrameKind::Method).encode(&mut self.unread),
            },
            3 => frame(FrameKind::Header).encode(&mut self.unread),
            4 => frame(FrameKind::Body).encode(&mut self.unread),
            5 => put_content(
                &mut self.unread,
                channel,
                if bytes.is_empty() { &[0, 0] } else { bytes },
                b"body",
                0,
            ),
            6 => {
                self.flush(read_bytes);
                let ms = 20 * u64::from(*bytes.first().unwrap_or(&0));
                self.clock.advance(Duration::from_millis(ms));
                self.now_ms += ms;
                self.connection.tick(self.now_ms);
                self.flush(read_bytes);
                Frame { kind: FrameKind::Heartbeat, channel, payload: &[] }.encode(&mut self.unread);
            }
            // Bytes that are no frame. Whatever followed them could not be told apart.
            _ if matches!(Frame::parse(bytes, usize::MAX), Ok(Some(_))) => {}
            _ => {
                self.unread.extend_from_slice(bytes);
                return false;
            }
        }
        true
    }

    /// What asks for no answer shares a read with what follows it.
    fn send(&mut self, channel: u16, method: Method<'_>, read_bytes: usize) {
        let is_request = is_request(method);
        if is_request || method == Method::ChannelCloseOk {
            self.flush(read_bytes);
        }
        method.encode(channel, &mut self.unread);
        self.listener.note(channel.into(), method, is_request);
        if is_request {
            self.flush(read_bytes);
            let is_excused = self.listener.is_closed || self.connection.is_hanging_up();
            let asked = self.listener.asked.take().filter(|_| !is_excused);
            assert_eq!(asked, None, "{method:?} has no answer");
        }
    }

    fn flush(&mut self, read_bytes: usize) {
        let mut arrived = 0;
        loop {
            arrived += read_bytes.min(self.unread.len() - arrived);
            let taken = self.connection.receive(&self.unread[..arrived], self.now_ms);
            self.unread.drain(..taken);
            arrived -= taken;
            let has_more = self.serve();
            if arrived == self.unread.len() && taken == 0 && !has_more {
                return;
            }
        }
    }

    fn serve(&mut self) -> bool {
        self.clock.advance(Duration::ZERO);
        let has_more = self.connection.poll(1 << 20, self.now_ms);
        let output = std::mem::take(self.connection.output());
        self.connection.sent(output.len());
        self.listener.hear(&output);
        has_more
    }

    fn end(mut self, registry: &Registry) {
        self.flush(usize::MAX);
        self.connection.end_input();
        while self.serve() {}
        assert!(self.connection.is_over() && registry.connections().is_empty(), "it outlives its socket");
        let (Listener { delivered, has_settled, has_purged, .. }, mut left) = (&self.listener, Vec::new());
        for declared in self.engine.vhosts.get("/").unwrap().queues() {
            let stats = block_on(declared.queue.stats()).unwrap();
            assert_eq!((stats.unacked, stats.consumers.len(), declared.owner), (0, 0, None));
            if &*declared.queue.name == "q" {
                let entries = block_on(declared.queue.peek(0, 1000)).unwrap();
                left.extend(entries.iter().filter_map(|entry| placed(entry.message.body())));
            }
        }
        assert!(left.is_sorted_by(|one, next| one < next), "the queue is left as {left:?}");
        for number in (0..PLACED).filter(|number| !left.contains(number)) {
            assert!(*has_purged || (*has_settled && delivered.contains(&number)), "message {number} is lost");
        }
    }
}

fn placed(body: &[u8]) -> Option<u8> {
    (body.len() == PLACED_BYTES && body[1..] == body[..PLACED_BYTES - 1]).then(|| body[0])
}

/// Whether the specification gives it an answer.
fn is_request(method: Method<'_>) -> bool {
    use Method::*;
    match method {
        ExchangeDeclare { no_wait, .. }
        | ExchangeDelete { no_wait, .. }
        | ExchangeBind { no_wait, .. }
        | ExchangeUnbind { no_wait, .. }
        | QueueDeclare { no_wait, .. }
        | QueueBind { no_wait, .. }
        | QueuePurge { no_wait, .. }
        | QueueDelete { no_wait, .. }
        | BasicConsume { no_wait, .. }
        | BasicCancel { no_wait, .. }
        | ConfirmSelect { no_wait } => !no_wait,
        _ => matches!(
            method.ids(),
            (10, 40 | 50 | 70)
                | (20, 10 | 20 | 40)
                | (30, 10)
                | (50, 50)
                | (60, 10 | 70 | 110)
                | (90, 10 | 20 | 30)
        ),
    }
}

impl Listener {
    fn note(&mut self, number: usize, method: Method<'_>, is_request: bool) {
        let channel = &mut self.channels[number];
        let is_dropped = match (channel.state, method) {
            (_, Method::ChannelClose { .. }) | (State::Crossed, Method::ChannelOpen) => false,
            (state, _) => matches!(state, State::Closing | State::Crossed),
        };
        self.asked = (is_request && !is_dropped).then_some((number, method.ids()));
        match method {
            Method::ChannelCloseOk if is_dropped => channel.state = State::Closed,
            _ if is_dropped => {}
            Method::ConnectionTuneOk { frame_max, .. } => {
                _ = self.frame_max.get_or_insert(frame_max as usize)
            }
            Method::BasicPublish { .. } => channel.published += 1,
            Method::QueuePurge { .. } | Method::QueueDelete { .. } => self.has_purged = true,
            Method::BasicAck { .. }
            | Method::BasicNack { requeue: false, .. }
            | Method::BasicReject { requeue: false, .. }
            | Method::BasicGet { no_ack: true, .. }
            | Method::BasicConsume { no_ack: true, .. } => self.has_settled = true,
            _ => {}
        }
    }

    fn hear(&mut self, mut output: &[u8]) {
        let frame_max = self.frame_max.filter(|bytes| *bytes > 0).unwrap_or(MAX_FRAME_BYTES).max(4096);
        let mut next = || {
            let parsed = Frame::parse(output, frame_max).unwrap();
            assert!(parsed.is_some() || output.is_empty(), "the output ends within a frame");
            parsed.inspect(|(_, length)| output = &output[*length..]).map(|(frame, _)| frame)
        };
        while let Some(Frame { kind, channel, payload }) = next() {
            if (kind, channel) == (FrameKind::Heartbeat, 0) {
                continue;
            }
            assert_eq!(kind, FrameKind::Method);
            let method = Method::parse(payload).unwrap();
            self.hear_method(channel.into(), method);
            if method.has_content() {
                let mut part =
                    |kind| next().filter(|it| (it.kind, it.channel) == (kind, channel)).unwrap().payload;
                let (header, mut body) = (ContentHeader::parse(part(FrameKind::Header)).unwrap(), Vec::new());
                while body.len() as u64 != header.body_bytes {
                    body.extend_from_slice(part(FrameKind::Body));
                }
                self.delivered.extend(placed(&body));
            }
        }
    }

    fn hear_method(&mut self, number: usize, method: Method<'_>) {
        assert!(!self.is_closed || method == Method::ConnectionCloseOk, "{method:?} follows the close");
        let channel = &mut self.channels[number];
        let is_allowed = match channel.state {
            _ if number == 0 || method.ids().0 == 10 => number == 0 && method.ids().0 == 10,
            State::Closed => method == Method::ChannelOpenOk,
            State::Open => method != Method::ChannelOpenOk,
            State::Closing => method == Method::ChannelCloseOk,
            State::Crossed => matches!(method, Method::ChannelCloseOk | Method::ChannelOpenOk),
        };
        assert!(is_allowed, "{method:?} on channel {number}, which is {:?}", channel.state);
        match method {
            Method::ConnectionClose { reply_code, .. } => {
                assert_ne!(reply_code, 541, "the server is at fault");
                return self.is_closed = true;
            }
            Method::ChannelClose { .. } => {
                self.asked.take_if(|(asker, _)| *asker == number);
                return channel.state = State::Closing;
            }
            Method::BasicAck { delivery_tag, multiple }
            | Method::BasicNack { delivery_tag, multiple, .. } => {
                let last =
                    if multiple { channel.published } else { channel.published.min(channel.confirmed + 1) };
                assert!(
                    (channel.confirmed + 1..=last).contains(&delivery_tag),
                    "a verdict for {delivery_tag}"
                );
                return channel.confirmed = delivery_tag;
            }
            Method::BasicDeliver { delivery_tag, .. } | Method::BasicGetOk { delivery_tag, .. } => {
                channel.delivery_tag += 1;
                assert_eq!(delivery_tag, channel.delivery_tag);
            }
            Method::ConnectionCloseOk => self.is_closed = true,
            Method::ChannelOpenOk => *channel = Channel { state: State::Open, ..Channel::default() },
            Method::ChannelCloseOk if channel.state == State::Open => channel.state = State::Closed,
            Method::ChannelCloseOk => channel.state = State::Crossed,
            _ => {}
        }
        let request = match method.ids() {
            // A cancel notice, a return and a delivery answer nothing.
            (60, 30 | 50 | 60) => return,
            (40, 51) => (40, 40),
            (60, 72) => (60, 70),
            (class, id) => (class, id - 1),
        };
        assert_eq!(self.asked.take(), Some((number, request)), "nobody asked for {method:?}");
    }
}
