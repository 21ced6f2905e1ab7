//! The routes and value types that RabbitMQ's tools use.

use serde_json::{Value as Json, json};

use crate::{Broker, column};

/// What a RabbitMQ 4.2 with nothing in it answers, or 400 where Leveret refuses to make the thing.
const ANSWERS: &str = "
    200 GET auth
    200 GET auth/attempts/NODE
    200 GET auth/attempts/NODE/source
    204 DELETE auth/attempts/NODE
    200 GET all-configuration
    200 GET config/effective
    200 GET nodes/NODE/memory
    200 GET nodes/NODE/memory/relative
    200 GET nodes/NODE/memory/ets
    200 GET nodes/NODE/memory/ets/management/relative
    404 GET nodes/other/memory
    200 GET healthchecks/node/NODE
    200 GET health/checks/below-node-connection-limit
    200 GET health/checks/reached-target-cluster-size
    200 GET health/checks/certificate-expiration/1/months
    400 GET health/checks/certificate-expiration/1/ages
    200 GET health/checks/quorum-queues-without-elected-leaders/all-vhosts/
    200 GET health/checks/quorum-queues-without-elected-leaders/vhost/%2F/pattern/a
    200 GET queues/quorum/%2F/safe/status
    404 GET queues/quorum/%2F/none/status
    400 POST queues/quorum/%2F/safe/replicas/add
    400 DELETE queues/quorum/replicas/on/NODE/shrink
    400 POST queues/%2F/safe/actions
    204 POST rebalance/queues
    204 DELETE reset
    204 POST vhosts/%2F/start/NODE
    404 POST vhosts/none/start/NODE
    400 POST vhosts/%2F/deletion/protection
    204 DELETE vhosts/%2F/deletion/protection
    204 PUT feature-flags/quorum_queue/enable
    400 PUT feature-flags/none/enable
    400 PUT cluster-name
    204 DELETE vhost-limits/%2F/max-queues
    404 DELETE vhost-limits/none/max-queues
    204 DELETE user-limits/guest/max-channels
    404 GET users/none/topic-permissions
    404 GET topic-permissions/%2F/guest
    404 DELETE topic-permissions/%2F/guest/amq.topic
    404 GET operator-policies/%2F/none
    404 DELETE operator-policies/%2F/none
    404 GET parameters/shovel/%2F/none
    404 DELETE parameters/shovel/%2F/none
    404 DELETE global-parameters/none
    200 OPTIONS queues
    405 PATCH queues";

#[test]
fn each_of_rabbitmqs_routes_has_its_answer() {
    let broker = Broker::new();
    broker.engine.queue("safe").quorum(true).declare().unwrap();
    let node = broker.admin.get("/api/overview").ok()["node"].as_str().unwrap().to_owned();
    for line in ANSWERS.trim().lines() {
        let [status, method, path] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let answer = broker.admin.send(method, &format!("/api/{}", path.replace("NODE", &node)), b"");
        assert_eq!(answer.status.to_string(), status, "{line}: {answer:?}");
    }
}

#[test]
fn a_vhost_may_be_called_quorum() {
    let broker = Broker::new();
    broker.admin.put("/api/vhosts/quorum", json!({})).ok();
    broker.admin.put("/api/queues/quorum/replicas", json!({})).ok();
    assert_eq!(broker.admin.post("/api/queues/quorum/replicas/peek", json!({})).ok(), json!([]));
}

#[test]
fn a_hash_from_the_api_logs_in() {
    let broker = Broker::new();
    let hash = broker.admin.get("/api/auth/hash_password/open%20up").ok()["ok"].clone();
    broker.admin.put("/api/users/ana", json!({ "password_hash": hash, "tags": "management" })).ok();
    broker.anonymous().login("ana", "open up").get("/api/whoami").ok();
}

#[test]
fn the_flags_that_frameworks_ask_for_are_enabled() {
    let flags = Broker::new().admin.get("/api/feature-flags?name=stream_queue").ok();
    assert_eq!(column(&flags, "state"), json!(["enabled"]));
}

