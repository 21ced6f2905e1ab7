//! Sealing a queue, and waiting for it to be empty or to have room, each racing with publishes and acks.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use leveret::ErrorKind;
use leveret::internals::concurrent::{Arrival, ConsumerSpec, End, Overflow, Rules};

use crate::explore::{assert_reached, explore, explore_interleavings, race, race3, reach, with};
use crate::stage::{Jobs, REQUEUE, Stage, Worker, message, sorted};

/// Looks without running the queue, so a wait that nothing has ended stays one.
fn outcome<T>(jobs: &Jobs, wait: &mut (impl Future<Output = T> + Unpin)) -> Option<T> {
    jobs.stage.run_timers();
    match Pin::new(wait).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => Some(outcome),
        Poll::Pending => None,
    }
}

fn worker_of(jobs: &Jobs, auto_ack: bool) -> Worker {
    jobs.worker_with(ConsumerSpec { auto_ack, prefetch: 2, ..ConsumerSpec::default() })
}

fn with_room_for_one() -> Jobs {
    Stage::new(None).queue(Rules {
        max_length: Some(1),
        overflow: Overflow::RejectPublish,
        ..Rules::default()
    })
}

#[test]
fn a_sealed_queue_delivers_all_that_it_took_and_then_ends_its_consumer() {
    explore_interleavings(2, || {
        let jobs = Jobs::plain();
        let mut worker = jobs.worker(2);
        jobs.publish("a");
        let entry = worker.take().unwrap();
        let ack = with(worker.subscription.acker(), |acker| acker.ack(entry));
        let publish = with(&jobs, |jobs| jobs.queue.publish_one(&mut message("b"), Arrival::default()));
        let (_, was_taken, sealed) = race3(ack, publish, with(&jobs, |jobs| jobs.queue.seal()));
        jobs.answer(sealed).unwrap();

        reach(if was_taken { "published first" } else { "sealed first" });
        // What comes back must find its consumer still there.
        let held = worker.take_all();
        worker.subscription.acker().settle(held, REQUEUE, None);
        assert_eq!(worker.finish(), if was_taken { "a b b" } else { "a" });
        let end = worker.subscription.try_next();
        assert!(matches!(end, Err(End::Queue(error)) if error.kind() == ErrorKind::Drained));
    });
    assert_reached(&["published first", "sealed first"]);
}

#[test]
fn a_wait_for_an_empty_queue_always_ends() {
    for auto_ack in [false, true] {
        explore(2, move || {
            let jobs = Jobs::plain();
            let mut worker = worker_of(&jobs, auto_ack);
            jobs.publish("a");
            let work = move || {
                let entry = worker.take().unwrap();
                if !auto_ack {
                    worker.ack(entry);
                }
                worker
            };
            let (_worker, mut wait) = race(work, with(&jobs, |jobs| jobs.queue.await_empty()));

            assert_eq!(outcome(&jobs, &mut wait).expect("the wait is stranded").unwrap(), 1);
        });
    }
}

#[test]
fn a_publisher_that_waits_for_room_always_gets_it() {
    for auto_ack in [false, true] {
        explore(2, move || {
            let jobs = with_room_for_one();
            let mut worker =
                jobs.worker_with(ConsumerSpec { auto_ack, prefetch: 1, ..ConsumerSpec::default() });
            // What an acking consumer holds does not count against the limit, so it takes a second to fill the queue.
            (0..2 - u8::from(auto_ack)).for_each(|_| jobs.publish_batch("a", None));
            let work = move || {
                let entry = worker.take().unwrap();
                if !auto_ack {
                    worker.ack(entry);
                }
                worker
            };
            let (_worker, mut wait) = race(work, with(&jobs, |jobs| jobs.queue.await_room(1)));

            assert!(outcome(&jobs, &mut wait).expect("the publisher is stranded").is_ok());
        });
    }
}

#[test]
fn room_that_is_given_up_goes_to_the_next_in_line() {
    explore_interleavings(2, || {
        let jobs = with_room_for_one();
        let mut worker = jobs.worker(1);
        ["a", "b"].into_iter().for_each(|word| jobs.publish_batch(word, None));
        let (entry, first, mut second) =
            (worker.take().unwrap(), jobs.queue.await_room(1), jobs.queue.await_room(1));
        race(with(worker.subscription.acker(), |acker| acker.ack(entry)), move || drop(first));

        let room = outcome(&jobs, &mut second).expect("the room is lost").unwrap();
        assert!(outcome(&jobs, &mut jobs.queue.await_room(1)).is_none(), "the room was promised twice");
        jobs.queue.publish_promised(message("c"), Arrival::default(), room);
        assert_eq!(sorted(&worker.finish()), "a b c");
    });
}
