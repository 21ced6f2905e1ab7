//! The tail of the time from publish to receipt, between threads: two publishers each send 256 bytes at a
//! steady pace to one consumer that acks. Criterion times the whole run, and the percentiles follow it.
//!
//! The publishers sleep between messages, so three threads fit on two cores.

use std::thread;
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode};
use leveret::{Engine, Wait};

const PUBLISHERS: u64 = 2;
const BODY_BYTES: usize = 256;
const PAUSE: Duration = Duration::from_micros(50);

fn main() {
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    let mut compare = |name: &str, run: &dyn Fn(u64) -> Vec<Duration>| {
        let mut times: Vec<Duration> = Vec::new();
        let mut group = criterion.benchmark_group("paced");
        group.sampling_mode(SamplingMode::Flat);
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|count| {
                let start: Instant = Instant::now();
                times.extend(run(count));
                start.elapsed()
            });
        });
        group.finish();
        report(name, times);
    };
    compare("leveret", &|count| through_queue(Wait::SpinThenPark, count));
    compare("leveret, spinning", &|count| through_queue(Wait::Spin, count));
    compare("crossbeam-channel", &through_channel);
    criterion.final_summary();
}

fn through_queue(wait: Wait, count: u64) -> Vec<Duration> {
    let jobs = Engine::in_memory().queue("jobs").declare().unwrap();
    let mut consumer = jobs.consumer().wait(wait).start().unwrap();
    let receive = || {
        let delivery = consumer.recv().unwrap();
        let stamp: u64 = stamp_of(delivery.body());
        delivery.ack();
        stamp
    };
    paced(count, |body| jobs.publish(body).unwrap(), receive)
}

fn through_channel(count: u64) -> Vec<Duration> {
    let (sender, receiver) = crossbeam_channel::unbounded::<Box<[u8]>>();
    paced(count, |body| sender.send(body.into()).unwrap(), || stamp_of(&receiver.recv().unwrap()))
}

fn stamp_of(body: &[u8]) -> u64 {
    u64::from_le_bytes(*body.first_chunk().unwrap())
}

/// Returns the time that each message took.
fn paced(count: u64, publish: impl Fn(&[u8]) + Sync, mut receive: impl FnMut() -> u64) -> Vec<Duration> {
    let start: Instant = Instant::now();
    thread::scope(|scope| {
        for _ in 0..PUBLISHERS {
            scope.spawn(|| {
                let mut body: [u8; BODY_BYTES] = [7; _];
                for _ in 0..count {
                    thread::sleep(PAUSE);
                    body[..8].copy_from_slice(&(start.elapsed().as_nanos() as u64).to_le_bytes());
                    publish(&body);
                }
            });
        }
        let next = |_| {
            let sent: Duration = Duration::from_nanos(receive());
            start.elapsed() - sent
        };
        (0..PUBLISHERS * count).map(next).collect()
    })
}

fn report(name: &str, mut times: Vec<Duration>) {
    times.sort_unstable();
    if let Some(most) = times.last() {
        let [p50, p99, p999] = [500, 990, 999].map(|thousandths| times[times.len() * thousandths / 1000]);
        println!(
            "{name}: p50 {p50:.1?}, p99 {p99:.1?}, p99.9 {p999:.1?}, maximum {most:.1?} of {}\n",
            times.len()
        );
    }
}
