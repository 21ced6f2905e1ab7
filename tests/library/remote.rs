//! An engine that is reached over the network: the other tests once more, and what only a network can do.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex, RwLock, RwLockWriteGuard};
use std::thread;

use leveret::internals::engine::{Permission, block_on, owner_of};
use leveret::{ExchangeKind, Filter, MessageState, Offset, Server, SharedPrefetch};

use crate::*;

/// While this is in the environment, [`new_engine`] gives a remote one.
pub const SWITCH: &str = "LEVERET_TEST_REMOTE";

/// The modules and the single tests that are run again.
const SHARED: &[&str] = &[
    "callbacks::",
    "consuming::",
    "dispatch::",
    "endings::",
    "jobs::",
    "lifetimes::",
    "pipelines::",
    "publishing::",
    "routing::",
    "search::each_condition",
    "search::a_removed_message",
    "streams::what_suits_only",
    "tasks::",
    "topology::",
    "transactions::",
    "workers::",
];

/// Parts of the names of those tests among them that are not run again.
#[rustfmt::skip]
const LOCAL_ONLY: &[&str] = &[
    // They make a call that is unsupported.
    "a_callback_that_panics", "frees_its_tag", "cancelled_by_tag", "gives_back_unmarked", "a_shared_prefetch",
    "a_standby_takes_over", "a_receipt_tells", "a_rejected_message", "loses_its_old_address", "a_handle_fails",
    "after_a_close_every", "cancel_delete_and_close", "come_go_and_fail",
    // They rest on what the manual lists as different: counts of queues, listings, tags and batches.
    "a_headers_exchange", "a_loop_of_exchanges", "each_kind_of_exchange", "one_full_queue_is_named",
    "what_matches_nothing", "listed_by_name", "racing_starts", "no_other_message", "never_refused",
    // They rest on the size of a ring, or on a call having taken effect when it returns.
    "burst", "leaves_a_length_limit", "others_flow_past", "does_not_free_a_key", "races_with",
    "a_trace_passes",
    // They make tens of thousands of round trips, or start engines of their own.
    "racing_publishers", "try_recv_", "winds_down", "bad_message", "memory_limit",
];

pub fn serve(engine: &Engine, address: &str) -> Server {
    Server::builder(engine).threads(1).bind(address).unwrap()
}

/// Serves `engine` until this thread ends.
pub fn connect_to(engine: &Engine) -> Engine {
    thread_local!(static SERVERS: RefCell<Vec<Server>> = const { RefCell::new(Vec::new()) });
    let server = serve(engine, "127.0.0.1:0");
    let remote = Engine::connect(&format!("amqp://{}", server.local_addr())).unwrap();
    SERVERS.with_borrow_mut(|servers| servers.push(server));
    remote
}

#[test]
fn the_other_tests_pass_against_a_remote_engine() {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.env(SWITCH, "1").args(SHARED).args(LOCAL_ONLY.iter().flat_map(|name| ["--skip", name]));

    let output = command.output().unwrap();

    let report = text(&output.stdout);
    assert!(output.status.success() && report.matches("... ok").count() > 100, "{report}");
}

/// A node that forwards to a server, and whose connections can be cut.
pub struct Relay {
    pub address: SocketAddr,
    /// While it is locked, nothing that the server sends is passed on.
    gate: Arc<RwLock<()>>,
    /// `None` once it takes no more connections.
    sockets: Arc<Mutex<Option<Vec<TcpStream>>>>,
    trap: Arc<Mutex<Option<Trap>>>,
}

/// The start of a frame's payload, and what to do before that is passed on.
type Trap = ([u8; 4], Box<dyn FnOnce() + Send>);

/// Passes `bytes` on, and springs the trap on the way if they have its pattern.
fn pass_on(bytes: &[u8], to: &mut TcpStream, trap: &Mutex<Option<Trap>>) -> std::io::Result<()> {
    let place = |pattern: &[u8; 4]| bytes.windows(4).position(|window| window == pattern);
    let sprung = trap.lock().unwrap().take_if(|(pattern, _)| place(pattern).is_some());
    let Some((pattern, action)) = sprung else { return to.write_all(bytes) };
    let (before, after) = bytes.split_at(place(&pattern).unwrap());
    to.write_all(before)?;
    // The server gets time for the earlier frames. A test must also pass if that was too little.
    thread::sleep(20 * MS);
    action();
    to.write_all(after)
}

