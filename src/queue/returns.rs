//! Messages that came back: how often, and the wait before they go out again.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use ahash::AHashMap;

use super::entry::{Entry, Item, Tally};
use super::evict::evict_items;
use super::notes::RETURNS;
use super::ranges::SeqRanges;
use super::rules::{RetryOn, Rules};
use super::step::Step;
use crate::message::wire::{Cursor, Malformed};

/// Why a delivery came back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// It never left the consumer's ring, so it does not count as a delivery.
    Unseen,
    /// Its server stopped, which is no fault of the message.
    Stop,
    /// The consumer handed it back.
    Nack,
    /// The consumer failed at it: a reject, a lost consumer or a timeout.
    Failure,
    /// The consumer handed it back, to wait this many milliseconds in place of the queue's own retry.
    Postponed(u32),
}

#[derive(Default)]
pub(super) struct Returns {
    counts: AHashMap<u64, Count>,
    /// Counts of an earlier run, whose messages have yet to be recovered.
    unclaimed: BTreeMap<u64, Count>,
    /// By the end of the wait, then by sequence number.
    retrying: BTreeMap<(u64, u64), Item>,
    pub(super) tally: Tally,
}

#[derive(Clone, Copy, Default)]
struct Count {
    /// Every return.
    all: u32,
    /// The returns that the retry rule made wait.
    waited: u32,
    /// The end of the latest wait.
    due_us: u64,
    /// Whether the store has a copy of the count.
    noted: bool,
    /// Whether that copy also counts the delivery that is out.
    is_ahead: bool,
}

impl Count {
    fn note(&mut self, seq: u64, ahead: u32, step: &mut Step) {
        (self.noted, self.is_ahead) = (true, ahead > 0);
        let all = self.all.saturating_add(ahead).to_be_bytes();
        let value = [&all[..], &self.waited.to_be_bytes(), &self.due_us.to_be_bytes()].concat();
        step.note(RETURNS, &seq.to_be_bytes(), value);
    }
}

impl Returns {
    pub(super) fn resident(&self) -> u64 {
        self.tally.resident + self.counts.len() as u64 * 48
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.counts.is_empty()
    }

    pub(super) fn count_of(&self, seq: u64) -> u32 {
        self.counts.get(&seq).map_or(0, |count| count.all)
    }

    /// When the message may go out again, if that is still to come.
    pub(super) fn due_us(&self, seq: u64, step: &mut Step) -> Option<u64> {
        self.counts
            .get(&seq)
            .map(|count| count.due_us)
            .filter(|due_us| *due_us != 0 && !step.has_come(*due_us))
    }

    /// Counts a return, and works out its wait. Returns false if it is one too many.
    pub(super) fn count(
        &mut self,
        entry: &Entry,
        cause: Cause,
        rules: &Rules,
        durable: bool,
        step: &mut Step,
    ) -> bool {
        let count: &mut Count = self.counts.entry(entry.seq).or_default();
        count.all = count.all.saturating_add(1);
        if rules.delivery_limit.is_some_and(|limit| u64::from(count.all) > limit) {
            return false;
        }
        let waits = |on: RetryOn| on == RetryOn::All || (on == RetryOn::Nacked) == (cause == Cause::Nack);
        if let Cause::Postponed(wait_ms) = cause {
            count.due_us = step.after_ms(wait_ms.into());
        } else if let Some(retry) = rules.retry.filter(|retry| waits(retry.on)) {
            count.waited = count.waited.saturating_add(1);
            count.due_us = step.after_ms(retry.wait_ms(count.waited));
        }
        if durable {
            count.note(entry.seq, 0, step);
        }
        true
    }

    /// Stores the count as it would be after one more return.
    pub(super) fn note_attempt(&mut self, seq: u64, step: &mut Step) {
        self.counts.entry(seq).or_default().note(seq, 1, step);
    }

    /// Undoes [`note_attempt`](Returns::note_attempt), for a delivery whose return does not count.
    pub(super) fn withdraw_attempt(&mut self, seq: u64, step: &mut Step) {
        if let Some(count) = self.counts.get_mut(&seq).filter(|count| count.is_ahead) {
            count.note(seq, 0, step);
        }
    }

