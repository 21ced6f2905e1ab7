//! Giving consumers and their deliveries back to their queues, as channels or a connection close.

use std::collections::BTreeMap;
use std::future::Future;
use std::sync::Arc;

use super::{Delivered, Deliveries, Feed};
use crate::dispatch::{Departure, Queue, all_applied};

/// All that goes back, by queue. Each queue takes its part in one step, so that no message is passed on
/// to another consumer that is about to go too.
#[must_use = "its messages are lost unless it is released"]
pub struct Departures {
    by_queue: BTreeMap<Arc<Queue>, Vec<Departure>>,
    is_failure: bool,
}

impl Departures {
    /// Nothing so far. With `is_failure`, each message that goes back has used up an attempt.
    pub fn new(is_failure: bool) -> Departures {
        Departures { by_queue: BTreeMap::new(), is_failure }
    }

    /// Adds deliveries that were never settled, and takes them out of the count in `deliveries`.
    pub fn add_unsettled(&mut self, all: impl IntoIterator<Item = Delivered>, deliveries: &mut Deliveries) {
        deliveries.release(all, false, |origin, entries| {
            self.add(origin.acker.queue(), origin.acker.give_up(entries));
        });
    }

    /// Adds a consumer, with the deliveries that it had yet to take.
    pub fn add_consumer(&mut self, feed: Feed) {
        self.add(feed.origin.acker.queue(), feed.subscription.depart());
    }

    fn add(&mut self, queue: &Arc<Queue>, mut departure: Departure) {
        if !self.is_failure {
            departure.mark_blameless();
        }
        self.by_queue.entry(Arc::clone(queue)).or_default().push(departure);
    }

    /// Sends each queue its part at once, and returns a future for their being applied.
    pub fn release(self) -> impl Future<Output = ()> {
        let parts = self.by_queue.into_iter().enumerate();
        all_applied(parts.map(|(earlier, (queue, part))| queue.release_among(earlier, part)).collect())
    }
}
