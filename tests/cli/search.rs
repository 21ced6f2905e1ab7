//! `find`, `remove`, `redrive`, `pause` and `resume`.

use serde_json::json;

use crate::process::{Broker, numbers};

#[test]
fn somebody_on_call_finds_removes_and_redrives_dead_letters() {
    let broker = Broker::new();
    broker.declare("dead", json!({}));
    broker.declare(
        "jobs",
        json!({ "x-max-length": 2, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead" }),
    );
    broker.feed("publish jobs --header customer=7", numbers(0..5)).ok();
    broker.run("pause jobs").ok();
    assert!(broker.run("queues").ok().contains("the queue is paused"));
    broker.run("resume jobs").ok();

    let counted = broker.run("find dead --where headers.customer=7 --count-by death.reason").ok();
    assert!(counted.contains("3  maxlen") && counted.ends_with("3 of 3 messages matched.\n"), "{counted}");
    assert_eq!(broker.run("find dead --where older_than=1h --json").json()["matched"], 0);
    broker.run("remove dead").fails(2, "--all");
    broker.run("remove dead --where colour=red").fails(1, "'colour' in 'where'");
    broker.run("find nowhere").fails(1, "there is no queue 'nowhere'");
    assert_eq!(broker.run("remove dead --all --dry-run").ok(), "Would remove 3 messages from 'dead'.\n");
    assert_eq!(broker.run("remove dead --where body_contains=0").ok(), "Removed 1 message from 'dead'.\n");

    broker.run("remove jobs --all").ok();
    broker.feed("publish dead", "stray\n").ok();
    broker.run("redrive dead").fails(1, "1 message stayed: it is no dead letter");
    assert_eq!(broker.bodies("jobs"), numbers(1..3));
}
