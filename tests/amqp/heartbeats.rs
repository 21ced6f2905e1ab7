//! Signs of life from a peer with a large answer to read, on a connection with no socket and no clock.

use std::sync::Arc;
use std::task::Waker;

use leveret::Engine;
use leveret::internals::amqp::{Config, Connection, Peer, Registry};
use leveret::internals::engine::owner_of;
use leveret::internals::{Method, TableBytes};

/// A connection with a heartbeat of one second, which at time 0 has answered a `basic.get` of 8 MiB.
fn fetching(engine: &Engine) -> Connection {
    engine.queue("jobs").declare().unwrap().publish(vec![0; 8 << 20]).unwrap();
    let address = "127.0.0.1:1".parse().unwrap();
    let peer = Peer { remote: address, local: address, tls: None };
    let (config, registry) = (Arc::new(Config::default()), Arc::new(Registry::default()));
    let mut connection =
        Connection::new(owner_of(engine).core(), &config, &registry, peer, Waker::noop().clone(), 0);
    let mut input = b"AMQP\x00\x00\x09\x01".to_vec();
    let (mechanism, response, locale) = (b"PLAIN", b"\0guest\0guest", b"en_US");
    Method::ConnectionStartOk { client_properties: TableBytes(&[]), mechanism, response, locale }
        .encode(0, &mut input);
    Method::ConnectionTuneOk { channel_max: 0, frame_max: 0, heartbeat: 1 }.encode(0, &mut input);
    Method::ConnectionOpen { virtual_host: b"/" }.encode(0, &mut input);
    Method::ChannelOpen.encode(1, &mut input);
    Method::BasicGet { queue: b"jobs", no_ack: false }.encode(1, &mut input);
    crate::client::eventually(|| {
        input.drain(..connection.receive(&input, 0));
        connection.poll(0, 0);
        connection.output().len() > 100_000
    });
    connection
}

fn is_over_at(connection: &mut Connection, now_ms: u64) -> bool {
    connection.tick(now_ms);
    connection.poll(0, now_ms);
    connection.is_over()
}

#[test]
fn a_client_that_hangs_during_a_large_get_is_dropped_and_its_message_comes_back() {
    let engine = Engine::in_memory();
    let mut connection = fetching(&engine);

    assert!(!is_over_at(&mut connection, 1500));
    assert!(is_over_at(&mut connection, 2000));
    assert_eq!(engine.find_queue("jobs").unwrap().counts().unwrap().ready, 1);
}

#[test]
fn a_client_that_reads_a_large_get_slowly_is_kept_until_it_stops() {
    let engine = Engine::in_memory();
    let mut connection = fetching(&engine);

    for second in 1..=10 {
        assert!(!is_over_at(&mut connection, second * 1000));
        connection.output().drain(..1000);
        connection.sent(1000);
    }

    assert!(is_over_at(&mut connection, 12_000));
}
