//! The turn's own account of one consumer: what it was sent, and whether it has room for more.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::Queue;
use super::link::{Link, Waiter};
use crate::queue::{Entry, Flag};
use crate::sync::{MAX_UNSETTLED, MAX_UNSETTLED_BYTES, Returned, Want, Writer};

/// A ring that holds more than this takes no further delivery, however many slots it has left.
const RING_BYTES: u64 = if cfg!(leveret_loom) { 2 << 10 } else { 1 << 20 };
/// A ring that holds more than this is *heavy*: it counts against the memory limit, and once that is passed
/// it takes nothing more. A ring is weighed each time that it has been sent this much.
const LIGHT_BYTES: u64 = if cfg!(leveret_loom) { 1 << 10 } else { 32 << 10 };
/// The most that waits in the overflow of a consumer with no prefetch: about what a socket would buffer.
const UNLIMITED_OVERFLOW_BYTES: u64 = 8 << 20;

pub(super) struct Slot {
    pub(super) link: Arc<Link>,
    /// Gone once the consumer is cancelled.
    pub(super) ring: Option<Writer<Entry>>,
    /// Deliveries that have spent credit and wait for space in the ring, since the backlog might have
    /// dropped them.
    overflow: VecDeque<Entry>,
    overflow_bytes: u64,
    /// How many deliveries the reader had taken when the ring was given up.
    taken_at_end: u64,
    limit: u64,
    byte_limit: u64,
    /// Deliveries that need an ack, less those that were settled through the turn.
    sent: u64,
    sent_bytes: u64,
    /// The weight of all that was ever pushed.
    pushed_bytes: u64,
    /// What that was when the ring was last weighed.
    weighed_at: u64,
    /// What the ring held then, if it was heavy.
    pub(super) heavy_bytes: u64,
    space_bytes: u64,
    seen: Returned,
    pub(super) delivered: u64,
    ticket: u64,
    /// Whether the room just claimed spent shared prefetch.
    pub(super) windowed: bool,
    pub(super) paused: bool,
    /// Whether it is to be told of news at the end of the turn.
    pub(super) touched: bool,
    /// Whether its reader has come back, so that only acks are still awaited.
    pub(super) detached: bool,
    pub(super) ledger: Ledger,
}

/// Copies of the deliveries that have a timeout running.
#[derive(Default)]
pub(super) struct Ledger {
    held: BTreeMap<u64, Timed>,
    deadlines: BTreeSet<(u64, u64)>,
}

/// A delivery in a [`Ledger`].
#[derive(Clone)]
pub(super) struct Timed {
    pub(super) entry: Entry,
    deadline_us: u64,
    /// How many deliveries its consumer was sent before it.
    pub(super) position: u64,
}

/// Marks the entry if the ring could be found full or heavy after it. Only then need its reader look
/// for a queue that waits.
#[inline(always)]
fn push_weighed(ring: &mut Writer<Entry>, mut entry: Entry, pushed_bytes: &mut u64, taken_bytes: u64) {
    *pushed_bytes += entry.message.weight() as u64;
    entry.mark(Flag::Filling, ring.known_room() == 1 || *pushed_bytes > taken_bytes + LIGHT_BYTES);
    ring.push(entry);
}

impl Slot {
    pub(super) fn new(link: Arc<Link>, ring: Writer<Entry>) -> Slot {
        let mut slot: Slot = Slot {
            ring: Some(ring),
            overflow: VecDeque::new(),
            overflow_bytes: 0,
            taken_at_end: 0,
            limit: MAX_UNSETTLED,
            byte_limit: if link.spec.auto_ack {
                0
            } else {
                link.spec.prefetch_bytes.min(MAX_UNSETTLED_BYTES / 2)
            },
            sent: 0,
            sent_bytes: 0,
            pushed_bytes: 0,
            weighed_at: 0,
            heavy_bytes: 0,
            space_bytes: RING_BYTES,
            seen: Returned::default(),
            delivered: 0,
            ticket: 0,
            windowed: false,
            paused: link.spec.paused,
            touched: false,
            detached: false,
            ledger: Ledger::default(),
            link,
        };
        slot.set_prefetch(slot.link.spec.prefetch);
        slot
    }

    pub(super) fn set_prefetch(&mut self, prefetch: u32) {
        let is_limited = prefetch != 0 && !self.link.spec.auto_ack;
        self.limit = if is_limited { MAX_UNSETTLED.min(prefetch.into()) } else { MAX_UNSETTLED };
    }

    /// Zero for none.
    pub(super) fn prefetch(&self) -> u32 {
        if self.limit == MAX_UNSETTLED { 0 } else { self.limit as u32 }
    }

    /// Unsettled deliveries, as of the last look at the credit.
    #[inline]
    pub(super) fn in_flight(&self) -> u64 {
        self.seen.acked.unsettled(self.sent)
    }

