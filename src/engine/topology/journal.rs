//! Hands a virtual host's changes to the store, and knows whether they are all on disk.

use std::sync::Arc;

use crate::dispatch::Services;
use crate::error::Error;
use crate::store::Op;
use crate::sync::{Counter, Generation};

/// The way from one virtual host to the store.
pub(super) struct Journal {
    services: Arc<Services>,
    /// How many changes have gone to the store.
    recorded: Generation,
    /// How many of them are known to be on disk.
    synced: Counter,
}

impl Journal {
    pub(super) fn new(services: &Arc<Services>) -> Journal {
        Journal {
            services: Arc::clone(services),
            recorded: Generation::default(),
            synced: Counter::default(),
        }
    }

    /// Hands over the records of one change. Must come before readers can see the change.
    pub(super) fn record(&self, ops: Vec<Op>) {
        if !ops.is_empty() {
            self.services.record(ops);
            self.recorded.advance();
        }
    }

    /// If `is_durable`, waits until every change so far is on disk. A repeated declaration waits too, as
    /// whoever made the first may not have had its answer yet. In a cluster it always does, as another
    /// leader may have undone the first by now.
    pub(super) async fn sync_if(&self, is_durable: bool) -> Result<(), Error> {
        let recorded = self.recorded.get();
        if is_durable && (self.synced.get() < recorded || self.services.is_replicated()) {
            self.services.sync().await?;
            self.synced.set(recorded);
        }
        Ok(())
    }
}
