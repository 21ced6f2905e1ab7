//! Who did what, and the last administrator.

use leveret::{Engine, Value};
use serde_json::{Value as Json, json};

use crate::{Broker, EVERYTHING, PASSWORD, column, eventually};

const EVENTS: &str = "amq.rabbitmq.event";

fn events(broker: &Broker, query: &str) -> Json {
    broker.admin.get(&format!("/api/events?{query}")).ok()
}

#[test]
fn each_change_is_one_event_with_its_user_address_and_object() {
    let broker = Broker::new();
    let ana = broker.user("ana", "administrator");
    let policy = json!({ "pattern": "", "definition": { "max-length": 9 } });
    for _ in 0..2 {
        ana.put("/api/vhosts/shop", json!({})).ok();
        ana.put("/api/queues/shop/jobs", json!({})).ok();
        ana.put("/api/exchanges/shop/in", json!({ "auto_delete": true })).ok();
        ana.post("/api/bindings/shop/e/in/q/jobs", json!({})).ok();
    }
    ana.put("/api/policies/shop/cap", policy).ok();
    for path in [
        "policies/shop/cap",
        "queues/shop/jobs/contents",
        "queues/shop/jobs",
        "permissions/shop/ana",
        "vhosts/shop",
    ] {
        ana.delete(&format!("/api/{path}")).ok();
    }

    let found = events(&broker, "user=ana&vhost=shop");
    let expected = "vhost.created permission.created queue.created exchange.created binding.created policy.set \
        policy.cleared queue.purged queue.deleted exchange.deleted permission.deleted vhost.deleted";
    assert_eq!(column(&found, "event"), Json::from_iter(expected.split(' ')));
    assert_eq!((&found[7]["name"], &found[7]["details"]), (&json!("jobs"), &json!({ "messages": 0 })));
    assert!(found[7]["address"].as_str().unwrap().starts_with("127.0.0.1:"));
    assert_eq!(column(&events(&broker, &format!("after={}", found[10]["id"])), "name"), json!(["shop"]));
}

#[test]
fn a_refused_change_and_a_dry_run_are_no_events() {
    let broker = Broker::new();
    let jobs = broker.engine.queue("jobs").auto_delete(true).declare().unwrap();
    let worker = jobs.consumer().start().unwrap();
    broker.admin.delete("/api/queues/%2F/jobs?if-unused=true").fails(400, "in use");
    let file = json!({ "queues": [{ "vhost": "/", "name": "other" }] });
    broker.admin.post("/api/definitions?dry_run=true", file).ok();

    drop(worker);
    eventually(|| events(&broker, "event=queue.deleted") != json!([]));

    let found = events(&broker, "");
    assert_eq!(column(&found, "event"), json!(["queue.created", "queue.deleted"]));
    assert_eq!(column(&found, "user"), json!([null, null]));
}

#[test]
fn a_change_of_a_user_says_what_changed_and_holds_no_secret() {
    let broker = Broker::new();
    broker.user("ana", "");
    broker.user("ana", "monitoring");
    broker.admin.put("/api/users/ana", json!({ "tags": "monitoring", "password": "hunter2" })).ok();
    assert_eq!(broker.connect("ana", "hunter3", "/").unwrap_err(), 403);
    assert_eq!(broker.anonymous().login("bo", "hunter4").get("/api/whoami").status, 401);
    broker.admin.delete("/api/users/ana").ok();

    let found = events(&broker, "event=user");
    let refused = "user.authentication.failure";
    let expected =
        json!(["user.created", "user.tags.set", "user.password.changed", refused, refused, "user.deleted"]);
    assert_eq!(column(&found, "event"), expected);
    assert_eq!(column(&found, "user"), json!(["guest", "guest", "guest", "ana", "bo", "guest"]));
    assert!(!found.to_string().contains("hunter"), "{found}");
}

