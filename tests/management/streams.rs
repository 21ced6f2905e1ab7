//! Streams in the API, the metrics, policies and definitions.

use leveret::{Offset, StreamQueue};
use serde_json::json;

use crate::metrics::shows;
use crate::{Broker, PATIENCE, column};

/// A broker whose stream `log` holds "0" to "9".
fn broker() -> (Broker, StreamQueue) {
    let broker = Broker::new();
    let log = broker.engine.stream("log").declare().unwrap();
    log.publish_batch((0..10).map(|number| number.to_string())).unwrap();
    (broker, log)
}

#[test]
fn a_groups_lag_is_shown_until_the_group_is_deleted() {
    let (broker, log) = broker();
    let mut consumer = log.consumer().group("a/b").start_at(Offset::At(3)).prefetch(2).start().unwrap();
    consumer.recv_timeout(PATIENCE).unwrap().ack();

    let shown = broker.queue("log");
    let group = json!({ "name": "a/b", "offset": 4, "lag": 6, "consumers": 1 });
    assert_eq!(
        shown["stream"],
        json!({ "first_offset": 0, "next_offset": 10, "messages_skipped": 0, "groups": [group] })
    );
    assert_eq!([&shown["type"], &shown["messages"]], [&json!("stream"), &json!(10)]);
    assert_eq!(shown["consumer_details"][0]["lag"], 4);
    let lines = [
        r#"leveret_stream_group_lag{vhost="/",queue="log",group="a/b"} 6"#,
        r#"leveret_stream_next_offset{vhost="/",queue="log"} 10"#,
    ];
    shows(&broker, "/metrics", &lines);

    let delete = || broker.admin.delete("/api/queues/%2F/log/groups/a%2Fb");
    delete().fails(400, "in use");
    drop(consumer);
    delete().ok();
    delete().fails(404, "");
    assert_eq!(broker.queue("log")["stream"]["groups"], json!([]));
}

#[test]
fn a_stream_can_be_peeked_at_and_nothing_can_be_taken_out() {
    let (broker, _) = broker();
    let page = broker.admin.post("/api/queues/%2F/log/peek", json!({ "offset": 8 })).ok();
    assert_eq!(column(&page, "payload"), json!(["8", "9"]));
    assert_eq!(page[0]["properties"]["headers"]["x-stream-offset"], 8);

    let get = json!({ "count": 1, "ackmode": "ack_requeue_false", "encoding": "auto" });
    broker.admin.post("/api/queues/%2F/log/get", get).fails(400, "is a stream");
    broker.admin.delete("/api/queues/%2F/log/contents").fails(400, "is a stream");
    broker.admin.post("/api/queues/%2F/log/remove", json!({})).fails(400, "is a stream");
    broker.admin.put("/api/queues/%2F/log/pause", json!({})).fails(400, "is a stream");
}

#[test]
fn a_policy_sets_retention_unless_it_has_a_key_of_queues() {
    let (broker, log) = broker();
    let put = |name: &str, priority: u8, definition| {
        let policy = json!({ "pattern": "log", "priority": priority, "definition": definition });
        broker.admin.put(&format!("/api/policies/%2F/{name}"), policy)
    };
    put("for-queues", 2, json!({ "max-length": 1 })).ok();
    put("vague", 1, json!({ "max-age": "soon" })).fails(400, "max-age");
    put("short", 1, json!({ "max-length-bytes": log.info().unwrap().bytes / 2, "max-age": "1h" })).ok();

    let shown = broker.queue("log");
    assert_eq!([&shown["policy"], &shown["limits"]["max-age"]], [&json!("short"), &json!(3_600_000)]);
    assert_eq!(shown["stream"]["first_offset"], 5);
}

#[test]
fn streams_and_a_default_type_of_stream_travel_with_definitions() {
    let (old, new) = (Broker::new(), Broker::new());
    old.admin.put("/api/vhosts/logs", json!({ "default_queue_type": "stream" })).ok();
    old.admin
        .put("/api/queues/logs/audit", json!({ "durable": true, "arguments": { "x-max-age": "7D" } }))
        .ok();

    new.admin.post("/api/definitions", old.admin.get("/api/definitions").ok()).ok();

    let arguments = json!({ "x-max-age": "7D", "x-queue-type": "stream" });
    assert_eq!(new.admin.get("/api/queues/logs/audit").ok()["arguments"], arguments);
    assert_eq!(new.admin.get("/api/vhosts/logs").ok()["default_queue_type"], "stream");
}
