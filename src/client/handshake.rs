//! From the protocol header to an open virtual host: greeting, login, tuning.

use super::refusal::{printable, wrong_reply};
use super::url::Url;
use crate::amqp::codec::{MIN_FRAME_BYTES, Method, PROTOCOL_HEADER};
use crate::amqp::extensions::UNCOUNTED_RETURNS;
use crate::error::{Error, ErrorKind};
use crate::message::{Table, TableBytes, Value};

/// The largest frame that is asked for.
pub(crate) const MAX_FRAME_BYTES: usize = crate::amqp::FRAME_MAX_BYTES;
/// What every connection tells the broker. None works on a message, so none should use up its attempts.
const CAPABILITIES: [&str; 5] = [
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    UNCOUNTED_RETURNS,
];

/// What the broker said of itself, and what was agreed with it.
pub(super) struct Terms {
    /// The broker's name and version.
    pub(super) product: String,
    pub(super) capabilities: Table,
    /// Zero stands for no limit.
    pub(super) channel_max: u16,
    pub(super) frame_max: usize,
    /// Zero stands for no heartbeats.
    pub(super) heartbeat_s: u16,
}

pub(super) struct Handshake {
    url: Url,
    /// An encoded table.
    client_properties: Vec<u8>,
    awaits: Awaits,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Awaits {
    Start,
    Tune,
    OpenOk,
}

impl Default for Terms {
    fn default() -> Terms {
        let (product, capabilities) = Default::default();
        Terms { product, capabilities, channel_max: 0, frame_max: MAX_FRAME_BYTES, heartbeat_s: 0 }
    }
}

impl Handshake {
    /// Appends the protocol header to `output`.
    pub(super) fn begin(url: &Url, purpose: &str, capabilities: &[&str], output: &mut Vec<u8>) -> Handshake {
        output.extend_from_slice(&PROTOCOL_HEADER);
        let capabilities = CAPABILITIES.iter().chain(capabilities).map(|name| (*name, true));
        let mut client_properties = Vec::new();
        Table::new()
            .with("product", "leveret")
            .with("version", env!("CARGO_PKG_VERSION"))
            .with("connection_name", purpose)
            .with("capabilities", Table::from_iter(capabilities))
            .encode(&mut client_properties);
        Handshake { url: url.clone(), client_properties, awaits: Awaits::Start }
    }

    /// Answers a method from the broker, and fills in `terms`. Returns whether the virtual host is open.
    #[cold]
    pub(super) fn on_method(
        &mut self,
        method: Method<'_>,
        terms: &mut Terms,
        output: &mut Vec<u8>,
    ) -> Result<bool, Error> {
        match (self.awaits, method) {
            (Awaits::Start, Method::ConnectionStart { server_properties, mechanisms, .. }) => {
                self.awaits = Awaits::Tune;
                terms.read_greeting(server_properties);
                self.log_in(mechanisms, output)?;
            }
            (Awaits::Tune, Method::ConnectionTune { channel_max, frame_max, heartbeat }) => {
                self.awaits = Awaits::OpenOk;
                let options = &self.url.options;
                terms.channel_max = lower_limit(channel_max, options.channel_max).unwrap_or(0);
                if let Some(frame_max) = lower_limit(frame_max, options.frame_max) {
                    terms.frame_max = (frame_max as usize).clamp(MIN_FRAME_BYTES, MAX_FRAME_BYTES);
                }
                terms.heartbeat_s = options.heartbeat_s.unwrap_or(heartbeat);
                let Terms { channel_max, frame_max, heartbeat_s: heartbeat, .. } = *terms;
                Method::ConnectionTuneOk { channel_max, frame_max: frame_max as u32, heartbeat }
                    .encode(0, output);
                Method::ConnectionOpen { virtual_host: self.url.vhost_or_default().as_bytes() }
                    .encode(0, output);
            }
            (Awaits::OpenOk, Method::ConnectionOpenOk) => return Ok(true),
            _ => return Err(wrong_reply("the login", method)),
        }
        Ok(false)
    }

    /// `cause`, with advice if it came in place of the broker's greeting.
    pub(super) fn explain(&self, cause: Error) -> Error {
        let advice = match self.url.options.tls {
            _ if self.awaits != Awaits::Start || cause.kind() == ErrorKind::Cancelled => return cause,
            None => "check that this is a port for AMQP 0-9-1 without TLS",
            Some(_) => "check that this is a port for AMQP 0-9-1, and that it accepts the URL's certfile",
        };
        Error::new(cause.kind(), format!("no greeting came from {}; {advice} ({cause})", self.url))
    }

    fn log_in(&self, offered: &[u8], output: &mut Vec<u8>) -> Result<(), Error> {
        let url = &self.url;
        let (mechanism, response, advice): (&[u8], String, &str) =
            match url.options.tls.as_ref().is_some_and(|tls| tls.is_login_external) {
                true => {
                    (b"EXTERNAL", String::new(), "certificate; have it verify clients, and offer EXTERNAL")
                }
                false => (
                    b"PLAIN",
                    format!("\0{}\0{}", url.user, url.password),
                    "password; enable the PLAIN mechanism on it",
                ),
            };
        if !offered.split(|byte| *byte == b' ').any(|name| name == mechanism) {
            return Err(Error::new(ErrorKind::AccessRefused, format!("{url} takes no login by {advice}")));
        }
        let (client_properties, response) = (TableBytes(&self.client_properties), response.as_bytes());
        Method::ConnectionStartOk { client_properties, mechanism, response, locale: b"en_US" }
            .encode(0, output);
        Ok(())
    }
}

impl Terms {
    fn read_greeting(&mut self, properties: TableBytes<'_>) {
        let text = |name: &str| properties.get(name).as_ref().and_then(Value::as_bytes).map(printable);
        let version = text("leveret_version").or_else(|| text("version"));
        self.product = Vec::from_iter(text("product").into_iter().chain(version)).join(" ");
        self.capabilities =
            properties.get("capabilities").as_ref().and_then(Value::as_table).cloned().unwrap_or_default();
    }
}

/// The lower of two limits, in which zero stands for none.
fn lower_limit<T: Ord + Default>(one: T, other: T) -> Option<T> {
    [one, other].into_iter().filter(|limit| *limit != T::default()).min()
}
