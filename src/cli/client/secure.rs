//! The client's side of TLS: whom it trusts, who it says it is, and the handshake.

use std::io;
use std::net::TcpStream;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{CertificateError, ClientConfig, ClientConnection, RootCertStore};

use crate::error::{Error, ErrorKind};
use crate::server::tls::{Session, explained, pem, provider};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// The TLS options of a URL.
#[derive(Clone, Default)]
pub(crate) struct Security {
    /// In place of the system's authorities.
    pub(super) authorities: Option<PathBuf>,
    pub(super) certificate: Option<PathBuf>,
    /// By default it is in the certificate's file.
    pub(super) key: Option<PathBuf>,
    /// The name that the broker's certificate must have, if not the URL's host.
    pub(super) server_name: Option<String>,
    pub(super) is_login_external: bool,
    /// The files are read once, however many connections there are.
    config: OnceLock<Result<Arc<ClientConfig>, Error>>,
}

impl Security {
    /// The authorities to trust.
    pub(crate) fn trusted(&self) -> Result<Vec<CertificateDer<'static>>, Error> {
        let system = || Ok(rustls_native_certs::load_native_certs().certs);
        self.authorities.as_deref().map_or_else(system, pem::certificates)
    }

    /// Shakes hands on a socket that blocks. `peer` is for errors.
    pub(super) fn connect(&self, socket: &mut TcpStream, host: &str, peer: &str) -> Result<Session, Error> {
        let name: ServerName<'static> = ServerName::try_from(self.server_name.as_deref().unwrap_or(host))
            .map_err(|_| Error::invalid(format!("{peer} is not a name that a certificate can have")))?
            .to_owned();
        let config: Arc<ClientConfig> = self.config.get_or_init(|| self.configure()).clone()?;
        let shake = || {
            let mut tls: ClientConnection = ClientConnection::new(config, name).map_err(io::Error::other)?;
            socket.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
            socket.set_write_timeout(Some(HANDSHAKE_TIMEOUT))?;
            while tls.is_handshaking() {
                tls.complete_io(socket)?;
            }
            Ok(Session::new(tls.into()))
        };
        shake().map_err(|cause: io::Error| {
            let advice: &str = match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
                    "add ?cacertfile=FILE to the URL, with the CA that signed its certificate"
                }
                Some(rustls::Error::InvalidCertificate(_)) => "check its certificate, and the URL's host",
                _ => "check that this is a port for TLS",
            };
            Error::new(ErrorKind::Io, format!("TLS with {peer} failed: {}; {advice}", explained(&cause)))
        })
    }

    fn configure(&self) -> Result<Arc<ClientConfig>, Error> {
        let mut roots: RootCertStore = RootCertStore::empty();
        roots.add_parsable_certificates(self.trusted()?);
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(|cause| Error::new(ErrorKind::Internal, cause.to_string()))?
            .with_root_certificates(roots);
        let Some(certificate) = &self.certificate else { return Ok(Arc::new(builder.with_no_client_auth())) };
        let key: &PathBuf = self.key.as_ref().unwrap_or(certificate);
        builder
            .with_client_auth_cert(pem::certificates(certificate)?, pem::private_key(key)?)
            .map(Arc::new)
            .map_err(|cause| pem::unusable_pair(certificate, key, &cause))
    }
}
