//! Drives a `Protocol` over a socket, on the caller's thread, and waits for replies.
//!
//! Its users have one job for a connection, so a channel that the broker closes is simply an error. The
//! channel can be opened again after it.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use super::dial::dial;
use super::events::Event;
use super::protocol::Protocol;
use super::refusal::{refusal, wrong_reply};
use super::socket::{BufferedSocket, poll_sockets};
use super::transport::{Cancellation, Transport};
use super::url::Url;
use crate::amqp::codec::Method;
use crate::error::{Error, ErrorKind};
use crate::message::Value;

const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
const HURRIED_REPLY_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Connection {
    socket: BufferedSocket,
    protocol: Protocol,
    user: String,
    reply_timeout: Duration,
}

/// How to open a connection, besides what its URL says.
#[derive(Clone, Copy, Default)]
pub(crate) struct Opening<'a> {
    /// Shown to the broker's operator.
    pub(crate) purpose: &'a str,
    /// The channels from 1 to this are opened.
    pub(crate) channels: u16,
    /// Those of the client, beyond the usual ones.
    pub(crate) capabilities: &'a [&'a str],
    /// Ends the opening, and every later wait.
    pub(crate) cancellation: Option<&'a Cancellation>,
}

/// Sends what has been appended to each connection, and waits for more to drain. The wait ends after
/// `timeout`, or when a heartbeat is due.
pub(crate) fn wait(connections: &mut [Connection], mut timeout: Duration) -> Result<(), Error> {
    if !timeout.is_zero()
        && let Some(deadline) = connections.iter().filter_map(|it| it.protocol.deadline()).min()
    {
        timeout = timeout.min(deadline.saturating_duration_since(Instant::now()));
    }
    poll_sockets(connections, timeout)?;
    let now = Instant::now();
    connections.iter_mut().try_for_each(|Connection { socket, protocol, .. }| {
        if std::mem::take(&mut socket.has_received) || socket.paused {
            protocol.note_input();
        }
        protocol.tick(now, socket.buffers().1)
    })
}

impl Connection {
    /// Logs in, and opens the channels from 1 to `channels`. `purpose` is shown to the broker's operator.
    pub(crate) fn open(url: &Url, purpose: &str, channels: u16) -> Result<Connection, Error> {
        Connection::open_with(url, Opening { purpose, channels, ..Opening::default() })
    }

    /// Like [`open`](Connection::open), with all the options.
    pub(crate) fn open_with(url: &Url, opening: Opening<'_>) -> Result<Connection, Error> {
        Connection::open_over(dial(url, opening.cancellation)?, url, opening)
    }

    /// Like [`open_with`](Connection::open_with), over a transport that has reached the broker already.
    pub(crate) fn open_over(
        transport: Box<dyn Transport>,
        url: &Url,
        Opening { purpose, channels, capabilities, cancellation }: Opening<'_>,
    ) -> Result<Connection, Error> {
        let mut socket = BufferedSocket::over(transport);
        socket.cancellation = cancellation.cloned();
        let protocol = Protocol::new(url, purpose, capabilities, socket.buffers().1);
        let mut connection =
            Connection { socket, protocol, user: url.user.clone(), reply_timeout: REPLY_TIMEOUT };
        connection.wait_until("the login", |connection| {
            connection.drain(|event, _| Err(wrong_reply("the login", event.method)))?;
            Ok(connection.protocol.is_open().then_some(()))
        })?;
        let channel_max = connection.protocol.terms().channel_max;
        if (1..channels).contains(&channel_max) {
            let text =
                format!("{url} or its URL allows {channel_max} channels; raise channel_max to {channels}");
            return Err(Error::new(ErrorKind::ResourceLimit, text));
        }
        connection.call_each((1..=channels).map(|channel| (channel, Method::ChannelOpen)))?;
        Ok(connection)
    }

    /// A connection with no handshake, to a peer that is not a broker.
    pub(crate) fn over(transport: Box<dyn Transport>, peer: String) -> Connection {
        Connection {
            socket: BufferedSocket::over(transport),
            protocol: Protocol::without_handshake(peer),
            user: String::new(),
            reply_timeout: REPLY_TIMEOUT,
        }
    }

    /// The broker's name and version, as it gives them.
    pub(crate) fn product(&self) -> &str {
        &self.protocol.terms().product
    }

    /// Whether the broker's greeting listed `capability`.
    pub(crate) fn supports(&self, capability: &str) -> bool {
        self.protocol.terms().capabilities.get(capability).and_then(Value::as_bool).unwrap_or(false)
    }

    /// The user in the URL.
    pub(crate) fn user(&self) -> &str {
        &self.user
    }

    pub(crate) fn frame_max(&self) -> usize {
        self.protocol.terms().frame_max
    }

    /// Why the broker is not taking messages, if it has said so.
    pub(crate) fn blocked(&self) -> Option<&str> {
        self.protocol.blocked()
    }

