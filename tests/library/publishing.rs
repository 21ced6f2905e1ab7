//! The ways to publish, and what stops them.

use std::sync::Barrier;
use std::thread;

use bytes::Bytes;
use leveret::{Overflow, Refused};

use crate::*;

fn bounded(engine: &Engine, max_length: u64) -> Queue {
    engine.queue("bounded").max_length(max_length).overflow(Overflow::RejectPublish).declare().unwrap()
}

#[test]
fn text_bytes_and_messages_can_all_be_published() -> Test {
    let jobs = plain_queue();

    jobs.publish("text")?;
    jobs.publish(&b"slice"[..])?;
    jobs.publish(b"vector".to_vec())?;
    jobs.publish(Bytes::from_static(b"bytes"))?;
    jobs.publish(Message::from("message"))?;
    jobs.publish("")?;

    assert_eq!(drain(&jobs), ["text", "slice", "vector", "bytes", "message", ""]);
    Ok(())
}

#[test]
fn properties_and_headers_arrive_as_they_were_sent() -> Test {
    let jobs = plain_queue();

    jobs.publish(Message::builder("{}").content_type("application/json").header("attempt", 2).build()?)?;

    let job = fetch(&jobs);
    assert_eq!(job.message().content_type(), Some("application/json"));
    assert_eq!(job.message().header("attempt"), Some(2.into()));
    assert_eq!((job.exchange(), &*job.routing_key()), ("", "jobs"));
    Ok(())
}

#[test]
fn every_way_of_publishing_reports_a_full_queue() -> Test {
    let folder = tempfile::tempdir().unwrap();
    for engine in [new_engine(), Engine::open(folder.path())?] {
        let jobs = bounded(&engine, 3);

        let refused = jobs.publish_batch(["1", "2", "3", "4", "5"]).unwrap_err();

        assert_eq!(refused.kind(), ErrorKind::QueueFull);
        assert_eq!(refused.into_inner().iter().map(|it| text(it.body())).collect::<Vec<_>>(), ["4", "5"]);
        assert_eq!(kind(jobs.publish("6")), ErrorKind::QueueFull);
        assert_eq!(kind(jobs.publish_confirmed("7").wait()), ErrorKind::QueueFull);
        assert_eq!(jobs.try_publish("8").unwrap_err().into_inner().body(), b"8");
        assert_eq!(drain(&jobs), ["1", "2", "3"]);
    }
    Ok(())
}

#[test]
fn racing_publishers_each_learn_the_true_verdict() -> Test {
    let folder = tempfile::tempdir().unwrap();
    let jobs = bounded(&Engine::open(folder.path())?, 3000);
    let ways: [fn(&Queue) -> bool; 3] = [
        |jobs| jobs.publish("job").is_ok(),
        |jobs| jobs.try_publish("job").is_ok(),
        |jobs| jobs.publish_batch(["job"]).is_ok(),
    ];

    let taken: usize = thread::scope(|scope| {
        let jobs = &jobs;
        let publishers = ways.map(|way| scope.spawn(move || (0..2000).filter(|_| way(jobs)).count()));
        publishers.map(|publisher| publisher.join().unwrap()).iter().sum()
    });

    assert_eq!((taken, jobs.counts()?.ready), (3000, 3000));
    Ok(())
}

#[test]
fn try_publish_is_never_refused_for_the_sake_of_another_thread() -> Test {
    for jobs in [plain_queue(), bounded(&new_engine(), 1_000_000)] {
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| (0..3000).for_each(|_| jobs.try_publish("job").unwrap()));
            }
        });

        assert_eq!(jobs.counts()?.ready, 9000);
    }
    Ok(())
}

/// Has three threads publish until that fails, calls `end` meanwhile, and counts the messages that were `Ok`.
fn published_until<T>(jobs: &Queue, end: impl FnOnce() -> T) -> (u64, T) {
    let ways: [fn(&Queue) -> bool; 3] = [
        |jobs| jobs.publish("job").is_ok(),
        |jobs| jobs.try_publish("job").is_ok(),
        |jobs| jobs.publish_batch(["job"]).is_ok(),
    ];
    let start = Barrier::new(4);
    thread::scope(|scope| {
        let start = &start;
        let publish = |way: fn(&Queue) -> bool| {
            start.wait();
            (0..500).take_while(|_| way(jobs)).count() as u64
        };
        let publishers = ways.map(|way| scope.spawn(move || publish(way)));
        start.wait();
        let ended = end();
        (publishers.map(|publisher| publisher.join().unwrap()).iter().sum(), ended)
    })
}

#[test]
fn a_publish_that_races_with_a_delete_is_counted_by_it_or_fails() -> Test {
    for _ in 0..200 {
        let jobs = plain_queue();
        let (published, deleted) = published_until(&jobs, || jobs.delete());
        assert_eq!(published, deleted?);

        let jobs = plain_queue();
        let (published, deleted) = published_until(&jobs, || jobs.delete_if_empty());
        assert_eq!(published, if deleted.is_ok() { 0 } else { jobs.counts()?.ready });
    }
    Ok(())
}

