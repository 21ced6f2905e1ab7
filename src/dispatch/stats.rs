//! A queue's counts, as they stand in its turn.

use std::sync::Arc;

use super::Queue;
use super::link::Link;
use super::questions::Answer;
use super::run::{Core, Run};
use crate::queue::Tally;
use crate::sync::Want;

/// What a queue holds now, and what it has done.
#[derive(Clone, Default)]
pub struct Stats {
    /// Messages that wait for a consumer, those behind a key included.
    pub ready: Tally,
    /// Those of them that wait for another of their key.
    pub behind_key: u64,
    /// Messages that wait out a delay or a retry, and `dead_letters_waiting`.
    pub delayed: u64,
    /// Dead letters that have reached no queue yet, under `at-least-once`.
    pub dead_letters_waiting: u64,
    /// Messages that are out and not settled.
    pub unacked: u64,
    /// Their body bytes.
    pub unacked_bytes: u64,
    /// Roughly the memory that the queue takes.
    pub resident_bytes: u64,
    /// Since the engine started.
    pub totals: Totals,
    /// Those that are not cancelled, in the order of their slots.
    pub consumers: Vec<ConsumerStats>,
}

/// Counts that only grow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// Messages sent to the queue, taken or not.
    pub published: u64,
    /// Those of them that the library sent with no exchange.
    pub published_directly: u64,
    /// Deliveries to consumers that ack.
    pub delivered: u64,
    /// Deliveries to consumers that do not.
    pub delivered_auto_ack: u64,
    /// Fetches that are to be acked.
    pub got: u64,
    /// Fetches that are not.
    pub got_auto_ack: u64,
    /// Fetches that found no message.
    pub got_nothing: u64,
    /// Deliveries and fetches of a message that had been out before.
    pub redelivered: u64,
    /// Acks from consumers that ack, and of fetches.
    pub acked: u64,
    /// Dead letters that reached a queue.
    pub dead_lettered: u64,
    /// Dead letters, or the messages of a delaying exchange, that reached no queue and were dropped.
    pub unroutable: u64,
    /// Messages that were rejected, expired, pushed out or came back too often, with no dead-letter exchange.
    pub dropped: u64,
    /// Messages that were dropped as duplicates.
    pub duplicates: u64,
}

/// One consumer's counts.
#[derive(Clone)]
pub struct ConsumerStats {
    /// The consumer.
    pub link: Arc<Link>,
    /// Its prefetch now, or zero for none.
    pub prefetch: u32,
    /// What it holds.
    pub unacked: u64,
    /// All that it was ever sent.
    pub delivered: u64,
    /// Whether it could take another message.
    pub state: ConsumerState,
}

/// Whether a consumer could take another message, and why not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConsumerState {
    /// It could.
    Ready,
    /// It holds as much as its own or its shared prefetch allows.
    AtPrefetch,
    /// It does not take what is in its ring: a slow socket or a busy thread.
    Slow,
    /// Its channel has paused the flow.
    Paused,
    /// Another is the single active consumer.
    Standby,
}

impl Queue {
    /// The counts.
    pub fn stats(self: &Arc<Queue>) -> Answer<Stats> {
        self.ask(|run| Ok(run.stats()))
    }
}

impl Run<'_> {
    pub(super) fn stats(&mut self) -> Stats {
        let Core { backlog, consumers, totals, got, got_bytes, .. } = &mut *self.core;
        let mut stats: Stats = Stats {
            ready: backlog.ready(),
            behind_key: backlog.behind_key(),
            delayed: backlog.delayed(),
            dead_letters_waiting: backlog.unrouted().count,
            unacked: *got,
            unacked_bytes: *got_bytes,
            resident_bytes: backlog.resident_bytes(),
            totals: Totals { dropped: backlog.dropped(), ..*totals },
            consumers: Vec::with_capacity(consumers.count as usize),
        };
        for (_, slot) in &mut consumers.slots {
            slot.refresh();
            stats.unacked += slot.in_flight();
            stats.unacked_bytes += slot.bytes_in_flight();
            stats.totals.acked += slot.acks();
            if slot.ring.is_none() {
                continue;
            }
            let is_window_full: bool =
                slot.link.spec.window.as_ref().is_some_and(|window| window.0.is_full());
            let state: ConsumerState = match slot.lacks(1) {
                _ if slot.paused => ConsumerState::Paused,
                Some(Want::Credit) => ConsumerState::AtPrefetch,
                Some(Want::Space) => ConsumerState::Slow,
                None if is_window_full => ConsumerState::AtPrefetch,
                None => ConsumerState::Ready,
            };
            let (prefetch, unacked, delivered) = (slot.prefetch(), slot.in_flight(), slot.delivered);
            stats.consumers.push(ConsumerStats {
                link: Arc::clone(&slot.link),
                prefetch,
                unacked,
                delivered,
                state,
            });
        }
        for consumer in
            stats.consumers.iter_mut().filter(|consumer| consumers.is_standby(consumer.link.place.slot))
        {
            consumer.state = ConsumerState::Standby;
        }
        stats
    }
}
