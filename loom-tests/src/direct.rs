//! The direct path of a real queue: beside itself, and beside all that closes it.
//!
//! A thread that stops is one that loom does not run for a while. So where a model checks something right
//! after a publish, without waiting, it checks that with the rival stopped at each of its steps in turn.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use leveret::internals::concurrent::{Arrival, ConsumerSpec, End, ReadyList, block_on};

use crate::explore::{Fact, Wakes, assert_reached, explore, explore_interleavings, race, race3, reach, with};
use crate::stage::{Jobs, REQUEUE, Worker, message, sorted};

/// Takes and acks what is there, with no help from the timers.
fn drain(worker: &mut Worker) {
    while let Some(entry) = worker.take() {
        worker.ack(entry);
    }
}

#[test]
fn a_publisher_that_stops_anywhere_holds_up_no_other() {
    for prefetch in [1, 2] {
        explore(2, move || {
            let jobs = Jobs::plain();
            let mut worker = jobs.worker(prefetch);
            let probe = with(&jobs, move |jobs| {
                jobs.publish("b");
                drain(&mut worker);
                assert!(worker.seen.contains(&"b".into()), "only {:?} came", worker.seen);
                reach(if worker.seen.len() == 1 { "past the other" } else { "with the other" });
                worker
            });
            let (_, mut worker) = race(jobs.publisher("a"), probe);
            assert_eq!(sorted(&worker.finish()), "a b");
        });
        assert_reached(&["past the other", "with the other"]);
    }
}

/// At a prefetch of 1 the second message finds no credit, and it is the turn that repeats the wake-up.
#[test]
fn a_publisher_that_stops_in_a_wake_up_holds_up_no_other() {
    for (prefetch, is_in_a_loop) in [(1, false), (2, false), (1, true), (2, true)] {
        explore(2, move || {
            let (jobs, wakes) = (Jobs::plain(), Arc::new(Wakes::default()));
            let mut list = ReadyList::new(wakes.waker());
            let signal = is_in_a_loop.then(|| list.signal(0));
            let mut worker = jobs.worker_with(ConsumerSpec { prefetch, signal, ..ConsumerSpec::default() });
            match is_in_a_loop {
                true => assert!(list.prepare_to_sleep()),
                false => assert!(worker.subscription.poll_next(&wakes.waker()).is_pending()),
            }
            let publisher = |word: &'static str| {
                with(&(jobs.clone(), wakes.clone()), move |(jobs, wakes)| {
                    jobs.publish(word);
                    assert!(wakes.count() > 0, "a publish has returned, and the consumer sleeps on");
                })
            };
            race(publisher("a"), publisher("b"));
            reach(if wakes.count() > 1 { "a wake-up that is repeated" } else { "one wake-up" });
            assert_eq!(sorted(&worker.finish()), "a b");
        });
        assert_reached(&["a wake-up that is repeated", "one wake-up"]);
    }
}

#[test]
fn two_direct_publishers_take_turns_among_consumers() {
    explore(3, || {
        let jobs = Jobs::plain();
        let mut workers = [jobs.worker(2), jobs.worker(2)];
        race(jobs.publisher("a"), jobs.publisher("b"));
        assert_eq!(workers.each_mut().map(|worker| worker.take_all().len()), [1, 1]);
    });
}

#[test]
fn two_direct_publishers_never_exceed_a_prefetch() {
    explore(2, || {
        let jobs = Jobs::plain();
        let mut worker = jobs.worker(2);
        race(with(&jobs, |jobs| jobs.publish_each("a1 a2")), jobs.publisher("b1"));
        let taken = worker.take_all();
        assert_eq!(taken.len(), 2);
        taken.into_iter().for_each(|entry| worker.ack(entry));
        worker.finish();
        worker.seen.sort_by_key(|body| body.starts_with('b'));
        assert_eq!(worker.seen, ["a1", "a2", "b1"]);
    });
}

#[test]
fn direct_publishers_and_the_turn_never_give_a_number_twice() {
    explore_interleavings(2, || {
        let jobs = Jobs::plain();
        let mut worker = jobs.worker(0);
        race(jobs.publisher("a b"), with(&jobs, |jobs| jobs.publish_batch("c", None)));
        jobs.publish("d");
        let mut numbers: Vec<u64> = worker.take_all().iter().map(|entry| entry.seq).collect();
        numbers.sort_unstable();
        numbers.dedup();
        assert_eq!(numbers.len(), 4);
    });
}

/// `b` finds no credit and falls back to the turn. `c` must not take the credit that the ack frees.
#[test]
fn a_direct_publish_never_overtakes_one_that_fell_back() {
    explore(3, || {
        let jobs = Jobs::plain();
        let mut worker = jobs.worker(1);
        jobs.publish("a");
        let entry = worker.take().unwrap();
        let ack = with(worker.subscription.acker(), |acker| acker.ack(entry));
        race(jobs.publisher("b c"), ack);
        assert_eq!(worker.finish(), "a b c");
    });
}

