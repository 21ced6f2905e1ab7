//! Rates at the first request that asks for them.

use std::thread;

use serde_json::json;

use crate::Broker;

#[test]
fn the_first_request_of_each_kind_has_the_rate_of_what_flows() {
    let broker = Broker::new();
    let mut client = broker.connect("guest", "guest", "/").unwrap();
    broker.filled("jobs", 0);
    client.publish("jobs").unwrap();
    let cases = [
        ("overview", "/message_stats/publish_details/rate"),
        ("queues", "/0/message_stats/publish_details/rate"),
        ("exchanges/%2F/amq.default", "/message_stats/publish_in_details/rate"),
        ("connections", "/0/recv_oct_details/rate"),
        ("channels", "/0/message_stats/publish_details/rate"),
    ];
    let admin = &broker.admin;
    thread::scope(|scope| {
        let ask = |path| scope.spawn(move || admin.get(&format!("/api/{path}")).ok());
        let askers = cases.map(|(path, _)| ask(path));
        while !askers.iter().all(|asker| asker.is_finished()) {
            client.publish("jobs").unwrap();
        }
        for (asker, (path, pointer)) in askers.into_iter().zip(cases) {
            let answer = asker.join().unwrap();
            assert!(answer.pointer(pointer).and_then(|rate| rate.as_f64()) > Some(0.0), "{path}: {answer}");
        }
    });
}

#[test]
fn a_rate_that_is_not_known_yet_is_left_out_with_its_details() {
    let broker = Broker::new();
    let mut client = broker.connect("guest", "guest", "/").unwrap();
    let stats =
        |name: &str| broker.admin.get(&format!("/api/exchanges/%2F/{name}")).ok()["message_stats"].take();
    // The first request pauses to sample, and so the next may not. On a slow machine that takes further tries.
    let unknown = (0..20).find_map(|number| {
        let name = format!("hub-{number}");
        broker.admin.put(&format!("/api/exchanges/%2F/{name}"), json!({ "type": "fanout" })).ok();
        client.publish_to(&name, "").unwrap();
        Some(stats(&name)).filter(|stats| stats.get("publish_in_details").is_none())
    });
    let unknown = unknown.unwrap();
    assert_eq!(
        (&unknown["publish_in"], &unknown["forward_in_details"]),
        (&json!(1), &json!({ "rate": 0.0 }))
    );
}

#[test]
fn the_first_overview_has_its_churn_rates_although_no_message_has_come() {
    let broker = Broker::new();
    let _client = broker.connect("guest", "guest", "/").unwrap();

    let churn = broker.admin.get("/api/overview").ok()["churn_rates"].take();

    assert_eq!(churn["connection_created"], json!(1));
    assert_eq!(churn["connection_created_details"], json!({ "rate": 0.0 }));
}
