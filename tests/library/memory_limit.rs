//! At the memory limit, work that frees as much as it adds goes on.

use leveret::{Engine, ErrorKind, ExchangeKind, Overflow, Queue};

use crate::{Test, fetch, kind};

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
