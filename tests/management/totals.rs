//! Totals never fall, leave nothing out, and count what is dropped.

use serde_json::{Value as Json, json};

use crate::{Broker, PATIENCE, eventually};

fn overview(broker: &Broker) -> Json {
    broker.admin.get("/api/overview").ok()
}

fn metric(broker: &Broker, name: &str) -> u64 {
    let page = broker.admin.get("/metrics").text;
    let value = page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("no {name}")).parse().unwrap()
}

fn publish(broker: &Broker, path: &str, key: &str, headers: Json) {
    let message = json!({ "routing_key": key, "payload": "", "properties": { "headers": headers } });
    broker.admin.post(&format!("/api/exchanges/{path}/publish"), message).ok();
}

#[test]
fn totals_keep_what_was_deleted_before_anybody_looked() {
    let broker = Broker::new();
    for path in ["vhosts/shop", "queues/shop/a", "queues/%2F/a", "exchanges/%2F/e"] {
        broker.admin.put(&format!("/api/{path}"), json!({})).ok();
    }
    for exchange in ["shop/amq.default", "%2F/amq.default", "%2F/e"] {
        publish(&broker, exchange, "a", json!({}));
    }
    for path in ["vhosts/shop", "queues/%2F/a", "exchanges/%2F/e"] {
        broker.admin.delete(&format!("/api/{path}")).ok();
    }

    eventually(|| overview(&broker)["message_stats"]["enqueue"] == 2);
    let stats = &overview(&broker)["message_stats"];
    assert_eq!([&stats["publish"], &stats["drop_unroutable"]], [3, 1]);
    assert_eq!(metric(&broker, "rabbitmq_global_messages_received_total"), 3);
    assert_eq!(broker.admin.get("/api/vhosts/%2F").ok()["message_stats"]["publish"], 2);
}

#[test]
fn totals_have_what_the_library_publishes_and_what_an_exchange_delays() {
    let broker = Broker::new();
    broker.filled("jobs", 2).publish("third").unwrap();
    let delaying = json!({ "type": "x-delayed-message", "arguments": { "x-delayed-type": "direct" } });
    broker.admin.put("/api/exchanges/%2F/later", delaying).ok();
    publish(&broker, "%2F/later", "", json!({ "x-delay": 3_600_000 }));

    let all = overview(&broker);
    assert_eq!([&all["message_stats"]["publish"], &all["queue_totals"]["messages"]], [4, 4]);
    let later = &broker.admin.get("/api/exchanges?name=later").ok()[0];
    assert_eq!([&later["messages_delayed"], &later["message_stats"]["publish_out"]], [1, 0]);
}

#[test]
fn message_bytes_has_the_unacked() {
    let broker = Broker::new();
    let jobs = broker.filled("jobs", 0);
    jobs.publish_batch(["four", "three", "a"]).unwrap();
    let mut worker = jobs.consumer().prefetch(1).start().unwrap();
    let _held = (worker.recv_timeout(PATIENCE).unwrap(), jobs.get().unwrap());
    let bytes = json!({ "message_bytes": 10, "message_bytes_ready": 1, "message_bytes_unacknowledged": 9 });
    assert_eq!(
        broker.queue("jobs?columns=message_bytes,message_bytes_ready,message_bytes_unacknowledged"),
        bytes
    );
}

#[test]
fn dropped_duplicates_and_dead_letters_are_shown() {
    let broker = Broker::new();
    let arguments = json!({ "x-dead-letter-exchange": "gone", "x-message-deduplication": true });
    broker.admin.put("/api/queues/%2F/jobs", json!({ "arguments": arguments })).ok();
    for _ in 0..3 {
        publish(&broker, "%2F/amq.default", "jobs", json!({ "x-deduplication-header": "same" }));
    }
    broker
        .admin
        .post("/api/queues/%2F/jobs/get", json!({ "count": 1, "ackmode": "reject_requeue_false" }))
        .ok();

    eventually(|| broker.queue("jobs")["message_stats"]["drop_dead_letter"] == 1);
    let jobs = broker.queue("jobs");
    assert_eq!([&jobs["message_stats"]["drop_duplicate"], &jobs["message_stats"]["dead_letter"]], [2, 0]);
    assert_eq!(jobs["dead_letter_exchange_missing"], true);
    assert_eq!(metric(&broker, "leveret_duplicates_dropped_total"), 2);
    assert_eq!(metric(&broker, "leveret_dead_letters_dropped_total"), 1);
    assert_eq!(metric(&broker, r#"leveret_queue_dead_letter_exchange_missing{vhost="/",queue="jobs"}"#), 1);
    broker.admin.put("/api/exchanges/%2F/gone", json!({})).ok();
    assert_eq!(broker.queue("jobs")["dead_letter_exchange_missing"], false);
}

#[test]
fn the_overview_dashboard_has_its_publishers_confirms_sizes_and_uptime() {
    let broker = Broker::new();
    let mut connection = broker.connect("guest", "guest", "/").unwrap();
    connection.publish("nowhere").unwrap();
    eventually(|| metric(&broker, "rabbitmq_global_publishers") == 1);
    drop(connection);

    eventually(|| metric(&broker, "rabbitmq_global_publishers") == 0);
    assert_eq!(metric(&broker, "rabbitmq_global_messages_confirmed_total"), 1);
    assert_eq!(metric(&broker, "rabbitmq_global_messages_received_confirm_total"), 1);
    assert_eq!(metric(&broker, r#"rabbitmq_message_size_bytes_bucket{protocol="amqp091",le="100.0"}"#), 1);
    assert_eq!(metric(&broker, r#"rabbitmq_message_size_bytes_sum{protocol="amqp091"}"#), 5);
    assert!(metric(&broker, "rabbitmq_erlang_uptime_seconds") <= metric(&broker, "leveret_uptime_seconds"));
}
