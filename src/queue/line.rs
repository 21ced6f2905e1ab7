//! The order in which ready messages go out: by sequence number, whose top bits are the priority.
//!
//! New messages join a lane. One that has left its lane and is ready again goes among the
//! *returned*, which are sorted, so it has its original place at a cost that does not depend on the
//! order of the returns.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::entry::{Entry, Item, LANE_SHIFT, Tally};
use super::lane::{Lane, PagedRange};
use super::step::{Demand, Load, Step};
use crate::message::Message;
use crate::store::Page;

/// How many single items are read back together, and about how many bytes.
pub(super) const LOAD_ITEMS: usize = 128;
const LOAD_BYTES: u64 = 1 << 20;

pub(super) struct Line {
    pub(super) lanes: SmallVec<[Lane; 1]>,
    /// No lane before this one holds anything.
    first_lane: usize,
    pub(super) returned: BTreeMap<u64, Item>,
    pub(super) tally: Tally,
}

#[inline]
pub(super) fn lane_of(seq: u64) -> usize {
    (seq >> LANE_SHIFT) as usize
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
    pub(super) fn new(lane_count: usize) -> Line {
        let lanes: SmallVec<[Lane; 1]> = (0..lane_count).map(|_| Lane::default()).collect();
        Line { lanes, first_lane: 0, returned: BTreeMap::new(), tally: Tally::default() }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.tally.count == 0
    }

    /// Adds a new message.
    #[inline(always)]
    pub(super) fn push(&mut self, entry: Entry) {
        let index = lane_of(entry.seq);
        self.first_lane = self.first_lane.min(index);
        self.lanes[index].push(entry, &mut self.tally);
    }

    /// Adds new messages to a line of one lane, until they take `room` bytes of memory.
    #[inline(always)]
    pub(super) fn extend(&mut self, entries: impl Iterator<Item = Entry>, room: u64) {
        self.lanes[0].extend(entries, room, &mut self.tally);
    }

    /// Adds new messages of one lane that only the store is to hold.
    pub(super) fn push_cold(&mut self, range: PagedRange) {
        self.first_lane = self.first_lane.min(lane_of(range.first));
        self.lanes[lane_of(range.first)].push_cold(range, &mut self.tally);
    }

    pub(super) fn put_back(&mut self, item: Item) {
        self.tally += item.tally();
        self.returned.insert(item.seq(), item);
    }

    /// Moves on to the first lane that holds anything, and says whether a returned message is before it.
    #[inline(always)]
    fn is_led_by_returned(&mut self) -> bool {
        while self.first_lane + 1 < self.lanes.len() && self.lanes[self.first_lane].front_seq().is_none() {
            self.first_lane += 1;
        }
        self.returned
            .first_key_value()
            .is_some_and(|(seq, _)| self.lanes[self.first_lane].front_seq().is_none_or(|first| *seq < first))
    }

    /// The first message. `None` if there is none, or only the store has it. Then it is read back if
    /// `demand` or its expiry calls for that.
    #[inline(always)]
    pub(super) fn front(&mut self, demand: Demand, step: &mut Step) -> Option<&Entry> {
        if !self.is_led_by_returned() {
            let lane: &mut Lane = &mut self.lanes[self.first_lane];
            lane.read_ahead(demand, step);
            return lane.front();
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
            self.lanes[self.first_lane].front_seq()
        }
    }

    /// Takes the first message, if it is in memory.
    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<Entry> {
        if !self.is_led_by_returned() {
            return self.lanes[self.first_lane].pop(&mut self.tally);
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
        self.lanes[lane_of(load.first)].paged(load, page, &mut self.tally)
    }

    /// Gives a returned item its message, or hands the message back if there is no such item.
    pub(super) fn fill(&mut self, seq: u64, message: Message) -> Option<Message> {
        match self.returned.get_mut(&seq) {
            Some(item) => item.fill(message, &mut self.tally),
            None => return Some(message),
        }
        None
    }
}
