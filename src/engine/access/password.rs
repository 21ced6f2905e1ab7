//! Password hashes: Argon2id for new passwords, and RabbitMQ's salted digests for imported ones.
//!
//! A slow hash is left to the [`LoginThread`]. A password that has passed once is remembered as a fast salted
//! digest, in memory only, so that a pool of connections pays for one.

use std::fmt;
use std::sync::{Arc, OnceLock};

use argon2::{Argon2, Params, Version};
use sha2::{Digest, Sha256, Sha512};
use subtle::ConstantTimeEq;

use super::login_thread::LoginThread;
use crate::error::{Error, ErrorKind};

/// Stored hashes do not record these two costs, so changing either needs a new [`Algorithm`].
const ARGON2_MEMORY_KIB: u32 = 19 * 1024;
const ARGON2_PASSES: u32 = 2;
const MAX_PASSWORD_BYTES: usize = 4096;
const MAX_HASH_BYTES: usize = 1024;

/// How a password was hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// Argon2id with 19 MiB and two passes: 16 bytes of salt, then 32 of hash.
    Argon2id,
    /// RabbitMQ's default: 4 bytes of salt, then the digest of salt and password.
    Sha256,
    /// The same with SHA-512.
    Sha512,
    /// The same with MD5.
    Md5,
}

/// A hashed password.
#[derive(Clone)]
pub struct Password(Arc<Hashed>);

struct Hashed {
    algorithm: Algorithm,
    /// The salt, then the digest.
    hash: Vec<u8>,
    /// A fast digest of the password once it has matched, so that later logins skip Argon2.
    cached_digest: OnceLock<Vec<u8>>,
}

impl Algorithm {
    const ALL: [Algorithm; 4] = [Algorithm::Argon2id, Algorithm::Sha256, Algorithm::Sha512, Algorithm::Md5];

    /// Its name in definitions and in the store.
    pub fn as_str(self) -> &'static str {
        match self {
            Algorithm::Argon2id => "leveret_password_hashing_argon2id",
            Algorithm::Sha256 => "rabbit_password_hashing_sha256",
            Algorithm::Sha512 => "rabbit_password_hashing_sha512",
            Algorithm::Md5 => "rabbit_password_hashing_md5",
        }
    }

    /// The reverse of [`as_str`](Algorithm::as_str).
    pub fn parse(name: &str) -> Result<Algorithm, Error> {
        let found = Algorithm::ALL.into_iter().find(|algorithm| algorithm.as_str() == name);
        found.ok_or_else(|| Error::invalid(format!("unknown hashing algorithm '{name}'")))
    }

    /// Which of RabbitMQ's algorithms makes a hash of `length` bytes. Its older exports do not name one.
    pub fn of_length(length: usize) -> Algorithm {
        let fits = |algorithm: &Algorithm| algorithm.sizes().0 + algorithm.sizes().1 == length;
        [Algorithm::Sha512, Algorithm::Md5].into_iter().find(fits).unwrap_or(Algorithm::Sha256)
    }

    /// The lengths of the salt and of the digest.
    fn sizes(self) -> (usize, usize) {
        [(16, 32), (4, 32), (4, 64), (4, 16)][self as usize]
    }

    fn digest(self, salt: &[u8], password: &[u8]) -> Vec<u8> {
        let salted = || [salt, password].concat();
        match self {
            Algorithm::Sha256 => Sha256::digest(salted()).to_vec(),
            Algorithm::Sha512 => Sha512::digest(salted()).to_vec(),
            Algorithm::Md5 => md5::Md5::digest(salted()).to_vec(),
            Algorithm::Argon2id => {
                let mut digest = vec![0; self.sizes().1];
                Params::new(ARGON2_MEMORY_KIB, ARGON2_PASSES, 1, None)
                    .map(|costs| Argon2::new(argon2::Algorithm::Argon2id, Version::V0x13, costs))
                    .and_then(|argon2| argon2.hash_password_into(password, salt, &mut digest))
                    // On failure, an empty digest: it matches no stored one.
                    .map_or_else(|_| Vec::new(), |()| digest)
            }
        }
    }
}

impl Password {
    /// Takes a hash as it was stored or exported. As on RabbitMQ, it need not be
    /// [usable](Password::is_usable), so that one such user does not stop an import.
    pub fn from_hash(algorithm: Algorithm, hash: &[u8]) -> Result<Password, Error> {
        if hash.len() > MAX_HASH_BYTES {
            return Err(Error::invalid(format!("a password hash has at most {MAX_HASH_BYTES} bytes")));
        }
        Ok(Password(Arc::new(Hashed { algorithm, hash: hash.into(), cached_digest: OnceLock::new() })))
    }

