//! One TCP stream, with or without TLS.

use std::io::{self, Read, Write};
use std::net::Shutdown;

use mio::net::TcpStream;

use super::tls::{Session, Tls, explained};
use crate::session::{Peer, TlsFacts};

pub(super) struct Transport {
    pub(super) stream: TcpStream,
    session: Option<Box<Session>>,
}

/// A connection that is on its way to an event loop.
pub struct Accepted {
    pub(super) transport: Transport,
    /// The client, if the socket's other end is only the node that relays it.
    relayed: Option<Peer>,
}

impl Accepted {
    pub(super) fn new(stream: TcpStream, tls: Option<&Tls>) -> io::Result<Accepted> {
        Ok(Accepted { transport: Transport::new(stream, tls)?, relayed: None })
    }

    /// A client's own socket, in non-blocking mode.
    #[cfg(feature = "cluster")]
    pub fn direct(stream: std::net::TcpStream, tls: Option<&Tls>) -> io::Result<Accepted> {
        Accepted::new(TcpStream::from_std(stream), tls)
    }

    /// A link over which another node relays `client`. Its `tls` must hold no plaintext.
    #[cfg(feature = "cluster")]
    pub fn relayed(stream: std::net::TcpStream, tls: rustls::ServerConnection, client: Peer) -> Accepted {
        let mut session = Box::new(Session::new(tls.into()));
        // Those of the link, which must never pass for the client's.
        session.take_facts();
        Accepted {
            transport: Transport { stream: TcpStream::from_std(stream), session: Some(session) },
            relayed: Some(client),
        }
    }

    /// Who the client is. Fails if it has disconnected already.
    pub(super) fn take_peer(&mut self) -> io::Result<Peer> {
        let stream = &self.transport.stream;
        match self.relayed.take() {
            Some(client) => Ok(client),
            None => Ok(Peer { remote: stream.peer_addr()?, local: stream.local_addr()?, tls: None }),
        }
    }
}

impl Transport {
    fn new(stream: TcpStream, tls: Option<&Tls>) -> io::Result<Transport> {
        Ok(Transport { stream, session: tls.map(|tls| tls.accept().map(Box::new)).transpose()? })
    }

    /// Returns how much was read, zero at the end, and whether that was all that had arrived. A short
    /// read of a stream socket says so, which saves the call that would only report `WouldBlock`.
    /// `on_handshake` is called when a TLS handshake ends, before any plaintext is returned.
    #[inline]
    pub(super) fn read(
        &mut self,
        buffer: &mut [u8],
        on_handshake: impl FnOnce(TlsFacts),
    ) -> io::Result<(usize, bool)> {
        match &mut self.session {
            None => self.stream.read(buffer).map(|length| (length, length < buffer.len())),
            Some(session) => read_tls(session, &mut self.stream, buffer, on_handshake),
        }
    }

    /// After `WouldBlock`, the next call has to start with the same bytes.
    #[inline]
    pub(super) fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.session {
            None => self.stream.write(bytes),
            Some(session) => session.write(&mut self.stream, bytes),
        }
    }

    /// Whether TLS has records of its own to send. The next read sends them.
    #[inline]
    pub(super) fn has_unsent(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.has_unsent())
    }

    /// Whether TLS will soon refuse to write, so that the connection should close while it still can.
    #[inline]
    pub(super) fn is_key_nearly_exhausted(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.is_key_nearly_exhausted())
    }

    /// The peer's address, for the log.
    pub(super) fn peer_name(&self) -> String {
        peer_name(&self.stream)
    }

    /// Shuts down the writing half, after a `close_notify` under TLS.
    pub(super) fn finish(&mut self) -> io::Result<()> {
        if let Some(session) = &mut self.session {
            session.finish(&mut self.stream);
        }
        self.stream.shutdown(Shutdown::Write)
    }
}

fn peer_name(stream: &TcpStream) -> String {
    stream.peer_addr().map(|peer| peer.to_string()).unwrap_or_default()
}

#[inline(never)]
fn read_tls(
    session: &mut Session,
    stream: &mut TcpStream,
    buffer: &mut [u8],
    on_handshake: impl FnOnce(TlsFacts),
) -> io::Result<(usize, bool)> {
    let outcome = session.read(stream, buffer);
    if let Some(facts) = session.take_facts() {
        on_handshake(facts);
    }
    if let Err(cause) = &outcome
        && cause.kind() == io::ErrorKind::InvalidData
    {
        tracing::warn!(peer = %peer_name(stream), "TLS failed: {}", explained(cause));
    }
    outcome
}
