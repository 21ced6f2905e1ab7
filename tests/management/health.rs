//! The health route, which needs no login, and the checks that do.

use std::io::ErrorKind;
use std::sync::Arc;

use leveret::Engine;
use leveret::internals::engine::{Owner, Settings, Threads};
use leveret::internals::store::{FakeDisk, Store};
use leveret::internals::{self, Management};
use serde_json::json;

use crate::{Broker, Http, eventually};

#[test]
fn health_fails_during_recovery_and_once_the_store_has_stopped() {
    let http =
        Management::start(vec![internals::bind("127.0.0.1:0", None).unwrap()], &Threads::default()).unwrap();
    let anybody = Http::at(http.listeners()[0].addr);
    anybody.get("/health").fails(503, "the broker is starting");

    let disk = FakeDisk::new(1, 16 << 30);
    let open = |options| Store::open_on(Arc::new(disk.clone()), options).map(Some);
    let engine = Owner::start(Settings::default(), open).unwrap();
    let core = Arc::clone(engine.core());
    http.attach(internals::Broker {
        core,
        registry: Arc::default(),
        listeners: Vec::new(),
        max_connections: 1,
    });
    assert_eq!(anybody.get("/health").ok(), json!({ "status": "ok" }));

    let admin = anybody.login("guest", "guest");
    admin.put("/api/vhosts/kept", json!({})).ok();
    disk.fail_next_sync(ErrorKind::Other);
    assert!(admin.put("/api/vhosts/lost", json!({})).status >= 500);
    eventually(|| anybody.get("/health").status == 503);
    anybody.get("/health").fails(503, "the store has stopped");
    assert!(admin.get("/metrics").text.contains("\nleveret_healthy 0\n"));
}

#[test]
fn health_fails_once_the_engine_is_closed() {
    let broker = Broker::new();
    broker.anonymous().get("/health").ok();
    broker.engine.close().unwrap();
    broker.anonymous().get("/health").fails(503, "the engine is closed");
}

#[test]
fn an_alarm_fails_its_own_check_and_a_publish_but_not_health() {
    let dir = tempfile::tempdir().unwrap();
    let broker = Broker::of(Engine::builder().free_disk_limit(1 << 60).open(&dir).unwrap());
    broker.engine.queue("jobs").declare().unwrap();

    broker.admin.get("/api/health/checks/alarms").fails(503, "disk");
    let message = json!({ "routing_key": "jobs", "payload": "" });
    broker.admin.post("/api/exchanges/%2F/amq.default/publish", message).fails(503, "disk");
    assert_eq!(broker.queue("jobs")["waiting"]["reason"], "alarm");
    broker.anonymous().get("/health").ok();
}