    /// Hashes a new password with Argon2, on the calling thread.
    pub(super) fn argon2(password: &str) -> Result<Password, Error> {
        if !(1..=MAX_PASSWORD_BYTES).contains(&password.len()) {
            return Err(Error::invalid(format!("a password must have 1 to {MAX_PASSWORD_BYTES} bytes")));
        }
        let mut salt = [0; 16];
        getrandom::fill(&mut salt)
            .map_err(|cause| Error::new(ErrorKind::Io, format!("cannot get a random salt: {cause}")))?;
        let digest = Algorithm::Argon2id.digest(&salt, password.as_bytes());
        Password::from_hash(Algorithm::Argon2id, &[&salt, &digest[..]].concat())
    }

    /// Hashes a password that is no secret with SHA-256, which spares the start and the first login an Argon2
    /// run.
    pub(super) fn well_known(password: &str) -> Password {
        let salt = fastrand::u32(..).to_be_bytes();
        let hash = [&salt, &Algorithm::Sha256.digest(&salt, password.as_bytes())[..]].concat();
        Password(Arc::new(Hashed { algorithm: Algorithm::Sha256, hash, cached_digest: OnceLock::new() }))
    }

    /// How it was hashed.
    pub fn algorithm(&self) -> Algorithm {
        self.0.algorithm
    }

    /// The salt, then the digest.
    pub fn hash(&self) -> &[u8] {
        &self.0.hash
    }

    /// Whether any password can log in with this hash. None can if its length is wrong for its algorithm, or
    /// if it is RabbitMQ's hash of the empty password, which stands for "no password" there.
    pub fn is_usable(&self) -> bool {
        self.salt_and_digest().is_some_and(|(salt, digest)| {
            self.algorithm() == Algorithm::Argon2id || self.algorithm().digest(salt, b"") != digest
        })
    }

    /// `None` if the hash has the wrong length for its algorithm.
    fn salt_and_digest(&self) -> Option<(&[u8], &[u8])> {
        let (salt_bytes, digest_bytes) = self.algorithm().sizes();
        self.hash().split_at_checked(salt_bytes).filter(|(_, digest)| digest.len() == digest_bytes)
    }

    fn quick_digest(&self, attempt: &[u8]) -> Vec<u8> {
        Algorithm::Sha256.digest(self.hash(), attempt)
    }

    fn is_cached(&self, attempt: &[u8]) -> bool {
        self.0
            .cached_digest
            .get()
            .is_some_and(|cached_digest| cached_digest.ct_eq(&self.quick_digest(attempt)).into())
    }

    /// Checks `attempt` on this thread.
    pub(super) fn matches(&self, attempt: &[u8]) -> bool {
        let Some((salt, digest)) = self.salt_and_digest() else { return false };
        let matches: bool =
            self.is_cached(attempt) || self.algorithm().digest(salt, attempt).ct_eq(digest).into();
        if matches {
            self.0.cached_digest.get_or_init(|| self.quick_digest(attempt));
        }
        matches
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Password({:?})", self.algorithm())
    }
}

/// Whether `attempt` is the password. An empty one never is, whatever the hash says.
pub(super) async fn verify(
    thread: &LoginThread,
    password: Option<&Password>,
    attempt: &[u8],
) -> Result<bool, Error> {
    match password.filter(|_| (1..=MAX_PASSWORD_BYTES).contains(&attempt.len())).cloned() {
        Some(password) if password.algorithm() == Algorithm::Argon2id && !password.is_cached(attempt) => {
            let attempt = attempt.to_vec();
            thread.run(move || password.matches(&attempt)).await
        }
        password => Ok(password.is_some_and(|password| password.matches(attempt))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::Threads;
    use crate::sync::block_on;

    fn hash_of(algorithm: Algorithm, password: &[u8]) -> Vec<u8> {
        let salt = vec![7; algorithm.sizes().0];
        [&salt[..], &algorithm.digest(&salt, password)].concat()
    }

    fn logs_in(password: &Password, attempt: &[u8]) -> bool {
        block_on(verify(&LoginThread::new(Threads::default()), Some(password), attempt)).unwrap()
    }

    #[test]
    fn an_empty_password_is_refused_under_every_algorithm() -> Result<(), Error> {
        for algorithm in Algorithm::ALL {
            assert!(
                !logs_in(&Password::from_hash(algorithm, &hash_of(algorithm, b""))?, b""),
                "{algorithm:?}"
            );
            assert!(
                logs_in(&Password::from_hash(algorithm, &hash_of(algorithm, b" "))?, b" "),
                "{algorithm:?}"
            );
        }
        Ok(())
    }

    #[test]
    fn a_hash_of_the_wrong_length_is_kept_and_fits_no_password() -> Result<(), Error> {
        for algorithm in Algorithm::ALL {
            let whole = hash_of(algorithm, b"secret");
            let longer = [&whole[..], b"!"].concat();
            for hash in [&whole[..1], &whole[..algorithm.sizes().0], &whole[..whole.len() - 1], &longer] {
                let password = Password::from_hash(algorithm, hash)?;
                assert_eq!(password.hash(), hash);
                assert!(!password.is_usable() && !logs_in(&password, b"secret"), "{algorithm:?}");
            }
        }
        Ok(())
    }
}
