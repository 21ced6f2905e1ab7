//! An import keeps the meaning of its file, and says where it cannot.

use leveret::Message;
use serde_json::{Value as Json, json};

use crate::http::Answer;
use crate::{Broker, EVERYTHING, PASSWORD, column};

fn import(broker: &Broker, query: &str, definitions: Json) -> Answer {
    broker.admin.post(&format!("/api/definitions{query}"), definitions)
}

fn exported(broker: &Broker) -> Json {
    broker.admin.get("/api/definitions").ok()
}

fn policy(name: &str, priority: i64, definition: Json) -> Json {
    json!({ "vhost": "/", "name": name, "pattern": "", "priority": priority, "definition": definition })
}

fn queue(name: &str, kind: &str) -> Json {
    json!({ "vhost": "/", "name": name, "arguments": { "x-queue-type": kind } })
}

/// The policies of a classic and of a quorum queue, once `definition` is imported above a lower policy.
fn policies_under(mut file: Json, definition: Json) -> Json {
    let broker = Broker::new();
    file["policies"] = json!([policy("low", 0, json!({ "max-length": 1 })), policy("high", 1, definition)]);
    file["queues"] = json!([queue("a", "classic"), queue("b", "quorum")]);
    import(&broker, "", file).ok();
    let copy = Broker::new();
    import(&copy, "", exported(&broker)).ok();
    let [policies, copied] = [broker, copy].map(|it| column(&it.admin.get("/api/queues").ok(), "policy"));
    assert_eq!(policies, copied, "an export keeps the meaning");
    policies
}

#[test]
fn what_a_file_does_not_call_transient_is_durable() {
    let broker = Broker::new();
    let item = json!([{ "vhost": "/", "name": "a" }, { "vhost": "/", "name": "b", "durable": false }]);
    assert_eq!(import(&broker, "", json!({ "queues": item, "exchanges": item })).status, 204);
    for section in ["queues", "exchanges"] {
        assert_eq!(column(&exported(&broker)[section], "durable"), json!([true, false]));
    }
}

#[test]
fn a_user_keeps_what_the_entry_does_not_mention() {
    let broker = Broker::new();
    let ana = broker.user("ana", "management");
    import(&broker, "", json!({ "users": [{ "name": "ana" }] })).ok();
    assert_eq!(ana.get("/api/whoami").ok()["tags"], json!(["management"]));

    import(&broker, "", json!({ "users": [{ "name": "ana", "password_hash": "" }] })).ok();
    assert_eq!(ana.get("/api/whoami").status, 401);
}

#[test]
fn permissions_inside_a_user_are_granted() {
    let broker = Broker::new();
    let rights = json!({ "shop": { "configure": "", "write": "^a", "read": ".*" } });
    let user = json!({ "name": "ana", "password": PASSWORD, "tags": "", "permissions": rights });
    assert_eq!(import(&broker, "", json!({ "users": [user], "vhosts": [{ "name": "shop" }] })).status, 204);
    broker.admin.put("/api/users/bo", user).ok();
    for name in ["ana", "bo"] {
        assert_eq!(broker.admin.get(&format!("/api/permissions/shop/{name}")).ok()["write"], "^a");
    }
}

#[test]
fn a_hash_that_cannot_be_checked_is_reported_and_stops_nothing() {
    let broker = Broker::new();
    let users = json!([
        { "name": "short", "password_hash": "AAAA" },
        { "name": "other", "password_hash": "AAAA", "hashing_algorithm": "rabbit_password_hashing_bcrypt" },
    ]);
    let report = import(&broker, "", json!({ "users": users, "queues": [queue("a", "classic")] })).ok();
    assert_eq!((&report["imported"], report["skipped"].as_array().unwrap().len()), (&json!(3), 2));
}

#[test]
fn a_reserved_name_is_passed_over_with_its_bindings() {
    let broker = Broker::new();
    let exchanges = ["amq.mine", "amq.topic", "mine"].map(|name| json!({ "vhost": "/", "name": name }));
    let binding =
        json!({ "vhost": "/", "source": "amq.mine", "destination": "mine", "destination_type": "exchange" });
    let report = import(&broker, "", json!({ "exchanges": exchanges, "bindings": [binding] })).ok();
    assert_eq!(report["skipped"].as_array().unwrap().len(), 2);
    assert_eq!(column(&exported(&broker)["exchanges"], "name"), json!(["mine"]));
}

