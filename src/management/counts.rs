//! The numbers that describe a queue, and that add up to those of a virtual host or the broker.

use std::ops::Index;

use super::json::{Depths, ExchangeStats, MessageStats, RoutingStats};
use super::rates::Rated;
use crate::engine::queues::{Stats, Totals};
use crate::engine::topology::{Exchange, Traffic};

pub(super) const COUNTS: usize = Count::Returned as usize + 1;

/// One number. Those before `Enqueued` are gauges, and the rest are counters, which only grow.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Count {
    Ready,
    Unacked,
    Delayed,
    ReadyBytes,
    UnackedBytes,
    MemoryBytes,
    Consumers,
    /// Those of `Delayed` that are dead letters with no queue to go to yet.
    DeadLettersWaiting,
    /// Queues whose dead-letter exchange does not exist.
    MissingDeadLetterExchange,
    /// Queues that are paused.
    Paused,
    /// The ages of the oldest messages, which add up to the highest.
    OldestReadyMs,
    OldestUnackedMs,
    /// Once for each queue that a message goes to.
    Enqueued,
    Delivered,
    DeliveredAutoAck,
    Got,
    GotAutoAck,
    GotNothing,
    Redelivered,
    Acked,
    /// Dead letters that reached a queue.
    DeadLettered,
    /// Dead letters that reached none.
    DeadLettersDropped,
    /// Messages that died in a queue with no dead-letter exchange.
    Discarded,
    Duplicates,
    /// Messages that later ones with their value have replaced.
    Replaced,
    /// Messages that were removed or redriven by a condition.
    Removed,
    /// Messages that an exchange got from another, or as dead letters.
    ForwardedIn,
    /// Those of `ForwardedIn` that went on.
    ForwardedOut,
    /// Once for each message that a client sends.
    Published,
    /// Published messages that reached no queue and were dropped.
    Dropped,
    /// Published messages that reached no queue and were returned.
    Returned,
}

/// A value for every [`Count`].
#[derive(Clone, Copy, Default)]
pub(super) struct Counts(pub(super) [u64; COUNTS]);

/// Every [`Count`] with its rate.
#[derive(Clone, Copy, Default)]
pub(super) struct RatedCounts(pub(super) [Rated; COUNTS]);

impl Index<Count> for Counts {
    type Output = u64;

    fn index(&self, count: Count) -> &u64 {
        &self.0[count as usize]
    }
}

impl Index<Count> for RatedCounts {
    type Output = Rated;

    fn index(&self, count: Count) -> &Rated {
        &self.0[count as usize]
    }
}

impl Counts {
    const FIRST_COUNTER: usize = Count::Enqueued as usize;

    pub(super) fn of_queue(stats: &Stats, lacks_dead_letter_exchange: bool) -> Counts {
        Counts::of_totals(&stats.totals).with([
            (Count::Ready, stats.ready.count),
            (Count::Unacked, stats.unacked),
            (Count::Delayed, stats.delayed),
            (Count::ReadyBytes, stats.ready.body_bytes),
            (Count::UnackedBytes, stats.unacked_bytes),
            (Count::DeadLettersWaiting, stats.dead_letters_waiting),
            (Count::MissingDeadLetterExchange, lacks_dead_letter_exchange.into()),
            (Count::Paused, stats.is_paused.into()),
            (Count::OldestReadyMs, stats.oldest_ready_us.unwrap_or(0) / 1000),
            (Count::OldestUnackedMs, stats.oldest_unacked_us.unwrap_or(0) / 1000),
            (Count::MemoryBytes, stats.resident_bytes),
            (Count::Consumers, stats.consumers.len() as u64),
        ])
    }

    /// Of the hidden queue in which a delaying exchange holds messages. They have reached no queue yet.
    pub(super) fn of_holding_queue(stats: &Stats) -> Counts {
        Counts::default().with([(Count::Delayed, stats.delayed + stats.ready.count)])
    }

    fn of_totals(totals: &Totals) -> Counts {
        Counts::default().with([
            (Count::Enqueued, totals.published),
            (Count::Delivered, totals.delivered),
            (Count::DeliveredAutoAck, totals.delivered_auto_ack),
            (Count::Got, totals.got),
            (Count::GotAutoAck, totals.got_auto_ack),
            (Count::GotNothing, totals.got_nothing),
            (Count::Redelivered, totals.redelivered),
            (Count::Acked, totals.acked),
            (Count::DeadLettered, totals.dead_lettered),
            (Count::DeadLettersDropped, totals.unroutable),
            (Count::Discarded, totals.dropped),
            (Count::Duplicates, totals.duplicates),
            (Count::Replaced, totals.replaced),
            (Count::Removed, totals.removed),
            (Count::Published, totals.published_directly),
        ])
    }

