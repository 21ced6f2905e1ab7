//! The figures of a run, as a row of a table or a line of JSON.

use indicatif::HumanCount;
use serde_json::{Map, Value};

use super::workload::Workload;
use crate::cli::client::Url;
use crate::cli::terminal;
use crate::error::Error;

pub(super) const PERCENTILES: [(&str, f64); 4] = [("p50", 0.5), ("p99", 0.99), ("p999", 0.999), ("max", 1.0)];
const MIB: f64 = (1 << 20) as f64;
/// With its thread this busy, the load generator may be what limits the rate.
const SATURATED_SHARE: f64 = 0.95;

#[derive(Default)]
pub(super) struct Figures {
    /// Deliveries, in the time that was measured.
    pub(super) messages: u64,
    pub(super) seconds: f64,
    pub(super) body_bytes: usize,
    /// From publish to delivery. At full speed it is mostly time spent queued behind the window.
    pub(super) latency_us: Option<[f64; PERCENTILES.len()]>,
    pub(super) least_share: Option<f64>,
    /// The rate at which a backlog or a stream was filled. The other figures describe the draining.
    pub(super) fill_per_s: Option<f64>,
    pub(super) fill_cpu_ns_per_message: Option<f64>,
    /// The times to a bystander's confirm before the replay. `latency_us` then has those during it.
    pub(super) usual_latency_us: Option<[f64; PERCENTILES.len()]>,
    /// How many connections `idle` opened. Its `seconds` is the time that took.
    pub(super) connections: Option<usize>,
    /// CPU time over elapsed time, so 1 is one whole core.
    pub(super) broker_cpu_share: Option<f64>,
    pub(super) own_cpu_share: Option<f64>,
    /// The broker's memory under the load, and before it.
    pub(super) resident_bytes: Option<u64>,
    pub(super) empty_bytes: Option<u64>,
}

impl Figures {
    pub(super) fn per_s(&self) -> f64 {
        self.messages as f64 / self.seconds
    }

    /// The processor time that the broker, or the floor, took for each delivery. `None` if it is too little for
    /// the system's clock to show.
    pub(super) fn cpu_ns_per_message(&self) -> Option<f64> {
        let share = self.broker_cpu_share.filter(|share| *share > 0.0)?;
        (self.messages > 0 && self.connections.is_none()).then(|| share * 1e9 / self.per_s())
    }

    /// The memory that each idle connection or waiting message added.
    fn bytes_each(&self) -> Option<f64> {
        let count = self.connections.map_or(self.messages, |connections| connections as u64);
        Some(self.resident_bytes?.saturating_sub(self.empty_bytes?) as f64 / count as f64)
    }

    /// The figures that were measured, under their names in JSON.
    fn named(&self) -> impl Iterator<Item = (String, f64)> {
        let (is_idle, connections) = (self.connections.is_some(), self.connections.map(|count| count as f64));
        let of_messages = |figure: f64| (!is_idle).then_some(figure);
        let figures = [
            ("messages", of_messages(self.messages as f64)),
            ("connections", connections),
            ("seconds", Some(self.seconds)),
            ("body_bytes", of_messages(self.body_bytes as f64)),
            ("messages_per_s", of_messages(self.per_s())),
            ("fill_messages_per_s", self.fill_per_s),
            ("connections_per_s", connections.map(|count| count / self.seconds)),
            ("messages_per_broker_cpu_s", self.cpu_ns_per_message().map(|nanos| 1e9 / nanos)),
            ("cpu_ns_per_message", self.cpu_ns_per_message()),
            ("fill_cpu_ns_per_message", self.fill_cpu_ns_per_message),
            ("least_share", self.least_share),
            ("broker_cpu_share", self.broker_cpu_share),
            ("own_cpu_share", self.own_cpu_share),
            ("resident_bytes", self.resident_bytes.map(|bytes| bytes as f64)),
            ("empty_resident_bytes", self.empty_bytes.map(|bytes| bytes as f64)),
            (if is_idle { "bytes_per_connection" } else { "bytes_per_message" }, self.bytes_each()),
        ];
        let latencies = self.latency_us.into_iter().flatten().zip(PERCENTILES);
        let figures = figures.into_iter().filter_map(|(name, figure)| Some((name.to_owned(), figure?)));
        let usual = self.usual_latency_us.into_iter().flatten().zip(PERCENTILES);
        figures
            .chain(latencies.map(|(micros, (name, _))| (format!("{name}_us"), micros)))
            .chain(usual.map(|(micros, (name, _))| (format!("usual_{name}_us"), micros)))
    }

