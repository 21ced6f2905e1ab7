//! The history, through `lengths_age` and `msg_rates_age`.

use std::time::{Duration, UNIX_EPOCH};

use leveret::{Engine, ExchangeKind, ManualClock};
use serde_json::{Value as Json, json};

use crate::{Broker, EVERYTHING, column, eventually};

const LENGTHS: &str = "lengths_age=15&lengths_incr=5";
const RATES: &str = "msg_rates_age=15&msg_rates_incr=5";

/// A broker whose clock stands just before a step of the history, so that the sampler has hardly any wait.
fn broker_before_a_step() -> (Broker, ManualClock) {
    let clock = ManualClock::new();
    let past_step_us = clock.now().duration_since(UNIX_EPOCH).unwrap().as_micros() % 5_000_000;
    clock.advance(Duration::from_micros(9_999_000 - past_step_us as u64));
    (Broker::of(Engine::builder().clock(&clock).in_memory().unwrap()), clock)
}

fn samples(details: &Json) -> Json {
    column(&details["samples"], "sample")
}

/// Lets steps pass until the history says that the broker holds `messages`.
fn pass_step(broker: &Broker, clock: &ManualClock, messages: u64) {
    eventually(|| {
        clock.advance(Duration::from_secs(5));
        let overview = broker.admin.get(&format!("/api/overview?{LENGTHS}")).ok();
        samples(&overview["queue_totals"]["messages_details"])[0] == messages
    });
}

#[test]
fn every_subject_tells_what_it_held_and_did() {
    let (broker, clock) = broker_before_a_step();
    let jobs = broker.filled("jobs", 0);
    let inbound = broker.engine.exchange("in", ExchangeKind::Fanout).declare().unwrap();
    inbound.bind(&jobs, "").unwrap();
    let ana = broker.user("ana", "management");
    broker.permit("ana", "%2F", EVERYTHING);
    (0..7).for_each(|_| assert_eq!(inbound.publish("", "job").unwrap(), 1));
    pass_step(&broker, &clock, 7);
    clock.advance(Duration::from_secs(3600));
    jobs.get().unwrap().unwrap().ack();
    pass_step(&broker, &clock, 6);

    let range = "lengths_age=86400&lengths_incr=600&msg_rates_age=86400&msg_rates_incr=600";
    clock.advance(Duration::from_secs(1800));
    for (client, path, lengths, published) in [
        (&broker.admin, "overview", "/queue_totals/messages_details", "/message_stats/publish_details"),
        (&ana, "overview", "/queue_totals/messages_ready_details", "/message_stats/enqueue_details"),
        (&broker.admin, "vhosts/%2F", "/messages_details", "/message_stats/publish_details"),
        (&ana, "queues", "/0/messages_details", "/0/message_stats/publish_details"),
        (&ana, "queues/%2F/jobs", "/messages_ready_details", "/message_stats/publish_details"),
        (&ana, "exchanges/%2F/in", "", "/message_stats/publish_out_details"),
    ] {
        let answer = client.get(&format!("/api/{path}?{range}")).ok();
        let changes = |pointer: &str| {
            let mut all = samples(answer.pointer(pointer).unwrap()).as_array().unwrap().clone();
            assert_eq!(all.len(), 145);
            all.dedup();
            Json::from(all)
        };
        assert_eq!(changes(published), json!([7, 0]), "{path}");
        if !lengths.is_empty() {
            assert_eq!(changes(lengths), json!([6, 7, 0]), "{path}");
        }
    }
}

#[test]
fn samples_come_newest_first_on_whole_steps_with_their_averages() {
    let (broker, clock) = broker_before_a_step();
    broker.filled("jobs", 6);
    let newest_ms = clock.now().duration_since(UNIX_EPOCH).unwrap().as_millis() as u64 + 1;

    let queue = broker.queue(&format!("jobs?{LENGTHS}"));

    let details = &queue["messages_details"];
    assert_eq!(
        column(&details["samples"], "timestamp"),
        json!([0, 5000, 10_000, 15_000].map(|ms| newest_ms - ms))
    );
    assert_eq!(
        (samples(details), &details["avg"], &details["avg_rate"]),
        (json!([6, 0, 0, 0]), &json!(1.5), &json!(0.4))
    );
    assert_eq!(queue["message_stats"]["publish_details"].get("samples"), None);
    assert_eq!(broker.queue(&format!("jobs?{RATES}"))["messages_details"].get("samples"), None);
}

#[test]
fn a_range_needs_both_numbers_and_has_a_limit() {
    let broker = Broker::new();
    let overview = |query: &str| broker.admin.get(&format!("/api/overview?{query}"));
    assert_eq!(overview("lengths_age=60").ok()["queue_totals"]["messages_details"], json!({ "rate": 0.0 }));
    overview("lengths_age=0&lengths_incr=5").fails(400, "Invalid range parameters: age 0, incr 5");
    overview("msg_rates_age=86400&msg_rates_incr=5").fails(400, "at most 1500 samples");
    overview("lengths_age=4000000000&lengths_incr=4000000").ok();
}
