//! Seeds, a watchdog, and an account of every message. Its atomics are relaxed, so that they hide no
//! race from a sanitizer.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicUsize};
use std::sync::mpsc;
use std::thread::{self, Scope};
use std::time::Duration;

use fastrand::Rng;
use leveret::internals::engine::block_on;
use leveret::{Consumer, Delivery, Engine, Error, ErrorKind, Message, Queue, Wait};
use tempfile::TempDir;

/// Far beyond what a round takes, even under a sanitizer on a busy machine.
const STALL: Duration = Duration::from_secs(if cfg!(miri) { 3600 } else { 120 });

/// How many times to do something. Miri is about a thousand times slower.
pub const fn scaled(count: usize) -> usize {
    if cfg!(miri) { count / 50 } else { count }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name)
        .map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

/// One run of a test.
pub struct Round {
    pub random: Rng,
    seed: u64,
    failures: mpsc::Sender<Result<(), String>>,
}

/// Runs `test` once for each seed, and fails at the first panic or stall on any of its threads.
pub fn rounds(test: fn(&mut Round)) {
    let first = setting("LEVERET_STRESS_SEED", 0);
    for seed in first..first + setting("LEVERET_STRESS_ROUNDS", 2) {
        let (failures, outcome) = mpsc::channel();
        let mut round = Round { random: Rng::with_seed(seed), seed, failures };
        let runner = thread::spawn(move || {
            test(&mut round);
            round.failures.send(Ok(()))
        });
        match outcome.recv_timeout(STALL).unwrap_or(Err("it stalled".into())) {
            Ok(()) => drop(runner.join()),
            Err(why) => panic!("{why}, with LEVERET_STRESS_SEED={seed}"),
        }
    }
}

impl Drop for Round {
    fn drop(&mut self) {
        if thread::panicking() {
            drop(self.failures.send(Err("a check failed".into())));
        }
    }
}

impl Round {
    /// Starts a thread with choices of its own.
    pub fn spawn<'s>(&mut self, scope: &'s Scope<'s, '_>, part: impl FnOnce(&mut Rng) + Send + 's) {
        let round = Round { random: self.random.fork(), seed: self.seed, failures: self.failures.clone() };
        scope.spawn(move || {
            let mut round = round;
            part(&mut round.random);
        });
    }

    /// An engine in memory for an even seed, and on disk for an odd one, except under Miri.
    pub fn engine(&self) -> (Engine, Option<TempDir>) {
        let folder = (self.seed % 2 == 1 && !cfg!(miri)).then(|| tempfile::tempdir().unwrap());
        (folder.as_ref().map_or_else(Engine::in_memory, |folder| Engine::open(folder).unwrap()), folder)
    }
}

/// The message with this number. Bodies come in the sizes that lie inline, are copied, and are kept as given.
pub fn message(number: usize) -> Message {
    body(number).into()
}

fn body(number: usize) -> Vec<u8> {
    (number as u32).to_le_bytes().repeat(if number.is_multiple_of(97) {
        2000
    } else {
        [1, 3, 40][number % 3]
    })
}

/// Reads a delivery's number, and checks the rest of its body.
pub fn number(delivery: &Delivery) -> usize {
    let number = u32::from_le_bytes(delivery.body()[..4].try_into().unwrap()) as usize;
    assert!(delivery.body() == body(number), "message {number} is damaged");
    number
}

/// Publishes the numbers in order, in every way that there is.
pub fn publish_all(queue: &Queue, mut numbers: std::ops::Range<usize>, random: &mut Rng) {
    let mut receipts = Vec::new();
    while let Some(next) = numbers.next().map(message) {
        match random.u8(..16) {
            0 => {
                let more = numbers.by_ref().take(random.usize(..20)).map(message);
                queue.publish_batch([next].into_iter().chain(more)).unwrap();
            }
            1 => receipts.push(queue.publish_confirmed(next)),
            2 => block_on(queue.publish_async(next)).unwrap(),
            3 => queue.try_publish(next).or_else(|refused| queue.publish(refused.into_inner())).unwrap(),
            4 => queue.publish(next).map(|()| hesitate(random)).unwrap(),
            _ => queue.publish(next).unwrap(),
        }
    }
    receipts.into_iter().for_each(|receipt| receipt.wait().unwrap());
}

/// Now and then lets another thread in, even where there are few cores.
pub fn hesitate(random: &mut Rng) {
    if random.u8(..16) == 0 {
        thread::yield_now();
    }
}

pub fn any_wait(random: &mut Rng) -> Wait {
    if random.bool() { Wait::Park } else { Wait::SpinThenPark }
}

/// Waits as a thread or as a task.
pub fn receive(consumer: &mut Consumer, random: &mut Rng) -> Result<Delivery, Error> {
    if random.bool() { consumer.recv() } else { block_on(consumer.recv_async()) }
}

/// The next delivery, until the queue is deleted.
pub fn next(consumer: &mut Consumer, random: &mut Rng) -> Option<Delivery> {
    receive(consumer, random).inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Deleted)).ok()
}

const WAITING: u8 = 0;
const OUT: u8 = 1;
const ACKED: u8 = 2;

/// Where each message is.
pub struct Account {
    states: Vec<AtomicU8>,
    unacked: AtomicUsize,
}

impl Account {
    pub fn new(count: usize) -> Account {
        Account {
            states: (0..count).map(|_| AtomicU8::new(WAITING)).collect(),
            unacked: AtomicUsize::new(count),
        }
    }

    pub fn receive(&self, delivery: &Delivery) {
        let number = number(delivery);
        assert_eq!(self.states[number].swap(OUT, Relaxed), WAITING, "message {number} is delivered twice");
    }

    /// To be called before the delivery is handed back.
    pub fn give_back(&self, delivery: &Delivery) {
        self.states[number(delivery)].store(WAITING, Relaxed);
    }

    /// Acks, and returns whether that was the last message.
    pub fn ack(&self, delivery: Delivery) -> bool {
        self.states[number(&delivery)].store(ACKED, Relaxed);
        delivery.ack();
        self.unacked.fetch_sub(1, Relaxed) == 1
    }

    pub fn assert_all_acked(&self) {
        assert_eq!(self.states.iter().position(|state| state.load(Relaxed) != ACKED), None);
    }
}
