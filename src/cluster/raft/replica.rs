//! The state machine: a store that is given each committed entry, with the [`Position`] that it leads to.
//!
//! The store syncs when it suits it, as the log has all that it may lose. So openraft's *snapshot* is only the word
//! that the store has synced up to some entry. Files are gathered when a follower needs them.

use std::io;
use std::sync::{Arc, Mutex};

use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftSnapshotBuilder, RaftStateMachine};
use openraft::type_config::alias::SnapshotOf;
use openraft::{EntryPayload, Snapshot};

use super::line::Line;
use super::stores;
use super::types::{
    Entry, LogId, Outcome, Position, Proposal, Round, SnapshotMeta, StoredMembership, Types, encode,
};
use crate::cluster::machine::Machine;
use crate::error::{Error, ErrorKind};
use crate::store::{self, BACKLOG_BYTES, Batch, Changes, Export, Op, Opened, Role, Store};
use crate::sync::{Meter, lock};

/// The files of a snapshot that is to be sent. `None` for one that has been received into the node's folder, and
/// for one that is only openraft's leave to purge the log.
pub type SnapshotFiles = Option<Export>;

/// How a node opens its stores.
#[derive(Clone)]
pub struct Opener {
    pub machine: Arc<dyn Machine>,
    /// Counts the stores' memory while there is no engine.
    pub meter: Arc<Meter>,
    pub free_disk_limit: Option<u64>,
}

/// A handle on the state machine. Clones share it.
#[derive(Clone)]
pub struct Replica {
    opener: Opener,
    state: Arc<Mutex<State>>,
}

struct State {
    store: Arc<Store>,
    position: Position,
    /// The batches of this node's own engine, while it has one.
    line: Option<Line>,
    has_snapshot: bool,
}

/// Waits for the store to sync what it had been given when this was made.
pub struct SnapshotBuilder {
    store: Arc<Store>,
    meta: SnapshotMeta,
}

impl Opener {
    pub fn options(&self) -> store::Options {
        let (meter, free_disk_limit) = (Arc::clone(&self.meter), self.free_disk_limit);
        store::Options { role: Role::Replica, free_disk_limit, meter, ..store::Options::default() }
    }

    /// Blocks.
    pub fn open_replica(&self) -> Result<(Store, Opened), Error> {
        store::finish_adoption(self.machine.disk())?;
        self.machine.open_store(self.machine.disk(), self.options())
    }
}

/// Moves `position` past `entry`, and returns the round that the store is to be given for it, if any.
pub fn advance(position: &mut Position, entry: Entry) -> (Outcome, Option<Round>) {
    let is_new_leader = position.applied.is_some_and(|last| last.leader_id != entry.log_id.leader_id);
    position.elections += u64::from(is_new_leader);
    position.applied = Some(entry.log_id);
    match entry.payload {
        EntryPayload::Blank => {}
        EntryPayload::Membership(membership) => {
            position.membership = StoredMembership::new(Some(entry.log_id), membership);
        }
        EntryPayload::Normal(Proposal::Begin) => {
            (position.epoch, position.next_round) = (entry.log_id.index, 0);
            return (Outcome::Begun { was_clean: std::mem::take(&mut position.is_clean) }, None);
        }
        EntryPayload::Normal(Proposal::Round(round)) => {
            if round.epoch != position.epoch || round.number > position.next_round {
                return (Outcome::Skipped, None);
            }
            if round.number >= position.next_round {
                (position.next_round, position.is_clean) = (round.number + 1, round.is_last);
                position.time_us = position.time_us.max(round.time_us);
                return (Outcome::Applied, Some(round));
            }
        }
    }
    (Outcome::Applied, None)
}

/// Gives `store` the entry after `position`. If it is the oldest round of `line`, the line's own copy is used.
pub fn apply(
    store: &Store,
    position: &mut Position,
    line: Option<&mut Line>,
    entry: Entry,
) -> Result<Outcome, Error> {
    let (outcome, round) = advance(position, entry);
    let mut ops = vec![Op::Position(encode(position))];
    if let Outcome::Begun { .. } = outcome {
        ops.push(Op::BeginEpoch);
    }
    if let Some(round) = round {
        ops.push(Op::Reserve { next_id: round.next_id, next_seq: round.next_seq });
        if let Some(line) = line.filter(|line| line.is_next(&round)) {
            line.commit(ops, store);
            return Ok(outcome);
        }
        Changes::decode(&round.changes, &mut ops)?;
    }
    store.submit(&mut Batch { ops, shares: Vec::new() });
    Ok(outcome)
}

