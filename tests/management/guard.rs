//! Who gets past each route. The routes come from the server's own table, so none can be missed.

use leveret::internals::guarded_routes;
use serde_json::json;

use crate::{Broker, EVERYTHING, Http, PASSWORD, column};

/// What a path's parts are filled with. Any other is `x`.
type Names<'a> = &'a [(&'a str, &'a str)];

const TAKE_NO_BODY: [&str; 4] = ["/pause", "/session", "/rebalance/queues", "/start/{node}"];

fn fill(route: &str, names: Names<'_>) -> String {
    let part = |part: &str| match part.strip_prefix('{').and_then(|part| part.strip_suffix('}')) {
        Some("kind") => "q".to_owned(),
        Some(key) => names.iter().find(|(name, _)| *name == key).map_or("x", |(_, value)| value).into(),
        None => part.into(),
    };
    route.split('/').map(part).collect::<Vec<_>>().join("/")
}

/// The rule of docs/management.md, apart from the table. What it does not name is for administrators.
fn tag_needed(method: &str, route: &str) -> &'static str {
    match route.split('/').skip(1).collect::<Vec<_>>()[..] {
        ["metrics", ..]
        | ["api", "cluster"]
        | ["api", "nodes" | "events", ..]
        | ["api", "auth", "attempts", ..] => "monitoring",
        ["api", "queues", .., "actions" | "add" | "delete" | "grow" | "shrink"] => "administrator",
        ["api", "cluster-name" | "feature-flags", ..] if method == "PUT" => "administrator",
        ["api", "parameters" | "global-parameters", ..] => "policymaker",
        ["api", "preview", "policies", ..] => "policymaker",
        ["api", "preview", "queues" | "exchanges", ..] => "management",
        ["api", "policies", ..] if method != "GET" => "policymaker",
        ["api", "shovels", ..] if method == "GET" => "management",
        ["api", "shovels", ..] => "policymaker",
        ["api", "policies" | "operator-policies" | "vhost-limits", ..] if method == "GET" => "management",
        ["api", "vhosts"] | ["api", "vhosts", _, "overview" | "connections" | "channels"] => "management",
        ["api", "queues" | "exchanges" | "bindings" | "connections" | "channels" | "consumers", ..]
        | ["api", "health" | "healthchecks" | "aliveness-test" | "whoami" | "session" | "login", ..]
        | ["api", "overview" | "version" | "cluster-name" | "extensions"]
        | ["api", "feature-flags" | "deprecated-features", ..] => "management",
        _ => "administrator",
    }
}

#[track_caller]
fn every_route_refuses(client: &Http, status: u16, words: &str) {
    assert!(guarded_routes().count() > 100);
    for (method, route) in guarded_routes() {
        let answer = client.send(method, &fill(route, &[("vhost", "%2F")]), b"");
        assert!(answer.status == status && answer.text.contains(words), "{method} {route}: {answer:?}");
    }
}

#[test]
fn every_route_refuses_a_missing_login() {
    let broker = Broker::new();
    every_route_refuses(&broker.anonymous(), 401, "a user name and password are needed");
    assert_eq!(
        broker.anonymous().get("/metrics").header("www-authenticate"),
        Some("Basic realm=\"Leveret\"")
    );
}

#[test]
fn every_route_refuses_a_wrong_login() {
    let broker = Broker::new();
    broker.admin.put("/api/users/locked", json!({ "tags": "administrator" })).ok();
    for (user, password) in [("guest", "gues"), ("guest", ""), ("nobody", "guest"), ("locked", "")] {
        every_route_refuses(&broker.anonymous().login(user, password), 401, "name or password is wrong");
    }
    for header in ["Basic !", "Basic", "Bearer guest", "Digest guest"] {
        every_route_refuses(&broker.anonymous().with("authorization", header), 401, "not_authorized");
    }
}

