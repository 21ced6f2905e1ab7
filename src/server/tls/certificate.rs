//! What the server reads from X.509 certificates: a client's login name, and the dates of its own.

use std::time::{Duration, SystemTime};

use rustls::pki_types::CertificateDer;
use x509_cert::Certificate;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::{DateTime, Decode};
use x509_cert::ext::pkix::name::DirectoryString;

/// How far an issuer's clock may be ahead of ours, for a certificate that is reloaded as soon as it is issued.
const CLOCK_SKEW: Duration = Duration::from_secs(5 * 60);

/// The user whom a client's certificate names: all of its subject's common names, in the certificate's order
/// and joined with commas, as on RabbitMQ. `None` if it has none, or if any of them cannot be read.
pub(super) fn login_name(der: &[u8]) -> Option<String> {
    let certificate = Certificate::from_der(der).ok()?;
    let names: Vec<String> = certificate
        .tbs_certificate()
        .subject()
        .iter()
        .filter(|attribute| attribute.oid == COMMON_NAME)
        .map(|attribute| DirectoryString::try_from(&attribute.value).ok().map(String::from))
        .collect::<Option<_>>()?;
    (!names.is_empty()).then(|| names.join(","))
}

/// The period in which clients accept a server's chain.
pub(super) struct Validity {
    not_before: DateTime,
    not_after: DateTime,
}

impl Validity {
    /// The period that the server's certificate, which is first in `chain`, shares with its issuer's.
    ///
    /// Certificates further up do not count: a chain may end in an expired cross-signature that clients ignore.
    pub(super) fn of(chain: &[CertificateDer<'_>]) -> Validity {
        let mut parsed = chain.iter().map(|der| Certificate::from_der(der).ok());
        let Some(own) = parsed.next().flatten() else {
            // Whether a certificate is well formed is for rustls to say, and it is more lenient.
            let epoch = DateTime::from_unix_duration(Duration::ZERO).expect("1970 is in range");
            return Validity { not_before: epoch, not_after: DateTime::INFINITY };
        };
        let issuer = parsed
            .flatten()
            .filter(|other| other.tbs_certificate().subject() == own.tbs_certificate().issuer())
            .map(|other| Validity::of_one(&other))
            .max_by_key(|validity| validity.not_after);
        issuer.into_iter().fold(Validity::of_one(&own), |own, issuer| Validity {
            not_before: own.not_before.max(issuer.not_before),
            not_after: own.not_after.min(issuer.not_after),
        })
    }

    fn of_one(certificate: &Certificate) -> Validity {
        let dates = certificate.tbs_certificate().validity();
        Validity { not_before: dates.not_before.to_date_time(), not_after: dates.not_after.to_date_time() }
    }

    pub(super) fn not_after(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + self.not_after.unix_duration()
    }

    /// The error finishes a sentence that starts with the file's name.
    pub(super) fn check(&self, now: SystemTime) -> Result<(), String> {
        if now > self.not_after() {
            Err(format!("has a certificate that expired at {}", self.not_after))
        } else if now + CLOCK_SKEW < SystemTime::UNIX_EPOCH + self.not_before.unix_duration() {
            Err(format!("has a certificate that is not valid until {}", self.not_before))
        } else {
            Ok(())
        }
    }
}
