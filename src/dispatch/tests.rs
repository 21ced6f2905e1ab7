//! A queue's conduct when things go wrong. A command is made to wait by sending it while the test holds the turn.

use std::sync::{Arc, Weak};
use std::task::{Poll, Wake, Waker};

use super::*;
use crate::error::ErrorKind;
use crate::message::Message;
use crate::queue::{Admission, Arrival, Backlog, Cause, Clock, Entry, Letter, Outcome, Step};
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
