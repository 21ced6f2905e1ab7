//! HTTP on a node of a cluster: what the API shows of the cluster, and how a follower passes requests on.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::http::Request;
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;

use super::failure::{Failure, Reply};
use super::json;
pub(super) use crate::cluster::Cluster;
use crate::cluster::{Leader, Member, MemberReport, Reached, Report, Role};
use crate::error::Error;
use crate::sync::lock;

/// One client's way to the leader. Its link is kept from one request to the next.
pub(super) struct Relay {
    cluster: Arc<Cluster>,
    peer: SocketAddr,
    kept: Mutex<Option<Link>>,
}

/// A link that is ready for a request.
pub(super) struct Link {
    leader: Leader,
    requests: SendRequest<Incoming>,
}

impl Relay {
    pub(super) fn new(cluster: &Arc<Cluster>, peer: SocketAddr) -> Relay {
        Relay { cluster: Arc::clone(cluster), peer, kept: Mutex::default() }
    }

    /// `None` if this node leads.
    pub(super) async fn other_leader(&self) -> Result<Option<Link>, Failure> {
        let kept = lock(&self.kept).take().filter(|link| self.cluster.is_led_by(&link.leader));
        if let Some(mut link) = kept
            && link.requests.ready().await.is_ok()
        {
            return Ok(Some(link));
        }
        match self.cluster.reach_for_http(self.peer).await {
            None => Err(Failure::unavailable(self.cluster.fault().map_or_else(
                || "this node cannot reach its cluster's leader".into(),
                |fault| format!("this node does not serve: {fault}"),
            ))),
            Some(Reached::Here(_)) => Ok(None),
            Some(Reached::There(stream, leader)) => {
                let (requests, connection) =
                    http1::handshake(TokioIo::new(stream)).await.map_err(|_| lost())?;
                let (cluster, its_leader) = (Arc::clone(&self.cluster), leader.clone());
                tokio::spawn(async move {
                    tokio::select! {
                        biased;
                        _ = connection => {}
                        () = cluster.deposed(&its_leader) => {}
                    }
                });
                Ok(Some(Link { leader, requests }))
            }
        }
    }

    pub(super) async fn forward(&self, mut link: Link, request: Request<Incoming>) -> Reply {
        let response = link.requests.send_request(request).await.map_err(|_| lost())?;
        *lock(&self.kept) = Some(link);
        Ok(response.map(Body::new))
    }
}

fn lost() -> Failure {
    Failure::unavailable(
        "the link to the cluster's leader has broken, so the request may or may not have taken effect",
    )
}

/// Adds the node `name`, and returns whether it is new.
pub(super) async fn add(cluster: &Cluster, name: &str, address: &str) -> Result<bool, Error> {
    cluster.add(Member::new(name, address)?).await
}

pub(super) fn describe(cluster: &Cluster) -> json::Cluster {
    let Report { id, term, elections, committed, log_bytes, members } = cluster.report();
    let members = members.into_iter().map(describe_member).collect();
    json::Cluster {
        id: format!("{id:016x}"),
        leader: cluster.name().into(),
        term,
        elections,
        committed,
        log_bytes,
        members,
    }
}

fn describe_member(MemberReport { member, role, lag, facts, fault }: MemberReport) -> json::Member {
    let role = match role {
        Role::Leader => "leader",
        Role::Follower => "follower",
        Role::Learner => "learner",
    };
    let (online, facts) = (facts.is_some(), facts.unwrap_or_default());
    json::Member {
        name: member.name,
        address: member.address,
        role: role.into(),
        online,
        healthy: fault.is_none(),
        fault,
        lag,
        version: facts.version,
        uptime: facts.uptime_ms,
        mem_used: facts.memory_bytes,
        mem_limit: facts.memory_limit,
        disk_used: facts.disk_bytes,
        disk_free: facts.free_disk_bytes,
        disk_free_limit: facts.free_disk_limit,
    }
}
