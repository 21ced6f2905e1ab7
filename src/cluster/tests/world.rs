//! The simulated hosts. Each process is a Tokio runtime of its own with a paused clock, and all are stepped in turn on
//! one thread. So a kill is a drop, a pause is a process that is not stepped, and a clock can run at its own rate.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::clients::Clients;
use super::ledger::Ledger;
use super::network::Network;
use crate::cluster::machine::{Machine, Service, Stream};
use crate::cluster::member::Member;
use crate::cluster::node::{self, Door, Node, Report, Settings};
use crate::engine;
use crate::error::Error;
use crate::store::{self, Disk, FakeDisk, Opened, Store};
use crate::sync::lock;

pub const STEP: Duration = Duration::from_millis(10);
pub const MEMORY_LIMIT: u64 = 16 << 20;
/// The first three form the cluster.
const NAMES: [&str; 4] = ["a", "b", "c", "d"];

pub struct World {
    pub hosts: Vec<Host>,
    pub shared: Arc<Mutex<Shared>>,
    pub ledger: Arc<Mutex<Ledger>>,
    pub volume_bytes: u64,
}

pub struct Host {
    pub disk: FakeDisk,
    pub process: Option<Process>,
    pub is_paused: bool,
    /// How far its clock moves in one step.
    pub step: Duration,
    /// What its wall clock showed as the world began.
    pub wall_us: u64,
    /// It may have cause to set its files aside.
    pub is_damaged: bool,
}

pub struct Process {
    pub node: Arc<Node>,
    task: JoinHandle<Result<(), Error>>,
    /// The time that has passed while it was paused.
    missed: Duration,
    runtime: Runtime,
}

/// What the hosts' machines see of the world.
#[derive(Default)]
pub struct Shared {
    pub network: Network,
    pub stalled_disks: [bool; NAMES.len()],
    listening: BTreeMap<usize, (Handle, Arc<Node>)>,
}

pub struct FakeMachine {
    pub host: usize,
    pub disk: FakeDisk,
    pub shared: Arc<Mutex<Shared>>,
}

pub fn member(host: usize) -> Member {
    Member::new(NAMES[host], &format!("{}:1", NAMES[host])).unwrap()
}

impl Machine for FakeMachine {
    fn disk(&self) -> Arc<dyn Disk> {
        Arc::new(self.disk.clone())
    }

    fn open_store(&self, disk: Arc<dyn Disk>, options: store::Options) -> Result<(Store, Opened), Error> {
        let ((store, opened, stepper), shared, host) =
            (Store::stepped(disk, options)?, Arc::clone(&self.shared), self.host);
        tokio::spawn(async move {
            let mut running = Some(stepper);
            while let Some(stepper) = running {
                let pause = Duration::from_millis(fastrand::u64(4..20));
                sleep(pause).await;
                let is_stalled = lock(&shared).stalled_disks[host];
                running = if is_stalled { Some(stepper) } else { stepper.step_or_finish(pause) };
            }
        });
        Ok((store, opened))
    }

    fn spawn_blocking(&self, job: Box<dyn FnOnce() + Send>) {
        tokio::spawn(sleep(Duration::from_millis(fastrand::u64(..8))).map(|()| job()));
    }

    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        let (from, to) = (self.host, (0..NAMES.len()).find(|host| member(*host).address == address).unwrap());
        let Shared { network, listening, .. } = &mut *lock(&self.shared);
        if !(network.reaches(from, to) && network.reaches(to, from)) {
            return Box::pin(std::future::pending());
        }
        let connected =
            listening.get(&to).ok_or(io::ErrorKind::ConnectionRefused.into()).map(|(runtime, node)| {
                let ((own, other), node) = (network.connect(from, to), Arc::clone(node));
                runtime.spawn(async move { node::answer(&node, Box::new(other)).await });
                Box::new(own) as Box<dyn Stream>
            });
        Box::pin(std::future::ready(connected))
    }

    fn random(&self) -> u64 {
        fastrand::u64(1..)
    }
}

impl World {
    /// Three nodes that have formed a cluster, and a fourth host that is off. Seeds this thread's generator.
    pub fn new(seed: u64, is_loud: bool) -> World {
        fastrand::seed(seed);
        let volume_bytes = [4 << 20, 6 << 20, 16 << 20][fastrand::usize(..3)];
        let host = |_| Host {
            disk: FakeDisk::new(fastrand::u64(..), volume_bytes),
            process: None,
            is_paused: false,
            step: STEP + Duration::from_millis(fastrand::u64(..3)) - Duration::from_millis(1),
            wall_us: 1_700_000_000_000_000 + fastrand::u64(..7_200_000_000),
            is_damaged: false,
        };
        let ledger = Arc::new(Mutex::new(Ledger::new(is_loud)));
        let mut world =
            World { hosts: NAMES.iter().map(host).collect(), shared: Arc::default(), ledger, volume_bytes };
        (0..3).for_each(|host| world.start(host));
        world.settle();
        world
    }

    pub fn say(&self, text: std::fmt::Arguments<'_>) {
        lock(&self.ledger).say(text);
    }

