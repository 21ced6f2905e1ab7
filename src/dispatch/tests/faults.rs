//! A queue's conduct when things go wrong, or are too much at once.

use super::*;

#[test]
fn a_closed_queue_answers_all_that_waits_without_the_timers() {
    let host = Arc::new(Still::default());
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
    first.acker().settle([requeued], Outcome::Requeue(Cause::Failure), None);
    drop(doomed.release(vec![first.acker().give_up(vec![given_up]), first.depart()]));

    assert_eq!(std::iter::from_fn(|| second.try_next().unwrap()).count(), 3);
}

#[test]
fn a_publish_that_panics_is_not_confirmed() {
    let (queue, mut receipt) = (queue(), Receipt::default());

    queue.publish((0..1).map(|_| panic!("on purpose")), Arrival::default(), Some(&receipt));

    assert!(receipt.try_take().unwrap().failed);
}

#[test]
fn a_panic_in_the_short_hold_of_a_publisher_stops_the_queue() {
    let has_panicked = Latch::default();
    let queue =
        queue_on(Meter::new(10_000, move || assert!(!has_panicked.set(()), "on purpose")), Weak::new());

    let taken = (0..1000).take_while(|_| queue.publish_one(&mut "job".into(), Arrival::default())).count();

    assert!((2..1000).contains(&taken));
    assert_eq!(queue.ended().map(Error::kind), Some(ErrorKind::Internal));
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

    queue.publish((0..2).map(|index| (index, Message::from("job"))), Arrival::default(), None);

    assert_eq!(wakes.0.get(), 2);
}

#[test]
fn a_users_body_that_is_left_to_the_store_outlives_the_turn() {
    let (body, mut step): (Arc<[u8]>, _) =
        (vec![0; 1 << 20].into(), Step::new(Arc::new(Still::default()), Arc::default(), 1));
    let mut backlog = Backlog::new(Arc::default(), Storage::Durable, 0, &mut step);
    let [out, waiting] = [bytes::Bytes::from_owner(Arc::clone(&body)), "later".into()].map(|body| {
        let message = Message::builder(body).persistent(true).build().unwrap();
        let Admission::Ready(entry) = backlog.admit(message, Arrival::default(), &mut step) else { panic!() };
        entry
    });
    backlog.enqueue(waiting, &mut step);
    step.ops.clear();
    step.is_memory_short = true;

    backlog.settle(out, Outcome::Requeue(Cause::Failure), &mut step);

    assert_eq!(Arc::strong_count(&body), 2);
    step.deferred_drops.clear();
    assert_eq!(Arc::strong_count(&body), 1);
}

#[test]
fn a_question_is_answered_while_a_long_backlog_is_still_being_worked_off() {
    let host = Arc::new(Still::default());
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
    let used = || queue.services().meter.used() / 100_000;

    (0..10).for_each(|_| publish(&queue, &"a".repeat(100_000)));
    assert!((9..=10).contains(&used()));
    assert_eq!(std::iter::from_fn(|| first.pop()).count(), 5);
    assert_eq!(used(), 5);
    drop((first, second));
    assert_eq!(block_on(queue.purge()).unwrap(), 5);
    assert_eq!(queue.services().meter.used(), 0);
}

#[test]
fn a_queue_that_has_panicked_confirms_nothing_and_can_be_deleted() {
    let host = Arc::new(Still::default());
    let (queue, mut receipt) = (queue_in(Arc::downgrade(&host)), Receipt::default());
    queue.tell(Gate::Shut, |_| panic!("on purpose"));

    queue.publish([(0, Message::from("late"))].into_iter(), Arrival::default(), Some(&receipt));

    assert!(receipt.try_take().unwrap().failed);
    assert_eq!(block_on(queue.delete(false, true)).unwrap_err().kind(), ErrorKind::Internal);
    assert_eq!((block_on(queue.delete(false, false)).unwrap(), host.forgotten.get()), (0, 1));
}

