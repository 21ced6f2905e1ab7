//! A consumer's ring beside a bounded crossbeam channel, with items the size of a queue's entries.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput};
use crossbeam_utils::Backoff;
use leveret::internals::{Measure, ring};

const SLOTS: u32 = 256;

struct Item([u64; 7]);

impl Measure for Item {
    fn memory_bytes(&self) -> u64 {
        size_of::<Item>() as u64
    }

    fn body_bytes(&self) -> u64 {
        0
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for (name, two_threads) in [("ring, one thread", false), ("ring, two threads", true)] {
        let mut group = criterion.benchmark_group(name);
        group.throughput(Throughput::Elements(1));
        group.bench_function("leveret", |bencher| {
            bencher.iter_custom(|count| {
                let (writer, mut reader) = ring::<Item>(SLOTS, None);
                pass(
                    count,
                    two_threads,
                    move |item| writer.ring().send(|| item, false, || true).ok().map(drop),
                    move || reader.pop().map(|(item, _)| item),
                )
            });
        });
        group.bench_function("crossbeam-channel", |bencher| {
            bencher.iter_custom(|count| {
                let (sender, receiver) = crossbeam_channel::bounded::<Item>(SLOTS as usize);
                pass(
                    count,
                    two_threads,
                    move |item| sender.try_send(item).ok(),
                    move || receiver.try_recv().ok(),
                )
            });
        });
    }
    criterion.final_summary();
}

/// Times `count` items from `push` to `pop`. Neither side ever parks.
fn pass(
    count: u64,
    two_threads: bool,
    mut push: impl FnMut(Item) -> Option<()> + Send,
    mut pop: impl FnMut() -> Option<Item>,
) -> Duration {
    let mut send = move |number| until(|| push(black_box(Item([number; 7]))));
    let mut receive = |number| assert_eq!(black_box(until(&mut pop)).0[0], number);
    let start = Instant::now();
    if two_threads {
        thread::scope(|scope| {
            scope.spawn(move || (0..count).for_each(send));
            (0..count).for_each(receive);
        });
    } else {
        for number in 0..count {
            send(number);
            receive(number);
        }
    }
    start.elapsed()
}

fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let backoff = Backoff::new();
    loop {
        match attempt() {
            Some(value) => return value,
            None => backoff.snooze(),
        }
    }
}
