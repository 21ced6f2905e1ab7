//! The envelope around everything on a connection: kind, channel, length, payload and an end mark.

use std::fmt;

use super::reply::ReplyCode;
use crate::message::wire::Malformed;
use crate::sync::append;

/// What a client sends first, and what a server answers to any other greeting.
pub const PROTOCOL_HEADER: [u8; 8] = *b"AMQP\x00\x00\x09\x01";
/// What a frame adds to its payload.
pub const FRAME_OVERHEAD_BYTES: usize = HEAD_BYTES + 1;
/// The least `frame_max` that peers may agree on, and the limit until they have agreed.
pub const MIN_FRAME_BYTES: usize = 4096;

pub(super) const HEAD_BYTES: usize = 7;
/// The last byte of every frame.
pub const FRAME_END: u8 = 0xCE;

/// What a frame's payload holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    /// A [`Method`](super::Method).
    Method = 1,
    /// A [`ContentHeader`](super::ContentHeader).
    Header = 2,
    /// A piece of a message's body.
    Body = 3,
    /// Nothing: the peer is alive.
    Heartbeat = 8,
}

/// One frame, lying in the buffer that it was read into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    /// How to read the payload.
    pub kind: FrameKind,
    /// Zero stands for the connection itself.
    pub channel: u16,
    /// All between the length and the end mark.
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Reads the frame at the front of `input`, and says how many bytes it took. `None` asks for more
    /// input. A bad kind or length is refused as soon as the first seven bytes are there.
    ///
    /// The protocol counts a frame's overhead in `frame_max`, but some clients do not. As on RabbitMQ,
    /// a payload may therefore have all of `frame_max`, and a buffer needs [`FRAME_OVERHEAD_BYTES`] more.
    #[inline]
    pub fn parse(input: &'a [u8], frame_max: usize) -> Result<Option<(Frame<'a>, usize)>, FrameError> {
        let Some((&[kind, c0, c1, length @ ..], rest)) = input.split_first_chunk::<HEAD_BYTES>() else {
            return Ok(None);
        };
        let kind = match kind {
            1 => FrameKind::Method,
            2 => FrameKind::Header,
            3 => FrameKind::Body,
            8 => FrameKind::Heartbeat,
            other => return Err(FrameError::UnknownKind(other)),
        };
        let payload_bytes = u32::from_be_bytes(length) as usize;
        if payload_bytes > frame_max {
            return Err(FrameError::TooLarge { payload_bytes, frame_max });
        }
        match rest.get(payload_bytes) {
            None => Ok(None),
            Some(&FRAME_END) => {
                let channel = u16::from_be_bytes([c0, c1]);
                let frame = Frame { kind, channel, payload: &rest[..payload_bytes] };
                Ok(Some((frame, payload_bytes + FRAME_OVERHEAD_BYTES)))
            }
            Some(&other) => Err(FrameError::BadEnd(other)),
        }
    }

    /// The payload at the front of `input` and what follows it, if [`parse`](Frame::parse) would find a
    /// frame of just that kind and channel there.
    #[inline(always)]
    pub fn expect(
        input: &'a [u8],
        kind: FrameKind,
        channel: u16,
        frame_max: usize,
    ) -> Option<(&'a [u8], &'a [u8])> {
        let (&[found, c0, c1, length @ ..], rest) = input.split_first_chunk::<HEAD_BYTES>()?;
        let payload_bytes = u32::from_be_bytes(length) as usize;
        if found != kind as u8 || [c0, c1] != channel.to_be_bytes() || payload_bytes > frame_max {
            return None;
        }
        let (payload, [FRAME_END, rest @ ..]) = rest.split_at_checked(payload_bytes)? else { return None };
        Some((payload, rest))
    }

    /// Appends the frame.
    #[inline(always)]
    pub fn encode(&self, out: &mut Vec<u8>) {
        append(out, [&head(self.kind, self.channel, self.payload.len()), self.payload, &[FRAME_END]]);
    }
}

/// Appends a heartbeat.
pub fn put_heartbeat(out: &mut Vec<u8>) {
    Frame { kind: FrameKind::Heartbeat, channel: 0, payload: &[] }.encode(out);
}

/// What stands before a payload.
#[inline]
pub(super) fn head(kind: FrameKind, channel: u16, payload_bytes: usize) -> [u8; HEAD_BYTES] {
    // Built as one word: a wide load of bytes that were stored one by one stalls the processor.
    let word = (kind as u64) << 56 | u64::from(channel) << 40 | u64::from(payload_bytes as u32) << 8;
    let [head @ .., _]: [u8; 8] = word.to_be_bytes();
    head
}

/// Why bytes are not a frame, or a payload is not what its frame says. Each ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameError {
    /// The first byte names no kind of frame.
    UnknownKind(u8),
    /// The frame is longer than was agreed.
    TooLarge {
        /// The length that the frame states.
        payload_bytes: usize,
        /// The limit.
        frame_max: usize,
    },
    /// This byte stands where the end mark should.
    BadEnd(u8),
    /// The protocol has no method with these ids.
    UnknownMethod {
        /// The first id.
        class_id: u16,
        /// The second id.
        method_id: u16,
    },
    /// A method's fields cannot be read. The ids are zero if they are cut short themselves.
    BadMethod {
        /// The first id.
        class_id: u16,
        /// The second id.
        method_id: u16,
        /// What is wrong.
        cause: Malformed,
    },
    /// A content header's fields or properties cannot be read.
    BadHeader(Malformed),
}

impl FrameError {
    /// The code with which to close the connection.
    pub fn reply_code(&self) -> ReplyCode {
        ReplyCode::FrameError
    }

    /// The class and method to name in that close, or zeros.
    pub fn ids(&self) -> (u16, u16) {
        match *self {
            FrameError::UnknownMethod { class_id, method_id }
            | FrameError::BadMethod { class_id, method_id, .. } => (class_id, method_id),
            _ => (0, 0),
        }
    }
}

impl fmt::Display for FrameError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            FrameError::UnknownKind(kind) => write!(f, "unknown frame type {kind}"),
            FrameError::TooLarge { payload_bytes, frame_max } => {
                write!(f, "frame too large: {payload_bytes} bytes, and the limit is {frame_max}")
            }
            FrameError::BadEnd(byte) => write!(f, "a frame ends in {byte:#04x}, not {FRAME_END:#04x}"),
            FrameError::UnknownMethod { class_id, method_id } => {
                write!(f, "unknown method {method_id} of class {class_id}")
            }
            FrameError::BadMethod { class_id, method_id, cause } => {
                write!(f, "cannot decode method {method_id} of class {class_id}: {cause}")
            }
            FrameError::BadHeader(cause) => write!(f, "cannot decode a content header: {cause}"),
        }
    }
}

impl std::error::Error for FrameError {}