#[test]
fn every_route_takes_the_tag_that_it_needs_and_no_lesser_one() {
    let broker = Broker::new();
    for tag in ["impersonator", "management", "policymaker", "monitoring", "administrator"] {
        let client = broker.user(tag, tag);
        broker.permit(tag, "%2F", EVERYTHING);
        for (method, route) in guarded_routes() {
            let needed = tag_needed(method, route);
            let own = [("vhost", "%2F"), ("user", tag)];
            let answer =
                client.send(method, &fill(route, if needed == "administrator" { &[] } else { &own }), b"");
            let is_enough =
                [needed, "administrator"].contains(&tag) || (needed == "management" && tag != "impersonator");
            assert_eq!(answer.status != 401, is_enough, "{method} {route} as {tag}: {answer:?}");
            assert_ne!(answer.status, 500, "{method} {route} as {tag}: {answer:?}");
        }
    }
}

#[test]
fn every_route_in_a_vhost_refuses_a_user_from_another() {
    let broker = Broker::new();
    broker.admin.put("/api/vhosts/other", json!({})).ok();
    broker.filled("x", 1);
    let stranger = broker.user("stranger", "policymaker");
    broker.permit("stranger", "other", EVERYTHING);
    let monitor = broker.user("monitor", "monitoring");
    let is_in_vhost = |(_, route): &(&str, &str)| route.contains("{vhost}");
    for (method, route) in guarded_routes().filter(is_in_vhost) {
        let path = fill(route, &[("vhost", "%2F")]);
        assert_eq!(stranger.send(method, &path, b"").status, 401, "{method} {route}");
        if method != "GET" {
            assert_eq!(monitor.send(method, &path, b"").status, 401, "{method} {route}");
        }
    }
}

#[test]
fn no_list_shows_what_is_in_another_vhost() {
    let broker = Broker::new();
    broker.admin.put("/api/vhosts/hidden", json!({})).ok();
    broker.admin.put("/api/queues/hidden/jobs", json!({})).ok();
    broker
        .admin
        .put("/api/policies/hidden/cap", json!({ "pattern": "", "definition": { "max-length": 1 } }))
        .ok();
    let mut connection = broker.connect("guest", "guest", "hidden").unwrap();
    connection.consume("jobs").unwrap();
    let stranger = broker.user("stranger", "policymaker");
    broker.permit("stranger", "%2F", EVERYTHING);

    let telling = |client: &Http| -> Vec<&str> {
        let lists = guarded_routes().filter(|(method, route)| *method == "GET" && !route.contains('{'));
        lists.map(|(_, route)| route).filter(|route| client.get(route).text.contains("hidden")).collect()
    };
    assert!(telling(&broker.admin).len() > 10);
    assert_eq!(telling(&stranger), [""; 0]);
    assert_eq!(stranger.get("/api/overview").ok()["object_totals"]["queues"], 0);
}

#[test]
fn every_change_to_queues_exchanges_and_bindings_needs_its_right() {
    let broker = Broker::new();
    let client = broker.user("ana", "management");
    let is_change = |(method, route): &(&str, &str)| {
        *method != "GET"
            && ["queues", "exchanges", "bindings"].contains(&route.split('/').nth(2).unwrap())
            && tag_needed(method, route) == "management"
    };
    for (at, right) in ["configure", "write", "read"].into_iter().enumerate() {
        let mut patterns = EVERYTHING;
        patterns[at] = "^other$";
        broker.permit("ana", "%2F", patterns);
        for (method, route) in guarded_routes().filter(is_change) {
            broker.filled("x", 1);
            let needed: &[&str] = match route.rsplit('/').next().unwrap() {
                "{queue}" | "{exchange}" => &["configure"],
                "publish" => &["write"],
                "contents" | "get" | "peek" | "pause" | "find" | "remove" | "{group}" => &["read"],
                _ => &["write", "read"],
            };
            let answer = client.send(method, &fill(route, &[("vhost", "%2F")]), b"");
            assert_eq!(answer.status == 401, needed.contains(&right), "{method} {route} without {right}");
        }
    }
}

