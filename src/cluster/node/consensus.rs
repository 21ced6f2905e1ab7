//! A node's part in Raft, for as long as its folder stays open, and what the tasks around it share.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::{Instant as _, Raft, RaftMetrics, ServerState};
use tokio::sync::{Notify, SetOnce};
use tokio::time::{Instant, timeout};

use super::folder::Contents;
use super::state::Node;
use crate::cluster::member::Member;
use crate::cluster::raft::log::RaftLog;
use crate::cluster::raft::network::Network;
use crate::cluster::raft::protocol::{Folder, Status};
use crate::cluster::raft::replica::Replica;
use crate::cluster::raft::types::{self, ClusterId, LEASE, Membership, NodeId, Types, Vote};
use crate::error::{Error, ErrorKind};
use crate::store::Usage;
use crate::sync::lock;

/// How long a node goes on without word from its leader, or a leader without a majority, before its clients are sent
/// away. No promise rests on it, since only a majority confirms. It lets a short hiccup pass unseen.
pub(super) const SILENCE: Duration = Duration::from_millis(1500);
/// How often a task looks at what openraft does not announce.
pub(super) const TICK: Duration = Duration::from_millis(50);
/// A node has caught up if it has applied what was committed this long ago.
const MAX_LAG: Duration = Duration::from_secs(2);

pub(super) type Metrics = RaftMetrics<Types>;

pub(super) struct Consensus {
    pub(super) node: Arc<Node>,
    pub(super) id: NodeId,
    pub(super) raft: Raft<Types, Replica>,
    pub(super) log: RaftLog,
    pub(super) replica: Replica,
    /// Told when a link that has carried appends ends.
    pub(super) link_ended: Notify,
    /// Held while a snapshot is received.
    pub(super) receiving: tokio::sync::Mutex<()>,
    notes: Mutex<Notes>,
    /// Set when it is to end, with the failure that ends it.
    ending: SetOnce<Option<Error>>,
}

/// What the tasks have found out.
#[derive(Default)]
pub(super) struct Notes {
    /// What the others have last told this node as their leader, and when, by name.
    pub(super) heard: BTreeMap<String, (Instant, Status)>,
    /// Whom an operator wants to lead.
    pub(super) successor: Option<NodeId>,
    pub(super) lost_leader: Option<Vote>,
    pub(super) is_stalled: bool,
    /// All that was committed at this time has been applied.
    pub(super) caught_up_to: Option<Instant>,
    pub(super) usage: Option<Usage>,
}

impl Consensus {
    pub(super) async fn start(
        node: &Arc<Node>,
        log: RaftLog,
        contents: &Contents,
    ) -> Result<Arc<Consensus>, Error> {
        let position = contents.position.clone().unwrap_or_default();
        let id: NodeId = log.identity().map_or(0, |(id, _)| id);
        let has_formed =
            position.applied.is_some_and(|first| (first.index, first.leader_id.node_id) == (0, id));
        let replica = Replica::new(node.opener.clone(), Arc::clone(&contents.store), position);
        let (config, network) = (Arc::new(types::config()), Network::new(&node.machine, &log));
        let raft = Raft::new(id, config, network, log.clone(), replica.clone()).await.map_err(|cause| {
            let fault = contents.store.fault().or(log.store().fault()).cloned();
            fault.unwrap_or_else(|| {
                Error::new(ErrorKind::Damaged, format!("the store and the Raft log disagree: {cause}"))
            })
        })?;
        if has_formed {
            drop(raft.trigger().elect(false).await);
        }
        let (link_ended, receiving, notes) = Default::default();
        let (node, ending) = (Arc::clone(node), SetOnce::new());
        Ok(Arc::new(Consensus { node, id, raft, log, replica, link_ended, receiving, notes, ending }))
    }

    pub(super) fn metrics<T>(&self, read: impl FnOnce(&Metrics) -> T) -> T {
        read(&self.raft.metrics().borrow_watched())
    }

    pub(super) fn notes<T>(&self, act: impl FnOnce(&mut Notes) -> T) -> T {
        act(&mut lock(&self.notes))
    }

