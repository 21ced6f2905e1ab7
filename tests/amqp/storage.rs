//! What clients find after a restart, on a simulated disk.

use std::time::Duration;

use leveret::internals::engine::owner_of;
use leveret::internals::store::{Disk, FakeDisk, Op, Read};
use leveret::{Engine, ManualClock, Table};

use crate::client::{CHANNEL_CLOSE, Client, Properties, eventually};
use crate::{Broker, disk, dying_into, one};

pub fn cut_power(broker: Broker, disk: &FakeDisk) -> Broker {
    disk.go_down_after(0);
    drop(broker);
    disk.cut_power();
    Broker::on(disk)
}

/// Publishes each word as a persistent message, on a new channel, and waits for the confirms.
fn store(client: &mut Client, queue: &str, bodies: &str) {
    client.open_channel(9);
    client.confirm_select();
    let count = bodies
        .split(' ')
        .map(|body| _ = client.publish_with("", queue, &Properties::persistent(), body))
        .count();
    assert_eq!(client.verdicts(0, count), vec![true; count]);
    client.call(CHANNEL_CLOSE);
    client.on(1);
}

#[test]
fn a_restart_keeps_durable_topology_and_unsettled_persistent_messages() {
    let disk = disk();
    let broker = Broker::on(&disk);
    let mut client = broker.client();
    client.fill("transient", "");
    client.declare("jobs", "durable", &Table::new());
    client.exchange("events", "fanout");
    client.bind("jobs", "events", "");
    store(&mut client, "jobs", "acked held waiting");
    client.get("jobs");
    client.get("jobs");
    client.ack(1, false).publish("", "jobs", "transient").sync();
    drop((client, broker));

    let broker = Broker::on(&disk);
    let mut client = broker.client();
    assert_eq!(client.publish("events", "", "new").drain("jobs"), "held* waiting new");
    client.send_get("transient").fails(404, "no queue");
}

#[test]
fn like_messages_that_went_out_without_acks_are_gone_after_a_restart() {
    let disk = disk();
    let broker = Broker::on(&disk);
    let mut client = broker.client();
    client.declare("jobs", "durable", &Table::new());
    store(&mut client, "jobs", "a b c d");
    client.send_consume("jobs", "", "no-ack", &Table::new()).ok("basic.consume");
    assert_eq!(client.take(4), "a b c d");
    drop((client, broker));

    assert_eq!(Broker::on(&disk).client().drain("jobs"), "");
}

#[test]
fn a_consumer_that_deletes_its_own_queue_gets_the_answer_before_the_cancel() {
    let broker = Broker::on(&disk());
    let mut client = broker.client();
    for _ in 0..20 {
        client.declare("jobs", "durable", &Table::new());
        client.consume("jobs", "worker");
        client.send_delete("jobs", "").ok("queue.delete");
        assert_eq!(client.expect("basic.cancel").consumer(), "worker");
    }
}

#[test]
fn acks_that_outlive_their_messages_in_a_crash_do_not_touch_later_ones() {
    let disk = disk();
    let mut broker = Broker::on(&disk);
    broker.client().declare("jobs", "durable", &Table::new());
    broker.client().declare("marks", "durable", &Table::new());
    for _ in 0..3 {
        // Transient messages are never on disk, and a later confirm shows that all before it is.
        let mut client = broker.client();
        store(&mut client, "jobs", "a b");
        assert_eq!(client.publish_all("jobs", "c d").drain("jobs"), "a b c d");
        store(&mut client, "marks", "mark");
        drop(client);
        broker = cut_power(broker, &disk);
    }

    store(&mut broker.client(), "jobs", "0 1 2 3 4");
    let broker = cut_power(broker, &disk);

    assert_eq!(broker.client().drain("jobs"), "0* 1* 2* 3* 4*");
}

#[test]
fn a_fetched_message_outlasts_the_collection_of_its_segment() {
    let disk = disk();
    let broker = Broker::on(&disk);
    let (mut holder, mut client) = (broker.client(), broker.client());
    holder.declare("held", "durable", &Table::new());
    client.declare("churn", "durable", &Table::new());
    store(&mut holder, "held", "precious");
    holder.get("held");
    let first = disk.list().unwrap().into_iter().find(|name| name.ends_with(".log")).unwrap();

    let filler = "x".repeat(100_000);
    for _ in 0..30 {
        store(&mut client, "churn", &filler);
        let tag = client.get("churn").tag();
        client.ack(tag, false).sync();
    }
    eventually(|| !disk.list().unwrap().contains(&first));

    assert_eq!(holder.reject(1, true).get("held").word(), "precious*");
    drop((holder, client));
    assert_eq!(cut_power(broker, &disk).client().drain("held"), "precious*");
}

