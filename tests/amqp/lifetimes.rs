//! Expiry, length limits, dead letters and delays, on a manual clock.

use std::time::Duration;

use leveret::{ManualClock, Table, Value};

use crate::client::{Properties, Reply, eventually};
use crate::{Broker, dying_into, one};

const SECOND: Duration = Duration::from_secs(1);

/// Each entry of `x-death`, as `queue reason count`.
fn deaths(letter: &Reply) -> Vec<String> {
    let Some(Value::Array(deaths)) = letter.header("x-death") else { panic!("no x-death") };
    let describe = |death: &Value| {
        let field = |name: &str| death.as_table().unwrap().get(name).unwrap();
        let Value::I64(count) = field("count") else { panic!("typed clients cast the count to a long") };
        format!("{} {} {count}", field("queue").as_str().unwrap(), field("reason").as_str().unwrap())
    };
    deaths.iter().map(describe).collect()
}

#[test]
fn the_shorter_of_the_queues_and_the_messages_time_to_live_counts() {
    let clock = ManualClock::new();
    let broker = Broker::with_clock(&clock);
    let mut client = broker.client();
    client.fill("dead", "");
    client.declare("jobs", "", &dying_into("dead").with("x-message-ttl", 5000));
    for (body, ms) in [("brief", "1000"), ("long", "9000")] {
        client.publish_with("", "jobs", &Properties { expiration: Some(ms), ..Properties::default() }, body);
    }
    client.consume("dead", "");

    clock.advance(2 * SECOND);
    assert_eq!((client.take(1), broker.counts("jobs").ready), ("brief".into(), 1));
    clock.advance(4 * SECOND);
    assert_eq!(deaths(&client.next()), ["jobs expired 1"]);
}

#[test]
fn an_unused_queue_expires() {
    let clock = ManualClock::new();
    let broker = Broker::with_clock(&clock);
    let mut client = broker.client();
    client.declare("brief", "", &one("x-expires", 3000));
    for _ in 0..2 {
        clock.advance(2 * SECOND);
        assert_eq!(client.drain("brief"), "");
    }
    clock.advance(4 * SECOND);
    eventually(|| broker.engine.find_queue("brief").is_err());
}

#[test]
fn the_overflow_mode_decides_which_message_goes_and_whether_it_is_dead_lettered() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("dead", "");
    for (mode, kept, dead) in
        [("drop-head", "b c", "a"), ("reject-publish", "a b", ""), ("reject-publish-dlx", "a b", "c")]
    {
        client.declare(mode, "", &dying_into("dead").with("x-max-length", 2).with("x-overflow", mode));
        assert_eq!(client.publish_all(mode, "a b c").drain(mode), kept);
        eventually(|| client.drain("dead") == dead);
    }
}

#[test]
fn a_retry_loop_counts_each_queue_and_reason() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.declare("jobs", "", &dying_into("wait"));
    client.declare("wait", "", &dying_into("jobs").with("x-message-ttl", 0));
    client.consume("jobs", "");
    client.publish("", "jobs", "a").take(1);
    client.reject(1, false).take(1);
    assert_eq!(deaths(&client.reject(2, false).next()), ["wait expired 2", "jobs rejected 2"]);
}

#[test]
fn only_the_branch_of_a_dead_letter_that_loops_is_cut() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.declare("jobs", "", &one("x-dead-letter-exchange", "amq.fanout").with("x-max-length", 1));
    client.fill("audit", "");
    client.bind("jobs", "amq.fanout", "");
    client.bind("audit", "amq.fanout", "");
    client.consume("audit", "");
    assert_eq!(client.publish_all("jobs", "a b").take(1), "a");
    assert_eq!(client.drain("jobs"), "b");
}

#[test]
fn a_quorum_queue_counts_deliveries_up_to_its_limit() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("dead", "");
    client.declare("jobs", "durable", &dying_into("dead").with("x-queue-type", "quorum"));
    client.consume("dead", "");
    client.publish("", "jobs", "poison");
    for count in 0..=20 {
        let delivery = client.get("jobs");
        assert_eq!(delivery.header("x-delivery-count").and_then(|count| count.as_i64()).unwrap_or(0), count);
        client.reject(delivery.tag(), true);
    }
    assert_eq!(deaths(&client.next()), ["jobs delivery_limit 1"]);
}

