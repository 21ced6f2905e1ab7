//! `publish`: what it makes of its input, and what it refuses to send.

use serde_json::json;

use crate::process::{Broker, serve};

#[test]
fn utf16_and_every_line_ending_give_the_same_messages() {
    let broker = Broker::new();
    let utf16 = |order: fn(u16) -> [u8; 2]| "\u{feff}één\r\ntwo\r\n".encode_utf16().flat_map(order).collect();
    let inputs: [Vec<u8>; 3] = [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), "één\rtwo\r".into()];
    for input in inputs {
        broker.feed("publish jobs --declare", input).ok();
        assert_eq!(broker.run("consume jobs -n 2").ok(), "één\ntwo\n");
    }
}

#[test]
fn a_line_that_is_not_text_is_sent_only_with_raw() {
    let broker = Broker::new();
    let said = broker.feed("publish jobs --declare", b"one\ncaf\xe9\n").fails(1, "line 2 is not text");
    assert_eq!(said, "Published 1 message.\n");
    broker.feed("publish jobs", b"t\0w\0o\0\n\0").fails(1, "line 1 is not text");
    broker.feed("publish jobs --raw", b"caf\xe9\na\rb\n").ok();
    assert_eq!(broker.bodies("jobs"), "one\nY2Fm6Q==\na\rb\n");
}

#[test]
fn a_delay_is_refused_for_an_exchange_that_would_ignore_it() {
    let broker = Broker::new();
    broker.declare("jobs", json!({}));
    let binding = json!({
        "vhost": "/", "source": "amq.fanout", "destination": "jobs", "destination_type": "queue", "routing_key": "",
    });
    broker.import(json!({ "bindings": [binding] }));
    broker.run("publish key late --exchange amq.fanout --delay 1h").fails(1, "would deliver at once");
    broker.run("publish key late --exchange absent --delay 1h").fails(1, "no exchange 'absent'");
    assert_eq!(broker.bodies("jobs"), "");
}

#[test]
fn a_body_over_the_brokers_limit_is_named_as_the_cause() {
    let broker = Broker::start(&mut serve("--in-memory --max-body-size 1KiB"));
    broker.feed("publish jobs --declare --whole", vec![b'x'; 20 << 20]).fails(1, "1024");
}
