//! What clients hold unacked: it gives way to the disk, counts a shared body once, and goes back in slices.

use std::time::Duration;

use leveret::internals::Method;
use leveret::internals::engine::{Gauge, owner_of};
use leveret::{Engine, ManualClock, Table};
use tempfile::TempDir;

use crate::client::{Client, Properties, eventually};
use crate::{Broker, dying_into, one};

const MEMORY_BYTES: u64 = 2 << 20;
const COUNT: u64 = 200;

fn used(broker: &Broker) -> u64 {
    owner_of(&broker.engine).services.meter.used()
}

fn body(number: u64) -> String {
    format!("{number:020000}")
}

fn nack_all(requeue: bool) -> Method<'static> {
    Method::BasicNack { delivery_tag: 0, multiple: true, requeue }
}

/// A client that holds twice the memory limit from the queue `jobs`, and has cancelled its consumer.
fn holding(arguments: &Table) -> (TempDir, Broker, Client) {
    let folder = tempfile::tempdir().unwrap();
    let broker = Broker::around(Engine::builder().memory_limit(MEMORY_BYTES).open(folder.path()).unwrap());
    let mut client = broker.client();
    client.declare("jobs", "durable", arguments);
    client.declare("dead", "durable", &Table::new());
    (0..COUNT)
        .for_each(|number| _ = client.publish_with("", "jobs", &Properties::persistent(), body(number)));
    client.consume("jobs", "worker");
    (0..COUNT).for_each(|_| _ = client.expect("basic.deliver"));
    client.call(Method::BasicCancel { consumer_tag: b"worker", no_wait: false });
    eventually(|| used(&broker) < MEMORY_BYTES / 2);
    (folder, broker, client)
}

#[track_caller]
fn assert_has_all(broker: &Broker, queue: &str) {
    eventually(|| broker.counts(queue).ready == COUNT);
    let waiting = broker.engine.find_queue(queue).unwrap().peek(0, 1000).unwrap();
    assert!(waiting.iter().zip(0..).all(|(message, number)| message.body() == body(number).as_bytes()));
}

#[test]
fn unacked_messages_that_have_left_their_bodies_to_the_store_come_back_whole() {
    let (_folder, broker, mut client) = holding(&Table::new());

    client.send(nack_all(true)).sync();

    assert_has_all(&broker, "jobs");
    assert_eq!((broker.counts("jobs").ready_bytes, broker.counts("jobs").unacked), (COUNT * 20_000, 0));
}

#[test]
fn they_are_dead_lettered_whole_also_if_their_queue_is_deleted_at_once() {
    let (_folder, broker, mut client) = holding(&dying_into("dead"));

    client.send(nack_all(false)).send_delete("jobs", "").expect("queue.delete-ok");

    assert_has_all(&broker, "dead");
}

#[test]
fn a_transaction_that_rejects_them_commits_with_their_dead_letters() {
    let (_folder, broker, mut client) = holding(&dying_into("dead"));
    client.call(Method::TxSelect);

    client.send(nack_all(false)).call(Method::TxCommit);

    assert_eq!(broker.counts("dead").ready, COUNT);
    assert_has_all(&broker, "dead");
}

#[test]
fn a_recover_requeues_those_that_it_cannot_send_again_as_they_are() {
    let (_folder, _broker, mut client) = holding(&Table::new());
    client.send(nack_all(true)).consume("jobs", "worker");
    (0..COUNT).for_each(|_| _ = client.expect("basic.deliver"));

    client.call(Method::BasicRecover { requeue: false });

    let mut bodies: Vec<String> = (0..COUNT).map(|_| client.take(1).replace('*', "")).collect();
    bodies.sort();
    assert!(bodies.into_iter().eq((0..COUNT).map(body)));
}

#[test]
fn a_body_that_many_clients_hold_counts_once() {
    let broker = Broker::with_memory(MEMORY_BYTES);
    let mut clients = [(); 10].map(|()| broker.client());
    for client in &mut clients {
        let queue = client.declare("", "exclusive", &Table::new());
        client.bind(&queue, "amq.fanout", "");
        client.consume(&queue, "listener");
    }

    broker.client().publish("amq.fanout", "", vec![0; 1 << 20]).sync();

    clients.iter_mut().for_each(|client| _ = client.expect("basic.deliver"));
    eventually(|| (1 << 20..MEMORY_BYTES).contains(&used(&broker)));
    clients.iter_mut().for_each(|client| client.ack(1, false).sync());
    eventually(|| used(&broker) == 0);
}

#[test]
fn no_message_overtakes_those_that_go_back_in_several_slices() {
    for is_lost in [false, true] {
        let broker = Broker::new();
        let jobs = broker.engine.queue("jobs").declare().unwrap();
        jobs.publish_batch((0..15_000_u32).map(u32::to_be_bytes)).unwrap();
        let mut client = broker.client();
        client.qos(14_000, false);
        client.consume("jobs", "worker");
        (0..14_000).for_each(|_| _ = client.expect("basic.deliver"));
        client.call(Method::BasicCancel { consumer_tag: b"worker", no_wait: false });
        let mut other = jobs.consumer().prefetch(1).start().unwrap();
        let first = other.recv().unwrap();

        if is_lost {
            drop(client)
        } else {
            client.send(nack_all(true)).flush()
        }

        eventually(|| jobs.counts().unwrap().ready >= 1000);
        first.ack();
        for expected in (0..14_000_u32).chain(14_001..15_000) {
            let delivery = other.recv().unwrap();
            assert_eq!(delivery.body(), expected.to_be_bytes());
            delivery.ack();
        }
    }
}

