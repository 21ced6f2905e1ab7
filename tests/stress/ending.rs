//! An engine that closes under load.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::thread;

use leveret::{Engine, ErrorKind};

use crate::harness::{any_wait, message, number, receive, rounds, scaled};

const PUBLISHERS: usize = 3;
const EACH: usize = scaled(5000);

#[test]
fn a_close_strands_nobody_and_keeps_all_that_was_confirmed() {
    rounds(|round| {
        let (engine, folder) = round.engine();
        let [jobs, idle] = &["jobs", "idle"].map(|name| engine.queue(name).declare().unwrap());
        let (confirmed, acked) = (&Mutex::new(BTreeSet::new()), &mut BTreeSet::new());
        let mut sleeper = idle.consumer().start().unwrap();
        thread::scope(|scope| {
            for publisher in 0..PUBLISHERS {
                round.spawn(scope, move |random| {
                    let mut receipts = Vec::new();
                    for number in publisher * EACH..(publisher + 1) * EACH {
                        if random.bool() {
                            receipts.push((number, jobs.publish_confirmed(message(number))));
                        } else if let Err(error) = jobs.publish(message(number)) {
                            assert_eq!(error.kind(), ErrorKind::Closed);
                            break;
                        }
                    }
                    for (number, receipt) in receipts {
                        match receipt.wait() {
                            Ok(()) => drop(confirmed.lock().unwrap().insert(number)),
                            Err(error) => assert_eq!(error.kind(), ErrorKind::Closed),
                        }
                    }
                });
            }
            round.spawn(scope, |random| {
                assert_eq!(receive(&mut sleeper, random).unwrap_err().kind(), ErrorKind::Closed);
            });
            round.spawn(scope, |random| {
                let mut consumer = jobs.consumer().wait(any_wait(random)).start().unwrap();
                for _ in 0..random.usize(1..EACH / 5) {
                    let delivery = receive(&mut consumer, random).unwrap();
                    acked.insert(number(&delivery));
                    delivery.ack();
                }
                engine.close().unwrap();
            });
        });

        let Some(folder) = folder else { return };
        let jobs = Engine::open(&folder).unwrap().find_queue("jobs").unwrap();
        let ready = jobs.counts().unwrap().ready;
        let mut consumer = jobs.consumer().auto_ack(true).start().unwrap();
        let kept: BTreeSet<usize> = (0..ready).map(|_| number(&consumer.recv().unwrap())).collect();
        assert_eq!(kept.intersection(acked).next(), None, "an acked message is back");
        let lost =
            confirmed.lock().unwrap().difference(&kept).find(|number| !acked.contains(number)).copied();
        assert_eq!(lost, None, "a confirmed message is lost");
    });
}
