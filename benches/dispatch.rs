//! A message's whole way through the library: publish, receive and ack. Beside it is an unbounded
//! crossbeam channel of boxed bodies, which has no acks, prefetch or redelivery and so does less.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput};
use leveret::{Delivery, Engine, Message};

const BODY: &[u8] = &[7; 16];
/// The most messages in one run, so that a publisher that is ahead cannot reach the memory limit.
const RUN: u64 = 200_000;

/// A way to hand bodies to workers.
trait Contender {
    /// A function that publishes, and `workers` that each take one body and return whether it was empty.
    fn start(workers: usize) -> (impl Fn(&[u8]) + Send, Vec<impl FnMut() -> bool + Send>);
}

struct Leveret;
struct Channel;

impl Contender for Leveret {
    fn start(workers: usize) -> (impl Fn(&[u8]) + Send, Vec<impl FnMut() -> bool + Send>) {
        let jobs = Engine::in_memory().queue("jobs").declare().unwrap();
        let worker = |_| {
            let mut consumer = jobs.consumer().prefetch(256).start().unwrap();
            move || {
                let job = consumer.recv().unwrap();
                let is_empty = black_box(job.body()).is_empty();
                job.ack();
                is_empty
            }
        };
        let workers = (0..workers).map(worker).collect();
        (move |body: &[u8]| jobs.publish(body).unwrap(), workers)
    }
}

impl Contender for Channel {
    fn start(workers: usize) -> (impl Fn(&[u8]) + Send, Vec<impl FnMut() -> bool + Send>) {
        let (sender, receiver) = crossbeam_channel::unbounded::<Box<[u8]>>();
        let worker = |_| {
            let receiver = receiver.clone();
            move || black_box(receiver.recv().unwrap()).is_empty()
        };
        let workers = (0..workers).map(worker).collect();
        (move |body: &[u8]| sender.send(body.into()).unwrap(), workers)
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let mut compare = |name: &str, runs: [fn(u64) -> Duration; 2]| {
        let mut group = criterion.benchmark_group(name);
        group.throughput(Throughput::Elements(1));
        for (name, run) in ["leveret", "crossbeam-channel"].into_iter().zip(runs) {
            let in_runs =
                |count: u64| (0..count).step_by(RUN as usize).map(|done| run(RUN.min(count - done))).sum();
            group.bench_function(name, |bencher| bencher.iter_custom(in_runs));
        }
    };
    compare("dispatch, one thread", [solo::<Leveret>, solo::<Channel>]);
    compare("dispatch, one worker", [stream::<Leveret, 1>, stream::<Channel, 1>]);
    compare("dispatch, four workers", [stream::<Leveret, 4>, stream::<Channel, 4>]);
    compare("dispatch, round trip", [round_trip::<Leveret>, round_trip::<Channel>]);
    let mut group = criterion.benchmark_group("dispatch, a queue for each thread");
    for threads in [1, 2] {
        group.throughput(Throughput::Elements(threads));
        group.bench_function(threads.to_string(), |bencher| {
            bencher.iter_custom(|count| apart(threads, count))
        });
    }
    group.finish();
    let mut group = criterion.benchmark_group("dispatch, what is passed");
    group.throughput(Throughput::Elements(1));
    for (name, workers) in [("one thread", 0), ("one worker", 1)] {
        group.bench_function(format!("a body of 16 bytes, {name}"), |bencher| {
            bencher.iter_custom(|count| passing(workers, count, || BODY.into(), |job| job.body()[0].into()))
        });
        group.bench_function(format!("a value of 64 bytes, {name}"), |bencher| {
            let read = |job: &Delivery| job.value::<[u64; 8]>().unwrap()[0];
            bencher.iter_custom(|count| passing(workers, count, || Message::from_value([7_u64; 8]), read))
        });
    }
    group.finish();
    criterion.final_summary();
}

/// Passes what `make` gives to `read`, on this thread if there are no `workers`.
fn passing(
    workers: usize,
    count: u64,
    make: impl Fn() -> Message,
    read: impl Fn(&Delivery) -> u64 + Sync,
) -> Duration {
    let run = |count: u64| {
        let jobs = Engine::in_memory().queue("jobs").declare().unwrap();
        let mut consumer = jobs.consumer().prefetch(256).start().unwrap();
        let mut take = || {
            let job = consumer.recv().unwrap();
            black_box(read(&job));
            job.ack();
        };
        let (publish, start) = (|| jobs.publish(black_box(make())).unwrap(), Instant::now());
        if workers == 0 {
            for _ in 0..count {
                publish();
                take();
            }
        } else {
            thread::scope(|scope| {
                scope.spawn(|| (0..count).for_each(|_| take()));
                (0..count).for_each(|_| publish());
            });
        }
        start.elapsed()
    };
    (0..count).step_by(RUN as usize).map(|done| run(RUN.min(count - done))).sum()
}

/// Each thread publishes, receives and acks on a queue of its own, all in one engine.
fn apart(threads: u64, count: u64) -> Duration {
    let engine = Engine::in_memory();
    let start = Instant::now();
    thread::scope(|scope| {
        for number in 0..threads {
            let jobs = engine.queue(format!("jobs-{number}")).declare().unwrap();
            let mut consumer = jobs.consumer().start().unwrap();
            scope.spawn(move || {
                for _ in 0..count {
                    jobs.publish(black_box(BODY)).unwrap();
                    consumer.recv().unwrap().ack();
                }
            });
        }
    });
    start.elapsed()
}

fn solo<C: Contender>(count: u64) -> Duration {
    let (publish, mut workers) = C::start(1);
    let start = Instant::now();
    for _ in 0..count {
        publish(black_box(BODY));
        workers[0]();
    }
    start.elapsed()
}

fn stream<C: Contender, const WORKERS: usize>(count: u64) -> Duration {
    let (publish, workers) = C::start(WORKERS);
    let start = Instant::now();
    thread::scope(|scope| {
        for mut work in workers {
            scope.spawn(move || while !work() {});
        }
        (0..count).for_each(|_| publish(black_box(BODY)));
        // An empty body stops a worker. One that stops gives back the others that it had prefetched.
        (0..WORKERS).for_each(|_| publish(&[]));
    });
    start.elapsed()
}

fn round_trip<C: Contender>(count: u64) -> Duration {
    let ((ping, mut pinged), (pong, mut ponged)) = (C::start(1), C::start(1));
    let start = Instant::now();
    thread::scope(|scope| {
        scope.spawn(move || {
            for _ in 0..count {
                pinged[0]();
                pong(BODY);
            }
        });
        for _ in 0..count {
            ping(BODY);
            ponged[0]();
        }
    });
    start.elapsed()
}
