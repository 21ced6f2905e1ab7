//! Opens a node's data folder, and makes the first node's the start of a cluster.

use std::collections::BTreeMap;
use std::sync::Arc;

use openraft::impls::leader_id_adv::LeaderId;

use super::state::Node;
use crate::cluster::member::Member;
use crate::cluster::raft::log::{Index, RaftLog};
use crate::cluster::raft::protocol::Folder;
use crate::cluster::raft::replica::Opener;
use crate::cluster::raft::stores;
use crate::cluster::raft::types::{Entry, LogId, NodeId, Position, StoredMembership, encode};
use crate::error::Error;
use crate::store::{self, Op, RAFT_FOLDER, Role, Store};

/// A folder that is open.
pub(super) struct Contents {
    pub(super) store: Arc<Store>,
    /// `None` unless the store is a replica, or a copy of one.
    pub(super) position: Option<Position>,
    /// `None` for data that the node has not been given by its cluster. With a log the node has an id.
    pub(super) log: Option<RaftLog>,
    /// Whether a single broker has left the store in good order.
    is_clean: bool,
}

/// Opens the Raft log, and hands `visit` each of its entries. Blocks.
pub(in crate::cluster) fn open_log(
    opener: &Opener,
    visit: impl FnMut(Entry) -> Result<(), Error>,
) -> Result<(Store, Index), Error> {
    let disk = opener.machine.disk();
    let folder = disk.subfolder(RAFT_FOLDER).map_err(|cause| {
        Error::io(
            format_args!("cannot create the folder {}", disk.path().join(RAFT_FOLDER).display()),
            &cause,
        )
    })?;
    let options = store::Options { role: Role::Single, free_disk_limit: Some(0), ..opener.options() };
    let (store, opened) = opener.machine.open_store(folder, options)?;
    Ok((store, Index::load(opened, visit)?))
}

/// Data that is not the cluster's is left as it is, so that a mistake in the settings changes nothing.
pub(super) async fn open(node: &Node) -> Result<Contents, Error> {
    let opener = node.opener.clone();
    let open = move || {
        let (store, opened) = opener.open_replica()?;
        let position = Position::of(&opened.position)?;
        let is_empty = position.is_none() && opened.contents.scopes().all(|scope| scope == 0);
        let disk = opener.machine.disk();
        let names = disk
            .list()
            .map_err(|cause| Error::io(format_args!("cannot list {}", disk.path().display()), &cause))?;
        let has_log = position.is_some() && names.iter().any(|name| name == RAFT_FOLDER);
        let log = (is_empty || has_log).then(|| open_log(&opener, |_| Ok(()))).transpose()?;
        Ok((Contents { store: Arc::new(store), position, log: None, is_clean: opened.clean }, log))
    };
    let (mut contents, log) = node.machine.blocking(open).await?;
    let Some(log) = log.map(|(store, index)| RaftLog::new(store, index)) else { return Ok(contents) };
    let own = &node.settings.own.name;
    match log.identity() {
        Some((_, name)) if name != *own && contents.position.is_some() => {
            let path = node.machine.disk().path().display().to_string();
            return Err(Error::invalid(format!("{path} belongs to node {name}, not to {own}; check --node")));
        }
        Some((_, name)) if name == *own => {}
        None if contents.position.is_some() => {
            return stores::close(&node.machine, log.store()).await.map(|()| contents);
        }
        _ => log.set_identity((node.machine.random(), own.clone())).await?,
    }
    contents.log = Some(log);
    Ok(contents)
}

impl Contents {
    pub(super) fn folder(&self) -> Folder {
        match (self.position.as_ref().map(|position| position.cluster), &self.log) {
            (Some(cluster), Some(_)) => Folder::Replica(cluster),
            (None, Some(_)) => Folder::Empty,
            (origin, None) => Folder::Brought(origin),
        }
    }

    /// Writes the store as if it had applied a first entry, which makes this node and `others` the voters. No log
    /// has that entry, so the others get the store as a snapshot, with whatever data it was brought with.
    pub(super) async fn form_cluster(
        &mut self,
        node: &Node,
        others: Vec<(NodeId, Member)>,
    ) -> Result<(), Error> {
        let log = match self.log.clone() {
            Some(log) => log,
            None => self.start_log(node).await?,
        };
        let id: NodeId = log.identity().map_or(0, |(id, _)| id);
        let members: BTreeMap<NodeId, Member> =
            others.into_iter().chain([(id, node.settings.own.clone())]).collect();
        let first = LogId::new(LeaderId { term: 0, node_id: id }, 0);
        let position = Position {
            cluster: node.machine.random(),
            applied: Some(first),
            membership: StoredMembership::new(Some(first), members.into()),
            is_clean: self.is_clean,
            ..Position::default()
        };
        stores::write(&self.store, vec![Op::Position(encode(&position)), Op::BeginEpoch]).await?;
        tracing::info!("formed the cluster {:016x}", position.cluster);
        Ok(())
    }

    async fn start_log(&mut self, node: &Node) -> Result<RaftLog, Error> {
        // First, or a crash could leave the new id beside a position in some earlier cluster.
        stores::write(&self.store, vec![Op::Position(Vec::new()), Op::BeginEpoch]).await?;
        let opener = node.opener.clone();
        let open = move || {
            store::discard_raft_log(opener.machine.disk())?;
            open_log(&opener, |_| Ok(()))
        };
        let (store, index) = node.machine.blocking(open).await?;
        let log = self.log.insert(RaftLog::new(store, index));
        log.set_identity((node.machine.random(), node.settings.own.name.clone())).await.map(|()| log.clone())
    }

    pub(super) async fn close_stores(self, node: &Node) -> Result<(), Error> {
        let closed = stores::close(&node.machine, &self.store).await;
        match &self.log {
            Some(log) => closed.and(stores::close(&node.machine, log.store()).await),
            None => closed,
        }
    }
}
