//! Rust values, waiting for room, several consumers at once, batches, and request and reply.

use std::sync::Arc;
use std::thread;

use futures::FutureExt;
use futures::executor::block_on;
use leveret::{ExchangeKind, Overflow, Select};

use crate::lifetimes::with_dead_letters;
use crate::*;

#[test]
fn a_value_is_shared_by_all_copies_and_dropped_with_the_last() -> Test {
    let engine = Engine::in_memory();
    let ((jobs, dead), other) = (with_dead_letters(&engine, |queue| queue), engine.queue("other").declare()?);
    let all = engine.exchange("all", ExchangeKind::Fanout).declare()?;
    [&jobs, &other].into_iter().try_for_each(|queue| all.bind(queue, ""))?;
    let value = Arc::new(String::from("tick"));

    all.publish("key", Message::builder(Message::from_shared_value(value.clone())).header("n", 1).build()?)?;
    fetch(&jobs).reject();

    for copy in [fetch(&dead), fetch(&other)] {
        assert!(std::ptr::eq(copy.value::<String>().unwrap(), &*value));
        assert_eq!((copy.value::<u8>(), copy.message().header("n")), (None, Some(1.into())));
        copy.ack();
    }
    assert_eq!(Arc::strong_count(&value), 1);
    assert_eq!(Message::from_value(7_u8).into_value::<u8>().ok(), Some(Arc::new(7)));
    Ok(())
}

#[test]
fn an_engine_that_could_page_a_value_to_disk_refuses_it() -> Test {
    let folder = tempfile::tempdir().unwrap();
    let engine = Engine::open(folder.path())?;
    let jobs = engine.queue("jobs").durable(false).declare()?;

    assert_eq!(kind(jobs.publish(Message::from_value(1))), ErrorKind::Unsupported);
    assert_eq!(
        kind(engine.find_exchange("")?.publish("jobs", Message::from_value(1))),
        ErrorKind::Unsupported
    );
    Ok(())
}

#[test]
fn publishers_that_wait_for_room_lose_nothing_and_keep_their_order() -> Test {
    const EACH: u32 = 40;
    for auto_ack in [false, true] {
        let engine = new_engine();
        let (jobs, by_name) = (engine.queue("jobs").max_length(2).declare()?, engine.find_exchange("")?);
        let mut worker = jobs.consumer().prefetch(1).auto_ack(auto_ack).start()?;

        let mut seen = thread::scope(|scope| {
            scope
                .spawn(|| (0..EACH).for_each(|it| jobs.publish_timeout(it.to_le_bytes(), PATIENCE).unwrap()));
            scope.spawn(|| {
                for number in EACH..2 * EACH {
                    block_on(by_name.publish_timeout_async("jobs", number.to_le_bytes(), PATIENCE)).unwrap();
                }
            });
            let take = |job: Delivery| (number(job.body()), job.ack()).0;
            Vec::from_iter((0..2 * EACH).map(|_| take(next(&mut worker))))
        });

        seen.sort_by_key(|number| number / EACH);
        assert!(seen.into_iter().eq(0..2 * EACH));
    }
    Ok(())
}

#[test]
fn a_stored_message_that_needs_no_ack_leaves_its_room_as_it_is_received() -> Test {
    let folder = tempfile::tempdir().unwrap();
    let jobs = Engine::open(folder.path())?.queue("jobs").max_length(2).declare()?;
    let mut worker = jobs.consumer().auto_ack(true).start()?;
    jobs.publish_batch(["a", "b"])?;
    let mut waiting = std::pin::pin!(jobs.publish_timeout_async("c", PATIENCE));
    assert!(futures::FutureExt::now_or_never(&mut waiting).is_none());

    assert_eq!(worker.recv()?.body(), b"a");

    Ok(block_on(waiting)?)
}

