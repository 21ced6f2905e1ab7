//! Sharing, prefetch, settling and the ends of a consumer.

use std::thread;

use leveret::{SharedPrefetch, Wait};

use crate::*;

const WAITS: [Wait; 3] = [Wait::SpinThenPark, Wait::Park, Wait::Spin];

#[test]
fn consumers_take_turns_and_a_full_one_is_skipped() -> Test {
    let jobs = plain_queue();
    let (mut small, mut large) = (jobs.consumer().prefetch(2).start()?, jobs.consumer().start()?);

    jobs.publish_batch(["1", "2", "3", "4", "5", "6"])?;

    let held = (arrived(&mut small), arrived(&mut large));
    assert_eq!(bodies(&held.0), ["1", "3"]);
    assert_eq!(bodies(&held.1), ["2", "4", "5", "6"]);
    Ok(())
}

#[test]
fn the_default_prefetch_is_finite_and_zero_lifts_it() -> Test {
    let jobs = plain_queue();
    jobs.publish_batch((0..1000).map(|_| "job"))?;
    let mut worker = jobs.consumer().start()?;

    let held = arrived(&mut worker);
    assert_eq!(held.len(), 64);

    worker.set_prefetch(0);
    assert_eq!(arrived(&mut worker).len(), 1000 - 64);
    Ok(())
}

#[test]
fn prefetch_in_bytes_holds_back_all_but_a_lone_large_body() -> Test {
    let jobs = plain_queue();
    let mut worker = jobs.consumer().prefetch_bytes(5).start()?;
    jobs.publish_batch(["aa", "bb", "larger than the limit", "cc"])?;

    for expected in [&["aa", "bb"][..], &["larger than the limit"], &["cc"]] {
        let held = arrived(&mut worker);
        assert_eq!(bodies(&held), expected);
        held.into_iter().for_each(Delivery::ack);
    }
    Ok(())
}

#[test]
fn a_shared_prefetch_spans_queues_and_can_be_raised() -> Test {
    let (engine, shared) = (new_engine(), SharedPrefetch::new(2));
    let (reads, writes) = (engine.queue("reads").declare()?, engine.queue("writes").declare()?);
    let mut reader = reads.consumer().shared_prefetch(&shared).start()?;
    let mut writer = writes.consumer().shared_prefetch(&shared).start()?;
    reads.publish_batch(["r1", "r2"])?;
    writes.publish_batch(["w1", "w2", "w3"])?;
    let (first, _second) = (next(&mut reader), next(&mut reader));
    assert!(writer.try_recv()?.is_none());

    first.ack();
    let third = arrived(&mut writer);
    assert_eq!(bodies(&third), ["w1"]);

    shared.set_limit(3);
    assert_eq!((bodies(&arrived(&mut writer)), shared.limit()), (vec!["w2".into()], 3));
    Ok(())
}

#[test]
fn a_dropped_or_nacked_delivery_returns_ahead_of_later_messages() -> Test {
    for give_back in [drop, Delivery::nack] {
        let jobs = plain_queue();
        let mut worker = jobs.consumer().prefetch(1).start()?;
        jobs.publish_batch(["first", "second"])?;
        let first = worker.recv()?;
        assert!(!first.is_redelivered());

        give_back(first);

        let again = worker.recv()?;
        assert_eq!((again.body(), again.is_redelivered()), (&b"first"[..], true));
    }
    Ok(())
}

#[test]
fn deliveries_returned_in_any_order_regain_their_original_one() -> Test {
    let jobs = plain_queue();
    jobs.publish_batch(["1", "2", "3", "4"])?;
    let [first, second, third] = [(); 3].map(|()| fetch(&jobs));

    drop((third, first, second));

    assert_eq!(drain(&jobs), ["1", "2", "3", "4"]);
    Ok(())
}

#[test]
fn a_dropped_consumer_gives_back_unmarked_what_it_never_received() -> Test {
    let jobs = plain_queue();
    let mut worker = jobs.consumer().start()?;
    jobs.publish_batch(["received", "prefetched"])?;
    let received = worker.recv()?;

    drop(worker);

    assert!(!jobs.peek(0, 1)?[0].is_redelivered());
    assert_eq!(jobs.counts()?.unacked, 1);
    thread::spawn(|| received.ack()).join().unwrap();
    assert_eq!(drain(&jobs), ["prefetched"]);
    assert_eq!(jobs.counts()?, Default::default());
    Ok(())
}

