//! Giving memory back: when it is short, a backlog leaves to the store what it had kept in memory.
//!
//! A backlog that holds enough to be worth it says so once, in its [`Step`]. Whoever watches the memory then calls
//! [`Backlog::evict`] some time, after which the backlog may ask again.

use super::Backlog;
use super::paging::Storage;
use super::step::Step;

/// Less than this is not worth an eviction.
const MIN_EVICTABLE_BYTES: u64 = 1024;
/// The most returned messages that one eviction looks at. A band never has many more in memory.
const RETURNED_ITEMS: usize = 1 << 16;

pub(super) struct Eviction {
    /// False while an eviction is to come, and if there is no store.
    may_ask: bool,
    /// The memory that the last eviction could not free.
    left_bytes: u64,
    /// The returned message at which the next eviction starts.
    next_returned: u64,
}

impl Eviction {
    pub(super) fn new(storage: Storage) -> Eviction {
        Eviction { may_ask: storage != Storage::Memory, left_bytes: 0, next_returned: 0 }
    }
}

impl Backlog {
    #[inline(always)]
    pub(super) fn offer_for_eviction(&mut self, step: &mut Step) {
        if self.eviction.may_ask {
            let bytes = self.evictable_bytes();
            self.eviction.left_bytes = self.eviction.left_bytes.min(bytes);
            if bytes >= self.eviction.left_bytes + MIN_EVICTABLE_BYTES {
                (self.eviction.may_ask, step.has_become_evictable) = (false, true);
            }
        }
    }

    fn evictable_bytes(&self) -> u64 {
        self.line.tally.resident + self.delays.tally.resident
    }

    /// Drops from memory the ready and delayed messages that the store has. If `may_write`, it is first given the
    /// transient ones that it can take.
    pub fn evict(&mut self, may_write: bool, step: &mut Step) {
        if self.storage == Storage::Memory {
            return;
        }
        let mut is_done = may_write;
        for band in 0..self.line.bands.len() {
            if may_write {
                self.record_tail(band, step);
            }
            is_done &= self.line.bands[band].evict(&mut self.line.tally, step);
        }
        self.delays.evict(step);
        let mut returned = self.line.returned.range_mut(self.eviction.next_returned..);
        returned.by_ref().take(RETURNED_ITEMS).for_each(|(_, item)| item.evict(&mut self.line.tally, step));
        let next_returned = returned.next().map(|(seq, _)| *seq);
        let left_bytes = if is_done && next_returned.is_none() { self.evictable_bytes() } else { 0 };
        self.eviction = Eviction { may_ask: true, left_bytes, next_returned: next_returned.unwrap_or(0) };
    }
}
