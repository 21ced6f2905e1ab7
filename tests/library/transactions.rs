//! Publishes and settlements that take effect together.

use leveret::{ExchangeKind, Overflow};

use crate::lifetimes::{death, with_dead_letters};
use crate::*;

#[test]
fn nothing_happens_until_the_commit_and_then_all_of_it_does() -> Test {
    let folder = tempfile::tempdir().unwrap();
    for engine in [new_engine(), Engine::open(folder.path())?] {
        let (jobs, dead) = with_dead_letters(&engine, |queue| queue);
        let (all, results) =
            (engine.exchange("all", ExchangeKind::Fanout).declare()?, engine.queue("results").declare()?);
        all.bind(&results, "")?;
        jobs.publish_batch(["acked", "nacked", "rejected"])?;
        let mut worker = jobs.consumer().start()?;
        let mut transaction = engine.transaction();
        transaction.ack(worker.recv()?)?;
        transaction.nack(worker.recv()?)?;
        transaction.reject(worker.recv()?)?;
        transaction.publish(&results, "straight")?;
        assert_eq!(transaction.publish_through(&all, "", "routed")?, 1);
        drop(worker);
        assert_eq!((jobs.counts()?.unacked, results.counts()?.ready), (3, 0));

        transaction.commit()?;

        assert_eq!(drain(&jobs), ["nacked"]);
        assert_eq!(drain(&results), ["straight", "routed"]);
        assert_eq!(death(&dead), "rejected rejected");
        assert_eq!(jobs.counts()?.unacked, 0);
    }
    Ok(())
}

#[test]
fn a_dropped_transaction_publishes_nothing_and_requeues_its_deliveries() -> Test {
    let engine = new_engine();
    let jobs = engine.queue("jobs").declare()?;
    jobs.publish("job")?;
    let mut transaction = engine.transaction();
    transaction.ack(fetch(&jobs))?;
    transaction.publish(&jobs, "follow-up")?;

    drop(transaction);

    assert_eq!(drain(&jobs), ["job"]);
    Ok(())
}

#[test]
fn one_full_queue_rolls_everything_back() -> Test {
    let engine = new_engine();
    let bounded = |name, max_length| {
        engine.queue(name).max_length(max_length).overflow(Overflow::RejectPublish).declare()
    };
    let (roomy, tiny) = (bounded("roomy", 2)?, bounded("tiny", 1)?);
    roomy.publish("job")?;
    let mut transaction = engine.transaction();
    transaction.ack(fetch(&roomy))?;
    for queue in [&roomy, &tiny, &tiny] {
        transaction.publish(queue, "result")?;
    }

    assert_eq!(kind(transaction.commit()), ErrorKind::QueueFull);

    roomy.publish("the promised room is free again")?;
    assert_eq!((drain(&roomy).len(), drain(&tiny).len()), (2, 0));
    Ok(())
}

#[test]
fn a_step_that_failed_fails_the_commit() -> Test {
    let engine = Engine::builder().memory_limit(1 << 20).in_memory()?;
    let (jobs, foreign) = (engine.queue("jobs").declare()?, plain_queue());
    foreign.publish("job")?;

    for step in 0..3 {
        let mut transaction = engine.transaction();
        transaction.publish(&jobs, "fine")?;
        let failed = match step {
            0 => transaction.publish(&foreign, "job"),
            1 => transaction.ack(fetch(&foreign)),
            _ => transaction.publish(&jobs, vec![0; 1 << 19]),
        };
        assert_eq!([kind(failed), kind(transaction.commit())], [ErrorKind::InvalidInput; 2]);
    }

    assert_eq!((drain(&jobs).len(), drain(&foreign).len()), (0, 1));
    Ok(())
}

#[test]
fn a_delay_runs_from_the_commit() -> Test {
    let (engine, clock) = clocked();
    let jobs = engine.queue("jobs").declare()?;
    let mut transaction = engine.transaction();
    transaction.publish(&jobs, delayed("job", SECOND))?;
    clock.advance(9 * SECOND);

    transaction.commit()?;

    assert_eq!(jobs.counts()?.delayed, 1);
    clock.advance(SECOND);
    assert_eq!(drain(&jobs), ["job"]);
    Ok(())
}