/// The same while a third thread holds the turn, so that `b` waits in the inbox.
#[test]
fn a_direct_publish_never_overtakes_one_in_the_inbox() {
    explore(2, || {
        let jobs = Jobs::plain();
        let mut worker = jobs.worker(1);
        jobs.publish("a");
        let publish = with(&jobs, move |jobs| {
            jobs.publish("b");
            drain(&mut worker);
            jobs.publish("c");
            worker
        });
        let (mut worker, _) = race(publish, with(&jobs, |jobs| drop(jobs.queue.catch_up())));
        assert_eq!(worker.finish(), "a b c");
    });
}

#[test]
fn a_direct_publish_never_overtakes_a_requeued_message() {
    explore(3, || {
        let jobs = Jobs::plain();
        let mut worker = jobs.worker(1);
        jobs.publish("a");
        let entry = worker.take();
        let requeue = with(worker.subscription.acker(), |acker| acker.settle(entry, REQUEUE, None));
        race(jobs.publisher("b"), requeue);
        assert_eq!(worker.finish(), "a a b");
    });
}

#[test]
fn a_direct_publish_never_follows_a_cancel() {
    explore(3, || {
        let jobs = Jobs::plain();
        let mut worker = jobs.worker(0);
        let cancel = move || {
            assert!(block_on(worker.subscription.acker().cancel()).unwrap());
            drain(&mut worker);
            assert!(matches!(worker.subscription.try_next(), Err(End::Cancelled)));
            worker
        };
        let (_, mut worker) = race(jobs.publisher("a"), cancel);
        assert!(!worker.subscription.is_ready(), "a message came after the end");
        let (before, after) = (worker.finish(), jobs.worker(0).finish());
        reach(if after.is_empty() { "sent first" } else { "cancelled first" });
        assert_eq!(before + &after, "a");
    });
    assert_reached(&["sent first", "cancelled first"]);
}

#[test]
fn a_direct_publish_to_a_consumer_that_is_leaving_reaches_the_next() {
    explore(3, || {
        let jobs = Jobs::plain();
        let (leaving, mut staying) = (jobs.worker(0), jobs.worker(0));
        race(jobs.publisher("a"), move || drop(leaving));
        assert_eq!(staying.finish(), "a");
        let stats = jobs.answer(jobs.queue.stats()).unwrap();
        assert_eq!((stats.totals.published, stats.unacked, stats.consumers.len()), (1, 0, 1));
    });
}

#[test]
fn an_unchecked_publish_that_races_with_a_delete_is_counted_or_handed_back() {
    explore(2, || {
        let jobs = Jobs::plain();
        let publish = with(&jobs, |jobs| jobs.queue.publish_one(&mut message("a"), Arrival::default()));
        let delete = with(&jobs, |jobs| {
            let mut deleting = Box::pin(async move { jobs.queue.delete(false, false).await });
            (deleting.as_mut().poll(&mut Context::from_waker(Waker::noop())), deleting)
        });
        let (is_taken, (early, deleting), _) =
            race3(publish, delete, with(&jobs, |jobs| drop(jobs.queue.catch_up())));
        let count = if let Poll::Ready(count) = early { count } else { jobs.answer(deleting) };
        reach(if is_taken { "taken" } else { "handed back" });
        assert_eq!(count.unwrap(), u64::from(is_taken));
    });
    assert_reached(&["taken", "handed back"]);
}

/// The batch may be left for the holder of the turn, and its publish returns all the same.
#[test]
fn a_poll_finds_a_message_whose_publish_has_returned() {
    explore(3, || {
        let jobs = Jobs::plain();
        let mut worker = jobs.worker(0);
        let poll = with(&jobs, move |jobs| {
            jobs.publish_batch("a", None);
            match (!worker.subscription.has_news()).then(|| worker.subscription.catch_up()).flatten() {
                Some(served) => {
                    reach("a wait for the holder");
                    block_on(served);
                    // Loom cannot see the order that the answer's channel gives, but an exchange needs none.
                    assert!(worker.subscription.poll_news(Waker::noop()).is_ready());
                }
                None => assert!(worker.take().is_some()),
            }
            worker
        });
        race(poll, with(&jobs, |jobs| drop(jobs.queue.catch_up())));
    });
    assert_reached(&["a wait for the holder"]);
}

#[test]
fn a_consumer_that_sees_its_ring_closed_knows_why() {
    explore(3, || {
        let (jobs, is_cancelled) = (Jobs::plain(), Fact::default());
        let mut worker = jobs.worker(0);
        let cancel =
            with(&(worker.subscription.acker().clone(), is_cancelled.clone()), |(acker, is_cancelled)| {
                is_cancelled.establish();
                drop(acker.cancel());
            });
        let look = with(&is_cancelled, move |is_cancelled| {
            if worker.subscription.poll_news(Waker::noop()).is_ready() {
                assert!(is_cancelled.is_seen() && worker.subscription.end().is_some());
            }
            worker
        });
        race(cancel, look);
    });
}
