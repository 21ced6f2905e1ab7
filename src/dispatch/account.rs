//! The turn's account of one consumer: what it was sent, and whether it has room for more.

use std::collections::VecDeque;
use std::iter::once;
use std::sync::{Arc, Weak};

use super::direct::Target;
use super::ledger::Ledger;
use super::outstanding::Outstanding;
use super::stats::{ConsumerState, ConsumerStats, Totals};
use super::subscriber::{ConsumerSpec, End, Subscriber, SubscriberId};
use super::window::{Resume, SharedWindow, Waiter};
use crate::queue::{Entry, Flag, Marks, Step};
use crate::sync::{
    LIGHT_BYTES, MAX_RING_SLOTS, MAX_UNSETTLED, MAX_UNSETTLED_BYTES, Measure, Meter, Reader, SharedRing,
    Wakeups, Want, Writer, prefetch, prefetch_all, ring,
};

/// A ring that holds more than this takes no further delivery, however many slots it has left.
const RING_BYTES: u64 = if cfg!(leveret_loom) { 2 << 10 } else { 1 << 20 };
/// The slots of a consumer that has asked for a small ring.
pub const SMALL_RING_SLOTS: u32 = 8;
/// The most that waits in the overflow of a consumer with no prefetch: about what a socket would buffer.
const UNLIMITED_OVERFLOW_BYTES: u64 = 8 << 20;

pub(super) struct Account {
    ring: Writer<Entry>,
    needs_ack: bool,
    is_paused: bool,
    /// Whether the consumer has given its reader back, so that only acks are still awaited.
    is_detached: bool,
    /// Whether the room that was claimed last spent shared prefetch.
    is_windowed: bool,
    awaits_unreserve: bool,
    max_unsettled: u64,
    /// Zero for no limit.
    max_unsettled_bytes: u64,
    timeout_ms: Option<u64>,
    priority: i64,
    overflow: Option<Box<Overflow>>,
    /// The memory that was counted for the ring and the overflow when they were last weighed.
    heavy_bytes: u64,
    settled_in_turn: u64,
    window: Option<(Arc<SharedWindow>, Waiter)>,
    subscriber: Arc<Subscriber>,
    ledger: Ledger,
    /// Present once it has been sent a tracked message.
    outstanding: Option<Box<Outstanding>>,
    /// When its deliveries were sent, by how many came before.
    sent_marks: Marks,
}

/// Deliveries that have spent credit and wait for space in the ring, since the backlog might have dropped
/// them. It is never empty.
#[derive(Default)]
struct Overflow {
    entries: VecDeque<Entry>,
    memory_bytes: u64,
    body_bytes: u64,
}

/// What a new consumer takes away with it.
pub(super) struct Subscribed {
    pub(super) subscriber: Arc<Subscriber>,
    pub(super) ring: SharedRing<Entry>,
    pub(super) reader: Reader<Entry>,
}

impl Account {
    pub(super) fn new(
        mut spec: ConsumerSpec,
        id: SubscriberId,
        queue: Weak<dyn Resume>,
        meter: &Arc<Meter>,
    ) -> (Account, Subscribed) {
        let needs_ack = !spec.auto_ack;
        spec.window.take_if(|_| !needs_ack);
        // A little above a small prefetch, so that raising it later has some effect at once.
        let wanted = if needs_ack && spec.prefetch != 0 { spec.prefetch.max(4) } else { MAX_RING_SLOTS };
        let slots = wanted.min(if spec.has_small_ring { SMALL_RING_SLOTS } else { MAX_RING_SLOTS });
        let (mut writer, mut reader) = ring(slots, spec.signal.clone());
        // With no acks, nothing else would tell the queue that this consumer has received all that it was sent.
        if !needs_ack && spec.signal.is_none() {
            reader.report_every_drain();
        }
        writer.set_max_bytes(RING_BYTES);
        let (subscriber, ring) = (Arc::new(Subscriber::new(spec, id)), SharedRing::clone(writer.ring()));
        let spec = &subscriber.spec;
        let mut account = Account {
            ring: writer,
            needs_ack,
            is_paused: spec.paused,
            is_detached: false,
            is_windowed: false,
            awaits_unreserve: false,
            max_unsettled: MAX_UNSETTLED,
            max_unsettled_bytes: if needs_ack { spec.prefetch_bytes.min(MAX_UNSETTLED_BYTES / 2) } else { 0 },
            timeout_ms: spec.timeout_ms,
            priority: spec.priority,
            overflow: None,
            heavy_bytes: 0,
            settled_in_turn: 0,
            window: spec.window.clone().map(|window| {
                (
                    window,
                    Waiter {
                        queue,
                        subscriber: Arc::<Subscriber>::downgrade(&subscriber),
                        index: id.index,
                        priority: spec.priority,
                        last_served: 0,
                    },
                )
            }),
            subscriber: Arc::clone(&subscriber),
            ledger: Ledger::new(meter),
            outstanding: None,
            sent_marks: Marks::default(),
        };
        account.set_prefetch(spec.prefetch);
        (account, Subscribed { subscriber, ring, reader })
    }

