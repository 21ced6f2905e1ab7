//! Publish, get and peek.

use serde_json::{Value as Json, json};

use crate::{Broker, column};

const PUBLISH: &str = "/api/exchanges/%2F/amq.default/publish";

#[test]
fn a_peek_pages_through_a_queue_and_leaves_it_as_it_was() {
    let broker = Broker::new();
    let jobs = broker.filled("jobs", 5);
    let page = broker.admin.post("/api/queues/%2F/jobs/peek", json!({ "offset": 1, "count": 2 })).ok();
    assert_eq!(
        (column(&page, "payload"), column(&page, "message_count")),
        (json!(["1", "2"]), json!([3, 2]))
    );
    assert_eq!(broker.admin.post("/api/queues/%2F/jobs/peek", json!({ "offset": 5 })).ok(), json!([]));
    broker.admin.post("/api/queues/%2F/jobs/peek", json!({ "offset": i64::MAX })).fails(400, "first 100000");

    assert_eq!(broker.queue("jobs")["message_stats"]["deliver_get"], 0);
    let got =
        broker.admin.post("/api/queues/%2F/jobs/get", json!({ "count": 2, "ackmode": "ack_requeue_false" }));
    assert_eq!(column(&got.ok(), "redelivered"), json!([false, false]));
    assert_eq!(jobs.get().unwrap().unwrap().body(), b"2");
}

#[test]
fn a_get_that_requeues_keeps_the_order() {
    let broker = Broker::new();
    broker.filled("jobs", 3);
    broker.admin.post("/api/queues/%2F/jobs/get", json!({ "count": 2, "ackmode": "ack_requeue_true" })).ok();
    let all = broker.admin.post("/api/queues/%2F/jobs/peek", json!({})).ok();
    assert_eq!(column(&all, "payload"), json!(["0", "1", "2"]));
    assert_eq!(column(&all, "redelivered"), json!([true, true, false]));
}

#[test]
fn properties_and_binary_bodies_come_back_as_they_went_in() {
    let broker = Broker::new();
    broker.filled("jobs", 0);
    let headers = json!({ "n": i64::MIN, "f": 0.5, "list": [true, null], "table": { "é": "<b>" } });
    let properties = json!({ "delivery_mode": 2, "message_id": "m", "timestamp": 7, "headers": headers });
    let message = json!({ "routing_key": "jobs", "payload": "/wA=", "payload_encoding": "base64", "properties": properties });
    assert_eq!(broker.admin.post(PUBLISH, message.clone()).ok(), json!({ "routed": true }));

    let seen = &broker.admin.post("/api/queues/%2F/jobs/peek", json!({})).ok()[0];
    message.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&seen[key], value));
}

#[test]
fn a_body_is_cut_between_characters() {
    let broker = Broker::new();
    broker.filled("jobs", 0).publish("aé").unwrap();
    let seen = &broker.admin.post("/api/queues/%2F/jobs/peek", json!({ "truncate": 2 })).ok()[0];
    assert_eq!((&seen["payload"], &seen["payload_bytes"]), (&json!("a"), &json!(3)));
}

#[test]
fn a_publish_that_cannot_be_honoured_says_why() {
    let broker = Broker::of(leveret::Engine::builder().max_body_size(4).in_memory().unwrap());
    broker.engine.queue("full").max_length(0).overflow(leveret::Overflow::RejectPublish).declare().unwrap();
    broker.filled("jobs", 0);
    let publish = |key: &str, payload: &str, properties: Json| {
        broker
            .admin
            .post(PUBLISH, json!({ "routing_key": key, "payload": payload, "properties": properties }))
    };
    publish("full", "", json!({})).fails(400, "length limit");
    publish("jobs", "large", json!({})).fails(400, "larger");
    publish(&"k".repeat(256), "", json!({})).fails(400, "the limit is 255");
    publish("jobs", "", json!({ "message_id": "m".repeat(256) })).fails(400, "255");
    publish("jobs", "", json!({ "user_id": "ana" })).fails(400, "user_id");
    assert_eq!(broker.queue("jobs")["messages"], 0);
}
