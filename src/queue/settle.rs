//! How messages end or come back: acks, rejects, requeues and purges.

use super::Backlog;
use super::entry::{Entry, Flag, Item, Tally};
use super::paging::Storage;
use super::returns::Cause;
use super::step::{Letter, Reason, Step};

/// What a consumer did with a delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It is done.
    Ack,
    /// It is turned down for good.
    Reject,
    /// It is to go out again.
    Requeue(Cause),
}

impl Backlog {
    /// Takes back an entry that was out.
    #[inline]
    pub fn settle(&mut self, entry: Entry, outcome: Outcome, step: &mut Step) {
        match outcome {
            Outcome::Ack => {
                self.finish(&entry, step);
                step.discard(entry);
            }
            Outcome::Reject => self.bury(entry, Reason::Rejected, step),
            Outcome::Requeue(cause) => self.requeue(entry, cause, step),
        }
    }

    fn requeue(&mut self, mut entry: Entry, cause: Cause, step: &mut Step) {
        for flag in [Flag::Tracked, Flag::Windowed, Flag::Timed] {
            entry.mark(flag, false);
        }
        if cause != Cause::Unseen {
            entry.mark(Flag::Redelivered, true);
        }
        if matches!(cause, Cause::Nack | Cause::Failure) {
            let durable: bool = self.storage == Storage::Durable;
            if self.rules.counts_returns() && !self.returns.count(&entry, cause, &self.rules, durable, step) {
                return self.bury(entry, Reason::DeliveryLimit, step);
            }
        }
        match self.returns.due_us(entry.seq, step) {
            Some(due_us) => {
                self.returns.rest(due_us, Item::new(entry, self.is_too_heavy(self.returns.tally, step), step))
            }
            // It is likely to go out again at once, so it stays at hand unless memory is short.
            None => self.line.put_back(Item::new(entry, step.pressed && !self.line.is_empty(), step)),
        }
    }

    /// Ends an entry that no consumer has done.
    pub(super) fn bury(&mut self, entry: Entry, reason: Reason, step: &mut Step) {
        self.finish(&entry, step);
        if self.rules.dead_letter_exchange.is_some() {
            step.letters.push(Letter { entry, reason });
        } else {
            step.discard(entry);
        }
    }

    /// Frees all that an entry held.
    #[inline]
    fn finish(&mut self, entry: &Entry, step: &mut Step) {
        self.returns.forget(entry.seq, step);
        if let Some(next) = self.keys.as_mut().and_then(|keys| keys.release(entry, step)) {
            self.line.put_back(next);
        }
        if let Some(twins) = &mut self.twins {
            twins.left(entry.seq, &entry.message, step);
        }
    }

    /// Removes everything that is not out, and returns how much that was.
    pub fn purge(&mut self, step: &mut Step) -> u64 {
        let count: u64 = self.ready().count + self.delayed();
        let mut items: Vec<Item> = self.keys.as_mut().map(|keys| keys.take_parked()).unwrap_or_default();
        items.extend(std::mem::take(&mut self.line.returned).into_values());
        items.extend(self.returns.take_resting());
        let mut gone: Vec<(u64, u64)> =
            self.line.lanes.iter_mut().filter_map(|lane| lane.clear(step)).collect();
        gone.extend(items.iter().map(Item::seq).chain(self.delays.seqs()).map(|seq| (seq, seq)));
        gone.sort_unstable();
        gone.dedup_by(|next, kept| {
            let touches: bool = next.0 <= kept.1 + 1;
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        self.line.tally = Tally::default();
        step.trash.push(Box::new((items, std::mem::take(&mut self.delays))));

        if self.has_scope {
            gone.iter().for_each(|(first, last)| step.remove(*first, *last));
        }
        let is_gone = |seq: u64| {
            gone.get(gone.partition_point(|range| range.1 < seq)).is_some_and(|range| range.0 <= seq)
        };
        self.returns.forget_all(is_gone, step);
        if let Some(keys) = &mut self.keys {
            keys.forget(is_gone);
        }
        if let Some(twins) = &mut self.twins {
            twins.all_left(is_gone, step);
        }
        count
    }
}
