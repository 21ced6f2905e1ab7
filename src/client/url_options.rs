//! The options after a URL's `?`. They have the names that RabbitMQ's clients use, so that an
//! application's URL serves here too.

use std::path::PathBuf;
use std::time::Duration;

use percent_encoding::percent_decode_str;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// These tune other clients, and have nothing to act on here.
const IGNORED: [&str; 8] = [
    "blocked_connection_timeout",
    "connection_attempts",
    "depth",
    "fail_if_no_peer_cert",
    "locale",
    "retry_delay",
    "socket_timeout",
    "stack_timeout",
];

#[derive(Clone)]
pub(crate) struct UrlOptions {
    /// `None` takes what the broker offers, and zero turns heartbeats off.
    pub(crate) heartbeat_s: Option<u16>,
    /// For connecting, and again for a TLS handshake. `None` leaves it to the system.
    pub(crate) connect_timeout: Option<Duration>,
    /// Zero, here and in `frame_max`, takes what the broker offers.
    pub(super) channel_max: u16,
    pub(super) frame_max: u32,
    pub(super) password_file: Option<PathBuf>,
    pub(crate) tls: Option<TlsOptions>,
}

/// The TLS options of a URL.
#[derive(Clone, Default)]
pub(crate) struct TlsOptions {
    /// A PEM file of authorities to trust, in place of the system's.
    pub(super) authorities: Option<PathBuf>,
    pub(super) certificate: Option<PathBuf>,
    /// The private key's file. By default the key is in `certificate`.
    pub(super) key: Option<PathBuf>,
    /// The name that the broker's certificate must have, if not the URL's host.
    pub(crate) server_name: Option<String>,
    pub(crate) is_login_external: bool,
    /// Whether to keep the broker's name out of the handshake. Its certificate must still have the name.
    pub(crate) omits_sni: bool,
    /// Whether to take any certificate at all.
    pub(crate) skips_verification: bool,
    /// Cached, so that the files are read once however many connections there are.
    #[cfg(feature = "tls")]
    pub(super) config: std::sync::OnceLock<Result<std::sync::Arc<rustls::ClientConfig>, crate::error::Error>>,
}

impl UrlOptions {
    /// An error completes the sentence "the URL ...".
    pub(super) fn parse(query: &str, has_tls: bool) -> Result<UrlOptions, &'static str> {
        let mut options = UrlOptions {
            heartbeat_s: None,
            connect_timeout: Some(CONNECT_TIMEOUT),
            channel_max: 0,
            frame_max: 0,
            password_file: None,
            tls: has_tls.then(TlsOptions::default),
        };
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            options.set(name, decoded(value)?)?;
        }
        let needs_certificate = |tls: &TlsOptions| tls.key.is_some() || tls.is_login_external;
        if options.tls.as_ref().is_some_and(|tls| tls.certificate.is_none() && needs_certificate(tls)) {
            return Err("needs a certfile to go with its keyfile or auth_mechanism");
        }
        Ok(options)
    }

    fn set(&mut self, name: &str, value: String) -> Result<(), &'static str> {
        match (name, value.to_ascii_lowercase().as_str()) {
            ("heartbeat", seconds) => {
                self.heartbeat_s =
                    Some(seconds.parse().or(Err("needs a heartbeat from 0 to 65535 seconds"))?);
            }
            ("connection_timeout", number) => {
                let ms: u32 = number.parse().or(Err("needs a connection_timeout in milliseconds"))?;
                self.connect_timeout = (ms > 0).then(|| Duration::from_millis(ms.into()));
            }
            ("channel_max", number) => {
                self.channel_max = number.parse().or(Err("needs a channel_max from 0 to 65535"))?;
            }
            ("frame_max", bytes) => self.frame_max = bytes.parse().or(Err("needs a frame_max in bytes"))?,
            ("password_file", _) => self.password_file = Some(value.into()),
            ("auth_mechanism", "plain" | "amqplain") => {}
            ("auth_mechanism", "external") => self.tls()?.is_login_external = true,
            ("auth_mechanism", _) => return Err("needs an auth_mechanism of plain, amqplain or external"),
            ("cacertfile", _) => self.tls()?.authorities = Some(value.into()),
            ("certfile", _) => self.tls()?.certificate = Some(value.into()),
            ("keyfile", _) => self.tls()?.key = Some(value.into()),
            ("verify", "verify_peer") => self.tls()?.skips_verification = false,
            // These two ask for less, so a URL without TLS already does as they say.
            ("verify", "verify_none") => self.tls.iter_mut().for_each(|tls| tls.skips_verification = true),
            ("server_name_indication", "disable") => self.tls.iter_mut().for_each(|tls| tls.omits_sni = true),
            ("verify", _) => return Err("needs verify=verify_peer or verify=verify_none"),
            ("server_name_indication", _) => self.tls()?.server_name = Some(value),
            _ if IGNORED.contains(&name) => {}
            _ => {
                return Err(
                    "has an unknown option; it may have password_file, heartbeat, connection_timeout, \
                            channel_max, frame_max, auth_mechanism, cacertfile, certfile, keyfile, verify and \
                            server_name_indication",
                );
            }
        }
        Ok(())
    }

    fn tls(&mut self) -> Result<&mut TlsOptions, &'static str> {
        self.tls
            .as_mut()
            .ok_or("has an option for TLS, but would connect without it; use amqps:// or https://")
    }
}

pub(super) fn decoded(part: &str) -> Result<String, &'static str> {
    match percent_decode_str(part).decode_utf8() {
        Ok(text) if !text.contains('\0') => Ok(text.into_owned()),
        _ => Err("has a % escape that is not text; write % itself as %25"),
    }
}
