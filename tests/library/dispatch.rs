//! Delay, retry, order by key, deduplication, consumer timeout and peek, and how they meet other rules.

use leveret::{ExchangeKind, Overflow, Retry, RetryOn};

use crate::lifetimes::{death, with_dead_letters};
use crate::*;

/// Checks that the queue's one message is held back for exactly `wait`, and takes it.
#[track_caller]
fn after_exactly(wait: Duration, clock: &ManualClock, queue: &Queue) -> Delivery {
    clock.advance(wait - MS);
    assert!(queue.get().unwrap().is_none(), "it came early");
    clock.advance(MS);
    fetch(queue)
}

#[test]
fn delayed_messages_come_in_order_of_deadline_and_never_early() -> Test {
    let (engine, clock) = clocked();
    let jobs = engine.queue("jobs").declare()?;
    jobs.publish_batch([delayed("3", 3 * SECOND), delayed("1", SECOND), delayed("2", 2 * SECOND)])?;
    jobs.publish(delayed("now", Duration::ZERO))?;
    assert_eq!((jobs.counts()?.delayed, drain(&jobs)), (3, vec!["now".into()]));

    let first = after_exactly(SECOND, &clock, &jobs);
    clock.advance(9 * SECOND);
    jobs.publish(first.message().clone())?;

    assert_eq!(drain(&jobs), ["2", "3", "1"], "a delay that was served does not apply again");
    Ok(())
}

#[test]
fn a_delaying_exchange_routes_when_the_time_comes_and_any_other_routes_at_once() -> Test {
    for (is_delayed, expected) in [(true, 1), (false, 0)] {
        let (engine, clock) = clocked();
        let events = engine.exchange("events", ExchangeKind::Direct).delayed(is_delayed).declare()?;
        let (early, late) = (engine.queue("early").declare()?, engine.queue("late").declare()?);
        events.bind(&early, "key")?;
        events.publish("key", delayed("event", SECOND))?;
        events.bind(&late, "key")?;

        assert_eq!(after_exactly(SECOND, &clock, &early).routing_key(), "key");
        assert_eq!(late.counts()?.ready, expected);
    }
    Ok(())
}

#[test]
fn a_delayed_message_starts_to_expire_and_needs_room_only_when_it_is_due() -> Test {
    let (engine, clock) = clocked();
    let jobs = engine
        .queue("jobs")
        .message_ttl(2 * SECOND)
        .max_length(1)
        .overflow(Overflow::RejectPublish)
        .declare()?;
    jobs.publish("first")?;
    jobs.publish(delayed("waits for room", SECOND))?;
    jobs.publish(delayed("outlives the TTL", 9 * SECOND))?;

    clock.advance(SECOND);
    assert_eq!((jobs.counts()?.ready, jobs.counts()?.delayed), (1, 2));
    assert_eq!(drain(&jobs), ["first", "waits for room"]);
    clock.advance(9 * SECOND);
    assert_eq!(drain(&jobs), ["outlives the TTL"]);
    Ok(())
}

#[test]
fn a_purge_removes_what_waits_out_a_delay_or_a_retry() -> Test {
    let (engine, clock) = clocked();
    let jobs = engine.queue("jobs").retry(Retry::after(SECOND)).declare()?;
    jobs.publish_batch([delayed("delayed", SECOND), "retried".into()])?;
    fetch(&jobs).nack();

    assert_eq!(jobs.purge()?, 2);

    clock.advance(SECOND);
    assert_eq!(jobs.counts()?, Default::default());
    Ok(())
}

#[test]
fn retries_wait_longer_each_time_up_to_the_cap() -> Test {
    let linear = Retry::after(2 * SECOND).max(7 * SECOND);
    for (retry, waits) in [(linear, [2, 4, 6, 7]), (linear.multiplier(3.0), [2, 6, 7, 7])] {
        let (engine, clock) = clocked();
        let jobs = engine.queue("jobs").retry(retry).declare()?;
        jobs.publish_batch(["stubborn", "other"])?;
        fetch(&jobs).nack();
        assert_eq!((drain(&jobs), jobs.counts()?.delayed), (vec!["other".into()], 1));

        for wait in waits {
            after_exactly(wait * SECOND, &clock, &jobs).nack();
        }
    }
    Ok(())
}

