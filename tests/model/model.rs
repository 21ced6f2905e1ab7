//! What a queue should do, as one list that is searched from end to end for every decision.

use crate::options::{Draft, Options, Overflow};
use crate::steering::Steering;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    /// It has not joined the queue, and will not before this time.
    Delayed(u64),
    Ready,
    /// It came back, and waits until this time.
    Retrying(u64),
    Out,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Ack,
    Reject,
    Nack,
    Failure,
    /// It goes back, and that is not counted.
    Spared,
    /// It goes back as if it had never left.
    Unseen,
}

#[derive(Clone, Debug)]
pub struct Kept {
    pub draft: Draft,
    pub state: State,
    /// Lower goes first: its rank by priority, and when it joined, or the message did that it has replaced.
    pub place: (u8, u64),
    pub joined: u64,
    /// Whose turn it goes by, while it is in line and sorted.
    pub tenant: Option<Option<u8>>,
    /// Whether the queue has looked at its value since it became ready.
    pub is_listed: bool,
    pub expires: Option<u64>,
    /// Delivery has reached it or gone past it.
    pub reached: bool,
    /// `None` where either answer is right.
    pub redelivered: Option<bool>,
    pub returns: u64,
    pub waits: u32,
}

#[derive(Clone)]
pub struct Model {
    pub options: Options,
    pub steering: Steering,
    pub now: u64,
    pub kept: Vec<Kept>,
    /// Messages that have left, and hold their keys until a commit.
    leaving: Vec<Kept>,
    /// Whether deliveries are being settled in a transaction.
    pub is_in_transaction: bool,
    /// Dropped duplicates that a restart brings back, as it loses their originals.
    backups: Vec<Kept>,
    pub duplicates: u64,
    joins: u64,
    /// Deduplication keys, with when each is forgotten, oldest first.
    cache: Vec<(u64, u8)>,
    /// Messages and bytes that a transaction was promised.
    pub promised: (u64, u64),
    /// How many more deliveries the consumers have room for.
    pub credit: usize,
    /// What should have come out since these were last emptied.
    pub delivered: Vec<Kept>,
    pub dead: Vec<(u64, String)>,
}

impl Kept {
    fn is_expired(&self, now: u64) -> bool {
        self.expires.is_some_and(|time| time <= now)
    }

    fn has_joined(&self) -> bool {
        !matches!(self.state, State::Delayed(_))
    }
}

impl Model {
    pub fn new(options: Options, now: u64) -> Model {
        let (kept, leaving, backups, cache, delivered, dead) = Default::default();
        let (is_in_transaction, duplicates, joins, promised, credit) = Default::default();
        let mut steering = Steering::default();
        (steering.is_fair, steering.keeps_latest) = (options.is_fair, options.values.is_some());
        Model {
            options,
            steering,
            now,
            kept,
            leaving,
            is_in_transaction,
            backups,
            duplicates,
            joins,
            cache,
            promised,
            credit,
            delivered,
            dead,
        }
    }

    /// Whether a message in the queue has, or one that left lately had, this deduplication key.
    pub fn knows(&self, name: u8) -> bool {
        self.kept.iter().any(|kept| kept.draft.name == Some(name)) || self.cache.iter().any(|it| it.1 == name)
    }

    fn is_duplicate(&mut self, draft: Draft) -> bool {
        let Some(name) = draft.name else { return false };
        let Some(original) = self.kept.iter_mut().find(|kept| kept.draft.name == draft.name) else {
            return self.knows(name);
        };
        if original.state != State::Out && original.is_expired(self.now) {
            original.draft.name = None;
            self.backups.retain(|backup| backup.draft.name != draft.name);
            return false;
        }
        if !self.options.outlives_restart(&original.draft) {
            self.back_up(draft);
        }
        true
    }

    /// For a duplicate whose original a restart will lose.
    pub fn back_up(&mut self, draft: Draft) {
        if self.options.outlives_restart(&draft) && self.backups.iter().all(|it| it.draft.name != draft.name)
        {
            self.add(draft, State::Delayed(draft.due(self.now).unwrap_or(self.now)), u8::MAX);
            self.backups.extend(self.kept.pop());
        }
    }

    /// Frees the keys that waited for a commit.
    pub fn commit(&mut self) {
        self.leaving.clear();
        self.run();
    }

