//! How the commands are told which broker to use, and how to log in.

use std::fs;

use serde_json::json;

use crate::process::Broker;

#[test]
fn the_options_of_rabbitmqs_urls_are_taken_and_a_misspelt_one_is_not() {
    let broker = Broker::new();
    let body = "x".repeat(20_000);
    for (command, scheme) in [("publish jobs --declare", "amqp"), ("status", "http")] {
        let run = |options| broker.feed(&format!("{command} --url {}?{options}", broker.url(scheme)), &body);
        run("connection_timeout=30000&channel_max=8&frame_max=4096&auth_mechanism=plain").ok();
        run("verify=verify_none&connection_attempts=3").ok();
        run("verify=verify_peer").fails(1, "use amqps://");
        run("connection_timeout=soon").fails(1, "in milliseconds");
        run("hartbeat=5").fails(1, "unknown option");
    }
    assert_eq!(broker.bodies("jobs"), format!("{body}\n{body}\n"));
}

#[test]
fn a_password_file_logs_in_however_its_line_ends() {
    let broker = Broker::new();
    broker.import(json!({
        "users": [{ "name": "ann", "password": "hunter2 /?", "tags": ["management"] }],
        "permissions": [{ "user": "ann", "vhost": "/", "configure": ".*", "write": ".*", "read": ".*" }],
    }));
    let run = |command: &str, scheme: &str, text: &str| {
        fs::write(broker.folder().join("secret"), text).unwrap();
        let address = broker.address(scheme).unwrap();
        broker.run(&format!("{command} --url {scheme}://ann@{address}?password_file=secret"))
    };
    for text in ["hunter2 /?", "hunter2 /?\r", "\u{feff}hunter2 /?\r\n\r\n"] {
        run("publish jobs one --declare", "amqp", text).ok();
    }
    run("queues", "http", "hunter2 /?\r").ok();
    run("queues", "http", "ann\rhunter2\r").fails(1, "secret must hold one line");
}

#[test]
fn a_refusal_says_whether_the_password_the_vhost_or_a_right_is_at_fault() {
    let mut broker = Broker::new();
    broker.import(json!({
        "users": [{ "name": "ann", "password": "hunter2", "tags": [] }],
        "permissions": [{ "user": "ann", "vhost": "/", "configure": "", "write": "", "read": "" }],
    }));
    broker.login = "ann:hunter2";
    broker.run("publish jobs one --declare").fails(1, "; check the user's rights");
    broker.run("publish jobs one --vhost absent").fails(1, "check the URL's vhost");
    broker.login = "ann:wrong";
    broker.run("publish jobs one").fails(1, "check the URL's user and password");
}
