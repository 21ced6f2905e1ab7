//! What a dispatcher tells those who ask: its counts, and the start of a search.

use std::sync::Arc;

use super::Dispatcher;
use crate::dispatch::stats::{Stats, Totals};
use crate::dispatch::subscriber::Subscriber;
use crate::queue::Survey;

impl Dispatcher {
    /// All that the queue did, for one that is about to end. No direct publisher adds to it afterwards.
    pub(in crate::dispatch) fn final_totals(&mut self) -> Totals {
        self.consumers.reserve_all();
        self.stats().totals
    }

    /// Starts a search, and lists in `holders` who has its unacked messages. Also returns how many of those there are.
    pub(in crate::dispatch) fn survey(
        &mut self,
        first_seq: u64,
        holders: &mut Vec<Option<Arc<Subscriber>>>,
    ) -> (Survey, u64) {
        let (mut survey, mut count) = (self.backlog.survey(first_seq), 0);
        if let Some(fetched) = &mut self.fetches.outstanding {
            fetched.list(&mut survey, 0);
            count += fetched.count();
        }
        holders.push(None);
        for account in self.consumers.iter() {
            let (subscriber, needs_ack) = (Arc::clone(account.subscriber()), account.needs_ack());
            let Some(tracked) = account.tracked() else { continue };
            tracked.list(&mut survey, holders.len() as u32);
            count += if needs_ack { tracked.count() } else { 0 };
            holders.push(Some(subscriber));
        }
        (survey, count)
    }

    pub(in crate::dispatch) fn stats(&mut self) -> Stats {
        let oldest_ready_us = self.backlog.oldest_ready_us(&mut self.step);
        let (backlog, unforwarded) = (&self.backlog, self.step.unforwarded);
        let mut stats = Stats {
            oldest_ready_us,
            is_paused: backlog.is_paused(),
            ready: backlog.ready(),
            behind_key: backlog.behind_key(),
            delayed: backlog.delayed() + unforwarded.count,
            dead_letters_waiting: backlog.unrouted().count
                + if backlog.rules().forwards { 0 } else { unforwarded.count },
            resident_bytes: backlog.resident_bytes() + unforwarded.resident,
            totals: Totals {
                dropped: backlog.dropped(),
                replaced: backlog.replaced(),
                removed: backlog.removed(),
                ..self.totals
            },
            ..Stats::default()
        };
        self.fetches.report(&mut stats, &mut self.step);
        self.consumers.report(&mut stats, &mut self.step);
        self.log.iter().for_each(|log| log.report(&mut stats));
        stats
    }
}
