//! Who gets which message, and what acks, rejects and closes do with it.

use std::collections::BTreeSet;

use leveret::internals::Method;
use leveret::{Engine, LivePrefetch, Table};

use crate::client::{CHANNEL_CLOSE, Login, Properties, eventually};
use crate::{Broker, one};

#[test]
fn consumers_on_several_connections_take_turns() {
    let broker = Broker::new();
    let (mut first, mut second, mut publisher) = (broker.client(), broker.client(), broker.client());
    publisher.fill("jobs", "");
    first.consume("jobs", "");
    second.consume("jobs", "");
    publisher.publish_all("jobs", "0 1 2 3 4 5").flush();
    assert_eq!([first.take(3), second.take(3)], ["0 2 4", "1 3 5"]);
}

#[test]
fn each_of_a_connections_many_consumers_is_woken_for_its_own_queue() {
    let broker = Broker::new();
    let (mut client, mut publisher) = (broker.client(), broker.client());
    let names: Vec<String> = (0..100).map(|number| format!("q{number}")).collect();
    for name in &names {
        client.fill(name, "");
        client.consume(name, name);
    }
    for name in names.iter().rev() {
        publisher.publish("", name, "alone").flush();
        assert_eq!(client.expect("basic.deliver").consumer(), *name);
    }
    names.iter().fold(&mut publisher, |publisher, name| publisher.publish("", name, "together")).flush();
    let served: BTreeSet<String> = names.iter().map(|_| client.expect("basic.deliver").consumer()).collect();
    assert_eq!(served, BTreeSet::from_iter(names));
}

#[test]
fn prefetch_is_a_window_and_a_requeued_message_takes_its_own_place_in_it() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", "0 1 2 3 4");
    client.qos(2, false);
    client.consume("jobs", "");
    assert_eq!(client.take(2), "0 1");
    assert_eq!(broker.counts("jobs").ready, 3);
    assert_eq!(client.reject(1, true).take(1), "0*");
    assert_eq!(client.ack(3, true).take(2), "2 3");
}

#[test]
fn a_prefetch_size_limits_the_bytes_that_are_out() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", "aaa bbb ccc");
    client.call(Method::BasicQos { prefetch_size: 7, prefetch_count: 0, global: false });
    client.consume("jobs", "");
    assert_eq!((client.take(2), broker.counts("jobs").ready), ("aaa bbb".into(), 1));
    assert_eq!(client.ack(1, false).take(1), "ccc");
}

#[test]
fn a_global_prefetch_is_shared_by_the_consumers_of_transient_queues() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("left", "a");
    client.fill("right", "b");
    client.qos(1, true);
    client.consume("left", "");
    assert_eq!(client.take(1), "a");
    client.consume("right", "");
    assert_eq!(broker.counts("right").ready, 1);
    assert_eq!(client.ack(1, false).take(1), "b");
}

#[test]
fn a_global_prefetch_counts_what_was_out_before_it() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", "a");
    client.consume("jobs", "");
    assert_eq!(client.take(1), "a");
    client.qos(2, true);
    assert_eq!(client.publish_all("jobs", "b c d").take(1), "b");
    assert_eq!(broker.counts("jobs").ready, 2);
    assert_eq!(client.ack(1, false).take(1), "c");
    assert_eq!(broker.counts("jobs").ready, 1);
}

#[test]
fn a_new_prefetch_reaches_a_running_consumer_only_for_py_amqp_or_by_setting() {
    let cases = [
        (LivePrefetch::Auto, "pika", 2),
        (LivePrefetch::Auto, "py-amqp", 0),
        (LivePrefetch::Always, "pika", 0),
        (LivePrefetch::Never, "py-amqp", 2),
    ];
    for (when, product, left) in cases {
        let broker = Broker::with(Engine::in_memory(), |server| server.live_prefetch(when));
        let mut client = broker.client_as(&Login { product, ..Login::default() });
        client.fill("jobs", "0 1 2");
        client.qos(1, false);
        client.consume("jobs", "");
        client.take(1);
        client.qos(3, false);
        assert_eq!(broker.counts("jobs").ready, left, "{when:?} for {product}");
    }
}

#[test]
fn acks_in_the_same_packet_as_a_close_count() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", "0 1 2 3 4");
    client.consume("jobs", "");
    client.take(5);
    client.ack(2, true).ack(4, false).call(CHANNEL_CLOSE);
    assert_eq!(broker.client().drain("jobs"), "2* 4*");
}

