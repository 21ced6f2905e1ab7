//! The way out: what has fallen due joins the line, what may not stay leaves it, and the rest goes
//! to consumers.

use super::Backlog;
use super::band::TakePlain;
use super::entry::{Entry, Flag, Item, Tally};
use super::fair::Pick;
use super::line::band_of;
use super::rules::Overflow;
use super::step::{Demand, Outbound, Reason, Step};
use crate::message::{DELIVERY_COUNT_HEADER, Table};

/// How often delays that wait for a full disk look again.
const STORE_POLL_MS: u64 = 250;

impl Backlog {
    /// Expires and parks messages at the front of the line, and returns the body size of the message that
    /// is next to go out. `None` if there is none, only the store has it, the queue has yet to drop its
    /// oldest, or the step's budget has run out. With [`Demand::Now`], it is on its way from the store then.
    #[inline(always)]
    pub fn front(&mut self, demand: Demand, step: &mut Step) -> Option<u64> {
        if self.is_plain {
            let first: &Entry = self.line.front(demand, step)?;
            if first.expires_us().is_none() {
                return Some(first.body_bytes());
            }
        }
        self.front_by_rules(demand, step)
    }

    fn front_by_rules(&mut self, demand: Demand, step: &mut Step) -> Option<u64> {
        // The oldest message is on its way from the store to be dropped. What goes must not depend on how long that takes.
        if self.must_drop_head() {
            return None;
        }
        loop {
            self.expire_parked(step);
            if self.fair.is_some() {
                if !self.sort(step) {
                    return None;
                }
                // A message that sorting has replaced frees its key, and another is then the first to be parked.
                if self.latest.is_some() {
                    self.expire_parked(step);
                }
                if self.expire_oldest(step) {
                    continue;
                }
            }
            // A message whose key is held has to be parked, or it would keep those behind it from expiring.
            let seq = self.keys.is_some().then(|| self.front_seq(Pick::InTurn)).flatten();
            let needs_key = seq.zip(self.keys.as_ref()).is_some_and(|(seq, keys)| !keys.is_known_free(seq));
            let demand = if needs_key { Demand::Now } else { demand };
            let first: &Entry = match &mut self.fair {
                Some(fair) => fair.front(Pick::InTurn, &mut self.line, demand, step)?,
                None => self.line.front(demand, step)?,
            };
            let is_expired = first.expires_us().is_some_and(|expires_us| step.has_come(expires_us));
            if !is_expired && self.keys.as_mut().is_none_or(|keys| keys.try_hold(first)) {
                return Some(first.body_bytes());
            }
            if !step.spend() {
                return None;
            }
            let is_heavy = self.keys.as_ref().is_some_and(|keys| self.is_too_heavy(keys.tally, step));
            let entry =
                if self.fair.is_some() { self.take_sorted(Pick::InTurn, !is_expired) } else { self.take() }?;
            match &mut self.keys {
                Some(keys) if !is_expired => keys.park(entry, is_heavy, step),
                _ => self.dead_letter_or_drop(entry, Reason::Expired, step),
            }
        }
    }

    fn front_seq(&mut self, pick: Pick) -> Option<u64> {
        match &mut self.fair {
            Some(fair) => fair.front_seq(pick, &self.line),
            None => self.line.front_seq(),
        }
    }

    fn expire_parked(&mut self, step: &mut Step) {
        while let Some(keys) = &mut self.keys
            && keys.oldest().and_then(Item::expires_us).is_some_and(|expires_us| step.has_come(expires_us))
            && step.spend()
            && let Some(entry) = keys.take_oldest(step)
        {
            self.dead_letter_or_drop(entry, Reason::Expired, step);
        }
    }

    /// Takes the message whose size [`front`](Backlog::front) has just returned.
    #[inline(always)]
    pub fn take(&mut self) -> Option<Entry> {
        if self.fair.is_none() { self.line.pop() } else { self.take_sorted(Pick::InTurn, true) }
    }

    #[inline(never)]
    fn take_sorted(&mut self, pick: Pick, has_had_turn: bool) -> Option<Entry> {
        self.fair.as_mut()?.pop(pick, has_had_turn, &mut self.line, self.keys.as_deref())
    }