impl Relay {
    pub fn to(server: &Server) -> Relay {
        let (listener, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), server.local_addr());
        let relay = Relay {
            address: listener.local_addr().unwrap(),
            gate: Arc::default(),
            sockets: Arc::new(Mutex::new(Some(Vec::new()))),
            trap: Arc::default(),
        };
        let (sockets, gate, trap) = (relay.sockets.clone(), relay.gate.clone(), relay.trap.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (mut sockets, Ok(server)) = (sockets.lock().unwrap(), TcpStream::connect(target)) else {
                    return;
                };
                let Some(sockets) = &mut *sockets else { return };
                for (from, to, gate) in [(&client, &server, Arc::default()), (&server, &client, gate.clone())]
                {
                    to.set_nodelay(true).unwrap();
                    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    let trap = Arc::clone(&trap);
                    thread::spawn(move || {
                        let mut buffer = vec![0; 64 << 10];
                        while let Ok(count @ 1..) = from.read(&mut buffer) {
                            drop(gate.read());
                            if pass_on(&buffer[..count], &mut to, &trap).is_err() {
                                break;
                            }
                        }
                        to.shutdown(Shutdown::Write)
                    });
                }
                sockets.extend([client, server]);
            }
        });
        relay
    }

    /// Holds back what the server sends, until the result is dropped.
    pub fn hold(&self) -> RwLockWriteGuard<'_, ()> {
        self.gate.write().unwrap()
    }

    /// Runs `action` just before the next method with these AMQP ids is passed on.
    pub fn before(&self, (class, method): (u8, u8), action: impl FnOnce() + Send + 'static) {
        *self.trap.lock().unwrap() = Some(([0, class, 0, method], Box::new(action)));
    }

    pub fn cut(&self) {
        let mut sockets = self.sockets.lock().unwrap();
        sockets
            .iter_mut()
            .flat_map(|all| all.drain(..))
            .for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }

    /// Cuts the connections, and takes no more.
    pub fn close(&self) {
        let Some(sockets) = self.sockets.lock().unwrap().take() else { return };
        sockets.into_iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
        // This ends the thread that accepts.
        drop(TcpStream::connect(self.address));
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.close();
    }
}

#[test]
fn on_another_node_all_that_was_declared_is_restored_and_an_old_ack_does_nothing() -> Test {
    let servers = [(); 2].map(|()| serve(&Engine::in_memory(), "127.0.0.1:0"));
    let (first, second) = (Relay::to(&servers[0]), servers[1].local_addr());
    let engine = Engine::connect(&format!("amqp://guest:guest@{},{second}/%2F", first.address))?;
    let (events, jobs) =
        (engine.exchange("events", ExchangeKind::Topic).declare()?, engine.queue("").declare()?);
    events.bind(&jobs, "a.*")?;
    engine.queue("deleted").declare()?.delete()?;
    let mut worker = jobs.consumer().start()?;
    events.publish("a.b", "before")?;
    let old = next(&mut worker);

    drop(first);
    events.publish("a.b", "after")?;

    let new = next(&mut worker);
    old.ack();
    assert_eq!((new.body(), jobs.counts()?.unacked), (&b"after"[..], 1));
    assert_eq!(kind(engine.find_queue("deleted")), ErrorKind::NotFound);
    Ok(())
}

#[test]
fn work_is_finished_however_often_the_connections_are_cut() -> Test {
    const COUNT: u32 = 3000;
    let server = serve(&Engine::in_memory(), "127.0.0.1:0");
    let relay = Relay::to(&server);
    let engine = Engine::connect(&format!("amqp://{}", relay.address))?;
    let jobs = engine.queue("jobs").declare()?;
    let mut worker = jobs.consumer().start()?;
    let (mut receipts, mut seen) = (Vec::new(), std::collections::BTreeSet::new());

    for count in 0..COUNT {
        match count % 2 {
            0 => jobs.publish(count.to_le_bytes())?,
            _ => receipts.push((count, jobs.publish_confirmed(count.to_le_bytes()))),
        }
        if count % 1000 == 501 {
            next(&mut worker).nack();
            relay.cut();
        }
    }
    engine.flush()?;

    let mut expected = Vec::from_iter((0..COUNT).step_by(2));
    for (count, receipt) in receipts {
        match receipt.wait() {
            Ok(()) => expected.push(count),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Io),
        }
    }
    while expected.last().is_some() {
        let job = next(&mut worker);
        seen.insert(number(job.body()));
        job.ack();
        while expected.pop_if(|count| seen.contains(count)).is_some() {}
    }
    engine.close()
}

