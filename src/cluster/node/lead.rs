//! Runs an engine while this node leads. Each engine has an epoch of its own, and is never used again after it.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::Duration;

use futures_util::future::{FusedFuture, join};
use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, StreamExt};
use openraft::ServerState;
use openraft::impls::ProgressResponder;
use tokio::time::{sleep, timeout};

use super::consensus::{Consensus, Metrics, SILENCE, TICK, has_majority_within, matched};
use super::state::{Door, Leader};
use crate::cluster::machine::{Service, Serving};
use crate::cluster::raft::line::Line;
use crate::cluster::raft::types::{LEASE, NodeId, Outcome, Proposal, Vote};
use crate::engine::{Clock, Owner, Resume};
use crate::error::{Error, ErrorKind};
use crate::store::{Opened, Store};
use crate::sync::Gauge;

/// How long a leader that hands over waits for its last changes to commit, and then for its successor.
const HANDOVER_PATIENCE: Duration = Duration::from_secs(2);
/// For a last answer to reach a client: that of an operator's command which ends the term, or the word to go.
const ANSWER_TIME: Duration = Duration::from_millis(200);
/// The time between two notes of the engine's clock.
const CLOCK_PAUSE: Duration = Duration::from_millis(250);

type EngineClock = Arc<OnceLock<Arc<dyn Clock>>>;

/// Why a leader stops serving.
#[derive(Clone, Copy)]
enum Reason {
    /// It no longer leads, or has lost its majority, or its folder is being closed.
    Deposed,
    /// It closes in good order, and has another take over if one can.
    HandOver,
    /// The same without waiting for its disk.
    Stalled,
}

/// Returns when the node is to stop or its consensus to end, or if an engine cannot start.
pub(super) async fn run(consensus: &Arc<Consensus>, service: &Arc<dyn Service>) -> Result<(), Error> {
    let is_over = || consensus.is_ending() || consensus.node.is_stopping();
    loop {
        let is_due =
            |metrics: &Metrics| (is_over() || has_majority_within(metrics, LEASE)).then_some(metrics.vote);
        let vote = consensus.until(is_due).await;
        let reason = if is_over() { Reason::HandOver } else { serve(consensus, service, vote).await? };
        if !matches!(reason, Reason::Deposed) && !consensus.is_ending() {
            hand_over(consensus, vote).await;
        }
        if is_over() {
            return Ok(());
        }
    }
}

/// Waits for a reason to stop serving as the leader of `vote`.
async fn reason_to_stop(consensus: &Consensus, vote: Vote) -> Reason {
    loop {
        let look = |metrics: &Metrics| {
            let is_voter = metrics.committed_membership_config.voter_ids().any(|id| id == metrics.id);
            let (is_stalled, is_asked) =
                consensus.notes(|notes| (notes.is_stalled, notes.successor.is_some()));
            if metrics.vote != vote || !has_majority_within(metrics, SILENCE) || consensus.is_ending() {
                Some(Reason::Deposed)
            } else if is_stalled && successor(consensus, metrics).is_some() {
                Some(Reason::Stalled)
            } else {
                (consensus.node.is_stopping() || is_asked || !is_voter).then_some(Reason::HandOver)
            }
        };
        match consensus.metrics(look) {
            Some(Reason::HandOver) if !consensus.node.is_stopping() => {
                return sleep(ANSWER_TIME).map(|()| Reason::HandOver).await;
            }
            Some(reason) => return reason,
            None => sleep(TICK / 2).await,
        }
    }
}

/// The voter that an operator has named, or else the healthy one that is furthest on.
fn successor(consensus: &Consensus, metrics: &Metrics) -> Option<NodeId> {
    let membership = &metrics.membership_config;
    let fitness = |id: NodeId| {
        let status =
            consensus.heard_from(id, membership.get_node(&id)?).filter(|status| !status.is_stalled)?;
        Some(((status.fault.is_none(), matched(metrics, id)), id))
    };
    let best = membership.voter_ids().filter_map(fitness).max().map(|(_, id)| id);
    consensus.notes(|notes| notes.successor).or(best)
}

