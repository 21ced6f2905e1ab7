//! Cancel, close and delete, each racing with a publish and with an ack or a requeue.
//!
//! The consumer has a prefetch of 2. It has taken `a`, has `b` in its ring, and `c` is on its way.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use leveret::ErrorKind;
use leveret::internals::concurrent::{End, Flag, Outcome};

use crate::explore::{Part, assert_reached, explore, explore_interleavings, race3, reach, with};
use crate::stage::{Jobs, REQUEUE, Worker, body, sorted};

/// Runs `model` with the part that settles `a`, and with what that leaves of `a` to be delivered again.
fn for_ack_and_requeue(model: fn(Jobs, Worker, Box<dyn Part<()>>, &str)) {
    for (outcome, again) in [(Outcome::Ack, ""), (REQUEUE, "a")] {
        explore_interleavings(2, move || {
            let jobs = Jobs::plain();
            let mut worker = jobs.worker(2);
            jobs.publish("a b");
            let entry = worker.take().unwrap();
            worker.seen.clear();
            let settle = with(worker.subscription.acker(), move |acker| match outcome {
                Outcome::Ack => acker.ack(entry),
                _ => acker.settle([entry], outcome, None),
            });
            model(jobs, worker, settle, again);
        });
    }
}

fn assert_nothing_is_left(jobs: &Jobs) {
    let stats = jobs.answer(jobs.queue.stats()).unwrap();
    assert_eq!((stats.ready.count, stats.unacked, stats.totals.acked), (0, 0, 3));
}

#[test]
fn a_cancel_loses_and_doubles_nothing() {
    for_ack_and_requeue(|jobs, mut worker, settle, again| {
        let cancel = with(worker.subscription.acker(), |acker| acker.cancel());
        let (_, _, answer) = race3(settle, jobs.publisher("c"), cancel);
        assert!(jobs.answer(answer).unwrap());

        let drained = worker.finish();
        assert!(matches!(worker.subscription.try_next(), Err(End::Cancelled)));
        reach(if drained == "b" { "cancelled first" } else { "delivered first" });
        assert_eq!(
            sorted(&format!("{drained} {}", jobs.worker(0).finish())),
            sorted(&format!("{again} b c"))
        );
        assert_nothing_is_left(&jobs);
    });
    assert_reached(&["cancelled first", "delivered first"]);
}

#[test]
fn a_close_puts_back_what_was_held_once_and_in_order() {
    for_ack_and_requeue(|jobs, mut worker, settle, again| {
        let close = with(&jobs, move |jobs| {
            let held = Vec::from_iter(worker.take());
            let given_up = worker.subscription.acker().give_up(held);
            jobs.queue.release(vec![given_up, worker.subscription.depart()])
        });
        let (_, _, answer) = race3(settle, jobs.publisher("c"), close);
        jobs.answer(answer).unwrap();

        let mut heir = jobs.worker(0);
        for entry in heir.take_all() {
            assert_eq!(entry.is(Flag::Redelivered), body(&entry) != "c");
            heir.ack(entry);
        }
        assert_eq!(heir.finish(), format!("{again} b c").trim());
        assert_nothing_is_left(&jobs);
    });
}

#[test]
fn a_dropped_consumer_is_forgotten_after_its_last_settlement() {
    for_ack_and_requeue(|jobs, worker, settle, again| {
        let subscriber = Arc::downgrade(worker.subscription.subscriber());
        race3(settle, jobs.publisher("c"), move || drop(worker));
        jobs.stage.run_timers();

        assert_eq!(subscriber.strong_count(), 0, "the queue keeps the consumer's account");
        assert_eq!(jobs.worker(0).finish(), format!("{again} b c").trim());
        assert_nothing_is_left(&jobs);
    });
}

#[test]
fn a_delete_counts_each_message_that_it_did_not_deliver_at_most_once() {
    for_ack_and_requeue(|jobs, mut worker, settle, again| {
        let delete = with(&jobs, |jobs| {
            let mut deleting = Box::pin(async move { jobs.queue.delete(false, false).await });
            let first = deleting.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            async move {
                match first {
                    Poll::Ready(count) => count,
                    Poll::Pending => deleting.await,
                }
            }
        });
        let (_, _, deleting) = race3(settle, jobs.publisher("c"), delete);
        let dropped = jobs.answer(deleting).unwrap() as usize;

        let drained = worker.finish();
        reach(if dropped == 0 { "nothing waited" } else { "something waited" });
        assert!(["b", "b c", &format!("b {again}")].contains(&drained.as_str()), "{drained}");
        assert!(worker.seen.len() + dropped <= 2 + again.len());
        let is_deleted = |end| matches!(end, End::Queue(error) if error.kind() == ErrorKind::Deleted);
        assert!(worker.subscription.try_next().is_err_and(is_deleted));
    });
    assert_reached(&["nothing waited", "something waited"]);
}

#[test]
fn a_question_that_races_with_a_delete_is_answered() {
    explore(2, || {
        let jobs = Jobs::plain();
        let ask = with(&jobs, |jobs| (jobs.queue.get(false), jobs.queue.subscribe(Default::default())));
        let (_, _, (got, subscribed)) =
            race3(jobs.publisher("a"), with(&jobs, |jobs| jobs.queue.discard()), ask);

        assert!(jobs.answer(got).err().is_none_or(|error| error.kind() == ErrorKind::Deleted));
        match jobs.answer(subscribed) {
            Ok(subscription) => {
                let mut worker = jobs.worker_on(subscription);
                worker.finish();
                assert!(worker.subscription.try_next().is_err(), "a consumer outlives its queue");
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::Deleted),
        }
    });
}
