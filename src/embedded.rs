//! The public face of the server: an engine's queues, offered over the network.

use std::fmt;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use crate::amqp::{LivePrefetch, Registry};
use crate::api::Engine;
use crate::error::Error;
#[cfg(feature = "management")]
use crate::management::{self, Broker, Management};
use crate::server::{self, Listener, Loops};

/// An AMQP 0-9-1 server for an [`Engine`]. Dropping it closes its connections with code 320, and
/// puts back what they held; the engine goes on.
///
/// The user `guest`, with the password `guest`, can log in from the same machine.
///
/// ```
/// use leveret::{Engine, Server};
///
/// let engine = Engine::in_memory();
/// let server = Server::bind(&engine, "127.0.0.1:0")?;
/// println!("amqp://guest:guest@{}", server.local_addr());
/// # Ok::<(), leveret::Error>(())
/// ```
pub struct Server {
    // The threads stop before the engine is let go of.
    #[cfg(feature = "management")]
    management: Option<Management>,
    _loops: Loops,
    local_addr: SocketAddr,
    #[cfg(feature = "management")]
    registry: Arc<Registry>,
    _engine: Engine,
}

/// A [`Server`] whose options are being set. [`Server::builder`] makes one.
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until `bind`"]
pub struct ServerBuilder {
    engine: Engine,
    threads: Option<usize>,
    heartbeat: Option<Duration>,
    options: server::Options,
    #[cfg(feature = "management")]
    http: Option<Result<Vec<SocketAddr>, Error>>,
}

impl Server {
    /// Starts a server with the default options. Port 0 has the system choose one.
    ///
    /// # Errors
    ///
    /// [`Io`](crate::ErrorKind::Io) if the address is in use or not this machine's.
    pub fn bind(engine: &Engine, address: impl ToSocketAddrs) -> Result<Server, Error> {
        Server::builder(engine).bind(address)
    }

    /// Starts to set options.
    pub fn builder(engine: &Engine) -> ServerBuilder {
        ServerBuilder {
            engine: engine.clone(),
            threads: None,
            heartbeat: None,
            options: server::Options::default(),
            #[cfg(feature = "management")]
            http: None,
        }
    }

    /// Where it listens for AMQP.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }
}

#[cfg(feature = "management")]
impl Server {
    /// Where it serves the console, the management API and metrics, if [`ServerBuilder::http`] was set.
    pub fn http_addr(&self) -> Option<SocketAddr> {
        self.management.as_ref().map(Management::local_addr)
    }

    /// Hands this server to an HTTP server that is listening already.
    pub(crate) fn managed_by(mut self, http: Management) -> Server {
        let listeners = [("amqp", self.local_addr), ("http", http.local_addr())];
        http.attach(Broker {
            core: Arc::clone(self._engine.owner().core()),
            registry: Arc::clone(&self.registry),
            listeners: listeners.map(|(protocol, addr)| management::Listener { protocol, addr }).into(),
        });
        self.management = Some(http);
        self
    }
}

impl ServerBuilder {
    /// Also serves the console, the management API and metrics at `address`, on a thread of their own.
    /// Port 0 has the system choose one.
    ///
    /// ```
    /// use leveret::{Engine, Server};
    ///
    /// let engine = Engine::in_memory();
    /// let server = Server::builder(&engine).http("127.0.0.1:0").bind("127.0.0.1:0")?;
    /// println!("http://{}", server.http_addr().unwrap());
    /// # Ok::<(), leveret::Error>(())
    /// ```
    #[cfg(feature = "management")]
    pub fn http(mut self, address: impl ToSocketAddrs) -> ServerBuilder {
        self.http = Some(server::resolve(address));
        self
    }

    /// Sets the number of event loops, from 1 to 1,024. By default there is one for each core that the
    /// process may run on.
    pub fn threads(mut self, count: usize) -> ServerBuilder {
        self.threads = Some(count);
        self
    }

    /// Sets the heartbeat interval that is proposed to clients, in whole seconds up to 65,535. Zero
    /// proposes none. The default is 60 s, and the client has the last word.
    pub fn heartbeat(mut self, interval: Duration) -> ServerBuilder {
        self.heartbeat = Some(interval);
        self
    }

    /// Sets how long a client may take from connecting to opening a virtual host. The default is 10 s.
    pub fn handshake_timeout(mut self, timeout: Duration) -> ServerBuilder {
        self.options.amqp.handshake_timeout = timeout;
        self
    }

    /// Lowers the limit on connections. It is at most the process's limit on open files, less 256.
    pub fn max_connections(mut self, count: usize) -> ServerBuilder {
        self.options.max_connections = Some(count);
        self
    }

    /// Says for which clients a change of prefetch reaches consumers that are running.
    pub fn live_prefetch(mut self, when: LivePrefetch) -> ServerBuilder {
        self.options.amqp.live_prefetch = when;
        self
    }

    /// Starts the server. Port 0 has the system choose one.
    ///
    /// # Errors
    ///
    /// [`Io`](crate::ErrorKind::Io) if the address is in use or not this machine's, and
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for an option that is out of range.
    pub fn bind(self, address: impl ToSocketAddrs) -> Result<Server, Error> {
        let socket: TcpListener = server::bind(address)?;
        #[cfg(feature = "management")]
        if let Some(addresses) = self.http.clone().transpose()? {
            let http: Management =
                Management::start(server::bind(&addresses[..])?, &self.engine.owner().threads)?;
            return Ok(self.serve(socket)?.managed_by(http));
        }
        self.serve(socket)
    }

    /// Starts the server on a socket from [`server::bind`].
    pub(crate) fn serve(self, socket: TcpListener) -> Result<Server, Error> {
        let ServerBuilder { engine, threads, heartbeat, mut options, .. } = self;
        let none = || Error::invalid("a server needs at least one thread");
        options.loops = threads.map(|count| NonZeroUsize::new(count).ok_or_else(none)).transpose()?;
        if let Some(interval) = heartbeat {
            let seconds: Option<u16> =
                u16::try_from(interval.as_secs()).ok().filter(|_| interval.subsec_nanos() == 0);
            options.amqp.heartbeat_s = seconds
                .ok_or_else(|| Error::invalid("a heartbeat interval is whole seconds, up to 65535"))?;
        }
        let local_addr: SocketAddr =
            socket.local_addr().map_err(|cause| Error::io("cannot listen", &cause))?;
        let registry: Arc<Registry> = Arc::default();
        let loops: Loops =
            Loops::start(engine.owner().core(), &registry, vec![Listener { socket }], options)?;
        Ok(Server {
            #[cfg(feature = "management")]
            management: None,
            _loops: loops,
            local_addr,
            #[cfg(feature = "management")]
            registry,
            _engine: engine,
        })
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("local_addr", &self.local_addr).finish_non_exhaustive()
    }
}
