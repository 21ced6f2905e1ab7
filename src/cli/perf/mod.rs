//! `leveret perf`: loads any AMQP broker, checks every message, and reports rates and latencies.
//!
//! One thread publishes and consumes on all connections, so the two sides share a clock and the
//! broker can have the other cores.

mod audit;
mod backlog;
mod bystander;
mod floor;
mod idle;
mod load;
mod loopback;
mod process;
mod report;
mod topology;
mod workload;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};

use super::client::{LOCAL_URL, MAX_BODY_BYTES, Url};
use super::terminal::Interrupt;
use crate::error::{Error, ErrorKind};
use crate::server::tls::Tls;
use load::{Load, Monitor, RunLength};
use process::Process;
use report::{Figures, Printer};
use topology::Topology;
use workload::{Spec, Workload};

const MAX_SECONDS: f64 = 86_400.0;
/// How long a broker is left alone before its memory is read.
const SETTLING_TIME: Duration = Duration::from_secs(1);

/// Measure any AMQP broker: rates, latency percentiles and memory, with every message checked
///
/// A run fails if a message is lost, repeated, altered, misrouted or out of order, if a prefetch is
/// exceeded, or if a confirm is missing. Queues and exchanges are named leveret-perf-*, and are deleted
/// afterwards. The load is as heavy as the broker allows: do not aim it at one that is in service.
#[derive(Args)]
pub(super) struct Options {
    /// The kinds of load to run, in order
    #[arg(value_name = "WORKLOAD", default_values = ["stream", "work", "pingpong"])]
    workloads: Vec<Workload>,
    /// Run every workload
    #[arg(long, conflicts_with = "workloads")]
    all: bool,
    /// The broker: amqp://user@host:port/vhost?password_file=FILE
    #[arg(long, env = "LEVERET_URL", hide_env_values = true, default_value = LOCAL_URL)]
    url: String,
    /// How long to measure each workload
    #[arg(long, default_value = "5", value_parser = measuring_time)]
    seconds: Duration,
    /// How long to run each workload before measuring
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = time)]
    warmup: Duration,
    /// Publish this many messages, with no warm-up, rather than for a time [default for backlog: 50000; for replay and bystander: 500000]
    #[arg(long, value_name = "N", conflicts_with_all = ["seconds", "warmup"])]
    #[arg(value_parser = value_parser!(u64).range(1..=1 << 40))]
    count: Option<u64>,
    /// Bytes in each body, in place of the workload's own
    #[arg(long, value_name = "BYTES")]
    #[arg(value_parser = value_parser!(u32).range(audit::STAMP_BYTES as i64..=MAX_BODY_BYTES as i64))]
    size: Option<u32>,
    /// The most messages under way at once [default: 5000; 1000 with confirms; no more than 16 MiB]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    window: Option<u32>,
    /// Messages a second in the latency workload
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = value_parser!(u32).range(1..))]
    rate: u32,
    /// Connections in the idle workload
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = value_parser!(u32).range(1..=60_000))]
    connections: u32,
    /// Declare the queues durable and of this type
    #[arg(long, value_name = "TYPE", value_parser = ["classic", "quorum"])]
    queue_type: Option<String>,
    /// The broker's process on this machine, to report its memory and processor time (Linux)
    #[arg(long)]
    pid: Option<u32>,
    /// Also run each workload through the floor, a relay that only moves the same bytes, and compare
    #[arg(long)]
    floor: bool,
    /// Run the floor alone, with no broker
    #[arg(long, conflicts_with_all = ["floor", "pid", "queue_type"])]
    floor_only: bool,
    /// Pin the floor's thread to this processor, as the broker was pinned (Linux)
    #[arg(long, value_name = "CPU")]
    floor_cpu: Option<u16>,
    /// Where the durable floor keeps its temporary file: a folder on the broker's disk
    #[arg(long, value_name = "DIR", default_value = ".")]
    floor_dir: PathBuf,
    /// Have the floor speak TLS, with the certificate and private key in this PEM file
    #[arg(long, value_name = "FILE")]
    floor_tls: Option<PathBuf>,
    /// Drop the files in the broker's data folder from the page cache before a drain or a replay (Linux)
    #[arg(long, value_name = "DIR")]
    cold: Option<PathBuf>,
    /// Print a line of JSON for each run
    #[arg(long)]
    json: bool,
}

fn time(text: &str) -> Result<Duration, &'static str> {
    let seconds: Option<f64> = text.parse().ok().filter(|seconds| (0.0..=MAX_SECONDS).contains(seconds));
    seconds
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or("give seconds, from 0 to 86400")
}

fn measuring_time(text: &str) -> Result<Duration, &'static str> {
    time(text).ok().filter(|time| time.as_millis() >= 10).ok_or("give seconds, from 0.01 to 86400")
}

