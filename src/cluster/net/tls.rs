//! TLS 1.3 between nodes. Every node derives the same Ed25519 key from the secret, shows it as a raw public key
//! (RFC 7250), and accepts no other. So there are no certificates to manage.

use std::io;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use crate::cluster::machine::Stream;
use crate::error::{Error, ErrorKind};
use crate::server::tls::provider;

/// Anybody who reaches the peers' port sees the public key, and can try guesses against it at leisure.
pub const MIN_SECRET_BYTES: usize = 16;
/// Every node must derive the same key, so this and Argon2id's costs are part of the protocol.
const SALT: &[u8] = b"leveret cluster key 1";
const ARGON2_KIB: u32 = 19 << 10;
const ARGON2_PASSES: u32 = 2;
/// What comes before the 32 bytes of an Ed25519 key in PKCS #8 (RFC 8410).
const PKCS8_PREFIX: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

/// Both ends of TLS, for one secret.
pub(super) struct Keys {
    connector: TlsConnector,
    acceptor: TlsAcceptor,
}

/// Accepts the one public key.
#[derive(Debug)]
struct OwnKey {
    public: SubjectPublicKeyInfoDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Keys {
    pub(super) fn derive(secret: &str) -> Result<Keys, Error> {
        let failed = |cause: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Internal, format!("cannot derive a key from the cluster's secret: {cause}"))
        };
        let mut seed = [0; 32];
        argon2::Params::new(ARGON2_KIB, ARGON2_PASSES, 1, None)
            .map(|costs| argon2::Argon2::new(argon2::Algorithm::Argon2id, argon2::Version::V0x13, costs))
            .and_then(|argon2| argon2.hash_password_into(secret.as_bytes(), SALT, &mut seed))
            .map_err(|cause| failed(&cause))?;
        Keys::of_seed(seed).map_err(|cause| failed(&cause))
    }

    fn of_seed(seed: [u8; 32]) -> Result<Keys, rustls::Error> {
        let private = PrivatePkcs8KeyDer::from([&PKCS8_PREFIX[..], &seed].concat());
        let key = provider().key_provider.load_private_key(private.into())?;
        let public = key
            .public_key()
            .ok_or(rustls::Error::InconsistentKeys(rustls::InconsistentKeys::Unknown))?
            .into_owned();
        let shown = Arc::new(CertifiedKey::new(vec![public.to_vec().into()], key));
        let verifier = Arc::new(OwnKey { public, algorithms: provider().signature_verification_algorithms });
        let mut client = (ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?)
        .dangerous()
        .with_custom_certificate_verifier(verifier.clone())
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(Arc::clone(&shown))));
        (client.resumption, client.enable_sni) = (Resumption::disabled(), false);
        let mut server = (ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?)
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(shown)));
        server.send_tls13_tickets = 0;
        Ok(Keys { connector: Arc::new(client).into(), acceptor: Arc::new(server).into() })
    }

    pub(super) async fn connect<S: Stream>(&self, socket: S) -> io::Result<client::TlsStream<S>> {
        let name = ServerName::IpAddress(std::net::Ipv4Addr::UNSPECIFIED.into());
        self.connector.connect(name, socket).await.map_err(explained)
    }

    pub(super) async fn accept<S: Stream>(&self, socket: S) -> io::Result<server::TlsStream<S>> {
        self.acceptor.accept(socket).await.map_err(explained)
    }
}

/// Says in plain words that either end has refused the other's key.
fn explained(cause: io::Error) -> io::Error {
    match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(
            rustls::Error::InvalidCertificate(_)
            | rustls::Error::AlertReceived(rustls::AlertDescription::AccessDenied),
        ) => io::Error::new(io::ErrorKind::InvalidData, "it has another cluster secret than this node"),
        _ => cause,
    }
}

impl OwnKey {
    fn check(&self, shown: &CertificateDer<'_>) -> Result<(), rustls::Error> {
        let is_own = shown[..] == self.public[..];
        is_own.then_some(()).ok_or_else(|| CertificateError::ApplicationVerificationFailure.into())
    }
}

/// The methods that the two verifiers' traits have in common.
macro_rules! signature_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            verify_tls13_signature_with_raw_key(message, &self.public, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for OwnKey {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.check(shown).map(|()| ServerCertVerified::assertion())
    }

    signature_methods!();
}

impl ClientCertVerifier for OwnKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        shown: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.check(shown).map(|()| ClientCertVerified::assertion())
    }

    signature_methods!();
}
