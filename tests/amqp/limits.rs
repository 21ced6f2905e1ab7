//! Each limit that a client can reach is a clear refusal, and other connections go on.

use leveret::internals::engine::owner_of;
use leveret::internals::{FrameKind, Method};
use leveret::{Engine, Table, Value};

use crate::client::{CHANNEL_CLOSE, CONNECTION_CLOSE, Login, Properties, eventually};
use crate::{Broker, one};

#[test]
fn a_body_over_the_limit_closes_the_channel_and_its_frames_are_dropped() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", "kept");
    client.send_publish("", "jobs", false).announce((16 << 20) + 1);
    client.send_frame(FrameKind::Body, &[0; 1000]).send_frame(FrameKind::Body, &[0; 1000]);
    let text = "message size 16777217 is larger than configured max size 16777216";
    assert_eq!(client.fails(406, text), (60, 40));
    client.send_publish("", "jobs", false).announce(u64::MAX).fails(406, "is larger than");
    assert_eq!(client.drain("jobs"), "kept");
}

#[test]
fn a_setting_raises_the_limit_on_bodies() {
    let broker = Broker::around(Engine::builder().max_body_size(17 << 20).in_memory().unwrap());
    let mut client = broker.client();
    client.fill("jobs", "");
    assert_eq!(client.publish("", "jobs", vec![1; 17 << 20]).get("jobs").body.len(), 17 << 20);
}

#[test]
fn unfinished_messages_on_many_channels_cannot_pass_the_memory_limit() {
    let broker = Broker::with_memory(40 << 20);
    let mut client = broker.client();
    client.fill("jobs", "");
    client.open_channel(2);
    client.open_channel(3);
    for channel in 1..=3 {
        client.on(channel).send_publish("", "jobs", false).announce(16 << 20);
    }
    client.fails(406, "unfinished messages would take more than 37748736 bytes");

    // Those that end, well or badly, make room again.
    for _ in 0..3 {
        client
            .send_publish("missing", "", false)
            .content(&Properties::default(), vec![0; 3 << 20])
            .fails(404, "");
        client.publish("", "nowhere", vec![0; 3 << 20]).call(CHANNEL_CLOSE);
        client.open_channel(3);
    }
}

#[test]
fn frames_and_channels_past_what_was_agreed_close_the_connection() {
    let broker = Broker::new();
    let small = Login { frame_max: 4096, channel_max: 2, ..Login::default() };
    let mut client = broker.client_as(&small);
    client.out.extend([3, 0, 1, 0xFF, 0xFF, 0xFF, 0xFF]);
    client.ends(501, "frame too large: 4294967295 bytes, and the limit is 4096");
    let mut client = broker.client_as(&small);
    client.open_channel(u16::MAX);
    client.on(2).send(Method::ChannelOpen).ends(530, "opened (2) has reached the negotiated channel_max (2)");

    let greedy = [
        (Login { frame_max: 4095, ..Login::default() }, "frame_max = 4095"),
        (Login { frame_max: 131_073, ..Login::default() }, "frame_max = 131073"),
        (Login { channel_max: 2048, ..Login::default() }, "channel_max = 2048"),
    ];
    for (login, words) in greedy {
        let mut client = broker.socket();
        client.log_in(&login);
        client.tune(&login);
        client.ends(530, words);
    }
}

#[test]
fn a_client_may_say_8_kib_about_itself() {
    let broker = Broker::new();
    broker.client_as(&Login { product: "x".repeat(8000).leak(), ..Login::default() }).sync();
    let mut client = broker.socket();
    client.log_in(&Login { product: "x".repeat(8192).leak(), ..Login::default() });
    client.ends(530, "the client's properties take more than 8192 bytes");
}

#[test]
fn tables_nest_64_deep_and_no_deeper() {
    let broker = Broker::new();
    let nested = |depth: usize| Properties::with((1..depth).fold(one("a", 1), |inner, _| one("a", inner)));
    broker.client().publish_with("", "", &nested(64), "").sync();
    broker.client().publish_with("", "", &nested(66), "").ends(501, "nested");
}