    /// Takes back the count of an earlier run.
    pub(super) fn restore(&mut self, name: &[u8], value: &[u8]) -> Result<(), Malformed> {
        let mut from = Cursor::new(value);
        let count = Count {
            all: from.u32()?,
            waited: from.u32()?,
            due_us: from.u64()?,
            noted: true,
            is_ahead: false,
        };
        self.unclaimed.insert(Cursor::new(name).u64()?, count);
        Ok(())
    }

    /// Whether the message `seq`, or a later one, has a count that is not claimed.
    pub(super) fn has_unclaimed_from(&self, seq: u64) -> bool {
        self.unclaimed.last_key_value().is_some_and(|(last, _)| seq <= *last)
    }

    /// Whether a count among `seqs` that is not claimed has a wait that is not over.
    pub(super) fn has_unclaimed_wait(&self, seqs: RangeInclusive<u64>, step: &mut Step) -> bool {
        self.unclaimed.range(seqs).any(|(_, count)| count.due_us > step.now_us())
    }

    /// Gives their counts to those of `seqs` that were recovered.
    pub(super) fn claim(&mut self, seqs: RangeInclusive<u64>, is_recovered: impl Fn(u64) -> bool) {
        self.counts.extend(self.unclaimed.extract_if(seqs, |seq, _| is_recovered(*seq)));
    }

    /// Erases the counts whose messages were not recovered.
    pub(super) fn forget_unclaimed(&mut self, step: &mut Step) {
        std::mem::take(&mut self.unclaimed).keys().for_each(|seq| step.erase(RETURNS, &seq.to_be_bytes()));
    }

    #[inline]
    pub(super) fn forget(&mut self, seq: u64, step: &mut Step) {
        if !self.counts.is_empty() && self.counts.remove(&seq).is_some_and(|count| count.noted) {
            step.erase(RETURNS, &seq.to_be_bytes());
        }
    }

    /// Forgets the counts of the messages in `gone`, with one record for each range that had any.
    pub(super) fn forget_all(&mut self, gone: &SeqRanges, step: &mut Step) {
        let mut is_noted = vec![false; gone.len()];
        let is_kept = |(seq, count): &(u64, Count)| {
            gone.position(*seq).inspect(|at| is_noted[*at] |= count.noted).is_none()
        };
        self.counts = std::mem::take(&mut self.counts).into_iter().filter(is_kept).collect();
        for ((first, last), _) in gone.iter().zip(is_noted).filter(|(_, is_noted)| *is_noted) {
            step.erase_range(RETURNS, first, last);
        }
    }

    pub(super) fn await_retry(&mut self, due_us: u64, item: Item) {
        self.tally += item.tally();
        self.retrying.insert((due_us, item.seq()), item);
    }

    /// See [`evict_items`].
    pub(super) fn evict(
        &mut self,
        from: (u64, u64),
        allowance: &mut usize,
        step: &mut Step,
    ) -> Option<(u64, u64)> {
        evict_items((&mut self.retrying, &mut self.tally), from, allowance, step)
    }

    /// Takes a message whose wait is over.
    pub(super) fn take_due(&mut self, step: &mut Step) -> Option<Item> {
        let item = self.retrying.first_entry().filter(|first| step.has_come(first.key().0))?.remove();
        self.tally -= item.tally();
        Some(item)
    }

    /// Takes the message `seq`, if it waits here.
    pub(super) fn extract(&mut self, seq: u64) -> Option<Item> {
        let item = self.retrying.remove(&(self.counts.get(&seq)?.due_us, seq))?;
        self.tally -= item.tally();
        Some(item)
    }

    pub(super) fn retrying(&self) -> impl Iterator<Item = &Item> {
        self.retrying.values()
    }

    pub(super) fn take_retrying(&mut self) -> BTreeMap<(u64, u64), Item> {
        self.tally = Tally::default();
        std::mem::take(&mut self.retrying)
    }
}
