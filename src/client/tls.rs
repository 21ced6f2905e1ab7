//! The client's side of TLS: trusted authorities, the client's certificate, and the handshake.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use rustix::event::PollFlags;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, RootCertStore, SignatureScheme,
};

use super::transport::{Cancellation, Transport, wait_for};
use super::url::Url;
use super::url_options::TlsOptions;
use crate::error::{Error, ErrorKind};
use crate::server::tls::{MIN_READ_BYTES, Session, explained, pem, provider};

/// A TLS connection whose handshake is done.
pub(crate) struct Encrypted {
    pub(crate) socket: TcpStream,
    pub(crate) session: Session,
}

impl TlsOptions {
    /// The authorities to trust.
    pub(crate) fn trusted(&self) -> Result<Vec<CertificateDer<'static>>, Error> {
        let system = || Ok(rustls_native_certs::load_native_certs().certs);
        self.authorities.as_deref().map_or_else(system, pem::certificates)
    }

    /// Performs the handshake with the broker of `url`, on a socket that never blocks.
    pub(crate) fn secure(
        &self,
        mut socket: TcpStream,
        url: &Url,
        cancellation: Option<&Cancellation>,
    ) -> Result<Encrypted, Error> {
        let name = ServerName::try_from(self.server_name.as_deref().unwrap_or(&url.host))
            .map_err(|_| Error::invalid(format!("{url} is not a name that a certificate can have")))?
            .to_owned();
        let config = self.config.get_or_init(|| self.configure()).clone()?;
        let failed = |cause: io::Error| {
            let advice = certificate_advice(&cause).unwrap_or("check that this is a port for TLS");
            Error::new(ErrorKind::Io, format!("TLS with {url} failed: {}; {advice}", explained(&cause)))
        };
        let mut tls = ClientConnection::new(config, name).map_err(|cause| failed(io::Error::other(cause)))?;
        let deadline = url.options.connect_timeout.map(|timeout| Instant::now() + timeout);
        while tls.is_handshaking() {
            let wanted = if tls.wants_write() { PollFlags::OUT } else { PollFlags::IN };
            if !wait_for(Some((socket.as_fd(), wanted)), deadline, cancellation)? {
                return Err(failed(io::ErrorKind::TimedOut.into()));
            }
            match tls.complete_io(&mut socket) {
                Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => return Err(failed(cause)),
                _ => {}
            }
        }
        Ok(Encrypted { socket, session: Session::new(tls.into()) })
    }

    fn configure(&self) -> Result<Arc<ClientConfig>, Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.trusted()?);
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(|cause| Error::new(ErrorKind::Internal, cause.to_string()))?
            .with_root_certificates(roots);
        let mut config = match &self.certificate {
            None => builder.with_no_client_auth(),
            Some(certificate) => {
                let key = self.key.as_ref().unwrap_or(certificate);
                builder
                    .with_client_auth_cert(pem::certificates(certificate)?, pem::private_key(key)?)
                    .map_err(|cause| pem::unusable_pair(certificate, key, &cause))?
            }
        };
        config.enable_sni = !self.omits_sni;
        if self.skips_verification {
            let verifier = AnyCertificate(provider().signature_verification_algorithms);
            config.dangerous().set_certificate_verifier(Arc::new(verifier));
        }
        Ok(Arc::new(config))
    }
}

impl Transport for Encrypted {
    fn min_read_bytes(&self) -> usize {
        2 * MIN_READ_BYTES
    }
}

impl Read for Encrypted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.session.read(&mut self.socket, buffer).map(|(count, _)| count)
    }
}

impl Write for Encrypted {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.session.write(&mut self.socket, bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsFd for Encrypted {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// What to do, if `cause` is that the broker's certificate was not accepted.
pub(crate) fn certificate_advice(cause: &io::Error) -> Option<&'static str> {
    match cause.get_ref()?.downcast_ref()? {
        rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer) => {
            Some("add ?cacertfile=FILE to the URL, with the CA that signed its certificate")
        }
        rustls::Error::InvalidCertificate(_) => Some("check its certificate, and the URL's host"),
        _ => None,
    }
}

/// The verifier for `verify=verify_none`. It checks only that the broker holds its certificate's key.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _certificate: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp_response: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
