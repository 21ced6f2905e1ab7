//! How the broker's process uses memory.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::process::{Broker, serve};

/// Publishes `mebibytes` of messages of 1 KiB to `queue`, on a connection of their own.
fn fill(broker: &Broker, queue: &str, mebibytes: usize) {
    let line = "x".repeat(1024) + "\n";
    broker.feed(&format!("publish {queue} --declare"), line.repeat(mebibytes << 10)).ok();
}

/// A field of `/proc/PID/status`, in MiB.
fn status_mib(broker: &Broker, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", broker.process.0.id())).unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB")).unwrap();
    kib.trim().parse::<u64>().unwrap() >> 10
}

#[test]
fn eight_loops_hold_the_default_memory_limit_under_a_cap_on_address_space() {
    let mut command = Command::new("sh");
    let script =
        "ulimit -v 524288; exec \"$0\" serve --in-memory --threads 8 --listen 127.0.0.1:0 --http 127.0.0.1:0";
    command.args(["-c", script, env!("CARGO_BIN_EXE_leveret")]).env_clear().stderr(Stdio::piped());
    let broker = Broker::start(&mut command);

    // Connections are dealt to the loops in turn. The limit is 204 MiB, with each message's overhead.
    (0..8).for_each(|_| fill(&broker, "jobs", 21));

    assert_eq!(broker.run("queues --json").json()[0]["messages"], 8 * 21 * 1024);
}

#[test]
fn memory_goes_back_to_the_system_after_a_burst() {
    let broker = Broker::start(&mut serve("--in-memory --threads 1"));
    let idle = status_mib(&broker, "RssAnon:");
    fill(&broker, "jobs", 48);
    // This keeps the top of the heap in use, so that merely shrinking the heap would free nothing.
    fill(&broker, "jobs-later", 1);
    assert!(status_mib(&broker, "RssAnon:") >= idle + 48);

    broker.run("purge jobs").ok();

    let deadline = Instant::now() + Duration::from_secs(60);
    while status_mib(&broker, "RssAnon:") > idle + 16 {
        assert!(Instant::now() < deadline, "{} MiB are kept", status_mib(&broker, "RssAnon:"));
        std::thread::sleep(Duration::from_millis(50));
    }
}