#[test]
fn a_queue_tells_every_limit_that_it_enforces() {
    let broker = Broker::new();
    let declare = |name: &str, arguments: Json| {
        broker
            .admin
            .put(&format!("/api/queues/%2F/{name}"), json!({ "durable": true, "arguments": arguments }))
            .ok();
        broker.queue(&format!("{name}?columns=delivery_limit,limits"))
    };
    let by_default = json!({ "delivery_limit": 20, "limits": { "delivery-limit": 20 } });
    assert_eq!(declare("a", json!({ "x-queue-type": "quorum" })), by_default);
    let unlimited = declare("b", json!({ "x-queue-type": "quorum", "x-delivery-limit": -1 }));
    assert_eq!(unlimited["delivery_limit"], "unlimited");
    let short = json!({ "limits": { "max-length": 3, "overflow": "drop-head" } });
    assert_eq!(declare("c", json!({ "x-max-length": 3 })), short);
}

#[test]
fn the_limit_on_connections_is_reported_and_checked() {
    let engine = leveret::Engine::in_memory();
    let builder = leveret::Server::builder(&engine).threads(1).max_connections(1).http("127.0.0.1:0");
    let server = builder.bind("127.0.0.1:0").unwrap();
    let admin = crate::Http::at(server.http_addr().unwrap()).login("guest", "guest");
    assert_eq!(admin.get("/api/nodes").ok()[0]["sockets_total"], 1);
    let _only = crate::Amqp::open(server.local_addr(), "guest", "guest", "/").unwrap();
    admin.get("/api/health/checks/below-node-connection-limit").fails(503, "limit is reached");
}

#[test]
fn a_whole_number_may_be_written_as_a_float_and_a_refusal_names_the_type() {
    let broker = Broker::new();
    broker.filled("jobs", 0);
    let definition =
        json!({ "max-length": 2.0, "message-ttl": 1e15, "consumer-timeout": 0, "delivery-limit": -2 });
    broker
        .admin
        .put("/api/policies/%2F/p", json!({ "pattern": "", "priority": 1.0, "definition": definition }))
        .ok();
    let limits = json!({ "max-length": 2, "overflow": "drop-head", "message-ttl": 315_360_000_000_u64 });
    assert_eq!(broker.queue("jobs")["limits"], limits);

    let properties = json!({ "priority": 5.0, "expiration": 60000, "ProtocolClassName": "basic" });
    let message = json!({ "routing_key": "jobs", "payload": "", "properties": properties });
    broker.admin.post("/api/exchanges/%2F/amq.default/publish", message).ok();
    let peeked = broker.admin.post("/api/queues/%2F/jobs/peek", json!({ "count": 1.0 })).ok();
    assert_eq!(peeked[0]["properties"], json!({ "expiration": "60000", "priority": 5 }));
    broker.admin.put("/api/queues/%2F/q", json!({ "durable": [1] })).fails(400, "it is a list");
}

#[test]
fn a_permission_is_pcre_on_bytes() {
    let broker = Broker::new();
    let ana = broker.user("ana", "management");
    broker.permit("ana", "%2F", [r"^[\w-.]{1,255}$", "", ""]);
    assert_eq!(ana.put("/api/queues/%2F/my-shop.orders", json!({})).status, 201);
    assert_eq!(ana.put("/api/queues/%2F/caf%C3%A9", json!({})).status, 401);
}

#[test]
fn a_pattern_that_backtracks_too_long_is_an_error_and_never_a_mismatch() {
    // The last alternative matches every name, but is reached only after the first has failed in every way.
    let (pattern, name, words) = (r"^(?:(z|z)*\1y|.)", "z".repeat(40), "backtracks more than 100000 times");
    let policy = json!({ "pattern": pattern, "definition": { "max-length": 1 } });
    let broker = Broker::new();
    let ana = broker.user("ana", "management");
    broker.permit("ana", "%2F", [pattern; 3]);

    for kind in ["queues", "exchanges"] {
        let path = format!("/api/{kind}/%2F/{name}");
        ana.put(&path, json!({})).fails(401, words);
        broker.admin.put(&path, json!({})).ok();
        broker
            .admin
            .get(&format!("/api/{kind}?use_regex=true&name=(z%7Cz)*%5C1%5B%5Ez%5D"))
            .fails(400, words);
        broker.admin.put("/api/policies/%2F/p", policy.clone()).fails(400, words);
        broker.admin.delete(&path).ok();
        broker.admin.put("/api/policies/%2F/p", policy.clone()).ok();
        broker.admin.put(&path, json!({})).fails(400, words);
        broker.admin.delete("/api/policies/%2F/p").ok();
    }
}
