//! The connections between the load and the floor: plain, or with the TLS that the broker and its clients use.

use std::io::{self, Read};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::thread;

use crate::cli::client::tls::Encrypted;
use crate::cli::client::{Transport, Url};
use crate::error::{Error, ErrorKind};
use crate::server::tls::Tls;

/// Both ends are in this process, so any certificate will do.
const TLS_URL: &str = "amqps://127.0.0.1?verify=verify_none";

/// One end of a connection.
pub(super) type End = Box<dyn Transport + Send>;

/// Returns the load's end, which never blocks, and the floor's, which does.
pub(super) fn connect(tls: Option<&Tls>) -> Result<(End, End), Error> {
    let (client, server) = socket_pair().map_err(cannot_start)?;
    let Some(tls) = tls else { return Ok((Box::new(client), Box::new(server))) };
    let url = Url::parse(TLS_URL, "--floor-tls")?;
    let options = url.options.tls.as_ref().expect("the URL's scheme is amqps");
    // An end that fails closes its socket, which ends the other's wait.
    thread::scope(|scope| {
        let accepting = scope.spawn(|| accept(server, tls));
        let client = options.secure(client, &url, None);
        let server = accepting.join().map_err(|_| Error::new(ErrorKind::Internal, "the floor panicked"))?;
        Ok((Box::new(client?) as End, Box::new(server.map_err(cannot_start)?) as End))
    })
}

pub(super) fn cannot_start(cause: io::Error) -> Error {
    Error::io("cannot start the floor", &cause)
}

fn socket_pair() -> io::Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let client = TcpStream::connect(listener.local_addr()?)?;
    client.set_nodelay(true)?;
    client.set_nonblocking(true)?;
    loop {
        let (server, peer) = listener.accept()?;
        if peer == client.local_addr()? {
            server.set_nodelay(true)?;
            return Ok((client, server));
        }
    }
}

/// Performs the server's side of the handshake. The client sends no plaintext until it has ended.
fn accept(socket: TcpStream, tls: &Tls) -> io::Result<Encrypted> {
    let mut server = Encrypted { socket, session: tls.accept()? };
    let mut buffer = vec![0; server.min_read_bytes()];
    while server.session.take_facts().is_none() {
        match server.read(&mut buffer) {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(cause),
            Ok(_) => return Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
    Ok(server)
}
