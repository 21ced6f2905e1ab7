//! `consume`: a message leaves the queue only when its reader has it, and as one record.

use std::fs::{self, File};
use std::io::Read;

use rustix::process::Signal;
use serde_json::json;

use crate::process::{Broker, Running, numbers, run};

/// Starts `consume jobs`, and reads exactly `text` from it.
fn consumer_that_has_printed(broker: &Broker, text: &str) -> Running {
    let mut consumer = Running(broker.command("consume jobs").spawn().unwrap());
    let mut read = vec![0; text.len()];
    consumer.0.stdout.as_mut().unwrap().read_exact(&mut read).unwrap();
    assert_eq!(read, text.as_bytes());
    consumer
}

fn close_pipe(mut consumer: Running) -> Option<i32> {
    consumer.0.stdout = None;
    consumer.0.wait().unwrap().code()
}

#[test]
fn what_a_reader_never_read_stays_in_the_queue_with_all_its_attempts() {
    let broker = Broker::new();
    broker.declare("jobs", json!({ "x-delivery-limit": 1 }));
    broker.feed("publish jobs", numbers(0..1000)).ok();
    for job in 0..3 {
        assert_eq!(close_pipe(consumer_that_has_printed(&broker, &numbers(job..job + 1))), Some(1));
    }
    assert!(broker.bodies("jobs") == numbers(3..1000));
}

#[test]
fn a_reader_with_a_large_buffer_gets_one_message_a_read() {
    let broker = Broker::new();
    broker.feed("publish jobs --declare", numbers(0..100)).ok();
    let mut consumer = consumer_that_has_printed(&broker, "");
    assert_eq!(consumer.0.stdout.as_mut().unwrap().read(&mut [0; 8192]).unwrap(), 2);
    close_pipe(consumer);
    assert_eq!(broker.bodies("jobs"), numbers(1..100));
}

#[test]
fn a_message_that_was_read_in_part_stays() {
    let broker = Broker::new();
    broker.feed("publish jobs --declare", "one\ntwo\n").ok();
    close_pipe(consumer_that_has_printed(&broker, "one\ntw"));
    assert_eq!(broker.bodies("jobs"), "two\n");
}

#[test]
fn ctrl_c_does_not_wait_for_a_busy_reader_or_ack_what_it_has_not_read() {
    let broker = Broker::new();
    broker.feed("publish jobs --declare", numbers(0..50)).ok();
    let mut consumer = consumer_that_has_printed(&broker, &numbers(0..5));
    consumer.signal(Signal::INT);
    assert_eq!(consumer.0.wait().unwrap().code(), Some(0));
    assert_eq!(broker.bodies("jobs"), numbers(5..50));
}

#[test]
fn a_count_is_reached_on_a_queue_that_is_ordered_by_key() {
    let broker = Broker::new();
    broker.declare("jobs", json!({ "x-group-header": "key" }));
    broker.feed("publish jobs -H key=a", numbers(0..30)).ok();
    assert_eq!(broker.run("consume jobs -n 20 --idle 20s").ok(), numbers(0..20));
    assert_eq!(broker.bodies("jobs"), numbers(20..30));
    assert_eq!(broker.ready("jobs")[0]["redelivered"], false);
}

#[test]
fn a_body_with_a_line_break_never_comes_out_as_several_lines() {
    let broker = Broker::new();
    for body in ["one\n", "two\nlines", "carriage\rreturn", "nul\0"] {
        broker.feed("publish jobs --declare --whole", body).ok();
    }
    assert_eq!(broker.run("consume jobs -n 4").fails(1, "has a line break, so it stays"), "one\n");
    assert_eq!(broker.run("consume jobs --whole").ok(), "two\nlines");
    assert_eq!(broker.run("consume jobs -n 1").fails(1, "has a line break"), "");
    assert_eq!(broker.run("consume jobs -n 2 --null").fails(1, "has a NUL"), "carriage\rreturn\0");
    assert_eq!(broker.bodies("jobs"), "nul\0\n");
}

#[test]
fn long_bodies_reach_a_pipe_and_a_file_alike() {
    let broker = Broker::new();
    let lines: String = [4095, 4096, 5 << 20, 1, 70_000].map(|length| "x".repeat(length) + "\n").concat();
    broker.feed("publish jobs --declare", lines.repeat(2)).ok();
    assert!(broker.run("consume jobs -n 5").ok() == lines);
    let path = broker.folder().join("out");
    run(broker.command("consume jobs -n 5").stdout(File::create(&path).unwrap()), b"").ok();
    assert!(fs::read_to_string(path).unwrap() == lines);
    assert_eq!(broker.bodies("jobs"), "");
}

#[test]
fn a_stream_is_read_from_an_offset_or_from_where_a_group_stopped() {
    let broker = Broker::new();
    broker.declare("log", json!({ "x-queue-type": "stream" }));
    broker.feed("publish log", numbers(0..10)).ok();

    assert_eq!(broker.run("consume log --offset 7 --count 50 --idle 1s").ok(), numbers(7..10));
    for first in [0, 3] {
        assert_eq!(
            broker.run("consume log --offset first --group billing --count 3").ok(),
            numbers(first..first + 3)
        );
    }
    let listed = broker.run("queues").ok();
    let groups = Vec::from_iter(listed.lines().last().unwrap().split_whitespace());
    assert_eq!(groups, ["/", "log", "billing", "6", "4", "0"]);
    broker.run("consume log --offset soon").fails(1, "x-stream-offset");
}

#[test]
fn perf_appends_to_a_stream_and_replays_it_beside_a_bystander() {
    let broker = Broker::new();
    assert_eq!(broker.run("perf append --count 300 --json").json()["messages"], 300);

    let figures = broker.run("perf bystander --count 1500 --json").json();

    assert!(
        figures["messages"] == 1500 && figures["p50_us"].is_number() && figures["usual_p50_us"].is_number()
    );
    assert_eq!(broker.run("queues").ok(), "No queues.\n");
}