#[test]
fn a_wait_for_room_that_times_out_hands_the_message_back_and_no_queue_has_it() -> Test {
    let engine = new_engine();
    let [roomy, full] = ["roomy", "full"].map(|name| engine.queue(name).max_length(1).declare().unwrap());
    let all = engine.exchange("all", ExchangeKind::Fanout).declare()?;
    [&roomy, &full].into_iter().try_for_each(|queue| all.bind(queue, ""))?;
    full.publish("first")?;

    let refusals = [
        full.publish_timeout("late", MS).unwrap_err(),
        block_on(full.publish_timeout_async("late", MS)).unwrap_err(),
        all.publish_timeout("", "late", MS).unwrap_err(),
    ];

    for refused in refusals {
        assert_eq!((refused.kind(), refused.into_inner().body()), (ErrorKind::TimedOut, &b"late"[..]));
    }
    roomy.publish("its promised room is free again")?;
    assert_eq!((drain(&roomy).len(), drain(&full).len()), (1, 1));
    Ok(())
}

#[test]
fn room_goes_to_the_first_who_still_waits_and_makes_no_dead_letter() -> Test {
    let (jobs, dead) = with_dead_letters(&Engine::in_memory(), |queue| {
        queue.max_length(1).overflow(Overflow::RejectPublishDeadLetter)
    });
    jobs.publish("old")?;
    let mut waits =
        ["gone", "first", "second"].map(|body| Box::pin(jobs.publish_timeout_async(body, Duration::MAX)));
    assert!(waits.iter_mut().all(|wait| wait.now_or_never().is_none()));
    let [gone, first, second] = waits;
    drop(gone);

    assert_eq!(drain(&jobs), ["old"]);
    block_on(first)?;
    assert_eq!(drain(&jobs), ["first"]);
    jobs.delete()?;

    assert_eq!(block_on(second).unwrap_err().kind(), ErrorKind::Deleted);
    assert_eq!(dead.counts()?.ready, 0);
    Ok(())
}

#[test]
fn a_publisher_can_wait_out_the_memory_limit() -> Test {
    let jobs = Engine::builder().memory_limit(1 << 20).in_memory()?.queue("jobs").declare()?;
    assert!((0..10_000).any(|_| jobs.publish([0; 1000]).is_err()));
    let mut wait = Box::pin(jobs.publish_timeout_async("more", PATIENCE));
    assert!((&mut wait).now_or_never().is_none());

    jobs.purge()?;

    block_on(wait)?;
    assert_eq!(drain(&jobs), ["more"]);
    Ok(())
}

#[test]
fn selected_consumers_take_turns_unless_biased_and_leave_as_they_end() -> Test {
    let engine = Engine::in_memory();
    let queues = ["a", "b", "c"].map(|name| engine.queue(name).declare().unwrap());
    let mut select = Select::new(queues.iter().map(|queue| queue.consumer().auto_ack(true).start().unwrap()));
    let round = |select: &mut Select| {
        queues.iter().for_each(|queue| queue.publish_batch(["1", "2"]).unwrap());
        String::from_iter(std::iter::from_fn(|| Some(select.try_recv().unwrap()?.queue().to_owned())))
    };
    assert_eq!(round(&mut select), "abcabc");
    select = select.biased();
    assert_eq!(round(&mut select), "aabbcc");
    assert_eq!(kind(select.recv_timeout(MS)), ErrorKind::TimedOut);

    queues[0].close()?;
    queues[1].delete()?;
    assert_eq!(kind(select.recv()), ErrorKind::Deleted);
    let last = queues[2].clone();
    thread::spawn(move || last.publish("last").and_then(|()| last.close()));

    assert_eq!(select.recv()?.body(), b"last");
    assert_eq!(kind(block_on(select.recv_async())), ErrorKind::Drained);
    Ok(())
}

#[test]
fn batches_from_several_consumers_are_acked_together() -> Test {
    let jobs = plain_queue();
    let mut workers = [(); 2].map(|()| jobs.consumer().prefetch(5).start().unwrap());
    jobs.publish_batch(["job"; 10])?;
    let mut batch = Vec::new();

    for worker in &mut workers {
        assert_eq!(worker.recv_many(&mut batch, 0)?, 0);
        assert!((1..=2).contains(&worker.recv_many(&mut batch, 2)?));
        batch.extend(worker.try_iter());
    }
    assert_eq!((batch.len(), jobs.counts()?.unacked), (10, 10));
    Delivery::ack_all(batch);

    assert_eq!((jobs.counts()?.unacked, jobs.totals()?.acked), (0, 10));
    Ok(())
}

