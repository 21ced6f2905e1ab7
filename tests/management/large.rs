//! Large requests and answers, and clients that do not keep up.

use std::io::{Read, Write};
use std::net::TcpStream;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value as Json, json};

use crate::{Broker, column, eventually};

/// Sends a request as `guest`, and reads only the start of the answer.
fn start(broker: &Broker, path: &str, body: Json) -> TcpStream {
    let (mut socket, body) = (TcpStream::connect(broker.admin.addr).unwrap(), body.to_string());
    let (login, length) = (BASE64_STANDARD.encode("guest:guest"), body.len());
    let head =
        format!("POST {path} HTTP/1.1\r\nauthorization: Basic {login}\r\ncontent-length: {length}\r\n\r\n");
    socket.write_all((head + &body).as_bytes()).unwrap();
    let mut status = [0; 12];
    socket.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");
    socket
}

fn reserved_bytes(broker: &Broker) -> u64 {
    let page = broker.admin.get("/metrics/aggregated").text;
    page.lines().find_map(|line| line.strip_prefix("leveret_http_memory_bytes ")).unwrap().parse().unwrap()
}

#[test]
fn a_refused_large_request_gets_its_answer() {
    let broker = Broker::new();
    let body = vec![b' '; 24 << 20];
    let stranger = broker.anonymous().login("guest", "wrong");
    stranger.send("POST", "/api/definitions", &body).fails(401, "password is wrong");
    broker.admin.send("PUT", "/api/queues/%2F/jobs", &body).fails(400, "the limit is");
    broker.admin.send("POST", "/api/nothing", &body).fails(404, "Not Found");
}

#[test]
fn long_answers_are_sent_in_chunks_and_are_whole() {
    let broker = Broker::new();
    let names: Vec<String> = (0..600).map(|number| format!("queue-{number:03}")).collect();
    names.iter().for_each(|name| drop(broker.filled(name, 0)));
    for path in ["/api/queues", "/api/bindings", "/api/definitions", "/metrics"] {
        let answer = broker.admin.get(path);
        assert_eq!(answer.header("transfer-encoding"), Some("chunked"), "{path}");
        assert!(answer.text.contains("queue-599"), "{path}");
    }
    assert_eq!(column(&broker.admin.get("/api/queues").ok(), "name"), json!(names));
    assert_eq!(column(&broker.admin.get("/api/definitions").ok()["queues"], "name"), json!(names));
}

#[test]
fn a_long_payload_is_the_same_in_either_encoding() {
    let broker = Broker::new();
    let body = "é\"\n€x".repeat(20_000);
    broker.filled("jobs", 0).publish(body.clone().into_bytes()).unwrap();
    let peek =
        |encoding: &str| broker.admin.post("/api/queues/%2F/jobs/peek", json!({ "encoding": encoding })).ok();
    assert!(peek("auto")[0]["payload"] == body);
    assert!(peek("base64")[0]["payload"] == BASE64_STANDARD.encode(&body));
}

#[test]
fn a_get_whose_client_hangs_up_holds_counted_memory_and_loses_nothing() {
    let broker = Broker::new();
    broker.filled("jobs", 0).publish_batch(vec![leveret::Message::from(vec![b'a'; 8 << 20]); 4]).unwrap();
    let socket =
        start(&broker, "/api/queues/%2F/jobs/get", json!({ "count": 4, "ackmode": "ack_requeue_false" }));
    assert!(reserved_bytes(&broker) >= 32 << 20);

    drop(socket);

    eventually(|| broker.queue("jobs")["messages_ready"] == 4 && reserved_bytes(&broker) == 0);
}
