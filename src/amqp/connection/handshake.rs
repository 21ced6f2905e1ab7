//! From the protocol header to an open virtual host: greeting, login, tuning.

use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll};

use super::running::Running;
use super::{Connection, Phase};
use crate::amqp::codec::{Frame, FrameKind, MIN_FRAME_BYTES, Method, PROTOCOL_HEADER, ReplyCode};
use crate::amqp::extensions::{
    LIBRARY, NACK_DUPLICATES, PASSIVE_ARGUMENTS, TEMPORARY_EXCHANGES, UNCOUNTED_RETURNS,
};
use crate::amqp::fault::Fault;
use crate::amqp::wire::Client;
use crate::amqp::{CHANNEL_MAX, Config, FRAME_MAX_BYTES, LivePrefetch, RABBITMQ_VERSION};
use crate::engine::access::User;
use crate::engine::events::{Actor, Event};
use crate::error::Error;
use crate::message::{Table, TableBytes, Value};
use crate::session::{self, ClientProperties, ConnectionInfo, ConnectionState, Pending, Session};
use crate::sync::Counter;

/// Old releases of py-amqp name 0-9 and then speak 0-9-1, which RabbitMQ lets them do.
const KNOWN_HEADERS: [[u8; 8]; 2] = [PROTOCOL_HEADER, *b"AMQP\x01\x01\x00\x09"];
/// A connection keeps what its client says of itself, from before the login on.
const MAX_CLIENT_PROPERTY_BYTES: usize = 8 << 10;
const CAPABILITIES: [&str; 14] = [
    "publisher_confirms",
    "exchange_exchange_bindings",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "consumer_priorities",
    "authentication_failure_close",
    "per_consumer_qos",
    "direct_reply_to",
    UNCOUNTED_RETURNS,
    LIBRARY,
    NACK_DUPLICATES,
    PASSIVE_ARGUMENTS,
    TEMPORARY_EXCHANGES,
];

static SERVER_PROPERTIES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut encoded = Vec::new();
    Table::new()
        .with("capabilities", Table::from_iter(CAPABILITIES.map(|name| (name, true))))
        .with("cluster_name", "leveret")
        .with("copyright", "The Leveret contributors")
        .with("information", "Licensed under MIT or Apache-2.0")
        .with("platform", "Rust")
        .with("product", "Leveret")
        .with("version", RABBITMQ_VERSION)
        .with("leveret_version", env!("CARGO_PKG_VERSION"))
        .encode(&mut encoded);
    encoded
});

pub(super) struct Handshake {
    config: Arc<Config>,
    awaits: Awaits,
    client_properties: ClientProperties,
    mechanism: &'static str,
    channel_max: u16,
    /// Who the client is, whatever it says, if it runs in this process.
    vouched: Option<Arc<User>>,
}

enum Awaits {
    Header,
    StartOk,
    Login(Pending<Result<Arc<User>, Error>>),
    TuneOk(Arc<User>),
    Open(Arc<User>),
}

impl Handshake {
    pub(super) fn new(config: &Arc<Config>) -> Handshake {
        Handshake {
            config: Arc::clone(config),
            awaits: Awaits::Header,
            client_properties: ClientProperties::default(),
            mechanism: "",
            channel_max: CHANNEL_MAX,
            vouched: None,
        }
    }

    pub(super) fn is_checking_login(&self) -> bool {
        matches!(self.awaits, Awaits::Login(_))
    }

    /// When the client's time is up, if it starts at `now_ms`.
    pub(super) fn deadline_ms(&self, now_ms: u64) -> u64 {
        now_ms.saturating_add(u64::try_from(self.config.handshake_timeout.as_millis()).unwrap_or(u64::MAX))
    }

    /// Whether the client would understand a close with `code`.
    pub(super) fn understands_close(&self, code: ReplyCode, client: Client) -> bool {
        !matches!(self.awaits, Awaits::Header)
            && (code != ReplyCode::AccessRefused || client.wants_login_refusal)
    }

    /// Keeps what the client says of itself, and returns what follows from that.
    fn read_client_properties(&mut self, properties: TableBytes<'_>) -> Client {
        self.client_properties = ClientProperties::new(properties);
        let capabilities = properties.get("capabilities");
        let capabilities = capabilities.as_ref().and_then(Value::as_table);
        let can = |name: &str| capabilities.and_then(|table| table.get(name)?.as_bool()).unwrap_or(false);
        let is_py_amqp = self.client_properties.text("product") == Some("py-amqp");
        Client {
            wants_cancel_notices: can("consumer_cancel_notify"),
            wants_blocked_notices: can("connection.blocked"),
            wants_login_refusal: can("authentication_failure_close"),
            uncounted_returns: can(UNCOUNTED_RETURNS) && !can(LIBRARY),
            is_library: can(LIBRARY),
            nack_duplicates: can(NACK_DUPLICATES),
            live_prefetch: self.config.live_prefetch == LivePrefetch::Always
                || can(LIBRARY)
                || (self.config.live_prefetch == LivePrefetch::Auto && is_py_amqp),
            has_other_loops: self.config.has_other_loops,
        }
    }
}

