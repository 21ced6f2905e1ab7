//! Takes a node's AMQP clients. The leader hands each to its event loops. A follower ends the client's TLS and relays
//! its bytes, after a header with its address and the name in its certificate.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::FusedFuture;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::os::Purpose;
use super::port::{Warnings, next_socket};
use super::{Cluster, HOLD};
use crate::amqp::relay::{self, Downstream};
use crate::cluster::machine::{Client, Serving, Stream};
use crate::cluster::node::{Door, Leader};
use crate::cluster::raft::protocol::{Hello, MAX_FRAME_BYTES, Relayed, Reply, receive, send, within};
use crate::server::Accepted;
use crate::server::tls::{Tls, explained, facts_of};

/// The pause before a leader that could not be reached is tried again.
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// For a client's TLS handshake.
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(10);
/// For a client to take its last frames and hang up.
const FAREWELL_PATIENCE: Duration = Duration::from_secs(1);
/// For it to answer a close, before it is shown the end of its input.
const CLOSE_PAUSE: Duration = Duration::from_millis(50);
/// The least that is read from the leader at once. An idle relay keeps no more, and a busy one up to the second.
const MIN_READ_BYTES: usize = 2 << 10;
const MAX_READ_BYTES: usize = 64 << 10;

/// The way to the leader.
pub enum Reached {
    /// It is this node.
    Here(Arc<dyn Serving>),
    /// A link that carries the client's bytes from now on.
    There(Box<dyn Stream>, Leader),
}

/// The clients that are being held or relayed.
pub(super) struct Clients {
    open: Arc<Semaphore>,
    limit: u32,
    warnings: Warnings,
}

/// A client that may have to be relayed.
pub(super) trait Describe {
    /// What the leader is to know of it. `None` if it has gone.
    fn describe(&mut self) -> impl Future<Output = Option<Relayed>> + Send;
}

/// A client's socket, which has TLS around it once it is to be relayed.
struct Visitor {
    plain: Option<TcpStream>,
    tls: Option<Tls>,
    opened: Option<(Box<dyn Stream>, Relayed)>,
}

impl Clients {
    pub(super) fn new(limit: usize) -> Clients {
        let limit = limit.clamp(1, 1 << 24);
        Clients { open: Arc::new(Semaphore::new(limit)), limit: limit as u32, warnings: Warnings::default() }
    }

    /// For a node that has stopped: gives its clients a moment to hear so.
    pub(super) async fn wait_for_farewells(&self) {
        drop(timeout(FAREWELL_PATIENCE, self.open.acquire_many(self.limit)).await);
    }
}

pub(super) async fn accept(
    cluster: Arc<Cluster>,
    listener: TcpListener,
    tls: Option<Tls>,
    clients: Arc<Clients>,
) {
    loop {
        let (socket, _) = next_socket(&listener, &clients.warnings).await;
        if cluster.node.is_stopping() {
            return;
        }
        let Ok(permit) = Arc::clone(&clients.open).try_acquire_owned() else {
            let limit = clients.limit;
            clients.warnings.warn(format_args!(
                "cannot accept connections: this node relays {limit}, which is the limit"
            ));
            continue;
        };
        let (cluster, visitor) =
            (Arc::clone(&cluster), Visitor { plain: Some(socket), tls: tls.clone(), opened: None });
        tokio::spawn(async move { drop((admit(&cluster, visitor).await, permit)) });
    }
}

/// The door, as soon as it is not shut. `None` if it still is at `deadline`, or the node is stopping.
pub(super) async fn wait_until_open(cluster: &Cluster, deadline: Instant) -> Option<Door> {
    let mut doors = cluster.node.door.subscribe();
    let open = doors.wait_for(|door| door.leader().is_some() || cluster.node.is_stopping());
    Some(timeout_at(deadline, open).await.ok()?.ok()?.clone()).filter(|door| door.leader().is_some())
}

/// Finds the leader for `client`.
pub(super) async fn reach(
    cluster: &Cluster,
    deadline: Instant,
    client: &mut impl Describe,
) -> Option<Reached> {
    loop {
        match wait_until_open(cluster, deadline).await? {
            Door::Here(_, serving) => return Some(Reached::Here(serving)),
            door => {
                if let Some(reached) =
                    try_leader(cluster, door.leader()?, client.describe().await?, deadline).await
                {
                    return Some(reached);
                }
            }
        }
        if Instant::now() >= deadline {
            return None;
        }
    }
}

