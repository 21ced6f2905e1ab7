//! Definitions, by command and at the start.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::process::{Broker, run, serve};

const SHOP: &str = r#"{
    "vhosts": [{ "name": "shop" }],
    "users": [{ "name": "ann", "password": "hunter2", "tags": ["management"] }],
    "permissions": [{ "user": "ann", "vhost": "shop", "configure": ".*", "write": ".*", "read": ".*" }],
    "queues": [
        { "vhost": "shop", "name": "orders", "durable": true },
        { "vhost": "shop", "name": "log", "durable": true, "arguments": { "x-queue-type": "stream" } }
    ],
    "bindings": [
        { "vhost": "shop", "source": "amq.topic", "destination": "orders", "destination_type": "queue", "routing_key": "order.*" }
    ]
}"#;

#[test]
fn an_export_is_private_and_starts_another_broker_with_the_same_users_and_routes() {
    let old = Broker::new();
    let said = old.feed("definitions import -", format!("\u{feff}{}", SHOP.replace('\n', " \r\n\r\n"))).ok();
    assert!(said.contains("2 queues, 1 binding. Imported all but:\n- queue 'log'"), "{said}");
    assert!(old.run("definitions export all.json").ok().starts_with("Wrote 2 users, 2 vhosts"));
    let file = old.folder().join("all.json");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0);
    assert_eq!(old.run("definitions export").ok(), fs::read_to_string(&file).unwrap());

    let mut new = Broker::start(serve("--in-memory --definitions").arg(&file));
    new.login = "ann:hunter2";
    new.run("publish order.paid 42 --exchange amq.topic --vhost shop").ok();
    assert_eq!(new.run("peek orders --vhost shop --json").json()["payload"], "42");
    assert!(!new.run("status").ok().contains("Memory"));
    new.run("definitions export").fails(1, "Not administrator user");
}

#[test]
fn one_vhost_can_be_copied_into_another() {
    let broker = Broker::new();
    assert_eq!(
        broker.feed("definitions import - --json", SHOP).json()["skipped"].as_array().unwrap().len(),
        1
    );
    broker.feed("definitions import - --vhost /", broker.run("definitions export --vhost shop").ok()).ok();
    assert_eq!(broker.run("queues --vhost / --json").json()[0]["name"], "orders");
}

#[test]
fn a_malformed_file_is_named_and_stops_a_start() {
    let broker = Broker::new();
    fs::write(broker.folder().join("cut.json"), &SHOP[..100]).unwrap();
    broker.run("definitions import cut.json").fails(1, "cut.json is not JSON");
    run(serve("--in-memory --definitions cut.json").current_dir(broker.folder()), b"").fails(1, "cut.json");
}
