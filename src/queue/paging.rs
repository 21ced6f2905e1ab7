//! A running backlog's dealings with the store: what is recorded, what is left to it, and what comes back from it.

use super::Backlog;
use super::band::PagedRange;
use super::delays::WAITING_BAND;
use super::entry::{BAND_SHIFT, Entry, Flag, Item, Tally, UNROUTED, WAITING, stored_state};
use super::line::{Line, band_of};
use super::step::{Load, Step};
use crate::message::Message;
use crate::store::{Op, Page, Stored};

/// A backlog that takes more memory than this pages new messages out to the store.
const RESIDENT_BYTES: u64 = 8 << 20;
/// The same, while memory is short.
const SHORT_RESIDENT_BYTES: u64 = 64 << 10;
/// A backlog of fewer messages is short even if they are large: a publisher with a small window would otherwise
/// keep it paged for good, at the speed of the disk.
const FEW_MESSAGES: u64 = 64;
/// The most memory that such a backlog takes, or a 32nd of the memory limit if that is less.
const FEW_RESIDENT_BYTES: u64 = 64 << 20;
/// Roughly what a message takes in memory beside its body.
pub(super) const OVERHEAD_BYTES: u64 = 96;

/// What the store does for a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// There is no store.
    Memory,
    /// It holds a long backlog, until the engine stops.
    Paged,
    /// It also keeps the queue and its persistent messages over a restart.
    Durable,
}

/// The memory that messages take, or would take if none were left to the store.
#[inline(always)]
pub(super) fn unpaged_bytes(part: Tally) -> u64 {
    part.resident.max(part.body_bytes + part.count * OVERHEAD_BYTES)
}

impl Backlog {
    #[inline]
    pub(super) fn is_too_heavy(&self, part: Tally, step: &Step) -> bool {
        unpaged_bytes(part) > self.resident_limit(step)
    }

    /// Whether `entry`, which joins the ready messages, is to be left to the store.
    #[inline(always)]
    pub(super) fn is_too_heavy_for(&self, entry: &Entry, step: &Step) -> bool {
        let (ready, body_bytes) = (self.ready(), entry.body_bytes());
        let is_few = || {
            ready.count < FEW_MESSAGES
                && unpaged_bytes(ready) + body_bytes <= FEW_RESIDENT_BYTES.min(step.memory_limit / 32)
        };
        unpaged_bytes(ready).max(body_bytes) > self.resident_limit(step)
            && (step.is_memory_short || !is_few())
    }

    /// Whether so many messages wait to be passed on to other queues that no more may leave the store.
    #[inline]
    pub fn is_congested(&self, step: &Step) -> bool {
        step.unforwarded.count > 0 && self.is_too_heavy(step.unforwarded, step)
    }

    /// How much [`unpaged_bytes`] may join the ready messages before they are too heavy.
    #[inline]
    pub(super) fn room_in_memory(&self, step: &Step) -> u64 {
        self.resident_limit(step).saturating_sub(unpaged_bytes(self.ready()))
    }

    #[inline]
    fn resident_limit(&self, step: &Step) -> u64 {
        match self.storage {
            Storage::Memory => u64::MAX,
            _ if step.is_memory_short => SHORT_RESIDENT_BYTES,
            _ => RESIDENT_BYTES,
        }
    }

    /// Whether the queue keeps `message` over a restart. A quorum queue ignores the delivery mode, and so
    /// does a delaying exchange, which cannot know yet whether the message is bound for a quorum queue.
    #[inline]
    pub fn outlives_restart(&self, message: &Message) -> bool {
        self.storage == Storage::Durable
            && (message.is_persistent() || self.rules.quorum || self.rules.forwards)
    }

    #[inline]
    pub(super) fn record_if_durable(&mut self, entry: &mut Entry, meta: u64, step: &mut Step) {
        if self.outlives_restart(&entry.message) {
            step.needs_sync = true;
            self.record(entry, meta, true, step);
        }
    }

    pub(super) fn record_for_paging(&mut self, entry: &mut Entry, meta: u64, step: &mut Step) {
        create_scope(&mut self.has_scope, step);
        if !entry.is(Flag::Stored) {
            self.record(entry, meta, false, step);
        }
    }

