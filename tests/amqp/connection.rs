//! Opening and closing connections and channels, heartbeats, and frames that are wrong.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use leveret::internals::{FrameKind, Method, table};
use leveret::{Engine, Table, Value};

use crate::Broker;
use crate::client::{CHANNEL_CLOSE, CONNECTION_CLOSE, Login, eventually};

#[test]
fn the_greeting_has_what_clients_look_for() {
    let broker = Broker::new();
    let mut client = broker.socket();
    let start = client.log_in(&Login::default());
    let Method::ConnectionStart { server_properties, mechanisms, .. } = start.method() else { panic!() };
    let about = table::decode(server_properties.0).unwrap();
    let text = |name: &str| about.get(name).and_then(Value::as_str).unwrap();

    assert_eq!(mechanisms, b"PLAIN AMQPLAIN", "EXTERNAL needs a certificate");
    assert_eq!((text("product"), text("platform")), ("Leveret", "Rust"));
    assert!(text("copyright").contains("Leveret"));
    assert_eq!((text("version"), text("leveret_version")), ("4.2.0", env!("CARGO_PKG_VERSION")));
    let capabilities = "publisher_confirms exchange_exchange_bindings basic.nack consumer_cancel_notify \
        connection.blocked consumer_priorities authentication_failure_close per_consumer_qos direct_reply_to \
        uncounted_returns library nack_duplicates passive_arguments temporary_exchanges";
    let capabilities = Table::from_iter(capabilities.split(' ').map(|name| (name, true)));
    assert_eq!(about.get("capabilities"), Some(&capabilities.into()));
    let offer = Method::ConnectionTune { channel_max: 2047, frame_max: 131_072, heartbeat: 60 };
    assert!(client.tune(&Login::default()).method() == offer);
}

#[test]
fn amqplain_small_frames_and_no_channel_limit_are_accepted() {
    let broker = Broker::new();
    let mut client = broker.client_as(&Login {
        mechanism: "AMQPLAIN",
        frame_max: 4096,
        channel_max: 0,
        ..Login::default()
    });
    let mut other = broker.client();
    let body: Vec<u8> = (0..300_000_u32).map(|at| (at % 251) as u8).collect();
    client.open_channel(2047);
    client.fill("jobs", "");

    other.publish("", "jobs", &body).sync();
    client.publish("", "jobs", &body);

    assert!(client.get("jobs").body == body);
    assert!(client.get("jobs").body == body);
}

#[test]
fn a_bad_login_is_403_and_an_unknown_vhost_530() {
    let broker = Broker::new();
    let mut client = broker.socket();
    client.log_in(&Login { password: "wrong", ..Login::default() });
    client.ends(403, "ACCESS_REFUSED - Login was refused using authentication mechanism PLAIN");

    let (mut client, login) = (broker.socket(), Login { vhost: "elsewhere", ..Login::default() });
    client.log_in(&login);
    client.tune(&login);
    assert_eq!(client.ends(530, "NOT_ALLOWED - vhost elsewhere not found"), (10, 40));
}

#[test]
fn another_protocol_is_answered_with_the_right_header() {
    let broker = Broker::new();
    let (mut stream, mut answer) = (broker.socket().stream, Vec::new());
    stream.write_all(b"AMQP\x00\x01\x00\x00").unwrap();
    stream.read_to_end(&mut answer).unwrap();
    assert_eq!(answer, b"AMQP\x00\x00\x09\x01");
}

#[test]
fn a_handshake_that_stalls_is_dropped() {
    let broker =
        Broker::with(Engine::in_memory(), |server| server.handshake_timeout(Duration::from_millis(20)));
    assert_eq!(broker.socket().frame(), None);
}

