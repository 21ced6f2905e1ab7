//! Shares out the HTTP connections that may be open, and keeps some for the health route.
//!
//! Every socket holds an *open* slot. To use anything but `/health` it also needs a *working* slot, of
//! which there are fewer. A socket without one is given little time, so open slots keep coming free.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use crate::sync::lock;

const MAX_SPARE: usize = 16;
/// Requests stop waiting for a working slot when none has been granted for this long.
const STALL: Duration = Duration::from_secs(2);

pub(super) type Slot = OwnedSemaphorePermit;

pub(super) struct Slots {
    open: Arc<Semaphore>,
    working: Arc<Semaphore>,
    last_granted: Mutex<Instant>,
    /// Asks connections that are kept alive to close after their current request.
    pub(super) shortage: Notify,
}

impl Slots {
    pub(super) fn new(limit: usize) -> Slots {
        let spare = (limit / 8).clamp(2, MAX_SPARE);
        Slots {
            open: Arc::new(Semaphore::new(limit)),
            working: Arc::new(Semaphore::new(limit.saturating_sub(spare).max(1))),
            last_granted: Mutex::new(Instant::now()),
            shortage: Notify::new(),
        }
    }

    /// Waits until another socket may be accepted.
    pub(super) async fn open(&self) -> Option<Slot> {
        Arc::clone(&self.open).acquire_owned().await.ok()
    }

    pub(super) fn try_work(&self) -> Option<Slot> {
        Arc::clone(&self.working).try_acquire_owned().ok().inspect(|_| self.note_grant())
    }

    /// Waits for a working slot as long as they are changing hands. In a burst every request therefore
    /// gets its turn, while behind clients that hang it is refused at once and frees its open slot.
    pub(super) async fn work(&self) -> Option<Slot> {
        let mut acquire = std::pin::pin!(Arc::clone(&self.working).acquire_owned());
        self.shortage.notify_waiters();
        // Lets idle connections close, even if the last grant was long ago.
        let earliest = Instant::now() + STALL / 100;
        let deadline = || earliest.max(*lock(&self.last_granted) + STALL);
        loop {
            match timeout_at(deadline(), &mut acquire).await {
                Ok(slot) => return slot.ok().inspect(|_| self.note_grant()),
                Err(_) if deadline() <= Instant::now() => return None,
                Err(_) => {}
            }
        }
    }

    fn note_grant(&self) {
        *lock(&self.last_granted) = Instant::now();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn clients_that_hang_leave_open_slots_and_others_are_refused() {
        let slots = Slots::new(32);
        let mut hung: Vec<(Slot, Slot)> =
            std::iter::from_fn(|| Some((slots.try_work()?, slots.open().now_or_never()??))).collect();
        assert_eq!(hung.len(), 28);
        assert!(slots.open().now_or_never().is_some());

        *lock(&slots.last_granted) -= STALL;
        assert!(slots.work().await.is_none());
        hung.pop();
        assert!(slots.work().await.is_some());
    }
}
