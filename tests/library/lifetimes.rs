//! Expiry, length limits, priorities and dead letters.

use leveret::{Overflow, QueueBuilder};

use crate::*;

/// A queue with `settings`, and the one that its dead letters go to.
pub fn with_dead_letters(engine: &Engine, settings: impl Fn(QueueBuilder) -> QueueBuilder) -> (Queue, Queue) {
    let jobs = settings(engine.queue("jobs").dead_letter_queue("dead")).declare().unwrap();
    (jobs, engine.queue("dead").declare().unwrap())
}

/// Takes the next dead letter, and gives its body and the reason.
#[track_caller]
pub fn death(dead: &Queue) -> String {
    let letter = fetch(dead);
    let reason = letter.message().header("x-first-death-reason").unwrap();
    let story = format!("{} {}", text(letter.body()), reason.as_str().unwrap());
    letter.ack();
    story
}

#[test]
fn a_rejected_message_is_dead_lettered_or_else_dropped() -> Test {
    let (jobs, dead) = with_dead_letters(&new_engine(), |queue| queue);
    jobs.publish("job")?;

    fetch(&jobs).reject();
    assert!(dead.peek(0, 1)?[0].message().header("x-death").is_some());
    fetch(&dead).reject();

    assert_eq!((jobs.counts()?, dead.counts()?), Default::default());
    Ok(())
}

#[test]
fn a_message_expires_at_the_earlier_of_its_own_and_its_queues_time() -> Test {
    let (engine, clock) = clocked();
    let (jobs, dead) = with_dead_letters(&engine, |queue| queue.message_ttl(2 * SECOND));
    jobs.publish(Message::builder("own").expiration(SECOND).build()?)?;
    jobs.publish(Message::builder("queue's").expiration(9 * SECOND).build()?)?;

    for expected in ["own expired", "queue's expired"] {
        clock.advance(SECOND - MS);
        assert_eq!(dead.counts()?.ready, 0);
        clock.advance(MS);
        assert_eq!(death(&dead), expected);
    }
    Ok(())
}

#[test]
fn a_queue_expires_only_once_it_is_unused() -> Test {
    let (engine, clock) = clocked();
    let jobs = engine.queue("jobs").expires(SECOND).declare()?;
    let worker = jobs.consumer().start()?;
    clock.advance(9 * SECOND);
    drop(worker);

    clock.advance(SECOND - MS);
    jobs.publish("publishing is no use of it")?;
    clock.advance(MS);

    assert_eq!(kind(jobs.counts()), ErrorKind::Deleted);
    Ok(())
}

#[test]
fn past_a_length_limit_that_drops_the_oldest_goes() -> Test {
    for limit in [|queue: QueueBuilder| queue.max_length(2), |queue: QueueBuilder| queue.max_length_bytes(4)]
    {
        let (jobs, dead) =
            with_dead_letters(&new_engine(), |queue| limit(queue).overflow(Overflow::DropHead));

        jobs.publish_batch(["aa", "bb", "cc"])?;

        assert_eq!(drain(&jobs), ["bb", "cc"]);
        assert_eq!(death(&dead), "aa maxlen");
    }
    Ok(())
}

#[test]
fn a_full_queue_can_refuse_and_dead_letter_the_newest() -> Test {
    let (jobs, dead) = with_dead_letters(&new_engine(), |queue| {
        queue.max_length(1).overflow(Overflow::RejectPublishDeadLetter)
    });
    jobs.publish("old")?;

    assert_eq!(kind(jobs.publish("new")), ErrorKind::QueueFull);

    assert_eq!(death(&dead), "new maxlen");
    Ok(())
}

#[test]
fn higher_priorities_go_first_up_to_the_maximum() -> Test {
    let jobs = new_engine().queue("jobs").max_priority(2).declare()?;

    jobs.publish("none")?;
    for priority in [1, 2, 9] {
        jobs.publish(Message::builder(priority.to_string()).priority(priority).build()?)?;
    }

    assert_eq!(drain(&jobs), ["2", "9", "1", "none"]);
    Ok(())
}

#[test]
fn a_quorum_queue_counts_returns_and_allows_twenty_unless_told_otherwise() -> Test {
    let engine = new_engine();
    let (jobs, dead) = with_dead_letters(&engine, |queue| queue.quorum(true));
    let endless = engine.queue("endless").quorum(true).delivery_limit(None).declare()?;
    jobs.publish("job")?;
    endless.publish("job")?;

    for returns in 0..=20 {
        let job = fetch(&jobs);
        assert_eq!(job.message().header("x-delivery-count"), (returns > 0).then(|| returns.into()));
        fetch(&endless).nack();
    }

    assert_eq!(death(&dead), "job delivery_limit");
    assert_eq!(drain(&endless), ["job"]);
    Ok(())
}

#[test]
fn one_move_of_a_manual_clock_runs_a_chain_of_deadlines() -> Test {
    let (engine, clock) = clocked();
    let first = engine.queue("first").message_ttl(SECOND).dead_letter_queue("second").declare()?;
    engine.queue("second").message_ttl(SECOND).dead_letter_queue("third").declare()?;
    let (third, start) = (engine.queue("third").declare()?, clock.now());
    first.publish("job")?;

    clock.advance(2 * SECOND);

    assert_eq!(drain(&third), ["job"]);
    assert_eq!(clock.now(), start + 2 * SECOND);
    Ok(())
}
