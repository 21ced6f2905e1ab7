//! `leveret shovels`, and shovels between processes.

use std::time::{Duration, Instant};

use crate::authority::Authority;
use crate::process::{Broker, numbers, serve};

/// Waits until the table of shovels has `words`, and returns it.
#[track_caller]
fn listed(broker: &Broker, words: &str) -> String {
    let started = Instant::now();
    loop {
        let table = broker.run("shovels").ok();
        if table.contains(words) {
            return table;
        }
        assert!(started.elapsed() < Duration::from_secs(60), "{table}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn a_shovel_pulls_over_tls_says_why_it_is_down_and_shows_no_password() {
    let (authority, stranger) = (Authority::new(), Authority::new());
    let mut command = serve("--in-memory --default-user ann --amqps 127.0.0.1:0 --tls-cert");
    let mut far =
        Broker::start(command.arg(authority.issue("broker")).env("LEVERET_DEFAULT_PASS", "hunter2"));
    far.login = "ann:hunter2";
    far.feed("publish jobs --declare", numbers(0..500)).ok();
    let near = Broker::start(serve("--in-memory").env("LEVERET_LOG_LEVEL", "debug"));
    assert_eq!(near.run("shovels").ok(), "No shovels.\n");
    let set = |uri: String, trusted: &Authority| {
        let keys = "src-queue=jobs dest-uri=amqp:// dest-queue=1 src-prefetch-count=50 dest-queue-args={}";
        near.run(&format!("shovels set pull {keys} src-uri={uri}cacertfile={}", trusted.pem.display())).ok();
    };

    set(format!("{}?", far.url("amqps")), &stranger);
    let down = listed(&near, "down");
    assert!(down.contains("source: TLS with 127.0.0.1") && !down.contains("hunter2"), "{down}");

    let password = near.folder().join("password");
    std::fs::write(&password, "wrong\n").unwrap();
    set(
        format!("amqps://ann@{}?password_file={}&", far.address("amqps").unwrap(), password.display()),
        &authority,
    );
    listed(&near, "check the URL's user and password");
    std::fs::write(&password, "\u{FEFF}hunter2\r\n").unwrap();
    near.run("shovels restart pull").ok();
    listed(&near, "running");
    assert_eq!(near.run("consume 1 -n 500").ok(), numbers(0..500));

    near.run(&format!("shovels set pull {}", far.url("amqps"))).fails(1, "KEY=VALUE");
    near.run("shovels delete pull").ok();
    near.run("shovels delete pull").fails(1, "there is no shovel 'pull'");
    assert_eq!(far.bodies("jobs"), "");
    let log = near.stop();
    assert!(log.contains("a shovel is down") && !log.contains("hunter2"), "{log}");
}
