//! One connection to a broker: logging in, requests and replies, heartbeats and closing.
//!
//! The commands have no use for a connection on which a channel has failed, so either kind of close
//! is simply an error.

use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use super::events::{Assembler, Event, ProtocolError};
use super::socket::{BufferedSocket, poll_sockets};
use super::url::Url;
use crate::amqp::codec::{MIN_FRAME_BYTES, Method, PROTOCOL_HEADER, put_heartbeat};
use crate::amqp::extensions::UNCOUNTED_RETURNS;
use crate::cli::terminal::{TICK, one_line};
use crate::error::{Error, ErrorKind};
use crate::message::{Table, TableBytes, Value};

/// The largest frame that is asked for.
pub(crate) const MAX_FRAME_BYTES: usize = crate::amqp::FRAME_MAX_BYTES;
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// A broker is given up after two heartbeat intervals of silence.
const SILENT_HALF_INTERVALS: u8 = 4;
/// What every command tells the broker. None of them works on a message, so none should use up its attempts.
const CAPABILITIES: [&str; 5] = [
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    UNCOUNTED_RETURNS,
];

pub(crate) struct Connection {
    socket: BufferedSocket,
    assembler: Assembler,
    /// The broker's address, for error messages.
    peer: String,
    product: String,
    /// The broker's, from its greeting.
    capabilities: Table,
    user: String,
    frame_max: usize,
    heartbeat: Option<Heartbeat>,
    blocked: Option<String>,
}

struct Heartbeat {
    half_interval: Duration,
    due: Instant,
    silent_periods: u8,
}

/// Sends what has been appended to each connection, and waits up to `timeout` for more to drain.
pub(crate) fn wait(connections: &mut [Connection], timeout: Duration) -> Result<(), Error> {
    poll_sockets(connections, timeout)?;
    let now = Instant::now();
    connections.iter_mut().try_for_each(|connection| connection.keep_alive(now))
}

impl Connection {
    /// Logs in, and opens the channels from 1 to `channels`. `purpose` is shown to the broker's operator.
    pub(crate) fn open(url: &Url, purpose: &str, channels: u16) -> Result<Connection, Error> {
        Connection::open_with(url, purpose, channels, &[])
    }

    /// Like [`open`](Connection::open), for a client that has further `capabilities`.
    pub(crate) fn open_with(
        url: &Url,
        purpose: &str,
        channels: u16,
        capabilities: &[&str],
    ) -> Result<Connection, Error> {
        let (mut stream, peer) = (connect(url)?, url.to_string());
        let timeout = url.options.connect_timeout;
        let tls = url
            .options
            .tls
            .as_ref()
            .map(|tls| tls.connect(&mut stream, &url.host, &peer, timeout))
            .transpose()?;
        let mut connection = Connection::over(stream, peer)?;
        connection.socket.tls = tls.map(Box::new);
        connection.user.clone_from(&url.user);
        connection.log_in(url, purpose, capabilities)?;
        connection.tune(url, channels)?;
        connection.call(0, Method::ConnectionOpen { virtual_host: url.vhost_or_default().as_bytes() })?;
        connection.call_each((1..=channels).map(|channel| (channel, Method::ChannelOpen)))?;
        Ok(connection)
    }

    /// A connection with no handshake, to a peer that is not a broker.
    pub(crate) fn over(stream: TcpStream, peer: String) -> Result<Connection, Error> {
        Ok(Connection {
            socket: BufferedSocket::new(stream)
                .map_err(|cause| Error::io("cannot set up a socket", &cause))?,
            assembler: Assembler::default(),
            peer,
            product: String::new(),
            capabilities: Table::new(),
            user: String::new(),
            frame_max: MAX_FRAME_BYTES,
            heartbeat: None,
            blocked: None,
        })
    }

    /// The broker's name and version, as it gives them.
    pub(crate) fn product(&self) -> &str {
        &self.product
    }

    /// Whether the broker's greeting listed `capability`.
    pub(crate) fn supports(&self, capability: &str) -> bool {
        self.capabilities.get(capability).and_then(Value::as_bool).unwrap_or(false)
    }

    /// The user in the URL.
    pub(crate) fn user(&self) -> &str {
        &self.user
    }

    pub(crate) fn frame_max(&self) -> usize {
        self.frame_max
    }

    /// Why the broker is not taking messages, if it has said so.
    pub(crate) fn blocked(&self) -> Option<&str> {
        self.blocked.as_deref()
    }

    /// Where to append whole frames.
    #[inline]
    pub(crate) fn output(&mut self) -> &mut Vec<u8> {
        self.socket.buffers().1
    }

