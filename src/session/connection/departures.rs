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
        let mut all = all.into_iter().inspect(|it| deliveries.release_one(&it.entry, false)).peekable();
        while let Some(Delivered { entry, origin, .. }) = all.next() {
            let queue = origin.acker.queue();
            let part = self.by_queue.entry(Arc::clone(queue)).or_default();
            // Deliveries follow one another in one list, however their consumers took turns.
            let mut departure = part.pop_if(|last| !last.has_consumer()).unwrap_or_default();
            departure.add(&origin.acker, entry);
            while let Some(next) = all.next_if(|next| Arc::ptr_eq(next.origin.acker.queue(), queue)) {
                departure.add(&next.origin.acker, next.entry);
            }
            part.push(departure);
        }
    }

    /// Adds a consumer, with the deliveries that it had yet to take.
    pub fn add_consumer(&mut self, feed: Feed) {
        let queue = Arc::clone(feed.origin.acker.queue());
        self.by_queue.entry(queue).or_default().push(feed.subscription.depart());
    }

    /// Sends each queue its part at once, and returns a future for their being applied.
    pub fn release(mut self) -> impl Future<Output = ()> {
        if !self.is_failure {
            self.by_queue.values_mut().flatten().for_each(Departure::mark_blameless);
        }
        let parts = self.by_queue.into_iter().enumerate();
        all_applied(parts.map(|(earlier, (queue, part))| queue.release_among(earlier, part)).collect())
    }
}
