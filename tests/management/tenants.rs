//! What keeps tenants apart: operator policies, limits and topic permissions. And global parameters.

use leveret::{Engine, ExchangeKind};
use serde_json::{Value as Json, json};

use crate::{Broker, EVERYTHING, Http, PASSWORD, column, eventually};

fn policy(broker: &Broker, route: &str, definition: Json) {
    broker
        .admin
        .put(&format!("/api/{route}/%2F/cap"), json!({ "pattern": "^jobs", "definition": definition }))
        .ok();
}

fn limit(broker: &Broker, path: &str, value: i64) {
    broker.admin.put(&format!("/api/{path}"), json!({ "value": value })).ok();
}

fn tenant(broker: &Broker, name: &str) -> Http {
    let client = broker.user(name, "policymaker");
    broker.permit(name, "%2F", EVERYTHING);
    client
}

fn permit_topics(broker: &Broker, user: &str, write: &str, read: &str) {
    let permission = json!({ "exchange": "amq.topic", "write": write, "read": read });
    broker.admin.put(&format!("/api/topic-permissions/%2F/{user}"), permission).ok();
}

fn publish(client: &Http, key: &str, headers: Json) -> u16 {
    let message = json!({ "routing_key": key, "payload": "", "properties": { "headers": headers } });
    client.post("/api/exchanges/%2F/amq.topic/publish", message).status
}

#[test]
fn an_operators_limit_can_be_lowered_but_not_raised_or_lifted() {
    let broker = Broker::new();
    broker.filled("jobs", 5);
    policy(&broker, "operator-policies", json!({ "max-length": 3, "delivery-limit": 4 }));
    assert_eq!(broker.waiting_bodies("jobs"), json!(["2", "3", "4"]));
    for (length, deliveries, expected) in [(9, -1, [3, 4]), (2, 1, [2, 1])] {
        policy(&broker, "policies", json!({ "max-length": length, "delivery-limit": deliveries }));
        let limits = &broker.queue("jobs")["limits"];
        assert_eq!([&limits["max-length"], &limits["delivery-limit"]], expected);
    }
    broker.admin.delete("/api/policies/%2F/cap").ok();
    let arguments = json!({ "x-max-length": 9, "x-delivery-limit": -1, "x-queue-type": "quorum" });
    broker.admin.put("/api/queues/%2F/jobs2", json!({ "durable": true, "arguments": arguments })).ok();
    let queue = broker.queue("jobs2");
    assert_eq!([&queue["limits"]["max-length"], &queue["limits"]["delivery-limit"]], [3, 4]);
    assert_eq!([&queue["policy"], &queue["operator_policy"]], [&Json::Null, &json!("cap")]);

    let other = json!({ "pattern": "", "definition": { "dead-letter-exchange": "x" } });
    broker.admin.put("/api/operator-policies/%2F/bad", other).fails(400, "cannot set 'dead-letter-exchange'");
}

#[test]
fn a_policymaker_cannot_get_round_the_operator_through_parameters() {
    let broker = Broker::new();
    let ann = tenant(&broker, "ann");
    for (path, value) in [
        ("/api/parameters/vhost-limits/%2F/limits", json!({ "max-queues": 1 })),
        (
            "/api/parameters/operator_policy/%2F/cap",
            json!({ "pattern": "", "definition": { "expires": 9000 } }),
        ),
    ] {
        assert_eq!(broker.admin.put(path, json!({ "value": value })).status, 201);
        ann.put(path, json!({ "value": value })).fails(401, "Not administrator");
        ann.delete(path).fails(401, "Not administrator");
    }
    assert_eq!(column(&ann.get("/api/parameters").ok(), "name"), json!(["cap", "limits"]));
    assert_eq!(ann.get("/api/vhost-limits").ok(), json!([{ "vhost": "/", "value": { "max-queues": 1 } }]));
    broker.admin.delete("/api/parameters/vhost-limits/%2F/limits").ok();
    broker.admin.delete("/api/parameters/operator_policy/%2F/cap").ok();
    assert_eq!(ann.get("/api/parameters").ok(), json!([]));
}

#[test]
fn a_limit_counts_what_was_open_before_it_and_frees_what_closes() {
    for path in [
        "vhost-limits/%2F/max-connections",
        "user-limits/ann/max-connections",
        "user-limits/ann/max-channels",
    ] {
        let broker = Broker::new();
        tenant(&broker, "ann");
        let connect = || broker.connect("ann", PASSWORD, "/");
        let first = connect().unwrap();
        limit(&broker, path, 1);
        assert_eq!(connect().err(), Some(530), "{path}");
        assert_eq!(broker.connect("guest", "guest", "/").is_ok(), path.starts_with("user"));
        drop(first);
        eventually(|| connect().is_ok());
        limit(&broker, path, 0);
        assert_eq!(connect().err(), Some(530));
        limit(&broker, path, -1);
        connect().unwrap();
    }
}

