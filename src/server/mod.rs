//! Sockets and the event loops that serve them. `amqp` interprets the bytes.

mod acceptor;
mod descriptors;
mod event_loop;
mod socket;
#[cfg_attr(not(feature = "tls"), path = "tls/absent.rs")]
pub mod tls;
mod transport;

use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use acceptor::{Acceptor, Dealer};
#[cfg(feature = "management")]
pub use descriptors::http_connection_limit;
#[cfg(feature = "cluster")]
pub use descriptors::relay_limit;
use event_loop::{EventLoop, Mailbox};
pub use transport::Accepted;

use crate::amqp::Config;
use crate::engine::Core;
use crate::error::{Error, ErrorKind};
use crate::session::Registry;
use crate::sync::Counter;

/// The most event loops that one server may have.
pub const MAX_LOOPS: usize = 1024;
/// How many connections may wait to be accepted. The system may lower it.
const LISTEN_BACKLOG: i32 = 4096;

/// How to run the loops.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// By default, one for each core that the process may run on.
    pub loops: Option<NonZeroUsize>,
    /// By default, what the limit on open files leaves.
    pub max_connections: Option<usize>,
    /// What connections offer and allow.
    pub amqp: Config,
}

/// A listening socket, from [`bind`].
pub struct Listener {
    /// The socket, in non-blocking mode.
    pub socket: TcpListener,
    /// Where it listens.
    pub addr: SocketAddr,
    /// The TLS settings of its connections, if they use TLS.
    pub tls: Option<tls::Tls>,
}

/// The running event loops. Dropping this closes their connections with 320, and waits for the threads to end.
pub struct Loops {
    /// How many connections may be open.
    #[cfg_attr(not(feature = "management"), allow(dead_code))]
    pub max_connections: u64,
    dealer: Arc<Dealer>,
    threads: Vec<JoinHandle<()>>,
}

/// What the loops of one server share.
struct Shared {
    core: Arc<Core>,
    config: Arc<Config>,
    registry: Arc<Registry>,
    connections: Counter,
}

/// Starts to listen. Clients can connect from now on, and are served once the loops run.
pub fn bind(address: impl ToSocketAddrs, tls: Option<&tls::Tls>) -> Result<Listener, Error> {
    let addresses = resolve(address)?;
    let listen = || {
        let socket = TcpListener::bind(&addresses[..])?;
        rustix::net::listen(&socket, LISTEN_BACKLOG)?;
        socket.set_nonblocking(true)?;
        Ok(Listener { addr: socket.local_addr()?, socket, tls: tls.cloned() })
    };
    listen().map_err(|cause: io::Error| {
        let shown = addresses.first().map(SocketAddr::to_string).unwrap_or_default();
        match cause.kind() {
            io::ErrorKind::AddrInUse => Error::new(
                ErrorKind::Io,
                format!("{shown} is in use: stop what listens there, or choose another port"),
            ),
            _ => Error::io(format_args!("cannot listen on {shown}"), &cause),
        }
    })
}

/// Resolves `address`, which may hold a host name.
pub fn resolve(address: impl ToSocketAddrs) -> Result<Vec<SocketAddr>, Error> {
    address.to_socket_addrs().map(Iterator::collect).map_err(|cause| {
        Error::invalid(format!("not an address to listen on, such as 127.0.0.1:5672: {cause}"))
    })
}

impl Loops {
    /// Starts the loops. The first also accepts connections, and hands them out round robin.
    pub fn start(
        core: &Arc<Core>,
        registry: &Arc<Registry>,
        listeners: Vec<Listener>,
        options: Options,
    ) -> Result<Loops, Error> {
        let count =
            options.loops.or_else(|| thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);
        if count > MAX_LOOPS {
            return Err(Error::invalid(format!("a server has at most {MAX_LOOPS} threads")));
        }
        let max_connections = descriptors::connection_limit(options.max_connections, count);
        let config = Arc::new(Config { has_other_loops: count > 1, max_connections, ..options.amqp });
        let shared = Arc::new(Shared {
            core: Arc::clone(core),
            config,
            registry: Arc::clone(registry),
            connections: Counter::default(),
        });
        let failed = |cause: io::Error| Error::io("cannot start an event loop", &cause);
        let polls: Vec<mio::Poll> =
            (0..count).map(|_| mio::Poll::new()).collect::<io::Result<_>>().map_err(failed)?;
        let mailboxes: Vec<Arc<Mailbox>> =
            polls.iter().map(Mailbox::new).collect::<io::Result<_>>().map_err(failed)?;
        let dealer = Arc::new(Dealer::new(mailboxes, &shared));
        let mut acceptor = Some(Acceptor::new(listeners, &polls[0], &dealer).map_err(failed)?);
        let mut loops = Loops { max_connections, dealer, threads: Vec::new() };
        for (index, poll) in polls.into_iter().enumerate() {
            let (shared, mailbox, acceptor) =
                (Arc::clone(&shared), Arc::clone(&loops.dealer.mailboxes[index]), acceptor.take());
            let run = move || EventLoop::new(poll, mailbox, shared, acceptor).run();
            loops.threads.push(core.threads.spawn(&format!("leveret-loop-{index}"), run).map_err(failed)?);
        }
        Ok(loops)
    }
}

#[cfg(feature = "cluster")]
impl Loops {
    /// Serves a connection that somebody else has accepted, unless there are too many.
    pub fn adopt(&self, accepted: Accepted) {
        if let Err(limit) = self.dealer.deal(accepted) {
            tracing::debug!("a connection is refused, as there are {limit}");
        }
    }

    /// Closes every connection with 320, but does not wait for the clients to answer.
    pub fn close_connections(&self) {
        self.dealer.mailboxes.iter().for_each(|mailbox| mailbox.stop());
        for (mailbox, thread) in self.dealer.mailboxes.iter().zip(&self.threads) {
            while mailbox.has_closed.get().is_none() && !thread.is_finished() {
                thread::sleep(std::time::Duration::from_micros(200));
            }
        }
    }
}

impl Drop for Loops {
    fn drop(&mut self) {
        self.dealer.mailboxes.iter().for_each(|mailbox| mailbox.stop());
        for handle in self.threads.drain(..).filter(|handle| handle.thread().id() != thread::current().id()) {
            // The panic hook has reported a loop that panicked.
            drop(handle.join());
        }
    }
}
