//! `leveret serve`: runs the broker until it is told to stop.

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;

use clap::Args;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::engine::Threads;
use crate::error::Error;
use crate::management::Management;
use crate::{Engine, Server, ServerBuilder, server};

/// Run the broker
#[derive(Args)]
pub(super) struct Options {
    /// Where to listen for AMQP
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:5672")]
    listen: String,
    /// Where to serve the console, the management API and metrics
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:15672")]
    http: String,
    /// Where to keep data
    #[arg(long, value_name = "DIR", default_value = "./leveret-data")]
    data_dir: PathBuf,
    /// Keep nothing on disk
    #[arg(long, conflicts_with = "data_dir")]
    in_memory: bool,
    /// Event loops [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
}

pub(super) fn run(options: &Options) -> Result<(), Error> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    let mut signals: Signals =
        Signals::new([SIGINT, SIGTERM]).map_err(|cause| Error::io("cannot catch signals", &cause))?;
    raise_descriptor_limit();
    // First, so that a port in use is reported before a long recovery, and early clients wait.
    let socket: TcpListener = server::bind(options.listen.as_str())?;
    // Its health route fails until recovery is over.
    let http: Management = Management::start(server::bind(options.http.as_str())?, &Threads::default())?;
    let console: SocketAddr = http.local_addr();
    let engine: Engine =
        if options.in_memory { Engine::in_memory() } else { Engine::open(&options.data_dir)? };
    let mut builder: ServerBuilder = Server::builder(&engine);
    if let Some(count) = options.threads {
        builder = builder.threads(count);
    }
    let server: Server = builder.serve(socket)?.managed_by(http);
    tracing::info!("Leveret {} is listening on amqp://{}", env!("CARGO_PKG_VERSION"), server.local_addr());
    tracing::info!("the console is at http://{console}");
    signals.forever().next();
    tracing::info!("stopping");
    drop(server);
    engine.close()
}

/// The usual soft limit of 1,024 is there for programs that use `select`.
fn raise_descriptor_limit() {
    let maximum: Option<u64> = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!("cannot raise the limit on open files: {error}");
    }
}