#[test]
fn a_transaction_fails_if_its_delivery_came_before_a_reconnect() -> Test {
    let server = serve(&Engine::in_memory(), "127.0.0.1:0");
    let relay = Relay::to(&server);
    let engine = Engine::connect(&format!("amqp://{}", relay.address))?;
    let [jobs, results] = ["jobs", "results"].map(|name| engine.queue(name).declare().unwrap());
    let mut worker = jobs.consumer().start()?;
    jobs.publish("job")?;
    let mut transaction = engine.transaction();
    transaction.ack(next(&mut worker))?;
    transaction.publish(&results, "result")?;

    relay.cut();
    let again = next(&mut worker);

    assert_eq!(kind(transaction.commit()), ErrorKind::Io);
    assert_eq!((again.is_redelivered(), jobs.counts()?.unacked, results.counts()?.ready), (true, 1, 0));
    Ok(())
}

#[test]
fn what_needs_an_engine_in_this_process_is_unsupported() -> Test {
    let engine = connect_to(&Engine::in_memory());
    let [jobs, other] = ["jobs", "other"].map(|name| engine.queue(name).declare().unwrap());
    [&jobs, &other].into_iter().try_for_each(|queue| queue.publish("job"))?;
    let mut transaction = engine.transaction();
    transaction.ack(fetch(&jobs))?;

    let kinds = [
        kind(transaction.ack(fetch(&other))),
        kind(engine.virtual_host("other")),
        kind(engine.metrics()),
        kind(Server::bind(&engine, "127.0.0.1:0")),
        kind(Engine::builder().memory_limit(1).connect("amqp://127.0.0.1:0")),
        kind(jobs.close()),
        kind(jobs.cancel_consumer("tag")),
        kind(jobs.publish_confirmed("job").duplicate_count()),
        kind(jobs.publish(Message::from_value(1))),
        kind(jobs.consumer().shared_prefetch(&SharedPrefetch::new(1)).start()),
    ];

    assert_eq!(kinds, [ErrorKind::Unsupported; 10]);
    Ok(())
}

#[test]
fn a_first_connection_that_fails_says_why_without_the_password() {
    let server = serve(&Engine::in_memory(), "127.0.0.1:0");
    // It accepts, and hangs up.
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, mute_address) = (server.local_addr(), mute.local_addr().unwrap());
    thread::spawn(move || drop(mute.accept()));

    for (url, expected) in [
        (format!("amqp://guest:hunter2@{address}"), ErrorKind::AccessRefused),
        (format!("amqp://guest:hunter2@{mute_address}"), ErrorKind::Io),
        (format!("amqp://guest:hunter2@{address},"), ErrorKind::InvalidInput),
        (format!("http://guest:hunter2@{address}"), ErrorKind::InvalidInput),
    ] {
        let error = Engine::connect(&url).unwrap_err();
        assert!(error.kind() == expected && !error.to_string().contains("hunter2"), "{error:?}");
    }
}

#[test]
fn a_close_sends_what_was_published_and_gives_back_uncounted_what_was_held() -> Test {
    let local = Engine::in_memory();
    let engine = connect_to(&local);
    let jobs = engine.queue("jobs").delivery_limit(0).declare()?;
    let mut worker = jobs.consumer().start()?;
    (0..500).try_for_each(|_| jobs.publish("job"))?;
    next(&mut worker).ack();
    let _held = next(&mut worker);

    engine.close()?;

    assert_eq!([kind(worker.recv()), kind(jobs.publish("job")), kind(jobs.counts())], [ErrorKind::Closed; 3]);
    assert_eq!(drain(&local.find_queue("jobs")?).len(), 499);
    Ok(())
}

#[test]
fn what_is_scheduled_can_be_listed_and_cancelled() -> Test {
    let engine = connect_to(&Engine::in_memory());
    let (jobs, later) = (
        engine.queue("jobs").declare()?,
        engine.exchange("later", ExchangeKind::Fanout).delayed(true).declare()?,
    );
    for user in ["ann", "bob", "ann"] {
        let reminder = Message::builder(vec![7; 200_000]).header("user", user).delay(PATIENCE).build()?;
        jobs.publish(reminder.clone())?;
        later.publish("key", reminder)?;
    }
    let of_ann = Filter::new().header("user", "ann");

    let (found, held) = (jobs.find(&of_ann, 1)?, later.find(&of_ann, usize::MAX)?);

    let [first] = &found.messages[..] else { panic!("{}", found.messages.len()) };
    assert_eq!(
        (found.matched, first.state, &*first.peeked.routing_key()),
        (2, MessageState::Delayed, "jobs")
    );
    assert!(
        first.peeked.body() == [7; 200_000] && first.peeked.message().header("user") == Some("ann".into())
    );
    assert_eq!((held.messages.len(), held.messages[1].peeked.exchange()), (2, "later"));
    let counted = jobs.count_by(&Filter::new(), "headers.user")?.values;
    assert_eq!(counted, [(Some("ann".into()), 2), (Some("bob".into()), 1)]);
    assert_eq!(jobs.count_by(&Filter::new(), "type")?.values, [(None, 3)]);
    assert_eq!(jobs.remove(&of_ann.clone().older_than(PATIENCE))?, 0);
    assert_eq!((jobs.remove(&of_ann)?, later.remove(&of_ann)?, jobs.counts()?.delayed), (2, 2, 1));
    assert_eq!(kind(engine.find_exchange("amq.topic")?.find(&of_ann, 1)), ErrorKind::InvalidInput);
    Ok(())
}

