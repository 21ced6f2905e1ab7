//! A message's whole way through the library: publish, receive and ack. Beside it are two unbounded channels
//! that carry the same 16 bytes inline. They have no acks, prefetch, routing or redelivery, and so do less.
//!
//! An argument picks the cases whose names contain it, and `--one-core` keeps all threads on one core.

pub mod support;

use std::hint::black_box;
use std::thread;

use leveret::{Delivery, Engine, Message};
use support::cases::{self, Body, Contender, Leveret, number_of};
use support::{Cost, Options, print_heading};

const BODY: &[u8] = &[7; 16];
const COUNT: u64 = 200_000;

/// Makes a contender of a channel's constructor.
macro_rules! channel {
    ($name:ident, $unbounded:path) => {
        struct $name;

        impl Contender for $name {
            fn shared(workers: usize) -> (impl Fn(&Body) + Send + Sync, Vec<impl FnMut() -> u64 + Send>) {
                let (sender, receiver) = $unbounded();
                let receivers = std::iter::repeat_n(receiver, workers);
                let workers = receivers.map(|receiver| move || number_of(&receiver.recv().unwrap()));
                (move |body: &Body| sender.send(*body).unwrap(), workers.collect())
            }
        }
    };
}

channel!(Crossbeam, crossbeam_channel::unbounded::<Body>);
channel!(Kanal, kanal::unbounded::<Body>);

fn main() {
    let options = Options::from_args(7);
    beside_channels(&options);
    alone(&options);
    options.finish();
}

fn beside_channels(options: &Options) {
    let unit = if options.is_one_core { "On one core, nanoseconds (CPU)" } else { "Nanoseconds (CPU)" };
    print_heading(&[unit, "Leveret", "crossbeam-channel", "kanal", "Leveret / best channel"]);
    let contenders = [cases::all::<Leveret>(), cases::all::<Crossbeam>(), cases::all::<Kanal>()];
    for (index, case) in contenders[0].iter().enumerate().filter(|(_, case)| options.wants(case.name)) {
        let costs = options.by_turns(case.count, &contenders.each_ref().map(|cases| &cases[index].run as _));
        let [leveret, crossbeam, kanal] = [0, 1, 2].map(|contender| Cost::median(&costs[contender]));
        println!(
            "| `{}`: {} | {} | {:.2} ({:.2}) |",
            case.name,
            case.text,
            [leveret, crossbeam, kanal].map(cell).join(" | "),
            leveret.wall_ns / crossbeam.wall_ns.min(kanal.wall_ns),
            leveret.cpu_ns / crossbeam.cpu_ns.min(kanal.cpu_ns),
        );
    }
}

/// The cases that set Leveret against itself.
fn alone(options: &Options) {
    print_heading(&["Nanoseconds (CPU)", "One thread", "Two threads"]);
    let row = |name: &str, run: &dyn Fn(u64, u64) -> Cost| {
        if options.wants(name) {
            let costs = options.by_turns(COUNT, &[&|count| run(1, count), &|count| run(2, count)]);
            println!("| {name} | {} | {} |", cell(Cost::median(&costs[0])), cell(Cost::median(&costs[1])));
        }
    };
    row("a queue for each thread", &apart);
    row("what is passed: a body of 16 bytes", &|threads, count| {
        passing(threads, count, || BODY.into(), |job| job.body()[0].into())
    });
    row("what is passed: a value of 64 bytes", &|threads, count| {
        passing(threads, count, || Message::from_value([7_u64; 8]), |job| job.value::<[u64; 8]>().unwrap()[0])
    });
}

fn cell(cost: Cost) -> String {
    format!("{:.0} ({:.0})", cost.wall_ns, cost.cpu_ns)
}

/// Passes what `make` gives to `read`, which runs on the second thread if there are two.
fn passing(
    threads: u64,
    count: u64,
    make: impl Fn() -> Message,
    read: impl Fn(&Delivery) -> u64 + Sync,
) -> Cost {
    let jobs = Engine::in_memory().queue("jobs").declare().unwrap();
    let mut consumer = jobs.consumer().prefetch(256).start().unwrap();
    let publish = || jobs.publish(black_box(make())).unwrap();
    let mut take = || {
        let job = consumer.recv().unwrap();
        black_box(read(&job));
        job.ack();
    };
    Cost::of(count, || {
        if threads == 1 {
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
    })
}

/// Each thread publishes, receives and acks on a queue of its own, all in one engine.
fn apart(threads: u64, count: u64) -> Cost {
    let engine = Engine::in_memory();
    Cost::of(threads * count, || {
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
    })
}