#[test]
fn a_write_that_fails_in_mid_delivery_requeues_the_message_once() {
    let broker = Broker::new();
    let (mut publisher, mut worker) = (broker.client(), broker.client());
    let body = vec![7; 12 << 20];
    publisher.fill("jobs", "");
    publisher.publish("", "jobs", &body).sync();
    worker.consume("jobs", "");
    worker.frame();

    // The body is larger than the sockets' buffers, and closing with input unread resets the connection.
    worker.send(CHANNEL_CLOSE).flush();
    drop(worker);

    eventually(|| broker.counts("jobs").consumers == 0);
    assert!(publisher.get("jobs").body == body);
    assert_eq!(publisher.drain("jobs"), "");
}

/// With a scan for each ack, this would take five billion steps and outlast the client's patience.
#[test]
fn a_hundred_thousand_deliveries_can_be_acked_in_reverse() {
    const COUNT: u64 = 100_000;
    let broker = Broker::new();
    let jobs = broker.engine.queue("jobs").declare().unwrap();
    jobs.publish_batch((0..COUNT).map(|_| "")).unwrap();
    let mut client = broker.client();
    client.consume("jobs", "");
    client.take(COUNT as usize);

    (1..=COUNT).rev().fold(&mut client, |client, tag| client.ack(tag, false)).call(CHANNEL_CLOSE);

    let counts = jobs.counts().unwrap();
    assert_eq!((counts.ready, counts.unacked), (0, 0));
}

#[test]
fn a_generated_tag_never_meets_one_that_the_client_chose() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", "");
    let first = client.consume("jobs", "");
    assert!(first.starts_with("amq.ctag-"));
    let stem = &first[..first.len() - 1];
    let guesses = ('-'..='z').map(|last| format!("{stem}{last}")).filter(|guess| *guess != first);
    let mut tags: Vec<String> = guesses.map(|guess| client.consume("jobs", &guess)).collect();
    for _ in 0..100 {
        let tag = client.consume("jobs", "");
        assert!(!tags.contains(&tag) && tag != first);
        tags.push(tag);
    }
    client.send_consume("jobs", &first, "", &Table::new()).ends(530, "attempt to reuse consumer tag");
}

#[test]
fn a_tag_that_is_not_outstanding_is_406_and_the_rest_is_requeued() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", "a b");
    client.get("jobs");
    client.get("jobs");
    assert_eq!(client.ack(1, false).ack(1, false).fails(406, "unknown delivery tag 1"), (60, 80));
    assert_eq!(client.drain("jobs"), "b*");
}

#[test]
fn a_cancel_leaves_deliveries_out_until_a_nack_or_recover_returns_them_in_order() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", "0 1 2");
    client.consume("jobs", "worker");
    client.take(3);
    client.call(Method::BasicCancel { consumer_tag: b"worker", no_wait: false });
    assert_eq!(client.drain("jobs"), "");
    client.publish("", "jobs", "3").send(Method::BasicNack {
        delivery_tag: 2,
        multiple: true,
        requeue: true,
    });
    client.call(Method::BasicRecover { requeue: true });
    assert_eq!(client.drain("jobs"), "0* 1* 2* 3");
}

#[test]
fn a_paused_channel_gets_nothing_until_it_flows_again() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", "");
    client.consume("jobs", "");
    client.call(Method::ChannelFlow { active: false });
    client.publish("", "jobs", "a").sync();
    assert_eq!(broker.counts("jobs").ready, 1);
    client.call(Method::ChannelFlow { active: true });
    assert_eq!(client.take(1), "a");
}

#[test]
fn higher_priorities_go_first_among_messages_and_among_consumers() {
    let broker = Broker::new();
    let (mut low, mut high) = (broker.client(), broker.client());
    low.declare("jobs", "", &one("x-max-priority", 5));
    for (body, priority) in [("c", 0), ("a", 5), ("b", 200)] {
        low.publish_with("", "jobs", &Properties { priority: Some(priority), ..Properties::default() }, body);
    }
    assert_eq!(low.drain("jobs"), "a b c");

    low.consume("jobs", "");
    high.qos(2, false);
    high.send_consume("jobs", "", "", &one("x-priority", 1)).ok("basic.consume");
    low.publish_all("jobs", "0 1 2");
    assert_eq!([low.take(1), high.take(2)], ["2", "0 1"]);
}

