//! What all the queues of one engine share: the clock, the store and the memory meter.

use std::sync::Arc;

use crate::error::{Error, ErrorKind};
use crate::queue::Clock;
use crate::store::{BACKLOG_BYTES, Batch, Fence, Health, Op, Store};
use crate::sync::{Activity, Counter, Meter, Receipt};

/// Work that comes in bursts waits for a store that has more than this to write. Every confirm waits behind it.
const BURST_BYTES: usize = BACKLOG_BYTES / 16;

/// What all the queues of one engine share.
pub struct Services {
    /// The time.
    pub clock: Arc<dyn Clock>,
    /// A reading of `clock` that all queues share, or zero. The timers set it to zero once it is old.
    pub sample_us: Arc<Counter>,
    /// The log on disk, unless the engine is in memory.
    pub store: Option<Store>,
    /// The memory that messages take.
    pub meter: Arc<Meter>,
    /// The next id for a scope or a group. Never zero.
    pub ids: Counter,
    /// Where sequence numbers start: above all of any earlier run.
    pub first_seq: u64,
    /// Wakes whoever keeps a history of the queues.
    pub activity: Activity,
}

impl Services {
    /// Hands records to the store, and returns a receipt for their sync. Without a store it is
    /// complete at once.
    pub fn record(&self, ops: Vec<Op>) -> Receipt {
        let receipt: Receipt = Receipt::default();
        if let Some(store) = self.store.as_ref().filter(|_| !ops.is_empty()) {
            store.submit(&mut Batch { ops, shares: vec![receipt.share()] });
        }
        receipt
    }

    /// Waits until everything handed to the store so far is on disk.
    pub async fn sync(&self) -> Result<(), Error> {
        Services::synced(self.record(vec![Op::Barrier])).await
    }

    /// See [`Store::fence`]. Whoever answers a publisher holds this while it hands out the shares of `receipt`.
    #[inline]
    pub fn fence(&self, receipt: &Receipt) -> Option<Fence<'_>> {
        self.store.as_ref()?.fence(receipt)
    }

    /// Whether a cluster stands between the engine and its store.
    pub fn is_replicated(&self) -> bool {
        self.store.as_ref().is_some_and(Store::is_front)
    }

    /// Waits for a receipt of [`record`](Services::record).
    pub async fn synced(receipt: Receipt) -> Result<(), Error> {
        match receipt.verdict().await.failed {
            true => {
                Err(Error::new(ErrorKind::Io, "the change could not be written to disk; the log says why"))
            }
            false => Ok(()),
        }
    }

    /// Whether there is a store that would soon write whatever more it was given.
    pub(super) fn has_store_room(&self) -> bool {
        self.store.as_ref().is_some_and(|store| store.health() == Health::Good) && !self.is_store_behind()
    }

    /// Whether the store has much to write and may have no way to, so that more would only pile up in memory.
    pub(super) fn is_store_stuck(&self) -> bool {
        self.is_store_behind() && self.store.as_ref().is_some_and(|store| store.health() != Health::Good)
    }

    /// Waits for the store, if it is [behind](Services::is_store_behind).
    pub async fn keep_pace(&self) {
        if self.is_store_behind() {
            // A failure is for the messages' own receipts to report.
            drop(self.sync().await);
        }
    }

    /// Like [`keep_pace`](Services::keep_pace) between two bursts of small records, which take the store far longer
    /// than their size suggests.
    pub async fn end_burst(&self) {
        if self.has_unwritten_burst() {
            drop(self.sync().await);
        }
    }

    /// Waits until the store has written all that it has now, whoever's that is.
    #[cfg(feature = "server")]
    pub async fn await_written(&self) {
        if self.store.as_ref().is_some_and(|store| store.backlog_bytes() > 0) {
            drop(self.sync().await);
        }
    }

    pub(super) fn has_unwritten_burst(&self) -> bool {
        self.store.as_ref().is_some_and(|store| store.backlog_bytes() > BURST_BYTES)
    }

    /// Whether publishers have outrun the disk.
    #[inline]
    pub fn is_store_behind(&self) -> bool {
        self.store.as_ref().is_some_and(|store| store.backlog_bytes() > BACKLOG_BYTES)
    }
}
