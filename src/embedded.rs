//! The public [`Server`], which offers an engine's queues over the network.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use crate::amqp::LivePrefetch;
use crate::api::Engine;
use crate::error::Error;
#[cfg(feature = "management")]
use crate::management::{self, Broker, Management};
use crate::server::tls::Tls;
use crate::server::{self, Listener, Loops};
use crate::session::Registry;

/// An AMQP 0-9-1 server for an [`Engine`]. Dropping it closes its connections with code 320, and
/// puts back what they held; the engine goes on.
///
/// The user `guest`, with the password `guest`, can log in from the same machine, unless the engine was given
/// another [first user](crate::EngineBuilder::first_user), or its first server was given definitions of
/// other users.
///
/// ```
/// use leveret::{Engine, Server};
///
/// let engine = Engine::in_memory();
/// let server = Server::bind(&engine, "127.0.0.1:0")?;
/// println!("amqp://guest:guest@{}", server.local_addr());
/// # Ok::<(), leveret::Error>(())
/// ```
#[must_use = "dropping a server stops it"]
pub struct Server {
    // Fields drop in order, so the threads stop before `engine` is released.
    #[cfg(feature = "management")]
    management: Option<Management>,
    #[cfg(feature = "management")]
    _shovels: Arc<dyn crate::engine::parameters::Runner>,
    loops: Loops,
    /// Each AMQP address, and whether it has TLS. Only the server of a cluster's leader has none.
    addresses: Vec<(SocketAddr, Option<server::tls::Tls>)>,
    #[cfg(feature = "management")]
    registry: Arc<Registry>,
    engine: Engine,
}

/// A [`Server`] whose options are being set. [`Server::builder`] makes one.
#[derive(Clone)]
#[must_use = "a builder does nothing until `bind`"]
pub struct ServerBuilder {
    engine: Engine,
    threads: Option<usize>,
    heartbeat: Option<Duration>,
    options: server::Options,
    amqps: Option<Address>,
    /// The address for HTTP, then the one for HTTPS.
    #[cfg(feature = "management")]
    http: [Option<Address>; 2],
    #[cfg(feature = "management")]
    definitions: Vec<String>,
}

/// An address to listen on. A failure to resolve it is kept until `bind`.
#[derive(Clone)]
struct Address {
    resolved: Result<Vec<SocketAddr>, Error>,
    tls: Option<Tls>,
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
            amqps: None,
            #[cfg(feature = "management")]
            http: [None, None],
            #[cfg(feature = "management")]
            definitions: Vec::new(),
        }
    }

    /// Where it listens: the address given to `bind`, with the port that the system chose.
    pub fn local_addr(&self) -> SocketAddr {
        self.addresses[0].0
    }

    /// Where it listens for AMQP over TLS, if [`ServerBuilder::amqps`] was set.
    #[cfg(feature = "tls")]
    pub fn amqps_addr(&self) -> Option<SocketAddr> {
        self.addresses.iter().find(|(_, tls)| tls.is_some()).map(|(addr, _)| *addr)
    }
}

#[cfg(feature = "management")]
impl Server {
    /// Where it serves the console, the management API and metrics, if [`ServerBuilder::http`] was set.
    pub fn http_addr(&self) -> Option<SocketAddr> {
        self.management_addr("http")
    }

    /// Where it serves those over TLS, if [`ServerBuilder::https`] was set.
    #[cfg(feature = "tls")]
    pub fn https_addr(&self) -> Option<SocketAddr> {
        self.management_addr("https")
    }

    fn management_addr(&self, protocol: &str) -> Option<SocketAddr> {
        self.management.as_ref()?.listeners().iter().find(|it| it.protocol == protocol).map(|it| it.addr)
    }

    /// Attaches this server to an HTTP server that is listening already.
    pub(crate) fn managed_by(mut self, http: Management) -> Server {
        let amqp = self.addresses.iter().map(|(addr, tls)| management::Listener::amqp(*addr, tls));
        http.attach(self.broker(amqp.chain(http.listeners().iter().cloned()).collect()));
        self.management = Some(http);
        self
    }

    /// This server as HTTP is to see it.
    pub(crate) fn broker(&self, listeners: Vec<management::Listener>) -> Broker {
        Broker {
            core: Arc::clone(self.engine.owner().core()),
            registry: Arc::clone(&self.registry),
            listeners,
            max_connections: self.loops.max_connections,
        }
    }

    #[cfg(feature = "cluster")]
    pub(crate) fn loops(&self) -> &Loops {
        &self.loops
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
        self.http[0] = Some(Address { resolved: server::resolve(address), tls: None });
        self
    }

