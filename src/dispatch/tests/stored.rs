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
fn a_duplicate_in_a_group_is_on_disk_until_the_group_of_its_twin_has_committed() {
    let deduplication = Some(Deduplication { cache_ttl_ms: 0, cache_size: 0 });
    let queue = stored_queue(Rules { deduplication, ..Rules::default() }, u64::MAX);
    let start = |key: &str, body: &str| {
        let message = Message::builder(body).persistent(true).deduplication_key(key).build().unwrap();
        let group = Group::new(&queue.services, None);
        queue.publish_in(group.member(), vec![message], Arrival::default(), None);
        group
    };
    let (twins_group, other_group) = (start("key", "twin"), start("other key", "other"));

    drop((start("key", "duplicate"), other_group));

    assert_eq!(stored_bodies(&queue), [&b"twin"[..], b"other", b"duplicate"]);
    drop(twins_group);
    assert_eq!(stored_bodies(&queue), [&b"twin"[..], b"other"]);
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
    let (store, mut receipt) = (queue.services.store.as_ref().unwrap(), Receipt::default());
    let enqueue = |scope| {
        let message = Message::from(bytes::Bytes::from_owner(Body(vec![0; 9000])));
        Op::Enqueue { scope, seq: 1, meta: 0, message, durable: true, group: None }
    };
    let mut batch = Batch { ops: vec![enqueue(1), enqueue(9)], shares: vec![receipt.share()] };
    assert!(receipt.poll(&Arc::new(Faulty).into()).is_pending());

    store.submit(&mut batch);

    block_on(queue.services.sync()).unwrap();
    store.close().unwrap();
}

fn persistent(key: &str) -> Message {
    Message::builder(key).persistent(true).deduplication_key(key).build().unwrap()
}

#[test]
fn a_duplicate_is_confirmed_only_once_the_group_of_its_twin_has_committed() {
    let deduplication = Some(Deduplication { cache_ttl_ms: 0, cache_size: 0 });
    let queue = stored_queue(Rules { deduplication, ..Rules::default() }, u64::MAX);
    let (group, mut receipt) = (Group::new(&queue.services, None), Receipt::default());
    queue.publish_in(group.member(), vec![persistent("a")], Arrival::default(), None);

    queue.publish([(0, persistent("a"))].into_iter(), Arrival::default(), Some(&receipt));

    block_on(queue.services.sync()).unwrap();
    block_on(queue.services.sync()).unwrap();
    assert_eq!(receipt.try_take(), None);
    drop(group);
    assert!(!block_on(receipt.verdict()).failed);
}

#[test]
fn a_persistent_dead_letter_keeps_its_record_until_its_next_queue_has_it() {
    let (host, services) = (Arc::new(Still::default()), stored_queue(Rules::default(), 1).services.clone());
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
    let handle = fetched[0].1.clone();

    let meanwhile = while_held(&target, || {
        handle.settle(fetched.into_iter().map(|(entry, _)| entry), Outcome::Reject, None);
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
    let member = Group::new(&queue.services, None).member();

    queue.tell(move |run| {
        run.take_part(member, |run, _| {
            run.settle(None, Outcome::Ack, [entry]);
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
            departure.excuse();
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
        queue.publish_one(large(), Arrival::default());
        block_on(queue.services.sync()).unwrap();
        assert!(!queue.services.is_store_behind());
    }
}
