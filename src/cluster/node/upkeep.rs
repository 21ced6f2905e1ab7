//! What every node does all the time: points its door at the leader, watches its disk, and trims its log.

use std::convert::Infallible;
use std::time::Duration;

use openraft::{Instant as _, ServerState};
use tokio::time::{Instant, sleep, timeout};

use super::consensus::{Consensus, Metrics, SILENCE, TICK, matched};
use super::state::{Door, Leader};
use crate::cluster::raft::stores;
use crate::error::{Error, ErrorKind};
use crate::store::{Op, Usage};

/// The time between two looks at the disk, and at the length of the log.
const DISK_PAUSE: Duration = Duration::from_millis(400);
const TRIM_PAUSE: Duration = Duration::from_millis(200);
/// A disk that takes longer to sync counts as stalled.
const STALL: Duration = Duration::from_secs(3);
/// The log is kept as long as the store, within these bounds and a sixteenth of the volume. A follower that is
/// further behind is sent the store, which is then no more to copy.
const MIN_KEPT_BYTES: u64 = 64 << 20;
const MAX_KEPT_BYTES: u64 = 1 << 30;
/// A leader keeps this many times the most, for a follower that is catching up.
const CATCH_UP_FACTOR: u64 = 4;

pub(super) async fn run(consensus: &Consensus) -> Infallible {
    tokio::join!(biased; follow(consensus), watch_disk(consensus), trim(consensus)).0
}

/// Keeps the door, and the note of how far the node has caught up, true. Ends the consensus at a failure.
async fn follow(consensus: &Consensus) -> Infallible {
    // What was committed at some time, until it is applied.
    let mut goal: Option<(u64, Instant)> = None;
    let look = |metrics: &Metrics| {
        let (store, now) = (consensus.replica.store(), Instant::now());
        let stopped = metrics.running_state.as_ref().err();
        let stopped = stopped.map(|cause| Error::new(ErrorKind::Io, format!("Raft has stopped: {cause}")));
        if let Some(failure) = store.fault().or(consensus.log.store().fault()).cloned().or(stopped) {
            consensus.end(Some(failure));
        }
        let leader = other_leader(consensus, metrics);
        let is_in_touch = leader.is_some() || metrics.state == ServerState::Leader;
        let committed = metrics.cluster_committed.filter(|_| is_in_touch).map(|id| (id.index, now));
        let is_applied =
            |(index, _): &mut (u64, Instant)| metrics.last_applied.is_some_and(|id| id.index >= *index);
        for next in [committed, None] {
            goal.take_if(is_applied)
                .inspect(|(_, time)| consensus.notes(|notes| notes.caught_up_to = Some(*time)));
            goal = goal.or(next);
        }
        point_door(consensus, leader);
        None
    };
    consensus.until(look).await
}

/// The leader, if it is another node that has been heard from lately.
fn other_leader(consensus: &Consensus, metrics: &Metrics) -> Option<Leader> {
    let id = metrics.current_leader.filter(|id| *id != metrics.id)?;
    let is_alive = metrics.last_leader_contact.is_some_and(|time| time.elapsed() < SILENCE)
        && consensus.notes(|notes| notes.lost_leader) != Some(metrics.vote);
    // A leader that has removed itself is no longer listed, but serves until it has handed over.
    let known =
        || Some(consensus.node.door.borrow().leader().filter(|it| it.vote == metrics.vote)?.member.clone());
    let member = metrics.membership_config.get_node(&id).cloned().or_else(known).filter(|_| is_alive)?;
    Some(Leader { cluster: consensus.cluster()?, vote: metrics.vote, member })
}

/// Leaves the door alone while this node's own engine runs.
pub(super) fn point_door(consensus: &Consensus, leader: Option<Leader>) {
    let is_changed = consensus.node.door.send_if_modified(|door| {
        let is_changed = !matches!(door, Door::Here(..)) && door.leader() != leader.as_ref();
        if is_changed {
            *door = leader.clone().map_or(Door::Shut, Door::There);
        }
        is_changed
    });
    if let Some(Leader { member, vote, .. }) = leader.filter(|_| is_changed) {
        consensus.node.stop_waiting();
        tracing::info!(term = vote.leader_id.term, "node {} leads", member.name);
    }
}

