//! Declaring and deleting queues and exchanges.

use leveret::internals::Method;
use leveret::{Table, Value};

use crate::client::{CONNECTION_CLOSE, eventually};
use crate::{Broker, one};

#[test]
fn a_redeclaration_must_be_the_same_but_integers_of_any_width_are() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.declare("jobs", "", &one("x-max-length", Value::I32(5)));
    for five in [Value::I8(5), Value::U8(5), Value::I16(5), Value::U16(5), Value::U32(5), Value::I64(5)] {
        client.declare("jobs", "", &one("x-max-length", five).with("x-unknown", 1));
    }
    let text =
        "inequivalent arg 'x-max-length' for queue 'jobs' in vhost '/': received '6' but current is '5'";
    assert_eq!(client.send_declare("jobs", "", &one("x-max-length", 6)).fails(406, text), (50, 10));
    let text = "received none but current is the value '5' of type 'signedint'";
    client.send_declare("jobs", "", &Table::new()).fails(406, text);
    client.send_declare("jobs", "durable", &one("x-max-length", 5)).fails(406, "inequivalent arg 'durable'");
    client.declare("jobs", "passive durable", &Table::new());
}

#[test]
fn what_rabbitmq_does_not_compare_may_differ() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.declare("jobs", "", &one("x-consumer-timeout", 60_000));
    client.declare("jobs", "", &one("x-queue-type", "undefined"));
    client.send_declare("jobs", "", &one("x-consumer-timeout", 1)).fails(406, "'x-consumer-timeout'");
    client.declare("mine", "exclusive durable", &Table::new());
    client.declare("mine", "exclusive", &Table::new());
}

#[test]
fn an_argument_whose_type_rabbitmq_does_not_check_means_the_same_in_any_type() {
    let broker = Broker::new();
    let mut client = broker.client();
    let decimal = Value::Decimal { scale: 1, digits: 20 };
    let twos = [Value::F64(2.0), Value::F32(2.0), "2".into(), "2.0".into(), decimal, Value::I8(2)];
    for suffix in ["consumer-timeout", "delivery-limit", "delayed-retry-multiplier", "cache-ttl"] {
        let name = format!("x-{suffix}");
        for two in &twos {
            client.declare(suffix, "", &one(&name, two.clone()));
        }
        client.send_declare(suffix, "", &one(&name, "3")).fails(406, "inequivalent arg");
        client.declare("plain", "", &one(&name, Value::Void));
    }
    client.declare("unique", "", &one("x-message-deduplication", "true"));
    client.declare("unique", "", &one("x-message-deduplication", true));
    client.send_consume("plain", "", "", &one("x-consumer-timeout", 1.8e6)).ok("basic.consume");
}

#[test]
fn a_delivery_limit_in_another_type_is_enforced_and_any_negative_one_is_none() {
    let broker = Broker::new();
    let mut client = broker.client();
    for (queue, limit, left) in
        [("text", Value::from("0"), ""), ("float", 0.0.into(), ""), ("none", (-2).into(), "a*")]
    {
        client.declare(queue, "", &one("x-delivery-limit", limit));
        let tag = client.publish("", queue, "a").get(queue).tag();
        assert_eq!(client.reject(tag, true).drain(queue), left);
    }
}

#[test]
fn a_value_of_the_wrong_type_is_refused_with_the_name_of_its_type() {
    let broker = Broker::new();
    let mut client = broker.client();
    let text = "got the value '5.0' of type 'double'";
    client.send_declare("jobs", "", &one("x-max-length", 5.0)).fails(406, text);
    client.send_declare("jobs", "", &one("x-expires", "5")).fails(406, "'5' of type 'longstr'");
    client.send_declare("jobs", "", &one("x-cache-ttl", Table::new())).fails(406, "of type 'table'");
    client.send_exchange("logs", "topic", "", &one("alternate-exchange", 1)).fails(406, "type 'signedint'");
    client.fill("jobs", "");
    client.send_consume("jobs", "", "", &one("x-priority", 1.0)).fails(406, "type 'double'");
    client.send_bind("jobs", "amq.match", "", &one("x-match", true)).fails(406, "field type bool");
}

#[test]
fn every_name_that_rabbitmq_has_for_a_locator_is_taken() {
    let broker = Broker::new();
    let mut client = broker.client();
    for locator in ["client-local", "balanced", "random", "least-leaders", "min-masters"] {
        assert_eq!(client.declare(locator, "", &one("x-queue-leader-locator", locator)), locator);
    }
}

#[test]
fn a_bad_argument_is_406_and_is_named() {
    let broker = Broker::new();
    let mut client = broker.client();
    let bad: [(&str, Value); 8] = [
        ("x-message-ttl", (-1).into()),
        ("x-expires", 0.into()),
        ("x-max-length", "5".into()),
        ("x-overflow", "spill".into()),
        ("x-dead-letter-routing-key", "without an exchange".into()),
        ("x-queue-leader-locator", "nearby".into()),
        ("x-quorum-initial-group-size", "three".into()),
        ("x-max-age", "1D".into()),
    ];
    for (name, value) in bad {
        client.send_declare("jobs", "", &one(name, value)).fails(406, &format!("invalid arg '{name}'"));
    }
    let quorum = one("x-queue-type", "quorum");
    client
        .send_declare("jobs", "durable", &quorum.clone().with("x-queue-mode", "lazy"))
        .fails(406, "'x-queue-mode'");
    client.send_declare("jobs", "", &quorum).fails(406, "invalid property 'non-durable'");
}

