//! A queue's conduct when things go wrong. A command is made to wait by sending it while the test holds the turn.

use std::sync::{Arc, Weak};
use std::task::{Poll, Wake, Waker};

use super::*;
use crate::error::ErrorKind;
use crate::message::Message;
use crate::queue::{Admission, Arrival, Backlog, Cause, Clock, Deduplication, Entry, Letter, Outcome, Step};
use crate::store::{Batch, FakeDisk, Op, Options, Read, Store};
use crate::sync::{Meter, Receipt, block_on};

/// A clock that stands still, and a host whose timers have stopped.
struct Still;

impl Clock for Still {
    fn now_us(&self) -> u64 {
        1
    }
}

impl Host for Still {
    fn name(&self) -> &str {
        "/"
    }

    fn wake_at(&self, _: &Arc<Queue>, _: u64) {}

    fn route(&self, _: &Queue, _: &Rules, letter: &Letter, _: &mut Targets) -> Message {
        letter.entry.message.clone()
    }

    fn forget(&self, _: &Arc<Queue>) {}
}

fn queue_in(host: Weak<Still>) -> Arc<Queue> {
    let (clock, meter) = (Arc::new(Still), Meter::new(u64::MAX, || ()));
    let services = Arc::new(Services { clock, store: None, meter, ids: Counter::new(1), first_seq: 0 });
    Queue::new(1, "jobs".into(), false, Rules::default(), &services, host)
}

fn queue() -> Arc<Queue> {
    queue_in(Weak::new())
}

fn publish(queue: &Arc<Queue>, body: &str) {
    queue.publish([(0, Message::from(body))].into_iter(), Arrival::default(), None);
}

fn subscribe(queue: &Arc<Queue>, window: Option<&Arc<SharedWindow>>) -> Subscription {
    block_on(queue.subscribe(ConsumerSpec { window: window.cloned(), ..ConsumerSpec::default() })).unwrap()
}

fn next(consumer: &mut Subscription) -> Entry {
    consumer.try_next().unwrap().expect("a delivery")
}

fn while_held<R>(queue: &Arc<Queue>, send: impl FnOnce() -> R) -> R {
    let held = queue.turn.try_hold().unwrap();
    let result = send();
    queue.hold(held, |_| ());
    result
}

fn is_answered<T>(answer: Answer<T>) -> bool {
    std::pin::pin!(answer).poll(&mut std::task::Context::from_waker(Waker::noop())).is_ready()
}

#[test]
fn a_closed_queue_answers_all_that_waits_without_the_timers() {
    let host = Arc::new(Still);
    let queue = queue_in(Arc::downgrade(&host));

    let last = while_held(&queue, || {
        drop(queue.close(Error::new(ErrorKind::Closed, "closed")));
        (0..10_000).for_each(|_| publish(&queue, "late"));
        queue.catch_up()
    });

    assert!(is_answered(last));
}

#[test]
fn a_queue_whose_host_has_gone_answers_all_that_waits() {
    let queue = queue();

    let last = while_held(&queue, || {
        (0..10_000).for_each(|_| publish(&queue, "late"));
        queue.catch_up()
    });

    assert!(is_answered(last));
}

#[test]
fn a_deleted_queue_gives_shared_prefetch_back() {
    let (doomed, other, window) = (queue(), queue(), Arc::new(SharedWindow::default()));
    window.set_limit(3);
    let (mut first, mut second) = (subscribe(&doomed, Some(&window)), subscribe(&other, Some(&window)));
    ["requeued", "given up", "never taken"].iter().for_each(|body| publish(&doomed, body));
    let (requeued, given_up) = (next(&mut first), next(&mut first));
    ["a", "b", "c", "d"].iter().for_each(|body| publish(&other, body));

    doomed.discard();
    first.handle().settle([requeued], Outcome::Requeue(Cause::Failure), None);
    drop(doomed.release(vec![first.handle().give_up(vec![given_up]), first.depart()]));

    assert_eq!(std::iter::from_fn(|| second.try_next().unwrap()).count(), 3);
}

#[test]
fn a_publish_that_panics_is_not_confirmed() {
    let (queue, mut receipt) = (queue(), Receipt::default());

    queue.publish((0..1).map(|_| panic!("on purpose")), Arrival::default(), Some(&receipt));

    assert!(receipt.try_take().unwrap().failed);
}

