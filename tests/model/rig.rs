//! A real engine on a fake disk and a manual clock, with one queue and its dead-letter queue.

use std::sync::{Arc, mpsc};

use leveret::internals::engine::{
    Gauge, Manual, Outcome, Owner, Queue, QueueSpec, Settings, Stats, block_on,
};
use leveret::internals::store::{FakeDisk, Read, Store};
use leveret::{Table, Value};

use crate::options::{Options, id_of};

const MEMORY_BYTES: u64 = 1 << 30;

pub struct Rig {
    pub engine: Owner,
    pub queue: Arc<Queue>,
    dead: Arc<Queue>,
    /// Where messages are redriven to.
    pub moved: Arc<Queue>,
    ballast: Gauge,
}

impl Rig {
    pub fn open(disk: &FakeDisk, clock: &Arc<Manual>, options: &Options, is_short: bool) -> Rig {
        // Memory is short past half of the limit. A tiny limit would refuse transactions too, so after the
        // start it is ballast that makes it short.
        let memory_limit = Some(if is_short { 1 } else { MEMORY_BYTES });
        let settings = Settings { clock: Some(clock.clone()), memory_limit, ..Settings::default() };
        let engine =
            Owner::start(settings, |options| Store::open_on(Arc::new(disk.clone()), options).map(Some));
        let engine = engine.unwrap();
        let vhost = engine.vhosts.get("/").unwrap();
        let declare = |name: &str, arguments: Table| {
            let spec = QueueSpec { arguments, ..QueueSpec::default() };
            block_on(vhost.declare_queue(name, spec, None)).unwrap().0.queue.clone()
        };
        let (dead, queue) = (declare("dead", options.dead_arguments()), declare("jobs", options.arguments()));
        let moved = declare("moved", Table::new());
        queue.allow_fast_paths(options.has_fast_paths);
        Rig { ballast: Gauge::new(&engine.services.meter), engine, queue, dead, moved }
    }

    pub fn takes_transactions(&self) -> bool {
        self.engine.services.meter.limit() == MEMORY_BYTES
    }

    pub fn make_memory_short(&mut self, is_short: bool) {
        self.ballast.set(if is_short { MEMORY_BYTES * 3 / 4 } else { 0 });
    }

    pub fn stats(&self) -> Stats {
        block_on(self.queue.stats()).unwrap()
    }

    /// Waits until the queue has all that it asked the store for, and asks for no more.
    pub fn wait_for_pages(&self) {
        let counts = |stats: Stats| (stats.ready, stats.delayed, stats.resident_bytes, stats.totals);
        let mut before = counts(self.stats());
        loop {
            self.wait_for_reads();
            let now = counts(self.stats());
            if std::mem::replace(&mut before, now) == now {
                return;
            }
        }
    }

    /// The store answers in order.
    fn wait_for_reads(&self) {
        let (sender, answer) = mpsc::channel();
        let reply = Box::new(move |_| sender.send(()).unwrap());
        self.engine.services.store.as_ref().unwrap().read(Read {
            scope: 0,
            first: 0,
            last: 0,
            max_bytes: 0,
            reply,
        });
        answer.recv().unwrap();
    }

    /// Empties the queue that messages are redriven to, and gives their ids.
    pub fn take_moved(&self) -> Vec<u64> {
        let mut waiting = block_on(self.moved.scan(Default::default(), false)).unwrap();
        let slices = std::iter::from_fn(|| block_on(waiting.next()).unwrap());
        let mut ids: Vec<u64> = slices.flatten().map(|listed| id_of(&listed.entry.message)).collect();
        block_on(self.moved.purge()).unwrap();
        ids.sort_unstable();
        ids
    }

    /// Empties the dead-letter queue, and gives each message's id and why it died.
    pub fn take_dead(&self) -> Vec<(u64, String)> {
        let mut dead = Vec::new();
        for _ in 0..1000 {
            let stats = block_on(self.dead.stats()).unwrap();
            if stats.ready.count + stats.delayed == 0 {
                return dead;
            }
            let Some((entry, acker)) = block_on(self.dead.get(false)).unwrap().map(|got| got.open()) else {
                self.wait_for_reads();
                continue;
            };
            let reason = entry.message.header("x-first-death-reason");
            dead.push((id_of(&entry.message), reason.as_ref().and_then(Value::as_str).unwrap().to_owned()));
            acker.settle([entry], Outcome::Ack, None);
        }
        panic!("the dead-letter queue does not empty");
    }
}
