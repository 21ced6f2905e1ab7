//! Asks queues for their counts, and adds them up.

use std::any::Any;
use std::ops::Index;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use ahash::AHashMap;
use serde_json::Value as Json;

use super::App;
use super::rates::{MIN_SPAN, Rated, Subject, with_details};
use crate::dispatch::{Answer, Stats, Totals};
use crate::engine::topology::{Declared, Exchange, Vhost};
use crate::error::ErrorKind;
use crate::sync::lock;

/// How many queues are asked before other requests get a turn.
const BATCH: usize = 1024;
const COUNTS: usize = Count::Returned as usize + 1;

/// One number about a queue, a virtual host or the broker. From `Enqueued` on they only grow.
#[derive(Clone, Copy)]
pub(super) enum Count {
    Ready,
    Unacked,
    Delayed,
    /// Once for each queue that a message goes to.
    Enqueued,
    Delivered,
    DeliveredAutoAck,
    Got,
    GotAutoAck,
    GotNothing,
    Redelivered,
    Acked,
    DeadLettered,
    /// Once for each message sent to an exchange.
    Published,
    /// For want of a queue, as is the next.
    Dropped,
    Returned,
}

/// Every [`Count`], with its rate if that was asked for.
#[derive(Clone, Copy, Default)]
pub(super) struct Counts([Rated; COUNTS]);

/// One queue, as it is now.
pub(super) struct QueueSample {
    pub(super) vhost: Arc<Vhost>,
    pub(super) declared: Arc<Declared>,
    /// All zero for a queue that has failed.
    pub(super) stats: Stats,
    pub(super) counts: Counts,
}

/// One virtual host, as it is now.
pub(super) struct VhostSummary {
    pub(super) vhost: Arc<Vhost>,
    pub(super) queues: Vec<QueueSample>,
    pub(super) exchange_count: usize,
    pub(super) counts: Counts,
}

/// Keeps sums from falling when a queue or exchange goes, by adding what each has gained since it was
/// last seen. What it gained after that goes with it.
#[derive(Default)]
pub(super) struct RunningTotals(Mutex<Accounts>);

#[derive(Default)]
struct Accounts {
    /// For a queue or exchange, what was last seen. For a virtual host, its sums.
    by_subject: AHashMap<Subject, (Weak<dyn Any + Send + Sync>, [u64; COUNTS])>,
    sums: [u64; COUNTS],
    closed: [u64; 2],
}

impl Index<Count> for Counts {
    type Output = Rated;

    fn index(&self, count: Count) -> &Rated {
        &self.0[count as usize]
    }
}

impl Counts {
    fn unrated(counts: [u64; COUNTS]) -> Counts {
        Counts(counts.map(|count| Rated { count, rate: 0.0 }))
    }

    pub(super) fn sum(all: impl IntoIterator<Item = Counts>) -> Counts {
        all.into_iter()
            .fold(Counts::default(), |sum, it| Counts(std::array::from_fn(|at| sum.0[at] + it.0[at])))
    }

    fn rate(&mut self, app: &App, subject: Subject, now: Instant) {
        self.0 = app.rates.observe(subject, now, self.0.map(|rated| rated.count));
    }

    /// Deliveries and fetches of every sort.
    pub(super) fn handed_out(&self) -> Rated {
        self[Count::Delivered] + self[Count::DeliveredAutoAck] + self[Count::Got] + self[Count::GotAutoAck]
    }

