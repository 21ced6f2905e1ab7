//! What nodes say to one another, once TLS has shown that both have the secret.
//!
//! A *link* is one connection. It carries frames, each a length (4) and a value in postcard's encoding. The first
//! is a [`Hello`], which says what the others are.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use openraft::raft::{
    AppendError, AppendResult, ConflictHint, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse,
    VoteRequest, VoteResponse,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::types::{ClusterId, LogId, NodeId, SnapshotMeta, Types, Vote, decode, encode_after};
use crate::cluster::member::Member;
use crate::store::MAX_OP_BYTES;

/// The largest frame but for an append, which may hold the largest entry.
pub const MAX_FRAME_BYTES: usize = 80 << 20;
pub const MAX_APPEND_BYTES: usize = MAX_OP_BYTES + (4 << 20);
/// A frame is given this much memory before its bytes have come.
const TRUSTED_BYTES: usize = 2 << 20;

/// Opens a link.
#[derive(Debug, Serialize, Deserialize)]
pub enum Hello {
    /// Each [`Call`] gets a [`Reply`].
    Calls,
    /// Each of openraft's append requests gets a [`Reply`], in order. Many may be under way.
    Appends { to: NodeId },
    /// One [`Reply`] follows. If it is [`Reply::Done`], the link carries a client's bytes from then on.
    Relay { cluster: ClusterId, client: Relayed },
}

/// A client whose connection a follower passes on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Relayed {
    Amqp {
        remote: SocketAddr,
        local: SocketAddr,
        /// The protocol, the cipher and the name in the client's certificate.
        tls: Option<(String, String, Option<String>)>,
    },
    Http {
        remote: SocketAddr,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    /// A leader adds its cluster and its engine's time.
    Status { time_us: Option<(ClusterId, u64)> },
    /// For the node with this id alone. Another that has its address refuses.
    Raft { to: NodeId, call: RaftCall },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum RaftCall {
    PreVote(VoteRequest<Types>),
    Vote(VoteRequest<Types>),
    TransferLeader(TransferLeaderRequest<Types>),
    /// Frames of [`Piece`] follow.
    Snapshot(Vote, SnapshotMeta),
    /// The node has lost entries that it had synced, so it must not go on under its id.
    Discard,
}

/// A part of a snapshot's stream. `None` ends it.
pub type Piece = Option<Bytes>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Refused(String),
    Done,
    Status(Box<Status>),
    Voted(VoteResponse<Types>),
    Transferred(TransferLeaderResponse<Types>),
    Installed(SnapshotResponse<Types>),
    Appended(Option<LogId>),
    Conflict(LogId, Option<Vec<LogId>>),
    HigherVote(Vote),
}

/// What a node says of itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub name: String,
    /// Drawn at each start of the process, so that a node knows its own answer.
    pub run: u64,
    /// Its `--peers`.
    pub peers: Vec<Member>,
    pub folder: Folder,
    /// `None` while it takes no part in Raft.
    pub id: Option<NodeId>,
    /// As of the last committed change.
    pub members: Vec<Member>,
    pub vote: Option<Vote>,
    pub last_log: Option<LogId>,
    /// It is the leader, and hears from a majority.
    pub is_leading: bool,
    /// The leader whose process it has seen end.
    pub lost_leader: Option<Vote>,
    /// Its disk takes seconds to sync.
    pub is_stalled: bool,
    /// Why its `/health` fails.
    pub fault: Option<String>,
    pub facts: Facts,
}

/// What a node's data folder holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Folder {
    /// It has not been opened yet, or cannot be.
    #[default]
    Unknown,
    Empty,
    /// Data, but no Raft log: a single broker's, or a copy of this cluster's store.
    Brought(Option<ClusterId>),
    Replica(ClusterId),
}

/// A node's figures, for the management API.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Facts {
    /// Its release of Leveret.
    pub version: String,
    /// How long its process has run.
    pub uptime_ms: u64,
    /// The memory of its stores.
    pub memory_bytes: u64,
    /// Its memory limit.
    pub memory_limit: u64,
    /// Its store and its Raft log together.
    pub disk_bytes: u64,
    /// What is free on its volume.
    pub free_disk_bytes: u64,
    /// Its free-disk limit.
    pub free_disk_limit: u64,
}

impl From<AppendResult<Types>> for Reply {
    fn from(result: AppendResult<Types>) -> Reply {
        match result {
            Ok(last) => Reply::Appended(last),
            Err(AppendError::Conflict { log_id, hint }) => {
                Reply::Conflict(log_id, hint.map(|hint| hint.log_ids))
            }
            Err(AppendError::HigherVote(vote)) => Reply::HigherVote(vote),
        }
    }
}

