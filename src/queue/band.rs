//! The messages of one priority that have never been out, oldest first.
//!
//! A short band is one deque. In a long one, a stretch that only the store holds is a *paged range*: two
//! sequence numbers and two totals, however long it is. The first range is read back when somebody
//! can take its messages, or its first one may have expired. With no store, a very long band is several deques, as
//! growing a single one would copy all of it and take three times its memory meanwhile.

use std::collections::{BTreeSet, VecDeque};

use super::entry::{Entry, Flag, Tally, WAITING, stored_state};
use super::paging::{OVERHEAD_BYTES, unpaged_bytes};
use super::peek::Piece;
use super::ranges::extract_sorted;
use super::step::{Demand, Load, NEVER, Step};
use crate::store::Page;

/// The next page is asked for once the [`footprint`] that is left in front of a range is less than this.
const READ_AHEAD_BYTES: u64 = 2 << 20;
/// A deque with this many entries is followed by another.
const RUN_ENTRIES: usize = if cfg!(test) { 1 << 6 } else { 1 << 18 };
/// An empty band gives back room for more entries than this.
const KEPT_CAPACITY: usize = 1 << 14;

#[derive(Default)]
pub(super) struct Band {
    head: VecDeque<Entry>,
    /// The [`footprint`] of `head`.
    head_footprint: u64,
    /// What follows `head`. While that is empty, this is empty too or starts with a paged range.
    rest: VecDeque<Part>,
    loading: Option<Load>,
    /// Whether the band has changed since `loading` was asked for, so that the page has to be asked for again.
    is_load_stale: bool,
    /// Messages that were extracted, and that the store keeps until a group commits.
    holes: BTreeSet<u64>,
    /// The last message that is in the store and was left out of the band. No range may grow across one, as every
    /// stored message from a range's first to its last must belong to it.
    last_left_out: Option<u64>,
    /// Stored messages below this were recovered, and may have been delivered before.
    pub(super) redelivered_below: u64,
    /// No stored message from this on has been delivered in this run.
    pub(super) handed_out_below: u64,
    /// The store has had the message before this. It takes a band's messages only in order.
    pub(super) recorded_below: u64,
}

enum Part {
    /// Never empty.
    Warm(VecDeque<Entry>),
    Paged(PagedRange),
}

impl Part {
    /// Its first and its last sequence number.
    fn span(&self) -> (u64, u64) {
        match self {
            Part::Warm(run) => (run[0].seq, run[run.len() - 1].seq),
            Part::Paged(range) => (range.first, range.last),
        }
    }
}

/// Between once and twice the memory that entries keep in use, their shared bodies included.
#[inline(always)]
fn footprint(entries: Tally) -> u64 {
    entries.resident + entries.body_bytes
}

/// With the room known to be there, the push is small enough to be inlined, and the entry goes straight to its place.
#[inline(always)]
fn push_back(run: &mut VecDeque<Entry>, entry: Entry) {
    #[cold]
    #[inline(never)]
    fn grow(run: &mut VecDeque<Entry>) {
        run.reserve(1);
    }
    while run.len() == run.capacity() {
        grow(run);
    }
    run.push_back(entry);
}

/// Messages that only the store holds.
#[derive(Clone, Copy)]
pub(super) struct PagedRange {
    pub(super) first: u64,
    pub(super) last: u64,
    pub(super) count: u64,
    pub(super) body_bytes: u64,
    /// The first message does not expire before this. With `None`, reading the message `first` will tell.
    pub(super) first_expires_us: Option<u64>,
}

impl PagedRange {
    pub(super) fn single(seq: u64, body_bytes: u64, expires_us: Option<u64>) -> PagedRange {
        PagedRange {
            first: seq,
            last: seq,
            count: 1,
            body_bytes,
            first_expires_us: expires_us.or(Some(NEVER)),
        }
    }

