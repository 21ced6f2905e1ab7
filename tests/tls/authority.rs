//! A certificate authority in a temporary folder.

use std::path::PathBuf;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
    /// Its own certificate.
    pub pem: PathBuf,
}

impl Authority {
    pub fn new() -> Authority {
        let folder = tempfile::tempdir().unwrap();
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, folder.path().display().to_string());
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let pem = folder.path().join("ca.pem");
        std::fs::write(&pem, issuer.pem()).unwrap();
        Authority { issuer, folder, pem }
    }

    /// A file with a certificate for `name` at 127.0.0.1, and its key. That of `expired` has expired.
    pub fn issue(&self, name: &str) -> PathBuf {
        self.issue_with(name, |params| {
            if name == "expired" {
                params.not_after = rcgen::date_time_ymd(2001, 1, 1);
            }
        })
    }

    /// The same, with whatever `edit` changes.
    pub fn issue_with(&self, name: &str, edit: impl FnOnce(&mut CertificateParams)) -> PathBuf {
        let (mut params, key) =
            (CertificateParams::new(["127.0.0.1".into()]).unwrap(), KeyPair::generate().unwrap());
        params.distinguished_name.push(DnType::CommonName, name);
        edit(&mut params);
        let path = self.folder.path().join(format!("{name}.pem"));
        std::fs::write(&path, params.signed_by(&key, &self.issuer).unwrap().pem() + &key.serialize_pem())
            .unwrap();
        path
    }
}
