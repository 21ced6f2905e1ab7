//! A connection's output, and what else its channels share that is particular to AMQP.

use futures_channel::oneshot;

use super::codec::Method;
use crate::sync::ReadyList;

/// Input waits while this much of the answers to it does, so a peer that asks and never reads takes
/// bounded memory.
const MAX_UNSENT_ANSWER_BYTES: usize = 4 << 20;

/// The connection's way to its peer and to its own thread. It outlives the session.
pub(super) struct Wire {
    pub(super) out: Vec<u8>,
    pub(super) frame_max: usize,
    pub(super) ready: ReadyList,
    pub(super) now_ms: u64,
    /// At most how much of the output answers input.
    pub(super) answer_bytes: usize,
    /// Short waits, each with the time at which its sender is dropped. The earliest comes first.
    pub(super) timers: Vec<(u64, oneshot::Sender<()>)>,
    pub(super) client: Client,
}

/// What the client can do, and what the server does for it.
#[derive(Clone, Copy, Default)]
pub(super) struct Client {
    pub(super) hears_cancels: bool,
    pub(super) hears_blocks: bool,
    pub(super) hears_refusals: bool,
    pub(super) uncounted_returns: bool,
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
