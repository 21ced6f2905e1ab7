//! Hastens the election after a leader's process has ended.
//!
//! Silence could be a busy leader, so openraft waits a second or more. But when a process ends, its links close and
//! its port refuses. Once a majority has seen that, they act as if the leader had handed over to the one of them with
//! the longest log. That only skips the wait: the election itself is Raft's, and no read relies on a lease.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use futures_util::future::join_all;
use openraft::raft::TransferLeaderRequest;
use tokio::time::{Instant, sleep};

use super::consensus::Consensus;
use super::upkeep::point_door;
use crate::cluster::raft::network::Caller;
use crate::cluster::raft::protocol::{Status, within};
use crate::cluster::raft::types::{LEASE, NodeId, Vote};

/// A node that takes longer to answer is left out of this try.
const PATIENCE: Duration = Duration::from_millis(100);
const PAUSE: Duration = Duration::from_millis(5);

pub(super) async fn run(consensus: &Consensus) -> Infallible {
    loop {
        consensus.link_ended.notified().await;
        let (vote, membership) =
            consensus.metrics(|metrics| (metrics.vote, metrics.membership_config.clone()));
        let id: NodeId = vote.leader_id.node_id;
        let Some(leader) = membership.get_node(&id).filter(|_| vote.is_committed() && id != consensus.id)
        else {
            continue;
        };
        let has_ended = match Caller::new(&consensus.node.machine, &leader.address).status(None).await {
            Ok(status) => status.id != Some(id),
            Err(cause) => cause.kind() != io::ErrorKind::TimedOut,
        };
        if has_ended && consensus.metrics(|metrics| metrics.vote) == vote {
            consensus.notes(|notes| notes.lost_leader = Some(vote));
            point_door(consensus, None);
            replace(consensus, vote).await;
            consensus.notes(|notes| notes.lost_leader = None);
        }
    }
}

/// Returns once there is another leader, or openraft's own timers are about to take over.
async fn replace(consensus: &Consensus, lost: Vote) {
    let membership = consensus.metrics(|metrics| metrics.membership_config.clone());
    let others = membership.voter_ids().filter(|id| ![consensus.id, lost.leader_id.node_id].contains(id));
    let addresses = others.filter_map(|id| membership.get_node(&id));
    let mut callers: Vec<Caller> =
        addresses.map(|it| Caller::new(&consensus.node.machine, &it.address)).collect();
    let deadline = Instant::now() + LEASE;
    while Instant::now() < deadline {
        let answers = join_all(callers.iter_mut().map(|caller| within(PATIENCE, caller.status(None)))).await;
        let vote = consensus.metrics(|metrics| metrics.vote);
        if vote != lost && vote.is_committed() {
            return;
        }
        let statuses = answers.into_iter().flatten().chain([consensus.node.status()]);
        let agreeing: Vec<Status> = statuses.filter(|status| status.lost_leader == Some(lost)).collect();
        let ids = || agreeing.iter().filter_map(|status| status.id);
        let is_majority = |voters: &std::collections::BTreeSet<NodeId>| {
            2 * ids().filter(|id| voters.contains(id)).count() > voters.len()
        };
        let best =
            agreeing.iter().max_by_key(|status| (status.last_log, status.id)).and_then(|status| status.id);
        match best.filter(|_| membership.get_joint_config().iter().all(is_majority)) {
            Some(best) if vote == lost => {
                let request = TransferLeaderRequest::new(lost, best, None);
                drop(tokio::time::timeout(PATIENCE, consensus.raft.handle_transfer_leader(request)).await);
            }
            // Another has campaigned before its log was known to be shorter, and cannot win.
            Some(best) if best == consensus.id && vote.leader_id.node_id != best => {
                drop(consensus.raft.trigger().elect(false).await);
                sleep(PATIENCE).await;
            }
            _ => {}
        }
        sleep(PAUSE).await;
    }
}
