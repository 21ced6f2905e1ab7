//! Pausing, steering by policy, and finding, removing and redriving messages.

use serde_json::{Value as Json, json};

use crate::{Broker, column};

const JOBS: &str = "/api/queues/%2F/jobs";

fn publish(broker: &Broker, body: &str, headers: Json) {
    let message = json!({ "routing_key": "jobs", "payload": body, "payload_encoding": "string", "properties": { "headers": headers } });
    broker.admin.post("/api/exchanges/%2F/amq.default/publish", message).ok();
}

fn events(broker: &Broker) -> String {
    broker.admin.get("/api/events").ok().to_string()
}

#[test]
fn a_paused_queue_says_so_and_each_change_is_an_event() {
    let broker = Broker::new();
    let jobs = broker.filled("jobs", 2);
    for _ in 0..2 {
        broker.admin.put(&format!("{JOBS}/pause"), json!({})).ok();
    }
    let mut worker = jobs.consumer().start().unwrap();
    let queue = broker.queue("jobs");
    assert_eq!((&queue["paused"], &queue["waiting"]["reason"]), (&json!(true), &json!("held")));
    assert!(queue["oldest_ready_seconds"].is_number() && queue["oldest_unacked_seconds"].is_null());
    assert!(
        broker
            .admin
            .get("/metrics/per-object")
            .text
            .contains("leveret_queue_paused{vhost=\"/\",queue=\"jobs\"} 1")
    );

    broker.admin.delete(&format!("{JOBS}/pause")).ok();

    assert!(worker.try_recv().unwrap().is_some());
    assert_eq!(["queue.paused", "queue.resumed"].map(|kind| events(&broker).matches(kind).count()), [1, 1]);
}

#[test]
fn a_policy_steers_a_queue_that_holds_messages_already() {
    let broker = Broker::new();
    let jobs = broker.filled("jobs", 0);
    for (body, tenant, item) in
        [("a1", "a", 1), ("a2", "a", 2), ("a3", "a", 3), ("a2 again", "a", 2), ("b", "b", 4)]
    {
        publish(&broker, body, json!({ "tenant": tenant, "item": item }));
    }
    let set = |definition: Json| {
        broker.admin.put("/api/policies/%2F/steer", json!({ "pattern": "", "definition": definition }))
    };
    set(json!({ "max-delivery-rate": 0 })).fails(400, "max-delivery-rate");
    set(json!({ "fair-header": "tenant", "latest-header": "item", "max-delivery-rate": 0.001, "max-delivery-burst": 3 })).ok();

    let mut worker = jobs.consumer().auto_ack(true).start().unwrap();
    let mut arrived =
        || Vec::from_iter(std::iter::from_fn(|| worker.try_recv().unwrap()).map(|it| it.body().to_vec()));
    assert_eq!(arrived(), [&b"a1"[..], b"b", b"a3"]);
    let queue = broker.queue("jobs");
    assert_eq!((&queue["waiting"]["reason"], &queue["messages_replaced"]), (&json!("rate"), &json!(1)));
    assert_eq!(queue["limits"]["max-delivery-rate"], 0.001);

    set(json!({ "group-header": "tenant" })).ok();
    assert_eq!(arrived(), [b"a2 again"]);
}

#[test]
fn a_policy_that_raises_the_concurrency_frees_what_waits_behind_a_key() {
    let broker = Broker::new();
    let jobs = broker.engine.queue("jobs").order_by_header("key").declare().unwrap();
    let _worker = jobs.consumer().start().unwrap();
    (0..5).for_each(|_| publish(&broker, "", json!({ "key": 1 })));

    broker
        .admin
        .put("/api/policies/%2F/wide", json!({ "pattern": "", "definition": { "group-concurrency": 3 } }))
        .ok();

    assert_eq!(jobs.counts().unwrap().unacked, 3);
}

