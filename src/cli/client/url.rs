//! `amqp://user:password@host:port/vhost?heartbeat=seconds`, where every part may be left out.
//!
//! No error quotes any of the text: in a malformed URL, the password could be anywhere.

use std::fmt;

use percent_encoding::percent_decode_str;

use crate::error::Error;
use crate::message::wire::MAX_SHORT_BYTES;

/// Where `leveret serve` listens unless told otherwise.
pub(crate) const LOCAL_URL: &str = "amqp://127.0.0.1:5672";
const DEFAULT_PORT: u16 = 5672;

/// A broker, and how to log in to it. Printing it shows the host and port alone.
#[derive(Clone)]
pub(crate) struct Url {
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) user: String,
    pub(super) password: String,
    pub(super) vhost: String,
    /// `None` takes what the broker offers, and zero turns heartbeats off.
    pub(super) heartbeat_s: Option<u16>,
}

impl Url {
    /// `flag` is where the text came from, for the error.
    pub(crate) fn parse(text: &str, flag: &str) -> Result<Url, Error> {
        Url::read(text.trim()).map_err(|advice| Error::invalid(format!("the URL of {flag} {advice}")))
    }

    /// Whether both name one virtual host of one broker, as far as their spelling tells.
    pub(crate) fn is_same_place(&self, other: &Url) -> bool {
        (&self.host, self.port, &self.vhost) == (&other.host, other.port, &other.vhost)
    }

    fn read(text: &str) -> Result<Url, &'static str> {
        let rest: &str = match text.split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("amqp") => rest,
            Some((scheme, _)) if scheme.eq_ignore_ascii_case("amqps") => {
                return Err("asks for TLS, which this command does not speak; use amqp:// through a tunnel");
            }
            _ => return Err("must have the form amqp://user:password@host:port/vhost"),
        };
        let (login, rest): (&str, &str) = rest.rsplit_once('@').unwrap_or(("guest", rest));
        if login.contains(['/', '?']) {
            return Err("is ambiguous; in a login write / as %2F and ? as %3F, and in a vhost @ as %40");
        }
        let (user, password): (&str, &str) = login.split_once(':').unwrap_or((login, "guest"));
        let (rest, query): (&str, &str) = rest.split_once('?').unwrap_or((rest, ""));
        let (address, vhost): (&str, &str) = rest.split_once('/').unwrap_or((rest, ""));
        let (host, port): (&str, u16) = host_and_port(address)?;
        let heartbeat_s: Option<u16> = match query.strip_prefix("heartbeat=").map(str::parse) {
            None if query.is_empty() => None,
            Some(Ok(seconds)) => Some(seconds),
            _ => return Err("may have one option, ?heartbeat=SECONDS, from 0 to 65535"),
        };
        Ok(Url {
            host: if host.is_empty() { "127.0.0.1".into() } else { host.to_ascii_lowercase() },
            port,
            user: decoded(user)?,
            password: decoded(password)?,
            vhost: match decoded(vhost)? {
                vhost if vhost.len() > MAX_SHORT_BYTES => return Err("has a vhost of more than 255 bytes"),
                vhost if vhost.is_empty() => "/".into(),
                vhost => vhost,
            },
            heartbeat_s,
        })
    }
}

fn host_and_port(address: &str) -> Result<(&str, u16), &'static str> {
    let (host, port): (&str, &str) = match address.strip_prefix('[') {
        Some(bracketed) => bracketed.split_once(']').ok_or("has an IPv6 address with no closing ]")?,
        None => address.split_at(address.find(':').unwrap_or(address.len())),
    };
    match port.strip_prefix(':').map(str::parse) {
        None if port.is_empty() => Ok((host, DEFAULT_PORT)),
        Some(Ok(port @ 1..)) => Ok((host, port)),
        _ => Err("needs a port from 1 to 65535 after the host's colon"),
    }
}

fn decoded(part: &str) -> Result<String, &'static str> {
    match percent_decode_str(part).decode_utf8() {
        Ok(text) if !text.contains('\0') => Ok(text.into_owned()),
        _ => Err("has a % escape that is not text; write % itself as %25"),
    }
}

/// `text` without anything that could be the login of a URL.
pub(crate) fn without_login(text: &str) -> String {
    match text.split_once("://").and_then(|(before, rest)| Some((before, rest.rsplit_once('@')?.1))) {
        Some((before, after)) => format!("{before}://...@{after}"),
        None => text.into(),
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Url { host, port, .. } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(text: &str) -> String {
        let url = Url::parse(text, "--url").unwrap();
        format!("{} {} {url} {} {:?}", url.user, url.password, url.vhost, url.heartbeat_s)
    }

    #[test]
    fn parts_that_are_left_out_have_defaults() {
        assert_eq!(parts("amqp://"), "guest guest 127.0.0.1:5672 / None");
        assert_eq!(parts(" AMQP://ann@Broker/\r\n"), "ann guest broker:5672 / None");
    }

    #[test]
    fn escapes_and_ipv6_addresses_are_understood() {
        assert_eq!(parts("amqp://a%3Ab:p%2F@:w@[::1]:99/%2Fv?heartbeat=5"), "a:b p/@:w [::1]:99 /v Some(5)");
    }

    #[test]
    fn a_bad_url_is_refused_without_being_quoted() {
        let bad = "u:hunter2@h http://u:hunter2@h amqps://u:hunter2@h amqp://u:hunter2 amqp://u:hunter2/x@h \
                   amqp://u:hunter2@h:0 amqp://u:hunter2%ff@h amqp://u:hunter2@[::1 amqp://h?password=hunter2";
        for text in bad.split(' ') {
            let refusal = Url::parse(text, "--from").err().expect(text).to_string();
            assert!(refusal.contains("--from") && !refusal.contains("hunter2"), "{refusal}");
        }
    }
}
