//! A connection for a driver that runs many channels at once, and that other threads wake.

use std::io::{self, Write};
use std::ops::ControlFlow;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use super::dial::dial;
use super::events::Event;
use super::protocol::Protocol;
use super::refusal::refusal;
use super::socket::{BufferedSocket, poll_sockets};
use super::transport::Transport;
use super::url::Url;
use crate::amqp::codec::{Method, ReplyCode};
use crate::error::{Error, ErrorKind};
use crate::message::Value;

/// An open connection. Unlike a [`Connection`](super::Connection), it shows a closed channel as an event.
pub(crate) struct Wire {
    socket: BufferedSocket,
    protocol: Protocol,
}

/// Ends a [`wait`](Waiter::wait) from another thread.
pub(crate) struct Bell(UnixStream);

/// What a [`Bell`] rings.
pub(crate) struct Waiter(BufferedSocket);

impl Transport for UnixStream {}

impl Wire {
    /// Connects, and logs in within `patience`.
    pub(crate) fn open(
        url: &Url,
        purpose: &str,
        capabilities: &[&str],
        patience: Duration,
    ) -> Result<Wire, Error> {
        let mut socket = BufferedSocket::over(dial(url, None)?);
        let protocol = Protocol::new(url, purpose, capabilities, socket.buffers().1);
        let (mut wire, deadline) = (Wire { socket, protocol }, Instant::now() + patience);
        while !wire.protocol.is_open() {
            let late = || Error::new(ErrorKind::TimedOut, format!("{url} did not finish the login in time"));
            let left = deadline.checked_duration_since(Instant::now()).ok_or_else(late)?;
            wire.wait_alone(left)?;
            wire.receive(|_, _| ())?;
        }
        Ok(wire)
    }

    /// Whether the broker's greeting listed `capability`.
    pub(crate) fn supports(&self, capability: &str) -> bool {
        self.protocol.terms().capabilities.get(capability).and_then(Value::as_bool).unwrap_or(false)
    }

    pub(crate) fn frame_max(&self) -> usize {
        self.protocol.terms().frame_max
    }

    /// The highest channel number.
    pub(crate) fn channel_max(&self) -> u16 {
        Some(self.protocol.terms().channel_max).filter(|max| *max != 0).unwrap_or(u16::MAX)
    }

    /// Why the broker is not taking messages, if it has said so.
    pub(crate) fn blocked(&self) -> Option<&str> {
        self.protocol.blocked()
    }

    /// Where to append whole frames.
    pub(crate) fn output(&mut self) -> &mut Vec<u8> {
        self.socket.buffers().1
    }

    /// Writes what the socket takes now, and returns how much is left.
    pub(crate) fn flush(&mut self) -> usize {
        self.socket.flush();
        self.socket.unwritten_bytes()
    }

    /// Flushes, waits up to `timeout` for this connection, and reads what has come.
    pub(crate) fn wait_alone(&mut self, timeout: Duration) -> Result<(), Error> {
        poll_sockets(&mut [&mut self.socket], timeout)
    }

    /// When [`receive`](Wire::receive) has to be called next, for the heartbeats.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.protocol.deadline()
    }

    /// Calls `handle` with each event that has been read, and with the output. An error ends the connection.
    #[inline]
    pub(crate) fn receive(&mut self, mut handle: impl FnMut(Event<'_>, &mut Vec<u8>)) -> Result<(), Error> {
        if std::mem::take(&mut self.socket.has_received) {
            self.protocol.note_input();
        }
        let (input, output) = self.socket.buffers();
        let mut rest = input;
        let received = self.protocol.receive(&mut rest, output, |event, output| {
            handle(event, output);
            ControlFlow::<()>::Continue(())
        });
        let used = input.len() - rest.len();
        self.socket.consume(used);
        received.inspect_err(|_| self.socket.flush())?;
        if let Some(cause) = self.socket.failure() {
            let peer = self.protocol.peer();
            return Err(self
                .protocol
                .explain(Error::io(format_args!("lost the connection to {peer}"), cause)));
        }
        self.protocol.tick(Instant::now(), self.socket.buffers().1)
    }

    /// The error for a `channel.close`, if `method` is one.
    pub(crate) fn refusal_in(method: Method<'_>) -> Option<Error> {
        let Method::ChannelClose { reply_code, reply_text, class_id, method_id } = method else {
            return None;
        };
        let error = refusal("the broker", reply_code, reply_text, (class_id, method_id));
        let is_unsupported = reply_code == ReplyCode::NotImplemented.code();
        Some(if is_unsupported { Error::new(ErrorKind::Unsupported, error.to_string()) } else { error })
    }
}

impl Waiter {
    /// A bell, and what makes its waiter on the thread that is to wait.
    pub(crate) fn pair() -> io::Result<(impl FnOnce() -> Waiter + Send, Bell)> {
        let (heard, rung) = UnixStream::pair()?;
        heard.set_nonblocking(true).and(rung.set_nonblocking(true))?;
        Ok((|| Waiter(BufferedSocket::over(Box::new(heard))), Bell(rung)))
    }

    /// Flushes `wires`, waits up to `timeout` for any of them or for the bell, and reads what has come.
    pub(crate) fn wait(&mut self, wires: Option<[&mut Wire; 2]>, timeout: Duration) -> Result<(), Error> {
        match wires {
            Some([one, other]) => {
                poll_sockets(&mut [&mut self.0, &mut one.socket, &mut other.socket], timeout)?
            }
            None => poll_sockets(&mut [&mut self.0], timeout)?,
        }
        let rings = self.0.buffers().0.len();
        self.0.consume(rings);
        Ok(())
    }
}

impl Bell {
    pub(crate) fn ring(&self) {
        // If the socket is full the waiter will wake anyway, and if it is closed the waiter has gone.
        _ = (&self.0).write(&[0]);
    }
}
