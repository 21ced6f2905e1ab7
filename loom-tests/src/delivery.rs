//! Every message comes out once, and in order.

use leveret::internals::concurrent::{ConsumerSpec, Flag, Outcome, Rules};

use crate::explore::{assert_reached, explore, explore_interleavings, race, race3, reach, with};
use crate::stage::{Jobs, REQUEUE, Stage, body, sorted};

#[test]
fn no_message_is_lost_or_delivered_twice() {
    explore_interleavings(2, || {
        let jobs = Jobs::plain();
        let (one, other) = (jobs.worker(1), jobs.worker(1));
        jobs.publish("a b");
        let (_, mut one, mut other) = race3(jobs.publisher("c d"), || one.work(1), || other.work(1));
        assert_eq!(sorted(&format!("{} {}", one.finish(), other.finish())), "a b c d");
    });
}

#[test]
fn each_publishers_order_is_kept() {
    explore_interleavings(2, || {
        let jobs = Jobs::plain();
        let worker = jobs.worker(0);
        let (_, _, mut worker) = race3(jobs.publisher("a1 a2"), jobs.publisher("b1"), || worker.work(1));
        worker.finish();
        worker.seen.sort_by_key(|body| body.starts_with('b'));
        assert_eq!(worker.seen, ["a1", "a2", "b1"]);
    });
}

#[test]
fn a_requeued_message_goes_ahead_of_later_ones() {
    explore_interleavings(2, || {
        let jobs = Jobs::plain();
        let mut worker = jobs.worker(1);
        jobs.publish("a");
        let requeue = move || {
            let first = worker.take();
            worker.subscription.acker().settle(first, REQUEUE, None);
            worker.work(1)
        };
        let (_, mut worker) = race(jobs.publisher("b c"), requeue);
        assert_eq!(worker.finish(), "a a b c");
    });
}

#[test]
fn a_consumer_that_joins_during_a_publish_misses_nothing() {
    explore(3, || {
        let jobs = Jobs::plain();
        let subscribe = with(&jobs, |jobs| jobs.queue.subscribe(ConsumerSpec::default()));
        let (_, answer) = race(jobs.publisher("a b c"), subscribe);
        assert_eq!(jobs.worker_on(jobs.answer(answer).unwrap()).finish(), "a b c");
    });
}

#[test]
fn a_fetch_and_a_consumer_never_get_the_same_message() {
    explore(2, || {
        let jobs = Jobs::plain();
        let worker = jobs.worker(1);
        jobs.publish("a b");
        let get = with(&jobs, |jobs| jobs.queue.get(false));
        let (_, answer, mut worker) = race3(jobs.publisher("c"), get, || worker.work(1));
        let got = jobs.answer(answer).unwrap().map(|got| body(&got.open().0)).unwrap_or_default();
        assert_eq!(sorted(&format!("{got} {}", worker.finish())), "a b c");
    });
}

#[test]
fn a_pending_turn_is_always_picked_up() {
    explore_interleavings(2, || {
        let jobs = Jobs::plain();
        let mut worker = jobs.worker(0);
        let batch = with(&jobs, |jobs| {
            jobs.publish_batch("b1 b2 b3", None);
            jobs.publish("b4");
        });
        let publish_and_tick = with(&jobs, |jobs| {
            jobs.publish("a1");
            jobs.stage.run_timers();
        });
        let (_, _, answer) = race3(publish_and_tick, batch, with(&jobs, |jobs| jobs.queue.catch_up()));
        jobs.answer(answer).unwrap();
        assert_eq!(worker.finish().replace("a1", "").split_whitespace().collect::<String>(), "b1b2b3b4");
        assert_eq!(worker.seen.len(), 5);
    });
    assert_reached(&["a pending turn"]);
}

#[test]
fn two_queues_that_dead_letter_to_each_other_lose_nothing() {
    explore(3, || {
        let stage = Stage::new(None);
        let rejecter = |body: &str| {
            let jobs = stage.queue(Rules { dead_letter_exchange: Some("other".into()), ..Rules::default() });
            let mut worker = jobs.worker(0);
            jobs.publish(body);
            let entry = worker.take();
            move || {
                worker.subscription.acker().settle(entry, Outcome::Reject, None);
                worker
            }
        };
        let (mut one, mut other) = race(rejecter("a"), rejecter("b"));
        assert_eq!([one.finish(), other.finish()], ["a b", "b a"]);
    });
}

#[test]
fn an_ack_that_races_with_its_timeout_counts_once_or_not_at_all() {
    explore(3, || {
        let jobs = Jobs::plain();
        let mut slow = jobs.worker_with(ConsumerSpec { timeout_ms: Some(1), ..ConsumerSpec::default() });
        jobs.publish("a");
        let (entry, mut spare) = (slow.take().unwrap(), jobs.worker(0));
        jobs.stage.clock.0.set(2000);
        let ack = with(slow.subscription.acker(), |acker| acker.ack(entry));
        race(ack, with(&jobs, |jobs| jobs.queue.tick()));

        let again = spare.take_all();
        reach(if again.is_empty() { "in time" } else { "too late" });
        let stats = jobs.answer(jobs.queue.stats()).unwrap();
        assert!(again.iter().all(|entry| entry.is(Flag::Redelivered)));
        assert_eq!((stats.totals.acked + stats.unacked, stats.unacked), (1, again.len() as u64));
    });
    assert_reached(&["in time", "too late"]);
}