    /// Returns false if the message is refused.
    pub fn publish(&mut self, draft: Draft, is_promised: bool) -> bool {
        if self.is_duplicate(draft) {
            self.duplicates += 1;
            return true;
        }
        if let Some(due) = draft.due(self.now) {
            self.add(draft, State::Delayed(due), u8::MAX);
        } else if is_promised || self.has_room(1, draft.bytes) || self.fits_in_place(&draft) {
            self.join(draft);
        } else {
            if self.options.overflow == Overflow::RejectAndDeadLetter && self.options.dead_letters {
                self.dead.push((draft.id, "maxlen".into()));
            }
            return false;
        }
        self.run();
        true
    }

    /// Whether `draft` replaces a message, and the bytes that it adds have room.
    fn fits_in_place(&self, draft: &Draft) -> bool {
        let bytes = |all: &[Kept]| all.iter().map(|kept| kept.draft.bytes).sum::<u64>();
        let (old, total) = (self.replaced_by(draft), bytes(&self.ready()) + self.promised.1 + draft.bytes);
        !old.is_empty()
            && (draft.bytes <= bytes(&old)
                || self.options.max_bytes.is_none_or(|max| total - bytes(&old) <= max))
    }

    pub fn get(&mut self) -> Option<Kept> {
        let got = self.next().filter(|_| self.may_deliver()).map(|id| self.hand_out(id));
        self.run();
        got
    }

    /// The caller gives back the credit, and then calls [`Model::run`].
    pub fn settle(&mut self, id: u64, end: End) {
        match end {
            End::Ack => self.finish(id, None),
            End::Reject => self.finish(id, Some("rejected")),
            End::Spared => (self.find(id).state, self.find(id).redelivered) = (State::Ready, Some(true)),
            End::Unseen => self.find(id).state = State::Ready,
            End::Nack | End::Failure => self.requeue(id, end),
        }
    }

    /// Ends a delivery for good.
    fn finish(&mut self, id: u64, reason: Option<&str>) {
        let kept = self.find(id).clone();
        let is_forwarded = reason.is_some() && self.options.dead_letters;
        if self.is_in_transaction || is_forwarded && self.options.outlives_restart(&kept.draft) {
            self.leaving.push(kept);
        }
        self.remove(id, reason);
    }

    fn requeue(&mut self, id: u64, end: End) {
        let (now, Options { quorum, delivery_limit, retry, .. }) = (self.now, self.options.clone());
        let limit = delivery_limit.or(quorum.then_some(20));
        let kept = self.find(id);
        (kept.state, kept.redelivered) = (State::Ready, Some(true));
        kept.returns += u64::from(limit.is_some() || retry.is_some());
        if limit.is_some_and(|limit| kept.returns > limit) {
            return self.finish(id, Some("delivery_limit"));
        }
        let counts =
            |kind| matches!((kind, end), ("all", _) | ("failed", End::Failure) | ("returned", End::Nack));
        if let Some(retry) = retry.filter(|retry| counts(retry.kind)) {
            kept.waits += 1;
            let wait = retry.min * if retry.doubles { 1 << (kept.waits - 1) } else { u64::from(kept.waits) };
            kept.state = State::Retrying(now + wait.min(retry.max.unwrap_or(u64::MAX)));
        }
    }

    pub fn purge(&mut self) -> u64 {
        let mut gone = self.in_order(|kept| kept.state != State::Out);
        gone.sort_by_key(|kept| (kept.place.0, kept.joined));
        gone.iter().for_each(|kept| self.remove(kept.draft.id, None));
        self.forget_empty_tenants();
        gone.len() as u64
    }

    pub fn restart(&mut self, was_clean: bool) {
        (self.credit, self.duplicates) = (0, 0);
        self.kept.retain(|kept| self.options.outlives_restart(&kept.draft));
        self.kept.append(&mut self.backups);
        for kept in self.kept.iter_mut().filter(|kept| kept.has_joined()) {
            if kept.state == State::Out || !was_clean {
                kept.redelivered = Some(true);
            } else if (kept.reached || self.options.may_sort()) && kept.redelivered == Some(false) {
                kept.redelivered = None;
            }
            if kept.state == State::Out {
                kept.state = State::Ready;
            }
            kept.reached = false;
        }
        self.restart_steering();
        self.run();
    }

    /// For when messages may have gone out that the model has not heard of.
    pub fn forget_flags(&mut self) {
        self.kept.iter_mut().for_each(|kept| kept.reached = true);
    }

