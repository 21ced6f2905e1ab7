//! The way in: deduplication, the length limit, a delay, a place in the order, and a record.

use super::Backlog;
use super::dedup::Match;
use super::delays::WAITING_BAND;
use super::entry::{BACKUP, BAND_SHIFT, Entry, Flag, Tally, WAITING, time_state};
use super::line::band_of;
use super::paging::Storage;
use super::rules::Overflow;
use super::step::{Outbound, Reason, Step};
use crate::message::{BCC, DELAY_HEADER, DELIVER_AT_HEADER, Message, Property, Table};
use crate::store::Op;

/// How a message comes to a queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Arrival {
    /// Whether its `x-delay` header counts.
    pub may_wait: bool,
    /// Whether the library sent it straight to the queue, so that no exchange has counted it.
    pub is_unrouted: bool,
    /// Whether it comes from another queue, as a dead letter or out of a delaying exchange. Nobody could be
    /// told of a refusal, so on a full queue it waits for room.
    pub is_forwarded: bool,
    /// Whether [`Backlog::reserve`] has promised it room.
    pub is_reserved: bool,
}

/// What became of a message.
#[derive(Debug)]
#[must_use = "an admitted entry must be handed out or enqueued"]
pub enum Admission {
    /// It is ready. The caller may [`offer`](Backlog::offer) it, and otherwise must
    /// [`enqueue`](Backlog::enqueue) it.
    Ready(Entry),
    /// The backlog keeps it until its delay is over, or there is room.
    Held,
    /// It was dropped, as the queue has or had a message with its deduplication key.
    Duplicate,
    /// The queue is full.
    Refused,
}

/// The delay that a message asks for, if it is positive.
pub fn delay_ms(message: &Message) -> Option<u64> {
    let value = message.header(DELAY_HEADER)?;
    let delay_ms: f64 = match value.as_str() {
        Some(text) => text.trim().parse().ok()?,
        None => value.as_f64()?,
    };
    (delay_ms > 0.0 && delay_ms.is_finite()).then_some(delay_ms.ceil() as u64)
}

/// Consumers see the delay negated, so that sending the message on does not delay it again.
fn with_delay_served(message: &Message, delay_ms: u64) -> Message {
    message.with_headers(&[], &Table::new().with(DELAY_HEADER, -i64::try_from(delay_ms).unwrap_or(i64::MAX)))
}

/// What decides, on a plain queue, whether a message needs more than a sequence number.
#[derive(Clone, Copy)]
pub struct Intake {
    is_durable: bool,
    hides_bcc: bool,
}

impl Intake {
    /// Whether `message` is *plain*: nothing about it is to be stored, timed or hidden. Such a message can
    /// skip [`Backlog::admit`] on a plain queue.
    #[inline(always)]
    pub fn needs_no_rule(self, message: &Message, arrival: Arrival) -> bool {
        self.is_plain_at_a_glance(message, arrival)
            || !(self.stores(message) || arrival.is_forwarded || self.has_instructions(message, arrival))
    }

    /// True only for a plain message, and for all of those that have no headers. It looks at nothing but flags.
    #[inline(always)]
    pub fn is_plain_at_a_glance(self, message: &Message, arrival: Arrival) -> bool {
        !self.stores(message) && (message.is_bare() || !(arrival.is_forwarded || message.is_instructed()))
    }

    #[inline(always)]
    fn stores(self, message: &Message) -> bool {
        self.is_durable && message.is_persistent()
    }

    fn has_instructions(self, message: &Message, arrival: Arrival) -> bool {
        let is_ruled = |(name, _): (&[u8], &[u8])| {
            name == DELIVER_AT_HEADER.as_bytes()
                || (arrival.may_wait && name == DELAY_HEADER.as_bytes())
                || (self.hides_bcc && name == BCC.as_bytes())
        };
        Property::Expiration.is_in(message.head().properties)
            || message.header_bytes().entries().any(is_ruled)
    }
}

