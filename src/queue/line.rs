//! The order in which ready messages go out: by sequence number, whose top bits are the priority.
//!
//! New messages join a band. One that has left its band and is ready again goes among the
//! *returned*, which are sorted, so it has its original place at a cost that does not depend on the
//! order of the returns. So does one that takes the place of another.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry::Occupied;

use smallvec::SmallVec;

use super::band::{Band, PagedRange};
use super::entry::{BAND_SHIFT, Entry, Item, Tally};
use super::places::Places;
use super::step::{Demand, Load, Step};
use crate::message::Message;
use crate::store::Page;

/// How many single items are read back together, and about how many bytes.
pub(super) const LOAD_ITEMS: usize = 128;
const LOAD_BYTES: u64 = 1 << 20;

pub(super) struct Line {
    pub(super) bands: SmallVec<[Band; 1]>,
    /// No band before this one holds anything.
    first_band: usize,
    /// By place.
    pub(super) returned: BTreeMap<u64, Item>,
    pub(super) places: Places,
    pub(super) tally: Tally,
}

#[inline]
pub(super) fn band_of(seq: u64) -> usize {
    (seq >> BAND_SHIFT) as usize
}

/// Starts reads for the cold ones among the first `LOAD_ITEMS` of `items`, up to about `LOAD_BYTES`.
pub(super) fn load_items<'a>(items: impl Iterator<Item = &'a mut Item>, step: &mut Step) {
    let mut body_bytes: u64 = 0;
    for item in items.take(LOAD_ITEMS) {
        if item.ask() {
            step.load(item.seq());
        }
        body_bytes += item.tally().body_bytes;
        if body_bytes > LOAD_BYTES {
            break;
        }
    }
}

impl Line {
    pub(super) fn new(band_count: usize) -> Line {
        let bands: SmallVec<[Band; 1]> = (0..band_count).map(|_| Band::default()).collect();
        Line {
            bands,
            first_band: 0,
            returned: BTreeMap::new(),
            places: Places::default(),
            tally: Tally::default(),
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.tally.count == 0
    }

    /// Adds a new message.
    #[inline(always)]
    pub(super) fn push(&mut self, entry: Entry) {
        let index = band_of(entry.seq);
        self.first_band = self.first_band.min(index);
        self.bands[index].push(entry, &mut self.tally);
    }

    /// Adds new messages to a line of one band, until they take `room` bytes of memory.
    #[inline(always)]
    pub(super) fn extend(&mut self, entries: impl Iterator<Item = Entry>, room: u64) {
        self.bands[0].extend(entries, room, &mut self.tally);
    }

    /// Adds new messages of one band that only the store is to hold.
    pub(super) fn push_cold(&mut self, range: PagedRange) {
        self.first_band = self.first_band.min(band_of(range.first));
        self.bands[band_of(range.first)].push_cold(range, &mut self.tally);
    }

    /// See [`Band::prepend`]. The tally has the messages already.
    pub(super) fn prepend(
        &mut self,
        band: usize,
        messages: impl Iterator<Item = (u64, Option<Entry>)>,
        end: u64,
    ) {
        self.first_band = 0;
        self.bands[band].prepend(messages, end);
    }

    /// Adds a message to the returned ones, and returns its place.
    pub(super) fn put_back(&mut self, item: Item) -> u64 {
        let place = self.places.of(item.seq());
        self.tally += item.tally();
        self.returned.insert(place, item);
        place
    }

    /// Takes the returned message `seq`, with its place.
    pub(super) fn take_returned(&mut self, seq: u64) -> Option<(u64, Item)> {
        let Occupied(found) = self.returned.entry(self.places.of(seq)) else { return None };
        (found.get().seq() == seq)
            .then(|| found.remove_entry())
            .inspect(|(_, item)| self.tally -= item.tally())
    }

    /// Takes the returned message at `place`, if it is in memory.
    pub(super) fn pop_at(&mut self, place: u64) -> Option<Entry> {
        let Item::Warm(Entry { seq, .. }) = *self.returned.get(&place)? else { return None };
        if let (_, Item::Warm(entry)) = self.take_returned(seq)? { Some(entry) } else { None }
    }

    /// Moves on to the first band that holds anything, and says whether a returned message is before it.
    #[inline(always)]
    fn is_led_by_returned(&mut self) -> bool {
        while self.first_band + 1 < self.bands.len() && self.bands[self.first_band].front_seq().is_none() {
            self.first_band += 1;
        }
        self.returned
            .first_key_value()
            .is_some_and(|(seq, _)| self.bands[self.first_band].front_seq().is_none_or(|first| *seq < first))
    }

    /// The first message. `None` if there is none, or only the store has it. Then it is read back if
    /// `demand` or its expiry calls for that.
    #[inline(always)]
    pub(super) fn front(&mut self, demand: Demand, step: &mut Step) -> Option<&Entry> {
        if !self.is_led_by_returned() {
            let band: &mut Band = &mut self.bands[self.first_band];
            band.read_ahead(demand, step);
            return band.front();
        }
        self.first_returned(demand, step)
    }

    fn first_returned(&mut self, demand: Demand, step: &mut Step) -> Option<&Entry> {
        if let Some(first) = self.returned.values().next().filter(|first| first.is_unasked())
            && (demand == Demand::Now
                || first.expires_us().is_some_and(|expires_us| step.has_come(expires_us)))
        {
            load_items(self.returned.values_mut(), step);
        }
        match self.returned.values().next() {
            Some(Item::Warm(entry)) => Some(entry),
            _ => None,
        }
    }

    pub(super) fn front_seq(&mut self) -> Option<u64> {
        if self.is_led_by_returned() {
            self.returned.keys().next().copied()
        } else {
            self.bands[self.first_band].front_seq()
        }
    }

    /// Takes the first message, if it is in memory.
    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<Entry> {
        if !self.is_led_by_returned() {
            return self.bands[self.first_band].pop(&mut self.tally);
        }
        self.pop_returned()
    }

    fn pop_returned(&mut self) -> Option<Entry> {
        let first = self.returned.first_entry().filter(|first| matches!(first.get(), Item::Warm(_)))?;
        self.tally -= first.get().tally();
        match first.remove() {
            Item::Warm(entry) => Some(entry),
            Item::Cold { .. } => None,
        }
    }

    pub(super) fn paged(&mut self, load: Load, page: Page) -> bool {
        self.bands[band_of(load.first)].paged(load, page, &mut self.tally)
    }

    /// Gives a returned item its message, or hands the message back if there is no such item.
    pub(super) fn fill(&mut self, seq: u64, message: Message) -> Option<Message> {
        match self.returned.get_mut(&self.places.of(seq)).filter(|item| item.seq() == seq) {
            Some(Item::Warm(_)) => {}
            Some(item) => item.fill(message, &mut self.tally),
            None => return Some(message),
        }
        None
    }
}
