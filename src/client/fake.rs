//! A broker for tests, which takes one connection and follows a script.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::{self, JoinHandle};

use super::events::{Assembler, Event};
use super::url::Url;
use crate::amqp::codec::{Method, PROTOCOL_HEADER};
use crate::message::TableBytes;

pub(crate) const PASSWORD: &str = "hunter2";

pub(crate) struct Peer {
    socket: TcpStream,
    input: Vec<u8>,
    assembler: Assembler,
}

pub(crate) fn broker<T: Send + 'static>(
    script: impl FnOnce(&mut Peer) -> T + Send + 'static,
) -> (Url, JoinHandle<T>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = Url::parse(&format!("amqp://ann:{PASSWORD}@{}", listener.local_addr().unwrap()), "").unwrap();
    let serve = move || {
        let mut socket = listener.accept().unwrap().0;
        drop(listener);
        socket.set_nodelay(true).unwrap();
        let mut header = [0; 8];
        socket.read_exact(&mut header).unwrap();
        assert_eq!(header, PROTOCOL_HEADER);
        script(&mut Peer { socket, input: Vec::new(), assembler: Assembler::default() })
    };
    (url, thread::spawn(serve))
}

impl Peer {
    /// Sends `connection.start`, and reads the login.
    pub(crate) fn greet(&mut self) {
        let start = Method::ConnectionStart {
            version_major: 0,
            version_minor: 9,
            server_properties: TableBytes(b"\x07productS\0\0\0\x04Fake\x07versionS\0\0\0\x031.0"),
            mechanisms: b"AMQPLAIN PLAIN",
            locales: b"en_US",
        };
        self.send(0, start);
        self.next(|event| match event.method {
            Method::ConnectionStartOk { response, .. } => assert_eq!(response, b"\0ann\0hunter2"),
            other => panic!("{other:?}"),
        });
    }

    /// Completes the handshake, and lets the client open channel 1.
    pub(crate) fn accept(&mut self) {
        self.greet();
        self.send(0, Method::ConnectionTune { channel_max: 0, frame_max: 4096, heartbeat: 60 });
        assert_eq!(self.next(|event| event.method.name()), Some("connection.tune-ok"));
        assert_eq!(self.next(|event| event.method.name()), Some("connection.open"));
        self.send(0, Method::ConnectionOpenOk);
        assert_eq!(self.next(|event| event.method.name()), Some("channel.open"));
        self.send(1, Method::ChannelOpenOk);
    }

    pub(crate) fn send(&mut self, channel: u16, method: Method<'_>) {
        let mut bytes = Vec::new();
        method.encode(channel, &mut bytes);
        self.write(&bytes);
    }

    /// A client that has gone is noticed by [`next`](Peer::next).
    pub(crate) fn write(&mut self, bytes: &[u8]) {
        _ = self.socket.write_all(bytes);
    }

    /// Calls `see` with the next event. `None` means that the client has gone.
    pub(crate) fn next<T>(&mut self, see: impl FnOnce(Event<'_>) -> T) -> Option<T> {
        let mut see = Some(see);
        loop {
            let mut rest = &self.input[..];
            let event = self.assembler.next(&mut rest).map_err(|error| error.0).unwrap();
            let seen = event.and_then(|event| Some(see.take()?(event)));
            self.input = rest.to_vec();
            if seen.is_some() {
                return seen;
            }
            let mut bytes = [0; 4096];
            let count = self.socket.read(&mut bytes).ok().filter(|count| *count > 0)?;
            self.input.extend_from_slice(&bytes[..count]);
        }
    }
}
