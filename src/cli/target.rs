//! The flags that say which broker a command is for.

use clap::Args;

use super::client::{Api, LOCAL_URL, Url};
use crate::error::{Error, ErrorKind};
use crate::message::wire::MAX_SHORT_BYTES;

/// For a command that speaks AMQP.
#[derive(Args)]
pub(super) struct OverAmqp {
    /// The broker: amqp://user:password@host:port/vhost, or amqps:// for TLS
    #[arg(long, env = "LEVERET_URL", hide_env_values = true, default_value = LOCAL_URL)]
    url: String,
    /// The virtual host [default: the URL's]
    #[arg(long, value_name = "NAME", value_parser = name)]
    vhost: Option<String>,
}

/// For a command that uses the management API.
#[derive(Args)]
pub(super) struct OverHttp {
    /// The broker: http://user:password@host:port, https://, or an AMQP URL, whose port plus 10000 is
    /// taken [default: LEVERET_URL, or http://127.0.0.1:15672]
    #[arg(long, env = "LEVERET_HTTP_URL", hide_env_values = true)]
    url: Option<String>,
}

impl OverAmqp {
    pub(super) fn url(&self) -> Result<Url, Error> {
        let mut url: Url = Url::parse(&self.url, "--url")?;
        url.vhost = self.vhost.clone().unwrap_or(url.vhost);
        Ok(url)
    }
}

impl OverHttp {
    pub(super) fn url(&self) -> Result<Url, Error> {
        let text: Option<String> = self.url.clone().or_else(|| std::env::var("LEVERET_URL").ok());
        Url::parse_http(text.as_deref().unwrap_or(LOCAL_URL), "--url")
    }

    pub(super) fn api(&self) -> Result<Api, Error> {
        Api::new(&self.url()?)
    }
}

/// Reads the name of a queue, an exchange or a virtual host.
pub(super) fn name(text: &str) -> Result<String, &'static str> {
    (1..=MAX_SHORT_BYTES).contains(&text.len()).then(|| text.into()).ok_or("a name has 1 to 255 bytes")
}

/// The API says only "Not Found", so this says what was looked for.
pub(super) fn explain_missing(cause: Error, what: std::fmt::Arguments<'_>) -> Error {
    match cause.kind() {
        ErrorKind::NotFound => Error::new(cause.kind(), format!("there is no {what}; check the name")),
        _ => cause,
    }
}
