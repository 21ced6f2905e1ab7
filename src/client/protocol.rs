//! The client's side of one connection, with no socket and no clock: bytes and time in, bytes and events out.
//!
//! Its driver calls [`receive`](Protocol::receive) with what it has read, [`note_input`](Protocol::note_input)
//! after each read that brought anything, and [`tick`](Protocol::tick) by the [`deadline`](Protocol::deadline).
//! It writes out whatever those append to its output, and may append whole frames of its own once the
//! connection [`is_open`](Protocol::is_open).
//!
//! An error ends the connection. A channel that the broker closes does not: it is an event like any other.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use super::events::{Assembler, Event, ProtocolError};
use super::handshake::{Handshake, Terms};
use super::refusal::{printable, refusal};
use super::url::Url;
use crate::amqp::codec::{Method, put_heartbeat};
use crate::error::{Error, ErrorKind};

/// A broker is given up after two heartbeat intervals of silence.
const SILENT_HALF_INTERVALS: u8 = 4;

pub(super) struct Protocol {
    /// The broker's address, for error messages.
    peer: String,
    /// `None` once the virtual host is open.
    handshake: Option<Box<Handshake>>,
    terms: Terms,
    assembler: Assembler,
    /// When the next heartbeat is due. `None` until the first tick after heartbeats are agreed.
    heartbeat_due: Option<Instant>,
    /// Whether anything has come since the last heartbeat, and for how many before it nothing had.
    has_input: bool,
    silent_half_intervals: u8,
    blocked: Option<String>,
}

impl Protocol {
    /// Begins to log in as `url` says. `purpose` is shown to the broker's operator, and `capabilities` are
    /// added to the usual ones.
    pub(super) fn new(url: &Url, purpose: &str, capabilities: &[&str], output: &mut Vec<u8>) -> Protocol {
        let handshake = Handshake::begin(url, purpose, capabilities, output);
        Protocol { handshake: Some(Box::new(handshake)), ..Protocol::without_handshake(url.to_string()) }
    }

    /// A connection that is open from the start, to a `peer` that is not a broker.
    pub(super) fn without_handshake(peer: String) -> Protocol {
        Protocol {
            peer,
            handshake: None,
            terms: Terms::default(),
            assembler: Assembler::default(),
            heartbeat_due: None,
            has_input: false,
            silent_half_intervals: 0,
            blocked: None,
        }
    }

    /// Takes whole frames off the front of `input`, and calls `handle` with each event and with `output`,
    /// until it breaks. A `channel.close` has been answered by the time that `handle` sees it.
    #[inline]
    pub(super) fn receive<T>(
        &mut self,
        input: &mut &[u8],
        output: &mut Vec<u8>,
        mut handle: impl FnMut(Event<'_>, &mut Vec<u8>) -> ControlFlow<T>,
    ) -> Result<Option<T>, Error> {
        let failure = loop {
            let event = match self.assembler.next(input) {
                Ok(Some(event)) => event,
                Ok(None) => return Ok(None),
                Err(ProtocolError(cause)) => {
                    break Error::new(ErrorKind::Damaged, format!("cannot read from {}: {cause}", self.peer));
                }
            };
            match (event.method, &mut self.handshake) {
                (Method::ConnectionClose { reply_code, reply_text, class_id, method_id }, _) => {
                    Method::ConnectionCloseOk.encode(0, output);
                    break refusal(&self.peer, reply_code, reply_text, (class_id, method_id));
                }
                (Method::ConnectionBlocked { reason }, _) => self.blocked = Some(printable(reason)),
                (Method::ConnectionUnblocked, _) => self.blocked = None,
                (method, Some(handshake)) => match handshake.on_method(method, &mut self.terms, output) {
                    Ok(true) => self.handshake = None,
                    Ok(false) => {}
                    Err(cause) => break cause,
                },
                (method, None) => {
                    if let Method::ChannelClose { .. } = method {
                        Method::ChannelCloseOk.encode(event.channel, output);
                    }
                    if let ControlFlow::Break(answer) = handle(event, output) {
                        return Ok(Some(answer));
                    }
                }
            }
        };
        Err(self.explain(failure))
    }

    /// Notes a sign of life: bytes have come, or the driver is not reading by its own choice.
    pub(super) fn note_input(&mut self) {
        self.has_input = true;
    }

    /// Appends a heartbeat if one is due and `output` is empty. Fails if the broker has missed two.
    pub(super) fn tick(&mut self, now: Instant, output: &mut Vec<u8>) -> Result<(), Error> {
        if self.terms.heartbeat_s == 0 || self.heartbeat_due.is_some_and(|due| now < due) {
            return Ok(());
        }
        let half_interval = Duration::from_secs(self.terms.heartbeat_s.into()) / 2;
        if self.heartbeat_due.replace(now + half_interval).is_none() {
            return Ok(());
        }
        self.silent_half_intervals = if std::mem::take(&mut self.has_input) {
            0
        } else {
            self.silent_half_intervals.saturating_add(1)
        };
        if self.is_silent() {
            let text = format!("{} missed two heartbeats; check the broker and the network", self.peer);
            return Err(Error::new(ErrorKind::TimedOut, text));
        }
        if output.is_empty() {
            put_heartbeat(output);
        }
        Ok(())
    }

    /// Whether the broker has missed two heartbeats.
    pub(super) fn is_silent(&self) -> bool {
        self.silent_half_intervals >= SILENT_HALF_INTERVALS
    }

    /// When [`tick`](Protocol::tick) next has something to do.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.heartbeat_due
    }

