//! Fetches an issuer's keys when a login needs them, and keeps them.
//!
//! One fetch runs at a time, on a thread of its own, and all logins that need it wait for that one. A fetch that fails
//! leaves the old keys in use, so an issuer that is down locks out only tokens of a key that was never seen.

use std::net::IpAddr;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use serde_json::Value as Json;
use ureq::Agent;
use ureq::http::Uri;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::keys::{Key, MAX_TEXT_BYTES};
use crate::engine::Threads;
use crate::error::Error;
use crate::server::tls::{pem, provider};
use crate::sync::lock;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);
/// Anybody can send a token of an unknown key, and must not make the broker flood the issuer.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// After this long the next login fetches the keys again, so that one which was withdrawn stops working.
const MAX_AGE: Duration = Duration::from_secs(300);

/// Where an issuer publishes its keys.
#[derive(Clone)]
pub struct Issuer {
    url: String,
    /// Whether `url` is of an OpenID configuration, which names that of the keys.
    is_indirect: bool,
    agent: Agent,
}

/// The keys that one engine has fetched.
pub(super) struct Cache {
    issuer: Issuer,
    threads: Threads,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    keys: Arc<[Key]>,
    /// When the last fetch ended, and whether it succeeded.
    last: Option<(Instant, bool)>,
    /// The logins that wait for the fetch under way. Dropping a sender wakes its login.
    waiting: Vec<oneshot::Sender<()>>,
}

impl Issuer {
    /// The issuer whose set of keys is at `url`. `authorities` are trusted in place of the system's.
    pub fn with_keys_at(url: &str, authorities: Option<&Path>) -> Result<Issuer, Error> {
        check_url(url)?;
        let roots = authorities
            .map_or_else(|| Ok(rustls_native_certs::load_native_certs().certs), pem::certificates)?;
        let roots: Vec<_> = roots.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
        let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(provider());
        let config = Agent::config_builder()
            .tls_config(tls.root_certs(RootCerts::new_with_certs(&roots)).build())
            .proxy(None)
            .max_redirects(0)
            .max_idle_connections(0)
            .timeout_global(Some(REQUEST_TIMEOUT));
        Ok(Issuer { url: url.into(), is_indirect: false, agent: config.build().into() })
    }

    /// The issuer called `name`, whose keys are found by OpenID Connect Discovery.
    pub fn named(name: &str, authorities: Option<&Path>) -> Result<Issuer, Error> {
        let url = format!("{}/.well-known/openid-configuration", name.trim_end_matches('/'));
        Ok(Issuer { is_indirect: true, ..Issuer::with_keys_at(&url, authorities)? })
    }

    fn fetch(&self) -> Result<Vec<Key>, String> {
        let mut answer = self.get(&self.url)?;
        if self.is_indirect {
            let url = answer["jwks_uri"].as_str().ok_or("the configuration has no 'jwks_uri'")?;
            check_url(url).map_err(|cause| format!("its 'jwks_uri': {cause}"))?;
            answer = self.get(url)?;
        }
        if !answer["keys"].is_array() {
            return Err("the answer is not a set of keys".into());
        }
        // A secret that is published is none.
        Ok(Key::of_json(&answer).into_iter().filter(|key| !key.is_secret()).collect())
    }

    fn get(&self, url: &str) -> Result<Json, String> {
        let read =
            || self.agent.get(url).call()?.body_mut().with_config().limit(MAX_TEXT_BYTES).read_to_vec();
        let text = read().map_err(|cause: ureq::Error| cause.to_string())?;
        serde_json::from_slice(&text).map_err(|cause| format!("the answer is not JSON: {cause}"))
    }
}

/// Whoever can change the keys on their way can log in as anybody.
fn check_url(url: &str) -> Result<(), Error> {
    let is_safe = |uri: Uri| {
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let is_local = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback());
        !uri.authority().is_some_and(|authority| authority.as_str().contains('@'))
            && (uri.scheme_str() == Some("https") || (uri.scheme_str() == Some("http") && is_local))
    };
    if url.parse().is_ok_and(is_safe) {
        return Ok(());
    }
    Err(Error::invalid(
        "the address must start with https://, or http:// for this machine, and have no login",
    ))
}

impl Cache {
    pub(super) fn new(issuer: Issuer, threads: &Threads) -> Cache {
        Cache { issuer, threads: threads.clone(), state: Arc::default() }
    }

    /// The keys, unless it is time to fetch them.
    pub(super) fn fresh_keys(&self) -> Option<Arc<[Key]>> {
        let state = lock(&self.state);
        state.last.filter(|(at, _)| at.elapsed() < MAX_AGE).map(|_| Arc::clone(&state.keys))
    }

    /// Waits for a fetch. Returns the keys, and false if they are still the old ones.
    pub(super) async fn fetch(&self) -> (Arc<[Key]>, bool) {
        let (sender, fetched) = oneshot::channel();
        let is_first = {
            let mut state = lock(&self.state);
            state.waiting.push(sender);
            state.waiting.len() == 1
        };
        if is_first {
            let (issuer, state) = (self.issuer.clone(), Arc::clone(&self.state));
            let run = move || {
                let since = lock(&state).last.map_or(MIN_INTERVAL, |(at, _)| at.elapsed());
                std::thread::sleep(MIN_INTERVAL.saturating_sub(since));
                let keys = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| issuer.fetch()));
                finish(&state, &issuer, keys.unwrap_or_else(|_| Err("the fetch panicked".into())));
            };
            if let Err(cause) = self.threads.spawn("leveret-oauth", run) {
                finish(&self.state, &self.issuer, Err(cause.to_string()));
            }
        }
        _ = fetched.await;
        let state = lock(&self.state);
        (Arc::clone(&state.keys), state.last.is_some_and(|(_, has_succeeded)| has_succeeded))
    }
}

fn finish(state: &Mutex<State>, issuer: &Issuer, keys: Result<Vec<Key>, String>) {
    if let Err(cause) = &keys {
        tracing::warn!(
            url = issuer.url,
            cause,
            "cannot fetch the OAuth issuer's keys; the old ones stay in use"
        );
    }
    let waiting = {
        let mut state = lock(state);
        state.last = Some((Instant::now(), keys.is_ok()));
        keys.into_iter().for_each(|keys| state.keys = keys.into());
        std::mem::take(&mut state.waiting)
    };
    drop(waiting);
}
