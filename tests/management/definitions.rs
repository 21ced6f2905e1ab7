//! Definitions in and out.

use leveret::internals::engine::{Owner, Settings};
use leveret::internals::import_file;
use serde_json::{Value as Json, json};

use crate::{Broker, column};

/// A real export. The password of `ana` is `pässword:1`, and that of `bo` is `second`.
pub const RABBITMQ: &str = include_str!("rabbitmq-4.2.5.json");

fn imported(text: &[u8]) -> (Broker, Json) {
    let broker = Broker::new();
    let report = broker.admin.send("POST", "/api/definitions", text).ok();
    (broker, report)
}

fn exported(broker: &Broker) -> Json {
    broker.admin.get("/api/definitions").ok()
}

/// The same text, as editors and shells save it.
fn as_people_save(text: &str) -> [Vec<u8>; 5] {
    let windows = format!("\u{FEFF}{}", text.replace('\n', "\r\n"));
    [
        format!("\u{FEFF}{text}").into(),
        text.replace('\n', "\r\n").into(),
        format!("\n\n{}\n\n", text.replace('\n', " \t\n\n")).into(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into(),
    ]
}

#[test]
fn an_export_of_rabbitmq_imports_with_its_passwords_rights_and_routes() {
    let (broker, _) = imported(RABBITMQ.as_bytes());
    broker.connect("ana", "pässword:1", "shop").unwrap();
    assert_eq!(broker.connect("ana", "second", "shop").unwrap_err(), 403);
    assert_eq!(broker.connect("bo", "second", "/").unwrap().consume("jobs"), Err(403));
    assert_eq!(broker.queue("jobs")["policy"], "cap");
    let message = json!({ "routing_key": "other", "payload": "", "properties": { "headers": { "a": 1 } } });
    broker.admin.post("/api/exchanges/shop/orders/publish", message).ok();
    let billing = broker.admin.get("/api/queues/shop/billing?columns=type,messages").ok();
    assert_eq!(billing, json!({ "type": "quorum", "messages": 1 }));
}

#[test]
fn a_misspelt_section_and_a_queue_that_differs_are_reported() {
    let broker = Broker::new();
    broker.engine.queue("jobs").max_length(1).declare().unwrap();
    let text = json!({ "exchangs": [{ "name": "e" }], "queues": [{ "vhost": "/", "name": "jobs" }] });
    let report = broker.admin.post("/api/definitions", text);
    report.fails(200, "the nearest is 'exchanges'");
    report.fails(200, "the one that exists is kept: inequivalent arg 'x-max-length'");
}

#[test]
fn a_queue_with_an_unknown_argument_is_imported_and_reported() {
    let queue = json!({ "vhost": "/", "name": "jobs", "arguments": { "x-owner": "ana", "team": "a" } });
    let (_, report) = imported(json!({ "queues": [queue] }).to_string().as_bytes());
    let skipped = ["queue 'jobs' in vhost '/': its argument 'x-owner' is kept, but has no effect"];
    assert_eq!([&report["imported"], &report["skipped"]], [&json!(1), &json!(skipped)]);
}

#[test]
fn an_upload_reads_the_same_however_it_was_saved() {
    let (clean, report) = imported(RABBITMQ.as_bytes());
    for (at, text) in as_people_save(RABBITMQ).iter().enumerate() {
        let (broker, same) = imported(text);
        assert_eq!((same, exported(&broker)), (report.clone(), exported(&clean)), "form {at}");
    }
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for text in as_people_save(RABBITMQ) {
        std::fs::write(&file, text).unwrap();
        let engine = Owner::in_memory(Settings::default()).unwrap();
        let report = import_file(&engine, file.path()).unwrap();
        assert_eq!((report.imported, report.skipped.len()), (25, 0));
    }
}

#[test]
fn an_export_imports_as_it_was_and_twice_changes_nothing() {
    let first = exported(&imported(RABBITMQ.as_bytes()).0);
    let (broker, report) = imported(first.to_string().as_bytes());
    assert_eq!((report, exported(&broker)), (Json::Null, first.clone()));
    assert_eq!(broker.admin.post("/api/definitions", first.clone()).status, 204);
    assert_eq!(exported(&broker), first);
}

#[test]
fn one_vhost_is_copied_into_another_by_a_form() {
    let (broker, _) = imported(RABBITMQ.as_bytes());
    let shop = broker.admin.get("/api/definitions/shop").ok();
    broker.admin.put("/api/vhosts/copy", json!({})).ok();
    let form = format!("--b\r\ncontent-disposition: form-data; name=\"file\"\r\n\r\n{shop}\r\n--b--\r\n");
    let uploader = broker.admin.with("content-type", "multipart/form-data; boundary=b");
    uploader.send("POST", "/api/definitions/copy", form.as_bytes()).ok();

    let copy = broker.admin.get("/api/definitions/copy").ok();
    assert_eq!(column(&copy["queues"], "name"), json!(["billing", "events"]));
    for section in ["policies", "queues", "exchanges", "bindings"] {
        assert_eq!(copy[section], shop[section]);
    }
}

#[test]
fn malformed_definitions_name_the_place_and_change_nothing() {
    let broker = Broker::new();
    let before = exported(&broker);
    for (last, cause) in [
        (json!({ "name": "b" }), "item 2 of 'queues': 'vhost' is missing"),
        (json!({ "name": "b", "vhost": "none" }), "there is no vhost 'none'"),
        (json!({ "name": "b", "vhost": "/", "durable": 7 }), "'durable' must be true or false"),
    ] {
        let text = json!({ "vhosts": [{ "name": "new" }], "queues": [{ "name": "a", "vhost": "/" }, last] });
        broker.admin.post("/api/definitions", text).fails(400, cause);
    }
    broker.admin.send("POST", "/api/definitions", b"{\n\"queues\": [,]}").fails(400, "line 2");
    broker.admin.send("POST", "/api/definitions", b"{\"a\": \"\xE4\"}").fails(400, "save it as UTF-8");
    assert_eq!(exported(&broker), before);
}
