//! The clients of each engine. They go on for as long as it serves, so a leader that has been deposed has clients too.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep};

use super::ledger::Ledger;
use super::streams::{self, Readers};
use super::world::MEMORY_LIMIT;
use crate::cluster::machine::{Client, Service, Serving};
use crate::dispatch::{Group, Services};
use crate::engine::topology::{ExchangeSpec, QueueSpec, Target, Vhost};
use crate::engine::{self, Manual, Owner};
use crate::error::{Error, ErrorKind};
use crate::queue::{Arrival, Clock};
use crate::session::Publisher;
use crate::sync::{Gauge, Receipt, lock};
use crate::{Consumer, Delivery, Engine, Message};

type Stopped = Arc<OnceLock<()>>;

/// Gives each engine of one host its clock and its clients.
pub struct Clients {
    host: usize,
    wall_us: u64,
    ledger: Arc<Mutex<Ledger>>,
    /// Those of the engine that is about to start.
    next: Mutex<Option<(Arc<Manual>, Stopped)>>,
}

/// One engine.
struct Broker {
    engine: Engine,
    vhost: Arc<Vhost>,
    /// How many engines had started, with this one.
    number: u64,
    clock: Arc<Manual>,
    ledger: Arc<Mutex<Ledger>>,
    /// The timer thread waits for this before it does anything. Moving the clock does its work.
    stopped: Stopped,
    /// Makes memory short, so that queues page all the time.
    _ballast: Gauge,
}

impl Clients {
    pub fn new(host: usize, wall_us: u64, ledger: &Arc<Mutex<Ledger>>) -> Clients {
        Clients { host, wall_us, ledger: Arc::clone(ledger), next: Mutex::default() }
    }
}

impl Service for Clients {
    fn adjust(&self, mut settings: engine::Settings) -> engine::Settings {
        let own_us = self.wall_us + lock(&self.ledger).now.as_micros() as u64;
        let (clock, stopped) =
            (Arc::new(Manual::starting_at(settings.resume.time_us(own_us))), Arc::new(OnceLock::new()));
        *lock(&self.next) = Some((Arc::clone(&clock), Arc::clone(&stopped)));
        settings.threads.on_start = Some(Arc::new(move |_| *stopped.wait()));
        engine::Settings { clock: Some(clock), ..settings }
    }

    fn serve(&self, owner: Owner) -> Result<Arc<dyn Serving>, Error> {
        let ((clock, stopped), mut ledger) = (lock(&self.next).take().unwrap(), lock(&self.ledger));
        let mut ballast = Gauge::new(&owner.services.meter);
        ballast.set(if fastrand::u8(..3) > 0 { MEMORY_LIMIT * 5 / 8 } else { 0 });
        let (number, now, confirmed_us) = (ledger.engines + 1, ledger.now, ledger.confirmed_time_us);
        (ledger.engines, ledger.last_host) = (number, self.host);
        ledger.starts.push((clock.now_us(), now));
        ledger.say(format_args!("engine {number} starts on {}", self.host));
        ledger.require(
            clock.now_us() >= confirmed_us,
            format_args!("the clock of engine {number} has gone back"),
        );
        if number > 1 {
            ledger.count("an engine after the first");
        }
        let (vhost, engine) = (owner.vhosts.get("/")?, Engine::with_owner(owner, "/"));
        let ledger = Arc::clone(&self.ledger);
        let broker = Arc::new(Broker { engine, vhost, number, clock, ledger, stopped, _ballast: ballast });
        tokio::spawn(Arc::clone(&broker).run());
        Ok(broker)
    }
}

impl Serving for Broker {
    fn adopt(&self, _: Client) {
        unreachable!("the simulation has no door");
    }

    fn stop(&self) {
        self.ledger().say(format_args!("engine {} stops", self.number));
        self.engine.close().unwrap();
        self.stopped.get_or_init(|| ());
    }

