//! One run: random steps against the real queue and the model, which are compared after each.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use leveret::internals::engine::{
    Acker, Arrival, Cause, ConsumerSpec, End as Cancelled, Entry, Flag, Group, Manual, Outcome, Subscription,
    Transaction, block_on,
};
use leveret::internals::store::{FakeDisk, Receipt};
use leveret::{ErrorKind, Message};

use crate::model::{End, Kept, Model, State};
use crate::options::{Draft, Mix, Options, Overflow, id_of, span};
use crate::rig::Rig;

const START_MS: u64 = 1_000_000;
/// Small, so that segments are rolled and compacted within a run.
const DISK_BYTES: u64 = 16 << 20;
const MAX_KEPT: usize = 40;
const ARRIVAL: Arrival =
    Arrival { may_wait: true, is_unrouted: false, is_forwarded: false, is_reserved: false };

pub struct Run {
    pub random: Rng,
    pub options: Options,
    pub model: Model,
    /// What was done so far, in words.
    pub story: Vec<String>,
    disk: FakeDisk,
    pub is_disk_full: bool,
    clock: Arc<Manual>,
    /// `None` only in the middle of a restart.
    rig: Option<Rig>,
    /// In the order in which the queue lists them.
    consumers: Vec<Consumer>,
    held: Vec<Held>,
    /// Deliveries that a timeout has taken back.
    late: Vec<Held>,
    ids: u64,
}

struct Consumer {
    id: u64,
    prefetch: usize,
    subscription: Subscription,
}

struct Held {
    /// `None` if it was fetched.
    consumer: Option<u64>,
    deadline: Option<u64>,
    acker: Acker,
    entry: Entry,
}

fn outcome(end: End) -> Outcome {
    match end {
        End::Ack => Outcome::Ack,
        End::Reject => Outcome::Reject,
        End::Nack => Outcome::Requeue(Cause::Nack),
        End::Failure => Outcome::Requeue(Cause::Failure),
        End::Spared => Outcome::Requeue(Cause::Stop),
        End::Unseen => Outcome::Requeue(Cause::Unseen),
    }
}

pub fn check(entry: &Entry, kept: &Kept) {
    assert_eq!(id_of(&entry.message), kept.draft.id);
    assert!(entry.message.body() == kept.draft.body(), "the body of {kept:?} has changed");
    let redelivered = entry.is(Flag::Redelivered);
    assert_eq!(redelivered, kept.redelivered.unwrap_or(redelivered), "the flag of {kept:?}");
}

fn check_delivery(entry: &Entry, kept: &Kept) {
    check(entry, kept);
    let count = entry.message.header("x-delivery-count").and_then(|count| count.as_i64());
    assert_eq!(count.unwrap_or(0) as u64, kept.returns, "the count of {kept:?}");
}

impl Run {
    pub fn new(seed: u64, mix: Mix, has_fast_paths: bool) -> Run {
        let mut random = Rng::with_seed(seed);
        let options = Options { has_fast_paths, ..Options::random(&mut random) };
        // Few mixes leave a queue plain by chance, and only a plain one has fast paths.
        let options = if seed % 4 == 3 { options.made_plain() } else { options };
        let options = if mix == Mix::Steered { options.steered(&mut random) } else { options };
        let (disk, clock) = (FakeDisk::new(seed, DISK_BYTES), Arc::new(Manual::starting_at(START_MS * 1000)));
        let rig = Some(Rig::open(&disk, &clock, &options, false));
        let model = Model::new(options.clone(), START_MS);
        let (story, consumers, held, late) = Default::default();
        Run {
            random,
            options,
            model,
            story,
            disk,
            is_disk_full: false,
            clock,
            rig,
            consumers,
            held,
            late,
            ids: 0,
        }
    }

