//! At the memory limit, work that frees as much as it adds goes on.

use std::task::{Context, Waker};
use std::time::Instant;

use leveret::internals::engine::owner_of;
use leveret::{Engine, ErrorKind, ExchangeKind, Overflow, Queue};

use crate::{PATIENCE, Test, fetch, kind};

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
