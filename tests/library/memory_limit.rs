//! At the memory limit, work that frees as much as it adds goes on.

use std::task::{Context, Waker};
use std::time::Instant;

use leveret::internals::engine::{Gauge, owner_of};
use leveret::{Engine, Error, ErrorKind, Exchange, ExchangeKind, Overflow, Queue};

use crate::{PATIENCE, Test, fetch, kind, next, number};

/// An engine that is far past its limit, and a queue with three messages of 1,000 bytes.
fn at_the_limit() -> (Engine, Queue) {
    let engine = Engine::builder().memory_limit(1 << 20).in_memory().unwrap();
    let source = engine.queue("source").declare().unwrap();
    source.publish_batch([[0; 1000]; 3]).unwrap();
    engine.queue("ballast").declare().unwrap().publish(vec![0; 2 << 20]).unwrap();
    (engine, source)
}

#[test]
fn a_middle_stage_forwards_what_it_holds_and_no_more() -> Test {
    let (engine, source) = at_the_limit();
    let (target, onward) =
        (engine.queue("target").declare()?, engine.exchange("onward", ExchangeKind::Direct));
    let onward = onward.declare()?;
    onward.bind(&target, "a long routing key")?;
    let mut stage = source.consumer().start()?;

    let first = stage.recv()?;
    target.publish(first.message().clone())?;
    assert_eq!(kind(target.publish(first.body())), ErrorKind::ResourceLimit);
    first.ack();
    let second = stage.recv()?;
    onward.publish("a long routing key", second.body())?;
    second.ack();

    assert_eq!(kind(target.publish("holds nothing")), ErrorKind::ResourceLimit);
    assert_eq!(target.counts()?.ready, 2);
    Ok(())
}

#[test]
fn a_delivery_that_is_handed_back_frees_nothing() -> Test {
    let (engine, source) = at_the_limit();
    let target = engine.queue("target").declare()?;

    let delivery = fetch(&source);
    target.publish(delivery.body())?;
    delivery.nack();

    assert_eq!(kind(target.publish(fetch(&source).body())), ErrorKind::ResourceLimit);
    Ok(())
}

#[test]
fn a_forward_that_a_full_queue_refused_can_be_tried_again() -> Test {
    let (engine, source) = at_the_limit();
    let full = engine.queue("full").max_length(0).overflow(Overflow::RejectPublish).declare()?;
    let delivery = fetch(&source);

    assert_eq!(kind(full.publish(delivery.body())), ErrorKind::QueueFull);

    engine.queue("target").declare()?.publish(delivery.body())
}

#[test]
fn a_delivery_of_another_engine_frees_nothing_here() {
    let ((_, full), (_, other)) = (at_the_limit(), at_the_limit());
    assert_eq!(kind(full.publish(fetch(&other).body())), ErrorKind::ResourceLimit);
}

#[test]
fn a_transaction_commits_only_if_it_acks_as_much_as_it_publishes() -> Test {
    let (engine, source) = at_the_limit();
    let target = engine.queue("target").declare()?;
    let forward = |copies: usize| {
        // On another thread than the one that received it.
        let (delivery, mut transaction) = (fetch(&source), engine.transaction());
        let stage = || {
            (0..copies).try_for_each(|_| transaction.publish(&target, delivery.body()))?;
            transaction.ack(delivery)?;
            transaction.commit()
        };
        std::thread::scope(|scope| scope.spawn(stage).join().unwrap())
    };

    forward(1)?;
    assert_eq!(kind(forward(2)), ErrorKind::ResourceLimit);

    assert_eq!((source.counts()?.ready, target.counts()?.ready), (2, 1));
    Ok(())
}

#[test]
fn a_commit_that_is_polled_only_once_still_ends_and_frees_its_memory() -> Test {
    let folder = tempfile::tempdir().unwrap();
    let engine = Engine::open(folder.path())?;
    let jobs = engine.queue("jobs").declare()?;
    let (mut worker, mut transaction) = (jobs.consumer().start()?, engine.transaction());
    transaction.publish(&jobs, vec![0; 4 << 20])?;

    let mut commit = Box::pin(transaction.commit_async());
    let _ = commit.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    worker.recv_timeout(PATIENCE)?.ack();

    let start = Instant::now();
    while owner_of(&engine).services.meter.used() > 1 << 20 {
        assert!(start.elapsed() < PATIENCE, "the commit has kept its memory");
        std::thread::yield_now();
    }
    Ok(())
}

/// An engine with no data folder, and the fanout exchange `all` with that many queues.
fn fanned_out(memory_bytes: u64, count: usize) -> Result<(Engine, Exchange, Vec<Queue>), Error> {
    let engine = Engine::builder().memory_limit(memory_bytes).in_memory()?;
    let all = engine.exchange("all", ExchangeKind::Fanout).declare()?;
    let queues = (0..count).map(|index| engine.queue(format!("copy {index}")).declare());
    let queues: Vec<Queue> = queues.collect::<Result<_, _>>()?;
    queues.iter().try_for_each(|queue| all.bind(queue, ""))?;
    Ok((engine, all, queues))
}