    /// The next time at which anything could happen by itself.
    pub fn next_deadline(&self) -> Option<u64> {
        let waits = self.kept.iter().filter_map(|kept| match kept.state {
            State::Delayed(time) | State::Retrying(time) => Some(time),
            _ => None,
        });
        waits
            .chain(self.kept.iter().filter_map(|kept| kept.expires))
            .chain(self.next_token())
            .filter(|time| *time > self.now)
            .min()
    }

    /// Does all that time, the limits and the consumers call for.
    pub fn run(&mut self) {
        let now = self.now;
        self.cache.retain(|(until, _)| *until > now);
        self.end_retries();
        loop {
            while self.options.overflow == Overflow::DropHead && self.options.is_limited() {
                self.sort();
                if !self.is_over(0, 0) {
                    break;
                }
                let firsts =
                    [self.parked(), self.in_line()].into_iter().filter_map(|all| all.first().cloned());
                self.remove(firsts.min_by_key(|kept| kept.place).unwrap().draft.id, Some("maxlen"));
                self.forget_empty_tenants();
            }
            while let Some(id) = self.next().filter(|_| self.credit > 0 && self.may_deliver()) {
                self.deliver(id);
            }
            let is_due = |kept: &Kept| matches!(kept.state, State::Delayed(time) if time <= now);
            let due = self.in_order(is_due).into_iter().min_by_key(|kept| match kept.state {
                State::Delayed(time) => time,
                _ => unreachable!(),
            });
            let Some(Kept { draft, .. }) = due else { return };
            if !self.has_room(1, draft.bytes) && !self.ready().is_empty() {
                return;
            }
            self.kept.retain(|kept| kept.draft.id != draft.id);
            self.join(draft);
        }
    }

    pub fn end_retries(&mut self) {
        for kept in &mut self.kept {
            if matches!(kept.state, State::Retrying(time) if time <= self.now) {
                kept.state = State::Ready;
            }
        }
    }

    /// The message that is next to go. Only it can expire, the oldest in line, and the first of those that were
    /// passed over.
    fn next(&mut self) -> Option<u64> {
        loop {
            if let Some(late) = self.parked().first().filter(|kept| kept.is_expired(self.now)) {
                self.remove(late.draft.id, Some("expired"));
                continue;
            }
            self.sort();
            if self.parked().first().is_some_and(|kept| kept.is_expired(self.now)) {
                continue;
            }
            let first = self.in_turn()?;
            if let Some(late) =
                [&self.in_line()[0], &first].into_iter().find(|kept| kept.is_expired(self.now))
            {
                self.remove(late.draft.id, Some("expired"));
                self.forget_empty_tenants();
            } else if self.is_behind_key(&first) {
                self.pass_turn(first.draft.id);
                self.find(first.draft.id).reached = true;
            } else {
                return Some(first.draft.id);
            }
        }
    }

    /// The ready messages that were passed over for their keys.
    pub fn parked(&self) -> Vec<Kept> {
        let mut parked =
            self.in_order(|kept| kept.state == State::Ready && kept.reached && self.is_behind_key(kept));
        parked.sort_by_key(|kept| (kept.place.0, kept.joined));
        parked
    }

    /// The other ready messages.
    pub fn in_line(&self) -> Vec<Kept> {
        self.in_order(|kept| kept.state == State::Ready && !(kept.reached && self.is_behind_key(kept)))
    }

    /// A message that finds nothing in its way goes to a consumer before its time or a limit can count.
    fn join(&mut self, draft: Draft) {
        let (priority, places) = (draft.priority.unwrap_or(0), self.make_way(&draft));
        let own_rank = match self.options.max_priority {
            _ if self.options.quorum => u8::from(priority <= 4),
            max => max.unwrap_or(0).saturating_sub(priority),
        };
        let rank = self.of_key(&draft).map(|other| other.place.0).fold(own_rank, u8::max);
        let is_clear = self.in_line().is_empty();
        let is_free = self.of_key(&draft).count() < self.options.concurrency;
        self.add(draft, State::Ready, rank);
        self.steering.last_joins.extend(draft.key.map(|key| (key, self.joins)));
        if let Some(place) = places.into_iter().find(|place| place.0 == rank) {
            self.find(draft.id).place = place;
        }
        self.find(draft.id).expires =
            draft.ttl.into_iter().chain(self.options.ttl).min().map(|ttl| self.now + ttl);
        if is_clear && is_free && self.credit > 0 && self.may_deliver() {
            self.deliver(draft.id);
        } else if self.sorts() {
            self.sort_one(draft.id);
        }
    }

