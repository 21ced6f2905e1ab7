//! The calling end of links: openraft's requests, and questions after a node's status.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::{BoxFuture, try_join};
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{
    Backoff, NetBackoff, NetSnapshot, NetStreamAppend, NetTransferLeader, NetVote, RPCOption,
    RaftNetworkFactory,
};
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::SnapshotOf;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::sleep;

use super::log::RaftLog;
use super::protocol::{
    Call, Hello, MAX_FRAME_BYTES, Piece, RaftCall, Reply, Status, frame, receive, send, send_frame, within,
};
use super::replica::SnapshotFiles;
use super::types::{ClusterId, HEARTBEAT, LogId, NodeId, Types, Vote, size_of_entry};
use crate::cluster::machine::{Machine, Stream};
use crate::cluster::member::Member;
use crate::sync::lock;

/// For making a link, and for an answer that takes no disk.
pub const PATIENCE: Duration = Duration::from_secs(1);
/// For an answer that takes a sync. A large append gets a second more for each [`SLOWEST_BYTES_PER_SECOND`].
const DISK_PATIENCE: Duration = Duration::from_secs(3);
const SLOWEST_BYTES_PER_SECOND: f64 = 4e6;
/// For a piece of a snapshot, which may be the end of a file that has to be synced and checked.
pub const PIECE_PATIENCE: Duration = Duration::from_secs(20);
/// For a snapshot to be opened.
const INSTALL_PATIENCE: Duration = Duration::from_secs(120);
/// How much may be on its way to one follower. That bounds what a slow one costs the leader, and itself.
const WINDOW_BYTES: u32 = 8 << 20;
/// A request counts as at least this much of that.
const MIN_REQUEST_BYTES: u32 = 64 << 10;

/// Asks one node, over a link that is made when needed and dropped at any failure.
pub struct Caller {
    machine: Arc<dyn Machine>,
    address: String,
    link: Option<Box<dyn Stream>>,
}

/// Makes openraft's clients.
pub struct Network {
    machine: Arc<dyn Machine>,
    log: RaftLog,
    synced: Synced,
}

/// The last entry that each follower has synced, and for which leader.
type Synced = Arc<Mutex<BTreeMap<NodeId, (Vote, LogId)>>>;

/// openraft's client for one node.
pub struct Peer {
    id: NodeId,
    caller: Caller,
    appends: Option<Box<dyn Stream>>,
    log: RaftLog,
    synced: Synced,
}

impl Caller {
    pub fn new(machine: &Arc<dyn Machine>, address: &str) -> Caller {
        Caller { machine: Arc::clone(machine), address: address.into(), link: None }
    }

    pub async fn status(&mut self, time_us: Option<(ClusterId, u64)>) -> io::Result<Status> {
        match self.call(&Call::Status { time_us }, PATIENCE).await? {
            Reply::Status(status) => Ok(*status),
            other => Err(other.into_error()),
        }
    }

    async fn dial(&self, hello: &Hello) -> io::Result<Box<dyn Stream>> {
        within(PATIENCE, async {
            let mut link = self.machine.dial(&self.address).await?;
            send(&mut link, hello).await.map(|()| link)
        })
        .await
    }

    async fn call(&mut self, call: &Call, patience: Duration) -> io::Result<Reply> {
        let mut link = match self.link.take() {
            Some(link) => link,
            None => self.dial(&Hello::Calls).await?,
        };
        let reply = within(patience, async {
            send(&mut link, call).await?;
            receive(&mut link, MAX_FRAME_BYTES).await
        });
        reply.await.inspect(|_| self.link = Some(link))
    }
}

impl Network {
    pub fn new(machine: &Arc<dyn Machine>, log: &RaftLog) -> Network {
        Network { machine: Arc::clone(machine), log: log.clone(), synced: Synced::default() }
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, id: NodeId, member: &Member) -> Peer {
        Peer {
            id,
            caller: Caller::new(&self.machine, &member.address),
            appends: None,
            log: self.log.clone(),
            synced: Arc::clone(&self.synced),
        }
    }
}

fn unreachable(cause: io::Error) -> RPCError<Types> {
    RPCError::Unreachable(Unreachable::new(&cause))
}

impl Peer {
    async fn call(&mut self, call: RaftCall) -> io::Result<Reply> {
        self.caller.call(&Call::Raft { to: self.id, call }, DISK_PATIENCE).await
    }

    async fn ask_for_vote(&mut self, call: RaftCall) -> Result<VoteResponse<Types>, RPCError<Types>> {
        match self.call(call).await.map_err(unreachable)? {
            Reply::Voted(response) => Ok(response),
            other => Err(unreachable(other.into_error())),
        }
    }