#[test]
fn a_body_that_many_queues_share_counts_once_and_until_the_last_has_let_go() -> Test {
    let (engine, all, queues) = fanned_out(4 << 20, 100)?;
    let used = || owner_of(&engine).services.meter.used();
    all.publish("", vec![0; 1 << 20])?;
    let mut transaction = engine.transaction();
    transaction.publish_through(&all, "", vec![0; 1 << 20])?;
    transaction.commit()?;

    assert!((2 << 20..3 << 20).contains(&used()));
    queues[1..].iter().try_for_each(|queue| queue.purge().map(drop))?;
    assert!(used() >= 2 << 20);
    queues[0].purge()?;
    assert_eq!(used(), 0);
    Ok(())
}

#[test]
fn dead_letters_that_would_multiply_past_the_memory_limit_wait_and_keep_their_order() -> Test {
    let (engine, _, queues) = fanned_out(1 << 20, 10)?;
    let source = engine.queue("source").dead_letter_exchange("all").declare()?;
    source.publish_batch((0..2000_u32).map(u32::to_le_bytes))?;

    (0..2000).for_each(|_| fetch(&source).reject());

    assert!(owner_of(&engine).services.meter.used() < 3 << 19 && source.counts()?.delayed > 1000);
    let mut consumers: Vec<_> =
        queues.iter().map(|queue| queue.consumer().start()).collect::<Result<_, _>>()?;
    for expected in 0..2000 {
        for delivery in consumers.iter_mut().map(next) {
            assert_eq!(number(delivery.body()), expected);
            delivery.ack();
        }
    }
    Ok(())
}

#[test]
fn dead_letters_that_wait_for_memory_keep_their_queue_from_deleting_itself() -> Test {
    let (engine, _, queues) = fanned_out(1 << 20, 2)?;
    let source = engine.queue("source").dead_letter_exchange("all").auto_delete(true).declare()?;
    source.publish_batch(["a", "b", "c"])?;
    let mut consumer = source.consumer().start()?;
    let mut ballast = Gauge::new(&owner_of(&engine).services.meter);
    ballast.set(2 << 20);
    (0..3).for_each(|_| next(&mut consumer).reject());

    drop(consumer);

    assert_eq!(kind(source.delete_if_empty()), ErrorKind::Conflict);
    drop(ballast);
    let mut copies = queues[0].consumer().auto_ack(true).start()?;
    assert_eq!([(); 3].map(|()| next(&mut copies).body()[0]), *b"abc");
    let deadline = Instant::now() + PATIENCE;
    while source.counts().is_ok() {
        assert!(Instant::now() < deadline, "the queue is still there");
    }
    Ok(())
}

#[test]
fn with_a_data_folder_dead_letters_go_on_although_memory_stays_overdrawn() -> Test {
    let folder = tempfile::tempdir().unwrap();
    let engine = Engine::builder().memory_limit(1 << 20).open(folder.path())?;
    let all = engine.exchange("all", ExchangeKind::Fanout).declare()?;
    let [first, second] = ["first", "second"].map(|name| engine.queue(name).declare().unwrap());
    [&first, &second].into_iter().try_for_each(|queue| all.bind(queue, ""))?;
    let source = engine.queue("source").dead_letter_exchange("all").declare()?;
    source.publish_batch(["a", "b", "c", "d"])?;
    let held = [(); 4].map(|()| fetch(&source));
    let mut ballast = Gauge::new(&owner_of(&engine).services.meter);
    ballast.set(2 << 20);

    held.into_iter().for_each(leveret::Delivery::reject);

    let mut copies = first.consumer().auto_ack(true).start()?;
    assert_eq!([(); 4].map(|()| next(&mut copies).body()[0]), *b"abcd");
    Ok(())
}

#[test]
fn a_queue_is_deleted_only_after_its_dead_letters_have_gone_on() -> Test {
    let (engine, _, queues) = fanned_out(1 << 30, 200)?;
    let source = engine.queue("source").dead_letter_exchange("all").declare()?;
    source.publish_batch([[0; 4]; 300])?;
    let mut transaction = engine.transaction();
    (0..300).try_for_each(|_| transaction.reject(fetch(&source)))?;
    let mut commit = Box::pin(transaction.commit_async());
    let _ = commit.as_mut().poll(&mut Context::from_waker(Waker::noop()));

    source.delete()?;

    assert!(queues.iter().all(|queue| queue.counts().unwrap().ready == 300));
    Ok(())
}

#[test]
fn open_transactions_that_fill_the_memory_together_are_refused() -> Test {
    let engine = Engine::builder().memory_limit(1 << 20).in_memory()?;
    let jobs = engine.queue("jobs").declare()?;
    let mut open = [(); 3].map(|()| engine.transaction());
    open.iter_mut().try_for_each(|transaction| transaction.publish(&jobs, vec![0; 400 << 10]))?;

    assert_eq!(kind(open[0].publish(&jobs, "more")), ErrorKind::ResourceLimit);

    let [refused, mut other, _] = open;
    drop(refused);
    other.publish(&jobs, "more")?;
    other.commit()
}

#[test]
fn a_purge_that_is_left_to_the_timers_keeps_its_place_among_the_commands() -> Test {
    let engine = Engine::builder().clock(&leveret::ManualClock::new()).in_memory()?;
    let jobs = engine.queue("jobs").declare()?;
    jobs.publish_batch(vec![vec![0; 1 << 20]; 20])?;

    assert_eq!(jobs.purge()?, 20);
    jobs.publish("later")?;

    assert_eq!(jobs.counts()?.ready, 1);
    assert!(owner_of(&engine).services.meter.used() < 1 << 20);
    Ok(())
}
