//! TLS on an embedded server. `tests/cli` has it on the command, and in the command's own client.

mod authority;
#[path = "../../examples/managed_server.rs"]
pub mod managed_server;
mod peer;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::{fs, slice};

use authority::Authority;
use lapin::options::{BasicGetOptions, BasicPublishOptions};
use leveret::{Engine, ErrorKind, Server, Tls, TlsBuilder};
use peer::Peer;

type Test = Result<(), Box<dyn std::error::Error>>;

const TAKE: BasicGetOptions = BasicGetOptions { no_ack: true };

fn files(authority: &Authority) -> TlsBuilder {
    let pem = authority.issue("broker");
    Tls::builder(&pem, &pem)
}

/// It has the queue `jobs`, and the one user `ann`.
fn serve(tls: &Tls) -> Result<Server, leveret::Error> {
    let engine = Engine::builder().first_user("ann", "secret").in_memory()?;
    engine.queue("jobs").declare()?;
    Server::builder(&engine).amqps("127.0.0.1:0", tls).https("127.0.0.1:0", tls).bind("127.0.0.1:0")
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_real_client_gets_its_messages_back_over_both_versions() -> Test {
    let authority = Authority::new();
    let server = serve(&files(&authority).load()?)?;
    for (version, name) in [(&rustls::version::TLS12, "tlsv1.2"), (&rustls::version::TLS13, "tlsv1.3")] {
        let peer = Peer::speaking(version, &authority.pem, None);
        let connection = peer.lapin(server.amqps_addr().unwrap(), "ann:secret", "").await?;
        let channel = connection.create_channel().await?;
        for length in [0, 20, 600_000] {
            let body: Vec<u8> = (0..length).map(|at| (at % 251) as u8).collect();
            channel
                .basic_publish(
                    "".into(),
                    "jobs".into(),
                    BasicPublishOptions::default(),
                    &body,
                    <_>::default(),
                )
                .await?;
            assert!(channel.basic_get("jobs".into(), TAKE).await?.unwrap().data == body, "{name}, {length}");
        }
        let listed = peer.get(server.https_addr().unwrap(), "/api/connections", "ann:secret")?;
        assert!(listed.contains(name), "{listed}");
        connection.close(200, "done".into()).await?;
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn external_logs_in_the_user_whom_the_certificate_names_and_nobody_else() -> Test {
    let authority = Authority::new();
    let server = serve(&files(&authority).client_ca(&authority.pem).load()?)?;
    let log_in = async |name: Option<&str>, login, rest| {
        let peer = Peer::new(&authority.pem, name.map(|name| authority.issue(name)).as_deref());
        peer.lapin(server.amqps_addr().unwrap(), login, rest).await.is_ok()
    };
    let external = "/%2f?auth_mechanism=external";

    assert!(log_in(Some("ann"), "nobody:wrong", external).await);
    assert!(!log_in(Some("bob"), "ann:secret", external).await);
    assert!(!log_in(None, "ann:secret", external).await);
    assert!(!log_in(Some("ann"), "ann:wrong", "").await);
    assert!(log_in(None, "ann:secret", "").await);
    Ok(())
}

#[test]
fn a_foreign_expired_or_missing_client_certificate_is_refused() -> Test {
    let (authority, other) = (Authority::new(), Authority::new());
    let server =
        serve(&files(&authority).client_ca(&authority.pem).require_client_certificate(true).load()?)?;
    let (amqps, https) = (server.amqps_addr().unwrap(), server.https_addr().unwrap());
    for identity in [Some(other.issue("ann")), Some(authority.issue("expired")), None] {
        let peer = Peer::new(&authority.pem, identity.as_deref());
        assert!(peer.greet(amqps).is_err() && peer.get(https, "/health", "").is_err(), "{identity:?}");
    }

    let peer = Peer::new(&authority.pem, Some(&authority.issue("ann")));
    peer.greet(amqps)?;
    assert!(peer.get(https, "/health", "")?.contains(" 200 "));
    Ok(())
}

#[test]
fn a_client_without_tls_is_turned_away() -> Test {
    let authority = Authority::new();
    let server = serve(&files(&authority).load()?)?;
    for address in [server.amqps_addr().unwrap(), server.https_addr().unwrap()] {
        let (mut socket, mut first) = (TcpStream::connect(address)?, 0);
        socket.write_all(b"AMQP\x00\x00\x09\x01")?;
        socket.read_exact(slice::from_mut(&mut first))?;
        assert_eq!(first, 21, "the type of an alert");
    }
    Ok(())
}

#[test]
fn a_reload_brings_a_new_certificate_and_a_bad_one_changes_nothing() -> Test {
    let (old, new) = (Authority::new(), Authority::new());
    let pem = old.issue("broker");
    let tls = Tls::builder(&pem, &pem).load()?;
    let server = serve(&tls)?;
    let trusted =
        || [&old, &new].map(|it| Peer::new(&it.pem, None).greet(server.amqps_addr().unwrap()).is_ok());

    fs::write(&pem, "half written")?;
    assert_eq!((tls.reload().unwrap_err().kind(), trusted()), (ErrorKind::InvalidInput, [true, false]));
    fs::copy(new.issue("broker"), &pem)?;
    tls.reload()?;
    assert_eq!(trusted(), [false, true]);
    Ok(())
}

#[test]
fn files_that_do_not_fit_are_named() {
    let authority = Authority::new();
    let (pem, other) = (authority.issue("broker"), authority.issue("other"));
    for (files, expected) in [
        (Tls::builder(&pem, &other), "other.pem is not the key of"),
        (Tls::builder(&pem, &authority.pem), "ca.pem must hold a private key"),
        (Tls::builder(pem.with_file_name("absent.pem"), &pem), "absent.pem: No such file"),
        (Tls::builder(&pem, &pem).require_client_certificate(true), "name the CA"),
    ] {
        let refusal = files.load().unwrap_err().to_string();
        assert!(refusal.contains(expected), "{refusal}");
    }
}

#[test]
fn a_file_saved_on_windows_is_read() -> Test {
    let authority = Authority::new();
    let pem = authority.issue("broker");
    fs::write(&pem, format!("\u{feff}{}\r\n", fs::read_to_string(&pem)?.replace('\n', "\r\n")))?;
    let server = serve(&Tls::builder(&pem, &pem).load()?)?;
    Ok(Peer::new(&authority.pem, None).greet(server.amqps_addr().unwrap())?)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_managed_server_example_has_its_users_vhost_console_and_metrics() -> Test {
    let authority = Authority::new();
    let (server, peer) =
        (managed_server::start(&authority.issue("broker"))?, Peer::new(&authority.pem, None));
    let (amqps, https) = (server.amqps_addr().unwrap(), server.https_addr().unwrap());

    assert!(peer.get(https, "/", "")?.contains("text/html"));
    let metrics = peer.get(https, "/metrics", "prometheus:prometheus-password")?;
    let is_of_orders =
        |line: &&str| line.starts_with("rabbitmq_queue_messages_ready{") && line.contains("orders");
    assert!(metrics.lines().find(is_of_orders).is_some_and(|line| line.ends_with(" 1")), "{metrics}");
    assert!(peer.get(https, "/api/overview", "guest:guest")?.contains(" 401 "));

    let connection = peer.lapin(amqps, "checkout:checkout-password", "/shop").await?;
    let order = connection.create_channel().await?.basic_get("orders".into(), TAKE).await?;
    assert_eq!(order.unwrap().data, b"order 42");
    assert!(peer.lapin(amqps, "checkout:checkout-password", "/%2f").await.is_err());
    Ok(())
}
