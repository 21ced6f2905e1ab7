//! A connection's output, and what else its channels share that is particular to AMQP.

use std::sync::Arc;

use futures_channel::oneshot;

use super::codec::{BASIC_CLASS, ContentHeader, Method, put_content};
use super::large::{LargeOutput, PIECE_BYTES};
use crate::message::Message;
use crate::sync::{Meter, ReadyList};

/// No input is read while this many bytes of answers are unsent, so a peer that asks and never reads
/// takes bounded memory.
const MAX_UNSENT_ANSWER_BYTES: usize = 4 << 20;
/// While memory is plentiful, a body up to this size is framed whole, which takes fewer writes.
const WHOLE_BYTES: usize = 2 << 20;

/// A connection's output and wake-ups, and what was agreed with its client. It outlives the session.
pub(super) struct Wire {
    /// Where frames are appended.
    pub(super) out: Vec<u8>,
    /// What goes out before `out`, while a large body is on its way.
    pub(super) large: Option<Box<LargeOutput>>,
    /// The engine's memory.
    pub(super) meter: Arc<Meter>,
    pub(super) frame_max: usize,
    pub(super) ready: ReadyList,
    pub(super) now_ms: u64,
    /// An upper bound on the unsent bytes that answer requests, as opposed to deliveries.
    pub(super) answer_bytes: usize,
    /// Short waits, each with the time at which its sender is dropped. The earliest comes first.
    pub(super) timers: Vec<(u64, oneshot::Sender<()>)>,
    pub(super) client: Client,
}

/// What the client's capabilities ask for, and the server's settings for it.
#[derive(Clone, Copy, Default)]
pub(super) struct Client {
    pub(super) wants_cancel_notices: bool,
    pub(super) wants_blocked_notices: bool,
    pub(super) wants_login_refusal: bool,
    pub(super) uncounted_returns: bool,
    /// Whether it is a remote handle of the library.
    pub(super) is_library: bool,
    pub(super) nack_duplicates: bool,
    pub(super) live_prefetch: bool,
    pub(super) has_other_loops: bool,
}

impl Wire {
    /// How long the output is.
    #[inline(always)]
    pub(super) fn unsent_bytes(&self) -> usize {
        self.out.len() + self.large.as_ref().map_or(0, |large| large.len())
    }

    /// The first part of the output. The next part takes its place once it has been emptied.
    #[inline(always)]
    pub(super) fn front(&mut self) -> &mut Vec<u8> {
        if self.large.as_ref().is_some_and(|large| large.front.is_empty()) {
            self.advance();
        }
        self.large.as_mut().map_or(&mut self.out, |large| &mut large.front)
    }

    #[cold]
    fn advance(&mut self) {
        self.large.iter_mut().for_each(|large| large.advance());
        if let Some(LargeOutput { mut front, .. }) = self.large.take_if(|it| it.len() == 0).map(|it| *it) {
            // This keeps the larger buffer in use.
            front.append(&mut self.out);
            self.out = front;
        }
    }

    /// Whether the body of `message` must go through [`send_content`](Wire::send_content).
    #[inline(always)]
    pub(super) fn is_large(&self, message: &Message) -> bool {
        let body_bytes = message.body().len();
        body_bytes > PIECE_BYTES && (body_bytes > WHOLE_BYTES || self.meter.is_half_full())
    }

    /// Sends the header and the body of `message`.
    #[inline(never)]
    pub(super) fn send_content(&mut self, channel: u16, message: &Message) {
        let (properties, body) = (message.head().properties, message.body());
        if !self.is_large(message) {
            return put_content(&mut self.out, channel, properties, body, self.frame_max);
        }
        let header = ContentHeader { class_id: BASIC_CLASS, body_bytes: body.len() as u64, properties };
        header.encode(channel, &mut self.out);
        let frames = std::mem::take(&mut self.out);
        match &mut self.large {
            Some(large) => large.push(frames, channel, message),
            None => self.large = Some(Box::new(LargeOutput::new(frames, channel, message, self.frame_max))),
        }
    }

    /// A future that ends after `wait_ms`, and never before the loop's next pass.
    pub(super) fn sleep(&mut self, wait_ms: u64) -> oneshot::Receiver<()> {
        let ((timer, over), end_ms) = (oneshot::channel(), self.now_ms + wait_ms);
        self.timers.insert(self.timers.partition_point(|(other_ms, _)| *other_ms <= end_ms), (end_ms, timer));
        over
    }

    /// How many more bytes of answers may be added before some are written.
    #[inline]
    pub(super) fn answer_room(&self) -> usize {
        MAX_UNSENT_ANSWER_BYTES.saturating_sub(self.answer_bytes)
    }

    #[inline(always)]
    pub(super) fn send(&mut self, channel: u16, method: Method<'_>) {
        method.encode(channel, &mut self.out);
    }
}
