//! Who is asking, and whether the request may go on to its handler.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::app::App;
use super::failure::Failure;
use super::sessions;
use crate::engine::access::{Role, User};
use crate::engine::events::Actor;
use crate::error::ErrorKind;

/// Headers that a proxy adds, whole or by the start of their names.
const PROXY_HEADERS: [&str; 13] = [
    "forwarded",
    "via",
    "x-forwarded",
    "x-real-ip",
    "x-client-ip",
    "x-cluster-client-ip",
    "x-original-",
    "x-envoy-",
    "true-client-ip",
    "cf-connecting-ip",
    "cdn-loop",
    "fastly-client-ip",
    "fly-client-ip",
];

fn text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("?"))
}

/// Refuses what a browser sends for another site's page, as it adds a remembered login by itself.
/// Browsers say so in `Sec-Fetch-Site`, or over plain HTTP in `Origin`. Other clients send neither.
pub(super) fn check_site(headers: &HeaderMap) -> Result<(), Failure> {
    let is_own = match (text(headers, "sec-fetch-site"), text(headers, header::ORIGIN)) {
        (Some(site), _) => matches!(site, "same-origin" | "none"),
        (None, Some(origin)) => origin
            .split_once("://")
            .zip(text(headers, header::HOST))
            .is_some_and(|((_, origin), host)| origin.eq_ignore_ascii_case(host)),
        (None, None) => true,
    };
    if is_own {
        return Ok(());
    }
    Err(Failure::new(StatusCode::FORBIDDEN, "forbidden", "another site's page may not use this API"))
}

/// Whether the request comes from this machine. One that a proxy passed on does not. Nor does a
/// browser's under a public name: any site can point its own name at loopback, and knows `guest`.
fn is_local(headers: &HeaderMap, peer: IpAddr) -> bool {
    let is_proxied =
        headers.keys().any(|name| PROXY_HEADERS.iter().any(|start| name.as_str().starts_with(start)));
    let is_browser = headers.contains_key(header::ORIGIN)
        || text(headers, header::USER_AGENT).is_some_and(|agent| agent.starts_with("Mozilla/"));
    let is_own_name = |authority: Authority| {
        let host = authority.host().trim_matches(['[', ']']).to_ascii_lowercase();
        host == "localhost" || host.ends_with(".localhost") || host.parse::<IpAddr>().is_ok()
    };
    let host: Option<Authority> = text(headers, header::HOST).and_then(|host| host.parse().ok());
    peer.to_canonical().is_loopback() && !is_proxied && (!is_browser || host.is_some_and(is_own_name))
}

fn credentials<'a>(headers: &'a HeaderMap, scheme: &str) -> Option<&'a str> {
    let (named, rest) = text(headers, header::AUTHORIZATION)?.split_once(' ')?;
    named.eq_ignore_ascii_case(scheme).then(|| rest.trim())
}

/// The token of a console session or an OAuth 2 issuer, if the request has one.
pub(super) fn token(headers: &HeaderMap) -> Option<&str> {
    credentials(headers, "Bearer")
}

/// The user whose password or token the request has.
pub(super) async fn identify(app: &App, headers: &HeaderMap, peer: SocketAddr) -> Result<Arc<User>, Failure> {
    // The console has a form of its own, which the browser's dialogue must not cover.
    let refuse = |reason: &str| Failure::no_login(reason, !headers.contains_key("x-requested-with"));
    let is_local = is_local(headers, peer.ip());
    let (name, login) = if let Some(token) = token(headers) {
        match app.core.access.use_session(&sessions::digest(token)) {
            Ok(user) if user.has_token() => (Arc::clone(&user.name), Ok(user)),
            Ok(user) => (Arc::clone(&user.name), app.core.access.admit(&user.name, is_local)),
            Err(why) => {
                let login = app.core.access.login_by_token(token.as_bytes()).await;
                (Arc::default(), login.ok_or_else(|| refuse(&why.to_string()))?)
            }
        }
    } else {
        let pair = credentials(headers, "Basic").and_then(|it| BASE64_STANDARD.decode(it).ok());
        let pair = pair.ok_or_else(|| refuse("a user name and password are needed"))?;
        let mut parts = pair.splitn(2, |byte| *byte == b':');
        let name = parts.next().and_then(|name| str::from_utf8(name).ok()).unwrap_or_default();
        (name.into(), app.core.access.login(name, parts.next().unwrap_or_default(), is_local).await)
    };
    let attempts = if login.is_ok() { &app.logins_accepted } else { &app.logins_refused };
    attempts.add(1);
    login.map_err(|error| match error.kind() {
        ErrorKind::AccessRefused => {
            app.core.access.record_refusal(Actor { user: name, address: peer }, "HTTP", &error);
            refuse(&error.to_string())
        }
        _ => error.into(),
    })
}

pub(super) fn check_role(user: &User, role: Role) -> Result<(), Failure> {
    let lacking = [Role::Management, role].into_iter().find(|role| !user.has_role(*role));
    match lacking {
        None => Ok(()),
        Some(Role::Management) => Err(Failure::no_right("Not management user")),
        Some(Role::Policymaker) => Err(Failure::no_right("Not policymaker user")),
        Some(Role::Monitoring) => Err(Failure::no_right("Not monitor user")),
        Some(Role::Administrator) => Err(Failure::no_right("Not administrator user")),
    }
}
