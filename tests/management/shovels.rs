//! Shovels, within one broker and between two.

use std::net::SocketAddr;
use std::time::Duration;

use leveret::{Engine, Message, Overflow, Queue};
use serde_json::{Value as Json, json};

use crate::http::Answer;
use crate::{Broker, EVERYTHING, Http, PASSWORD, PATIENCE, column, eventually};

const MOVER: &str = "/api/parameters/shovel/%2F/mover";
const STATUS: &str = "/api/shovels/vhost/%2F/mover";
/// What RabbitMQ 4.2.5 exported from a virtual host with two shovels, less the fields that say nothing of them.
const RABBITMQ: &str = r#"{"rabbit_version":"4.2.5","original_vhost_name":"probe","limits":[],"parameters":[
{"value":{"dest-add-forward-headers":true,"dest-add-timestamp-header":true,"dest-publish-properties":{"priority":3},
"dest-queue":"out","dest-uri":["amqp:///probe"],"src-exchange-key":"k","src-queue":"in","src-queue-args":{},
"src-uri":"amqp:///probe"},"component":"shovel","name":"a"},
{"value":{"dest-queue":"y","dest-uri":"amqp:///probe","src-address":"/queues/p","src-protocol":"amqp10",
"src-uri":"amqp://guest:guest@127.0.0.1:1"},"component":"shovel","name":"d"}],"policies":[],"queues":[
{"name":"out","durable":true,"auto_delete":false,"arguments":{"x-queue-type":"quorum"}},
{"name":"in","durable":true,"auto_delete":false,"arguments":{"x-queue-type":"classic"}}]}"#;

/// From `in` to `out` on this broker, but for `changes`. There `null` takes a key out.
fn save(client: &Http, changes: Json) -> Answer {
    let mut value =
        json!({ "src-uri": "amqp://", "src-queue": "in", "dest-uri": "amqp://", "dest-queue": "out" });
    value.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    client.put(MOVER, json!({ "value": value }))
}

