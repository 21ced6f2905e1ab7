//! What all requests share once there is a broker to manage.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::budget::Budget;
use super::clustered::{self, Cluster};
use super::history::History;
use super::rates::Rates;
use super::totals::RunningTotals;
use super::{json, process};
use crate::engine::Core;
use crate::server::tls::Tls;
use crate::session::Registry;
use crate::sync::{Counter, lock};

const REPLICAS_LIFETIME: Duration = Duration::from_millis(100);

/// The global parameter that names the broker.
pub(super) const CLUSTER_NAME: &str = "cluster_name";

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

impl Listener {
    /// One that takes AMQP.
    pub fn amqp(addr: SocketAddr, tls: &Option<Tls>) -> Listener {
        Listener { protocol: if tls.is_some() { "amqp/ssl" } else { "amqp" }, addr, tls: tls.clone() }
    }
}

/// What outlives an engine: a cluster's node starts one whenever it is elected.
#[derive(Default)]
pub(super) struct AppCell {
    /// Empty while the broker starts, and on a follower.
    pub(super) current: watch::Sender<Option<Arc<App>>>,
    pub(super) cluster: Option<Arc<Cluster>>,
}

impl AppCell {
    pub(super) fn get(&self) -> Option<Arc<App>> {
        self.current.borrow().clone()
    }

    /// Waits until there is a broker.
    pub(super) async fn wait(&self) -> Arc<App> {
        let mut current = self.current.subscribe();
        loop {
            if let Some(app) = current.borrow_and_update().clone() {
                return app;
            }
            // The sender is `self`.
            drop(current.changed().await);
        }
    }
}

pub(super) struct App {
    pub(super) core: Arc<Core>,
    pub(super) registry: Arc<Registry>,
    pub(super) listeners: Vec<Listener>,
    pub(super) max_connections: u64,
    /// `leveret@`, and the name of the machine or of the cluster's node.
    pub(super) node: String,
    pub(super) cluster: Option<Arc<Cluster>>,
    replicas: Mutex<Option<(Instant, json::Replicas)>>,
    pub(super) started: Instant,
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
        cluster: Option<Arc<Cluster>>,
        started: Instant,
    ) -> App {
        let budget = Budget::new(core.services.meter.limit());
        App {
            history: History::new(core.services.meter.limit()),
            core,
            registry,
            listeners,
            max_connections,
            node: node_name(&cluster.as_ref().map_or_else(process::host_name, |it| it.name().into())),
            cluster,
            replicas: Mutex::default(),
            started,
            rates: Rates::new(budget.total_bytes() / 2),
            totals: RunningTotals::default(),
            budget,
            logins_accepted: Counter::default(),
            logins_refused: Counter::default(),
        }
    }

    /// Unless an operator has given one, a single broker's is its node's. A cluster's stays the same whoever leads.
    pub(super) fn cluster_name(&self) -> String {
        let given = self.core.globals.get(CLUSTER_NAME).and_then(|it| serde_json::from_str(&it.value).ok());
        let of_cluster = || Some(format!("leveret-{}", clustered::describe(self.cluster.as_ref()?).id));
        given.or_else(of_cluster).unwrap_or_else(|| self.node.clone())
    }

    /// Every member of the cluster. None for a single broker.
    pub(super) fn members(&self) -> Vec<json::Member> {
        self.cluster.as_ref().map(|cluster| clustered::describe(cluster).members).unwrap_or_default()
    }

    /// The nodes that hold a durable queue. A list of queues asks for each, so the answer is kept for a moment.
    pub(super) fn replicas(&self) -> json::Replicas {
        let mut kept = lock(&self.replicas);
        kept.take_if(|(time, _)| time.elapsed() > REPLICAS_LIFETIME);
        let (_, replicas) = kept.get_or_insert_with(|| {
            let (all, leader) = (self.members(), self.node.clone());
            let names = |only_online: bool| match &all[..] {
                [] => vec![leader.clone()],
                _ => {
                    all.iter().filter(|it| it.online || !only_online).map(|it| node_name(&it.name)).collect()
                }
            };
            (Instant::now(), json::Replicas { members: names(false), online: names(true), leader })
        });
        replicas.clone()
    }

    /// Whether `node` is this one, or another member.
    pub(super) fn has_node(&self, node: &str) -> bool {
        node == self.node || self.members().iter().any(|member| node_name(&member.name) == node)
    }
}

/// A node's name as RabbitMQ's tools expect it.
pub(super) fn node_name(name: &str) -> String {
    format!("leveret@{name}")
}
