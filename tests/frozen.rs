//! Lock-freedom on real threads: a signal freezes one publisher at some instruction of a publish, and another's
//! message must be received and acked before the first is let go. `LEVERET_FREEZES` sets the number of freezes.
//!
//! No test here measures time. The frozen thread waits until it is thawed, or until the test has plainly hung.

#![cfg(all(unix, not(miri)))]
#![expect(unsafe_code, reason = "only a signal stops a thread at an arbitrary instruction")]

use std::os::unix::thread::JoinHandleExt;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use leveret::{Consumer, Engine, ExchangeKind, Wait};

const QUICK_FREEZES: u64 = 300;
/// Only a publish that is held up takes this long.
const PATIENCE: Duration = Duration::from_secs(20);
const NAP: Duration = Duration::from_micros(20);

/// A signal handler can reach only statics, so the tests take turns.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
static IS_PUBLISHING: AtomicBool = AtomicBool::new(false);
static IS_FROZEN: AtomicBool = AtomicBool::new(false);
static IS_OVER: AtomicBool = AtomicBool::new(false);
static SIGNALS_HANDLED: AtomicU64 = AtomicU64::new(0);
/// The victim's messages, and the other publisher's, that have been acked.
static LOADS_ACKED: AtomicU64 = AtomicU64::new(0);
static PROBES_ACKED: AtomicU64 = AtomicU64::new(0);

extern "C" fn freeze(_signal: libc::c_int) {
    IS_FROZEN.store(IS_PUBLISHING.load(SeqCst), SeqCst);
    SIGNALS_HANDLED.fetch_add(1, SeqCst);
    while IS_FROZEN.load(SeqCst) {
        thread::sleep(NAP);
    }
}

#[track_caller]
fn wait_until(what: &str, holds: impl Fn() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "{what}");
        thread::sleep(NAP);
    }
}

fn consume(mut consumer: Consumer) {
    while let Ok(delivery) = consumer.recv() {
        let acked = if delivery.body() == b"probe" { &PROBES_ACKED } else { &LOADS_ACKED };
        delivery.ack();
        acked.fetch_add(1, SeqCst);
    }
}

/// Publishes `burst` messages whenever all earlier ones are acked, so that no backlog forms.
fn load(burst: u64, publish: impl Fn(&str)) {
    let mut sent = 0;
    while !IS_OVER.load(SeqCst) {
        if LOADS_ACKED.load(SeqCst) < sent {
            thread::yield_now();
            continue;
        }
        IS_PUBLISHING.store(true, SeqCst);
        (0..burst).for_each(|_| publish("load"));
        IS_PUBLISHING.store(false, SeqCst);
        sent += burst;
    }
}

fn freeze_in_a_publish(victim: &JoinHandle<()>) {
    while !IS_FROZEN.load(SeqCst) {
        thread::sleep(NAP);
        let handled = SIGNALS_HANDLED.load(SeqCst);
        // SAFETY: the thread has not been joined.
        unsafe { libc::pthread_kill(victim.as_pthread_t(), libc::SIGUSR1) };
        wait_until("the victim takes no signal", || SIGNALS_HANDLED.load(SeqCst) > handled);
    }
}

fn check(prefetch: u32, wait: Wait, through_exchange: bool) {
    let _turn = ONE_AT_A_TIME.lock().expect("an earlier test has left a thread frozen");
    let freezes = std::env::var("LEVERET_FREEZES").map_or(QUICK_FREEZES, |count| count.parse().unwrap());
    [&LOADS_ACKED, &PROBES_ACKED].iter().for_each(|count| count.store(0, SeqCst));
    IS_OVER.store(false, SeqCst);
    // SAFETY: the handler only uses atomics and sleeps.
    unsafe { libc::signal(libc::SIGUSR1, freeze as *const () as libc::sighandler_t) };

    let engine = Engine::in_memory();
    let jobs = engine.queue("jobs").declare().unwrap();
    let exchange = engine.exchange("events", ExchangeKind::Topic).declare().unwrap();
    exchange.bind(&jobs, "job.*").unwrap();
    let consumer = jobs.consumer().prefetch(prefetch).wait(wait).start().unwrap();
    let consumer = thread::spawn(|| consume(consumer));
    let publish = move |body: &str| match through_exchange {
        true => assert_eq!(exchange.publish("job.new", body).unwrap(), 1),
        false => jobs.publish(body).unwrap(),
    };
    let (burst, publish_load) = (u64::from(prefetch).div_ceil(4), publish.clone());
    let victim = thread::spawn(move || load(burst, publish_load));

    for round in 1..=freezes {
        freeze_in_a_publish(&victim);
        publish("probe");
        wait_until("a frozen publisher holds up another's message", || PROBES_ACKED.load(SeqCst) == round);
        let acked = LOADS_ACKED.load(SeqCst);
        IS_FROZEN.store(false, SeqCst);
        // The publish that was frozen may now find the queue busy and take its turn, which is not lock-free.
        wait_until("the thawed publisher does not go on", || LOADS_ACKED.load(SeqCst) > acked + burst);
    }
    IS_OVER.store(true, SeqCst);
    victim.join().unwrap();
    engine.close().unwrap();
    consumer.join().unwrap();
}

#[test]
fn a_frozen_publisher_holds_up_no_other() {
    check(256, Wait::SpinThenPark, false);
}

#[test]
fn nor_when_it_may_have_the_only_credit() {
    check(1, Wait::SpinThenPark, false);
}

#[test]
fn nor_when_it_may_be_waking_the_consumer() {
    check(4, Wait::Park, false);
}

#[test]
fn nor_when_it_may_be_doing_both() {
    check(1, Wait::Park, false);
}

#[test]
fn nor_behind_an_exchange() {
    check(16, Wait::SpinThenPark, true);
}
