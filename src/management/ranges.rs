//! The history that a request asks for with `lengths_age` and `msg_rates_age`, and its place in an answer.

use tokio::sync::SemaphorePermit;

use super::call::Call;
use super::counts::{Counts, RatedCounts};
use super::failure::Failure;
use super::history::History;
use super::json::{Depths, ExchangeStats, MessageStats, Sampled};
use super::rates::Subject;

/// Enough for a day at steps of a minute.
const MAX_SAMPLES: u64 = 1500;

/// The times that one request wants samples for.
pub(super) struct Ranges<'a> {
    history: &'a History,
    now_s: u64,
    lengths: Option<Range>,
    rates: Option<Range>,
    _reading: Option<SemaphorePermit<'a>>,
}

#[derive(Clone, Copy)]
struct Range {
    age_s: u64,
    step_s: u64,
}

impl Range {
    /// As on RabbitMQ, there is none unless both its age and its increment are given.
    fn of(call: &Call, prefix: &str) -> Result<Option<Range>, Failure> {
        let number = |suffix: &str| call.query(&format!("{prefix}_{suffix}"))?.parse::<i64>().ok();
        let Some((age, step)) = number("age").zip(number("incr")) else { return Ok(None) };
        let seconds = |number: i64| u32::try_from(number).ok().filter(|it| *it > 0).map(u64::from);
        match seconds(age).zip(seconds(step)) {
            None => Err(Failure::bad_request(format!("Invalid range parameters: age {age}, incr {step}"))),
            Some((age_s, step_s)) if age_s / step_s >= MAX_SAMPLES => Err(Failure::bad_request(format!(
                "a range has at most {MAX_SAMPLES} samples; raise '{prefix}_incr'"
            ))),
            Some((age_s, step_s)) => Ok(Some(Range { age_s, step_s })),
        }
    }
}

impl<'a> Ranges<'a> {
    /// Call it before reserving memory, as it may wait for other requests that read the history.
    pub(super) async fn of(call: &'a Call) -> Result<Ranges<'a>, Failure> {
        let (lengths, rates) = (Range::of(call, "lengths")?, Range::of(call, "msg_rates")?);
        let history = &call.app.history;
        let _reading = if lengths.or(rates).is_some() { history.readers.acquire().await.ok() } else { None };
        let now_s = call.core().services.clock.wall_us() / 1_000_000;
        Ok(Ranges { history, now_s, lengths, rates, _reading })
    }

    /// The sum over `subjects` at each step, as `shape` shows it, the newest first and with times in milliseconds.
    /// With `present`, the newest step is the one under way, and has those counts.
    fn samples<T>(
        &self,
        range: Option<Range>,
        subjects: &[Subject],
        present: Option<Counts>,
        shape: fn(&RatedCounts) -> T,
    ) -> Vec<(u64, T)> {
        let Some(Range { age_s, step_s }) = range else { return Vec::new() };
        let last = self.now_s / step_s + u64::from(present.is_some());
        let steps = last.saturating_sub(age_s / step_s)..=last;
        let mut samples: Vec<_> = steps.map(|step| (step * step_s, Counts::default())).collect();
        subjects.iter().for_each(|subject| self.history.add_to(*subject, &mut samples));
        if let Some(((_, newest), present)) = samples.last_mut().zip(present) {
            *newest = present;
        }
        samples.into_iter().rev().map(|(at_s, counts)| (at_s * 1000, shape(&counts.into()))).collect()
    }

    /// What a queue holds and has done.
    pub(super) fn of_queue(&self, id: u64, now: &RatedCounts) -> (Depths, MessageStats) {
        let (subject, present) = ([Subject::Queue(id)], Some(now.without_rates()));
        let lengths = self.samples(self.lengths, &subject, present, RatedCounts::depths);
        let rates = self.samples(self.rates, &subject, None, RatedCounts::queue_stats);
        (now.depths().with_samples(&lengths), now.queue_stats().with_samples(&rates))
    }

    /// The same for the broker, or for some virtual hosts together.
    pub(super) fn of_totals(&self, subjects: &[Subject], now: &RatedCounts) -> (Depths, MessageStats) {
        let lengths = self.samples(self.lengths, subjects, None, RatedCounts::depths);
        let rates = self.samples(self.rates, subjects, None, RatedCounts::total_stats);
        let routing = self.samples(self.rates, subjects, None, RatedCounts::routing_stats);
        let routing = Some(now.routing_stats().with_samples(&routing));
        let stats = MessageStats { routing, ..now.total_stats().with_samples(&rates) };
        (now.depths().with_samples(&lengths), stats)
    }

    /// What an exchange has done.
    pub(super) fn of_exchange(&self, id: u64, now: &RatedCounts) -> ExchangeStats {
        let rates = self.samples(self.rates, &[Subject::Exchange(id)], None, RatedCounts::exchange_stats);
        now.exchange_stats().with_samples(&rates)
    }
}
