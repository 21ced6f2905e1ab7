//! What a queue counts: totals, credit, and who its consumers are.

use super::*;

#[test]
fn every_way_in_and_out_has_its_total() {
    let queue = queue();
    let mut worker = subscribe(&queue, None);
    (0..4).for_each(|_| assert!(queue.publish_one(&mut "job".into(), Arrival::default())));
    let [a, b, c, d] = [(); 4].map(|()| next(&mut worker));
    worker.acker().ack(a);
    worker.acker().ack(b);
    worker.acker().settle([c], Outcome::Ack, None);
    worker.acker().settle([d], Outcome::Requeue(Cause::Nack), None);
    let running = stats(&queue);
    assert_eq!((running.totals.acked, running.consumers[0].delivered), (3, 5));
    drop(worker);

    for (auto_ack, outcome) in
        [(false, Outcome::Requeue(Cause::Nack)), (false, Outcome::Ack), (true, Outcome::Reject)]
    {
        let (entry, acker) = block_on(queue.get(auto_ack)).unwrap().unwrap().open();
        acker.settle([entry], outcome, None);
        if outcome == Outcome::Ack {
            publish(&queue, "job");
        }
    }
    assert!(block_on(queue.get(false)).unwrap().is_none());
    let mut listener = subscribe_as(&queue, ConsumerSpec { auto_ack: true, ..ConsumerSpec::default() });
    publish(&queue, "job");
    let heard = next(&mut listener);
    listener.acker().settle([heard], Outcome::Ack, None);

    let expected = Totals {
        published: 6,
        delivered: 5,
        delivered_auto_ack: 1,
        got: 2,
        got_auto_ack: 1,
        got_nothing: 1,
        redelivered: 3,
        acked: 4,
        dropped: 1,
        ..Totals::default()
    };
    assert_eq!(stats(&queue).totals, expected);
}

#[test]
fn a_message_with_headers_needs_the_turn_only_for_a_delay() {
    let (queue, arrival) = (queue(), Arrival { may_wait: true, ..Arrival::default() });
    let mut worker = subscribe(&queue, None);

    let seen = while_held(&queue, || {
        ["trace-id", "x-delay"].map(|header| {
            assert!(
                queue.publish_one(&mut Message::builder("job").header(header, 5).build().unwrap(), arrival)
            );
            (worker.pop().is_some(), queue.turn().gate())
        })
    });

    assert_eq!(seen, [(true, Gate::Open), (false, Gate::Shut)]);
}

#[test]
fn the_direct_path_is_open_again_once_an_overflow_has_drained() {
    let queue = queue();
    let mut worker = subscribe(&queue, None);
    let expiring = Message::builder("job").expiration(std::time::Duration::from_secs(9)).build().unwrap();
    (0..300).for_each(|_| assert!(queue.publish_one(&mut expiring.clone(), Arrival::default())));
    assert_eq!(std::iter::from_fn(|| worker.pop()).count(), 300);

    while_held(&queue, || {
        assert!(queue.publish_one(&mut "job".into(), Arrival::default()));
        assert!(worker.is_ready());
    });
}

#[test]
fn a_consumer_is_listed_as_paused_or_at_its_shared_prefetch() {
    let (queue, window) = (queue(), Arc::new(SharedWindow::default()));
    window.set_limit(1);
    let _paused = subscribe_as(&queue, ConsumerSpec { paused: true, ..ConsumerSpec::default() });
    let _sharing = subscribe(&queue, Some(&window));
    let states = || stats(&queue).consumers.iter().map(|consumer| consumer.state).collect::<Vec<_>>();

    assert_eq!(states(), [ConsumerState::Paused, ConsumerState::Ready]);
    publish(&queue, "job");
    assert_eq!(states(), [ConsumerState::Paused, ConsumerState::AtPrefetch]);
}

#[test]
fn an_ack_under_a_window_resumes_one_waiter_by_priority_and_then_by_turns() {
    let (queues, window) = ([queue(), queue()], Arc::new(SharedWindow::default()));
    window.set_limit(1);
    let spec =
        |priority| ConsumerSpec { priority, window: Some(Arc::clone(&window)), ..ConsumerSpec::default() };
    let mut consumers =
        [(0, 0), (0, 5), (0, 5), (1, 0)].map(|(at, priority)| subscribe_as(&queues[at], spec(priority)));
    queues.iter().for_each(|queue| (0..9).for_each(|_| publish(queue, "job")));

    let served = [(); 7].map(|()| {
        let (at, entry) =
            consumers.iter_mut().enumerate().find_map(|(at, it)| Some(at).zip(it.pop())).unwrap();
        consumers[at].acker().ack(entry);
        at
    });

    assert_eq!(served, [1, 2, 3, 1, 2, 3, 1]);
}

