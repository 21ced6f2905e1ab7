//! Publishers are held while memory or the disk is short, and consumers are not.

use std::sync::Arc;
use std::time::Duration;

use leveret::{Message, Table};

use crate::client::{Client, Login, Properties, eventually};
use crate::{Broker, disk};
use leveret::internals::Method;
use leveret::internals::engine::{Manual, Owner, Settings, handle_of, owner_of};
use leveret::internals::store::{FakeDisk, Store};

#[track_caller]
fn expect_blocked(client: &mut Client, reason: &str) {
    assert!(
        client.expect("connection.blocked").method()
            == Method::ConnectionBlocked { reason: reason.as_bytes() }
    );
}

#[test]
fn a_memory_alarm_blocks_a_publisher_until_a_consumer_makes_room() {
    let broker = Broker::with_memory(1 << 20);
    let (mut publisher, mut worker) = (broker.client(), broker.client());
    publisher.fill("jobs", "");
    publisher.publish("", "jobs", vec![0; 2 << 20]).sync();
    publisher.confirm_select();

    expect_blocked(publisher.publish("", "jobs", "held"), "low on memory");
    assert_eq!(broker.counts("jobs").ready, 1);
    worker.get("jobs");
    worker.ack(1, false).flush();

    publisher.expect("connection.unblocked");
    assert_eq!(publisher.verdicts(0, 1), [true]);
    assert_eq!(worker.drain("jobs"), "held");
}

#[test]
fn a_blocked_connection_can_free_itself_on_another_channel() {
    let broker = Broker::with_memory(1 << 20);
    let mut client = broker.client();
    client.fill("jobs", "");
    client.publish("", "jobs", vec![0; 2 << 20]).sync();
    client.open_channel(2);
    expect_blocked(client.on(1).publish("", "jobs", "held"), "low on memory");

    client.on(2).send(Method::QueuePurge { queue: b"jobs", no_wait: true }).expect("connection.unblocked");

    assert_eq!(client.on(1).drain("jobs"), "held");
}

#[test]
fn a_blocked_connection_that_dies_gives_back_what_it_held() {
    let broker = Broker::with_memory(1 << 20);
    let mut client = broker.client();
    client.fill("jobs", "a");
    client.get("jobs");
    client.publish("", "jobs", vec![0; 2 << 20]).sync();
    expect_blocked(client.publish("", "jobs", [0; 1000]), "low on memory");
    drop(client);
    eventually(|| broker.counts("jobs").unacked == 0);
}

#[test]
fn a_disk_alarm_blocks_a_publisher_until_there_is_room() {
    let disk = disk();
    let broker = Broker::on(&disk);
    let mut client = broker.client();
    client.declare("jobs", "durable", &Table::new());
    disk.leave_free(Some(1 << 20));
    client.declare("noticed", "durable", &Table::new());
    eventually(|| owner_of(&broker.engine).alarm().is_some());
    client.confirm_select();

    expect_blocked(client.publish_with("", "jobs", &Properties::persistent(), "held"), "low on disk");
    disk.leave_free(None);

    client.expect("connection.unblocked");
    assert_eq!(client.verdicts(0, 1), [true]);
}

#[test]
fn a_blocked_publisher_is_not_dropped_for_its_silence() {
    let broker = Broker::with_memory(1 << 20);
    let mut client = broker.client_as(&Login { heartbeat: 1, ..Login::default() });
    client.fill("jobs", "");
    client.publish("", "jobs", vec![0; 2 << 20]).sync();
    expect_blocked(client.publish("", "jobs", "held"), "low on memory");

    // Twice as many beats as a silent client gets.
    assert_eq!(std::iter::from_fn(|| client.frame()).take(7).count(), 7);
}

#[test]
fn a_store_that_has_stopped_holds_publishers_before_it_fills_the_memory() {
    let disk = disk();
    let broker = Broker::on(&disk);
    let mut client = broker.client();
    client.declare("jobs", "durable", &Table::new());
    client.confirm_select();
    disk.fail_next_sync(std::io::ErrorKind::InvalidData);

    let mut answers =
        (0..20).map(|_| client.publish_with("", "jobs", &Properties::persistent(), vec![0; 1 << 20]).next());

    let held = answers.find(|answer| answer.method().name() != "basic.nack").expect("it was never held");
    assert!(held.method() == Method::ConnectionBlocked { reason: b"unable to write to its disk" });
}

/// A broker past its memory limit, with the queues `in` and `out`, and a client that has fetched `count`
/// messages of 1,000 bytes from `in`.
fn holding_at_the_limit(count: usize) -> (Broker, Client) {
    let broker = Broker::with_memory(1 << 20);
    let mut client = broker.client();
    ["in", "out", "ballast"].into_iter().for_each(|queue| client.fill(queue, ""));
    (0..count).for_each(|_| _ = client.publish("", "in", [0; 1000]).get("in"));
    client.publish("", "ballast", vec![0; 2 << 20]).sync();
    (broker, client)
}