    /// Their body bytes.
    #[inline]
    pub(super) fn bytes_in_flight(&self) -> u64 {
        self.seen.acked.unsettled_bytes(self.sent, self.sent_bytes)
    }

    /// Acks that did not go through the turn, as of the last look.
    pub(super) fn acks(&self) -> u64 {
        self.sent - self.in_flight()
    }

    #[inline]
    pub(super) fn refresh(&mut self) {
        self.seen = self.link.credit.returned();
    }

    /// What keeps a body of that size from this consumer, as of the last look.
    #[inline(always)]
    pub(super) fn lacks(&mut self, body_bytes: u64) -> Option<Want> {
        let in_flight: u64 = self.in_flight();
        // A body larger than the whole limit goes out alone, or it would never go.
        let over_bytes: bool =
            self.byte_limit != 0 && in_flight > 0 && self.bytes_in_flight() + body_bytes > self.byte_limit;
        if in_flight >= self.limit || over_bytes {
            return Some(Want::Credit);
        }
        (!(self.overflow.is_empty() && self.has_space())).then_some(Want::Space)
    }

    #[inline(always)]
    fn has_space(&mut self) -> bool {
        self.pushed_bytes - self.seen.taken_bytes <= self.space_bytes
            && self.ring.as_mut().is_some_and(Writer::has_room)
    }

    /// Like [`claim`](Slot::claim), for a consumer whose ring is full: the delivery waits in the overflow.
    pub(super) fn claim_overflow(&mut self, body_bytes: u64, queue: &Arc<Queue>) -> bool {
        let is_bounded = self.limit < MAX_UNSETTLED || self.byte_limit != 0;
        if !is_bounded && self.overflow_bytes >= UNLIMITED_OVERFLOW_BYTES {
            return false;
        }
        self.refresh();
        if self.lacks(body_bytes) == Some(Want::Credit) {
            self.seen = self.link.credit.starve(Want::Credit);
        }
        self.lacks(body_bytes) != Some(Want::Credit) && self.claim_window(queue)
    }

    /// Moves what it can from the overflow to the ring. If some is left, a resume will come. Returns
    /// whether any moved.
    pub(super) fn drain_overflow(&mut self) -> bool {
        let before = self.overflow.len();
        while !self.overflow.is_empty() {
            if !self.has_space() {
                self.seen = self.link.credit.starve(Want::Space);
            }
            let (true, Some(ring)) = (self.has_space(), &mut self.ring) else { break };
            let Some(entry) = self.overflow.pop_front() else { break };
            self.overflow_bytes -= entry.message.weight() as u64;
            push_weighed(ring, entry, &mut self.pushed_bytes, self.seen.taken_bytes);
        }
        if self.overflow.is_empty() {
            self.overflow.shrink_to_fit();
        }
        self.overflow.len() < before
    }

    pub(super) fn overflow_count(&self) -> u64 {
        self.overflow.len() as u64
    }

    /// Takes back the deliveries that have not reached the ring.
    pub(super) fn take_overflow(&mut self) -> VecDeque<Entry> {
        self.overflow_bytes = 0;
        std::mem::take(&mut self.overflow)
    }

    /// Gives up the ring.
    pub(super) fn close(&mut self) -> Option<Writer<Entry>> {
        self.taken_at_end = self.taken();
        self.ring.take()
    }

    /// How many deliveries the consumer has taken from its ring.
    pub(super) fn taken(&self) -> u64 {
        self.ring.as_ref().map_or(self.taken_at_end, Writer::taken)
    }

    /// Claims room for one delivery, which must then be pushed. If there is none, a resume will come
    /// once there is.
    #[inline(always)]
    pub(super) fn claim(&mut self, body_bytes: u64, queue: &Arc<Queue>) -> bool {
        if self.lacks(body_bytes).is_some() && !self.look_again(body_bytes) {
            return false;
        }
        self.claim_window(queue)
    }

    #[inline(always)]
    fn claim_window(&mut self, queue: &Arc<Queue>) -> bool {
        self.windowed = self.link.spec.window.as_ref().is_some_and(|window| window.limit() != 0);
        !self.windowed || self.claim_shared(queue)
    }

    fn look_again(&mut self, body_bytes: u64) -> bool {
        self.refresh();
        let mut asked_for: Option<Want> = None;
        loop {
            match self.lacks(body_bytes) {
                None => return true,
                want if want == asked_for => return false,
                Some(want) => {
                    self.seen = self.link.credit.starve(want);
                    asked_for = Some(want);
                }
            }
        }
    }

    fn claim_shared(&mut self, queue: &Arc<Queue>) -> bool {
        let waiter =
            || Waiter { queue: Arc::downgrade(queue), slot: self.link.place.slot, ticket: self.ticket };
        let ticket: Option<u64> =
            self.link.spec.window.as_ref().and_then(|window| window.0.spend_or_wait(waiter));
        self.ticket = ticket.unwrap_or(self.ticket);
        ticket.is_some()
    }

