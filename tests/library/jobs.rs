//! Typed messages, the calls on one delivery, changes of settings, and totals.

use leveret::{BoxError, Codec, Retry};

use crate::lifetimes::{death, with_dead_letters};
use crate::*;

/// Numbers as their digits.
pub struct Digits;

impl Codec<u32> for Digits {
    fn content_type(&self) -> &str {
        "text/plain"
    }

    fn encode(&self, number: &u32) -> Result<Vec<u8>, BoxError> {
        if *number == 13 { Err("unlucky".into()) } else { Ok(number.to_string().into()) }
    }

    fn decode(&self, body: &[u8]) -> Result<u32, BoxError> {
        Ok(str::from_utf8(body)?.parse()?)
    }
}

#[test]
fn a_body_that_does_not_decode_is_dead_lettered_with_the_reason() -> Test {
    let (jobs, dead) = with_dead_letters(&new_engine(), |queue| queue.consumer_timeout(PATIENCE));
    let numbers = jobs.typed_with(Digits);
    let (mut worker, mut mourner) = (numbers.consume()?, dead.consumer().start()?);
    jobs.publish("seven")?;
    numbers.publish(&7)?;
    assert_eq!(
        [kind(numbers.publish(&13)), kind(numbers.publish_confirmed(&13).wait())],
        [ErrorKind::InvalidInput; 2]
    );

    let job = worker.recv_timeout(PATIENCE)?;

    assert_eq!(job.delivery().message().content_type(), Some("text/plain"));
    assert_eq!(job.ack(), 7);
    let reason = next(&mut mourner).message().header("x-reject-reason");
    assert_eq!(reason, Some("cannot decode the body: invalid digit found in string".into()));
    Ok(())
}

#[test]
fn a_timeout_can_be_extended_until_it_has_passed() -> Test {
    let (local, clock) = clocked();
    let jobs = reached(local).queue("jobs").declare()?;
    let mut worker = jobs.consumer().timeout(SECOND).start()?;
    jobs.publish("long")?;
    let job = next(&mut worker);

    job.extend_timeout(9 * SECOND)?;
    job.extend_timeout(MS)?;
    clock.advance(9 * SECOND - MS);
    assert_eq!(jobs.counts()?.unacked, 1);
    clock.advance(MS);

    assert_eq!(kind(job.extend_timeout(SECOND)), ErrorKind::ConsumerTimedOut);
    assert_eq!(kind(worker.recv_timeout(PATIENCE)), ErrorKind::ConsumerTimedOut);
    assert_eq!(drain(&jobs), ["long"]);
    Ok(())
}

#[test]
fn one_delivery_can_be_retried_after_a_time_of_its_own() -> Test {
    let (local, clock) = clocked();
    let engine = reached(local);
    for builder in [engine.queue("plain"), engine.queue("retrying").retry(Retry::after(SECOND))] {
        let jobs = builder.declare()?;
        jobs.publish_batch(["postponed", "other"])?;

        fetch(&jobs).retry_after(9 * SECOND);

        assert_eq!((jobs.counts()?.delayed, drain(&jobs)), (1, vec!["other".into()]));
        clock.advance(9 * SECOND - MS);
        assert_eq!(jobs.counts()?.ready, 0);
        clock.advance(MS);
        assert_eq!(drain(&jobs), ["postponed"]);
    }
    Ok(())
}

#[test]
fn a_released_delivery_uses_up_no_attempt_and_does_not_wait() -> Test {
    let (jobs, dead) =
        with_dead_letters(&new_engine(), |queue| queue.delivery_limit(0).retry(Retry::after(PATIENCE)));
    jobs.publish("job")?;

    for _ in 0..3 {
        let job = fetch(&jobs);
        assert_eq!(job.delivery_count(), Some(0));
        job.release();
    }
    fetch(&jobs).retry_after(MS);

    assert_eq!(death(&dead), "job delivery_limit");
    Ok(())
}

/// What a crash at this moment would leave of the folder.
fn after_a_crash(folder: &tempfile::TempDir) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for file in std::fs::read_dir(folder.path()).unwrap().flatten() {
        std::fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    copy
}

#[test]
fn a_confirmed_ack_and_a_flushed_publish_outlive_a_crash() -> Test {
    let folder = tempfile::tempdir().unwrap();
    let engine = reached(Engine::open(folder.path())?);
    let jobs = engine.queue("jobs").declare()?;
    let survivors = || {
        let copy = after_a_crash(&folder);
        drain(&Engine::open(copy.path()).unwrap().find_queue("jobs").unwrap())
    };
    jobs.publish("done")?;
    jobs.publish("kept")?;
    engine.flush()?;
    assert_eq!(survivors(), ["done", "kept"]);

    fetch(&jobs).ack_confirmed()?;

    assert_eq!(survivors(), ["kept"]);
    Ok(())
}

