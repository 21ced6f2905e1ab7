//! A whole broker inside an application: users, virtual hosts, TLS, the console and metrics.
//!
//! `cargo run --example managed_server` prints where it listens, and runs until Enter is pressed.

use std::error::Error;
use std::path::Path;

use leveret::{Engine, Server, Tls};

/// An application would read these from a file that `leveret definitions export` wrote.
const DEFINITIONS: &str = r#"{
    "vhosts": [{ "name": "shop" }],
    "users": [
        { "name": "checkout", "password": "checkout-password", "tags": [] },
        { "name": "prometheus", "password": "prometheus-password", "tags": ["monitoring"] }
    ],
    "permissions": [
        { "user": "admin", "vhost": "shop", "configure": ".*", "write": ".*", "read": ".*" },
        { "user": "checkout", "vhost": "shop", "configure": "", "write": "^amq.default$", "read": "^orders$" }
    ]
}"#;

/// Starts the broker, with the certificate and key in the file `pem`.
pub fn start(pem: &Path) -> Result<Server, leveret::Error> {
    let engine: Engine = Engine::builder().first_user("admin", "admin-password").in_memory()?;
    let tls: Tls = Tls::builder(pem, pem).load()?;
    let server: Server = Server::builder(&engine)
        .definitions(DEFINITIONS)
        .amqps("127.0.0.1:0", &tls)
        .https("127.0.0.1:0", &tls)
        .bind("127.0.0.1:0")?;

    // The application's own threads need no login, and no socket.
    engine.virtual_host("shop")?.queue("orders").declare()?.publish("order 42")?;
    Ok(server)
}

/// Runs the example.
pub fn main() -> Result<(), Box<dyn Error>> {
    // A real broker has a certificate that its clients trust already.
    let made: rcgen::CertifiedKey<rcgen::KeyPair> = rcgen::generate_simple_self_signed(["127.0.0.1".into()])?;
    let pem: tempfile::NamedTempFile = tempfile::NamedTempFile::new()?;
    std::fs::write(&pem, made.cert.pem() + &made.signing_key.serialize_pem())?;

    let server: Server = start(pem.path())?;
    let ((amqps, https), pem) =
        (server.amqps_addr().zip(server.https_addr()).ok_or("no TLS")?, pem.path().display());
    println!("Console: https://{https}, as admin with the password admin-password");
    println!("Metrics: curl --cacert {pem} -u prometheus:prometheus-password https://{https}/metrics");
    println!(
        "Orders:  LEVERET_URL='amqps://checkout:checkout-password@{amqps}/shop?cacertfile={pem}' leveret consume orders"
    );
    std::io::stdin().read_line(&mut String::new())?;
    Ok(())
}