#[test]
fn a_find_shows_states_and_holders_and_counts_by_a_field() {
    let broker = Broker::new();
    let jobs = broker.engine.queue("jobs").order_by_header("n").declare().unwrap();
    let _worker = jobs.consumer().tag("ann").prefetch(1).start().unwrap();
    for (body, headers) in [
        ("out", json!({ "n": 7 })),
        ("text", json!({ "n": "7" })),
        ("late", json!({ "n": 7, "x-deliver-at": 1_i64 << 43 })),
    ] {
        publish(&broker, body, headers);
    }
    let find = |request: Json| broker.admin.post(&format!("{JOBS}/find"), request).ok();

    let found = find(json!({ "where": { "headers.n": 7 }, "states": ["ready", "delayed", "unacked"] }));

    assert_eq!(
        (&found["matched"], column(&found["messages"], "state")),
        (&json!(2), json!(["unacked", "delayed"]))
    );
    assert_eq!(found["messages"][0]["holder"]["consumer_tag"], "ann");
    let either = find(json!({ "where": { "headers.n": { "any_of": [7, "7"] } }, "count": 1, "truncate": 2 }));
    assert_eq!((&either["matched"], column(&either["messages"], "payload")), (&json!(2), json!(["te"])));
    assert_eq!(
        find(json!({ "count_by": "routing_key" }))["counts"],
        json!([{ "value": "jobs", "count": 2 }])
    );
}

#[test]
fn a_request_that_might_remove_more_than_was_meant_is_refused() {
    let broker = Broker::new();
    let jobs = broker.filled("jobs", 3);
    for (request, words) in [
        (json!({ "where": { "mesage_id": "1" } }), "'mesage_id' in 'where'"),
        (json!({ "wehre": { "message_id": "1" } }), "'wehre'"),
        (json!({ "where": { "message_id": null } }), "must not be null"),
        (json!({ "where": { "older_than_ms": -1 } }), "'older_than_ms'"),
        (json!({ "where": "1" }), "'where'"),
        (json!({ "count": 1 }), "'count'"),
        (json!({ "states": [] }), "'states'"),
        (json!({ "states": ["unacked"] }), "can only be found"),
    ] {
        broker.admin.post(&format!("{JOBS}/remove"), request).fails(400, words);
    }
    broker.admin.post("/api/exchanges/%2F/amq.topic/remove", json!({})).fails(400, "does not delay");
    broker.admin.post(&format!("{JOBS}/redrive"), json!({ "to": "nowhere" })).fails(404, "nowhere");
    assert_eq!(broker.admin.post(&format!("{JOBS}/remove"), json!({ "dry_run": true })).ok()["matched"], 3);
    assert!(jobs.counts().unwrap().ready == 3 && !events(&broker).contains("removed"));

    let removed =
        broker.admin.post(&format!("{JOBS}/remove"), json!({ "where": { "body_contains": "1" } })).ok();

    assert_eq!(
        (removed, broker.waiting_bodies("jobs")),
        (json!({ "matched": 1, "scanned": 3 }), json!(["0", "2"]))
    );
    assert!(events(&broker).contains("queue.messages.removed"));
}

#[test]
fn a_search_needs_the_rights_of_a_get_and_a_redrive_also_those_of_a_publish() {
    let broker = Broker::new();
    let (ann, _queues) =
        (broker.user("ann", "management"), [broker.filled("jobs", 2), broker.filled("other", 0)]);
    let post = |action: &str, request: Json| ann.post(&format!("{JOBS}/{action}"), request);
    broker.permit("ann", "%2F", [".*", ".*", "^other$"]);
    ["find", "remove", "redrive"].into_iter().for_each(|action| post(action, json!({})).fails(401, "jobs"));
    ann.put(&format!("{JOBS}/pause"), json!({})).fails(401, "jobs");
    broker.permit("ann", "%2F", ["", "", ".*"]);
    assert_eq!(post("find", json!({})).ok()["matched"], 2);
    post("redrive", json!({ "to": "other" })).fails(401, "amq.default");

    broker.permit("ann", "%2F", ["", "^amq.default$", ".*"]);

    assert_eq!(post("redrive", json!({ "to": "other" })).ok()["moved"], 2);
    assert_eq!(broker.waiting_bodies("other"), json!(["0", "1"]));
}
