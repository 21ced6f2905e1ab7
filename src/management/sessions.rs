//! The console's logins, so that a browser never has to keep a password.
//!
//! A token travels in a header and never in a cookie, so a browser does not send it unasked. The engine
//! keeps the sessions, by the digests of their tokens.

use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use sha2::{Digest, Sha256};

use crate::engine::Core;
use crate::engine::access::{TokenDigest, User};
use crate::error::{Error, ErrorKind};

/// How long a login waits for its session to reach the disk.
const SYNC_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) fn digest(token: &str) -> TokenDigest {
    Sha256::digest(token).into()
}

/// Starts a session that may go unused for `idle_limit`, and returns its token.
pub(super) async fn open(core: &Core, user: &User, idle_limit: Duration) -> Result<String, Error> {
    let mut secret = [0; 32];
    getrandom::fill(&mut secret)
        .map_err(|cause| Error::new(ErrorKind::Io, format!("cannot get a random token: {cause}")))?;
    let token = BASE64_URL_SAFE_NO_PAD.encode(secret);
    core.access.open_session(user, digest(&token), idle_limit)?;
    // An operator must get in while the disk is full or stalled. Such a session ends with the process.
    drop(tokio::time::timeout(SYNC_TIMEOUT, core.services.sync()).await);
    Ok(token)
}
