//! OAuth 2: checks a JWT against its issuer's keys, and reads a user and rights from its claims as RabbitMQ does.
//!
//! `jsonwebtoken` checks a token's form, algorithm, audience and issuer, and *ring* its signature. The engine checks
//! its expiry, at the login and from then on.

mod claims;
mod issuer;
mod keys;
mod scope;
mod signatures;

use std::sync::Arc;

use jsonwebtoken::errors::ErrorKind as Flaw;
use jsonwebtoken::{Header, Validation};

pub use claims::Reading;
use issuer::Cache;
pub use issuer::Issuer;
pub use keys::Key;

use crate::engine::access::{NewVerifier, Token, Verifier, Verifying};
use crate::error::{Error, ErrorKind};

/// What a token says.
type Claims = serde_json::Map<String, serde_json::Value>;

const MAX_TOKEN_BYTES: usize = 64 << 10;
/// How far the issuer's clock may be ahead of ours, for a token's `nbf`.
const CLOCK_SKEW_S: u64 = 60;

/// Which tokens are taken, and what they mean.
pub struct Config {
    /// What a token's `aud` must include.
    pub audience: String,
    /// What its `iss` must be.
    pub issuer_name: Option<String>,
    /// Keys that were given.
    pub keys: Vec<Key>,
    /// Where to fetch more.
    pub issuer: Option<Issuer>,
    /// Where in a token the user and the scopes are.
    pub reading: Reading,
}

/// The verifier of one engine.
struct Jwt {
    config: Arc<Config>,
    cache: Option<Cache>,
}

impl Config {
    /// For an engine's settings.
    pub fn into_verifier(self) -> NewVerifier {
        signatures::install();
        let config = Arc::new(self);
        Arc::new(move |threads| {
            let cache = config.issuer.clone().map(|issuer| Cache::new(issuer, threads));
            Box::new(Jwt { config: Arc::clone(&config), cache })
        })
    }
}

impl Verifier for Jwt {
    fn verify<'a>(&'a self, secret: &'a [u8]) -> Option<Verifying<'a>> {
        // A JWT has three parts, and the first is a JSON object in base64.
        let is_token = secret.starts_with(b"ey") && secret.iter().filter(|byte| **byte == b'.').count() == 2;
        is_token.then(|| Box::pin(self.check(secret)) as Verifying<'a>)
    }
}

impl Jwt {
    async fn check(&self, token: &[u8]) -> Result<Arc<dyn Token>, Error> {
        if token.len() > MAX_TOKEN_BYTES {
            return Err(refused(format_args!("is longer than {MAX_TOKEN_BYTES} bytes")));
        }
        let header = jsonwebtoken::decode_header(token)
            .map_err(|_| refused("is malformed, is not signed, or has an algorithm that Leveret lacks"))?;
        let decode = |keys: &[Key]| self.decode(token, &header, keys);
        let mut claims = decode(&self.config.keys)?;
        if let Some(cache) = self.cache.as_ref().filter(|_| claims.is_none()) {
            claims = cache.fresh_keys().map_or(Ok(None), |keys| decode(&keys))?;
            if claims.is_none() {
                // The keys are old, or the issuer may have a new one.
                let (keys, is_current) = cache.fetch().await;
                claims = decode(&keys)?;
                if claims.is_none() && !is_current {
                    return Err(refused("cannot be checked, as its issuer's keys cannot be fetched"));
                }
            }
        }
        let claims = claims.ok_or_else(|| refused("is not signed by a key of the issuer"))?;
        Ok(Arc::new(self.config.reading.grant(&claims).ok_or_else(|| refused("names no user"))?))
    }

    /// The token's claims, or `None` if none of `keys` has signed it.
    fn decode(&self, token: &[u8], header: &Header, keys: &[Key]) -> Result<Option<Claims>, Error> {
        let Config { audience, issuer_name, .. } = &*self.config;
        let mut validation = Validation::new(header.alg);
        (validation.leeway, validation.validate_nbf) = (CLOCK_SKEW_S, true);
        validation.set_audience(&[audience]);
        validation.set_required_spec_claims(&["exp", "aud", "iss"][..2 + usize::from(issuer_name.is_some())]);
        validation.iss = issuer_name.clone().map(|name| [name].into());
        for key in keys.iter().filter(|key| key.suits(header)) {
            let flaw = match jsonwebtoken::decode(token, &key.material, &validation) {
                Ok(decoded) => return Ok(Some(decoded.claims)),
                Err(flaw) => flaw.into_kind(),
            };
            return Err(match flaw {
                Flaw::InvalidSignature => continue,
                Flaw::ExpiredSignature => refused("has expired"),
                Flaw::ImmatureSignature => refused("is not valid yet"),
                Flaw::InvalidAudience => refused(format_args!("is not for the audience '{audience}'")),
                Flaw::InvalidIssuer => refused("is from another issuer"),
                Flaw::MissingRequiredClaim(name) | Flaw::InvalidClaimFormat(name) => {
                    refused(format_args!("has no usable '{name}'"))
                }
                _ => refused("is malformed"),
            });
        }
        Ok(None)
    }
}

fn refused(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::AccessRefused, format!("the token {what}"))
}