#[test]
fn a_retry_can_be_narrowed_to_nacks_or_to_failures() -> Test {
    for (returns, expected) in [(RetryOn::Nacked, "dropped"), (RetryOn::Failed, "nacked")] {
        let jobs = clocked().0.queue("jobs").retry(Retry::after(SECOND).on(returns)).declare()?;
        jobs.publish_batch(["nacked", "dropped"])?;
        let (nacked, dropped) = (fetch(&jobs), fetch(&jobs));

        nacked.nack();
        drop(dropped);

        assert_eq!(drain(&jobs), [expected]);
    }
    Ok(())
}

#[test]
fn the_last_return_is_dead_lettered_without_a_wait() -> Test {
    let (engine, clock) = clocked();
    let (jobs, dead) =
        with_dead_letters(&engine, |queue| queue.retry(Retry::after(SECOND)).delivery_limit(1));
    jobs.publish("job")?;
    fetch(&jobs).nack();

    after_exactly(SECOND, &clock, &jobs).nack();

    assert_eq!(death(&dead), "job delivery_limit");
    Ok(())
}

#[test]
fn a_message_that_expires_during_a_retry_is_dead_lettered_when_the_wait_ends() -> Test {
    let (engine, clock) = clocked();
    let (jobs, dead) =
        with_dead_letters(&engine, |queue| queue.retry(Retry::after(5 * SECOND)).message_ttl(SECOND));
    jobs.publish("job")?;

    fetch(&jobs).nack();

    assert_eq!(after_exactly(5 * SECOND, &clock, &dead).body(), b"job");
    Ok(())
}

#[test]
fn one_message_of_a_key_is_out_at_a_time_and_others_flow_past() -> Test {
    let jobs = new_engine().queue("jobs").order_by_header("key").declare()?;
    let (mut one, mut two) = (jobs.consumer().start()?, jobs.consumer().start()?);
    jobs.publish_batch([keyed("a1"), keyed("a2"), keyed("b1"), "free".into(), "free".into()])?;
    let (of_one, of_two) = (arrived(&mut one), arrived(&mut two));
    assert_eq!([bodies(&of_one), bodies(&of_two)], [["a1", "free"], ["b1", "free"]]);
    assert_eq!((jobs.counts()?.ready, jobs.counts()?.behind_key), (1, 1));
    assert!(jobs.get()?.is_none());

    drop((one, of_one));

    let inherited = arrived(&mut two);
    assert_eq!(bodies(&inherited), ["a1", "free"]);
    inherited.into_iter().for_each(Delivery::ack);
    assert_eq!(bodies(&arrived(&mut two)), ["a2"]);
    Ok(())
}

#[test]
fn a_key_stays_held_through_a_retry() -> Test {
    let (engine, clock) = clocked();
    let jobs = engine.queue("jobs").order_by_header("key").retry(Retry::after(SECOND)).declare()?;
    jobs.publish_batch(["a1", "a2", "b1"].map(keyed))?;

    fetch(&jobs).nack();

    assert_eq!(drain(&jobs), ["b1"]);
    clock.advance(SECOND);
    assert_eq!(drain(&jobs), ["a1", "a2"]);
    Ok(())
}

#[test]
fn a_purge_counts_what_waits_behind_a_key_and_the_key_stays_held() -> Test {
    let jobs = new_engine().queue("jobs").order_by_header("key").declare()?;
    jobs.publish_batch(["a1", "a2", "a3"].map(keyed))?;
    let out = fetch(&jobs);

    assert_eq!(jobs.purge()?, 2);

    jobs.publish(keyed("a4"))?;
    assert!(jobs.get()?.is_none());
    out.ack();
    assert_eq!(drain(&jobs), ["a4"]);
    Ok(())
}

#[test]
fn a_priority_never_lets_a_message_overtake_its_own_key() -> Test {
    let jobs = new_engine().queue("jobs").order_by_header("key").max_priority(1).declare()?;
    let urgent = |body| Message::builder(keyed(body)).priority(1).build();

    jobs.publish_batch([keyed("a1"), urgent("a2")?, urgent("b1")?])?;

    assert_eq!(drain(&jobs), ["b1", "a1", "a2"]);
    Ok(())
}

#[test]
fn messages_behind_a_key_expire_and_count_towards_the_length_limit() -> Test {
    let (engine, clock) = clocked();
    let (jobs, dead) = with_dead_letters(&engine, |queue| {
        queue.order_by_header("key").message_ttl(SECOND).max_length(1).overflow(leveret::Overflow::DropHead)
    });
    jobs.publish(keyed("a1"))?;
    let _out = fetch(&jobs);

    jobs.publish_batch(["a2", "a3"].map(keyed))?;
    clock.advance(SECOND);

    assert_eq!([death(&dead), death(&dead)], ["a2 maxlen", "a3 expired"]);
    Ok(())
}

