//! How long the console's sessions last.

use std::time::Duration;

use leveret::Engine;
use serde_json::json;

use crate::{Broker, Http};

fn token_of(client: &Http, query: &str) -> String {
    client.post(&format!("/api/session{query}"), json!({})).ok()["token"].as_str().unwrap().into()
}

fn with_token(broker: &Broker, token: &str) -> Http {
    broker.anonymous().with("authorization", &format!("Bearer {token}"))
}

#[test]
fn a_session_outlives_a_restart_unless_it_has_ended() {
    let dir = tempfile::tempdir().unwrap();
    let broker = Broker::of(Engine::open(&dir).unwrap());
    let (ana, bo) = (broker.user("ana", "management"), broker.user("bo", "management"));
    let [kept, logged_out, of_deleted] = [&ana, &ana, &bo].map(|user| token_of(user, ""));
    with_token(&broker, &logged_out).delete("/api/session").ok();
    broker.admin.delete("/api/users/bo").ok();
    broker.user("bo", "management");
    with_token(&broker, &of_deleted).get("/api/whoami").fails(401, "its user was deleted");
    drop(broker);

    for file in std::fs::read_dir(&dir).unwrap().filter_map(|entry| std::fs::read(entry.unwrap().path()).ok())
    {
        assert!(!file.windows(kept.len()).any(|bytes| bytes == kept.as_bytes()), "a token is stored");
    }
    let broker = Broker::of(Engine::open(&dir).unwrap());
    assert_eq!(with_token(&broker, &kept).get("/api/whoami").ok()["name"], "ana");
    for token in [logged_out, of_deleted] {
        with_token(&broker, &token).get("/api/whoami").fails(401, "the session has ended");
    }
}

#[test]
fn a_session_ends_only_when_it_goes_unused() {
    let clock = leveret::ManualClock::new();
    let broker = Broker::of(Engine::builder().clock(&clock).in_memory().unwrap());
    let [usual, brief] =
        ["", "?idle_seconds=60"].map(|query| with_token(&broker, &token_of(&broker.admin, query)));
    let hours = |count: u64| Duration::from_secs(count * 3600);

    for _ in 0..2 {
        clock.advance(hours(7));
        usual.get("/api/whoami").ok();
    }
    brief.get("/api/whoami").fails(401, "it went unused for too long");
    clock.advance(hours(8));
    usual.get("/api/whoami").fails(401, "it went unused for too long");
    broker.admin.post("/api/session?idle_seconds=28801", json!({})).fails(400, "from 1 to 28800");
}
