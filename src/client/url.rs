//! `amqp://user:password@host:port/vhost?options`, where every part may be left out, and the same with
//! `amqps`, `http` or `https`.
//!
//! No error quotes any of the text: in a malformed URL, the password could be anywhere.

use std::fmt;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::url_options::{UrlOptions, decoded};
use crate::error::Error;
use crate::message::wire::MAX_SHORT_BYTES;
use crate::text_file;

/// Where `leveret serve` listens unless told otherwise.
pub(crate) const LOCAL_URL: &str = "amqp://127.0.0.1:5672";
const DEFAULT_PORT: u16 = 5672;
const TLS_PORT: u16 = 5671;
/// How far a broker's HTTP port is above its AMQP port, by custom.
const HTTP_PORT_OFFSET: u16 = 10_000;
/// Each scheme, whether it has TLS, and its default port.
const AMQP_SCHEMES: [(&str, bool, u16); 2] = [("amqp", false, DEFAULT_PORT), ("amqps", true, TLS_PORT)];
const HTTP_SCHEMES: [(&str, bool, u16); 2] = [("http", false, 80), ("https", true, 443)];

/// What is escaped in a virtual host's name.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// How much of a login a URL gives. The rest is `guest`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Login {
    Default,
    User,
    UserAndPassword,
}

/// A broker, and how to log in to it. Printing it shows the host and port alone.
#[derive(Clone)]
pub(crate) struct Url {
    pub(super) host: String,
    pub(super) port: u16,
    pub(crate) user: String,
    pub(crate) password: String,
    /// `None` if the URL names none.
    pub(crate) vhost: Option<String>,
    pub(crate) options: UrlOptions,
    login: Login,
    /// Whether it gives neither a host nor a port.
    is_hostless: bool,
}

impl Url {
    /// Parses an AMQP URL. An error names `flag` as the source of the text.
    pub(crate) fn parse(text: &str, flag: &str) -> Result<Url, Error> {
        Url::complete(Url::read(text.trim(), &AMQP_SCHEMES), flag)
    }

    /// Like [`parse`](Url::parse), but leaves [`read_password_file`](Url::read_password_file) to the caller.
    pub(crate) fn parse_leaving_files(text: &str, flag: &str) -> Result<Url, Error> {
        Url::read(text.trim(), &AMQP_SCHEMES).map_err(|fault| malformed(flag, fault))
    }

    /// Takes the password from the URL's `password_file`, if it has one.
    pub(crate) fn read_password_file(&mut self) -> Result<(), Error> {
        if let Some(path) = &self.options.password_file {
            self.password = text_file::read_secret(path)?;
        }
        Ok(())
    }

    /// Whether connecting reads any file that the URL names.
    pub(crate) fn names_a_file(&self) -> bool {
        let tls_files =
            self.options.tls.iter().flat_map(|tls| [&tls.authorities, &tls.certificate, &tls.key]);
        tls_files.chain([&self.options.password_file]).any(Option::is_some)
    }

    pub(crate) fn login(&self) -> Login {
        self.login
    }

    /// Whether it gives neither a host nor a port. To a shovel that means its own broker.
    pub(crate) fn is_hostless(&self) -> bool {
        self.is_hostless
    }

    /// The same login, for a broker in this process: it has no address to show, and needs no heartbeats.
    pub(crate) fn in_process(mut self) -> Url {
        (self.host, self.options.heartbeat_s) = (String::new(), Some(0));
        self
    }

    /// An AMQP URL with its login and its options left out.
    pub(crate) fn shown(&self) -> String {
        let scheme = if self.options.tls.is_some() { "amqps" } else { "amqp" };
        let address = if self.is_hostless { String::new() } else { self.to_string() };
        format!("{scheme}://{address}/{}", utf8_percent_encode(self.vhost_or_default(), ESCAPED))
    }

    /// The virtual host to log in to.
    pub(crate) fn vhost_or_default(&self) -> &str {
        self.vhost.as_deref().unwrap_or("/")
    }

    /// Parses the address of the management API: an HTTP URL, or an AMQP URL with 10000 added to its port.
    pub(crate) fn parse_http(text: &str, flag: &str) -> Result<Url, Error> {
        let url = match text.trim().to_ascii_lowercase().split_once("://") {
            // An address copied from the console ends in a fragment, such as `/#/queues`.
            Some(("http" | "https", _)) => {
                Url::read(text.split_once("/#").map_or(text, |(before, _)| before).trim(), &HTTP_SCHEMES)
            }
            Some(("amqp" | "amqps", _)) => Url::read(text.trim(), &AMQP_SCHEMES).and_then(|url| {
                let port = url
                    .port
                    .checked_add(HTTP_PORT_OFFSET)
                    .ok_or("must name the HTTP port, as http://host:port")?;
                Ok(Url { port, ..url })
            }),
            _ => Err("must have the form http://user:password@host:port, or https:// for TLS"),
        };
        Url::complete(url, flag)
    }

    /// Turns a fault into an error that names `flag`, and reads the password file if there is one.
    fn complete(url: Result<Url, &str>, flag: &str) -> Result<Url, Error> {
        let mut url = url.map_err(|fault| malformed(flag, fault))?;
        url.read_password_file().map(|()| url)
    }