    pub fn step(&mut self) {
        match self.random.u32(..if self.options.mix == Mix::Steered { 220 } else { 200 }) {
            0..75 if self.model.kept.len() < MAX_KEPT => self.publish(),
            0..120 => self.settle(),
            120..142 => self.get(),
            142..164 => self.pass_time(),
            164..171 => self.transact(),
            171..174 => self.commit_slowly(),
            174..180 => self.subscribe(),
            180..184 => self.leave(),
            184..190 => self.peek(),
            190 => self.purge(),
            191..194 => self.restart(),
            194 => self.fill_disk(),
            195..200 => self.press(),
            200..204 => self.pause(),
            204..208 => self.change_policy(),
            208..214 => self.find(),
            _ => self.remove(),
        }
        self.compare();
    }

    pub fn rig(&self) -> &Rig {
        self.rig.as_ref().unwrap()
    }

    /// The consumer that has the message `id`.
    pub fn holder_of(&self, id: u64) -> Option<u64> {
        self.held.iter().find(|held| id_of(&held.entry.message) == id)?.consumer
    }

    pub fn tell(&mut self, what: String) {
        self.story.push(format!("{}: {what}", self.model.now));
    }

    fn draft(&mut self) -> Draft {
        self.ids += 1;
        self.options.draft(self.ids, self.model.now, &mut self.random)
    }

    fn publish(&mut self) {
        let draft = self.draft();
        self.tell(format!("publish {draft:?}"));
        let mut receipt = Receipt::default();
        self.rig().queue.publish_confirmed(0, draft.message(), ARRIVAL, &receipt);
        let duplicates = self.model.duplicates;
        let is_taken = self.model.publish(draft, false);
        // Most confirms are not waited for, so that frames hold the records of several steps.
        let waits = !is_taken || self.random.u8(..8) == 0;
        if let Some(verdict) = if waits { Some(block_on(receipt.verdict())) } else { receipt.try_take() } {
            assert_eq!(verdict.refused.is_empty(), is_taken);
            assert_eq!(verdict.duplicates.len() as u64, self.model.duplicates - duplicates);
            assert!(!verdict.failed || self.is_disk_full);
        }
    }

    fn get(&mut self) {
        self.tell("get".into());
        let (got, expected) = (block_on(self.rig().queue.get(false)).unwrap(), self.model.get());
        assert_eq!(got.is_some(), expected.is_some(), "expected {expected:?}");
        if let Some(((entry, acker), kept)) = got.map(|got| got.open()).zip(expected) {
            check_delivery(&entry, &kept);
            self.held.push(Held { consumer: None, deadline: None, acker, entry });
        }
    }

    /// Some deliveries of one consumer, and how they are to end.
    fn choose_held(&mut self) -> Option<(Acker, Vec<Entry>, End)> {
        let Held { consumer, acker, entry, .. } = self.held.remove(self.random.choice(0..self.held.len())?);
        let takes_more = self.random.u8(..4) == 0;
        let more = self.held.extract_if(.., |held| takes_more && held.consumer == consumer);
        let entries: Vec<Entry> = [entry].into_iter().chain(more.map(|held| held.entry)).collect();
        let ends =
            [End::Ack, End::Ack, End::Ack, End::Reject, End::Nack, End::Nack, End::Failure, End::Unseen];
        let end = ends[self.random.usize(..ends.len())];
        self.tell(format!("{end:?} {:?}", ids(&entries)));
        Some((acker, entries, end))
    }

    fn settle_in_model(&mut self, ids: &[u64], end: End) {
        self.settle_uncommitted(ids, end, false);
        self.model.commit();
    }

    fn settle_uncommitted(&mut self, ids: &[u64], end: End, is_in_transaction: bool) {
        self.model.is_in_transaction = is_in_transaction;
        ids.iter().for_each(|id| self.model.settle(*id, end));
        let held = self.held.iter().filter(|held| held.consumer.is_some()).count();
        self.model.credit = self.consumers.iter().map(|consumer| consumer.prefetch).sum::<usize>() - held;
        self.model.run();
    }