    pub(super) fn of(entry: &Entry) -> PagedRange {
        PagedRange::single(entry.seq, entry.body_bytes(), entry.expires_us())
    }
}

/// Takes entries up to the first that has a flag or an expiry, and brings the totals up to date at the end.
pub struct TakePlain<'a> {
    band: &'a mut Band,
    tally: &'a mut Tally,
    taken: Tally,
}

impl TakePlain<'_> {
    /// Whether there is another.
    #[inline(always)]
    pub fn has_next(&self) -> bool {
        self.band.head.front().is_some_and(|entry| entry.state == 0)
    }
}

impl Iterator for TakePlain<'_> {
    type Item = Entry;

    #[inline(always)]
    fn next(&mut self) -> Option<Entry> {
        self.taken += Tally::of(self.band.head.front().filter(|entry| entry.state == 0)?);
        Some(self.band.head.pop_front()?.by_words())
    }
}

impl Drop for TakePlain<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.band.note_taken(self.taken, self.tally);
    }
}

impl Band {
    #[inline(always)]
    pub(super) fn push(&mut self, entry: Entry, tally: &mut Tally) {
        let added = Tally::of(&entry);
        *tally += added;
        if self.is_head_open() {
            self.head_footprint += footprint(added);
            push_back(&mut self.head, entry);
        } else {
            self.push_behind(entry);
        }
    }

    /// Whether new messages join `head`.
    #[inline(always)]
    fn is_head_open(&self) -> bool {
        self.rest.is_empty() && self.head.len() < RUN_ENTRIES
    }

    #[inline(never)]
    fn push_behind(&mut self, entry: Entry) {
        match self.rest.back_mut() {
            Some(Part::Warm(run)) if run.len() < RUN_ENTRIES => run.push_back(entry),
            _ => self.rest.push_back(Part::Warm([entry].into())),
        }
    }

    /// Pushes entries until their [`unpaged_bytes`] reach `room`. It takes none if they would start a new part.
    #[inline(always)]
    pub(super) fn extend(&mut self, mut entries: impl Iterator<Item = Entry>, room: u64, tally: &mut Tally) {
        let (is_head_open, mut added) = (self.is_head_open(), Tally::default());
        let run = match self.rest.back_mut() {
            None if is_head_open => &mut self.head,
            Some(Part::Warm(run)) if run.len() < RUN_ENTRIES => run,
            _ => return,
        };
        let room = room.min((RUN_ENTRIES - run.len()) as u64 * OVERHEAD_BYTES);
        while unpaged_bytes(added) < room
            && let Some(entry) = entries.next()
        {
            added += Tally::of(&entry);
            push_back(run, entry);
        }
        self.head_footprint += if is_head_open { footprint(added) } else { 0 };
        *tally += added;
    }

    /// Adds messages that only the store is to hold.
    pub(super) fn push_cold(&mut self, range: PagedRange, tally: &mut Tally) {
        *tally += Tally { count: range.count, body_bytes: range.body_bytes, resident: 0 };
        self.append_range(range);
    }

    fn append_range(&mut self, next: PagedRange) {
        match self.rest.back_mut() {
            Some(Part::Paged(range))
                if range.last + 1 == next.first || Some(range.last) > self.last_left_out =>
            {
                range.last = next.last;
                range.count += next.count;
                range.body_bytes += next.body_bytes;
            }
            _ => self.rest.push_back(Part::Paged(next)),
        }
    }

    /// Notes that the recovered message `seq` does not join the band.
    pub(super) fn leave_out(&mut self, seq: u64) {
        self.last_left_out = Some(seq);
    }

