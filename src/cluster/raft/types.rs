//! What the Raft log holds, and openraft's types for it. They are stored and sent in postcard's encoding, so a field
//! cannot be added or moved without a new format.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use openraft::type_config::alias;
use openraft::{Config, SnapshotPolicy, StepDownPolicy};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cluster::member::Member;
use crate::error::{Error, ErrorKind};

/// The time between two heartbeats.
pub const HEARTBEAT: Duration = Duration::from_millis(100);
/// How long a follower refuses other candidates after it has heard from its leader. It campaigns once that and a
/// random time between [`MIN_ELECTION_WAIT`] and this again have passed.
pub const LEASE: Duration = Duration::from_millis(650);
const MIN_ELECTION_WAIT: Duration = Duration::from_millis(400);

#[cfg(not(test))]
type Runtime = openraft::impls::TokioRuntime;
#[cfg(test)]
type Runtime = crate::cluster::tests::runtime::Seeded;

openraft::declare_raft_types!(
    /// The types that Leveret runs openraft with.
    pub Types: D = Proposal, R = Outcome, Node = Member, AsyncRuntime = Runtime
);

/// Drawn at random by a node whose folder is empty, and kept with its Raft log.
pub type NodeId = u64;
/// Drawn at random when a cluster forms, and kept in its store.
pub type ClusterId = u64;
pub type LogId = alias::LogIdOf<Types>;
pub type Vote = alias::VoteOf<Types>;
pub type Entry = alias::EntryOf<Types>;
pub type Membership = alias::MembershipOf<Types>;
pub type StoredMembership = alias::StoredMembershipOf<Types>;
pub type SnapshotMeta = alias::SnapshotMetaOf<Types>;

/// What a leader puts in the log. An *epoch* is the life of one engine.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Proposal {
    /// Starts an epoch, whose number is this entry's index.
    Begin,
    /// Goes on with one.
    Round(Round),
}

/// The durable part of some batches of one engine.
#[derive(Clone, Serialize, Deserialize)]
pub struct Round {
    pub epoch: u64,
    /// From 0 within the epoch. The engine cannot roll back, so a round counts only after all before it.
    pub number: u64,
    /// The engine's time, which no later engine may go back behind.
    pub time_us: u64,
    /// Above every id, and every seq, that the leader's store has been given for paging.
    pub next_id: u64,
    pub next_seq: u64,
    /// The engine has closed in good order.
    pub is_last: bool,
    /// As [`Changes`](crate::store::Changes) encodes them.
    pub changes: Bytes,
}

/// What came of an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// It has taken effect, now or as an earlier copy.
    Applied,
    /// An epoch has begun.
    Begun { was_clean: bool },
    /// It was passed over, as a round before it is missing or its epoch has ended.
    Skipped,
}

/// How far a store has followed the log. It is written together with each entry's changes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Position {
    pub cluster: ClusterId,
    pub applied: Option<LogId>,
    pub membership: StoredMembership,
    /// How many leaders have been elected.
    pub elections: u64,
    pub epoch: u64,
    pub next_round: u64,
    /// The last engine has closed in good order, and no other has started.
    pub is_clean: bool,
    pub time_us: u64,
}

impl Position {
    /// `None` for a store that is no replica.
    pub fn of(bytes: &[u8]) -> Result<Option<Position>, Error> {
        (!bytes.is_empty()).then(|| decode(bytes)).transpose()
    }
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    encode_after(Vec::new(), value)
}

/// Appends `value` to `bytes`.
pub fn encode_after(bytes: Vec<u8>, value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, bytes).expect("every collection of the cluster's types knows its length")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    postcard::from_bytes(bytes).map_err(|cause| {
        Error::new(
            ErrorKind::Unsupported,
            format!("this Leveret cannot read what another has written: {cause}"),
        )
    })
}

/// About the size of `entry`.
pub fn size_of_entry(entry: &Entry) -> u64 {
    match &entry.payload {
        openraft::EntryPayload::Normal(Proposal::Round(round)) => 128 + round.changes.len() as u64,
        _ => 128,
    }
}

/// openraft's settings.
pub fn config() -> Config {
    let ms = |time: Duration| time.as_millis() as u64;
    Config {
        heartbeat_interval: ms(HEARTBEAT),
        election_timeout_min: ms(MIN_ELECTION_WAIT),
        election_timeout_max: ms(LEASE),
        // A node that comes back from a partition must not unseat the leader.
        enable_pre_vote: Some(true),
        // Nor must a leader that was killed, which would otherwise campaign at its start without asking.
        enable_leader_restore: Some(false),
        // A leader that has lost its majority falls silent, so that the followers who still hear it can vote.
        quorum_loss_probe_interval: Some(2 * ms(LEASE)),
        // A leader that has removed itself closes its engine and hands over before this.
        removed_leader_step_down: StepDownPolicy::After(3000),
        // The log is trimmed by its size, which openraft does not know.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        broadcast_submitted_on_append: Some(true),
        backoff: Some("10ms ...200ms".into()),
        ..Config::default()
    }
}

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Leaves out the changes, which hold users' messages.
impl fmt::Debug for Round {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of epoch {}, {} bytes", self.number, self.epoch, self.changes.len())
    }
}
