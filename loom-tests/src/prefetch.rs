//! A consumer gets all that its limits allow, and no more.
//!
//! After each race the consumer takes what comes without settling anything. One delivery too many is a
//! broken limit, and one too few a lost resume.

use std::sync::Arc;

use leveret::internals::concurrent::{Acks, ConsumerSpec, Rules, SharedWindow};

use crate::explore::{assert_reached, explore, explore_interleavings, race, race3, reach, with};
use crate::stage::{Jobs, REQUEUE, Stage, Worker, body};

fn taken_unacked(worker: &mut Worker) -> String {
    worker.take_all();
    worker.seen.join(" ")
}

#[test]
fn an_ack_always_resumes_a_starved_queue() {
    explore(4, || {
        let jobs = Jobs::plain();
        let worker = jobs.worker(1);
        jobs.publish("a");
        let (_, mut worker) = race(jobs.publisher("b c"), || worker.work(1));
        assert_eq!(taken_unacked(&mut worker), "a b");
    });
}

#[test]
fn prefetch_by_count_is_never_exceeded_and_never_stalls() {
    explore(2, || {
        let jobs = Jobs::plain();
        let mut worker = jobs.worker(2);
        jobs.publish("a b");
        let acks = worker
            .take_all()
            .into_iter()
            .map(|entry| with(worker.subscription.acker(), |acker| acker.ack(entry)));
        let [one, other] = acks.collect::<Vec<_>>().try_into().ok().unwrap();
        race3(with(&jobs, |jobs| jobs.publish_batch("c d e", None)), one, other);
        assert_eq!(taken_unacked(&mut worker), "a b c d");
    });
}

#[test]
fn a_resume_that_is_left_to_a_busy_reader_is_sent() {
    explore(2, || {
        let jobs = Jobs::plain();
        let mut worker = jobs.worker(2);
        jobs.publish("a b");
        let mut acks = Acks::default();
        acks.add(worker.take().unwrap());
        let ack = with(worker.subscription.acker(), move |acker| acker.ack_all(&mut acks));
        let (_, _, (_, mut worker)) = race3(jobs.publisher("c d"), ack, move || (worker.take(), worker));
        assert_eq!(taken_unacked(&mut worker), "a b c");
    });
}

#[test]
fn resumes_that_share_a_turn_reach_each_consumer() {
    explore_interleavings(2, || {
        let jobs = Jobs::plain();
        let mut workers = [jobs.worker(1), jobs.worker(1)];
        jobs.publish("a b");
        let ack_both = move || {
            let mut acks = Acks::default();
            for worker in &mut workers {
                acks.add(worker.take().unwrap());
                worker.subscription.acker().stage(&mut acks);
            }
            acks.resume();
            workers
        };
        let (_, mut workers) = race(jobs.publisher("c d e"), ack_both);
        assert_eq!(workers.each_mut().map(|worker| worker.take_all().len()), [1, 1]);
    });
}

#[test]
fn prefetch_by_bytes_is_never_exceeded_and_never_stalls() {
    explore(4, || {
        let jobs = Jobs::plain();
        let mut worker = jobs.worker_with(ConsumerSpec { prefetch_bytes: 4, ..ConsumerSpec::default() });
        jobs.publish("aaa b");
        let first = worker.take_all().remove(0);
        race(jobs.publisher("ccc d"), with(worker.subscription.acker(), |acker| acker.ack(first)));
        assert_eq!(taken_unacked(&mut worker), "aaa b ccc");
    });
}

#[test]
fn a_drained_ring_always_resumes_its_queue() {
    explore_interleavings(2, || {
        let jobs = Jobs::plain();
        let worker = jobs.worker_with(ConsumerSpec { auto_ack: true, ..ConsumerSpec::default() });
        jobs.publish("a");
        let (_, mut worker) = race(jobs.publisher("b c d"), || worker.work(3));
        assert_eq!(taken_unacked(&mut worker), "a b c d");
    });
}