#[test]
fn the_exchange_tells_of_every_vhost_and_keeps_its_bindings_across_a_restart() {
    let dir = tempfile::tempdir().unwrap();
    {
        let broker = Broker::of(Engine::open(dir.path()).unwrap());
        let binding =
            json!({ "vhost": "/", "source": EVENTS, "destination": "audit", "routing_key": "connection.*" });
        let file = json!({ "queues": [{ "vhost": "/", "name": "audit" }], "bindings": [binding] });
        assert_eq!(broker.admin.post("/api/definitions?strict=true", file).status, 204);
        broker.admin.put("/api/vhosts/shop", json!({})).ok();
    }
    let broker = Broker::of(Engine::open(dir.path()).unwrap());
    let mut auditor = broker.engine.find_queue("audit").unwrap().consumer().start().unwrap();

    drop(broker.connect("guest", "guest", "shop").unwrap());

    for key in ["connection.created", "connection.closed"] {
        let event = auditor.recv_timeout(crate::PATIENCE).unwrap();
        let headers =
            ["vhost", "user_who_performed_action", "peer_host"].map(|name| event.message().header(name));
        assert_eq!(headers, ["shop", "guest", "127.0.0.1"].map(|text| Some(Value::from(text))));
        assert_eq!(event.routing_key(), key);
        event.ack();
    }
}

#[test]
fn only_a_monitor_may_bind_to_the_exchange_and_nobody_may_publish_to_it() {
    let broker = Broker::new();
    broker.filled("audit", 0);
    let path = format!("/api/bindings/%2F/e/{EVENTS}/q/audit");
    let ana = broker.user("ana", "management");
    broker.permit("ana", "%2F", EVERYTHING);
    ana.post(&path, json!({})).fails(401, "needs the tag 'monitoring'");
    broker.user("ana", "monitoring").post(&path, json!({})).ok();
    let forged = json!({ "routing_key": "", "payload": "" });
    broker.admin.post(&format!("/api/exchanges/%2F/{EVENTS}/publish"), forged).fails(401, "internal");
}

#[test]
fn an_alarm_keeps_events_from_their_exchange_and_they_are_counted() {
    let broker = Broker::of(Engine::builder().memory_limit(64 << 10).in_memory().unwrap());
    let (audit, ballast) = (broker.filled("audit", 0), broker.filled("ballast", 0));
    let exchange = broker.engine.find_exchange(EVENTS).unwrap();
    exchange.bind(&audit, "#").unwrap();
    ballast.publish(vec![0; 1 << 20]).unwrap();
    eventually(|| broker.admin.get("/api/health/checks/alarms").status == 503);

    broker.connect("nobody", PASSWORD, "/").unwrap_err();

    assert_eq!(broker.queue("audit")["messages"], 1);
    assert!(broker.admin.get("/metrics").text.contains("\nleveret_events_unpublished_total 1\n"));
    assert_eq!(column(&events(&broker, "event=user"), "name"), json!(["nobody"]));
}

#[test]
fn the_last_administrator_keeps_the_account_the_tag_and_the_password() {
    let broker = Broker::new();
    broker.admin.put("/api/users/certified", json!({ "tags": "administrator" })).ok();
    let answers = [
        broker.admin.delete("/api/users/guest"),
        broker.admin.post("/api/users/bulk-delete", json!({ "users": ["guest"] })),
        broker.admin.put("/api/users/guest", json!({ "tags": "monitoring", "password": "guest" })),
        broker.admin.put("/api/users/guest", json!({ "tags": "administrator" })),
    ];
    answers.iter().for_each(|answer| answer.fails(400, "the last administrator"));
    for query in ["?dry_run=true", ""] {
        let file = json!({ "users": [{ "name": "guest", "tags": [] }] });
        let report = broker.admin.post(&format!("/api/definitions{query}"), file).ok();
        assert!(report["skipped"][0].as_str().unwrap().contains("the last administrator"), "{report}");
    }

    let ana = broker.user("ana", "administrator");
    ana.delete("/api/users/guest").ok();
    ana.delete("/api/users/ana").fails(400, "the last administrator");
}

#[test]
fn an_import_may_hand_the_tag_to_a_user_that_it_lists_later() {
    let broker = Broker::new();
    let users = json!([{ "name": "guest", "tags": [] }, { "name": "ana", "password": PASSWORD, "tags": ["administrator"] }]);
    assert_eq!(broker.admin.post("/api/definitions?strict=true", json!({ "users": users })).status, 204);
    assert_eq!(broker.anonymous().login("ana", PASSWORD).get("/api/users/guest").ok()["tags"], json!([]));
}
