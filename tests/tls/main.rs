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

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn several_common_names_log_in_joined_and_never_as_the_first() -> Test {
    let authority = Authority::new();
    let tls = files(&authority).client_ca(&authority.pem).load()?;
    let identity = authority.issue_with("Users", |params| {
        params.distinguished_name.push(rcgen::DnType::CustomDnType(vec![2, 5, 4, 3]), "alice");
    });
    for (user, is_let_in) in [("Users", false), ("alice", false), ("Users,alice", true)] {
        let engine = Engine::builder().first_user(user, "secret").in_memory()?;
        let server = Server::builder(&engine).amqps("127.0.0.1:0", &tls).bind("127.0.0.1:0")?;
        let peer = Peer::new(&authority.pem, Some(&identity));
        let login = peer.lapin(server.amqps_addr().unwrap(), "a:b", "/%2f?auth_mechanism=external").await;
        assert_eq!(login.is_ok(), is_let_in, "{user}");
    }
    Ok(())
}

#[test]
fn a_session_with_a_client_certificate_is_never_resumed() -> Test {
    let authority = Authority::new();
    let asking = serve(&files(&authority).client_ca(&authority.pem).load()?)?;
    let not_asking = serve(&files(&authority).load()?)?;
    for version in rustls::ALL_VERSIONS {
        let resumes = |server: &Server| {
            Peer::speaking(version, &authority.pem, Some(&authority.issue("ann")))
                .resumes(server.amqps_addr().unwrap())
        };
        assert_eq!((resumes(&asking)?, resumes(&not_asking)?), (false, true), "{version:?}");
    }
    Ok(())
}

#[test]
fn a_reload_refuses_a_certificate_that_is_not_valid_now() -> Test {
    let authority = Authority::new();
    let pem = authority.issue("broker");
    let tls = Tls::builder(&pem, &pem).load()?;
    let server = serve(&tls)?;
    let early = authority.issue_with("early", |params| params.not_before = rcgen::date_time_ymd(3000, 1, 1));
    let mut params = rcgen::CertificateParams::default();
    params.not_after = rcgen::date_time_ymd(2002, 1, 1);
    let issuer = rcgen::CertifiedIssuer::self_signed(params, rcgen::KeyPair::generate()?)?;
    let key = rcgen::KeyPair::generate()?;
    let under_expired_issuer = rcgen::CertificateParams::default().signed_by(&key, &issuer)?.pem()
        + &issuer.pem()
        + &key.serialize_pem();

    for (text, words) in [
        (fs::read_to_string(authority.issue("expired"))?, "expired at 2001-01-01"),
        (fs::read_to_string(early)?, "not valid until 3000-01-01"),
        (under_expired_issuer, "expired at 2002-01-01"),
    ] {
        fs::write(&pem, text)?;
        let refusal = tls.reload().unwrap_err().to_string();
        assert!(refusal.contains(words), "{refusal}");
        Peer::new(&authority.pem, None).greet(server.amqps_addr().unwrap())?;
    }
    Ok(())
}

#[test]
fn definitions_that_name_users_leave_an_embedded_server_without_guest() -> Test {
    let authority = Authority::new();
    let (tls, peer) = (files(&authority).load()?, Peer::new(&authority.pem, None));
    let ann = r#"{"users": [{"name": "ann", "password": "secret", "tags": ["administrator"]}]}"#;
    for (engine, status) in
        [(Engine::builder(), " 401 "), (Engine::builder().first_user("guest", "guest"), " 200 ")]
    {
        let builder = Server::builder(&engine.in_memory()?).definitions(ann);
        let server = builder.https("127.0.0.1:0", &tls).bind("127.0.0.1:0")?;
        assert!(peer.get(server.https_addr().unwrap(), "/api/whoami", "guest:guest")?.contains(status));
    }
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
