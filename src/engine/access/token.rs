//! Logins by an OAuth 2 token. Such a user is not stored, and has the token's rights until it expires.
//!
//! What a token looks like and who signs it is the business of a [`Verifier`].

use std::fmt::Debug;
use std::pin::Pin;
use std::sync::Arc;

use super::{Access, MAX_TAGS, Right, User};
use crate::engine::Threads;
use crate::engine::allowance::CLIENTS;
use crate::engine::topology::check_name;
use crate::error::{Error, ErrorKind};

/// No stored user has this id.
const ID: u64 = u64::MAX;
/// About how much memory the scopes of a token take, once they are read.
const BYTES_PER_TOKEN_BYTE: usize = 8;

/// Makes the verifier of a new engine, which starts its threads with the given [`Threads`].
pub type NewVerifier = Arc<dyn Fn(&Threads) -> Box<dyn Verifier> + Send + Sync>;
/// Ends with what a token says, or with `AccessRefused` and the reason.
pub type Verifying<'a> = Pin<Box<dyn Future<Output = Result<Arc<dyn Token>, Error>> + Send + 'a>>;

/// Checks that tokens are from the issuer, and for this broker.
pub trait Verifier: Send + Sync {
    /// `None` if `secret` does not have the form of a token.
    fn verify<'a>(&'a self, secret: &'a [u8]) -> Option<Verifying<'a>>;
}

/// What a genuine token says.
pub trait Token: Debug + Send + Sync {
    /// The user's name.
    fn user(&self) -> &str;
    /// The user's tags.
    fn tags(&self) -> &[String];
    /// In microseconds since 1970.
    fn expires_at_us(&self) -> u64;
    /// Whether it gives any right in `vhost`.
    fn may_enter(&self, vhost: &str) -> bool;
    /// Whether it gives `right` to the queue or exchange `name`.
    fn allows(&self, vhost: &str, right: Right, name: &str) -> bool;
    /// A regular expression for the names in `vhost` that it gives `right` to. It is empty if there are none.
    fn pattern(&self, vhost: &str, right: Right) -> String;
    /// Whether it gives `right` to the routing key `key` at a topic exchange.
    fn allows_key(&self, vhost: &str, right: Right, exchange: &str, key: &str) -> bool;
}

impl User {
    /// Whether the user has logged in with a token, and so is not the stored user of that name.
    pub fn has_token(&self) -> bool {
        self.token.is_some()
    }

    /// When the user's token expires, in microseconds since 1970.
    pub fn expires_at_us(&self) -> Option<u64> {
        self.token.as_ref().map(|token| token.expires_at_us())
    }
}

impl Access {
    /// Logs in with a token. `None` if `secret` is none, or this engine takes none.
    pub async fn login_by_token(&self, secret: &[u8]) -> Option<Result<Arc<User>, Error>> {
        let verified = self.verifier.as_ref()?.verify(secret)?.await;
        Some(verified.and_then(|token| {
            check_name("user", token.user()).map_err(|cause| refused(format!("in the token, {cause}")))?;
            if token.tags().len() > MAX_TAGS {
                return Err(refused(format!("the token has more than {MAX_TAGS} tags")));
            }
            let user = User::new(ID, token.user(), token.tags().into(), None);
            let user = User {
                token: Some(token),
                claim: Arc::new(CLIENTS.claim(BYTES_PER_TOKEN_BYTE * secret.len())),
                ..user
            };
            if self.has_expired(&user) { Err(refused("the token has expired")) } else { Ok(Arc::new(user)) }
        }))
    }

    /// What `user` becomes with a new secret. Only a token can be renewed, and only by one for the same name.
    pub async fn renew(&self, user: Arc<User>, secret: &[u8]) -> Result<Arc<User>, Error> {
        if !user.has_token() {
            return Ok(user);
        }
        let renewed =
            self.login_by_token(secret).await.unwrap_or_else(|| Err(refused("it is not a token")))?;
        if renewed.name != user.name {
            return Err(refused(format!("the token is for user '{}', not '{}'", renewed.name, user.name)));
        }
        Ok(renewed)
    }

    pub(super) fn has_expired(&self, user: &User) -> bool {
        user.expires_at_us().is_some_and(|at_us| at_us <= self.services.clock.wall_us())
    }
}

fn refused(text: impl Into<String>) -> Error {
    Error::new(ErrorKind::AccessRefused, text)
}