#[test]
fn the_standby_takes_over_from_a_single_active_consumer_that_dies() {
    let broker = Broker::new();
    let (mut active, mut standby) = (broker.client(), broker.client());
    active.declare("jobs", "", &one("x-single-active-consumer", true));
    active.consume("jobs", "");
    standby.consume("jobs", "");
    assert_eq!(active.publish_all("jobs", "0 1").take(2), "0 1");
    drop(active);
    assert_eq!(standby.take(2), "0* 1*");
}

#[test]
fn an_exclusive_consumer_keeps_others_out() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", "");
    client.send_consume("jobs", "", "exclusive", &Table::new()).ok("basic.consume");
    broker.client().send_consume("jobs", "", "", &Table::new()).fails(403, "in exclusive use");
}

#[test]
fn a_shared_prefetch_counts_deliveries_that_were_on_their_way_when_it_was_set() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", "a b c");
    client.send_consume("jobs", "worker", "", &Table::new());
    client.send(Method::BasicQos { prefetch_size: 0, prefetch_count: 2, global: true });
    (0..5).for_each(|_| drop(client.next()));

    client.publish("", "jobs", "d").ack(1, false).sync();

    assert_eq!(broker.counts("jobs").ready, 1);
    assert_eq!(client.ack(2, false).take(1), "d");
}

#[test]
fn small_deliveries_that_are_nearly_alike_each_keep_what_is_their_own() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", "");
    for exchange in ["a", "b", "ab"] {
        client.exchange(exchange, "fanout");
        client.bind("jobs", exchange, "");
    }
    let mut random = fastrand::Rng::with_seed(1);
    let mut choices = [0; 4];
    let mut sent = Vec::new();
    for number in 0..2000_u16 {
        choices[random.usize(..4)] = random.usize(..4);
        let (exchange, key) = (["a", "b", "ab", "a"][choices[0]], ["", "b", "c", "bc"][choices[1]]);
        let properties = Properties {
            persistent: choices[2] == 1,
            priority: [None, None, Some(1), Some(2)][choices[2]],
            ..Properties::default()
        };
        let body = number.to_be_bytes().repeat([0, 1, 2, 20][choices[3]]);
        client.send_publish(exchange, key, false).content(&properties, &body);
        sent.push((exchange, key, body));
    }
    // Fetches are framed one by one, so they show what the properties should be.
    let fetched: Vec<_> = sent.iter().map(|_| client.get("jobs").properties).collect();
    client.send(Method::BasicRecover { requeue: true }).expect("basic.recover-ok");

    client.send_consume("jobs", "", "no-ack", &Table::new()).ok("basic.consume");
    for (tag, ((exchange, key, body), properties)) in (2001..).zip(sent.into_iter().zip(fetched)) {
        let reply = client.next();
        let Method::BasicDeliver { delivery_tag, exchange: from, routing_key, .. } = reply.method() else {
            panic!("not a delivery")
        };
        assert_eq!((delivery_tag, from, routing_key), (tag, exchange.as_bytes(), key.as_bytes()));
        assert_eq!((reply.properties, reply.body), (properties, body));
    }
}

#[test]
fn only_the_requeued_among_like_deliveries_are_marked() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", "0 1 2 3");
    let (first, second) = (client.get("jobs").tag(), client.get("jobs").tag());
    client.reject(first, true).reject(second, true);
    client.send_consume("jobs", "", "no-ack", &Table::new()).ok("basic.consume");
    assert_eq!(client.take(4), "0* 1* 2 3");
}

#[test]
fn scattered_acks_among_new_deliveries_each_settle_their_own() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", &(1..=600).map(|number| number.to_string()).collect::<Vec<_>>().join(" "));
    let mut random = fastrand::Rng::with_seed(1);
    let mut held = Vec::new();
    for _ in 0..600 {
        held.push(client.get("jobs").tag());
        // The first is never acked, so the holes behind it pile up.
        if held.len() > 20 {
            client.ack(held.remove(random.usize(1..held.len())), false);
        }
    }
    client.call(Method::BasicRecover { requeue: true });
    assert_eq!(client.drain("jobs"), held.iter().map(|tag| format!("{tag}*")).collect::<Vec<_>>().join(" "));
}
