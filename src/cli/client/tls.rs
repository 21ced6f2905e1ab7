//! The client's side of TLS: trusted authorities, the client's certificate, and the handshake.

use std::io;
use std::net::TcpStream;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, RootCertStore, SignatureScheme,
};

use crate::error::{Error, ErrorKind};
use crate::server::tls::{Session, explained, pem, provider};

/// The TLS options of a URL.
#[derive(Clone, Default)]
pub(crate) struct TlsOptions {
    /// A PEM file of authorities to trust, in place of the system's.
    pub(super) authorities: Option<PathBuf>,
    pub(super) certificate: Option<PathBuf>,
    /// The private key's file. By default the key is in `certificate`.
    pub(super) key: Option<PathBuf>,
    /// The name that the broker's certificate must have, if not the URL's host.
    pub(super) server_name: Option<String>,
    pub(super) is_login_external: bool,
    /// Whether to keep the broker's name out of the handshake. Its certificate must still have the name.
    pub(super) omits_sni: bool,
    /// Whether to take any certificate at all.
    pub(super) skips_verification: bool,
    /// Cached, so that the files are read once however many connections there are.
    config: OnceLock<Result<Arc<ClientConfig>, Error>>,
}

impl TlsOptions {
    /// The authorities to trust.
    pub(crate) fn trusted(&self) -> Result<Vec<CertificateDer<'static>>, Error> {
        let system = || Ok(rustls_native_certs::load_native_certs().certs);
        self.authorities.as_deref().map_or_else(system, pem::certificates)
    }

    /// Performs the handshake on a blocking socket. `peer` names the broker in error messages.
    pub(super) fn connect(
        &self,
        socket: &mut TcpStream,
        host: &str,
        peer: &str,
        timeout: Option<Duration>,
    ) -> Result<Session, Error> {
        let name = ServerName::try_from(self.server_name.as_deref().unwrap_or(host))
            .map_err(|_| Error::invalid(format!("{peer} is not a name that a certificate can have")))?
            .to_owned();
        let config = self.config.get_or_init(|| self.configure()).clone()?;
        let shake = || {
            let mut tls = ClientConnection::new(config, name).map_err(io::Error::other)?;
            socket.set_read_timeout(timeout)?;
            socket.set_write_timeout(timeout)?;
            while tls.is_handshaking() {
                tls.complete_io(socket)?;
            }
            Ok(Session::new(tls.into()))
        };
        shake().map_err(|cause: io::Error| {
            let advice = certificate_advice(&cause).unwrap_or("check that this is a port for TLS");
            Error::new(ErrorKind::Io, format!("TLS with {peer} failed: {}; {advice}", explained(&cause)))
        })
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

/// What to do, if `cause` is that the broker's certificate was not accepted.
pub(super) fn certificate_advice(cause: &io::Error) -> Option<&'static str> {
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