/// The iterator of [`Backlog::number_plain`]. It is a type of its own because `iter::from_fn` is not
/// inlined, which costs a call for each message.
struct Numbered<'a, I: Iterator> {
    next_seq: &'a mut u64,
    intake: Intake,
    arrival: Arrival,
    messages: &'a mut I,
    other: &'a mut Option<I::Item>,
}

impl<P, I: Iterator<Item = (P, Message)>> Iterator for Numbered<'_, I> {
    type Item = Entry;

    #[inline(always)]
    fn next(&mut self) -> Option<Entry> {
        let (index, mut message) = self.messages.next()?;
        if !self.intake.is_plain_at_a_glance(&message, self.arrival) {
            // It is read there and not here, so that a message which needs no reading never touches the stack.
            *self.other = Some((index, message));
            (_, message) = self.other.take_if(|(_, other)| self.intake.needs_no_rule(other, self.arrival))?;
        }
        *self.next_seq += 1;
        Some(Entry::plain(*self.next_seq - 1, message))
    }
}

impl Backlog {
    /// What tells a plain message from one that needs a rule.
    #[inline(always)]
    pub fn intake(&self) -> Intake {
        Intake { is_durable: self.storage == Storage::Durable, hides_bcc: self.bcc.is_some() }
    }

    /// Takes a plain message into a plain queue. The result is as for [`Admission::Ready`].
    #[inline(always)]
    pub fn number(&mut self, message: Message) -> Entry {
        Entry::plain(self.next_seq(0), message)
    }

    /// The sequence number that a plain queue gives next.
    pub fn next_number(&self) -> u64 {
        self.next_seqs[0]
    }

    /// Goes on from `next`, as direct publishers have given out the numbers below it.
    pub fn set_next_number(&mut self, next: u64) {
        self.next_seqs[0] = next;
    }

