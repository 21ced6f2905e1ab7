//! How messages end or come back: acks, rejects, requeues and purges.

use std::num::NonZeroU64;

use super::Backlog;
use super::entry::{Entry, Flag, Item, Tally};
use super::keys::HeldKey;
use super::ranges::SeqRanges;
use super::returns::Cause;
use super::step::{Outbound, Reason, Step};
use crate::message::{BCC, Table};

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
                self.finish(&entry, None, step);
                if let Some(bcc) = &mut self.bcc {
                    bcc.remove(entry.seq, step);
                }
                step.discard(entry);
            }
            Outcome::Reject => self.dead_letter_or_drop(entry, Reason::Rejected, step),
            Outcome::Requeue(cause) => self.requeue(entry, cause, step),
        }
    }

    /// Has a crash count as a return of `entry`, which is out. Returns false if it has no attempt left.
    pub fn note_attempt(&mut self, entry: Entry, step: &mut Step) -> bool {
        let returns = u64::from(self.returns.count_of(entry.seq));
        let has_attempt = self.rules.delivery_limit.is_none_or(|limit| returns <= limit);
        if has_attempt && self.rules.counts_returns() && self.outlives_restart(&entry.message) {
            self.returns.note_attempt(entry.seq, step);
        }
        step.drop_later(entry.message);
        has_attempt
    }

    fn requeue(&mut self, mut entry: Entry, cause: Cause, step: &mut Step) {
        for flag in [Flag::Windowed, Flag::Timed] {
            entry.mark(flag, false);
        }
        self.date(entry.seq, step);
        entry.mark(Flag::Tracked, self.bcc.as_ref().is_some_and(|bcc| bcc.has(entry.seq)));
        if let Some(dedup) = &mut self.dedup {
            dedup.set_out(&entry, false);
        }
        if cause != Cause::Unseen {
            entry.mark(Flag::Redelivered, true);
        }
        if matches!(cause, Cause::Unseen | Cause::Stop) {
            self.returns.withdraw_attempt(entry.seq, step);
        } else {
            let durable = self.outlives_restart(&entry.message);
            let is_counted = self.rules.counts_returns() || matches!(cause, Cause::Postponed(_));
            if is_counted && !self.returns.count(&entry, cause, &self.rules, durable, step) {
                return self.dead_letter_or_drop(entry, Reason::DeliveryLimit, step);
            }
        }
        match self.returns.due_us(entry.seq, step) {
            Some(due_us) => self
                .returns
                .await_retry(due_us, Item::new(entry, self.is_too_heavy(self.returns.tally, step), step)),
            // It is likely to go out again at once, so it stays in memory unless memory is short.
            None => {
                let evict = step.is_memory_short && !self.line.is_empty() && self.fair.is_none();
                self.put_back(Item::new(entry, evict, step));
            }
        }
    }

    /// Ends an entry that was not acked: it goes to the dead-letter exchange, or is dropped.
    pub(super) fn dead_letter_or_drop(&mut self, mut entry: Entry, reason: Reason, step: &mut Step) {
        let first_erasure = step.ops.len();
        self.returns.forget(entry.seq, step);
        let bcc = self.bcc.as_mut().and_then(|bcc| bcc.remove(entry.seq, step));
        let erasures = first_erasure..step.ops.len();
        self.finish(&entry, Some(reason), step);
        if self.rules.dead_letter_exchange.is_none() {
            self.dropped += 1;
            return step.discard(entry);
        }
        if let Some(keys) = bcc {
            entry.message = entry.message.with_headers(&[], &Table::new().with(BCC, keys));
        }
        let erasures = step.ops.drain(erasures).collect();
        step.outbound.push(Outbound { entry, reason, has_waited: false, erasures });
    }

    /// Frees the count of returns and the keys of an entry that leaves. `death` is `None` for an ack.
    #[inline]
    fn finish(&mut self, entry: &Entry, death: Option<Reason>, step: &mut Step) {
        self.returns.forget(entry.seq, step);
        self.line.places.forget(entry.seq, step);
        if death.is_some() {
            self.forget_value(entry);
        }
        if let Some(held) = self.keys.as_ref().and_then(|keys| keys.held_by(entry)) {
            if self.is_settled_in_group(entry, death, step) {
                step.held_keys.push(held);
            } else {
                self.release(held, step);
            }
        }
        if let Some(dedup) = &mut self.dedup {
            dedup.left(entry, death.is_none(), step);
        }
    }

    /// Whether a delivery ends in a transaction, or as a dead letter whose record a group removes. Its
    /// key must then stay held until the commit, or the work on the key's next message could reach a
    /// queue or the disk first.
    fn is_settled_in_group(&self, entry: &Entry, death: Option<Reason>, step: &Step) -> bool {
        match death {
            None => step.group.is_some(),
            Some(Reason::Rejected | Reason::DeliveryLimit) => {
                step.group.is_some()
                    || (self.rules.dead_letter_exchange.is_some() && self.outlives_restart(&entry.message))
            }
            Some(_) => false,
        }
    }

    /// Frees an ordering key, so that its next message can go out.
    pub fn release(&mut self, held: HeldKey, step: &mut Step) {
        if let Some(next) = self.keys.as_mut().and_then(|keys| keys.release(held, step)) {
            self.put_back(next);
        }
    }

    /// Whether [`committed`](Backlog::committed) must be called once `group` has committed.
    pub fn awaits(&self, group: NonZeroU64) -> bool {
        self.dedup.as_ref().is_some_and(|dedup| dedup.awaits(group))
    }

    /// Notes that the store has been given the commit record of `group`.
    pub fn committed(&mut self, group: NonZeroU64, step: &mut Step) {
        if let Some(dedup) = &mut self.dedup {
            dedup.committed(group, step);
        }
    }

    /// Removes everything that is not out, and returns how much that was.
    pub fn purge(&mut self, step: &mut Step) -> u64 {
        let count = self.ready().count + self.delayed();
        let mut items: Vec<Item> = self.keys.as_mut().map(|keys| keys.take_parked()).unwrap_or_default();
        items.extend(self.unrouted.take().into_iter().flat_map(|unrouted| unrouted.into_items()));
        let (returned, retrying) = (std::mem::take(&mut self.line.returned), self.returns.take_retrying());
        let singles = items
            .iter()
            .map(Item::seq)
            .chain(returned.values().map(Item::seq))
            .chain(retrying.keys().map(|(_, seq)| *seq))
            .chain(self.fair.iter().flat_map(|fair| fair.seqs()))
            .chain(self.delays.seqs());
        let bands = self.line.bands.iter_mut().flat_map(|band| band.clear(step));
        let gone = SeqRanges::of(singles.map(|seq| (seq, seq)).chain(bands));
        self.line.tally = Tally::default();
        let single_count = items.len() + returned.len() + retrying.len();
        step.drop_all(Box::new((items, returned, retrying, std::mem::take(&mut self.delays))), single_count);
        if self.fair.is_some() {
            step.drop_all(Box::new((self.fair.take(), self.latest.take())), count as usize);
            self.start_sorting();
        }
        self.purges += 1;

        if self.has_scope {
            gone.iter().for_each(|(first, last)| step.remove(first, last));
        }
        let is_gone = |seq: u64| gone.position(seq).is_some();
        self.returns.forget_all(&gone, step);
        self.line.places.forget_all(is_gone, step);
        if let Some(keys) = &mut self.keys {
            keys.forget(is_gone);
        }
        if let Some(dedup) = &mut self.dedup {
            dedup.purged(is_gone, step);
        }
        if let Some(bcc) = &mut self.bcc {
            bcc.remove_all(is_gone, step);
        }
        count
    }
}