    fn settle(&mut self) {
        if let Some(Held { acker, entry, .. }) = self.late.pop() {
            self.tell(format!("settle {} after its timeout", id_of(&entry.message)));
            let end = [End::Ack, End::Reject, End::Nack][self.random.usize(..3)];
            if self.random.bool() || !self.rig().takes_transactions() {
                return acker.settle([entry], outcome(end), None);
            }
            let (mut transaction, result) =
                (Transaction::new(&self.rig().engine.services, ARRIVAL), self.draft());
            transaction.settle(&acker, entry, outcome(end));
            transaction.publish(&self.rig().queue, result.message()).unwrap();
            return assert_eq!(
                block_on(transaction.commit()).unwrap_err().kind(),
                ErrorKind::ConsumerTimedOut
            );
        }
        let Some((acker, mut entries, end)) = self.choose_held() else { return self.get() };
        self.settle_in_model(&ids(&entries), end);
        match end {
            End::Ack if entries.len() == 1 => acker.ack(entries.remove(0)),
            _ => acker.settle(entries, outcome(end), None),
        }
    }

    fn transact(&mut self) {
        if !self.rig().takes_transactions() {
            return;
        }
        // A key is freed by the commit, which does not wait for a page that the settlement asked for.
        let may_settle = !(self.options.paged && self.options.keys.is_some());
        let settlement = (may_settle && self.random.bool()).then(|| self.choose_held()).flatten();
        // A later part does not wait for a page that an earlier one asked for, and so might overtake it.
        let options = &self.options;
        let may_overtake =
            options.is_limited() || options.quorum || options.max_priority.is_some() || options.may_sort();
        let count = match options.paged {
            true if settlement.is_some() => 0,
            true if may_overtake => 1,
            _ => self.random.u64(..5),
        };
        let drafts: Vec<Draft> = (0..count).map(|_| self.draft()).collect();
        let commits = self.random.u8(..5) != 0;
        self.tell(format!("... in a transaction (commits: {commits}) with {drafts:?}"));

        let mut transaction = Transaction::new(&self.rig().engine.services, ARRIVAL);
        drafts.iter().for_each(|draft| transaction.publish(&self.rig().queue, draft.message()).unwrap());
        let (settled, end) = settlement.map_or((Vec::new(), End::Ack), |(acker, entries, end)| {
            let settled = ids(&entries);
            entries.into_iter().for_each(|entry| transaction.settle(&acker, entry, outcome(end)));
            (settled, end)
        });
        if !commits {
            return self.settle_in_model(&settled, End::Failure);
        }
        let room = (count, drafts.iter().map(|draft| draft.bytes).sum());
        let failure = block_on(transaction.commit()).err().map(|error| error.kind());
        if count > 0 && !self.model.has_room(room.0, room.1) {
            assert_eq!(failure, Some(ErrorKind::QueueFull));
            return self.settle_in_model(&settled, End::Spared);
        }
        assert_eq!(failure.filter(|kind| !(self.is_disk_full && *kind == ErrorKind::Io)), None);
        self.model.promised = if self.options.overflow == Overflow::DropHead { (0, 0) } else { room };
        self.settle_uncommitted(&settled, end, true);
        drafts.into_iter().for_each(|draft| assert!(self.model.publish(draft, true)));
        self.model.promised = (0, 0);
        self.model.run();
        self.model.commit();
    }

    /// Others publish and fetch between a transaction's settlement and its commit record.
    fn commit_slowly(&mut self) {
        let Some((acker, entries, _)) = self.choose_held() else { return };
        let end = if self.random.bool() { End::Ack } else { End::Reject };
        self.tell(format!("... but {end:?}, in a transaction that stays open"));
        let group = Group::new(&self.rig().engine.services, None);
        self.settle_uncommitted(&ids(&entries), end, true);
        acker.settle(entries, outcome(end), Some(group.participant()));
        self.compare();
        for _ in 0..self.random.u8(..4) {
            if self.random.bool() {
                self.get()
            } else {
                self.publish()
            }
            self.compare();
        }
        self.tell("commit it".into());
        drop(group);
        self.model.commit();
    }