    fn add(&mut self, draft: Draft, state: State, rank: u8) {
        self.joins += 1;
        let (place, redelivered) = ((rank, self.joins), Some(false));
        self.kept.push(Kept {
            draft,
            state,
            place,
            joined: self.joins,
            tenant: None,
            is_listed: false,
            expires: None,
            reached: false,
            redelivered,
            returns: 0,
            waits: 0,
        });
    }

    fn deliver(&mut self, id: u64) {
        self.credit -= 1;
        let kept = self.hand_out(id);
        self.delivered.push(kept);
    }

    fn hand_out(&mut self, id: u64) -> Kept {
        self.spend_token();
        self.pass_turn(id);
        let kept = self.find(id);
        (kept.state, kept.reached, kept.is_listed) = (State::Out, true, false);
        kept.clone()
    }

    /// Takes out each slice in turn, but for what has moved on by then. Returns what it took.
    pub fn extract(&mut self, slices: &[&[Kept]], holds_keys: bool) -> Vec<u64> {
        let mut taken = Vec::new();
        for slice in slices {
            for old in *slice {
                let Some(kept) =
                    self.kept.iter().find(|it| it.joined == old.joined && it.state != State::Out)
                else {
                    continue;
                };
                self.leaving.extend(holds_keys.then(|| kept.clone()));
                self.discard(old.draft.id);
                taken.push(old.draft.id);
            }
            self.run();
            self.commit();
        }
        taken
    }

    /// Ends a message with no dead letter, and no trace of its deduplication key.
    pub fn discard(&mut self, id: u64) {
        let name = self.find(id).draft.name;
        self.backups.retain(|backup| backup.draft.name != name);
        self.kept.retain(|kept| kept.draft.id != id);
    }

    fn remove(&mut self, id: u64, reason: Option<&str>) {
        let now = self.now;
        let kept = self.find(id);
        let (name, is_alive) = (kept.draft.name, kept.state == State::Out || !kept.is_expired(now));
        self.discard(id);
        self.dead.extend(reason.filter(|_| self.options.dead_letters).map(|reason| (id, reason.into())));
        if let Some((name, (ttl, size))) =
            name.filter(|_| reason.is_none() && is_alive).zip(self.options.cache)
        {
            self.cache.push((self.now + ttl, name));
            self.cache.drain(..self.cache.len().saturating_sub(size));
        }
    }

    pub fn find(&mut self, id: u64) -> &mut Kept {
        self.kept.iter_mut().find(|kept| kept.draft.id == id).unwrap()
    }

    fn of_key(&self, draft: &Draft) -> impl Iterator<Item = &Kept> {
        (self.kept.iter().chain(&self.leaving))
            .filter(|other| draft.key.is_some() && other.draft.key == draft.key && other.has_joined())
    }

    /// Whether as many of its key as may be out joined earlier, whatever their priority, and have not left.
    pub fn is_behind_key(&self, kept: &Kept) -> bool {
        self.of_key(&kept.draft).filter(|other| other.joined < kept.joined).count()
            >= self.options.concurrency
    }

    pub fn in_order(&self, wanted: impl Fn(&Kept) -> bool) -> Vec<Kept> {
        let mut found: Vec<Kept> = self.kept.iter().filter(|kept| wanted(kept)).cloned().collect();
        found.sort_by_key(|kept| kept.place);
        found
    }

    pub fn ready(&self) -> Vec<Kept> {
        self.in_order(|kept| kept.state == State::Ready)
    }

    fn is_over(&self, more: u64, more_bytes: u64) -> bool {
        let sizes =
            || self.kept.iter().filter(|kept| kept.state == State::Ready).map(|kept| kept.draft.bytes);
        self.options.max_length.is_some_and(|max| sizes().count() as u64 + more > max)
            || self.options.max_bytes.is_some_and(|max| sizes().sum::<u64>() + more_bytes > max)
    }

    pub fn has_room(&self, count: u64, bytes: u64) -> bool {
        self.options.overflow == Overflow::DropHead
            || !self.is_over(count + self.promised.0, bytes + self.promised.1)
    }
}
