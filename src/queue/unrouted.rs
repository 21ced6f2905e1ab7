//! Dead letters that reached no queue, and wait in the one where they died: `at-least-once`.
//!
//! A queue does not hear of changes to bindings, so it offers all of them again from time to time, oldest
//! first. Those that still reach no queue come back here.

use std::collections::BTreeMap;

use super::Backlog;
use super::delays::WAITING_BAND;
use super::entry::{Entry, Flag, Item, Tally, UNROUTED, WAITING, expires_us, stored_state};
use super::evict::evict_items;
use super::line::load_items;
use super::rules::Overflow;
use super::step::{Outbound, Reason, Step};
use crate::message::Message;

/// The shortest pause between two passes.
const PAUSE_MS: u64 = 1000;
/// The pause is a millisecond longer for this many messages, so that passes take a small share of a core.
const MESSAGES_PER_MS: u64 = 10;
/// A waiting dead letter has no expiry, so its entry and its record hold its reason there: an index here.
const REASONS: [Reason; 4] = [Reason::Rejected, Reason::Expired, Reason::MaxLength, Reason::DeliveryLimit];

#[derive(Default)]
pub(super) struct Unrouted {
    items: BTreeMap<u64, Item>,
    pub(super) tally: Tally,
    /// During a pass, the lowest sequence number that it has yet to offer.
    cursor: Option<u64>,
    /// How many messages the pass has offered.
    offered: u64,
    next_pass_us: u64,
}

impl Unrouted {
    fn push(&mut self, item: Item, step: &mut Step) {
        self.tally += item.tally();
        self.items.insert(item.seq(), item);
        if self.cursor.is_none() && step.has_come(self.next_pass_us) {
            self.pause(step);
        }
    }

    fn pause(&mut self, step: &mut Step) {
        self.next_pass_us = step.after_ms(PAUSE_MS + std::mem::take(&mut self.offered) / MESSAGES_PER_MS);
        step.wake_us = step.wake_us.min(self.next_pass_us);
    }

    /// Starts a pass if one is due, and goes on with it until the budget ends or a message must be read.
    pub(super) fn offer_again(&mut self, step: &mut Step) {
        if self.cursor.is_none() && !self.items.is_empty() && step.has_come(self.next_pass_us) {
            self.cursor = Some(0);
        }
        while let Some(cursor) = self.cursor {
            let Some((&seq, item)) = self.items.range(cursor..).next() else {
                self.cursor = None;
                return self.pause(step);
            };
            if let Item::Cold { asked, .. } = item {
                if !asked {
                    load_items(self.items.range_mut(seq..).map(|(_, item)| item), step);
                }
                return;
            }
            if !step.spend() {
                return;
            }
            self.tally -= item.tally();
            if let Some(Item::Warm(entry)) = self.items.remove(&seq) {
                let reason = REASONS[expires_us(entry.state).unwrap_or(0) as usize % REASONS.len()];
                step.outbound.push(Outbound { entry, reason, has_waited: true, erasures: Vec::new() });
            }
            (self.cursor, self.offered) = (Some(seq + 1), self.offered + 1);
        }
    }

    /// See [`evict_items`].
    pub(super) fn evict(&mut self, from: u64, allowance: &mut usize, step: &mut Step) -> Option<u64> {
        evict_items((&mut self.items, &mut self.tally), from, allowance, step)
    }

    /// Gives an item the message that was read for it.
    pub(super) fn fill(&mut self, seq: u64, message: Message) {
        if let Some(item) = self.items.get_mut(&seq) {
            item.fill(message, &mut self.tally);
        }
    }

    /// Whether a message from `first` to `last` was asked for and is still missing.
    pub(super) fn lacks(&self, first: u64, last: u64) -> bool {
        self.items.range(first..=last).any(|(_, item)| matches!(item, Item::Cold { asked: true, .. }))
    }

    /// Takes the message `seq`, if it waits here.
    pub(super) fn extract(&mut self, seq: u64) -> Option<Item> {
        self.items.remove(&seq).inspect(|item| self.tally -= item.tally())
    }

    /// The messages that are in memory.
    pub(super) fn warm(&self) -> impl Iterator<Item = &Entry> {
        self.items.values().filter_map(|item| if let Item::Warm(entry) = item { Some(entry) } else { None })
    }

    pub(super) fn into_items(self) -> impl Iterator<Item = Item> {
        self.items.into_values()
    }
}

impl Backlog {
    /// Takes back a dead letter that reached no queue, if the rules say that it waits. Otherwise returns it.
    pub fn keep_unrouted(&mut self, outbound: Outbound, step: &mut Step) -> Result<(), Outbound> {
        // The publisher of a refused message was told so, and keeping it would undo the length limit.
        let was_refused = !outbound.has_waited
            && outbound.reason == Reason::MaxLength
            && self.rules.overflow == Overflow::RejectPublishDeadLetter;
        let code = REASONS.iter().position(|reason| *reason == outbound.reason);
        let Some(code) = code.filter(|_| self.rules.at_least_once && !was_refused) else {
            return Err(outbound);
        };
        let Outbound { mut entry, has_waited, .. } = outbound;
        if !has_waited {
            // The new record and the removal of the old one reach the store in one batch or one group.
            if entry.is(Flag::Stored) {
                step.remove(entry.seq, entry.seq);
            }
            let state = (entry.state & Flag::Forwarded as u64) | code as u64;
            entry = Entry { seq: self.next_seq(WAITING_BAND), state, message: entry.message };
            self.date(entry.seq, step);
            self.record_if_durable(&mut entry, WAITING | UNROUTED | state, step);
        }
        self.push_unrouted(entry, step);
        Ok(())
    }

    pub(super) fn restore_unrouted(&mut self, item: Item, step: &mut Step) {
        self.is_plain = false;
        self.unrouted.get_or_insert_default().push(item, step);
    }

    fn push_unrouted(&mut self, mut entry: Entry, step: &mut Step) {
        let evict = self.is_too_heavy(self.unrouted(), step);
        if evict {
            let meta = WAITING | UNROUTED | stored_state(entry.state);
            self.record_for_paging(&mut entry, meta, step);
        }
        self.is_plain = false;
        self.unrouted.get_or_insert_default().push(Item::new(entry, evict, step), step);
    }

    /// The dead letters that wait for a queue to go to.
    #[inline]
    pub fn unrouted(&self) -> Tally {
        self.unrouted.as_ref().map_or_else(Tally::default, |unrouted| unrouted.tally)
    }
}
