//! What a queue reports of itself and of its consumers.

use std::sync::Arc;

use super::subscriber::Subscriber;
use crate::queue::Tally;

/// What a queue holds now, and what it has done.
#[derive(Clone, Default)]
pub struct Stats {
    /// Messages that wait for a consumer, those behind a key included.
    pub ready: Tally,
    /// Those of them that wait for another of their key.
    pub behind_key: u64,
    /// Messages that wait out a delay or a retry, and `dead_letters_waiting`.
    pub delayed: u64,
    /// Dead letters that have reached no queue yet: under `at-least-once`, or because they wait their turn.
    pub dead_letters_waiting: u64,
    /// Messages that are out and not settled.
    pub unacked: u64,
    /// Their body bytes.
    pub unacked_bytes: u64,
    /// Roughly the memory that the queue takes.
    pub resident_bytes: u64,
    /// Whether deliveries are stopped.
    pub is_paused: bool,
    /// For how long the oldest ready message has been in the queue.
    pub oldest_ready_us: Option<u64>,
    /// For how long the oldest unacked message has been out.
    pub oldest_unacked_us: Option<u64>,
    /// Since the engine started.
    pub totals: Totals,
    /// Those that are not cancelled, in the order of the round robin.
    pub consumers: Vec<ConsumerStats>,
    /// Present for a stream. All that it keeps counts as ready, with the size of its records, and nothing as unacked.
    pub stream: Option<Box<StreamStats>>,
}

/// What only a stream has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StreamStats {
    /// The offset of the oldest message that is kept. It is `next_offset` if there is none.
    pub first_offset: u64,
    /// The offset that the next message will get.
    pub next_offset: u64,
    /// How often a reader has missed a message that retention had taken, since the engine started.
    pub skipped: u64,
    /// By name.
    pub groups: Vec<GroupStats>,
}

/// One group of a stream's readers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupStats {
    /// Its name.
    pub name: Arc<str>,
    /// Its place: all before this offset is acked.
    pub offset: u64,
    /// How many messages the stream keeps from there on.
    pub lag: u64,
    /// How many consumers it has. One is active, and the others stand by.
    pub consumers: u32,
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
    /// Messages that later ones with their value have replaced.
    pub replaced: u64,
    /// Messages that were removed or redriven by a condition.
    pub removed: u64,
}

impl Totals {
    /// What the library shows: published, delivered, redelivered, acked, dead-lettered, dropped and duplicates.
    pub fn summary(&self) -> [u64; 7] {
        let unacked = self.delivered_auto_ack + self.got_auto_ack;
        let (delivered, acked) = (self.delivered + self.got + unacked, self.acked + unacked);
        let dropped = self.dropped + self.unroutable;
        [self.published, delivered, self.redelivered, acked, self.dead_lettered, dropped, self.duplicates]
    }
}

/// One consumer's counts.
#[derive(Clone)]
pub struct ConsumerStats {
    /// The consumer.
    pub subscriber: Arc<Subscriber>,
    /// Its prefetch now, or zero for none.
    pub prefetch: u32,
    /// What it holds.
    pub unacked: u64,
    /// All that it was ever sent.
    pub delivered: u64,
    /// Whether it could take another message.
    pub state: ConsumerState,
    /// On a stream, how many messages lie ahead of it, unless it stands by.
    pub lag: Option<u64>,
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
    /// Another is the single active consumer, or the active one of its group.
    Standby,
}

impl ConsumerStats {
    /// False while it stands by for a single active consumer, or its AMQP channel is paused.
    pub fn is_active(&self) -> bool {
        !matches!(self.state, ConsumerState::Standby | ConsumerState::Paused)
    }
}