/// Waits until the shovel's status has all of `fields`, and returns it. A text need only be part of its field.
#[track_caller]
fn shows(broker: &Broker, fields: Json) -> Json {
    let started = std::time::Instant::now();
    loop {
        let status = broker.admin.get(STATUS).ok();
        let has = |(key, wanted): (&String, &Json)| match (status[key].as_str(), wanted.as_str()) {
            (Some(text), Some(part)) => text.contains(part),
            _ => status[key] == *wanted,
        };
        if fields.as_object().unwrap().iter().all(has) {
            return status;
        }
        assert!(started.elapsed() < PATIENCE, "{status}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Takes and acks the next `count` bodies, which are numbers.
fn take(queue: &Queue, count: usize) -> Vec<usize> {
    let mut consumer = queue.consumer().prefetch(1).start().unwrap();
    let next = |_| {
        let delivery = consumer.recv_timeout(PATIENCE).unwrap();
        let number = str::from_utf8(delivery.body()).unwrap().parse().unwrap();
        delivery.ack();
        number
    };
    (0..count).map(next).collect()
}

fn depth(broker: &Broker, queue: &str) -> u64 {
    broker.queue(queue)["messages"].as_u64().unwrap()
}

fn uri(address: SocketAddr) -> String {
    format!("amqp://guest:guest@{address}")
}

#[test]
fn a_backlog_and_what_follows_go_to_another_broker_and_back_in_order() {
    let (near, far) = (Broker::new(), Broker::new());
    let (source, back) = (near.filled("in", 3000), near.filled("back", 0));
    let far_uri = uri(far.server.local_addr());
    assert_eq!(save(&near.admin, json!({ "dest-uri": far_uri })).status, 201);
    let value =
        json!({ "src-uri": far_uri, "src-queue": "out", "dest-uri": "amqp://", "dest-queue": "back" });
    near.admin.put("/api/parameters/shovel/%2F/return", json!({ "value": value })).ok();
    source.publish("3000").unwrap();

    assert_eq!(take(&back, 3001), Vec::from_iter(0..=3000));
    let status =
        shows(&near, json!({ "state": "running", "forwarded": 3001, "pending": 0, "dest_queue": "out" }));
    assert_eq!(status["dest_uri"], format!("amqp://{}/%2F", far.server.local_addr()));
    eventually(|| depth(&near, "in") + depth(&far, "out") == 0);
    let metrics = near.admin.get("/metrics").text;
    assert!(
        metrics.contains("leveret_shovel_forwarded_total{vhost=\"/\",shovel=\"mover\"} 3001\n"),
        "{metrics}"
    );
    assert!(near.admin.get("/metrics/aggregated").text.contains("leveret_shovel_down 0\n"));
}

#[test]
fn large_messages_pass_whole() {
    let broker = Broker::new();
    let (source, target) = (broker.filled("in", 0), broker.filled("out", 0));
    let body = Vec::from_iter((0..5_000_000_u32).map(|at| (at % 251) as u8));
    (0..5).for_each(|_| source.publish(body.clone()).unwrap());
    save(&broker.admin, json!({})).ok();
    let mut consumer = target.consumer().start().unwrap();
    for _ in 0..5 {
        let delivery = consumer.recv_timeout(PATIENCE).unwrap();
        assert!(delivery.body() == body);
        delivery.ack();
    }
}

#[test]
fn a_full_destination_blocks_the_shovel_and_uses_up_no_attempt() {
    let broker = Broker::new();
    broker.filled("in", 60);
    let target =
        broker.engine.queue("out").max_length(7).overflow(Overflow::RejectPublish).declare().unwrap();
    save(&broker.admin, json!({})).ok();

    shows(
        &broker,
        json!({ "blocked_status": "blocked", "reason": "refuses", "forwarded": 7, "pending": 53 }),
    );
    assert_eq!(broker.queue("in")["messages_unacknowledged"], 53);
    let mut numbers = take(&target, 60);
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..60));
    shows(&broker, json!({ "blocked_status": "running", "reason": null, "forwarded": 60, "failures": 0 }));
}

#[test]
fn a_memory_alarm_blocks_the_shovel_until_it_ends() {
    let (near, far) =
        (Broker::new(), Broker::of(Engine::builder().memory_limit(1 << 20).in_memory().unwrap()));
    let (source, ballast) = (near.filled("in", 0), far.filled("ballast", 0));
    let definition = json!({ "src-uri": uri(near.server.local_addr()) });
    save(&far.admin, definition).ok();
    shows(&far, json!({ "state": "running" }));
    while ballast.publish(vec![0; 100_000]).is_ok() {}
    source.publish("0").unwrap();

    shows(&far, json!({ "blocked_status": "blocked", "reason": "memory", "pending": 1 }));
    ballast.purge().unwrap();
    shows(&far, json!({ "blocked_status": "running", "forwarded": 1 }));
}

#[test]
fn a_lost_destination_gives_way_to_the_next_uri_which_gets_what_was_held() {
    let (near, far) = (Broker::new(), Broker::new());
    let (source, address) = (near.filled("in", 1), far.server.local_addr());
    far.user("ana", "");
    far.permit("ana", "%2F", EVERYTHING);
    save(&near.admin, json!({ "dest-uri": [format!("amqp://ana:{PASSWORD}@{address}"), uri(address)] })).ok();
    shows(&near, json!({ "forwarded": 1 }));

    far.admin.delete("/api/users/ana").ok();
    shows(&near, json!({ "failures": 1 }));
    source.publish("1").unwrap();

    shows(&near, json!({ "state": "running", "forwarded": 2 }));
    assert_eq!(column(&far.admin.get("/api/connections").ok(), "user"), json!(["guest"]));
    assert_eq!(take(&far.engine.find_queue("out").unwrap(), 2), [0, 1]);
}

#[test]
fn a_deleted_queue_at_either_end_is_declared_again_and_nothing_is_lost() {
    let broker = Broker::new();
    let source = broker.filled("in", 0);
    save(&broker.admin, json!({ "dest-queue-args": { "x-max-priority": 3 } })).ok();
    shows(&broker, json!({ "state": "running" }));

    broker.admin.delete("/api/queues/%2F/out").ok();
    source.publish("0").unwrap();
    shows(&broker, json!({ "forwarded": 1, "failures": 1 }));
    assert_eq!(broker.queue("out")["arguments"]["x-max-priority"], 3);

    broker.admin.delete("/api/queues/%2F/in").ok();
    shows(&broker, json!({ "state": "running", "failures": 2 }));
    broker.engine.find_queue("in").unwrap().publish("1").unwrap();
    assert_eq!(take(&broker.engine.find_queue("out").unwrap(), 2), [0, 1]);
}

#[test]
fn a_predeclared_queue_is_not_made_and_a_restart_tries_at_once() {
    let broker = Broker::new();
    broker.filled("in", 1);
    save(&broker.admin, json!({ "dest-predeclared": true, "reconnect-delay": 0 })).ok();
    shows(&broker, json!({ "state": "terminated", "reason": "no queue 'out'" }));
    assert_eq!(broker.queue("in")["messages_ready"], 1);

    broker.filled("out", 0);
    broker.admin.delete(&format!("{STATUS}/restart")).ok();
    shows(&broker, json!({ "state": "running", "forwarded": 1 }));
}

#[test]
fn each_change_is_an_event_and_a_shovel_can_carry_events() {
    let broker = Broker::new();
    let ends = json!({ "src-queue": null, "src-exchange": "amq.rabbitmq.event", "src-exchange-key": "user.created" });
    assert_eq!([(); 2].map(|()| save(&broker.admin, ends.clone()).status), [201, 204]);
    let events = |kind: &str| broker.admin.get(&format!("/api/events?event={kind}")).ok();
    eventually(|| events("shovel.worker.status") != json!([]));
    broker.user("ana", "");
    shows(&broker, json!({ "forwarded": 1 }));
    broker.admin.delete(&format!("{STATUS}/restart")).ok();
    broker.admin.delete(MOVER).ok();

    assert_eq!(column(&events("parameter"), "event"), json!(["parameter.set", "parameter.cleared"]));
    assert_eq!(column(&events("shovel.restarted"), "user"), json!(["guest"]));
}

#[test]
fn a_routing_key_is_replaced_or_kept_and_a_cc_header_makes_no_copy() {
    let broker = Broker::new();
    let copies = broker.filled("copies", 0);
    broker.filled("in", 0);
    broker.admin.post("/api/bindings/%2F/e/amq.fanout/q/in", json!({})).ok();
    let message =
        json!({ "routing_key": "k", "payload": "", "properties": { "headers": { "CC": ["copies"] } } });
    for keeps in [false, true] {
        save(&broker.admin, json!({ "dest-keep-routing-key": keeps })).ok();
        broker.admin.post("/api/exchanges/%2F/amq.fanout/publish", message.clone()).ok();
        shows(&broker, json!({ "forwarded": 1 }));
    }
    broker.admin.delete(MOVER).ok();

    assert_eq!(
        column(&broker.admin.post("/api/queues/%2F/out/peek", json!({})).ok(), "routing_key"),
        json!(["out", "k"])
    );
    assert_eq!(copies.purge().unwrap(), 0);
    assert!(!broker.admin.get("/api/exchanges").text.contains("leveret-shovel"));
}

#[test]
fn between_exchanges_what_reaches_no_queue_is_counted() {
    let broker = Broker::new();
    broker.filled("out", 0);
    broker.admin.post("/api/bindings/%2F/e/amq.direct/q/out", json!({ "routing_key": "order.new" })).ok();
    let ends = json!({ "src-queue": null, "src-exchange": "amq.topic", "src-exchange-key": "order.*",
        "dest-queue": null, "dest-exchange": "amq.direct" });
    save(&broker.admin, ends).ok();
    shows(&broker, json!({ "state": "running" }));
    for key in ["invoice.new", "order.old", "order.new"] {
        broker
            .admin
            .post("/api/exchanges/%2F/amq.topic/publish", json!({ "routing_key": key, "payload": key }))
            .ok();
    }
    shows(&broker, json!({ "forwarded": 2, "unroutable": 1 }));
    assert_eq!(broker.waiting_bodies("out"), json!(["order.new"]));
}

#[test]
fn a_shovel_deletes_itself_after_a_count_or_its_backlog() {
    let broker = Broker::new();
    let source = broker.filled("in", 3);
    save(&broker.admin, json!({ "src-delete-after": 5 })).ok();
    shows(&broker, json!({ "forwarded": 3, "remaining": 2 }));
    eventually(|| depth(&broker, "in") == 0);
    source.publish_batch((3..50).map(|number: u32| number.to_string().into_bytes())).unwrap();
    eventually(|| broker.admin.get(MOVER).status == 404);
    assert_eq!([depth(&broker, "in"), depth(&broker, "out")], [45, 5]);

    save(&broker.admin, json!({ "delete-after": "queue-length", "prefetch-count": 8 })).ok();
    eventually(|| broker.admin.get(MOVER).status == 404);
    assert_eq!(take(&broker.engine.find_queue("out").unwrap(), 50), Vec::from_iter(0..50));
}

#[test]
fn a_shovel_outlives_restarts_in_mid_flow_and_repeats_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let open = || Broker::of(Engine::open(&dir).unwrap());
    let broker = open();
    broker.filled("in", 5000);
    save(&broker.admin, json!({ "src-prefetch-count": 50 })).ok();
    let mut broker = Some(broker);
    for closes_engine_first in [false, true] {
        let running = broker.take().unwrap();
        eventually(|| running.admin.get(STATUS).ok()["forwarded"] != 0 || depth(&running, "in") == 0);
        if closes_engine_first {
            running.engine.close().unwrap();
        }
        drop(running);
        broker = Some(open());
    }
    let broker = broker.unwrap();
    eventually(|| depth(&broker, "in") == 0);
    assert_eq!(take(&broker.engine.find_queue("out").unwrap(), 5000), Vec::from_iter(0..5000));

    broker.admin.delete(MOVER).ok();
    drop(broker);
    assert_eq!(open().admin.get("/api/parameters").ok(), json!([]));
}