#[test]
fn a_job_that_keeps_killing_the_process_reaches_its_delivery_limit() -> Test {
    let (mut folder, mut crashed) = (tempfile::tempdir().unwrap(), Vec::new());
    for crashes in 0..=3 {
        let (jobs, dead) =
            with_dead_letters(&reached(Engine::open(folder.path())?), |queue| queue.delivery_limit(2));
        if crashes == 0 {
            jobs.publish("poison")?;
            fetch(&jobs).record_attempt()?.unwrap().release();
        }

        let job = fetch(&jobs);
        assert_eq!(job.delivery_count(), Some(crashes));
        let job = job.record_attempt()?;

        assert_eq!(job.is_some(), crashes < 3);
        match job {
            Some(_out) => {
                let survivor = after_a_crash(&folder);
                crashed.push(std::mem::replace(&mut folder, survivor));
            }
            None => assert_eq!(death(&dead), "poison delivery_limit"),
        }
    }
    Ok(())
}

#[test]
fn a_repeated_job_comes_once_more_with_all_of_its_attempts() -> Test {
    let (local, clock) = clocked();
    let jobs = reached(local).queue("jobs").deduplicate(true).delivery_limit(1).declare()?;
    for _ in 0..3 {
        jobs.publish(named("sweep"))?;
        fetch(&jobs).nack();

        fetch(&jobs).repeat_after(SECOND)?;

        assert_eq!((jobs.counts()?.ready, jobs.counts()?.delayed), (0, 1));
        clock.advance(SECOND);
    }
    assert_eq!(fetch(&jobs).message().header("x-delivery-count"), None);
    Ok(())
}

#[test]
fn a_job_that_is_repeated_on_a_full_queue_waits_for_its_time_and_then_for_room() -> Test {
    let (local, clock) = clocked();
    let engine = reached(local);
    let (jobs, others) = (engine.queue("jobs").max_length(1).declare()?, engine.queue("others").declare()?);
    jobs.publish("sweep")?;
    let sweep = fetch(&jobs);
    jobs.publish("filler")?;

    sweep.repeat_after(SECOND)?;

    clock.advance(SECOND - MS);
    assert_eq!((jobs.counts()?.ready, jobs.counts()?.delayed), (1, 1));
    // A delayed message that replaces no delivery of its own queue still needs room.
    others.publish("other")?;
    let mut adding = engine.transaction();
    adding.ack(fetch(&others))?;
    adding.publish(&jobs, delayed("more", SECOND))?;
    assert_eq!(kind(adding.commit()), ErrorKind::QueueFull);
    clock.advance(MS);
    assert_eq!((jobs.counts()?.ready, jobs.counts()?.delayed), (1, 1));
    assert_eq!(drain(&jobs), ["filler", "sweep"]);
    Ok(())
}

#[test]
fn a_job_is_repeated_while_a_publisher_takes_any_room_that_there_is() -> Test {
    let (local, _clock) = clocked();
    let engine = reached(local);
    let jobs = engine.queue("jobs").max_length(1).declare()?;
    let (mut accepted, mut repeated) = (0, 0);
    std::thread::scope(|scope| -> Test {
        let publisher = scope.spawn(|| (0..2000).filter(|_| jobs.publish("job").is_ok()).count() as u64);
        while !publisher.is_finished() || jobs.counts()?.ready > 0 {
            if let Some(job) = jobs.get()? {
                job.repeat_after(SECOND)?;
                repeated += 1;
            }
        }
        accepted = publisher.join().unwrap();
        Ok(())
    })?;

    assert_eq!((repeated, jobs.counts()?.delayed), (accepted, accepted));
    Ok(())
}

#[test]
fn new_settings_reach_a_running_queue_and_outlive_a_restart() -> Test {
    let folder = tempfile::tempdir().unwrap();
    let local = Engine::open(folder.path())?;
    let engine = reached(local.clone());
    let old = engine.queue("jobs").max_length(1).message_ttl(PATIENCE).declare_or_update()?;
    old.publish("1")?;

    engine.queue("jobs").max_length(2).declare_or_update()?;

    old.publish("2")?;
    assert_eq!(kind(old.publish("3")), ErrorKind::QueueFull);
    assert_eq!(kind(engine.queue("jobs").max_priority(3).declare_or_update()), ErrorKind::Conflict);
    assert_eq!(
        kind(engine.queue("jobs").expires(Duration::ZERO).declare_or_update()),
        ErrorKind::InvalidInput
    );
    local.close()?;
    assert_eq!(drain(&Engine::open(folder.path())?.queue("jobs").max_length(2).declare()?), ["1", "2"]);
    Ok(())
}

#[test]
fn totals_count_each_way_out_of_a_queue() -> Test {
    let jobs = new_engine().queue("jobs").deduplicate(true).declare()?;
    jobs.publish_batch(["a", "a", "b"].map(named))?;
    fetch(&jobs).nack();
    fetch(&jobs).ack();
    fetch(&jobs).reject();

    let it = jobs.totals()?;

    assert_eq!(
        [it.published, it.delivered, it.redelivered, it.acked, it.dropped, it.duplicates],
        [3, 3, 1, 1, 1, 1]
    );
    Ok(())
}

#[test]
fn a_name_stays_inside_its_label_in_the_metrics() -> Test {
    let engine = Engine::in_memory();
    engine.queue(r#"a"b\c"#).declare()?.publish("job")?;

    let page = engine.metrics()?;

    assert!(
        page.contains(r#"rabbitmq_queue_messages_published_total{vhost="/",queue="a\"b\\c"} 1"#),
        "{page}"
    );
    Ok(())
}