    /// Does all of a transaction but its commit record, and returns the group if it has not failed yet.
    /// The model hears only of the confirmed duplicates of its messages, which must outlive it.
    fn tear_transaction(&mut self) -> Option<impl Sized + use<>> {
        let group = Group::new(&self.rig().engine.services, None);
        let mut unfinished = Some(group.participant());
        let mut held_keys = Vec::new();
        if let Some((acker, entries, end)) = self.choose_held() {
            if matches!(end, End::Ack | End::Reject) {
                let keys = entries.iter().filter_map(|entry| entry.message.header("key"));
                held_keys.extend(keys.filter(|_| self.options.concurrency == 1));
            }
            acker.settle(entries, outcome(end), Some(group.participant()));
        }
        let drafts: Vec<Draft> = (0..self.random.u8(1..5)).map(|_| self.draft()).collect();
        self.tell(format!("... in a transaction that is cut short, with {drafts:?}"));
        let messages: Vec<Message> = drafts.iter().map(Draft::message).collect();
        self.rig().queue.publish_in(group.participant(), messages, ARRIVAL, None);
        drop((group, unfinished.take_if(|_| self.random.bool())));

        let first = drafts[0];
        let stays = !self.options.is_limited() && self.options.ttl.or(first.ttl).is_none();
        if stays && first.name.is_some_and(|name| !self.model.knows(name)) {
            let (retry, receipt) = (Draft { name: first.name, ..self.draft() }, Receipt::default());
            self.tell(format!("publish its duplicate {retry:?}"));
            self.rig().queue.publish([(0, retry.message())].into_iter(), ARRIVAL, Some(&receipt));
            let verdict = block_on(receipt.verdict());
            assert_eq!((verdict.failed, verdict.duplicates), (false, vec![0]));
            self.model.back_up(retry);
        }
        for entry in self.take_deliveries().concat() {
            let key = entry.message.header("key");
            assert!(key.is_none_or(|key| !held_keys.contains(&key)), "a key was freed without a commit");
        }
        unfinished
    }

    fn subscribe(&mut self) {
        // Whether a limit drops a message that a consumer has room for depends on how soon its page comes.
        if self.consumers.len() == 3 || self.options.paged && self.options.is_limited() {
            return;
        }
        self.ids += 1;
        let (id, prefetch) = (self.ids, self.random.usize(1..5));
        self.tell(format!("subscribe {id} with a prefetch of {prefetch}"));
        let spec =
            ConsumerSpec { tag: id.to_string().into(), prefetch: prefetch as u32, ..Default::default() };
        let subscription = block_on(self.rig().queue.subscribe(spec)).unwrap();
        self.consumers.push(Consumer { id, prefetch, subscription });
        let listed = self.rig().stats().consumers;
        self.consumers.sort_by_key(|own| {
            listed.iter().position(|it| Arc::ptr_eq(&it.subscriber, own.subscription.subscriber()))
        });
        self.settle_in_model(&[], End::Ack);
    }

    fn leave(&mut self) {
        let Some(at) = self.random.choice(0..self.consumers.len()) else { return };
        let Consumer { id, subscription, .. } = self.consumers.remove(at);
        self.tell(format!("lose consumer {id}"));
        let held: Vec<Entry> =
            self.held.extract_if(.., |it| it.consumer == Some(id)).map(|it| it.entry).collect();
        self.settle_in_model(&ids(&held), End::Failure);
        let departures = vec![subscription.acker().give_up(held), subscription.depart()];
        block_on(self.rig().queue.release(departures)).unwrap();
    }