#[test]
fn a_duplicate_of_a_waiting_delayed_or_unacked_message_is_confirmed_and_dropped() -> Test {
    let jobs = clocked().0.queue("jobs").deduplicate(true).declare()?;
    jobs.publish_batch([named("a1"), named("b1"), Message::builder(named("c1")).delay(SECOND).build()?])?;
    let out = fetch(&jobs);

    for duplicate in ["a2", "b2", "c2"] {
        jobs.publish_confirmed(named(duplicate)).wait()?;
    }
    out.ack();
    jobs.publish_batch([named("a3"), "unnamed".into(), "unnamed".into()])?;

    assert_eq!(drain(&jobs), ["b1", "a3", "unnamed", "unnamed"]);
    Ok(())
}

#[test]
fn a_key_is_remembered_for_its_time_and_the_oldest_is_forgotten_first() -> Test {
    let (engine, clock) = clocked();
    let jobs = engine.queue("jobs").deduplicate_for(SECOND).deduplication_cache_size(2).declare()?;
    jobs.publish_batch(["a1", "b1", "c1"].map(named))?;
    jobs.purge()?;

    clock.advance(SECOND - MS);
    jobs.publish_batch(["a2", "b2", "c2"].map(named))?;
    clock.advance(MS);
    jobs.publish(named("c3"))?;

    assert_eq!(drain(&jobs), ["a2", "c3"]);
    Ok(())
}

#[test]
fn a_receipt_tells_of_a_duplicate() -> Test {
    let engine = new_engine();
    let all = engine.exchange("all", ExchangeKind::Fanout).declare()?;
    let jobs = engine.queue("jobs").deduplicate(true).declare()?;
    all.bind(&jobs, "")?;
    all.bind(&engine.queue("audit").declare()?, "")?;

    let mut receipts = [jobs.publish_confirmed(named("a1")), all.publish_confirmed("", named("a2"))];

    assert_eq!(receipts.each_mut().map(|receipt| receipt.duplicate_count().unwrap()), [0, 1]);
    Ok(())
}

fn expiring(body: &str, ttl: Duration) -> Message {
    Message::builder(named(body)).expiration(ttl).build().unwrap()
}

#[test]
fn an_original_that_has_expired_behind_the_head_gives_way_but_one_that_is_out_does_not() -> Test {
    let (engine, clock) = clocked();
    let jobs = engine.queue("jobs").deduplicate_for(PATIENCE).declare()?;
    jobs.publish_batch([expiring("a1", SECOND), "head".into(), expiring("b1", SECOND)])?;
    let _out = fetch(&jobs);
    clock.advance(SECOND);

    jobs.publish_batch(["a2", "b2", "b3"].map(named))?;

    assert_eq!(drain(&jobs), ["head", "b2"]);
    Ok(())
}

#[test]
fn a_message_that_died_can_be_moved_back_and_die_again() -> Test {
    let (engine, clock) = clocked();
    let dead = engine.queue("dead").deduplicate_for(PATIENCE).declare()?;
    let jobs = engine.queue("jobs").deduplicate_for(PATIENCE).dead_letter_queue("dead");
    let jobs =
        jobs.message_ttl(SECOND).delivery_limit(0).max_length(1).overflow(Overflow::DropHead).declare()?;
    jobs.publish(named("a1"))?;
    let deaths: [&dyn Fn(); 4] =
        [&|| fetch(&jobs).reject(), &|| fetch(&jobs).nack(), &|| clock.advance(SECOND), &|| {
            jobs.publish("newer").unwrap();
            fetch(&jobs).ack();
        }];

    for die in deaths {
        die();
        let letter = fetch(&dead);
        assert_eq!(jobs.publish_confirmed(letter.message().clone()).duplicate_count()?, 0);
        letter.ack();
    }

    assert_eq!(drain(&jobs), ["a1"]);
    Ok(())
}

#[test]
fn a_dead_letter_does_not_show_its_count_of_returns() -> Test {
    let (jobs, dead) = with_dead_letters(&new_engine(), |queue| queue.delivery_limit(1));
    jobs.publish("job")?;
    (0..2).for_each(|_| fetch(&jobs).nack());
    assert_eq!(fetch(&dead).message().header("x-delivery-count"), None);
    Ok(())
}

