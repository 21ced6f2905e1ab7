//! The peers' port: takes links from other nodes, and gives the clients that they relay to the broker.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::BufReader;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep};

use super::os::{Purpose, READ_BYTES, greet};
use super::{Cluster, HOLD, door};
use crate::cluster::machine::Client;
use crate::cluster::node::{self, Door};
use crate::cluster::raft::protocol::{Hello, Relayed, Reply, receive, send, within};
use crate::server::Accepted;
use crate::session::{Peer, TlsFacts};
use crate::sync::lock;

/// How many sockets may be open that have not shown the secret, and how long each has.
const MAX_STRANGERS: usize = 512;
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(3);
const MAX_HELLO_BYTES: usize = 64 << 10;
/// The pause after a failure, such as having no descriptor left.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const WARNING_PAUSE: Duration = Duration::from_secs(10);

/// Logs a warning, unless it has done so in the last few seconds.
#[derive(Default)]
pub(super) struct Warnings(Mutex<Option<Instant>>);

impl Warnings {
    pub(super) fn warn(&self, text: std::fmt::Arguments<'_>) {
        let mut last = lock(&self.0);
        if last.is_none_or(|last| last.elapsed() >= WARNING_PAUSE) {
            *last = Some(Instant::now());
            tracing::warn!("{text}");
        }
    }
}

/// The next connection of `listener`.
pub(super) async fn next_socket(listener: &TcpListener, warnings: &Warnings) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(cause) => warnings.warn(format_args!("cannot accept connections: {cause}")),
        }
        sleep(ACCEPT_PAUSE).await;
    }
}

pub(super) async fn accept(cluster: Arc<Cluster>, listener: TcpListener, relay: Handle) {
    let (strangers, warnings) = (Arc::new(Semaphore::new(MAX_STRANGERS)), Arc::new(Warnings::default()));
    while let Ok(permit) = Arc::clone(&strangers).acquire_owned().await {
        let (socket, from) = next_socket(&listener, &warnings).await;
        let (cluster, relay, warnings) = (Arc::clone(&cluster), relay.clone(), Arc::clone(&warnings));
        tokio::spawn(async move {
            match serve(cluster, socket, permit, &relay).await {
                Err(cause) if cause.kind() == io::ErrorKind::InvalidData => {
                    warnings.warn(format_args!("refused {from} on the peers' port: {cause}"));
                }
                _ => {}
            }
        });
    }
}

async fn serve(
    cluster: Arc<Cluster>,
    mut socket: TcpStream,
    permit: OwnedSemaphorePermit,
    relay: &Handle,
) -> io::Result<()> {
    match within(HANDSHAKE_PATIENCE, greet(&mut socket)).await? {
        Purpose::Raft => {
            let handshake = cluster.os.keys()?.accept(BufReader::with_capacity(READ_BYTES, socket));
            let link = within(HANDSHAKE_PATIENCE, handshake).await?;
            drop(permit);
            node::answer(&cluster.node, Box::new(link)).await
        }
        Purpose::Relay => {
            let socket = socket.into_std()?;
            relay.spawn(async move { adopt(&cluster, TcpStream::from_std(socket)?, permit).await }).await?
        }
    }
}

async fn adopt(cluster: &Cluster, socket: TcpStream, permit: OwnedSemaphorePermit) -> io::Result<()> {
    let mut link = within(HANDSHAKE_PATIENCE, cluster.os.keys()?.accept(socket)).await?;
    drop(permit);
    let Hello::Relay { cluster: id, client } = within(HOLD, receive(&mut link, MAX_HELLO_BYTES)).await?
    else {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "a link for Raft has come as a relay"));
    };
    // A leader that has just been elected is still starting its engine.
    let serving = match door::wait_until_open(cluster, Instant::now() + HOLD).await {
        Some(Door::Here(leader, serving)) if leader.cluster == id => serving,
        _ => return send(&mut link, &Reply::Refused("it does not lead that cluster".into())).await,
    };
    // The follower sends nothing more until it has this, so TLS holds none of the client's bytes.
    within(HOLD, send(&mut link, &Reply::Done)).await?;
    serving.adopt(match client {
        Relayed::Http { remote } => Client::Http(Box::new(link), remote),
        Relayed::Amqp { remote, local, tls } => {
            let tls = tls.map(|(protocol, cipher, certificate_name)| TlsFacts {
                protocol,
                cipher,
                certificate_name,
            });
            let (socket, session) = link.into_inner();
            Client::Amqp(Accepted::relayed(socket.into_std()?, session, Peer { remote, local, tls }))
        }
    });
    Ok(())
}