    fn pass_time(&mut self) {
        let end = self.model.now + span(self.options.paged, &mut self.random).div_ceil(2);
        self.tell(format!("wait until {end}"));
        while self.model.now < end {
            let timeouts = self.held.iter().filter_map(|held| held.deadline);
            self.move_clock(timeouts.chain(self.model.next_deadline()).fold(end, u64::min));
            let now = self.model.now;
            let is_late = |id| self.held.iter().any(|it| it.consumer == Some(id) && it.deadline == Some(now));
            let cancelled: Vec<Consumer> = self.consumers.extract_if(.., |it| is_late(it.id)).collect();
            let mut taken_back = Vec::new();
            for Consumer { id, .. } in &cancelled {
                let mut held: Vec<Held> =
                    self.held.extract_if(.., |held| held.consumer == Some(*id)).collect();
                held.sort_by_key(|held| held.entry.seq);
                taken_back.extend(held.iter().map(|held| id_of(&held.entry.message)));
                self.late.extend(held);
            }
            self.settle_in_model(&taken_back, End::Failure);
            self.compare();
            for mut consumer in cancelled {
                assert!(matches!(consumer.subscription.try_next(), Err(Cancelled::TimedOut)));
            }
        }
    }

    fn move_clock(&mut self, to: u64) {
        self.clock.advance(Duration::from_millis(to - self.model.now));
        self.model.now = to;
    }

    fn peek(&mut self) {
        let (offset, limit) = (self.random.usize(..4).pow(2), self.random.usize(..MAX_KEPT));
        self.tell(format!("peek at {limit} from {offset}"));
        let page = block_on(self.rig().queue.peek(offset, limit)).unwrap();
        let expected: Vec<Kept> = self.model.ready().into_iter().skip(offset).take(limit).collect();
        assert_eq!(ids(&page), expected.iter().map(|kept| kept.draft.id).collect::<Vec<u64>>());
        page.iter().zip(&expected).for_each(|(entry, kept)| check(entry, kept));
    }

    fn purge(&mut self) {
        self.tell("purge".into());
        let expected = self.model.purge();
        match block_on(self.rig().queue.purge()) {
            Err(error) if self.is_disk_full => assert_eq!(error.kind(), ErrorKind::Io),
            count => assert_eq!(count.unwrap(), expected),
        }
    }

    fn press(&mut self) {
        let is_short = self.options.paged && self.random.u8(..5) != 0;
        self.tell(format!("memory is short: {is_short}"));
        self.rig.as_mut().unwrap().make_memory_short(is_short);
    }

    /// It stays full until the next stop, which is clean and so must write all that was held back.
    fn fill_disk(&mut self) {
        if self.options.paged {
            self.tell("fill the disk".into());
            self.is_disk_full = true;
            self.disk.leave_free(Some(0));
        }
    }

    pub fn restart(&mut self) {
        let is_clean = std::mem::take(&mut self.is_disk_full) || self.random.bool();
        self.disk.leave_free(None);
        let mut torn = None;
        // The model does not hear of the deliveries that use up the rate meanwhile, or of what is replaced.
        if !self.options.paged
            && self.options.rate.is_none()
            && self.options.values.is_none()
            && self.random.bool()
        {
            torn = self.tear_transaction();
            self.model.forget_flags();
        }
        self.tell(format!("restart (clean: {is_clean})"));
        let rig = self.rig.take().unwrap();
        if is_clean {
            rig.engine.close().unwrap();
        } else {
            block_on(rig.engine.services.sync()).unwrap();
            // What follows is housekeeping, which may be cut short anywhere.
            self.disk.go_down_after(0);
            drop(rig.engine.close());
            if self.random.bool() { self.disk.cut_power() } else { self.disk.restart() }
        }
        (self.consumers, self.held, self.late) = Default::default();
        drop((torn, rig));
        if !self.options.paged && self.random.bool() {
            let time = self.model.now + span(false, &mut self.random);
            self.move_clock(time);
        }
        let is_short = self.options.paged && !self.options.is_limited() && self.random.bool();
        self.rig = Some(Rig::open(&self.disk, &self.clock, &self.options, is_short));
        self.model.restart(is_clean);
        self.press();
    }

