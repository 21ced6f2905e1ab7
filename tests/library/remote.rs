//! An engine that is reached over the network: the other tests once more, and what only a network can do.

use std::cell::RefCell;
use std::io::copy;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;

use leveret::{ExchangeKind, Server, SharedPrefetch};

use crate::*;

/// While this is in the environment, [`new_engine`] gives a remote one.
pub const SWITCH: &str = "LEVERET_TEST_REMOTE";

/// The modules that are run again.
const SHARED: [&str; 13] = [
    "callbacks::",
    "consuming::",
    "dispatch::",
    "endings::",
    "jobs::",
    "lifetimes::",
    "pipelines::",
    "publishing::",
    "routing::",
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

fn serve(engine: &Engine, address: &str) -> Server {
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
struct Relay {
    address: SocketAddr,
    /// `None` once it takes no more connections.
    sockets: Arc<Mutex<Option<Vec<TcpStream>>>>,
}

impl Relay {
    fn to(server: &Server) -> Relay {
        let (listener, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), server.local_addr());
        let relay = Relay {
            address: listener.local_addr().unwrap(),
            sockets: Arc::new(Mutex::new(Some(Vec::new()))),
        };
        let sockets = Arc::clone(&relay.sockets);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (mut sockets, Ok(server)) = (sockets.lock().unwrap(), TcpStream::connect(target)) else {
                    return;
                };
                let Some(sockets) = &mut *sockets else { return };
                for (from, to) in [(&client, &server), (&server, &client)] {
                    to.set_nodelay(true).unwrap();
                    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    thread::spawn(move || (copy(&mut from, &mut to), to.shutdown(Shutdown::Write)));
                }
                sockets.extend([client, server]);
            }
        });
        relay
    }

    fn cut(&self) {
        let mut sockets = self.sockets.lock().unwrap();
        sockets
            .iter_mut()
            .flat_map(|all| all.drain(..))
            .for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let sockets = self.sockets.lock().unwrap().take();
        sockets.into_iter().flatten().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
        // This ends the thread that accepts.
        drop(TcpStream::connect(self.address));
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
        kind(jobs.pause()),
        kind(jobs.remove(&leveret::Filter::new())),
        kind(jobs.peek(0, 1)),
        kind(jobs.consumers()),
        kind(jobs.cancel_consumer("tag")),
        kind(jobs.publish_confirmed("job").duplicate_count()),
        kind(jobs.publish(Message::from_value(1))),
        kind(jobs.consumer().shared_prefetch(&SharedPrefetch::new(1)).start()),
    ];

    assert_eq!(kinds, [ErrorKind::Unsupported; 14]);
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