#[test]
fn an_empty_batch_may_wait_in_the_inbox() {
    let queue = queue();

    while_held(&queue, || queue.publish([].into_iter(), Arrival::default(), None));

    assert!(queue.ended().is_none());
}

#[test]
fn a_waker_that_panics_costs_no_other_consumer_its_wake() {
    struct Faulty(Counter);
    impl Wake for Faulty {
        fn wake(self: Arc<Faulty>) {
            self.0.add(1);
            panic!("on purpose");
        }
    }
    let (queue, wakes) = (queue(), Arc::new(Faulty(Counter::default())));
    let mut consumers = [subscribe(&queue, None), subscribe(&queue, None)];
    for consumer in &mut consumers {
        assert!(matches!(consumer.poll_next(&Arc::clone(&wakes).into()), Poll::Pending));
    }

    queue.publish((0..2).map(|place| (place, Message::from("job"))), Arrival::default(), None);

    assert_eq!(wakes.0.get(), 2);
}

#[test]
fn a_users_body_that_is_left_to_the_store_outlives_the_turn() {
    let (body, mut step): (Arc<[u8]>, _) = (vec![0; 1 << 20].into(), Step::new(Arc::new(Still), 1));
    let mut backlog = Backlog::new(Arc::default(), Storage::Durable, 0, &mut step);
    let [out, waiting] = [bytes::Bytes::from_owner(Arc::clone(&body)), "later".into()].map(|body| {
        let message = Message::builder(body).persistent(true).build().unwrap();
        let Admission::Ready(entry) = backlog.admit(message, Arrival::default(), &mut step) else { panic!() };
        entry
    });
    backlog.enqueue(waiting, &mut step);
    step.ops.clear();
    step.pressed = true;

    backlog.settle(out, Outcome::Requeue(Cause::Failure), &mut step);

    assert_eq!(Arc::strong_count(&body), 2);
    step.trash.clear();
    assert_eq!(Arc::strong_count(&body), 1);
}

#[test]
fn a_question_is_answered_while_a_long_backlog_is_still_being_worked_off() {
    let host = Arc::new(Still);
    let queue = queue_in(Arc::downgrade(&host));
    (0..20_000).for_each(|_| publish(&queue, "one too many"));
    drop(queue.set_rules(Rules { max_length: Some(1), ..Rules::default() }));

    let depth = queue.touch();

    let answer = std::pin::pin!(depth).poll(&mut std::task::Context::from_waker(Waker::noop()));
    assert!(matches!(answer, Poll::Ready(Ok(Depth { ready: 2.., .. }))));
}

#[test]
fn what_lies_in_a_ring_counts_as_memory_until_it_is_taken_or_given_back() {
    let queue = queue();
    let (mut first, second) = (subscribe(&queue, None), subscribe(&queue, None));
    let used = || queue.services.meter.used() / 100_000;

    (0..10).for_each(|_| publish(&queue, &"a".repeat(100_000)));
    assert!((9..=10).contains(&used()));
    assert_eq!(std::iter::from_fn(|| first.pop()).count(), 5);
    assert_eq!(used(), 5);
    drop((first, second));
    assert_eq!(block_on(queue.purge()).unwrap(), 5);
    assert_eq!(queue.services.meter.used(), 0);
}

/// A durable queue on a simulated disk.
fn stored_queue(rules: Rules, memory_limit: u64) -> Arc<Queue> {
    let store = Store::open_on(Arc::new(FakeDisk::new(0, 1 << 30)), Options::default()).unwrap().0;
    let (clock, meter) = (Arc::new(Still), Meter::new(memory_limit, || ()));
    let services =
        Arc::new(Services { clock, store: Some(store), meter, ids: Counter::new(2), first_seq: 0 });
    services.record(vec![Op::Create { scope: 1, durable: true }]);
    Queue::new(1, "jobs".into(), true, rules, &services, Weak::<Still>::new())
}

fn stored_bodies(queue: &Queue) -> Vec<Vec<u8>> {
    let (sender, page) = std::sync::mpsc::channel();
    let reply = Box::new(move |page| sender.send(page).unwrap());
    queue.services.store.as_ref().unwrap().read(Read {
        scope: 1,
        first: 0,
        last: u64::MAX,
        max_bytes: 9999,
        reply,
    });
    page.recv().unwrap().unwrap().entries.iter().map(|stored| stored.message.body().to_vec()).collect()
}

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