#[test]
fn two_servers_of_one_engine_run_a_shovel_once_and_it_goes_with_its_vhost() {
    let first = Broker::new();
    let second = Broker::of(first.engine.clone());
    first.admin.put("/api/vhosts/other", json!({})).ok();
    let value =
        json!({ "src-uri": "amqp://", "src-queue": "in", "dest-uri": "amqp://", "dest-queue": "out" });
    first.admin.put("/api/parameters/shovel/other/mover", json!({ "value": value })).ok();
    eventually(|| second.admin.get("/api/shovels").ok()[0]["state"] == "running");
    assert_eq!(second.queue("in")["consumers"], 1);

    second.admin.delete("/api/vhosts/other").ok();
    eventually(|| second.queue("in")["consumers"] == 0);
    second.admin.put("/api/vhosts/other", json!({})).ok();
    assert_eq!(second.admin.get("/api/shovels").ok(), json!([]));
}

#[test]
fn a_bad_definition_is_refused_by_its_key_and_no_password_is_quoted() {
    let broker = Broker::new();
    for (changes, words) in [
        (json!({ "src-queue": null }), "give 'src-queue' or 'src-exchange'"),
        (json!({ "dest-exchange": "x" }), "not both"),
        (json!({ "dest-queue": "in" }), "the same queue"),
        (json!({ "dest-uri": null }), "'dest-uri' is missing"),
        (json!({ "dest-uri": [] }), "'dest-uri' must be a URI"),
        (json!({ "src-uri": "amqp://u:hunter2/x@h" }), "'src-uri' is ambiguous"),
        (json!({ "src-uri": "amqps://u:hunter2@" }), "needs a host"),
        (json!({ "amqp://u:hunter2@h": 1 }), "has no key"),
        (json!({ "src-qeue": "in" }), "the nearest is 'src-queue'"),
        (json!({ "src-queue": "q".repeat(256) }), "at most 255 bytes"),
        (json!({ "src-queue-args": { "k".repeat(256): 1 } }), "malformed"),
        (json!({ "src-queue-args": { "k": "v".repeat(70_000) } }), "limited to 65536 bytes"),
        (json!({ "ack-mode": "hunter2" }), "'ack-mode' must be"),
        (json!({ "reconnect-delay": -1 }), "'reconnect-delay' must be"),
        (json!({ "dest-publish-properties": { "priority": 256 } }), "from 0 to 255"),
        (json!({ "dest-publish-properties": { "headers": {} } }), "may have content_type"),
        (json!({ "dest-protocol": "amqp10" }), "only AMQP 0-9-1"),
    ] {
        let answer = save(&broker.admin, changes);
        answer.fails(400, words);
        assert!(!answer.text.contains("hunter2"), "{answer:?}");
    }
    broker
        .admin
        .put("/api/parameters/federation-upstream/%2F/x", json!({ "value": {} }))
        .fails(400, "no federation");
    assert_eq!(broker.admin.get("/api/parameters").ok(), json!([]));
}