/// The user and password in a login's response.
fn credentials(mechanism: &str, response: &[u8]) -> Option<(String, Vec<u8>)> {
    if mechanism == "PLAIN" {
        let mut parts = response.splitn(3, |byte| *byte == 0).skip(1);
        return Some((str::from_utf8(parts.next()?).ok()?.into(), parts.next()?.into()));
    }
    let fields = TableBytes(response);
    Some((fields.get("LOGIN")?.as_str()?.into(), fields.get("PASSWORD")?.as_bytes()?.into()))
}

fn not_allowed(text: std::fmt::Arguments<'_>) -> Fault {
    Fault::new(ReplyCode::NotAllowed, text)
}

impl Connection {
    /// Has the client logged in as `user`, whatever login it sends. Comes before any input.
    pub fn vouch_for(&mut self, user: Arc<User>) {
        if let Phase::Handshake(handshake) = &mut self.phase {
            handshake.vouched = Some(user);
        }
    }

    /// Takes the protocol header, or one frame.
    pub(super) fn receive_handshake(&mut self, rest: &mut &[u8]) -> Result<(), Fault> {
        let Phase::Handshake(handshake) = &mut self.phase else { return Ok(()) };
        if let Awaits::Header = handshake.awaits {
            if let Some(after) = KNOWN_HEADERS.iter().find_map(|header| rest.strip_prefix(header)) {
                (*rest, handshake.awaits) = (after, Awaits::StartOk);
                let mechanisms = self.mechanisms().join(" ");
                let (server_properties, mechanisms) = (TableBytes(&SERVER_PROPERTIES), mechanisms.as_bytes());
                self.wire.send(
                    0,
                    Method::ConnectionStart {
                        version_major: 0,
                        version_minor: 9,
                        server_properties,
                        mechanisms,
                        locales: b"en_US",
                    },
                );
            } else if !KNOWN_HEADERS.iter().any(|header| header.starts_with(rest)) {
                *rest = &[];
                self.wire.out.extend_from_slice(&PROTOCOL_HEADER);
                return Err(Fault::new(ReplyCode::FrameError, "the peer does not speak AMQP 0-9-1"));
            }
            return Ok(());
        }
        let Some((frame, length)) = Frame::parse(rest, self.wire.frame_max)? else { return Ok(()) };
        *rest = &rest[length..];
        match (frame.kind, frame.channel) {
            (FrameKind::Heartbeat, 0) => Ok(()),
            (FrameKind::Method, 0) => {
                let method = Method::parse(frame.payload)?;
                self.on_handshake_method(method).map_err(|fault| fault.of(method.ids()))
            }
            (_, channel) => Err(Fault::new(
                ReplyCode::ChannelError,
                format_args!("a frame on channel {channel} before the connection is open"),
            )),
        }
    }

    fn certificate_name(&self) -> Option<&String> {
        self.peer.tls.as_ref()?.certificate_name.as_ref()
    }

