//! The ready messages of one priority that share a value of the fair header, in three sorted parts.

use std::collections::{BTreeSet, VecDeque};

use crate::queue::entry::{BAND_SHIFT, Entry, Flag, Tally};
use crate::queue::ranges::extract_sorted;
use crate::queue::step::Step;

/// A part keeps room for this many messages, however few it has.
const KEPT_CAPACITY: usize = 8;

pub(super) struct Tenant {
    pub(super) band: u8,
    /// The hash of its value.
    pub(super) value: u64,
    /// Its neighbours in the round of its band.
    pub(super) previous: u32,
    pub(super) next: u32,
    /// Messages that were never out, and are in memory.
    pub(super) warm: VecDeque<Entry>,
    /// Messages that were never out, and that only the store has.
    pub(super) cold: VecDeque<Slot>,
    /// The places of its messages among the line's returned ones.
    pub(super) placed: BTreeSet<u64>,
}

/// A message in 8 bytes: its sequence number without the band, whether a read of it is under way, and the
/// number of bits in its size.
#[derive(Clone, Copy)]
pub(super) struct Slot(u64);

/// The part that has a tenant's first message.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    Warm,
    Cold,
    Placed,
}

impl Slot {
    const ASKED: u64 = 0x80;

    pub(super) fn new(seq: u64, body_bytes: u64) -> Slot {
        Slot(seq << 8 | u64::from(u64::BITS - body_bytes.leading_zeros()))
    }

    #[inline]
    pub(super) fn seq(self, band: u8) -> u64 {
        u64::from(band) << BAND_SHIFT | self.0 >> 8
    }

    /// Between once and twice the size of the body.
    pub(super) fn max_bytes(self) -> u64 {
        1 << (self.0 & 0x3f)
    }

    pub(super) fn is_asked(self) -> bool {
        self.0 & Slot::ASKED != 0
    }

    /// Returns true if it was not asked for yet, so that the caller must start the read.
    pub(super) fn ask(&mut self) -> bool {
        let was_asked = self.is_asked();
        self.0 |= Slot::ASKED;
        !was_asked
    }
}

impl Tenant {
    /// A tenant that is alone in its round, at `index`.
    pub(super) fn new(band: u8, value: u64, index: u32) -> Tenant {
        let (warm, cold, placed) = Default::default();
        Tenant { band, value, previous: index, next: index, warm, cold, placed }
    }

    /// The place of its first message, and where that is.
    #[inline(always)]
    pub(super) fn first(&self) -> Option<(u64, Part)> {
        let warm = self.warm.front().map(|entry| (entry.seq, Part::Warm));
        if self.cold.is_empty() && self.placed.is_empty() {
            return warm;
        }
        let cold = self.cold.front().map(|slot| (slot.seq(self.band), Part::Cold));
        [warm, cold, self.placed.first().map(|place| (*place, Part::Placed))].into_iter().flatten().min()
    }

    /// Adds a message after all the other cold ones. A deque that doubled would waste too much.
    pub(super) fn push_cold(&mut self, slot: Slot) {
        if self.cold.len() == self.cold.capacity() {
            self.cold.reserve_exact(self.cold.len() / 4 + 2);
        }
        self.cold.push_back(slot);
    }

    /// Puts a message that was read back in the place of its slot.
    pub(super) fn fill(&mut self, entry: Entry) {
        let at = self.cold.partition_point(|slot| slot.seq(self.band) < entry.seq);
        self.cold.remove(at);
        if self.warm.capacity() == 0 {
            self.warm.reserve_exact(1);
        }
        self.warm.insert(self.warm.partition_point(|other| other.seq < entry.seq), entry);
    }

    /// Drops from memory the messages that the store has, and returns their slots.
    pub(super) fn evict(&mut self, tally: &mut Tally, step: &mut Step) -> Vec<Slot> {
        let mut slots = Vec::new();
        for entry in std::mem::take(&mut self.warm) {
            if entry.is(Flag::Stored) {
                tally.resident -= Tally::of(&entry).resident;
                slots.push(Slot::new(entry.seq, entry.body_bytes()));
                step.drop_later(entry.message);
            } else {
                self.warm.push_back(entry);
            }
        }
        let last = self.cold.back().map_or(0, |slot| slot.0);
        let (before, after) = slots.split_at(slots.partition_point(|slot| slot.0 < last));
        after.iter().for_each(|slot| self.push_cold(*slot));
        self.cold.reserve_exact(before.len());
        for slot in before.iter().rev() {
            self.cold.insert(self.cold.partition_point(|other| other.0 < slot.0), *slot);
        }
        slots
    }

    /// Takes out those of `seqs`, which ascend, that were never out.
    pub(super) fn extract(&mut self, seqs: &[u64]) -> (Vec<Entry>, Vec<u64>) {
        let cold = extract_sorted(&mut self.cold, seqs, |slot| slot.seq(self.band));
        let cold = cold.into_iter().map(|slot| slot.seq(self.band)).collect();
        (extract_sorted(&mut self.warm, seqs, |entry| entry.seq), cold)
    }

    /// Gives back room that is no longer needed.
    #[inline]
    pub(super) fn shrink(&mut self) {
        if self.warm.capacity() > KEPT_CAPACITY.max(self.warm.len() * 4) {
            self.warm.shrink_to(self.warm.len() * 2);
        }
        if self.cold.capacity() > KEPT_CAPACITY.max(self.cold.len() * 3 / 2) {
            self.cold.shrink_to(self.cold.len() * 9 / 8);
        }
    }
}
