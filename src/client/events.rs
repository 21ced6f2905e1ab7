//! Turns the frames from a broker into methods and whole messages.

use ahash::AHashMap;

use crate::amqp::codec::{ContentHeader, Frame, FrameError, FrameKind, Method};

/// The largest body that is accepted: the most that RabbitMQ can be set to take.
pub(crate) const MAX_BODY_BYTES: usize = 512 << 20;
/// A header frame cannot be split, so brokers send one that is larger than was agreed.
const MAX_PAYLOAD_BYTES: usize = 4 << 20;

/// A method, and the message that came with it.
pub(crate) struct Event<'a> {
    pub(crate) channel: u16,
    pub(crate) method: Method<'a>,
    /// Empty unless the method [has content](Method::has_content).
    pub(crate) content: Content<'a>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Content<'a> {
    /// Flags and fields, as in a content header.
    pub(crate) properties: &'a [u8],
    pub(crate) body: &'a [u8],
}

/// Joins frames into events, keeping at most one incomplete message for each channel.
#[derive(Default)]
pub(super) struct Assembler {
    partial: AHashMap<u16, Partial>,
    /// The last message that was completed. Its buffers are reused for the next one.
    finished: Partial,
}

#[derive(Default)]
struct Partial {
    method: Vec<u8>,
    properties: Vec<u8>,
    /// `None` until the header has come.
    body_bytes: Option<usize>,
    body: Vec<u8>,
}

/// How a broker broke the protocol.
pub(super) struct ProtocolError(pub(super) String);

impl From<FrameError> for ProtocolError {
    fn from(cause: FrameError) -> ProtocolError {
        ProtocolError(cause.to_string())
    }
}

impl Assembler {
    /// Takes frames off the front of `input` until they make an event, or there is no whole one left.
    // Inlined because copying an `Event` out of a call costs more than parsing it.
    #[inline(always)]
    pub(super) fn next<'a, 'i: 'a>(
        &'a mut self,
        input: &mut &'i [u8],
    ) -> Result<Option<Event<'a>>, ProtocolError> {
        while let Some(frame) = take_frame(input)? {
            let channel = frame.channel;
            if frame.kind == FrameKind::Method
                && (self.partial.is_empty() || !self.partial.contains_key(&channel))
            {
                let method = Method::parse(frame.payload)?;
                let content = if method.has_content() {
                    take_content(input, channel)
                } else {
                    Some(Content::default())
                };
                if let Some(content) = content {
                    return Ok(Some(Event { channel, method, content }));
                }
                self.begin(frame);
            } else if frame.kind != FrameKind::Heartbeat && self.add(frame)? {
                let Partial { method, properties, body, .. } = &self.finished;
                let content = Content { properties, body };
                return Ok(Some(Event { channel, method: Method::parse(method)?, content }));
            }
        }
        Ok(None)
    }

    #[inline(never)]
    fn begin(&mut self, method: Frame<'_>) {
        let mut partial = std::mem::take(&mut self.finished);
        method.payload.clone_into(&mut partial.method);
        partial.body_bytes = None;
        partial.body.clear();
        self.partial.insert(method.channel, partial);
    }

    /// Returns whether `frame` finished a message.
    #[inline(never)]
    fn add(&mut self, frame: Frame<'_>) -> Result<bool, ProtocolError> {
        let Frame { kind, channel, payload } = frame;
        let unexpected = || ProtocolError(format!("an unexpected {kind:?} frame on channel {channel}"));
        let partial = self.partial.get_mut(&channel).ok_or_else(unexpected)?;
        match (kind, partial.body_bytes) {
            (FrameKind::Header, None) => {
                let ContentHeader { body_bytes, properties, .. } = ContentHeader::parse(payload)?;
                if body_bytes > MAX_BODY_BYTES as u64 {
                    return Err(ProtocolError(format!(
                        "a body of {body_bytes} bytes, over the limit of 512 MiB"
                    )));
                }
                properties.clone_into(&mut partial.properties);
                partial.body_bytes = Some(body_bytes as usize);
            }
            (FrameKind::Body, Some(total)) if partial.body.len() + payload.len() <= total => {
                partial.body.extend_from_slice(payload);
            }
            _ => return Err(unexpected()),
        }
        let is_whole = partial.body_bytes == Some(partial.body.len());
        if is_whole {
            self.finished = self.partial.remove(&channel).unwrap_or_default();
        }
        Ok(is_whole)
    }
}