async fn hand_over(consensus: &Consensus, vote: Vote) {
    let is_leader = |metrics: &Metrics| metrics.state == ServerState::Leader && metrics.vote == vote;
    let next = consensus.metrics(|metrics| successor(consensus, metrics).filter(|_| is_leader(metrics)));
    if let Some(next) = next {
        drop(consensus.raft.trigger().transfer_leader(next).await);
        let has_happened = consensus.until(|metrics| metrics.current_leader.filter(|id| *id != metrics.id));
        drop(timeout(HANDOVER_PATIENCE, has_happened).await);
    } else if !consensus.node.is_stopping() {
        sleep(TICK).await;
    }
    consensus.notes(|notes| notes.successor = None);
}

/// One epoch.
async fn serve(consensus: &Arc<Consensus>, service: &Arc<dyn Service>, vote: Vote) -> Result<Reason, Error> {
    consensus.notes(|notes| notes.successor = None);
    let (store, mut stop) = (consensus.replica.store(), pin!(reason_to_stop(consensus, vote)));
    let (epoch, opened) = tokio::select! {
        biased;
        reason = &mut stop => return Ok(reason),
        begun = begin(consensus, &store, vote) => match begun {
            Some(begun) => begun,
            None => return sleep(TICK).map(|()| Ok(Reason::Deposed)).await,
        },
    };
    let ((front, submissions), clock) = (store.front(), EngineClock::default());
    consensus.replica.set_line(Some(Line::new(epoch, submissions, &opened, &clock)));
    let mut proposing = pin!(propose_rounds(consensus, vote).fuse());
    let mut starting = pin!(start(consensus, service, (front, opened), &clock));
    let (started, early_reason) = tokio::select! {
        biased;
        started = &mut starting => (started, None),
        // A start that fails ends the line too, and it is the failure that counts.
        reason = first_reason((&mut proposing).then(|()| pending()), &mut stop) => {
            // The start may be waiting for a commit.
            consensus.replica.set_line(None);
            (starting.await, Some(reason))
        }
    };
    let reason = match (started, early_reason) {
        (Ok((serving, gauge)), _) => {
            let reason = match early_reason {
                Some(reason) => reason,
                None => {
                    open_door(consensus, vote, &serving);
                    tokio::select! {
                        biased;
                        reason = first_reason(&mut proposing, &mut stop) => reason,
                        never = keep_notes(consensus, &clock, gauge) => match never {},
                    }
                }
            };
            let is_orderly = matches!((reason, early_reason), (Reason::HandOver, None));
            stop_serving(consensus, serving, is_orderly.then_some(&mut proposing)).await;
            Ok(reason)
        }
        (Err(_), Some(reason)) => Ok(reason),
        (Err(error), None) if matches!(error.kind(), ErrorKind::Damaged | ErrorKind::Unsupported) => {
            consensus.end(Some(error));
            Ok(Reason::Deposed)
        }
        (Err(error), None) => Err(error),
    };
    consensus.replica.set_line(None);
    store.report_to(consensus.node.opener.options());
    reason
}

/// Goes on `proposing` until there is a reason to stop.
async fn first_reason(proposing: impl Future<Output = ()>, stop: impl Future<Output = Reason>) -> Reason {
    tokio::select! {
        biased;
        () = proposing => Reason::Deposed,
        reason = stop => reason,
    }
}

/// Commits the epoch's first entry, and returns the epoch with all that is durable as of that.
async fn begin(consensus: &Consensus, store: &Store, vote: Vote) -> Option<(u64, Opened)> {
    let (epoch, Outcome::Begun { was_clean }) = propose(consensus, vote, Proposal::Begin).await.await? else {
        return None;
    };
    let opened = store
        .contents()
        .await
        .inspect_err(|error| tracing::warn!("cannot start the engine: {error}"))
        .ok()?;
    Some((epoch, Opened { clean: was_clean, ..opened }))
}

/// Hands openraft `proposal`. The future that it returns gives the entry's index and outcome, or `None` if it was rejected.
async fn propose(
    consensus: &Consensus,
    vote: Vote,
    proposal: Proposal,
) -> impl Future<Output = Option<(u64, Outcome)>> + use<> {
    let (responder, response) = ProgressResponder::complete_only();
    drop(consensus.raft.write(proposal).with_leader(vote.leader_id).responder(responder).await);
    async { response.await.ok()?.ok().map(|response| (response.log_id.index, response.data)) }
}

