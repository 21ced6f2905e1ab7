//! A client for the management API, for the commands that ask what AMQP cannot.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value as Json;
use ureq::Agent;
use ureq::http::{Method, Request, Response, StatusCode};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::Url;
use super::secure::Security;
use crate::cli::terminal::one_line;
use crate::error::{Error, ErrorKind};
use crate::server::tls::{explained, provider};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// An import answers only once all of it is on disk.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_ANSWER_BYTES: u64 = 1 << 30;

pub(crate) struct Api {
    agent: Agent,
    /// Scheme, host and port.
    base: String,
    authorization: String,
}

/// `name` as one part of a path.
pub(crate) fn segment(name: &str) -> String {
    utf8_percent_encode(name, NON_ALPHANUMERIC).to_string()
}

impl Api {
    /// Takes a URL from [`Url::parse_http`]. Nothing is sent yet.
    pub(crate) fn new(url: &Url) -> Result<Api, Error> {
        // The login goes to the broker that was named, and to nobody else.
        let mut config = Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_global(Some(REQUEST_TIMEOUT))
            .user_agent(concat!("leveret/", env!("CARGO_PKG_VERSION")));
        if let Some(security) = &url.tls {
            config = config.tls_config(tls_config(security)?);
        }
        Ok(Api {
            agent: config.build().into(),
            base: format!("http{}://{url}", if url.tls.is_some() { "s" } else { "" }),
            authorization: format!(
                "Basic {}",
                BASE64_STANDARD.encode(format!("{}:{}", url.user, url.password))
            ),
        })
    }

    pub(crate) fn get(&self, path: &str) -> Result<Json, Error> {
        self.ask(Method::GET, path, &[])
    }

    /// An empty answer is `null`.
    pub(crate) fn post(&self, path: &str, json: &str) -> Result<Json, Error> {
        self.ask(Method::POST, path, json.as_bytes())
    }

    fn ask(&self, method: Method, path: &str, body: &[u8]) -> Result<Json, Error> {
        let mut request = Request::builder().method(method).uri(format!("{}{path}", self.base));
        if path.starts_with("/api/") {
            request = request.header("authorization", &self.authorization);
        }
        let send = || {
            let mut response: Response<ureq::Body> = match body {
                [] => self.agent.run(request.body(())?)?,
                _ => self.agent.run(request.header("content-type", "application/json").body(body)?)?,
            };
            Ok((response.status(), response.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec()?))
        };
        let (status, answer): (StatusCode, Vec<u8>) = send().map_err(|cause| self.unreachable(&cause))?;
        match serde_json::from_slice::<Json>(&answer) {
            Ok(json) if status.is_success() => Ok(json),
            Err(_) if status.is_success() && answer.is_empty() => Ok(Json::Null),
            Ok(json) if json["reason"].is_string() => Err(self.refusal(status, &json)),
            _ => {
                let advice: &str = "check that this is the port of a broker's management API";
                Err(Error::new(ErrorKind::Io, format!("{} answered {status}; {advice}", self.base)))
            }
        }
    }

    fn unreachable(&self, cause: &ureq::Error) -> Error {
        let cause: String = one_line(explained(cause).trim_start_matches("io: "));
        let advice: &str = match (cause.contains("UnknownIssuer"), cause.contains("certificate")) {
            (true, _) => "add ?cacertfile=FILE to the URL, with the CA that signed its certificate",
            (_, true) => "check its certificate, and the URL's host",
            _ => "check that the broker runs, and name its HTTP port with --url http://host:port",
        };
        Error::new(ErrorKind::Io, format!("cannot reach {}: {cause}; {advice}", self.base))
    }

    fn refusal(&self, status: StatusCode, body: &Json) -> Error {
        let (kind, advice): (ErrorKind, &str) = match status.as_u16() {
            401 | 403 => {
                (ErrorKind::AccessRefused, "; check the URL's user and password, and that user's rights")
            }
            404 => (ErrorKind::NotFound, ""),
            400 => (ErrorKind::InvalidInput, ""),
            _ => (ErrorKind::Io, ""),
        };
        let reason: String = one_line(body["reason"].as_str().unwrap_or_default());
        Error::new(kind, format!("{} answered {}: {reason}{advice}", self.base, status.as_u16()))
    }
}

fn tls_config(security: &Security) -> Result<TlsConfig, Error> {
    if security.is_login_external || security.server_name.is_some() {
        let text: &str = "HTTP needs a password, and a host that the certificate names; give such a URL";
        return Err(Error::invalid(text));
    }
    let roots: Vec<Certificate<'static>> =
        security.trusted()?.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
    let roots: RootCerts = RootCerts::new_with_certs(&roots);
    Ok(TlsConfig::builder().unversioned_rustls_crypto_provider(provider()).root_certs(roots).build())
}