#[test]
fn a_login_waits_for_its_check_past_the_handshake_timeout_unless_its_client_has_gone() {
    let gate = Arc::new(Barrier::new(2));
    let held = Arc::clone(&gate);
    let hold_logins = move |thread: &str| _ = (thread == "leveret-login").then(|| held.wait());
    let engine = Engine::builder().first_user("ann", "secret").on_thread_start(hold_logins);
    let broker = Broker::with(engine.in_memory().unwrap(), |it| it.handshake_timeout(Duration::from_secs(2)));
    let login = Login { user: "ann", password: "secret", ..Login::default() };
    let [mut waiting, mut gone] = [(); 2].map(|()| broker.socket());
    for client in [&mut waiting, &mut gone] {
        client.log_in(&login);
        client.flush();
    }

    gone.stream.shutdown(Shutdown::Write).unwrap();
    assert_eq!([gone.frame(), broker.socket().frame()], [None, None]);
    gate.wait();

    waiting.tune(&login);
    waiting.expect("connection.open-ok");
}

#[test]
fn a_new_secret_is_acknowledged() {
    let update = Method::ConnectionUpdateSecret { new_secret: b"guest", reason: b"renewed" };
    assert_eq!(Broker::new().client().on(0).call(update).channel, 0);
}

#[test]
fn frames_may_come_a_byte_at_a_time_and_channels_may_interleave() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", "");
    client.open_channel(2);
    client.on(1).send_publish("", "jobs", false).announce(4).send_frame(FrameKind::Body, b"sl");
    client.on(2).publish("", "jobs", "quick").on(0).send_frame(FrameKind::Heartbeat, b"");
    client.on(1).send_frame(FrameKind::Body, b"ow");
    for byte in std::mem::take(&mut client.out) {
        client.stream.write_all(&[byte]).unwrap();
    }
    assert_eq!(client.drain("jobs"), "quick slow");
}

#[test]
fn a_wrong_frame_end_is_501_and_a_heartbeat_on_a_channel_505() {
    let broker = Broker::new();
    let (mut bystander, mut client) = (broker.client(), broker.client());
    *client.send(Method::TxSelect).out.last_mut().unwrap() = 0;
    client.ends(501, "FRAME_ERROR");
    broker.client().send_frame(FrameKind::Heartbeat, b"").ends(505, "UNEXPECTED_FRAME");
    bystander.sync();
}

#[test]
fn a_frame_out_of_place_closes_the_connection() {
    let broker = Broker::new();
    broker.client().send_publish("", "", false).send(Method::TxSelect).ends(505, "expected content header");
    broker.client().announce(0).ends(505, "expected method frame");
    broker.client().send(Method::ChannelOpen).ends(504, "second 'channel.open' seen");
    broker.client().on(2).send(Method::TxSelect).ends(504, "expected 'channel.open'");
    broker.client().send(Method::BasicQosOk).ends(503, "COMMAND_INVALID");
    let again = Method::ConnectionOpen { virtual_host: b"/" };
    assert_eq!(broker.client().on(0).send(again).ends(504, "in connection state running"), (10, 40));
    let immediate =
        Method::BasicPublish { exchange: b"", routing_key: b"", mandatory: false, immediate: true };
    assert_eq!(broker.client().send(immediate).ends(540, "NOT_IMPLEMENTED - immediate=true"), (60, 40));
}

#[test]
fn a_channel_error_drops_what_follows_and_spares_other_channels() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", "kept");
    client.open_channel(2);
    client.send_get("missing").publish("", "jobs", "dropped");
    assert_eq!(client.fails(404, "NOT_FOUND - no queue 'missing' in vhost '/'"), (60, 70));
    assert_eq!(client.on(1).drain("jobs"), "kept");
}

#[test]
fn a_channel_whose_closes_crossed_opens_again_with_or_without_an_answer() {
    let broker = Broker::new();
    let mut client = broker.client();
    for answers in [true, false] {
        client.send_get("missing").send(CHANNEL_CLOSE).expect("channel.close");
        client.ok("channel.close");
        // The server's close has had no answer, so this is discarded.
        client.send_get("missing");
        if answers {
            client.send(Method::ChannelCloseOk);
        }
        client.open_channel(1);
    }
}