    /// Sends `requests` without waiting for their answers, and hands `answer` each as it comes.
    async fn append(
        &mut self,
        mut requests: impl futures_util::Stream<Item = AppendEntriesRequest<Types>> + Unpin,
        answer: impl Fn(AppendResult<Types>),
    ) -> io::Result<()> {
        let link = match self.appends.take() {
            Some(link) => link,
            None => self.caller.dial(&Hello::Appends { to: self.id }).await?,
        };
        let (mut reader, mut writer) = tokio::io::split(link);
        let (id, synced, window) = (self.id, Arc::clone(&self.synced), Semaphore::new(WINDOW_BYTES as usize));
        let (sent, mut unanswered) = mpsc::unbounded_channel();
        let sending = async {
            let sent = sent;
            while let Some(request) = requests.next().await {
                let bytes: u64 = request.entries.iter().map(size_of_entry).sum();
                let room =
                    window.acquire_many(bytes.clamp(MIN_REQUEST_BYTES.into(), WINDOW_BYTES.into()) as u32);
                let room = room.await.map_err(io::Error::other)?;
                let patience = match bytes {
                    0 => PATIENCE,
                    _ => DISK_PATIENCE + Duration::from_secs_f64(bytes as f64 / SLOWEST_BYTES_PER_SECOND),
                };
                let known =
                    lock(&synced).get(&id).filter(|(vote, _)| *vote == request.vote).map(|(_, last)| *last);
                let first: Option<u64> = request.entries.first().map(|entry| entry.log_id.index);
                drop(sent.send((request.vote, known, first, patience, room)));
                send_frame(&mut writer, &frame(&request, bytes as usize + 128)).await?;
            }
            Ok(())
        };
        let receiving = async {
            while let Some((vote, known, first, patience, _room)) = unanswered.recv().await {
                let result = within(patience, receive::<Reply>(&mut reader, MAX_FRAME_BYTES))
                    .await?
                    .into_appended()?;
                match result {
                    Ok(Some(last)) if Some(last) > known => drop(lock(&synced).insert(id, (vote, last))),
                    Err(AppendError::Conflict { log_id, .. }) if Some(log_id) <= known => {
                        return Err(io::Error::new(
                            io::ErrorKind::StaleNetworkFileHandle,
                            "it has lost entries",
                        ));
                    }
                    _ => {}
                }
                let is_rejected = result.is_err();
                answer(result);
                if is_rejected {
                    return Err(io::Error::other("it has rejected an append"));
                }
                if first.is_some_and(|index| self.log.is_doomed(index)) {
                    return Err(io::Error::other("it is too far behind for the log"));
                }
            }
            Ok(())
        };
        match try_join(sending, receiving).await {
            Ok(_) => self.appends = Some(reader.unsplit(writer)),
            // As after its folder was put back from a copy. Its vote and its answers can no longer be trusted.
            Err(cause) if cause.kind() == io::ErrorKind::StaleNetworkFileHandle => {
                return self.call(RaftCall::Discard).await.and(Err(cause));
            }
            Err(cause) => return Err(cause),
        }
        Ok(())
    }

    async fn send_snapshot(
        &mut self,
        vote: Vote,
        snapshot: SnapshotOf<Types, SnapshotFiles>,
    ) -> io::Result<Reply> {
        let mut files = snapshot.snapshot.ok_or_else(|| io::Error::other("there are no files to send"))?;
        let mut link = self.caller.dial(&Hello::Calls).await?;
        let call = Call::Raft { to: self.id, call: RaftCall::Snapshot(vote, snapshot.meta) };
        within(PATIENCE, send(&mut link, &call)).await?;
        loop {
            let read = self.caller.machine.blocking(move || files.next_piece().map(|piece| (files, piece)));
            let piece: Piece;
            (files, piece) =
                read.await.map(|(files, piece)| (files, piece.map(Into::into))).map_err(io::Error::other)?;
            let bytes = piece.as_ref().map_or(0, |piece| piece.len() + 16);
            within(PIECE_PATIENCE, send_frame(&mut link, &frame(&piece, bytes))).await?;
            if piece.is_none() {
                return within(INSTALL_PATIENCE, receive(&mut link, MAX_FRAME_BYTES)).await;
            }
        }
    }
}

impl NetBackoff<Types> for Peer {
    fn backoff(&self) -> Option<Backoff> {
        None
    }
}

impl NetVote<Types> for Peer {
    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_for_vote(RaftCall::Vote(request)).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_for_vote(RaftCall::PreVote(request)).await
    }
}

impl NetTransferLeader<Types> for Peer {
    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        match self.call(RaftCall::TransferLeader(request)).await.map_err(unreachable)? {
            Reply::Transferred(response) => Ok(response),
            other => Err(unreachable(other.into_error())),
        }
    }
}

impl NetStreamAppend<Types> for Peer {
    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Result<BoxStream<'s, Result<AppendResult<Types>, RPCError<Types>>>, RPCError<Types>>>
    where
        S: futures_util::Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let (answer, mut answers) = mpsc::unbounded_channel();
        let mut work = Box::pin(
            async move {
                if let Err(cause) = self.append(requests, |result| drop(answer.send(Ok(result)))).await {
                    drop(answer.send(Err(unreachable(cause))));
                }
            }
            .fuse(),
        );
        let answers = stream::poll_fn(move |context| {
            let _ = work.poll_unpin(context);
            answers.poll_recv(context)
        });
        Box::pin(std::future::ready(Ok(answers.boxed())))
    }
}

impl NetSnapshot<Types> for Peer {
    type SnapshotData = SnapshotFiles;

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: SnapshotOf<Types, SnapshotFiles>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let transfer = async {
            let cause = match self.send_snapshot(vote, snapshot).await {
                Ok(Reply::Installed(response)) => return Ok(response),
                other => other.map_or_else(|cause| cause, Reply::into_error),
            };
            // openraft makes a snapshot for each try, and commits wait for that.
            while !self.caller.status(None).await.is_ok_and(|it| it.id == Some(self.id) && !it.is_stalled) {
                sleep(HEARTBEAT).await;
            }
            Err(Unreachable::new(&cause).into())
        };
        tokio::select! {
            biased;
            closed = cancel => Err(closed.into()),
            installed = transfer => installed,
        }
    }
}