    /// Appends a method, without waiting for it to be written.
    pub(crate) fn send(&mut self, channel: u16, method: Method<'_>) {
        method.encode(channel, self.output());
    }

    /// Sends a request, and waits for its `-ok`.
    pub(crate) fn call(&mut self, channel: u16, request: Method<'_>) -> Result<(), Error> {
        self.call_each([(channel, request)])
    }

    /// Sends all of the requests, each on a channel of its own, and then waits for their `-ok`s.
    pub(crate) fn call_each<'m>(
        &mut self,
        requests: impl IntoIterator<Item = (u16, Method<'m>)>,
    ) -> Result<(), Error> {
        let names: Vec<&str> = requests
            .into_iter()
            .map(|(channel, request)| {
                self.send(channel, request);
                request.name()
            })
            .collect();
        names.into_iter().try_for_each(|name| {
            self.expect(name, |reply| (reply.name().strip_suffix("-ok") == Some(name)).then_some(()))
        })
    }

    /// Returns once the broker has dealt with all that was sent. Deliveries still on their way are
    /// dropped, and the broker requeues those that needed an ack.
    pub(crate) fn close(&mut self) -> Result<(), Error> {
        self.socket.paused = false;
        self.send(0, Method::ConnectionClose { reply_code: 200, reply_text: b"", class_id: 0, method_id: 0 });
        self.reply("connection.close", |event| Ok((event.method == Method::ConnectionCloseOk).then_some(())))
    }

