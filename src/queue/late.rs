//! Rows that are read after the start, so that a long backlog of deduplicated or delayed messages does not hold it up.
//!
//! Ready messages go out meanwhile, and the messages that wait outside the line are counted. Until the last row is in,
//!
//! 1. no delay ends,
//! 2. a queue that deduplicates or can refuse is given no publish, and
//! 3. the queue is not purged, searched or given other rules.
//!
//! The caller sees to 2 and 3.

use super::Backlog;
use super::delays::{Delays, WAITING_BAND};
use super::entry::{Item, WAITING, expires_us};
use super::line::band_of;
use super::step::Step;
use crate::message::{Digest, digest_of};
use crate::store::Row;

/// What a running queue needs of a [`Row`].
pub struct LateRow {
    seq: u64,
    meta: u64,
    body_bytes: u32,
    digest: Option<Digest>,
}

impl LateRow {
    /// If the queue `deduplicates`, the row's first key is for that.
    pub fn new(row: Row<'_>, deduplicates: bool) -> LateRow {
        let digest = row.key(0).filter(|_| deduplicates).map(digest_of);
        LateRow { seq: row.seq, meta: row.meta, body_bytes: row.body_bytes, digest }
    }
}

impl Backlog {
    /// The lowest sequence number whose row could come late. All above it could too.
    pub fn late_rows_from(&self) -> Option<u64> {
        match self.dedup {
            // With 256 priorities, the last band has waiting messages among its own.
            _ if self.line.bands.len() > WAITING_BAND.into() => None,
            Some(_) if self.is_ordered_by_rows() => None,
            Some(_) => Some(0),
            None => Some(u64::from(WAITING_BAND) << super::BAND_SHIFT),
        }
    }

    /// Says that the rows of `count` messages from `first` on will come late. Returns whether that is all that
    /// they need. Otherwise they are in the line, and have to be restored as usual.
    pub fn expect_late_rows(&mut self, first: u64, count: u64) -> bool {
        self.has_late_rows = true;
        self.dedup.iter_mut().for_each(|dedup| dedup.expect_late_keys(count));
        let is_waiting = band_of(first) == usize::from(WAITING_BAND);
        if is_waiting {
            self.delays.tally += Delays::tally_of_cold(count);
        }
        is_waiting
    }

    /// Whether rows are still to come.
    pub fn has_late_rows(&self) -> bool {
        self.has_late_rows
    }

    /// Whether publishes have to wait for them.
    #[inline(always)]
    pub fn holds_publishes(&self) -> bool {
        self.has_late_rows && (self.dedup.is_some() || self.rules.can_refuse())
    }

    /// Takes the next of the rows, which ascend.
    pub fn restore_late_row(&mut self, row: LateRow, step: &mut Step) {
        let LateRow { seq, meta, body_bytes, digest } = row;
        self.dedup.iter_mut().for_each(|dedup| dedup.count_late_row());
        if meta & WAITING != 0 {
            self.delays.tally -= Delays::tally_of_cold(1);
            self.restore_waiting(
                |state| Item::Cold { seq, state, body_bytes, asked: false },
                meta,
                digest,
                step,
            );
        } else if let Some((dedup, digest)) = self.dedup.as_mut().zip(digest) {
            dedup.restore(digest, seq, expires_us(meta), step);
        }
    }

    /// Follows the last row.
    pub fn end_late_rows(&mut self, step: &mut Step) {
        self.has_late_rows = false;
        self.dedup.iter_mut().for_each(|dedup| dedup.end_late_keys(step));
    }
}
