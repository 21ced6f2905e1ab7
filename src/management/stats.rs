//! Asks queues for their counts, one at a time, and adds them up.

use std::sync::Arc;
use std::time::Instant;

use tokio::task::coop::consume_budget;

use super::app::App;
use super::counts::{Count, Counts, RatedCounts};
use super::failure::Failure;
use super::rates::{Kind, MIN_SPAN, Subject};
use crate::engine::queues::Stats;
use crate::engine::topology::{Declared, Exchange, REPLY_TO, Vhost};
use crate::error::ErrorKind;

/// A queue with its virtual host.
#[derive(Clone)]
pub(super) struct QueueRef {
    pub(super) vhost: Arc<Vhost>,
    pub(super) declared: Arc<Declared>,
}

/// One virtual host's totals.
#[derive(Clone)]
pub(super) struct VhostSummary<C = Counts> {
    pub(super) vhost: Arc<Vhost>,
    pub(super) queues: u64,
    pub(super) exchanges: u64,
    pub(super) counts: C,
}

impl QueueRef {
    pub(super) fn counts(&self, stats: &Stats) -> Counts {
        counts_of(&self.vhost, &self.declared, stats)
    }
}

fn counts_of(vhost: &Vhost, declared: &Declared, stats: &Stats) -> Counts {
    Counts::of_queue(stats, vhost.missing_dead_letter_exchange(&declared.queue).is_some())
}

/// What the virtual hosts that have been deleted did. To be read before the others are listed, so that
/// none is counted twice.
pub(super) fn of_deleted_vhosts(app: &App) -> Counts {
    Counts::of_past(&app.core.vhosts.past.get())
}

/// The queues of `vhosts`, in order.
pub(super) fn queues_of(vhosts: &[Arc<Vhost>]) -> Vec<QueueRef> {
    let of = |vhost: &Arc<Vhost>| {
        let vhost = Arc::clone(vhost);
        vhost.queues().into_iter().map(move |declared| QueueRef { vhost: Arc::clone(&vhost), declared })
    };
    vhosts.iter().flat_map(of).collect()
}

/// A queue's counts: `None` if it has been deleted, and all zero if it has failed.
pub(super) async fn sample(declared: &Declared) -> Option<Stats> {
    // The answer is usually there at once, so without this a long list would hold up other requests.
    consume_budget().await;
    match declared.queue.stats().await {
        Err(error) if error.kind() == ErrorKind::Deleted => None,
        stats => Some(stats.unwrap_or_default()),
    }
}

/// An exchange's counts, with what it holds if it delays. `None` if such a one has been deleted.
pub(super) async fn of_exchange(exchange: &Exchange) -> Option<Counts> {
    let mut counts = Counts::of_exchange(exchange);
    if let Some(holding) = &exchange.holding {
        counts.add(&Counts::of_holding_queue(&holding.stats().await.ok()?));
    }
    Some(counts)
}

pub(super) fn with_rates(app: &App, subject: Subject, counts: Counts) -> RatedCounts {
    let observe = || RatedCounts(app.rates.observe(subject, Instant::now(), counts.0));
    if counts.is_used() {
        return observe();
    }
    // Many idle queues must not take the room for samples from those that have rates.
    if !app.rates.is_half_full() {
        observe();
    }
    counts.into()
}

/// If an answer with `count` rows would have no rates, takes a first sample of each row and waits a moment.
///
/// `observe` samples the row at an index. It returns whether the row has its rates, or `None` if it has no traffic.
pub(super) async fn prime_rates<F: Future<Output = Option<bool>>>(
    app: &App,
    kind: Kind,
    count: usize,
    observe: impl Fn(usize) -> F,
) {
    if !app.rates.may_pause(kind, Instant::now()) {
        return;
    }
    let mut lacks_rates = false;
    for at in 0..count {
        consume_budget().await;
        match observe(at).await {
            // This list has been asked for lately, and sampling all of it twice would double its cost.
            Some(true) if !lacks_rates => return,
            Some(false) => lacks_rates = true,
            _ => {}
        }
    }
    if lacks_rates {
        app.rates.note_pause(kind, Instant::now());
        tokio::time::sleep(MIN_SPAN).await;
    }
}