#[test]
fn only_its_author_and_administrators_see_a_shovels_login() {
    let broker = Broker::new();
    let [author, colleague, monitor, viewer] =
        [("ana", "policymaker"), ("bo", "policymaker"), ("cy", "monitoring"), ("di", "management")].map(
            |(name, tag)| {
                let client = broker.user(name, tag);
                broker.permit(name, "%2F", EVERYTHING);
                client
            },
        );
    save(&author, json!({ "dest-uri": format!("amqp://nobody:hunter2@{}", broker.server.local_addr()) }))
        .ok();
    shows(&broker, json!({ "state": "terminated", "reason": "check the URL's user and password" }));

    let tells = |client: &Http, path: &str| client.get(path).text.contains("hunter2");
    assert_eq!([&broker.admin, &author, &colleague].map(|client| tells(client, MOVER)), [true, true, false]);
    assert!(!tells(&colleague, "/api/parameters"));
    assert!(
        !["/api/shovels", STATUS, "/api/connections", "/api/events", "/metrics"]
            .iter()
            .any(|path| tells(&broker.admin, path))
    );
    let listed =
        [&colleague, &monitor, &viewer].map(|client| column(&client.get("/api/shovels").ok(), "name"));
    assert_eq!(listed, [json!(["mover"]), json!(["mover"]), json!([])]);
}

