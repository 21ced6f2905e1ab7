//! A blocking client with one channel, whose socket can be cut after any number of bytes.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::time::Duration;
use std::{error, fmt};

use leveret::Table;
use leveret::internals::{ContentHeader, Frame, FrameKind, Method, TableBytes, put_content, table};

use crate::Result;

const FRAME_MAX_BYTES: usize = 131_072;
const PATIENCE: Duration = Duration::from_secs(60);
pub const NO_ARGUMENTS: TableBytes<'static> = TableBytes(&[]);
pub const TRANSIENT: &[u8] = &[0, 0];

pub struct Client {
    socket: TcpStream,
    out: Vec<u8>,
    input: Vec<u8>,
    taken: usize,
    /// How many more bytes are written before the cut.
    pub fuse_bytes: usize,
}

/// The error of a client whose fuse has burnt down.
#[derive(Debug)]
pub struct Cut;

impl fmt::Display for Cut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the client was cut off")
    }
}

impl error::Error for Cut {}

impl Client {
    pub fn connect(port: u16, fuse_bytes: usize) -> Result<Client> {
        let socket: TcpStream = TcpStream::connect(("127.0.0.1", port))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        if fastrand::bool() {
            // Ends with a reset.
            rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
        }
        let out: Vec<u8> = b"AMQP\0\0\x09\x01".to_vec();
        let mut client: Client = Client { socket, out, input: Vec::new(), taken: 0, fuse_bytes };
        client.next()?;
        let (mechanism, response): (&[u8], &[u8]) = (b"PLAIN", b"\0guest\0guest");
        Method::ConnectionStartOk { client_properties: NO_ARGUMENTS, mechanism, response, locale: b"en_US" }
            .encode(0, &mut client.out);
        client.next()?;
        Method::ConnectionTuneOk { channel_max: 1, frame_max: FRAME_MAX_BYTES as u32, heartbeat: 0 }
            .encode(0, &mut client.out);
        Method::ConnectionOpen { virtual_host: b"/" }.encode(0, &mut client.out);
        client.next()?;
        client.call(Method::ChannelOpen)?;
        Ok(client)
    }

    pub fn send(&mut self, method: Method<'_>) {
        method.encode(1, &mut self.out);
    }

    /// Sends a method, and returns the next one to arrive.
    pub fn call(&mut self, method: Method<'_>) -> Result<Method<'_>> {
        self.send(method);
        self.next()
    }

    /// Sends a declaration that has no answer. A queue that is not durable is exclusive.
    pub fn declare(&mut self, queue: &str, durable: bool, arguments: &Table) {
        self.send(Method::QueueDeclare {
            queue: queue.as_bytes(),
            passive: false,
            durable,
            exclusive: !durable,
            auto_delete: false,
            no_wait: true,
            arguments: TableBytes(&table::encode(arguments)),
        });
    }

    /// How many messages are ready in `queue`, and how many consumers it has.
    pub fn counts(&mut self, queue: &str) -> Result<(u32, u32)> {
        match self.call(Method::QueueDeclare {
            queue: queue.as_bytes(),
            passive: true,
            durable: false,
            exclusive: false,
            auto_delete: false,
            no_wait: false,
            arguments: NO_ARGUMENTS,
        })? {
            Method::QueueDeclareOk { message_count, consumer_count, .. } => {
                Ok((message_count, consumer_count))
            }
            other => Err(format!("{other:?} answers a declaration").into()),
        }
    }

    /// Starts a consumer, with no answer.
    pub fn consume(&mut self, queue: &str, tag: &str, no_ack: bool) {
        self.send(Method::BasicConsume {
            queue: queue.as_bytes(),
            consumer_tag: tag.as_bytes(),
            no_local: false,
            no_ack,
            exclusive: false,
            no_wait: true,
            arguments: NO_ARGUMENTS,
        });
    }

    pub fn publish(&mut self, exchange: &str, key: &str, properties: &[u8], body: &[u8]) {
        let (exchange, routing_key): (&[u8], &[u8]) = (exchange.as_bytes(), key.as_bytes());
        self.send(Method::BasicPublish { exchange, routing_key, mandatory: false, immediate: false });
        put_content(&mut self.out, 1, properties, body, FRAME_MAX_BYTES);
    }

    pub fn flush(&mut self) -> Result<()> {
        let length: usize = self.out.len().min(self.fuse_bytes);
        self.socket.write_all(&self.out[..length])?;
        self.fuse_bytes -= length;
        self.out.clear();
        if self.fuse_bytes == 0 { Err(Cut.into()) } else { Ok(()) }
    }

    /// Whether input is there, or comes within `wait`.
    pub fn has_input(&mut self, wait: Duration) -> Result<bool> {
        if self.taken < self.input.len() {
            return Ok(true);
        }
        self.flush()?;
        self.socket.set_read_timeout(Some(wait))?;
        let peeked = self.socket.peek(&mut [0]);
        self.socket.set_read_timeout(Some(PATIENCE))?;
        match peeked {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            other => Ok(other.map(|_| true)?),
        }
    }

    /// The next method. A close is an error.
    pub fn next(&mut self) -> Result<Method<'_>> {
        let payload: Range<usize> = self.frame(FrameKind::Method)?;
        match Method::parse(&self.input[payload])? {
            Method::ConnectionClose { reply_text, .. } | Method::ChannelClose { reply_text, .. } => {
                Err(format!("the broker closed a client: {}", String::from_utf8_lossy(reply_text)).into())
            }
            method => Ok(method),
        }
    }

    /// The body that follows a method with content.
    pub fn body(&mut self) -> Result<Vec<u8>> {
        let header: Range<usize> = self.frame(FrameKind::Header)?;
        let length: u64 = ContentHeader::parse(&self.input[header])?.body_bytes;
        let mut body: Vec<u8> = Vec::new();
        while (body.len() as u64) < length {
            let piece: Range<usize> = self.frame(FrameKind::Body)?;
            body.extend_from_slice(&self.input[piece]);
        }
        Ok(body)
    }

    /// Where the payload of the next frame lies in the input.
    fn frame(&mut self, kind: FrameKind) -> Result<Range<usize>> {
        loop {
            if let Some((frame, length)) = Frame::parse(&self.input[self.taken..], FRAME_MAX_BYTES)? {
                if frame.kind != kind {
                    return Err(format!("a {:?} frame where a {kind:?} frame belongs", frame.kind).into());
                }
                self.taken += length;
                return Ok(self.taken - 1 - frame.payload.len()..self.taken - 1);
            }
            self.flush()?;
            self.input.drain(..std::mem::take(&mut self.taken));
            let mut buffer: [u8; 16 << 10] = [0; _];
            match self
                .socket
                .read(&mut buffer)
                .map_err(|cause| format!("no answer from the broker: {cause}"))?
            {
                0 => return Err("the broker hung up".into()),
                length => self.input.extend_from_slice(&buffer[..length]),
            }
        }
    }
}