impl Replica {
    pub fn new(opener: Opener, store: Arc<Store>, position: Position) -> Replica {
        Replica {
            opener,
            state: Arc::new(Mutex::new(State { store, position, line: None, has_snapshot: false })),
        }
    }

    /// The store. A snapshot closes it, and puts another in its place.
    pub fn store(&self) -> Arc<Store> {
        Arc::clone(&lock(&self.state).store)
    }

    pub fn position<T>(&self, read: impl FnOnce(&Position) -> T) -> T {
        read(&lock(&self.state).position)
    }

    /// Puts `line` in place of the present one, whose batches fail.
    pub fn set_line(&self, line: Option<Line>) {
        let old = std::mem::replace(&mut lock(&self.state).line, line);
        drop(old);
    }

    /// `None` if there is no line.
    pub fn with_line<T>(&self, act: impl FnOnce(&mut Line, &Store) -> T) -> Option<T> {
        let State { store, line, .. } = &mut *lock(&self.state);
        line.as_mut().map(|line| act(line, store))
    }

    /// Waits while the store has much to write, so that a follower takes entries no faster than its disk does.
    pub async fn keep_pace(&self) -> Result<(), Error> {
        let store = self.store();
        if store.backlog_bytes() > BACKLOG_BYTES {
            stores::write(&store, vec![Op::Barrier]).await
        } else {
            Ok(())
        }
    }

    fn builder(&self) -> SnapshotBuilder {
        let state = lock(&self.state);
        let Position { applied, membership, .. } = &state.position;
        let meta = SnapshotMeta { last_log_id: *applied, last_membership: membership.clone() };
        SnapshotBuilder { store: Arc::clone(&state.store), meta }
    }

    async fn install(&self, meta: &SnapshotMeta) -> Result<(), Error> {
        self.set_line(None);
        // How the old store ends no longer matters.
        drop(stores::close(&self.opener.machine, &self.store()).await);
        let opener = self.opener.clone();
        let adopt = move || {
            store::adopt_incoming(opener.machine.disk())?;
            let (store, opened) = opener.open_replica()?;
            Ok((store, Position::of(&opened.position)?))
        };
        let (store, position) = self.opener.machine.blocking(adopt).await?;
        let position =
            (position.filter(|position| position.applied == meta.last_log_id)).ok_or_else(|| {
                Error::new(ErrorKind::Internal, "a snapshot is not the one that its sender has named")
            })?;
        *lock(&self.state) = State { store: Arc::new(store), position, line: None, has_snapshot: true };
        Ok(())
    }
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    type SnapshotData = SnapshotFiles;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, SnapshotFiles>> {
        let synced = stores::write(&self.store, vec![Op::Barrier]).await;
        // A snapshot from the leader may have closed the store meanwhile, which syncs it too.
        let synced =
            synced.or_else(|error| if self.store.is_closed() { self.store.close() } else { Err(error) });
        synced.map(|()| Snapshot { meta: self.meta.clone(), snapshot: None }).map_err(io::Error::other)
    }
}

impl RaftStateMachine<Types> for Replica {
    type SnapshotData = SnapshotFiles;
    type SnapshotBuilder = SnapshotBuilder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        Ok(self.position(|position| (position.applied, position.membership.clone())))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            // A leader's publishers are slowed by its line.
            if lock(&self.state).line.is_none() {
                self.keep_pace().await.map_err(io::Error::other)?;
            }
            let outcome = {
                let State { store, position, line, .. } = &mut *lock(&self.state);
                apply(store, position, line.as_mut(), entry).map_err(io::Error::other)?
            };
            responder.into_iter().for_each(|responder| responder.send(outcome));
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        lock(&self.state).has_snapshot = true;
        self.builder()
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, _: SnapshotFiles) -> io::Result<()> {
        self.install(meta).await.map_err(io::Error::other)
    }

    /// The store as it is now, which is at least as new as the last snapshot that openraft has had built.
    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, SnapshotFiles>>> {
        if !lock(&self.state).has_snapshot {
            return Ok(None);
        }
        let SnapshotBuilder { store, meta } = self.builder();
        // Without files the transfer fails and is tried again, while an error here would stop the node.
        let files =
            store.export().await.inspect_err(|error| tracing::warn!("cannot make a snapshot: {error}")).ok();
        Ok(Some(Snapshot { meta, snapshot: files }))
    }
}
