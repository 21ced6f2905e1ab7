//! A server's certificate and whom it trusts, from PEM files.

mod certificate;
pub mod pem;
mod session;
#[cfg(test)]
mod tests;

use std::fmt;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use rustls::crypto::{CryptoProvider, ring};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{ServerConfig, ServerConnection};

use certificate::Validity;
pub use session::{MIN_READ_BYTES, Session, facts_of};

use crate::error::Error;
use crate::sync::lock;

/// What a [`Server`](crate::Server) needs to speak TLS 1.2 and 1.3. Clones share it.
///
/// ```no_run
/// use leveret::{Engine, Server, Tls};
///
/// let tls = Tls::builder("server.pem", "server.key").client_ca("ca.pem").load()?;
/// let engine = Engine::in_memory();
/// let server = Server::builder(&engine).amqps("0.0.0.0:5671", &tls).bind("127.0.0.1:5672")?;
/// # Ok::<(), leveret::Error>(())
/// ```
#[derive(Clone)]
pub struct Tls {
    files: TlsBuilder,
    current: Arc<Mutex<Loaded>>,
}

/// What the files held when they were read.
struct Loaded {
    config: Arc<ServerConfig>,
    validity: Validity,
}

/// The files of a [`Tls`] that are yet to be read. [`Tls::builder`] makes one.
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until `load`"]
pub struct TlsBuilder {
    certificate: PathBuf,
    key: PathBuf,
    client_ca: Option<PathBuf>,
    is_client_certificate_required: bool,
}

impl Tls {
    /// Starts from two PEM files, which may be the same one: the server's certificate followed by any
    /// intermediate ones, and its private key, not encrypted.
    pub fn builder(certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> TlsBuilder {
        TlsBuilder {
            certificate: certificate.into(),
            key: key.into(),
            client_ca: None,
            is_client_certificate_required: false,
        }
    }

    /// Reads the files again, after a renewal. New connections use them, and open ones go on.
    ///
    /// # Errors
    ///
    /// As for [`TlsBuilder::load`], and [`InvalidInput`](crate::ErrorKind::InvalidInput) if the certificate
    /// has expired or is not valid yet. What was read before then stays in use.
    pub fn reload(&self) -> Result<(), Error> {
        let loaded = self.files.read()?;
        self.files.check_dates(&loaded)?;
        *lock(&self.current) = loaded;
        Ok(())
    }

    pub(crate) fn config(&self) -> Arc<ServerConfig> {
        Arc::clone(&lock(&self.current).config)
    }

    /// When the certificate in use expires, or its intermediate certificate if that is sooner.
    pub(crate) fn expires_at(&self) -> SystemTime {
        lock(&self.current).validity.not_after()
    }

    pub(crate) fn accept(&self) -> io::Result<Session> {
        Ok(Session::new(ServerConnection::new(self.config()).map_err(io::Error::other)?.into()))
    }
}

impl TlsBuilder {
    /// Asks clients for a certificate, and refuses any that the authorities in this PEM file have not
    /// signed. With one, an AMQP client can log in by the `EXTERNAL` mechanism, as the user whom the
    /// common name of its subject names. Several common names are joined with commas.
    pub fn client_ca(mut self, authorities: impl Into<PathBuf>) -> TlsBuilder {
        self.client_ca = Some(authorities.into());
        self
    }

    /// Says whether to refuse a client that shows no certificate. By default it may use a password.
    pub fn require_client_certificate(mut self, required: bool) -> TlsBuilder {
        self.is_client_certificate_required = required;
        self
    }

    /// Reads the files. A certificate that has expired is logged as an error and used, since there is no
    /// other, and clients that do not check it can still connect.
    ///
    /// # Errors
    ///
    /// [`Io`](crate::ErrorKind::Io) if one cannot be read, and
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it lacks what it should hold, if the key is
    /// not the certificate's, or if client certificates are required and no authority is named.
    pub fn load(self) -> Result<Tls, Error> {
        let loaded = self.read()?;
        if let Err(error) = self.check_dates(&loaded) {
            tracing::error!("clients will refuse this server: {error}");
        }
        Ok(Tls { current: Arc::new(Mutex::new(loaded)), files: self })
    }

    fn check_dates(&self, loaded: &Loaded) -> Result<(), Error> {
        let path = self.certificate.display();
        loaded
            .validity
            .check(SystemTime::now())
            .map_err(|problem| Error::invalid(format!("{path} {problem}")))
    }

    fn read(&self) -> Result<Loaded, Error> {
        let verifier = self.verifier()?;
        let (chain, key) = (pem::certificates(&self.certificate)?, pem::private_key(&self.key)?);
        let validity = Validity::of(&chain);
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_client_cert_verifier(verifier).with_single_cert(chain, key))
            .map_err(|cause| pem::unusable_pair(&self.certificate, &self.key, &cause))?;
        if self.client_ca.is_some() {
            // A resumed session carries the client's certificate over unchecked, even after it has expired.
            config.session_storage = Arc::new(NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
        }
        Ok(Loaded { config: Arc::new(config), validity })
    }

    fn verifier(&self) -> Result<Arc<dyn ClientCertVerifier>, Error> {
        let Some(path) = &self.client_ca else {
            return match self.is_client_certificate_required {
                true => Err(Error::invalid("to require client certificates, name the CA that signs them")),
                false => Ok(WebPkiClientVerifier::no_client_auth()),
            };
        };
        let strict =
            WebPkiClientVerifier::builder_with_provider(Arc::new(pem::authorities(path)?), provider());
        (if self.is_client_certificate_required { strict } else { strict.allow_unauthenticated() })
            .build()
            .map_err(|cause| Error::invalid(format!("cannot use {}: {cause}", path.display())))
    }
}

/// Why TLS failed, in plain words for the two mistakes that `openssl` invites and rustls does not explain.
pub fn explained(cause: &impl fmt::Display) -> String {
    match cause.to_string() {
        text if text.contains("UnsupportedCertVersion") => {
            "the certificate is of X.509 version 1; issue it again with an extension, such as a subjectAltName".into()
        }
        text if text.contains("CaUsedAsEndEntity") => {
            "the certificate is an authority's; issue one with basicConstraints=CA:FALSE".into()
        }
        text => text,
    }
}

/// The crypto provider. It is passed to every configuration, since the process-wide default is the application's.
#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds in a fraction of AWS-LC's time"
)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").field("files", &self.files).finish_non_exhaustive()
    }
}
