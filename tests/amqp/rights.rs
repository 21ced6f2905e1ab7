//! Permissions, and changes of them that reach a connection which is open already.

use leveret::Table;
use leveret::internals::engine::{Permission, block_on, owner_of};

use crate::{Broker, dying_into};

/// Sets what `guest` may configure, write and read.
fn allow(broker: &Broker, patterns: Option<[&str; 3]>) {
    let core = owner_of(&broker.engine);
    let permission =
        patterns.map(|[configure, write, read]| Permission::new(configure, write, read).unwrap());
    block_on(core.access.put_permission(&core.vhosts.get("/").unwrap(), "guest", permission)).unwrap();
}

#[test]
fn each_operation_needs_its_right() {
    let broker = Broker::new();
    broker.client().fill("theirs", "");
    allow(&broker, Some(["^mine"; 3]));
    let mut client = broker.client();
    client.declare("mine", "", &Table::new());

    let text = "configure access to queue 'other' in vhost '/' refused for user 'guest'";
    client.send_declare("other", "", &Table::new()).fails(403, text);
    client.send_delete("theirs", "").fails(403, "configure access to queue 'theirs'");
    client.send_get("theirs").fails(403, "read access to queue 'theirs'");
    client
        .send_bind("mine", "amq.topic", "#", &Table::new())
        .fails(403, "read access to exchange 'amq.topic'");
    client.publish("", "mine", "a").fails(403, "write access to exchange 'amq.default'");
    client.send_declare("mine2", "", &dying_into("theirs")).fails(403, "write access to exchange");
}

#[test]
fn rights_that_are_taken_away_stop_a_running_consumer_and_publisher() {
    let broker = Broker::new();
    let mut client = broker.client();
    client.fill("jobs", "");
    client.consume("jobs", "worker");
    client.publish("", "jobs", "allowed").take(1);

    allow(&broker, Some([".*", "", ""]));

    assert_eq!(client.expect("basic.cancel").consumer(), "worker");
    client.publish("", "jobs", "refused").fails(403, "write access");
}

#[test]
fn losing_the_vhost_or_the_user_closes_the_connection() {
    let broker = Broker::new();
    let mut client = broker.client();
    allow(&broker, None);
    client.ends(320, "access to vhost '/' was taken from user 'guest'");

    allow(&broker, Some([".*"; 3]));
    let mut client = broker.client();
    block_on(owner_of(&broker.engine).access.delete_user("guest")).unwrap();
    client.ends(320, "user 'guest' is deleted");
}
