//! Ending as a channel does: closing, draining, and running out of publishers or of consumers.

use std::thread;

use futures::StreamExt;
use leveret::ExchangeKind;

use crate::*;

#[track_caller]
fn assert_running(consumer: &mut Consumer) {
    assert!(consumer.try_recv().unwrap().is_none());
}

#[track_caller]
fn assert_drained(consumer: &mut Consumer) {
    assert_eq!(kind(consumer.recv_timeout(PATIENCE)), ErrorKind::Drained);
}

#[test]
fn a_closed_queue_refuses_every_publish_and_is_drained_before_its_consumers_end() -> Test {
    let (engine, clock) = clocked();
    let (jobs, by_name) = (engine.queue("jobs").declare()?, engine.find_exchange("")?);
    let (mut first, mut second) = (jobs.consumer().start()?, jobs.consumer().start()?);
    jobs.publish_batch([Message::from("now"), delayed("later", SECOND)])?;

    jobs.close()?;

    let refusals = [
        kind(jobs.publish("no")),
        kind(jobs.publish_confirmed("no").wait()),
        kind(by_name.publish("jobs", "no")),
        jobs.publish_batch(["no"]).unwrap_err().kind(),
        jobs.publish_timeout("no", PATIENCE).unwrap_err().kind(),
    ];
    assert_eq!(refusals, [ErrorKind::Closed; 5]);
    next(&mut first).ack();
    assert_running(&mut first);
    clock.advance(SECOND);
    let unsettled = next(&mut second);
    assert_running(&mut first);
    unsettled.nack();
    next(&mut first).ack();
    [first, second, jobs.consumer().start()?].iter_mut().for_each(assert_drained);
    Ok(())
}

#[test]
fn a_consumer_ends_with_the_last_handle_that_could_reach_its_queue() -> Test {
    let engine = Engine::in_memory();
    let [outer, inner, spare, unrelated] = ["outer", "inner", "spare", "unrelated"].map(|name| {
        let builder = engine.exchange(name, ExchangeKind::Fanout);
        if name == "spare" { builder.alternate("outer") } else { builder }.declare().unwrap()
    });
    let (jobs, feeder) =
        (engine.queue("jobs").declare()?, engine.queue("feeder").dead_letter_queue("jobs").declare()?);
    outer.bind(&inner, "")?;
    inner.bind(&jobs, "")?;
    let mut worker = jobs.consumer().start()?;
    let mut transaction = engine.transaction();
    transaction.publish(&jobs, "committed")?;
    let handles: [Box<dyn Send>; 7] = [
        Box::new(jobs.clone()),
        Box::new(engine.find_exchange("")?),
        Box::new(engine),
        Box::new(jobs),
        Box::new((inner, outer)),
        Box::new(feeder),
        Box::new(spare),
    ];

    for handle in handles {
        drop(handle);
        assert_running(&mut worker);
    }
    transaction.commit()?;

    next(&mut worker).ack();
    assert_drained(&mut worker);
    drop(unrelated);
    Ok(())
}

#[test]
fn each_kind_of_handle_keeps_a_consumer_running_by_itself() -> Test {
    for kept in 0..4 {
        let engine = Engine::in_memory();
        let (jobs, events) =
            (engine.queue("jobs").declare()?, engine.exchange("events", ExchangeKind::Topic).declare()?);
        events.bind(&jobs, "#")?;
        let mut worker = jobs.consumer().start()?;
        let mut handles: Vec<Box<dyn Send>> = vec![
            Box::new(engine.queue("feeder").dead_letter_exchange("events").declare()?),
            Box::new(engine.exchange("picky", ExchangeKind::Direct).alternate("events").declare()?),
            Box::new(engine.find_exchange("")?),
            Box::new(events),
        ];
        let last = handles.swap_remove(kept);

        drop((engine, jobs, handles));
        assert_running(&mut worker);

        drop(last);
        assert_drained(&mut worker);
    }
    Ok(())
}

#[test]
fn a_consumer_of_dead_letters_waits_for_the_queue_that_makes_them() -> Test {
    let (engine, clock) = clocked();
    let offers = engine.queue("offers").message_ttl(SECOND).dead_letter_queue("dead").declare()?;
    let mut mourner = engine.queue("dead").declare()?.consumer().start()?;
    offers.publish("half price")?;

    drop((engine, offers));
    assert_running(&mut mourner);
    clock.advance(SECOND);

    next(&mut mourner).ack();
    assert_drained(&mut mourner);
    Ok(())
}

#[test]
fn a_pipeline_winds_down_from_its_source_and_loses_nothing() -> Test {
    for _ in 0..50 {
        let engine = Engine::in_memory();
        let [first, second] = ["first", "second"].map(|name| engine.queue(name).declare().unwrap());
        let (middle, last) = (first.consumer().prefetch(4), second.consumer().auto_ack(true).start()?);
        let stages = [(); 2].map(|()| {
            let second = second.clone();
            middle.clone().spawn(move |job| second.publish(job.body()).map(|()| job.ack()).unwrap()).unwrap()
        });
        drop((engine, second));

        thread::spawn(move || (0..200).for_each(|_| first.publish("job").unwrap()));

        assert_eq!(futures::executor::block_on(last.map(Result::unwrap).count()), 200);
        stages.into_iter().try_for_each(|stage| stage.join())?;
    }
    Ok(())
}

#[test]
fn a_publisher_learns_that_nobody_is_left_to_receive() -> Test {
    let jobs = plain_queue();
    let worker = jobs.consumer().start()?;
    assert_eq!(kind(jobs.wait_until_unused(MS)), ErrorKind::TimedOut);

    thread::spawn(|| drop(worker));

    jobs.wait_until_unused(PATIENCE)
}

#[test]
fn a_queue_with_an_unsettled_delivery_is_not_empty() -> Test {
    let jobs = plain_queue();
    jobs.publish_batch(["fetched", "consumed"])?;
    let fetched = fetch(&jobs);
    let mut worker = jobs.consumer().start()?;

    for held in [fetched, next(&mut worker)] {
        assert_eq!(kind(jobs.delete_if_empty()), ErrorKind::Conflict);
        assert_eq!(kind(jobs.wait_until_empty(MS)), ErrorKind::TimedOut);
        held.ack();
    }

    jobs.wait_until_empty(PATIENCE)?;
    jobs.delete_if_empty()
}

#[test]
fn a_bound_counts_what_a_consumer_without_acks_has_yet_to_receive() -> Test {
    let jobs = Engine::in_memory().queue("jobs").max_length(3).declare()?;
    let mut worker = jobs.consumer().auto_ack(true).start()?;
    let fill = || (0..1000).take_while(|_| jobs.publish("job").is_ok()).count();
    assert_eq!(fill(), 3);

    drop(next(&mut worker));

    assert_eq!(fill(), 1);
    Ok(())
}

#[test]
fn an_auto_delete_queue_with_no_name_is_not_left_behind_by_a_restart() -> Test {
    let folder = tempfile::tempdir().unwrap();
    let engine = Engine::open(folder.path())?;
    let _listener = engine.queue("").auto_delete(true).declare()?.consumer().start()?;
    engine.close()?;

    assert!(Engine::open(folder.path())?.queues().is_empty());
    Ok(())
}