impl Reply {
    pub fn into_appended(self) -> io::Result<AppendResult<Types>> {
        match self {
            Reply::Appended(last) => Ok(Ok(last)),
            Reply::Conflict(log_id, ids) => {
                Ok(Err(AppendError::Conflict { log_id, hint: ids.map(ConflictHint::new) }))
            }
            Reply::HigherVote(vote) => Ok(Err(AppendError::HigherVote(vote))),
            other => Err(other.into_error()),
        }
    }

    /// For a reply that is not the one that was expected.
    pub fn into_error(self) -> io::Error {
        match self {
            Reply::Refused(why) => io::Error::other(why),
            _ => io::Error::new(io::ErrorKind::InvalidData, "it has answered another question"),
        }
    }
}

/// `value` as a frame, in a buffer that starts with room for `bytes`.
pub fn frame(value: &impl Serialize, bytes: usize) -> Vec<u8> {
    let mut frame = Vec::with_capacity(size_of::<u32>() + bytes);
    frame.resize(size_of::<u32>(), 0);
    let mut frame = encode_after(frame, value);
    let (length, content) = frame.split_at_mut(size_of::<u32>());
    length.copy_from_slice(&(content.len() as u32).to_be_bytes());
    frame
}

pub async fn send_frame(link: &mut (impl AsyncWrite + Unpin), frame: &[u8]) -> io::Result<()> {
    link.write_all(frame).await?;
    link.flush().await
}

pub async fn send(link: &mut (impl AsyncWrite + Unpin), value: &(impl Serialize + Sync)) -> io::Result<()> {
    send_frame(link, &frame(value, 64)).await
}

/// Reads one frame of at most `max_bytes`. If this is cancelled, the link is of no more use.
pub async fn receive<T: DeserializeOwned>(
    link: &mut (impl AsyncRead + Unpin),
    max_bytes: usize,
) -> io::Result<T> {
    let length = link.read_u32().await? as usize;
    if length > max_bytes {
        let text = format!("a frame of {length} bytes is over the limit of {max_bytes}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, text));
    }
    let (mut content, mut rest) = (Vec::with_capacity(length.min(TRUSTED_BYTES)), link.take(length as u64));
    while content.len() < length {
        if rest.read_buf(&mut content).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    decode(&content).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

/// Fails with `TimedOut` if `work` takes longer than `limit`.
pub async fn within<T>(limit: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let late = |_| io::Error::new(io::ErrorKind::TimedOut, "it does not answer in time");
    tokio::time::timeout(limit, work).await.map_err(late)?
}

/// Reads `bytes` as each kind of frame, and as the changes of a round. Returns each kind that they are, with what
/// this node would write for what it has read.
#[cfg(feature = "internals")]
pub fn rewrite_frame(bytes: &[u8]) -> Vec<(&'static str, Vec<u8>)> {
    use futures_util::FutureExt;

    use crate::store::Changes;

    fn rewrite<T: Serialize + DeserializeOwned>(mut bytes: &[u8]) -> Option<Vec<u8>> {
        Some(frame(&receive::<T>(&mut bytes, MAX_APPEND_BYTES).now_or_never()?.ok()?, 0))
    }
    let (mut ops, mut changes) = (Vec::new(), Changes::default());
    let changes = Changes::decode(bytes, &mut ops).ok().map(|()| {
        ops.iter().for_each(|op| changes.push(op));
        changes.into_bytes()
    });
    let kinds = [
        ("hello", rewrite::<Hello>(bytes)),
        ("call", rewrite::<Call>(bytes)),
        ("reply", rewrite::<Reply>(bytes)),
        ("piece", rewrite::<Piece>(bytes)),
        ("append", rewrite::<openraft::raft::AppendEntriesRequest<Types>>(bytes)),
        ("changes", changes),
    ];
    kinds.into_iter().filter_map(|(kind, bytes)| Some((kind, bytes?))).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn whatever_is_read_as_a_frame_and_written_again_reads_the_same() {
        let (mut random, mut kinds) = (fastrand::Rng::with_seed(1), BTreeSet::new());
        for _ in 0..10_000 {
            // Tags and lengths are small numbers, so such bytes reach far into a frame.
            let mut byte =
                || if random.u8(..16) == 0 { random.u8(..) } else { random.u8(..9) / random.u8(1..9) };
            let content: Vec<u8> = (0..48).map(|_| byte()).collect();
            let length: u32 =
                if random.u8(..8) == 0 { random.u32(..) >> random.u32(..32) } else { random.u32(..=48) };
            let bytes = [&length.to_be_bytes(), &content[..content.len().min(length as usize)]].concat();
            for (kind, rewritten) in rewrite_frame(&bytes) {
                assert!(length <= 48, "{bytes:?} is cut short, and was read as {kind}");
                assert!(rewrite_frame(&rewritten).contains(&(kind, rewritten)), "{bytes:?} as {kind}");
                kinds.insert(kind);
            }
        }
        assert_eq!(Vec::from_iter(kinds), ["append", "call", "changes", "hello", "piece", "reply"]);
    }
}
