//! What a queue needs from outside itself.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Queue;
use crate::error::{Error, ErrorKind};
use crate::message::Message;
use crate::queue::{Clock, Outbound, Rules};
use crate::store::{Batch, Op, Store};
use crate::sync::{Counter, Meter, Receipt};

/// Publishers wait once the store has this much left to write.
const STORE_BACKLOG_BYTES: usize = 16 << 20;

/// The queues that a message goes to, each once.
pub type Targets = SmallVec<[Arc<Queue>; 4]>;

/// What all the queues of one engine share.
pub struct Services {
    /// The time.
    pub clock: Arc<dyn Clock>,
    /// The log on disk, unless the engine is in memory.
    pub store: Option<Store>,
    /// The memory that messages take.
    pub meter: Arc<Meter>,
    /// The next id for a scope or a group. Never zero.
    pub ids: Counter,
    /// Where sequence numbers start: above all of any earlier run.
    pub first_seq: u64,
}

/// The calls from a queue up to whatever it is part of.
pub trait Host: Send + Sync {
    /// The name of the virtual host.
    fn name(&self) -> &str;

    /// Has [`Queue::tick`] called once `at_us` has come. Called in the queue's turn.
    fn wake_at(&self, queue: &Arc<Queue>, at_us: u64);

    /// Finds the queues that an outbound message goes on to, and returns it as they are to get it.
    /// Called in the turn of `from`, so it must not run any queue.
    fn route(&self, from: &Queue, rules: &Rules, outbound: &Outbound, to: &mut Targets) -> Message;

    /// Forgets a queue that was deleted. Called outside its turn.
    fn forget(&self, queue: &Arc<Queue>);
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

    /// Waits for a receipt of [`record`](Services::record).
    pub async fn synced(receipt: Receipt) -> Result<(), Error> {
        match receipt.verdict().await.failed {
            true => {
                Err(Error::new(ErrorKind::Io, "the change could not be written to disk; the log says why"))
            }
            false => Ok(()),
        }
    }

    /// Whether publishers have outrun the disk.
    #[inline]
    pub fn is_store_behind(&self) -> bool {
        self.store.as_ref().is_some_and(|store| store.backlog_bytes() > STORE_BACKLOG_BYTES)
    }
}