#[test]
fn messages_that_expired_during_a_stop_reach_queues_that_load_before_and_after_theirs() {
    let (folder, clock) = (tempfile::tempdir().unwrap(), ManualClock::new());
    let start = || Broker::around(Engine::builder().clock(&clock).open(folder.path()).unwrap());
    let broker = start();
    let mut client = broker.client();
    client.declare("a", "durable", &Table::new());
    for (queue, dead) in [("b", "a"), ("c", "d")] {
        client.declare(queue, "durable", &dying_into(dead).with("x-message-ttl", 1000));
        store(&mut client, queue, "0 1");
    }
    client.declare("d", "durable", &Table::new());
    drop((client, broker));

    clock.advance(Duration::from_secs(2));
    let broker = start();

    for dead in ["a", "d"] {
        let mut client = broker.client();
        client.consume(dead, "");
        assert_eq!(client.take(2), "0 1");
    }
}

#[test]
fn a_clean_stop_is_no_return_and_spares_a_durable_auto_delete_queue() {
    let disk = disk();
    let broker = Broker::on(&disk);
    let mut client = broker.client();
    let queues = [
        ("auto", "durable auto-delete", Table::new()),
        ("limited", "durable", one("x-delivery-limit", 0)),
        ("retried", "durable", one("x-delayed-retry-min", 600_000)),
    ];
    for (queue, flags, arguments) in &queues {
        client.declare(queue, flags, arguments);
        store(&mut client, queue, "held");
        client.consume(queue, queue);
        client.take(1);
    }
    let stopping = std::thread::spawn(|| drop(broker));
    client.ends(320, "shutdown");
    drop(client);
    stopping.join().unwrap();

    let broker = Broker::on(&disk);
    assert_eq!(queues.map(|(queue, ..)| broker.client().drain(queue)), ["held*"; 3]);
}

#[test]
fn a_scope_of_a_later_version_outlives_a_start_of_this_one() {
    let disk = disk();
    let (scope, key) = (900, b"z".to_vec());
    let broker = Broker::on(&disk);
    owner_of(&broker.engine).services.record(vec![
        Op::Create { scope, durable: true },
        Op::Put { scope, key, value: Vec::new() },
        Op::Enqueue { scope, seq: 0, meta: 0, message: "later".into(), durable: true, group: None },
    ]);
    drop(broker);
    drop(Broker::on(&disk));

    let broker = Broker::on(&disk);
    let (sender, page) = std::sync::mpsc::channel();
    let reply = Box::new(move |page| sender.send(page).unwrap());
    let store = owner_of(&broker.engine).services.store.as_ref().unwrap();
    store.read(Read { scope, first: 0, last: 0, max_bytes: 1, reply });
    assert_eq!(page.recv().unwrap().unwrap().entries.len(), 1);
    assert!(broker.engine.queues().is_empty());
}

#[test]
fn a_long_backlog_has_its_keys_and_delays_again_after_a_start() {
    const COUNT: u64 = 17_000;
    let folder = tempfile::tempdir().unwrap();
    let open =
        || leveret::Engine::open(folder.path()).unwrap().queue("jobs").deduplicate(true).declare().unwrap();
    let job = |key: u64| leveret::Message::builder(key.to_string()).deduplication_key(key.to_string());
    let later = |key: u64| job(key).delay(std::time::Duration::from_secs(3600));
    let jobs = (0..COUNT).map(|key| if key % 2 == 0 { job(key) } else { later(key) }.build().unwrap());
    open().publish_batch(jobs).unwrap();

    let queue = open();
    let first = queue.get().unwrap().unwrap();
    assert_eq!(first.body(), b"0");
    first.ack();
    queue.publish_batch([0, COUNT - 2, COUNT - 1].map(|key| job(key).build().unwrap())).unwrap();

    let counts = queue.counts().unwrap();
    assert_eq!((counts.ready, counts.delayed), (COUNT / 2, COUNT / 2));
}
