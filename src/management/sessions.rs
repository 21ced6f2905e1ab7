//! The console's logins, so that a browser never has to keep a password.
//!
//! A token travels in a header and never in a cookie, so a browser does not send it unasked. It ends
//! with a logout, a new password, its user, the process, or eight hours of disuse.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ahash::AHashMap;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use sha2::{Digest, Sha256};

use crate::engine::access::{Access, User};
use crate::error::{Error, ErrorKind};
use crate::sync::lock;

const IDLE_LIMIT: Duration = Duration::from_secs(8 * 3600);
/// Past this a user's longest unused session ends.
const MAX_SESSIONS_PER_USER: usize = 64;

/// By the digest of the token, so that the time of a look-up tells nothing about it.
#[derive(Default)]
pub(super) struct Sessions(Mutex<AHashMap<[u8; 32], Session>>);

struct Session {
    user: Arc<User>,
    used: Instant,
}

fn key(token: &str) -> [u8; 32] {
    Sha256::digest(token).into()
}

impl Sessions {
    /// Starts a session, and returns its token.
    pub(super) fn open(&self, user: &Arc<User>) -> Result<String, Error> {
        let mut secret: [u8; 32] = [0; 32];
        getrandom::fill(&mut secret)
            .map_err(|cause| Error::new(ErrorKind::Io, format!("cannot get a random token: {cause}")))?;
        let token = BASE64_URL_SAFE_NO_PAD.encode(secret);
        let mut sessions = lock(&self.0);
        sessions.retain(|_, session| session.used.elapsed() < IDLE_LIMIT);
        let own = || sessions.iter().filter(|(_, session)| session.user.name == user.name);
        let oldest = own().min_by_key(|(_, session)| session.used).map(|(key, _)| *key);
        if let Some(oldest) = oldest.filter(|_| own().count() >= MAX_SESSIONS_PER_USER) {
            sessions.remove(&oldest);
        }
        sessions.insert(key(&token), Session { user: Arc::clone(user), used: Instant::now() });
        Ok(token)
    }

    /// The user of a session that has not ended.
    pub(super) fn user(&self, token: &str, access: &Access) -> Option<Arc<User>> {
        let mut sessions = lock(&self.0);
        let session = sessions.get_mut(&key(token)).filter(|it| it.used.elapsed() < IDLE_LIMIT)?;
        let user = access.refresh(&session.user).filter(|now| now.has_login_of(&session.user))?;
        session.used = Instant::now();
        Some(user)
    }

    pub(super) fn close(&self, token: &str) {
        lock(&self.0).remove(&key(token));
    }
}
