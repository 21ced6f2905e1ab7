//! `publish`, `consume`, `peek`, `purge` and `queues`, together.

use std::io::{BufRead, BufReader, Write};

use rustix::process::Signal;
use serde_json::json;

use crate::process::{Broker, Running, numbers};

#[test]
fn lines_come_out_as_they_went_in() {
    let broker = Broker::new();
    assert_eq!(
        broker.feed("publish jobs --declare", numbers(0..20_000)).ok(),
        "Published 20,000 messages.\n"
    );
    assert!(broker.run("consume jobs --count 20000").ok() == numbers(0..20_000));
    assert_eq!(broker.run("queues --json").json()[0]["messages"], 0);
}

#[test]
fn input_reads_the_same_however_it_was_saved() {
    let broker = Broker::new();
    assert_eq!(
        broker.feed("publish jobs --declare --json", "\u{feff}one\r\n\r\n  \r\n two \r\nthree").json()["published"],
        3
    );
    assert_eq!(broker.run("consume jobs -n 3").ok(), "one\n two \nthree\n");
}

#[test]
fn a_count_leaves_the_rest_untouched() {
    let broker = Broker::new();
    broker.feed("publish jobs --declare", numbers(0..30)).ok();
    assert_eq!(broker.run("consume jobs -n 10 --prefetch 4").ok(), numbers(0..10));
    let next = broker.run("peek jobs -n 1 --json").json();
    assert_eq!(
        [&next["payload"], &next["redelivered"], &next["message_count"]],
        [&json!("10"), &json!(false), &json!(19)]
    );
}

#[test]
fn consume_and_peek_describe_a_message_alike() {
    let broker = Broker::new();
    let flags = "--declare --whole -H tenant=a=b --content-type image/png --priority 3 --expiration 1h";
    broker.feed(&format!("publish jobs {flags}"), b"\xff\n\0").ok();
    let mut peeked = broker.run("peek jobs --json").json();
    peeked.as_object_mut().unwrap().remove("message_count");
    let properties = json!({
        "content_type": "image/png", "expiration": "3600000", "delivery_mode": 2, "priority": 3,
        "headers": { "tenant": "a=b" },
    });
    assert_eq!((&peeked["payload"], &peeked["properties"]), (&json!("/woA"), &properties));
    assert_eq!(broker.run("consume jobs -n 1 --json").json(), peeked);
}

#[test]
fn a_line_passes_through_before_the_input_ends_and_ctrl_c_acks_it() {
    let broker = Broker::new();
    broker.run("publish jobs --declare").ok();
    let [mut publisher, mut consumer] =
        ["publish jobs", "consume jobs"].map(|line| Running(broker.command(line).spawn().unwrap()));
    publisher.0.stdin.as_mut().unwrap().write_all(b"one\ntw").unwrap();
    let mut line = String::new();
    BufReader::new(consumer.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();

    consumer.signal(Signal::INT);
    assert_eq!((&*line, consumer.0.wait().unwrap().code()), ("one\n", Some(0)));
    assert_eq!(broker.run("consume jobs --idle 10ms").ok(), "");
}

#[test]
fn a_message_that_cannot_be_printed_stays_in_the_queue() {
    let broker = Broker::new();
    broker.run("publish jobs one --declare").ok();
    let mut command = broker.command("consume jobs -n 1");
    crate::process::run(command.stdout(broken_pipe()), b"").fails(1, "stays in the queue");
    assert_eq!(broker.run("consume jobs -n 1").ok(), "one\n");
}

#[test]
fn a_listing_whose_reader_has_gone_fails_without_a_word() {
    let broker = Broker::new();
    broker.run("publish jobs one --declare").ok();
    for listing in ["queues", "peek jobs", "definitions export", "completions bash"] {
        let output = broker.command(listing).stdout(broken_pipe()).output().unwrap();
        assert_eq!((output.status.code(), String::from_utf8_lossy(&output.stderr)), (Some(1), "".into()));
    }
}

fn broken_pipe() -> std::io::PipeWriter {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    // Another test's child may hold the reading end for a moment, so the pipe is filled until it breaks.
    while (&writer).write_all(&[0; 4096]).is_ok() {}
    writer
}

#[test]
fn a_message_that_no_queue_takes_is_a_failure() {
    let broker = Broker::new();
    let short = json!({ "vhost": "/", "name": "short", "arguments": { "x-max-length": 2, "x-overflow": "reject-publish" } });
    broker.feed("definitions import -", json!({ "queues": [short] }).to_string()).ok();

    assert_eq!(broker.run("publish jobs one").fails(1, "there is no queue 'jobs'"), "");
    broker.run("publish key one --exchange amq.topic").fails(1, "routes 'key' to no queue");
    broker.run("publish key one --exchange absent").fails(1, "no exchange 'absent'");
    assert_eq!(
        broker.feed("publish short", "1\n2\n3\n").fails(1, "refused 1 message"),
        "Published 2 messages.\n"
    );
    for command in ["consume", "peek", "purge"] {
        broker.run(&format!("{command} jobs")).fails(1, "no queue 'jobs'");
    }
    broker.run("queues --vhost absent").fails(1, "no vhost 'absent'");
}

#[test]
fn peek_takes_nothing_and_purge_takes_all() {
    let broker = Broker::new();
    broker.feed("publish a/b%c --declare", "one\n\x1b[2Jtwo\nthree\n").ok();
    let table =
        "#  ROUTING KEY  BYTES  BODY\n2  a/b%c            7  \\u{1b}[2Jtwo\n3  a/b%c            5  three\n";
    assert_eq!(broker.run("peek a/b%c --offset 1").ok(), table);
    assert_eq!(broker.run("purge a/b%c").ok(), "Purged 3 messages from 'a/b%c'.\n");
    assert_eq!(broker.run("peek a/b%c").ok(), "No messages.\n");
}

#[test]
fn queues_says_what_messages_wait_for() {
    let broker = Broker::new();
    assert_eq!(broker.run("queues").ok(), "No queues.\n");
    broker.run("publish jobs one --declare").ok();
    broker.run("publish later --declare").ok();
    let table = broker.run("queues").ok();
    let rows: Vec<Vec<&str>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
    assert_eq!([&rows[1][..6], &rows[1][8..]].concat(), ["/", "jobs", "1", "0", "0", "0", "a", "consumer"]);
    assert_eq!([&rows[2][..6], &rows[2][8..]].concat(), ["/", "later", "0", "0", "0", "0"]);
    assert_eq!(broker.run("queues LAT --json").json().as_array().unwrap().len(), 1);
}

#[test]
fn a_delay_holds_a_message_in_a_delaying_exchange() {
    let broker = Broker::new();
    let definitions = json!({
        "exchanges": [{ "name": "later", "type": "x-delayed-message", "arguments": { "x-delayed-type": "fanout" } }],
        "queues": [{ "name": "jobs" }],
        "bindings": [{ "source": "later", "destination": "jobs", "destination_type": "queue", "routing_key": "" }],
    });
    broker.feed("definitions import - --vhost /", definitions.to_string()).ok();
    broker.run("publish key late --exchange later --delay 1h").ok();
    broker.run("publish key soon --exchange later --delay 1ms").ok();
    assert_eq!(broker.run("consume jobs -n 1").ok(), "soon\n");
    broker.run("publish jobs late --delay 1h").fails(2, "--exchange");
}