    #[inline]
    pub(super) fn subscriber(&self) -> &Arc<Subscriber> {
        &self.subscriber
    }

    #[inline]
    pub(super) fn needs_ack(&self) -> bool {
        self.needs_ack
    }

    #[inline]
    pub(super) fn priority(&self) -> i64 {
        self.priority
    }

    /// Whether a delivery to it needs nothing but credit and space.
    pub(super) fn is_plain(&self) -> bool {
        self.timeout_ms.is_none() && self.max_unsettled_bytes == 0
    }

    /// Whether it is neither cancelled nor paused.
    #[inline]
    pub(super) fn takes_deliveries(&self) -> bool {
        !self.ring.is_closed() && !self.is_paused
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.ring.is_closed()
    }

    pub(super) fn window(&self) -> Option<&Arc<SharedWindow>> {
        self.window.as_ref().map(|(window, _)| window)
    }

    pub(super) fn ledger(&mut self) -> &mut Ledger {
        &mut self.ledger
    }

    /// Its tracked deliveries.
    #[inline]
    pub(super) fn outstanding(&mut self) -> &mut Outstanding {
        self.outstanding.get_or_insert_default()
    }

    /// The same, if it has ever had one.
    pub(super) fn tracked(&mut self) -> Option<&mut Outstanding> {
        self.outstanding.as_deref_mut()
    }

    /// Dates the deliveries that have no time yet.
    #[inline(always)]
    pub(super) fn date(&mut self, step: &mut Step) {
        if self.needs_ack && self.sent_marks.note(self.ring.sent(), step.sampled_us()) {
            self.sent_marks.thin(self.ring.sent() - self.ring.unsettled());
        }
    }

    /// When its oldest unsettled delivery was sent, as of the last look at its ring. Of those that are not tracked only
    /// the count is known, so they are taken to be settled in order.
    pub(super) fn oldest_unsettled_us(&mut self, step: &mut Step) -> Option<u64> {
        let tracked_us = self.outstanding.as_ref().and_then(|it| it.oldest_us());
        (self.unsettled() > 0).then(|| {
            self.date(step);
            let counted_us = self.sent_marks.time_of(self.ring.sent() - self.ring.unsettled());
            tracked_us.into_iter().chain(counted_us).min().unwrap_or_else(|| step.now_us())
        })
    }

    pub(super) fn target(&self) -> Target {
        let ring = SharedRing::clone(self.ring.ring());
        Target {
            index: self.subscriber.id().index,
            ring,
            window: self.window().cloned(),
            is_remote: self.subscriber.is_remote(),
        }
    }

    /// Zero lifts the limit.
    pub(super) fn set_prefetch(&mut self, prefetch: u32) {
        if self.needs_ack {
            self.max_unsettled =
                if prefetch == 0 { MAX_UNSETTLED } else { MAX_UNSETTLED.min(prefetch.into()) };
            self.ring.set_max_unsettled(self.max_unsettled);
        }
    }

