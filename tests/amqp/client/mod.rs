//! A blocking client that shows every frame. It panics at whatever a test did not expect.

mod methods;

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use leveret::internals::{ContentHeader, Frame, FrameKind, Method, TableBytes, table};
use leveret::{Table, Value};

/// How long anything may take before the test fails. Nothing waits this long when it passes.
pub const PATIENCE: Duration = Duration::from_secs(60);
pub const CHANNEL_CLOSE: Method<'_> =
    Method::ChannelClose { reply_code: 200, reply_text: b"", class_id: 0, method_id: 0 };
pub const CONNECTION_CLOSE: Method<'_> =
    Method::ConnectionClose { reply_code: 200, reply_text: b"", class_id: 0, method_id: 0 };

pub struct Client {
    pub stream: TcpStream,
    /// Where methods are sent.
    pub channel: u16,
    /// What goes out in one write, before the next read.
    pub out: Vec<u8>,
    input: Vec<u8>,
    taken: usize,
    frame_max: usize,
}

pub struct Login {
    pub product: &'static str,
    /// Beside the usual ones.
    pub capabilities: &'static [&'static str],
    pub user: &'static str,
    pub password: &'static str,
    pub mechanism: &'static str,
    pub vhost: &'static str,
    pub channel_max: u16,
    pub frame_max: u32,
    pub heartbeat: u16,
}

/// A method from the server, with its content.
pub struct Reply {
    pub channel: u16,
    payload: Vec<u8>,
    pub properties: Vec<u8>,
    pub body: Vec<u8>,
}

/// The properties that the tests set.
#[derive(Clone, Default)]
pub struct Properties {
    pub headers: Table,
    pub persistent: bool,
    pub priority: Option<u8>,
    pub reply_to: Option<&'static str>,
    pub expiration: Option<&'static str>,
    pub user_id: Option<&'static str>,
}

impl Default for Login {
    fn default() -> Login {
        Login {
            product: "test",
            capabilities: &[],
            user: "guest",
            password: "guest",
            mechanism: "PLAIN",
            vhost: "/",
            channel_max: 2047,
            frame_max: 131_072,
            heartbeat: 0,
        }
    }
}

impl Client {
    pub fn connect(address: SocketAddr) -> Client {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        Client { stream, channel: 0, out: Vec::new(), input: Vec::new(), taken: 0, frame_max: 131_072 }
    }

    pub fn open(address: SocketAddr, login: &Login) -> Client {
        let mut client = Client::connect(address);
        client.log_in(login);
        client.tune(login);
        client.expect("connection.open-ok");
        client.open_channel(1);
        client
    }

    /// Returns `connection.start`, and leaves the answer to the login unread.
    pub fn log_in(&mut self, login: &Login) -> Reply {
        self.out.extend(b"AMQP\x00\x00\x09\x01");
        let start = self.expect("connection.start");
        let can = ["consumer_cancel_notify", "connection.blocked", "authentication_failure_close"];
        let about = Table::new().with(
            "capabilities",
            Table::from_iter(can.iter().chain(login.capabilities).map(|name| (*name, true))),
        );
        let response = match login.mechanism {
            "AMQPLAIN" => {
                table::encode(&Table::from_iter([("LOGIN", login.user), ("PASSWORD", login.password)]))
            }
            _ => format!("\0{}\0{}", login.user, login.password).into_bytes(),
        };
        self.send(Method::ConnectionStartOk {
            client_properties: TableBytes(&table::encode(&about.with("product", login.product))),
            mechanism: login.mechanism.as_bytes(),
            response: &response,
            locale: b"en_US",
        });
        start
    }

    /// Returns `connection.tune`, and leaves the answer to `connection.open` unread.
    pub fn tune(&mut self, login: &Login) -> Reply {
        let (tune, &Login { channel_max, frame_max, heartbeat, .. }) =
            (self.expect("connection.tune"), login);
        self.frame_max = frame_max as usize;
        self.send(Method::ConnectionTuneOk { channel_max, frame_max, heartbeat });
        self.send(Method::ConnectionOpen { virtual_host: login.vhost.as_bytes() });
        tune
    }

    pub fn open_channel(&mut self, number: u16) {
        self.on(number).call(Method::ChannelOpen);
    }

    pub fn on(&mut self, channel: u16) -> &mut Client {
        self.channel = channel;
        self
    }

    pub fn send(&mut self, method: Method<'_>) -> &mut Client {
        method.encode(self.channel, &mut self.out);
        self
    }

    pub fn send_frame(&mut self, kind: FrameKind, payload: &[u8]) -> &mut Client {
        Frame { kind, channel: self.channel, payload }.encode(&mut self.out);
        self
    }

    pub fn flush(&mut self) {
        self.stream.write_all(&self.out).unwrap();
        self.out.clear();
    }

    /// The next frame, or `None` if the server has hung up.
    pub fn frame(&mut self) -> Option<(FrameKind, u16, Vec<u8>)> {
        self.flush();
        loop {
            if let Some((frame, length)) =
                Frame::parse(&self.input[self.taken..], self.frame_max - 8).unwrap()
            {
                self.taken += length;
                return Some((frame.kind, frame.channel, frame.payload.to_vec()));
            }
            self.input.drain(..std::mem::take(&mut self.taken));
            let mut piece = [0; 1 << 16];
            match self.stream.read(&mut piece) {
                Ok(0) => return None,
                Err(error) if error.kind() == ErrorKind::ConnectionReset => return None,
                read => self.input.extend_from_slice(&piece[..read.unwrap()]),
            }
        }
    }

