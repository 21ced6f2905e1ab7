//! A group commits once, after all of its parts, and only if none has failed.

use std::sync::Arc;

use leveret::internals::concurrent::{Arrival, Group, Outcome, Receipt, Rules};
use leveret::internals::store::{Batch, Op, Store};

use crate::explore::{explore, race, with};
use crate::stage::{Jobs, Stage, message};

/// What has reached the store, as words. The store's part in each receipt is then done.
fn written(next_batch: &mut impl FnMut() -> Option<Batch>) -> Vec<&'static str> {
    let mut words = Vec::new();
    while let Some(Batch { ops, shares }) = next_batch() {
        words.extend(ops.iter().filter_map(|op| match op {
            Op::Enqueue { .. } => Some("enqueue"),
            Op::Remove { .. } => Some("remove"),
            Op::Commit { .. } => Some("commit"),
            _ => None,
        }));
        shares.into_iter().for_each(|share| share.done());
    }
    words
}

/// A rival holds the turn of the second queue at any moment, so either thread may finish the group.
#[test]
fn a_group_commits_once_and_after_every_part() {
    for loses_a_part in [false, true] {
        explore(2, move || {
            let (store, mut next_batch) = Store::unattended().unwrap();
            let stage = Stage::new(Some(store));
            let [from, to] = [(); 2].map(|()| stage.queue(Rules::default()));
            let mut worker = from.worker(0);
            from.publish("a");
            let (entry, mut receipt) = (worker.take(), Receipt::default());
            assert_eq!(written(&mut next_batch), ["enqueue"]);
            let group = Group::new(&stage.services, Some(receipt.share()));
            let commit = with(&(worker.subscription.acker().clone(), to.clone()), move |(acker, to)| {
                acker.settle(entry, Outcome::Ack, Some(group.participant()));
                to.queue.publish_in(group.participant(), vec![message("b")], Arrival::default(), None);
                if loses_a_part {
                    drop(group.participant());
                }
            });
            race(commit, with(&to, |to| drop(to.queue.catch_up())));
            stage.run_timers();

            let expected: &[&str] =
                if loses_a_part { &["enqueue"] } else { &["enqueue", "remove", "commit"] };
            assert_eq!(written(&mut next_batch), expected);
            assert_eq!(receipt.try_take().unwrap().failed, loses_a_part);
        });
    }
}

fn keyed(jobs: &Jobs, word: &str) {
    let mut message = leveret::Message::builder(word).header("key", "same").build().unwrap();
    assert!(jobs.queue.publish_one(&mut message, Arrival::default()));
}

/// Whoever gets the second message of a key finds the result of the first already in its queue.
#[test]
fn a_key_is_freed_only_after_its_groups_other_parts() {
    explore(2, || {
        let stage = Stage::new(None);
        let from = stage.queue(Rules { order_header: Some("key".into()), ..Rules::default() });
        let to = stage.queue(Rules::default());
        let (mut worker, mut results) = (from.worker(0), to.worker(0));
        ["1", "2"].into_iter().for_each(|word| keyed(&from, word));
        let (first, services) = (worker.take(), Arc::clone(&stage.services));
        let commit = with(&(worker.subscription.acker().clone(), to.clone()), move |(acker, to)| {
            let group = Group::new(&services, None);
            acker.settle(first, Outcome::Ack, Some(group.participant()));
            to.queue.publish_in(group.participant(), vec![message("1")], Arrival::default(), None);
        });
        let next = with(&to, move |to| {
            drop(to.queue.catch_up());
            worker.take().inspect(|_| to.publish("2"));
            worker
        });
        let (_, mut worker) = race(commit, next);
        worker.take_all().first().inspect(|_| to.publish("2"));
        assert_eq!(results.finish(), "1 2");
    });
}