#[test]
fn dead_letters_that_wait_for_a_queue_count_towards_a_limit_and_can_be_purged() -> Test {
    let jobs = clocked()
        .0
        .queue("jobs")
        .dead_letter_queue("nowhere")
        .argument("x-dead-letter-strategy", "at-least-once");
    let jobs = jobs.max_length(1).overflow(Overflow::RejectPublishDeadLetter).declare()?;
    jobs.publish("job")?;
    fetch(&jobs).reject();

    assert_eq!(kind(jobs.publish("one too many")), ErrorKind::QueueFull);
    assert_eq!(jobs.purge()?, 1);
    jobs.publish("room again")
}

#[test]
fn a_refused_or_rolled_back_message_leaves_no_key() -> Test {
    let engine = new_engine();
    let jobs = engine
        .queue("jobs")
        .deduplicate_for(PATIENCE)
        .max_length(1)
        .overflow(Overflow::RejectPublish)
        .declare()?;
    jobs.publish(named("a1"))?;
    jobs.publish(named("a2"))?;
    assert_eq!(kind(jobs.publish(named("b1"))), ErrorKind::QueueFull);
    assert_eq!(drain(&jobs), ["a1"]);
    engine.transaction().publish(&jobs, named("b2"))?;

    jobs.publish(named("b3"))?;

    assert_eq!(drain(&jobs), ["b3"]);
    Ok(())
}

#[test]
fn a_consumer_past_its_timeout_loses_all_that_it_holds_and_its_late_ack_is_harmless() -> Test {
    let (engine, clock) = clocked();
    let jobs = engine.queue("jobs").consumer_timeout(9 * SECOND).declare()?;
    let mut stuck = jobs.consumer().timeout(SECOND).start()?;
    jobs.publish_batch(["received", "prefetched"])?;
    let held = stuck.recv()?;

    let again = after_exactly(SECOND, &clock, &jobs);
    held.ack();

    assert!(again.is_redelivered());
    assert_eq!(kind(stuck.recv()), ErrorKind::ConsumerTimedOut);
    drop((again, stuck));
    assert_eq!(drain(&jobs), ["received", "prefetched"]);
    assert_eq!(jobs.counts()?, Default::default());
    Ok(())
}

#[test]
fn a_consumer_that_settles_in_time_or_is_idle_never_times_out() -> Test {
    let (engine, clock) = clocked();
    let jobs = engine.queue("jobs").consumer_timeout(SECOND).declare()?;
    let mut worker = jobs.consumer().start()?;

    for _ in 0..3 {
        jobs.publish("job")?;
        clock.advance(SECOND - MS);
        worker.recv()?.ack();
    }
    clock.advance(9 * SECOND);

    assert!(worker.try_recv()?.is_none());
    Ok(())
}

#[test]
fn a_peek_shows_ready_messages_in_order_and_changes_nothing() -> Test {
    let jobs = clocked().0.queue("jobs").max_priority(1).declare()?;
    jobs.publish_batch(["out".into(), "returned".into(), delayed("delayed", SECOND), "fresh".into()])?;
    let _out = fetch(&jobs);
    fetch(&jobs).nack();
    jobs.publish(Message::builder("urgent").priority(1).build()?)?;
    let before = jobs.counts()?;

    let page: Vec<_> = jobs.peek(0, 9)?.iter().map(|it| (text(it.body()), it.is_redelivered())).collect();

    assert_eq!(page, [("urgent".into(), false), ("returned".into(), true), ("fresh".into(), false)]);
    assert_eq!((jobs.peek(2, 9)?.len(), jobs.peek(3, 9)?.len(), jobs.peek(0, 0)?.len()), (1, 0, 0));
    assert_eq!(kind(jobs.peek(usize::MAX, 1)), ErrorKind::InvalidInput);
    assert_eq!(jobs.counts()?, before);
    assert_eq!(drain(&jobs), ["urgent", "returned", "fresh"]);
    Ok(())
}

#[test]
fn the_delivery_count_is_of_returns_to_this_queue() -> Test {
    let engine = new_engine();
    let (jobs, plain) = (engine.queue("jobs").delivery_limit(9).declare()?, engine.queue("plain").declare()?);
    jobs.publish("job")?;
    jobs.get()?.unwrap().nack();
    let again = jobs.get()?.unwrap();
    jobs.publish(again.message().clone())?;
    plain.publish(again.message().clone())?;

    let counts = [&again, &jobs.get()?.unwrap(), &plain.get()?.unwrap()].map(|job| job.delivery_count());

    assert_eq!(counts, [Some(1), Some(0), None]);
    Ok(())
}
