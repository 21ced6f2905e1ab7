//! A TLS 1.2 connection whose key runs out, with the limit lowered from 2²⁴ records.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use rustls::crypto::CipherSuiteCommon;
use rustls::{ClientConfig, ClientConnection, StreamOwned, SupportedCipherSuite, Tls12CipherSuite};

use super::*;
use crate::amqp::codec::{Frame, FrameKind, Method, PROTOCOL_HEADER};
use crate::api::{Engine, Queue};
use crate::message::TableBytes;
use crate::server::{Loops, Options, bind};

/// A server with the queue `jobs`, and a client that has channel 1 open.
struct Rig {
    client: StreamOwned<ClientConnection, TcpStream>,
    jobs: Queue,
    loops: Loops,
    _engine: Engine,
}

fn limited_provider(max_records: u64) -> CryptoProvider {
    let limited = |suite: &SupportedCipherSuite| {
        let SupportedCipherSuite::Tls12(suite) = suite else { return None };
        let common = CipherSuiteCommon { confidentiality_limit: max_records, ..suite.common };
        Some(SupportedCipherSuite::Tls12(Box::leak(Box::new(Tls12CipherSuite { common, ..**suite }))))
    };
    let usual = CryptoProvider::clone(&provider());
    CryptoProvider { cipher_suites: usual.cipher_suites.iter().filter_map(limited).collect(), ..usual }
}

impl Rig {
    fn new(max_records: u64, record_bytes: Option<usize>, messages: u64) -> Rig {
        let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, made.cert.pem() + &made.signing_key.serialize_pem()).unwrap();
        let tls = Tls::builder(file.path(), file.path()).load().unwrap();
        let mut config = ServerConfig::builder_with_provider(limited_provider(max_records).into())
            .with_protocol_versions(&[&rustls::version::TLS12])
            .unwrap()
            .with_no_client_auth()
            .with_cert_resolver(tls.config().cert_resolver.clone());
        config.max_fragment_size = record_bytes;
        lock(&tls.current).config = config.into();

        let engine = Engine::in_memory();
        let jobs = engine.queue("jobs").declare().unwrap();
        (0..messages).for_each(|_| jobs.publish(vec![0; 1000]).unwrap());
        let listener = bind("127.0.0.1:0", Some(&tls)).unwrap();
        let socket = TcpStream::connect(listener.addr).unwrap();
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let loops = Loops::start(engine.owner().core(), &Arc::default(), vec![listener], Options::default());

        let config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(pem::authorities(file.path()).unwrap())
            .with_no_client_auth();
        let client = ClientConnection::new(config.into(), "localhost".try_into().unwrap()).unwrap();
        let mut rig =
            Rig { client: StreamOwned::new(client, socket), jobs, loops: loops.unwrap(), _engine: engine };
        rig.client.write_all(&PROTOCOL_HEADER).unwrap();
        let (client_properties, response) = (TableBytes(&[]), b"\0guest\0guest");
        rig.send(
            0,
            Method::ConnectionStartOk { client_properties, mechanism: b"PLAIN", response, locale: b"" },
        );
        rig.send(0, Method::ConnectionTuneOk { channel_max: 0, frame_max: 0, heartbeat: 0 });
        rig.send(0, Method::ConnectionOpen { virtual_host: b"/" });
        rig.send(1, Method::ChannelOpen);
        while rig.next_method().unwrap() != "channel.open-ok" {}
        rig
    }

    fn send(&mut self, channel: u16, method: Method<'_>) {
        let mut bytes = Vec::new();
        method.encode(channel, &mut bytes);
        self.client.write_all(&bytes).unwrap();
    }

    /// The name of the next method, or `None` at the end of the input.
    fn next_method(&mut self) -> Option<String> {
        loop {
            let mut bytes = vec![0; 7];
            self.client.read_exact(&mut bytes).ok()?;
            bytes.resize(8 + u32::from_be_bytes(*bytes.last_chunk()?) as usize, 0);
            self.client.read_exact(&mut bytes[7..]).ok()?;
            let (frame, _) = Frame::parse(&bytes, bytes.len()).unwrap().unwrap();
            if frame.kind == FrameKind::Method {
                return Some(Method::parse(frame.payload).unwrap().name().replace('_', "-"));
            }
        }
    }

    /// How many messages `jobs` has once the server has stopped.
    fn remaining(self) -> u64 {
        drop((self.client, self.loops));
        self.jobs.counts().unwrap().ready
    }
}

#[test]
fn a_connection_closes_in_good_order_before_its_key_runs_out() {
    let (mut rig, mut received) = (Rig::new(1024, None, 2000), 0);
    let last = loop {
        rig.send(1, Method::BasicGet { queue: b"jobs", no_ack: true });
        match rig.next_method() {
            Some(name) if name == "basic.get-ok" => received += 1,
            other => break other,
        }
    };
    assert_eq!(last.as_deref(), Some("connection.close"));
    assert_eq!(received + rig.remaining(), 2000);
}

#[test]
fn a_failed_write_ends_the_connection_and_leaves_the_backlog_in_its_queue() {
    // With records this short, the key runs out before the session expects it to.
    let mut rig = Rig::new(1024, Some(512), 5000);
    rig.send(
        1,
        Method::BasicConsume {
            queue: b"jobs",
            consumer_tag: b"",
            no_local: false,
            no_ack: true,
            exclusive: false,
            no_wait: true,
            arguments: TableBytes(&[]),
        },
    );
    let received = std::iter::from_fn(|| rig.next_method()).count() as u64;
    // This client keeps its socket open and goes on talking, until the server has closed its end.
    let is_closed =
        (0..100_000).any(|_| rig.client.write_all(b"\x08\0\0\0\0\0\0\xce").and(rig.client.flush()).is_err());

    let lost = 5000 - received - rig.remaining();
    assert!(is_closed && lost <= 300, "{lost} were lost, and one write holds about 250");
}