#[test]
fn the_limit_on_queues_holds_at_every_door_but_lets_an_export_be_imported() {
    let broker = Broker::new();
    for name in ["a", "b"] {
        broker.admin.put(&format!("/api/queues/%2F/{name}"), json!({ "durable": true })).ok();
    }
    limit(&broker, "vhost-limits/%2F/max-queues", 1);
    broker.admin.put("/api/queues/%2F/c", json!({})).fails(400, "queue limit in vhost '/' (1) is reached");
    assert!(broker.engine.queue("c").declare().is_err() && broker.engine.queue("a").declare().is_ok());
    let metrics = broker.admin.get("/metrics");
    metrics.fails(200, "leveret_limit{vhost=\"/\",limit=\"max-queues\"} 1\n");
    metrics.fails(200, "leveret_limit_used{vhost=\"/\",limit=\"max-queues\"} 2\n");

    let copy = Broker::new();
    assert_eq!(copy.admin.post("/api/definitions", broker.admin.get("/api/definitions").ok()).status, 204);
    assert_eq!(column(&copy.admin.get("/api/queues").ok(), "name"), json!(["a", "b"]));
    assert!(copy.engine.queue("c").declare().is_err());
}

#[test]
fn a_topic_permission_covers_extra_keys_and_takes_a_name_as_it_is() {
    let broker = Broker::new();
    let ann = tenant(&broker, "a.n");
    permit_topics(&broker, "a.n", "^{username}-", "^news");
    assert_eq!(publish(&ann, "a.n-1", json!({ "CC": ["a.n-2"] })), 200);
    for (key, headers) in
        [("ann-1", json!({})), ("a.n-1", json!({ "CC": ["bo"] })), ("a.n-1", json!({ "BCC": ["bo"] }))]
    {
        assert_ne!(publish(&ann, key, headers), 200, "{key}");
    }
    broker.filled("jobs", 0);
    let bind = |key: &str| ann.post("/api/bindings/%2F/e/amq.topic/q/jobs", json!({ "routing_key": key }));
    bind("news.#").ok();
    bind("#").fails(401, "read access to topic '#'");
}

#[test]
fn a_topic_permission_reaches_a_connection_that_is_publishing() {
    let broker = Broker::new();
    tenant(&broker, "ann");
    let mut connection = broker.connect("ann", PASSWORD, "/").unwrap();
    connection.publish_to("amq.topic", "pay").unwrap();
    permit_topics(&broker, "ann", "^news", "");
    eventually(|| connection.publish_to("amq.topic", "pay") == Err(403));
}

#[test]
fn all_of_it_outlasts_a_restart_and_goes_with_its_owner() {
    let folder = tempfile::tempdir().unwrap();
    let open = || Broker::of(Engine::open(&folder).unwrap());
    let broker = open();
    tenant(&broker, "ann");
    policy(&broker, "operator-policies", json!({ "max-length": 1 }));
    limit(&broker, "vhost-limits/%2F/max-queues", 5);
    limit(&broker, "user-limits/ann/max-connections", 0);
    permit_topics(&broker, "ann", "^{username}", "");
    broker.admin.put("/api/global-parameters/team", json!({ "value": { "zones": [1, null] } })).ok();
    broker.admin.put("/api/cluster-name", json!({ "name": "north" })).ok();
    let before = broker.admin.get("/api/definitions").ok();
    drop(broker);

    let broker = open();
    assert_eq!(broker.admin.get("/api/definitions").ok(), before);
    assert_eq!(broker.admin.get("/api/overview").ok()["cluster_name"], "north");
    assert_eq!(broker.connect("ann", PASSWORD, "/").err(), Some(530));
    assert_eq!(publish(&broker.anonymous().login("ann", PASSWORD), "bo", json!({})), 401);
    broker.filled("jobs", 2);
    assert_eq!(broker.waiting_bodies("jobs"), json!(["1"]));
    broker.admin.delete("/api/users/ann").ok();
    tenant(&broker, "ann");
    broker.admin.delete("/api/global-parameters/team").ok();
    drop(broker);

    let broker = open();
    assert_eq!(broker.admin.get("/api/topic-permissions").ok(), json!([]));
    assert_eq!(broker.admin.get("/api/user-limits").ok(), json!([]));
    assert_eq!(column(&broker.admin.get("/api/global-parameters").ok(), "name"), json!(["cluster_name"]));
}

#[test]
fn a_hashed_key_keeps_its_queue_over_a_restart_and_an_import() {
    let homes = |broker: &Broker| {
        let exchange = broker.engine.exchange("orders", ExchangeKind::ConsistentHash).declare().unwrap();
        (0..40).for_each(|key| assert_eq!(exchange.publish(&key.to_string(), key.to_string()).unwrap(), 1));
        ["a", "b", "c"].map(|queue| broker.waiting_bodies(queue))
    };
    let folder = tempfile::tempdir().unwrap();
    let broker = Broker::of(Engine::open(&folder).unwrap());
    let exchange = broker.engine.exchange("orders", ExchangeKind::ConsistentHash).declare().unwrap();
    for (queue, weight) in [("c", "1"), ("a", "2"), ("b", "1")] {
        exchange.bind(&broker.filled(queue, 0), weight).unwrap();
    }
    let (first, copy) = (homes(&broker), Broker::new());
    assert!(first.iter().all(|bodies| *bodies != json!([])));
    copy.admin.post("/api/definitions", broker.admin.get("/api/definitions").ok()).ok();
    ["a", "b", "c"]
        .into_iter()
        .for_each(|it| _ = broker.admin.delete(&format!("/api/queues/%2F/{it}/contents")).ok());
    drop((exchange, broker));
    assert_eq!([homes(&copy), homes(&Broker::of(Engine::open(&folder).unwrap()))], [first.clone(), first]);
}
