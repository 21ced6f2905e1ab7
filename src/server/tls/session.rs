//! One end of a TLS connection, made to look like a plain socket that never blocks.
//!
//! rustls buffers both ways, and a poll cannot see into those buffers. So:
//!
//! 1. A read leaves no plaintext behind. rustls keeps only the start of a record, and the rest of that
//!    will make the socket readable.
//! 2. Bytes count as written only once the kernel has their records. Until then a write fails with
//!    `WouldBlock`, and the caller must offer the same bytes again. A stalled peer thus stalls its
//!    writer as on a plain socket, with at most `ENCRYPT_AHEAD_BYTES` held here.
//! 3. TLS's own records, such as the handshake, go out during reads. While
//!    [`has_unsent`](Session::has_unsent) is true, the caller must read when the socket becomes writable.

use std::io::{self, ErrorKind, Read, Write};
use std::mem;

use rustls::{CommonState, Connection, ProtocolVersion, SupportedCipherSuite};

use super::certificate;
use crate::session::TlsFacts;

/// The most plaintext in one record.
const FRAGMENT_BYTES: usize = 16 << 10;
/// No record is longer: its plaintext, the most that encryption may add, and a header.
const RECORD_BYTES: usize = FRAGMENT_BYTES + 2048 + 5;
/// The smallest buffer to read into.
pub const MIN_READ_BYTES: usize = 2 * RECORD_BYTES;
/// The most that is encrypted ahead of the socket.
const ENCRYPT_AHEAD_BYTES: usize = 128 << 10;

/// A rustls connection, with the rules in the module's header.
pub struct Session {
    tls: Connection,
    /// How many of the caller's bytes are encrypted, and not yet reported as written.
    encrypted_bytes: usize,
    records_written: u64,
    has_reported_facts: bool,
    is_input_over: bool,
    /// What ended the input, to be reported after the plaintext that came before it.
    failure: Option<rustls::Error>,
}

impl Session {
    /// Takes a connection at any point of its handshake.
    pub fn new(mut tls: Connection) -> Session {
        tls.set_buffer_limit(Some(ENCRYPT_AHEAD_BYTES));
        Session {
            tls,
            encrypted_bytes: 0,
            records_written: 0,
            has_reported_facts: false,
            is_input_over: false,
            failure: None,
        }
    }

    /// Reads the socket once. Returns how much plaintext there is, zero at the end, and whether the
    /// socket is drained. Fails with `Interrupted` if what came held none, and with `InvalidData` if the
    /// peer breaks the protocol, refuses this end or is refused.
    pub fn read(&mut self, socket: &mut (impl Read + Write), buffer: &mut [u8]) -> io::Result<(usize, bool)> {
        // The error is ignored, so that the peer's last data is still read. The read then finds the socket dead.
        drop(self.flush(socket));
        if self.is_input_over {
            let failure = self.failure.take().map(|cause| io::Error::new(ErrorKind::InvalidData, cause));
            return failure.map_or(Ok((0, true)), Err);
        }
        // rustls would read only 4 KiB a call. So records are read into the back of `buffer`, and decrypted into
        // its front. Plaintext is shorter than its records, and gains at most the one that was incomplete.
        let end = RECORD_BYTES + socket.read(&mut buffer[RECORD_BYTES..])?;
        if end == RECORD_BYTES {
            // Many clients hang up with no `close_notify`. That is no error: AMQP's own close detects truncation.
            return Ok((0, true));
        }
        let (mut decrypted, mut at) = (0, RECORD_BYTES);
        while at < end && !self.is_input_over {
            at += self.tls.read_tls(&mut &buffer[at..end])?;
            match self.tls.process_new_packets() {
                Ok(state) => self.is_input_over = state.peer_has_closed(),
                Err(cause) => (self.is_input_over, self.failure) = (true, Some(cause)),
            }
            decrypted += self.tls.reader().read(&mut buffer[decrypted..at]).unwrap_or(0);
        }
        drop(self.flush(socket));
        match decrypted {
            0 => Err(ErrorKind::Interrupted.into()),
            _ => Ok((decrypted, end < buffer.len() && !self.is_input_over)),
        }
    }

    /// Writes some of `bytes`, once the handshake is done. See rule 2.
    pub fn write(&mut self, socket: &mut impl Write, bytes: &[u8]) -> io::Result<usize> {
        if self.encrypted_bytes == 0 {
            self.flush(socket)?;
            self.encrypted_bytes = self.tls.writer().write(bytes)?;
            self.records_written += self.encrypted_bytes.div_ceil(FRAGMENT_BYTES) as u64;
        }
        self.flush(socket)?;
        match mem::take(&mut self.encrypted_bytes) {
            0 => Err(ErrorKind::WriteZero.into()),
            length => Ok(length),
        }
    }