pub(super) fn run(options: &Options) -> Result<(), Error> {
    let url = Url::parse(&options.url, "--url")?;
    let broker = options.pid.map(Process::find).transpose()?;
    let asked: &[Workload] = if options.all { Workload::value_variants() } else { &options.workloads };
    if options.floor_only
        && !options.all
        && let Some(workload) = asked.iter().find(|workload| !workload.has_floor())
    {
        return Err(Error::invalid(format!("{workload} has no floor; run it against a broker")));
    }
    if options.floor_tls.is_some() && !(options.floor || options.floor_only) {
        return Err(Error::invalid("--floor-tls needs --floor or --floor-only"));
    }
    let floor_tls = options.floor_tls.as_ref().map(|file| Tls::builder(file, file).load()).transpose()?;
    let subject = (!options.floor_only).then(|| topology::product(&url)).transpose()?;
    let interrupt = Interrupt::catch()?;
    let printer =
        Printer::new(options.json, floor_tls.is_some(), subject.as_deref().map(|name| (name, &url)))?;
    for &workload in asked {
        let spec = workload.spec(options);
        let monitor =
            |label: String, process: Option<Process>| Monitor { label, process, interrupt: &interrupt };
        let failed = |cause: Error| Error::new(cause.kind(), format!("{workload}: {cause}"));
        let mut measured = None;
        if subject.is_some() {
            let figures = on_broker(&url, &spec, options, &monitor(workload.to_string(), broker.clone()))
                .map_err(failed)?;
            printer.broker(workload, &figures)?;
            measured = Some(figures);
        }
        if (options.floor || options.floor_only) && workload.has_floor() {
            let figures =
                on_floor(&spec, options, floor_tls.as_ref(), monitor(format!("{workload} (floor)"), None))
                    .map_err(failed)?;
            printer.floor(workload, &figures, measured.as_ref())?;
        }
    }
    Ok(())
}

fn on_broker(url: &Url, spec: &Spec, options: &Options, monitor: &Monitor<'_>) -> Result<Figures, Error> {
    let topology = Topology::new(url, spec, options.queue_type.as_deref());
    if spec.workload == Workload::Idle {
        return idle::run(&topology, options.connections as usize, monitor);
    }
    let outcome = topology.declare(monitor).and_then(|()| {
        let mut load = Load::new(spec, topology.publisher()?);
        let figures = match spec.workload {
            Workload::Backlog | Workload::Replay | Workload::Bystander => {
                backlog::run(&mut load, &topology, options, monitor)?
            }
            Workload::Append => load.run(run_length(options), monitor)?,
            _ => {
                load.add_consumers(topology.consumers()?);
                load.run(run_length(options), monitor)?
            }
        };
        load.close()?;
        topology.check_empty().map(|()| figures)
    });
    // A broker that has stopped answering would only make the user wait again.
    let is_silent = outcome.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::TimedOut);
    let cleared = if is_silent { Ok(()) } else { topology.delete() };
    outcome.and_then(|figures| cleared.map(|()| figures))
}

fn on_floor(
    spec: &Spec,
    options: &Options,
    tls: Option<&Tls>,
    monitor: Monitor<'_>,
) -> Result<Figures, Error> {
    let (mut load, relay) = floor::start(spec, &options.floor_dir, options.floor_cpu, tls)?;
    let outcome = load.run(run_length(options), &Monitor { process: relay.process(), ..monitor });
    drop(load);
    // If the relay failed, that is why the load did.
    relay.join().and(outcome)
}

fn run_length(options: &Options) -> RunLength {
    options
        .count
        .map_or(RunLength::Time { warmup: options.warmup, measured: options.seconds }, RunLength::Count)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        options: Options,
    }

    fn through_the_floor(workload: Workload, tls: Option<&Tls>, flags: &str) -> Figures {
        let folder = tempfile::tempdir().unwrap();
        let mut options = Line::parse_from(format!("perf {flags}").split(' ')).options;
        options.floor_dir = folder.path().into();
        let monitor = Monitor { label: String::new(), process: None, interrupt: &Interrupt::default() };
        on_floor(&workload.spec(&options), &options, tls, monitor)
            .unwrap_or_else(|cause| panic!("{workload}: {cause}"))
    }

    fn check_every_floor(tls: Option<&Tls>) {
        for &workload in Workload::value_variants().iter().filter(|workload| workload.has_floor()) {
            let count = if workload == Workload::Large { 20 } else { 1500 };
            let figures = through_the_floor(workload, tls, &format!("--count {count} --rate 1000000"));
            assert_eq!(figures.messages, if workload == Workload::Fanout { count * 10 } else { count });
            assert!(figures.latency_us.is_some(), "{workload}");
        }
    }

    #[test]
    fn every_floor_passes_the_checks_that_a_broker_must() {
        check_every_floor(None);
    }

    #[test]
    fn every_floor_passes_them_over_tls() {
        let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, made.cert.pem() + &made.signing_key.serialize_pem()).unwrap();
        let tls = Tls::builder(file.path(), file.path()).load().unwrap();
        check_every_floor(Some(&tls));

        let (mut client, server) = loopback::connect(Some(&tls)).unwrap();
        client.write_all(b"in the clear").unwrap();
        let mut wire = [0; 100];
        let length = rustix::io::read(&server, &mut wire).unwrap();
        assert!(length > 12 && !wire.windows(12).any(|bytes| bytes == b"in the clear"));
    }

    #[test]
    fn a_body_of_several_frames_is_dealt_to_any_channel() {
        assert_eq!(
            through_the_floor(Workload::Crowd, None, "--count 30 --size 300000 --window 3").messages,
            30
        );
    }

    #[test]
    fn times_out_of_range_are_refused() {
        assert!(["-1", "NaN", "inf", "1e9", "", "0"].iter().all(|text| measuring_time(text).is_err()));
        assert_eq!((time("0"), time("0.5")), (Ok(Duration::ZERO), Ok(Duration::from_millis(500))));
    }
}
