//! `tx.select`, `tx.commit` and `tx.rollback`.

use leveret::internals::Method;

use crate::client::CHANNEL_CLOSE;
use crate::client::Properties;
use crate::{Broker, one};

#[test]
fn publishes_and_acks_take_effect_at_the_commit() {
    let broker = Broker::new();
    let (mut client, mut other) = (broker.client(), broker.client());
    client.fill("in", "a");
    client.fill("out", "");
    client.call(Method::TxSelect);
    client.get("in");
    client.ack(1, false).publish("", "out", "b").sync();
    assert_eq!((other.drain("out"), broker.counts("in").unacked), ("".into(), 1));
    client.call(Method::TxCommit);
    assert_eq!((other.drain("out"), broker.counts("in").unacked), ("b".into(), 0));
}

#[test]
fn a_rollback_drops_publishes_and_leaves_tags_outstanding_and_a_close_rolls_back() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", "a");
    client.call(Method::TxSelect);
    client.get("jobs");
    client.ack(1, false).publish("", "jobs", "b").call(Method::TxRollback);
    client.call(Method::TxCommit);
    client.ack(1, false).publish("", "jobs", "c").call(CHANNEL_CLOSE);
    assert_eq!(broker.client().drain("jobs"), "a*");
}

#[test]
fn a_commit_that_one_queue_refuses_reaches_none() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("roomy", "");
    client.declare("tight", "", &one("x-max-length", 1).with("x-overflow", "reject-publish"));
    client.call(Method::TxSelect);
    client.publish("", "roomy", "a").publish_all("tight", "b c").send(Method::TxCommit);
    assert_eq!(client.fails(406, "partial tx completion"), (90, 20));
    assert_eq!([client.drain("roomy"), client.drain("tight")], ["", ""]);
}

#[test]
fn a_mandatory_message_comes_back_at_the_commit_if_it_has_no_queue_by_then() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("kept", "");
    client.fill("doomed", "");
    client.call(Method::TxSelect);
    for queue in ["nowhere", "kept", "doomed"] {
        client.send_publish("", queue, true).content(&Properties::default(), queue);
    }
    client.send_delete("doomed", "").ok("queue.delete");

    assert_eq!(client.send(Method::TxCommit).expect("basic.return").body, b"nowhere");
    assert_eq!(client.expect("basic.return").body, b"doomed");
    client.ok("tx.commit");
    assert_eq!(client.drain("kept"), "kept");
}

#[test]
fn transactions_need_a_select_and_exclude_confirms() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.send(Method::TxCommit).fails(406, "channel is not transactional");
    client.confirm_select();
    client.send(Method::TxSelect).fails(406, "cannot switch from confirm to tx mode");
    client.call(Method::TxSelect);
    client.send(Method::ConfirmSelect { no_wait: false }).fails(406, "cannot switch from tx to confirm mode");
}

#[test]
fn a_commit_whose_ack_came_after_the_consumer_timeout_publishes_nothing() {
    let clock = leveret::ManualClock::new();
    let broker = Broker::with_clock(&clock);
    let mut slow = broker.client();
    slow.fill("in", "a");
    slow.fill("out", "");
    slow.call(Method::TxSelect);
    slow.send_consume("in", "slow", "", &one("x-consumer-timeout", 1000)).ok("basic.consume");
    slow.take(1);
    clock.advance(std::time::Duration::from_secs(1));
    slow.expect("basic.cancel");

    slow.ack(1, false).publish("", "out", "result").send(Method::TxCommit);

    assert_eq!(slow.fails(406, "past its consumer timeout"), (90, 20));
    assert_eq!([slow.drain("in"), slow.drain("out")], ["a*", ""]);
}

#[test]
fn a_commit_that_is_refused_uses_up_no_attempt() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.declare("in", "", &one("x-delivery-limit", 0));
    client.declare("full", "", &one("x-max-length", 0).with("x-overflow", "reject-publish"));
    client.publish("", "in", "a").call(Method::TxSelect);
    client.get("in");

    client.ack(1, false).publish("", "full", "result").send(Method::TxCommit).fails(406, "is full");

    assert_eq!(client.drain("in"), "a*");
}

#[test]
fn a_rollback_puts_each_tag_back_in_its_place_whatever_came_between() {
    let (broker, mut random) = (Broker::new(), fastrand::Rng::with_seed(1));
    let jobs = broker.engine.queue("jobs").declare().unwrap();
    let mut client = broker.client();
    client.call(Method::TxSelect);
    let (mut held, mut acked) = (Vec::new(), Vec::new());
    for _ in 0..3000 {
        match random.u8(..40) {
            0..20 => {
                jobs.publish("job").unwrap();
                held.push(client.get("jobs").tag());
            }
            20..37 if !held.is_empty() => {
                acked.push(held.swap_remove(random.usize(..held.len())));
                client.ack(acked[acked.len() - 1], false);
            }
            37 if !held.is_empty() => {
                let last = held[random.usize(..held.len())];
                acked.extend(held.extract_if(.., |tag| *tag <= last));
                client.ack(last, true);
            }
            38 => {
                held.append(&mut acked);
                client.call(Method::TxRollback);
            }
            _ => {
                acked.clear();
                client.call(Method::TxCommit);
                assert_eq!(broker.counts("jobs").unacked, held.len() as u64);
            }
        }
    }
}