    pub fn next(&mut self) -> Reply {
        let frames = std::iter::from_fn(|| self.frame());
        let mut frames = frames.filter(|(kind, ..)| *kind != FrameKind::Heartbeat);
        let (kind, channel, payload) = frames.next().expect("the server hung up");
        assert_eq!(kind, FrameKind::Method);
        let mut reply = Reply { channel, payload, properties: Vec::new(), body: Vec::new() };
        if reply.method().has_content() {
            let mut next = |expected: FrameKind| {
                let (kind, on, payload) = frames.next().expect("the server hung up in mid-message");
                assert_eq!((kind, on), (expected, channel));
                payload
            };
            let header = next(FrameKind::Header);
            let header = ContentHeader::parse(&header).unwrap();
            reply.properties = header.properties.to_vec();
            while (reply.body.len() as u64) < header.body_bytes {
                reply.body.extend(next(FrameKind::Body));
            }
        }
        reply
    }

    #[track_caller]
    pub fn expect(&mut self, name: &str) -> Reply {
        let reply = self.next();
        assert_eq!(reply.method().name(), name, "{}", reply.payload.escape_ascii());
        reply
    }

    /// Sends a method, and returns its `-ok`.
    #[track_caller]
    pub fn call(&mut self, method: Method<'_>) -> Reply {
        self.send(method).ok(method.name())
    }

    #[track_caller]
    pub fn ok(&mut self, name: &str) -> Reply {
        self.expect(&format!("{name}-ok"))
    }

    /// Waits until the channel has dealt with all that it was sent, and expects nothing meanwhile.
    #[track_caller]
    pub fn sync(&mut self) {
        self.send(Method::BasicCancel { consumer_tag: b"nobody", no_wait: false }).ok("basic.cancel");
    }

    /// Expects the channel to be closed, opens it again, and returns the ids of the method at fault.
    #[track_caller]
    pub fn fails(&mut self, code: u16, words: &str) -> (u16, u16) {
        let ids = self.expect("channel.close").closes_with(code, words);
        self.send(Method::ChannelCloseOk).call(Method::ChannelOpen);
        ids
    }

    /// Expects the connection to be closed, and returns the ids of the method at fault.
    #[track_caller]
    pub fn ends(&mut self, code: u16, words: &str) -> (u16, u16) {
        self.expect("connection.close").closes_with(code, words)
    }
}

impl Reply {
    pub fn method(&self) -> Method<'_> {
        Method::parse(&self.payload).unwrap()
    }

    pub fn word(&self) -> String {
        let is_again = matches!(
            self.method(),
            Method::BasicDeliver { redelivered: true, .. } | Method::BasicGetOk { redelivered: true, .. }
        );
        format!("{}{}", self.body.escape_ascii(), if is_again { "*" } else { "" })
    }

    pub fn tag(&self) -> u64 {
        match self.method() {
            Method::BasicDeliver { delivery_tag, .. } | Method::BasicGetOk { delivery_tag, .. } => {
                delivery_tag
            }
            other => panic!("{other:?} has no delivery tag"),
        }
    }

    pub fn consumer(&self) -> String {
        match self.method() {
            Method::BasicDeliver { consumer_tag, .. }
            | Method::BasicConsumeOk { consumer_tag }
            | Method::BasicCancel { consumer_tag, .. } => String::from_utf8(consumer_tag.into()).unwrap(),
            other => panic!("{other:?} has no consumer tag"),
        }
    }

    /// The headers come first, as no test sets a content type or encoding.
    pub fn header(&self, name: &str) -> Option<Value> {
        let (length, rest) =
            self.properties[2..].split_first_chunk().filter(|_| self.properties[0] & 0x20 != 0)?;
        table::get(&rest[..u32::from_be_bytes(*length) as usize], name)
    }

    #[track_caller]
    fn closes_with(&self, code: u16, words: &str) -> (u16, u16) {
        let (Method::ChannelClose { reply_code, reply_text, class_id, method_id }
        | Method::ConnectionClose { reply_code, reply_text, class_id, method_id }) = self.method()
        else {
            unreachable!()
        };
        let text = String::from_utf8_lossy(reply_text);
        assert!(reply_code == code && text.contains(words), "got {reply_code} {text}");
        (class_id, method_id)
    }
}

impl Properties {
    pub fn persistent() -> Properties {
        Properties { persistent: true, ..Properties::default() }
    }

    pub fn with(headers: Table) -> Properties {
        Properties { headers, ..Properties::default() }
    }

    fn encode(&self) -> Vec<u8> {
        let short = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
        let headers = table::encode(&self.headers);
        let fields = [
            (
                13,
                (!headers.is_empty()).then(|| [&(headers.len() as u32).to_be_bytes()[..], &headers].concat()),
            ),
            (12, self.persistent.then(|| vec![2])),
            (11, self.priority.map(|priority| vec![priority])),
            (9, self.reply_to.map(short)),
            (8, self.expiration.map(short)),
            (4, self.user_id.map(short)),
        ];
        let flags: u16 = fields.iter().map(|(bit, field)| u16::from(field.is_some()) << bit).sum();
        flags
            .to_be_bytes()
            .into_iter()
            .chain(fields.into_iter().filter_map(|(_, field)| field).flatten())
            .collect()
    }
}

/// Waits for what another thread is about to do.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}
