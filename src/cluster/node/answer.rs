//! The answering end of the links that carry Raft, and questions after a node's status.

use std::io;
use std::pin::pin;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use openraft::Snapshot;
use openraft::raft::AppendEntriesRequest;

use super::consensus::Consensus;
use super::state::Node;
use crate::cluster::machine::Stream;
use crate::cluster::raft::network::{PATIENCE, PIECE_PATIENCE};
use crate::cluster::raft::protocol::{
    Call, Hello, MAX_APPEND_BYTES, MAX_FRAME_BYTES, Piece, RaftCall, Reply, receive, send, within,
};
use crate::cluster::raft::types::{NodeId, SnapshotMeta, Types, Vote};
use crate::error::{Error, ErrorKind};
use crate::store;

/// Serves one link until it ends.
pub(in crate::cluster) async fn answer(node: &Node, mut link: Box<dyn Stream>) -> io::Result<()> {
    match within(5 * PATIENCE, receive(&mut link, MAX_FRAME_BYTES)).await? {
        Hello::Calls => loop {
            let call: Call = receive(&mut link, MAX_FRAME_BYTES).await?;
            let reply = answer_call(node, call, &mut link).await;
            let is_refused = reply.is_err();
            send(&mut link, &reply.unwrap_or_else(|cause| Reply::Refused(cause.to_string()))).await?;
            if is_refused {
                return Ok(());
            }
        },
        Hello::Appends { to } => match consensus_of(node, to) {
            Ok(consensus) => {
                let ended = tokio::select! {
                    biased;
                    () = consensus.ended() => Ok(()),
                    ended = answer_appends(&consensus, link) => ended,
                };
                consensus.link_ended.notify_one();
                ended
            }
            Err(cause) => send(&mut link, &Reply::Refused(cause.to_string())).await,
        },
        Hello::Relay { .. } => {
            Err(io::Error::new(io::ErrorKind::InvalidData, "a relay has come as a link for Raft"))
        }
    }
}

fn consensus_of(node: &Node, id: NodeId) -> io::Result<Arc<Consensus>> {
    node.consensus()
        .filter(|consensus| consensus.id == id)
        .ok_or_else(|| io::Error::other("it is not that node now"))
}

async fn answer_call(node: &Node, call: Call, link: &mut Box<dyn Stream>) -> io::Result<Reply> {
    let (consensus, call) = match call {
        Call::Status { time_us } => {
            time_us.inspect(|(cluster, time_us)| node.note_time(*cluster, *time_us));
            return Ok(Reply::Status(Box::new(node.status())));
        }
        Call::Raft { to, call } => (consensus_of(node, to)?, call),
    };
    let raft = &consensus.raft;
    match call {
        RaftCall::PreVote(request) => {
            raft.pre_vote(request).await.map(Reply::Voted).map_err(io::Error::other)
        }
        RaftCall::Vote(request) => raft.vote(request).await.map(Reply::Voted).map_err(io::Error::other),
        RaftCall::TransferLeader(request) => {
            raft.handle_transfer_leader(request).await.map(Reply::Transferred).map_err(io::Error::other)
        }
        RaftCall::Snapshot(vote, meta) => {
            let received = receive_snapshot(&consensus, link, vote, meta).await;
            received.inspect_err(|cause| tracing::warn!("a snapshot from the leader has failed: {cause}"))
        }
        RaftCall::Discard => {
            consensus
                .end(Some(Error::new(ErrorKind::Damaged, "its Raft log lacks entries that it had synced")));
            Ok(Reply::Done)
        }
    }
}

async fn answer_appends(consensus: &Arc<Consensus>, link: Box<dyn Stream>) -> io::Result<()> {
    let (reader, mut writer) = tokio::io::split(link);
    let requests = stream::unfold((reader, consensus.replica.clone()), async |(mut reader, replica)| {
        let request: AppendEntriesRequest<Types> = receive(&mut reader, MAX_APPEND_BYTES).await.ok()?;
        // A heartbeat never waits for the disk.
        if !request.entries.is_empty() {
            replica.keep_pace().await.ok()?;
        }
        Some((request, (reader, replica)))
    });
    let mut results = pin!(consensus.raft.stream_append(requests));
    while let Some(result) = results.next().await {
        send(&mut writer, &Reply::from(result.map_err(io::Error::other)?)).await?;
    }
    Ok(())
}

async fn receive_snapshot(
    consensus: &Consensus,
    link: &mut Box<dyn Stream>,
    vote: Vote,
    meta: SnapshotMeta,
) -> io::Result<Reply> {
    let _receiving = consensus.receiving.lock().await;
    let machine = &consensus.node.machine;
    let disk = machine.disk();
    let begin = || {
        machine.blocking({
            let disk = Arc::clone(&disk);
            || store::receive_incoming(disk)
        })
    };
    let transfer = async {
        let mut import = begin().await.map_err(io::Error::other)?;
        while let Some(piece) = within(PIECE_PATIENCE, receive::<Piece>(link, MAX_FRAME_BYTES)).await? {
            import = machine
                .blocking(move || import.write(&piece).map(|()| import))
                .await
                .map_err(io::Error::other)?;
        }
        machine.blocking(|| import.finish()).await.map_err(io::Error::other)
    };
    let transferred = tokio::select! {
        biased;
        () = consensus.ended() => return Err(io::Error::other("this node is closing its folder")),
        transferred = transfer => transferred,
    };
    if transferred.is_ok() {
        let installed = consensus.raft.install_full_snapshot(vote, Snapshot { meta, snapshot: None }).await;
        // After a failure the files may be half adopted, which the next opening completes.
        let response = installed.map_err(io::Error::other)?;
        drop(begin().await);
        return Ok(Reply::Installed(response));
    }
    // Beginning again deletes what has come.
    drop(begin().await);
    transferred.map(|()| Reply::Done)
}
