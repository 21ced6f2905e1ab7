//! Real nodes on loopback: what the simulation leaves out, which is sockets, TLS, the doors and the commands.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use base64::prelude::*;
use rustix::process::Signal;
use serde_json::Value as Json;
use tempfile::TempDir;

use crate::authority::Authority;
use crate::process::{Broker, Running, leveret, numbers, run, serve};

const SECRET: &str = "hunter2, and a good deal more";

/// The folders and addresses of one cluster. Peers' ports have to be known beforehand, so each cluster has a
/// loopback address that no other test uses.
struct Site {
    folder: TempDir,
    host: String,
}

impl Site {
    fn new() -> Site {
        static COUNT: AtomicU32 = AtomicU32::new(1);
        let [_, _, high, low] = std::process::id().to_be_bytes();
        let host = format!("127.{}.{high}.{low}", COUNT.fetch_add(1, Ordering::Relaxed));
        Site { folder: tempfile::tempdir().unwrap(), host }
    }

    fn address(&self, name: char) -> String {
        format!("{}:{}", self.host, 29_000 + name as u32)
    }

    fn peers(&self, names: &str) -> String {
        Vec::from_iter(names.chars().map(|name| format!("{name}={}", self.address(name)))).join(",")
    }

    fn dir(&self, name: char) -> PathBuf {
        self.folder.path().join(name.to_string())
    }

    fn single(&self, name: char) -> Command {
        serve(&format!("--threads 1 --data-dir {}", self.dir(name).display()))
    }

    fn command(&self, name: char, peers: &str) -> Command {
        let mut command = self.single(name);
        command.args(["--node", &name.to_string(), "--peers", &self.peers(peers)]);
        command.env("LEVERET_CLUSTER_SECRET", SECRET);
        command
    }

    fn node(&self, name: char) -> Broker {
        Broker::start(&mut self.command(name, "abc"))
    }