    pub fn start(&mut self, host: usize) {
        self.say(format_args!("{host} starts"));
        let machine =
            FakeMachine { host, disk: self.hosts[host].disk.clone(), shared: Arc::clone(&self.shared) };
        let engine = engine::Settings { memory_limit: Some(MEMORY_LIMIT), ..engine::Settings::default() };
        let settings =
            Settings { own: member(host), peers: (0..3.max(host + 1)).map(member).collect(), engine };
        let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let node = runtime.block_on(async { Arc::new(Node::new(settings, Arc::new(machine))) });
        let service: Arc<dyn Service> = Arc::new(Clients::new(host, self.hosts[host].wall_us, &self.ledger));
        let running = Arc::clone(&node);
        let task = runtime.spawn(async move { node::run(&running, &service).await });
        let mut shared = lock(&self.shared);
        shared.network.dark.remove(&host);
        shared.listening.insert(host, (runtime.handle().clone(), Arc::clone(&node)));
        self.hosts[host].process = Some(Process { node, task, missed: Duration::ZERO, runtime });
    }

    /// Ends the process at once. What it has not synced stays in the system's cache.
    pub fn kill(&mut self, host: usize) {
        self.say(format_args!("{host} ends"));
        let Host { disk, process, is_paused, .. } = &mut self.hosts[host];
        let listening = lock(&self.shared).listening.remove(&host);
        disk.go_down_after(0);
        drop((listening, process.take()));
        disk.restart();
        *is_paused = false;
    }

    /// As SIGTERM does.
    pub fn stop(&mut self, host: usize) {
        self.ask(host, Node::stop);
    }

    pub fn cut_power(&mut self, host: usize) {
        lock(&self.shared).network.dark.insert(host);
        self.kill(host);
        self.hosts[host].disk.cut_power();
    }

    pub fn wipe(&mut self, host: usize) {
        self.kill(host);
        self.hosts[host].disk = FakeDisk::new(fastrand::u64(..), self.volume_bytes);
    }

    /// Changes bytes of the largest file whose name `is_wanted`, well before its last write.
    pub fn damage(&mut self, host: usize, is_wanted: impl Fn(&str) -> bool) {
        self.kill(host);
        let disk = &self.hosts[host].disk;
        disk.cut_power();
        let files =
            disk.files().into_iter().filter(|(name, _)| !name.starts_with("damaged/") && is_wanted(name));
        let Some((name, mut bytes)) =
            files.max_by_key(|(_, bytes)| bytes.len()).filter(|it| it.1.len() >= 16 << 10)
        else {
            return;
        };
        bytes[20] ^= 1;
        disk.put_file(&name, &bytes);
        self.hosts[host].is_damaged = true;
    }

    pub fn cut(&mut self, from: usize, to: usize) {
        lock(&self.shared).network.cuts.insert((from, to));
    }

    pub fn isolate(&mut self, host: usize) {
        (0..NAMES.len())
            .filter(|other| *other != host)
            .for_each(|other| (self.cut(host, other), self.cut(other, host)).0);
    }

    /// Ends every fault that lasts, and starts the hosts that have ever run.
    pub fn mend(&mut self) {
        self.say(format_args!("all is mended"));
        lock(&self.shared).network.cuts.clear();
        lock(&self.shared).network.trickle = None;
        lock(&self.shared).stalled_disks = Default::default();
        for host in 0..NAMES.len() {
            self.hosts[host].is_paused = false;
            self.hosts[host].disk.leave_free(None);
            if self.hosts[host].process.is_none() && (host < 3 || lock(&self.ledger).has_fourth_host) {
                self.start(host);
            }
        }
    }

    pub fn step(&mut self) {
        lock(&self.ledger).now += STEP;
        for host in 0..NAMES.len() {
            let Host { process: Some(process), is_paused, step, .. } = &mut self.hosts[host] else {
                continue;
            };
            if *is_paused {
                process.missed += *step;
                continue;
            }
            lock(&self.shared).network.deliver();
            let (missed, step) = (std::mem::take(&mut process.missed), *step);
            process.runtime.block_on(async {
                if !missed.is_zero() {
                    tokio::time::advance(missed).await;
                }
                sleep(step).await;
            });
            if let Some(ended) = (&mut process.task).now_or_never() {
                let is_excused = self.hosts[host].is_damaged || lock(&self.ledger).has_full_disks;
                assert!(
                    ended.as_ref().is_ok_and(|ended| ended.is_ok() || is_excused),
                    "{host} has ended with {ended:?}"
                );
                self.kill(host);
            }
        }
        assert_eq!(lock(&self.ledger).broken, None);
    }

    pub fn pass(&mut self, ms: u64) {
        (0..ms / STEP.as_millis() as u64).for_each(|_| self.step());
    }

    /// Steps until `is_done`, and returns how long that took.
    #[track_caller]
    pub fn until(&mut self, what: &str, mut is_done: impl FnMut(&mut World) -> bool) -> Duration {
        let mut time = Duration::ZERO;
        while !is_done(self) {
            let faults = || Vec::from_iter((0..NAMES.len()).map(|host| self.ask(host, Node::fault)));
            assert!(time < Duration::from_secs(60), "{what} has not come about: {:?}", faults());
            self.step();
            time += STEP;
        }
        time
    }

