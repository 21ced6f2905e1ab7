//! Rates, worked out from the counts that earlier requests saw. Nothing is sampled while nobody asks.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use ahash::AHashMap;

use crate::sync::lock;

/// For a frequent asker, a rate covers one to two of these. For a rare one, the time since the last ask.
const WINDOW: Duration = Duration::from_millis(2500);
/// An older sample says nothing about now.
const MAX_AGE: Duration = Duration::from_secs(300);
/// A shorter time gives noise.
pub(super) const MIN_SPAN: Duration = Duration::from_millis(200);

/// Roughly what the two samples of one subject take.
const SUBJECT_BYTES: usize = 576;

/// What has counts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Subject {
    Broker,
    Registry,
    Queue(u64),
    Exchange(u64),
    Vhost(u64),
    Connection(u64),
    /// Of a connection, by number.
    Channel(u64, u16),
}

/// A kind of subject that a request may pause to sample.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Queues,
    Exchanges,
    Connections,
    Channels,
}

pub(super) struct Rates {
    samples: Mutex<Samples>,
    /// Further subjects are not remembered, and have no rates.
    max_subjects: usize,
}

#[derive(Default)]
struct Samples {
    /// The older sample, and the one that will replace it.
    by_subject: AHashMap<Subject, [Sample; 2]>,
    swept: Option<Instant>,
    /// When a request last paused for each kind.
    paused: AHashMap<Kind, Instant>,
}

#[derive(Clone)]
struct Sample {
    at: Instant,
    counts: Box<[u64]>,
}

/// A count, and its change each second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Rated {
    pub(super) count: u64,
    /// `None` until there are two samples that are far enough apart.
    pub(super) rate: Option<f64>,
}

impl Rates {
    pub(super) fn new(max_bytes: usize) -> Rates {
        Rates { samples: Mutex::default(), max_subjects: max_bytes / SUBJECT_BYTES }
    }

    /// Notes the counts of `subject` at `now`, and returns them with their rates.
    pub(super) fn observe<const N: usize>(
        &self,
        subject: Subject,
        now: Instant,
        counts: [u64; N],
    ) -> [Rated; N] {
        let mut samples = lock(&self.samples);
        if samples.swept.is_none_or(|swept| now - swept > MAX_AGE) {
            samples.by_subject.retain(|_, [_, newer]| now - newer.at <= MAX_AGE);
            samples.swept = Some(now);
        }
        let is_full = samples.by_subject.len() >= self.max_subjects;
        let is_total = matches!(subject, Subject::Broker | Subject::Registry | Subject::Vhost(_));
        if is_full && !is_total && !samples.by_subject.contains_key(&subject) {
            return counts.map(Rated::unmeasured);
        }
        let sample = || Sample { at: now, counts: counts.into() };
        let [older, newer] = samples.by_subject.entry(subject).or_insert_with(|| [sample(), sample()]);
        if now - newer.at > MAX_AGE {
            (*older, *newer) = (sample(), sample());
        } else if now - newer.at >= WINDOW {
            *older = std::mem::replace(newer, sample());
        }
        let span = now - older.at;
        if span < MIN_SPAN {
            return counts.map(Rated::unmeasured);
        }
        std::array::from_fn(|at| {
            let change = counts[at] as f64 - older.counts[at] as f64;
            Rated { count: counts[at], rate: Some(change / span.as_secs_f64()) }
        })
    }

    pub(super) fn is_half_full(&self) -> bool {
        lock(&self.samples).by_subject.len() >= self.max_subjects / 2
    }

    /// Whether a request may wait to take two samples of its own. For each kind only one in a window may, so that a
    /// script is not slowed at every step.
    pub(super) fn may_pause(&self, kind: Kind, now: Instant) -> bool {
        lock(&self.samples).paused.get(&kind).is_none_or(|paused| now - *paused >= WINDOW)
    }

    pub(super) fn note_pause(&self, kind: Kind, now: Instant) {
        lock(&self.samples).paused.insert(kind, now);
    }

    /// Forgets every sample.
    pub(super) fn reset(&self) {
        *lock(&self.samples) = Samples::default();
    }
}

impl Rated {
    /// A count that does not change.
    pub(super) fn still(count: u64) -> Rated {
        Rated { count, rate: Some(0.0) }
    }

    /// A count with no earlier sample. Only one that is still zero is known to have no rate.
    fn unmeasured(count: u64) -> Rated {
        Rated { count, rate: (count == 0).then_some(0.0) }
    }

    /// Whether every one of `all` has its rate. `None` if there is nothing to measure, as all are zero.
    pub(super) fn are_measured(all: &[Rated]) -> Option<bool> {
        all.iter().any(|it| it.count > 0).then(|| all.iter().all(|it| it.rate.is_some()))
    }
}

impl Default for Rated {
    fn default() -> Rated {
        Rated::still(0)
    }
}

impl std::ops::Add for Rated {
    type Output = Rated;

    fn add(self, other: Rated) -> Rated {
        Rated { count: self.count + other.count, rate: self.rate.zip(other.rate).map(|(a, b)| a + b) }
    }
}

impl std::ops::Sub for Rated {
    type Output = Rated;

    fn sub(self, other: Rated) -> Rated {
        Rated {
            count: self.count.saturating_sub(other.count),
            rate: self.rate.zip(other.rate).map(|(a, b)| a - b),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUEUE: Subject = Subject::Queue(1);

    fn rates_at(samples: &[(u64, u64)]) -> Vec<Option<f64>> {
        let (rates, start) = (Rates::new(1 << 20), Instant::now());
        samples
            .iter()
            .map(|(s, count)| rates.observe(QUEUE, start + Duration::from_secs(*s), [*count])[0].rate)
            .collect()
    }

    #[test]
    fn a_rare_asker_gets_the_average_since_the_last_ask() {
        assert_eq!(
            rates_at(&[(0, 100), (30, 400), (60, 400), (90, 100)]),
            [None, Some(10.0), Some(0.0), Some(-10.0)]
        );
    }

    #[test]
    fn a_burst_leaves_the_rate_of_a_frequent_asker_within_two_windows() {
        let rates = rates_at(&[(0, 0), (1, 60), (2, 60), (3, 60), (4, 60), (5, 60), (6, 60)]);
        assert_eq!(rates, [0.0, 60.0, 30.0, 20.0, 15.0, 12.0, 0.0].map(Some));
    }

    #[test]
    fn a_sample_from_long_ago_is_not_used() {
        assert_eq!(rates_at(&[(0, 0), (3600, 3600), (3601, 3605)]), [Some(0.0), None, Some(5.0)]);
    }

    #[test]
    fn only_one_request_of_a_kind_in_a_window_pauses() {
        let (rates, now) = (Rates::new(1 << 20), Instant::now());
        rates.note_pause(Kind::Queues, now);
        assert_eq!([now, now + WINDOW].map(|at| rates.may_pause(Kind::Queues, at)), [false, true]);
        assert!(rates.may_pause(Kind::Exchanges, now));
    }

    #[test]
    fn samples_stay_within_their_memory_and_totals_keep_their_rates() {
        let (rates, now) = (Rates::new(SUBJECT_BYTES), Instant::now());
        let subjects = [QUEUE, Subject::Queue(2), Subject::Vhost(3)];
        for subject in subjects {
            rates.observe(subject, now, [1]);
        }
        let later = subjects.map(|subject| rates.observe(subject, now + Duration::from_secs(1), [3])[0].rate);
        assert_eq!(later, [Some(2.0), None, Some(2.0)]);
    }
}
