//! Output that holds large bodies, which are framed a piece at a time as the socket takes them.
//!
//! A body that goes to a thousand slow consumers therefore stays one body in memory.

use std::collections::VecDeque;

use super::codec::{FRAME_OVERHEAD_BYTES, put_body};
use crate::message::Message;

/// About how much of a body is framed at a time. One that is no longer than this is framed whole.
pub(super) const PIECE_BYTES: usize = 256 << 10;

/// All of a connection's output up to the end of its last large body.
pub(super) struct LargeOutput {
    /// What is being written. The connection's owner removes what it has written.
    pub(super) front: Vec<u8>,
    parts: VecDeque<Part>,
    /// The length of `parts` on the wire.
    part_bytes: usize,
    /// How much of that is in bodies that are on the meter by themselves.
    pub(super) metered_bytes: usize,
    frame_max: usize,
}

enum Part {
    Frames(Vec<u8>),
    Body { message: Message, channel: u16, framed_bytes: usize },
}

impl LargeOutput {
    /// `frames` are the output so far. They stay where they are, as some may have been written.
    pub(super) fn new(frames: Vec<u8>, channel: u16, message: &Message, frame_max: usize) -> LargeOutput {
        let mut output =
            LargeOutput { front: frames, parts: VecDeque::new(), part_bytes: 0, metered_bytes: 0, frame_max };
        output.push(Vec::new(), channel, message);
        output.advance();
        output
    }

    /// Adds `frames`, and then the body of `message`.
    pub(super) fn push(&mut self, frames: Vec<u8>, channel: u16, message: &Message) {
        let body_bytes = message.body().len();
        self.part_bytes +=
            frames.len() + body_bytes + body_bytes.div_ceil(self.payload_bytes()) * FRAME_OVERHEAD_BYTES;
        self.metered_bytes += message.metered_bytes();
        self.parts.extend((!frames.is_empty()).then_some(Part::Frames(frames)));
        self.parts.push_back(Part::Body { message: message.clone(), channel, framed_bytes: 0 });
    }

    /// How many bytes it has yet to give.
    pub(super) fn len(&self) -> usize {
        self.front.len() + self.part_bytes
    }

    /// Appends the next piece to `front`, if there is one.
    pub(super) fn advance(&mut self) {
        let (before, piece_bytes) =
            (self.front.len(), PIECE_BYTES / self.payload_bytes() * self.payload_bytes());
        match self.parts.pop_front() {
            None => {}
            Some(Part::Frames(frames)) => self.front.extend(frames),
            Some(Part::Body { message, channel, framed_bytes }) => {
                let end = message.body().len().min(framed_bytes + piece_bytes);
                put_body(&mut self.front, channel, &message.body()[framed_bytes..end], self.frame_max);
                self.metered_bytes -= (end - framed_bytes).min(message.metered_bytes());
                if end < message.body().len() {
                    self.parts.push_front(Part::Body { message, channel, framed_bytes: end });
                }
            }
        }
        self.part_bytes -= self.front.len() - before;
    }

    fn payload_bytes(&self) -> usize {
        self.frame_max - FRAME_OVERHEAD_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pieces_are_the_frames_of_the_whole_and_none_is_large() {
        let mut random = fastrand::Rng::with_seed(1);
        for frame_max in [4096, 5000, 131_072] {
            let bodies = [PIECE_BYTES + 1, 4 * (frame_max - 8), 3 * PIECE_BYTES];
            let messages =
                bodies.map(|bytes| Message::from(Vec::from_iter((0..bytes).map(|_| random.u8(..)))));
            let mut expected = b"first".to_vec();
            let mut output = LargeOutput::new(expected.clone(), 1, &messages[0], frame_max);
            put_body(&mut expected, 1, messages[0].body(), frame_max);
            for (message, frames) in messages[1..].iter().zip(["", "between"]) {
                output.push(frames.into(), 2, message);
                expected.extend(frames.bytes());
                put_body(&mut expected, 2, message.body(), frame_max);
            }

            let mut written = Vec::new();
            while !output.front.is_empty() {
                assert_eq!(written.len() + output.len(), expected.len());
                assert!(output.front.len() < PIECE_BYTES + 1024);
                written.append(&mut output.front);
                output.advance();
            }
            assert!(written == expected && output.len() == 0);
        }
    }
}
