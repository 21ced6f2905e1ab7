//! Giving memory back: when it is short, a backlog leaves to the store what it had kept in memory.
//!
//! A backlog that holds enough to be worth it says so once, in its [`Step`]. Whoever watches the memory then calls
//! [`Backlog::evict`] some time, after which the backlog may ask again.

use std::collections::BTreeMap;

use super::Backlog;
use super::entry::{Item, Tally};
use super::paging::Storage;
use super::step::Step;

/// Less than this is not worth an eviction.
const MIN_EVICTABLE_BYTES: u64 = 1024;
/// The most messages outside the bands that one eviction looks at. A band never has many more in memory.
const MAX_ITEMS: usize = 1 << 16;

pub(super) struct Eviction {
    /// False while an eviction is to come, and if there is no store.
    may_ask: bool,
    /// The memory that the last eviction could not free.
    left_bytes: u64,
    /// Where the next eviction goes on.
    cursor: Cursor,
}

/// A place among the messages that wait outside the bands. The parts are gone through in this order.
#[derive(Clone, Copy)]
enum Cursor {
    Returned(u64),
    Unrouted(u64),
    Retrying((u64, u64)),
    /// The first message behind a key, and how many of that key's are done.
    Parked(u64, usize),
}

const START: Cursor = Cursor::Returned(0);

/// Evicts `items` from the key `from` on, while there is `allowance`. Returns the key at which that ran out.
pub(super) fn evict_items<K: Copy + Ord>(
    (items, tally): (&mut BTreeMap<K, Item>, &mut Tally),
    from: K,
    allowance: &mut usize,
    step: &mut Step,
) -> Option<K> {
    for (key, item) in items.range_mut(from..) {
        let Some(left) = allowance.checked_sub(1) else { return Some(*key) };
        *allowance = left;
        item.evict(tally, step);
    }
    None
}

impl Eviction {
    pub(super) fn new(storage: Storage) -> Eviction {
        Eviction { may_ask: storage != Storage::Memory, left_bytes: 0, cursor: START }
    }
}

impl Backlog {
    /// Has `step` ask for an eviction, if that would now be worth it.
    #[inline(always)]
    pub fn offer_for_eviction(&mut self, step: &mut Step) {
        if self.eviction.may_ask {
            let bytes = self.evictable_bytes();
            self.eviction.left_bytes = self.eviction.left_bytes.min(bytes);
            if bytes >= self.eviction.left_bytes + MIN_EVICTABLE_BYTES {
                (self.eviction.may_ask, step.has_become_evictable) = (false, true);
            }
        }
    }

    /// A figure that grows with whatever an eviction might free. A shared body is not in `resident`, so the bodies
    /// are added while anything is in memory.
    fn evictable_bytes(&self) -> u64 {
        let mut all = self.ready();
        [self.delays.tally, self.returns.tally, self.unrouted()].into_iter().for_each(|part| all += part);
        if all.resident == 0 { 0 } else { all.resident + all.body_bytes }
    }

    /// Drops from memory the messages that the store has, wherever they wait. If `may_write`, it is first given the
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
        self.fair.iter_mut().for_each(|fair| fair.evict(&mut self.line.tally, step));
        self.delays.evict(step);
        let cursor = self.evict_outside_bands(step);
        let left_bytes = if is_done && cursor.is_none() { self.evictable_bytes() } else { 0 };
        self.eviction = Eviction { may_ask: true, left_bytes, cursor: cursor.unwrap_or(START) };
    }

    /// Returns where to go on, unless it has come to the end.
    fn evict_outside_bands(&mut self, step: &mut Step) -> Option<Cursor> {
        let (mut cursor, allowance) = (self.eviction.cursor, &mut { MAX_ITEMS });
        loop {
            let (stopped_at, next_part) = match cursor {
                Cursor::Returned(from) => {
                    let returned = (&mut self.line.returned, &mut self.line.tally);
                    (evict_items(returned, from, allowance, step).map(Cursor::Returned), Cursor::Unrouted(0))
                }
                Cursor::Unrouted(from) => {
                    let seq = self.unrouted.as_mut().and_then(|it| it.evict(from, allowance, step));
                    (seq.map(Cursor::Unrouted), Cursor::Retrying((0, 0)))
                }
                Cursor::Retrying(from) => {
                    (self.returns.evict(from, allowance, step).map(Cursor::Retrying), Cursor::Parked(0, 0))
                }
                Cursor::Parked(first, done) => {
                    let (first, done) = self.keys.as_mut()?.evict((first, done), allowance, step)?;
                    return Some(Cursor::Parked(first, done));
                }
            };
            if stopped_at.is_some() {
                return stopped_at;
            }
            cursor = next_part;
        }
    }
}