    pub(super) fn of_exchange(exchange: &Exchange) -> Counts {
        Counts::default().with([
            (Count::Dropped, exchange.dropped.get()),
            (Count::Returned, exchange.returned.get()),
            (Count::Published, exchange.published.get()),
            (Count::ForwardedIn, exchange.forwarded_in.get()),
            (Count::ForwardedOut, exchange.forwarded_out.get()),
        ])
    }

    /// Of the queues and exchanges that have been deleted.
    pub(super) fn of_past(past: &Traffic) -> Counts {
        let mut counts = Counts::of_totals(&past.queues);
        counts.add(&Counts::default().with([
            (Count::Published, past.published),
            (Count::Dropped, past.dropped),
            (Count::Returned, past.returned),
        ]));
        counts
    }

    fn with<const N: usize>(mut self, values: [(Count, u64); N]) -> Counts {
        for (count, value) in values {
            self.0[count as usize] = value;
        }
        self
    }

    pub(super) fn add(&mut self, other: &Counts) {
        let ages = [Count::OldestReadyMs, Count::OldestUnackedMs].map(|age| (age, self[age].max(other[age])));
        self.0.iter_mut().zip(other.0).for_each(|(sum, value)| *sum += value);
        *self = self.with(ages);
    }

    pub(super) fn counters(&mut self) -> &mut [u64] {
        &mut self.0[Counts::FIRST_COUNTER..]
    }

    /// Whether anything has happened that could have a rate.
    pub(super) fn is_used(&self) -> bool {
        self.0[Counts::FIRST_COUNTER..].iter().any(|count| *count > 0)
    }

    /// Deliveries and fetches of every sort.
    pub(super) fn deliveries(&self) -> u64 {
        self[Count::Delivered] + self[Count::DeliveredAutoAck] + self[Count::Got] + self[Count::GotAutoAck]
    }
}

impl From<Counts> for RatedCounts {
    /// With every rate at zero.
    fn from(counts: Counts) -> RatedCounts {
        RatedCounts(counts.0.map(Rated::still))
    }
}

impl RatedCounts {
    pub(super) fn add(&mut self, other: &RatedCounts) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, rated)| *sum = *sum + rated);
    }

    /// Whether the rates are known. `None` if nothing has happened that could have one.
    pub(super) fn is_measured(&self) -> Option<bool> {
        Rated::are_measured(&self.0[Counts::FIRST_COUNTER..])
    }

    pub(super) fn without_rates(&self) -> Counts {
        Counts(self.0.map(|rated| rated.count))
    }

    /// Replaces the counts, and keeps the rates.
    pub(super) fn set_counts(&mut self, counts: Counts) {
        self.0.iter_mut().zip(counts.0).for_each(|(rated, count)| rated.count = count);
    }

    pub(super) fn depths(&self) -> Depths {
        Depths::default()
            .messages(self[Count::Ready] + self[Count::Unacked] + self[Count::Delayed])
            .messages_ready(self[Count::Ready])
            .messages_unacknowledged(self[Count::Unacked])
            .messages_delayed(self[Count::Delayed])
    }

    /// The `message_stats` of a queue.
    pub(super) fn queue_stats(&self) -> MessageStats {
        let consumed = self[Count::Delivered] + self[Count::DeliveredAutoAck];
        MessageStats::default()
            .publish(self[Count::Enqueued])
            .deliver(self[Count::Delivered])
            .deliver_no_ack(self[Count::DeliveredAutoAck])
            .get(self[Count::Got])
            .get_no_ack(self[Count::GotAutoAck])
            .get_empty(self[Count::GotNothing])
            .deliver_get(consumed + self[Count::Got] + self[Count::GotAutoAck])
            .redeliver(self[Count::Redelivered])
            .ack(self[Count::Acked])
            .dead_letter(self[Count::DeadLettered])
            .drop_dead_letter(self[Count::DeadLettersDropped])
            .drop_duplicate(self[Count::Duplicates])
            .discard(self[Count::Discarded])
    }

    /// The `message_stats` of a virtual host or the broker.
    pub(super) fn total_stats(&self) -> MessageStats {
        MessageStats {
            routing: Some(self.routing_stats()),
            ..self.queue_stats().publish(self[Count::Published])
        }
    }

    pub(super) fn routing_stats(&self) -> RoutingStats {
        RoutingStats::default()
            .drop_unroutable(self[Count::Dropped])
            .return_unroutable(self[Count::Returned])
            .enqueue(self[Count::Enqueued])
    }

    /// The `message_stats` of an exchange.
    pub(super) fn exchange_stats(&self) -> ExchangeStats {
        let (all, kept) =
            (self[Count::Published], self[Count::Dropped] + self[Count::Returned] + self[Count::Delayed]);
        ExchangeStats::default()
            .publish_in(all)
            .forward_in(self[Count::ForwardedIn])
            .forward_out(self[Count::ForwardedOut])
            .publish_out(all - kept)
            .drop_unroutable(self[Count::Dropped])
            .return_unroutable(self[Count::Returned])
    }
}
