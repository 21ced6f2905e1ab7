//! The tail of the time from publish to receipt, between threads: two publishers each send 256 bytes at a
//! steady pace to one consumer that acks. The channels carry the bytes inline.
//!
//! The publishers sleep between messages, so three threads fit on two cores. The processor time is that of
//! all three, and includes what the sleeps cost. `--one-core` keeps them on one core.

pub mod support;

use std::cell::RefCell;
use std::thread;
use std::time::{Duration, Instant};

use leveret::{Engine, Wait};
use support::cases::number_of;
use support::{Cost, Options, print_heading, quantile};

const PUBLISHERS: u64 = 2;
const COUNT: u64 = 4000;
const PAUSE: Duration = Duration::from_micros(50);

type Body = [u8; 256];
/// Passes as many messages as it is told, and adds the microseconds that each took to the list.
type Contender = fn(u64, &mut Vec<f64>) -> Cost;

const CONTENDERS: [(&str, Contender); 4] = [
    ("Leveret", |count, times| through_queue(Wait::SpinThenPark, count, times)),
    ("Leveret with `Wait::Spin`", |count, times| through_queue(Wait::Spin, count, times)),
    ("crossbeam-channel", |count, times| {
        let (sender, receiver) = crossbeam_channel::unbounded::<Body>();
        paced(count, times, |body| sender.send(*body).unwrap(), || number_of(&receiver.recv().unwrap()))
    }),
    ("kanal", |count, times| {
        let (sender, receiver) = kanal::unbounded::<Body>();
        paced(count, times, |body| sender.send(*body).unwrap(), || number_of(&receiver.recv().unwrap()))
    }),
];

fn main() {
    let options = Options::from_args(7);
    let wanted = CONTENDERS.into_iter().filter(|(name, _)| options.wants(name));
    let contenders = Vec::from_iter(wanted.map(|(name, run)| (name, run, RefCell::new(Vec::new()))));
    let runs =
        Vec::from_iter(contenders.iter().map(|(_, run, times)| |count| run(count, &mut times.borrow_mut())));
    let costs = options.by_turns(COUNT, &Vec::from_iter(runs.iter().map(|run| run as _)));
    let unit = if options.is_one_core { "On one core, microseconds" } else { "Microseconds" };
    print_heading(&[unit, "Median", "p99", "p99.9", "Maximum", "CPU a message"]);
    for ((name, _, times), costs) in contenders.iter().zip(costs) {
        let cell = |share| format!("{:.1}", quantile(times.borrow().iter().copied(), share));
        let cpu_us = Cost::median(&costs).cpu_ns / 1e3;
        println!("| {name} | {} | {cpu_us:.1} |", [0.5, 0.99, 0.999, 1.0].map(cell).join(" | "));
    }
    options.finish();
}

fn through_queue(wait: Wait, count: u64, times: &mut Vec<f64>) -> Cost {
    let jobs = Engine::in_memory().queue("jobs").declare().unwrap();
    let mut consumer = jobs.consumer().wait(wait).start().unwrap();
    let receive = || {
        let delivery = consumer.recv().unwrap();
        let sent_ns = number_of(delivery.body());
        delivery.ack();
        sent_ns
    };
    paced(count, times, |body| jobs.publish(&body[..]).unwrap(), receive)
}

/// Each body begins with the time of its publish, which `receive` returns.
fn paced(
    count: u64,
    times: &mut Vec<f64>,
    publish: impl Fn(&Body) + Sync,
    mut receive: impl FnMut() -> u64,
) -> Cost {
    let start = Instant::now();
    let now_ns = || start.elapsed().as_nanos() as u64;
    times.reserve(count as usize);
    Cost::of(count, || {
        thread::scope(|scope| {
            for _ in 0..PUBLISHERS {
                scope.spawn(|| {
                    let mut body: Body = [7; _];
                    for _ in 0..count / PUBLISHERS {
                        thread::sleep(PAUSE);
                        body[..8].copy_from_slice(&now_ns().to_le_bytes());
                        publish(&body);
                    }
                });
            }
            for _ in 0..count {
                let sent_ns = receive();
                times.push((now_ns() - sent_ns) as f64 / 1e3);
            }
        });
    })
}
