//! What a queue leaves with the store, and when.

use super::*;

#[test]
fn a_heavy_ring_takes_no_more_while_memory_is_short() {
    let queue = stored_queue(Rules::default(), 1);
    let _stalled = subscribe(&queue, None);

    (0..9).for_each(|_| publish(&queue, &"a".repeat(100_000)));

    assert_eq!(block_on(queue.touch()).unwrap().ready, 7);
}

#[test]
fn a_duplicate_in_a_group_is_on_disk_until_the_group_of_its_original_has_committed() {
    let deduplication = Some(Deduplication { cache_ttl_ms: 0, cache_size: 0 });
    let queue = stored_queue(Rules { deduplication, ..Rules::default() }, u64::MAX);
    let start = |key: &str, body: &str| {
        let message = Message::builder(body).persistent(true).deduplication_key(key).build().unwrap();
        let group = Group::new(queue.services(), None);
        queue.publish_in(group.participant(), vec![message], Arrival::default(), None);
        group
    };
    let (originals_group, other_group) = (start("key", "original"), start("other key", "other"));

    drop((start("key", "duplicate"), other_group));

    assert_eq!(stored_bodies(&queue), [&b"original"[..], b"other", b"duplicate"]);
    drop(originals_group);
    assert_eq!(stored_bodies(&queue), [&b"original"[..], b"other"]);
    assert_eq!(block_on(queue.touch()).unwrap().ready, 2);
}

