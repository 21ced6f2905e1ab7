//! Starting and stopping `leveret serve`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use rustix::process::Signal;

use crate::process::{Broker, Running, leveret, run, serve};

#[test]
fn a_signal_closes_connections_with_320_keeps_the_messages_and_exits_0() {
    for signal in [Signal::TERM, Signal::INT] {
        let data = tempfile::tempdir().unwrap();
        let start = || Broker::start(serve("--data-dir").arg(data.path()));
        let mut broker = start();
        broker.run("publish kept hello --declare").ok();
        broker.run("publish watched first --declare").ok();
        let mut consumer = Running(broker.command("consume watched").spawn().unwrap());
        BufReader::new(consumer.0.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();

        broker.process.signal(signal);

        let mut complaint = String::new();
        consumer.0.stderr.take().unwrap().read_to_string(&mut complaint).unwrap();
        assert!(complaint.contains("320 CONNECTION_FORCED"), "{complaint}");
        assert_eq!(broker.process.0.wait().unwrap().code(), Some(0));
        assert_eq!(start().run("consume kept -n 1").ok(), "hello\n");
    }
}

#[test]
fn a_port_in_use_gets_one_line_with_its_setting_and_leaves_no_folder() {
    let (taken, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
    let address = taken.local_addr().unwrap();
    for (busy, free) in [("--listen", "--http"), ("--http", "--listen")] {
        let ran =
            run(leveret(&format!("serve {busy} {address} {free} 127.0.0.1:0")).current_dir(&folder), b"");
        ran.fails(
            1,
            &format!("{address} is in use: stop what listens there, or choose another port (see {busy})"),
        );
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_second_broker_on_one_folder_is_refused() {
    let broker = Broker::start(&mut serve(""));
    run(serve("").current_dir(broker.folder()), b"").fails(1, "leveret-data");
}

#[test]
fn health_fails_until_the_broker_has_all_that_it_starts_with() {
    let mut broker = Broker::spawn(&mut serve("--in-memory --definitions /dev/stdin"));
    broker.await_log("the console is at");
    broker.run("health").fails(1, "503: the broker is starting");

    broker.process.0.stdin.take().unwrap().write_all(br#"{"queues": []}"#).unwrap();
    broker.await_log("is listening");
    broker.login = "nobody:wrong";
    assert_eq!(broker.run("health").ok(), "ok\n");
}

#[test]
fn a_signal_ends_a_start_that_has_not_finished_and_keeps_the_messages() {
    let data = tempfile::tempdir().unwrap();
    let command = |flags: &str| serve(&format!("--data-dir {} {flags}", data.path().display()));
    Broker::start(&mut command("")).run("publish kept hello --declare").ok();

    let mut broker = Broker::spawn(&mut command("--definitions /dev/stdin"));
    // The start cannot finish while this is open.
    let _definitions = broker.process.0.stdin.take();
    broker.await_log("recovered");
    assert!(!broker.stop().contains("is listening"));

    assert_eq!(Broker::start(&mut command("")).run("consume kept -n 1").ok(), "hello\n");
}

#[test]
#[cfg(target_os = "linux")]
fn a_service_manager_hears_of_readiness_only_after_the_start() -> std::io::Result<()> {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixDatagram};

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("notify").display().to_string();
    for (name, address) in [
        (path.clone(), SocketAddr::from_pathname(&path)?),
        (format!("@{path}"), SocketAddr::from_abstract_name(&path)?),
    ] {
        let manager = UnixDatagram::bind_addr(&address)?;
        let next = || {
            let mut text = [0; 64];
            manager.recv(&mut text).ok().map(|length| String::from_utf8_lossy(&text[..length]).into_owned())
        };
        manager.set_nonblocking(true)?;
        let mut broker =
            Broker::spawn(serve("--in-memory --definitions /dev/stdin").env("NOTIFY_SOCKET", name));
        broker.await_log("the console is at");
        assert_eq!(next(), None);

        broker.process.0.stdin.take().unwrap().write_all(br#"{"queues": []}"#)?;
        broker.await_log("is listening");
        broker.stop();
        assert_eq!([next(), next()], [Some("READY=1".into()), Some("STOPPING=1".into())]);
    }
    Ok(())
}

#[test]
fn http_can_be_turned_off() {
    let broker = Broker::start(&mut leveret("serve --in-memory --listen 127.0.0.1:0 --http off"));
    assert_eq!(broker.address("http"), None);
    broker.run("publish jobs one --declare").ok();
}

#[test]
fn status_shows_the_totals_and_an_alarm() {
    let broker = Broker::new();
    broker.feed("publish jobs --declare", "job\n".repeat(1200)).ok();
    let status = broker.run("status").ok();
    assert!(status.contains("running") && status.contains("1,200 ready, 0 unacked"), "{status}");
    assert_eq!(broker.run("status --json").json()["overview"]["queue_totals"]["messages_ready"], 1200);

    let full = Broker::start(&mut serve("--free-disk-limit 1000PB"));
    assert!(full.run("status").ok().contains("low on disk, so publishers are held"));
}

#[test]
fn a_wrong_login_or_port_gets_one_line() {
    let mut broker = Broker::new();
    broker.login = "guest:hunter2";
    broker.run("status").fails(1, "check the URL's user and password");
    broker.run("purge jobs").fails(1, "check the URL's user and password");
    let (amqp, http) = (broker.address("amqp").unwrap(), broker.address("http").unwrap());
    broker.run(&format!("status --url http://ann:hunter2@{amqp}")).fails(1, "name its HTTP port");
    broker.run(&format!("purge jobs --url amqp://ann:hunter2@{http}")).fails(1, "a port for AMQP");
}

#[test]
fn completions_know_the_commands_and_settings() {
    for shell in ["bash", "zsh", "fish"] {
        let script = run(&mut leveret(&format!("completions {shell}")), b"").ok();
        assert!(script.contains("salvage") && script.contains("memory-limit"), "{shell}");
    }
}
