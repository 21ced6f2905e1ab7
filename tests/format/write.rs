//! Writes the sample: first what a checkpoint covers, then what follows it in the log.

use std::sync::Arc;
use std::time::Duration;

use leveret::internals::engine::{
    Algorithm, ApplyTo, Arrival, Cause, Dialect, ExchangeSpec, Group, Outcome, Owner, Password, Pattern,
    Permission, Policy, Publisher, Queue, QueueSpec, QueueType, Settings, Target, Tier, Transaction, Vhost,
    VhostSpec, block_on,
};
use leveret::internals::store::{FakeDisk, Store};
use leveret::{Message, MessageBuilder, Table};

use crate::{Files, settings};

const ARRIVAL: Arrival =
    Arrival { may_wait: true, is_unrouted: false, is_forwarded: false, is_reserved: false };
/// A salt, and the SHA-256 of it and the password `imported`.
const IMPORTED_HASH: &[u8] = b"salt\x43\xe6\xc5\x9a\x9f\xd5\xd9\xa7\x4e\x64\x6c\x86\xd5\x9e\xd3\x46\
    \x65\xf0\xa1\xfb\x7b\xf8\xde\x1a\x4e\xec\xf6\xc2\xb2\x07\x65\x10";

pub fn sample() -> Files {
    // On so small a volume, a little garbage is worth a checkpoint.
    let disk = FakeDisk::new(0, 4 << 20);
    let settings = Settings { first_user: Some(("admin".into(), "chosen".into())), ..settings().0 };
    let engine = Owner::start(settings, |options| Store::open_on(Arc::new(disk.clone()), options).map(Some));
    let engine = engine.unwrap();
    let spec = VhostSpec {
        description: "Sales".into(),
        tags: vec!["eu".into()],
        default_queue_type: QueueType::Quorum,
    };
    let (root, shop) =
        (engine.vhosts.get("/").unwrap(), block_on(engine.vhosts.put("shop", spec)).unwrap().0);
    block_on(define(&engine, &root, &shop)).unwrap();

    send(&engine, &root, ("later", "reminder"), text("held by an exchange").delay(Duration::from_secs(30)));
    let orders = declare(&shop, "orders", Table::new());
    publish(&orders, text("acked"));
    publish(&orders, text("normal"));
    let group = Group::new(&engine.services, None);
    orders.publish_in(group.participant(), vec![text("across a checkpoint").build().unwrap()], ARRIVAL, None);
    wait_for_checkpoint(&engine, &disk);
    drop(group);

    settle_next(&orders, Outcome::Ack);
    publish(&orders, text("urgent").priority(9));
    fill(&engine, &root);
    block_on(root.delete_queue("deleted", None, false, false)).unwrap();
    block_on(engine.access.delete_user("deleted")).unwrap();
    engine.close().unwrap();
    disk.files()
}

async fn define(engine: &Owner, root: &Vhost, shop: &Vhost) -> Result<(), leveret::Error> {
    let password = Password::from_hash(Algorithm::Sha256, IMPORTED_HASH)?;
    engine.access.put_user("worker", vec!["monitoring".into()], Some(password)).await?;
    engine.access.put_user("certificate", Vec::new(), None).await?;
    engine.access.put_user("deleted", Vec::new(), None).await?;
    engine.access.put_permission(shop, "worker", Some(Permission::new("", "^out", "^orders$")?)).await?;
    let (name, pattern) = ("capped".into(), Pattern::new("^audit$")?);
    let definition = Table::new().with("max-length", 100);
    let dialect = Dialect::Leveret01;
    root.put_policy(
        Tier::Ordinary,
        Policy { name, pattern, apply_to: ApplyTo::Queues, priority: 7, definition, dialect },
    )
    .await?;

    let exchanges = [
        ("events", "topic", Table::new().with("alternate-exchange", "amq.fanout")),
        ("sorter", "headers", Table::new()),
        ("later", "x-delayed-message", Table::new().with("x-delayed-type", "direct")),
    ];
    for (name, kind, arguments) in exchanges {
        let (internal, auto_delete) = (name == "sorter", name == "later");
        let spec = ExchangeSpec { kind: kind.into(), durable: None, auto_delete, internal, arguments };
        root.declare_exchange(name, spec).await?;
    }
    for name in ["audit", "copies", "dead", "deleted"] {
        root.declare_queue(name, QueueSpec::default(), None).await?;
    }
    root.bind("events", Target::Queue("audit", None), "order.#", &Table::new()).await?;
    root.bind("events", Target::Exchange("sorter"), "#", &Table::new()).await?;
    root.bind("sorter", Target::Queue("copies", None), "", &Table::new().with("region", "eu")).await?;
    root.bind("later", Target::Queue("audit", None), "reminder", &Table::new()).await
}