#[test]
fn each_request_gets_its_own_reply_and_a_late_one_is_dropped() -> Test {
    let engine = new_engine();
    let (echoes, by_name) = (engine.queue("echoes").declare()?, engine.find_exchange("")?);
    assert_eq!(kind(echoes.request("given up", 50 * MS)), ErrorKind::TimedOut);
    assert_eq!(kind(by_name.request("nobody", "", PATIENCE)), ErrorKind::NotFound);
    let _server =
        echoes.consumer().spawn(|request| request.reply(request.body()).map(|()| request.ack()).unwrap())?;

    let requests = (0..200_u32).map(|number| echoes.request_async(number.to_le_bytes(), PATIENCE));
    let replies = block_on(futures::future::try_join_all(requests))?;

    assert!(replies.iter().map(|reply| number(reply.body())).eq(0..200));
    assert_eq!(by_name.request("echoes", "routed", PATIENCE)?.body(), b"routed");
    Ok(())
}

#[test]
fn a_reply_queue_keeps_no_engine_open() -> Test {
    let folder = tempfile::tempdir().unwrap();
    let jobs = Engine::open(folder.path())?.queue("jobs").declare()?;
    jobs.publish("no request")?;
    assert_eq!(kind(fetch(&jobs).reply("")), ErrorKind::InvalidInput);
    assert_eq!(kind(jobs.request("", 50 * MS)), ErrorKind::TimedOut);

    drop(jobs);

    assert_eq!(Engine::open(folder.path())?.queues().len(), 1);
    Ok(())
}

#[test]
fn a_body_that_could_never_fit_is_refused_and_holds_up_nobody() -> Test {
    let jobs = Engine::in_memory().queue("jobs").max_length_bytes(4).declare()?;

    assert_eq!(jobs.publish_timeout("too long", Duration::MAX).unwrap_err().kind(), ErrorKind::QueueFull);

    Ok(jobs.publish_timeout("fits", PATIENCE)?)
}

#[test]
fn a_small_message_does_not_take_the_room_that_a_large_one_waits_for() -> Test {
    let jobs = Engine::in_memory().queue("jobs").max_length_bytes(6).declare()?;
    jobs.publish("old")?;
    let mut waits = ["large", "s"].map(|body| Box::pin(jobs.publish_timeout_async(body, Duration::MAX)));

    assert!(waits.iter_mut().all(|wait| wait.now_or_never().is_none()));

    assert_eq!(drain(&jobs), ["old"]);
    waits.into_iter().try_for_each(block_on)?;
    assert_eq!(drain(&jobs), ["large", "s"]);
    Ok(())
}

#[test]
fn a_wait_for_room_that_is_given_up_has_never_published() -> Test {
    let engine = Engine::in_memory();
    let (jobs, by_name) = (engine.queue("jobs").declare()?, engine.find_exchange("")?);

    let straight =
        (0..300).filter_map(|_| jobs.publish_timeout_async("job", PATIENCE).now_or_never()).count();
    let routed =
        (0..300).filter_map(|_| by_name.publish_timeout_async("jobs", "job", PATIENCE).now_or_never());
    let finished = straight + routed.count();

    assert!(finished < 600);
    assert_eq!(jobs.counts()?.ready, finished as u64);
    Ok(())
}

#[test]
fn a_queue_that_closes_during_a_wait_for_another_is_not_sent_the_message() -> Test {
    let engine = Engine::in_memory();
    let (open, full) = (engine.queue("open").declare()?, engine.queue("full").max_length(1).declare()?);
    let all = engine.exchange("all", ExchangeKind::Fanout).declare()?;
    [&open, &full].into_iter().try_for_each(|queue| all.bind(queue, ""))?;
    full.publish("old")?;
    let mut wait = Box::pin(all.publish_timeout_async("", "late", PATIENCE));
    assert!((&mut wait).now_or_never().is_none());

    open.close()?;
    drain(&full);

    assert_eq!(block_on(wait).unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!((open.counts()?.ready, full.counts()?.ready), (0, 0));
    Ok(())
}