#[test]
fn a_policymakers_shovel_can_do_no_more_than_its_author() {
    let broker = Broker::new();
    broker.admin.put("/api/vhosts/other", json!({})).ok();
    let (author, address) = (broker.user("ana", "policymaker"), broker.server.local_addr());
    broker.permit("ana", "%2F", [".*", ".*", "^in$"]);
    for (changes, words) in [
        (json!({ "src-queue": "secrets" }), "read access to queue 'secrets'"),
        (json!({ "dest-uri": "amqp:///other" }), "access to vhost 'other' refused"),
        (json!({ "src-uri": "amqp://guest@" }), "name another user"),
        (json!({ "src-uri": "amqp://guest:guest@" }), "log in as guest"),
        (json!({ "src-uri": format!("amqp://{address}") }), "log in as guest"),
        (json!({ "src-uri": format!("amqp://ana@{address}?password_file=x") }), "name a file"),
        (json!({ "src-uri": format!("amqps://ana:x@{address}?certfile=x") }), "name a file"),
    ] {
        save(&author, changes).fails(401, words);
    }
    save(&author, json!({ "src-uri": "amqp://ana:wrong@" })).ok();
    shows(&broker, json!({ "state": "terminated", "reason": "source: this broker answered 403" }));
    save(&author, json!({ "src-uri": format!("amqp://ana:{PASSWORD}@") })).ok();
    shows(&broker, json!({ "state": "running" }));

    save(&author, json!({})).ok();
    shows(&broker, json!({ "state": "running" }));
    broker.permit("ana", "%2F", [".*", ".*", "^$"]);
    shows(&broker, json!({ "state": "terminated", "reason": "read access to queue 'in'" }));

    let export = broker.admin.get("/api/definitions").ok();
    let restored = Broker::new();
    restored.admin.post("/api/definitions", export).ok();
    shows(&restored, json!({ "state": "terminated", "reason": "read access to queue 'in'" }));
    restored.admin.delete("/api/users/ana").ok();
    restored.admin.delete(&format!("{STATUS}/restart")).ok();
    shows(&restored, json!({ "state": "terminated", "reason": "no longer exists" }));
}