    /// Calls `handle` with each event that has been read and with the output buffer, then flushes that buffer.
    #[inline]
    pub(crate) fn drain(
        &mut self,
        mut handle: impl FnMut(Event<'_>, &mut Vec<u8>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.events(|event, output| handle(event, output).map(ControlFlow::<()>::Continue)).map(drop)
    }

    fn log_in(&mut self, url: &Url, purpose: &str, capabilities: &[&str]) -> Result<(), Error> {
        self.output().extend_from_slice(&PROTOCOL_HEADER);
        let is_external = url.options.tls.as_ref().is_some_and(|tls| tls.is_login_external);
        let mechanism: &[u8] = if is_external { b"EXTERNAL" } else { b"PLAIN" };
        let greeting = self.expect("the greeting", |start| {
            let Method::ConnectionStart { server_properties, mechanisms, .. } = start else { return None };
            let property =
                |name: &str| server_properties.get(name).as_ref().and_then(Value::as_bytes).map(printable);
            let version = property("leveret_version").or_else(|| property("version"));
            let product: Vec<String> = property("product").into_iter().chain(version).collect();
            let capabilities =
                server_properties.get("capabilities").as_ref().and_then(Value::as_table).cloned();
            let is_offered = mechanisms.split(|byte| *byte == b' ').any(|name| name == mechanism);
            Some((product.join(" "), capabilities.unwrap_or_default(), is_offered))
        });
        let is_offered: bool;
        (self.product, self.capabilities, is_offered) = greeting.map_err(|cause| {
            let advice = match url.options.tls {
                None => "check that this is a port for AMQP 0-9-1 without TLS",
                Some(_) => "check that this is a port for AMQP 0-9-1, and that it accepts the URL's certfile",
            };
            Error::new(cause.kind(), format!("no greeting came from {url}; {advice} ({cause})"))
        })?;
        if !is_offered {
            let text = match is_external {
                true => {
                    format!("{url} takes no login by certificate; have it verify clients, and offer EXTERNAL")
                }
                false => format!("{url} takes no login by password; enable the PLAIN mechanism on it"),
            };
            return Err(Error::new(ErrorKind::AccessRefused, text));
        }
        let capabilities = CAPABILITIES.iter().chain(capabilities).map(|name| (*name, true));
        let mut properties = Vec::new();
        Table::new()
            .with("product", "leveret")
            .with("version", env!("CARGO_PKG_VERSION"))
            .with("connection_name", purpose)
            .with("capabilities", Table::from_iter(capabilities))
            .encode(&mut properties);
        let response = if is_external { String::new() } else { format!("\0{}\0{}", url.user, url.password) };
        let start_ok = Method::ConnectionStartOk {
            client_properties: TableBytes(&properties),
            mechanism,
            response: response.as_bytes(),
            locale: b"en_US",
        };
        self.send(0, start_ok);
        Ok(())
    }

    fn tune(&mut self, url: &Url, channels: u16) -> Result<(), Error> {
        let (channel_max, frame_max, offered_s) = self.expect("the login", |tune| match tune {
            Method::ConnectionTune { channel_max, frame_max, heartbeat } => {
                Some((channel_max, frame_max, heartbeat))
            }
            _ => None,
        })?;
        // In both limits, zero stands for none.
        let channel_max = [channel_max, url.options.channel_max].into_iter().filter(|max| *max > 0).min();
        let channel_max = channel_max.unwrap_or(0);
        if (1..channels).contains(&channel_max) {
            let text =
                format!("{url} or its URL allows {channel_max} channels; raise channel_max to {channels}");
            return Err(Error::new(ErrorKind::ResourceLimit, text));
        }
        if let Some(frame_max) = [frame_max, url.options.frame_max].into_iter().filter(|max| *max > 0).min() {
            self.frame_max = (frame_max as usize).clamp(MIN_FRAME_BYTES, MAX_FRAME_BYTES);
        }
        let heartbeat = url.options.heartbeat_s.unwrap_or(offered_s);
        let half_interval = Duration::from_secs(heartbeat.into()) / 2;
        self.heartbeat = (heartbeat > 0).then(|| Heartbeat {
            half_interval,
            due: Instant::now() + half_interval,
            silent_periods: 0,
        });
        self.send(0, Method::ConnectionTuneOk { channel_max, frame_max: self.frame_max as u32, heartbeat });
        Ok(())
    }

    /// Waits for the next method. Fails unless `select` accepts it as the reply to `request`.
    pub(super) fn expect<T>(
        &mut self,
        request: &str,
        select: impl Fn(Method<'_>) -> Option<T>,
    ) -> Result<T, Error> {
        self.reply(request, |Event { method, .. }| match select(method) {
            None => {
                Err(Error::new(ErrorKind::Damaged, format!("the broker answered {request} with {method:?}")))
            }
            answer => Ok(answer),
        })
    }

    /// Waits until `select` returns `Some` for an event. Later events stay unread.
    fn reply<T>(
        &mut self,
        request: &str,
        select: impl Fn(Event<'_>) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        let asked = Instant::now();
        while asked.elapsed() < REPLY_TIMEOUT {
            let until_selected = |event: Event<'_>, _: &mut Vec<u8>| {
                Ok(select(event)?.map_or(ControlFlow::Continue(()), ControlFlow::Break))
            };
            if let Some(answer) = self.events(until_selected)? {
                return Ok(answer);
            }
            wait(std::slice::from_mut(self), TICK)?;
        }
        let text = format!("{} did not answer {request} within 60 s; see its log", self.peer);
        Err(Error::new(ErrorKind::TimedOut, text))
    }

    #[inline]
    fn events<T>(
        &mut self,
        mut handle: impl FnMut(Event<'_>, &mut Vec<u8>) -> Result<ControlFlow<T>, Error>,
    ) -> Result<Option<T>, Error> {
        let (input, output) = self.socket.buffers();
        let mut rest = input;
        let outcome = loop {
            let event = match self.assembler.next(&mut rest) {
                Ok(Some(event)) => event,
                Ok(None) => break Ok(None),
                Err(ProtocolError(cause)) => {
                    break Err(Error::new(
                        ErrorKind::Damaged,
                        format!("cannot read from {}: {cause}", self.peer),
                    ));
                }
            };
            match event.method {
                Method::ConnectionClose { reply_code, reply_text, class_id, method_id } => {
                    Method::ConnectionCloseOk.encode(0, output);
                    break Err(refusal(&self.peer, reply_code, reply_text, (class_id, method_id)));
                }
                Method::ChannelClose { reply_code, reply_text, class_id, method_id } => {
                    Method::ChannelCloseOk.encode(event.channel, output);
                    break Err(refusal(&self.peer, reply_code, reply_text, (class_id, method_id)));
                }
                Method::ConnectionBlocked { reason } => self.blocked = Some(printable(reason)),
                Method::ConnectionUnblocked => self.blocked = None,
                _ => match handle(event, output) {
                    Ok(ControlFlow::Continue(())) => {}
                    stop => break stop.map(ControlFlow::break_value),
                },
            }
        };
        let used = input.len() - rest.len();
        self.socket.consume(used);
        self.socket.flush();
        match (outcome, self.socket.failure()) {
            (Ok(None), Some(cause)) => {
                Err(Error::io(format_args!("lost the connection to {}", self.peer), cause))
            }
            (outcome, _) => outcome,
        }
    }

    /// Sends a heartbeat if one is due. Fails if the broker has been silent for two intervals.
    fn keep_alive(&mut self, now: Instant) -> Result<(), Error> {
        let Some(heartbeat) = self.heartbeat.as_mut().filter(|heartbeat| heartbeat.due <= now) else {
            return Ok(());
        };
        heartbeat.due = now + heartbeat.half_interval;
        let is_alive = std::mem::take(&mut self.socket.has_received) || self.socket.paused;
        heartbeat.silent_periods = if is_alive { 0 } else { heartbeat.silent_periods.saturating_add(1) };
        if heartbeat.silent_periods >= SILENT_HALF_INTERVALS {
            let text = format!("{} missed two heartbeats; check the broker and the network", self.peer);
            return Err(Error::new(ErrorKind::TimedOut, text));
        }
        if self.socket.unwritten_bytes() == 0 {
            put_heartbeat(self.output());
        }
        Ok(())
    }
}

impl AsMut<BufferedSocket> for Connection {
    fn as_mut(&mut self) -> &mut BufferedSocket {
        &mut self.socket
    }
}

fn connect(url: &Url) -> Result<TcpStream, Error> {
    let failed = |cause: io::Error, advice: &str| {
        Error::new(ErrorKind::Io, format!("cannot connect to {url}: {cause}; {advice}"))
    };
    let addresses = (url.host.as_str(), url.port)
        .to_socket_addrs()
        .map_err(|cause| failed(cause, "check the host's name"))?;
    let mut last: io::Error = io::ErrorKind::AddrNotAvailable.into();
    for address in addresses {
        let connected = match url.options.connect_timeout {
            Some(timeout) => TcpStream::connect_timeout(&address, timeout),
            None => TcpStream::connect(address),
        };
        match connected {
            Ok(stream) => return Ok(stream),
            Err(cause) => last = cause,
        }
    }
    let is_out_of_files = rustix::io::Errno::from_io_error(&last) == Some(rustix::io::Errno::MFILE);
    Err(failed(last, if is_out_of_files { "raise `ulimit -n`" } else { "check that a broker listens there" }))
}

/// The error for a close from the broker. `request` is the class and method that it refused, or zeros.
#[cold]
fn refusal(peer: &str, reply_code: u16, reply_text: &[u8], request: (u16, u16)) -> Error {
    let open = Method::ConnectionOpen { virtual_host: b"" }.ids();
    let (kind, advice) = match reply_code {
        403 if request.0 <= open.0 => (ErrorKind::AccessRefused, "; check the URL's user and password"),
        403 => (ErrorKind::AccessRefused, "; check the user's rights"),
        530 if request == open => {
            (ErrorKind::AccessRefused, "; check the URL's vhost, and the user's rights in it")
        }
        404 => (ErrorKind::NotFound, ""),
        405 => (ErrorKind::Locked, ""),
        406 => (ErrorKind::Conflict, ""),
        _ => (ErrorKind::Closed, ""),
    };
    Error::new(
        kind,
        format!("{peer} answered {reply_code} {}{advice}", printable(reply_text).trim_end_matches('.')),
    )
}

/// Text from the broker, made safe for one line of a terminal.
fn printable(text: &[u8]) -> String {
    one_line(&String::from_utf8_lossy(text))
}

#[cfg(test)]
mod tests {
    use super::super::fake::{self, Peer};
    use super::*;

    #[test]
    fn a_refused_login_gives_the_brokers_words_and_not_the_password() {
        let (url, broker) = fake::broker(|peer: &mut Peer| {
            peer.greet();
            let reply_text = b"ACCESS_REFUSED - wrong\nlogin";
            peer.send(0, Method::ConnectionClose { reply_code: 403, reply_text, class_id: 0, method_id: 0 });
        });
        let refusal = Connection::open(&url, "test", 1).err().unwrap();
        assert_eq!(refusal.kind(), ErrorKind::AccessRefused);
        assert!(refusal.to_string().contains("wrong login; check"), "{refusal}");
        assert!(!refusal.to_string().contains(fake::PASSWORD));
        broker.join().unwrap();
    }

    #[test]
    fn a_server_of_another_protocol_is_named_as_such() {
        let (url, broker) = fake::broker(|peer: &mut Peer| peer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n"));
        let refusal = Connection::open(&url, "test", 1).err().unwrap().to_string();
        assert!(refusal.contains("check that this is a port for AMQP"), "{refusal}");
        broker.join().unwrap();
    }

    #[test]
    fn heartbeats_go_out_until_the_broker_has_missed_two() {
        let (url, broker) = fake::broker(Peer::accept);
        let mut connection = Connection::open(&url, "test", 1).unwrap();
        assert_eq!((connection.product(), connection.frame_max()), ("Fake 1.0", 4096));
        let start = Instant::now();
        for half_intervals in 1..=4 {
            connection.keep_alive(start + Duration::from_secs(30 * half_intervals)).unwrap();
            assert_eq!(std::mem::take(connection.output()), b"\x08\0\0\0\0\0\0\xce");
        }
        let silence = connection.keep_alive(start + Duration::from_secs(150)).unwrap_err();
        assert_eq!(silence.kind(), ErrorKind::TimedOut);
        broker.join().unwrap();
    }
}
