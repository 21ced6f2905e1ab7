//! Connections and channels. A user sees and closes their own; a monitor sees all, and an administrator
//! closes any.

use std::borrow::Cow;
use std::future::ready;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use super::consumers::{self, channel_name};
use crate::engine::access::Role;
use crate::management::app::App;
use crate::management::call::Call;
use crate::management::failure::{Failure, OrMissing, Reply, done};
use crate::management::fields::from_table;
use crate::management::json;
use crate::management::listing::{self, Item, Listing};
use crate::management::rates::{Kind, Rated, Subject};
use crate::management::stats;
use crate::message::wire::MAX_SHORT_BYTES;
use crate::session::{ChannelInfo, ConnectionInfo, Flow};

struct ChannelRow(Arc<ConnectionInfo>, Arc<ChannelInfo>);

impl Item for Arc<ConnectionInfo> {
    fn name(&self) -> Option<Cow<'_, str>> {
        Some(Cow::Borrowed(&self.name))
    }

    fn other_names(&self) -> Vec<&str> {
        let said = ["connection_name", "product"].map(|key| self.client_properties.text(key));
        said.into_iter().flatten().chain([&*self.user]).collect()
    }
}

impl Item for ChannelRow {
    fn name(&self) -> Option<Cow<'_, str>> {
        Some(channel_name(&self.0, &self.1).into())
    }
}

pub async fn list(call: Call) -> Reply {
    let listing = Listing::of(&call)?;
    let selection = listing.select(|| named(&call)).await?;
    prime_connections(&call.app, listing.candidates(&selection)).await;
    listing.reply(&selection, |at| ready(Some(describe(&call.app, &selection.items[at])))).await
}

pub async fn get(call: Call) -> Reply {
    let found = named(&call)?;
    prime_connections(&call.app, &found).await;
    listing::one(&call, describe(&call.app, found.first().or_missing()?)).await
}

pub async fn consumers(call: Call) -> Reply {
    let connection = named(&call)?.pop().or_missing()?;
    let vhosts = [call.core().vhosts.get(&connection.vhost).or_missing()?];
    let is_own = |spec: &_| consumers::channel_of(spec).is_some_and(|it| it.connection_id == connection.id);
    consumers::list_some(&call, &vhosts, is_own).await
}

/// Only a connection of AMQP 1.0 has sessions.
pub async fn sessions(call: Call) -> Reply {
    named(&call)?;
    Err(Failure::bad_request("connection does not use AMQP 1.0"))
}

pub async fn close(call: Call) -> Reply {
    let connections = named(&call)?;
    if !call.user.has_role(Role::Administrator) && connections.iter().any(|it| it.user != call.user.name) {
        return Err(Failure::no_right("Not administrator user"));
    }
    let reason = call.headers.get("x-reason").map(|reason| String::from_utf8_lossy(reason.as_bytes()));
    let reason = reason.as_deref().unwrap_or("Closed via management plugin");
    for connection in connections {
        let shown = &reason[..reason.floor_char_boundary(MAX_SHORT_BYTES)];
        call.core().events.record(connection.event("connection.forced").with("reason", shown));
        connection.close(reason);
    }
    done()
}

pub async fn channels(call: Call) -> Reply {
    let rows_of =
        |it: Arc<ConnectionInfo>| it.channels().into_iter().map(move |own| ChannelRow(Arc::clone(&it), own));
    let listing = Listing::of(&call)?;
    let selection = listing.select(|| Ok(named(&call)?.into_iter().flat_map(rows_of).collect())).await?;
    prime_channels(&call.app, listing.candidates(&selection)).await;
    let row = |at: usize| {
        let ChannelRow(connection, channel) = &selection.items[at];
        ready(Some(describe_channel(&call.app, connection, channel)))
    };
    listing.reply(&selection, row).await
}

pub async fn channel(call: Call) -> Reply {
    let (app, name) = (&call.app, call.named("channel"));
    let (connection_name, _) = name.rsplit_once(" (").or_missing()?;
    let connection =
        app.registry.connections().into_iter().find(|it| *it.name == *connection_name).or_missing()?;
    check_visible(&call, &connection.user)?;
    let channel =
        connection.channels().into_iter().find(|it| channel_name(&connection, it) == name).or_missing()?;
    prime_channels(app, &[ChannelRow(Arc::clone(&connection), Arc::clone(&channel))]).await;
    let vhosts = [app.core.vhosts.get(&connection.vhost).or_missing()?];
    let (own, _reservation) = consumers::gather(app, &vhosts, consumers::DETAILS_BYTES, |spec| {
        consumers::channel_of(spec).is_some_and(|origin| std::ptr::eq(origin, &*channel))
    })
    .await?;
    let details = own.iter().map(|(queue, consumer)| consumers::describe(app, queue, consumer)).collect();
    let described =
        json::Channel { consumer_details: Some(details), ..describe_channel(app, &connection, &channel) };
    listing::one(&call, described).await
}

/// How many connections and channels the user can see.
pub fn totals(call: &Call) -> Result<(u64, u64), Failure> {
    let all = named(call)?;
    Ok((all.len() as u64, all.iter().map(|connection| connection.channel_count() as u64).sum()))
}