#[test]
fn a_ring_drained_in_bulk_always_resumes_its_queue() {
    explore(2, || {
        let jobs = Jobs::plain();
        let mut worker = jobs.worker_with(ConsumerSpec { auto_ack: true, ..ConsumerSpec::default() });
        jobs.publish("a");
        let (_, mut worker) = race(with(&jobs, |jobs| jobs.publish_batch("b c d", None)), || {
            worker.take();
            worker.subscription.drop_while(|entry| {
                reach("dropped in bulk");
                worker.seen.push(body(entry));
                true
            });
            worker
        });
        assert_eq!(taken_unacked(&mut worker), "a b c d");
    });
    assert_reached(&["dropped in bulk"]);
}

#[test]
fn a_ring_that_was_heavy_resumes_its_queue_and_leaves_the_meter() {
    explore(2, || {
        let (jobs, heavy) = (Jobs::plain(), "a".repeat(5000));
        let worker = jobs.worker_with(ConsumerSpec { auto_ack: true, ..ConsumerSpec::default() });
        let publisher = with(&jobs, move |jobs| jobs.publish(&format!("{heavy} b")));
        let (_, mut worker) = race(publisher, || worker.work(2));
        reach(if jobs.stage.services.meter.used() > 5000 { "metered" } else { "taken" });
        assert!(taken_unacked(&mut worker).ends_with("a b"));
        assert_eq!(jobs.stage.services.meter.used(), 0);
    });
    assert_reached(&["metered", "taken"]);
}

/// Two queues, with a consumer each under one window of 1.
fn sharing_a_window() -> (Arc<SharedWindow>, [Jobs; 2], [Worker; 2]) {
    let (stage, window) = (Stage::new(None), Arc::new(SharedWindow::default()));
    window.set_limit(1);
    let queues = [(); 2].map(|()| stage.queue(Rules::default()));
    let spec = ConsumerSpec { window: Some(Arc::clone(&window)), ..ConsumerSpec::default() };
    let workers = queues.each_ref().map(|jobs| jobs.worker_with(spec.clone()));
    (window, queues, workers)
}

fn count_unacked(workers: &mut [Worker; 2]) -> usize {
    workers.iter_mut().map(|worker| worker.take_all().len()).sum()
}

#[test]
fn a_shared_prefetch_is_never_exceeded_and_never_stalls() {
    explore(2, || {
        let (_, [one, other], mut workers) = sharing_a_window();
        one.publish("a");
        let entry = workers[0].take().unwrap();
        let ack = with(workers[0].subscription.acker(), |acker| acker.ack(entry));
        race3(ack, one.publisher("b"), other.publisher("c"));
        assert_eq!(count_unacked(&mut workers), 1);
    });
}

#[test]
fn a_requeue_passes_its_shared_prefetch_to_one_queue() {
    explore(2, || {
        let (_, [one, other], mut workers) = sharing_a_window();
        one.publish("a");
        let entry = workers[0].take();
        let requeue = with(workers[0].subscription.acker(), |acker| acker.settle(entry, REQUEUE, None));
        race(requeue, other.publisher("b"));
        assert_eq!(count_unacked(&mut workers), 1);
    });
}

#[test]
fn a_refund_always_finds_the_one_queue_that_waits() {
    explore(4, || {
        let (_, [one, other], mut workers) = sharing_a_window();
        one.publish("a");
        let entry = workers[0].take().unwrap();
        race(with(workers[0].subscription.acker(), |acker| acker.ack(entry)), other.publisher("b c"));
        assert_eq!(taken_unacked(&mut workers[1]), "b");
    });
}

#[test]
fn a_raised_shared_prefetch_is_spent_at_once() {
    explore(3, || {
        let (window, [one, other], mut workers) = sharing_a_window();
        one.publish("a");
        race(with(&window, |window| window.set_limit(2)), other.publisher("b c"));
        assert_eq!(count_unacked(&mut workers), 2);
    });
}

#[test]
fn a_delete_that_races_with_a_requeue_returns_the_shared_prefetch() {
    explore_interleavings(2, || {
        let (_, [one, other], [mut doomed, mut survivor]) = sharing_a_window();
        one.publish("a");
        let entry = doomed.take();
        let close = with(&one, move |one| {
            doomed.subscription.acker().settle(entry, REQUEUE, None);
            drop(one.queue.release(vec![doomed.subscription.depart()]));
        });
        race3(close, with(&one, |one| one.queue.discard()), other.publisher("b c"));
        assert_eq!(taken_unacked(&mut survivor), "b");
    });
}
