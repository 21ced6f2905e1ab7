//! Connections and channels. A user sees and closes their own; a monitor sees all, and an administrator
//! closes any.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use serde_json::{Value as Json, json};

use super::queues::describe_consumer;
use crate::amqp::{ChannelInfo, ConnectionInfo, Flow};
use crate::dispatch::ConsumerSpec;
use crate::engine::access::Role;
use crate::management::call::Call;
use crate::management::failure::{Failure, OrMissing, Reply, done};
use crate::management::fields::{from_table, merged};
use crate::management::listing::{self, Listing};
use crate::management::rates::{Rated, Subject, with_details};
use crate::management::stats;

pub async fn list(call: Call) -> Reply {
    let (listing, mut all) = (Listing::of(&call)?, named(&call)?);
    let total = all.len();
    all.retain(|connection| listing.admits(&connection.name));
    listing.reply(total, &all, |connection, _| describe(&call, connection))
}

pub async fn get(call: Call) -> Reply {
    listing::one(&call, describe(&call, named(&call)?.first().or_missing()?))
}

pub async fn close(call: Call) -> Reply {
    let connections = named(&call)?;
    if !call.user.has_role(Role::Administrator) && connections.iter().any(|it| it.user != call.user.name) {
        return Err(Failure::no_right("Not administrator user"));
    }
    let reason = call.headers.get("x-reason").map(|reason| String::from_utf8_lossy(reason.as_bytes()));
    connections.iter().for_each(|it| it.close(reason.as_deref().unwrap_or("Closed via management plugin")));
    done()
}

pub async fn channels(call: Call) -> Reply {
    let (listing, connections) = (Listing::of(&call)?, named(&call)?);
    let mut all: Vec<(&ConnectionInfo, Arc<ChannelInfo>)> = connections
        .iter()
        .flat_map(|it| it.channels().into_iter().map(move |channel| (&**it, channel)))
        .collect();
    let total = all.len();
    all.retain(|(connection, channel)| listing.admits(&channel_name(connection, channel)));
    listing.reply(total, &all, |(connection, channel), _| describe_channel(&call, connection, channel))
}

pub async fn channel(call: Call) -> Reply {
    let name = call.named("channel");
    let mut connections = call.broker.registry.connections().into_iter();
    let connection: Arc<ConnectionInfo> = connections
        .find(|it| name.rsplit_once(" (").is_some_and(|(own, _)| *own == *it.name))
        .or_missing()?;
    check_visible(&call, &connection.user)?;
    let channel =
        connection.channels().into_iter().find(|it| channel_name(&connection, it) == name).or_missing()?;
    let is_own = |spec: &ConsumerSpec| origin(spec).is_some_and(|origin| std::ptr::eq(origin, &*channel));
    let mut queues = stats::queues_of(&[call.core().vhosts.get(&connection.vhost).or_missing()?]);
    queues.retain(|(_, declared)| declared.queue.consumers().iter().any(|link| is_own(&link.spec)));
    let mut consumers: Vec<Json> = Vec::new();
    for sample in stats::read(&queues).await {
        let own = sample.stats.consumers.iter().filter(|consumer| is_own(&consumer.link.spec));
        consumers.extend(own.map(|consumer| describe_consumer(&call, &sample, consumer)));
    }
    listing::one(
        &call,
        merged(describe_channel(&call, &connection, &channel), json!({ "consumer_details": consumers })),
    )
}

/// How many connections and channels the user can see.
pub fn totals(call: &Call) -> Result<(usize, usize), Failure> {
    let all = named(call)?;
    Ok((all.len(), all.iter().map(|connection| connection.channels().len()).sum()))
}

/// The channel of a consumer. One in the library has none, and gets the same fields with nothing in them.
pub fn channel_details(call: &Call, spec: &ConsumerSpec) -> Json {
    let found = origin(spec)
        .and_then(|channel| Some((call.broker.registry.connection(channel.connection_id)?, channel)));
    let Some((connection, channel)) = found else {
        return json!({
            "name": "", "number": 0, "connection_name": "", "user": "", "peer_host": "", "peer_port": 0,
            "node": call.app.node,
        });
    };
    json!({
        "name": channel_name(&connection, channel),
        "number": channel.number,
        "connection_name": &*connection.name,
        "user": &*connection.user,
        "peer_host": host(connection.peer.remote),
        "peer_port": connection.peer.remote.port(),
        "node": call.app.node,
    })
}