#[test]
fn a_waker_or_a_body_that_panics_on_the_stores_thread_does_not_stop_it() {
    struct Faulty;
    impl Wake for Faulty {
        fn wake(self: Arc<Faulty>) {
            panic!("on purpose");
        }
    }
    struct Body(Vec<u8>);
    impl AsRef<[u8]> for Body {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    impl Drop for Body {
        fn drop(&mut self) {
            panic!("on purpose");
        }
    }
    let queue = stored_queue(Rules::default(), u64::MAX);
    let (store, mut receipt) = (queue.services().store.as_ref().unwrap(), Receipt::default());
    let enqueue = |scope| {
        let message = Message::from(bytes::Bytes::from_owner(Body(vec![0; 9000])));
        Op::Enqueue { scope, seq: 1, meta: 0, message, durable: true, group: None }
    };
    let mut batch = Batch { ops: vec![enqueue(1), enqueue(9)], shares: vec![receipt.share()] };
    assert!(receipt.poll(&Arc::new(Faulty).into()).is_pending());

    store.submit(&mut batch);

    block_on(queue.services().sync()).unwrap();
    store.close().unwrap();
}

fn persistent(key: &str) -> Message {
    Message::builder(key).persistent(true).deduplication_key(key).build().unwrap()
}

#[test]
fn a_duplicate_of_a_failed_groups_message_is_on_disk_until_that_is_acked() {
    let deduplication = Some(Deduplication { cache_ttl_ms: 0, cache_size: 0 });
    let queue = stored_queue(Rules { deduplication, ..Rules::default() }, u64::MAX);
    let (group, receipt) = (Group::new(queue.services(), None), Receipt::default());
    queue.publish_in(group.participant(), vec![persistent("a")], Arrival::default(), None);
    drop((group.participant(), group));

    queue.publish(
        [(0, persistent("a")), (1, persistent("a"))].into_iter(),
        Arrival::default(),
        Some(&receipt),
    );

    assert!(!block_on(receipt.verdict()).failed);
    assert_eq!(stored_bodies(&queue), [b"a", b"a"]);
    let (entry, acker) = block_on(queue.get(false)).unwrap().unwrap().open();
    acker.ack(entry);
    assert!(stored_bodies(&queue).is_empty());
}

#[test]
fn a_publish_that_meets_a_deleted_queue_is_confirmed_only_once_the_delete_is_on_disk() {
    let (queue, receipt) = (stored_queue(Rules::default(), u64::MAX), Receipt::default());
    queue.discard();
    queue.services().store.as_ref().unwrap().close().unwrap();

    queue.publish([(0, persistent("a"))].into_iter(), Arrival::default(), Some(&receipt));

    assert!(block_on(receipt.verdict()).failed);
}

#[test]
fn a_publish_that_loses_the_race_with_a_delete_is_refused_if_that_wanted_an_empty_queue() {
    for if_empty in [false, true] {
        let (queue, receipt) = (queue(), Receipt::default());
        block_on(queue.delete(false, if_empty)).unwrap();

        queue.publish([(7, Message::from("late"))].into_iter(), Arrival::default(), Some(&receipt));

        let verdict = block_on(receipt.verdict());
        assert_eq!((verdict.refused == [7], verdict.deleted), (if_empty, vec![7]));
    }
}

#[test]
fn a_queue_that_has_promised_room_is_not_empty() {
    let queue = queue();
    let room = block_on(queue.reserve(crate::queue::Tally { count: 1, ..Default::default() })).unwrap();
    assert_eq!(block_on(queue.delete(false, true)).unwrap_err().kind(), ErrorKind::Conflict);
    drop(room);
    block_on(queue.delete(false, true)).unwrap();
}

fn fetched(queue: &Arc<Queue>) -> Option<(Entry, Acker)> {
    block_on(queue.get(false)).unwrap().map(|fetched| fetched.open())
}

#[test]
fn a_delivery_of_a_stopped_queue_cannot_be_committed() {
    let queue = queue();
    publish(&queue, "job");
    let (entry, acker) = fetched(&queue).unwrap();
    queue.tell(Gate::Shut, |hold| _ = hold.end(Error::new(ErrorKind::Io, "a read failed")));

    let ack =
        PendingSettlement { acker, outcome: Outcome::Ack, entries: vec![entry].into(), cause: Cause::Stop };

    assert_eq!(block_on(ack.prepare()).err().map(|error| error.kind()), Some(ErrorKind::Io));
}

#[test]
fn a_key_is_held_until_its_transaction_or_its_dead_letter_has_committed() {
    let (host, services) =
        (Arc::new(Still::default()), stored_queue(Rules::default(), u64::MAX).services().clone());
    let (order_header, dead_letter_exchange) = (Some("key".into()), Some(String::new()));
    let rules = Rules { order_header, dead_letter_exchange, ..Rules::default() };
    let jobs = Queue::new(1, "jobs".into(), true, rules, &services, Arc::<Still>::downgrade(&host));
    let dead = Queue::new(9, "dead".into(), false, Rules::default(), &services, Weak::<Still>::new());
    host.dead_letters.set(Arc::clone(&dead));
    let message = Message::builder("job").persistent(true).header("key", 1).build().unwrap();
    jobs.publish((0..3).map(|index| (index, message.clone())), Arrival::default(), None);

    let (group, (first, acker)) = (Group::new(&services, None), fetched(&jobs).unwrap());
    acker.settle([first], Outcome::Ack, Some(group.participant()));
    assert!(fetched(&jobs).is_none());
    drop(group);
    let (second, _) = fetched(&jobs).unwrap();
    while_held(&dead, || {
        acker.settle([second], Outcome::Reject, None);
        assert!(fetched(&jobs).is_none());
    });
    assert!(fetched(&jobs).is_some());
}

#[test]
fn dead_letters_that_wait_are_left_to_the_store_and_counted() {
    for at_least_once in [false, true] {
        let (host, services) =
            (Arc::new(Still::default()), stored_queue(Rules::default(), 1).services().clone());
        let (dead_letter_exchange, max_length) = (Some(String::new()), Some(0));
        let rules = Rules { dead_letter_exchange, max_length, at_least_once, ..Rules::default() };
        let jobs = Queue::new(1, "jobs".into(), true, rules, &services, Arc::<Still>::downgrade(&host));

        (0..20).for_each(|_| publish(&jobs, &"a".repeat(100_000)));

        let Stats { totals, dead_letters_waiting, resident_bytes, .. } = stats(&jobs);
        let expected = if at_least_once { (0, 0, 20) } else { (0, 20, 0) };
        assert_eq!((totals.dead_lettered, totals.unroutable, dead_letters_waiting), expected);
        assert!(resident_bytes < 200_000);
    }
}

#[test]
fn a_persistent_dead_letter_keeps_its_record_until_its_next_queue_has_it() {
    let (host, services) = (Arc::new(Still::default()), stored_queue(Rules::default(), 1).services().clone());
    let rules = Rules { dead_letter_exchange: Some(String::new()), ..Rules::default() };
    let source = Queue::new(1, "jobs".into(), true, rules, &services, Arc::<Still>::downgrade(&host));
    let target = Queue::new(9, "dead".into(), false, Rules::default(), &services, Weak::<Still>::new());
    host.dead_letters.set(Arc::clone(&target));
    let paged = Message::from(vec![0; 70_000]);
    source.publish(
        [(0, persistent("a")), (1, paged.clone()), (2, paged)].into_iter(),
        Arrival::default(),
        None,
    );
    source.publish([(0, "paged out".into())].into_iter(), Arrival::default(), None);
    source.publish([(0, "paged out".into())].into_iter(), Arrival::default(), None);
    let fetched: Vec<_> = (0..5).map(|_| block_on(source.get(false)).unwrap().unwrap().open()).collect();
    assert!(stored_bodies(&source).len() > 1);
    let acker = fetched[0].1.clone();

    let meanwhile = while_held(&target, || {
        acker.settle(fetched.into_iter().map(|(entry, _)| entry), Outcome::Reject, None);
        stored_bodies(&source)
    });

    assert_eq!((meanwhile, stored_bodies(&source).len()), (vec![b"a".to_vec()], 0));
    assert_eq!((stats(&source).totals.dead_lettered, stats(&target).ready.count), (5, 5));
}

#[test]
fn a_group_whose_part_panics_removes_nothing() {
    let queue = stored_queue(Rules::default(), u64::MAX);
    queue.publish([(0, persistent("a"))].into_iter(), Arrival::default(), None);
    let (entry, _) = block_on(queue.get(false)).unwrap().unwrap().open();
    let participant = Group::new(queue.services(), None).participant();

    queue.tell(Gate::Shut, move |hold| {
        hold.maybe_in_group(Some(participant), |hold, _| {
            let (dispatcher, deferred) = hold.parts();
            dispatcher.settle(None, Outcome::Ack, [entry], deferred);
            panic!("on purpose");
        });
    });

    assert_eq!(stored_bodies(&queue), [b"a"]);
    block_on(queue.delete(false, false)).unwrap();
    assert!(stored_bodies(&queue).is_empty());
}

#[test]
fn only_a_durable_queue_and_only_at_a_stop_outlives_its_last_consumer() {
    let rules = Rules { auto_delete: true, ..Rules::default() };
    let survives = |queue: Arc<Queue>, is_stop: bool| {
        let mut departure = subscribe(&queue, None).depart();
        if is_stop {
            departure.mark_blameless();
        }
        block_on(queue.release(vec![departure])).is_ok()
    };
    let durable = || stored_queue(rules.clone(), u64::MAX);
    assert!(
        survives(durable(), true) && !survives(durable(), false) && !survives(ruled(rules.clone()), true)
    );
}

#[test]
fn the_store_is_behind_only_while_much_is_unwritten() {
    let queue = stored_queue(Rules::default(), u64::MAX);
    let large = || Message::builder(vec![0; 1 << 20]).persistent(true).build().unwrap();
    for _ in 0..17 {
        assert!(queue.publish_one(&mut large(), Arrival::default()));
        block_on(queue.services().sync()).unwrap();
        assert!(!queue.services().is_store_behind());
    }
}

#[test]
fn a_few_large_messages_stay_in_memory_as_far_as_the_limit_allows() {
    const MIB: u64 = 1 << 20;
    // The memory limit, the size of each of 100 messages, and how many of them are kept.
    for (limit, body_bytes, kept) in
        [(u64::MAX, MIB / 4, 64), (u64::MAX, 4 * MIB, 15), (640 * MIB, MIB, 19), (64 * MIB, MIB, 8)]
    {
        let (queue, message) =
            (stored_queue(Rules::default(), limit), Message::from(vec![7; body_bytes as usize]));
        (0..100).for_each(|_| assert!(queue.publish_one(&mut message.clone(), Arrival::default())));
        assert_eq!(100 - stored_bodies(&queue).len(), kept, "{body_bytes} bytes under {limit}");
    }
}
