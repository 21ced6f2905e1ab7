//! The story of one seed: who moves next, what goes wrong, and the reckoning at the end.

use std::hash::{DefaultHasher, Hasher};
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use leveret::internals::engine::{Manual, block_on};
use leveret::internals::store::{FakeDisk, Health};

use crate::broker::Broker;
use crate::channel::Cx;
use crate::client::Client;
use crate::ledger::{Ledger, Seen};
use crate::plan::{Plan, one_in};

const CLIENTS: usize = 3;
/// Work that goes on for more rounds than this, with no client asking for it, never ends.
const MAX_ROUNDS: usize = 10_000;

pub struct World {
    random: Rng,
    disk: FakeDisk,
    clock: Arc<Manual>,
    ledger: Ledger,
    clients: Vec<Client>,
    broker: Option<Broker>,
    /// Whether the disk has failed in a way that only a restart ends.
    needs_restart: bool,
    digest: DefaultHasher,
}

pub struct Story {
    pub seen: Seen,
    /// Of all that the broker said.
    pub digest: u64,
}

impl World {
    pub fn run(seed: u64, is_loud: bool) -> Story {
        let mut random = Rng::with_seed(seed);
        let plan = Plan::new(&mut random);
        let mut world = World {
            random,
            disk: FakeDisk::new(seed, plan.volume_bytes),
            clock: Arc::new(Manual::starting_at(1_700_000_000_000_000)),
            ledger: Ledger::new(plan, is_loud),
            clients: Vec::new(),
            broker: None,
            needs_restart: false,
            digest: DefaultHasher::new(),
        };
        world.ledger.say(format_args!("{:#?}", world.ledger.plan));
        world.start();
        // Some stories have no faults, so that what lasts only while the broker runs is checked too.
        let (steps, has_faults) = (world.random.u32(50..600), !one_in(&mut world.random, 4));
        (0..steps).for_each(|_| world.step(has_faults));
        world.reckon();
        world.ledger.say(format_args!("digest {:016x}", world.digest.finish()));
        Story { seen: world.ledger.seen, digest: world.digest.finish() }
    }

    fn broker(&mut self) -> &mut Broker {
        self.broker.as_mut().unwrap()
    }

    fn step(&mut self, has_faults: bool) {
        if self.clients.iter().filter(|client| !client.wire.is_cut).count() < CLIENTS {
            self.connect();
        }
        let client = self.random.usize(..self.clients.len());
        match self.random.u32(..if has_faults { 1000 } else { 980 }) {
            0..500 if !self.clients[client].wire.is_cut => {
                self.write(client, Client::act);
                if self.random.bool() {
                    self.serve(client, usize::MAX, 1 << 20);
                }
            }
            0..780 => {
                let flying = self.clients[client].wire.flying.len();
                let bytes = if self.random.bool() { flying } else { self.random.usize(..=flying) };
                let room_bytes = self.random.choice([0, 1, 1 << 20, 1 << 20]).unwrap();
                self.serve(client, bytes, room_bytes);
            }
            780..900 => drop(self.step_store(0)),
            900..955 => {
                let ms = self.random.choice([0, 1, 10, 60, 300]).unwrap();
                self.advance(ms);
            }
            955..968 => self.settle(),
            968..980 => {
                let bytes = self.random.usize(..=self.clients[client].wire.flying.len());
                self.ledger.say(format_args!("client {client} is cut off after {bytes} more bytes"));
                self.clients[client].carry(bytes, &mut self.ledger);
                self.clients[client].cut(&mut self.ledger);
            }
            980..992 => self.trouble_disk(),
            _ => self.restart(),
        }
        self.drop_ended();
        if self.disk.is_down() && one_in(&mut self.random, 5) {
            self.restart();
        }
    }

    fn connect(&mut self) -> usize {
        self.clients.push(Client::connect(self.broker.as_ref().unwrap(), self.ledger.now_ms));
        self.clients.len() - 1
    }

    fn drop_ended(&mut self) {
        self.clients
            .extract_if(.., |client| client.wire.is_over())
            .for_each(|client| client.end(&mut self.ledger));
    }

