//! What the `leveret` command writes to its log and its disk.

use std::io::{BufRead, BufReader, Read};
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
