//! Many threads on one queue.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::thread;

use fastrand::Rng;
use leveret::{Delivery, ErrorKind, Queue, SharedPrefetch};

use crate::harness::{Account, any_wait, hesitate, next, number, publish_all, receive, rounds, scaled};

const PUBLISHERS: usize = 3;
const EACH: usize = scaled(1000);

fn share_of(publisher: usize) -> std::ops::Range<usize> {
    publisher * EACH..(publisher + 1) * EACH
}

#[test]
fn each_publishers_order_is_kept() {
    rounds(|round| {
        let (engine, _folder) = round.engine();
        let jobs = &engine.queue("jobs").declare().unwrap();
        let builder = jobs.consumer().prefetch([0, 1, 5, 300][round.random.usize(..4)]);
        let mut consumer = builder.wait(any_wait(&mut round.random)).start().unwrap();
        thread::scope(|scope| {
            for publisher in 0..PUBLISHERS {
                round.spawn(scope, move |random| publish_all(jobs, share_of(publisher), random));
            }
            round.spawn(scope, |random| {
                let mut expected: Vec<_> = (0..PUBLISHERS).map(share_of).collect();
                for _ in 0..PUBLISHERS * EACH {
                    let delivery = next(&mut consumer, random).unwrap();
                    assert_eq!(Some(number(&delivery)), expected[number(&delivery) / EACH].next());
                    delivery.ack();
                }
            });
        });
        assert!(consumer.try_recv().unwrap().is_none());
    });
}

/// Whoever acks the last message checks that nothing is left, and ends the others' waits.
fn settle(jobs: &Queue, account: &Account, delivery: Delivery, random: &mut Rng) {
    if random.u8(..8) == 0 {
        account.give_back(&delivery);
        if random.bool() { delivery.nack() } else { drop(delivery) }
    } else if account.ack(delivery) {
        let counts = jobs.counts().unwrap();
        assert_eq!((counts.ready, counts.unacked), (0, 0));
        jobs.delete().unwrap();
    }
}

/// Starts one consumer after another, and leaves some of their deliveries to another thread.
fn come_and_go(
    jobs: &Queue,
    account: &Account,
    tag: &str,
    elsewhere: &mpsc::Sender<Delivery>,
    random: &mut Rng,
) {
    loop {
        let builder = jobs.consumer().tag(tag).prefetch(random.u32(..40)).wait(any_wait(random));
        let mut consumer = match builder.prefetch_bytes([0, 500][random.usize(..2)]).start() {
            Ok(consumer) => consumer,
            Err(error) => return assert_eq!(error.kind(), ErrorKind::Deleted),
        };
        for _ in 0..random.usize(1..200) {
            let delivery = match receive(&mut consumer, random) {
                Ok(delivery) => delivery,
                Err(error) if matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Deleted) => break,
                Err(error) => panic!("{error}"),
            };
            account.receive(&delivery);
            match random.u8(..64) {
                0..16 => elsewhere.send(delivery).unwrap(),
                16 => {
                    consumer.set_prefetch(random.u32(1..40));
                    settle(jobs, account, delivery, random);
                }
                _ => settle(jobs, account, delivery, random),
            }
        }
    }
}

#[test]
fn every_message_is_acked_once_while_consumers_come_and_go() {
    rounds(|round| {
        let (engine, _folder) = round.engine();
        let jobs = &match round.random.u8(..4) {
            0 => engine.queue("jobs").max_priority(3),
            1 => engine.queue("jobs").single_active_consumer(true),
            _ => engine.queue("jobs"),
        }
        .declare()
        .unwrap();
        let (account, tags) = (&Account::new(PUBLISHERS * EACH), ["one", "two", "three"]);
        let (elsewhere, handed_over) = mpsc::channel();
        thread::scope(|scope| {
            for (publisher, tag) in tags.into_iter().enumerate() {
                let elsewhere = elsewhere.clone();
                round.spawn(scope, move |random| publish_all(jobs, share_of(publisher), random));
                round.spawn(scope, move |random| come_and_go(jobs, account, tag, &elsewhere, random));
            }
            drop(elsewhere);
            round.spawn(scope, move |random| {
                for delivery in handed_over {
                    settle(jobs, account, delivery, random);
                    if random.u8(..32) == 0 {
                        drop(jobs.cancel_consumer(tags[random.usize(..tags.len())]));
                    } else if let Some(Ok(Some(fetched))) = (random.u8(..16) == 0).then(|| jobs.get()) {
                        account.receive(&fetched);
                        settle(jobs, account, fetched, random);
                    }
                }
            });
        });
        account.assert_all_acked();
    });
}

#[test]
fn own_and_shared_prefetch_are_never_exceeded() {
    rounds(|round| {
        let (engine, _folder) = round.engine();
        let (own_limit, shared_limit) = (round.random.u32(1..5), round.random.u32(1..8));
        let (window, in_window) = (SharedPrefetch::new(shared_limit), &AtomicU32::new(0));
        let queues = ["a", "b", "c"].map(|name| engine.queue(name).declare().unwrap());
        thread::scope(|scope| {
            for queue in &queues {
                let mut consumer =
                    queue.consumer().prefetch(own_limit).shared_prefetch(&window).start().unwrap();
                round.spawn(scope, move |random| publish_all(queue, 0..EACH, random));
                round.spawn(scope, move |random| {
                    let mut acked = 0;
                    while acked < EACH {
                        let mut held = vec![next(&mut consumer, random).unwrap()];
                        held.extend(std::iter::from_fn(|| consumer.try_recv().unwrap()));
                        let count = held.len() as u32;
                        assert!(
                            count <= own_limit && in_window.fetch_add(count, Relaxed) + count <= shared_limit
                        );
                        hesitate(random);
                        in_window.fetch_sub(count, Relaxed);
                        if random.u8(..8) != 0 {
                            acked += held.len();
                            held.into_iter().for_each(Delivery::ack);
                        }
                    }
                });
            }
        });
    });
}
