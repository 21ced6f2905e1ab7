//! TLS in `leveret serve`, and in the commands that talk to it.

use std::fs;

use rustix::process::Signal;

use crate::authority::Authority;
use crate::process::{Broker, leveret, serve};

const TLS: &str = "--in-memory --amqps 127.0.0.1:0 --https 127.0.0.1:0 --tls-cert";

fn trusting(authority: &Authority, url: String) -> String {
    format!("--url {url}?cacertfile={}", authority.pem.display())
}

#[test]
fn commands_work_over_tls_alone_and_only_with_a_broker_that_they_trust() {
    let (authority, other) = (Authority::new(), Authority::new());
    let broker = Broker::start(
        leveret(&format!("serve --listen off --http off {TLS}")).arg(authority.issue("broker")),
    );
    let [amqps, https] = ["amqps", "https"].map(|scheme| trusting(&authority, broker.url(scheme)));
    let lines: String = (0..300).map(|length| "x".repeat(length * 40) + ".\n").collect();

    broker.feed(&format!("publish jobs --declare {amqps}"), &lines).ok();
    assert_eq!(broker.run(&format!("queues --json {https}")).json()[0]["messages"], 300);
    assert!(broker.run(&format!("consume jobs -n 300 {amqps}")).ok() == lines);

    broker
        .run(&format!("purge jobs {}", trusting(&other, broker.url("amqps"))))
        .fails(1, "add ?cacertfile=FILE");
    broker.run(&format!("status {}", trusting(&other, broker.url("https")))).fails(1, "add ?cacertfile=FILE");
    broker
        .run(&format!("purge jobs {amqps}&server_name_indication=elsewhere"))
        .fails(1, "not valid for name");
}

#[test]
fn a_remote_engine_works_over_tls_and_only_with_a_broker_that_it_trusts() -> Result<(), leveret::Error> {
    let (authority, other) = (Authority::new(), Authority::new());
    let broker = Broker::start(serve(TLS).arg(authority.issue("broker")));
    let connect = |trusted: &Authority| {
        leveret::Engine::connect(&format!("{}?cacertfile={}", broker.url("amqps"), trusted.pem.display()))
    };
    let jobs = connect(&authority)?.queue("jobs").declare()?;
    let mut worker = jobs.consumer().auto_ack(true).start()?;

    (0..100).try_for_each(|length| jobs.publish(vec![7; length * 3000]))?;

    assert!(worker.iter().take(100).map(|job| job.body().len() / 3000).eq(0..100));
    assert!(connect(&other).unwrap_err().to_string().contains("cacertfile"));
    Ok(())
}

#[test]
fn verify_and_server_name_indication_mean_what_they_do_in_rabbitmqs_urls() {
    let (authority, other) = (Authority::new(), Authority::new());
    let broker = Broker::start(serve(TLS).arg(authority.issue("broker")));
    for (command, scheme) in [("publish jobs one --declare", "amqps"), ("status", "https")] {
        let run = |trusted: &Authority, options: &str| {
            broker.run(&format!("{command} {}&{options}", trusting(trusted, broker.url(scheme))))
        };
        run(&authority, "verify=verify_peer&server_name_indication=disable").ok();
        run(&other, "verify=verify_peer&server_name_indication=disable").fails(1, "add ?cacertfile=FILE");
        run(&other, "verify=verify_none").ok();
    }
}

#[test]
fn a_client_certificate_is_a_login_for_amqp_and_is_not_asked_of_http() {
    let (authority, other) = (Authority::new(), Authority::new());
    let mut command = serve(&format!("--default-user ann --tls-require-client-cert {TLS}"));
    command.arg(authority.issue("broker")).env("LEVERET_DEFAULT_PASS", "hunter2");
    let broker = Broker::start(command.env("LEVERET_TLS_CLIENT_CA", &authority.pem));
    let publish = format!("publish jobs one --declare {}", trusting(&authority, broker.url("amqps")));
    let with = |issuer: &Authority| {
        format!("{publish}&auth_mechanism=external&certfile={}", issuer.issue("ann").display())
    };

    broker.run(&with(&authority)).ok();
    broker.run(&with(&other)).fails(1, "accepts the URL's certfile");
    broker.run(&publish).fails(1, "accepts the URL's certfile");
    broker.run(&format!("health {}", trusting(&authority, broker.url("https")))).ok();
}

#[test]
fn an_authority_that_poses_as_the_broker_is_explained() {
    let (mut params, key) = (rcgen::CertificateParams::default(), rcgen::KeyPair::generate().unwrap());
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let pem = tempfile::NamedTempFile::new().unwrap();
    fs::write(&pem, params.self_signed(&key).unwrap().pem() + &key.serialize_pem()).unwrap();
    let broker = Broker::start(serve(TLS).arg(pem.path()));
    for (command, scheme) in [("purge jobs", "amqps"), ("status", "https")] {
        let url = format!("{}?cacertfile={}", broker.url(scheme), pem.path().display());
        broker.run(&format!("{command} --url {url}")).fails(1, "CA:FALSE");
    }
}

#[test]
fn sighup_brings_a_renewed_certificate() {
    let (old, new) = (Authority::new(), Authority::new());
    let pem = old.issue("broker");
    let mut broker = Broker::start(serve(TLS).arg(&pem));

    fs::copy(new.issue("broker"), &pem).unwrap();
    broker.process.signal(Signal::HUP);
    broker.await_log("read the TLS files again");

    broker.run(&format!("publish jobs one --declare {}", trusting(&new, broker.url("amqps")))).ok();
    broker.run(&format!("health {}", trusting(&new, broker.url("https")))).ok();
}

#[test]
fn a_certificate_that_has_expired_is_an_error_in_the_log_at_a_start_and_at_a_reload() {
    let authority = Authority::new();
    let mut broker = Broker::start(serve(TLS).arg(authority.issue("expired")));
    let is_error = |line: &str| line.contains("ERROR") && line.contains("expired at 2001-01-01");
    assert!(broker.log.lines().any(is_error), "{}", broker.log);

    broker.process.signal(Signal::HUP);
    broker.await_log("expired at 2001-01-01");

    assert!(!broker.stop().contains("read the TLS files again"));
}