    /// Waits until `look` finds something. It is called at each change of the metrics, and at each [`TICK`].
    pub(super) async fn until<T>(&self, mut look: impl FnMut(&Metrics) -> Option<T>) -> T {
        let mut metrics = self.raft.metrics();
        loop {
            if let Some(found) = look(&metrics.borrow_and_update()) {
                return found;
            }
            if let Ok(Err(_)) = timeout(TICK, metrics.changed()).await {
                tokio::time::sleep(TICK).await;
            }
        }
    }

    pub(super) fn cluster(&self) -> Option<ClusterId> {
        self.replica.position(|position| position.applied.map(|_| position.cluster))
    }

    /// Has it end. Only the first reason counts.
    pub(super) fn end(&self, failure: Option<Error>) {
        drop(self.ending.set(failure));
    }

    pub(super) fn is_ending(&self) -> bool {
        self.ending.initialized()
    }

    pub(super) async fn ended(&self) {
        self.ending.wait().await;
    }

    pub(super) fn failure(&self) -> Option<Error> {
        self.ending.get()?.clone()
    }

    pub(super) async fn shut_down(&self) {
        if let Err(cause) = self.raft.shutdown().await {
            tracing::error!("Raft did not stop in good order: {cause}");
        }
    }

    /// For a node that knows a leader: why it is not to be counted on.
    pub(super) fn fault(&self) -> Option<&'static str> {
        let is_voter = self.metrics(|metrics| {
            let voters = metrics.committed_membership_config.get_joint_config();
            !voters.is_empty() && voters.iter().all(|voters| voters.contains(&self.id))
        });
        self.notes(|notes| match notes.caught_up_to {
            _ if notes.is_stalled => Some("its disk is full, or takes seconds to sync"),
            Some(time) if time.elapsed() < MAX_LAG => (!is_voter).then_some("it is not a voter"),
            _ => Some("it is catching up"),
        })
    }

    pub(super) fn describe(&self, status: &mut Status) {
        status.id = Some(self.id);
        status.folder = self.cluster().map_or(Folder::Empty, Folder::Replica);
        self.metrics(|metrics| {
            status.members = members(metrics.committed_membership_config.membership());
            status.vote = Some(metrics.vote);
            status.is_leading = has_majority_within(metrics, LEASE);
        });
        status.last_log = self.raft.data_metrics().borrow_watched().last_log;
        self.notes(|notes| {
            (status.lost_leader, status.is_stalled) = (notes.lost_leader, notes.is_stalled);
            if let Some(Usage { log_bytes, free_bytes, free_limit }) = notes.usage {
                let facts = &mut status.facts;
                (facts.disk_bytes, facts.free_disk_bytes, facts.free_disk_limit) =
                    (log_bytes, free_bytes, free_limit);
            }
        });
    }

    /// What the node `id` has said of itself lately, if it is the one at its member's address.
    pub(super) fn heard_from(&self, id: NodeId, member: &Member) -> Option<Status> {
        self.heard_at(member).filter(|status| status.id == Some(id))
    }

    /// What the node at the address of `member` has said lately.
    pub(super) fn heard_at(&self, member: &Member) -> Option<Status> {
        let heard = self.notes(|notes| notes.heard.get(&member.name).cloned());
        heard.filter(|(time, _)| time.elapsed() < SILENCE).map(|(_, status)| status)
    }
}

/// Whether the node leads, and a majority has answered it within `time`.
pub(super) fn has_majority_within(metrics: &Metrics, time: Duration) -> bool {
    let is_alone = || metrics.membership_config.voter_ids().eq([metrics.id]);
    metrics.state == ServerState::Leader
        && (metrics.last_quorum_acked.is_some_and(|acked| acked.elapsed() < time) || is_alone())
}

/// The index of the last entry that the leader knows node `id` to have synced.
pub(super) fn matched(metrics: &Metrics, id: NodeId) -> Option<u64> {
    Some(metrics.replication.as_ref()?.get(&id)?.as_ref()?.index)
}

/// Each member once, by name. While a node is being replaced, two ids have its name.
pub(super) fn members(membership: &Membership) -> Vec<Member> {
    let mut members: Vec<Member> = membership.nodes().map(|(_, member)| member.clone()).collect();
    members.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    members.dedup();
    members
}