#[test]
fn deleting_what_is_not_there_succeeds() {
    let broker = Broker::new();
    let mut client = broker.client();
    assert!(client.send_delete("missing", "").next().method() == Method::QueueDeleteOk { message_count: 0 });
    client.call(Method::ExchangeDelete { exchange: b"missing", if_unused: true, no_wait: false });
}

#[test]
fn a_conditional_delete_says_which_condition_failed_and_a_plain_one_cancels_consumers() {
    let broker = Broker::new();
    let (mut worker, mut client) = (broker.client(), broker.client());
    worker.fill("jobs", "a b c");
    worker.qos(1, false);
    worker.consume("jobs", "worker");
    worker.take(1);

    client.send_delete("jobs", "if-unused").fails(406, "queue 'jobs' in vhost '/' in use");
    client.send_delete("jobs", "if-unused if-empty").fails(406, "queue 'jobs' in vhost '/' not empty");

    assert!(client.send_delete("jobs", "").next().method() == Method::QueueDeleteOk { message_count: 2 });
    assert_eq!(worker.expect("basic.cancel").consumer(), "worker");
    worker.ack(1, false).sync();
}

#[test]
fn an_empty_name_is_chosen_by_the_server_and_then_stands_for_that_queue() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.send_get("").fails(404, "no previously declared queue");
    let name = client.declare("", "", &Table::new());
    assert!(name.starts_with("amq.gen-"));
    assert_eq!(client.publish("", &name, "a").drain(""), "a");
    client.send_declare("", "passive", &Table::new()).fails(404, "no queue ''");
}

#[test]
fn reserved_names_are_403() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.send_declare("amq.mine", "", &Table::new()).fails(403, "reserved prefix");
    client.send_exchange("amq.mine", "direct", "", &Table::new()).fails(403, "reserved prefix");
    client.send_exchange("", "direct", "passive", &Table::new()).fails(403, "the default exchange");
    client.exchange("amq.topic", "topic");
}

#[test]
fn an_exclusive_queue_is_locked_to_its_connection_and_goes_with_it() {
    let broker = Broker::new();
    let (mut owner, mut other) = (broker.client(), broker.client());
    owner.declare("mine", "exclusive", &Table::new());
    other.send_get("mine").fails(405, "RESOURCE_LOCKED - cannot obtain exclusive access");
    other.publish("", "mine", "a").sync();
    assert_eq!(owner.drain("mine"), "a");
    owner.on(0).call(CONNECTION_CLOSE);
    other.send_get("mine").fails(404, "no queue 'mine'");
}

#[test]
fn a_client_that_reconnects_at_once_finds_its_exclusive_queue_gone() {
    let broker = Broker::new();
    for _ in 0..50 {
        let mut client = broker.client();
        client.declare("mine", "exclusive", &Table::new());
        assert_eq!(client.drain("mine"), "");
        client.publish("", "mine", "old").flush();
    }
}

#[test]
fn an_auto_delete_queue_goes_with_its_last_consumer() {
    let broker = Broker::new();
    let (mut first, mut second) = (broker.client(), broker.client());
    first.declare("brief", "auto-delete", &Table::new());
    first.consume("brief", "a");
    second.consume("brief", "b");
    first.call(Method::BasicCancel { consumer_tag: b"a", no_wait: false });
    assert_eq!(broker.counts("brief").consumers, 1);
    drop(second);
    eventually(|| broker.engine.find_queue("brief").is_err());
}

#[test]
fn a_temporary_exchange_goes_with_the_connection_that_made_it() {
    let broker = Broker::new();
    let (mut client, temporary) = (broker.client(), one("x-temporary", true));
    client.send_exchange("older", "fanout", "", &Table::new()).ok("exchange.declare");
    for name in ["older", "own"] {
        client.send_exchange(name, "fanout", "", &temporary).ok("exchange.declare");
    }
    client.send_exchange("lasting", "fanout", "durable", &temporary).fails(406, "cannot be 'x-temporary'");

    client.on(0).call(CONNECTION_CLOSE);

    assert_eq!(["older", "own"].map(|name| broker.engine.find_exchange(name).is_ok()), [true, false]);
}

#[test]
fn very_many_bindings_have_gone_by_the_time_that_a_delete_is_answered() {
    let broker = Broker::new();
    let mut client = broker.client();
    let bind_many = |name: &str, auto_delete: bool| {
        let queue = broker.engine.queue("jobs").declare().unwrap();
        let exchange = broker.engine.exchange(name, leveret::ExchangeKind::Direct).auto_delete(auto_delete);
        let exchange = exchange.declare().unwrap();
        (0..2100).for_each(|key| exchange.bind(&queue, key.to_string()).unwrap());
        exchange
    };
    bind_many("brief", true);
    client.send_delete("jobs", "").expect("queue.delete-ok");
    assert!(broker.engine.find_exchange("brief").is_err());

    bind_many("lasting", false).delete().unwrap();
    assert_eq!(bind_many("lasting", false).publish("7", "job").unwrap(), 1);
}