    fn write<T>(&mut self, client: usize, write: impl FnOnce(&mut Client, &mut Cx<'_>) -> T) -> T {
        self.ledger.say(format_args!("client {client} writes"));
        self.clients[client].write(&mut self.ledger, &mut self.random, write)
    }

    /// Lets `bytes` reach the broker, and the client hear what it says. Returns whether it had a turn.
    fn serve(&mut self, index: usize, bytes: usize, room_bytes: usize) -> bool {
        let client = &mut self.clients[index];
        client.carry(bytes, &mut self.ledger);
        let broker = self.broker.as_ref().unwrap();
        let Some(output) = client.wire.serve(broker, room_bytes, self.ledger.now_ms) else { return false };
        self.ledger.say(format_args!("client {index} is served, {} bytes behind", client.wire.flying.len()));
        self.digest.write(&output);
        client.write(&mut self.ledger, &mut self.random, |client, cx| client.hear(&output, cx));
        true
    }

    fn step_store(&mut self, ms: u64) -> bool {
        let reads = self.disk.reads();
        let has_more = self.broker().step_store(Duration::from_millis(ms));
        let health = self.broker().engine.services.store.as_ref().unwrap().health();
        self.ledger.say(format_args!("the store has a turn, and is {health:?}"));
        if self.disk.reads() > reads {
            self.ledger.count("paged in");
        }
        if health == Health::LowOnSpace {
            self.ledger.count("disk alarm");
        }
        assert!(health != Health::Stopped || self.needs_restart, "the store has stopped on a sound disk");
        has_more
    }

    fn advance(&mut self, ms: u64) {
        self.clock.advance(Duration::from_millis(ms));
        self.ledger.now_ms += ms;
        self.step_store(ms);
    }

    /// Runs the broker until it has nothing to do.
    fn settle(&mut self) {
        for _ in 0..MAX_ROUNDS {
            self.clock.advance(Duration::ZERO);
            let served =
                (0..self.clients.len()).filter(|client| self.serve(*client, usize::MAX, 1 << 20)).count();
            self.clock.advance(Duration::ZERO);
            let notices = self.broker().engine.notices.count();
            if !self.step_store(0) && served == 0 && notices == self.broker().engine.notices.count() {
                return;
            }
        }
        panic!("the broker does not come to rest");
    }

    fn trouble_disk(&mut self) {
        let (kind, amount) = (self.random.u32(..10), self.random.u64(..100));
        self.ledger.say(format_args!("disk trouble of kind {kind}, by {amount}"));
        match kind {
            0..3 => self.disk.leave_free(Some(amount * amount * 20)),
            3..6 => return self.disk.leave_free(None),
            6 => self.disk.fail_next_sync(ErrorKind::StorageFull),
            7 => self.disk.fail_next_sync(ErrorKind::Other),
            _ => self.disk.go_down_after(amount / 10),
        }
        self.ledger.has_bad_disk = true;
        self.needs_restart |= kind >= 6;
    }

    fn restart(&mut self) {
        let is_crash = !one_in(&mut self.random, 3);
        self.ledger.say(format_args!("the broker {}", if is_crash { "crashes" } else { "stops" }));
        if is_crash {
            // What it has yet to write gets as far as a few more calls take it.
            self.disk.go_down_after(self.random.u64(..3));
        }
        let was_clean = self.stop();
        assert!(was_clean || is_crash || self.ledger.has_bad_disk, "the close failed on a sound disk");
        self.ledger.restart(was_clean && !is_crash);
        self.revive_disk();
        if one_in(&mut self.random, 4) {
            self.ledger.say(format_args!("it crashes again as it starts"));
            self.disk.go_down_after(self.random.u64(..12));
            if let Ok(broker) = Broker::start(&self.disk, &self.clock, self.ledger.plan.memory_limit) {
                broker.stop();
            }
            self.revive_disk();
        }
        let ms = self.random.choice([0, 50, 1000]).unwrap();
        self.clock.advance(Duration::from_millis(ms));
        self.ledger.now_ms += ms;
        self.start();
    }

    fn stop(&mut self) -> bool {
        self.clients.drain(..).for_each(|client| client.end(&mut self.ledger));
        self.broker.take().unwrap().stop()
    }

    fn revive_disk(&mut self) {
        if self.random.bool() { self.disk.cut_power() } else { self.disk.restart() }
    }

    fn start(&mut self) {
        self.broker = Some(Broker::start(&self.disk, &self.clock, self.ledger.plan.memory_limit).unwrap());
        self.disk.leave_free(None);
        (self.ledger.has_bad_disk, self.needs_restart) = (false, false);
        self.advance(250);
        self.declare_all();
    }

    fn declare_all(&mut self) -> usize {
        let client = self.connect();
        self.write(client, |client, cx| client.open_channel(false, cx).declare_all(cx));
        self.settle();
        self.clients[client].channels[&1].check_all_answered();
        client
    }

    /// Lets all that is waiting for a time or for room have it.
    fn rest(&mut self) {
        for _ in 0..2 {
            self.advance(2000);
            self.settle();
        }
    }

    fn reckon(&mut self) {
        self.ledger.say(format_args!("the reckoning"));
        if self.needs_restart {
            self.restart();
        }
        self.disk.leave_free(None);
        self.rest();
        if self.broker().engine.alarm().is_none() {
            let live = self.clients.iter().filter(|client| !client.wire.is_cut);
            live.flat_map(|client| client.channels.values()).for_each(|channel| channel.check_all_answered());
        }
        self.clients.iter_mut().for_each(|client| client.cut(&mut self.ledger));
        self.rest();
        self.drop_ended();
        assert!(self.clients.is_empty(), "a connection outlives its socket");

        let client = self.declare_all();
        self.write(client, |client, cx| {
            let channel = client.channels.get_mut(&1).unwrap();
            (0..cx.ledger.plan.queues.len()).for_each(|queue| channel.consume(queue, 0, false, cx));
        });
        self.rest();
        while self.write(client, |client, cx| client.channels.get_mut(&1).unwrap().ack_all(cx)) {
            self.rest();
        }
        self.ledger.close();
        for declared in self.broker().engine.vhosts.get("/").unwrap().queues() {
            let stats = block_on(declared.queue.stats()).unwrap();
            let left = (stats.ready.count, stats.delayed, stats.unacked, stats.consumers.len());
            assert_eq!(left, (0, 0, 0, 1), "ready, delayed, unacked and consumers of {}", declared.queue);
        }
        assert!(self.broker().engine.alarm().is_none(), "an empty broker has an alarm");
        assert!(self.stop(), "the last close failed");
    }
}