#[test]
fn what_was_published_just_before_a_close_is_kept() {
    let broker = Broker::new();
    broker.client().fill("jobs", "");
    broker.client().publish_all("jobs", "a b").on(0).call(CONNECTION_CLOSE);
    assert_eq!(broker.client().drain("jobs"), "a b");
}

#[test]
fn after_its_close_a_client_has_time_to_hang_up_first() {
    let broker = Broker::new();
    let (mut client, start) = (broker.client(), Instant::now());
    client.on(0).call(CONNECTION_CLOSE);
    assert_eq!(client.frame(), None);
    assert!(start.elapsed() > Duration::from_secs(2));
}

#[test]
fn an_idle_client_gets_heartbeats_at_half_the_interval_and_a_silent_one_is_dropped() {
    let broker = Broker::new();
    broker.client().fill("jobs", "a");
    let mut client = broker.client_as(&Login { heartbeat: 1, ..Login::default() });
    client.get("jobs");

    let beats: Vec<_> = std::iter::from_fn(|| client.frame()).collect();

    // Silence is borne for two intervals. A beat for each whole interval would make one before the end.
    assert!((2..=4).contains(&beats.len()), "{beats:?}");
    assert!(beats.iter().all(|beat| *beat == (FrameKind::Heartbeat, 0, Vec::new())));
    eventually(|| broker.counts("jobs").ready == 1);
}

#[test]
fn dropping_the_server_closes_with_320_and_puts_deliveries_back() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", "a");
    client.get("jobs");
    let Broker { server, engine } = broker;

    let stopping = std::thread::spawn(|| drop(server));
    client.ends(320, "CONNECTION_FORCED");
    client.on(0).send(Method::ConnectionCloseOk).flush();
    drop(client);
    stopping.join().unwrap();

    assert!(engine.find_queue("jobs").unwrap().get().unwrap().unwrap().is_redelivered());
}

#[test]
fn frames_that_were_sent_before_a_channel_was_known_to_be_closed_are_dropped() {
    let broker = Broker::new();
    let mut client = broker.client();
    client
        .send(CHANNEL_CLOSE)
        .ack(1, false)
        .publish("", "jobs", "late")
        .send(CHANNEL_CLOSE)
        .ok("channel.close");
    client.ok("channel.close");

    client.open_channel(1);
    client.publish("missing", "", "a").send(CHANNEL_CLOSE).expect("channel.close");
    client.ok("channel.close");
    client.publish("", "jobs", "late").send(Method::ChannelCloseOk).call(Method::ChannelOpen);

    client.call(CHANNEL_CLOSE);
    client.ack(1, false).ends(504, "expected 'channel.open'");
}

#[test]
fn the_greeting_of_amqp_0_9_is_answered() {
    let broker = Broker::new();
    let mut client = broker.socket();
    client.out.extend(b"AMQP\x01\x01\x00\x09");
    client.expect("connection.start");
}

#[test]
fn requests_that_a_busy_channel_held_back_wait_for_their_answers_to_be_read() {
    let broker = Broker::on(&crate::disk());
    let mut client = broker.client();
    client.fill("jobs", "");
    client.publish("", "jobs", vec![0; 1 << 20]).consume("jobs", "worker");
    client.take(1);
    client.send_declare("waits for the disk", "durable", &leveret::Table::new());
    (0..100).for_each(|_| _ = client.send(Method::BasicRecover { requeue: false }));

    client.send_delete("waits for the disk", "").ok("queue.declare");

    assert!(broker.engine.find_queue("waits for the disk").is_ok());
    let answers = std::iter::repeat_with(|| client.next().method().name());
    assert_eq!(answers.take_while(|name| *name != "queue.delete-ok").count(), 200);
}