#[inline(always)]
fn take_frame<'i>(input: &mut &'i [u8]) -> Result<Option<Frame<'i>>, FrameError> {
    let Some((frame, used)) = Frame::parse(input, MAX_PAYLOAD_BYTES)? else { return Ok(None) };
    *input = &input[used..];
    Ok(Some(frame))
}

/// Borrows the content from `input` if its header and its whole body, in one frame, come next. That is
/// the usual case, and needs no copy.
#[inline(always)]
fn take_content<'i>(input: &mut &'i [u8], channel: u16) -> Option<Content<'i>> {
    let mut rest = *input;
    let (first, second) = (take_frame(&mut rest).ok()??, take_frame(&mut rest).ok()??);
    if (first.kind, first.channel, second.kind, second.channel)
        != (FrameKind::Header, channel, FrameKind::Body, channel)
    {
        return None;
    }
    let header = ContentHeader::parse(first.payload).ok()?;
    (header.body_bytes == second.payload.len() as u64).then(|| {
        *input = rest;
        Content { properties: header.properties, body: second.payload }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::amqp::codec::{put_content, put_heartbeat};

    const RETURN: Method<'_> =
        Method::BasicReturn { reply_code: 312, reply_text: b"", exchange: b"", routing_key: b"k" };

    /// The frames of one message, whose body is cut every 12 bytes.
    fn frames(channel: u16, body: &[u8]) -> Vec<Vec<u8>> {
        let mut bytes = Vec::new();
        RETURN.encode(channel, &mut bytes);
        put_content(&mut bytes, channel, b"\x10\0\x02", body, 20);
        let mut rest = &bytes[..];
        let next = || Frame::parse(rest, 99).unwrap().and_then(|(_, used)| rest.split_off(..used));
        std::iter::from_fn(next).map(Vec::from).collect()
    }

    fn assemble(bytes: &[u8], mut read_bytes: impl FnMut() -> usize) -> Result<Vec<(u16, Vec<u8>)>, String> {
        let (mut assembler, mut messages, mut start, mut end) = (Assembler::default(), Vec::new(), 0, 0);
        while end < bytes.len() {
            end = bytes.len().min(end + read_bytes());
            let mut input = &bytes[start..end];
            while let Some(event) = assembler.next(&mut input).map_err(|error| error.0)? {
                assert_eq!((event.method, event.content.properties), (RETURN, &b"\x10\0\x02"[..]));
                messages.push((event.channel, event.content.body.to_vec()));
            }
            start = end - input.len();
        }
        Ok(messages)
    }

    #[test]
    fn messages_come_whole_however_channels_interleave_and_reads_fall() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let sent: Vec<_> =
                (1..=3).map(|channel| (channel, vec![channel as u8; random.usize(..30)])).collect();
            let mut pending: Vec<_> = sent.iter().map(|(channel, body)| frames(*channel, body)).collect();
            let (mut bytes, mut turn) = (Vec::new(), 0);
            while pending.iter().any(|frames| !frames.is_empty()) {
                match random.u8(..6) {
                    0 => put_heartbeat(&mut bytes),
                    1 => turn = random.usize(..3),
                    _ if pending[turn].is_empty() => {}
                    _ => bytes.extend(pending[turn].remove(0)),
                }
            }
            let mut received = assemble(&bytes, || random.usize(1..200)).unwrap();
            received.sort();
            assert_eq!(received, sent, "seed {seed}");
        }
    }

    #[test]
    fn frames_out_of_place_are_refused() {
        let (short, long) = (frames(1, b"ab"), frames(1, b"abc"));
        for order in [[&short[2], &short[0], &short[1]], [&short[0]; 3], [&short[0], &short[1], &long[2]]] {
            let refusal = assemble(&order.map(Vec::as_slice).concat(), || 999).unwrap_err();
            assert!(refusal.contains("unexpected"), "{refusal}");
        }
    }
}
