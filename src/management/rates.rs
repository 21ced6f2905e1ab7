//! Rates, worked out from the counts that earlier requests saw. Nothing is sampled while nobody asks.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::sync::lock;
use ahash::AHashMap;
use serde_json::{Map, Value as Json, json};

/// For a frequent asker, a rate covers one to two of these. For a rare one, the time since the last ask.
const WINDOW: Duration = Duration::from_millis(2500);
/// An older sample says nothing about now.
const MAX_AGE: Duration = Duration::from_secs(300);
/// A shorter time gives noise.
pub(super) const MIN_SPAN: Duration = Duration::from_millis(200);

/// What has counts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Subject {
    Registry,
    Queue(u64),
    Exchange(u64),
    Vhost(u64),
    Connection(u64),
    /// Of a connection, by number.
    Channel(u64, u16),
}

#[derive(Default)]
pub(super) struct Rates(Mutex<Samples>);

#[derive(Default)]
struct Samples {
    /// The older sample, and the one that will replace it.
    by_subject: AHashMap<Subject, [Sample; 2]>,
    swept: Option<Instant>,
    paused: Option<Instant>,
}

#[derive(Clone)]
struct Sample {
    at: Instant,
    counts: Box<[u64]>,
}

/// A count, and its change each second.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Rated {
    pub(super) count: u64,
    pub(super) rate: f64,
}

impl Rates {
    /// Notes the counts of `subject` at `now`, and returns them with their rates.
    pub(super) fn observe<const N: usize>(
        &self,
        subject: Subject,
        now: Instant,
        counts: [u64; N],
    ) -> [Rated; N] {
        let mut samples = lock(&self.0);
        if samples.swept.is_none_or(|swept| now - swept > MAX_AGE) {
            samples.by_subject.retain(|_, [_, newer]| now - newer.at <= MAX_AGE);
            samples.swept = Some(now);
        }
        let sample = || Sample { at: now, counts: counts.into() };
        let [older, newer] = samples.by_subject.entry(subject).or_insert_with(|| [sample(), sample()]);
        if now - newer.at > MAX_AGE {
            (*older, *newer) = (sample(), sample());
        } else if now - newer.at >= WINDOW {
            *older = std::mem::replace(newer, sample());
        }
        let span = now - older.at;
        std::array::from_fn(|at| {
            let change = counts[at] as f64 - older.counts[at] as f64;
            Rated { count: counts[at], rate: if span < MIN_SPAN { 0.0 } else { change / span.as_secs_f64() } }
        })
    }

    /// Whether a request should take two samples of its own, as there is none of `subjects` to compare
    /// with. Only one request in a window is told to, so that a script is not slowed at every step.
    pub(super) fn should_pause(&self, now: Instant, mut subjects: impl Iterator<Item = Subject>) -> bool {
        let mut samples = lock(&self.0);
        let is_known =
            |subject| samples.by_subject.get(&subject).is_some_and(|[_, it]| now - it.at <= MAX_AGE);
        let should = samples.paused.is_none_or(|paused| now - paused >= WINDOW)
            && subjects.next().is_some_and(|first| !is_known(first) && !subjects.any(is_known));
        if should {
            samples.paused = Some(now);
        }
        should
    }
}

impl std::ops::Add for Rated {
    type Output = Rated;

    fn add(self, other: Rated) -> Rated {
        Rated { count: self.count + other.count, rate: self.rate + other.rate }
    }
}

impl Rated {
    /// `{"rate": 1.5}`.
    pub(super) fn details(self) -> Json {
        // Adding zero turns -0.0 into 0.0.
        json!({ "rate": (self.rate * 10.0).round() / 10.0 + 0.0 })
    }
}

/// Each count under its name, with its rate under the name and `_details`.
pub(super) fn with_details<'a>(all: impl IntoIterator<Item = (&'a str, Rated)>) -> Json {
    let pair = |(name, rated): (&str, Rated)| {
        [(name.to_owned(), rated.count.into()), (format!("{name}_details"), rated.details())]
    };
    all.into_iter().flat_map(pair).collect::<Map<String, Json>>().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUEUE: Subject = Subject::Queue(1);

    fn rates_at(samples: &[(u64, u64)]) -> Vec<f64> {
        let (rates, start) = (Rates::default(), Instant::now());
        samples
            .iter()
            .map(|(s, count)| rates.observe(QUEUE, start + Duration::from_secs(*s), [*count])[0].rate)
            .collect()
    }

    #[test]
    fn a_rare_asker_gets_the_average_since_the_last_ask() {
        assert_eq!(rates_at(&[(0, 100), (30, 400), (60, 400), (90, 100)]), [0.0, 10.0, 0.0, -10.0]);
    }

    #[test]
    fn a_burst_leaves_the_rate_of_a_frequent_asker_within_two_windows() {
        let rates = rates_at(&[(0, 0), (1, 60), (2, 60), (3, 60), (4, 60), (5, 60), (6, 60)]);
        assert_eq!(rates, [0.0, 60.0, 30.0, 20.0, 15.0, 12.0, 0.0]);
    }

    #[test]
    fn a_sample_from_long_ago_is_not_used() {
        assert_eq!(rates_at(&[(0, 0), (3600, 3600), (3601, 3605)]), [0.0, 0.0, 5.0]);
    }

    #[test]
    fn only_one_request_in_a_window_pauses_and_only_for_what_was_never_seen() {
        let (rates, now) = (Rates::default(), Instant::now());
        assert!(!rates.should_pause(now, [].into_iter()));
        assert!(rates.should_pause(now, [QUEUE].into_iter()));
        assert!(!rates.should_pause(now, [Subject::Queue(2)].into_iter()));
        rates.observe(QUEUE, now, [1]);
        assert!(!rates.should_pause(now + WINDOW, [Subject::Queue(2), QUEUE].into_iter()));
    }
}
