//! What follows a method that carries a message: a header frame, then the body in pieces.

use super::frame::{FRAME_END, FRAME_OVERHEAD_BYTES, Frame, FrameError, FrameKind, HEAD_BYTES, head};
use crate::message::wire::{Cursor, Malformed};
use crate::message::{NO_PROPERTIES, Properties};
use crate::sync::append;

/// The only class whose methods carry content.
pub const BASIC_CLASS: u16 = 60;
/// The class, an unused weight and the body's length.
const FIXED_BYTES: usize = 12;

/// The payload of a header frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContentHeader<'a> {
    /// Should be that of the method before it.
    pub class_id: u16,
    /// How much the body frames are to hold together. It is the peer's word, and has no limit yet.
    pub body_bytes: u64,
    /// Flags and fields, as a message keeps them.
    pub properties: &'a [u8],
}

impl<'a> ContentHeader<'a> {
    /// Reads the payload of a header frame, and checks every property and header.
    #[inline(always)]
    pub fn parse(payload: &'a [u8]) -> Result<ContentHeader<'a>, FrameError> {
        ContentHeader::read(Cursor::new(payload)).map_err(FrameError::BadHeader)
    }

    #[inline(always)]
    fn read(mut from: Cursor<'a>) -> Result<ContentHeader<'a>, Malformed> {
        let [c0, c1, _, _, length @ ..]: [u8; FIXED_BYTES] = from.array()?;
        let properties = from.rest();
        // No properties, or a delivery mode alone, need no further look.
        if !matches!(properties, NO_PROPERTIES | [0x10, 0, _]) {
            check(properties)?;
        }
        let class_id = u16::from_be_bytes([c0, c1]);
        Ok(ContentHeader { class_id, body_bytes: u64::from_be_bytes(length), properties })
    }

    /// Appends the header frame. The protocol has no way to split it, whatever `frame_max` is.
    #[inline]
    pub fn encode(&self, channel: u16, out: &mut Vec<u8>) {
        append(out, [&self.front(channel), self.properties, &[FRAME_END]]);
    }

    /// All of the frame that stands before the properties.
    #[inline(always)]
    pub(super) fn front(&self, channel: u16) -> [u8; HEAD_BYTES + FIXED_BYTES] {
        let mut front: [u8; HEAD_BYTES + FIXED_BYTES] = [0; _];
        let payload_bytes = FIXED_BYTES + self.properties.len();
        front[..HEAD_BYTES].copy_from_slice(&head(FrameKind::Header, channel, payload_bytes));
        front[HEAD_BYTES..HEAD_BYTES + 2].copy_from_slice(&self.class_id.to_be_bytes());
        front[HEAD_BYTES + 4..].copy_from_slice(&self.body_bytes.to_be_bytes());
        front
    }
}

fn check(properties: &[u8]) -> Result<(), Malformed> {
    Properties::parse(properties)?.headers().check()
}

/// Appends a header frame, and `body` in frames of at most `frame_max` bytes, overhead included.
/// `properties` are flags and fields, as in [`ContentHeader`]. A `frame_max` of zero sets no limit.
#[inline]
pub fn put_content(out: &mut Vec<u8>, channel: u16, properties: &[u8], body: &[u8], frame_max: usize) {
    ContentHeader { class_id: BASIC_CLASS, body_bytes: body.len() as u64, properties }.encode(channel, out);
    put_body(out, channel, body, frame_max);
}

/// Appends `body` in frames of at most `frame_max` bytes.
#[inline(always)]
pub(in crate::amqp) fn put_body(out: &mut Vec<u8>, channel: u16, body: &[u8], frame_max: usize) {
    if !body.is_empty() && body.len() + FRAME_OVERHEAD_BYTES <= frame_max {
        Frame { kind: FrameKind::Body, channel, payload: body }.encode(out);
    } else {
        put_pieces(out, channel, body, frame_max);
    }
}

#[inline(never)]
fn put_pieces(out: &mut Vec<u8>, channel: u16, body: &[u8], frame_max: usize) {
    let piece_bytes = match frame_max.saturating_sub(FRAME_OVERHEAD_BYTES) {
        0 => u32::MAX as usize,
        room => room,
    };
    let mut rest = body;
    while !rest.is_empty() {
        let payload: &[u8];
        (payload, rest) = rest.split_at(rest.len().min(piece_bytes));
        Frame { kind: FrameKind::Body, channel, payload }.encode(out);
    }
}