    /// `None` if the host has no process.
    pub fn ask<T>(&self, host: usize, ask: impl FnOnce(&Node) -> T) -> Option<T> {
        let process = self.hosts[host].process.as_ref()?;
        let _on_its_clock = process.runtime.enter();
        Some(ask(&process.node))
    }

    /// Runs an operator's command on `host`, without waiting for it.
    pub fn command<F: Future<Output: Send> + Send + 'static>(
        &self,
        host: usize,
        command: impl FnOnce(Arc<Node>) -> F,
    ) {
        if let Some(process) = &self.hosts[host].process {
            process.runtime.spawn(command(Arc::clone(&process.node)));
        }
    }

    /// The host whose engine has started last, if that still serves.
    pub fn leader(&self) -> Option<usize> {
        let host = lock(&self.ledger).last_host;
        self.ask(host, |node| matches!(*node.door.borrow(), Door::Here(..)))?.then_some(host)
    }

    pub fn report(&self) -> Option<Report> {
        self.ask(self.leader()?, node::report)
    }

    /// The hosts that the leader lists.
    pub fn members(&self) -> Vec<usize> {
        let members = self.report().map(|report| report.members).unwrap_or_default();
        (0..NAMES.len()).filter(|host| members.iter().any(|it| it.member == member(*host))).collect()
    }

    /// Whether there is a leader, and by its word and their own all members are voters that have caught up.
    pub fn is_healthy(&self) -> bool {
        self.report().is_some_and(|report| report.members.iter().all(|member| member.fault.is_none()))
            && self.members().into_iter().all(|host| self.ask(host, Node::fault) == Some(None))
    }

    pub fn settle(&mut self) {
        self.until("a healthy cluster", |world| world.is_healthy());
    }

    /// Steps until one more message is confirmed than so far.
    pub fn until_confirm(&mut self) -> Duration {
        let count = lock(&self.ledger).confirmed.len();
        self.until("a confirm", |world| lock(&world.ledger).confirmed.len() > count)
    }

    /// Mends all, has the clients take what is left, and checks it against what they were told.
    pub fn reckon(&mut self) {
        // A node that is still stopping is started by the next round.
        self.until("a healthy cluster", |world| {
            let is_down = |host: usize| world.hosts[host].process.is_none();
            let host_count = if lock(&world.ledger).has_fourth_host { 4 } else { 3 };
            if (0..host_count).any(is_down) || !lock(&world.ledger).is_reckoning {
                world.mend();
            }
            lock(&world.ledger).is_reckoning = true;
            world.is_healthy()
        });
        lock(&self.ledger).should_drain = true;
        self.until("the end of the audit", |world| lock(&world.ledger).is_drained);
        lock(&self.ledger).audit();
        self.until("the followers' catching up", |world| {
            world.report().is_some_and(|report| report.members.iter().all(|member| member.lag == 0))
        });
        self.pass(600);
        let members = self.members();
        (0..NAMES.len()).for_each(|host| self.cut_power(host));
        let contents: Vec<String> =
            members.iter().map(|host| durable_contents(&self.hosts[*host].disk)).collect();
        assert!(contents.iter().all(|one| *one == contents[0]), "the replicas differ: {contents:#?}");
        for (index, host) in self.hosts.iter().enumerate() {
            let has_healed = host.disk.files().keys().any(|name| name.starts_with("damaged/"));
            assert!(!has_healed || host.is_damaged, "{index} has set sound files aside");
            if has_healed {
                lock(&self.ledger).count("a node has set damaged files aside");
            }
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        // The nodes and the world hold one another.
        let listening = std::mem::take(&mut lock(&self.shared).listening);
        drop(listening);
    }
}

/// Every entry and message of the store on `disk`.
fn durable_contents(disk: &FakeDisk) -> String {
    let options = store::Options { role: store::Role::Replica, ..store::Options::default() };
    let (_store, Opened { contents, .. }, _stepper) =
        Store::stepped(Arc::new(disk.clone()), options).unwrap();
    let mut text = String::new();
    contents
        .entries(|scope, key, value| {
            text += &format!("{scope}:{}={:x} ", key.escape_ascii(), crc32fast::hash(value));
            Ok(())
        })
        .unwrap();
    let (streams, others): (Vec<u64>, Vec<u64>) =
        contents.scopes().partition(|scope| contents.is_stream(*scope));
    for (scope, it) in streams
        .into_iter()
        .flat_map(|scope| contents.stream_messages(scope).unwrap().into_iter().map(move |it| (scope, it)))
    {
        text += &format!("{scope}@{}:{}={:x} ", it.seq, it.meta, crc32fast::hash(it.message.body()));
    }
    for (scope, span) in
        others.into_iter().flat_map(|scope| contents.spans(scope).map(move |span| (scope, span)))
    {
        span.messages(|it| text += &format!("{scope}@{}={:x} ", it.seq, crc32fast::hash(it.message.body())))
            .unwrap();
    }
    text
}