#[test]
fn an_administrators_shovel_outlives_its_author_and_keeps_a_user_id() {
    let broker = Broker::new();
    let source = broker.filled("in", 0);
    save(&broker.user("root", "administrator"), json!({})).ok();
    broker.admin.delete("/api/users/root").ok();
    source.publish(Message::builder("0").user_id("ana").build().unwrap()).unwrap();
    shows(&broker, json!({ "forwarded": 1, "failures": 0 }));
    assert_eq!(
        broker.admin.post("/api/queues/%2F/out/peek", json!({})).ok()[0]["properties"]["user_id"],
        "ana"
    );
}

#[test]
fn an_export_of_rabbitmq_brings_its_shovels_after_their_queues() {
    let broker = Broker::new();
    let import = |query: &str| {
        broker.admin.send("POST", &format!("/api/definitions{query}"), RABBITMQ.as_bytes()).ok()
    };
    assert_eq!(import("?dry_run=true")["imported"], 4);
    assert_eq!(broker.admin.get("/api/shovels").ok(), json!([]));
    let skipped = import("")["skipped"].clone();
    assert_eq!(skipped.as_array().unwrap().len(), 1, "{skipped}");
    assert!(
        skipped[0].as_str().unwrap().starts_with("shovel 'd' in vhost 'probe': 'src-protocol'"),
        "{skipped}"
    );
    assert_eq!(import("")["unchanged"], 3);

    broker
        .admin
        .post("/api/exchanges/probe/amq.default/publish", json!({ "routing_key": "in", "payload": "" }))
        .ok();
    let peek = || broker.admin.post("/api/queues/probe/out/peek", json!({})).ok()[0]["properties"].clone();
    eventually(|| peek()["priority"] == 3);
    let headers = &peek()["headers"];
    let trail = json!([{ "dest-queue": "out", "dest-uri": "amqp:///probe", "shovel-name": "a", "shovel-type": "dynamic",
        "shovel-vhost": "probe", "shovelled-by": "leveret", "src-queue": "in", "src-uri": "amqp:///probe" }]);
    assert_eq!(headers["x-shovelled"], trail);
    assert!(headers["x-shovelled-timestamp"].as_u64() > Some(1_700_000_000));
    let given: Json = serde_json::from_str(RABBITMQ).unwrap();
    assert_eq!(
        broker.admin.get("/api/definitions/probe").ok()["parameters"],
        json!([given["parameters"][0]])
    );
}

#[test]
fn a_shovel_copies_the_backlog_of_a_stream_only_if_it_is_told_where_to_start() {
    let broker = Broker::new();
    let stream = broker.engine.stream("in").declare().unwrap();
    for body in ["0", "1", "2"] {
        stream.publish(body).unwrap();
    }
    eventually(|| depth(&broker, "in") == 3);

    save(&broker.admin, json!({ "src-delete-after": "queue-length" })).ok();
    shows(&broker, json!({ "state": "terminated", "reason": "'in' is a stream", "forwarded": 0 }));

    // A group carries the shovel's offset over a restart.
    let arguments = json!({ "x-stream-offset": "first", "x-stream-group": "mover" });
    save(&broker.admin, json!({ "src-consumer-args": arguments })).ok();
    shows(&broker, json!({ "forwarded": 3 }));
    broker.admin.delete(&format!("{STATUS}/restart")).ok();
    stream.publish("3").unwrap();
    assert_eq!(take(&broker.engine.queue("out").declare().unwrap(), 4), [0, 1, 2, 3]);
}
