//! Counts allocations on the library's hot path. The counter is global, so this binary has one test.

use std::alloc::System;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use leveret::{Consumer, Engine, Error, ExchangeKind, ManualClock, Message, Queue, SharedPrefetch};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const BODY: [u8; 32] = [7; 32];
const ROUNDS: usize = 100;

/// The fewest allocations in any of a few runs, the first of which are the warm-up. A cost for each
/// message would show in all of them.
fn allocations(mut run: impl FnMut()) -> usize {
    let count = || ALLOCATOR.stats().allocations + ALLOCATOR.stats().reallocations;
    let measure = |_| {
        let before = count();
        run();
        count() - before
    };
    (0..10).map(measure).min().unwrap()
}

fn pass(count: usize, jobs: &Queue, worker: &mut Consumer) {
    for _ in 0..ROUNDS {
        (0..count).for_each(|_| jobs.publish(BODY).unwrap());
        (0..count).for_each(|_| worker.recv().unwrap().ack());
    }
}

/// The allocations in `ROUNDS` of two publishes through an exchange of `kind`. The keys differ, and each reaches both
/// of two queues.
fn through_exchange(engine: &Engine, kind: ExchangeKind, bindings: &[&str]) -> Result<usize, Error> {
    let exchange = engine.exchange(format!("{kind:?}"), kind).declare()?;
    let mut readers = Vec::new();
    for number in 0..2 {
        let queue = engine.queue(format!("{kind:?} {number}")).declare()?;
        bindings.iter().try_for_each(|key| exchange.bind(&queue, *key))?;
        readers.push(queue.consumer().start()?);
    }
    Ok(allocations(|| {
        for key in ["a.b", "a.c"].into_iter().cycle().take(2 * ROUNDS) {
            assert_eq!(exchange.publish(key, &BODY[..16]).unwrap(), readers.len());
            readers.iter_mut().for_each(|reader| reader.recv().unwrap().ack());
        }
    }))
}

/// The allocations of a backlog that builds and drains while time passes, so that the queue dates each message.
fn as_time_passes() -> Result<usize, Error> {
    let clock = ManualClock::new();
    let jobs = Engine::builder().clock(&clock).in_memory()?.queue("jobs").declare()?;
    let mut worker = jobs.consumer().prefetch(1).start()?;
    let tick = || clock.advance(Duration::from_secs(1));
    let of_the_clock = allocations(|| (0..4).for_each(|_| tick()));
    let with_messages = allocations(|| {
        for _ in 0..4 {
            jobs.publish(BODY).unwrap();
            tick();
        }
        (0..4).for_each(|_| worker.recv().unwrap().ack());
    });
    Ok(with_messages - of_the_clock)
}

/// The bytes that stay allocated after many consumers and publishers have waited in vain, and gone.
fn kept_by_waits_that_were_given_up(engine: &Engine) -> Result<usize, Error> {
    let (full, shared) = (engine.queue("full").max_length(1).declare()?, SharedPrefetch::new(1));
    let _holder = full.consumer().shared_prefetch(&shared).start()?;
    (0..2).try_for_each(|_| full.publish("job"))?;
    let in_use = || ALLOCATOR.stats().bytes_allocated - ALLOCATOR.stats().bytes_deallocated;
    let before = in_use();
    for _ in 0..10_000 {
        drop(full.consumer().shared_prefetch(&shared).start()?);
        full.publish_timeout("job", Duration::ZERO).unwrap_err();
    }
    Ok(in_use().saturating_sub(before))
}

#[test]
fn a_small_body_costs_no_allocation_after_warm_up() -> Result<(), Error> {
    let engine = Engine::in_memory();
    let (jobs, replies) = (engine.queue("jobs").declare()?, engine.queue("replies").declare()?);
    let mut worker = jobs.consumer().prefetch(16).start()?;
    let mut listener = replies.consumer().auto_ack(true).start()?;

    assert_eq!(allocations(|| pass(1, &jobs, &mut worker)), 0, "straight to a consumer");
    assert_eq!(allocations(|| pass(200, &jobs, &mut worker)), 0, "through the backlog");
    assert_eq!(allocations(|| pass(200, &replies, &mut listener)), 0, "without acks");
    assert_eq!(as_time_passes()?, 0, "as time passes");
    let confirmed = allocations(|| {
        jobs.publish_confirmed(BODY).wait().unwrap();
        worker.recv().unwrap().ack();
    });
    assert!(confirmed <= 1, "a confirmed publish allocates its receipt, and no more");
    let batch = allocations(|| {
        jobs.publish_batch([BODY; 64]).unwrap();
        (0..64).for_each(|_| worker.recv().unwrap().ack());
    });
    assert!(batch <= 1, "a batch allocates its list, and nothing for each message");
    assert_eq!(through_exchange(&engine, ExchangeKind::Direct, &["a.b", "a.c"])?, 0, "a direct exchange");
    assert_eq!(through_exchange(&engine, ExchangeKind::Fanout, &[""])?, 0, "a fanout exchange");
    assert_eq!(through_exchange(&engine, ExchangeKind::Topic, &["*.b", "#.c"])?, 0, "a topic exchange");
    let large = allocations(|| {
        jobs.publish([7; 1000]).unwrap();
        worker.recv().unwrap().ack();
    });
    assert_eq!(large, 1, "a larger body is one allocation");

    let value = allocations(|| {
        jobs.publish(Message::from_value([7_u64; 8])).unwrap();
        let job = worker.recv().unwrap();
        assert_eq!(job.value(), Some(&[7_u64; 8]));
        job.ack();
    });
    assert_eq!(value, 1, "a Rust value is one allocation");
    assert!(kept_by_waits_that_were_given_up(&engine)? < 300_000);

    let (events, onward) =
        (engine.exchange("e", ExchangeKind::Topic), engine.exchange("f", ExchangeKind::Fanout));
    let (events, onward) = (events.declare()?, onward.declare()?);
    events.bind(&onward, "a.*")?;
    let mut readers = Vec::new();
    for number in 0..20 {
        let queue = engine.queue(format!("reader {number}")).declare()?;
        (if number < 15 { &events } else { &onward }).bind(&queue, "#")?;
        readers.push(queue.consumer().start()?);
    }
    let routed = allocations(|| {
        assert_eq!(events.publish("a.b", "small").unwrap(), readers.len());
        readers.iter_mut().for_each(|reader| reader.recv().unwrap().ack());
    });
    assert_eq!(routed, 0, "through two exchanges");

    let started = Barrier::new(2);
    let across = thread::scope(|scope| {
        scope.spawn(|| {
            started.wait();
            while let Ok(job) = worker.recv() {
                replies.publish(job.body()).unwrap();
                job.ack();
            }
        });
        started.wait();
        let across = allocations(|| pass(8, &jobs, &mut listener));
        jobs.delete().map(|_| across)
    })?;
    assert_eq!(across, 0, "between two threads");
    Ok(())
}
