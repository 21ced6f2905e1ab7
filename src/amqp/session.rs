//! What the channels of an open connection share.

use std::future::Future;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;

use futures_channel::oneshot;

use super::codec::Method;
use super::fault::Fault;
use super::feeds::{Feeds, Origin};
use super::registry::ConnectionInfo;
use crate::dispatch::Acks;
use crate::engine::Core;
use crate::engine::access::{Right, User};
use crate::engine::publish::Outbox;
use crate::engine::topology::{Caller, Vhost};
use crate::sync::{Gauge, ReadyList};

/// Input waits while this much of the answers to it does, so a peer that asks and never reads takes
/// bounded memory.
const MAX_UNSENT_ANSWER_BYTES: usize = 4 << 20;

pub(super) type Pending<T> = Pin<Box<dyn Future<Output = T>>>;

/// What has woken a connection.
#[derive(Clone, Copy)]
pub(super) enum Key {
    /// Channel 0 is the connection itself.
    Channel(u16),
    Feed(usize),
}

impl From<Key> for usize {
    fn from(key: Key) -> usize {
        match key {
            Key::Channel(number) => usize::from(number) * 2,
            Key::Feed(index) => index * 2 + 1,
        }
    }
}

impl From<usize> for Key {
    #[inline]
    fn from(key: usize) -> Key {
        if key.is_multiple_of(2) { Key::Channel((key / 2) as u16) } else { Key::Feed(key / 2) }
    }
}

/// The connection's way to its peer and to its own thread. It outlives the session.
pub(super) struct Wire {
    pub(super) out: Vec<u8>,
    pub(super) frame_max: usize,
    pub(super) ready: ReadyList,
    pub(super) now_ms: u64,
    /// At most how much of the output answers input.
    pub(super) answer_bytes: usize,
}

pub(super) struct Session {
    pub(super) core: Arc<Core>,
    pub(super) vhost: Arc<Vhost>,
    pub(super) user: Arc<User>,
    pub(super) info: Arc<ConnectionInfo>,
    pub(super) feeds: Feeds,
    /// Publishes and acks are gathered for one channel at a time, and never both at once.
    pub(super) outbox: Outbox,
    pub(super) acks: Acks,
    pub(super) acks_for: Option<Rc<Origin>>,
    /// While there is one, no more input is taken.
    pub(super) pace: Option<Pending<()>>,
    /// The weight of unsettled deliveries and of half-received messages.
    pub(super) held_bytes: u64,
    /// The announced sizes of the bodies that are half received.
    pub(super) expected_bytes: u64,
    pub(super) gauge: Gauge,
    /// Short waits, each with its end.
    pub(super) naps: Vec<(u64, oneshot::Sender<()>)>,
    /// Whether an alarm holds one of the channels.
    pub(super) is_blocked: bool,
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

impl Session {
    pub(super) fn caller(&self) -> Caller {
        Some(self.info.id)
    }

    pub(super) fn check(&self, right: Right, noun: &str, name: &str) -> Result<(), Fault> {
        Ok(self.user.check(&self.vhost, right, noun, name)?)
    }

    /// Returns the credit of the gathered acks. A flush must follow before the read is over.
    #[inline]
    pub(super) fn stage_acks(&mut self) {
        if let Some(origin) = self.acks_for.take() {
            origin.handle.stage(&mut self.acks);
        }
    }

    #[inline]
    pub(super) fn flush_acks(&mut self) {
        self.stage_acks();
        self.acks.resume();
    }

    /// Makes room for a body that is about to come. An alarm cannot stop one that has begun, so without
    /// a limit each channel could add a whole body past it.
    pub(super) fn expect_body(&mut self, bytes: u64) -> Result<(), Fault> {
        let limit: u64 = self.core.max_body_bytes as u64 + self.core.services.meter.limit() / 2;
        if self.expected_bytes + bytes > limit {
            return Err(Fault::precondition(format_args!(
                "the connection's unfinished messages would take more than {limit} bytes; send fewer at once"
            )));
        }
        self.expected_bytes += bytes;
        Ok(())
    }

    /// Whether the client holds so much unsettled that it gets no more until it settles some. Without
    /// this, a consumer with no prefetch would pull a backlog of any size into memory.
    #[inline]
    pub(super) fn is_stuffed(&self) -> bool {
        self.held_bytes > self.core.services.meter.limit() / 2
    }
}
