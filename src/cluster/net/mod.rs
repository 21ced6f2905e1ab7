//! A node on a real machine: its threads, its sockets, and the handle that the other rooms use.
//!
//! `leveret-raft` runs the node. `leveret-relay` takes clients, so that however many there are, they hold up no
//! heartbeat.

mod door;
mod os;
mod port;
mod tls;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;
use tokio::time::Instant;

pub use door::Reached;
pub(super) use os::Os;
pub use tls::MIN_SECRET_BYTES;

use super::machine::Service;
use super::member::Member;
use super::node::{self, Leader, Node, Report, Settings};
use super::raft::protocol::Relayed;
use crate::error::{Error, ErrorKind};
use crate::server::Listener;
use crate::store::Disk;

/// How long a new client is held while the node knows no leader.
pub const HOLD: Duration = Duration::from_secs(5);

/// This process's node. The changes and the report are for its leader.
pub struct Cluster {
    node: Arc<Node>,
    os: Arc<Os>,
}

/// The threads of a node that has been started.
pub struct Running {
    cluster: Arc<Cluster>,
    raft: JoinHandle<Result<(), Error>>,
}

impl Cluster {
    /// A node that has not started. Deriving its key from `secret` takes a moment.
    pub fn new(settings: Settings, disk: Arc<dyn Disk>, secret: &str) -> Result<Arc<Cluster>, Error> {
        let os = Arc::new(Os::new(disk, tls::Keys::derive(secret)?));
        Ok(Arc::new(Cluster { node: Arc::new(Node::new(settings, os.clone())), os }))
    }

    /// Takes other nodes on `peers`, and at most `max_relayed` clients of `amqp` at once. `on_end` is called if the
    /// node ends by itself.
    pub fn start(
        self: &Arc<Cluster>,
        service: Arc<dyn Service>,
        (peers, amqp): (Listener, Vec<Listener>),
        max_relayed: usize,
        on_end: impl FnOnce() + Send + 'static,
    ) -> Result<Running, Error> {
        let failed = |cause: io::Error| Error::io("cannot start the cluster's threads", &cause);
        let runtime = || {
            Builder::new_current_thread().enable_all().thread_name("leveret-worker").build().map_err(failed)
        };
        let (raft, relay): (Runtime, Runtime) = (runtime()?, runtime()?);
        let listen = |runtime: &Runtime, socket| {
            runtime.block_on(async { tokio::net::TcpListener::from_std(socket) }).map_err(failed)
        };
        raft.spawn(port::accept(Arc::clone(self), listen(&raft, peers.socket)?, relay.handle().clone()));
        let clients = Arc::new(door::Clients::new(max_relayed));
        for Listener { socket, tls, .. } in amqp {
            relay.spawn(door::accept(Arc::clone(self), listen(&relay, socket)?, tls, Arc::clone(&clients)));
        }
        let (threads, node) = (&self.node.settings.engine.threads, Arc::clone(&self.node));
        let (stop_relay, relay_stopped) = oneshot::channel::<()>();
        let run_relay =
            move || relay.block_on(async { (relay_stopped.await, clients.wait_for_farewells().await).1 });
        let relay = threads.spawn("leveret-relay", run_relay).map_err(failed)?;
        let run_node = move || {
            let _on_end = OnEnd(Some(on_end));
            let ended = raft.block_on(node::run(&node, &service));
            drop(stop_relay);
            drop(relay.join());
            ended
        };
        let raft = std::thread::Builder::new().name("leveret-raft".into()).spawn(run_node).map_err(failed)?;
        Ok(Running { cluster: Arc::clone(self), raft })
    }

    /// This node's name.
    pub fn name(&self) -> &str {
        &self.node.settings.own.name
    }

    /// Why this node is not a voter that knows a leader and has caught up.
    pub fn fault(&self) -> Option<String> {
        self.node.fault()
    }

    /// How the cluster stands.
    pub fn report(&self) -> Report {
        node::report(&self.node)
    }

    /// Adds a node that is running, and returns whether it is new. It votes once it has caught up.
    pub async fn add(&self, member: Member) -> Result<bool, Error> {
        node::add(&self.node, member).await
    }

    /// Takes a member out for good.
    pub async fn remove(&self, name: &str) -> Result<(), Error> {
        node::remove(&self.node, name).await
    }

    /// Begins a handover, which closes every connection.
    pub fn hand_over(&self, name: &str) -> Result<(), Error> {
        node::hand_over(&self.node, name)
    }

    /// Finds the way to the leader for the HTTP client at `remote`. `None` if there is none within [`HOLD`].
    pub async fn reach_for_http(&self, remote: SocketAddr) -> Option<Reached> {
        door::reach(self, Instant::now() + HOLD, &mut Relayed::Http { remote }).await
    }

    /// Whether `leader` is where this node sends its clients.
    pub fn is_led_by(&self, leader: &Leader) -> bool {
        self.node.door.borrow().leader() == Some(leader)
    }

    /// Ends once that is no longer so.
    pub async fn deposed(&self, leader: &Leader) {
        drop(self.node.door.subscribe().wait_for(|door| door.leader() != Some(leader)).await);
    }
}

impl Running {
    /// Hands over if this node leads, tells its clients to go, and closes its folder. Returns why the node has ended,
    /// if it had.
    pub fn stop(self) -> Result<(), Error> {
        self.cluster.node.stop();
        self.raft
            .join()
            .unwrap_or_else(|_| Err(Error::new(ErrorKind::Internal, "the cluster's thread has panicked")))
    }
}

/// Calls its closure when dropped, so after a panic too.
struct OnEnd<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> Drop for OnEnd<F> {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|on_end| on_end());
    }
}
