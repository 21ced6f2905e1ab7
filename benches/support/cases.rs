//! The ways in which threads hand work to one another, for any contender. Each checks that nothing is lost.

use std::hint::black_box;
use std::thread;

use leveret::{Engine, ExchangeKind, Queue};

use super::Cost;

const PREFETCH: u32 = 256;
const BATCH: usize = 64;
const WORKERS: usize = 4;
/// The number of a message that stops its worker.
const STOP: u64 = u64::MAX;

/// A message's number, and padding.
pub type Body = [u8; 16];

/// A way to hand bodies to workers. Each worker is a function that takes one body, and returns its number.
pub trait Contender {
    /// A function that publishes, and `workers` that share what it sends.
    fn shared(workers: usize) -> (impl Fn(&Body) + Send + Sync, Vec<impl FnMut() -> u64 + Send>);

    /// A function that publishes, and `workers` that each get all that it sends.
    fn to_each(workers: usize) -> (impl Fn(&Body), Vec<impl FnMut() -> u64>) {
        let (senders, workers): (Vec<_>, Vec<_>) = (0..workers).map(|_| Self::shared(1)).unzip();
        (
            move |body: &Body| senders.iter().for_each(|send| send(body)),
            workers.into_iter().flatten().collect(),
        )
    }

    /// A function that publishes several bodies, and one worker.
    fn in_batches() -> (impl Fn(&[Body]), impl FnMut() -> u64 + Send) {
        let (send, mut workers) = Self::shared(1);
        (move |bodies: &[Body]| bodies.iter().for_each(&send), workers.remove(0))
    }
}

/// One workload, for one contender.
pub struct Case {
    /// What picks it on the command line.
    pub name: &'static str,
    /// What it is, in a few words.
    pub text: &'static str,
    /// The messages in one run. They are few, so that a publisher that is ahead cannot reach the memory limit.
    pub count: u64,
    /// Passes that many.
    pub run: fn(u64) -> Cost,
}

/// Every workload.
pub fn all<C: Contender>() -> [Case; 7] {
    let case = |name, text, count, run| Case { name, text, count, run };
    [
        case("solo", "one thread does it all", 200_000, solo::<C>),
        case("stream", "a publisher and a worker", 200_000, workers::<C, 1>),
        case("batches", "the same, published 64 at a time", 200_000, batches::<C>),
        case("workers", "a publisher and four workers", 200_000, workers::<C, WORKERS>),
        case("publishers", "two publishers and a worker", 200_000, publishers::<C>),
        case("topic", "one thread, to all of four subscribers", 50_000, topic::<C>),
        case("round-trip", "there and back between two threads", 5000, round_trip::<C>),
    ]
}

/// A queue of the library. Its workers ack each message.
pub struct Leveret;

impl Contender for Leveret {
    fn shared(workers: usize) -> (impl Fn(&Body) + Send + Sync, Vec<impl FnMut() -> u64 + Send>) {
        let jobs = Engine::in_memory().queue("jobs").declare().unwrap();
        let workers = (0..workers).map(|_| worker_of(&jobs)).collect();
        (move |body: &Body| jobs.publish(&body[..]).unwrap(), workers)
    }

    fn to_each(workers: usize) -> (impl Fn(&Body), Vec<impl FnMut() -> u64>) {
        let engine = Engine::in_memory();
        let prices = engine.exchange("prices", ExchangeKind::Topic).declare().unwrap();
        let subscriber = |number| {
            let queue = engine.queue(format!("subscriber {number}")).declare().unwrap();
            prices.bind(&queue, "metals.*").unwrap();
            worker_of(&queue)
        };
        let workers = (0..workers).map(subscriber).collect();
        (move |body: &Body| _ = prices.publish("metals.tin", &body[..]).unwrap(), workers)
    }

    fn in_batches() -> (impl Fn(&[Body]), impl FnMut() -> u64 + Send) {
        let jobs = Engine::in_memory().queue("jobs").declare().unwrap();
        let worker = worker_of(&jobs);
        (move |bodies: &[Body]| jobs.publish_batch(bodies.iter().map(|body| &body[..])).unwrap(), worker)
    }
}

fn worker_of(queue: &Queue) -> impl FnMut() -> u64 + Send + use<> {
    let mut consumer = queue.consumer().prefetch(PREFETCH).start().unwrap();
    move || {
        let job = consumer.recv().unwrap();
        let number = number_of(job.body());
        job.ack();
        number
    }
}

/// The number at the start of a body.
pub fn number_of(body: &[u8]) -> u64 {
    u64::from_le_bytes(*body.first_chunk().unwrap())
}

fn body_of(number: u64) -> Body {
    black_box(u128::from(number).to_le_bytes())
}

fn solo<C: Contender>(count: u64) -> Cost {
    let (publish, mut workers) = C::shared(1);
    Cost::of(count, || {
        for number in 0..count {
            publish(&body_of(number));
            assert_eq!(workers[0](), number);
        }
    })
}

fn workers<C: Contender, const COUNT: usize>(count: u64) -> Cost {
    let (publish, workers) = C::shared(COUNT);
    Cost::of(count, || {
        thread::scope(|scope| {
            // A worker that stops gives back what else it had prefetched, so each gets one of the stops.
            let taken = |take| std::iter::repeat_with(take).take_while(|number| *number != STOP).count();
            let threads = Vec::from_iter(workers.into_iter().map(|take| scope.spawn(move || taken(take))));
            (0..count).chain([STOP; COUNT]).for_each(|number| publish(&body_of(number)));
            assert_eq!(threads.into_iter().map(|thread| thread.join().unwrap() as u64).sum::<u64>(), count);
        });
    })
}

fn batches<C: Contender>(count: u64) -> Cost {
    let ((publish, mut take), count) = (C::in_batches(), count.next_multiple_of(BATCH as u64));
    Cost::of(count, || {
        thread::scope(|scope| {
            scope.spawn(move || (0..count).for_each(|number| assert_eq!(take(), number)));
            for first in (0..count).step_by(BATCH) {
                publish(&std::array::from_fn::<Body, BATCH, _>(|offset| body_of(first + offset as u64)));
            }
        });
    })
}

fn publishers<C: Contender>(count: u64) -> Cost {
    let (publish, mut workers) = C::shared(1);
    Cost::of(count, || {
        thread::scope(|scope| {
            for half in [0..count / 2, count / 2..count] {
                scope.spawn(|| half.for_each(|number| publish(&body_of(number))));
            }
            assert_eq!((0..count).map(|_| workers[0]()).sum::<u64>(), count * (count - 1) / 2);
        });
    })
}

fn topic<C: Contender>(count: u64) -> Cost {
    let (publish, mut subscribers) = C::to_each(WORKERS);
    Cost::of(count, || {
        for number in 0..count {
            publish(&body_of(number));
            subscribers.iter_mut().for_each(|take| assert_eq!(take(), number));
        }
    })
}

fn round_trip<C: Contender>(count: u64) -> Cost {
    let ((ping, mut pinged), (pong, mut ponged)) = (C::shared(1), C::shared(1));
    Cost::of(count, || {
        thread::scope(|scope| {
            scope.spawn(|| (0..count).for_each(|_| pong(&body_of(pinged[0]()))));
            for number in 0..count {
                ping(&body_of(number));
                assert_eq!(ponged[0](), number);
            }
        });
    })
}