#[test]
fn a_holder_hands_out_only_so_much_and_leaves_the_rest_to_the_timer() {
    for (consumers, prefetch) in [(40, 0), (5000, 1)] {
        let host = Arc::new(Still::default());
        let queue = queue_in(Arc::downgrade(&host));
        let spec = ConsumerSpec { prefetch, paused: true, ..ConsumerSpec::default() };
        let all: Vec<_> = (0..consumers).map(|_| subscribe_as(&queue, spec.clone())).collect();
        let ids: Vec<_> = all.iter().map(|consumer| consumer.subscriber().id()).collect();
        (0..5000).for_each(|_| publish(&queue, "job"));

        queue.tell(Gate::Shut, move |hold| {
            let (dispatcher, deferred) = hold.parts();
            ids.into_iter().for_each(|id| dispatcher.set_paused(id, false, deferred));
        });

        assert_eq!(host.pauses.get(), 1);
        queue.tick();
        assert_eq!((stats(&queue).unacked, host.pauses.get()), (5000, 1));
    }
}

#[test]
fn a_long_inbox_is_full_and_takes_more_than_one_hold() {
    let host = Arc::new(Still::default());
    let queue = queue_in(Arc::downgrade(&host));
    let batch = || queue.publish((0..5000).map(|index| (index, "job".into())), Arrival::default(), None);

    let is_full = while_held(&queue, || [(); 4].map(|()| (batch(), queue.is_inbox_full()).1));

    assert_eq!((is_full, host.pauses.get()), ([false, false, false, true], 1));
    assert!(!queue.is_inbox_full());
}

#[test]
fn a_fetched_message_that_nobody_opens_goes_back_unmarked() {
    let queue = queue();
    publish(&queue, "job");
    drop(queue.get(false));
    assert!(!block_on(queue.get(false)).unwrap().unwrap().open().0.is(Flag::Redelivered));
}

#[test]
fn a_ring_can_be_emptied_after_a_delete_but_not_after_a_close() {
    for (kind, left) in [(ErrorKind::Deleted, true), (ErrorKind::Closed, false)] {
        let queue = queue();
        let mut consumer = subscribe(&queue, None);
        publish(&queue, "job");
        drop(queue.close(Error::new(kind, "ended")));
        assert_eq!(consumer.pop().is_some(), left);
    }
}

#[test]
fn acks_that_are_dropped_still_resume_their_queue() {
    let (queue, mut acks) = (queue(), Acks::default());
    let mut consumer = subscribe_as(&queue, ConsumerSpec { prefetch: 1, ..ConsumerSpec::default() });
    ["a", "b"].iter().for_each(|body| publish(&queue, body));
    acks.add(next(&mut consumer));
    consumer.acker().stage(&mut acks);
    assert!(!consumer.is_ready());
    drop(acks);
    assert!(consumer.is_ready());
}

#[test]
fn a_peek_ends_at_its_limit_in_bytes() {
    let (queue, message) = (queue(), Message::from(vec![0; 16 << 20]));
    queue.publish((0..6).map(|index| (index, message.clone())), Arrival::default(), None);
    assert_eq!(block_on(queue.peek(0, 6)).unwrap().len(), 4);
}

#[test]
fn waiting_for_all_answers_ends_only_with_the_last() {
    let (free, busy) = (queue(), queue());
    let is_early = while_held(&busy, || {
        let all = std::pin::pin!(all_applied(vec![free.catch_up(), busy.catch_up()]));
        all.poll(&mut std::task::Context::from_waker(Waker::noop())).is_ready()
    });
    assert!(!is_early);
}

#[test]
fn a_backlog_is_handed_out_only_up_to_the_limit_of_a_ring_in_bytes() {
    let queue = queue();
    (0..30).for_each(|_| publish(&queue, &"a".repeat(100_000)));
    let mut consumer = subscribe(&queue, None);
    (0..11).for_each(|_| drop(next(&mut consumer)));
    assert_eq!(stats(&queue).ready.count, 8);
}
