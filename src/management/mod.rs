//! The HTTP door: the management API in RabbitMQ's shape, the metrics and the web console.
//!
//! It has one thread, which sleeps unless somebody asks. It listens before there is an engine, so that
//! the health route can fail during recovery, and gets its [`Broker`] afterwards.
//!
//! A request goes from `listen` to its line in `routes`, through `guard`, and on to its handler as a
//! `Call`.

mod api;
mod call;
mod churn;
mod console;
pub mod definitions;
mod failure;
mod fields;
mod guard;
mod listen;
mod listing;
mod metrics;
mod process;
mod rates;
mod routes;
mod sessions;
mod stats;
mod waiting;

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use futures_channel::oneshot;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Semaphore, SetOnce};

#[cfg(feature = "cli")]
pub use api::messages::describe_properties;
#[cfg(feature = "internals")]
pub use routes::guarded_routes;

use crate::amqp::Registry;
use crate::engine::{Core, Threads};
use crate::error::Error;
use crate::server;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The release of RabbitMQ whose API this one follows. Tools refuse a broker that names none.
const RABBITMQ_VERSION: &str = "4.2.0";

/// The HTTP server. Dropping it closes its connections and ends its thread.
pub struct Management {
    app: Arc<App>,
    listeners: Vec<Listener>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

/// What is managed.
pub struct Broker {
    /// The engine.
    pub core: Arc<Core>,
    /// The open AMQP connections.
    pub registry: Arc<Registry>,
    /// Every listening socket, this server's included.
    pub listeners: Vec<Listener>,
}

/// A listening socket, for listings and health checks.
#[derive(Clone, Copy, Debug)]
pub struct Listener {
    /// `amqp`, `amqp/ssl`, `http` or `https`.
    pub protocol: &'static str,
    /// Where it listens.
    pub addr: SocketAddr,
}

/// What all requests share.
struct App {
    broker: SetOnce<Arc<Broker>>,
    /// `leveret@` and the machine's name.
    node: String,
    started: Instant,
    sessions: sessions::Sessions,
    rates: rates::Rates,
    totals: stats::RunningTotals,
    /// One for each connection, on any listener. Further ones wait in the kernel's queue.
    slots: Arc<Semaphore>,
}

impl Management {
    /// Serves HTTP on `sockets`. Until [`attach`](Management::attach), the health route fails, and a
    /// request to the API waits a few seconds and then gets 503.
    pub fn start(sockets: Vec<server::Listener>, threads: &Threads) -> Result<Management, Error> {
        let failed = |cause: std::io::Error| Error::io("cannot start the HTTP server", &cause);
        let app = Arc::new(App {
            broker: SetOnce::new(),
            node: format!("leveret@{}", process::host_name()),
            started: Instant::now(),
            sessions: sessions::Sessions::default(),
            rates: rates::Rates::default(),
            totals: stats::RunningTotals::default(),
            slots: Arc::new(Semaphore::new(crate::server::http_connection_limit() as usize)),
        });
        let describe = |socket: &server::Listener| Listener {
            protocol: if socket.tls.is_some() { "https" } else { "http" },
            addr: socket.addr,
        };
        let listeners: Vec<Listener> = sockets.iter().map(describe).collect();
        let (stop, stopped) = oneshot::channel::<()>();
        let (report, started) = std::sync::mpsc::channel::<std::io::Result<()>>();
        let served = Arc::clone(&app);
        // The runtime is made and dropped on its own thread, as the caller's may be in another one.
        let run = move || {
            let started = Builder::new_current_thread().enable_all().build().and_then(|runtime: Runtime| {
                for server::Listener { socket, tls, .. } in sockets {
                    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(socket) })?;
                    runtime.spawn(listen::accept(listener, tls, Arc::clone(&served)));
                }
                Ok(runtime)
            });
            match started {
                Ok(runtime) => drop((report.send(Ok(())), runtime.block_on(stopped))),
                Err(cause) => drop(report.send(Err(cause))),
            }
        };
        let thread = threads.spawn("leveret-http", run).map_err(failed)?;
        started.recv().unwrap_or_else(|lost| Err(std::io::Error::other(lost))).map_err(failed)?;
        Ok(Management { app, listeners, running: Some((stop, thread)) })
    }

    /// Where it listens.
    pub fn listeners(&self) -> &[Listener] {
        &self.listeners
    }

    /// Gives it what it is to manage. Only the first call counts.
    pub fn attach(&self, broker: Broker) {
        drop(self.app.broker.set(Arc::new(broker)));
    }
}

impl Drop for Management {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            if thread.join().is_err() {
                tracing::error!("the HTTP server's thread panicked");
            }
        }
    }
}
