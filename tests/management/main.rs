//! The management API, access and metrics, through real sockets.

mod access;
mod amqp;
mod definitions;
mod effects;
mod events;
mod guard;
mod health;
mod history;
mod http;
mod imports;
mod large;
mod messages;
mod metrics;
mod policies;
mod process;
mod queues;
mod rates;
mod routes;
mod sessions;
mod shovels;
mod steering;
mod streams;
mod tenants;
mod totals;

use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use leveret::{Engine, Queue, Server};
use serde_json::{Value as Json, json};
use sha2::{Digest, Sha256};

use amqp::Amqp;
use http::Http;

/// Only a test that has failed waits this long.
const PATIENCE: Duration = Duration::from_secs(60);
/// Of every user from [`Broker::user`].
const PASSWORD: &str = "sesame";
const EVERYTHING: [&str; 3] = [".*"; 3];

struct Broker {
    /// Logged in as `guest`.
    admin: Http,
    server: Server,
    engine: Engine,
}

impl Broker {
    fn new() -> Broker {
        Broker::of(Engine::in_memory())
    }

    fn of(engine: Engine) -> Broker {
        let server = Server::builder(&engine).threads(1).http("127.0.0.1:0").bind("127.0.0.1:0").unwrap();
        Broker { admin: Http::at(server.http_addr().unwrap()).login("guest", "guest"), server, engine }
    }

    fn anonymous(&self) -> Http {
        Http::at(self.server.http_addr().unwrap())
    }

    /// Makes a user with no permissions, or replaces one's tags.
    fn user(&self, name: &str, tags: &str) -> Http {
        let hash = [b"salt", &Sha256::digest(format!("salt{PASSWORD}"))[..]].concat();
        let user = json!({ "tags": tags, "password_hash": BASE64_STANDARD.encode(hash) });
        self.admin.put(&format!("/api/users/{name}"), user).ok();
        self.anonymous().login(name, PASSWORD)
    }

    fn permit(&self, user: &str, vhost: &str, [configure, write, read]: [&str; 3]) {
        let permission = json!({ "configure": configure, "write": write, "read": read });
        self.admin.put(&format!("/api/permissions/{vhost}/{user}"), permission).ok();
    }

    fn connect(&self, user: &str, password: &str, vhost: &str) -> Result<Amqp, u16> {
        Amqp::open(self.server.local_addr(), user, password, vhost)
    }

    /// Its messages are "0", "1" and so on.
    fn filled(&self, name: &str, count: usize) -> Queue {
        let queue = self.engine.queue(name).declare().unwrap();
        queue.publish_batch((0..count).map(|number| number.to_string().into_bytes())).unwrap();
        queue
    }

    fn queue(&self, name: &str) -> Json {
        self.admin.get(&format!("/api/queues/%2F/{name}")).ok()
    }

    fn waiting_bodies(&self, name: &str) -> Json {
        column(&self.admin.post(&format!("/api/queues/%2F/{name}/peek"), json!({})).ok(), "payload")
    }
}

fn column(rows: &Json, key: &str) -> Json {
    rows.as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "it never came about");
        std::thread::sleep(Duration::from_millis(5));
    }
}
