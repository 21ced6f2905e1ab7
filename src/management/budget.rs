//! Bounds the memory of requests that are being read and answers that are being written.
//!
//! A request reserves what it needs before it allocates, and waits its turn if others hold the budget.
//! A request holds one reservation at a time, so two requests cannot wait for each other.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::failure::Failure;

const MIN_BUDGET_BYTES: usize = 16 << 20;
/// A need this small is granted at once. The limit on connections bounds the sum of them.
const SMALL_BYTES: usize = 64 << 10;
/// Longer than the write timeout, so that a request outlasts a client that has stopped reading.
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Budget {
    free_kib: Arc<Semaphore>,
    total_kib: u32,
}

/// A part of the budget, which returns to it on drop.
pub(super) struct Reservation(Option<OwnedSemaphorePermit>);

impl Budget {
    /// A quarter of `memory_limit`, which by default is a tenth of the memory.
    pub(super) fn new(memory_limit: u64) -> Budget {
        let total_kib = ((memory_limit / 4).max(MIN_BUDGET_BYTES as u64) >> 10).min(1 << 28) as u32;
        Budget { free_kib: Arc::new(Semaphore::new(total_kib as usize)), total_kib }
    }

    pub(super) fn total_bytes(&self) -> usize {
        (self.total_kib as usize).saturating_mul(1024)
    }

    pub(super) fn used_bytes(&self) -> u64 {
        (u64::from(self.total_kib) - self.free_kib.available_permits() as u64) << 10
    }

    /// A need that is larger than the budget takes all of it, and so runs alone.
    fn permits(&self, bytes: usize) -> Option<u32> {
        (bytes > SMALL_BYTES).then(|| bytes.div_ceil(1024).min(self.total_kib as usize) as u32)
    }

    pub(super) fn try_reserve(&self, bytes: usize) -> Option<Reservation> {
        let Some(permits) = self.permits(bytes) else { return Some(Reservation(None)) };
        Some(Reservation(Some(Arc::clone(&self.free_kib).try_acquire_many_owned(permits).ok()?)))
    }

    pub(super) async fn reserve(&self, bytes: usize) -> Result<Reservation, Failure> {
        let Some(permits) = self.permits(bytes) else { return Ok(Reservation(None)) };
        let acquire = Arc::clone(&self.free_kib).acquire_many_owned(permits);
        match tokio::time::timeout(WAIT_TIMEOUT, acquire).await {
            Ok(Ok(permit)) => Ok(Reservation(Some(permit))),
            _ => Err(Failure::unavailable("other large requests hold the memory for HTTP; try again")),
        }
    }

    /// For a value whose size is known only once it is built. `build` returns it with its size in bytes.
    /// If there is no room, the value is dropped during the wait and built again.
    pub(super) async fn hold<T>(
        &self,
        build: impl Fn() -> Result<(T, usize), Failure>,
    ) -> Result<(T, Reservation), Failure> {
        let (value, bytes) = build()?;
        if let Some(reservation) = self.try_reserve(bytes) {
            return Ok((value, reservation));
        }
        drop(value);
        let reservation = self.reserve(bytes).await?;
        Ok((build()?.0, reservation))
    }
}

impl Reservation {
    /// Gives back all but `bytes`.
    pub(super) fn shrink_to(&mut self, bytes: usize) {
        if let Some(permit) = &mut self.0 {
            drop(permit.split(permit.num_permits().saturating_sub(bytes.div_ceil(1024))));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_need_larger_than_the_budget_runs_alone_and_small_ones_still_pass() {
        let budget = Budget::new(0);
        let mut all = budget.try_reserve(usize::MAX).unwrap();
        assert!(budget.try_reserve(1 << 20).is_none());
        assert!(budget.try_reserve(SMALL_BYTES).is_some());

        all.shrink_to(1 << 20);
        assert_eq!(budget.used_bytes(), 1 << 20);
        drop(all);
        assert_eq!(budget.used_bytes(), 0);
    }
}