/// Notes whether both stores sync in time, and how much room they take.
async fn watch_disk(consensus: &Consensus) -> Infallible {
    loop {
        let (store, log) = (consensus.replica.store(), consensus.log.store().clone());
        let probe = async {
            // A failure is for `follow` to find.
            drop(
                tokio::join!(biased; stores::write(&store, vec![Op::Barrier]), stores::write(&log, vec![Op::Barrier])),
            );
            let (store, log) = (store.clone(), log.clone());
            let measure = move || {
                Ok(Usage { log_bytes: store.usage().log_bytes + log.usage().log_bytes, ..store.usage() })
            };
            consensus.node.machine.blocking(measure).await.ok()
        };
        let mut probe = std::pin::pin!(probe);
        let usage = match timeout(STALL, &mut probe).await {
            Ok(usage) => usage,
            Err(_) => {
                tracing::warn!("this node's disk is full, or has not synced for {STALL:?}");
                consensus.notes(|notes| notes.is_stalled = true);
                probe.await
            }
        };
        consensus.notes(|notes| (notes.is_stalled, notes.usage) = (false, usage));
        sleep(DISK_PAUSE).await;
    }
}

/// Purges the log by its size alone, so that neither an old message nor an absent follower makes it grow.
async fn trim(consensus: &Consensus) -> Infallible {
    let disk = consensus.node.machine.disk();
    let volume = consensus.node.machine.blocking(move || Ok(disk.volume().ok())).await.ok().flatten();
    let most_bytes = volume
        .map(|it| it.total_bytes / 16)
        .filter(|bytes| *bytes > 0)
        .unwrap_or(u64::MAX)
        .min(MAX_KEPT_BYTES);
    let mut applied_before: Option<u64> = None;
    loop {
        let (applied, snapshot) =
            consensus.metrics(|it| (it.last_applied.map(|id| id.index), it.snapshot.map(|id| id.index)));
        std::mem::replace(&mut applied_before, applied).inspect(|last| consensus.log.evict(*last));
        let (log_bytes, _) = consensus.log.sizes();
        let used_bytes = consensus.notes(|notes| notes.usage).map_or(0, |usage| usage.log_bytes);
        let kept_bytes = used_bytes.saturating_sub(log_bytes).max(MIN_KEPT_BYTES).min(most_bytes);
        // In large steps, so that whole segments go and none has to be copied.
        let point = (log_bytes > kept_bytes + kept_bytes / 2)
            .then(|| consensus.log.purge_point(kept_bytes))
            .flatten();
        let point = match point {
            Some(point) if is_needed(consensus, point) => {
                consensus.log.purge_point(CATCH_UP_FACTOR * most_bytes)
            }
            other => other,
        };
        if let Some(point) = point {
            purge(consensus, point).await;
        }
        sleep(if point > snapshot { TICK } else { TRIM_PAUSE }).await;
    }
}

/// openraft purges only what a snapshot covers, which here is what the store has synced.
async fn purge(consensus: &Consensus, point: u64) {
    let covered = |metrics: &Metrics| metrics.snapshot.map(|id| id.index);
    let (before, applied) = consensus.metrics(|it| (covered(it), it.last_applied.map(|id| id.index)));
    if before < Some(point) && before < applied {
        drop(consensus.raft.trigger().snapshot().await);
        drop(timeout(TRIM_PAUSE, consensus.until(|it| (covered(it) > before).then_some(()))).await);
    }
    if let Some(covered) = consensus.metrics(covered) {
        consensus.log.doom(point.min(covered));
        drop(consensus.raft.trigger().purge_log(point.min(covered)).await);
    }
}

/// Whether this node leads, and a follower that is up lacks an entry up to `point`.
fn is_needed(consensus: &Consensus, point: u64) -> bool {
    let membership =
        consensus.metrics(|it| (it.state == ServerState::Leader).then(|| it.membership_config.clone()));
    membership.is_some_and(|membership| {
        membership.nodes().any(|(id, member)| {
            consensus.heard_from(*id, member).is_some_and(|status| !status.is_stalled)
                && consensus.metrics(|metrics| matched(metrics, *id)) < Some(point)
        })
    })
}
