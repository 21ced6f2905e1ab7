//! What deleted queues and exchanges did, so that the totals of a virtual host and of the engine keep it.

use std::sync::Mutex;

use super::exchange::Exchange;
use crate::dispatch::{Queue, Totals};
use crate::sync::lock;

/// The counters of some queues and exchanges, summed.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    /// Of the queues.
    pub queues: Totals,
    /// Messages published to the exchanges.
    pub published: u64,
    /// Published messages that reached no queue and were dropped.
    pub dropped: u64,
    /// Published messages that reached no queue and were returned.
    pub returned: u64,
}

/// A sum that a queue or exchange joins once it has stopped.
#[derive(Default)]
pub struct PastTraffic(Mutex<Traffic>);

impl PastTraffic {
    /// The sum so far.
    pub fn get(&self) -> Traffic {
        *lock(&self.0)
    }

    pub(super) fn add_queue(&self, queue: &Queue) {
        // What a delaying exchange holds is counted on the exchange, and by the queues that it reaches.
        if let Some(queues) = queue.final_totals().filter(|_| !queue.rules().forwards) {
            self.add(&Traffic { queues, ..Traffic::default() });
        }
    }

    pub(super) fn add_exchange(&self, exchange: &Exchange) {
        let [published, dropped, returned] =
            [&exchange.published, &exchange.dropped, &exchange.returned].map(|counter| counter.get());
        self.add(&Traffic { queues: Totals::default(), published, dropped, returned });
    }

    pub(super) fn add(&self, more: &Traffic) {
        let sum = &mut *lock(&self.0);
        sum.published += more.published;
        sum.dropped += more.dropped;
        sum.returned += more.returned;
        let (sum, more) = (&mut sum.queues, &more.queues);
        *sum = Totals {
            published: sum.published + more.published,
            published_directly: sum.published_directly + more.published_directly,
            delivered: sum.delivered + more.delivered,
            delivered_auto_ack: sum.delivered_auto_ack + more.delivered_auto_ack,
            got: sum.got + more.got,
            got_auto_ack: sum.got_auto_ack + more.got_auto_ack,
            got_nothing: sum.got_nothing + more.got_nothing,
            redelivered: sum.redelivered + more.redelivered,
            acked: sum.acked + more.acked,
            dead_lettered: sum.dead_lettered + more.dead_lettered,
            unroutable: sum.unroutable + more.unroutable,
            dropped: sum.dropped + more.dropped,
            duplicates: sum.duplicates + more.duplicates,
            replaced: sum.replaced + more.replaced,
            removed: sum.removed + more.removed,
        };
    }
}