/// Celery writes a countdown in binary. A message waits in the queue of each bit that is set.
#[test]
fn celerys_chain_of_28_quorum_queues_delays_a_task() {
    let clock = ManualClock::new();
    let broker = Broker::with_clock(&clock);
    let mut client = broker.client();
    let level = |bit: u32| format!("celery_delayed_{bit}");
    client.exchange("delivery", "topic");
    for bit in 0..28 {
        let (name, below) = (level(bit), bit.checked_sub(1).map_or("delivery".into(), level));
        let arguments = one("x-queue-type", "quorum")
            .with("x-overflow", "reject-publish")
            .with("x-dead-letter-strategy", "at-least-once")
            .with("x-message-ttl", 1000_i64 << bit)
            .with("x-dead-letter-exchange", below.as_str());
        let above = "*.".repeat(27 - bit as usize);
        client.exchange(&name, "topic");
        client.declare(&name, "durable", &arguments);
        client.bind(&name, &name, &format!("{above}1.#"));
        let exchange = |name: &str| broker.engine.find_exchange(name).unwrap();
        exchange(&name).bind(&exchange(&below), format!("{above}0.#")).unwrap();
    }
    client.fill("celery", "");
    client.bind("celery", "delivery", "#.celery");
    client.consume("celery", "");

    client.publish(&level(27), &format!("{}celery", "1.".repeat(28)), "task").sync();
    for bit in (0..28).rev() {
        eventually(|| broker.counts(&level(bit)).ready == 1);
        clock.advance(SECOND * (1 << bit) + SECOND / 100);
    }

    assert_eq!(deaths(&client.next()).len(), 28);
}

#[test]
fn a_delaying_exchange_lets_messages_out_by_deadline() {
    let clock = ManualClock::new();
    let broker = Broker::with_clock(&clock);
    let mut client = broker.client();
    client
        .send_exchange("later", "x-delayed-message", "", &one("x-delayed-type", "fanout"))
        .ok("exchange.declare");
    client.fill("jobs", "");
    client.bind("jobs", "later", "");
    for (body, delay) in [("last", Value::from(2000)), ("second", "1000".into()), ("first", 0.into())] {
        client.publish_with("later", "", &Properties::with(one("x-delay", delay)), body);
    }
    assert_eq!(client.drain("jobs"), "first");
    client.consume("jobs", "");
    clock.advance(3 * SECOND);
    assert_eq!(client.take(2), "second last");
}

#[test]
fn a_consumer_that_times_out_is_cancelled_and_its_late_ack_is_harmless() {
    let clock = ManualClock::new();
    let broker = Broker::with_clock(&clock);
    let mut client = broker.client();
    client.declare("jobs", "", &Table::new());
    client.send_consume("jobs", "slow", "", &one("x-consumer-timeout", 1000)).ok("basic.consume");
    client.publish("", "jobs", "a").take(1);
    clock.advance(2 * SECOND);
    assert_eq!(client.expect("basic.cancel").consumer(), "slow");
    assert_eq!(client.ack(1, false).drain("jobs"), "a*");
}

#[test]
fn a_timeout_uses_up_an_attempt_only_of_the_oldest_delivery_that_a_client_holds() {
    let clock = ManualClock::new();
    let broker = Broker::with_clock(&clock);
    let mut client = broker.client();
    client.declare("jobs", "", &one("x-delivery-limit", 0));
    client.send_consume("jobs", "slow", "", &one("x-consumer-timeout", 1000)).ok("basic.consume");
    client.publish_all("jobs", "stuck b c").take(3);
    clock.advance(2 * SECOND);
    client.expect("basic.cancel");
    assert_eq!(client.drain("jobs"), "b* c*");
}

#[test]
fn a_burst_that_expires_at_once_reaches_a_consumer_with_credit_for_it() {
    let bodies = Vec::from_iter((0..1000).map(|number| number.to_string())).join(" ");
    for flags in ["", "no-ack"] {
        let broker = Broker::new();
        let mut client = broker.client();
        client.declare("jobs", "", &one("x-message-ttl", 0));
        client.qos(1000, false);
        client.send_consume("jobs", "", flags, &Table::new()).ok("basic.consume");
        assert_eq!(client.publish_all("jobs", &bodies).take(1000), bodies);
    }
}
