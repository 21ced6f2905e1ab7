//! The client's end of TLS, made of rustls alone: for HTTP, and as a tunnel for lapin.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use lapin::{Connection, ConnectionProperties};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned, SupportedProtocolVersion};

type Stream = StreamOwned<ClientConnection, TcpStream>;

pub struct Peer(Arc<ClientConfig>);

impl Peer {
    pub fn new(trusted: &Path, identity: Option<&Path>) -> Peer {
        Peer::speaking(&rustls::version::TLS13, trusted, identity)
    }

    pub fn speaking(
        version: &'static SupportedProtocolVersion,
        trusted: &Path,
        identity: Option<&Path>,
    ) -> Peer {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(trusted).unwrap()).unwrap();
        #[expect(deprecated, reason = "ring is the one provider that is built")]
        let config = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let config = config.with_protocol_versions(&[version]).unwrap().with_root_certificates(roots);
        Peer(Arc::new(match identity {
            None => config.with_no_client_auth(),
            Some(pem) => {
                let chain = vec![CertificateDer::from_pem_file(pem).unwrap()];
                config.with_client_auth_cert(chain, PrivateKeyDer::from_pem_file(pem).unwrap()).unwrap()
            }
        }))
    }

    fn connect(&self, address: SocketAddr) -> io::Result<Stream> {
        let mut tls = ClientConnection::new(self.0.clone(), address.ip().into()).unwrap();
        let mut socket = TcpStream::connect(address)?;
        socket.set_read_timeout(Some(Duration::from_secs(60)))?;
        tls.complete_io(&mut socket)?;
        Ok(StreamOwned::new(tls, socket))
    }

    /// Whether the broker's first frame comes.
    pub fn greet(&self, address: SocketAddr) -> io::Result<()> {
        let mut stream = self.connect(address)?;
        // If this fails, the read has the reason.
        _ = stream.write_all(b"AMQP\x00\x00\x09\x01");
        stream.read_exact(&mut [0; 7])
    }

    /// Whether a connection resumes the session of an earlier one.
    pub fn resumes(&self, address: SocketAddr) -> io::Result<bool> {
        // Reading the greeting also reads the tickets that come before it.
        self.greet(address)?;
        Ok(self.connect(address)?.conn.handshake_kind() == Some(rustls::HandshakeKind::Resumed))
    }

    /// The whole response, with its head.
    pub fn get(&self, address: SocketAddr, path: &str, login: &str) -> io::Result<String> {
        let (mut stream, mut response) = (self.connect(address)?, String::new());
        let login = BASE64_STANDARD.encode(login);
        write!(stream, "GET {path} HTTP/1.0\r\nHost: {address}\r\nAuthorization: Basic {login}\r\n\r\n")?;
        stream.read_to_string(&mut response).map(|_| response)
    }

    /// `login` is what comes before the `@` of a URL, and `rest` what follows the port.
    pub async fn lapin(&self, address: SocketAddr, login: &str, rest: &str) -> lapin::Result<Connection> {
        let (far, listener) = (self.connect(address)?, TcpListener::bind("127.0.0.1:0")?);
        let url = format!("amqp://{login}@{}{rest}", listener.local_addr()?);
        thread::spawn(move || relay(listener.accept()?.0, far));
        Connection::connect(&url, ConnectionProperties::default()).await
    }
}

/// Until either end closes.
fn relay(mut near: TcpStream, mut far: Stream) -> io::Result<()> {
    for socket in [&near, &far.sock] {
        socket.set_read_timeout(Some(Duration::from_millis(1)))?;
    }
    loop {
        pass(&mut near, &mut far)?;
        pass(&mut far, &mut near)?;
    }
}

fn pass(from: &mut impl Read, to: &mut impl Write) -> io::Result<()> {
    let mut buffer = [0; 16 << 10];
    match from.read(&mut buffer) {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Ok(length) => to.write_all(&buffer[..length]).and_then(|()| to.flush()),
        Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(()),
        Err(cause) => Err(cause),
    }
}
