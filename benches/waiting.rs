//! What delays, keys and deduplication cost as more messages wait, judged against their targets.
//!
//! Each case fills a queue and then empties it. The figures are processor time of the whole process,
//! less the time that it takes to build the messages. A rate is judged with that time, as a program pays
//! it too. The targets are ratios of long runs, so this benchmark does without criterion. An argument
//! picks the cases whose names contain it, and `--test` runs each with a few messages and judges nothing.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use leveret::internals::engine::{
    Acks, Arrival, ConsumerSpec, Entry, Manual, Owner, Queue, QueueSpec, Settings, Subscription, block_on,
    catch_up, is_ahead,
};
use leveret::{Message, Table};
use rustix::time::{ClockId, clock_gettime};
use tempfile::TempDir;

const FEW: u64 = 100_000;
const MANY: u64 = 1_000_000;
const BATCH: usize = 100;
const PREFETCH: u32 = 100;
const KEYS: u32 = 1000;
const MAX_DELAY_MS: u64 = 1_000_000;
const CASES: [(&str, Case); 5] = [
    ("delays", Case::Delays),
    ("keys", Case::Keys),
    ("ten keys", Case::FewKeys),
    ("stuck key", Case::StuckKey),
    ("deduplication", Case::Deduplication),
];

#[derive(Clone, Copy, PartialEq)]
enum Case {
    /// The messages of `Keys`, on a queue that ignores their keys.
    Plain,
    /// In random order.
    Keys,
    /// Fewer keys than the consumer has room for, so that nearly every message is passed over.
    FewKeys,
    /// One key, whose first message is held until all the others have been passed over.
    StuckKey,
    /// Of random length.
    Delays,
    Deduplication,
}

