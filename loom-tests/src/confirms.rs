//! A confirm comes only after all of its queues and the store, and then it does come.

use std::sync::Arc;
use std::task::Poll;

use leveret::internals::concurrent::{Overflow, Receipt, Rules, Verdict, closed};
use leveret::internals::store::{Batch, Op, Store};

use crate::explore::{Fact, Wakes, assert_reached, explore, race, race3, reach, with};
use crate::stage::{Jobs, Stage};

/// Publishes to each queue under one receipt, and asks once for the verdict.
fn publish_confirmed(queues: &[Jobs], words: &str, wakes: &Arc<Wakes>) -> (Poll<Verdict>, Receipt) {
    let mut receipt = Receipt::default();
    queues.iter().for_each(|jobs| jobs.publish_batch(words, Some(&receipt)));
    (receipt.poll(&wakes.waker()), receipt)
}

/// The verdict, which a publisher that did not get it at once must have been woken for.
fn verdict_of((verdict, mut receipt): (Poll<Verdict>, Receipt), wakes: &Wakes) -> Verdict {
    let Poll::Ready(verdict) = verdict else {
        reach("a later verdict");
        assert!(wakes.count() > 0, "the publisher is not woken");
        return receipt.try_take().expect("every share has ended");
    };
    reach("a verdict at once");
    verdict
}

#[test]
fn a_confirm_comes_only_after_all_its_queues() {
    explore(3, || {
        let (stage, wakes) = (Stage::new(None), Arc::new(Wakes::default()));
        let queues = [(); 2].map(|()| stage.queue(Rules::default()));
        let mut workers = queues.each_ref().map(|jobs| jobs.worker(0));
        let rival = with(&queues, |queues| queues.iter().for_each(|jobs| drop(jobs.queue.catch_up())));
        let publish = with(&(queues.clone(), wakes.clone()), move |(queues, wakes)| {
            let outcome = publish_confirmed(&queues, "a", &wakes);
            assert!(outcome.0.is_pending() || workers.iter_mut().all(|worker| worker.take().is_some()));
            (outcome, workers)
        });
        let (_, (outcome, _workers)) = race(rival, publish);
        stage.run_timers();
        assert_eq!(verdict_of(outcome, &wakes), Verdict::default());
    });
    assert_reached(&["a verdict at once", "a later verdict"]);
}

/// Does the store's part for all that has arrived, noting for each queue that its `a` is on disk.
fn write(next_batch: &mut impl FnMut() -> Option<Batch>, on_disk: &[Fact; 2]) {
    while let Some(Batch { ops, shares }) = next_batch() {
        for op in ops {
            if let Op::Enqueue { scope, message, .. } = op
                && message.body() == b"a"
            {
                on_disk[scope as usize].establish();
            }
        }
        shares.into_iter().for_each(|share| share.done());
    }
}

#[test]
fn a_confirm_comes_only_after_the_store() {
    explore(2, || {
        let (store, mut next_batch) = Store::unattended().unwrap();
        let (stage, wakes) = (Stage::new(Some(store)), Arc::new(Wakes::default()));
        let (queues, on_disk) = ([(); 2].map(|()| stage.queue(Rules::default())), <[Fact; 2]>::default());
        // Loom cannot see the store's channel, so the receipt is made before the threads that reach it.
        let (mut receipt, waker, arrived) = (Receipt::default(), wakes.waker(), Fact::default());
        let publish =
            with(&(queues.clone(), on_disk.clone(), arrived.clone()), move |(queues, on_disk, arrived)| {
                queues.iter().for_each(|jobs| jobs.publish_batch("a", Some(&receipt)));
                arrived.establish();
                let verdict = receipt.poll(&waker);
                assert!(
                    verdict.is_pending() || on_disk.iter().all(Fact::is_seen),
                    "confirmed before the sync"
                );
                (verdict, receipt)
            });
        let store = with(&on_disk, move |on_disk| {
            // Gives loom a reason to run this thread at that point too.
            arrived.establish();
            write(&mut next_batch, &on_disk);
            next_batch
        });
        let (outcome, mut next_batch, _) = race3(publish, store, queues[1].publisher("b"));
        stage.run_timers();
        write(&mut next_batch, &on_disk);
        assert_eq!(verdict_of(outcome, &wakes), Verdict::default());
        assert!(on_disk.iter().all(Fact::is_seen));
    });
    assert_reached(&["a verdict at once", "a later verdict"]);
}

#[test]
fn the_last_place_in_a_full_queue_is_confirmed_to_one_publisher() {
    explore(3, || {
        let rules = Rules { max_length: Some(1), overflow: Overflow::RejectPublish, ..Rules::default() };
        let (jobs, wakes) = (Stage::new(None).queue(rules), Arc::new(Wakes::default()));
        let publish = |word: &'static str| {
            with(&(jobs.clone(), wakes.clone()), move |(jobs, wakes)| {
                publish_confirmed(&[jobs], word, &wakes)
            })
        };
        let (a, b) = race(publish("a"), publish("b"));
        jobs.stage.run_timers();
        let refused = [a, b].map(|outcome| verdict_of(outcome, &wakes).refused);
        let expected = if jobs.worker(0).finish() == "a" { [vec![], vec![0]] } else { [vec![0], vec![]] };
        assert_eq!(refused, expected);
    });
}

#[test]
fn a_publish_that_races_with_the_engines_close_is_confirmed_only_if_it_got_in() {
    explore(3, || {
        let (jobs, wakes) = (Jobs::plain(), Arc::new(Wakes::default()));
        let worker = jobs.worker(0);
        let publish =
            with(&(jobs.clone(), wakes.clone()), |(jobs, wakes)| publish_confirmed(&[jobs], "a", &wakes));
        let close = with(&jobs, |jobs| jobs.queue.close(closed()));
        let (outcome, answer) = race(publish, close);
        jobs.answer(answer).unwrap();
        let failed = verdict_of(outcome, &wakes).failed;
        reach(if failed { "too late" } else { "in time" });
        assert_eq!(failed, !worker.subscription.is_ready());
    });
    assert_reached(&["in time", "too late"]);
}