fn origin(spec: &ConsumerSpec) -> Option<&ChannelInfo> {
    spec.origin.as_deref()?.downcast_ref()
}

fn check_visible(call: &Call, user: &str) -> Result<(), Failure> {
    if *call.user.name == *user || call.user.has_role(Role::Monitoring) {
        return Ok(());
    }
    Err(Failure::no_right("User not authorised to access object"))
}

/// The connections that the user can see, narrowed to the virtual host, user or name in the path.
fn named(call: &Call) -> Result<Vec<Arc<ConnectionInfo>>, Failure> {
    let mut all = call.broker.registry.connections();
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

fn channel_name(connection: &ConnectionInfo, channel: &ChannelInfo) -> String {
    format!("{} ({})", connection.name, channel.number)
}

fn state(connection: &ConnectionInfo) -> &'static str {
    match connection.flow() {
        Flow::Running => "running",
        Flow::Paced => "flow",
        Flow::Blocked => "blocked",
    }
}

fn describe(call: &Call, connection: &ConnectionInfo) -> Json {
    let (peer, tls) = (&connection.peer, connection.peer.tls.as_ref());
    let bytes = [connection.received_bytes.get(), connection.sent_bytes.get()];
    let rated = call.app.rates.observe(Subject::Connection(connection.id), Instant::now(), bytes);
    let mut facts = json!({
        "name": &*connection.name,
        "vhost": &*connection.vhost,
        "user": &*connection.user,
        "node": call.app.node,
        "type": "network",
        "protocol": "AMQP 0-9-1",
        "state": state(connection),
        "host": host(peer.local),
        "port": peer.local.port(),
        "peer_host": host(peer.remote),
        "peer_port": peer.remote.port(),
        "auth_mechanism": connection.mechanism,
        "ssl": tls.is_some(),
        "ssl_protocol": tls.map(|tls| &tls.protocol),
        "ssl_cipher": tls.map(|tls| &tls.cipher),
        "peer_cert_subject": tls.and_then(|tls| tls.certificate_name.as_ref()),
        "connected_at": connection.connected_at_ms,
        "timeout": connection.heartbeat_s,
        "frame_max": connection.frame_max,
        "channel_max": connection.channel_max,
        "channels": connection.channels().len(),
        "client_properties": from_table(&connection.client_properties),
    });
    if let Some(name) = connection.client_properties.get("connection_name").and_then(|name| name.as_str()) {
        facts["user_provided_name"] = name.into();
    }
    merged(facts, with_details(["recv_oct", "send_oct"].into_iter().zip(rated)))
}

fn describe_channel(call: &Call, connection: &ConnectionInfo, channel: &ChannelInfo) -> Json {
    let names = ["publish", "confirm", "return_unroutable", "deliver_get", "ack"];
    let counts =
        [&channel.published, &channel.confirmed, &channel.returned, &channel.delivered, &channel.acked];
    let subject = Subject::Channel(connection.id, channel.number);
    let rated = call.app.rates.observe(subject, Instant::now(), counts.map(|count| count.get()));
    // A channel that is opened again under the same number starts from zero.
    let rated = rated.map(|it| Rated { rate: it.rate.max(0.0), ..it });
    let remote = connection.peer.remote;
    json!({
        "name": channel_name(connection, channel),
        "number": channel.number,
        "vhost": &*connection.vhost,
        "user": &*connection.user,
        "node": call.app.node,
        "state": state(connection),
        "connection_details": { "name": &*connection.name, "peer_host": host(remote), "peer_port": remote.port() },
        "confirm": channel.confirms.get().is_some(),
        "transactional": channel.transactional.get().is_some(),
        "prefetch_count": channel.prefetch.get(),
        "global_prefetch_count": channel.global_prefetch.get(),
        "consumer_count": channel.consumers.get(),
        "messages_unacknowledged": channel.unacked.get(),
        "messages_unconfirmed": channel.unconfirmed.get(),
        "message_stats": with_details(names.into_iter().zip(rated)),
    })
}
