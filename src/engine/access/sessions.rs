//! Logins that a token stands for. They are stored, so they outlive a restart and a change of leader.
//!
//! Only the digest of a token is known here, so neither the store nor the time of a look-up gives one away.
//! A session ends with a logout, a new password, its user, or disuse. That of a user who has logged in with an
//! OAuth 2 token is not stored, as the user is not, and also ends when that token expires.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ahash::AHashMap;
use sha2::{Digest, Sha256};

use super::{Access, Password, User};
use crate::dispatch::Services;
use crate::engine::allowance::{CLIENTS, Claim};
use crate::engine::record::{self, Entries};
use crate::error::{Error, ErrorKind};
use crate::message::{Table, Value};
use crate::store::Op;
use crate::sync::lock;

/// A session's key in scope 0 of the store is this letter, followed by its [`TokenDigest`].
const SESSION: u8 = b's';
/// The longest that a session may go unused.
pub const MAX_SESSION_IDLE: Duration = Duration::from_secs(8 * 3600);
/// Past this a user's longest unused session is forgotten.
const MAX_SESSIONS_PER_USER: usize = 64;
/// The time of the last use is stored each time that it has moved on by this part of the idle limit. So a restart
/// shortens a session by at most that much.
const STORED_USE_PARTS: u64 = 48;
/// The memory of a session, the store's copy included.
const SESSION_BYTES: usize = 512;

/// The SHA-256 of a token.
pub type TokenDigest = [u8; 32];

#[derive(Default)]
pub(super) struct Sessions(Mutex<AHashMap<TokenDigest, Session>>);

struct Session {
    user: Arc<str>,
    /// The user, if an OAuth 2 token gives the rights.
    token_user: Option<Arc<User>>,
    /// The [`login_digest`] of the user when the session began.
    login: [u8; 32],
    idle_limit_us: u64,
    /// The last use, and what the store has for it, on the engine's clock.
    used_us: u64,
    stored_use_us: u64,
    /// Why it was ended. It is then gone from the store, and stays here to tell its holder.
    ended: Option<&'static str>,
    _claim: Claim,
}

/// Changes with the user's password.
fn login_digest(user: &User) -> [u8; 32] {
    Sha256::digest(user.password.as_ref().map(Password::hash).unwrap_or_default()).into()
}

fn ended(why: &str) -> Error {
    Error::new(ErrorKind::AccessRefused, format!("the session has ended: {why}"))
}

fn deletion(digest: &TokenDigest) -> Op {
    record::delete(0, SESSION, digest)
}

impl Session {
    fn new(user: &User, idle_limit_us: u64, used_us: u64) -> Session {
        Session {
            user: Arc::clone(&user.name),
            token_user: user.has_token().then(|| Arc::new(user.clone())),
            login: login_digest(user),
            idle_limit_us,
            used_us,
            stored_use_us: used_us,
            ended: None,
            _claim: CLIENTS.claim(SESSION_BYTES),
        }
    }

    fn is_expired(&self, now_us: u64) -> bool {
        now_us.saturating_sub(self.used_us) >= self.idle_limit_us
    }

    /// A stored user and a token's user may have the same name.
    fn is_of(&self, name: &str, has_token: bool) -> bool {
        *self.user == *name && self.token_user.is_some() == has_token
    }

    /// `None` if it is not to be stored.
    fn record(&self, digest: &TokenDigest) -> Option<Op> {
        let fields = Table::new()
            .with("digest", Value::Bytes(digest.to_vec()))
            .with("user", &*self.user)
            .with("login", Value::Bytes(self.login.to_vec()))
            .with("idle_limit", self.idle_limit_us.cast_signed())
            .with("used", self.used_us.cast_signed());
        self.token_user.is_none().then(|| record::put(0, SESSION, digest, &fields))
    }
}

impl Sessions {
    /// Ends the sessions of the user called `name`. Only for the holder of the lock on `Access::setup`.
    pub(super) fn end_all(&self, name: &str, why: &'static str, services: &Services) {
        let (mut sessions, mut ops) = (lock(&self.0), Vec::new());
        for (digest, session) in
            sessions.iter_mut().filter(|(_, it)| it.is_of(name, false) && it.ended.is_none())
        {
            session.ended = Some(why);
            ops.push(deletion(digest));
        }
        services.record(ops);
    }
}