#[test]
fn an_auto_ack_consumer_loses_only_what_it_received() -> Test {
    let jobs = plain_queue();
    let mut worker = jobs.consumer().auto_ack(true).prefetch(1).start()?;
    jobs.publish_batch(["dropped", "nacked", "never received"])?;

    drop(worker.recv()?);
    worker.recv()?.nack();
    drop(worker);

    assert_eq!(drain(&jobs), ["never received"]);
    Ok(())
}

#[test]
fn a_lower_priority_gets_only_what_the_higher_has_no_room_for() -> Test {
    let jobs = plain_queue();
    let mut spare = jobs.consumer().priority(-1).start()?;
    let _main = jobs.consumer().prefetch(2).start()?;

    jobs.publish_batch(["1", "2", "3"])?;

    assert_eq!(bodies(&arrived(&mut spare)), ["3"]);
    Ok(())
}

#[test]
fn a_standby_takes_over_in_order_from_the_single_active_consumer() -> Test {
    let jobs = new_engine().queue("jobs").single_active_consumer(true).declare()?;
    let (active, mut standby) = (jobs.consumer().prefetch(1).start()?, jobs.consumer().start()?);
    jobs.publish_batch(["1", "2"])?;
    assert!(standby.try_recv()?.is_none());
    assert_eq!(jobs.consumers()?.iter().map(|consumer| consumer.active).collect::<Vec<_>>(), [true, false]);

    drop(active);

    assert_eq!(bodies(&arrived(&mut standby)), ["1", "2"]);
    Ok(())
}

#[test]
fn an_exclusive_consumer_is_alone() -> Test {
    let jobs = plain_queue();
    let other = jobs.consumer().start()?;
    assert_eq!(kind(jobs.consumer().exclusive(true).start()), ErrorKind::AccessRefused);
    drop(other);

    let _only = jobs.consumer().exclusive(true).start()?;
    assert_eq!(kind(jobs.consumer().start()), ErrorKind::AccessRefused);
    Ok(())
}

#[test]
fn racing_starts_under_one_tag_make_one_consumer() -> Test {
    let jobs = plain_queue();

    let starts = thread::scope(|scope| {
        [(); 4]
            .map(|()| scope.spawn(|| jobs.consumer().tag("only").start()))
            .map(|start| start.join().unwrap())
    });

    let errors: Vec<_> = starts.iter().filter_map(|start| Some(start.as_ref().err()?.kind())).collect();
    assert_eq!(errors, [ErrorKind::TagInUse; 3]);
    assert_eq!(jobs.counts()?.consumers, 1);
    Ok(())
}

#[test]
fn bad_consumer_options_are_refused_by_name() {
    let jobs = plain_queue();
    for (builder, name) in [
        (jobs.consumer().tag("t".repeat(256)), "tag"),
        (jobs.consumer().timeout(Duration::ZERO), "x-consumer-timeout"),
        (jobs.consumer().timeout(Duration::MAX), "x-consumer-timeout"),
    ] {
        let error = builder.start().unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(name), "{error}");
    }
}

#[test]
fn a_consumer_cancelled_by_tag_still_gets_what_it_was_sent() -> Test {
    let jobs = plain_queue();
    let mut worker = jobs.consumer().tag("resizer").prefetch(7).priority(3).start()?;
    jobs.publish("before")?;
    let listed = &jobs.consumers()?[0];
    assert_eq!((&*listed.tag, listed.prefetch, listed.priority, listed.unacked), ("resizer", 7, 3, 1));

    jobs.cancel_consumer("resizer")?;
    jobs.publish("after")?;

    worker.recv()?.ack();
    assert_eq!(kind(worker.recv()), ErrorKind::Cancelled);
    assert_eq!(kind(jobs.cancel_consumer("resizer")), ErrorKind::NotFound);
    assert_eq!(drain(&jobs), ["after"]);
    Ok(())
}

#[test]
fn cancel_delete_and_close_each_wake_a_waiting_consumer_with_their_own_error() -> Test {
    for wait in WAITS {
        for expected in [ErrorKind::Cancelled, ErrorKind::Deleted, ErrorKind::Closed] {
            let engine = new_engine();
            let jobs = engine.queue("jobs").declare()?;
            let mut worker = jobs.consumer().tag("worker").wait(wait).start()?;
            let waiting = thread::spawn(move || (kind(worker.recv()), kind(worker.try_recv())));
            // The outcome is the same either way, but this makes it likely that the worker is asleep.
            thread::sleep(2 * MS);

            match expected {
                ErrorKind::Cancelled => jobs.cancel_consumer("worker")?,
                ErrorKind::Deleted => assert_eq!(jobs.delete()?, 0),
                _ => engine.close()?,
            }

            assert_eq!(waiting.join().unwrap(), (expected, expected));
        }
    }
    Ok(())
}

