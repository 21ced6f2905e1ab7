//! A queue that runs before the rows of its recovered messages are read.

use super::*;
use crate::store::Recovered;

struct Restarted {
    queue: Arc<Queue>,
    rows: LateRows,
    contents: Recovered,
    _host: Arc<Still>,
}

/// Starts another queue from what `old` has stored.
fn restart(old: &Arc<Queue>) -> Restarted {
    let store = old.services().store.as_ref().unwrap();
    let (opened, host) = (block_on(store.contents()).unwrap(), Arc::new(Still::default()));
    let (rules, contents) = (Rules::clone(&old.rules()), opened.contents);
    let queue = Queue::new(1, "jobs".into(), true, rules, old.services(), Arc::<Still>::downgrade(&host));
    queue.tell(Gate::Shut, move |hold| {
        hold.dispatcher().edit(|backlog, _, _| backlog.set_next_number(opened.next_seq))
    });
    let recovering = Recovering::new(&queue, false);
    let rows = recovering.restore(&contents, false, &mut 0).unwrap().unwrap();
    recovering.start();
    Restarted { queue, rows, contents, _host: host }
}

fn deduplicating(cache_ttl_ms: u64) -> Arc<Queue> {
    let deduplication = Some(Deduplication { cache_ttl_ms, cache_size: u64::MAX });
    stored_queue(Rules { deduplication, ..Rules::default() }, u64::MAX)
}

fn keyed(key: &str) -> Message {
    Message::builder(key).persistent(true).deduplication_key(key).build().unwrap()
}

fn send(queue: &Arc<Queue>, keys: &[&str]) -> Receipt {
    let (receipt, messages) = (Receipt::default(), keys.iter().enumerate());
    queue.publish(messages.map(|(at, key)| (at as u32, keyed(key))), Arrival::default(), Some(&receipt));
    receipt
}

fn settle_next(queue: &Arc<Queue>, outcome: Outcome) {
    let (entry, acker) = block_on(queue.get(false)).unwrap().unwrap().open();
    acker.settle([entry], outcome, None);
}

#[test]
fn deliveries_go_before_the_keys_are_read_and_publishes_wait_for_them() {
    for (cache_ttl_ms, duplicates) in [(0, vec![2, 3]), (1000, vec![0, 2, 3])] {
        let (old, keys) = (deduplicating(cache_ttl_ms), ["acked", "rejected", "requeued", "waiting"]);
        send(&old, &keys);
        let Restarted { queue, rows, contents, _host } = restart(&old);
        for outcome in [Outcome::Ack, Outcome::Reject, Outcome::Requeue(Cause::Nack)] {
            settle_next(&queue, outcome);
        }

        let mut receipt = send(&queue, &keys);
        assert!(receipt.poll(Waker::noop()).is_pending() && !is_answered(queue.touch()));
        rows.restore(&contents);

        assert_eq!(block_on(receipt.verdict()).duplicates, duplicates);
        assert_eq!(stats(&queue).ready.count, 6 - duplicates.len() as u64);
    }
}

#[test]
fn a_backup_is_dropped_although_its_original_was_acked_before_it_was_read() {
    let old = deduplicating(0);
    let group = Group::new(old.services(), None);
    old.publish_in(group.participant(), vec![keyed("a")], Arrival::default(), None);
    send(&old, &["a"]);
    // The queue never hears of the commit, as after a crash.
    let held = old.turn().try_hold(Gate::Shut).or_else(|| old.turn().resume());
    drop(group);
    let Restarted { queue, rows, contents, _host } = restart(&old);
    assert!(held.is_some() && stored_bodies(&queue).len() == 2);

    settle_next(&queue, Outcome::Ack);
    rows.restore(&contents);

    assert!(stored_bodies(&queue).is_empty());
    assert_eq!((stats(&queue).ready.count, stats(&queue).delayed), (0, 0));
}

#[test]
fn delayed_messages_count_before_they_are_read_and_a_purge_waits_for_them() {
    let old = stored_queue(Rules::default(), u64::MAX);
    let later = Message::builder("later").persistent(true).header("x-delay", 5000).build().unwrap();
    let arrival = Arrival { may_wait: true, ..Arrival::default() };
    old.publish((0..300).map(|at| (at, later.clone())), arrival, None);
    let Restarted { queue, rows, contents, _host } = restart(&old);

    publish(&queue, "now");
    assert_eq!((stats(&queue).ready.count, stats(&queue).delayed), (1, 300));
    let mut purged = std::pin::pin!(queue.purge());
    assert!(purged.as_mut().poll(&mut std::task::Context::from_waker(Waker::noop())).is_pending());
    rows.restore(&contents);

    assert_eq!((block_on(purged).unwrap(), stored_bodies(&queue).len()), (301, 0));
}

#[test]
fn a_queue_whose_rows_never_come_stops_and_fails_its_publishers() {
    let old = deduplicating(0);
    send(&old, &["a"]);
    let Restarted { queue, rows, _host, .. } = restart(&old);
    let receipt = send(&queue, &["b"]);

    drop(rows);

    assert!(block_on(receipt.verdict()).failed && queue.ended().is_some());
    assert_eq!(stored_bodies(&queue), [b"a"]);
}