    fn finish(&self) {}
}

impl Drop for Broker {
    fn drop(&mut self) {
        drop(self.engine.close());
        self.stopped.get_or_init(|| ());
    }
}

fn message(id: u64, is_persistent: bool) -> Message {
    let body = id.to_be_bytes().repeat([1, 8, 200][id as usize % 3]);
    Message::builder(body).persistent(is_persistent).build().unwrap()
}

/// `try_recv` would wait for a read from the store, which needs this thread.
pub fn take(consumer: &mut Consumer) -> Result<Option<Delivery>, Error> {
    consumer.recv_async().now_or_never().transpose()
}

pub fn id_of(delivery: &Delivery) -> u64 {
    u64::from_be_bytes(delivery.body()[..8].try_into().unwrap())
}

impl Broker {
    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.ledger)
    }

    fn services(&self) -> &Arc<Services> {
        &self.engine.owner().services
    }

    fn is_serving(&self) -> bool {
        self.stopped.get().is_none()
    }

    async fn run(self: Arc<Broker>) -> Result<(), Error> {
        self.declare_all().await?;
        let mut worker = self.engine.find_queue("work")?.consumer().prefetch(4).start()?;
        let (mut held, mut last) = (Vec::new(), Instant::now());
        let read_count = self.ledger().stream.ids.len() as u64;
        let mut readers = Readers::start(&self.engine, read_count)?;
        while self.is_serving() && !self.ledger().should_drain {
            match fastrand::u8(..20) {
                0..7 => drop(tokio::spawn(Arc::clone(&self).publish())),
                7..9 => drop(tokio::spawn(Arc::clone(&self).publish_group())),
                9..11 => drop(tokio::spawn(Arc::clone(&self).publish_nowhere())),
                11 => drop(tokio::spawn(Arc::clone(&self).change_topology())),
                12..15 => self.page()?,
                _ => self.work(&mut worker, &mut held)?,
            }
            sleep(Duration::from_millis(fastrand::u64(..60))).await;
            self.clock.advance(std::mem::replace(&mut last, Instant::now()).elapsed());
            readers.read(&self.ledger)?;
            self.check_queues();
        }
        // The publishes that are under way.
        sleep(Duration::from_millis(400)).await;
        held.drain(..).for_each(Delivery::ack);
        self.drain(worker).await
    }

    async fn declare_all(&self) -> Result<(), Error> {
        let spec = |durable: bool| QueueSpec { durable: Some(durable), ..QueueSpec::default() };
        // The durable ones are bound last of all.
        if self.vhost.exchange("ready").is_err() {
            self.declare_exchange("both").await?;
            for name in ["work", "kept", "mixed"] {
                self.vhost.declare_queue(name, spec(true), None).await?;
            }
            for name in ["work", "kept"] {
                self.vhost.bind("both", Target::Queue(name, None), "", &crate::Table::new()).await?;
            }
            streams::declare(&self.vhost, "both").await?;
            self.declare_exchange("ready").await?;
        }
        self.vhost.declare_queue("scratch", spec(false), None).await.map(drop)
    }

    async fn declare_exchange(&self, name: &str) -> Result<(), Error> {
        let spec = ExchangeSpec { kind: "fanout".into(), durable: Some(true), ..ExchangeSpec::default() };
        self.vhost.declare_exchange(name, spec).await.map(drop)
    }

    fn check_queues(&self) {
        for declared in self.vhost.queues() {
            let has_failed = declared
                .queue
                .ended()
                .is_some_and(|end| matches!(end.kind(), ErrorKind::Internal | ErrorKind::Damaged));
            // A damaged disk is a cause, and so is a store that has moved on under an engine that is deposed.
            let is_excused = self
                .services()
                .store
                .as_ref()
                .is_some_and(|store| store.fault().is_some() || store.is_closed());
            let mut ledger = self.ledger();
            let is_deposed = ledger.engines > self.number || !self.is_serving();
            ledger.require(
                !has_failed || is_excused || is_deposed,
                format_args!("{:?}", declared.queue.ended()),
            );
        }
    }

    /// Runs something that ends in a promise, and returns whether it has.
    async fn promise(&self, what: &'static str, work: impl Future<Output = bool>) -> bool {
        let (was_deposed, time_us) = (self.ledger().engines > self.number, self.clock.now_us());
        if was_deposed {
            self.ledger().count("a publish to a deposed leader");
        }
        let is_kept = work.await;
        if is_kept {
            let mut ledger = self.ledger();
            ledger.require(
                !was_deposed,
                format_args!("{what} by engine {}, after another had started", self.number),
            );
            ledger.confirmed_time_us = ledger.confirmed_time_us.max(time_us);
            ledger.count(what);
        }
        is_kept
    }

    async fn confirmed(&self, exchange: &str, message: Message) -> bool {
        let publish = Publisher::local(self.engine.owner()).publish_confirmed(
            &self.vhost,
            exchange,
            b"nowhere",
            &message,
        );
        publish.await.is_ok_and(|(_, _, verdict)| !verdict.failed && verdict.deleted.is_empty())
    }

    fn next_id(&self, parity: u64) -> u64 {
        let mut ledger = self.ledger();
        ledger.published += 2;
        ledger.published - 2 + parity
    }

    fn note_confirmed(&self, id: u64) {
        let mut ledger = self.ledger();
        ledger.confirmed.insert(id);
        ledger.say(format_args!("engine {} confirms {id}", self.number));
    }

    async fn publish(self: Arc<Broker>) {
        let id = self.next_id(0);
        if self.promise("a confirm", self.confirmed("both", message(id, true))).await {
            self.note_confirmed(id);
        }
    }

    async fn publish_nowhere(self: Arc<Broker>) {
        if fastrand::u8(..4) == 0 {
            let delete = self.vhost.delete_queue("gone", None, false, false).map(|deleted| deleted.is_ok());
            self.promise("a delete of a missing queue", delete).await;
        }
        self.promise("a confirm of an unroutable message", self.confirmed("", message(0, true))).await;
    }

    /// A transaction whose later queues are slow, so that its parts and its commit are in different rounds.
    async fn publish_group(self: Arc<Broker>) {
        let (id, receipt) = (self.next_id(1), Receipt::default());
        let commit = async {
            let group = Group::new(self.services(), Some(receipt.share()));
            for (name, part) in ["kept", "log", "work"].map(|name| (name, group.participant())) {
                let Ok(declared) = self.vhost.find_queue(name) else { return false };
                declared.queue.publish_in(part, vec![message(id, true)], Arrival::default(), None);
                sleep(Duration::from_millis(fastrand::u64(..100))).await;
            }
            drop(group);
            Services::synced(receipt).await.is_ok()
        };
        if self.promise("a confirm of a group", commit).await {
            self.note_confirmed(id);
        }
    }

    async fn change_topology(self: Arc<Broker>) {
        let declared =
            self.ledger().exchanges.iter().find(|(_, exists)| **exists).map(|(name, _)| name.clone());
        let (name, is_declare) = match declared.filter(|_| fastrand::bool()) {
            Some(name) => (name, false),
            None => (format!("x{}", self.next_id(0)), true),
        };
        self.ledger().exchanges.remove(&name);
        let change = async {
            match is_declare {
                true => self.declare_exchange(&name).await.is_ok(),
                false => {
                    self.vhost.exchange(&name).is_ok()
                        && self.vhost.delete_exchange(&name, None, false).await.is_ok()
                }
            }
        };
        if self.promise("a change of topology", change).await {
            self.ledger().exchanges.insert(name, is_declare);
        }
    }

    /// Has messages left to the store that no follower ever sees, and asks for them back at once.
    fn page(self: &Arc<Broker>) -> Result<(), Error> {
        let name = ["mixed", "scratch"][fastrand::usize(..2)];
        let queue = self.engine.find_queue(name)?;
        for _ in 0..fastrand::u8(1..5) {
            drop(queue.try_publish(message(2, fastrand::u8(..4) == 0)));
        }
        self.clock.advance(Duration::ZERO);
        if fastrand::bool() {
            let (mut consumer, broker) = (queue.consumer().auto_ack(true).start()?, Arc::clone(self));
            let was_on_disk = take(&mut consumer)?.is_none();
            tokio::spawn(sleep(Duration::from_millis(100)).map(move |()| {
                if was_on_disk && matches!(take(&mut consumer), Ok(Some(_))) {
                    broker.ledger().count("a paged message");
                }
                while let Ok(Some(_)) = take(&mut consumer) {}
            }));
        }
        Ok(())
    }

    /// Acks what it holds, and takes more.
    fn work(self: &Arc<Broker>, worker: &mut Consumer, held: &mut Vec<Delivery>) -> Result<(), Error> {
        let acked: Vec<u64> = held.drain(..).map(|delivery| (id_of(&delivery), delivery.ack()).0).collect();
        let broker = Arc::clone(self);
        tokio::spawn(async move {
            if !acked.is_empty() && broker.is_serving() && broker.services().sync().await.is_ok() {
                let mut ledger = broker.ledger();
                let engines = ledger.engines;
                ledger.acked.extend(acked.into_iter().map(|id| (id, engines)));
            }
        });
        while let Some(delivery) = take(worker)? {
            self.note_work(held.push_mut(delivery));
        }
        Ok(())
    }

    fn note_work(&self, delivery: &Delivery) {
        let (id, mut ledger) = (id_of(delivery), self.ledger());
        let is_back = ledger.acked.get(&id).is_some_and(|engines| *engines < self.number);
        ledger.require(!is_back, format_args!("{id} has come back after its ack"));
        let is_flagged_or_new = delivery.is_redelivered() || ledger.worked_unflagged.insert(id);
        ledger.require(is_flagged_or_new, format_args!("{id} has come twice without the flag"));
        if !ledger.worked.insert(id) {
            ledger.count("a redelivery");
        }
    }

    /// Takes all of `work`, reads `kept` without acking it, and replays `log`.
    async fn drain(self: Arc<Broker>, mut worker: Consumer) -> Result<(), Error> {
        let mut reader = self.engine.find_queue("kept")?.consumer().prefetch(60_000).start()?;
        let mut kept: Vec<Delivery> = Vec::new();
        loop {
            self.services().sync().await?;
            self.clock.advance(Duration::ZERO);
            let before = kept.len();
            kept.extend(std::iter::from_fn(|| take(&mut reader).transpose()).collect::<Result<Vec<_>, _>>()?);
            let mut is_empty = kept.len() == before;
            while let Some(delivery) = take(&mut worker)? {
                self.note_work(&delivery);
                delivery.ack();
                is_empty = false;
            }
            for name in ["work", "kept"] {
                is_empty &= self.vhost.find_queue(name)?.queue.stats().await?.ready.count == 0;
            }
            if is_empty {
                break;
            }
        }
        self.services().sync().await?;
        let count = self.vhost.find_queue("log")?.queue.stats().await?.ready.count;
        streams::replay(&self.engine, count, &self.ledger).await?;
        {
            let mut ledger = self.ledger();
            for (name, exists) in ledger.exchanges.clone() {
                ledger.require(
                    self.vhost.exchange(&name).is_ok() == exists,
                    format_args!("the exchange {name} is wrong"),
                );
            }
            (ledger.kept, ledger.is_drained) = (kept.iter().map(id_of).collect(), true);
        }
        // Dropping the deliveries would give them back, which the store might have to note.
        std::future::pending().await
    }
}
