//! The page for Prometheus.

use std::collections::HashSet;

use serde_json::json;

use crate::{Broker, PATIENCE};

#[track_caller]
pub fn shows(broker: &Broker, path: &str, expected: &[&str]) {
    let page = broker.admin.get(path).text;
    for line in expected {
        assert!(page.lines().any(|shown| shown == *line), "no `{line}` in\n{page}");
    }
}

#[test]
fn the_counts_are_current_and_have_rabbitmqs_names() {
    let broker = Broker::new();
    let mut worker = broker.filled("jobs", 5).consumer().prefetch(2).start().unwrap();
    broker.filled("other", 1);
    let _held = [worker.recv_timeout(PATIENCE).unwrap(), worker.recv_timeout(PATIENCE).unwrap()];
    let _connection = broker.connect("guest", "guest", "/").unwrap();
    let all = [
        r#"rabbitmq_queue_messages{vhost="/",queue="jobs"} 5"#,
        r#"rabbitmq_queue_messages_ready{vhost="/",queue="jobs"} 3"#,
        r#"rabbitmq_queue_messages_unacked{vhost="/",queue="jobs"} 2"#,
        r#"rabbitmq_queue_consumers{vhost="/",queue="jobs"} 1"#,
        "rabbitmq_connections 1",
        "rabbitmq_global_messages_delivered_total 2",
        "leveret_healthy 1",
    ];
    shows(&broker, "/metrics", &all);
    shows(&broker, "/metrics/aggregated", &["rabbitmq_queue_messages_ready 4", "rabbitmq_queues 2"]);
    let detailed = r#"rabbitmq_detailed_queue_messages_ready{vhost="/",queue="jobs"} 3"#;
    shows(&broker, "/metrics/detailed?family=queue_coarse_metrics&vhost=%2F", &[detailed]);
}

#[test]
fn a_name_stays_inside_its_label() {
    let broker = Broker::new();
    let name = "a\"} 9\nforged 1\\";
    broker.admin.put("/api/vhosts/a%22%7D%209%0Aforged%201%5C", json!({})).ok();
    broker.engine.virtual_host(name).unwrap().queue(name).declare().unwrap();

    let escaped = r#"a\"} 9\nforged 1\\"#;
    shows(
        &broker,
        "/metrics",
        &[&format!("rabbitmq_queue_messages{{vhost=\"{escaped}\",queue=\"{escaped}\"}} 0")],
    );
    assert!(!broker.admin.get("/metrics").text.contains("\nforged"));
}

#[test]
fn every_series_follows_the_one_type_line_of_its_family() {
    let broker = Broker::new();
    broker.filled("jobs", 1);
    for path in ["/metrics", "/metrics/aggregated", "/metrics/detailed?family=queue_metrics"] {
        let (page, mut families, mut family) = (broker.admin.get(path).text, HashSet::new(), "");
        for line in page.lines().filter(|line| !line.starts_with("# HELP ")) {
            if let Some(declared) = line.strip_prefix("# TYPE ") {
                family = declared.split(' ').next().unwrap();
                assert!(families.insert(family), "{family} twice in {path}");
            } else {
                let suffix = line.split(['{', ' ']).next().unwrap().strip_prefix(family);
                assert!(matches!(suffix, Some("" | "_bucket" | "_sum" | "_count")), "{line} in {family}");
                line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
            }
        }
        assert!(families.len() > 3);
    }
}

#[test]
fn a_counter_does_not_fall_when_a_queue_goes() {
    let broker = Broker::new();
    let jobs = broker.filled("jobs", 3);
    shows(&broker, "/metrics", &["rabbitmq_global_messages_routed_total 3"]);
    jobs.delete().unwrap();
    broker.filled("jobs", 1);
    shows(&broker, "/metrics", &["rabbitmq_global_messages_routed_total 4"]);
}

#[test]
fn a_returned_message_is_not_counted_as_dropped() {
    let broker = Broker::new();
    let mut connection = broker.connect("guest", "guest", "/").unwrap();
    connection.start_publish("nowhere", true);
    connection.expect("basic.return").and_then(|()| connection.expect("basic.ack")).unwrap();
    (0..2).for_each(|_| connection.publish("nowhere").unwrap());

    let counts = ["received_total 3", "unroutable_dropped_total 2", "unroutable_returned_total 1"];
    counts
        .iter()
        .for_each(|count| shows(&broker, "/metrics", &[&format!("rabbitmq_global_messages_{count}")]));
}

#[test]
fn queues_are_counted_as_they_come_and_go() {
    let broker = Broker::new();
    broker.admin.put("/api/vhosts/shop", json!({})).ok();
    for path in ["%2F/a", "%2F/a", "%2F/b", "shop/c"] {
        broker.admin.put(&format!("/api/queues/{path}"), json!({})).ok();
    }
    broker.admin.delete("/api/queues/%2F/a").ok();
    broker.admin.delete("/api/vhosts/shop").ok();

    let churn = || broker.admin.get("/api/overview").ok()["churn_rates"].clone();
    crate::eventually(|| churn()["queue_deleted"] == 2);
    assert_eq!([&churn()["queue_declared"], &churn()["queue_created"]], [4, 3]);
    shows(&broker, "/metrics", &["rabbitmq_queues_created_total 3", "rabbitmq_queues_deleted_total 2"]);
}
