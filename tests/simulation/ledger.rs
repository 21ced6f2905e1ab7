//! The oracle: what the broker has promised of each copy of a message, and what would excuse its going.
//!
//! A message has a copy for each queue that it is sent to, and a copy keeps its name as a dead letter. It
//! learns only from the bytes that pass between the clients and the broker.

use std::collections::BTreeMap;

use leveret::internals::{ContentHeader, table};

use crate::plan::{DEAD, Note, Plan};

/// How often each kind of event came about.
pub type Seen = BTreeMap<&'static str, u64>;

pub const MUST_BE_SEEN: [&str; 15] = [
    "confirm",
    "nack",
    "commit",
    "commit refused",
    "rollback",
    "purge",
    "delete",
    "blocked",
    "recovered",
    "rejected",
    "expired",
    "maxlen",
    "delivery_limit",
    "paged in",
    "disk alarm",
];

/// A message's id and the queue that it was sent to.
pub type Name = (usize, usize);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Promise {
    /// It must never be delivered.
    Refused,
    #[default]
    None,
    /// It must be accounted for, unless the broker stops.
    WhileRunning,
    ForGood,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Place {
    #[default]
    Broker,
    /// With the channel of this id, which has not given it back. An ack may be on its way.
    Held(usize),
    /// Acked, and the broker has answered something since.
    Acked,
    /// The same, and on disk.
    AckedForGood,
}

#[derive(Debug, Default)]
struct Copy {
    promise: Promise,
    place: Place,
    /// Whether an ack or a purge may have taken it since it was last seen.
    may_be_taken: bool,
    /// Whether a delete, or a rule of a queue with no dead-letter exchange, may drop it at any time.
    may_be_dropped: bool,
    was_rejected: bool,
    /// The transaction that acks it, if it has not been seen since.
    acked_in: Option<usize>,
}

#[derive(Debug)]
struct Sent {
    note: Note,
    at_ms: u64,
    run: u32,
    tx: Option<usize>,
}

#[derive(Debug, Default)]
struct Tx {
    publishes: Vec<usize>,
    acks: Vec<Name>,
    is_sent: bool,
    /// The run in which one of its acks was shown not to have taken effect.
    undone_in: Option<u32>,
    /// The last run in which some of it was shown to have.
    done_in: Option<u32>,
}

pub struct Ledger {
    pub plan: Plan,
    pub now_ms: u64,
    /// Whether the disk has been full or faulty in this run.
    pub has_bad_disk: bool,
    pub seen: Seen,
    pub is_loud: bool,
    /// How often the broker has been started again.
    run: u32,
    sent: Vec<Sent>,
    copies: BTreeMap<Name, Copy>,
    txs: Vec<Tx>,
    /// For each queue, the deletes after which it has yet to be declared and bound again.
    doubts: Vec<u32>,
}

impl Ledger {
    pub fn new(plan: Plan, is_loud: bool) -> Ledger {
        let doubts = vec![0; plan.queues.len()];
        let (seen, sent, copies, txs) = Default::default();
        Ledger { plan, now_ms: 0, has_bad_disk: false, seen, is_loud, run: 0, sent, copies, txs, doubts }
    }

    pub fn say(&self, text: std::fmt::Arguments<'_>) {
        if self.is_loud {
            println!("{:6} ms  {text}", self.now_ms);
        }
    }

    pub fn count(&mut self, what: &'static str) {
        *self.seen.entry(what).or_default() += 1;
    }

    fn copy(&mut self, name: Name) -> &mut Copy {
        self.copies.get_mut(&name).unwrap_or_else(|| panic!("{name:?} was never sent"))
    }

    fn names(&self, id: usize) -> Vec<Name> {
        self.sent[id].note.queues.iter().map(|queue| (id, *queue)).collect()
    }

    fn of_queue(&mut self, queue: usize) -> impl Iterator<Item = &mut Copy> {
        self.copies.iter_mut().filter(move |(name, _)| name.1 == queue).map(|(_, copy)| copy)
    }

    fn can_last(&self, (id, queue): Name) -> bool {
        let plan = &self.plan.queues[queue];
        // A classic dead-letter queue goes by the delivery mode, wherever the message came from.
        let ignores_mode = plan.is_quorum && (!plan.dead_letters || self.plan.queues[DEAD].is_quorum);
        plan.durable && (self.sent[id].note.persistent || ignores_mode)
    }

    pub fn next_id(&self) -> usize {
        self.sent.len()
    }

    pub fn publish(&mut self, note: Note, tx: Option<usize>) {
        for &queue in &note.queues {
            let plan = &self.plan.queues[queue];
            let may_run_out = plan.lifetime_ms(&note).is_some() || plan.delivery_limit.is_some();
            let may_be_dropped = self.doubts[queue] > 0 || (may_run_out && !plan.dead_letters);
            let limit = plan.max_length.filter(|_| plan.overflow == "drop-head" && !plan.dead_letters);
            self.copies.insert((note.id, queue), Copy { may_be_dropped, ..Copy::default() });
            let may_wait =
                |copy: &&mut Copy| copy.place != Place::AckedForGood && copy.promise != Promise::Refused;
            if limit.is_some_and(|limit| self.of_queue(queue).filter(may_wait).count() > limit as usize) {
                self.of_queue(queue).for_each(|copy| copy.may_be_dropped = true);
            }
        }
        tx.inspect(|tx| self.txs[*tx].publishes.push(note.id));
        self.sent.push(Sent { note, at_ms: self.now_ms, run: self.run, tx });
    }

    fn promise(&mut self, name: Name, is_stored: bool) {
        let promise = match (is_stored && self.can_last(name), self.sent[name.0].run == self.run) {
            (true, _) => Promise::ForGood,
            (false, true) => Promise::WhileRunning,
            (false, false) => Promise::None,
        };
        let copy = self.copy(name);
        assert!(copy.promise != Promise::Refused, "{name:?} was refused, and is there");
        copy.promise = copy.promise.max(promise);
    }

    fn refuse(&mut self, name: Name) {
        let copy = self.copy(name);
        assert!(copy.promise <= Promise::None, "{name:?} was delivered, and is refused");
        copy.promise = Promise::Refused;
    }

    pub fn confirm(&mut self, id: usize, is_ack: bool) {
        self.count(if is_ack { "confirm" } else { "nack" });
        if is_ack {
            return self.names(id).into_iter().for_each(|name| self.promise(name, true));
        }
        // A nack for a bad disk leaves it open whether the message was taken.
        if self.has_bad_disk || self.plan.has_deletes {
            return;
        }
        let queues = self.sent[id].note.queues.clone();
        let plans = || queues.iter().map(|queue| &self.plan.queues[*queue]);
        let can_refuse = plans().any(|plan| plan.max_length.is_some() && plan.overflow != "drop-head");
        assert!(can_refuse, "message {id} is nacked for no reason");
        if queues.len() == 1 && plans().all(|plan| plan.overflow == "reject-publish") {
            self.refuse((id, queues[0]));
        }
    }

    /// Checks a delivery from `queue`, which the channel with the id `holder` now has.
    pub fn deliver(
        &mut self,
        queue: usize,
        header: &ContentHeader<'_>,
        body: &[u8],
        holder: Option<usize>,
    ) -> Name {
        let id = u64::from_be_bytes(*body.first_chunk().unwrap()) as usize;
        let (length, rest) = header.properties[2..].split_first_chunk().unwrap();
        let text = |name: &str| {
            let value = table::get(&rest[..u32::from_be_bytes(*length) as usize], name);
            value.unwrap_or_else(|| panic!("dead letter {id} lacks {name}")).as_str().unwrap().to_owned()
        };
        let home = if queue == DEAD { text("x-first-death-queue")[1..].parse().unwrap() } else { queue };
        let (name, run) = ((id, home), self.run);
        self.say(format_args!("    it is {name:?}, from queue {queue}"));
        let Sent { note, at_ms, run: sent_in, tx } = &self.sent[id];
        let (is_recovered, tx) = (*sent_in < run, *tx);
        assert!(body == note.body(), "the body of {name:?} has changed");
        assert!(
            self.now_ms >= at_ms + u64::from(note.delay_ms.unwrap_or(0)),
            "{name:?} comes before its time"
        );
        // A quorum queue and a delaying exchange keep a message whatever its delivery mode.
        let may_outlive = note.persistent
            || note.delay_ms.is_some()
            || self.plan.queues[home].is_quorum
            || self.plan.queues[queue].is_quorum;
        assert!(may_outlive || !is_recovered, "{name:?} is transient, and has outlived a restart");
        if queue == DEAD {
            self.check_death(name, &text("x-first-death-reason"));
        }
        if is_recovered {
            self.count("recovered");
        }
        self.promise(name, is_recovered);
        let copy = self.copy(name);
        assert_eq!(copy.place, Place::Broker, "{name:?} is delivered twice");
        (copy.place, copy.may_be_taken) = (holder.map_or(Place::Broker, Place::Held), false);
        if let Some(tx) = copy.acked_in.take() {
            self.txs[tx].undone_in.get_or_insert(run);
            self.check_whole(tx);
        }
        tx.inspect(|tx| self.take_effect(*tx, is_recovered));
        name
    }

    fn check_death(&mut self, name: Name, reason: &str) {
        let (plan, sent) = (&self.plan.queues[name.1], &self.sent[name.0]);
        let is_old =
            |ttl_ms: u32| self.now_ms >= sent.at_ms + u64::from(ttl_ms + sent.note.delay_ms.unwrap_or(0));
        let (reason, has_cause) = match reason {
            "rejected" => ("rejected", self.copies[&name].was_rejected),
            "expired" => ("expired", plan.lifetime_ms(&sent.note).is_some_and(is_old)),
            "maxlen" => ("maxlen", plan.max_length.is_some() && plan.overflow != "reject-publish"),
            "delivery_limit" => ("delivery_limit", plan.delivery_limit.is_some()),
            other => panic!("{name:?} died of {other}"),
        };
        assert!(has_cause && plan.dead_letters, "{name:?} is {reason} without cause");
        self.count(reason);
    }

    /// An ack has reached the broker, or the delivery needs none.
    pub fn ack(&mut self, name: Name) {
        self.copy(name).may_be_taken = true;
    }

    /// The broker has answered something that followed the ack.
    pub fn ack_taken(&mut self, name: Name) {
        let copy = self.copy(name);
        copy.place = if copy.place == Place::AckedForGood { copy.place } else { Place::Acked };
    }

    pub fn give_back(&mut self, name: Name, is_rejected: bool) {
        let is_dropped = is_rejected && !self.plan.queues[name.1].dead_letters;
        let copy = self.copy(name);
        copy.place = Place::Broker;
        copy.was_rejected |= is_rejected;
        copy.may_be_dropped |= is_dropped;
    }

    /// The channel has ended, or is about to.
    pub fn release(&mut self, holder: usize) {
        let held = self.copies.values_mut().filter(|copy| copy.place == Place::Held(holder));
        held.for_each(|copy| copy.place = Place::Broker);
    }

    pub fn begin(&mut self) -> usize {
        self.txs.push(Tx::default());
        self.txs.len() - 1
    }

    /// The commit is on its way.
    pub fn commit(&mut self, tx: usize, acks: Vec<Name>) {
        for name in &acks {
            let copy = self.copy(*name);
            (copy.place, copy.acked_in) = (Place::Broker, Some(tx));
        }
        (self.txs[tx].acks, self.txs[tx].is_sent) = (acks, true);
    }

    /// Some of a transaction has taken effect, so all of it must have.
    pub fn take_effect(&mut self, tx: usize, is_stored: bool) {
        assert!(self.txs[tx].is_sent, "a message of transaction {tx} is out with no commit");
        self.txs[tx].done_in = Some(self.run);
        self.check_whole(tx);
        for id in self.txs[tx].publishes.clone() {
            self.names(id).into_iter().for_each(|name| self.promise(name, is_stored));
        }
        for name in self.txs[tx].acks.clone() {
            let copy = self.copy(name);
            copy.may_be_taken = true;
            copy.place = if is_stored { Place::AckedForGood } else { copy.place };
        }
    }

    fn check_whole(&self, tx: usize) {
        let found @ Tx { undone_in, done_in, .. } = &self.txs[tx];
        assert!(undone_in.is_none() || done_in < undone_in, "only part of transaction {tx} holds: {found:?}");
    }

    /// The broker has refused the commit, so none of it may take effect.
    pub fn abort(&mut self, tx: usize) {
        assert!(self.txs[tx].done_in.is_none(), "transaction {tx} is refused, and has taken effect");
        self.txs[tx].is_sent = false;
        self.txs[tx].acks.clone().into_iter().for_each(|name| self.copy(name).acked_in = None);
    }

    /// A purge has been answered, or never will be. What a channel has held all along is safe, but the
    /// ledger knows that only for the channel that asked.
    pub fn purged(&mut self, queue: usize, safe: &[Name]) {
        let taken = self.copies.iter_mut().filter(|(name, _)| name.1 == queue && !safe.contains(name));
        taken.for_each(|(_, copy)| copy.may_be_taken = true);
    }

    pub fn delete(&mut self, queue: usize) {
        self.doubts[queue] += 1;
        self.of_queue(queue).for_each(|copy| copy.may_be_dropped = true);
    }

    pub fn declared_again(&mut self, queue: usize) {
        self.doubts[queue] -= 1;
    }

    /// The broker has stopped. Every queue is declared before anything else happens.
    pub fn restart(&mut self, was_clean: bool) {
        self.run += 1;
        self.doubts.fill(0);
        for copy in self.copies.values_mut() {
            copy.promise = if copy.promise == Promise::WhileRunning { Promise::None } else { copy.promise };
            copy.place = match copy.place {
                Place::AckedForGood => Place::AckedForGood,
                Place::Acked if was_clean => Place::AckedForGood,
                _ => Place::Broker,
            };
        }
    }

    /// Every queue has been emptied and acked.
    pub fn close(&mut self) {
        let is_owed =
            |copy: &Copy| copy.promise > Promise::None && !copy.may_be_taken && !copy.may_be_dropped;
        // A transaction's ack excuses a copy only if the rest of the transaction holds too.
        while let Some((name, copy)) = self.copies.iter().find(|(_, copy)| is_owed(copy)) {
            let tx =
                copy.acked_in.unwrap_or_else(|| panic!("{name:?} is lost: {copy:?} {:?}", self.sent[name.0]));
            self.take_effect(tx, true);
        }
    }
}
