//! The messages of one priority that have never been out, oldest first.
//!
//! A short lane is one deque. In a long one, a stretch that only the store holds is a *paged range*: two
//! sequence numbers and two totals, however long it is. The first range is read back ahead of need.

use std::collections::VecDeque;

use super::entry::{Entry, Flag, Tally, WAITING, stored_state};
use super::paging::unpaged_bytes;
use super::peek::Piece;
use super::step::{Load, Step};
use crate::store::{Page, Stored};

/// The next page is asked for once less than this much is left in front of a range.
const READ_AHEAD_BYTES: u64 = 1 << 20;
/// An empty lane gives back room for more entries than this.
const KEPT_CAPACITY: usize = 1 << 14;

#[derive(Default)]
pub(super) struct Lane {
    head: VecDeque<Entry>,
    head_resident: u64,
    /// What follows `head`. It is empty, or starts with a paged range.
    rest: VecDeque<Part>,
    loading: Option<Load>,
    /// Stored messages below this were recovered, and may have been delivered before.
    pub(super) redelivered_below: u64,
}

enum Part {
    Warm(Entry),
    Paged(PagedRange),
}

#[derive(Clone, Copy)]
struct PagedRange {
    first: u64,
    last: u64,
    count: u64,
    body_bytes: u64,
    /// Whether it may grow. Every stored message from `first` to `last` must belong to the range, so it is
    /// closed when one is stored that does not.
    is_open: bool,
}

/// Takes entries up to the first that has a flag or an expiry, and brings the totals up to date at the end.
struct TakePlain<'a> {
    lane: &'a mut Lane,
    tally: &'a mut Tally,
    taken: Tally,
}

impl Iterator for TakePlain<'_> {
    type Item = Entry;

    #[inline(always)]
    fn next(&mut self) -> Option<Entry> {
        let entry = self.lane.head.pop_front_if(|entry| entry.state == 0)?;
        self.taken += Tally::of(&entry);
        Some(entry)
    }
}

impl Drop for TakePlain<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.lane.note_taken(self.taken, self.tally);
    }
}

impl Lane {
    #[inline(always)]
    pub(super) fn push(&mut self, entry: Entry, tally: &mut Tally) {
        let added = Tally::of(&entry);
        *tally += added;
        if self.rest.is_empty() {
            self.head_resident += added.resident;
            self.head.push_back(entry);
        } else {
            self.rest.push_back(Part::Warm(entry));
        }
    }

    /// Pushes entries until their [`unpaged_bytes`] reach `room`. It takes none while part of the lane is in the store.
    #[inline(always)]
    pub(super) fn extend(&mut self, mut entries: impl Iterator<Item = Entry>, room: u64, tally: &mut Tally) {
        let (room, mut added): (u64, Tally) = (if self.rest.is_empty() { room } else { 0 }, Tally::default());
        while unpaged_bytes(added) < room
            && let Some(entry) = entries.next()
        {
            added += Tally::of(&entry);
            self.head.push_back(entry);
        }
        self.head_resident += added.resident;
        *tally += added;
    }

    /// Adds a message that only the store is to hold.
    pub(super) fn push_cold(&mut self, seq: u64, body_bytes: u64, tally: &mut Tally) {
        *tally += Tally { count: 1, body_bytes, resident: 0 };
        match self.rest.back_mut() {
            Some(Part::Paged(range)) if range.is_open => {
                *range = PagedRange {
                    last: seq,
                    count: range.count + 1,
                    body_bytes: range.body_bytes + body_bytes,
                    ..*range
                };
            }
            _ => self.rest.push_back(Part::Paged(PagedRange {
                first: seq,
                last: seq,
                count: 1,
                body_bytes,
                is_open: true,
            })),
        }
    }

    /// Closes the last paged range, as the next stored message does not join the lane.
    pub(super) fn end_range(&mut self) {
        if let Some(Part::Paged(range)) = self.rest.back_mut() {
            range.is_open = false;
        }
    }

    /// A sequence number that is at most the first message's, and above those of all that have left the lane.
    #[inline]
    pub(super) fn front_seq(&self) -> Option<u64> {
        match self.head.front() {
            Some(entry) => Some(entry.seq),
            None => self.first_range().map(|range| range.first),
        }
    }