#[test]
fn a_receive_that_times_out_leaves_the_consumer_running() -> Test {
    for wait in WAITS {
        let jobs = plain_queue();
        let mut worker = jobs.consumer().wait(wait).start()?;

        assert_eq!(kind(worker.recv_timeout(MS)), ErrorKind::TimedOut);
        assert_eq!(kind(worker.recv_timeout(Duration::ZERO)), ErrorKind::TimedOut);

        jobs.publish("job")?;
        assert_eq!(worker.recv_timeout(Duration::MAX)?.body(), b"job");
    }
    Ok(())
}

#[test]
fn racing_publishers_and_workers_do_every_job_once_and_in_order() -> Test {
    const EACH: u32 = 20_000;
    for (prefetch, wait) in [(1, Wait::Park), (3, Wait::SpinThenPark), (0, Wait::SpinThenPark)] {
        let jobs = plain_queue();
        let (sender, done) = std::sync::mpsc::channel();
        let mut seen = thread::scope(|scope| {
            for _ in 0..3 {
                let (mut worker, sender) =
                    (jobs.consumer().prefetch(prefetch).wait(wait).start().unwrap(), sender.clone());
                scope.spawn(move || {
                    let mut last = [None; 2];
                    while let Ok(job) = worker.recv() {
                        let number = number(job.body());
                        job.ack();
                        sender.send((number, last[(number / EACH) as usize].replace(number))).unwrap();
                    }
                });
            }
            for numbers in [0..EACH, EACH..2 * EACH] {
                scope.spawn(|| numbers.for_each(|number| jobs.publish(number.to_le_bytes()).unwrap()));
            }
            let seen: Vec<_> = (0..2 * EACH).map_while(|_| done.recv_timeout(PATIENCE).ok()).collect();
            jobs.delete().unwrap();
            seen
        });
        seen.sort_unstable();
        assert!(seen.iter().map(|(number, _)| *number).eq(0..2 * EACH));
        assert!(seen.iter().all(|(number, before)| *before < Some(*number)));
    }
    Ok(())
}

#[test]
fn consumers_that_come_go_and_fail_lose_nothing() -> Test {
    const COUNT: u32 = 5000;
    let jobs = plain_queue();
    let work = |seed: u64| {
        let (mut random, mut acked) = (fastrand::Rng::with_seed(seed), Vec::new());
        for _ in 0..300 {
            let mut worker = jobs.consumer().prefetch(random.u32(..9)).start().unwrap();
            for _ in 0..random.u8(..20) {
                let Ok(job) = worker.recv_timeout(Duration::ZERO) else { continue };
                match random.u8(..4) {
                    0 => job.nack(),
                    1 => drop(job),
                    _ => {
                        acked.push(number(job.body()));
                        job.ack();
                    }
                }
            }
        }
        acked
    };

    let mut acked = thread::scope(|scope| {
        let workers = [1, 2, 3].map(|seed| scope.spawn(move || work(seed)));
        (0..COUNT).for_each(|number| jobs.publish(number.to_le_bytes()).unwrap());
        workers.map(|worker| worker.join().unwrap()).concat()
    });

    assert_eq!(jobs.counts()?.unacked, 0);
    acked.extend(jobs.peek(0, COUNT as usize)?.iter().map(|job| number(job.body())));
    acked.sort_unstable();
    assert!(acked.into_iter().eq(0..COUNT));
    Ok(())
}

#[test]
fn a_burst_that_a_consumer_has_credit_for_is_neither_dropped_nor_refused() -> Test {
    let engine = new_engine();
    let builders = [
        engine.queue("expiring").message_ttl(Duration::ZERO),
        engine.queue("dropping").max_length(5).overflow(leveret::Overflow::DropHead),
        engine.queue("refusing").max_length(5),
    ];
    for (builder, body_bytes) in builders.iter().flat_map(|builder| [(builder, 4), (builder, 20_000)]) {
        let jobs = builder.clone().declare()?;
        let mut worker = jobs.consumer().prefetch(1000).start()?;
        for count in 0..1000_u32 {
            jobs.publish([&count.to_le_bytes()[..], &vec![0; body_bytes - 4]].concat())?;
        }
        assert_eq!((jobs.counts()?.ready, jobs.counts()?.unacked), (0, 1000));
        let all = arrived(&mut worker);
        assert!(all.iter().map(|delivery| number(delivery.body())).eq(0..1000), "{jobs:?}");
        all.into_iter().for_each(Delivery::ack);
    }
    Ok(())
}

