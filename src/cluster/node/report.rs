//! How the cluster stands, as its leader sees it.

use super::consensus::{Metrics, matched, members};
use super::state::Node;
use crate::cluster::member::Member;
use crate::cluster::raft::protocol::{Facts, Status};

/// The whole cluster.
#[derive(Debug, Default)]
pub struct Report {
    /// Drawn when it formed.
    pub id: u64,
    /// Raft's term.
    pub term: u64,
    /// How many leaders it has elected.
    pub elections: u64,
    /// The index of the last committed entry.
    pub committed: u64,
    /// The size of the leader's Raft log.
    pub log_bytes: u64,
    /// By name.
    pub members: Vec<MemberReport>,
}

/// One member.
#[derive(Debug)]
pub struct MemberReport {
    /// Its name and address.
    pub member: Member,
    /// Its part.
    pub role: Role,
    /// How many committed entries it has not synced.
    pub lag: u64,
    /// `None` if it does not answer.
    pub facts: Option<Facts>,
    /// Why it is not to be counted on.
    pub fault: Option<String>,
}

/// A member's part in the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It runs the engine.
    Leader,
    /// It votes.
    Follower,
    /// It is sent the log, but does not vote yet.
    Learner,
}

pub(in crate::cluster) fn report(node: &Node) -> Report {
    let Some(consensus) = node.consensus() else { return Report::default() };
    let metrics: Metrics = consensus.metrics(Metrics::clone);
    let (membership, committed) =
        (&metrics.membership_config, metrics.local_committed.map_or(0, |id| id.index));
    let describe = |member: Member| {
        let is_own = member.name == node.settings.own.name;
        let status: Option<Status> = if is_own { Some(node.status()) } else { consensus.heard_at(&member) };
        let listed = || membership.nodes().find(|(_, it)| **it == member).map(|(id, _)| *id);
        let id = status.as_ref().and_then(|status| status.id).or_else(listed);
        let role = match id {
            _ if is_own => Role::Leader,
            Some(id) if membership.voter_ids().any(|voter| voter == id) => Role::Follower,
            _ => Role::Learner,
        };
        let lag = committed.saturating_sub(id.and_then(|id| matched(&metrics, id)).unwrap_or(0));
        let (facts, fault) =
            status.map_or((None, Some("it does not answer".into())), |it| (Some(it.facts), it.fault));
        MemberReport { member, role, lag, facts, fault }
    };
    let (id, elections) = consensus.replica.position(|position| (position.cluster, position.elections));
    let members = members(membership.membership()).into_iter().map(describe).collect();
    Report {
        id,
        term: metrics.current_term,
        elections,
        committed,
        log_bytes: consensus.log.sizes().0,
        members,
    }
}