#[test]
fn times_priorities_and_names_in_arguments_have_limits() {
    let broker = Broker::new();
    let mut client = broker.client();
    let cases: [(&str, Value, &str); 3] = [
        ("x-message-ttl", 315_360_000_001_i64.into(), "from 0 to 315360000000"),
        ("x-max-priority", 256.into(), "from 0 to 255"),
        ("x-dead-letter-exchange", "x".repeat(256).into(), "at most 255 bytes"),
    ];
    for (name, value, words) in cases {
        client.send_declare("jobs", "", &one(name, value)).fails(406, words);
    }
    let late = Properties { expiration: Some("315360000001"), ..Properties::default() };
    client.publish_with("", "", &late, "").fails(406, "invalid expiration '315360000001'");
    assert_eq!(client.declare(&"x".repeat(255), "", &Table::new()).len(), 255);
}

#[test]
fn a_transaction_may_take_half_of_the_memory_limit() {
    let broker = Broker::with_memory(2 << 20);
    let mut client = broker.client();
    client.fill("jobs", "");
    client.call(Method::TxSelect);
    client.publish("", "jobs", vec![0; 600 << 10]).sync();
    client
        .publish("", "jobs", vec![0; 600 << 10])
        .fails(406, "take more than 1048576 bytes; commit more often");
    assert_eq!(client.drain("jobs"), "");
}

#[test]
fn a_connection_may_hold_half_of_the_memory_limit_unacked() {
    let broker = Broker::with_memory(2 << 20);
    let mut client = broker.client();
    client.fill("jobs", "");
    client.publish("", "jobs", vec![0; 1200 << 10]).publish("", "jobs", "next").get("jobs");
    client.send_get("jobs").fails(406, "ack some first");
    assert_eq!(broker.counts("jobs").ready, 2);
}

#[test]
fn a_connection_past_the_limit_is_told_so_and_the_open_ones_go_on() {
    let broker = Broker::with(Engine::in_memory(), |server| server.max_connections(2));
    let (mut first, mut second, mut third) = (broker.client(), broker.client(), broker.socket());
    third.log_in(&Login::default());
    third.tune(&Login::default());
    third.ends(530, "connection limit (2) is reached");
    drop(third);

    first.fill("jobs", "a");
    second.on(0).call(CONNECTION_CLOSE);
    assert_eq!(broker.client().drain("jobs"), "a");
}

#[test]
fn large_deliveries_and_the_frames_between_them_arrive_whole_and_in_order_before_a_close() {
    let broker = Broker::new();
    let bodies = [3 << 20, 5, (2 << 20) + 1, 1 << 20, 0]
        .map(|bytes| Vec::from_iter((0..bytes).map(|at| (at % 251) as u8)));
    let jobs = broker.engine.queue("jobs").declare().unwrap();
    for frame_max in [4096, 131_072] {
        let mut client = broker.client_as(&Login { frame_max, ..Login::default() });
        client.consume("jobs", "worker");
        jobs.publish_batch(bodies.clone()).unwrap();
        assert!(bodies.iter().all(|body| client.expect("basic.deliver").body == *body));
        client.ack(0, true).call(CHANNEL_CLOSE);

        jobs.publish_batch(bodies.clone()).unwrap();
        client.open_channel(1);
        (0..3).for_each(|_| _ = client.send_get("jobs"));
        client.send(Method::ChannelOpen);
        assert!(bodies[..3].iter().all(|body| client.expect("basic.get-ok").body == *body));
        client.ends(504, "second 'channel.open'");
        eventually(|| jobs.counts().unwrap().ready == 5);
        jobs.purge().unwrap();
    }
}

#[test]
fn output_that_a_client_does_not_read_counts_against_the_memory_limit_until_it_does() {
    let broker = Broker::new();
    let used = || owner_of(&broker.engine).services.meter.used();
    let mut client = broker.client();
    client.fill("jobs", "");
    client
        .publish("", "jobs", vec![0; 16 << 20])
        .send(Method::BasicGet { queue: b"jobs", no_ack: true })
        .flush();

    client.stream.peek(&mut [0]).unwrap();
    eventually(|| broker.counts("jobs").ready == 0 && used() > 1 << 20);
    client.expect("basic.get-ok");
    eventually(|| used() < 64 << 10);
}