/// Proposes the rounds of the line, until the last is committed. Returns early only if there is no line.
async fn propose_rounds(consensus: &Consensus, vote: Vote) {
    let (replica, mut outcomes) = (&consensus.replica, FuturesOrdered::new());
    while replica.with_line(|line, _| !line.has_ended()) == Some(true) {
        let next_round = poll_fn(|context| {
            replica.with_line(|line, store| line.poll_round(store, context.waker())).unwrap_or(Poll::Pending)
        });
        let rounds = tokio::select! {
            biased;
            Some(outcome) = outcomes.next() => match outcome {
                Some((_, Outcome::Applied)) => continue,
                // openraft rejects while the lease has lapsed, and accepts again in the same term. What it has
                // taken after the gap is skipped, and a round that it has taken twice counts once.
                _ => {
                    outcomes.clear();
                    sleep(TICK).await;
                    replica.with_line(|line, _| line.uncommitted()).unwrap_or_default()
                }
            },
            round = next_round => vec![round],
        };
        for round in rounds {
            outcomes.push_back(propose(consensus, vote, Proposal::Round(round)).await);
        }
    }
}

/// Starts the engine and its broker. The gauge counts on that engine's meter.
async fn start(
    consensus: &Consensus,
    service: &Arc<dyn Service>,
    (front, opened): (Store, Opened),
    clock: &EngineClock,
) -> Result<(Arc<dyn Serving>, Gauge), Error> {
    let node = &consensus.node;
    let (cluster, not_before_us) =
        consensus.replica.position(|position| (position.cluster, position.time_us));
    let resume = Resume { now_us: node.time_us(cluster), not_before_us };
    let settings = service.adjust(crate::engine::Settings { resume, ..node.settings.engine.clone() });
    let (service, store, clock) = (Arc::clone(service), consensus.replica.store(), Arc::clone(clock));
    let start = move || {
        let engine = Owner::start(settings, |options| {
            store.report_to(options);
            Ok(Some((front, opened)))
        })?;
        clock.get_or_init(|| Arc::clone(&engine.services.clock));
        let gauge = Gauge::new(&engine.services.meter);
        Ok((service.serve(engine)?, gauge))
    };
    node.machine.blocking(start).await
}

fn open_door(consensus: &Consensus, vote: Vote, serving: &Arc<dyn Serving>) {
    let node = &consensus.node;
    let (cluster, member) =
        (consensus.replica.position(|position| position.cluster), node.settings.own.clone());
    node.door.send_replace(Door::Here(Leader { cluster, vote, member }, Arc::clone(serving)));
    node.stop_waiting();
    tracing::info!(term = vote.leader_id.term, "this node leads");
}

/// Keeps the engine's time for the followers, and counts the log's memory against the engine's limit.
async fn keep_notes(
    consensus: &Consensus,
    clock: &EngineClock,
    mut gauge: Gauge,
) -> std::convert::Infallible {
    loop {
        if let (Some(cluster), Some(clock)) = (consensus.cluster(), clock.get()) {
            consensus.node.note_time(cluster, clock.now_us());
        }
        gauge.set(consensus.log.sizes().1);
        sleep(CLOCK_PAUSE).await;
    }
}

/// Closes the engine. With `last_rounds`, which proposes them, what it writes meanwhile is committed.
async fn stop_serving(
    consensus: &Consensus,
    serving: Arc<dyn Serving>,
    last_rounds: Option<impl Future<Output = ()>>,
) {
    let node = &consensus.node;
    node.door.send_replace(Door::Shut);
    tracing::info!("this node stops its engine, as it is no longer to lead");
    let stopping = Arc::clone(&serving);
    let mut stopped = pin!(
        node.machine
            .blocking(move || {
                stopping.stop();
                Ok(())
            })
            .map(drop)
            .fuse()
    );
    // The line is kept for a while, so that clients are told to go rather than that their messages have failed.
    // But the engine's close may wait for a thread that waits for a commit.
    match last_rounds {
        Some(rounds) => drop(timeout(HANDOVER_PATIENCE, join(&mut stopped, rounds)).await),
        None => drop(timeout(ANSWER_TIME, &mut stopped).await),
    }
    consensus.replica.set_line(None);
    if !stopped.is_terminated() {
        stopped.await;
    }
    node.machine.spawn_blocking(Box::new(move || serving.finish()));
}
