//! Policies, on queues that are in use already.

use std::time::Duration;

use leveret::{Engine, ExchangeKind, ManualClock, Message, Overflow};
use serde_json::{Value as Json, json};

use crate::{Broker, PATIENCE, eventually};

fn set(broker: &Broker, name: &str, priority: i64, definition: Json) {
    let policy = json!({ "pattern": "^jobs$", "priority": priority, "definition": definition });
    broker.admin.put(&format!("/api/policies/%2F/{name}"), policy).ok();
}

fn clocked() -> (Broker, ManualClock) {
    let clock = ManualClock::new();
    (Broker::of(Engine::builder().clock(&clock).in_memory().unwrap()), clock)
}

#[test]
fn a_length_limit_trims_a_live_queue_and_ends_with_its_policy() {
    let broker = Broker::new();
    let (jobs, _, _) = (broker.filled("jobs", 4), broker.filled("dead", 0), broker.filled("other", 4));

    set(
        &broker,
        "cap",
        0,
        json!({ "max-length": 2, "dead-letter-exchange": "", "dead-letter-routing-key": "dead" }),
    );
    assert_eq!(broker.waiting_bodies("jobs"), json!(["2", "3"]));
    eventually(|| broker.waiting_bodies("dead") == json!(["0", "1"]));
    assert_eq!(broker.queue("other")["messages"], 4);

    broker.admin.delete("/api/policies/%2F/cap").ok();
    jobs.publish("4").unwrap();
    assert_eq!(broker.waiting_bodies("jobs"), json!(["2", "3", "4"]));
}

#[test]
fn only_the_highest_policy_applies_and_the_lower_limit_holds() {
    let broker = Broker::new();
    let jobs = broker.engine.queue("jobs").max_length(3).overflow(Overflow::DropHead).declare().unwrap();
    set(&broker, "low", 1, json!({ "max-length": 1 }));
    set(&broker, "high", 2, json!({ "max-length": 5 }));
    jobs.publish_batch(["a"; 9]).unwrap();
    assert_eq!(broker.queue("jobs?columns=policy,messages"), json!({ "policy": "high", "messages": 3 }));

    broker.admin.delete("/api/policies/%2F/high").ok();
    assert_eq!(broker.queue("jobs?columns=policy,messages"), json!({ "policy": "low", "messages": 1 }));
}

#[test]
fn a_policy_turns_on_order_by_key_for_messages_that_wait() {
    let broker = Broker::new();
    let jobs = broker.filled("jobs", 0);
    let keyed = |body: &str| Message::builder(body).header("key", &body[..1]).build().unwrap();
    jobs.publish_batch(["a1", "a2", "b1"].map(keyed)).unwrap();

    set(&broker, "ordered", 0, json!({ "group-header": "key" }));

    let held = [jobs.get().unwrap().unwrap(), jobs.get().unwrap().unwrap()];
    assert_eq!([held[0].body(), held[1].body()], [b"a1", b"b1"]);
}

#[test]
fn a_policy_turns_on_deduplication() {
    let broker = Broker::new();
    let jobs = broker.filled("jobs", 0);
    set(&broker, "once", 0, json!({ "message-deduplication": true }));
    for body in ["first", "second"] {
        jobs.publish(Message::builder(body).deduplication_key("same").build().unwrap()).unwrap();
    }
    assert_eq!(broker.waiting_bodies("jobs"), json!(["first"]));
}

#[test]
fn a_policy_delays_the_retry_of_a_message_that_is_out_already() {
    let (broker, clock) = clocked();
    let jobs = broker.filled("jobs", 1);
    let delivery = jobs.get().unwrap().unwrap();
    set(&broker, "patient", 0, json!({ "delayed-retry-min": 1000 }));

    drop(delivery);
    assert_eq!(broker.queue("jobs")["messages_delayed"], 1);
    clock.advance(Duration::from_secs(2));
    eventually(|| broker.queue("jobs")["messages_ready"] == 1);
}

#[test]
fn a_policy_gives_a_running_consumer_a_timeout() {
    let (broker, clock) = clocked();
    let jobs = broker.filled("jobs", 0);
    let mut worker = jobs.consumer().start().unwrap();
    set(&broker, "strict", 0, json!({ "consumer-timeout": 1000 }));
    jobs.publish("slow").unwrap();
    let _held = worker.recv_timeout(PATIENCE).unwrap();

    clock.advance(Duration::from_secs(5));

    eventually(|| broker.waiting_bodies("jobs") == json!(["slow"]));
}

#[test]
fn a_policy_expires_a_queue_that_is_only_watched() {
    let (broker, clock) = clocked();
    broker.filled("jobs", 0);
    set(&broker, "tidy", 0, json!({ "expires": 1000 }));
    clock.advance(Duration::from_millis(900));
    broker.queue("jobs");
    broker.admin.get("/metrics");

    clock.advance(Duration::from_millis(200));

    eventually(|| broker.admin.get("/api/queues/%2F/jobs").status == 404);
}

#[test]
fn a_policy_gives_a_live_exchange_an_alternate() {
    let broker = Broker::new();
    broker.engine.exchange("jobs", ExchangeKind::Direct).declare().unwrap();
    broker.filled("lost", 0);
    broker.admin.post("/api/bindings/%2F/e/amq.fanout/q/lost", json!({})).ok();
    let publish =
        || broker.admin.post("/api/exchanges/%2F/jobs/publish", json!({ "routing_key": "", "payload": "" }));
    assert_eq!(publish().ok()["routed"], false);

    set(&broker, "net", 0, json!({ "alternate-exchange": "amq.fanout" }));

    assert_eq!(publish().ok()["routed"], true);
}

#[test]
fn a_bad_policy_is_refused_with_its_cause_and_changes_nothing() {
    let broker = Broker::new();
    for (policy, cause) in [
        (json!({ "pattern": "", "definition": { "max-lenght": 1 } }), "the nearest is 'max-length'"),
        (json!({ "pattern": "", "definition": { "max-length": -1 } }), "at least 0"),
        (json!({ "pattern": "", "definition": {} }), "empty definition"),
        (json!({ "pattern": "(", "definition": { "max-length": 1 } }), "invalid regular expression"),
        (json!({ "pattern": "", "apply-to": "q", "definition": { "max-length": 1 } }), "apply-to 'q'"),
    ] {
        broker.admin.put("/api/policies/%2F/bad", policy).fails(400, cause);
    }
    assert_eq!(broker.admin.get("/api/policies").ok(), json!([]));
}
