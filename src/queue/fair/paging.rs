//! Reading the tenants' messages back in the order of their turns, and leaving them to the store.

use std::cmp::Reverse;

use super::tenant::Part;
use super::{Fair, Pick};
use crate::queue::entry::{Entry, Flag, Item, Tally};
use crate::queue::line::{Line, band_of, load_items};
use crate::queue::paging::OVERHEAD_BYTES;
use crate::queue::step::{Demand, Load, Step};
use crate::store::Stored;

/// How far ahead of the turns messages are read, and how far while memory is short.
const AHEAD_BYTES: u64 = 2 << 20;
const SHORT_AHEAD_BYTES: u64 = 32 << 10;
/// When the oldest message is read, so are those up to this many sequence numbers after it.
const OLDEST_SEQS: u64 = 256;
/// Reading this many bytes in vain costs less than another read.
const SKIPPED_BYTES: u64 = 8 << 10;

fn ahead_bytes(step: &Step) -> u64 {
    if step.is_memory_short { SHORT_AHEAD_BYTES } else { AHEAD_BYTES }
}

impl Fair {
    /// The message that `pick` means. `None` if there is none, or only the store has it. Then it is read back if
    /// `demand` or its expiry calls for that.
    #[inline]
    pub(in crate::queue) fn front<'a>(
        &'a mut self,
        pick: Pick,
        line: &'a mut Line,
        demand: Demand,
        step: &mut Step,
    ) -> Option<&'a Entry> {
        let index = self.pick(pick)? as usize;
        let (place, part) = self.tenants[index].first()?;
        if self.cold_count > 0 {
            self.read_for(pick, index, demand, step);
        }
        match part {
            Part::Cold => None,
            Part::Warm => {
                let entry = self.tenants[index].warm.front()?;
                self.seen[pick as usize] = Some((place, entry.expires_us()));
                Some(entry)
            }
            Part::Placed => {
                if let Some(item) = line.returned.get(&place).filter(|item| item.is_unasked())
                    && (demand == Demand::Now || item.expires_us().is_some_and(|at_us| step.has_come(at_us)))
                {
                    load_items(line.returned.range_mut(place..).map(|(_, item)| item), step);
                }
                if let Item::Warm(entry) = line.returned.get(&place)? { Some(entry) } else { None }
            }
        }
    }

    #[inline(never)]
    fn read_for(&mut self, pick: Pick, index: usize, demand: Demand, step: &mut Step) {
        let tenant = &self.tenants[index];
        let missing = tenant.first().filter(|(_, part)| *part == Part::Cold && !tenant.cold[0].is_asked());
        let is_needed = missing.is_some_and(|(seq, _)| match self.seen[pick as usize] {
            _ if demand == Demand::Now => true,
            Some((seen, expires_us)) if seen == seq => expires_us.is_some_and(|at_us| step.has_come(at_us)),
            _ => self.may_expire,
        });
        let is_due = self.until_read_ahead == 0 && self.asked.is_empty() && !step.is_memory_short;
        match pick {
            Pick::InTurn if is_needed || (is_due && demand != Demand::None) => self.read_next_turns(step),
            Pick::Oldest if is_needed => self.read_oldest(step),
            _ => {}
        }
    }

    /// Sees to it that each of the next tenants has its share of [`ahead_bytes`] in memory, and at least one message.
    fn read_next_turns(&mut self, step: &mut Step) {
        let (round, mut left_bytes) = (&self.rounds[self.first_band], ahead_bytes(step));
        let (share_bytes, mut index) = (left_bytes / round.len as u64, round.first);
        let (mut seqs, mut covered) = (Vec::new(), 0);
        for _ in 0..round.len {
            let tenant = &mut self.tenants[index as usize];
            let first_cold = tenant.cold.front().map_or(u64::MAX, |slot| slot.seq(tenant.band));
            let warm = tenant.warm.iter().take_while(|entry| entry.seq < first_cold).map(Entry::body_bytes);
            let cold = tenant.cold.iter_mut().map(|slot| {
                if slot.ask() {
                    seqs.push((slot.seq(tenant.band), index));
                }
                slot.max_bytes()
            });
            let mut bytes = 0;
            for body_bytes in warm.chain(cold) {
                (bytes, covered) = (bytes + body_bytes + OVERHEAD_BYTES, covered + 1);
                if bytes >= share_bytes {
                    break;
                }
            }
            (left_bytes, index) = (left_bytes.saturating_sub(bytes.max(OVERHEAD_BYTES)), tenant.next);
            if left_bytes == 0 {
                break;
            }
        }
        self.until_read_ahead = covered / 2 + 1;
        self.load(seqs, step);
    }

    /// Asks for the oldest messages of the highest priority.
    fn read_oldest(&mut self, step: &mut Step) {
        let (band, mut left_bytes) = (self.first_band, ahead_bytes(step));
        let end = self.oldest_place(band).unwrap_or(0) + OLDEST_SEQS;
        let (mut seqs, mut visited) = (Vec::new(), Vec::new());
        while left_bytes > 0
            && let Some((place, index)) = self.oldest(band).filter(|(place, _)| *place < end)
        {
            self.rounds[band].by_age.as_mut().and_then(|heap| heap.pop());
            visited.push(Reverse((place, index)));
            for slot in self.tenants[index as usize].cold.iter_mut() {
                if left_bytes == 0 || slot.seq(band as u8) >= end {
                    break;
                }
                left_bytes = left_bytes.saturating_sub(slot.max_bytes());
                if slot.ask() {
                    seqs.push((slot.seq(band as u8), index));
                }
            }
        }
        self.rounds[band].by_age.iter_mut().for_each(|heap| heap.extend(&visited));
        self.load(seqs, step);
    }

    /// Starts the reads of messages with their tenants. Those that are close share one.
    fn load(&mut self, mut seqs: Vec<(u64, u32)>, step: &mut Step) {
        seqs.sort_unstable();
        let max_gap =
            if step.is_memory_short { 0 } else { SKIPPED_BYTES / (self.max_cold_bytes + 4 * OVERHEAD_BYTES) };
        for run in seqs.chunk_by(|one, next| next.0 - one.0 <= max_gap + 1) {
            step.loads.push(Load { first: run[0].0, last: run[run.len() - 1].0, is_range: false });
        }
        self.asked.extend(seqs);
    }

    /// Takes a message that was read, or hands it back if it was not asked for.
    pub(in crate::queue) fn fill(&mut self, stored: Stored, line: &mut Line) -> Option<Stored> {
        let Some(index) = self.asked.remove(&stored.seq) else { return Some(stored) };
        let state = line.bands[band_of(stored.seq)].restored_state(stored.seq, stored.meta);
        let entry = Entry { seq: stored.seq, state, message: stored.message };
        line.tally.resident += Tally::of(&entry).resident;
        self.cold_count -= 1;
        self.tenants[index as usize].fill(entry);
        None
    }

    /// Whether a message of `load` was asked for and is still missing.
    pub(in crate::queue) fn lacks(&self, load: Load) -> bool {
        self.asked.range(load.first..=load.last).next().is_some()
    }

    /// Notes that the message `seq` has come, and that the store lacks it.
    #[inline]
    pub(in crate::queue) fn note_unrecorded(&mut self, seq: u64) {
        self.rounds[band_of(seq)].has_unrecorded = true;
    }

    /// The messages of `band` from `first` on that the store lacks, in order. The caller must record them.
    pub(in crate::queue) fn take_unrecorded<'a>(
        &'a mut self,
        first: u64,
        returned: impl Iterator<Item = &'a mut Item>,
    ) -> Vec<&'a mut Entry> {
        let band = band_of(first);
        if !std::mem::take(&mut self.rounds[band].has_unrecorded) {
            return Vec::new();
        }
        let tenants = self.tenants.iter_mut().filter(|(_, tenant)| usize::from(tenant.band) == band);
        let fresh =
            tenants.flat_map(|(_, it)| it.warm.iter_mut().rev().take_while(|entry| entry.seq >= first));
        let returned =
            returned.filter_map(|item| if let Item::Warm(entry) = item { Some(entry) } else { None });
        let is_wanted =
            |entry: &&mut Entry| entry.seq >= first && band_of(entry.seq) == band && !entry.is(Flag::Stored);
        let mut entries: Vec<&mut Entry> = fresh.chain(returned).filter(is_wanted).collect();
        entries.sort_unstable_by_key(|entry| entry.seq);
        entries
    }

    /// Drops from memory the messages that the store has.
    pub(in crate::queue) fn evict(&mut self, tally: &mut Tally, step: &mut Step) {
        for (_, tenant) in self.tenants.iter_mut().filter(|(_, tenant)| tenant.warm.capacity() > 0) {
            let slots = tenant.evict(tally, step);
            self.cold_count += slots.len();
            self.max_cold_bytes =
                slots.iter().map(|slot| slot.max_bytes()).fold(self.max_cold_bytes, u64::max);
        }
    }
}
