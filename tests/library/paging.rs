//! What stays on disk: at a start, and when memory is short.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use leveret::internals::engine::{Gauge, Owner, Settings, handle_of, owner_of};
use leveret::internals::store::{FakeDisk, Store};
use leveret::{ExchangeKind, QueueBuilder};

use crate::*;

const MEMORY_BYTES: u64 = 4 << 20;
/// Its segments are of 1 MiB.
const VOLUME_BYTES: u64 = 16 << 20;

/// A body of `bytes` that starts with `index`.
fn body(index: u32, bytes: usize) -> Vec<u8> {
    let mut body = index.to_le_bytes().to_vec();
    body.resize(bytes, 0);
    body
}

fn drain_numbers(queue: &Queue) -> Vec<u32> {
    let take = |delivery: Delivery| {
        let index = number(delivery.body());
        delivery.ack();
        index
    };
    std::iter::from_fn(|| queue.get().unwrap()).map(take).collect()
}

fn used(engine: &Engine) -> u64 {
    owner_of(engine).services.meter.used()
}

#[track_caller]
fn wait_until(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE);
        std::thread::sleep(MS);
    }
}

/// Opens an engine, and says how much that read. The store's threads do nothing until then.
fn open_on(disk: &FakeDisk) -> (Engine, u64) {
    let (before, (release, released)) = (disk.read_bytes(), mpsc::channel::<()>());
    let released = std::sync::Mutex::new(Some(released));
    let owner = Owner::start(Settings::default(), |mut options| {
        options.spawn = Arc::new(move |_, run| {
            let released = released.lock().unwrap().take();
            std::thread::Builder::new().spawn(move || {
                released.map(|released| released.recv());
                run();
            })
        });
        Store::open_on(Arc::new(disk.clone()), options).map(Some)
    });
    let read_bytes = disk.read_bytes() - before;
    drop(release);
    (handle_of(owner.unwrap()), read_bytes)
}

#[test]
fn a_start_reads_no_older_body_whatever_the_rules_of_the_queue() -> Test {
    type Kind = (fn(QueueBuilder) -> QueueBuilder, Duration);
    let kinds: [Kind; 4] = [
        (|queue| queue, Duration::ZERO),
        (|queue| queue, 60 * PATIENCE),
        (|queue| queue.argument("x-group-header", "key").argument("x-max-priority", 3), Duration::ZERO),
        (|queue| queue.deduplicate(true), Duration::ZERO),
    ];
    for (kind, (rules, delay)) in kinds.into_iter().enumerate() {
        let disk = FakeDisk::new(0, VOLUME_BYTES);
        let message = |index: u32| {
            let message = Message::builder(body(index, 8000)).header("key", index % 7).delay(delay);
            message.deduplication_key(format!("{index:040}")).build().unwrap()
        };
        let (engine, _) = open_on(&disk);
        let jobs = rules(engine.queue("jobs")).declare()?;
        for index in 0..1000 {
            jobs.publish_confirmed(message(index)).wait()?;
        }
        wait_until(|| {
            disk.files()
                .keys()
                .rev()
                .skip_while(|name| !name.starts_with('0'))
                .take(3)
                .any(|name| name.ends_with(".checkpoint"))
        });
        engine.close()?;

        let (engine, read_bytes) = open_on(&disk);

        assert!(read_bytes < 5_000_000, "kind {kind} read {read_bytes} bytes");
        let jobs = engine.find_queue("jobs")?;
        jobs.publish(message(0))?;
        let (counts, total) = (jobs.counts()?, if kind == 3 { 1000 } else { 1001 });
        assert_eq!((counts.ready, counts.delayed), if delay.is_zero() { (total, 0) } else { (0, total) });
        assert_eq!(drain_numbers(&jobs), Vec::from_iter((0..1000).chain([0]).take(counts.ready as usize)));
    }
    Ok(())
}

#[test]
fn a_start_that_fails_does_not_make_a_crash_pass_for_a_clean_stop() -> Test {
    let (running, disk) = (FakeDisk::new(0, VOLUME_BYTES), FakeDisk::new(0, VOLUME_BYTES));
    let (engine, _) = open_on(&running);
    engine.queue("jobs").declare()?.publish_confirmed("job").wait()?;
    engine.close()?;
    let (engine, _) = open_on(&running);
    let _unacked = fetch(&engine.find_queue("jobs")?);
    running.files().iter().for_each(|(name, bytes)| disk.put_file(name, bytes));

    let failed = Owner::start(Settings::default(), |options| {
        let opened = Store::open_on(Arc::new(disk.clone()), options);
        disk.fail_reads(u64::MAX);
        opened.map(Some)
    });

    assert!(failed.is_err());
    disk.fail_reads(0);
    assert!(!Store::open_on(Arc::new(disk.clone()), Default::default())?.1.clean);
    let (engine, _) = open_on(&disk);
    assert!(fetch(&engine.find_queue("jobs")?).is_redelivered());
    Ok(())
}

#[test]
fn idle_backlogs_give_way_when_memory_runs_short_elsewhere() -> Test {
    let folder = tempfile::tempdir().unwrap();
    let engine = Engine::builder().memory_limit(MEMORY_BYTES).open(folder.path())?;
    let mut queues = Vec::new();
    for index in 0..30 {
        let queue = engine.queue(format!("jobs {index}")).durable(index % 3 > 0).declare()?;
        let message = |at| Message::builder(body(at, 1000)).persistent(index % 3 > 1).build().unwrap();
        queue.publish_batch((0..40).map(message))?;
        queue.get()?.into_iter().filter(|_| index % 3 > 1).for_each(Delivery::nack);
        queues.push(queue);
    }
    assert!(used(&engine) > 1_000_000);

    let mut ballast = Gauge::new(&owner_of(&engine).services.meter);
    ballast.set(MEMORY_BYTES / 2);

    wait_until(|| used(&engine) < MEMORY_BYTES / 2 + 200_000);
    queues.iter().for_each(|queue| assert_eq!(drain_numbers(queue), Vec::from_iter(0..40)));
    Ok(())
}