    pub(super) fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
    }

    pub(super) fn overflow_count(&self) -> u64 {
        self.overflow.as_ref().map_or(0, |overflow| overflow.entries.len() as u64)
    }

    #[inline(always)]
    fn unsettled(&self) -> u64 {
        if self.needs_ack { self.ring.unsettled() + self.overflow_count() } else { 0 }
    }

    fn unsettled_bytes(&self) -> u64 {
        let waiting = self.overflow.as_ref().map_or(0, |overflow| overflow.body_bytes);
        if self.needs_ack { self.ring.unsettled_bytes() + waiting } else { 0 }
    }

    /// What keeps a body of that size from this consumer, as of the last look at its ring.
    #[inline(always)]
    pub(super) fn lacks(&self, body_bytes: u64) -> Option<Want> {
        let unsettled = self.unsettled();
        // A body larger than the whole limit goes out alone, or it would never go.
        let is_too_large = self.max_unsettled_bytes != 0
            && unsettled > 0
            && self.unsettled_bytes() + body_bytes > self.max_unsettled_bytes;
        if unsettled >= self.max_unsettled || is_too_large {
            return Some(Want::Credit);
        }
        (self.overflow.is_some() || !self.ring.has_space()).then_some(Want::Space)
    }

    /// Keeps direct publishers from the ring, so that room can be claimed. Returns true if the caller must
    /// remember to [`unreserve`](Account::unreserve) it, and false if that is remembered already.
    #[inline(always)]
    pub(super) fn reserve(&mut self) -> bool {
        self.ring.reserve();
        !std::mem::replace(&mut self.awaits_unreserve, true)
    }

    /// Lets direct publishers in again, unless they would overtake the overflow. Then the ring stays reserved
    /// until it is unreserved after the overflow has drained.
    pub(super) fn unreserve(&mut self) {
        self.awaits_unreserve = false;
        if self.overflow.is_none() {
            self.ring.unreserve();
        }
    }

    /// Asks for the cache lines that a delivery will touch. Many consumers are resumed before the first is served.
    #[inline]
    pub(super) fn prefetch(&self) {
        prefetch_all::<true, _>(self);
        self.window().into_iter().for_each(|window| prefetch::<false, _>(Arc::as_ptr(window)));
        self.ring.prefetch();
    }

    /// Claims room for one delivery, which must then be made. If there is none, the queue is resumed once
    /// there is.
    #[inline(always)]
    pub(super) fn claim(&mut self, body_bytes: u64) -> bool {
        (self.lacks(body_bytes).is_none() || self.look_again(body_bytes)) && self.claim_window()
    }

    #[inline(never)]
    fn look_again(&mut self, body_bytes: u64) -> bool {
        self.ring.refresh_credit();
        let mut asked_for = None;
        while let Some(want) = self.lacks(body_bytes) {
            if asked_for.replace(want) == Some(want) {
                return false;
            }
            self.ring.starve(want);
        }
        true
    }

    #[inline(always)]
    fn claim_window(&mut self) -> bool {
        let limited = self.window.as_mut().filter(|(window, _)| window.limit() != 0);
        self.is_windowed = limited.is_some();
        limited.is_none_or(|(window, waiter)| window.spend_or_wait(waiter))
    }

    /// Like [`claim`](Account::claim), for a consumer whose ring is full: the delivery waits in the overflow.
    pub(super) fn claim_overflow(&mut self, body_bytes: u64) -> bool {
        let is_bounded = self.max_unsettled < MAX_UNSETTLED || self.max_unsettled_bytes != 0;
        let is_large = |overflow: &Overflow| overflow.memory_bytes >= UNLIMITED_OVERFLOW_BYTES;
        if !is_bounded && self.overflow.as_deref().is_some_and(is_large) {
            return false;
        }
        self.ring.refresh();
        if self.lacks(body_bytes) == Some(Want::Credit) {
            self.ring.starve(Want::Credit);
        }
        self.lacks(body_bytes) != Some(Want::Credit) && self.claim_window()
    }

    /// The consumer's timeout, or else `of_queue`. A consumer that does not ack has none.
    #[inline(always)]
    pub(super) fn timeout_ms(&self, of_queue: Option<u64>) -> Option<u64> {
        self.timeout_ms.or(of_queue).filter(|_| self.needs_ack)
    }

    /// Keeps a copy of `entry`, which is about to be delivered, until it is settled or `deadline_us` has come.
    #[inline(never)]
    pub(super) fn start_timeout(&mut self, entry: &mut Entry, deadline_us: u64, is_memory_short: bool) {
        entry.mark(Flag::Windowed, self.is_windowed);
        self.ledger.add(entry, deadline_us, self.ring.sent() + self.overflow_count(), is_memory_short);
    }

    /// Like [`deliver`](Account::deliver), but also lists a tracked entry, and starts the consumer's timeout or the queue's.
    #[inline(always)]
    pub(super) fn deliver_timed(&mut self, mut entry: Entry, queue_timeout_ms: Option<u64>, step: &mut Step) {
        if let Some(timeout_ms) = self.timeout_ms(queue_timeout_ms) {
            let deadline_us = step.after_ms(timeout_ms);
            step.wake_us = step.wake_us.min(deadline_us);
            self.start_timeout(&mut entry, deadline_us, step.is_memory_short);
        }
        if entry.is(Flag::Tracked) {
            self.outstanding().add(&entry, step);
        }
        self.deliver(entry);
    }

    /// Delivers into room that was claimed.
    #[inline(always)]
    pub(super) fn deliver(&mut self, mut entry: Entry) {
        if self.is_windowed {
            entry.mark(Flag::Windowed, true);
        }
        if self.overflow.is_none() && self.ring.has_space() {
            self.ring.write(&mut once(entry), 1);
        } else {
            self.overflow.get_or_insert_default().push(entry);
        }
    }

    /// Delivers the next of `entries`, which need no rule, into room that was [claimed](Account::claim).
    #[inline(always)]
    pub(super) fn deliver_next(&mut self, entries: &mut impl Iterator<Item = Entry>) {
        if !self.is_windowed {
            self.ring.write(entries, 1);
        } else if let Some(entry) = entries.next() {
            self.deliver(entry);
        }
    }

    /// For a plain consumer that has just been delivered to: delivers up to `most` entries that need no rule, into the
    /// room that it is known to have. Returns how many.
    #[inline(always)]
    pub(super) fn deliver_all(&mut self, entries: &mut impl Iterator<Item = Entry>, most: u64) -> u64 {
        let is_barred = self.is_windowed || self.overflow.is_some();
        self.ring.write(
            entries,
            if is_barred { 0 } else { most.min(self.max_unsettled.saturating_sub(self.unsettled())) },
        )
    }

    /// Shows the consumer what it was delivered. Returns whether it is due to be [weighed](Account::weigh).
    #[inline(always)]
    pub(super) fn commit(&mut self, wakeups: &mut Wakeups<Entry>) -> bool {
        self.ring.commit(wakeups);
        self.ring.is_due_for_weighing() || self.overflow.is_some()
    }

    /// Whether something was delivered that waits for a [`commit`](Account::commit).
    #[inline(always)]
    pub(super) fn has_uncommitted(&self) -> bool {
        self.ring.has_uncommitted()
    }

    /// Moves what it can from the overflow to the ring. If some is left, the queue is resumed for it.
    /// Returns whether there was an overflow.
    #[inline]
    pub(super) fn drain_overflow(&mut self) -> bool {
        let Some(overflow) = &mut self.overflow else { return false };
        while !overflow.entries.is_empty() {
            self.ring.starve(Want::Space);
            if self.ring.write(&mut std::iter::from_fn(|| overflow.pop()), u64::MAX) == 0 {
                return true;
            }
        }
        self.overflow = None;
        true
    }

    /// Takes back the deliveries that have not reached the ring, with their credit.
    pub(super) fn take_overflow(&mut self) -> VecDeque<Entry> {
        self.overflow.take().map(|overflow| overflow.entries).unwrap_or_default()
    }

    /// The memory that it is counted for.
    #[inline(always)]
    pub(super) fn heavy_bytes(&self) -> u64 {
        self.heavy_bytes
    }

    /// Counts the memory of the ring if it is heavy, and then has the queue resumed once the reader has
    /// emptied it. While memory is short, a heavy ring takes nothing more.
    #[inline(never)]
    pub(super) fn weigh(&mut self, is_memory_short: bool) {
        let heavy = |ring: &Writer<Entry>| Some(ring.held_bytes()).filter(|bytes| *bytes > LIGHT_BYTES);
        self.ring.refresh();
        if heavy(&self.ring).is_some() {
            self.ring.starve(Want::Space);
        }
        let waiting = self.overflow.as_ref().map_or(0, |overflow| overflow.memory_bytes);
        self.heavy_bytes = heavy(&self.ring).filter(|_| !self.is_detached).unwrap_or(0) + waiting;
        self.ring.set_max_bytes(if is_memory_short { LIGHT_BYTES } else { RING_BYTES });
    }

    /// Returns the credit of deliveries that were settled through the turn.
    pub(super) fn settle(&mut self, count: u64, body_bytes: u64) {
        if self.needs_ack && count > 0 {
            self.ring.settle(count, body_bytes);
            self.settled_in_turn += count;
        }
    }

    /// Whether the consumer has settled everything. If not, its next ack resumes the queue.
    pub(super) fn is_settled(&mut self) -> bool {
        self.ring.starve(Want::Credit);
        self.unsettled() == 0
    }

    /// Whether it has settled everything, or received everything if it needs no acks. If not, it resumes the queue.
    /// What is on its way to a client that needs no acks is done with.
    pub(super) fn holds_nothing(&mut self) -> bool {
        if self.needs_ack { self.is_settled() } else { self.subscriber.is_remote() || self.unreceived() == 0 }
    }

    /// How many deliveries wait for the consumer to take them. It resumes the queue once it has taken them all.
    pub(super) fn unreceived(&mut self) -> u64 {
        self.ring.starve(Want::Space);
        self.ring.sent() - self.ring.taken() + self.overflow_count()
    }

    /// How many deliveries the consumer has taken from its ring.
    pub(super) fn taken(&mut self) -> u64 {
        self.ring.refresh();
        self.ring.taken()
    }

    /// Whether the consumer has taken all that it was sent.
    pub(super) fn is_drained(&mut self) -> bool {
        self.taken() == self.ring.sent()
    }

    /// Stops deliveries for good. The overflow must be taken too.
    pub(super) fn cancel(&mut self, end: End, wakeups: &mut Wakeups<Entry>) {
        self.subscriber.set_ended(end);
        self.ring.close(wakeups);
    }

    pub(super) fn detach(&mut self) {
        self.is_detached = true;
    }

    /// Whether the consumer has gone and has settled everything, so that the account can be closed.
    #[inline]
    pub(super) fn is_finished(&mut self) -> bool {
        self.is_detached && self.is_settled()
    }

    /// Adds what never passed through the turn's own counts: deliveries, direct publishes and direct acks.
    pub(super) fn add_to(&mut self, totals: &mut Totals) {
        self.ring.refresh();
        totals.published += self.ring.sent_by_others();
        totals.published_directly += self.ring.marked();
        if self.needs_ack {
            totals.delivered += self.ring.sent();
            totals.acked += self.ring.sent() - self.ring.unsettled() - self.settled_in_turn;
        } else {
            totals.delivered_auto_ack += self.ring.sent();
        }
    }

    /// Its counts and the body bytes of its unsettled deliveries, as of the last look at its ring.
    pub(super) fn stats(&self, is_standby: bool) -> (ConsumerStats, u64) {
        let state = match self.lacks(1) {
            _ if is_standby => ConsumerState::Standby,
            _ if self.is_paused => ConsumerState::Paused,
            Some(Want::Credit) => ConsumerState::AtPrefetch,
            Some(Want::Space) => ConsumerState::Slow,
            None if self.window().is_some_and(|window| window.is_full()) => ConsumerState::AtPrefetch,
            None => ConsumerState::Ready,
        };
        let stats = ConsumerStats {
            subscriber: Arc::clone(&self.subscriber),
            prefetch: if self.max_unsettled == MAX_UNSETTLED { 0 } else { self.max_unsettled as u32 },
            unacked: self.unsettled(),
            delivered: self.ring.sent(),
            state,
            lag: None,
        };
        (stats, self.unsettled_bytes())
    }
}

impl Overflow {
    #[cold]
    fn push(&mut self, entry: Entry) {
        self.memory_bytes += entry.memory_bytes();
        self.body_bytes += entry.body_bytes();
        self.entries.push_back(entry);
    }

    fn pop(&mut self) -> Option<Entry> {
        let entry = self.entries.pop_front()?;
        self.memory_bytes -= entry.memory_bytes();
        self.body_bytes -= entry.body_bytes();
        Some(entry)
    }
}

impl Measure for Entry {
    #[inline(always)]
    fn memory_bytes(&self) -> u64 {
        self.message.weight() as u64
    }

    #[inline(always)]
    fn body_bytes(&self) -> u64 {
        Entry::body_bytes(self)
    }
}
