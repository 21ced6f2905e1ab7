//! The commands that administer a broker, and its log of events.

use serde_json::{Value as Json, json};

use crate::process::{Broker, leveret, run, serve};

fn words(table: &str) -> Vec<Vec<&str>> {
    table.lines().skip(1).map(|line| line.split_whitespace().collect()).collect()
}

#[test]
fn a_script_sets_up_a_tenant_and_can_run_twice() {
    let mut broker = Broker::new();
    for _ in 0..2 {
        broker.feed("users add ann --tags policymaker", "hunter2\n").ok();
        for line in [
            "vhosts add shop --description orders",
            r"permissions set ann --vhost shop --configure ^shop\. --read .*",
            r#"policies --vhost shop set cap ^shop {"max-length":5} --priority -1"#,
            "exchanges declare shop.in --type topic --internal --vhost shop",
        ] {
            assert_eq!(broker.run(line).ok(), "");
        }
    }
    assert_eq!(words(&broker.run("users").ok()), [["ann", "policymaker"], ["guest", "administrator"]]);
    assert_eq!(words(&broker.run("vhosts list").ok())[1], ["shop", "0", "classic", "orders"]);
    let rights =
        json!({ "user": "ann", "vhost": "shop", "configure": r"^shop\.", "write": "", "read": ".*" });
    assert_eq!(broker.run("permissions --vhost shop --json").json()[0], rights);
    assert_eq!(
        words(&broker.run("policies").ok()),
        [["shop", "cap", "^shop", "all", "-1", r#"{"max-length":5}"#]]
    );
    let exchanges = broker.run("exchanges --vhost shop").ok();
    assert_eq!(words(&exchanges)[6], ["shop", "shop.in", "topic", "durable,internal", "0"]);

    broker.run("users set ann --tags management").ok();
    broker.login = "ann:hunter2";
    broker.run("exchanges delete shop.in --vhost shop").ok();
    broker.run("policies delete cap --vhost shop").fails(1, "Not policymaker user");
    broker.login = "guest:guest";
    assert_eq!(words(&broker.run("events --user ann").ok())[0][1..3], ["exchange.deleted", "ann"]);
    for line in [
        "policies delete cap --vhost shop",
        "permissions delete ann --vhost shop",
        "users delete ann",
        "vhosts delete shop",
    ] {
        broker.run(line).ok();
        broker.run(line).fails(1, "there is no ");
    }
}

#[test]
fn a_script_bounds_a_tenant() {
    let broker = Broker::new();
    let topic = "--topic --exchange amq.topic";
    for (set, list, row, delete) in [
        (
            r#"policies set cap ^a {"expires":5} --operator"#,
            "policies --operator",
            r#"/ cap ^a all 0 {"expires":5}"#,
            "policies delete cap --operator",
        ),
        ("limits set max-queues 5", "limits", r#"/ {"max-queues":5}"#, "limits delete max-queues"),
        (
            "limits set max-channels 9 --user guest",
            "limits",
            r#"guest {"max-channels":9}"#,
            "limits delete max-channels --user guest",
        ),
        (
            &format!("permissions set guest {topic} --write ^a --read ^b"),
            "permissions --topic",
            "/ guest amq.topic ^a ^b",
            &format!("permissions delete guest {topic}"),
        ),
        (
            "global-parameters set zones [1,2]",
            "global-parameters",
            "zones [1,2]",
            "global-parameters delete zones",
        ),
    ] {
        broker.run(set).ok();
        assert_eq!(words(&broker.run(list).ok()).concat().join(" "), row);
        broker.run(delete).ok();
        assert_eq!(broker.run(&format!("{list} --json")).json(), json!([]));
    }
    broker.run("limits set max-channels 1").fails(1, "those are max-connections and max-queues");
    broker.run("limits set max-channels 1 --user nobody").fails(1, "there is no user 'nobody'");
    broker.run("permissions set guest --topic").fails(1, "needs --exchange");
}

#[test]
fn oauth_settings_that_cannot_work_stop_the_start() {
    for (flags, complaint) in [
        ("--oauth-issuer https://localhost", "needs --oauth-audience"),
        ("--oauth-audience mq", "needs the issuer's keys"),
        ("--oauth-audience mq --oauth-jwks-url http://login.invalid/keys", "must start with https://"),
        ("--oauth-audience mq --oauth-key-file Cargo.toml", "must hold a signing key"),
        ("--oauth-audience mq --oauth-scope-aliases admin", "--oauth-scope-aliases"),
    ] {
        run(&mut serve(&format!("--in-memory {flags}")), b"").fails(2, complaint);
    }
}

#[test]
fn a_mistake_is_named() {
    let broker = Broker::new();
    broker.run("users add ann").fails(1, "standard input must hold one line");
    broker.run("users delete guest").fails(1, "the last administrator");
    broker.run("permissions set nobody").fails(1, "there is no user 'nobody'");
    broker.run("permissions set guest --vhost none").fails(1, "there is no vhost 'none'");
    broker.run("exchanges declare in --all-vhosts").fails(1, "one virtual host");
    broker.run("policies set cap . max-length=5").fails(2, "a JSON object");
    broker.run(r#"policies set cap . {"max-lenght":5}"#).fails(1, "the nearest is 'max-length'");
}

#[test]
fn a_lost_password_is_reset_in_the_folder_of_a_stopped_broker() {
    let dir = tempfile::tempdir().unwrap();
    let start = || Broker::start(serve("--data-dir").arg(dir.path()));
    let reset = |line: &str| {
        run(leveret(&format!("users reset-password {line} --data-dir")).arg(dir.path()), b"hunter2\n")
    };
    reset("guest").fails(1, "cannot find a broker's data");
    let broker = start();
    broker.run("publish jobs kept --declare").ok();
    reset("guest").fails(1, dir.path().to_str().unwrap());
    broker.stop();

    reset("root").fails(1, r#"The administrators are ["guest"]"#);
    reset("root --administrator").ok();
    reset("guest").ok();

    let mut broker = start();
    broker.run("users").fails(1, "401");
    broker.login = "root:hunter2";
    broker.run("users").ok();
    broker.login = "guest:hunter2";
    assert_eq!(broker.bodies("jobs"), "kept\n");
}

#[test]
fn each_line_of_a_json_log_is_an_object_and_an_event_has_its_fields() {
    let mut broker = Broker::start(&mut serve("--in-memory --log-format json"));
    broker.log = broker.log.replace("\"}", " \"}");
    let name = "a\"b\tc";
    run(broker.command("publish --declare").args([name, "body"]), b"").ok();
    run(broker.command("purge").arg(name), b"").ok();

    let lines: Vec<Json> = broker.stop().lines().map(|line| serde_json::from_str(line).unwrap()).collect();

    let purged = lines.iter().find(|line| line["event"] == "queue.purged").unwrap();
    assert_eq!(["level", "user", "vhost", "name"].map(|key| &purged[key]), ["INFO", "guest", "/", name]);
    assert!(purged["address"].as_str().unwrap().starts_with("127.0.0.1:"));
}
