//! What fairness, rate limits, latest values and searches cost, judged against their targets.
//!
//! Costs are processor time of the whole process, for building, publishing and consuming a message. The targets are
//! ratios of long runs, so this benchmark does without criterion. An argument picks the cases whose names contain it,
//! and `--test` runs each with a few messages and judges nothing.

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use fastrand::Rng;
use leveret::{Engine, Filter, ManualClock, Message, Queue};
use rustix::time::{ClockId, clock_gettime};
use tempfile::TempDir;

const TENANTS: u32 = 10_000;
const BATCH: usize = 100;
const HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Case {
    Plain,
    Fair,
    Concurrency,
    /// A limit that is never reached.
    Rate,
    /// Each value comes about twice.
    Latest,
    DeliverAt,
    Pause,
    /// Each takes every second message.
    Remove,
    Redrive,
}

struct Bench {
    case: Case,
    queue: Queue,
    engine: Engine,
    clock: ManualClock,
    body: Vec<u8>,
    _folder: Option<TempDir>,
}

/// Prints figures, and remembers whether any has missed its target.
struct Judge {
    /// A million, except in a test.
    many: usize,
    filter: String,
    has_missed: bool,
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let is_test = arguments.contains(&"--test".into());
    if !is_test && !arguments.contains(&"--bench".into()) {
        return ExitCode::SUCCESS;
    }
    let filter = arguments.into_iter().find(|argument| !argument.starts_with('-')).unwrap_or_default();
    let mut judge = Judge { many: if is_test { 2000 } else { 1_000_000 }, filter, has_missed: false };
    // First, while the allocator has nothing to spare.
    judge.run("disk/fair memory", fair_memory);
    judge.run("disk/find", find);
    judge.run("disk/newcomer", newcomer);
    for (place, on_disk) in [("memory", false), ("disk", true)] {
        judge.run(&format!("{place}/fair rate"), |many| {
            let [plain, fair] = [Case::Plain, Case::Fair].map(|case| cost_ns(case, on_disk, many));
            (
                format!(
                    "{fair:.0} ns, plain {plain:.0} ns: {:.2} of the plain rate (at least 0.6)",
                    plain / fair
                ),
                plain / fair >= 0.6,
            )
        });
        use Case::*;
        for case in [Fair, Concurrency, Rate, Latest, DeliverAt, Pause, Remove, Redrive] {
            judge.run(&format!("{place}/growth {case:?}"), |many| {
                let [few, many] = [many / 10, many].map(|count| cost_ns(case, on_disk, count));
                let times = 10.0 * many / few;
                (format!("{few:.0} ns, then {many:.0} ns: ten times the messages take {times:.1} times (at most 15)"), times <= 15.0)
            });
        }
    }
    for (rate, seconds) in
        [(0.5, 20.0), (50.0, 5.0), (50_000.0, 5.0)].into_iter().skip(if is_test { 2 } else { 0 })
    {
        judge.run(&format!("rate {rate}"), |_| meet_rate(rate, if is_test { 0.01 } else { seconds }));
    }
    if is_test {
        println!("Success");
    }
    if judge.has_missed && !is_test { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

impl Judge {
    fn run(&mut self, name: &str, measure: impl FnOnce(usize) -> (String, bool)) {
        if name.contains(&self.filter) {
            let (figures, holds) = measure(self.many);
            println!("steering/{name:<26} {figures}  {}", if holds { "ok" } else { "MISSED" });
            self.has_missed |= !holds;
        }
    }
}

/// The memory that a second `many` messages add to a fair queue on disk.
fn fair_memory(many: usize) -> (String, bool) {
    let bench = Bench::new(Case::Fair, true);
    bench.fill(many);
    let before = anonymous_bytes();
    bench.fill(many);
    let each = (anonymous_bytes() - before) / many as f64;
    (
        format!(
            "{each:.1} bytes for each waiting message (at most 24); {:.0} MiB in all for the first",
            before / 1048576.0
        ),
        each <= 24.0,
    )
}

fn newcomer(many: usize) -> (String, bool) {
    let bench = Bench::new(Case::Fair, true);
    bench.publish((0..many).map(|_| bench.message(0, 0)));
    bench.queue.publish(bench.message(1, 0)).unwrap();
    let (mut worker, start) = (bench.queue.consumer().prefetch(1).start().unwrap(), Instant::now());
    let mut is_next = || {
        let delivery = worker.recv().unwrap();
        let is_newcomer = delivery.message().header("tenant") == Some(1.into());
        delivery.ack();
        is_newcomer
    };
    let place = (1..=many + 1).find(|_| is_next()).unwrap();
    (format!("delivery number {place} (at most 2), after {:.1?}", start.elapsed()), place <= 2)
}

/// A find that matches nothing, beside a consumer that takes a message every millisecond, and then a drain.
fn find(many: usize) -> (String, bool) {
    let bench = Bench::new(Case::Plain, true);
    bench.fill(many);
    let (is_done, before) = (AtomicBool::new(false), anonymous_bytes());
    let (finding, (longest_wait, most_bytes)) = std::thread::scope(|scope| {
        let consumer = scope.spawn(|| {
            let (mut worker, mut longest, mut most) =
                (bench.queue.consumer().prefetch(1).start().unwrap(), Duration::ZERO, before);
            for _ in (0..many / 2).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                let start = Instant::now();
                worker.recv().unwrap().ack();
                (longest, most) = (longest.max(start.elapsed()), most.max(anonymous_bytes()));
                std::thread::sleep(Duration::from_millis(1));
            }
            (longest, most)
        });
        let start = Instant::now();
        assert_eq!(bench.queue.find(&Filter::new().body_contains("needle"), 10).unwrap().matched, 0);
        is_done.store(true, Ordering::Relaxed);
        (start.elapsed(), consumer.join().unwrap())
    });
    let start = Instant::now();
    bench.drain();
    let (times, mib) = (finding.div_duration_f64(start.elapsed()), (most_bytes - before) / 1048576.0);
    let figures = format!("{finding:.2?}: {times:.2} times a drain (at most 2), {mib:.0} MiB (at most 64)");
    let is_met = times <= 2.0 && mib <= 64.0 && longest_wait < Duration::from_millis(50);
    (format!("{figures}, a consumer waited {longest_wait:.1?} (under 50 ms)"), is_met)
}

/// On the real clock. The bound is checked where the consumer is, so its own delays count against it.
fn meet_rate(rate: f64, seconds: f64) -> (String, bool) {
    let (burst, count) = ((rate / 10.0).max(1.0) as usize, (rate * seconds) as usize);
    let queue = Engine::in_memory().queue("jobs").max_delivery_rate(rate).declare().unwrap();
    queue.publish_batch(vec!["job"; burst + count]).unwrap();
    let (start, mut worker) = (Instant::now(), queue.consumer().auto_ack(true).start().unwrap());
    let times: Vec<f64> =
        (0..burst + count).map(|_| worker.recv().map(|_| start.elapsed().as_secs_f64()).unwrap()).collect();
    let met = count as f64 / times[burst + count - 1] / rate;
    // How much too short the worst stretch is for its messages.
    let (mut latest_lag, mut early) = (f64::MIN, 0.0_f64);
    for (index, time) in times.iter().enumerate() {
        let lag = time - index as f64 / rate;
        latest_lag = latest_lag.max(lag);
        early = early.max(latest_lag - lag - (burst - 1) as f64 / rate);
    }
    let figures = format!(
        "{:.2}% of the rate (98 to 102), {:.2} ms past the bound at worst (under 5)",
        met * 100.0,
        early * 1000.0
    );
    (figures, (met - 1.0).abs() <= 0.02 && early < 0.005)
}

/// The cost of one message, the best of three runs unless they are long.
fn cost_ns(case: Case, on_disk: bool, count: usize) -> f64 {
    let run = |_| {
        let (bench, start) = (Bench::new(case, on_disk), processor_time());
        bench.fill(count);
        let (queue, half) = (&bench.queue, Filter::new().header("half", 1));
        match case {
            Case::DeliverAt => bench.clock.advance(3 * HOUR),
            Case::Pause => queue.resume().unwrap(),
            Case::Remove => assert_eq!(queue.remove(&half).unwrap(), count as u64 / 2),
            Case::Redrive => assert_eq!(
                queue.redrive_to(&half, &bench.engine.queue("moved").declare().unwrap()).unwrap().moved,
                count as u64 / 2
            ),
            _ => {}
        }
        bench.drain();
        (processor_time() - start).as_nanos() as f64 / count as f64
    };
    (0..if on_disk && count != 100_000 { 1 } else { 3 }).map(run).fold(f64::MAX, f64::min)
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// The anonymous memory of the whole process. It is not a number unless Linux tells it.
fn anonymous_bytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB")?.trim().parse().ok());
    kib.unwrap_or(f64::NAN) * 1024.0
}

impl Bench {
    /// Bodies have 64 bytes in memory, and 1 KiB on disk.
    fn new(case: Case, on_disk: bool) -> Bench {
        // Under `target`, as the system's temporary folder is often in memory.
        let folder = on_disk.then(|| tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        let clock = ManualClock::new();
        let builder = Engine::builder().clock(&clock).memory_limit(4 << 30);
        let engine = match &folder {
            Some(folder) => builder.open(folder.path()).unwrap(),
            None => builder.in_memory().unwrap(),
        };
        let queue = match (case, engine.queue("jobs")) {
            (Case::Fair, queue) => queue.fair_by_header("tenant"),
            (Case::Concurrency, queue) => queue.order_by_header("tenant").key_concurrency(4),
            (Case::Rate, queue) => queue.max_delivery_rate(1e9),
            (Case::Latest, queue) => queue.latest_by_header("tenant"),
            (_, queue) => queue,
        };
        let queue = queue.declare().unwrap();
        if case == Case::Pause {
            queue.pause().unwrap();
        }
        Bench { case, queue, engine, clock, body: vec![7; if on_disk { 1024 } else { 64 }], _folder: folder }
    }

    fn message(&self, tenant: u32, index: usize) -> Message {
        let builder = Message::builder(&self.body[..]).header("tenant", tenant);
        let builder = match self.case {
            Case::DeliverAt => builder.deliver_at(SystemTime::now() + HOUR + HOUR / TENANTS * tenant),
            Case::Remove | Case::Redrive => builder.header("half", index as u32 % 2),
            _ => builder,
        };
        builder.build().unwrap()
    }

    /// The tenants come in random order.
    fn fill(&self, count: usize) {
        let (mut random, tenants) =
            (Rng::with_seed(1), if self.case == Case::Latest { count as u32 / 2 } else { TENANTS });
        self.publish((0..count).map(|index| self.message(random.u32(..tenants), index)));
    }

    fn publish(&self, messages: impl Iterator<Item = Message>) {
        let mut messages = messages.peekable();
        while messages.peek().is_some() {
            self.queue.publish_batch(messages.by_ref().take(BATCH)).unwrap();
        }
    }

    fn drain(&self) {
        let counts = self.queue.counts().unwrap();
        let mut worker = self.queue.consumer().prefetch(BATCH as u32).start().unwrap();
        (0..counts.ready + counts.delayed).for_each(|_| worker.recv().unwrap().ack());
    }
}
