//! Who the members are. The leader asks each how it stands, and takes one step at a time towards a cluster in which
//! the node at each member's address is that member's voter.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use openraft::{ChangeMembers, Precondition, ServerState};
use tokio::time::{Instant, sleep, timeout};

use super::consensus::{Consensus, matched, members};
use super::state::Node;
use crate::cluster::member::{MAX_MEMBERS, Member};
use crate::cluster::raft::network::Caller;
use crate::cluster::raft::protocol::{Folder, Status};
use crate::cluster::raft::types::{ClusterId, Membership, NodeId, StoredMembership};
use crate::error::{Error, ErrorKind};

/// The time between two rounds of questions.
const PAUSE: Duration = Duration::from_millis(250);
/// For a change to commit.
const CHANGE_PATIENCE: Duration = Duration::from_secs(10);

type Change = ChangeMembers<NodeId, Member>;

pub(super) async fn run(consensus: &Consensus) -> Infallible {
    tokio::join!(biased; ask(consensus), reconcile(consensus)).0
}

async fn membership_as_leader(consensus: &Consensus) -> Arc<StoredMembership> {
    consensus
        .until(|metrics| (metrics.state == ServerState::Leader).then(|| metrics.membership_config.clone()))
        .await
}

async fn ask(consensus: &Consensus) -> Infallible {
    loop {
        let (node, membership) = (&consensus.node, membership_as_leader(consensus).await);
        let keep_asking = async |member: Member| {
            let mut caller = Caller::new(&node.machine, &member.address);
            loop {
                let time_us = consensus.cluster().and_then(|cluster| Some((cluster, node.time_us(cluster)?)));
                let answer = caller.status(time_us).await.ok().filter(|status| status.name == member.name);
                consensus.notes(|notes| match answer {
                    Some(status) => notes.heard.insert(member.name.clone(), (Instant::now(), status)),
                    None => notes.heard.remove(&member.name),
                });
                sleep(PAUSE).await;
            }
        };
        let others = members(membership.membership())
            .into_iter()
            .filter(|member| member.name != node.settings.own.name);
        let asking = async {
            let _: Vec<Infallible> = join_all(others.map(keep_asking)).await;
            std::future::pending().await
        };
        let has_changed = consensus.until(|metrics| {
            (metrics.state != ServerState::Leader
                || metrics.membership_config.log_id() != membership.log_id())
            .then_some(())
        });
        tokio::select! {
            biased;
            () = has_changed => {}
            () = asking => {}
        }
    }
}

async fn reconcile(consensus: &Consensus) -> Infallible {
    loop {
        let membership = membership_as_leader(consensus).await;
        let committed: Option<u64> = consensus.metrics(|metrics| metrics.local_committed.map(|id| id.index));
        sleep(PAUSE).await;
        let cluster = consensus.cluster();
        let id_at = |member: &Member| {
            consensus.heard_at(member).and_then(|status| id_to_join(&status, cluster?).ok())
        };
        let has_caught_up = |id: NodeId| {
            consensus.metrics(|metrics| matched(metrics, id)).is_some_and(|it| Some(it) >= committed)
        };
        if let Some(change) = next_change(membership.membership(), id_at, has_caught_up)
            && let Err(error) = commit(consensus, &membership, change).await
        {
            tracing::debug!("{error}");
        }
    }
}

/// The id under which the node of `status` may be a member of `cluster`, or why it may not.
fn id_to_join(status: &Status, cluster: ClusterId) -> Result<NodeId, &'static str> {
    match status.folder {
        Folder::Replica(other) if other != cluster => Err("is a node of another cluster"),
        Folder::Brought(_) => Err("has data of its own; start it on an empty folder"),
        _ => status.id.ok_or("has not opened its folder"),
    }
}

/// A node that has lost its disk has a new id, and may have forgotten a vote or an entry that it gave under the old.
/// So it learns under the new one, and takes the old one's place as a voter once it has caught up.
fn next_change(
    membership: &Membership,
    id_at: impl Fn(&Member) -> Option<NodeId>,
    has_caught_up: impl Fn(NodeId) -> bool,
) -> Option<Change> {
    if let [_, .., last] = &membership.get_joint_config()[..] {
        return Some(Change::ReplaceAllVoters(last.clone()));
    }
    members(membership).into_iter().find_map(|member| {
        let id = id_at(&member)?;
        let is_outdated = |other: &NodeId| *other != id && membership.get_node(other) == Some(&member);
        let old_voters: BTreeSet<NodeId> = membership.voter_ids().filter(is_outdated).collect();
        let old_learners: BTreeSet<NodeId> = membership.non_write_voter_ids().filter(is_outdated).collect();
        if membership.get_node(&id).is_none() {
            Some(Change::Batch(vec![
                Change::RemoveNodes(old_learners),
                Change::AddNodes([(id, member)].into()),
            ]))
        } else if !old_learners.is_empty() {
            Some(Change::RemoveNodes(old_learners))
        } else {
            (membership.non_write_voter_ids().any(|learner| learner == id) && has_caught_up(id)).then(|| {
                Change::Batch(vec![Change::AddVoterIds([id].into()), Change::RemoveVoters(old_voters)])
            })
        }
    })
}

