//! Lists of queues, and why one queue's messages wait.

use std::time::Duration;

use leveret::Message;
use serde_json::{Value as Json, json};

use crate::{Broker, PATIENCE, column};

#[track_caller]
fn waits(broker: &Broker, reason: &str, text: &str) {
    assert_eq!(broker.queue("jobs")["waiting"], json!({ "reason": reason, "text": text }));
}

#[test]
fn a_sorted_list_is_in_the_order_of_the_field_that_it_shows() {
    let broker = Broker::new();
    for (name, count) in [("a", 2), ("b", 0), ("c", 9), ("d", 1)] {
        broker.filled(name, count);
    }
    for field in ["messages", "messages_ready", "message_stats.publish", "waiting.reason", "message_bytes"] {
        let list = broker.admin.get(&format!("/api/queues?sort={field}")).ok();
        let expected = if field == "waiting.reason" { ["a", "c", "d", "b"] } else { ["b", "d", "a", "c"] };
        assert_eq!(column(&list, "name"), json!(expected), "{field}");
    }
}

#[test]
fn a_list_is_filtered_sorted_and_paged() {
    let broker = Broker::new();
    for (name, count) in [("job.c", 1), ("job.a", 2), ("mail", 9), ("job.b", 3)] {
        broker.filled(name, count);
    }
    let page = |query: &str| broker.admin.get(&format!("/api/queues?page_size=2&{query}"));
    let names = |query: &str| -> Json { column(&page(query).ok()["items"], "name") };

    let last = json!({
        "filtered_count": 3, "item_count": 1, "items": [{ "name": "job.c", "messages": 1 }], "page": 2,
        "page_count": 2, "page_size": 2, "total_count": 4,
    });
    assert_eq!(page("page=2&name=JOB&columns=name,messages").ok(), last);
    assert_eq!(names("page=1&sort=messages&sort_reverse=true"), json!(["mail", "job.b"]));
    assert_eq!(names("page=2&sort_reverse=true"), json!(["job.b", "job.a"]));
    assert_eq!(names("page=1&use_regex=true&name=%5Ejob.*%5Bbc%5D$"), json!(["job.b", "job.c"]));
    assert_eq!(names("page=1&name=none"), json!([]));
    page("page=3").fails(400, "page_out_of_range");
}

#[test]
fn a_name_may_hold_any_character() {
    let broker = Broker::new();
    broker.admin.put("/api/queues/%2F/a%2Fb%20%3F%25+%C3%A9", json!({})).ok();
    assert_eq!(broker.engine.queues()[0].name(), "a/b ?%+é");
    assert_eq!(broker.queue("a%2Fb%20%3F%25+%C3%A9")["name"], "a/b ?%+é");
}

#[test]
fn the_reason_follows_the_consumers() {
    let broker = Broker::new();
    let jobs = broker.filled("jobs", 3);
    waits(&broker, "no_consumer", "3 messages are waiting because the queue has no consumer.");

    let _first = jobs.consumer().prefetch(1).tag("first").start().unwrap();
    waits(&broker, "prefetch", "2 messages are waiting because the only consumer is at its prefetch limit.");
    let _second = jobs.consumer().prefetch(1).start().unwrap();
    waits(&broker, "prefetch", "1 message is waiting because both consumers are at their prefetch limit.");
    let first = &broker.queue("jobs")["consumer_details"][0];
    assert_eq!([&first["prefetch_count"], &first["messages_unacknowledged"]], [1, 1]);

    jobs.purge().unwrap();
    waits(&broker, "none", "Nothing is waiting.");
}

#[test]
fn a_socket_that_is_not_read_is_the_reason() {
    let broker = Broker::new();
    let body = Message::from(vec![0; 1 << 20]);
    broker.filled("jobs", 0).publish_batch(vec![body; 64]).unwrap();
    let mut connection = broker.connect("guest", "guest", "/").unwrap();
    connection.consume("jobs").unwrap();
    crate::eventually(|| broker.queue("jobs")["waiting"]["reason"] == "slow");
}

#[test]
fn a_key_in_flight_is_the_reason() {
    let broker = Broker::new();
    let jobs = broker.engine.queue("jobs").order_by_header("key").declare().unwrap();
    jobs.publish_batch(vec![Message::builder("").header("key", "a").build().unwrap(); 2]).unwrap();
    let mut worker = jobs.consumer().start().unwrap();
    let _held = worker.recv_timeout(PATIENCE).unwrap();
    waits(
        &broker,
        "key",
        "1 message is waiting because an earlier message with the same key is still in flight.",
    );
}

#[test]
fn a_delay_is_the_reason() {
    let broker = Broker::new();
    broker
        .filled("jobs", 0)
        .publish(Message::builder("").delay(Duration::from_secs(3600)).build().unwrap())
        .unwrap();
    waits(&broker, "delay", "1 message is waiting for a delay to end.");
}