    fn read(text: &str, schemes: &[(&str, bool, u16)]) -> Result<Url, &'static str> {
        let (scheme, rest) = text.split_once("://").unwrap_or_default();
        let Some((_, has_tls, default_port)) =
            schemes.iter().find(|(name, ..)| name.eq_ignore_ascii_case(scheme))
        else {
            return Err("must have the form amqp://user:password@host:port/vhost, or amqps:// for TLS");
        };
        let has_login = rest.contains('@');
        let (login, rest) = rest.rsplit_once('@').unwrap_or(("guest", rest));
        if login.contains(['/', '?']) {
            return Err("is ambiguous; in a login write / as %2F and ? as %3F, and in a vhost @ as %40");
        }
        let (user, password) = login.split_once(':').unwrap_or((login, "guest"));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (address, vhost) = rest.split_once('/').unwrap_or((rest, ""));
        let (host, port) = host_and_port(address, *default_port)?;
        let options = UrlOptions::parse(query, *has_tls)?;
        if options.password_file.is_some() && login.contains(':') {
            return Err("has both a password and a password_file; remove one");
        }
        Ok(Url {
            host: if host.is_empty() { "127.0.0.1".into() } else { host.to_ascii_lowercase() },
            port,
            user: decoded(user)?,
            password: decoded(password)?,
            vhost: match decoded(vhost)? {
                vhost if vhost.len() > MAX_SHORT_BYTES => return Err("has a vhost of more than 255 bytes"),
                vhost => Some(vhost).filter(|vhost| !vhost.is_empty()),
            },
            login: match has_login {
                _ if login.contains(':') || options.password_file.is_some() => Login::UserAndPassword,
                true => Login::User,
                false => Login::Default,
            },
            is_hostless: address.is_empty(),
            options,
        })
    }
}

fn malformed(flag: &str, fault: &str) -> Error {
    Error::invalid(format!("the URL of {flag} {fault}"))
}

fn host_and_port(address: &str, default_port: u16) -> Result<(&str, u16), &'static str> {
    let (host, port): (&str, &str) = match address.strip_prefix('[') {
        Some(bracketed) => bracketed.split_once(']').ok_or("has an IPv6 address with no closing ]")?,
        None => address.split_at(address.find(':').unwrap_or(address.len())),
    };
    match port.strip_prefix(':').map(str::parse) {
        None if port.is_empty() => Ok((host, default_port)),
        Some(Ok(port @ 1..)) => Ok((host, port)),
        _ => Err("needs a port from 1 to 65535 after the host's colon"),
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
        match host {
            _ if host.is_empty() => f.write_str("this broker"),
            _ if host.contains(':') => write!(f, "[{host}]:{port}"),
            _ => write!(f, "{host}:{port}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(text: &str) -> String {
        let url = Url::parse(text, "--url").unwrap();
        format!(
            "{} {} {url} {} {:?}",
            url.user,
            url.password,
            url.vhost_or_default(),
            url.options.heartbeat_s
        )
    }

    #[test]
    fn parts_that_are_left_out_have_defaults() {
        assert_eq!(parts("amqps://"), "guest guest 127.0.0.1:5671 / None");
        assert_eq!(parts("amqp://"), "guest guest 127.0.0.1:5672 / None");
        assert_eq!(parts(" AMQP://ann@Broker/\r\n"), "ann guest broker:5672 / None");
    }

    #[test]
    fn the_api_is_where_an_http_url_says_or_beside_an_amqp_port() {
        let texts = ["amqp://", "amqps://h", "http://h:81", "HTTPS://h/"];
        let found = texts.map(|text| {
            Url::parse_http(text, "--url").map(|url| format!("{url} {}", url.options.tls.is_some())).unwrap()
        });
        assert_eq!(found, ["127.0.0.1:15672 false", "h:15671 true", "h:81 false", "h:443 true"]);
        assert!(Url::parse_http("amqp://h:60000", "--url").is_err());
    }

    #[test]
    fn escapes_and_ipv6_addresses_are_understood() {
        assert_eq!(parts("amqp://a%3Ab:p%2F@:w@[::1]:99/%2Fv?heartbeat=5"), "a:b p/@:w [::1]:99 /v Some(5)");
    }

    #[test]
    fn a_bad_url_is_refused_without_being_quoted() {
        let bad = "u:hunter2@h http://u:hunter2@h amqp://u:hunter2@h?certfile=x amqps://u:hunter2@h?keyfile=x \
                   amqp://u:hunter2 amqp://u:hunter2/x@h \
                   amqp://u:hunter2@h:0 amqp://u:hunter2%ff@h amqp://u:hunter2@[::1 amqp://h?password=hunter2 \
                   amqp://u:hunter2@h?password_file=x amqp://u:hunter2@h?verify=verify_peer amqps://h?verify=hunter2";
        for text in bad.split(' ') {
            let refusal = Url::parse(text, "--from").err().expect(text).to_string();
            assert!(refusal.contains("--from") && !refusal.contains("hunter2"), "{refusal}");
        }
    }
}
