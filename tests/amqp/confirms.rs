//! Publisher confirms and returns.

use leveret::Table;

use crate::client::Properties;
use crate::{Broker, disk, one};

#[test]
fn confirms_that_wait_for_the_disk_never_cover_a_nack() {
    let broker = Broker::on(&disk());
    let mut client = broker.client();
    client.declare("stored", "durable", &Table::new());
    client.declare("full", "", &one("x-max-length", 0).with("x-overflow", "reject-publish"));
    client.confirm_select();
    let mut random = fastrand::Rng::with_seed(7);
    let expected: Vec<bool> = (0..1000).map(|_| random.u8(..4) > 0).collect();

    for is_kept in &expected {
        client.publish_with("", if *is_kept { "stored" } else { "full" }, &Properties::persistent(), "a");
        if random.u8(..20) == 0 {
            client.flush();
        }
    }

    assert_eq!(client.verdicts(0, expected.len()), expected);
    client.sync();
}

#[test]
fn an_unroutable_message_is_acked_after_any_return() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.confirm_select();
    assert_eq!(client.publish("", "nowhere", "a").verdicts(0, 1), [true]);
    client.send_publish("", "nowhere", true).content(&Properties::default(), "b");
    assert_eq!(client.expect("basic.return").body, b"b");
    assert_eq!(client.verdicts(1, 1), [true]);
}

#[test]
fn numbering_starts_at_the_select_and_a_missing_exchange_gets_no_verdict() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", "before");
    client.confirm_select();
    assert_eq!(client.publish_all("jobs", "a b").verdicts(0, 2), [true, true]);
    assert_eq!(client.publish("missing", "", "c").fails(404, "no exchange 'missing'"), (60, 40));
}

#[test]
fn one_full_queue_makes_a_nack_and_the_others_keep_their_copies() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("roomy", "");
    client.declare("tight", "", &one("x-max-length", 1).with("x-overflow", "reject-publish"));
    client.bind("roomy", "amq.fanout", "");
    client.bind("tight", "amq.fanout", "");
    client.confirm_select();
    assert_eq!(
        client.publish("amq.fanout", "", "a").publish("amq.fanout", "", "b").verdicts(0, 2),
        [true, false]
    );
    assert_eq!([client.drain("roomy"), client.drain("tight")], ["a b", "a"]);
}

#[test]
fn a_duplicate_is_nacked_only_for_a_client_that_asks() {
    let broker = Broker::new();
    for (capabilities, is_acked) in [(&[][..], true), (&["nack_duplicates"][..], false)] {
        let mut client = broker.client_as(&crate::client::Login { capabilities, ..Default::default() });
        let queue = client.declare("", "", &one("x-message-deduplication", true));
        let keyed = crate::client::Properties::with(one("x-deduplication-header", "a"));
        client.confirm_select();

        client
            .publish_with("", &queue, &keyed, "1")
            .publish_with("", &queue, &keyed, "2")
            .publish("", &queue, "3");

        assert_eq!(client.verdicts(0, 3), [true, is_acked, true]);
    }
}