#[test]
fn a_message_that_expires_at_once_reaches_a_consumer_with_credit_behind_a_burst() -> Test {
    let jobs = plain_queue();
    let mut worker = jobs.consumer().prefetch(0).start()?;
    jobs.publish_batch(vec!["patient"; 500])?;
    jobs.publish(Message::builder("now or never").expiration(Duration::ZERO).build()?)?;
    assert_eq!((jobs.counts()?.ready, arrived(&mut worker).len()), (0, 501));
    Ok(())
}

#[test]
fn a_burst_goes_back_whole_when_its_consumer_leaves_and_is_counted_by_a_delete() -> Test {
    let jobs = new_engine().queue("jobs").max_length(1000).declare()?;
    let start = || jobs.consumer().prefetch(1000).start();
    let worker = start()?;
    jobs.publish_batch((0..1000_u32).map(|count| count.to_le_bytes().to_vec()))?;
    drop(worker);
    let mut worker = start()?;
    worker.cancel();
    assert_eq!(jobs.counts()?.ready, 1000 - 256);
    assert_eq!(number(next(&mut worker).body()), 0);
    drop(worker);

    let _worker = start()?;
    assert_eq!(jobs.delete()?, 1000 - 256);
    Ok(())
}

#[test]
fn a_consumer_with_no_prefetch_that_takes_nothing_leaves_a_length_limit_in_force() -> Test {
    let jobs = new_engine().queue("jobs").max_length(5).declare()?;
    let _stuck = jobs.consumer().prefetch(0).start()?;
    let taken = (0..1000).take_while(|_| jobs.publish(vec![0; 1 << 16]).is_ok()).count();
    assert!((128..160).contains(&taken), "{taken}");
    Ok(())
}

#[test]
fn a_timeout_uses_up_an_attempt_only_of_what_was_received() -> Test {
    let (engine, clock) = clocked();
    let jobs = engine.queue("jobs").delivery_limit(0).consumer_timeout(SECOND).declare()?;
    let mut worker = jobs.consumer().start()?;
    jobs.publish_batch((0..50).map(|count| count.to_string()))?;
    let _stuck = next(&mut worker);

    clock.advance(SECOND);

    assert_eq!(drain(&jobs), Vec::from_iter((1..50).map(|count| count.to_string())));
    Ok(())
}

#[test]
fn a_better_consumer_of_a_quorum_queue_takes_over_once_the_active_one_has_settled() -> Test {
    let jobs = new_engine().queue("jobs").quorum(true).single_active_consumer(true).declare()?;
    let mut first = jobs.consumer().start()?;
    jobs.publish("held")?;
    let held = next(&mut first);
    let mut better = jobs.consumer().priority(9).start()?;
    jobs.publish("later")?;
    assert!(arrived(&mut first).is_empty() && arrived(&mut better).is_empty());

    held.ack();

    assert_eq!(bodies(&arrived(&mut better)), ["later"]);
    drop(better);
    assert_eq!(bodies(&arrived(&mut first)), ["later"]);
    Ok(())
}

#[test]
fn a_message_that_expires_does_not_send_later_bursts_past_the_backlog() -> Test {
    let jobs = plain_queue();
    let mut worker = jobs.consumer().prefetch(1000).start()?;
    jobs.publish(Message::builder("urgent").expiration(PATIENCE).build()?)?;
    next(&mut worker).ack();

    (0..1000).try_for_each(|_| jobs.publish("job"))?;

    assert_eq!(jobs.purge()?, 1000 - 256);
    Ok(())
}

#[test]
fn try_recv_finds_a_message_whose_publish_has_returned() -> Test {
    let jobs = plain_queue();
    let mut worker = jobs.consumer().start()?;
    let (rival, (_running, stopped)) = (jobs.clone(), std::sync::mpsc::channel::<()>());
    std::thread::spawn(move || {
        while stopped.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty) {
            rival.purge().unwrap();
            rival.counts().unwrap();
        }
    });
    for _ in 0..20_000 {
        jobs.publish("job")?;
        worker.try_recv()?.expect("it has been published").ack();
    }
    Ok(())
}

#[test]
fn try_recv_drains_a_stored_backlog_without_a_gap() -> Test {
    let folder = tempfile::tempdir().unwrap();
    let jobs = Engine::open(folder.path())?.queue("jobs").declare()?;
    (0..300).try_for_each(|_| jobs.publish(vec![0; 100_000]))?;
    let mut worker = jobs.consumer().start()?;
    assert_eq!(std::iter::from_fn(|| worker.try_recv().unwrap()).map(Delivery::ack).count(), 300);
    Ok(())
}