    /// What the table has no column for.
    fn notes(&self, workload: Workload) -> Vec<String> {
        let count = |figure: f64| HumanCount(figure as u64);
        let is_saturated = self.own_cpu_share.is_some_and(|share| share > SATURATED_SHARE);
        let notes = [
            self.connections.map(|open| {
                format!(
                    "{} connections, opened at {}/s",
                    count(open as f64),
                    count(open as f64 / self.seconds)
                )
            }),
            self.fill_per_s.map(|rate| format!("filled at {}/s", count(rate))),
            self.fill_cpu_ns_per_message
                .map(|nanos| format!("{} of CPU each to fill", duration(nanos / 1e3))),
            self.usual_latency_us
                .map(|[p50, p99, ..]| format!("usually p50 {} and p99 {}", duration(p50), duration(p99))),
            self.least_share.map(|share| format!("least share {share:.2}")),
            self.broker_cpu_share.map(|share| format!("CPU {:.0}%", share * 100.0)),
            self.resident_bytes.map(|bytes| format!("{:.0} MiB", bytes as f64 / MIB)),
            self.bytes_each().map(|bytes| format!("{} B each", count(bytes))),
            (is_saturated && !is_timed(workload)).then(|| "limited by this tool".into()),
        ];
        notes.into_iter().flatten().collect()
    }
}

/// Whether the workload is about latency rather than rate.
fn is_timed(workload: Workload) -> bool {
    matches!(workload, Workload::Pingpong | Workload::Latency)
}

pub(super) struct Printer {
    json: bool,
    product: String,
    floor_name: &'static str,
}

impl Printer {
    /// Prints the table's heading. `broker` is its name and version, and its address.
    pub(super) fn new(
        json: bool,
        is_floor_tls: bool,
        broker: Option<(&str, &Url)>,
    ) -> Result<Printer, Error> {
        if !json {
            if let Some((product, url)) = broker {
                terminal::print(format_args!("{product} at {url}\n"))?;
            }
            terminal::print(row(
                "workload",
                ["messages/s", "MiB/s", "CPU/msg", "p50", "p99", "p99.9", "max"].map(Into::into),
                "",
            ))?;
        }
        let floor_name = if is_floor_tls { "TLS floor" } else { "floor" };
        Ok(Printer { json, floor_name, product: broker.map_or("", |(product, _)| product).into() })
    }

    pub(super) fn broker(&self, workload: Workload, figures: &Figures) -> Result<(), Error> {
        terminal::print(match self.json {
            true => json_line(workload, &self.product, figures.named()),
            false => row(&workload.to_string(), cells(figures), &figures.notes(workload).join(", ")),
        })
    }

    pub(super) fn floor(
        &self,
        workload: Workload,
        floor: &Figures,
        broker: Option<&Figures>,
    ) -> Result<(), Error> {
        let rate = broker.map(|broker| broker.per_s() / floor.per_s());
        let median = broker.and_then(|broker| Some(broker.latency_us?[0] / floor.latency_us?[0]));
        let (name, ratio, words) = match is_timed(workload) {
            true => ("broker_p50_over_floor", median, "the broker's p50 is"),
            false => ("broker_rate_over_floor", rate, "the broker's rate is"),
        };
        if self.json {
            let compared = floor.named().chain(ratio.map(|ratio| (name.to_owned(), ratio)));
            return terminal::print(json_line(workload, self.floor_name, compared));
        }
        let mut notes = floor.notes(workload);
        notes.extend(ratio.map(|ratio| format!("{words} {} times this", significant(ratio))));
        let label: String =
            if broker.is_some() { format!("  {}", self.floor_name) } else { workload.to_string() };
        terminal::print(row(&label, cells(floor), &notes.join(", ")))
    }
}

