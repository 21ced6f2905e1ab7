//! `move`, between real brokers.

use std::time::{Duration, Instant};

use serde_json::{Value as Json, json};

use crate::process::{Broker, Running, numbers, serve};

fn between(old: &Broker, new: &Broker, line: &str) -> String {
    format!("move {line} --from {} --to {}", old.url("amqp"), new.url("amqp"))
}

fn bind(broker: &Broker, queue: &str, key: &str) {
    let binding = json!({
        "vhost": "/", "source": "amq.direct", "destination": queue, "destination_type": "queue", "routing_key": key,
    });
    broker.import(json!({ "bindings": [binding] }));
}

/// Logs in from now on as a user who may read and write, but declare nothing.
fn lose_right_to_declare(broker: &mut Broker) {
    broker.import(json!({
        "users": [{ "name": "ann", "password": "hunter2", "tags": ["management"] }],
        "permissions": [{ "user": "ann", "vhost": "/", "configure": "", "write": ".*", "read": ".*" }],
    }));
    broker.login = "ann:hunter2";
}

fn counts<const N: usize>(summary: &Json, names: [&str; N]) -> [u64; N] {
    names.map(|name| summary[name].as_u64().unwrap())
}

#[test]
fn move_carries_a_queue_to_another_broker_in_order() {
    let (old, new) = (Broker::new(), Broker::new());
    old.feed("publish jobs --declare", numbers(0..2000)).ok();
    let summary = old.run(&between(&old, &new, "jobs --declare --json")).json();
    assert_eq!(counts(&summary, ["moved", "left"]), [2000, 0]);
    // Celery retries a task through the exchange that it came from.
    assert_eq!(new.ready("jobs")[0]["exchange"], "");
    assert!(new.run("consume jobs -n 2000").ok() == numbers(0..2000));
}

#[test]
fn move_refuses_to_drain_a_stream_and_can_fill_one() {
    let broker = Broker::new();
    broker.declare("log", json!({ "x-queue-type": "stream" }));
    broker.feed("publish jobs --declare", numbers(0..5)).ok();
    broker.run(&between(&broker, &broker, "jobs --into log")).ok();

    broker
        .run(&between(&broker, &broker, "log --into jobs"))
        .fails(1, "'log' is a stream, which cannot be drained");

    assert!(broker.ready("jobs").is_empty());
    assert_eq!(broker.run("consume log --offset first -n 5").ok(), numbers(0..5));
}

#[test]
fn a_moved_message_is_dead_lettered_by_its_own_routing_key() {
    let (old, new) = (Broker::new(), Broker::new());
    old.declare("countdown", json!({}));
    bind(&old, "countdown", "task");
    old.feed("publish task --exchange amq.direct", numbers(0..20)).ok();
    new.declare("countdown", json!({ "x-message-ttl": 1, "x-dead-letter-exchange": "amq.direct" }));
    new.declare("jobs", json!({}));
    bind(&new, "jobs", "task");

    old.run(&between(&old, &new, "countdown")).ok();

    assert_eq!(new.run("consume jobs -n 20 --idle 20s").ok(), numbers(0..20));
    let export = new.run("definitions export").json();
    assert_eq!((&export["exchanges"], export["bindings"].as_array().unwrap().len()), (&json!([]), 1));
}

#[test]
fn a_user_who_cannot_keep_a_routing_key_has_to_ask_for_it_to_be_dropped() {
    let mut broker = Broker::new();
    broker.feed("publish old --declare", "one\n").ok();
    broker.declare("new", json!({}));
    lose_right_to_declare(&mut broker);
    broker.run("move old --into new").fails(1, "add --drop-routing-key");
    assert_eq!(broker.bodies("old"), "one\n");
    broker.run("move old --into new --drop-routing-key").ok();
    assert_eq!(broker.ready("new")[0]["routing_key"], "new");
}

#[test]
fn a_queue_is_not_moved_into_itself_however_the_host_is_spelt() {
    let mut broker = Broker::new();
    broker.declare("jobs", json!({ "x-message-deduplication": true }));
    broker.run("publish jobs one -H x-deduplication-header=a").ok();
    for _ in 0..2 {
        let to = broker.url("amqp").replace("127.0.0.1", "localhost");
        broker.run(&format!("move jobs --from {} --to {to}", broker.url("amqp"))).fails(1, "the same queue");
        assert_eq!(broker.bodies("jobs"), "one\n");
        if broker.login.starts_with("guest") {
            lose_right_to_declare(&mut broker);
        }
    }
}

