//! Looking at a queue without changing it: its counts, and a page of its messages.

use super::Backlog;
use super::entry::{Entry, Flag, Item, WAITING};
use crate::store::Stored;

/// How far along the line [`Backlog::behind_key`] looks.
const KEY_SCAN_ENTRIES: usize = 10_000;

/// A stretch of the ready messages.
#[derive(Debug)]
pub enum Piece {
    /// One message that is in memory.
    Warm(Entry),
    /// Messages that only the store has.
    Cold {
        /// The first sequence number.
        first: u64,
        /// The last sequence number.
        last: u64,
        /// How many there are.
        count: u64,
        /// Those below this may have been delivered before.
        redelivered_below: u64,
    },
}

impl Piece {
    fn of(item: &Item) -> Piece {
        match item {
            Item::Warm(entry) => Piece::Warm(entry.clone()),
            Item::Cold { seq, state, .. } => {
                let redelivered_below = seq + u64::from(state & Flag::Redelivered as u64 != 0);
                Piece::Cold { first: *seq, last: *seq, count: 1, redelivered_below }
            }
        }
    }

    fn first(&self) -> u64 {
        let (Piece::Warm(Entry { seq: first, .. }) | Piece::Cold { first, .. }) = self;
        *first
    }

    /// How many messages it stands for.
    pub fn count(&self) -> u64 {
        if let Piece::Cold { count, .. } = self { *count } else { 1 }
    }

    /// A message of a cold piece as the store gave it, unless it is one that waits out a delay.
    pub fn entry(stored: Stored, redelivered_below: u64) -> Option<Entry> {
        let state = if stored.seq < redelivered_below { Flag::Redelivered as u64 } else { 0 };
        (stored.meta & WAITING == 0).then_some(Entry { seq: stored.seq, state, message: stored.message })
    }
}

impl Backlog {
    /// Pieces in order, that cover at least the first `count` ready messages.
    pub fn pieces(&self, count: usize) -> Vec<Piece> {
        let mut pieces: Vec<Piece> =
            self.line.bands.iter().flat_map(|band| band.pieces()).take(count).collect();
        pieces.extend(self.line.returned.values().take(count).map(Piece::of));
        pieces.extend(self.keys.iter().flat_map(|keys| keys.first_parked(count)).map(Piece::of));
        pieces.extend(self.fair.iter().flat_map(|fair| fair.pieces(count, &self.line)));
        pieces.sort_by_cached_key(|piece| self.line.places.of(piece.first()));
        pieces.truncate(count);
        pieces
    }

    /// Messages that wait out a delay or a retry, and dead letters that wait for a queue to go to.
    pub fn delayed(&self) -> u64 {
        self.delays.tally.count + self.returns.tally.count + self.unrouted().count
    }

    /// How many ready messages wait for another of their key. In a long queue, only those that were
    /// passed over and the next 10,000 are counted.
    pub fn behind_key(&self) -> u64 {
        self.keys.as_ref().map_or(0, |keys| {
            let returned = self.line.returned.values().filter_map(|item| match item {
                Item::Warm(entry) => Some(entry),
                Item::Cold { .. } => None,
            });
            let in_turn = self.fair.iter().flat_map(|fair| fair.warm());
            let next = returned.chain(in_turn).chain(self.line.bands.iter().flat_map(|band| band.resident()));
            keys.tally.count + keys.count_blocked(next.take(KEY_SCAN_ENTRIES))
        })
    }

    /// Roughly the memory that the queue takes.
    #[inline]
    pub fn resident_bytes(&self) -> u64 {
        let mut bytes = self.line.tally.resident + self.delays.tally.resident + self.returns.resident();
        bytes += self.ages.resident + self.line.places.resident();
        if let Some(fair) = &self.fair {
            bytes += fair.resident() + self.latest.as_ref().map_or(0, |latest| latest.resident());
        }
        bytes += self.keys.as_ref().map_or(0, |keys| keys.resident());
        bytes += self.unrouted().resident + self.bcc.as_ref().map_or(0, |bcc| bcc.resident);
        bytes + self.dedup.as_ref().map_or(0, |dedup| dedup.resident())
    }
}