#[test]
fn an_evicted_message_still_expires_or_falls_due_on_time() -> Test {
    let (folder, clock) = (tempfile::tempdir().unwrap(), ManualClock::new());
    let engine = Engine::builder().clock(&clock).memory_limit(MEMORY_BYTES).open(folder.path())?;
    let dead = engine.queue("dead").declare()?;
    let jobs = engine.queue("jobs").dead_letter_queue("dead").declare()?;
    jobs.publish(Message::builder(body(1, 500_000)).expiration(SECOND).build()?)?;
    jobs.publish(Message::builder(body(2, 500_000)).delay(2 * SECOND).build()?)?;
    let mut ballast = Gauge::new(&owner_of(&engine).services.meter);
    ballast.set(MEMORY_BYTES / 2);

    clock.advance(SECOND - MS);

    assert!(used(&engine) < MEMORY_BYTES / 2 + 100_000 && jobs.counts()?.ready == 1);
    clock.advance(MS);
    assert_eq!(number(next(&mut dead.consumer().start()?).body()), 1);
    clock.advance(SECOND);
    assert_eq!(number(next(&mut jobs.consumer().start()?).body()), 2);
    Ok(())
}

#[test]
fn a_large_body_in_many_queues_holds_no_publisher_before_or_after_a_restart() -> Test {
    let (folder, clock) = (tempfile::tempdir().unwrap(), ManualClock::new());
    let open = || Engine::builder().clock(&clock).memory_limit(MEMORY_BYTES).open(folder.path());
    let engine = open()?;
    let all = engine.exchange("all", ExchangeKind::Fanout).declare()?;
    for index in 0..100 {
        all.bind(&engine.queue(format!("jobs {index}")).declare()?, "")?;
    }

    all.publish_confirmed("", body(7, 500_000)).wait()?;

    assert!(used(&engine) < MEMORY_BYTES);
    engine.close()?;
    let engine = open()?;
    assert!(used(&engine) < MEMORY_BYTES / 4);
    engine.queues().iter().for_each(|queue| assert_eq!(drain_numbers(queue), [7]));
    Ok(())
}

#[test]
fn a_purge_erases_the_counts_of_returned_messages_and_keeps_those_of_unacked_ones() -> Test {
    let folder = tempfile::tempdir().unwrap();
    let engine = Engine::open(folder.path())?;
    let jobs = engine.queue("jobs").quorum(true).declare()?;
    jobs.publish_batch((0..5).map(|index| body(index, 4)))?;
    Vec::from_iter((0..5).map(|_| fetch(&jobs))).into_iter().for_each(Delivery::nack);
    let [first, second, _unacked] = [(); 3].map(|()| fetch(&jobs));
    [first, second].into_iter().for_each(Delivery::nack);

    assert_eq!(jobs.purge()?, 4);

    engine.close()?;
    let (_store, opened) = Store::open(folder.path(), Default::default())?;
    let mut counts = 0;
    opened.contents.entries(|_, key, _| {
        counts += u32::from(key[0] == b'r');
        Ok(())
    })?;
    assert_eq!(counts, 1);
    Ok(())
}

#[test]
fn messages_behind_a_key_and_in_a_retry_give_way_too() -> Test {
    let (folder, clock) = (tempfile::tempdir().unwrap(), ManualClock::new());
    let engine = Engine::builder().clock(&clock).memory_limit(MEMORY_BYTES).open(folder.path())?;
    let keyed = engine.queue("keyed").order_by_header("key").declare()?;
    let retried = engine.queue("retried").argument("x-delayed-retry-min", 1000).declare()?;
    for index in 0..50 {
        keyed.publish(Message::builder(body(index, 10_000)).header("key", 1).build()?)?;
        retried.publish(body(index, 10_000))?;
        fetch(&retried).nack();
    }
    assert!(used(&engine) > 1_000_000);

    let mut ballast = Gauge::new(&owner_of(&engine).services.meter);
    ballast.set(MEMORY_BYTES / 2);
    clock.advance(MS);

    assert!(used(&engine) < MEMORY_BYTES / 2 + 100_000);
    clock.advance(SECOND);
    [keyed, retried].iter().for_each(|queue| assert_eq!(drain_numbers(queue), Vec::from_iter(0..50)));
    Ok(())
}

#[test]
fn a_commit_too_large_for_one_step_is_whole_and_in_order_after_a_restart() -> Test {
    let folder = tempfile::tempdir().unwrap();
    let engine = Engine::open(folder.path())?;
    let [source, first, second] =
        ["source", "first", "second"].map(|name| engine.queue(name).declare().unwrap());
    source.publish_batch((0..5000).map(|index| body(index, 4)))?;
    let (mut transaction, mut consumer) = (engine.transaction(), source.consumer().prefetch(5000).start()?);
    (0..5000).try_for_each(|_| transaction.ack(next(&mut consumer)))?;
    (0..17_000).try_for_each(|index| transaction.publish(&first, body(index, 4)))?;
    transaction.publish(&second, body(0, 4))?;

    transaction.commit()?;

    engine.close()?;
    let engine = Engine::open(folder.path())?;
    for (name, count) in [("source", 0), ("first", 17_000), ("second", 1)] {
        let waiting = engine.find_queue(name)?.peek(0, 20_000)?;
        assert!(waiting.iter().map(|message| number(message.body())).eq(0..count), "{name}");
    }
    Ok(())
}