struct Bench {
    case: Case,
    body: Vec<u8>,
    random: Rng,
    clock: Arc<Manual>,
    queue: Arc<Queue>,
    engine: Owner,
    building: Duration,
    _folder: Option<TempDir>,
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if arguments.contains(&"--test".into()) {
        for (name, case) in CASES {
            cost_ns(case, true, 1000, 1);
            println!("Testing waiting/{name}\nSuccess");
        }
        return ExitCode::SUCCESS;
    }
    let filter = arguments.iter().find(|argument| !argument.starts_with('-')).map_or("", String::as_str);
    let is_wanted = |name: &str| arguments.contains(&"--bench".into()) && name.contains(filter);
    let mut missed = false;
    let mut judge = |name: &str, figures: String, holds: bool| {
        println!("{name:<34} {figures}  {}", if holds { "ok" } else { "MISSED" });
        missed |= !holds;
    };
    // First, while the allocator has nothing to spare.
    if is_wanted("waiting/disk/delayed memory")
        && let Some(mib) = delayed_mib()
    {
        judge("waiting/disk/delayed memory", format!("{mib:.1} MiB (at most 64)"), mib <= 64.0);
    }
    for (place, on_disk) in [("memory", false), ("disk", true)] {
        for (name, case) in CASES.map(|(name, case)| (format!("waiting/{place}/{name}"), case)) {
            if is_wanted(&name) {
                let [few, many] = [FEW, MANY].map(|count| cost_ns(case, on_disk, count, 1).0);
                let figures = format!("{few:5.0} ns, then {many:5.0} ns: {:.2} times (under 2)", many / few);
                judge(&name, figures, many < 2.0 * few);
            }
        }
        for (name, count, rounds) in [("flowing", 1000, FEW / 1000), ("from a backlog", FEW, 1)] {
            let name = format!("waiting/{place}/keys {name}");
            if is_wanted(&name) {
                let [(plain, building), (keys, _)] =
                    [Case::Plain, Case::Keys].map(|case| cost_ns(case, on_disk, count, rounds));
                let rate = (plain + building) / (keys + building);
                let costs = format!("{keys:5.0} ns, plain {plain:4.0} ns, building {building:.0} ns");
                judge(&name, format!("{costs}: {rate:.2} of the plain rate (at least 0.5)"), rate >= 0.5);
            }
        }
    }
    if missed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

/// The cost of one message and of building it, the best of three runs unless they are long.
fn cost_ns(case: Case, on_disk: bool, count: u64, rounds: u64) -> (f64, f64) {
    let run = |_| {
        let mut bench = Bench::new(case, on_disk);
        let start = processor_time();
        for _ in 0..rounds {
            bench.fill(count);
            bench.drain(count);
        }
        let each = |time: Duration| time.as_nanos() as f64 / (count * rounds) as f64;
        (each(processor_time() - start - bench.building), each(bench.building))
    };
    (0..if on_disk && count == MANY { 1 } else { 3 }).map(run).min_by(|a, b| a.0.total_cmp(&b.0)).unwrap()
}

/// The anonymous memory of the whole process, where Linux tells it.
fn delayed_mib() -> Option<f64> {
    let mut bench = Bench::new(Case::Delays, true);
    bench.fill(MANY);
    block_on(bench.engine.services.sync()).unwrap();
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB"))?;
    Some(kib.trim().parse::<f64>().ok()? / 1024.0)
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap()
}

impl Bench {
    /// Bodies have 64 bytes in memory, and 1 KiB on disk.
    fn new(case: Case, on_disk: bool) -> Bench {
        // Under `target`, as the system's temporary folder is often in memory.
        let folder = on_disk.then(|| tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        let clock = Arc::new(Manual::default());
        let settings = Settings { clock: Some(clock.clone()), ..Settings::default() };
        let engine = match &folder {
            Some(folder) => Owner::open(folder.path(), settings).unwrap(),
            None => Owner::in_memory(settings).unwrap(),
        };
        let arguments = match case {
            Case::Plain | Case::Delays => Table::new(),
            Case::Keys | Case::FewKeys | Case::StuckKey => Table::new().with("x-group-header", "key"),
            Case::Deduplication => Table::new().with("x-message-deduplication", true),
        };
        let (vhost, spec) =
            (engine.vhosts.get("/").unwrap(), QueueSpec { arguments, ..QueueSpec::default() });
        let queue = block_on(vhost.declare_queue("jobs", spec, None)).unwrap().0.queue.clone();
        let (body, random) = (vec![7; if on_disk { 1024 } else { 64 }], Rng::with_seed(1));
        Bench { case, body, random, clock, queue, engine, building: Duration::ZERO, _folder: folder }
    }

    fn message(&mut self) -> Message {
        let builder = Message::builder(&self.body[..]).persistent(true);
        let builder = match self.case {
            Case::Plain | Case::Keys => {
                builder.header("key", format!("customer {}", self.random.u32(..KEYS)))
            }
            Case::FewKeys => builder.header("key", self.random.u8(..10)),
            Case::StuckKey => builder.header("key", "stuck"),
            Case::Delays => builder.delay(Duration::from_millis(self.random.u64(1..=MAX_DELAY_MS))),
            Case::Deduplication => builder.deduplication_key(format!("{:016x}", self.random.u64(..))),
        };
        builder.build().unwrap()
    }

    fn fill(&mut self, count: u64) {
        let arrival = Arrival { may_wait: self.case == Case::Delays, ..Arrival::default() };
        for _ in 0..count / 1000 {
            let start = thread_time();
            let mut messages = Vec::from_iter((0..1000).map(|_| (0, self.message()))).into_iter();
            self.building += thread_time() - start;
            while messages.len() > 0 {
                self.queue.publish(messages.by_ref().take(BATCH), arrival, None);
                if is_ahead(&self.engine.services, &self.queue) {
                    block_on(catch_up(&self.engine.services, &self.queue));
                }
            }
        }
    }

    fn drain(&mut self, count: u64) {
        let spec = ConsumerSpec { prefetch: PREFETCH, ..ConsumerSpec::default() };
        let mut consumer = block_on(self.queue.subscribe(spec)).unwrap();
        let mut acks = Acks::default();
        let mut left = count;
        if self.case == Case::StuckKey {
            let first = next(&mut consumer);
            // A fetch is answered once there is nothing left to pass over.
            assert!(block_on(self.queue.get(false)).unwrap().is_none());
            consumer.acker().ack(first);
            left -= 1;
        }
        // In a thousand steps, so that messages are consumed as they fall due.
        for step in (0..if self.case == Case::Delays { 1000 } else { 1 }).rev() {
            self.clock.advance(Duration::from_millis(MAX_DELAY_MS / 1000));
            while left > 0 && (step == 0 || left > step * count / 1000 + count / 100) {
                acks.add(next(&mut consumer));
                left -= 1;
                if !consumer.is_ready() {
                    consumer.acker().ack_all(&mut acks);
                }
            }
        }
        assert_eq!(block_on(self.queue.stats()).unwrap().unacked, 0);
    }
}

fn next(consumer: &mut Subscription) -> Entry {
    let ready = consumer.try_next().unwrap();
    ready.unwrap_or_else(|| block_on(std::future::poll_fn(|task| consumer.poll_next(task.waker()))).unwrap())
}
