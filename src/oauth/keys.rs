//! The keys that sign tokens, out of JSON or PEM.

use std::path::Path;

use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Header};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, SubjectPublicKeyInfoDer};
use serde::Deserialize;
use serde_json::Value as Json;
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc5912::{ID_EC_PUBLIC_KEY, RSA_ENCRYPTION};
use x509_cert::der::oid::db::rfc8410::ID_ED_25519;
use x509_cert::spki::SubjectPublicKeyInfoOwned;

use crate::error::Error;
use crate::text_file;

/// For a file of keys, and for an issuer's answer.
pub(super) const MAX_TEXT_BYTES: u64 = 1 << 20;

/// One key to check signatures with.
pub struct Key {
    id: Option<String>,
    /// The only one that it may be used with.
    algorithm: Option<Algorithm>,
    pub(super) material: DecodingKey,
}

impl Key {
    /// The keys in a file: a JWK, a set of them, or public keys and certificates in PEM form. There is at least one.
    pub fn read_all(path: &Path) -> Result<Vec<Key>, Error> {
        let text = text_file::read(path, MAX_TEXT_BYTES)?;
        let keys =
            serde_json::from_str(&text).map_or_else(|_| Key::of_pem(&text), |json| Key::of_json(&json));
        if keys.is_empty() {
            let forms = "a JWK, a set of them, or a PUBLIC KEY or CERTIFICATE in PEM form";
            return Err(Error::invalid(format!("{} must hold a signing key: {forms}", path.display())));
        }
        Ok(keys)
    }

    /// The signing keys of a JWK or a set. Issuers list keys of other sorts too, which are passed over.
    pub(super) fn of_json(json: &Json) -> Vec<Key> {
        let read = |jwk: &Json| {
            let is_for_signing = jwk.get("use").is_none_or(|purpose| purpose == "sig");
            let algorithm = jwk.get("alg").map(Algorithm::deserialize).transpose().ok()?;
            let material = DecodingKey::from_jwk(&Jwk::deserialize(jwk).ok()?).ok()?;
            is_for_signing.then(|| Key { id: jwk["kid"].as_str().map(String::from), algorithm, material })
        };
        json["keys"]
            .as_array()
            .map_or(std::slice::from_ref(json), Vec::as_slice)
            .iter()
            .filter_map(read)
            .collect()
    }

    fn of_pem(text: &str) -> Vec<Key> {
        let bare = SubjectPublicKeyInfoDer::pem_slice_iter(text.as_bytes())
            .filter_map(|der| SubjectPublicKeyInfoOwned::from_der(&der.ok()?).ok());
        let certified = CertificateDer::pem_slice_iter(text.as_bytes()).filter_map(|der| {
            Some(Certificate::from_der(&der.ok()?).ok()?.tbs_certificate().subject_public_key_info().clone())
        });
        let read = |info: SubjectPublicKeyInfoOwned| {
            let from_bytes = match info.algorithm.oid {
                RSA_ENCRYPTION => DecodingKey::from_rsa_der,
                ID_EC_PUBLIC_KEY => DecodingKey::from_ec_der,
                ID_ED_25519 => DecodingKey::from_ed_der,
                _ => return None,
            };
            Some(Key { id: None, algorithm: None, material: from_bytes(info.subject_public_key.as_bytes()?) })
        };
        bare.chain(certified).filter_map(read).collect()
    }

    /// Whether whoever has it can sign tokens too.
    pub(super) fn is_secret(&self) -> bool {
        self.material.family() == AlgorithmFamily::Hmac
    }

    /// Whether a token with `header` may have been signed with it.
    pub(super) fn suits(&self, header: &Header) -> bool {
        self.material.family() == header.alg.family()
            && self.algorithm.is_none_or(|own| own == header.alg)
            && self.id.as_ref().zip(header.kid.as_ref()).is_none_or(|(own, named)| own == named)
    }
}