#[test]
fn a_queue_that_is_ordered_by_key_is_moved_with_each_key_in_order() {
    let broker = Broker::new();
    broker.declare("old", json!({ "x-group-header": "key" }));
    for (key, range) in [("a", 0..700), ("b", 700..720), ("c", 720..721)] {
        broker.feed(&format!("publish old -H key={key}"), numbers(range)).ok();
    }
    let moved = |line: &str| counts(&broker.run(line).json(), ["moved", "left"]);
    assert_eq!(moved("move old --into new --declare --json --count 30"), [30, 691]);
    assert_eq!(moved("move old --into new --json"), [691, 0]);
    let mut arrived: Vec<u32> = broker.bodies("new").lines().map(|line| line.parse().unwrap()).collect();
    arrived.sort_by_key(|number| (*number >= 700, *number >= 720));
    assert_eq!(arrived, Vec::from_iter(0..721));
}

#[test]
fn a_refusal_uses_up_no_attempt_and_starts_no_retry_at_the_source() {
    let broker = Broker::new();
    broker.declare("old", json!({ "x-delivery-limit": 1, "x-delayed-retry-min": 3_600_000 }));
    broker.declare("new", json!({ "x-max-length": 2, "x-overflow": "reject-publish" }));
    broker.feed("publish old", numbers(0..10)).ok();
    for _ in 0..3 {
        broker.run(&between(&broker, &broker, "old --into new")).fails(1, "make room");
    }
    assert_eq!((broker.bodies("new"), broker.bodies("old")), (numbers(0..2), numbers(2..10)));
}

#[test]
fn a_duplicate_stays_at_the_source_unless_it_may_be_dropped() {
    let broker = Broker::new();
    broker.declare("new", json!({ "x-message-deduplication": true }));
    broker.feed("publish old --declare -H x-deduplication-header=a", "one\ntwo\n").ok();
    broker.run(&between(&broker, &broker, "old --into new")).fails(1, "add --drop-duplicates");
    assert_eq!([broker.bodies("new"), broker.bodies("old")], ["one\n", "two\n"]);

    let said = broker.run("move old --into new --drop-duplicates").ok();
    assert!(said.contains("may have been dropped as duplicates"), "{said}");
    assert_eq!([broker.bodies("new"), broker.bodies("old")], ["one\n", ""]);
}

#[test]
fn messages_that_wait_for_a_retry_count_as_left() {
    let broker = Broker::new();
    broker.declare("old", json!({ "x-delayed-retry-min": 3_600_000 }));
    broker.feed("publish old", numbers(0..3)).ok();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let connection = lapin::Connection::connect(&broker.url("amqp"), Default::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        channel.basic_get("old".into(), Default::default()).await.unwrap().unwrap();
        channel.close(200, "".into()).await.unwrap();
    });
    let summary = broker.run(&between(&broker, &broker, "old --into new --declare --json")).json();
    assert_eq!(counts(&summary, ["moved", "left"]), [2, 1]);
    let said = broker.run("move old --into new").ok();
    assert!(said.contains("1 left; 1 of those must first wait out a delay or a retry"), "{said}");
}

#[test]
fn an_auto_delete_source_that_goes_with_messages_in_it_is_a_failure() {
    let broker = Broker::new();
    let fill = || {
        broker.import(
            json!({ "queues": [{ "vhost": "/", "name": "old", "durable": true, "auto_delete": true }] }),
        );
        broker.feed("publish old", numbers(0..5)).ok();
    };
    fill();
    broker.run(&between(&broker, &broker, "old --into new --declare")).ok();
    fill();
    broker.run("move old --into new --count 2").fails(1, "auto-delete, with up to 3 messages");
}

#[test]
fn a_move_that_is_killed_leaves_no_exchange_behind() {
    let (old, new) = (Broker::new(), Broker::start(&mut serve("--in-memory --memory-limit 1MiB")));
    old.feed("publish jobs --declare", numbers(0..10)).ok();
    // The alarm keeps the move from finishing.
    new.feed("publish jobs --declare --whole", vec![0; 2 << 20]).ok();
    let await_bindings_and_exchanges = |count: usize| {
        let deadline = Instant::now() + Duration::from_secs(60);
        let counts =
            |export: Json| ["bindings", "exchanges"].map(|list| export[list].as_array().unwrap().len());
        while counts(new.run("definitions export").json()) != [count; 2] {
            assert!(Instant::now() < deadline, "there were never {count}");
        }
    };

    let moving = Running(old.command(&between(&old, &new, "jobs")).spawn().unwrap());
    await_bindings_and_exchanges(1);
    drop(moving);

    await_bindings_and_exchanges(0);
}