#[test]
fn an_exported_policy_reaches_only_the_queue_types_that_it_did_on_rabbitmq() {
    for (definition, expected) in [
        (json!({ "delivery-limit": 2 }), ["low", "high"]),
        (json!({ "dead-letter-strategy": "at-least-once" }), ["low", "high"]),
        (json!({ "queue-mode": "lazy", "max-length": 5 }), ["high", "low"]),
        (json!({ "ha-mode": "all", "message-ttl": 5 }), ["high", "low"]),
        (json!({ "queue-master-locator": "client-local" }), ["high", "low"]),
        (json!({ "max-age": "7D", "max-length-bytes": 10 }), ["low", "low"]),
        (json!({ "federation-upstream-set": "all" }), ["high", "high"]),
    ] {
        let file = json!({ "rabbit_version": "4.2.5" });
        assert_eq!(policies_under(file, definition.clone()), json!(expected), "{definition}");
    }
}

#[test]
fn a_policy_that_was_written_for_leveret_keeps_its_meaning() {
    for file in [json!({}), json!({ "rabbit_version": "4.2.0", "product_name": "Leveret" })] {
        assert_eq!(policies_under(file, json!({ "delivery-limit": 2 })), json!(["high", "high"]));
    }
}

#[test]
fn the_overflow_of_a_quorum_queue_depends_on_where_its_policy_was_made() {
    let (refuse, drop) = ("reject-publish", "drop-head");
    for (dialect, of_policy, own, expected) in [
        ("rabbitmq", refuse, drop, refuse),
        ("rabbitmq", drop, refuse, drop),
        ("leveret", refuse, drop, refuse),
        ("leveret", drop, refuse, refuse),
        ("leveret-0.1", refuse, drop, drop),
    ] {
        let (broker, mut jobs) = (Broker::new(), queue("jobs", "quorum"));
        jobs["arguments"]["x-overflow"] = own.into();
        let policies = [policy("p", 0, json!({ "overflow": of_policy, "max-length": 1 }))];
        import(&broker, "", json!({ "policy_dialect": dialect, "policies": policies, "queues": [jobs] }))
            .ok();
        assert_eq!(broker.queue("jobs")["limits"]["overflow"], expected, "{dialect}");
    }
}

#[test]
fn a_low_policy_does_not_trim_a_queue_while_a_higher_one_is_still_to_come() {
    let broker = Broker::new();
    broker.filled("jobs", 5);
    let policies =
        [policy("low", 0, json!({ "max-length": 1 })), policy("high", 1, json!({ "max-length": 9 }))];
    import(&broker, "", json!({ "policies": policies })).ok();
    assert_eq!(broker.queue("jobs")["messages"], 5);
}

#[test]
fn a_policy_that_cannot_be_honoured_changes_nothing() {
    let broker = Broker::new();
    let before = exported(&broker);
    for (definition, cause) in [
        (json!({ "message-ttl": 1, "dead-leter-exchange": "d" }), "the nearest is 'dead-letter-exchange'"),
        (json!({ "max-length": "many" }), "of type 'longstr'"),
    ] {
        let policies = [policy("low", 0, json!({ "max-length": 1 })), policy("high", 1, definition)];
        import(&broker, "", json!({ "policies": policies })).fails(400, cause);
    }
    assert_eq!(exported(&broker), before);
}

#[test]
fn an_imported_float_matches_the_header_that_it_was_made_from() {
    let broker = Broker::new();
    let mut random = fastrand::Rng::with_seed(1);
    let floats: Vec<f64> = (0..200).map(|_| random.f64() * 1000.0).collect();
    let binding = |float: &f64| json!({ "vhost": "/", "source": "amq.headers", "destination": "jobs", "arguments": { "f": float } });
    let jobs = broker.filled("jobs", 0);
    import(&broker, "", json!({ "bindings": floats.iter().map(binding).collect::<Json>() })).ok();

    let headers = broker.engine.exchange("amq.headers", leveret::ExchangeKind::Headers).declare().unwrap();
    for float in floats {
        headers.publish("", Message::builder("").header("f", float).build().unwrap()).unwrap();
    }
    assert_eq!(jobs.purge().unwrap(), 200);
}

#[test]
fn a_file_that_holds_no_definitions_is_an_error() {
    let broker = Broker::new();
    for (file, cause) in [
        (json!({}), "holds no definitions"),
        (json!({ "error": "not_authorized", "reason": "Login failed" }), "an error answer"),
        (json!({ "queus": [{}] }), "the nearest is 'queues'"),
        (json!([]), "must be a JSON object"),
    ] {
        import(&broker, "", file).fails(400, cause);
    }
    let twice = br#"{"queues": [], "queues": []}"#;
    broker.admin.send("POST", "/api/definitions", twice).fails(400, "there twice");
}

