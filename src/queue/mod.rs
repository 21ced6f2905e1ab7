//! What one queue holds, as pure code: no threads, clocks or files.
//!
//! A [`Backlog`] is driven by its queue's turn. Each call takes a [`Step`], which supplies the time
//! and gathers the effects. A message that is out with a consumer is not in the backlog: its
//! [`Entry`] travels with it, and comes back when it is settled.

mod admit;
mod band;
mod bcc;
mod dedup;
mod delays;
mod digests;
mod entry;
mod evict;
mod front;
mod keys;
mod line;
mod notes;
mod paging;
mod peek;
mod ranges;
mod remembered;
mod restore;
mod returns;
mod rules;
mod settle;
mod step;
mod unrouted;

use std::sync::Arc;

use smallvec::SmallVec;

pub use admit::{Admission, Arrival, Intake, delay_ms};
use bcc::Bcc;
use dedup::Dedup;
use delays::Delays;
pub use entry::{Entry, Flag, Tally};
use evict::Eviction;
pub use keys::HeldKey;
use keys::Keys;
use line::Line;
pub use notes::{UNDELIVERED, is_message_note};
pub use paging::Storage;
pub use peek::Piece;
pub use restore::{Stretch, indexed_headers};
pub use returns::Cause;
use returns::Returns;
pub use rules::{Deduplication, Overflow, Priorities, Retry, RetryOn, Rules};
pub use settle::Outcome;
pub use step::{Clock, Demand, Load, NEVER, Outbound, Reason, Step};
use unrouted::Unrouted;

use crate::store::Op;

/// The messages of one queue that are not out with a consumer, and the rules that apply to them.
pub struct Backlog {
    rules: Arc<Rules>,
    is_plain: bool,
    storage: Storage,
    /// Whether the store knows the queue's scope.
    has_scope: bool,
    /// The next sequence number of each band, without the band's bits.
    next_seqs: SmallVec<[u64; 1]>,
    /// The same for `WAITING_BAND`, unless that is one of the queue's priorities.
    next_waiting_seq: u64,
    /// Room that transactions have been promised.
    reserved: Tally,
    line: Line,
    delays: Delays,
    returns: Returns,
    keys: Option<Box<Keys>>,
    dedup: Option<Box<Dedup>>,
    /// Present once the queue has had a dead-letter exchange, as messages then come with their `BCC`.
    bcc: Option<Box<Bcc>>,
    unrouted: Option<Box<Unrouted>>,
    eviction: Eviction,
    /// How many messages died while there was no dead-letter exchange.
    dropped: u64,
}

impl Backlog {
    /// An empty backlog, whose sequence numbers start at `first_seq`.
    pub fn new(rules: Arc<Rules>, storage: Storage, first_seq: u64, step: &mut Step) -> Backlog {
        let band_count = rules.priorities.band_count();
        let mut backlog = Backlog {
            rules: Arc::clone(&rules),
            is_plain: true,
            storage,
            has_scope: storage == Storage::Durable,
            next_seqs: SmallVec::from_elem(first_seq, band_count),
            next_waiting_seq: first_seq,
            reserved: Tally::default(),
            line: Line::new(band_count),
            delays: Delays::default(),
            returns: Returns::default(),
            keys: None,
            dedup: None,
            bcc: None,
            unrouted: None,
            eviction: Eviction::new(storage),
            dropped: 0,
        };
        backlog.index_headers(None, indexed_headers(&rules), step);
        backlog.set_rules(rules, step);
        backlog
    }

    /// The rules in force.
    #[inline]
    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    /// Changes the rules, all but the priorities. Expiry and deduplication reach only later messages.
    pub fn set_rules(&mut self, rules: Arc<Rules>, step: &mut Step) {
        self.index_headers(indexed_headers(&self.rules), indexed_headers(&rules), step);
        if self.keys.as_ref().map(|keys| &keys.header) != rules.order_header.as_ref() {
            let has_priorities = self.line.bands.len() > 1;
            let keys = rules.order_header.clone().map(|header| Box::new(Keys::new(header, has_priorities)));
            if let Some(mut old) = std::mem::replace(&mut self.keys, keys) {
                old.take_parked().into_iter().for_each(|item| self.line.put_back(item));
            }
        }
        if let Some(rule) = rules.deduplication {
            let new = || Box::new(Dedup::new(rule, self.storage == Storage::Durable));
            let dedup = self.dedup.get_or_insert_with(new);
            dedup.rule = rule;
            dedup.forget_old(step);
        } else if let Some(dedup) = self.dedup.take() {
            dedup.remembered.erase(step);
            step.deferred_drops.push(dedup);
        }
        if rules.dead_letter_exchange.is_some() {
            self.bcc.get_or_insert_default();
        }
        self.unrouted.take_if(|unrouted| unrouted.tally.count == 0);
        self.is_plain = self.keys.is_none()
            && self.unrouted.is_none()
            && self.dedup.is_none()
            && self.line.bands.len() == 1
            && !(rules.is_limited() || rules.forwards || rules.message_ttl_ms.is_some());
        self.rules = rules;
    }

    /// Tells the store what the next start will need of each message, if that has changed.
    fn index_headers(&self, before: Option<Vec<String>>, headers: Option<Vec<String>>, step: &mut Step) {
        if self.storage == Storage::Durable && headers != before {
            step.ops.push(Op::IndexHeaders { scope: step.scope, headers });
        }
    }

    /// The messages that are ready, those behind a key included.
    #[inline]
    pub fn ready(&self) -> Tally {
        let mut ready = self.line.tally;
        if let Some(keys) = &self.keys {
            ready += keys.tally;
        }
        ready
    }

    /// How many messages were dropped for want of a dead-letter exchange: those that were rejected,
    /// expired, pushed out, or came back too often.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    /// Whether the queue has no keys, deduplication, priorities, length limit or TTL.
    #[inline]
    pub fn is_plain(&self) -> bool {
        self.is_plain
    }

    /// Whether the line is empty, so that a new message could go straight to a consumer.
    #[inline]
    pub fn is_clear(&self) -> bool {
        self.line.is_empty()
    }

    /// Whether the queue is plain, and has no message that is ready, delayed or has a count of returns.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.is_plain && self.line.is_empty() && self.delays.tally.count == 0 && self.returns.is_empty()
    }
}