#[test]
fn an_ack_frees_its_key_for_a_message_of_the_same_transaction() -> Test {
    let engine = new_engine();
    let jobs = engine.queue("jobs").deduplicate(true).declare()?;
    jobs.publish(named("a1"))?;
    let mut transaction = engine.transaction();
    transaction.publish(&jobs, named("a2"))?;
    transaction.publish(&jobs, named("a3"))?;
    transaction.ack(fetch(&jobs))?;

    transaction.commit()?;

    assert_eq!(drain(&jobs), ["a2"]);
    Ok(())
}

#[test]
fn a_commit_rolls_back_if_a_delivery_has_timed_out_or_a_queue_has_gone() -> Test {
    let (clock, minute) = (leveret::ManualClock::new(), std::time::Duration::from_secs(60));
    let engine = Engine::builder().clock(&clock).in_memory()?;
    let [orders, invoices, doomed] =
        ["orders", "invoices", "doomed"].map(|name| engine.queue(name).declare().unwrap());
    orders.publish("tea")?;
    let mut slow = orders.consumer().timeout(minute).start()?;
    let [mut late, mut orphaned] = [engine.transaction(), engine.transaction()];
    late.publish(&invoices, "tea")?;
    late.ack(slow.recv()?)?;
    orphaned.publish(&invoices, "cake")?;
    orphaned.publish(&doomed, "cake")?;

    clock.advance(minute);
    doomed.delete()?;

    assert_eq!(
        [kind(late.commit()), kind(orphaned.commit())],
        [ErrorKind::ConsumerTimedOut, ErrorKind::Deleted]
    );
    assert_eq!((orders.counts()?.ready, invoices.counts()?.ready), (1, 0));
    Ok(())
}

#[test]
fn a_late_ack_fails_its_commit_even_if_its_consumer_was_cancelled_first() -> Test {
    let (engine, clock) = clocked();
    let [orders, invoices] = ["orders", "invoices"].map(|name| engine.queue(name).declare().unwrap());
    orders.publish("tea")?;
    let mut slow = orders.consumer().timeout(SECOND).start()?;
    let mut late = engine.transaction();
    late.publish(&invoices, "tea")?;
    late.ack(slow.recv()?)?;
    drop(slow);

    clock.advance(SECOND);

    assert_eq!(kind(late.commit()), ErrorKind::ConsumerTimedOut);
    assert_eq!((drain(&orders).len(), drain(&invoices).len()), (1, 0));
    Ok(())
}

#[test]
fn a_transaction_that_a_queue_turns_down_uses_up_no_attempt() -> Test {
    let engine = new_engine();
    let jobs = engine.queue("jobs").delivery_limit(0).declare()?;
    let full = engine.queue("full").max_length(0).overflow(Overflow::RejectPublish).declare()?;
    let deleted = engine.queue("deleted").declare()?;
    deleted.delete()?;
    jobs.publish("job")?;

    for (target, expected) in [(&full, ErrorKind::QueueFull), (&deleted, ErrorKind::Deleted)] {
        let mut transaction = engine.transaction();
        transaction.ack(fetch(&jobs))?;
        assert_eq!(kind(transaction.publish(target, "result").and_then(|()| transaction.commit())), expected);
    }

    assert_eq!(drain(&jobs), ["job"]);
    Ok(())
}

#[test]
fn a_transaction_does_not_free_a_key_before_its_messages_are_in_their_queues() -> Test {
    use std::sync::{Arc, mpsc};
    use std::task::{Context, Wake, Waker};

    /// Notes what `results` holds at the moment when the key's next message is delivered.
    struct Witness(Queue, mpsc::Sender<u64>);
    impl Wake for Witness {
        fn wake(self: Arc<Witness>) {
            self.1.send(self.0.counts().unwrap().ready).unwrap();
        }
    }
    let engine = new_engine();
    let (jobs, results) =
        (engine.queue("jobs").order_by_header("key").declare()?, engine.queue("results").declare()?);
    jobs.publish_batch(["a1", "a2"].map(keyed))?;
    let mut transaction = engine.transaction();
    transaction.ack(fetch(&jobs))?;
    transaction.publish(&results, "1")?;
    let ((sender, seen), mut second) = (mpsc::channel(), jobs.consumer().start()?);
    let waker = Waker::from(Arc::new(Witness(results, sender)));
    let mut delivery = std::pin::pin!(second.recv_async());
    assert!(delivery.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());

    transaction.commit()?;

    assert_eq!(seen.try_recv(), Ok(1));
    Ok(())
}