    /// Whether rustls will soon refuse to write. TLS 1.2 cannot renew its key, and with AES-GCM one key is good
    /// for 2²⁴ records. The last 128th of those leaves room to finish the largest message and to close.
    pub fn is_key_nearly_exhausted(&self) -> bool {
        let Some(SupportedCipherSuite::Tls12(suite)) = self.tls.negotiated_cipher_suite() else {
            return false;
        };
        let limit = suite.common.confidentiality_limit;
        self.records_written >= limit - limit / 128
    }

    /// Sends `close_notify`, if the socket has room for it.
    pub fn finish(&mut self, socket: &mut impl Write) {
        self.tls.send_close_notify();
        drop(self.flush(socket));
    }

    /// Whether records wait for room in the socket.
    pub fn has_unsent(&self) -> bool {
        self.tls.wants_write()
    }

    /// The protocol, cipher and client name. `Some` only at the first call after the handshake.
    pub fn take_facts(&mut self) -> Option<TlsFacts> {
        if self.tls.is_handshaking() || mem::replace(&mut self.has_reported_facts, true) {
            return None;
        }
        Some(facts_of(&self.tls))
    }

    fn flush(&mut self, socket: &mut impl Write) -> io::Result<()> {
        while self.tls.wants_write() {
            match self.tls.write_tls(socket) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Err(cause) if cause.kind() != ErrorKind::Interrupted => return Err(cause),
                _ => {}
            }
        }
        Ok(())
    }
}

/// What a handshake that has ended has agreed on.
pub fn facts_of(tls: &CommonState) -> TlsFacts {
    let is_tls12 = tls.protocol_version() == Some(ProtocolVersion::TLSv1_2);
    let cipher = tls.negotiated_cipher_suite().and_then(|it| it.suite().as_str());
    TlsFacts {
        protocol: if is_tls12 { "tlsv1.2" } else { "tlsv1.3" }.into(),
        cipher: cipher.unwrap_or_default().into(),
        certificate_name: tls.peer_certificates().and_then(|chain| certificate::login_name(chain.first()?)),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::sync::Arc;

    use rustls::{ClientConfig, ClientConnection};

    use super::super::{Tls, pem, provider};
    use super::*;

    /// One end's view of a network that holds `room` bytes each way.
    struct Wire<'a> {
        incoming: &'a mut VecDeque<u8>,
        outgoing: &'a mut VecDeque<u8>,
        room: usize,
    }

    impl Read for Wire<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.incoming.make_contiguous();
            if self.incoming.is_empty() {
                Err(ErrorKind::WouldBlock.into())
            } else {
                self.incoming.read(buffer)
            }
        }
    }

    impl Write for Wire<'_> {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            match self.room - self.outgoing.len() {
                0 => Err(ErrorKind::WouldBlock.into()),
                room => self.outgoing.write(&bytes[..room.min(bytes.len())]),
            }
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    fn pair() -> (Session, Session) {
        let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, made.cert.pem() + &made.signing_key.serialize_pem()).unwrap();
        let config = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let config = config.unwrap().with_root_certificates(pem::authorities(file.path()).unwrap());
        let client =
            ClientConnection::new(Arc::new(config.with_no_client_auth()), "localhost".try_into().unwrap());
        (
            Tls::builder(file.path(), file.path()).load().unwrap().accept().unwrap(),
            Session::new(client.unwrap().into()),
        )
    }

    #[test]
    fn every_byte_that_counts_as_written_is_read_however_narrow_the_socket() {
        let sent: Vec<u8> = (0..600_000_u32).map(|at| (at % 251) as u8).collect();
        for room in [100, 4096, RECORD_BYTES - 1, 50_000, 1 << 20] {
            let ((mut server, mut client), mut buffer) = (pair(), vec![0; MIN_READ_BYTES]);
            let (mut up, mut down, mut written, mut received) =
                (VecDeque::new(), VecDeque::new(), 0, Vec::new());
            for _ in 0..100_000 {
                let wire = &mut Wire { incoming: &mut up, outgoing: &mut down, room };
                assert!(server.read(wire, &mut buffer).is_err());
                while !server.tls.is_handshaking()
                    && written < sent.len()
                    && let Ok(length) = server.write(wire, &sent[written..])
                {
                    written += length;
                }
                let wire = &mut Wire { incoming: &mut down, outgoing: &mut up, room };
                loop {
                    match client.read(wire, &mut buffer) {
                        Ok((length, _)) => received.extend_from_slice(&buffer[..length]),
                        Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                        Err(cause) => break assert_eq!(cause.kind(), ErrorKind::WouldBlock),
                    }
                }
                assert!((written..=written + ENCRYPT_AHEAD_BYTES).contains(&received.len()), "room {room}");
                if written == sent.len() {
                    break;
                }
            }
            assert!(received == sent, "room {room}");
        }
    }
}