#[test]
fn a_queue_can_be_paused_looked_at_and_redriven() -> Test {
    let local = Engine::in_memory();
    let (jobs, dead) = lifetimes::with_dead_letters(&connect_to(&local), |queue| queue);
    let mut worker = jobs.consumer().tag("ann").prefetch(3).priority(-1).start()?;
    jobs.pause()?;
    jobs.publish_batch(["a", "b"])?;

    assert!(jobs.is_paused()? && worker.try_recv()?.is_none());
    let ages = jobs.ages()?;
    assert_eq!((ages.oldest_ready.is_some(), ages.oldest_unacked), (true, None));
    assert_eq!(Vec::from_iter(jobs.peek(1, 5)?.iter().map(|it| text(it.body()))), ["b"]);
    assert_eq!(jobs.consumers()?, local.find_queue(jobs.name())?.consumers()?);
    jobs.resume()?;
    (0..2).for_each(|_| next(&mut worker).reject());
    jobs.wait_until_empty(PATIENCE)?;
    dead.publish("no dead letter")?;
    let redriven = dead.redrive(&Filter::new())?;
    assert_eq!((redriven.moved, redriven.stayed.len()), (2, 1));
    assert_eq!(dead.redrive_to(&Filter::new(), &jobs)?.moved, 1);
    assert_eq!(bodies(&[(); 3].map(|()| next(&mut worker))), ["a", "b", "no dead letter"]);
    let nearby = local.find_queue(jobs.name())?;
    assert_eq!(kind(dead.redrive_to(&Filter::new(), &nearby)), ErrorKind::InvalidInput);
    nearby.delete()?;
    assert_eq!((kind(jobs.pause()), dead.is_paused()?), (ErrorKind::Deleted, false));
    Ok(())
}

#[test]
fn a_stream_tells_its_offsets_and_forgets_a_group() -> Test {
    let local = Engine::in_memory();
    let log = connect_to(&local).stream("log").declare()?;
    log.publish_batch(["a", "b"])?;
    let mut member = log.consumer().group("billing").start_at(Offset::First).start()?;
    next(&mut member).ack_confirmed()?;

    assert_eq!(log.info()?, local.stream("log").declare()?.info()?);
    assert_eq!(kind(log.delete_group("billing")), ErrorKind::Conflict);
    assert_eq!(kind(log.delete_group("other")), ErrorKind::NotFound);
    assert_eq!((log.info()?.groups[0].offset, kind(log.as_queue().pause())), (1, ErrorKind::Unsupported));
    Ok(())
}

#[test]
fn steering_needs_the_same_rights_as_over_http() -> Test {
    let local = Engine::in_memory();
    local.queue("secret").declare()?.publish("job")?;
    local.queue("readable").declare()?.publish("job")?;
    local.exchange("later", ExchangeKind::Fanout).delayed(true).declare()?;
    let (core, rights) = (owner_of(&local), Permission::new(".*", "^$", "^readable$")?);
    block_on(core.access.put_permission(&*core.vhosts.get("/")?, "guest", Some(rights)))?;
    let (engine, all) = (connect_to(&local), Filter::new());
    let (secret, readable) = (engine.find_queue("secret")?, engine.find_queue("readable")?);

    let kinds = [
        kind(secret.pause()),
        kind(secret.resume()),
        kind(secret.peek(0, 1)),
        kind(secret.consumers()),
        kind(secret.find(&all, 1)),
        kind(secret.remove(&all)),
        kind(readable.redrive_to(&all, &secret)),
        kind(engine.find_exchange("later")?.remove(&all)),
    ];

    assert_eq!(kinds, [ErrorKind::AccessRefused; 8]);
    assert_eq!((readable.remove(&all)?, secret.counts()?.ready), (1, 1));
    Ok(())
}
