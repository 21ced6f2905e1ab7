//! Getting messages to their queues in batches or in a transaction, and keeping a publisher's pace.

mod outbox;
mod transaction;

use std::sync::Arc;

pub use outbox::{Outbox, Run};
pub use transaction::Transaction;

use crate::dispatch::{Queue, Services};

/// Whether a publisher that has just sent to `queue` should wait for [`catch_up`].
#[inline]
pub fn is_ahead(services: &Services, queue: &Queue) -> bool {
    queue.is_inbox_full() || services.is_store_behind()
}

/// Waits until `queue` and the store have dealt with all that they were sent.
pub async fn catch_up(services: &Services, queue: &Arc<Queue>) {
    // A failure is for the messages' own receipts to report.
    drop(queue.catch_up().await);
    services.keep_pace().await;
}
