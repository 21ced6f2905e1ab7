//! What a node needs of the world: a disk, a network, somewhere to block, and a broker to run while it leads.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::oneshot;

use crate::engine::{self, Owner};
use crate::error::{Error, ErrorKind};
use crate::server::Accepted;
use crate::store::{self, Disk, Opened, Store};

/// One end of a connection.
pub trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for T {}

/// The disk, the network and the threads of one node.
pub(super) trait Machine: Send + Sync {
    /// The data folder.
    fn disk(&self) -> Arc<dyn Disk>;
    /// Opens a store, and has its work done from then on. May block.
    fn open_store(&self, disk: Arc<dyn Disk>, options: store::Options) -> Result<(Store, Opened), Error>;
    /// Runs `job` where it may block.
    fn spawn_blocking(&self, job: Box<dyn FnOnce() + Send>);
    /// Connects to the peers' port at `address`, and shows that both ends have the secret.
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>>;
    /// A number that nobody else will draw.
    fn random(&self) -> u64;
}

impl dyn Machine {
    /// Runs `job` where it may block, and waits for its result.
    pub(super) async fn blocking<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (reply, answer) = oneshot::channel();
        self.spawn_blocking(Box::new(move || drop(reply.send(job()))));
        answer.await.map_err(|_| Error::new(ErrorKind::Internal, "a task of the cluster has panicked"))?
    }
}

/// Makes a broker of each engine that a leader starts.
pub trait Service: Send + Sync {
    /// Has the last word on the settings of the next engine.
    fn adjust(&self, settings: engine::Settings) -> engine::Settings {
        settings
    }

    /// Starts to serve. May block, also on the engine. A failure ends the node, unless it no longer leads.
    fn serve(&self, engine: Owner) -> Result<Arc<dyn Serving>, Error>;
}

/// A broker that is running.
pub trait Serving: Send + Sync {
    /// Takes over a client's connection.
    fn adopt(&self, client: Client);
    /// Tells the clients to go, and closes the engine. May block, but not for long.
    fn stop(&self);
    /// After [`stop`](Serving::stop): waits for the clients' answers, and frees the engine.
    fn finish(&self);
}

/// A connection that has come to the leader, directly or through a follower.
pub enum Client {
    /// Nothing of it has been read.
    Amqp(Accepted),
    /// With the client's own address.
    Http(Box<dyn Stream>, SocketAddr),
}
