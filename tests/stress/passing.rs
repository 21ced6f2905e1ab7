//! Messages that pass between queues, while queues come and go.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use leveret::{ErrorKind, ExchangeKind};

use crate::harness::{Account, hesitate, message, next, number, publish_all, rounds, scaled};

const COUNT: usize = scaled(1000);

#[test]
fn a_message_passes_once_through_expiry_rejection_and_a_transaction() {
    rounds(|round| {
        let (engine, _folder) = round.engine();
        let ttl = Duration::from_millis(1);
        let expiring =
            engine.queue("expiring").message_ttl(ttl).dead_letter_queue("rejecting").declare().unwrap();
        let rejecting = engine.queue("rejecting").dead_letter_queue("moving").declare().unwrap();
        let [moving, done] = ["moving", "done"].map(|name| engine.queue(name).declare().unwrap());
        let (account, (finish, finished)) = (Arc::new(Account::new(COUNT)), mpsc::channel());
        let counter = Arc::clone(&account);
        let callback = done.consumer().spawn(move |delivery| {
            counter.receive(&delivery);
            if counter.ack(delivery) {
                finish.send(()).unwrap();
            }
        });
        thread::scope(|scope| {
            for numbers in [0..COUNT / 2, COUNT / 2..COUNT] {
                let (mut rejecter, mut mover) =
                    (rejecting.consumer().start().unwrap(), moving.consumer().start().unwrap());
                let (engine, expiring, done) = (&engine, &expiring, &done);
                round.spawn(scope, move |random| publish_all(expiring, numbers, random));
                round.spawn(scope, move |random| {
                    std::iter::from_fn(|| next(&mut rejecter, random)).for_each(|delivery| delivery.reject());
                });
                round.spawn(scope, move |random| {
                    while let Some(first) = next(&mut mover, random) {
                        let mut transaction = engine.transaction();
                        for delivery in
                            [first].into_iter().chain(std::iter::from_fn(|| mover.try_recv().ok()?))
                        {
                            transaction.publish(done, message(number(&delivery))).unwrap();
                            transaction.ack(delivery).unwrap();
                        }
                        if random.u8(..8) != 0 {
                            transaction.commit().unwrap();
                        }
                    }
                });
            }
            let queues = [&expiring, &rejecting, &moving];
            round.spawn(scope, move |_| {
                finished.recv().unwrap();
                queues.iter().for_each(|queue| assert_eq!(queue.delete().unwrap(), 0));
            });
        });
        assert_eq!(done.counts().map(|counts| counts.ready + counts.unacked).unwrap(), 0);
        callback.unwrap().stop().unwrap();
        account.assert_all_acked();
    });
}

#[test]
fn a_bound_queue_misses_nothing_while_its_neighbours_come_and_go() {
    rounds(|round| {
        let (engine, _folder) = round.engine();
        let news = engine.exchange("news", ExchangeKind::Fanout).declare().unwrap();
        let steady = engine.queue("steady").declare().unwrap();
        news.bind(&steady, "").unwrap();
        let mut consumer = steady.consumer().start().unwrap();
        thread::scope(|scope| {
            round.spawn(scope, |random| {
                for number in 0..COUNT {
                    assert!(news.publish("", message(number)).unwrap() >= 1);
                    hesitate(random);
                }
            });
            round.spawn(scope, |random| {
                for expected in 0..COUNT {
                    let delivery = next(&mut consumer, random).unwrap();
                    assert_eq!(number(&delivery), expected);
                    delivery.ack();
                }
            });
            // Both use one name, so each may find the other's queue, or lose its own to the other.
            for _ in 0..2 {
                round.spawn(scope, |random| {
                    for _ in 0..scaled(100) {
                        let passing =
                            engine.queue("passing").durable(false).auto_delete(true).declare().unwrap();
                        let visit =
                            news.bind(&passing, "").and_then(|()| passing.consumer().start()?.try_recv());
                        let visit = if random.bool() { passing.delete().and(visit) } else { visit };
                        let gone = [ErrorKind::Deleted, ErrorKind::NotFound];
                        assert!(
                            visit.as_ref().err().is_none_or(|error| gone.contains(&error.kind())),
                            "{visit:?}"
                        );
                    }
                });
            }
        });
        assert_eq!(news.publish("", "last").unwrap(), engine.queues().len());
    });
}