/// [`prime_rates`] for `queues`.
pub(super) async fn prime_queues(app: &App, queues: &[QueueRef]) {
    let observe = |at: usize| async move {
        let queue = &queues[at];
        let counts = queue.counts(&sample(&queue.declared).await?);
        counts
            .is_used()
            .then(|| with_rates(app, Subject::Queue(queue.declared.queue.id), counts))?
            .is_measured()
    };
    prime_rates(app, Kind::Queues, queues.len(), observe).await;
}

/// The totals of `vhost`. `visit` gets the counts of each of its queues and exchanges.
pub(super) async fn summarise_one(
    app: &App,
    vhost: &Arc<Vhost>,
    mut visit: impl FnMut(Subject, &Counts),
) -> Result<VhostSummary, Failure> {
    let list = || {
        let (queues, exchanges) = (vhost.counted_queues(), vhost.unsorted_exchanges());
        let bytes = size_of_val(&queues[..]) + size_of_val(&exchanges[..]);
        Ok(((queues, exchanges), bytes))
    };
    // Read before the queues are, so that one which is deleted meanwhile is not counted twice.
    let mut counts = Counts::of_past(&vhost.past.get());
    let ((queues, exchanges), _reservation) = app.budget.hold(list).await?;
    let mut listed = 0;
    for declared in &queues {
        let Some(stats) = sample(declared).await else { continue };
        let mut own = counts_of(vhost, declared, &stats);
        if declared.queue.name.starts_with(REPLY_TO) {
            // A channel's reply queue is in no list, and neither is its consumer.
            own.0[Count::Consumers as usize] = 0;
        } else {
            listed += 1;
            visit(Subject::Queue(declared.queue.id), &own);
        }
        counts.add(&own);
    }
    for exchange in &exchanges {
        let own = of_exchange(exchange).await.unwrap_or_else(|| Counts::of_exchange(exchange));
        visit(Subject::Exchange(exchange.id), &own);
        counts.add(&own);
    }
    Ok(VhostSummary {
        vhost: Arc::clone(vhost),
        queues: listed,
        exchanges: exchanges.len() as u64,
        counts: app.totals.raise(Subject::Vhost(vhost.id), counts),
    })
}

/// The totals of each of `vhosts`.
pub(super) async fn summarise(app: &App, vhosts: &[Arc<Vhost>]) -> Result<Vec<VhostSummary>, Failure> {
    let mut live: Vec<u64> = app.core.vhosts.all().iter().map(|vhost| vhost.id).collect();
    live.sort_unstable();
    app.totals.retain_vhosts(&live);
    let mut summaries = Vec::with_capacity(vhosts.len());
    for vhost in vhosts {
        summaries.push(summarise_one(app, vhost, |_, _| ()).await?);
    }
    Ok(summaries)
}

/// Like [`summarise`], with rates. It always samples twice if there is no earlier sample, as some clients cannot
/// read an overview that lacks a rate.
pub(super) async fn summarise_with_rates(
    app: &App,
    vhosts: &[Arc<Vhost>],
) -> Result<Vec<VhostSummary<RatedCounts>>, Failure> {
    let rate = |summaries: Vec<VhostSummary>| {
        let rate_one = |VhostSummary { vhost, queues, exchanges, counts }| {
            let counts = with_rates(app, Subject::Vhost(vhost.id), counts);
            VhostSummary { vhost, queues, exchanges, counts }
        };
        summaries.into_iter().map(rate_one).collect::<Vec<_>>()
    };
    let rated = rate(summarise(app, vhosts).await?);
    if rated.iter().all(|summary| summary.counts.is_measured() != Some(false)) {
        return Ok(rated);
    }
    tokio::time::sleep(MIN_SPAN).await;
    Ok(rate(summarise(app, vhosts).await?))
}
