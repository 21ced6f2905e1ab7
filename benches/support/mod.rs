//! Runs contenders by turns, and takes processor time beside wall time. Criterion does neither, and on a
//! shared machine only the ratio of neighbouring runs can be trusted.
//!
//! `scripts/compare` builds this folder against other revisions, so it uses only `rustix` and the public API
//! of the first release.

pub mod cases;

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

const USAGE: &str = "arguments: [PART OF A NAME...] [--one-core] [--rounds N] [--test]";
/// How long a contender runs in each round, at least.
const SLICE: Duration = Duration::from_millis(100);
/// The messages in a run that only shows that the benchmark works.
const TEST_COUNT: u64 = 256;

/// The nanoseconds that one message took.
#[derive(Clone, Copy)]
pub struct Cost {
    /// On the clock.
    pub wall_ns: f64,
    /// On all threads together, in user and system time.
    pub cpu_ns: f64,
}

/// Passes as many messages as it is told, and leaves its preparations out of the cost.
pub type Run<'a> = &'a dyn Fn(u64) -> Cost;

/// What the command line asks for.
pub struct Options {
    /// How many times each contender has its turn.
    pub rounds: usize,
    /// Whether to run briefly, and measure nothing.
    pub is_test: bool,
    /// Whether all threads share one core.
    pub is_one_core: bool,
    filters: Vec<String>,
}

impl Options {
    /// Call it before any thread is started, as `--one-core` binds only this one and those that it starts.
    pub fn from_args(rounds: usize) -> Options {
        // `cargo bench` passes `--bench`, and `cargo test --benches` passes nothing.
        let is_test = std::env::args().len() == 1;
        let mut options = Options { rounds, is_test, is_one_core: false, filters: Vec::new() };
        let mut arguments = std::env::args().skip(1);
        while let Some(argument) = arguments.next() {
            match &*argument {
                "--bench" => {}
                "--test" => options.is_test = true,
                "--one-core" => options.is_one_core = true,
                "--rounds" => {
                    let rounds =
                        arguments.next().and_then(|text| text.parse().ok()).filter(|rounds| *rounds > 0);
                    options.rounds = rounds.unwrap_or_else(|| exit_with(USAGE));
                }
                flag if flag.starts_with('-') => exit_with(USAGE),
                _ => options.filters.push(argument),
            }
        }
        if options.is_test {
            options.rounds = 1;
        }
        if options.is_one_core {
            keep_to_one_core();
        }
        options
    }

    /// Whether the case of this name is to run.
    pub fn wants(&self, name: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|filter| name.contains(filter))
    }

    /// The cost of each of `runs` in each round. A run has `count` messages, and is repeated to fill its turn.
    pub fn by_turns(&self, count: u64, runs: &[Run<'_>]) -> Vec<Vec<Cost>> {
        let mut costs: Vec<Vec<Cost>> = vec![Vec::new(); runs.len()];
        for round in 0..self.rounds {
            for index in (0..runs.len()).map(|place| (place + round) % runs.len()) {
                costs[index].push(if self.is_test {
                    runs[index](TEST_COUNT)
                } else {
                    fill_slice(runs[index], count)
                });
            }
        }
        costs
    }

    /// Prints the line that criterion ends a test with.
    pub fn finish(self) {
        if self.is_test {
            println!("Success");
        }
    }
}

fn fill_slice(run: Run<'_>, count: u64) -> Cost {
    let (start, mut costs) = (Instant::now(), Vec::new());
    while costs.is_empty() || start.elapsed() < SLICE {
        costs.push(run(count));
    }
    let mean = |figure: fn(&Cost) -> f64| costs.iter().map(figure).sum::<f64>() / costs.len() as f64;
    Cost { wall_ns: mean(|cost| cost.wall_ns), cpu_ns: mean(|cost| cost.cpu_ns) }
}

impl Cost {
    /// Times `work`, which passes `count` messages.
    pub fn of(count: u64, work: impl FnOnce()) -> Cost {
        let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
        let (cpu_before, start) = (cpu_time(), Instant::now());
        work();
        let each = |time: Duration| time.as_nanos() as f64 / count as f64;
        Cost { wall_ns: each(start.elapsed()), cpu_ns: each(cpu_time() - cpu_before) }
    }

    /// The median of each figure.
    pub fn median(costs: &[Cost]) -> Cost {
        let of = |figure: fn(&Cost) -> f64| quantile(costs.iter().map(figure), 0.5);
        Cost { wall_ns: of(|cost| cost.wall_ns), cpu_ns: of(|cost| cost.cpu_ns) }
    }
}

/// The figure that `share` of the others are below: 0 gives the least, and 1 the most.
pub fn quantile(figures: impl Iterator<Item = f64>, share: f64) -> f64 {
    let mut figures: Vec<f64> = figures.collect();
    let index = ((figures.len() - 1) as f64 * share).round() as usize;
    *figures.select_nth_unstable_by(index, f64::total_cmp).1
}

/// Begins a table in Markdown, whose first column has labels and whose others have figures.
pub fn print_heading(cells: &[&str]) {
    println!("\n| {} |\n| --- |{}", cells.join(" | "), " ---: |".repeat(cells.len() - 1));
}

#[cfg(target_os = "linux")]
fn keep_to_one_core() {
    let mut only = rustix::thread::CpuSet::new();
    only.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &only).unwrap();
}

#[cfg(not(target_os = "linux"))]
fn keep_to_one_core() {
    exit_with("--one-core needs Linux");
}

fn exit_with(text: &str) -> ! {
    eprintln!("{text}");
    std::process::exit(2)
}
