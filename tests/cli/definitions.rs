//! Definitions, by command and at the start.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, symlink};

use serde_json::json;

use crate::process::{Broker, leveret, run, serve};

const SHOP: &str = r#"{
    "vhosts": [{ "name": "shop" }],
    "users": [{ "name": "ann", "password": "hunter2", "tags": ["management"] }],
    "permissions": [{ "user": "ann", "vhost": "shop", "configure": ".*", "write": ".*", "read": ".*" }],
    "queues": [
        { "vhost": "shop", "name": "orders", "durable": true },
        { "vhost": "shop", "name": "amq.log", "durable": true }
    ],
    "bindings": [
        { "vhost": "shop", "source": "amq.topic", "destination": "orders", "destination_type": "queue", "routing_key": "order.*" }
    ]
}"#;

#[test]
fn an_export_is_private_and_starts_another_broker_with_the_same_users_and_routes() {
    let old = Broker::new();
    let said = old.feed("definitions import -", format!("\u{feff}{}", SHOP.replace('\n', " \r\n\r\n"))).ok();
    assert!(said.contains("2 queues, 1 binding. Imported all but:\n- queue 'amq.log'"), "{said}");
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
fn an_export_through_a_link_is_private_too() {
    let broker = Broker::new();
    let [link, file] = ["link.json", "all.json"].map(|name| broker.folder().join(name));
    symlink(&file, link).unwrap();
    // The link dangles at first, and then leads to a longer file that anybody can read.
    for _ in 0..2 {
        broker.run("definitions export link.json").ok();
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0);
        assert_eq!(fs::read_to_string(&file).unwrap(), broker.run("definitions export").ok());
        fs::write(&file, "x".repeat(10_000)).unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o644)).unwrap();
    }
}

#[test]
fn a_vhost_in_the_url_confines_definitions_and_queues() {
    let broker = Broker::new();
    broker.feed("definitions import -", SHOP).ok();
    broker.declare("jobs", json!({}));
    let in_shop = |line: &str| format!("{line} --url {}/shop", broker.url("http"));

    broker
        .feed(&in_shop("definitions import -"), r#"{"queues": [{"name": "returns", "durable": true}]}"#)
        .ok();
    let export = broker.run(&in_shop("definitions export")).json();
    assert_eq!((export["queues"].as_array().unwrap().len(), export.get("users")), (2, None));
    assert_eq!(broker.run(&in_shop("queues --json")).json().as_array().unwrap().len(), 2);

    let all = broker.run(&in_shop("definitions export --all-vhosts")).ok();
    assert_eq!(all, broker.run("definitions export").ok());
    broker.feed(&in_shop("definitions import -"), &all).fails(1, "add --all-vhosts");
    broker.feed(&in_shop("definitions import - --all-vhosts"), &all).ok();
}

#[test]
fn a_dry_run_and_a_refused_strict_import_report_and_change_nothing() {
    let broker = Broker::new();
    broker.import(json!({ "users": [{ "name": "ann", "tags": [] }] }));
    let before = broker.run("definitions export").ok();
    let import = |flags: &str| broker.feed(&format!("definitions import - {flags}"), SHOP);

    let checked = import("--dry-run").ok();
    assert!(checked.contains("changed nothing") && checked.contains("Users gain rights:\n- "), "{checked}");
    assert_eq!(import("--dry-run --json").json()["dry_run"], true);
    assert!(import("--strict").fails(1, "400").contains("- queue 'amq.log'"));
    assert_eq!(broker.run("definitions export").ok(), before);

    assert!(import("").ok().contains("Users gain rights:\n- "));
    let clean = r#"{"queues": [{"vhost": "/", "name": "jobs", "durable": true}]}"#;
    assert_eq!(broker.feed("definitions import - --strict", clean).ok(), "Imported 1 queue.\n");
}

/// Runs `command` against a server that gives one request this answer. Returns the request's first line.
fn answered_with(answer: &'static str, command: &str, input: &str, complaint: &str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = leveret(&format!("{command} --url http://{}", listener.local_addr().unwrap()));
    let server = std::thread::spawn(move || {
        let mut socket = listener.accept().unwrap().0;
        let head: Vec<_> =
            BufReader::new(&socket).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let (status, body) = answer.split_once('|').unwrap();
        write!(
            socket,
            "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap();
        head[0].clone()
    });
    run(&mut command, input.as_bytes()).fails(1, complaint);
    server.join().unwrap()
}

#[test]
fn a_broker_that_would_ignore_the_flags_is_sent_nothing() {
    for answer in [r#"200 OK|[{"name": "quorum_queue", "state": "enabled"}]"#, "404 Not Found|"] {
        for flag in ["--dry-run", "--strict"] {
            let request =
                answered_with(answer, &format!("definitions import - {flag}"), SHOP, "nothing was sent");
            assert!(request.starts_with("GET "), "{request}");
        }
    }
}

#[test]
fn a_large_import_that_is_refused_unread_names_the_cause() {
    let large = SHOP.to_owned() + &" ".repeat(16 << 20);
    answered_with("401 Unauthorized|", "definitions import -", &large, "user and password");
    answered_with("413 Payload Too Large|<html>", "definitions import -", &large, "raise the limit");
    let mut broker = Broker::new();
    broker.login = "guest:hunter2";
    broker.feed("definitions import -", large).fails(1, "user and password");
}

#[test]
fn a_route_that_only_leveret_has_is_named_as_such() {
    answered_with("404 Not Found|", "health", "", "`health` Leveret's");
}

#[test]
fn an_answer_with_no_definitions_is_not_exported() {
    answered_with("200 OK|", "definitions export", "", "holds no definitions");
}

#[test]
fn a_malformed_file_is_named_and_stops_a_start() {
    let broker = Broker::new();
    fs::write(broker.folder().join("cut.json"), &SHOP[..100]).unwrap();
    broker.run("definitions import cut.json").fails(1, "cut.json is not JSON");
    run(serve("--in-memory --definitions cut.json").current_dir(broker.folder()), b"").fails(1, "cut.json");
}