impl Access {
    /// Starts a session for `user`, who has just shown the password. It does not wait for the disk.
    pub fn open_session(&self, user: &User, digest: TokenDigest, idle_limit: Duration) -> Result<(), Error> {
        let _setup = lock(&self.setup);
        self.refresh(user).filter(|now| now.has_login_of(user)).ok_or_else(super::refused)?;
        let (now_us, mut sessions) = (self.services.clock.now_us(), lock(&self.sessions.0));
        let mut ops: Vec<Op> =
            sessions.extract_if(|_, it| it.is_expired(now_us)).map(|(digest, _)| deletion(&digest)).collect();
        let own = || sessions.iter().filter(|(_, session)| session.is_of(&user.name, user.has_token()));
        let oldest = own().min_by_key(|(_, session)| session.used_us).map(|(digest, _)| *digest);
        if let Some(oldest) = oldest.filter(|_| own().count() >= MAX_SESSIONS_PER_USER) {
            sessions.remove(&oldest);
            ops.push(deletion(&oldest));
        }
        let session = Session::new(user, idle_limit.min(MAX_SESSION_IDLE).as_micros() as u64, now_us);
        ops.extend(session.record(&digest));
        sessions.insert(digest, session);
        self.services.record(ops);
        Ok(())
    }

    /// A session's user, or why the session has ended. This counts as a use.
    pub fn use_session(&self, digest: &TokenDigest) -> Result<Arc<User>, Error> {
        let (now_us, mut sessions) = (self.services.clock.now_us(), lock(&self.sessions.0));
        let session = sessions.get_mut(digest).ok_or_else(|| ended("the broker no longer knows it"))?;
        if let Some(why) =
            session.ended.or(session.is_expired(now_us).then_some("it went unused for too long"))
        {
            return Err(ended(why));
        }
        session.used_us = now_us;
        if now_us.saturating_sub(session.stored_use_us) >= session.idle_limit_us / STORED_USE_PARTS {
            session.stored_use_us = now_us;
            self.services.record(Vec::from_iter(session.record(digest)));
        }
        match &session.token_user {
            Some(user) if self.has_expired(user) => Err(ended("its token has expired")),
            Some(user) => Ok(Arc::clone(user)),
            None => self.user(&session.user).map_err(|_| ended("its user was deleted")),
        }
    }

    /// Ends a session, and waits until no restart can bring it back.
    pub async fn close_session(&self, digest: &TokenDigest) -> Result<(), Error> {
        if let Some(session) = lock(&self.sessions.0).get_mut(digest) {
            session.ended = Some("it was logged out");
            self.services.record(vec![deletion(digest)]);
        }
        self.services.sync().await
    }

    /// Loads the stored sessions, once the users are as they will be served. `global` is scope 0 of the store.
    pub(super) fn restore_sessions(&self, global: &Entries) -> Result<(), Error> {
        let (now_us, mut sessions, mut ops) =
            (self.services.clock.now_us(), lock(&self.sessions.0), Vec::new());
        for stored in record::all(global, SESSION) {
            let stored = stored?;
            let digest: TokenDigest = stored.bytes("digest")?.try_into().map_err(record::damaged)?;
            let (idle_limit_us, used_us) = (stored.integer("idle_limit")?, stored.integer("used")?);
            let login = stored.bytes("login")?;
            // A start can replace the first user, or that user's password.
            let user = self.user(stored.text("user")?).ok().filter(|user| login_digest(user) == login);
            let session =
                user.map(|it| Session::new(&it, idle_limit_us.cast_unsigned(), used_us.cast_unsigned()));
            match session.filter(|session| !session.is_expired(now_us)) {
                Some(session) => drop(sessions.insert(digest, session)),
                None => ops.push(deletion(&digest)),
            }
        }
        self.services.record(ops);
        Ok(())
    }
}