    fn mechanisms(&self) -> &'static [&'static str] {
        &["PLAIN", "AMQPLAIN", "EXTERNAL"][..2 + usize::from(self.certificate_name().is_some())]
    }

    fn on_handshake_method(&mut self, method: Method<'_>) -> Result<(), Fault> {
        let (offered, certified) = (self.mechanisms(), self.certificate_name().cloned());
        let Phase::Handshake(handshake) = &mut self.phase else { return Ok(()) };
        match (method, &handshake.awaits) {
            (Method::ConnectionStartOk { client_properties, mechanism, response, .. }, Awaits::StartOk) => {
                if client_properties.0.len() > MAX_CLIENT_PROPERTY_BYTES {
                    return Err(not_allowed(format_args!(
                        "the client's properties take more than {MAX_CLIENT_PROPERTY_BYTES} bytes"
                    )));
                }
                self.wire.client = handshake.read_client_properties(client_properties);
                let unknown = || {
                    Fault::new(
                        ReplyCode::CommandInvalid,
                        format_args!("unknown authentication mechanism '{}'", mechanism.escape_ascii()),
                    )
                };
                handshake.mechanism =
                    offered.iter().find(|name| name.as_bytes() == mechanism).ok_or_else(unknown)?;
                if let Some(user) = handshake.vouched.take() {
                    handshake.awaits = Awaits::Login(Box::pin(std::future::ready(Ok(user))));
                    return self.poll_login();
                }
                let (core, is_loopback) = (Arc::clone(&self.core), self.peer.is_loopback());
                let (name, password) = match certified.filter(|_| handshake.mechanism == "EXTERNAL") {
                    Some(name) => (name, None),
                    None => {
                        let (name, password) = credentials(handshake.mechanism, response).unwrap_or_default();
                        (name, Some(password))
                    }
                };
                let client = Actor { user: name.into(), address: self.peer.remote };
                handshake.awaits = Awaits::Login(Box::pin(async move {
                    let login = match password {
                        Some(password) => core.access.login(&client.user, &password, is_loopback).await,
                        None => core.access.admit(&client.user, is_loopback),
                    };
                    login.inspect_err(|cause| core.access.record_refusal(client, "AMQP 0-9-1", cause))
                }));
                self.poll_login()
            }
            (Method::ConnectionTuneOk { channel_max, frame_max, heartbeat }, Awaits::TuneOk(user)) => {
                // Zero leaves it to the server.
                let frame_max = if frame_max == 0 { FRAME_MAX_BYTES } else { frame_max as usize };
                if !(MIN_FRAME_BYTES..=FRAME_MAX_BYTES).contains(&frame_max) {
                    return Err(not_allowed(format_args!(
                        "negotiated frame_max = {frame_max} is not from {MIN_FRAME_BYTES} to {FRAME_MAX_BYTES}"
                    )));
                }
                if channel_max > CHANNEL_MAX {
                    return Err(not_allowed(format_args!(
                        "negotiated channel_max = {channel_max} is higher than the maximum allowed value ({CHANNEL_MAX})"
                    )));
                }
                handshake.channel_max = if channel_max == 0 { CHANNEL_MAX } else { channel_max };
                (self.wire.frame_max, self.heartbeat_ms) = (frame_max, u64::from(heartbeat) * 1000);
                handshake.awaits = Awaits::Open(Arc::clone(user));
                Ok(())
            }
            (Method::ConnectionOpen { virtual_host }, Awaits::Open(user)) => {
                let user = Arc::clone(user);
                self.open(&String::from_utf8_lossy(virtual_host), &user)
            }
            (Method::ConnectionClose { .. }, _) => {
                self.tear_down(Phase::Leaving);
                Ok(())
            }
            _ => Err(Fault::new(
                ReplyCode::CommandInvalid,
                format_args!("unexpected method '{}' while the connection opens", method.name()),
            )),
        }
    }

    pub(super) fn poll_login(&mut self) -> Result<(), Fault> {
        let Phase::Handshake(handshake) = &mut self.phase else { return Ok(()) };
        let Awaits::Login(login) = &mut handshake.awaits else { return Ok(()) };
        let Poll::Ready(user) = login.as_mut().poll(&mut Context::from_waker(&self.waker)) else {
            return Ok(());
        };
        let mechanism = handshake.mechanism;
        let refused = |cause: Error| {
            let text = format!("Login was refused using authentication mechanism {mechanism}: {cause}");
            Fault::new(ReplyCode::AccessRefused, text).of((0, 0))
        };
        handshake.awaits = Awaits::TuneOk(user.map_err(refused)?);
        // The wait for the check was no delay of the client's.
        self.deadline_ms = handshake.deadline_ms(self.wire.now_ms);
        let (frame_max, heartbeat) = (FRAME_MAX_BYTES as u32, handshake.config.heartbeat_s);
        self.wire.send(0, Method::ConnectionTune { channel_max: CHANNEL_MAX, frame_max, heartbeat });
        Ok(())
    }

    fn open(&mut self, name: &str, user: &User) -> Result<(), Fault> {
        let Phase::Handshake(handshake) = &mut self.phase else { return Ok(()) };
        let refused = |cause: Error| {
            let client = Actor { user: Arc::clone(&user.name), address: self.peer.remote };
            let event = Event::new("connection.refused").named(&self.peer.name()).with("vhost", name);
            self.core.events.record(event.by(Some(client)).refusal(&cause, false));
            Fault::new(ReplyCode::NotAllowed, cause)
        };
        let (vhost, user) = session::enter(&self.core, user, name).map_err(refused)?;
        vhost.ended().cloned().map_or(Ok(()), Err)?;
        let info = ConnectionInfo {
            id: self.core.services.ids.add(1),
            name: self.peer.name().into(),
            peer: self.peer.clone(),
            user: Arc::clone(&user.name),
            vhost: Arc::clone(&vhost.name),
            mechanism: handshake.mechanism,
            client_properties: std::mem::take(&mut handshake.client_properties),
            connected_at_ms: self.core.services.clock.wall_us() / 1000,
            heartbeat_s: (self.heartbeat_ms / 1000) as u16,
            frame_max: self.wire.frame_max,
            channel_max: handshake.channel_max,
            received_bytes: Counter::default(),
            sent_bytes: Counter::default(),
            state: ConnectionState::new(self.waker.clone()),
        };
        let limit = handshake.config.max_connections;
        let mut session =
            Session::open(&self.core, &self.registry, (vhost, user), info, limit).map_err(refused)?;
        session.intake.allow_delays(self.wire.client.is_library);
        self.phase = Phase::Running(Running::new(session, self.wire.now_ms));
        self.wire.send(0, Method::ConnectionOpenOk);
        Ok(())
    }
}