#[test]
fn at_the_memory_limit_a_transaction_that_frees_more_than_it_adds_commits() {
    let (_broker, mut client) = holding_at_the_limit(2);
    client.call(Method::TxSelect);

    client.ack(1, false).publish("", "out", "a").call(Method::TxCommit);
    client.publish("", "out", [0; 1000]).call(Method::TxRollback);
    client.publish("", "out", "b").publish("", "out", "c").ack(2, false).call(Method::TxCommit);

    assert_eq!(client.drain("out"), "a b c");
    expect_blocked(client.publish("", "out", "holds nothing"), "low on memory");
}

#[test]
fn at_the_memory_limit_a_client_forwards_what_it_holds_and_no_more() {
    let (broker, mut client) = holding_at_the_limit(3);
    client.bind("out", "amq.direct", "onward");

    for tag in 1..=2 {
        client.publish("amq.direct", "onward", [0; 1000]).ack(tag, false).sync();
    }
    client.publish("", "out", [0; 600]).sync();
    expect_blocked(client.publish("", "out", [0; 600]), "low on memory");
    assert_eq!(broker.counts("out").ready, 3);

    broker.engine.find_queue("ballast").unwrap().purge().unwrap();
    client.expect("connection.unblocked");
    client.sync();
    assert_eq!(broker.counts("out").ready, 4);
}

#[test]
fn at_the_memory_limit_handing_a_delivery_back_frees_nothing() {
    let (_broker, mut client) = holding_at_the_limit(1);

    client.publish("", "out", [0; 1000]).reject(1, true).get("in");

    expect_blocked(client.publish("", "out", [0; 1000]), "low on memory");
}

/// Clients that each have a transaction open, with one small message for the queue `jobs`.
fn transacting<const N: usize>(broker: &Broker) -> [Client; N] {
    [(); N].map(|()| {
        let mut client = broker.client();
        client.fill("jobs", "");
        client.call(Method::TxSelect);
        client.publish("", "jobs", "begun").sync();
        client
    })
}

#[test]
fn open_transactions_that_fill_the_memory_together_are_refused_until_the_others_fit() {
    let broker = Broker::with_memory(1 << 20);
    let mut clients: [Client; 4] = transacting(&broker);
    clients[..2].iter_mut().for_each(|client| client.publish("", "jobs", vec![0; 400 << 10]).sync());
    broker.client().publish("", "jobs", vec![0; 300 << 10]).sync();

    clients[0].publish("", "jobs", "more").fails(406, "all open transactions together take more than");

    clients[1..].iter_mut().for_each(|client| _ = client.publish("", "jobs", "more").call(Method::TxCommit));
    assert_eq!(broker.counts("jobs").ready, 8);
}

#[test]
fn transactions_that_began_before_an_alarm_go_on_only_until_it_is_passed_by_a_quarter() {
    let broker = Broker::with_memory(1 << 20);
    let [mut first, mut second] = transacting(&broker);
    broker.client().publish("", "jobs", vec![0; 1100 << 10]).sync();

    first.publish("", "jobs", vec![0; 400 << 10]).sync();
    first.publish("", "jobs", "more").call(Method::TxCommit);
    expect_blocked(second.publish("", "jobs", "more"), "low on memory");

    broker.engine.find_queue("jobs").unwrap().purge().unwrap();
    second.expect("connection.unblocked");
    second.call(Method::TxCommit);
    assert_eq!(second.drain("jobs"), "begun more");
}

#[test]
fn dead_letters_and_due_messages_wait_for_a_full_disk_and_do_not_pile_up_in_memory() {
    const COUNT: u64 = 32;
    const SECOND: Duration = Duration::from_secs(1);
    let (disk, clock) = (FakeDisk::new(1, 160 << 20), Arc::new(Manual::default()));
    // Under a higher limit, so few messages would not be paged.
    let memory_limit = Some(256 << 20);
    let settings = Settings { clock: Some(Arc::clone(&clock)), memory_limit, ..Settings::default() };
    let open = |options| Store::open_on(Arc::new(disk.clone()), options).map(Some);
    let engine = handle_of(Owner::start(settings, open).unwrap());
    let store = owner_of(&engine).services.store.as_ref().unwrap();
    let [dead, later] = ["dead", "later"].map(|name| engine.queue(name).declare().unwrap());
    let source = engine.queue("source").argument("x-dead-letter-exchange", "");
    let source = source.argument("x-dead-letter-routing-key", "dead").declare().unwrap();
    for _ in 0..COUNT {
        let large = || Message::builder(vec![0; 1 << 20]);
        source.publish_confirmed(large().expiration(SECOND).build().unwrap()).wait().unwrap();
        later.publish_confirmed(large().delay(2 * SECOND).build().unwrap()).wait().unwrap();
    }
    disk.leave_free(Some(0));

    clock.advance(SECOND);
    eventually(|| store.backlog_bytes() > 16 << 20 && source.counts().unwrap().delayed > 0);
    clock.advance(SECOND);

    assert!(dead.counts().unwrap().ready < COUNT);
    assert_eq!(later.counts().unwrap().delayed, COUNT);
    disk.leave_free(None);
    eventually(|| {
        clock.advance(SECOND);
        [&dead, &later].iter().all(|queue| queue.counts().unwrap().ready == COUNT)
    });
}
