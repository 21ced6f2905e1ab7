//! Streams: what a client may ask of one, and what it finds after a power cut.

use leveret::internals::Method;
use leveret::internals::store::FakeDisk;
use leveret::{Table, Value};

use crate::client::{Client, Properties};
use crate::storage::cut_power;
use crate::{Broker, disk, dying_into, one};

fn stream() -> Table {
    one("x-queue-type", "stream")
}

/// A broker whose stream `log` holds the words of `bodies`, which were confirmed although they are not persistent.
fn broker_with(bodies: &str) -> (Broker, FakeDisk) {
    let disk = disk();
    let broker = Broker::on(&disk);
    let (mut client, count) = (broker.client(), bodies.split(' ').count());
    client.declare("log", "durable", &stream());
    client.confirm_select();
    assert_eq!(client.publish_all("log", bodies).verdicts(0, count), vec![true; count]);
    (broker, disk)
}

fn reader(broker: &Broker, prefetch: u16, arguments: &Table) -> Client {
    let mut client = broker.client();
    client.qos(prefetch, false);
    client.send_consume("log", "", "", arguments).ok("basic.consume");
    client
}

fn member(broker: &Broker, prefetch: u16) -> Client {
    reader(broker, prefetch, &one("x-stream-group", "billing").with("x-stream-offset", "first"))
}

#[test]
fn each_form_of_offset_starts_where_it_says() {
    let (broker, _) = broker_with("a b c");
    let starts: [(Value, _); 6] = [
        ("first".into(), "a"),
        ("last".into(), "c"),
        (1.into(), "b"),
        ((-5).into(), "a"),
        ("1h".into(), "a"),
        (Value::Timestamp(1), "a"),
    ];
    for (offset, body) in starts {
        assert_eq!(reader(&broker, 1, &one("x-stream-offset", offset)).take(1), body);
    }
}

#[test]
fn a_message_keeps_headers_of_every_type_and_gains_its_offset() {
    let (broker, _) = broker_with("a");
    let mut client = reader(&broker, 5, &Table::new());
    let nested = Value::Array(vec![one("void", Value::Void).into(), 1.5.into()]);
    client.publish_with("", "log", &Properties::with(one("nested", nested.clone())), "b");

    let delivery = client.expect("basic.deliver");

    assert_eq!(
        [delivery.header("nested"), delivery.header("x-stream-offset")],
        [Some(nested), Some(1_i64.into())]
    );
}

#[test]
fn a_stream_takes_dead_letters() {
    let (broker, _) = broker_with("a");
    let mut client = reader(&broker, 5, &Table::new());
    client.declare("jobs", "", &dying_into("log").with("x-message-ttl", 0));

    let letter = client.publish("", "jobs", "late").expect("basic.deliver");

    assert_eq!((letter.word(), letter.header("x-first-death-queue")), ("late".into(), Some("jobs".into())));
}

#[test]
fn a_standby_goes_on_where_a_lost_connection_had_acked() {
    let (broker, _) = broker_with("a b c d");
    let (mut active, mut standby) = (member(&broker, 3), member(&broker, 3));
    assert_eq!(active.take(3), "a b c");
    assert_eq!(active.ack(2, true).take(1), "d");

    drop(active);

    assert_eq!(standby.take(2), "c d");
}

#[test]
fn what_was_confirmed_or_committed_outlives_a_power_cut() {
    let (broker, disk) = broker_with("a b c");
    let mut client = member(&broker, 2);
    assert_eq!(client.take(2), "a b");
    client.call(Method::TxSelect {});
    client.ack(1, false).publish("", "log", "d").send(Method::TxCommit {});
    let mut answers = [(); 2].map(|()| client.next().method().name().to_owned());
    answers.sort();
    assert_eq!(answers, ["basic.deliver", "tx.commit-ok"]);
    client.ack(2, false).publish("", "log", "uncommitted").sync();

    let broker = cut_power(broker, &disk);

    let mut client = member(&broker, 9);
    assert_eq!(client.publish("", "log", "e").take(4), "b c d e");
}

#[test]
fn what_a_stream_cannot_do_is_refused_as_on_rabbitmq() {
    let (broker, _) = broker_with("a");
    let mut client = broker.client();
    client.send_declare("other", "", &stream()).fails(406, "'non-durable'");
    client.send_declare("other", "durable", &stream().with("x-message-ttl", 5)).fails(406, "'x-message-ttl'");
    client.send_declare("other", "durable", &stream().with("x-max-age", "10w")).fails(406, "'x-max-age'");
    client.send_declare("other", "durable", &one("x-max-age", "1D")).fails(406, "only a stream");
    client.send_declare("log", "durable", &stream().with("x-max-age", "1D")).fails(406, "inequivalent");
    client.send_consume("log", "", "", &Table::new()).fails(406, "prefetch");
    client.fill("jobs", "");
    client.send_consume("jobs", "", "", &one("x-stream-offset", "first")).fails(406, "'x-stream-offset'");
    client.send_get("log").ends(540, "is a stream");
    broker.client().send_consume("log", "", "no-ack", &Table::new()).ends(540, "is a stream");
}
