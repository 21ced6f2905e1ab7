//! A client for the management API, for the commands that ask what AMQP cannot.

use std::io::{BufRead, BufReader, Read};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value as Json;
use ureq::Agent;
use ureq::http::{Method, Request, StatusCode};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::{TlsOptions, Url, typed};
use crate::cli::terminal::one_line;
use crate::client::tls::certificate_advice;
use crate::error::{Error, ErrorKind};
use crate::management::json::Failure;
use crate::server::tls::{explained, provider};

/// An import answers only once all of it is on disk.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_ANSWER_BYTES: u64 = 1 << 30;
/// A larger body is sent only once the broker has asked for it. One that refuses the request closes the
/// socket, and its answer would be lost behind the failed write.
const MAX_UNASKED_BODY_BYTES: usize = 16 << 10;
/// After this long the body is sent anyway, as a proxy may never ask.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(10);
const NO_ROUTE_ADVICE: &str =
    "; check that this is the port of a management API, and for `peek` or `health` Leveret's";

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
            .timeout_connect(url.options.connect_timeout)
            .timeout_await_100(Some(CONTINUE_TIMEOUT))
            .timeout_global(Some(REQUEST_TIMEOUT))
            .user_agent(concat!("leveret/", env!("CARGO_PKG_VERSION")));
        if let Some(tls) = &url.options.tls {
            config = config.tls_config(tls_config(tls)?);
        }
        Ok(Api {
            agent: config.build().into(),
            base: format!("http{}://{url}", if url.options.tls.is_some() { "s" } else { "" }),
            authorization: format!(
                "Basic {}",
                BASE64_STANDARD.encode(format!("{}:{}", url.user, url.password))
            ),
        })
    }

    pub(crate) fn get(&self, path: &str) -> Result<Json, Error> {
        let (answer, refusal) = self.ask(Method::GET, path, &[])?;
        refusal.map_or(Ok(answer), Err)
    }

    /// An empty answer is `null`.
    pub(crate) fn post(&self, path: &str, json: &str) -> Result<Json, Error> {
        let (answer, refusal) = self.post_with_details(path, json)?;
        refusal.map_or(Ok(answer), Err)
    }

    pub(crate) fn put(&self, path: &str, json: &str) -> Result<(), Error> {
        self.ask(Method::PUT, path, json.as_bytes())?.1.map_or(Ok(()), Err)
    }

    pub(crate) fn delete(&self, path: &str) -> Result<(), Error> {
        self.ask(Method::DELETE, path, &[])?.1.map_or(Ok(()), Err)
    }

    /// Like [`post`](Api::post), but a refusal comes with its body, which may say more than its reason.
    pub(crate) fn post_with_details(&self, path: &str, json: &str) -> Result<(Json, Option<Error>), Error> {
        self.ask(Method::POST, path, json.as_bytes())
    }

    /// The body of an answer of any length, which may take any time.
    pub(crate) fn download(&self, path: &str) -> Result<impl Read + use<>, Error> {
        let request =
            self.agent.get(format!("{}{path}", self.base)).header("authorization", &self.authorization);
        let request =
            request.config().timeout_global(None).timeout_recv_response(Some(REQUEST_TIMEOUT)).build();
        let mut response = request.call().map_err(|cause| self.unreachable(cause))?;
        if response.status().is_success() {
            return Ok(response.into_body().into_reader());
        }
        let json: Json =
            serde_json::from_reader(response.body_mut().as_reader().take(1 << 20)).unwrap_or_default();
        Err(self.refusal(response.status(), &typed::<Failure>(&json).reason))
    }

    /// Like [`post`](Api::post) for an answer that follows lines of progress, however long they go on. `is_progress`
    /// is given each line, and says whether it is one of those.
    pub(crate) fn post_with_progress(
        &self,
        path: &str,
        json: &str,
        is_progress: impl Fn(&Json) -> bool,
    ) -> Result<Json, Error> {
        let request =
            Request::post(format!("{}{path}", self.base)).header("authorization", &self.authorization);
        let send = || {
            let request = request.header("content-type", "application/json").body(json)?;
            let config = self.agent.configure_request(request).timeout_global(None);
            self.agent.run(config.timeout_recv_response(Some(REQUEST_TIMEOUT)).build())
        };
        let mut response = send().map_err(|cause| self.unreachable(cause))?;
        let status = response.status();
        let mut last = Vec::new();
        for line in
            BufReader::new(response.body_mut().with_config().limit(MAX_ANSWER_BYTES).reader()).split(b'\n')
        {
            last = line.map_err(|cause| {
                Error::io(
                    format_args!("the answer of {} broke off, with a part of the work done", self.base),
                    &cause,
                )
            })?;
            if !serde_json::from_slice(&last).is_ok_and(|line| is_progress(&line)) {
                break;
            }
        }
        // A failure that follows progress has the status of a success.
        let has_failed = serde_json::from_slice(&last).is_ok_and(|last: Json| last.get("error").is_some());
        let (answer, refusal) = self.read(
            if has_failed && status.is_success() { StatusCode::INTERNAL_SERVER_ERROR } else { status },
            &last,
        )?;
        refusal.map_or(Ok(answer), Err)
    }

    fn ask(&self, method: Method, path: &str, body: &[u8]) -> Result<(Json, Option<Error>), Error> {
        let mut request = Request::builder().method(method).uri(format!("{}{path}", self.base));
        if path.starts_with("/api/") {
            request = request.header("authorization", &self.authorization);
        }
        if body.len() > MAX_UNASKED_BODY_BYTES {
            request = request.header("expect", "100-continue");
        }
        let send = || {
            let mut response = match body {
                [] => self.agent.run(request.body(())?)?,
                _ => self.agent.run(request.header("content-type", "application/json").body(body)?)?,
            };
            Ok((response.status(), response.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec()?))
        };
        let (status, answer) = send().map_err(|cause| self.unreachable(cause))?;
        self.read(status, &answer)
    }

    fn read(&self, status: StatusCode, answer: &[u8]) -> Result<(Json, Option<Error>), Error> {
        match serde_json::from_slice::<Json>(answer) {
            Ok(json) if status.is_success() => Ok((json, None)),
            Err(_) if status.is_success() && answer.is_empty() => Ok((Json::Null, None)),
            Ok(json)
                if let Failure { reason, .. } = typed(&json)
                    && !reason.is_empty() =>
            {
                Ok((json, Some(self.refusal(status, &reason))))
            }
            // RabbitMQ, or a proxy, may give these with no JSON.
            _ if matches!(status.as_u16(), 401 | 403..=405 | 413) => {
                Err(self.refusal(status, status.canonical_reason().unwrap_or_default()))
            }
            _ => {
                let advice = "check that this is the port of a broker's management API";
                Err(Error::new(ErrorKind::Io, format!("{} answered {status}; {advice}", self.base)))
            }
        }
    }

    fn unreachable(&self, cause: ureq::Error) -> Error {
        let cause = match cause {
            ureq::Error::Rustls(cause) => std::io::Error::other(cause),
            other => other.into_io(),
        };
        let advice = certificate_advice(&cause)
            .unwrap_or("check that the broker runs, and name its HTTP port with --url http://host:port");
        let cause = one_line(&explained(&cause));
        Error::new(ErrorKind::Io, format!("cannot reach {}: {cause}; {advice}", self.base))
    }

    fn refusal(&self, status: StatusCode, reason: &str) -> Error {
        let (kind, advice) = match status.as_u16() {
            401 | 403 => {
                (ErrorKind::AccessRefused, "; check the URL's user and password, and that user's rights")
            }
            404 => (ErrorKind::NotFound, NO_ROUTE_ADVICE),
            405 => (ErrorKind::Unsupported, NO_ROUTE_ADVICE),
            413 => (ErrorKind::InvalidInput, "; raise the limit on requests there, or send less at once"),
            400 => (ErrorKind::InvalidInput, ""),
            _ => (ErrorKind::Io, ""),
        };
        let reason = one_line(reason);
        Error::new(kind, format!("{} answered {}: {reason}{advice}", self.base, status.as_u16()))
    }
}

fn tls_config(tls: &TlsOptions) -> Result<TlsConfig, Error> {
    if tls.is_login_external || tls.server_name.is_some() {
        let text = "HTTP needs a password, and a host that the certificate names; give such a URL";
        return Err(Error::invalid(text));
    }
    let roots: Vec<Certificate<'static>> =
        tls.trusted()?.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
    let roots = RootCerts::new_with_certs(&roots);
    let config = TlsConfig::builder().unversioned_rustls_crypto_provider(provider()).root_certs(roots);
    Ok(config.use_sni(!tls.omits_sni).disable_verification(tls.skips_verification).build())
}