fn check_visible(call: &Call, user: &str) -> Result<(), Failure> {
    if *call.user.name == *user || call.user.has_role(Role::Monitoring) {
        return Ok(());
    }
    Err(Failure::no_right("User not authorised to access object"))
}

/// The connections that the user can see, narrowed to the virtual host, user or name in the path.
fn named(call: &Call) -> Result<Vec<Arc<ConnectionInfo>>, Failure> {
    let mut all = call.app.registry.connections();
    if let Some(name) = call.param("connection") {
        all.retain(|connection| *connection.name == *name);
        check_visible(call, &all.first().or_missing()?.user)?;
    } else if let Some(user) = call.param("user") {
        check_visible(call, user)?;
        all.retain(|connection| *connection.user == *user);
    } else if call.param("vhost").is_some() {
        let vhost = call.vhost()?;
        all.retain(|connection| connection.vhost == vhost.name);
    }
    let sees_all = call.user.has_role(Role::Monitoring);
    all.retain(|connection| sees_all || connection.user == call.user.name);
    Ok(all)
}

fn host(addr: SocketAddr) -> String {
    addr.ip().to_canonical().to_string()
}

fn state(connection: &ConnectionInfo) -> &'static str {
    match connection.flow() {
        Flow::Running => "running",
        Flow::Paced => "flow",
        Flow::Blocked => "blocked",
    }
}

/// The bytes that a connection has received and sent.
fn octets(app: &App, connection: &ConnectionInfo) -> [Rated; 2] {
    let bytes = [connection.received_bytes.get(), connection.sent_bytes.get()];
    app.rates.observe(Subject::Connection(connection.id), Instant::now(), bytes)
}

/// The messages that a channel has published, had confirmed, had returned, been delivered and acked.
fn traffic(app: &App, channel: &ChannelInfo) -> [Rated; 5] {
    let counts =
        [&channel.published, &channel.confirmed, &channel.returned, &channel.delivered, &channel.acked];
    let subject = Subject::Channel(channel.connection_id, channel.number);
    let rated = app.rates.observe(subject, Instant::now(), counts.map(|count| count.get()));
    // A channel that is opened again under the same number starts from zero.
    rated.map(|it| Rated { rate: it.rate.map(|rate| rate.max(0.0)), ..it })
}

async fn prime_connections(app: &App, rows: &[Arc<ConnectionInfo>]) {
    let observe = |at: usize| ready(Rated::are_measured(&octets(app, &rows[at])));
    stats::prime_rates(app, Kind::Connections, rows.len(), observe).await;
}

async fn prime_channels(app: &App, rows: &[ChannelRow]) {
    let observe = |at: usize| ready(Rated::are_measured(&traffic(app, &rows[at].1)));
    stats::prime_rates(app, Kind::Channels, rows.len(), observe).await;
}

fn describe(app: &App, connection: &ConnectionInfo) -> json::Connection {
    let (peer, tls) = (&connection.peer, connection.peer.tls.as_ref());
    let [received, sent] = octets(app, connection);
    let own_name = connection.client_properties.text("connection_name");
    json::Connection {
        name: connection.name.to_string(),
        vhost: connection.vhost.to_string(),
        user: connection.user.to_string(),
        node: app.node.clone(),
        kind: "network".into(),
        protocol: "AMQP 0-9-1".into(),
        state: state(connection).into(),
        host: host(peer.local),
        port: peer.local.port(),
        peer_host: host(peer.remote),
        peer_port: peer.remote.port(),
        auth_mechanism: connection.mechanism.into(),
        ssl: tls.is_some(),
        ssl_protocol: tls.map(|tls| tls.protocol.clone()),
        ssl_cipher: tls.map(|tls| tls.cipher.clone()),
        peer_cert_subject: tls.and_then(|tls| tls.certificate_name.clone()),
        connected_at: connection.connected_at_ms,
        timeout: connection.heartbeat_s,
        frame_max: connection.frame_max as u64,
        channel_max: connection.channel_max,
        channels: connection.channel_count() as u64,
        client_properties: from_table(&connection.client_properties.decode()),
        user_provided_name: own_name.map(String::from),
        octets: json::Octets::default().recv_oct(received).send_oct(sent),
    }
}

fn describe_channel(app: &App, connection: &ConnectionInfo, channel: &ChannelInfo) -> json::Channel {
    let [published, confirmed, returned, delivered, acked] = traffic(app, channel);
    let remote = connection.peer.remote;
    json::Channel {
        name: channel_name(connection, channel),
        number: channel.number,
        vhost: connection.vhost.to_string(),
        user: connection.user.to_string(),
        node: app.node.clone(),
        state: state(connection).into(),
        connection_details: json::ConnectionDetails {
            name: connection.name.to_string(),
            peer_host: host(remote),
            peer_port: remote.port(),
        },
        confirm: channel.confirms.get().is_some(),
        transactional: channel.transactional.get().is_some(),
        prefetch_count: channel.prefetch.get(),
        global_prefetch_count: channel.global_prefetch.get(),
        consumer_count: channel.consumers.get(),
        messages_unacknowledged: channel.unacked.get(),
        messages_unconfirmed: channel.unconfirmed.get(),
        message_stats: json::ChannelStats::default()
            .publish(published)
            .confirm(confirmed)
            .return_unroutable(returned)
            .deliver_get(delivered)
            .ack(acked),
        consumer_details: None,
    }
}