    /// Whether this is the connection whose missed heartbeats made a [`wait`] fail.
    pub(crate) fn is_silent(&self) -> bool {
        self.protocol.is_silent()
    }

    /// For winding up: from now on a cancel ends no wait, and a reply has only a moment to come.
    pub(crate) fn hurry(&mut self) {
        (self.socket.cancellation, self.reply_timeout) = (None, HURRIED_REPLY_TIMEOUT);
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

    /// Closes in a [hurry](Connection::hurry), as suits a connection that may have failed.
    pub(crate) fn leave(&mut self) -> Result<(), Error> {
        self.hurry();
        self.close()
    }

    /// Calls `handle` with each event that has been read and with the output buffer, then flushes that buffer.
    #[inline]
    pub(crate) fn drain(
        &mut self,
        mut handle: impl FnMut(Event<'_>, &mut Vec<u8>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.events(|event, output| handle(event, output).map(ControlFlow::<()>::Continue)).map(drop)
    }

    /// Waits for the next method. Fails unless `select` accepts it as the reply to `request`.
    pub(super) fn expect<T>(
        &mut self,
        request: &str,
        select: impl Fn(Method<'_>) -> Option<T>,
    ) -> Result<T, Error> {
        self.reply(request, |Event { method, .. }| match select(method) {
            None => Err(wrong_reply(request, method)),
            answer => Ok(answer),
        })
    }

    /// Waits until `select` returns `Some` for an event. Later events stay unread.
    fn reply<T>(
        &mut self,
        request: &str,
        select: impl Fn(Event<'_>) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        self.wait_until(request, |connection| {
            connection
                .events(|event, _| Ok(select(event)?.map_or(ControlFlow::Continue(()), ControlFlow::Break)))
        })
    }

    /// Calls `look` after each wait, until it finds the answer to `request`.
    fn wait_until<T>(
        &mut self,
        request: &str,
        look: impl Fn(&mut Connection) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        let deadline = Instant::now() + self.reply_timeout;
        loop {
            if let Some(answer) = look(self)? {
                return Ok(answer);
            }
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                let (peer, seconds) = (self.protocol.peer(), self.reply_timeout.as_secs());
                let text = format!("{peer} did not answer {request} within {seconds} s; see its log");
                return Err(self.protocol.explain(Error::new(ErrorKind::TimedOut, text)));
            };
            wait(std::slice::from_mut(self), left)?;
        }
    }

    #[inline]
    fn events<T>(
        &mut self,
        mut handle: impl FnMut(Event<'_>, &mut Vec<u8>) -> Result<ControlFlow<T>, Error>,
    ) -> Result<Option<T>, Error> {
        let (input, output) = self.socket.buffers();
        let mut rest = input;
        let stop = self.protocol.receive(&mut rest, output, |event, output| {
            if let Method::ChannelClose { reply_code, reply_text, class_id, method_id } = event.method {
                return ControlFlow::Break(Stop::ChannelClosed(
                    reply_code,
                    reply_text.into(),
                    (class_id, method_id),
                ));
            }
            match handle(event, output) {
                Ok(flow) => flow.map_break(Stop::Answer),
                Err(cause) => ControlFlow::Break(Stop::Failure(cause)),
            }
        });
        let used = input.len() - rest.len();
        self.socket.consume(used);
        self.socket.flush();
        let peer = self.protocol.peer();
        match (stop?, self.socket.failure()) {
            (None, None) => Ok(None),
            (None, Some(cause)) => {
                Err(self.protocol.explain(Error::io(format_args!("lost the connection to {peer}"), cause)))
            }
            (Some(Stop::Answer(answer)), _) => Ok(Some(answer)),
            (Some(Stop::Failure(cause)), _) => Err(cause),
            (Some(Stop::ChannelClosed(code, text, request)), _) => Err(refusal(peer, code, &text, request)),
        }
    }
}

/// Why events were left unread.
enum Stop<T> {
    Answer(T),
    Failure(Error),
    /// The broker's code and text, and the class and method that it refused.
    ChannelClosed(u16, Vec<u8>, (u16, u16)),
}

impl AsMut<BufferedSocket> for Connection {
    fn as_mut(&mut self) -> &mut BufferedSocket {
        &mut self.socket
    }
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
    fn a_cancel_ends_the_wait_for_a_broker_that_says_nothing() {
        let cancellation = Cancellation::new().unwrap();
        let canceller = cancellation.clone();
        let (url, broker) = fake::broker(move |peer: &mut Peer| {
            canceller.cancel();
            peer.next(|_| ())
        });
        let opening = Opening { cancellation: Some(&cancellation), ..Opening::default() };
        assert_eq!(Connection::open_with(&url, opening).err().unwrap().kind(), ErrorKind::Cancelled);
        assert_eq!(broker.join().unwrap(), None);
        assert_eq!(cancellation.sleep(Duration::MAX).unwrap_err().kind(), ErrorKind::Cancelled);
    }
}
