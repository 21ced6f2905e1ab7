//! Certificates and keys out of PEM files. An error names the file, and quotes nothing from it.

use std::path::Path;

use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::error::Error;
use crate::text_file;

const MAX_FILE_BYTES: u64 = 4 << 20;

/// All of the file's certificates, in order. There is at least one.
pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let text = text_file::read(path, MAX_FILE_BYTES)?;
    let found: Option<Vec<CertificateDer<'static>>> =
        CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<_, _>>().ok();
    found.filter(|found| !found.is_empty()).ok_or_else(|| {
        Error::invalid(format!("{} must hold certificates in PEM form (BEGIN CERTIFICATE)", path.display()))
    })
}

/// The file's first private key.
pub fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, Error> {
    PrivateKeyDer::from_pem_slice(text_file::read(path, MAX_FILE_BYTES)?.as_bytes()).map_err(|_| {
        Error::invalid(format!("{} must hold a private key in PEM form, not encrypted", path.display()))
    })
}

/// The file's certificates, as authorities to trust.
pub fn authorities(path: &Path) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    certificates(path)?
        .into_iter()
        .try_for_each(|certificate| roots.add(certificate))
        .map_err(|cause| Error::invalid(format!("cannot use {}: {cause}", path.display())))?;
    Ok(roots)
}

/// The error for a certificate and a key that cannot be used together.
pub fn unusable_pair(certificate: &Path, key: &Path, cause: &rustls::Error) -> Error {
    let (certificate, key) = (certificate.display(), key.display());
    Error::invalid(match cause {
        rustls::Error::InconsistentKeys(_) => {
            format!("{key} is not the key of the first certificate in {certificate}")
        }
        _ => format!("cannot use {certificate} with the key in {key}: {}", super::explained(cause)),
    })
}