    pub fn compare(&mut self) {
        self.compare_deliveries();
        let (mut dead, mut expected) = (self.rig().take_dead(), std::mem::take(&mut self.model.dead));
        if self.options.paged {
            dead.sort_unstable();
            expected.sort_unstable();
        }
        assert_eq!(dead, expected, "dead letters");
        // A question makes the queue look at its clock, which would hide a timer that was never set.
        if self.random.bool() {
            self.compare_counts();
        }
    }

    /// By consumer. Past the memory limit, a ring takes the next message only once a large one has left it.
    fn take_deliveries(&mut self) -> Vec<Vec<Entry>> {
        let mut all = vec![Vec::new(); self.consumers.len()];
        loop {
            if self.options.paged {
                self.rig().wait_for_pages();
            }
            let before = all.concat().len();
            for (consumer, entries) in self.consumers.iter_mut().zip(&mut all) {
                entries.extend(std::iter::from_fn(|| consumer.subscription.try_next().unwrap()));
            }
            if all.concat().len() == before || self.rig().takes_transactions() {
                return all;
            }
        }
    }

    /// Which consumer gets which message is the queue's own choice.
    fn compare_deliveries(&mut self) {
        let expected = std::mem::take(&mut self.model.delivered);
        let deadline = self.options.timeout.map(|timeout| self.model.now + timeout);
        let (mut places, all) = (Vec::new(), self.take_deliveries());
        for (Consumer { id, prefetch, subscription }, entries) in self.consumers.iter().zip(all) {
            let start = places.len();
            for entry in entries {
                let got = id_of(&entry.message);
                let place = expected.iter().position(|kept| kept.draft.id == got);
                let place = place.unwrap_or_else(|| panic!("{got} was delivered; expected {expected:?}"));
                check_delivery(&entry, &expected[place]);
                places.push(place);
                self.held.push(Held {
                    consumer: Some(*id),
                    deadline,
                    acker: subscription.acker().clone(),
                    entry,
                });
            }
            assert!(places[start..].is_sorted(), "consumer {id} got {places:?} of {expected:?}");
            assert!(self.held.iter().filter(|held| held.consumer == Some(*id)).count() <= *prefetch);
        }
        places.sort_unstable();
        assert_eq!(places, Vec::from_iter(0..expected.len()), "deliveries of {expected:?}");
    }

    fn compare_counts(&self) {
        let (stats, ready) = (self.rig().stats(), self.model.ready());
        let unacked = self.model.kept.iter().filter(|kept| kept.state == State::Out).count();
        assert_eq!(
            [stats.ready.count, stats.unacked, stats.delayed].map(|count| count as usize),
            [ready.len(), unacked, self.model.kept.len() - ready.len() - unacked],
            "ready, unacked and delayed"
        );
        assert_eq!(stats.totals.duplicates, self.model.duplicates, "duplicates");
        assert_eq!(stats.totals.replaced, self.model.steering.replaced, "replaced");
        assert_eq!(
            (stats.oldest_ready_us.is_some(), stats.oldest_unacked_us.is_some()),
            (!ready.is_empty(), unacked > 0)
        );
        assert_eq!(stats.ready.body_bytes, ready.iter().map(|kept| kept.draft.bytes).sum::<u64>());
        // Messages that only the store has are counted once delivery has reached them.
        let behind_key = ready.iter().filter(|kept| self.model.is_behind_key(kept)).count() as u64;
        assert!(stats.behind_key == behind_key || self.options.paged && stats.behind_key < behind_key);
    }
}

fn ids(entries: &[Entry]) -> Vec<u64> {
    entries.iter().map(|entry| id_of(&entry.message)).collect()
}