    /// Like [`http`](ServerBuilder::http), over TLS. Either or both may be set. A client certificate
    /// does not take the place of a password here.
    #[cfg(all(feature = "management", feature = "tls"))]
    pub fn https(mut self, address: impl ToSocketAddrs, tls: &Tls) -> ServerBuilder {
        self.http[1] = Some(Address { resolved: server::resolve(address), tls: Some(tls.clone()) });
        self
    }

    /// Also listens for AMQP over TLS at `address`. To offer other machines nothing else,
    /// [`bind`](ServerBuilder::bind) to loopback.
    #[cfg(feature = "tls")]
    pub fn amqps(mut self, address: impl ToSocketAddrs, tls: &Tls) -> ServerBuilder {
        self.amqps = Some(Address { resolved: server::resolve(address), tls: Some(tls.clone()) });
        self
    }

    /// Imports users, virtual hosts, permissions, policies and topology before the first client is
    /// served. `json` is in the form that RabbitMQ and `leveret definitions export` write.
    ///
    /// They add to what the engine has. What Leveret lacks, such as a stream, is logged and left out. If this
    /// is the engine's first server, and they name users but never `guest`, the default `guest` is deleted.
    ///
    /// ```
    /// let engine = leveret::Engine::in_memory();
    /// let definitions = r#"{"queues": [{"vhost": "/", "name": "jobs"}]}"#;
    /// let server = leveret::Server::builder(&engine).definitions(definitions).bind("127.0.0.1:0")?;
    /// engine.find_queue("jobs")?.publish("resize 42.png")?;
    /// # Ok::<(), leveret::Error>(())
    /// ```
    #[cfg(feature = "management")]
    pub fn definitions(mut self, json: impl Into<String>) -> ServerBuilder {
        self.definitions.push(json.into());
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

    /// Sets how long a client may take to log in, and then again to open a virtual host. The default is 10 s.
    /// The wait for its password to be checked does not count.
    pub fn handshake_timeout(mut self, timeout: Duration) -> ServerBuilder {
        self.options.amqp.handshake_timeout = timeout;
        self
    }

    /// Lowers the limit on connections. It is at most 1,000,000, and what the limit on open files leaves.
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
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for an option that is out of range, or
    /// definitions that are malformed.
    pub fn bind(self, address: impl ToSocketAddrs) -> Result<Server, Error> {
        self.engine.check_local("a server")?;
        let mut listeners = vec![server::bind(address, None)?];
        listeners.extend(self.amqps.as_ref().map(Address::bind).transpose()?);
        #[cfg(feature = "management")]
        {
            let sockets: Vec<Listener> =
                self.http.iter().flatten().map(Address::bind).collect::<Result<_, _>>()?;
            for text in &self.definitions {
                management::definitions::import_text(self.engine.owner(), text)?;
            }
            if !self.definitions.is_empty() {
                self.engine.owner().access.drop_provisional_guest();
            }
            if !sockets.is_empty() {
                let http = Management::start(sockets, &self.engine.owner().threads)?;
                return Ok(self.serve(listeners)?.managed_by(http));
            }
        }
        self.serve(listeners)
    }

    /// Starts the server on `listeners`.
    pub(crate) fn serve(self, listeners: Vec<Listener>) -> Result<Server, Error> {
        let ServerBuilder { engine, threads, heartbeat, mut options, .. } = self;
        let none = || Error::invalid("a server needs at least one thread");
        options.loops = threads.map(|count| NonZeroUsize::new(count).ok_or_else(none)).transpose()?;
        if let Some(interval) = heartbeat {
            let seconds = u16::try_from(interval.as_secs()).ok().filter(|_| interval.subsec_nanos() == 0);
            options.amqp.heartbeat_s = seconds
                .ok_or_else(|| Error::invalid("a heartbeat interval is whole seconds, up to 65535"))?;
        }
        let addresses = listeners.iter().map(|it| (it.addr, it.tls.clone())).collect();
        let registry = Arc::new(Registry::default());
        engine.owner().access.keep_guest();
        let loops = Loops::start(engine.owner().core(), &registry, listeners, options)?;
        Ok(Server {
            #[cfg(feature = "management")]
            management: None,
            #[cfg(feature = "management")]
            _shovels: crate::shovel::Shovels::start(engine.owner().core(), &registry),
            loops,
            addresses,
            #[cfg(feature = "management")]
            registry,
            engine,
        })
    }
}

impl Address {
    fn bind(&self) -> Result<Listener, Error> {
        server::bind(&self.resolved.clone()?[..], self.tls.as_ref())
    }
}

/// Leaves out the definitions, which may hold passwords.
impl fmt::Debug for ServerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerBuilder")
            .field("engine", &self.engine)
            .field("threads", &self.threads)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("local_addr", &self.local_addr()).finish_non_exhaustive()
    }
}