    /// Delivers into room that was claimed.
    #[inline(always)]
    pub(super) fn push(&mut self, entry: Entry) {
        if !self.link.spec.auto_ack {
            self.sent += 1;
            self.sent_bytes += entry.body_bytes();
        }
        self.delivered += 1;
        if !(self.overflow.is_empty() && self.has_space()) {
            self.overflow_bytes += entry.message.weight() as u64;
            return self.overflow.push_back(entry);
        }
        let ring: &mut Writer<Entry> = self.ring.as_mut().expect("room is claimed only in a ring");
        push_weighed(ring, entry, &mut self.pushed_bytes, self.seen.taken_bytes);
    }

    /// Delivers entries that need no rule looked at, into the room that it is known to have. Returns how
    /// many. For a consumer that has just been pushed to and has no rival, on a queue with no timeout.
    #[inline(always)]
    pub(super) fn pour(&mut self, mut entries: impl Iterator<Item = Entry>) -> u64 {
        let credit: u64 = self.limit.saturating_sub(self.in_flight());
        let is_marked = self.link.spec.timeout_ms.is_some() || self.windowed || !self.overflow.is_empty();
        let Some(ring) = self.ring.as_mut().filter(|_| !is_marked && self.byte_limit == 0) else { return 0 };
        let (mut pushed_bytes, taken_bytes): (u64, u64) = (self.pushed_bytes, self.seen.taken_bytes);
        let (most, most_bytes): (u64, u64) = (credit.min(ring.known_room()), taken_bytes + self.space_bytes);
        let (mut count, mut body_bytes) = (0, 0);
        while count < most
            && pushed_bytes < most_bytes
            && let Some(entry) = entries.next()
        {
            body_bytes += entry.body_bytes();
            push_weighed(ring, entry, &mut pushed_bytes, taken_bytes);
            count += 1;
        }
        self.pushed_bytes = pushed_bytes;
        if !self.link.spec.auto_ack {
            self.sent += count;
            self.sent_bytes += body_bytes;
        }
        self.delivered += count;
        count
    }

    #[inline(always)]
    pub(super) fn has_gained(&self) -> bool {
        self.pushed_bytes - self.weighed_at > LIGHT_BYTES || self.overflow_bytes != 0
    }

    #[inline(always)]
    pub(super) fn is_heavy(&self) -> bool {
        self.heavy_bytes != 0
    }

    /// Sets `heavy_bytes`. If the ring is heavy, a resume will come once its reader has emptied it.
    #[inline(never)]
    pub(super) fn weigh(&mut self, is_memory_short: bool) {
        let heavy = |slot: &Slot| {
            Some(slot.pushed_bytes - slot.seen.taken_bytes)
                .filter(|bytes| *bytes > LIGHT_BYTES && !slot.detached)
        };
        self.refresh();
        if heavy(self).is_some() {
            self.seen = self.link.credit.starve(Want::Space);
        }
        (self.weighed_at, self.heavy_bytes) =
            (self.pushed_bytes, heavy(self).unwrap_or(0) + self.overflow_bytes);
        self.space_bytes = if is_memory_short { LIGHT_BYTES } else { RING_BYTES };
    }

    /// Takes back the credit of a delivery that was settled through the turn.
    pub(super) fn take_back(&mut self, entry: &Entry) {
        if !self.link.spec.auto_ack {
            self.sent -= 1;
            self.sent_bytes -= entry.body_bytes();
        }
    }

    /// Whether the consumer has settled everything. If not, its next ack resumes the queue.
    pub(super) fn is_settled(&mut self) -> bool {
        self.seen = self.link.credit.starve(Want::Credit);
        self.in_flight() == 0
    }
}

impl Ledger {
    /// Keeps a copy until the delivery is settled.
    pub(super) fn add(&mut self, entry: &mut Entry, deadline_us: u64, position: u64) {
        entry.mark(Flag::Timed, true);
        entry.mark(Flag::Tracked, true);
        self.held.insert(entry.seq, Timed { entry: entry.clone(), deadline_us, position });
        self.deadlines.insert((deadline_us, entry.seq));
    }

    /// Returns false if the delivery's timeout has taken it already.
    pub(super) fn remove(&mut self, seq: u64) -> bool {
        self.held.remove(&seq).is_some_and(|timed| self.deadlines.remove(&(timed.deadline_us, seq)))
    }

    pub(super) fn deadline_us(&self) -> Option<u64> {
        self.deadlines.first().map(|(deadline_us, _)| *deadline_us)
    }

    /// In the order in which they were sent.
    pub(super) fn deliveries(&self) -> Vec<Timed> {
        let mut deliveries: Vec<Timed> = self.held.values().cloned().collect();
        deliveries.sort_unstable_by_key(|timed| timed.position);
        deliveries
    }
}
