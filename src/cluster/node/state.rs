//! What a node knows whether or not its folder is open, and shows to its doors and to other nodes.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{SetOnce, watch};
use tokio::time::Instant;

use super::consensus::Consensus;
use crate::cluster::machine::{Machine, Serving};
use crate::cluster::member::Member;
use crate::cluster::raft::protocol::{Facts, Folder, Status};
use crate::cluster::raft::replica::Opener;
use crate::cluster::raft::types::{ClusterId, Vote};
use crate::engine;
use crate::sync::{Meter, lock};

/// How to run a node.
pub struct Settings {
    /// Its own entry of `peers`.
    pub own: Member,
    /// The nodes that form the cluster, or that lead to it. The first leads first.
    pub peers: Vec<Member>,
    /// For each engine that it starts.
    pub engine: engine::Settings,
}

/// One term of one leader.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leader {
    pub(in crate::cluster) cluster: ClusterId,
    pub(in crate::cluster) vote: Vote,
    pub(in crate::cluster) member: Member,
}

/// Where a node sends its clients.
#[derive(Clone)]
pub enum Door {
    /// Nowhere, as it knows no leader that serves.
    Shut,
    Here(Leader, Arc<dyn Serving>),
    There(Leader),
}

pub struct Node {
    pub settings: Settings,
    pub machine: Arc<dyn Machine>,
    pub(super) opener: Opener,
    pub door: watch::Sender<Door>,
    /// Tells this process from another of the same name.
    pub(super) run: u64,
    started: Instant,
    stopping: SetOnce<()>,
    standing: Mutex<Standing>,
}

#[derive(Default)]
struct Standing {
    folder: Folder,
    consensus: Option<Arc<Consensus>>,
    /// Why it knows no leader, as far as it can tell.
    reason: Option<String>,
    /// A reading of the leader's engine time, and when that was.
    time: Option<(ClusterId, u64, Instant)>,
}

impl Door {
    pub fn leader(&self) -> Option<&Leader> {
        match self {
            Door::Shut => None,
            Door::Here(leader, _) | Door::There(leader) => Some(leader),
        }
    }
}

impl Node {
    pub fn new(settings: Settings, machine: Arc<dyn Machine>) -> Node {
        let meter = Meter::new(settings.engine.memory_limit(), || ());
        Node {
            opener: Opener {
                machine: Arc::clone(&machine),
                meter,
                free_disk_limit: settings.engine.free_disk_limit,
            },
            door: watch::Sender::new(Door::Shut),
            run: machine.random(),
            started: Instant::now(),
            stopping: SetOnce::new(),
            standing: Mutex::default(),
            settings,
            machine,
        }
    }

    /// Has the node hand over if it leads, and then close its folder.
    pub fn stop(&self) {
        drop(self.stopping.set(()));
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.initialized()
    }

    /// `None` if the node is told to stop first.
    pub(super) async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            _ = self.stopping.wait() => None,
            done = work => Some(done),
        }
    }

    pub(super) fn consensus(&self) -> Option<Arc<Consensus>> {
        lock(&self.standing).consensus.clone()
    }

    pub(super) fn set_consensus(&self, consensus: Option<Arc<Consensus>>) {
        lock(&self.standing).consensus = consensus;
        self.door.send_replace(Door::Shut);
    }

    pub(super) fn set_folder(&self, folder: Folder) {
        lock(&self.standing).folder = folder;
    }

    /// Notes why the node knows no leader, and logs that if it is news. `is_fault` if somebody has to act.
    pub(super) fn wait_because(&self, reason: String, is_fault: bool) {
        if lock(&self.standing).reason.replace(reason.clone()).as_ref() != Some(&reason) {
            match is_fault {
                true => tracing::error!("this node does not serve: {reason}"),
                false => tracing::info!("this node does not serve yet: {reason}"),
            }
        }
    }

    pub(super) fn stop_waiting(&self) {
        lock(&self.standing).reason = None;
    }

    /// Why the node is not a voter that knows a leader and has caught up.
    pub fn fault(&self) -> Option<String> {
        let (consensus, reason) = {
            let standing = lock(&self.standing);
            (standing.consensus.clone(), standing.reason.clone())
        };
        match consensus {
            _ if self.is_stopping() => Some("it is stopping".into()),
            Some(consensus) if self.door.borrow().leader().is_some() => consensus.fault().map(String::from),
            _ => Some(reason.unwrap_or_else(|| "it knows no leader".into())),
        }
    }

    pub(super) fn note_time(&self, cluster: ClusterId, time_us: u64) {
        lock(&self.standing).time = Some((cluster, time_us, Instant::now()));
    }

    /// What the last leader's engine would show as the time now, if this process has heard from one.
    pub(super) fn time_us(&self, cluster: ClusterId) -> Option<u64> {
        let (_, time_us, then) = lock(&self.standing).time.filter(|(of, ..)| *of == cluster)?;
        Some(time_us.saturating_add(then.elapsed().as_micros() as u64))
    }

    pub(super) fn status(&self) -> Status {
        let uptime: Duration = self.started.elapsed();
        let facts = Facts {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_ms: uptime.as_millis() as u64,
            memory_bytes: self.opener.meter.used(),
            memory_limit: self.opener.meter.limit(),
            ..Facts::default()
        };
        let folder = lock(&self.standing).folder;
        let mut status = Status {
            name: self.settings.own.name.clone(),
            run: self.run,
            peers: self.settings.peers.clone(),
            folder,
            fault: self.fault(),
            facts,
            ..Status::default()
        };
        self.consensus().inspect(|consensus| consensus.describe(&mut status));
        status
    }
}