/// Makes `change`, unless the membership is no longer `before`.
async fn commit(consensus: &Consensus, before: &StoredMembership, change: Change) -> Result<(), Error> {
    let unchanged = Precondition::LastMembershipLogId { last_membership_log_id: *before.log_id() };
    match timeout(CHANGE_PATIENCE, consensus.raft.change_membership_if(change, false, [unchanged])).await {
        Ok(Ok(_)) => {
            let now = consensus.metrics(|metrics| metrics.membership_config.clone());
            let names = |ids: Vec<NodeId>| {
                Vec::from_iter(ids.iter().filter_map(|id| Some(&now.get_node(id)?.name[..]))).join(",")
            };
            let (voters, learners) =
                (names(now.voter_ids().collect()), names(now.membership().non_write_voter_ids().collect()));
            tracing::info!(%voters, %learners, "the membership has changed");
            Ok(())
        }
        Ok(Err(cause)) => Err(busy(format!("the membership cannot be changed now; try again ({cause})"))),
        Err(_) => Err(busy("no majority has taken the change so far, and it may yet take effect".into())),
    }
}

fn busy(text: String) -> Error {
    Error::new(ErrorKind::WouldBlock, text)
}

fn leading(node: &Node) -> Result<(Arc<Consensus>, Arc<StoredMembership>), Error> {
    let consensus = node.consensus().filter(|it| it.metrics(|metrics| metrics.state == ServerState::Leader));
    let consensus = consensus.ok_or_else(|| busy("the leader has just changed; try again".into()))?;
    let membership = consensus.metrics(|metrics| metrics.membership_config.clone());
    Ok((consensus, membership))
}

/// The ids of the member `name`.
fn ids_of(membership: &StoredMembership, name: &str) -> Result<BTreeMap<NodeId, Member>, Error> {
    let named = membership.nodes().filter(|(_, member)| member.name == name);
    Some(named.map(|(id, member)| (*id, member.clone())).collect::<BTreeMap<_, _>>())
        .filter(|ids| !ids.is_empty())
        .ok_or_else(|| Error::new(ErrorKind::NotFound, format!("the cluster has no node called {name:?}")))
}

/// Makes the node that runs at the address of `member` a learner. It becomes a voter once it has caught up.
/// Returns whether it is new.
pub(in crate::cluster) async fn add(node: &Node, member: Member) -> Result<bool, Error> {
    let (consensus, membership) = leading(node)?;
    let present = members(membership.membership());
    if present.contains(&member) {
        return Ok(false);
    }
    present.iter().try_for_each(|other| member.check_differs_from(other))?;
    if present.len() >= MAX_MEMBERS {
        return Err(Error::invalid(format!("a cluster has at most {MAX_MEMBERS} nodes")));
    }
    // The nodes of that list would form another cluster if they all lost their disks, which a minority may.
    if 2 * node.settings.peers.len() <= present.len() + 1 {
        return Err(Error::invalid(format!(
            "node {} lists too few of the members; first restart each node with a --peers that lists all",
            node.settings.own.name
        )));
    }
    let status = (Caller::new(&node.machine, &member.address).status(None).await)
        .map_err(|cause| Error::invalid(format!("cannot reach {member}: {cause}; start that node first")))?;
    if status.name != member.name {
        return Err(Error::invalid(format!("the node at {} is called {}", member.address, status.name)));
    }
    let id = id_to_join(&status, consensus.cluster().unwrap_or_default())
        .map_err(|why| Error::invalid(format!("{member} {why}")))?;
    commit(&consensus, &membership, Change::AddNodes([(id, member)].into())).await.map(|()| true)
}

/// Takes the member `name` out, unless the rest would have no majority.
pub(in crate::cluster) async fn remove(node: &Node, name: &str) -> Result<(), Error> {
    let (consensus, membership) = leading(node)?;
    let ids = ids_of(&membership, name)?;
    let (voters, learners): (BTreeSet<NodeId>, _) =
        ids.keys().partition(|id| membership.voter_ids().any(|it| it == **id));
    let rest: Vec<NodeId> = membership.voter_ids().filter(|id| !voters.contains(id)).collect();
    let is_up = |id: &&NodeId| {
        **id == consensus.id
            || membership.get_node(id).is_some_and(|member| consensus.heard_from(**id, member).is_some())
    };
    let up = rest.iter().filter(is_up).count();
    if 2 * up <= rest.len() {
        let count = rest.len();
        return Err(Error::invalid(format!(
            "without {name} there would be no majority: {up} of the other {count} voters are up"
        )));
    }
    commit(
        &consensus,
        &membership,
        Change::Batch(vec![Change::RemoveVoters(voters), Change::RemoveNodes(learners)]),
    )
    .await
}

/// Has the member `name` take over, if it can.
pub(in crate::cluster) fn hand_over(node: &Node, name: &str) -> Result<(), Error> {
    let (consensus, membership) = leading(node)?;
    let is_fit = |id: NodeId, member: &Member| {
        id == consensus.id || consensus.heard_from(id, member).is_some_and(|status| status.fault.is_none())
    };
    let (id, _) = (ids_of(&membership, name)?.into_iter().find(|(id, member)| is_fit(*id, member)))
        .ok_or_else(|| {
            Error::invalid(format!("node {name} cannot lead, as it is down or has not caught up"))
        })?;
    consensus.notes(|notes| notes.successor = Some(id).filter(|id| *id != consensus.id));
    Ok(())
}