#[test]
fn a_publish_that_races_with_the_close_is_there_after_a_restart_or_fails() -> Test {
    for _ in 0..30 {
        let folder = tempfile::tempdir().unwrap();
        let engine = Engine::open(folder.path())?;
        let (published, closed) = published_until(&engine.queue("jobs").declare()?, || engine.close());
        closed?;

        assert!(Engine::open(folder.path())?.queue("jobs").declare()?.counts()?.ready >= published);
    }
    Ok(())
}

#[test]
fn no_other_message_comes_between_those_of_a_batch() -> Test {
    let jobs = plain_queue();

    thread::scope(|scope| {
        for body in ["a", "b"] {
            let jobs = &jobs;
            scope.spawn(move || (0..200).for_each(|_| jobs.publish_batch([body; 10]).unwrap()));
        }
    });

    let all = drain(&jobs);
    assert_eq!(all.len(), 4000);
    assert!(all.chunks(10).all(|batch| batch.iter().all(|body| *body == batch[0])));
    Ok(())
}

#[test]
fn the_iterator_of_a_batch_may_use_the_same_queue() -> Test {
    let jobs = plain_queue();

    jobs.publish_batch((0..2).map(|_| jobs.counts().unwrap().ready.to_string()))?;

    assert_eq!(drain(&jobs), ["0", "0"]);
    Ok(())
}

#[test]
fn a_bad_message_is_refused_and_stops_its_whole_batch() -> Test {
    let jobs = Engine::builder().max_body_size(4).in_memory()?.queue("jobs").declare()?;

    assert_eq!(kind(jobs.publish("12345")), ErrorKind::InvalidInput);
    assert_eq!(
        kind(jobs.publish(Message::builder("").expiration(Duration::MAX).build()?)),
        ErrorKind::InvalidInput
    );
    assert_eq!(jobs.publish_batch(["1234", "12345"]).unwrap_err().into_inner().len(), 2);
    assert_eq!(jobs.publish_batch(vec![""; (1 << 20) + 1]).unwrap_err().kind(), ErrorKind::InvalidInput);

    assert_eq!(jobs.counts()?.ready, 0);
    assert_eq!(kind(Engine::builder().max_body_size(0).in_memory()), ErrorKind::InvalidInput);
    Ok(())
}

#[test]
fn at_the_memory_limit_publishing_fails_until_the_same_thread_has_consumed() -> Test {
    let jobs = Engine::builder().memory_limit(1 << 20).in_memory()?.queue("jobs").declare()?;

    let taken = (0..10_000).take_while(|_| jobs.publish([0; 1000]).is_ok()).count();

    assert!((800..1200).contains(&taken), "{taken}");
    assert_eq!(kind(jobs.publish("more")), ErrorKind::ResourceLimit);
    assert_eq!(kind(jobs.publish_confirmed("more").wait()), ErrorKind::ResourceLimit);
    assert_eq!(jobs.try_publish("more").map_err(|it: Refused| it.kind()), Err(ErrorKind::ResourceLimit));
    assert_eq!(drain(&jobs).len(), taken);
    jobs.publish("more")
}

#[test]
fn below_the_free_disk_limit_publishing_fails() -> Test {
    let folder = tempfile::tempdir().unwrap();
    let jobs = Engine::builder().free_disk_limit(u64::MAX).open(folder.path())?.queue("jobs").declare()?;

    assert_eq!(kind(jobs.publish("job")), ErrorKind::ResourceLimit);
    Ok(())
}

#[test]
fn a_receipt_keeps_its_outcome() -> Test {
    let folder = tempfile::tempdir().unwrap();
    let jobs = bounded(&Engine::open(folder.path())?, 1);
    let [mut taken, mut refused] = ["1", "2"].map(|body| jobs.publish_confirmed(body));

    taken.wait_timeout(PATIENCE)?;
    assert_eq!(kind(refused.wait_timeout(PATIENCE)), ErrorKind::QueueFull);

    assert_eq!(kind(refused.wait()), ErrorKind::QueueFull);
    taken.wait()
}

#[test]
fn a_length_limit_refuses_unless_the_queue_was_made_to_drop() -> Test {
    let engine = new_engine();
    for builder in [engine.queue("by count").max_length(1), engine.queue("by size").max_length_bytes(5)] {
        let jobs = builder.clone().declare()?;
        jobs.publish("first")?;
        assert_eq!(kind(builder.declare()?.publish("later")), ErrorKind::QueueFull);
        assert_eq!(drain(&jobs), ["first"]);
    }

    engine.queue("stored").argument("x-max-length", 1).declare()?;
    let stored = engine.queue("stored").max_length(1).declare()?;
    stored.publish_batch(["first", "later"])?;
    assert_eq!(drain(&stored), ["later"]);
    Ok(())
}
