//! What other threads may know of a server's connections and channels, and a way to close one.
//!
//! A connection's own thread writes the counters, with plain stores.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use super::large_bodies::LargeBodies;
use super::sizes::SizeHistogram;
use crate::engine::events::{Actor, Event};
use crate::error::{Error, ErrorKind};
use crate::message::{Table, TableBytes};
use crate::sync::{Counter, Latch, lock};

/// The connections of one server that have opened a virtual host.
#[derive(Default)]
pub struct Registry {
    open: Mutex<BTreeMap<u64, Arc<ConnectionInfo>>>,
    /// Connections so far.
    pub connections_opened: Counter,
    /// Channels so far.
    pub channels_opened: Counter,
    /// The sizes of the bodies published so far.
    pub body_sizes: SizeHistogram,
    pub(super) large_bodies: LargeBodies,
    /// The part of [`confirm_totals`](Registry::confirm_totals) that closed channels have left.
    closed_published: Counter,
    closed_confirmed: Counter,
}

/// The two ends of a socket.
#[derive(Clone, Debug)]
pub struct Peer {
    /// The client's end.
    pub remote: SocketAddr,
    /// The server's end.
    pub local: SocketAddr,
    /// Set once a TLS handshake is done.
    pub tls: Option<TlsFacts>,
}

/// What a TLS handshake agreed on.
#[derive(Clone, Debug)]
pub struct TlsFacts {
    /// Such as `tlsv1.3`.
    pub protocol: String,
    /// The cipher suite.
    pub cipher: String,
    /// The user that the client's certificate names, if it showed one.
    pub certificate_name: Option<String>,
}

/// One connection.
pub struct ConnectionInfo {
    /// Never used again. Exclusive queues name their owner by it.
    pub id: u64,
    /// `client:port -> server:port`.
    pub name: Arc<str>,
    /// Its socket.
    pub peer: Peer,
    /// Who logged in.
    pub user: Arc<str>,
    /// The virtual host.
    pub vhost: Arc<str>,
    /// `PLAIN`, `AMQPLAIN` or `EXTERNAL`.
    pub mechanism: &'static str,
    /// What the client said of itself.
    pub client_properties: ClientProperties,
    /// In milliseconds since 1970.
    pub connected_at_ms: u64,
    /// As agreed. Zero for none.
    pub heartbeat_s: u16,
    /// As agreed.
    pub frame_max: usize,
    /// As agreed.
    pub channel_max: u16,
    /// Bytes read.
    pub received_bytes: Counter,
    /// Bytes written.
    pub sent_bytes: Counter,
    /// What is reached through methods.
    pub state: ConnectionState,
}

/// What a client has said of itself. It stays encoded, as that takes a quarter of the memory.
#[derive(Default)]
pub struct ClientProperties(Box<[u8]>);

impl ClientProperties {
    /// Keeps a copy of `entries`.
    pub fn new(entries: TableBytes<'_>) -> ClientProperties {
        ClientProperties(entries.0.into())
    }

    /// All of them, or none if they are malformed.
    pub fn decode(&self) -> Table {
        Table::decode(&self.0).unwrap_or_default()
    }

    /// The one called `name`, if it is text.
    pub fn text(&self, name: &str) -> Option<&str> {
        let [b'S', _, _, _, _, text @ ..] = TableBytes(&self.0).find(name)? else { return None };
        str::from_utf8(text).ok()
    }
}

/// The part of a [`ConnectionInfo`] that its session and other threads change.
pub struct ConnectionState {
    /// A [`Flow`].
    flow: Counter,
    channels: Mutex<BTreeMap<u16, Arc<ChannelInfo>>>,
    close_request: Latch<String>,
    waker: Waker,
}

/// Whether a connection's publishes are being taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// They are.
    Running,
    /// They wait a moment for a queue or the disk to catch up.
    Paced,
    /// They are held by an alarm.
    Blocked,
}

/// One channel. Its consumers have it as their `ConsumerSpec::origin`.
#[derive(Default)]
pub struct ChannelInfo {
    /// Its connection's id.
    pub connection_id: u64,
    /// Its number.
    pub number: u16,
    /// Messages published.
    pub published: Counter,
    /// Publishes that were acked.
    pub confirmed: Counter,
    /// Publishes that wait for their verdict.
    pub unconfirmed: Counter,
    /// Mandatory messages that were returned.
    pub returned: Counter,
    /// Deliveries and fetches.
    pub delivered: Counter,
    /// Deliveries that were acked.
    pub acked: Counter,
    /// Deliveries that are not settled.
    pub unacked: Counter,
    /// Consumers.
    pub consumers: Counter,
    /// The prefetch of each new consumer.
    pub prefetch: Counter,
    /// The prefetch that its consumers share.
    pub global_prefetch: Counter,
    /// Set once it is in confirm mode.
    pub confirms: Latch<()>,
    /// Set once it is transactional.
    pub transactional: Latch<()>,
}