    /// Puts messages that are older than all of the band's before those. Each comes with its entry, if that is in
    /// memory. Any other message below `end` may be in the store without being in the band.
    pub(super) fn prepend(&mut self, messages: impl Iterator<Item = (u64, Option<Entry>)>, end: u64) {
        let (head, rest) = (std::mem::take(&mut self.head), std::mem::take(&mut self.rest));
        (self.head_footprint, self.last_left_out, self.is_load_stale) =
            (0, Some(end), self.loading.is_some());
        for (seq, entry) in messages {
            match entry {
                Some(entry) => self.push(entry, &mut Tally::default()),
                None => self
                    .append_range(PagedRange { first_expires_us: None, ..PagedRange::single(seq, 0, None) }),
            }
        }
        for part in std::iter::once(Part::Warm(head)).chain(rest) {
            match part {
                Part::Paged(range) => self.append_range(range),
                Part::Warm(run) => run.into_iter().for_each(|entry| self.push(entry, &mut Tally::default())),
            }
        }
    }

    /// Takes out those of `seqs`, which ascend, that are in the band. Returns the ones that were in memory, and the
    /// numbers of the others. With `leaves_holes`, the store will keep them until each [`close_hole`](Band::close_hole).
    ///
    /// Each must have been in the store or in the band, and not have been extracted since.
    pub(super) fn extract(&mut self, seqs: &[u64], leaves_holes: bool) -> (Vec<Entry>, Vec<u64>) {
        let (mut warm, mut cold) = (extract_sorted(&mut self.head, seqs, |entry| entry.seq), Vec::new());
        self.head_footprint -= warm.iter().map(Tally::of).map(footprint).sum::<u64>();
        let start = self.rest.partition_point(|part| Some(&part.span().1) < seqs.first());
        let end = self.rest.partition_point(|part| Some(&part.span().0) <= seqs.last());
        for at in (start..end).rev() {
            let (first, last) = self.rest[at].span();
            let within =
                &seqs[seqs.partition_point(|seq| *seq < first)..seqs.partition_point(|seq| *seq <= last)];
            let is_empty = match &mut self.rest[at] {
                Part::Warm(run) => {
                    warm.extend(extract_sorted(run, within, |entry| entry.seq));
                    run.is_empty()
                }
                Part::Paged(range) => {
                    for seq in within.iter().filter(|seq| !self.holes.contains(seq)) {
                        (range.count, range.first_expires_us) = (range.count - 1, None);
                        self.is_load_stale |= at == 0 && self.loading.is_some();
                        cold.push(*seq);
                    }
                    range.count == 0
                }
            };
            if is_empty {
                self.rest.remove(at);
            }
        }
        if self.head.is_empty() {
            self.renew_head();
        }
        if leaves_holes {
            self.holes.extend(warm.iter().map(|entry| entry.seq).chain(cold.iter().copied()));
        }
        (warm, cold)
    }

    /// Notes that the store has been told to remove the extracted message `seq`.
    pub(super) fn close_hole(&mut self, seq: u64) {
        self.is_load_stale |= self.holes.remove(&seq) && self.loading.is_some();
    }

    /// The messages in memory from `first` on.
    pub(super) fn warm_from(&self, first: u64) -> impl Iterator<Item = &Entry> {
        let parts = self.rest.range(self.rest.partition_point(|part| part.span().1 < first)..);
        let runs = parts.filter_map(|part| if let Part::Warm(run) = part { Some(run) } else { None });
        let runs = std::iter::once(&self.head).chain(runs);
        runs.flat_map(move |run| run.range(run.partition_point(|entry| entry.seq < first)..))
    }

    /// The messages after the last that the store has had, oldest first. No earlier one can be left to it any more.
    pub(super) fn unstored_tail(&mut self) -> impl Iterator<Item = &mut Entry> {
        let recorded_below = self.recorded_below;
        let run = match self.rest.back_mut() {
            None => Some(&mut self.head),
            Some(Part::Warm(run)) => Some(run),
            Some(Part::Paged(_)) => None,
        };
        run.into_iter().flat_map(move |run| {
            let count =
                run.iter().rev().take_while(|it| it.seq >= recorded_below && !it.is(Flag::Stored)).count();
            run.range_mut(run.len() - count..)
        })
    }

