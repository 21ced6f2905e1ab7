//! What one queue holds, as pure code: no threads, clocks or files.
//!
//! A [`Backlog`] is driven by its queue's turn. Each call takes a [`Step`], which supplies the time
//! and gathers the effects. A message that is out with a consumer is not in the backlog: its
//! [`Entry`] travels with it, and comes back when it is settled.

mod admit;
mod ages;
mod band;
mod bcc;
mod dedup;
mod delays;
mod digests;
mod entry;
mod evict;
mod extract;
mod fair;
mod filter;
mod front;
mod keys;
mod late;
mod latest;
mod line;
mod notes;
mod paging;
mod peek;
mod places;
mod ranges;
mod remembered;
mod restore;
mod returns;
mod rules;
mod settle;
mod sorting;
mod step;
mod survey;
mod throttle;
mod unrouted;

use std::sync::Arc;

use smallvec::SmallVec;

pub use admit::{Admission, Arrival, Intake, delay_ms};
use ages::Ages;
pub use ages::Marks;
pub use band::TakePlain;
use bcc::Bcc;
use dedup::Dedup;
use delays::{Delays, WAITING_BAND};
use entry::BAND_SHIFT;
pub use entry::{Entry, Flag, Tally};
use evict::Eviction;
use fair::Fair;
pub use filter::{Conditions, Field, MessageState};
pub use keys::HeldKey;
use keys::Keys;
pub use late::LateRow;
use latest::Latest;
use line::Line;
pub use notes::{UNDELIVERED, is_message_note, is_time_note};
pub use paging::Storage;
pub use peek::Piece;
pub use restore::{Stretch, indexed_headers};
pub use returns::Cause;
use returns::Returns;
pub use rules::{Deduplication, Overflow, Priorities, Rate, Retention, Retry, RetryOn, Rules};
pub use settle::Outcome;
use sorting::{Unsorted, sorted_by};
pub use step::{Clock, Demand, Load, NEVER, Outbound, Reason, SAMPLE_US, Step};
pub use survey::{Listed, Survey};
use throttle::Bucket;
use unrouted::Unrouted;

use crate::store::Op;

/// The messages of one queue that are not out with a consumer, and the rules that apply to them.
pub struct Backlog {
    rules: Arc<Rules>,
    is_plain: bool,
    is_paused: bool,
    /// Whether rows of recovered messages are still being read, although the queue runs.
    has_late_rows: bool,
    storage: Storage,
    /// Whether the store knows the queue's scope.
    has_scope: bool,
    /// The next sequence number of each band, without the band's bits.
    next_seqs: SmallVec<[u64; 1]>,
    /// The same for `WAITING_BAND`, unless that is one of the queue's priorities.
    next_waiting_seq: u64,
    /// Room that transactions have been promised.
    reserved: Tally,
    /// Messages that have left, and still count against the length limit.
    unreceived: u64,
    line: Line,
    delays: Delays,
    returns: Returns,
    keys: Option<Box<Keys>>,
    dedup: Option<Box<Dedup>>,
    /// Present once the queue has had a dead-letter exchange, as messages then come with their `BCC`.
    bcc: Option<Box<Bcc>>,
    unrouted: Option<Box<Unrouted>>,
    bucket: Option<Box<Bucket>>,
    /// Both are present if the queue is fair or keeps the latest of each value.
    fair: Option<Box<Fair>>,
    unsorted: Option<Box<Unsorted>>,
    latest: Option<Box<Latest>>,
    ages: Ages,
    eviction: Eviction,
    /// How many messages died while there was no dead-letter exchange.
    dropped: u64,
    /// How many messages later ones have replaced, and how many were [extracted](Backlog::extract).
    replaced: u64,
    removed: u64,
    /// The delayed messages that a group has extracted, and whose records are there until it commits.
    leaving_delays: std::collections::BTreeSet<u64>,
    purges: u64,
}

impl Backlog {
    /// An empty backlog, whose sequence numbers start at `first_seq`.
    pub fn new(rules: Arc<Rules>, storage: Storage, first_seq: u64, step: &mut Step) -> Backlog {
        let band_count = rules.priorities.band_count();
        let mut backlog = Backlog {
            rules: Arc::clone(&rules),
            is_plain: true,
            is_paused: false,
            has_late_rows: false,
            storage,
            has_scope: storage == Storage::Durable,
            next_seqs: SmallVec::from_elem(first_seq, band_count),
            next_waiting_seq: first_seq,
            reserved: Tally::default(),
            unreceived: 0,
            line: Line::new(band_count),
            delays: Delays::default(),
            returns: Returns::default(),
            keys: None,
            dedup: None,
            bcc: None,
            unrouted: None,
            bucket: None,
            fair: None,
            unsorted: None,
            latest: None,
            ages: Ages::default(),
            eviction: Eviction::new(storage),
            dropped: 0,
            replaced: 0,
            removed: 0,
            leaving_delays: Default::default(),
            purges: 0,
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
        let old = std::mem::replace(&mut self.rules, Arc::clone(&rules));
        if sorted_by(&old) != sorted_by(&rules) {
            self.stop_sorting();
        }
        self.set_key_rules(step);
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
        if sorted_by(&rules).is_some() && self.fair.is_none() {
            self.start_sorting();
        }
        if old.rate != rules.rate || self.bucket.is_none() {
            self.bucket = rules.rate.map(|rate| Box::new(Bucket::new(rate, self.bucket.as_deref(), step)));
        }
        self.review();
    }

    fn set_key_rules(&mut self, step: &mut Step) {
        let (rules, mut freed) = (&self.rules, Vec::new());
        if self.keys.as_ref().map(|keys| &keys.header) != rules.order_header.as_ref() {
            let keys = rules.order_header.clone().map(|header| Box::new(Keys::new(header)));
            freed.extend(
                std::mem::replace(&mut self.keys, keys).into_iter().flat_map(|mut old| old.take_parked()),
            );
        }
        if let Some(keys) = &mut self.keys {
            keys.track_members(self.line.bands.len() > 1 || rules.latest_header.is_some());
            freed.extend(keys.set_concurrency(rules.key_concurrency.unwrap_or(1).into(), step));
        }
        freed.into_iter().for_each(|item| self.put_back(item));
    }

    /// Works out whether the queue is plain.
    fn review(&mut self) {
        let rules = &self.rules;
        self.is_plain = self.keys.is_none()
            && self.unrouted.is_none()
            && self.dedup.is_none()
            && self.fair.is_none()
            && self.bucket.is_none()
            && self.line.bands.len() == 1
            && !(self.is_paused || rules.is_limited() || rules.forwards || rules.message_ttl_ms.is_some());
    }

    /// The bands of the line, and that of the messages which have not joined it.
    fn all_bands(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.line.bands.len().min(WAITING_BAND.into())).chain([WAITING_BAND.into()])
    }

    /// The sequence number that `band` gives next.
    fn end_of(&self, band: usize) -> u64 {
        (band as u64) << BAND_SHIFT | *self.next_seqs.get(band).unwrap_or(&self.next_waiting_seq)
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

    /// How many messages were replaced by later ones with their value.
    pub fn replaced(&self) -> u64 {
        self.replaced
    }

    /// How many messages were [extracted](Backlog::extract).
    pub fn removed(&self) -> u64 {
        self.removed
    }

    /// Whether the queue has no rule that looks at each message, and is not paused.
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
