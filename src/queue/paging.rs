//! A backlog's dealings with the store: what is recorded, what is left to it, and what comes back
//! from it, while running and after a restart.

use super::Backlog;
use super::dedup::Match;
use super::entry::{BACKUP, Entry, Flag, Item, LANE_SHIFT, Tally, UNROUTED, WAITING, expires_us};
use super::key::Key;
use super::line::lane_of;
use super::notes::{BCC_KEYS, REMEMBERED, RETURNS, UNDELIVERED};
use super::step::{Load, Step};
use crate::message::Message;
use crate::message::wire::{Cursor, Malformed};
use crate::store::{Op, Page, Stored};

/// A backlog that takes more memory than this pages new messages out to the store.
const RESIDENT_BYTES: u64 = 8 << 20;
/// The same, while memory is short.
const SHORT_RESIDENT_BYTES: u64 = 64 << 10;
/// Roughly what a message takes in memory beside its body.
const OVERHEAD_BYTES: u64 = 96;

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
            record(entry, meta, true, step);
        }
    }

    pub(super) fn record_for_paging(&mut self, entry: &mut Entry, meta: u64, step: &mut Step) {
        if !std::mem::replace(&mut self.has_scope, true) {
            step.ops.push(Op::Create { scope: step.scope, durable: false });
        }
        if !entry.is(Flag::Stored) {
            record(entry, meta, false, step);
        }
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
        for Stored { seq, meta, message } in page.entries {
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
        let is_lacking = |item: &Item| matches!(item, Item::Cold { asked: true, .. });
        !(self.line.returned.range(load.first..=load.last).any(|(_, item)| is_lacking(item))
            || self.unrouted.as_ref().is_some_and(|unrouted| unrouted.lacks(load.first, load.last))
            || self.delays.lacks(|seq| (load.first..=load.last).contains(&seq)))
    }

    /// Takes back the notes of an earlier run, before its messages. The scope's other keys, such as bindings,
    /// are passed over.
    pub fn restore_notes(
        &mut self,
        notes: &[(Vec<u8>, Vec<u8>)],
        was_clean: bool,
        step: &mut Step,
    ) -> Result<(), Malformed> {
        for (index, lane) in self.line.lanes.iter_mut().enumerate() {
            lane.redelivered_below = ((index as u64) << LANE_SHIFT) | self.next_seqs[index];
        }
        let mut remembered: Vec<(u64, Key)> = Vec::new();
        for (key, value) in notes {
            let mut from = Cursor::new(value);
            match key.split_first() {
                Some((&RETURNS, name)) => self.returns.restore(name, value)?,
                Some((&REMEMBERED, name)) if self.dedup.is_none() => step.erase(REMEMBERED, name),
                Some((&REMEMBERED, name)) => remembered.push((from.u64()?, Key::from_slice(name))),
                Some((&BCC_KEYS, name)) => self.bcc.get_or_insert_default().restore(name, value)?,
                Some((&UNDELIVERED, _)) => {
                    step.erase(UNDELIVERED, &[]);
                    for lane in self.line.lanes.iter_mut().filter(|_| was_clean) {
                        // Numbers that only transient messages had are used again.
                        lane.redelivered_below = lane.redelivered_below.min(from.u64()?);
                    }
                }
                _ => {}
            }
        }
        if let Some(dedup) = &mut self.dedup {
            dedup.restore(remembered);
        }
        Ok(())
    }

    /// Takes back a message of an earlier run. Returns false if the queue has no lane for it.
    pub fn restore(&mut self, stored: Stored, step: &mut Step) -> bool {
        if stored.meta & UNROUTED != 0 {
            self.restore_unrouted(stored, step);
            return true;
        }
        if stored.meta & WAITING != 0 {
            self.restore_waiting(stored, step);
            return true;
        }
        let Some(lane) = self.line.lanes.get(lane_of(stored.seq)) else { return false };
        let entry = lane.restore(stored);
        if let Some(keys) = &mut self.keys {
            keys.joined(entry.seq, &entry.message);
        }
        // An expired message may have been replaced by a later one with its deduplication key.
        if let Some(dedup) = &mut self.dedup
            && entry.expires_us().is_none_or(|expires_us| expires_us > step.now_us())
        {
            dedup.joined(&entry, true, step);
        }
        if let Some(bcc) = &mut self.bcc {
            bcc.claim(entry.seq);
        }
        // A message may wait out a retry only if it holds its ordering key. So keys are given out in order, up
        // to the last message that has a count of returns.
        let is_free =
            self.returns.claim(entry.seq) && self.keys.as_mut().is_none_or(|keys| keys.try_hold(&entry));
        match self.returns.due_us(entry.seq, step).filter(|_| is_free) {
            Some(due_us) => {
                self.line.lanes[lane_of(entry.seq)].end_range();
                self.returns
                    .await_retry(due_us, Item::new(entry, self.is_too_heavy(self.returns.tally, step), step));
            }
            None => self.enqueue(entry, step),
        }
        true
    }

    fn restore_waiting(&mut self, Stored { seq, meta, message }: Stored, step: &mut Step) {
        let entry = Entry { seq, state: Flag::Stored as u64 | (meta & Flag::Forwarded as u64), message };
        if let Some(dedup) = &mut self.dedup {
            // Waiting messages are recovered last, so an original that survived is known by now.
            if meta & BACKUP != 0 && dedup.find(&entry.message, entry.is(Flag::Forwarded), step) != Match::New
            {
                return step.discard(entry);
            }
            dedup.joined(&entry, true, step);
        }
        let evict = self.is_too_heavy(self.delays.tally, step);
        self.delays.push(entry, expires_us(meta).unwrap_or(0), evict, step);
    }

    /// Ends the recovery, after the last message.
    pub fn restored(&mut self, step: &mut Step) {
        self.returns.forget_unclaimed(step);
        if let Some(bcc) = &mut self.bcc {
            bcc.forget_unclaimed(step);
        }
    }

    /// For a clean stop: records each lane's first message that was never delivered, so that the next start
    /// flags only earlier ones as redelivered.
    pub fn note_undelivered(&self, step: &mut Step) {
        if self.storage == Storage::Durable && !self.line.is_empty() {
            let marks =
                self.line.lanes.iter().zip(&self.next_seqs).enumerate().map(|(index, (lane, next))| {
                    lane.front_seq()
                        .unwrap_or(((index as u64) << LANE_SHIFT) | next)
                        .max(lane.redelivered_below)
                });
            step.note(UNDELIVERED, &[], marks.flat_map(u64::to_be_bytes).collect());
        }
    }
}

fn record(entry: &mut Entry, meta: u64, durable: bool, step: &mut Step) {
    entry.mark(Flag::Stored, true);
    let (scope, seq, group) = (step.scope, entry.seq, step.group.filter(|_| durable));
    step.ops.push(Op::Enqueue { scope, seq, meta, message: entry.message.clone(), durable, group });
}