impl Registry {
    /// The open connections, oldest first.
    pub fn connections(&self) -> Vec<Arc<ConnectionInfo>> {
        lock(&self.open).values().cloned().collect()
    }

    /// The open connection with that id.
    pub fn connection(&self, id: u64) -> Option<Arc<ConnectionInfo>> {
        lock(&self.open).get(&id).cloned()
    }

    /// Of channels in confirm mode, open or closed: how many messages they have published, and how many of
    /// those were acked.
    pub fn confirm_totals(&self) -> (u64, u64) {
        let open = lock(&self.open);
        let channels =
            open.values().flat_map(|info| info.channels()).filter(|it| it.confirms.get().is_some());
        channels
            .fold((self.closed_published.get(), self.closed_confirmed.get()), |(published, confirmed), it| {
                (published + it.published.get(), confirmed + it.confirmed.get())
            })
    }

    pub(super) fn add(&self, info: &Arc<ConnectionInfo>, limit: u64) -> Result<(), Error> {
        let mut open = lock(&self.open);
        if open.len() as u64 >= limit {
            let text = format!("connection refused: node connection limit ({limit}) is reached");
            return Err(Error::new(ErrorKind::ResourceLimit, text));
        }
        self.connections_opened.add(1);
        open.insert(info.id, Arc::clone(info));
        Ok(())
    }

    pub(super) fn remove(&self, info: &ConnectionInfo) {
        lock(&self.open).remove(&info.id);
    }

    pub(super) fn add_channel(&self, info: &ConnectionInfo, number: u16) -> Arc<ChannelInfo> {
        let channel = Arc::new(ChannelInfo { connection_id: info.id, number, ..ChannelInfo::default() });
        lock(&info.state.channels).insert(number, Arc::clone(&channel));
        self.channels_opened.add(1);
        channel
    }

    pub(super) fn remove_channel(&self, info: &ConnectionInfo, number: u16) {
        // Under this lock, `confirm_totals` counts the channel exactly once.
        let _open = lock(&self.open);
        if let Some(channel) = lock(&info.state.channels).remove(&number)
            && channel.confirms.get().is_some()
        {
            self.closed_published.add(channel.published.get());
            self.closed_confirmed.add(channel.confirmed.get());
        }
    }
}

impl ConnectionState {
    /// For a new connection, which `waker` wakes when it is to close.
    pub fn new(waker: Waker) -> ConnectionState {
        ConnectionState {
            flow: Counter::default(),
            channels: Mutex::default(),
            close_request: Latch::default(),
            waker,
        }
    }
}

impl ConnectionInfo {
    /// Its client.
    pub fn actor(&self) -> Actor {
        Actor { user: Arc::clone(&self.user), address: self.peer.remote }
    }

    /// An event that describes it.
    pub fn event(&self, kind: &'static str) -> Event {
        let own_name = self.client_properties.text("connection_name");
        let event = Event::new(kind)
            .named(&self.name)
            .with("vhost", &*self.vhost)
            .with("user", &*self.user)
            .with("auth_mechanism", self.mechanism)
            .with("ssl", self.peer.tls.is_some());
        own_name.into_iter().fold(event, |event, name| event.with("user_provided_name", name))
    }

    /// Its open channels, by number.
    pub fn channels(&self) -> Vec<Arc<ChannelInfo>> {
        lock(&self.state.channels).values().cloned().collect()
    }

    /// How many channels are open.
    pub fn channel_count(&self) -> usize {
        lock(&self.state.channels).len()
    }

    /// Whether its publishes are being taken.
    pub fn flow(&self) -> Flow {
        [Flow::Running, Flow::Paced, Flow::Blocked][self.state.flow.get() as usize]
    }

    pub(super) fn set_flow(&self, flow: Flow) {
        self.state.flow.set(flow as u64);
    }

    /// Asks the connection's own thread to close it, and to give the client `reason`.
    pub fn close(&self, reason: &str) {
        self.state.close_request.set(reason.into());
        self.state.waker.wake_by_ref();
    }

    /// The reason that was given to [`close`](ConnectionInfo::close), if that was called.
    #[inline]
    pub fn close_request(&self) -> Option<&String> {
        self.state.close_request.get()
    }
}

impl Peer {
    /// `client:port -> server:port`.
    pub fn name(&self) -> String {
        format!("{} -> {}", self.remote, self.local)
    }

    /// Whether the client is on this machine.
    pub fn is_loopback(&self) -> bool {
        self.remote.ip().to_canonical().is_loopback()
    }
}
