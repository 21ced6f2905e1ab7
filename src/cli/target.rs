//! The flags that say which broker a command is for.

use clap::Args;

use super::client::{Api, LOCAL_URL, Url, segment};
use crate::engine::DEFAULT_VHOST;
use crate::error::{Error, ErrorKind};
use crate::message::wire::MAX_SHORT_BYTES;

/// For a command that speaks AMQP.
#[derive(Args)]
pub(super) struct OverAmqp {
    /// The broker: amqp://user@host:port/vhost?password_file=FILE, or amqps:// for TLS. Give a URL that
    /// holds a password in the variable, as anybody can list arguments
    #[arg(long, env = "LEVERET_URL", hide_env_values = true, default_value = LOCAL_URL)]
    url: String,
    /// The virtual host [default: the URL's]
    #[arg(long, value_name = "NAME", value_parser = name)]
    vhost: Option<String>,
}

/// For a command that uses the management API.
#[derive(Args)]
pub(super) struct OverHttp {
    /// The broker: http://user@host:port?password_file=FILE, https://, or an AMQP URL, whose port plus
    /// 10000 is taken. Give a URL that holds a password in the variable, as anybody can list arguments
    /// [default: LEVERET_URL, or http://127.0.0.1:15672]
    #[arg(long, env = "LEVERET_HTTP_URL", hide_env_values = true)]
    url: Option<String>,
}

/// For a command that uses the management API on one virtual host, or on all.
#[derive(Args)]
pub(super) struct Scope {
    #[command(flatten)]
    broker: OverHttp,
    /// Only this virtual host [default: the URL's, if it names one]
    #[arg(long, value_name = "NAME", value_parser = name)]
    pub(super) vhost: Option<String>,
    /// The whole broker, even if the URL names a virtual host
    #[arg(long, conflicts_with = "vhost")]
    all_vhosts: bool,
}

impl OverAmqp {
    pub(super) fn url(&self) -> Result<Url, Error> {
        let mut url = Url::parse(&self.url, "--url")?;
        url.vhost = self.vhost.clone().or(url.vhost);
        Ok(url)
    }
}

impl OverHttp {
    pub(super) fn url(&self) -> Result<Url, Error> {
        Url::parse_http(&given_or_default(self.url.as_deref()), "--url")
    }

    pub(super) fn api(&self) -> Result<Api, Error> {
        Api::new(&self.url()?)
    }
}

impl Scope {
    /// The API, and the one virtual host that is meant, if any.
    pub(super) fn resolve(&self) -> Result<(Api, Option<String>), Error> {
        let url = self.broker.url()?;
        Ok((Api::new(&url)?, self.vhost.clone().or(url.vhost).filter(|_| !self.all_vhosts)))
    }

    /// The API, and the virtual host that a change is for: by default `/`.
    pub(super) fn resolve_one(&self) -> Result<(Api, String), Error> {
        if self.all_vhosts {
            return Err(Error::invalid("a change is made in one virtual host; leave out --all-vhosts"));
        }
        self.resolve().map(|(api, vhost)| (api, vhost.unwrap_or_else(|| DEFAULT_VHOST.into())))
    }
}

/// The URL that was `given`, or else `LEVERET_URL`, or else the local broker's.
pub(super) fn given_or_default(given: Option<&str>) -> String {
    let from_variable = || Some(std::env::var_os("LEVERET_URL")?.to_string_lossy().into_owned());
    given.map(String::from).or_else(from_variable).unwrap_or_else(|| LOCAL_URL.into())
}

/// `route`, or the part of it for one virtual host.
pub(super) fn scoped_path(route: &str, vhost: Option<&str>) -> String {
    vhost.map_or_else(|| route.into(), |vhost| format!("{route}/{}", segment(vhost)))
}

/// Like [`explain_missing`], for a request to a [`scoped_path`].
pub(super) fn explain_missing_vhost(cause: Error, vhost: Option<&str>) -> Error {
    match vhost {
        Some(vhost) => explain_missing(cause, format_args!("vhost '{vhost}'")),
        None => cause,
    }
}

/// Reads the name of a queue, an exchange or a virtual host.
pub(super) fn name(text: &str) -> Result<String, &'static str> {
    (1..=MAX_SHORT_BYTES).contains(&text.len()).then(|| text.into()).ok_or("a name has 1 to 255 bytes")
}

/// Replaces the API's bare "Not Found" by an error that names `what` was looked for.
pub(super) fn explain_missing(cause: Error, what: std::fmt::Arguments<'_>) -> Error {
    match cause.kind() {
        ErrorKind::NotFound => Error::new(cause.kind(), format!("there is no {what}; check the name")),
        _ => cause,
    }
}
