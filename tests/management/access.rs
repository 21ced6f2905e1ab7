//! Users, virtual hosts and permissions: what a change does at once, and what outlives a restart.

use std::pin::pin;
use std::sync::{Arc, Mutex, mpsc};

use futures::FutureExt;
use leveret::internals::engine::{Owner, Settings, Threads, block_on};
use leveret::{Engine, ErrorKind};
use serde_json::json;

use crate::{Amqp, Broker, EVERYTHING, PASSWORD};

fn connected() -> (Broker, Amqp) {
    let broker = Broker::new();
    broker.admin.put("/api/vhosts/shop", json!({})).ok();
    broker.admin.put("/api/queues/shop/jobs", json!({})).ok();
    broker.user("ana", "");
    broker.permit("ana", "shop", EVERYTHING);
    let connection = broker.connect("ana", PASSWORD, "shop").unwrap();
    (broker, connection)
}

#[test]
fn narrower_rights_cancel_a_consumer_and_stop_a_publisher_that_are_connected() {
    let (broker, mut connection) = connected();
    connection.consume("jobs").unwrap();
    connection.publish("elsewhere").unwrap();

    broker.permit("ana", "shop", [".*", "^other$", "^other$"]);

    connection.expect("basic.cancel").unwrap();
    assert_eq!(connection.publish("elsewhere"), Err(403));
}

#[test]
fn a_connection_is_closed_when_its_permission_user_or_vhost_is_deleted() {
    for path in ["/api/permissions/shop/ana", "/api/users/ana", "/api/vhosts/shop"] {
        let (broker, mut connection) = connected();
        broker.admin.delete(path).ok();
        assert_eq!(connection.expect("connection.close"), Err(320), "{path}");
        assert!(broker.connect("ana", PASSWORD, "shop").is_err(), "{path}");
    }
}

#[test]
fn a_new_password_is_for_new_connections_only() {
    let (broker, mut connection) = connected();
    broker.admin.put("/api/users/ana", json!({ "tags": "", "password": "new" })).ok();

    assert_eq!(connection.publish("jobs"), Ok(()));
    assert_eq!(broker.connect("ana", PASSWORD, "shop").unwrap_err(), 403);
    broker.connect("ana", "new", "shop").unwrap();
}

#[test]
fn a_user_or_vhost_that_is_made_again_has_none_of_the_old_permissions() {
    let (broker, _) = connected();
    broker.admin.delete("/api/users/ana").ok();
    broker.user("ana", "");
    assert_eq!(broker.connect("ana", PASSWORD, "shop").unwrap_err(), 530);

    broker.permit("ana", "shop", EVERYTHING);
    broker.admin.delete("/api/vhosts/shop").ok();
    broker.admin.put("/api/vhosts/shop", json!({})).ok();
    assert_eq!(broker.connect("ana", PASSWORD, "shop").unwrap_err(), 530);
}

#[test]
fn a_password_that_is_replaced_during_its_check_does_not_log_in() {
    // The thread that checks passwords does not start until `hold` is dropped.
    let (hold, held) = mpsc::channel::<()>();
    let held = Mutex::new(held);
    let threads = Threads {
        on_start: Some(Arc::new(move |name: &str| {
            if name == "leveret-login" {
                held.lock().unwrap().recv().unwrap_err();
            }
        })),
    };
    let first_user = Some(("ana".into(), "old".into()));
    let engine = Owner::in_memory(Settings { threads, first_user, ..Settings::default() }).unwrap();
    let mut login = pin!(engine.access.login("ana", b"old", true));
    assert!(login.as_mut().now_or_never().is_none());

    block_on(engine.access.put_user("ana", Vec::new(), None)).unwrap();
    drop(hold);

    assert_eq!(block_on(login).unwrap_err().kind(), ErrorKind::AccessRefused);
}

#[test]
fn a_session_follows_its_users_tags_and_ends_with_a_logout_or_a_new_password() {
    let broker = Broker::new();
    let ana = broker.user("ana", "administrator");
    let (first, second) = (ana.session(), ana.session());
    first.get("/api/users").ok();
    first.post("/api/session", json!({})).fails(401, "needs the password");

    broker.user("ana", "management");
    first.get("/api/users").fails(401, "Not administrator");
    first.delete("/api/session").ok();
    first.get("/api/whoami").fails(401, "the session has ended");
    second.get("/api/whoami").ok();

    broker.admin.put("/api/users/ana", json!({ "tags": "management", "password": "new" })).ok();
    second.get("/api/whoami").fails(401, "the session has ended");
}

#[test]
fn users_vhosts_permissions_and_policies_outlive_a_restart() {
    let dir = tempfile::tempdir().unwrap();
    let broker = Broker::of(Engine::open(&dir).unwrap());
    let shop = json!({ "description": "Sales", "tags": "eu", "default_queue_type": "quorum" });
    let cap = json!({ "pattern": "^jobs$", "priority": 3, "definition": { "max-length": 1 } });
    broker.admin.put("/api/vhosts/shop", shop).ok();
    broker.admin.put("/api/users/ana", json!({ "tags": "administrator", "password": "pä:ss" })).ok();
    broker.permit("ana", "shop", ["^jobs$", ".*", ""]);
    broker.admin.put("/api/policies/shop/cap", cap.clone()).ok();
    broker.admin.put("/api/policies/shop/gone", cap).ok();
    broker.admin.put("/api/vhosts/gone", json!({})).ok();
    let ana = broker.anonymous().login("ana", "pä:ss");
    for gone in ["/api/policies/shop/gone", "/api/vhosts/gone", "/api/users/guest"] {
        ana.delete(gone).ok();
    }
    let before = ana.get("/api/definitions").ok();
    drop(broker);

    let broker = Broker::of(Engine::open(&dir).unwrap());
    let ana = broker.anonymous().login("ana", "pä:ss");
    assert_eq!(ana.get("/api/definitions").ok(), before);
    assert_eq!(before["users"][0]["hashing_algorithm"], "leveret_password_hashing_argon2id");
    assert_eq!(broker.admin.get("/api/whoami").status, 401);
    ana.put("/api/queues/shop/jobs", json!({ "durable": true })).ok();
    let mut connection = broker.connect("ana", "pä:ss", "shop").unwrap();
    (0..2).for_each(|_| connection.publish("jobs").unwrap());
    let jobs = ana.get("/api/queues/shop/jobs?columns=type,policy,messages").ok();
    assert_eq!(jobs, json!({ "type": "quorum", "policy": "cap", "messages": 1 }));
    assert_eq!(connection.consume("jobs"), Err(403));
}

#[test]
fn a_first_user_takes_the_place_of_guest() {
    let broker = Broker::of(Engine::builder().first_user("root", "secret").in_memory().unwrap());
    assert_eq!(broker.admin.get("/api/whoami").status, 401);
    assert_eq!(
        broker.anonymous().login("root", "secret").get("/api/whoami").ok()["tags"],
        json!(["administrator"])
    );
    broker.connect("root", "secret", "/").unwrap();
}