#[test]
fn a_timeout_takes_back_whole_what_has_left_its_body_to_the_store() {
    let (folder, clock) = (tempfile::tempdir().unwrap(), ManualClock::new());
    let engine = Engine::builder().clock(&clock).memory_limit(MEMORY_BYTES).open(folder.path()).unwrap();
    let mut ballast = Gauge::new(&owner_of(&engine).services.meter);
    ballast.set(MEMORY_BYTES / 2 + 1);
    let broker = Broker::around(engine);
    let mut client = broker.client();
    client.declare("jobs", "durable", &one("x-consumer-timeout", 1000));
    (0..COUNT)
        .for_each(|number| _ = client.publish_with("", "jobs", &Properties::persistent(), body(number)));
    client.consume("jobs", "worker");
    (0..COUNT).for_each(|_| _ = client.expect("basic.deliver"));
    eventually(|| used(&broker) < MEMORY_BYTES);

    clock.advance(Duration::from_secs(1));

    assert_has_all(&broker, "jobs");
}

#[test]
fn a_large_body_waits_for_those_under_way_unless_they_have_stalled() {
    let clock = ManualClock::new();
    let broker =
        Broker::around(Engine::builder().clock(&clock).memory_limit(MEMORY_BYTES).in_memory().unwrap());
    let (mut stalled, mut other) = (broker.client(), broker.client());
    stalled.fill("jobs", "");
    stalled.open_channel(2);
    stalled.on(1).send_publish("", "jobs", false).announce(1 << 20).on(2).sync();
    other.open_channel(2);

    other.on(1).send_publish("", "jobs", false).announce(1 << 20).on(2).sync();
    // This is out of place, and ends the connection as soon as the header before it is taken.
    other.on(1).send(Method::ChannelFlow { active: true }).on(2).sync();
    clock.advance(Duration::from_secs(1));

    other.on(1).ends(505, "expected content body");
}

#[test]
fn a_close_is_answered_once_all_of_many_queues_have_their_messages_back_or_have_gone() {
    let broker = Broker::around(Engine::in_memory());
    let mut owner = broker.client();
    for number in 0..200 {
        let (shared, own) = (format!("shared{number}"), format!("own{number}"));
        owner.declare(&own, "exclusive", &Table::new());
        owner.fill(&shared, "a");
        owner.consume(&shared, &shared);
        owner.expect("basic.deliver");
    }

    owner.on(0).call(Method::ConnectionClose { reply_code: 200, reply_text: b"", class_id: 0, method_id: 0 });

    assert_eq!(owner_of(&broker.engine).vhosts.get("/").unwrap().counted_queues().len(), 200);
    (0..200).for_each(|number| assert_eq!(broker.counts(&format!("shared{number}")).ready, 1));
}

#[test]
fn the_copies_that_a_timeout_keeps_are_counted_until_the_ack() {
    let held_bytes = |arguments: &Table| {
        let broker = Broker::new();
        let mut client = broker.client();
        client.declare("jobs", "", arguments);
        client.consume("jobs", "worker");
        (0..2000).for_each(|_| _ = client.publish("", "jobs", "job"));
        (0..2000).for_each(|_| _ = client.expect("basic.deliver"));
        client.sync();
        let held_bytes = used(&broker);
        client.ack(0, true).sync();
        eventually(|| used(&broker) < 200_000);
        held_bytes
    };

    assert!(held_bytes(&one("x-consumer-timeout", 1_000_000)) > held_bytes(&Table::new()) + 200_000);
}

/// More than one step acks, and than one chunk of a list holds.
const MANY: u64 = 9000;

/// A client whose two consumers hold `MANY` numbered messages of the queue `jobs`.
fn holding_many(broker: &Broker) -> Client {
    let mut client = broker.client();
    client.declare("jobs", "", &Table::new());
    ["one", "other"].into_iter().for_each(|tag| _ = client.consume("jobs", tag));
    broker.engine.find_queue("jobs").unwrap().publish_batch((0..MANY).map(|at| at.to_string())).unwrap();
    (0..MANY).for_each(|_| _ = client.expect("basic.deliver"));
    client
}

#[test]
fn one_ack_of_very_many_settles_them_before_the_next_method_and_none_that_came_later() {
    let broker = Broker::new();
    let mut client = holding_many(&broker);

    client.ack(0, true).publish("", "jobs", "later");

    assert_eq!(client.take(1), "later");
    assert_eq!(broker.counts("jobs").unacked, 1);
}

#[test]
fn very_many_whose_ack_was_rolled_back_return_in_order_when_their_channel_closes() {
    let broker = Broker::new();
    let mut client = holding_many(&broker);
    client.call(Method::TxSelect);
    client.ack(MANY - 1, true).call(Method::TxRollback);

    drop(client);

    eventually(|| broker.counts("jobs").ready == MANY);
    let waiting = broker.engine.find_queue("jobs").unwrap().peek(0, MANY as usize).unwrap();
    assert!(
        waiting
            .iter()
            .map(|message| message.body().to_vec())
            .eq((0..MANY).map(|at| at.to_string().into_bytes()))
    );
}