    #[inline]
    fn record(&mut self, entry: &mut Entry, meta: u64, durable: bool, step: &mut Step) {
        record(entry, meta, durable, step);
        self.line
            .bands
            .get_mut(band_of(entry.seq))
            .into_iter()
            .for_each(|it| it.recorded_below = entry.seq + 1);
    }

    /// Hands the store the last messages of a band that it lacks, so that they can be evicted. No later message
    /// of the band may have been recorded.
    pub(super) fn record_tail(&mut self, band: usize, step: &mut Step) {
        // With 256 priorities, the last band has the records of waiting messages among its own.
        if band == usize::from(WAITING_BAND) {
            return;
        }
        let (start, Line { bands, returned, .. }) = ((band as u64) << BAND_SHIFT, &mut self.line);
        let first = bands[band].recorded_below.max(start);
        let returned = returned.range_mut(start..start + (1 << BAND_SHIFT)).map(|(_, item)| item);
        let sorted = self.fair.as_mut().map(|fair| fair.take_unrecorded(first, returned)).unwrap_or_default();
        let mut recorded_below = first;
        for entry in sorted.into_iter().chain(bands[band].unstored_tail()) {
            create_scope(&mut self.has_scope, step);
            record(entry, stored_state(entry.state), false, step);
            recorded_below = entry.seq + 1;
        }
        bands[band].recorded_below = recorded_below;
    }

    /// Puts an entry just admitted at the end of the line, and leaves its message to the store.
    #[inline(never)]
    pub(super) fn page_out(&mut self, mut entry: Entry, step: &mut Step) {
        if step.is_memory_short && !entry.is(Flag::Stored) {
            self.record_tail(band_of(entry.seq), step);
        }
        let meta = stored_state(entry.state);
        self.record_for_paging(&mut entry, meta, step);
        // The first message is likely to be wanted soon, and a rule may need it at once.
        if self.line.is_empty() && !(step.is_memory_short && self.is_plain) {
            return self.line.push(entry);
        }
        self.line.push_cold(PagedRange::of(&entry));
        step.drop_later(entry.message);
    }

    /// Whether the store has anything of this queue.
    pub fn has_scope(&self) -> bool {
        self.has_scope
    }

    /// Takes in the answer to a load. Returns false if the store lacks a message that it was given.
    pub fn paged(&mut self, load: Load, page: Page) -> bool {
        if load.is_range {
            return self.line.paged(load, page);
        }
        for stored in page.entries {
            let left = match &mut self.fair {
                Some(fair) => fair.fill(stored, &mut self.line),
                None => Some(stored),
            };
            let Some(Stored { seq, meta, message }) = left else { continue };
            if meta & UNROUTED != 0 {
                if let Some(unrouted) = &mut self.unrouted {
                    unrouted.fill(seq, message);
                }
            } else if meta & WAITING != 0 {
                self.delays.fill(seq, meta, message);
            } else if let (Some(message), Some(keys)) = (self.line.fill(seq, message), &mut self.keys) {
                keys.fill(seq, message);
            }
        }
        let is_lacking =
            |item: &Item| matches!(item, Item::Cold { asked: true, seq, .. } if *seq <= load.last);
        !(self.line.returned.range(load.first..=load.last).any(|(_, item)| is_lacking(item))
            || self.fair.as_ref().is_some_and(|fair| fair.lacks(load))
            || self.unrouted.as_ref().is_some_and(|unrouted| unrouted.lacks(load.first, load.last))
            || self.delays.lacks(|seq| (load.first..=load.last).contains(&seq)))
    }
}

fn create_scope(has_scope: &mut bool, step: &mut Step) {
    if !std::mem::replace(has_scope, true) {
        step.ops.push(Op::Create { scope: step.scope, durable: false });
    }
}

fn record(entry: &mut Entry, meta: u64, durable: bool, step: &mut Step) {
    entry.mark(Flag::Stored, true);
    let (scope, seq, group) = (step.scope, entry.seq, step.group.filter(|_| durable));
    step.ops.push(Op::Enqueue { scope, seq, meta, message: entry.message.clone(), durable, group });
}