    /// Drops from memory the messages that the store has. Returns false, and does nothing, while a page is on its way.
    pub(super) fn evict(&mut self, tally: &mut Tally, step: &mut Step) -> bool {
        if self.loading.is_some() {
            return false;
        }
        let (head, rest) = (std::mem::take(&mut self.head), std::mem::take(&mut self.rest));
        self.head_footprint = 0;
        for part in std::iter::once(Part::Warm(head)).chain(rest) {
            match part {
                Part::Paged(range) => self.append_range(range),
                Part::Warm(run) => run.into_iter().for_each(|entry| self.evict_entry(entry, tally, step)),
            }
        }
        true
    }

    fn evict_entry(&mut self, entry: Entry, tally: &mut Tally, step: &mut Step) {
        if entry.is(Flag::Stored) {
            tally.resident -= Tally::of(&entry).resident;
            self.append_range(PagedRange::of(&entry));
            step.drop_later(entry.message);
        } else {
            // The tally has it already.
            self.push(entry, &mut Tally::default());
        }
    }

    /// A sequence number that is at most the first message's.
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
        let entry = self.head.pop_front()?.by_words();
        self.note_taken(Tally::of(&entry), tally);
        Some(entry)
    }

    #[inline(always)]
    pub(super) fn take_plain<'a>(&'a mut self, tally: &'a mut Tally) -> TakePlain<'a> {
        TakePlain { band: self, tally, taken: Tally::default() }
    }

    #[inline(always)]
    fn note_taken(&mut self, taken: Tally, tally: &mut Tally) {
        *tally -= taken;
        self.head_footprint -= footprint(taken);
        if self.head.is_empty() && (self.head.capacity() > KEPT_CAPACITY || !self.rest.is_empty()) {
            self.renew_head();
        }
    }

    /// For an empty `head`: gives back its room if that is much, and puts the next run in its place.
    #[inline(never)]
    fn renew_head(&mut self) {
        if let Some(Part::Warm(run)) = self.rest.pop_front_if(|part| matches!(part, Part::Warm(_))) {
            self.head_footprint = run.iter().map(Tally::of).map(footprint).sum();
            self.head = run;
        } else if self.head.capacity() > KEPT_CAPACITY {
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
    pub(super) fn read_ahead(&mut self, demand: Demand, step: &mut Step) {
        if let Some(range) = self.first_range()
            && self.loading.is_none()
            && self.head_footprint < READ_AHEAD_BYTES
        {
            self.loading = self.next_load(range, demand, step);
            step.loads.extend(self.loading);
        }
    }

    fn next_load(&self, range: &PagedRange, demand: Demand, step: &mut Step) -> Option<Load> {
        let page = Load { first: range.first, last: range.last, is_range: true };
        match range.first_expires_us {
            _ if !self.head.is_empty() => (demand != Demand::None && !step.is_memory_short).then_some(page),
            _ if demand == Demand::Now => Some(page),
            None => Some(Load { last: range.first, ..page }),
            Some(NEVER) => None,
            Some(expires_us) => step.has_come(expires_us).then_some(page),
        }
    }

    /// Takes in a page. Returns false if the store lacks messages that the range counts.
    pub(super) fn paged(&mut self, load: Load, page: Page, tally: &mut Tally) -> bool {
        if self.loading.take_if(|asked| *asked == load).is_none() || std::mem::take(&mut self.is_load_stale) {
            return true;
        }
        let Some(Part::Paged(mut range)) = self.rest.pop_front() else { return false };
        for stored in page.entries {
            if stored.meta & WAITING != 0 || self.holes.contains(&stored.seq) {
                continue;
            }
            let entry = Entry {
                seq: stored.seq,
                state: self.restored_state(stored.seq, stored.meta),
                message: stored.message,
            };
            let Some(count) = range.count.checked_sub(1) else { return false };
            range.count = count;
            range.body_bytes = range.body_bytes.saturating_sub(entry.body_bytes());
            let added = Tally::of(&entry);
            tally.resident += added.resident;
            self.head_footprint += footprint(added);
            self.head.push_back(entry);
        }
        if range.count > 0 {
            range.first = page.next.unwrap_or(load.last + 1);
            range.first_expires_us = Some(0);
            self.rest.push_front(Part::Paged(range));
            return range.first <= range.last;
        }
        true
    }

    /// The state of an entry that comes from the store.
    pub(super) fn restored_state(&self, seq: u64, meta: u64) -> u64 {
        let redelivered = if seq < self.redelivered_below { Flag::Redelivered as u64 } else { 0 };
        stored_state(meta) | Flag::Stored as u64 | redelivered
    }

    /// Empties the band, and returns ranges that held all of its messages and none that is out.
    pub(super) fn clear(&mut self, step: &mut Step) -> Vec<(u64, u64)> {
        let last = self.rest.back().map(|part| part.span().1).or(self.head.back().map(|entry| entry.seq));
        let Some((first, last)) = self.front_seq().zip(last) else { return Vec::new() };
        let ranges = if self.last_left_out < Some(first) {
            vec![(first, last)]
        } else {
            let paged = self.rest.iter().filter(|part| matches!(part, Part::Paged(_))).map(Part::span);
            self.warm_from(0).map(|entry| (entry.seq, entry.seq)).chain(paged).collect()
        };
        let Band { redelivered_below, handed_out_below, recorded_below, .. } = *self;
        let emptied = Band { redelivered_below, handed_out_below, recorded_below, ..Band::default() };
        let warm_count = self.head.len();
        step.drop_all(Box::new(std::mem::replace(self, emptied)), warm_count);
        ranges
    }

    pub(super) fn pieces(&self) -> impl Iterator<Item = Piece> {
        let rest = self.rest.iter().flat_map(|part| {
            let (run, cold) = match *part {
                Part::Warm(ref run) => (Some(run), None),
                Part::Paged(PagedRange { first, last, count, .. }) => (
                    None,
                    Some(Piece::Cold { first, last, count, redelivered_below: self.redelivered_below }),
                ),
            };
            run.into_iter().flatten().cloned().map(Piece::Warm).chain(cold)
        });
        self.head.iter().cloned().map(Piece::Warm).chain(rest)
    }

    /// The messages before the first that only the store has.
    pub(super) fn resident(&self) -> impl Iterator<Item = &Entry> {
        let runs =
            self.rest.iter().map_while(|part| if let Part::Warm(run) = part { Some(run) } else { None });
        self.head.iter().chain(runs.flatten())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_band_of_several_runs_keeps_its_order_and_its_totals() {
        let (mut band, mut tally, mut random) =
            (Band::default(), Tally::default(), fastrand::Rng::with_seed(1));
        let (mut new, mut taken) = ((0..).map(|seq| Entry::plain(seq, "job".into())), Vec::new());
        for _ in 0..500 {
            new.by_ref().take(random.usize(..30)).for_each(|entry| band.push(entry, &mut tally));
            band.extend(new.by_ref().take(random.usize(..100)), u64::MAX, &mut tally);
            taken.extend(band.take_plain(&mut tally).take(random.usize(..60)).map(|entry| entry.seq));
            assert_eq!(band.front_seq(), (tally.count > 0).then_some(taken.len() as u64));
        }
        assert!(band.rest.len() > 2 && band.head.len() <= RUN_ENTRIES);
        assert_eq!(band.pieces().count() as u64, tally.count);

        taken.extend(std::iter::from_fn(|| band.pop(&mut tally)).map(|entry| entry.seq));

        assert!(taken.into_iter().eq(0..new.next().unwrap().seq));
        assert_eq!((tally, band.head_footprint), (Tally::default(), 0));
    }
}
