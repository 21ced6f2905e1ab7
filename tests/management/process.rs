//! What only a process of its own shows: its log, its disk and its limit on descriptors.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::{Amqp, Http};

struct Killed(Child);

impl Drop for Killed {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

#[test]
fn no_secret_reaches_the_log_the_disk_or_an_error() {
    let dir = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_leveret"));
    command.args(["serve", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--data-dir"]).arg(dir.path());
    let mut broker =
        Killed(command.env_clear().env("LEVERET_LOG_LEVEL", "debug").stderr(Stdio::piped()).spawn().unwrap());
    let (mut stderr, mut log) = (BufReader::new(broker.0.stderr.take().unwrap()), String::new());
    let mut address = |scheme: &str| {
        while !log.contains(scheme) {
            assert_ne!(stderr.read_line(&mut log).unwrap(), 0, "{log}");
        }
        let after = log.split(scheme).nth(1).unwrap();
        after.split(|it: char| !"0123456789.:".contains(it)).next().unwrap().parse().unwrap()
    };
    let (amqp, http) = (address("amqp://"), Http::at(address("http://")));
    let (admin, hash) = (http.login("guest", "guest"), BASE64_STANDARD.encode([7; 36]));

    admin.put("/api/users/ana", json!({ "tags": "administrator", "password": "secret-right" })).ok();
    let token = http.login("ana", "secret-right").post("/api/session", json!({})).ok()["token"].clone();
    let token = token.as_str().unwrap();
    let shovel =
        json!({ "vhost": "/", "component": "shovel", "name": "s", "value": "amqp://a:secret-uri@b" });
    let users = json!([{ "name": "bo", "password": "secret-bo" }, { "name": "cy", "password_hash": hash }]);
    let answers = [
        http.login("ana", "secret-wrong").get("/api/whoami"),
        http.login("secret-as-a-name", "").get("/api/whoami"),
        http.with("authorization", &format!("Bearer {token}!")).get("/api/whoami"),
        admin.put("/api/users/bo", json!({ "tags": "", "password": ["secret-in-a-list"] })),
        admin.put("/api/users/bo", json!({ "tags": "", "password_hash": "secret-as-a-hash" })),
        admin.send("PUT", "/api/users/bo", b"{\"password\": secret-unquoted}"),
        admin.post("/api/definitions", json!({ "users": users, "parameters": [shovel] })),
    ];
    assert_eq!(answers.each_ref().map(|answer| answer.status), [401, 401, 401, 400, 400, 400, 200]);
    for (user, password) in [("ana", "secret-wrong"), ("secret-as-a-name", "x"), ("ana", "secret-right")] {
        Amqp::open(amqp, user, password, "/").unwrap_err();
    }
    drop(broker);

    stderr.read_to_string(&mut log).unwrap();
    assert!(log.contains("login was refused") && log.contains("closing a connection"), "{log}");
    for text in answers.iter().map(|answer| &answer.text).chain([&log]) {
        for secret in ["secret-", token, &hash, &BASE64_STANDARD.encode("ana:secret-right")] {
            assert!(!text.contains(secret), "{secret} is in {text}");
        }
    }
    let files = std::fs::read_dir(&dir).unwrap().map(|file| std::fs::read(file.unwrap().path()).unwrap());
    let stored = String::from_utf8_lossy(&files.collect::<Vec<_>>().concat()).into_owned();
    assert!(stored.contains("argon2id") && !stored.contains("secret-"));
}

#[test]
fn health_is_answered_while_clients_hang_on_every_connection() {
    // HTTP gets an eighth of the descriptors.
    let serve =
        r#"ulimit -n 128 && exec "$0" serve --in-memory --threads 1 --listen 127.0.0.1:0 --http 127.0.0.1:0"#;
    let mut command = Command::new("/bin/sh");
    command.args(["-c", serve, env!("CARGO_BIN_EXE_leveret")]).env_clear().stderr(Stdio::piped());
    let mut broker = Killed(command.spawn().unwrap());
    let mut log = BufReader::new(broker.0.stderr.take().unwrap()).lines();
    let after = log.find_map(|line| Some(line.unwrap().split_once("http://")?.1.to_owned())).unwrap();
    let http =
        Http::at(after.split(|it: char| !"0123456789.:".contains(it)).next().unwrap().parse().unwrap());

    let login = BASE64_STANDARD.encode("guest:guest");
    let hang = |_| {
        let mut socket = TcpStream::connect(http.addr).unwrap();
        write!(
            socket,
            "PUT /api/vhosts/v HTTP/1.1\r\nauthorization: Basic {login}\r\ncontent-length: 9\r\n\r\n"
        )
        .unwrap();
        socket
    };
    let _hung: Vec<TcpStream> = (0..16).map(hang).collect();

    http.get("/health").ok();
    http.login("guest", "guest").get("/api/whoami").fails(503, "too many HTTP connections");
}