/// Asks `leader` to take `client`. If it does not, returns once it is worth trying again.
async fn try_leader(
    cluster: &Cluster,
    leader: &Leader,
    client: Relayed,
    deadline: Instant,
) -> Option<Reached> {
    let ask = async {
        let socket = cluster.os.connect(&leader.member.address, Purpose::Relay).await?;
        let mut link = cluster.os.keys()?.connect(socket).await?;
        send(&mut link, &Hello::Relay { cluster: leader.cluster, client }).await?;
        match receive(&mut link, MAX_FRAME_BYTES).await? {
            Reply::Done => Ok(Reached::There(Box::new(link), leader.clone())),
            other => Err(other.into_error()),
        }
    };
    let attempt = async {
        let reached =
            within(deadline.saturating_duration_since(Instant::now()).max(RETRY_PAUSE), ask).await.ok();
        if reached.is_none() {
            sleep(RETRY_PAUSE).await;
        }
        reached
    };
    tokio::select! {
        biased;
        () = cluster.deposed(leader) => None,
        reached = attempt => reached,
    }
}

impl Describe for Relayed {
    async fn describe(&mut self) -> Option<Relayed> {
        Some(self.clone())
    }
}

impl Describe for Visitor {
    /// Ends the TLS handshake first, if there is one.
    async fn describe(&mut self) -> Option<Relayed> {
        if let Some(socket) = self.plain.take() {
            let (remote, local): (SocketAddr, SocketAddr) =
                (socket.peer_addr().ok()?, socket.local_addr().ok()?);
            socket.set_nodelay(true).ok()?;
            rustix::net::sockopt::set_socket_keepalive(&socket, true).ok()?;
            let Some(tls) = &self.tls else {
                return Some(
                    self.opened
                        .insert((Box::new(socket), Relayed::Amqp { remote, local, tls: None }))
                        .1
                        .clone(),
                );
            };
            let handshake =
                within(HANDSHAKE_PATIENCE, tokio_rustls::TlsAcceptor::from(tls.config()).accept(socket));
            let log = |cause: &io::Error| {
                if cause.kind() == io::ErrorKind::InvalidData {
                    tracing::warn!(peer = %remote, "TLS failed: {}", explained(cause));
                }
            };
            let stream = handshake.await.inspect_err(log).ok()?;
            let facts = facts_of(stream.get_ref().1);
            let tls = Some((facts.protocol, facts.cipher, facts.certificate_name));
            self.opened = Some((Box::new(stream), Relayed::Amqp { remote, local, tls }));
        }
        self.opened.as_ref().map(|(_, client)| client.clone())
    }
}

async fn admit(cluster: &Cluster, mut visitor: Visitor) -> Option<()> {
    let deadline = Instant::now() + HOLD;
    let mut reached = reach(cluster, deadline, &mut visitor).await;
    if let Some(Reached::Here(serving)) = &reached {
        if let Some(socket) = visitor.plain.take() {
            let accepted = Accepted::direct(socket.into_std().ok()?, visitor.tls.as_ref()).ok()?;
            serving.adopt(Client::Amqp(accepted));
            return Some(());
        }
        // This node has been elected while it tried to relay. TLS may hold some of the client's bytes by now, so
        // it relays to itself.
        let leader = cluster.node.door.borrow().leader().cloned();
        reached = match leader {
            Some(leader) => try_leader(cluster, &leader, visitor.describe().await?, deadline).await,
            None => None,
        };
    }
    visitor.describe().await?;
    let (client, _) = visitor.opened?;
    match reached {
        Some(Reached::There(link, leader)) => relay(client, link, cluster.deposed(&leader)).await,
        _ => drop(timeout(HANDSHAKE_PATIENCE, refuse(client)).await),
    }
    Some(())
}

/// Goes just far enough into the handshake to close with 320.
async fn refuse(mut client: Box<dyn Stream>) -> io::Result<()> {
    client.read_exact(&mut [0; relay::PROTOCOL_HEADER.len()]).await?;
    write(&mut client, &relay::greeting()).await?;
    client.read_u8().await?;
    write(&mut client, &relay::farewell("this node knows no leader of its cluster")).await?;
    let (mut from_client, to_client) = tokio::io::split(client);
    hang_up(to_client, pin!(discard(&mut from_client)), CLOSE_PAUSE).await;
    Ok(())
}