#[test]
fn a_dry_run_reports_what_the_import_then_does_and_changes_nothing() {
    let broker = Broker::new();
    broker.engine.queue("differs").max_length(1).declare().unwrap();
    broker.filled("old", 0);
    let binding = |to: &str| json!({ "vhost": "/", "source": "amq.direct", "destination": to });
    let mut file: Json = serde_json::from_str(crate::definitions::RABBITMQ).unwrap();
    let bad = json!({ "vhost": "/", "name": "bad", "arguments": { "x-max-length": -1 } });
    file["queues"].as_array_mut().unwrap().extend([queue("differs", "classic"), bad]);
    file["bindings"].as_array_mut().unwrap().extend([binding("old"), binding("nowhere")]);
    let before = exported(&broker);

    let dry: Json = serde_json::from_str(&import(&broker, "?dry_run=true", file.clone()).text).unwrap();
    assert_eq!((&dry["dry_run"], exported(&broker)), (&json!(true), before));

    let real: Json = serde_json::from_str(&import(&broker, "", file).text).unwrap();
    assert_eq!(real["failed"].as_array().unwrap().len(), 2);
    for key in ["imported", "skipped", "widened", "failed"] {
        assert_eq!(dry[key], real[key], "{key}");
    }
}

#[test]
fn wider_rights_are_reported_and_stop_a_strict_import() {
    let broker = Broker::new();
    broker.user("ana", "management");
    broker.permit("ana", "%2F", ["", "^a", ".*"]);
    let rights = |[configure, write, read]: [&str; 3]| json!({ "permissions": [{ "user": "ana", "vhost": "/", "configure": configure, "write": write, "read": read }] });
    let topic = |write: &str| json!({ "topic_permissions": [{ "user": "ana", "vhost": "/", "exchange": "amq.topic", "write": write, "read": "" }] });
    let limit = |most: i64| json!({ "users": [{ "name": "ana", "limits": { "max-channels": most } }] });
    for narrower in [rights(["^$", "^a", "^b"]), topic("^a"), limit(1)] {
        assert_eq!(import(&broker, "?strict=true", narrower).status, 204);
    }

    for (file, gain) in [
        (json!({ "users": [{ "name": "ana", "tags": ["administrator"] }] }), "gains the tag 'administrator'"),
        (topic("^b"), "at exchange 'amq.topic', write goes from '^a' to '^b'"),
        (limit(2), "its limit 'max-channels' is raised"),
        (rights(EVERYTHING), "write goes from '^a' to '.*'"),
    ] {
        let before = exported(&broker);
        import(&broker, "?strict=true", file.clone()).fails(400, "strict_import_refused");
        assert_eq!(exported(&broker), before);
        assert!(import(&broker, "", file).ok()["widened"][0].as_str().unwrap().contains(gain));
    }
}

#[test]
fn an_import_into_one_vhost_does_not_merge_several() {
    let broker = Broker::new();
    let file = |first: &str| json!({ "queues": [{ "vhost": first, "name": "a" }, { "vhost": "other", "name": "b" }] });
    import(&broker, "/%2F", file("third")).fails(400, "several vhosts");
    import(&broker, "/%2F", file("/")).fails(200, "another vhost");
    assert_eq!(column(&exported(&broker)["queues"], "name"), json!(["a"]));
}

#[test]
fn a_repeated_import_touches_nothing() {
    let broker = Broker::new();
    let mut file: Json = serde_json::from_str(crate::definitions::RABBITMQ).unwrap();
    let cy = json!({ "name": "cy", "password": PASSWORD, "tags": "management" });
    file["users"].as_array_mut().unwrap().push(cy);
    // Only an import that leaves something out answers with a report.
    file["queues"].as_array_mut().unwrap().push(queue("amq.reserved", "classic"));
    import(&broker, "", file.clone()).ok();
    let session = broker.anonymous().login("cy", PASSWORD).session();
    let declared = || broker.admin.get("/api/overview").ok()["churn_rates"]["queue_declared"].clone();
    let before = declared();

    let report = import(&broker, "", file).ok();

    assert_eq!((&report["unchanged"], declared()), (&report["imported"], before));
    session.get("/api/whoami").ok();
}
