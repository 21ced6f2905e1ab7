//! Waiting for a store without blocking. A node has two: its replica, and its Raft log.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::cluster::machine::Machine;
use crate::error::Error;
use crate::store::{Batch, Op, Store};
use crate::sync::Receipt;

/// The time between two tries while a disk is full.
const FULL_DISK_PAUSE: Duration = Duration::from_millis(250);

/// Submits `ops`. The receipt is for [`synced`].
pub fn submit(store: &Store, ops: Vec<Op>) -> Receipt {
    let receipt = Receipt::default();
    store.submit(&mut Batch { ops, shares: vec![receipt.share()] });
    receipt
}

/// Waits until the batch of `receipt` is on disk. A full disk only makes that take longer, since the store keeps
/// what it could not write.
pub async fn synced(store: &Store, mut receipt: Receipt) -> Result<(), Error> {
    while receipt.verdict().await.failed {
        if let Some(fault) = store.fault() {
            return Err(fault.clone());
        }
        if store.is_closed() {
            return Err(crate::engine::closed());
        }
        sleep(FULL_DISK_PAUSE).await;
        receipt = submit(store, vec![Op::Barrier]);
    }
    Ok(())
}

/// Writes `ops`, and waits until they and all before them are on disk.
pub async fn write(store: &Store, ops: Vec<Op>) -> Result<(), Error> {
    synced(store, submit(store, ops)).await
}

/// Closes `store`, and waits until its folder is free.
pub async fn close(machine: &Arc<dyn Machine>, store: &Arc<Store>) -> Result<(), Error> {
    let closing = Arc::clone(store);
    machine.blocking(move || closing.close()).await?;
    // A store with no thread of its own has only begun to close.
    while !store.is_closed() {
        sleep(Duration::from_millis(1)).await;
    }
    store.close()
}
