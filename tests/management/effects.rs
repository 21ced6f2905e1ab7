//! What the API tells of a change, before and after it is made.

use serde_json::{Value as Json, json};

use crate::{Broker, PASSWORD, column, eventually};

fn declare(broker: &Broker, name: &str, arguments: Json) {
    broker.admin.put(&format!("/api/queues/%2F/{name}"), json!({ "arguments": arguments })).ok();
}

#[test]
fn a_publish_tells_what_each_queue_did_with_the_message() {
    let broker = Broker::new();
    declare(&broker, "full", json!({ "x-max-length": 1, "x-overflow": "reject-publish" }));
    declare(&broker, "once", json!({ "x-message-deduplication": true }));
    declare(&broker, "plain", json!({}));
    for queue in ["full", "once", "plain"] {
        broker.admin.post(&format!("/api/bindings/%2F/e/amq.fanout/q/{queue}"), json!({})).ok();
    }
    let properties = json!({ "headers": { "x-deduplication-header": "a" } });
    let message = json!({ "routing_key": "", "payload": "", "properties": properties });
    let publish = |query: &str| {
        broker.admin.post(&format!("/api/exchanges/%2F/amq.fanout/publish{query}"), message.clone())
    };

    assert_eq!(publish("").ok(), json!({ "routed": true }));
    let queues = &publish("?outcomes=true").ok()["queues"];
    assert_eq!(column(queues, "name"), json!(["full", "once", "plain"]));
    assert_eq!(column(queues, "outcome"), json!(["refused", "duplicate", "taken"]));
    publish("").fails(400, "queue 'full' is at its length limit and refused the message; 2 of its 3");
}

#[test]
fn a_preview_of_a_policy_tells_what_saving_it_then_does() {
    let broker = Broker::new();
    let (_long, _short, _spared) =
        (broker.filled("long", 9), broker.filled("short", 1), broker.filled("spared", 5));
    let higher = json!({ "pattern": "^spared", "priority": 1, "definition": { "max-length": 100 } });
    broker.admin.put("/api/policies/%2F/higher", higher).ok();
    let cap =
        json!({ "name": "cap", "pattern": "", "apply-to": "queues", "definition": { "max-length": 2 } });

    let reach = broker.admin.post("/api/preview/policies/%2F", cap.clone()).ok();
    assert_eq!(column(&reach["queues"], "name"), json!(["long", "short"]));
    assert_eq!(column(&reach["queues"], "messages_dropped"), json!([7, 0]));
    assert_eq!(broker.queue("long")["messages"], 9);
    broker.admin.put("/api/policies/%2F/cap", cap).ok();
    assert_eq!(broker.queue("long")["messages"], 2);

    let reach =
        broker.admin.post("/api/preview/policies/%2F", json!({ "name": "higher", "delete": true })).ok();
    assert_eq!((&reach["messages_dropped"], &reach["queues"][0]["policy_after"]), (&json!(3), &json!("cap")));
}

#[test]
fn a_dry_run_names_what_an_import_would_overwrite() {
    let broker = Broker::new();
    broker.user("ana", "monitoring");
    broker.permit("ana", "%2F", [".*"; 3]);
    broker.filled("jobs", 5);
    let file = json!({
        "users": [{ "name": "ana", "password": "other", "tags": "management" }],
        "permissions": [{ "user": "ana", "vhost": "/", "configure": "", "write": ".*", "read": ".*" }],
        "policies": [{ "name": "cap", "vhost": "/", "pattern": "", "definition": { "max-length": 1 } }],
    });

    let sentences = broker.admin.post("/api/definitions?dry_run=true", file).ok()["overwritten"].to_string();
    for words in [
        "password becomes",
        "loses the tag 'monitoring'",
        "configure goes from '.*' to ''",
        "drops 4 of its 5",
    ] {
        assert!(sentences.contains(words), "{words}: {sentences}");
    }
    let own = broker.admin.get("/api/definitions").ok();
    assert_eq!(broker.admin.post("/api/definitions?dry_run=true", own).ok()["overwritten"], Json::Null);
}

#[test]
fn arguments_without_an_effect_are_named_before_and_after_a_declaration() {
    let broker = Broker::new();
    let arguments = json!({ "x-message-tll": 1, "x-cache-size": 1, "x-max-length": 1 });
    let ignored = json!([
        "'x-message-tll' is unknown and has no effect; the nearest is 'x-message-ttl'",
        "'x-cache-size' has no effect without x-message-deduplication",
    ]);

    let preview =
        broker.admin.post("/api/preview/queues/%2F", json!({ "name": "jobs", "arguments": arguments }));
    assert_eq!(preview.ok()["ignored_arguments"], ignored);
    declare(&broker, "jobs", arguments);
    assert_eq!(broker.queue("jobs")["ignored_arguments"], ignored);
}

#[test]
fn an_exchange_counts_what_other_exchanges_and_dead_letters_bring() {
    let broker = Broker::new();
    declare(&broker, "jobs", json!({ "x-max-length": 0, "x-dead-letter-exchange": "amq.topic" }));
    broker.admin.post("/api/bindings/%2F/e/amq.fanout/e/amq.direct", json!({})).ok();
    broker.admin.post("/api/bindings/%2F/e/amq.direct/q/jobs", json!({ "routing_key": "jobs" })).ok();
    for key in ["jobs", "jobs", "nowhere"] {
        broker
            .admin
            .post("/api/exchanges/%2F/amq.fanout/publish", json!({ "routing_key": key, "payload": "" }))
            .ok();
    }

    let forwarded = |name: &str| {
        let stats = &broker.admin.get(&format!("/api/exchanges/%2F/{name}")).ok()["message_stats"];
        json!([stats["forward_in"], stats["forward_out"]])
    };
    assert_eq!(forwarded("amq.direct"), json!([3, 2]));
    eventually(|| forwarded("amq.topic") == json!([2, 0]));
}

#[test]
fn users_see_their_own_rights_and_change_their_own_password() {
    let broker = Broker::new();
    let ana = broker.user("ana", "management").session();
    broker.permit("ana", "%2F", ["^ana", "", ".*"]);
    assert_eq!(column(&ana.get("/api/whoami/permissions").ok(), "configure"), json!(["^ana"]));
    let rights = ana.get("/api/whoami/permissions/%2F/jobs").ok();
    assert_eq!(rights, json!({ "configure": false, "write": false, "read": true }));

    let change = |current: &str| {
        ana.put("/api/whoami/password", json!({ "current_password": current, "password": "new" }))
    };
    change("guess").fails(400, "the current password is wrong");
    change(PASSWORD).ok();
    ana.get("/api/whoami").fails(401, "the password was changed");
    assert_eq!(broker.anonymous().login("ana", "new").get("/api/whoami").ok()["tags"], json!(["management"]));
}