/// The store writes one once it is idle.
fn wait_for_checkpoint(engine: &Owner, disk: &FakeDisk) {
    block_on(engine.services.sync()).unwrap();
    for _ in 0..6000 {
        if !disk.files().contains_key("0000000001-000000.log") {
            return;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    panic!("the store has not compacted its first segment");
}

fn send(engine: &Owner, root: &Vhost, (exchange, key): (&str, &str), message: MessageBuilder) {
    let (exchange, message) = (root.exchange(exchange).unwrap(), message.build().unwrap());
    let routed = Publisher::local(engine).route(root, &exchange, key.as_bytes(), &message, |queue, copy| {
        queue.publish([(0, copy)].into_iter(), Arrival::default(), None);
    });
    routed.unwrap();
}

fn fill(engine: &Owner, root: &Vhost) {
    send(
        engine,
        root,
        ("events", "order.paid"),
        text("shared").header("region", "eu").content_type("text/plain"),
    );

    let arguments = Table::new().with("x-message-deduplication", true).with("x-cache-ttl", 1000);
    let forgetful = declare(root, "forgetful", arguments.with("x-cache-size", 1));
    for key in ["forgotten", "dropped"] {
        publish(&forgetful, text("done").deduplication_key(key));
        settle_next(&forgetful, Outcome::Ack);
    }
    block_on(root.delete_queue("forgetful", None, false, false)).unwrap();

    let arguments = Table::new()
        .with("x-dead-letter-exchange", "")
        .with("x-dead-letter-routing-key", "dead")
        .with("x-delayed-retry-min", 10_000)
        .with("x-group-header", "key")
        .with("x-message-deduplication", true)
        .with("x-cache-ttl", 3_600_000);
    let jobs = declare(root, "jobs", arguments);
    publish(&jobs, text("done").deduplication_key("remembered"));
    settle_next(&jobs, Outcome::Ack);
    publish(&jobs, text("rejected"));
    settle_next(&jobs, Outcome::Reject);
    publish(&jobs, text("retried").header("key", 1));
    settle_next(&jobs, Outcome::Requeue(Cause::Nack));
    publish(&jobs, text("behind its key").header("key", 1).deduplication_key("live"));
    publish(&jobs, text("delayed").delay(Duration::from_secs(20)));

    let brief = declare(root, "brief", Table::new());
    publish(&brief, text("unacked").expiration(Duration::from_secs(40)));
    publish(&brief, text("transient").persistent(false));
    publish(&brief, text("fresh"));
    let _unacked = block_on(brief.get(false)).unwrap().unwrap().open();

    let mut transaction = Transaction::new(&engine.services, ARRIVAL);
    for queue in [&brief, &root.find_queue("copies").unwrap().queue] {
        transaction.publish(queue, text("committed").build().unwrap()).unwrap();
    }
    block_on(transaction.commit()).unwrap();
    let group = Group::new(&engine.services, None);
    let _unfinished = group.participant();
    brief.publish_in(group.participant(), vec![text("never committed").build().unwrap()], ARRIVAL, None);
}

fn declare(vhost: &Vhost, name: &str, arguments: Table) -> Arc<Queue> {
    let spec = QueueSpec { arguments, ..QueueSpec::default() };
    block_on(vhost.declare_queue(name, spec, None)).unwrap().0.queue.clone()
}

pub fn text(body: &str) -> MessageBuilder {
    Message::builder(body).persistent(true)
}

pub fn publish(queue: &Arc<Queue>, message: MessageBuilder) {
    queue.publish([(0, message.build().unwrap())].into_iter(), ARRIVAL, None);
}

fn settle_next(queue: &Arc<Queue>, outcome: Outcome) {
    let (entry, handle) = block_on(queue.get(false)).unwrap().unwrap().open();
    handle.settle([entry], outcome, None);
}
