//! Who can log in to a broker that `leveret serve` has set up.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value as Json, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::process::{Broker, run, serve};

/// A data folder that outlives its brokers.
struct Site(TempDir);

impl Site {
    fn new() -> Site {
        Site(tempfile::tempdir().unwrap())
    }

    fn serve(&self) -> Command {
        let mut command = serve("--data-dir");
        command.arg(self.0.path().join("data"));
        command
    }

    fn serve_importing(&self, definitions: &Json) -> Command {
        let (mut command, path) = (self.serve(), self.0.path().join("definitions.json"));
        fs::write(&path, definitions.to_string()).unwrap();
        command.arg("--definitions").arg(path);
        command
    }
}

fn administrator(name: &str, password: &str) -> Json {
    json!({"name": name, "password": password, "tags": ["administrator"]})
}

/// Whether `login` is accepted, which has to be the same over AMQP and HTTP.
#[track_caller]
fn accepts(broker: &Broker, login: &str) -> bool {
    let exchange = |scheme: &str, request: &[u8]| {
        let (mut socket, mut answer) =
            (TcpStream::connect(broker.address(scheme).unwrap()).unwrap(), Vec::new());
        socket.write_all(request).unwrap();
        socket.read_to_end(&mut answer).map(|_| answer).unwrap()
    };
    let basic = BASE64_STANDARD.encode(login);
    let request =
        format!("GET /api/whoami HTTP/1.0\r\nHost: localhost\r\nAuthorization: Basic {basic}\r\n\r\n");
    let over_http = exchange("http", request.as_bytes()).starts_with(b"HTTP/1.0 200");

    // `connection.start-ok`, and then a frame of no known type, so that the broker hangs up either way.
    let response = format!("\0{}", login.replace(':', "\0"));
    let length = |bytes: &[u8]| (bytes.len() as u32).to_be_bytes();
    let start_ok =
        [b"\0\x0a\0\x0b\0\0\0\0\x05PLAIN", &length(response.as_bytes())[..], response.as_bytes(), b"\0"]
            .concat();
    let request =
        [b"AMQP\0\0\x09\x01\x01\0\0", &length(&start_ok)[..], &start_ok, b"\xce", &[0xff; 8]].concat();
    let tune = b"\0\0\0\x0c\0\x0a\0\x1e";
    let over_amqp = exchange("amqp", &request).windows(tune.len()).any(|bytes| bytes == tune);

    assert_eq!(over_amqp, over_http, "{login}");
    over_amqp
}

#[test]
fn an_imported_hash_of_no_password_or_of_the_wrong_length_lets_nobody_in() {
    let salted = |password: &str| [b"salt", &Sha256::digest(format!("salt{password}"))[..]].concat();
    let user = |name: &str, hash: &[u8]| {
        let (hash, algorithm) = (BASE64_STANDARD.encode(hash), "rabbit_password_hashing_sha256");
        json!({"name": name, "password_hash": hash, "hashing_algorithm": algorithm, "tags": ["administrator"]})
    };
    let users = [
        user("blank", &salted("")),
        user("short", &Sha256::digest("secret")),
        user("ann", &salted("secret")),
    ];
    let site = Site::new();
    for mut command in [site.serve_importing(&json!({"users": users})), site.serve()] {
        let broker = Broker::start(&mut command);
        let logins = ["blank:", "short:", "short:secret", "ann:", "ann:secret"];
        assert_eq!(logins.map(|login| accepts(&broker, login)), [false, false, false, false, true]);
        broker.stop();
    }
}

#[test]
fn a_new_broker_whose_definitions_name_users_has_no_guest_even_after_a_failed_start() {
    let site = Site::new();
    assert_eq!(run(&mut site.serve_importing(&json!({"users": 1})), b"").code, 1);
    for mut command in
        [site.serve_importing(&json!({"users": [administrator("ann", "secret")]})), site.serve()]
    {
        let broker = Broker::start(&mut command);
        assert_eq!(["guest:guest", "ann:secret"].map(|login| accepts(&broker, login)), [false, true]);
        broker.stop();
    }
}

#[test]
fn guest_stays_where_it_is_asked_for_or_is_in_use() {
    let keeps_guest = |command: &mut Command| accepts(&Broker::start(command), "guest:guest");
    let (ann, guest) = (administrator("ann", "secret"), administrator("guest", "guest"));
    let rights = json!({"user": "guest", "vhost": "/", "configure": "", "write": "", "read": ".*"});
    let unchanged = json!({"user": "guest", "vhost": "/", "configure": ".*", "write": ".*", "read": ".*"});
    for definitions in [
        json!({"queues": [{"vhost": "/", "name": "jobs"}]}),
        json!({"users": [ann, guest]}),
        json!({"users": [ann], "permissions": [rights]}),
        json!({"users": [ann], "permissions": [unchanged]}),
    ] {
        assert!(keeps_guest(&mut Site::new().serve_importing(&definitions)), "{definitions}");
    }
    let definitions = json!({"users": [ann]});
    assert!(keeps_guest(Site::new().serve_importing(&definitions).env("LEVERET_DEFAULT_USER", "guest")));

    let used = Site::new();
    Broker::start(&mut used.serve()).stop();
    assert!(keeps_guest(&mut used.serve_importing(&definitions)));
}

#[test]
fn a_password_for_an_existing_folder_replaces_guest_once() {
    for (user, login) in [("ann", "ann:secret"), ("", "guest:secret")] {
        let site = Site::new();
        let broker = Broker::start(&mut site.serve());
        broker.run("publish jobs kept --declare").ok();
        broker.stop();

        for password in ["secret", "other", ""] {
            let variables = [("LEVERET_DEFAULT_USER", user), ("LEVERET_DEFAULT_PASS", password)];
            let mut broker = Broker::start(site.serve().envs(variables));
            assert_eq!(
                [accepts(&broker, "guest:guest"), accepts(&broker, login)],
                [false, true],
                "{password}"
            );
            broker.login = login;
            assert_eq!(broker.run("queues --json").json()[0]["messages"], 1);
            broker.stop();
        }
    }
}

#[test]
fn a_password_for_an_existing_folder_changes_no_password_that_somebody_chose() {
    let site = Site::new();
    Broker::start(&mut site.serve_importing(&json!({"users": [administrator("guest", "chosen")]}))).stop();

    let broker = Broker::start(site.serve().env("LEVERET_DEFAULT_PASS", "other"));

    assert_eq!(["guest:chosen", "guest:other"].map(|login| accepts(&broker, login)), [true, false]);
}

#[test]
fn no_line_ending_becomes_part_of_a_password() {
    for text in ["a secret", "a secret\r", "a secret\r\r\n", "\u{feff}a secret\r\n\r\n"] {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        let broker = Broker::start(serve("--in-memory --default-pass-file").arg(file.path()));
        assert!(accepts(&broker, "guest:a secret"), "{text:?}");
    }
}