#[test]
fn room_that_a_window_gains_at_once_is_shared_out() {
    let (queue, window) = (queue(), Arc::new(SharedWindow::default()));
    window.set_limit(1);
    let mut consumers = [(); 3].map(|()| subscribe(&queue, Some(&window)));
    (0..20).for_each(|_| publish(&queue, "job"));

    window.set_limit(9);

    assert_eq!(consumers.each_mut().map(|consumer| std::iter::from_fn(|| consumer.pop()).count()), [3; 3]);
}

#[test]
fn among_many_priorities_the_highest_with_room_is_served() {
    let queue = queue();
    let spec = |priority| ConsumerSpec { priority, prefetch: 1, ..ConsumerSpec::default() };
    let mut consumers: Vec<_> = (0..200).map(|priority| subscribe_as(&queue, spec(priority))).collect();
    (0..200).for_each(|_| publish(&queue, "job"));
    let mut held: Vec<_> = consumers.iter_mut().map(Subscription::pop).collect();
    [3, 150, 70].into_iter().for_each(|at| consumers[at].acker().ack(held[at].take().unwrap()));
    let _highest = subscribe_as(&queue, ConsumerSpec { paused: true, ..spec(999) });

    let served = [(); 4].map(|()| {
        publish(&queue, "job");
        consumers.iter_mut().position(|consumer| consumer.pop().is_some())
    });

    assert_eq!(served, [Some(150), Some(70), Some(3), None]);
}

#[test]
fn a_tag_is_taken_until_its_last_user_has_gone() {
    let queue = queue();
    let spec = ConsumerSpec { tag: "same".into(), ..ConsumerSpec::default() };
    let mut users: Vec<_> = (0..3).map(|_| subscribe_as(&queue, spec.clone())).collect();
    let is_free = || block_on(queue.subscribe(ConsumerSpec { unique_tag: true, ..spec.clone() })).is_ok();
    assert_eq!([(); 3].map(|()| (drop(users.pop()), is_free()).1), [false, false, true]);
}

#[test]
fn a_consumer_that_has_gone_leaves_nothing_behind() {
    let queue = queue();
    let spec = ConsumerSpec { exclusive: true, priority: 5, timeout_ms: Some(9), ..ConsumerSpec::default() };
    let gone = Arc::downgrade(subscribe_as(&queue, spec).subscriber());

    let _next = subscribe(&queue, None);

    assert_eq!(gone.strong_count(), 0);
    assert_eq!(queue.turn().gate(), Gate::Open);
}

#[test]
fn prefetch_by_bytes_is_filled_exactly_and_comes_back_with_a_reject() {
    let queue = queue();
    let mut worker = subscribe_as(&queue, ConsumerSpec { prefetch_bytes: 6, ..ConsumerSpec::default() });
    (0..4).for_each(|_| publish(&queue, "abc"));
    assert_eq!(stats(&queue).unacked, 2);

    let first = next(&mut worker);
    worker.acker().settle([first], Outcome::Reject, None);

    assert_eq!((stats(&queue).unacked, stats(&queue).ready.count), (2, 1));
}

#[test]
fn a_delete_counts_delayed_messages_and_takes_an_empty_queue() {
    let (waiting, mut delayed) = (queue(), Message::builder("later").header("x-delay", 9).build().unwrap());
    assert!(waiting.publish_one(&mut delayed, Arrival { may_wait: true, ..Arrival::default() }));
    publish(&waiting, "now");
    assert_eq!(block_on(waiting.delete(false, false)).unwrap(), 2);
    assert_eq!(block_on(queue().delete(false, true)).unwrap(), 0);
}

#[test]
fn ackers_are_equal_only_for_one_consumer_of_one_queue() {
    let queue = queue();
    let (first, second) = (subscribe(&queue, None), subscribe(&queue, None));
    assert!(**first.acker().queue() == **second.acker().queue());
    assert!(first.acker() == first.acker() && first.acker() != second.acker());
}