async fn write(to: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    to.write_all(bytes).await?;
    to.flush().await
}

async fn discard(from: &mut (impl AsyncRead + Unpin)) {
    drop(tokio::io::copy(from, &mut tokio::io::sink()).await);
}

/// Ends the client's input after `pause`, and waits until `reading` has found the end of its output. Closing a
/// socket with unread bytes would reset it, and the client might lose its last frames.
async fn hang_up(
    mut to_client: impl AsyncWrite + Unpin,
    mut reading: impl Future<Output = ()> + Unpin,
    pause: Duration,
) {
    if timeout(pause, &mut reading).await.is_err() {
        drop(timeout(FAREWELL_PATIENCE, async { (to_client.shutdown().await, reading.await) }).await);
    }
}

/// Carries bytes both ways. If the link breaks or the leader is `deposed`, it closes the client's connection with 320.
async fn relay(client: Box<dyn Stream>, link: Box<dyn Stream>, deposed: impl Future<Output = ()>) {
    let ((mut from_client, mut to_client), (from_leader, mut to_leader)) =
        (tokio::io::split(client), tokio::io::split(link));
    let (deposed, abandon) = (deposed.shared(), Notify::new());
    let up = async {
        let pass_on = async {
            drop(copy_up(&mut from_client, &mut to_leader).await);
            drop(to_leader.shutdown().await);
        };
        tokio::select! {
            biased;
            () = abandon.notified() => {}
            () = pass_on => {}
        }
        discard(&mut from_client).await;
    };
    let mut up = pin!(up.fuse());
    let pause = {
        let mut down = pin!(copy_down(from_leader, &mut to_client, deposed.clone()));
        // A client that reads nothing cannot be told to go.
        let mut is_stuck = pin!(async { (deposed.await, sleep(FAREWELL_PATIENCE).await).1 });
        loop {
            tokio::select! {
                biased;
                pause = &mut down => break pause,
                () = &mut is_stuck => return,
                () = &mut up, if !up.is_terminated() => {}
            }
        }
    };
    abandon.notify_one();
    match pause {
        Ok(pause) if !up.is_terminated() => hang_up(to_client, up, pause).await,
        _ => drop(timeout(FAREWELL_PATIENCE, to_client.shutdown()).await),
    }
}

/// Makes room in `buffer` for the next read: more after a read that has filled it, and less after a short one.
fn fit(buffer: &mut Vec<u8>, last_read_bytes: usize) {
    let room = (4 * last_read_bytes).clamp(MIN_READ_BYTES, MAX_READ_BYTES);
    if buffer.capacity() > buffer.len() + 8 * room {
        buffer.shrink_to(buffer.len() + room);
    }
    buffer.reserve(room);
}

async fn copy_up(from: &mut (impl AsyncRead + Unpin), to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(MIN_READ_BYTES);
    while let read_bytes @ 1.. = from.read_buf(&mut buffer).await? {
        write(to, &buffer).await?;
        buffer.clear();
        fit(&mut buffer, read_bytes);
    }
    Ok(())
}

/// Passes on whole frames only, so that a close can always follow. Returns how long to wait before hanging up.
async fn copy_down(
    mut from: impl AsyncRead + Unpin,
    to: &mut (impl AsyncWrite + Unpin),
    deposed: impl Future<Output = ()>,
) -> io::Result<Duration> {
    let (mut buffer, mut downstream, mut deposed) =
        (Vec::with_capacity(MIN_READ_BYTES), Downstream::default(), pin!(deposed));
    loop {
        let read_bytes = tokio::select! {
            biased;
            read = from.read_buf(&mut buffer) => match read {
                // The leader has hung up on purpose, with TLS's own notice.
                Ok(0) => return write(to, &buffer).await.map(|()| Duration::ZERO),
                Ok(read_bytes) => read_bytes,
                Err(_) => break,
            },
            () = &mut deposed => break,
        };
        let whole = downstream.whole_frames(&buffer);
        write(to, &buffer[..whole]).await?;
        buffer.drain(..whole);
        fit(&mut buffer, read_bytes);
    }
    if !downstream.has_closed() {
        write(to, &relay::farewell("the cluster's leader has changed")).await?;
    }
    Ok(CLOSE_PAUSE)
}
