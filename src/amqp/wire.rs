//! A connection's output, and what else its channels share that is particular to AMQP.

use futures_channel::oneshot;

use super::codec::Method;
use crate::sync::ReadyList;

/// No input is read while this many bytes of answers are unsent, so a peer that asks and never reads
/// takes bounded memory.
const MAX_UNSENT_ANSWER_BYTES: usize = 4 << 20;

/// A connection's output and wake-ups, and what was agreed with its client. It outlives the session.
pub(super) struct Wire {
    pub(super) out: Vec<u8>,
    pub(super) frame_max: usize,
    pub(super) ready: ReadyList,
    pub(super) now_ms: u64,
    /// An upper bound on the bytes in `out` that answer requests, as opposed to deliveries.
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
    pub(super) nack_duplicates: bool,
    pub(super) live_prefetch: bool,
    pub(super) has_other_loops: bool,
}

impl Wire {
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
