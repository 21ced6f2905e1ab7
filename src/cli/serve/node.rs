//! `leveret serve --peers`: runs as a node of a cluster, and as the broker whenever that node leads.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Once, RwLock};

use super::settings::{Address, Settings, address, outranks, retryable};
use super::signals::Signals;
use super::sources::Sources;
use super::{import_definitions, notify, reload_certificates, warn_about_setup};
use crate::cluster::{self, Client, Cluster, MIN_SECRET_BYTES, Member, Service, Serving};
use crate::engine::Owner;
use crate::error::Error;
use crate::management::{self, Management};
use crate::server::{self, Listener};
use crate::{Engine, Server, store, text_file};

/// The settings that make a broker a node.
pub(super) struct NodeSettings {
    own: Member,
    peers: Vec<Member>,
    listen: Address,
    secret: String,
    dir: PathBuf,
}

/// Makes a broker of each engine.
struct Brokers {
    settings: Settings,
    first_vhost: String,
    http: Arc<Management>,
    /// The node's sockets, for HTTP to list.
    listeners: Vec<management::Listener>,
    warnings: Once,
}

/// The broker of one engine.
struct Broker {
    http: Arc<Management>,
    /// Taken once it has finished.
    running: RwLock<Option<(Server, Engine)>>,
}

impl NodeSettings {
    /// `None` if there are no peers.
    pub(super) fn read(sources: &Sources, dir: Option<&Path>) -> Result<Option<NodeSettings>, Error> {
        let Some(list) = sources.get("peers") else {
            // A secret alone may be left in the environment, as for a folder that has been detached.
            return match sources.get("node").or(sources.get("peer_listen")) {
                Some(unused) => {
                    Err(Error::invalid(format!("{unused} is for a node of a cluster; add --peers LIST")))
                }
                None => Ok(None),
            };
        };
        let needs = |what: &str| Error::invalid(format!("{list} needs {what}"));
        let peers = Member::parse_list(&list.text)
            .map_err(|cause| Error::invalid(format!("{list} is wrong: {cause}")))?;
        let name = sources.get("node").ok_or_else(|| needs("this node's name; add --node NAME"))?;
        let own: Member =
            (peers.iter().find(|member| member.name == name.text).cloned()).ok_or_else(|| {
                Error::invalid(format!("{name} is {:?}, which {list} does not list", name.text))
            })?;
        let secret = match sources.path("cluster_secret_file") {
            Some(path) if outranks(sources, "cluster_secret_file", "cluster_secret")? => {
                text_file::read_secret(&path).map_err(retryable)?
            }
            _ => (sources.get("cluster_secret").map(|given| given.text.clone())).ok_or_else(|| {
                needs("a secret; set LEVERET_CLUSTER_SECRET, or add --cluster-secret-file FILE")
            })?,
        };
        if secret.len() < MIN_SECRET_BYTES {
            return Err(Error::invalid(format!(
                "the cluster's secret needs at least {MIN_SECRET_BYTES} bytes; make one with `openssl rand -hex 32`"
            )));
        }
        let dir = dir.ok_or_else(|| needs("a data folder; leave out --in-memory"))?.into();
        let listen = match address(sources, "peer_listen", 25672)? {
            Some(listen) => listen,
            None if sources.get("peer_listen").is_some() => return Err(needs("an address in --peer-listen")),
            None => Address::resolve(&own.address, format!("{list}, or set --peer-listen"))?,
        };
        Ok(Some(NodeSettings { own, peers, listen, secret, dir }))
    }

    pub(super) fn run(
        self,
        settings: Settings,
        mut signals: Signals,
        [amqp, http]: [Vec<Listener>; 2],
    ) -> Result<(), Error> {
        let (peers, engine) = (self.listen.bind()?, settings.engine.clone().into_settings());
        tracing::info!("node {} is listening for its peers on {}", self.own.name, peers.addr);
        let first_vhost = engine.first_vhost.clone();
        let node = cluster::Settings { own: self.own, peers: self.peers, engine };
        let cluster = Cluster::new(node, store::real_disk(&self.dir)?, &self.secret)?;
        let http = Arc::new(Management::start_in(&cluster, http)?);
        let listeners = amqp.iter().map(|it| management::Listener::amqp(it.addr, &it.tls));
        let listeners = listeners.chain(http.listeners().iter().cloned()).collect();
        let brokers = Arc::new(Brokers { settings, first_vhost, http, listeners, warnings: Once::new() });
        signals.finish_start();
        let running =
            cluster.start(brokers.clone(), (peers, amqp), server::relay_limit(), signals.stopper())?;
        // At once, as a node cannot serve before the others have been started too.
        notify::send("READY=1");

        signals.wait_for_stop(|| reload_certificates(&brokers.settings));
        notify::send("STOPPING=1");
        tracing::info!("stopping");
        running.stop()
    }
}

impl Service for Brokers {
    fn serve(&self, engine: Owner) -> Result<Arc<dyn Serving>, Error> {
        let engine = Engine::with_owner(engine, &self.first_vhost);
        import_definitions(&self.settings, &engine)?;
        let server = self.settings.server(&engine).serve(Vec::new())?;
        self.http.attach(server.broker(self.listeners.clone()));
        self.warnings.call_once(|| warn_about_setup(&self.settings, &engine.owner().access));
        Ok(Arc::new(Broker { http: Arc::clone(&self.http), running: RwLock::new(Some((server, engine))) }))
    }
}

impl Serving for Broker {
    fn adopt(&self, client: Client) {
        match (client, self.running.read().as_deref()) {
            (Client::Amqp(accepted), Ok(Some((server, _)))) => server.loops().adopt(accepted),
            (Client::Amqp(_), _) => {}
            (Client::Http(link, peer), _) => self.http.adopt(link, peer),
        }
    }

    fn stop(&self) {
        self.http.detach();
        if let Ok(Some((server, engine))) = self.running.read().as_deref() {
            server.loops().close_connections();
            // Closing a front cannot fail. Whether its last changes commit is for the node to see.
            drop(engine.close());
        }
    }

    fn finish(&self) {
        let running = self.running.write().map(|mut running| running.take()).ok();
        drop(running);
    }
}