    /// `cause`, which has ended the connection, with any advice that follows from how far it had come.
    pub(super) fn explain(&self, cause: Error) -> Error {
        match &self.handshake {
            Some(handshake) => handshake.explain(cause),
            None => cause,
        }
    }

    /// Whether the handshake is over, so that channels may be opened.
    pub(super) fn is_open(&self) -> bool {
        self.handshake.is_none()
    }

    pub(super) fn peer(&self) -> &str {
        &self.peer
    }

    pub(super) fn terms(&self) -> &Terms {
        &self.terms
    }

    /// Why the broker is not taking messages, if it has said so.
    pub(super) fn blocked(&self) -> Option<&str> {
        self.blocked.as_deref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::amqp::codec::PROTOCOL_HEADER;
    use crate::message::TableBytes;

    /// Gives `protocol` one method, a byte at a time. Returns the names of its events and of its answers.
    fn tell(protocol: &mut Protocol, channel: u16, method: Method<'_>) -> Result<[String; 2], Error> {
        let (mut bytes, mut output, mut events, mut answers) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        method.encode(channel, &mut bytes);
        for end in 0..=bytes.len() {
            protocol.receive(&mut &bytes[..end], &mut output, |event, _| {
                events.push(event.method.name());
                ControlFlow::<()>::Continue(())
            })?;
        }
        let (mut assembler, mut rest) = (Assembler::default(), &output[..]);
        while let Ok(Some(answer)) = assembler.next(&mut rest) {
            answers.push(answer.method.name());
        }
        Ok([events.join(" "), answers.join(" ")])
    }

    fn opened() -> Result<Protocol, Error> {
        let (url, mut output) = (Url::parse("amqp://ann:pw@broker:1?channel_max=9", "")?, Vec::new());
        let mut protocol = Protocol::new(&url, "test", &[], &mut output);
        assert_eq!(output, PROTOCOL_HEADER);
        let start = Method::ConnectionStart {
            version_major: 0,
            version_minor: 9,
            server_properties: TableBytes(b"\x07productS\0\0\0\x04Fake"),
            mechanisms: b"PLAIN",
            locales: b"en_US",
        };
        assert_eq!(tell(&mut protocol, 0, start)?, ["", "connection.start-ok"]);
        let tune = Method::ConnectionTune { channel_max: 0, frame_max: 4096, heartbeat: 60 };
        assert_eq!(tell(&mut protocol, 0, tune)?, ["", "connection.tune-ok connection.open"]);
        assert!(!protocol.is_open());
        assert_eq!(tell(&mut protocol, 0, Method::ConnectionOpenOk)?, ["", ""]);
        Ok(protocol)
    }

    #[test]
    fn the_handshake_takes_the_lower_of_each_limit() -> Result<(), Error> {
        let protocol = opened()?;
        let Terms { product, channel_max, frame_max, .. } = protocol.terms();
        assert_eq!((protocol.is_open(), &**product, *channel_max, *frame_max), (true, "Fake", 9, 4096));
        Ok(())
    }

    #[test]
    fn a_closed_channel_is_answered_and_leaves_the_others_running() -> Result<(), Error> {
        let mut protocol = opened()?;
        let close = Method::ChannelClose { reply_code: 404, reply_text: b"", class_id: 50, method_id: 10 };
        assert_eq!(tell(&mut protocol, 1, close)?, ["channel.close", "channel.close-ok"]);
        assert_eq!(tell(&mut protocol, 2, Method::BasicQosOk)?, ["basic.qos-ok", ""]);
        Ok(())
    }

    #[test]
    fn heartbeats_go_out_until_the_broker_has_missed_two() -> Result<(), Error> {
        let (mut protocol, mut output) = (opened()?, Vec::new());
        let start = Instant::now();
        protocol.note_input();
        protocol.tick(start, &mut output)?;
        for half_intervals in 1..=4 {
            let now = start + Duration::from_secs(30 * half_intervals);
            assert_eq!(protocol.deadline(), Some(now));
            protocol.tick(now, &mut output)?;
            assert_eq!(std::mem::take(&mut output), b"\x08\0\0\0\0\0\0\xce");
        }
        let silence = protocol.tick(start + Duration::from_secs(150), &mut output).unwrap_err();
        assert_eq!(silence.kind(), ErrorKind::TimedOut);
        Ok(())
    }
}
