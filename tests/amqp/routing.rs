//! Which queues a publish reaches, and what arrives there.

use leveret::internals::{Method, TableBytes};
use leveret::{Table, Value};

use crate::client::{Client, Properties};
use crate::{Broker, one};

#[test]
fn a_topic_star_is_one_word_and_a_hash_may_be_none() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", "");
    client.bind("jobs", "amq.topic", "a.*.c.#");
    client.bind("jobs", "amq.topic", "#.d");
    for key in ["a.c", "a.b.c", "a.b.b.c", "a.b.c.d", "d", "a.b.c.e.f"] {
        client.publish("amq.topic", key, key);
    }
    assert_eq!(client.drain("jobs"), "a.b.c a.b.c.d d a.b.c.e.f");
}

#[test]
fn direct_follows_the_key_and_fanout_does_not() {
    let broker = Broker::new();
    let mut client = broker.client();
    for queue in ["left", "right"] {
        client.fill(queue, "");
        client.bind(queue, "amq.direct", queue);
        client.bind(queue, "amq.fanout", queue);
    }
    client.publish("amq.direct", "left", "one").publish("amq.fanout", "left", "all");
    assert_eq!([client.drain("left"), client.drain("right")], ["one all", "all"]);
}

#[test]
fn headers_match_by_value_whatever_their_width_and_bytes_match_text() {
    let broker = Broker::new();
    let mut client = broker.client();
    for mode in ["all", "any"] {
        client.fill(mode, "");
        let wanted = one("x-match", mode).with("size", Value::I64(7)).with("kind", "png");
        client.send_bind(mode, "amq.headers", "", &wanted).ok("queue.bind");
    }
    let both = one("size", Value::U8(7)).with("kind", Value::Bytes(b"png".into()));
    for (body, headers) in [("both", both), ("one", one("kind", "png")), ("none", one("size", 8))] {
        client.publish_with("amq.headers", "", &Properties::with(headers), body);
    }
    assert_eq!([client.drain("all"), client.drain("any")], ["both", "both one"]);
}

#[test]
fn every_field_type_arrives_with_rabbitmqs_letter() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", "");
    let entries: &[u8] =
        b"\x01as\xff\xfe\x01bl\xff\xff\xff\xff\xff\xff\xff\xfd\x01cb\xfc\x01dx\0\0\0\x01!\x01eV";
    let properties = [&[0x20, 0, 0, 0, 0, entries.len() as u8], entries].concat();
    client.send_publish("", "jobs", false);
    leveret::internals::put_content(&mut client.out, 1, &properties, b"", 0);

    assert_eq!(client.get("jobs").properties, properties);
    client.reject(1, true).sync();
    let expected =
        one("a", -2).with("b", -3).with("c", -4).with("d", Value::Bytes(b"!".into())).with("e", Value::Void);
    assert_eq!(
        broker.engine.find_queue("jobs").unwrap().get().unwrap().unwrap().message().headers(),
        expected
    );
}

#[test]
fn a_loop_of_exchanges_delivers_once_and_an_internal_one_refuses_clients() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.exchange("outer", "fanout");
    client.send_exchange("inner", "fanout", "internal", &Table::new()).ok("exchange.declare");
    client.fill("jobs", "");
    for (source, destination) in [(b"outer", b"inner"), (b"inner", b"outer")] {
        let arguments = TableBytes::default();
        client.call(Method::ExchangeBind {
            destination,
            source,
            routing_key: b"",
            no_wait: false,
            arguments,
        });
    }
    client.bind("jobs", "inner", "");
    assert_eq!(client.publish("outer", "", "a").drain("jobs"), "a");
    client.publish("inner", "", "b").fails(403, "cannot publish to internal exchange 'inner'");
}

#[test]
fn an_alternate_exchange_gets_what_would_have_been_returned() {
    let broker = Broker::new();
    let mut client = broker.client();
    client
        .send_exchange("main", "direct", "", &one("alternate-exchange", "amq.fanout"))
        .ok("exchange.declare");
    client.send_publish("main", "lost", true).content(&Properties::default(), "a");
    let returned = Method::BasicReturn {
        reply_code: 312,
        reply_text: b"NO_ROUTE",
        exchange: b"main",
        routing_key: b"lost",
    };
    assert!(client.next().method() == returned);

    client.fill("spare", "");
    client.bind("spare", "amq.fanout", "");
    assert_eq!(
        client.send_publish("main", "lost", true).content(&Properties::default(), "b").drain("spare"),
        "b"
    );
}

#[test]
fn cc_and_bcc_add_keys_and_bcc_is_never_seen() {
    let broker = Broker::new();
    let mut client = broker.client();
    let keys = |key: &str| Value::Array(vec![key.into()]);
    let copies = Properties::with(one("CC", keys("open")).with("BCC", keys("blind")));
    let returned = client.send_publish("", "nowhere", true).content(&copies, "a").expect("basic.return");
    client.fill("open", "");
    client.fill("blind", "");
    client.publish_with("", "nowhere", &copies, "a");
    for copy in [returned, client.get("open"), client.get("blind")] {
        assert_eq!((copy.header("CC"), copy.header("BCC")), (Some(keys("open")), None));
    }
}