    /// What is held, under RabbitMQ's names. `messages` has the delayed ones too.
    pub(super) fn depths(&self) -> [(&'static str, Rated); 4] {
        [
            ("messages", self[Count::Ready] + self[Count::Unacked] + self[Count::Delayed]),
            ("messages_ready", self[Count::Ready]),
            ("messages_unacknowledged", self[Count::Unacked]),
            ("messages_delayed", self[Count::Delayed]),
        ]
    }

    /// The `message_stats` of a queue.
    pub(super) fn of_queue(&self) -> Json {
        with_details([("publish", self[Count::Enqueued])].into_iter().chain(self.outflow()))
    }

    /// The `message_stats` of a virtual host or the broker.
    pub(super) fn of_many(&self) -> Json {
        let inflow = [
            ("publish", self[Count::Published]),
            ("drop_unroutable", self[Count::Dropped]),
            ("return_unroutable", self[Count::Returned]),
            ("enqueue", self[Count::Enqueued]),
        ];
        with_details(inflow.into_iter().chain(self.outflow()))
    }

    fn outflow(&self) -> [(&'static str, Rated); 9] {
        [
            ("deliver", self[Count::Delivered]),
            ("deliver_no_ack", self[Count::DeliveredAutoAck]),
            ("get", self[Count::Got]),
            ("get_no_ack", self[Count::GotAutoAck]),
            ("get_empty", self[Count::GotNothing]),
            ("deliver_get", self.handed_out()),
            ("redeliver", self[Count::Redelivered]),
            ("ack", self[Count::Acked]),
            ("dead_letter", self[Count::DeadLettered]),
        ]
    }
}

fn counts_of(stats: &Stats) -> [u64; COUNTS] {
    let totals = &stats.totals;
    let mut counts: [u64; COUNTS] = [0; COUNTS];
    for (count, value) in [
        (Count::Ready, stats.ready.count),
        (Count::Unacked, stats.unacked),
        (Count::Delayed, stats.delayed),
        (Count::Enqueued, totals.published),
        (Count::Delivered, totals.delivered),
        (Count::DeliveredAutoAck, totals.delivered_auto_ack),
        (Count::Got, totals.got),
        (Count::GotAutoAck, totals.got_auto_ack),
        (Count::GotNothing, totals.got_nothing),
        (Count::Redelivered, totals.redelivered),
        (Count::Acked, totals.acked),
        (Count::DeadLettered, totals.dead_lettered),
    ] {
        counts[count as usize] = value;
    }
    counts
}

/// The queues of `vhosts`, in order.
pub(super) fn queues_of(vhosts: &[Arc<Vhost>]) -> Vec<(Arc<Vhost>, Arc<Declared>)> {
    vhosts.iter().flat_map(|vhost| vhost.queues().into_iter().map(|it| (Arc::clone(vhost), it))).collect()
}

/// Asks each queue, and leaves out those that have been deleted meanwhile. There are no rates.
pub(super) async fn read(queues: &[(Arc<Vhost>, Arc<Declared>)]) -> Vec<QueueSample> {
    let mut samples: Vec<QueueSample> = Vec::with_capacity(queues.len());
    for batch in queues.chunks(BATCH) {
        let answers: Vec<Answer<Stats>> = batch.iter().map(|(_, declared)| declared.queue.stats()).collect();
        for ((vhost, declared), answer) in batch.iter().cloned().zip(answers) {
            let stats = answer.await;
            if !stats.as_ref().is_err_and(|error| error.kind() == ErrorKind::Deleted) {
                let stats = stats.unwrap_or_default();
                samples.push(QueueSample {
                    vhost,
                    declared,
                    counts: Counts::unrated(counts_of(&stats)),
                    stats,
                });
            }
        }
        tokio::task::yield_now().await;
    }
    samples
}

/// Like [`read`], with rates.
pub(super) async fn sample_with_rates(app: &App, queues: &[(Arc<Vhost>, Arc<Declared>)]) -> Vec<QueueSample> {
    let subject = |sample: &QueueSample| Subject::Queue(sample.declared.queue.id);
    let rate = |mut samples: Vec<QueueSample>| {
        let now = Instant::now();
        for sample in &mut samples {
            let subject = subject(sample);
            sample.counts.rate(app, subject, now);
        }
        samples
    };
    let mut samples = read(queues).await;
    let used = samples.iter().filter(|sample| sample.stats.totals != Totals::default());
    if app.rates.should_pause(Instant::now(), used.map(subject)) {
        rate(samples);
        tokio::time::sleep(MIN_SPAN).await;
        samples = read(queues).await;
    }
    rate(samples)
}

/// Reads all that is in each of `vhosts`. There are no rates.
pub(super) async fn summarise(app: &App, vhosts: &[Arc<Vhost>]) -> Vec<VhostSummary> {
    let mut summaries: Vec<VhostSummary> = Vec::with_capacity(vhosts.len());
    for vhost in vhosts {
        let queues = read(&queues_of(std::slice::from_ref(vhost))).await;
        let exchanges = vhost.exchanges();
        let mut counts = Counts::sum(queues.iter().map(|sample| sample.counts));
        let growing = Count::Enqueued as usize;
        let sums = Counts::unrated(app.totals.enter(vhost, &queues, &exchanges));
        counts.0[growing..].copy_from_slice(&sums.0[growing..]);
        summaries.push(VhostSummary {
            vhost: Arc::clone(vhost),
            queues,
            exchange_count: exchanges.len(),
            counts,
        });
    }
    lock(&app.totals.0).by_subject.retain(|_, (subject, _)| subject.strong_count() > 0);
    summaries
}

/// Like [`summarise`], with rates for each virtual host as a whole.
pub(super) async fn summarise_with_rates(app: &App, vhosts: &[Arc<Vhost>]) -> Vec<VhostSummary> {
    let rate = |mut summaries: Vec<VhostSummary>| {
        let now = Instant::now();
        summaries
            .iter_mut()
            .for_each(|summary| summary.counts.rate(app, Subject::Vhost(summary.vhost.id), now));
        summaries
    };
    let mut summaries = summarise(app, vhosts).await;
    let used =
        summaries.iter().filter(|it| it.counts[Count::Enqueued].count + it.counts.handed_out().count > 0);
    if app.rates.should_pause(Instant::now(), used.map(|summary| Subject::Vhost(summary.vhost.id))) {
        rate(summaries);
        tokio::time::sleep(MIN_SPAN).await;
        summaries = summarise(app, vhosts).await;
    }
    rate(summaries)
}

impl RunningTotals {
    /// The growing counts of the whole broker, as of the last summary.
    pub(super) fn sums(&self) -> Counts {
        Counts::unrated(lock(&self.0).sums)
    }

    /// The most connections and channels that were ever seen to have closed. One look can see too few.
    pub(super) fn highest_closed(&self, seen: [u64; 2]) -> [u64; 2] {
        let closed = &mut lock(&self.0).closed;
        *closed = [0, 1].map(|at| closed[at].max(seen[at]));
        *closed
    }

    /// Adds what the parts of `vhost` have gained, and returns its sums.
    fn enter(
        &self,
        vhost: &Arc<Vhost>,
        queues: &[QueueSample],
        exchanges: &[Arc<Exchange>],
    ) -> [u64; COUNTS] {
        let mut accounts = lock(&self.0);
        let mut gains: [u64; COUNTS] = [0; COUNTS];
        let mut gain = |seen: &mut [u64; COUNTS], now: [u64; COUNTS]| {
            for at in Count::Enqueued as usize..COUNTS {
                gains[at] += now[at].saturating_sub(seen[at]);
                seen[at] = seen[at].max(now[at]);
            }
        };
        for QueueSample { declared, stats, .. } in queues {
            gain(accounts.of(Subject::Queue(declared.queue.id), declared), counts_of(stats));
        }
        for exchange in exchanges {
            let mut now: [u64; COUNTS] = [0; COUNTS];
            now[Count::Published as usize] = exchange.published.get();
            now[Count::Dropped as usize] = exchange.dropped.get();
            now[Count::Returned as usize] = exchange.returned.get();
            gain(accounts.of(Subject::Exchange(exchange.id), exchange), now);
        }
        let add = |sums: &mut [u64; COUNTS]| {
            *sums = std::array::from_fn(|at| sums[at] + gains[at]);
            *sums
        };
        add(&mut accounts.sums);
        add(accounts.of(Subject::Vhost(vhost.id), vhost))
    }
}

impl Accounts {
    fn of<T: Any + Send + Sync>(&mut self, subject: Subject, owner: &Arc<T>) -> &mut [u64; COUNTS] {
        &mut self.by_subject.entry(subject).or_insert_with(|| (Arc::<T>::downgrade(owner), [0; COUNTS])).1
    }
}