#[test]
fn a_user_sees_and_closes_only_their_own_connections() {
    let broker = Broker::new();
    let (ana, monitor) = (broker.user("ana", "management"), broker.user("monitor", "monitoring"));
    broker.permit("ana", "%2F", EVERYTHING);
    let mut others = broker.connect("guest", "guest", "/").unwrap();
    let mut own = broker.connect("ana", PASSWORD, "/").unwrap();
    let name = broker.admin.get("/api/connections/username/guest").ok()[0]["name"].clone();
    let name = name.as_str().unwrap().replace(' ', "%20").replace('>', "%3E");

    assert_eq!(column(&ana.get("/api/connections").ok(), "user"), json!(["ana"]));
    assert_eq!(ana.get(&format!("/api/channels/{name}%20(1)")).status, 401);
    for path in [format!("/api/connections/{name}"), "/api/connections/username/guest".into()] {
        let answers = [ana.get(&path), ana.delete(&path), monitor.get(&path), monitor.delete(&path)];
        assert_eq!(answers.map(|answer| answer.status), [401, 401, 200, 401]);
    }
    ana.delete("/api/connections/username/ana").ok();
    assert_eq!(own.expect("connection.close"), Err(320));
    assert_eq!(others.publish("nowhere"), Ok(()));
}

#[test]
fn another_sites_page_cannot_use_a_browsers_login() {
    let broker = Broker::new();
    for (header, value) in [
        ("sec-fetch-site", "cross-site"),
        ("sec-fetch-site", "same-site"),
        ("origin", "http://other.example"),
        ("origin", "http://127.0.0.1"),
        ("origin", "null"),
    ] {
        every_route_refuses(&broker.admin.with(header, value), 403, "another site");
    }
    broker.admin.with("sec-fetch-site", "same-origin").put("/api/queues/%2F/a", json!({})).ok();
    broker
        .admin
        .with("origin", &format!("http://{}", broker.admin.addr))
        .put("/api/queues/%2F/b", json!({}))
        .ok();
}

#[test]
fn another_sites_page_can_neither_read_an_answer_nor_frame_the_console() {
    let broker = Broker::new();
    let preflight = broker.admin.with("origin", "http://other.example").send("OPTIONS", "/api/users", b"");
    for answer in [preflight, broker.admin.get("/api/users"), broker.anonymous().get("/")] {
        assert_eq!(answer.header("access-control-allow-origin"), None);
        assert_eq!(answer.header("set-cookie"), None);
        assert_eq!(answer.header("cross-origin-resource-policy"), Some("same-origin"));
        assert!(answer.header("content-security-policy").unwrap().contains("frame-ancestors 'none'"));
    }
}

#[test]
fn guest_is_refused_through_a_proxy_and_under_another_sites_name() {
    let broker = Broker::new();
    let browser = broker.admin.with("user-agent", "Mozilla/5.0");
    for client in [broker.admin.with("x-forwarded-for", "192.0.2.1"), browser.with("host", "other.example")] {
        client.get("/api/whoami").fails(401, "only connect via localhost");
    }
    for header in
        ["via", "x-forwarded-proto", "x-forwarded-host", "forwarded", "x-real-ip", "cf-connecting-ip"]
    {
        broker.admin.with(header, "1").get("/api/whoami").fails(401, "only connect via localhost");
    }
    browser.with("host", "localhost:15672").get("/api/whoami").ok();
    broker.user("ana", "management").with("x-forwarded-for", "192.0.2.1").get("/api/whoami").ok();
}

#[test]
fn no_route_fails_on_a_body_or_query_of_the_wrong_shape() {
    let broker = Broker::new();
    broker.engine.exchange("x", leveret::ExchangeKind::Fanout).delayed(true).declare().unwrap();
    let deep = "[".repeat(500);
    let odd = br#"{"arguments":7,"tags":{},"count":-1,"pattern":"(","queues":1,"routing_key":[]}"#;
    for (method, route) in guarded_routes().filter(|(method, _)| *method != "DELETE") {
        broker.filled("x", 0);
        let path = fill(route, &[("vhost", "%2F"), ("user", "guest")]);
        if method == "GET" {
            let answer = broker.admin.get(&format!("{path}?page=0&name=(&use_regex=true&columns=,.&sort=~"));
            assert_ne!(answer.status, 500, "{route}: {answer:?}");
        } else if !TAKE_NO_BODY.iter().any(|end| route.ends_with(end)) {
            for body in [&b"[]"[..], b"{", b"\xFF", deep.as_bytes(), odd] {
                let answer = broker.admin.send(method, &path, body);
                assert_eq!(answer.status, 400, "{method} {route}: {answer:?}");
            }
        }
    }
}