#[test]
fn a_user_id_must_be_the_login() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", "");
    let from = |user| Properties { user_id: Some(user), ..Properties::default() };
    client.publish_with("", "jobs", &from("guest"), "a").publish_with("", "jobs", &from("admin"), "b");
    client.fails(406, "user_id property set to 'admin' but authenticated user was 'guest'");
    assert_eq!(client.drain("jobs"), "a");
}

#[test]
fn a_direct_reply_reaches_the_channel_that_asked() {
    const REPLY_TO: &str = "amq.rabbitmq.reply-to";
    let broker = Broker::new();
    let (mut asker, mut answerer) = (broker.client(), broker.client());
    let request = Properties { reply_to: Some(REPLY_TO), ..Properties::default() };
    asker.fill("rpc", "");
    asker.publish_with("", "rpc", &request, "early").fails(406, "fast reply consumer does not exist");
    asker.send_consume(REPLY_TO, "", "no-ack", &Table::new()).ok("basic.consume");
    asker.publish_with("", "rpc", &request, "ping").sync();

    let asked = broker.engine.find_queue("rpc").unwrap().get().unwrap().unwrap();
    answerer.publish("", asked.message().reply_to().unwrap(), "pong").flush();

    assert_eq!(asker.take(1), "pong");
}

#[test]
fn a_direct_reply_has_rabbitmqs_address_and_is_not_returned_once_its_requester_has_gone() {
    const REPLY_TO: &str = "amq.rabbitmq.reply-to";
    let broker = Broker::new();
    let (mut asker, mut answerer) = (broker.client(), broker.client());
    asker.fill("rpc", "");
    asker.send_consume(REPLY_TO, "", "no-ack", &Table::new()).ok("basic.consume");
    asker.publish_with("", "rpc", &Properties { reply_to: Some(REPLY_TO), ..Properties::default() }, "ping");
    asker.call(crate::client::CHANNEL_CLOSE);
    let asked = broker.engine.find_queue("rpc").unwrap().get().unwrap().unwrap();
    let address = asked.message().reply_to().unwrap();

    let pieces: Vec<&str> = address.strip_prefix(REPLY_TO).unwrap().split('.').collect();
    assert!(matches!(pieces[..], ["", first, second] if first.len() % 4 == 0 && &second[22..] == "=="));
    answerer.send_publish("", address, true).content(&Properties::default(), "pong").sync();
    answerer.send_publish("", "amq.rabbitmq.reply-to.nobody", true).content(&Properties::default(), "lost");
    assert_eq!(answerer.expect("basic.return").body, b"lost");
}

/// The publishes of one write are routed together, and those of a round trip each are not.
#[test]
fn a_burst_with_many_keys_has_the_outcome_of_its_messages_one_by_one() {
    let outcome = |seed: u64, is_burst: bool| {
        let (broker, mut random) = (Broker::new(), fastrand::Rng::with_seed(seed));
        let mut client = broker.client();
        let arguments = match seed % 2 {
            0 => Table::new(),
            _ => Table::new().with("alternate-exchange", "amq.fanout"),
        };
        client.send_exchange("events", "topic", "", &arguments).ok("exchange.declare");
        let queues = ["a", "ab", "onward", "rest"];
        queues.into_iter().for_each(|queue| client.fill(queue, ""));
        for (queue, pattern) in [("a", "a.*"), ("ab", "a.*"), ("ab", "b.#"), ("ab", "*.1")] {
            client.bind(queue, "events", pattern);
        }
        client.bind("rest", "amq.fanout", "");
        client.bind("onward", "amq.topic", "#");
        let (destination, source, routing_key) = (b"amq.topic", b"events", b"c.2");
        let arguments = TableBytes::default();
        client.call(Method::ExchangeBind { destination, source, routing_key, no_wait: false, arguments });

        let (mut returned, mut published) = (Vec::new(), 0);
        for mandatory in [false, true] {
            for _ in 0..300 {
                let key = format!("{}.{}", ["a", "a", "b", "b", "c"][random.usize(..5)], random.u8(..4));
                let properties = match random.u8(..30) {
                    0 => Properties::with(Table::new().with("CC", vec![Value::from("a.0")])),
                    _ => Properties::default(),
                };
                published += 1;
                let body = format!("{key}:{published}{}", "-".repeat(random.usize(..40)));
                client.send_publish("events", &key, mandatory).content(&properties, body);
                if !is_burst {
                    returned.extend(returns_so_far(&mut client));
                }
            }
            returned.extend(returns_so_far(&mut client));
        }
        (queues.map(|queue| client.drain(queue)), returned)
    };
    for seed in 0..2 {
        let (queues, returned) = outcome(seed, true);
        assert!(queues[..3].iter().all(|bodies| !bodies.is_empty()));
        assert_eq!((queues[3].is_empty(), returned.is_empty()), (seed == 0, seed == 1));
        assert_eq!((queues, returned), outcome(seed, false), "seed {seed}");
    }
}

/// The bodies that come back before the answer to a further request.
fn returns_so_far(client: &mut Client) -> Vec<String> {
    client.send(Method::BasicQos { prefetch_size: 0, prefetch_count: 0, global: false });
    let replies = std::iter::repeat_with(|| client.next());
    replies.take_while(|reply| reply.method() != Method::BasicQosOk).map(|reply| reply.word()).collect()
}
