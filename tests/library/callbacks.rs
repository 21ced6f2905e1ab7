//! Consumers that run a closure on a thread of their own.

use std::sync::mpsc;

use leveret::CallbackConsumer;

use crate::*;

#[test]
fn a_callback_that_sleeps_holds_up_no_publisher_or_other_consumer() -> Test {
    let jobs = plain_queue();
    let (wake, asleep) = mpsc::channel::<()>();
    let sleeper = jobs.consumer().prefetch(1).spawn(move |job| {
        asleep.recv().unwrap_err();
        job.ack();
    })?;
    let mut other = jobs.consumer().start()?;

    jobs.publish_batch(["1", "2", "3"])?;

    assert_eq!(bodies(&[next(&mut other), next(&mut other)]), ["2", "3"]);
    drop(wake);
    sleeper.stop()
}

#[test]
fn a_callback_that_panics_ends_and_its_messages_go_back() -> Test {
    let jobs = plain_queue();
    jobs.publish_batch(["poison", "next"])?;

    let why = jobs.consumer().spawn(|_| panic!("the job is too hard"))?.join().unwrap_err();

    assert!(why.kind() == ErrorKind::Panicked && why.to_string().contains("panicked"), "{why}");
    let marks: Vec<_> = jobs.peek(0, 2)?.iter().map(|job| job.is_redelivered()).collect();
    assert_eq!((marks, jobs.counts()?.consumers), (vec![true, false], 0));
    Ok(())
}

#[test]
fn a_callback_may_publish_to_its_own_queue_and_close_the_engine() -> Test {
    let engine = Engine::in_memory();
    let countdown = engine.queue("countdown").declare()?;
    countdown.publish(1000_u32.to_le_bytes())?;

    let worker = countdown.consumer().spawn(move |step| {
        match number(step.body()) {
            0 => engine.close().unwrap(),
            left => countdown.publish((left - 1).to_le_bytes()).unwrap(),
        }
        step.ack();
    })?;

    assert_eq!(worker.join().unwrap_err().kind(), ErrorKind::Closed);
    Ok(())
}

#[test]
fn a_callback_may_stop_its_own_consumer_and_gets_no_more() -> Test {
    let jobs = plain_queue();
    let ((hand_over, itself), (report, stops)) = (mpsc::channel::<CallbackConsumer>(), mpsc::channel());
    jobs.publish_batch(["1", "2", "3"])?;

    let worker = jobs.consumer().spawn(move |job| {
        job.ack();
        report.send(itself.recv().unwrap().stop().is_ok()).unwrap();
    })?;
    hand_over.send(worker).unwrap();

    assert_eq!(stops.iter().collect::<Vec<_>>(), [true]);
    let mut heir = jobs.consumer().start()?;
    assert_eq!(bodies(&[next(&mut heir), next(&mut heir)]), ["2", "3"]);
    Ok(())
}

#[test]
fn dropping_a_callback_consumer_ends_it_and_frees_its_tag() -> Test {
    let jobs = plain_queue();

    drop(jobs.consumer().tag("worker").spawn(Delivery::ack)?);

    let again = jobs.consumer().tag("worker").spawn(Delivery::ack)?;
    jobs.cancel_consumer(again.tag())?;
    again.join()?;
    Ok(())
}

#[test]
fn threads_start_only_when_needed_with_names_that_the_hook_sees() -> Test {
    let (report, started) = mpsc::channel();
    let builder = Engine::builder().on_thread_start(move |name| report.send(name.to_owned()).unwrap());
    let jobs = builder.clone().in_memory()?.queue("jobs").declare()?;
    jobs.publish("plain")?;
    fetch(&jobs).ack();
    assert!(started.try_recv().is_err());

    let _worker = jobs.consumer().spawn(Delivery::ack)?;
    assert_eq!(started.recv_timeout(PATIENCE).unwrap(), "leveret-consume");
    jobs.publish(delayed("later", PATIENCE))?;
    assert_eq!(started.recv_timeout(PATIENCE).unwrap(), "leveret-timer");
    let folder = tempfile::tempdir().unwrap();
    let _engine = builder.open(folder.path())?;
    assert_eq!(started.recv_timeout(PATIENCE).unwrap(), "leveret-store");
    Ok(())
}
