//! One node's life, as tasks on one runtime. Nothing here touches a socket, a thread or the wall clock.
//!
//! A [`Node`] lasts as long as the process. It opens its folder and runs a [`Consensus`], and does so anew after a
//! failed disk, after it has formed the cluster, and after it has set damaged files aside.

mod answer;
mod consensus;
mod failover;
mod folder;
mod lead;
mod meeting;
mod membership;
mod report;
mod state;
mod upkeep;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

pub(super) use answer::answer;
use consensus::Consensus;
use folder::Contents;
pub(super) use folder::open_log;
use meeting::Verdict;
pub(super) use membership::{add, hand_over, remove};
pub(super) use report::report;
pub use report::{MemberReport, Report, Role};
pub(super) use state::{Door, Node};
pub use state::{Leader, Settings};

use super::machine::Service;
use super::raft::protocol::Folder;
use crate::error::{Error, ErrorKind};

/// The pause before a folder is opened again after a failure.
const REOPEN_PAUSE: Duration = Duration::from_secs(1);

/// Why a node has closed its folder.
enum Ending {
    /// It was told to stop.
    Stopped,
    /// The folder has changed, and is to be opened again.
    Reopen,
    /// The disk has failed, or is damaged.
    Failed(Error),
    /// Nothing but an operator can help.
    Fatal(Error),
}

/// Runs `node` until it is [stopped](Node::stop), or meets an error that only an operator can mend.
pub(super) async fn run(node: &Arc<Node>, service: &Arc<dyn Service>) -> Result<(), Error> {
    let mut has_opened = false;
    loop {
        let ending = match folder::open(node).await {
            Ok(contents) => {
                has_opened = true;
                take_part(node, service, contents).await
            }
            Err(error) if has_opened || error.kind() == ErrorKind::Damaged => Ending::Failed(error),
            Err(error) => Ending::Fatal(error),
        };
        node.set_folder(Folder::Unknown);
        let ending = match ending {
            Ending::Failed(error) if error.kind() == ErrorKind::Damaged => heal(node, &error).await,
            other => other,
        };
        match ending {
            Ending::Stopped => return Ok(()),
            Ending::Fatal(error) => return Err(error),
            Ending::Failed(error) if error.kind() == ErrorKind::Unsupported => return Err(error),
            Ending::Reopen => {}
            Ending::Failed(error) => {
                node.wait_because(format!("its disk has failed, and it will try again: {error}"), true);
                if node.unless_stopped(sleep(REOPEN_PAUSE)).await.is_none() {
                    return Ok(());
                }
            }
        }
    }
}

async fn take_part(node: &Arc<Node>, service: &Arc<dyn Service>, contents: Contents) -> Ending {
    node.set_folder(contents.folder());
    let ending = match contents.log.clone() {
        Some(log) => match Consensus::start(node, log, &contents).await {
            Ok(consensus) => return run_consensus(&consensus, service, contents).await,
            Err(error) => Ending::Failed(error),
        },
        None => match node.unless_stopped(meeting::hold(node)).await {
            Some(verdict) => return act(node, verdict, contents).await,
            None => Ending::Stopped,
        },
    };
    contents.close(node, ending).await
}

async fn run_consensus(
    consensus: &Arc<Consensus>,
    service: &Arc<dyn Service>,
    mut contents: Contents,
) -> Ending {
    let node = &consensus.node;
    node.set_consensus(Some(Arc::clone(consensus)));
    let mut verdict: Option<Verdict> = None;
    let meet = async {
        verdict = Some(meeting::hold(node).await);
        consensus.end(None);
    };
    let beside = async {
        tokio::join!(biased; meet, upkeep::run(consensus), failover::run(consensus), membership::run(consensus));
    };
    let led = tokio::select! {
        biased;
        led = lead::run(consensus, service) => led,
        () = beside => unreachable!("the upkeep never ends"),
    };
    consensus.end(None);
    node.set_consensus(None);
    consensus.shut_down().await;
    contents.store = consensus.replica.store();
    let ending = match (led, consensus.failure(), verdict) {
        (Err(error), ..) => Ending::Fatal(error),
        _ if node.is_stopping() => Ending::Stopped,
        (_, Some(error), _) => Ending::Failed(error),
        (_, _, Some(verdict)) => return act(node, verdict, contents).await,
        _ => Ending::Reopen,
    };
    contents.close(node, ending).await
}

async fn act(node: &Arc<Node>, verdict: Verdict, mut contents: Contents) -> Ending {
    let ending = match verdict {
        Verdict::Form(others) => {
            contents.form_cluster(node, others).await.map_or_else(Ending::Failed, |()| Ending::Reopen)
        }
        Verdict::Heal => Ending::Failed(Error::new(
            ErrorKind::Damaged,
            "the folder has the cluster's data, but no Raft log",
        )),
        Verdict::Refuse(error) => Ending::Fatal(error),
    };
    contents.close(node, ending).await
}

/// Sets the folder's files aside, but only once the others are known to have all that they held. A fault that
/// every node has would otherwise empty the whole cluster.
async fn heal(node: &Arc<Node>, damage: &Error) -> Ending {
    node.wait_because(format!("it needs a leader to copy from, as {damage}"), true);
    if node.unless_stopped(meeting::find_leader(node)).await.is_none() {
        return Ending::Stopped;
    }
    let disk = node.machine.disk();
    match node.machine.blocking(|| crate::store::set_aside(disk)).await {
        Ok(path) => {
            tracing::warn!(
                "the damaged files are in {}; this node starts empty, and copies from the others",
                path.display()
            );
            Ending::Reopen
        }
        Err(error) => Ending::Failed(Error::new(ErrorKind::Io, error.to_string())),
    }
}

impl Contents {
    /// Closes both stores. A stop whose last sync fails is no plain success.
    async fn close(self, node: &Node, ending: Ending) -> Ending {
        match (self.close_stores(node).await, ending) {
            (Err(error), Ending::Stopped) => Ending::Fatal(error),
            (_, ending) => ending,
        }
    }
}