    fn three(&self) -> [Broker; 3] {
        let nodes = ['a', 'b', 'c'].map(|name| self.node(name));
        nodes.iter().for_each(await_health);
        nodes
    }
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !holds() {
        assert!(Instant::now() < deadline, "waited in vain");
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn await_health(node: &Broker) {
    eventually(|| node.run("health").code == 0);
}

/// The status and the body of the answer.
fn get(node: &Broker, path: &str) -> (u16, String) {
    let mut socket = TcpStream::connect(node.address("http").unwrap()).unwrap();
    let login = BASE64_STANDARD.encode(node.login);
    write!(socket, "GET {path} HTTP/1.0\r\nAuthorization: Basic {login}\r\n\r\n").unwrap();
    let mut answer = String::new();
    socket.read_to_string(&mut answer).unwrap();
    (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.into())
}

fn get_json(node: &Broker, path: &str) -> Json {
    serde_json::from_str(&get(node, path).1).unwrap()
}

fn column(list: &Json, field: &str) -> Vec<String> {
    list.as_array().unwrap().iter().map(|it| it[field].as_str().unwrap().into()).collect()
}

#[test]
fn any_node_serves_and_the_rest_go_on_without_the_leader() {
    let site = Site::new();
    let [a, b, c] = site.three();
    b.feed("publish jobs --declare", numbers(0..500)).ok();
    assert_eq!(column(&get_json(&c, "/api/nodes"), "name"), ["leveret@a", "leveret@b", "leveret@c"]);
    let (queue, name) = (get_json(&c, "/api/queues/%2F/jobs"), get_json(&c, "/api/cluster-name"));
    assert!(queue["leader"] == "leveret@a" && queue["members"].as_array().unwrap().len() == 3, "{queue}");
    assert!(get(&b, "/metrics").1.contains("leveret_cluster_leader{node=\"a\"} 1\n"));
    let mut consumer = Running(b.command("consume jobs").spawn().unwrap());
    eventually(|| get_json(&c, "/api/consumers").as_array().unwrap().len() == 1);

    drop(a);

    // Nobody has read its pipe, so it has acked nothing.
    assert_eq!(consumer.0.wait().unwrap().code(), Some(1));
    assert!(
        std::io::read_to_string(consumer.0.stderr.take().unwrap()).unwrap().contains("leader has changed")
    );
    eventually(|| c.run("publish nothing one --declare").code == 0);
    assert_eq!(c.bodies("jobs"), numbers(0..500));
    assert_eq!(get_json(&c, "/api/cluster-name"), name);
    assert!(b.run("cluster status").fails(1, "node a does not serve").contains("it does not answer"));
    assert_eq!(get(&b, "/api/health/checks/node-is-quorum-critical").0, 503);

    fs::remove_dir_all(site.dir('a')).unwrap();
    let a = site.node('a');
    eventually(|| b.run("cluster status").code == 0);
    assert_eq!(b.run("cluster lead a").ok(), "a leads\n");
    assert_eq!(a.bodies("jobs"), numbers(0..500));
    assert!(a.stop().contains("stops its engine"));
    assert_eq!(b.run("consume jobs -n 500").ok(), numbers(0..500));
}

#[test]
fn a_remote_engine_finishes_its_work_across_a_kill_of_the_leader() -> Result<(), leveret::Error> {
    const COUNT: u32 = 2000;
    let site = Site::new();
    let [a, b, c] = site.three();
    let nodes = [&a, &b, &c].map(|node| node.address("amqp").unwrap()).join(",");
    assert_eq!(b.run("cluster lead a").code, 0);
    let engine = leveret::Engine::connect(&format!("amqp://{}@{nodes}", a.login))?;
    let [jobs, results] = ["jobs", "results"].map(|name| engine.queue(name).declare().unwrap());
    let mut collector = results.consumer().start()?;
    let worker = jobs.consumer().spawn(move |job| {
        if results.publish(job.body()).is_ok() {
            job.ack();
        }
    })?;
    let (mut leader, mut missing) = (Some(a), std::collections::BTreeSet::from_iter(0..COUNT));

    for number in 0..COUNT {
        jobs.publish(number.to_le_bytes())?;
        if number == COUNT / 2 {
            let first = collector.recv_timeout(Duration::from_secs(120))?;
            drop((leader.take(), first));
        }
    }
    while !missing.is_empty() {
        let result = collector.recv_timeout(Duration::from_secs(120))?;
        missing.remove(&u32::from_le_bytes(*result.body().first_chunk().unwrap()));
        result.ack();
    }

    jobs.wait_until_empty(Duration::from_secs(120))?;
    worker.stop().and_then(|()| engine.close())
}

#[test]
fn a_client_keeps_its_address_and_its_certificate_through_a_follower() {
    let (site, authority) = (Site::new(), Authority::new());
    let start = |name: char| {
        let mut command = site.command(name, "ab");
        command
            .args("--default-user ann --amqps 127.0.0.1:0 --tls-cert".split(' '))
            .arg(authority.issue("broker"));
        command.env("LEVERET_DEFAULT_PASS", "hunter2").env("LEVERET_TLS_CLIENT_CA", &authority.pem);
        let mut node = Broker::start(&mut command);
        node.login = "ann:hunter2";
        node
    };
    let (a, b) = (start('a'), start('b'));
    await_health(&b);
    let (trusted, own) = (authority.pem.display(), authority.issue("ann"));
    let address = b.address("amqps").unwrap();
    let url =
        format!("amqps://{address}?cacertfile={trusted}&auth_mechanism=external&certfile={}", own.display());

    a.declare("jobs", serde_json::json!({}));
    let _consumer = Running(b.command(&format!("consume jobs --url {url}")).spawn().unwrap());
    eventually(|| get_json(&a, "/api/consumers").as_array().unwrap().len() == 1);

    let connection = &get_json(&a, "/api/connections")[0];
    assert_eq!((&connection["user"], &connection["ssl"]), (&"ann".into(), &true.into()));
    assert_eq!(format!("{}:{}", connection["host"].as_str().unwrap(), connection["port"]), address);
}

#[test]
fn a_minority_confirms_nothing_and_a_survivor_can_go_on_alone() {
    let site = Site::new();
    let [a, b, c] = site.three();
    a.feed("publish jobs --declare", numbers(0..50)).ok();
    let mut publisher = Running(a.command("publish nowhere --exchange amq.fanout").spawn().unwrap());
    eventually(|| get_json(&a, "/api/channels").as_array().unwrap().iter().any(|it| it["confirm"] == true));

    [&b, &c].into_iter().for_each(|node| node.process.signal(Signal::KILL));
    drop((b, c));
    _ = publisher.0.stdin.take().unwrap().write_all(b"unroutable\n");

    assert_eq!(publisher.0.wait().unwrap().code(), Some(1));
    assert!(
        std::io::read_to_string(publisher.0.stderr.take().unwrap()).unwrap().contains("CONNECTION_FORCED")
    );
    std::thread::scope(|scope| {
        let mut publish = a.command("publish jobs one");
        scope.spawn(move || run(&mut publish, b"").fails(1, "knows no leader"));
        assert_eq!((get(&a, "/health").0, get(&a, "/api/overview").0), (503, 503));
    });
    let detach = || run(leveret("cluster detach").arg(site.dir('a')), b"");
    detach().fails(1, "in use");
    a.stop();
    run(&mut site.single('a'), b"").fails(1, "leveret cluster detach");
    assert!(detach().ok().contains("is LOST"));
    detach().fails(1, "not the folder of a cluster's node");
    assert_eq!(Broker::start(&mut site.single('a')).bodies("jobs"), numbers(0..50));
}

#[test]
fn one_broker_grows_into_three_and_a_node_is_replaced() {
    let site = Site::new();
    let single = Broker::start(&mut site.single('a'));
    single.feed("publish jobs --declare", numbers(0..300)).ok();
    single.stop();
    let [a, b, _c] = site.three();

    let mut d = Broker::start(&mut site.command('d', "abcd"));
    d.await_log("leveret cluster add d=");
    b.run(&format!("cluster add e={}", site.address('d'))).fails(1, "is called d");
    b.run(&format!("cluster add c={}", site.address('d'))).fails(1, "have one name");
    assert_eq!(b.run(&format!("cluster add {}", site.peers("d"))).ok(), "d has caught up, and votes\n");
    b.run("cluster remove x").fails(1, "no node called");
    b.run("cluster remove a").ok();
    drop(a);

    eventually(|| d.run("cluster lead d").code == 0);
    eventually(|| d.run("cluster status").code == 0);
    assert_eq!(column(&d.run("cluster status --json").json()["members"], "name"), ["b", "c", "d"]);
    assert_eq!(d.bodies("jobs"), numbers(0..300));
}

#[test]
fn a_backup_of_a_broker_or_a_cluster_has_all_that_was_confirmed() {
    let (site, single) = (Site::new(), Site::new());
    let [_a, b, _c] = site.three();
    for (source, copy) in [(&b, 'x'), (&Broker::start(&mut single.single('a')), 'y')] {
        source.feed("publish jobs --declare", numbers(0..2000)).ok();
        source.run("consume jobs -n 10").ok();
        let backup = format!("backup {}", site.dir(copy).display());

        assert!(source.run(&backup).ok().ends_with("has 1,990 messages\n"));

        source.run(&backup).fails(1, "not empty");
        assert_eq!(run(leveret("store check --json").arg(site.dir(copy)), b"").json()["sound"], true);
        assert_eq!(Broker::start(&mut site.single(copy)).bodies("jobs"), numbers(10..2000));
    }
    Broker::new().run("backup copy").fails(1, "keeps nothing on disk");
}

#[test]
fn a_stream_and_its_group_outlive_the_leader_and_are_in_a_backup() {
    let site = Site::new();
    let [a, b, _c] = site.three();
    b.declare("log", serde_json::json!({ "x-queue-type": "stream" }));
    b.feed("publish log", numbers(0..100)).ok();
    assert_eq!(b.run("consume log --group billing --offset first -n 10").ok(), numbers(0..10));
    // The group's offset was handed to the store before this.
    b.feed("publish log", numbers(100..110)).ok();

    drop(a);

    eventually(|| b.run("publish nothing one --declare").code == 0);
    assert_eq!(b.run("consume log --offset first -n 110").ok(), numbers(0..110));
    b.run(&format!("backup {}", site.dir('x').display())).ok();
    let restored = Broker::start(&mut site.single('x'));
    assert_eq!(restored.run("consume log --group billing -n 100").ok(), numbers(10..110));
}

#[test]
fn each_mistake_in_the_settings_is_named() {
    let site = Site::new();
    let fails = |flags: &str, secret: &str, words: &str| {
        run(site.single('a').args(flags.split(' ')).env("LEVERET_CLUSTER_SECRET", secret), b"")
            .fails(2, words);
    };
    let peers = site.peers("abc");
    fails("--node a", SECRET, "add --peers");
    fails(&format!("--peers {peers}"), SECRET, "add --node");
    fails(&format!("--node x --peers {peers}"), SECRET, "does not list");
    fails(&format!("--node a --peers {peers},{}", site.peers("a")), SECRET, "have one name");
    fails(&format!("--node a --peers {peers}"), "", "needs a secret");
    fails(&format!("--node a --peers {peers}"), "hunter2", "at least 16 bytes");
    assert!(!site.dir('a').exists());
}

#[test]
fn nodes_that_disagree_form_no_cluster() {
    let site = Site::new();
    let (mut a, _b) = (site.node('a'), site.node('b'));

    let stranger =
        Broker::start(site.command('c', "abc").env("LEVERET_CLUSTER_SECRET", SECRET.to_uppercase()));
    a.await_log("another cluster secret");
    drop(stranger);
    let reordered = Broker::start(&mut site.command('c', "acb"));
    a.await_log("the lists disagree");
    drop(reordered);
    fs::remove_dir_all(site.dir('c')).unwrap();
    Broker::start(&mut site.single('c')).run("publish jobs kept --declare").ok();
    assert!(
        run(&mut site.command('c', "abc"), b"").err.contains("only the first node of --peers may bring data")
    );

    assert_eq!(get(&a, "/health").0, 503);
    assert_eq!(Broker::start(&mut site.single('c')).bodies("jobs"), "kept\n");
}

#[test]
fn strangers_change_nothing() {
    let (site, other) = (Site::new(), Site::new());
    let [mut a, b, c] = site.three();
    a.run("publish jobs kept --declare").ok();
    let refused = |command: &mut Command, words: &str| {
        let ran = run(command, b"");
        assert!(ran.code != 0 && ran.err.contains(words), "{ran:?}");
    };

    for garbage in [&b"GET / HTTP/1.1\r\n\r\n"[..], b"AMQP\0\0\x09\x01", b"leveret peers \x01r, and no TLS"] {
        let mut socket = TcpStream::connect(site.address('a')).unwrap();
        socket.write_all(garbage).unwrap();
        _ = socket.read_to_end(&mut Vec::new());
    }
    a.await_log("on the peers' port");
    let mut twin = other.single('x');
    twin.args(["--node", "b", "--peers", &site.peers("abc"), "--peer-listen", &other.address('x')]);
    refused(twin.env("LEVERET_CLUSTER_SECRET", SECRET), "two nodes are called b");
    let foreign = Broker::start(&mut other.command('c', "c"));
    await_health(&foreign);
    foreign.run(&format!("cluster add {}", other.peers("d"))).fails(1, "lists too few");
    foreign.stop();
    c.stop();
    fs::rename(site.dir('c'), site.dir('x')).unwrap();
    fs::rename(other.dir('c'), site.dir('c')).unwrap();
    refused(&mut site.command('c', "abc"), "another cluster");
    fs::remove_dir_all(site.dir('c')).unwrap();
    b.stop();
    fs::rename(site.dir('b'), site.dir('c')).unwrap();
    refused(&mut site.command('c', "abc"), "belongs to node b");
    fs::rename(site.dir('c'), site.dir('b')).unwrap();
    fs::rename(site.dir('x'), site.dir('c')).unwrap();

    let (_b, c) = (site.node('b'), site.node('c'));
    await_health(&c);
    assert_eq!(c.bodies("jobs"), "kept\n");
}
