//! What all requests share once there is a broker to manage.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::SetOnce;

use super::budget::Budget;
use super::history::History;
use super::process;
use super::rates::Rates;
use super::sessions::Sessions;
use super::totals::RunningTotals;
use crate::engine::Core;
use crate::server::tls::Tls;
use crate::session::Registry;
use crate::sync::Counter;

/// What is managed.
pub struct Broker {
    /// The engine.
    pub core: Arc<Core>,
    /// The open AMQP connections.
    pub registry: Arc<Registry>,
    /// Every listening socket, this server's included.
    pub listeners: Vec<Listener>,
    /// How many AMQP connections may be open.
    pub max_connections: u64,
}

/// A listening socket, for listings and health checks.
#[derive(Clone, Debug)]
pub struct Listener {
    /// `amqp`, `amqp/ssl`, `http` or `https`.
    pub protocol: &'static str,
    /// Where it listens.
    pub addr: SocketAddr,
    /// Its certificate, if it speaks TLS.
    pub tls: Option<Tls>,
}

/// Empty while the broker starts.
pub(super) type AppCell = SetOnce<Arc<App>>;

pub(super) struct App {
    pub(super) core: Arc<Core>,
    pub(super) registry: Arc<Registry>,
    pub(super) listeners: Vec<Listener>,
    pub(super) max_connections: u64,
    /// `leveret@` and the machine's name.
    pub(super) node: String,
    pub(super) started: Instant,
    pub(super) sessions: Sessions,
    pub(super) rates: Rates,
    pub(super) history: History,
    pub(super) totals: RunningTotals,
    pub(super) budget: Budget,
    pub(super) logins_accepted: Counter,
    pub(super) logins_refused: Counter,
}

impl App {
    pub(super) fn new(
        Broker { core, registry, listeners, max_connections }: Broker,
        started: Instant,
    ) -> App {
        let budget = Budget::new(core.services.meter.limit());
        App {
            history: History::new(core.services.meter.limit()),
            core,
            registry,
            listeners,
            max_connections,
            node: format!("leveret@{}", process::host_name()),
            started,
            sessions: Sessions::default(),
            rates: Rates::new(budget.total_bytes() / 2),
            totals: RunningTotals::default(),
            budget,
            logins_accepted: Counter::default(),
            logins_refused: Counter::default(),
        }
    }
}
