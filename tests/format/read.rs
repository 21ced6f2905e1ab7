//! Opens the sample, and looks at everything that is in it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use leveret::internals::engine::{
    ApplyTo, Destination, Entry, Flag, Manual, Owner, Queue, QueueType, Right, Tier, Vhost, VhostSpec,
    block_on,
};
use leveret::{Table, Value};

use crate::settings;
use crate::write::{publish, text};

pub fn all_of(dir: &Path) {
    let (settings, clock) = settings();
    let engine = Owner::open(dir, settings).unwrap();
    let [root, shop] = <[Arc<Vhost>; 2]>::try_from(engine.vhosts.all()).ok().unwrap();
    assert_eq!((&*root.name, &*shop.name), ("/", "shop"));
    let spec = VhostSpec {
        description: "Sales".into(),
        tags: vec!["eu".into()],
        default_queue_type: QueueType::Quorum,
    };
    assert_eq!((&*root.spec(), &*shop.spec()), (&VhostSpec::default(), &spec));
    users(&engine, &root, &shop);
    definitions(&root, &shop);
    messages(&root, &shop);
    times(&root, &clock);
    engine.close().unwrap();
}

fn users(engine: &Owner, root: &Vhost, shop: &Vhost) {
    let names: Vec<String> = engine.access.users().iter().map(|user| user.name.to_string()).collect();
    assert_eq!(names, ["admin", "certificate", "worker"]);
    assert!(engine.access.user("certificate").unwrap().password.is_none());
    let admin = block_on(engine.access.login("admin", b"chosen", false)).unwrap();
    assert!(admin.has_tag("administrator") && admin.permission(root).is_some());
    let worker = block_on(engine.access.login("worker", b"imported", false)).unwrap();
    assert!(worker.tags == ["monitoring"] && worker.permission(root).is_none());
    assert_eq!(
        Right::ALL.map(|right| worker.permission(shop).unwrap().pattern(right)),
        ["", "^out", "^orders$"]
    );
}

fn definitions(root: &Vhost, shop: &Vhost) {
    let [policy] = &root.policies(Tier::Ordinary)[..] else { panic!("there is one policy") };
    assert_eq!((&*policy.name, policy.pattern.as_str()), ("capped", "^audit$"));
    assert_eq!((policy.apply_to, policy.priority), (ApplyTo::Queues, 7));
    assert_eq!(policy.dialect.as_str(), "leveret-0.1", "a stored policy keeps its meaning");
    assert_eq!(queue(root, "audit").rules().max_length, Some(100));

    let names: Vec<String> = root.queues().iter().map(|declared| declared.queue.name.to_string()).collect();
    assert_eq!(names, ["audit", "brief", "copies", "dead", "jobs"]);
    assert!(shop.find_queue("orders").unwrap().kind == QueueType::Quorum);
    assert_eq!(root.find_queue("jobs").unwrap().kind, QueueType::Classic);
    assert_eq!(queue(root, "jobs").rules().dead_letter_key.as_deref(), Some("dead"));

    let exchange = |name: &str| {
        let exchange = root.exchange(name).unwrap();
        let [binding] =
            &root.bindings_from(&exchange).into_iter().filter(|it| it.key != "#").collect::<Vec<_>>()[..]
        else {
            panic!("{name} leads to one queue")
        };
        let Destination::Queue(to) = &binding.destination else { panic!("{name} leads to a queue") };
        let spec = &exchange.spec;
        let flags = (spec.internal, spec.auto_delete);
        (
            format!("{} {flags:?} '{}' {}", spec.kind, binding.key, to.name),
            spec.arguments.clone(),
            binding.arguments.clone(),
        )
    };
    let with = |name: &str, value: &str| Table::new().with(name, value);
    let alternate = with("alternate-exchange", "amq.fanout");
    assert_eq!(exchange("events"), ("topic (false, false) 'order.#' audit".into(), alternate, Table::new()));
    assert_eq!(
        exchange("sorter"),
        ("headers (true, false) '' copies".into(), Table::new(), with("region", "eu"))
    );
    let delayed = "x-delayed-message (false, true) 'reminder' audit".into();
    assert_eq!(exchange("later"), (delayed, with("x-delayed-type", "direct"), Table::new()));
    let [inner] = &root.bindings_to(&Destination::Exchange("sorter".into()))[..] else {
        panic!("there is one")
    };
    assert_eq!((&*inner.source, &*inner.key), ("events", "#"));
    assert_eq!((root.exchanges().len(), shop.exchanges().len()), (10, 6));
}

fn messages(root: &Vhost, shop: &Vhost) {
    assert_eq!(bodies(shop, "orders"), ["urgent", "normal", "across a checkpoint"]);
    assert_eq!(bodies(root, "audit"), ["shared"]);
    assert_eq!(bodies(root, "copies"), ["shared", "committed"]);
    let shared = &ready(root, "copies")[0].message;
    assert_eq!((shared.content_type(), shared.header("region")), (Some("text/plain"), Some("eu".into())));

    assert_eq!(bodies(root, "brief"), ["unacked", "fresh", "committed"]);
    let flags: Vec<bool> = ready(root, "brief").iter().map(|entry| entry.is(Flag::Redelivered)).collect();
    assert_eq!(flags, [true, false, false]);

    assert_eq!(bodies(root, "dead"), ["rejected"]);
    let letter = &ready(root, "dead")[0];
    assert!(letter.is(Flag::Forwarded));
    assert_eq!(letter.message.header("x-first-death-queue"), Some("jobs".into()));

    let jobs = queue(root, "jobs");
    for key in ["remembered", "live"] {
        publish(&jobs, text("duplicate").deduplication_key(key));
    }
    let stats = block_on(jobs.stats()).unwrap();
    assert_eq!((stats.ready.count, stats.behind_key, stats.delayed), (1, 1, 2));
}

/// Each wait ends when it would have without the restart, and not a moment sooner.
fn times(root: &Vhost, clock: &Manual) {
    let after_ten_seconds = |name: &str, before: &[&str], after: &[&str]| {
        clock.advance(Duration::from_millis(9_999));
        assert_eq!(bodies(root, name), before);
        clock.advance(Duration::from_millis(1));
        assert_eq!(bodies(root, name), after);
    };
    let waiting = ["retried", "behind its key"];
    after_ten_seconds("jobs", &waiting[1..], &waiting);
    after_ten_seconds("jobs", &waiting, &["retried", "behind its key", "delayed"]);
    after_ten_seconds("audit", &["shared"], &["shared", "held by an exchange"]);
    after_ten_seconds("brief", &["unacked", "fresh", "committed"], &["fresh", "committed"]);
    let (retried, _) = block_on(queue(root, "jobs").get(false)).unwrap().unwrap().open();
    assert_eq!(retried.message.header("x-delivery-count"), Some(Value::from(1)));
}

fn queue(vhost: &Vhost, name: &str) -> Arc<Queue> {
    vhost.find_queue(name).unwrap().queue.clone()
}

fn ready(vhost: &Vhost, name: &str) -> Vec<Entry> {
    block_on(queue(vhost, name).peek(0, 100)).unwrap()
}

fn bodies(vhost: &Vhost, name: &str) -> Vec<String> {
    ready(vhost, name).iter().map(|entry| String::from_utf8_lossy(entry.message.body()).into()).collect()
}