    /// The first message, if it is in memory.
    #[inline]
    pub(super) fn front(&self) -> Option<&Entry> {
        self.head.front()
    }

    #[inline(always)]
    pub(super) fn pop(&mut self, tally: &mut Tally) -> Option<Entry> {
        let entry = self.head.pop_front()?;
        self.note_taken(Tally::of(&entry), tally);
        Some(entry)
    }

    #[inline(always)]
    pub(super) fn take_plain<'a>(&'a mut self, tally: &'a mut Tally) -> impl Iterator<Item = Entry> {
        TakePlain { lane: self, tally, taken: Tally::default() }
    }

    #[inline(always)]
    fn note_taken(&mut self, taken: Tally, tally: &mut Tally) {
        *tally -= taken;
        self.head_resident -= taken.resident;
        if self.head.is_empty() && self.head.capacity() > KEPT_CAPACITY {
            self.head = VecDeque::new();
        }
    }

    #[inline]
    fn first_range(&self) -> Option<&PagedRange> {
        match self.rest.front() {
            Some(Part::Paged(range)) => Some(range),
            _ => None,
        }
    }

    #[inline(always)]
    pub(super) fn read_ahead(&mut self, step: &mut Step) {
        if let Some(range) = self.first_range()
            && self.loading.is_none()
            && self.head_resident < if step.is_memory_short { 1 } else { READ_AHEAD_BYTES }
        {
            let load = Load { first: range.first, last: range.last, is_range: true };
            self.loading = Some(load);
            step.loads.push(load);
        }
    }

    /// Takes in a page. Returns false if the store lacks messages that the range counts.
    pub(super) fn paged(&mut self, load: Load, page: Page, tally: &mut Tally) -> bool {
        if self.loading.take_if(|asked| *asked == load).is_none() {
            return true;
        }
        let Some(Part::Paged(mut range)) = self.rest.pop_front() else { return false };
        for stored in page.entries.into_iter().filter(|stored| stored.meta & WAITING == 0) {
            let entry = self.restore(stored);
            let Some(count) = range.count.checked_sub(1) else { return false };
            range.count = count;
            range.body_bytes = range.body_bytes.saturating_sub(entry.body_bytes());
            tally.resident += entry.message.weight() as u64;
            self.head_resident += entry.message.weight() as u64;
            self.head.push_back(entry);
        }
        if range.count > 0 {
            range.first = page.next.unwrap_or(load.last + 1);
            self.rest.push_front(Part::Paged(range));
            return range.first <= range.last;
        }
        while let Some(Part::Warm(entry)) = self.rest.pop_front_if(|part| matches!(part, Part::Warm(_))) {
            self.head_resident += entry.message.weight() as u64;
            self.head.push_back(entry);
        }
        true
    }

    pub(super) fn restore(&self, stored: Stored) -> Entry {
        let mut entry = Entry { seq: stored.seq, state: stored_state(stored.meta), message: stored.message };
        entry.mark(Flag::Stored, true);
        entry.mark(Flag::Redelivered, stored.seq < self.redelivered_below);
        entry
    }

    /// Empties the lane, and returns the range that held all of its messages and none that is out.
    pub(super) fn clear(&mut self, step: &mut Step) -> Option<(u64, u64)> {
        let first = self.front_seq()?;
        let last = match self.rest.back() {
            Some(Part::Paged(range)) => range.last,
            Some(Part::Warm(entry)) => entry.seq,
            None => self.head.back()?.seq,
        };
        let emptied = Lane { redelivered_below: self.redelivered_below, ..Lane::default() };
        step.deferred_drops.push(Box::new(std::mem::replace(self, emptied)));
        Some((first, last))
    }

    pub(super) fn pieces(&self) -> impl Iterator<Item = Piece> {
        self.head.iter().cloned().map(Piece::Warm).chain(self.rest.iter().map(|part| match part {
            Part::Warm(entry) => Piece::Warm(entry.clone()),
            Part::Paged(range) => Piece::Cold {
                first: range.first,
                last: range.last,
                count: range.count,
                redelivered_below: self.redelivered_below,
            },
        }))
    }

    pub(super) fn resident(&self) -> impl Iterator<Item = &Entry> {
        self.head.iter()
    }
}