    /// For a plain queue: takes messages from the front for as long as they have no flag and no expiry. `None`
    /// while some message has come back, as that one has to go first or be given its count.
    #[inline(always)]
    pub fn take_plain(&mut self) -> Option<TakePlain<'_>> {
        (self.returns.is_empty() && self.line.returned.is_empty())
            .then(|| self.line.bands[0].take_plain(&mut self.line.tally))
    }

    /// Prepares an entry to go to a consumer.
    #[inline]
    pub fn hand_out(&mut self, entry: &mut Entry, step: &mut Step) {
        if !self.is_plain {
            self.bucket.iter_mut().for_each(|bucket| bucket.spend(self.storage, step));
            self.forget_value(entry);
            // A message that has taken another's place must be heard of again, or that place would be kept for ever.
            if self.line.places.of(entry.seq) != entry.seq {
                entry.mark(Flag::Tracked, true);
            }
        }
        if entry.is(Flag::Stored) {
            let band = &mut self.line.bands[band_of(entry.seq)];
            band.handed_out_below = band.handed_out_below.max(entry.seq + 1);
        }
        let is_known = !self.returns.is_empty() && self.stamp_count(entry);
        if is_known || entry.is(Flag::Stored) || self.keys.is_some() || self.dedup.is_some() {
            entry.mark(Flag::Tracked, true);
        }
        if let Some(dedup) = &mut self.dedup {
            dedup.set_out(entry, true);
        }
    }

    /// Sets the `x-delivery-count` header of a message that has come back. Returns whether it has.
    fn stamp_count(&self, entry: &mut Entry) -> bool {
        let count = self.returns.count_of(entry.seq);
        if count > 0 {
            let header = Table::new().with(DELIVERY_COUNT_HEADER, i64::from(count));
            entry.message = entry.message.with_headers(&[], &header);
        }
        count > 0
    }

    /// Ends the waits of retries that are over, forgets old deduplication keys, offers waiting dead letters
    /// again, and says if there is something to evict.
    #[inline]
    pub fn wake(&mut self, step: &mut Step) {
        while self.returns.tally.count > 0
            && step.budget > 0
            && let Some(item) = self.returns.take_due(step)
        {
            step.spend();
            self.put_back(item);
        }
        if let Some(dedup) = &mut self.dedup {
            dedup.forget_old(step);
        }
        if let Some(unrouted) = &mut self.unrouted {
            unrouted.offer_again(step);
        }
        self.offer_for_eviction(step);
    }

    /// Whether a message waits out a delay, or for room.
    #[inline(always)]
    pub fn has_delays(&self) -> bool {
        self.delays.tally.count > 0
    }

    /// A message whose delay is over and that has room. The caller treats it as one just admitted.
    #[inline]
    pub fn next_due(&mut self, step: &mut Step) -> Option<Entry> {
        if self.has_delays() { self.take_due(step) } else { None }
    }

    fn take_due(&mut self, step: &mut Step) -> Option<Entry> {
        // The earliest may be among those that are not restored yet.
        if self.has_late_rows {
            return None;
        }
        // A message is written anew as it joins the line.
        if step.is_store_stuck {
            step.wake_us = step.wake_us.min(step.after_ms(STORE_POLL_MS));
            return None;
        }
        loop {
            let body_bytes = self.delays.front(step)?.body_bytes();
            // A message that could never fit is taken by an empty queue, or it would block the rest.
            if !(self.has_room(1, body_bytes) || self.ready().count == 0) || !step.spend() {
                return None;
            }
            let waited = self.delays.pop()?;
            if self.rules.forwards {
                step.outbound.push(Outbound {
                    entry: waited,
                    reason: Reason::Due,
                    has_waited: false,
                    erasures: Vec::new(),
                });
                continue;
            }
            // The two records reach the store in one batch, so there is always just one.
            if waited.is(Flag::Stored) {
                step.remove(waited.seq, waited.seq);
            }
            let is_forwarded = waited.is(Flag::Forwarded);
            return Some(self.join_line(waited.message, is_forwarded, step));
        }
    }

    /// Drops the oldest messages while the queue is past a limit. Returns whether it dropped any.
    #[inline]
    pub fn trim(&mut self, step: &mut Step) -> bool {
        !self.is_plain && self.rules.overflow == Overflow::DropHead && self.drop_head(step)
    }

    fn must_drop_head(&self) -> bool {
        let Tally { count, body_bytes, .. } = self.ready();
        self.rules.overflow == Overflow::DropHead && self.rules.is_exceeded_by(count, body_bytes)
    }

    fn drop_head(&mut self, step: &mut Step) -> bool {
        let mut dropped = false;
        // A message that is not sorted yet may be one that a later one replaces.
        while self.rules.is_limited()
            && self.sort(step)
            && self.must_drop_head()
            && step.spend()
            && let Some(entry) = self.take_oldest(step)
        {
            self.dead_letter_or_drop(entry, Reason::MaxLength, step);
            dropped = true;
        }
        dropped
    }

    fn take_oldest(&mut self, step: &mut Step) -> Option<Entry> {
        let in_line = self.front_seq(Pick::Oldest).map_or(u64::MAX, |seq| self.line.places.of(seq));
        let parked =
            self.keys.as_ref().and_then(|keys| keys.oldest()).map(|item| self.line.places.of(item.seq()));
        match (&mut self.keys, &mut self.fair) {
            (Some(keys), _) if parked.is_some_and(|parked| parked < in_line) => keys.take_oldest(step),
            (_, Some(fair)) => {
                fair.front(Pick::Oldest, &mut self.line, Demand::Now, step)?;
                self.take_sorted(Pick::Oldest, false)
            }
            _ => {
                self.line.front(Demand::Now, step)?;
                self.line.pop()
            }
        }
    }
}
