//! Whoever sleeps on a consumer is woken. A lost wake-up shows as a deadlock, or as a wake not counted.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use leveret::internals::concurrent::{ConsumerSpec, End, ReadyList, park_until};

use crate::explore::{Part, Wakes, assert_reached, explore, explore_interleavings, race, race3, reach, with};
use crate::stage::{Jobs, Worker, body, sorted};

/// A publisher that also stands in for the timer thread, as its rival cannot while it sleeps.
fn publisher(jobs: &Jobs, words: &'static str) -> Box<dyn Part<()>> {
    with(jobs, move |jobs| {
        jobs.publish(words);
        jobs.stage.run_timers();
    })
}

/// Takes and acks deliveries until there have been `count`.
fn poll_for(count: usize, jobs: &Jobs, worker: &mut Worker, waker: &Waker) -> Poll<()> {
    while worker.seen.len() < count {
        jobs.stage.run_timers();
        let entry = std::task::ready!(worker.subscription.poll_next(waker)).unwrap();
        worker.seen.push(body(&entry));
        worker.ack(entry);
    }
    Poll::Ready(())
}

#[test]
fn a_publish_always_wakes_a_sleeping_consumer() {
    explore(4, || {
        let (jobs, wakes) = (Jobs::plain(), Arc::new(Wakes::default()));
        let (mut worker, waker) = (jobs.worker(0), wakes.waker());
        let sleep = move || (worker.subscription.poll_next(&waker).is_pending(), worker);
        let (_, (is_asleep, _worker)) = race(jobs.publisher("a b"), sleep);
        reach(if is_asleep { "asleep" } else { "awake" });
        assert!(wakes.count() >= is_asleep.into());
    });
    assert_reached(&["asleep", "awake"]);
}

#[test]
fn a_turn_always_wakes_a_sleeping_consumer() {
    explore(4, || {
        let (jobs, wakes) = (Jobs::plain(), Arc::new(Wakes::default()));
        let (mut worker, waker) = (jobs.worker(0), wakes.waker());
        let sleep = move || (worker.subscription.poll_next(&waker).is_pending(), worker);
        let (_, (is_asleep, _worker)) = race(with(&jobs, |jobs| jobs.publish_batch("a", None)), sleep);
        assert!(wakes.count() >= is_asleep.into());
    });
}

#[test]
fn a_cancel_always_wakes_a_sleeping_consumer() {
    explore(2, || {
        let jobs = Jobs::plain();
        let mut worker = jobs.worker(0);
        let cancel = with(&(jobs.clone(), worker.subscription.acker().clone()), |(jobs, acker)| {
            jobs.publish("a");
            drop(acker.cancel());
        });
        let wait = move || {
            let mut next = || park_until(None, |waker| worker.subscription.poll_next(waker)).unwrap();
            assert_eq!(body(&next().expect("what came before the cancel")), "a");
            assert!(matches!(next(), Err(End::Cancelled)));
            worker
        };
        race(cancel, wait);
    });
}

#[test]
fn a_delete_always_wakes_a_sleeping_consumer() {
    explore(4, || {
        let jobs = Jobs::plain();
        let mut worker = jobs.worker(0);
        let wait = move || (park_until(None, |waker| worker.subscription.poll_next(waker)), worker);
        let (_, (end, _worker)) = race(with(&jobs, |jobs| jobs.queue.discard()), wait);
        assert!(matches!(end, Some(Err(End::Queue(_)))));
    });
}

#[test]
fn a_parked_thread_gets_every_message() {
    explore_interleavings(2, || {
        let jobs = Jobs::plain();
        let mut worker = jobs.worker(1);
        let consume = with(&jobs, move |jobs| {
            park_until(None, |waker| poll_for(3, &jobs, &mut worker, waker));
            worker
        });
        assert_eq!(race(publisher(&jobs, "a b c"), consume).1.seen, ["a", "b", "c"]);
    });
}

#[test]
fn a_task_gets_every_message_under_its_newest_waker() {
    explore_interleavings(1, || {
        let jobs = Jobs::plain();
        let mut worker = jobs.worker(0);
        assert!(worker.subscription.poll_next(Waker::noop()).is_pending());
        let consume = with(&jobs, move |jobs| {
            loom::future::block_on(poll_fn(|context| poll_for(2, &jobs, &mut worker, context.waker())));
            worker
        });
        let (_, _, worker) = race3(publisher(&jobs, "a"), publisher(&jobs, "b"), consume);
        assert_eq!(sorted(&worker.seen.join(" ")), "a b");
    });
}

/// Serves the consumers that are listed, until the list lets its owner sleep.
fn serve_listed(list: &mut ReadyList, workers: &mut [Worker; 2]) {
    while !list.prepare_to_sleep() {
        let mut keys = Vec::new();
        list.take(&mut keys);
        keys.into_iter().for_each(|key| while workers[key].take().is_some() {});
    }
}

#[test]
fn an_event_loop_gets_every_message_of_its_consumers() {
    explore_interleavings(2, || {
        let (jobs, wakes) = (Jobs::plain(), Arc::new(Wakes::default()));
        let mut list = ReadyList::new(wakes.waker());
        let spec = |key| ConsumerSpec { signal: Some(list.signal(key)), ..ConsumerSpec::default() };
        let mut workers = [0, 1].map(|key| jobs.worker_with(spec(key)));
        let event_loop = move || {
            serve_listed(&mut list, &mut workers);
            (list, workers)
        };
        let (_, _, (mut list, mut workers)) =
            race3(publisher(&jobs, "a b"), publisher(&jobs, "c"), event_loop);
        reach(if wakes.count() > 0 { "woken" } else { "awake" });
        if wakes.count() > 0 {
            serve_listed(&mut list, &mut workers);
        }
        assert_eq!(sorted(&workers.map(|worker| worker.seen.join(" ")).join(" ")), "a b c");
    });
    assert_reached(&["woken", "awake"]);
}
