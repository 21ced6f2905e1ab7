//! The HTTP door: the management API in RabbitMQ's shape, the metrics and the web console.
//!
//! It has one thread, which sleeps unless somebody asks. It listens before there is an engine, so that
//! the health route can fail during recovery, and gets its [`Broker`] afterwards.
//!
//! A request goes from `listen` to its line in `routes`, through `guard`, and on to its handler as a
//! `Call`. A handler reserves memory from the `budget`, and writes the types of `json` to an `Output`.

mod api;
mod app;
mod budget;
mod call;
mod churn;
#[cfg_attr(not(feature = "cluster"), path = "clustered_absent.rs")]
mod clustered;
mod console;
mod counts;
pub mod definitions;
mod failure;
mod fields;
mod guard;
mod history;
pub mod json;
mod listen;
mod listing;
mod metrics;
mod output;
mod process;
mod ranges;
mod rates;
mod raw;
mod reach;
mod resources;
mod routes;
mod sampler;
mod sessions;
mod slots;
mod socket;
mod stats;
mod totals;
mod version;
mod waiting;

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use futures_channel::oneshot;
use tokio::runtime::{Builder, Runtime};

#[cfg(feature = "cli")]
pub use api::properties::describe_properties;
use app::{App, AppCell};
pub use app::{Broker, Listener};
#[cfg(feature = "internals")]
pub use routes::guarded_routes;
use slots::Slots;

use crate::engine::Threads;
use crate::error::Error;
use crate::server;

/// The HTTP server. Dropping it closes its connections and ends its thread.
pub struct Management {
    app: Arc<AppCell>,
    started: Instant,
    listeners: Vec<Listener>,
    #[cfg(feature = "cluster")]
    acceptor: (tokio::runtime::Handle, listen::Acceptor),
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Management {
    /// Serves HTTP on `sockets`. Until [`attach`](Management::attach), the health route fails, and a
    /// request to the API waits a few seconds and then gets 503.
    pub fn start(sockets: Vec<server::Listener>, threads: &Threads) -> Result<Management, Error> {
        Management::start_with(sockets, threads, AppCell::default())
    }

    fn start_with(
        sockets: Vec<server::Listener>,
        threads: &Threads,
        app: AppCell,
    ) -> Result<Management, Error> {
        let failed = |cause: std::io::Error| Error::io("cannot start the HTTP server", &cause);
        let app = Arc::new(app);
        let slots = Arc::new(Slots::new(server::http_connection_limit() as usize));
        let describe = |socket: &server::Listener| Listener {
            protocol: if socket.tls.is_some() { "https" } else { "http" },
            addr: socket.addr,
            tls: socket.tls.clone(),
        };
        let listeners: Vec<Listener> = sockets.iter().map(describe).collect();
        let (stop, stopped) = oneshot::channel::<()>();
        let (report, started) = std::sync::mpsc::channel::<std::io::Result<tokio::runtime::Handle>>();
        let acceptor = listen::Acceptor { router: routes::router(&app), slots, cluster: app.cluster.clone() };
        let (accepting, sampled) = (acceptor.clone(), Arc::clone(&app));
        // The runtime is made and dropped on its own thread, as the caller's may be in another one.
        let run = move || {
            let started = Builder::new_current_thread().enable_all().build().and_then(|runtime: Runtime| {
                for server::Listener { socket, tls, .. } in sockets {
                    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(socket) })?;
                    runtime.spawn(accepting.clone().accept(listener, tls));
                }
                runtime.spawn(sample_each_engine(sampled));
                Ok(runtime)
            });
            match started {
                Ok(runtime) => drop((report.send(Ok(runtime.handle().clone())), runtime.block_on(stopped))),
                Err(cause) => drop(report.send(Err(cause))),
            }
        };
        let thread = threads.spawn("leveret-http", run).map_err(failed)?;
        let runtime =
            started.recv().unwrap_or_else(|lost| Err(std::io::Error::other(lost))).map_err(failed)?;
        Ok(Management {
            app,
            started: Instant::now(),
            listeners,
            #[cfg(feature = "cluster")]
            acceptor: (runtime, acceptor),
            running: Some((stop, thread)),
        })
    }

    /// Where it listens.
    pub fn listeners(&self) -> &[Listener] {
        &self.listeners
    }

    /// Gives it what it is to manage.
    pub fn attach(&self, broker: Broker) {
        self.app.current.send_replace(Some(Arc::new(App::new(
            broker,
            self.app.cluster.clone(),
            self.started,
        ))));
    }
}

#[cfg(feature = "cluster")]
impl Management {
    /// Like [`start`](Management::start), for a node that passes requests on while another leads.
    pub fn start_in(
        cluster: &Arc<crate::cluster::Cluster>,
        sockets: Vec<server::Listener>,
    ) -> Result<Management, Error> {
        let app = AppCell { cluster: Some(Arc::clone(cluster)), ..AppCell::default() };
        Management::start_with(sockets, &Threads::default(), app)
    }

    /// Takes away what it manages.
    pub fn detach(&self) {
        self.app.current.send_replace(None);
    }

    /// Serves the requests that a follower passes on for the client at `peer`.
    pub fn adopt(&self, link: Box<dyn crate::cluster::Stream>, peer: std::net::SocketAddr) {
        let (runtime, acceptor) = &self.acceptor;
        runtime.spawn(acceptor.clone().serve_relayed(link, peer));
    }
}

/// Keeps the history of each engine until it closes.
async fn sample_each_engine(cell: Arc<AppCell>) {
    let mut current = cell.current.subscribe();
    loop {
        let app = current.borrow_and_update().clone();
        if let Some(app) = app {
            sampler::run(app).await;
        }
        drop(current.changed().await);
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