fn json_line(workload: Workload, subject: &str, figures: impl Iterator<Item = (String, f64)>) -> String {
    let mut line = Map::new();
    line.insert("workload".into(), workload.to_string().into());
    line.insert("subject".into(), subject.into());
    line.extend(figures.map(|(name, figure)| match figure {
        _ if figure.is_finite() && (figure >= 1e3 || figure.fract() == 0.0) => {
            (name, (figure.round() as u64).into())
        }
        _ => (name, ((figure * 1e5).round() / 1e5).into()),
    }));
    Value::Object(line).to_string()
}

fn cells(figures: &Figures) -> [String; 7] {
    let [p50, p99, p999, max] = figures.latency_us.map_or(["-"; 4].map(Into::into), |all| all.map(duration));
    let [rate, bandwidth]: [String; 2] = match figures.connections {
        Some(_) => ["-"; 2].map(Into::into),
        None => [
            HumanCount(figures.per_s().round() as u64).to_string(),
            significant(figures.per_s() * figures.body_bytes as f64 / MIB),
        ],
    };
    let cpu: String = figures.cpu_ns_per_message().map_or("-".into(), |nanos| duration(nanos / 1e3));
    [rate, bandwidth, cpu, p50, p99, p999, max]
}

fn row(label: &str, [rate, bandwidth, cpu, p50, p99, p999, max]: [String; 7], notes: &str) -> String {
    format!("{label:<11}{rate:>12}{bandwidth:>8}{cpu:>9}{p50:>9}{p99:>9}{p999:>9}{max:>9}  {notes}")
        .trim_end()
        .into()
}

fn duration(micros: f64) -> String {
    match micros {
        ..0.9995 => format!("{} ns", significant(micros * 1e3)),
        0.9995..999.5 => format!("{} µs", significant(micros)),
        999.5..999_500.0 => format!("{} ms", significant(micros / 1e3)),
        _ => format!("{} s", significant(micros / 1e6)),
    }
}

/// To three significant digits, but with no more than four after the point, and all of those before it.
fn significant(figure: f64) -> String {
    let decimals = (2.0 - figure.log10().floor()).clamp(0.0, 4.0) as usize;
    format!("{figure:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_takes_the_unit_that_suits_it() {
        assert_eq!(
            [0.08123, 8.123, 812.3, 81_230.0, 8_123_000.0].map(duration),
            ["81.2 ns", "8.12 µs", "812 µs", "81.2 ms", "8.12 s"]
        );
    }

    #[test]
    fn processor_time_is_given_for_each_message() {
        let half_busy =
            Figures { messages: 4_000_000, seconds: 2.0, broker_cpu_share: Some(0.5), ..Figures::default() };
        assert_eq!(cells(&half_busy)[2], "250 ns");
        assert!(
            json_line(Workload::Stream, "floor", half_busy.named()).contains(r#""cpu_ns_per_message":250,"#)
        );
        assert_eq!(cells(&Figures { messages: 0, ..half_busy })[2], "-");
        assert_eq!(cells(&Figures { broker_cpu_share: Some(0.0), ..half_busy })[2], "-");
    }

    #[test]
    fn json_holds_only_what_was_measured() {
        let figures = Figures { messages: 3, seconds: 2.0, body_bytes: 16, ..Figures::default() };
        assert_eq!(
            json_line(Workload::Stream, "floor", figures.named()),
            r#"{"workload":"stream","subject":"floor","messages":3,"seconds":2,"body_bytes":16,"messages_per_s":1.5}"#
        );
    }
}