    /// For a plain queue: numbers `messages` lazily. It stops at the first that is not plain, and leaves
    /// that in `other`.
    #[inline(always)]
    pub fn number_plain<'a, P>(
        &'a mut self,
        messages: &'a mut impl Iterator<Item = (P, Message)>,
        arrival: Arrival,
        other: &'a mut Option<(P, Message)>,
    ) -> impl Iterator<Item = Entry> {
        Numbered { intake: self.intake(), arrival, next_seq: &mut self.next_seqs[0], messages, other }
    }

    /// Like [`number_plain`](Backlog::number_plain), but appends the entries to the line, and also stops
    /// once the next one might have to be paged out.
    #[inline(always)]
    pub fn enqueue_plain<P>(
        &mut self,
        messages: &mut impl Iterator<Item = (P, Message)>,
        arrival: Arrival,
        other: &mut Option<(P, Message)>,
        step: &Step,
    ) {
        let (room, intake) = (self.room_in_memory(step), self.intake());
        self.line
            .extend(Numbered { intake, arrival, next_seq: &mut self.next_seqs[0], messages, other }, room);
    }

    /// For a plain queue: appends one plain message to the line and takes it, unless it might have to be paged out.
    #[inline(always)]
    pub fn append_plain(&mut self, message: &mut Message, step: &mut Step) -> bool {
        let fits = self.storage == Storage::Memory || (message.weight() as u64) < self.room_in_memory(step);
        if fits {
            let seq = self.next_seq(0);
            self.line.push(Entry::plain(seq, message.take()));
            self.date(seq, step);
            self.offer_for_eviction(step);
        }
        fits
    }

    /// Takes in any message.
    #[inline]
    pub fn admit(&mut self, message: Message, arrival: Arrival, step: &mut Step) -> Admission {
        let found =
            self.dedup.as_mut().map_or(Match::New, |dedup| dedup.find(&message, arrival.is_forwarded, step));
        if found != Match::New {
            self.drop_duplicate(message, found, arrival, step);
            return Admission::Duplicate;
        }
        if let Some((waiting, due_us)) = self.wait_of(&message, arrival, step) {
            self.delay(waiting, due_us, arrival.is_forwarded, step);
            step.drop_later(message);
            return Admission::Held;
        }
        let is_full = !arrival.is_reserved && !self.has_room_for(&message);
        if self.rules.forwards || (arrival.is_forwarded && (is_full || self.has_overdue(step))) {
            let now_us = step.now_us();
            self.delay(message, now_us, arrival.is_forwarded, step);
            return Admission::Held;
        }
        if !is_full {
            return Admission::Ready(self.join_line(message, arrival.is_forwarded, step));
        }
        if self.rules.overflow == Overflow::RejectPublishDeadLetter
            && self.rules.dead_letter_exchange.is_some()
        {
            let entry = Entry { seq: 0, state: 0, message };
            step.outbound.push(Outbound {
                entry,
                reason: Reason::MaxLength,
                has_waited: false,
                erasures: Vec::new(),
            });
        } else {
            step.drop_later(message);
        }
        Admission::Refused
    }

    /// If `message` asks to wait: the message as consumers are to see it, and when the wait ends.
    #[inline]
    fn wait_of(&self, message: &Message, arrival: Arrival, step: &mut Step) -> Option<(Message, u64)> {
        let delay_ms = (arrival.may_wait || self.rules.forwards).then(|| delay_ms(message)).flatten();
        // A delaying exchange leaves the time of delivery to the queues.
        let at_ms = message.deliver_at_ms().and_then(Result::ok).filter(|_| !self.rules.forwards);
        let at_us = at_ms.and_then(|at_ms| step.at_wall_us(at_ms * 1000));
        let due_us = delay_ms.map(|delay_ms| step.after_ms(delay_ms)).max(at_us)?;
        Some((
            delay_ms.map_or_else(|| message.clone(), |ms| with_delay_served(message, ms)),
            time_state(due_us),
        ))
    }

    /// Whether `message` would be taken without a refusal. One that replaces another needs room only for what it adds.
    #[inline]
    fn has_room_for(&self, message: &Message) -> bool {
        let body_bytes = message.body().len() as u64;
        let fits_in_place = |replaced: u64| {
            let total = self.ready().body_bytes + self.reserved.body_bytes + self.unrouted().body_bytes;
            body_bytes <= replaced || !self.rules.is_exceeded_by(0, total - replaced + body_bytes)
        };
        self.has_room(1, body_bytes) || self.replaced_bytes(message).is_some_and(fits_in_place)
    }

    /// Whether an earlier message waits for room, which a forwarded one must not overtake.
    fn has_overdue(&mut self, step: &mut Step) -> bool {
        self.rules.can_refuse() && self.delays.has_due(step)
    }

    /// Gives a message its sequence number and expiry, and writes it to the store if it is durable.
    pub(super) fn join_line(&mut self, mut message: Message, is_forwarded: bool, step: &mut Step) -> Entry {
        let places = if self.latest.is_some() { self.make_way(&message, step) } else { Default::default() };
        let own_band = self.rules.priorities.band_of(|| message.priority().unwrap_or(0));
        let seq = self.next_seq(self.keys.as_ref().map_or(0, |keys| keys.best_band(&message)).max(own_band));
        self.date(seq, step);
        if let Some(place) = places.into_iter().find(|place| band_of(*place) == band_of(seq)) {
            self.line.places.set(seq, place, self.outlives_restart(&message), step);
        }
        let own_ttl_ms = message.expiration().map(|ttl| ttl.as_millis() as u64);
        let ttl_ms = own_ttl_ms.into_iter().chain(self.rules.message_ttl_ms).min();
        let state = ttl_ms.map_or(0, |ttl_ms| time_state(step.after_ms(ttl_ms)));
        let has_bcc = (is_forwarded || self.bcc.is_some()) && self.hide_bcc(seq, &mut message, step);
        let mut entry = Entry { seq, state, message };
        entry.mark(Flag::Forwarded, is_forwarded);
        let meta = entry.state;
        self.record_if_durable(&mut entry, meta, step);
        if let Some(keys) = &mut self.keys {
            keys.joined(seq, &entry.message);
        }
        if let Some(dedup) = &mut self.dedup {
            dedup.joined(&entry, entry.is(Flag::Stored), step);
        }
        entry.mark(Flag::Tracked, has_bcc);
        entry
    }

    fn delay(&mut self, message: Message, due_us: u64, is_forwarded: bool, step: &mut Step) {
        let mut entry = Entry { seq: self.next_seq(WAITING_BAND), state: 0, message };
        entry.mark(Flag::Forwarded, is_forwarded);
        self.date(entry.seq, step);
        let meta = WAITING | entry.state | time_state(due_us);
        self.record_if_durable(&mut entry, meta, step);
        if let Some(dedup) = &mut self.dedup {
            dedup.joined(&entry, entry.is(Flag::Stored), step);
        }
        let evict = self.is_too_heavy(self.delays.tally, step);
        if evict {
            self.record_for_paging(&mut entry, meta, step);
        }
        self.delays.push(entry, due_us, evict, step);
    }

    /// Drops a duplicate, and has its confirm wait until the original or a backup is on disk.
    fn drop_duplicate(&mut self, message: Message, found: Match, arrival: Arrival, step: &mut Step) {
        if found == Match::AtRisk && self.outlives_restart(&message) {
            self.record_backup(&message, arrival, step);
        } else if self.storage == Storage::Durable && !step.needs_sync {
            step.ops.push(Op::Barrier);
            step.needs_sync = true;
        }
        step.drop_later(message);
    }

    /// Writes a duplicate to the store as a message that waits out its delay, if it has one.
    fn record_backup(&mut self, duplicate: &Message, arrival: Arrival, step: &mut Step) {
        let (message, due_us) =
            self.wait_of(duplicate, arrival, step).unwrap_or_else(|| (duplicate.clone(), step.now_us()));
        let mut entry = Entry { seq: self.next_seq(WAITING_BAND), state: 0, message };
        entry.mark(Flag::Forwarded, arrival.is_forwarded);
        let meta = WAITING | BACKUP | entry.state | time_state(due_us);
        self.record_if_durable(&mut entry, meta, step);
        if let Some(dedup) = &mut self.dedup {
            dedup.backed_up(duplicate, entry.seq, step);
        }
    }

    #[inline(always)]
    pub(super) fn next_seq(&mut self, band: u8) -> u64 {
        // With 256 priorities, the last band's numbers serve waiting messages too.
        let next: &mut u64 = self.next_seqs.get_mut(usize::from(band)).unwrap_or(&mut self.next_waiting_seq);
        *next += 1;
        (u64::from(band) << BAND_SHIFT) | (*next - 1)
    }

    /// Whether an entry just admitted may go straight to a consumer. If so it now holds its ordering key.
    #[inline(always)]
    pub fn offer(&mut self, entry: &Entry, step: &mut Step) -> bool {
        self.line.is_empty()
            && self.may_deliver(step)
            && self.keys.as_mut().is_none_or(|keys| keys.try_hold(entry))
    }

    /// Puts an entry just admitted at the end of the line.
    #[inline(always)]
    pub fn enqueue(&mut self, entry: Entry, step: &mut Step) {
        let is_heavy = self.is_too_heavy_for(&entry, step);
        if !self.is_plain && self.sorts_at_once() {
            return self.sort_new(entry, is_heavy, step);
        }
        if is_heavy {
            return self.page_out(entry, step);
        }
        self.line.push(entry);
    }

    /// Whether `count` more messages with `body_bytes` between them would be taken without a refusal.
    pub fn has_room(&self, count: u64, body_bytes: u64) -> bool {
        let mut total = self.ready();
        total += self.reserved;
        total += self.unrouted();
        !(self.rules.can_refuse()
            && self
                .rules
                .is_exceeded_by(total.count + self.unreceived + count, total.body_bytes + body_bytes))
    }

    /// Says how many messages that have left still count against a length limit that refuses.
    pub fn set_unreceived(&mut self, count: u64) {
        self.unreceived = count;
    }

    /// Promises room to a transaction, whether or not it [has any](Backlog::has_room).
    pub fn reserve(&mut self, room: Tally) {
        self.reserved += room;
    }

    /// Whether a transaction is about to add messages.
    pub fn has_reservations(&self) -> bool {
        self.reserved.count > 0
    }

    /// Ends a promise of [`reserve`](Backlog::reserve).
    pub fn unreserve(&mut self, room: Tally) {
        self.reserved -= room;
    }
}
