//! A mixed load whose clients are cut off throughout, and the verdict on what it leaves.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::Duration;

use clap::{Args, value_parser};

use crate::broker::{Broker, Sample};
use crate::client::{Client, Cut};
use crate::ledger::{ACK_SENT, DELIVERED, Ledger, PROMISED, REFUSED};
use crate::workers::{self, BATCH, Load};
use crate::{Result, verdict};

type Life = fn(&Load, &mut Client, &dyn Fn() -> bool) -> Result<()>;

/// Each client, and the most bytes that it writes in one life.
const CLIENTS: [(Life, usize); 8] = [
    (Load::confirm, 2_000_000),
    (Load::confirm, 200_000),
    (Load::transact, 1_000_000),
    (Load::consume, 100_000),
    (Load::consume, 20_000),
    (Load::consume, 5_000),
    (Load::churn, 20_000),
    (Load::churn, 1_500),
];
const PUBLISHERS: u32 = 3;

#[derive(Args)]
pub struct Options {
    /// How long to run. A short run may end before the log has reached its steady size
    #[arg(long, default_value_t = 1200, value_parser = value_parser!(u32).range(3..=86_400))]
    seconds: u32,
    /// The most messages a second
    #[arg(long, default_value_t = 3000, value_parser = value_parser!(u32).range(100..=100_000))]
    rate: u32,
}

pub fn run(port: u16, options: &Options) -> Result<bool> {
    let mut broker: Broker = Broker::start(port)?;
    let pause: Duration = Duration::from_secs(BATCH as u64) * PUBLISHERS / options.rate;
    let load: Load = Load { ledger: Ledger::default(), pause };
    let mut steward: Client = Client::connect(port, usize::MAX)?;
    workers::declare(&mut steward)?;
    load.forget_one(&mut steward)?;

    let is_on: AtomicBool = AtomicBool::new(true);
    let (samples, cuts): (Vec<Sample>, u64) = thread::scope(|scope| -> Result<_> {
        let (load, is_on) = (&load, &is_on);
        let clients = CLIENTS.map(|(life, most_bytes)| {
            scope.spawn(move || {
                live(port, load, life, most_bytes, is_on).inspect_err(|_| is_on.store(false, Relaxed))
            })
        });
        let samples: Result<Vec<Sample>> = watch(&mut broker, load, options.seconds, is_on);
        is_on.store(false, Relaxed);
        let cuts = clients.into_iter().map(|client| client.join().map_err(|_| "a client panicked")?);
        Ok((samples?, cuts.sum::<Result<u64>>()?))
    })?;

    sleep(Duration::from_secs(1));
    let consumers: u32 = load.drain(&mut steward)?;
    let (promised, lost) = (load.ledger.count(PROMISED, 0), load.ledger.count(PROMISED, ACK_SENT));
    let (refused, leaked) = (load.ledger.count(REFUSED, 0), load.ledger.count(REFUSED | DELIVERED, 0));
    let errors: Vec<String> = broker.errors()?;
    errors.iter().take(10).for_each(|line| println!("{line}"));
    let cores: f64 = broker.sample()?.cpu.as_secs_f64() / f64::from(options.seconds);
    println!("{cuts} clients were cut off, and the broker took {cores:.2} of a core");
    Ok(verdict(lost == 0, format_args!("{lost} lost of {promised} confirmed or committed"))
        & verdict(leaked == 0, format_args!("{leaked} delivered of {refused} nacked or rolled back"))
        & verdict(consumers == 0, format_args!("{consumers} consumers outlived their clients"))
        & verdict(errors.is_empty(), format_args!("{} errors in the broker's log", errors.len()))
        & is_flat("memory, KiB", &samples, 1024, |sample| sample.memory_kib)
        & is_flat("descriptors", &samples, 4, |sample| sample.descriptors)
        & is_flat("disk, KiB", &samples, 1024, |sample| sample.disk_kib))
}

/// Runs one life after another, and returns how many were cut.
fn live(port: u16, load: &Load, life: Life, most_bytes: usize, is_on: &AtomicBool) -> Result<u64> {
    let mut cuts: u64 = 0;
    while is_on.load(Relaxed) {
        let client: Result<Client> = Client::connect(port, fastrand::usize(1..most_bytes));
        match client.and_then(|mut client| life(load, &mut client, &|| is_on.load(Relaxed))) {
            Err(error) if error.is::<Cut>() => cuts += 1,
            other => other?,
        }
        sleep(Duration::from_millis(fastrand::u64(..100)));
    }
    Ok(cuts)
}

/// Takes a sample each second, and prints one each minute.
fn watch(broker: &mut Broker, load: &Load, seconds: u32, is_on: &AtomicBool) -> Result<Vec<Sample>> {
    println!("second  confirmed  memory KiB  descriptors  disk KiB");
    let mut samples: Vec<Sample> = Vec::new();
    for second in (1..=seconds).take_while(|_| is_on.load(Relaxed)) {
        sleep(Duration::from_secs(1));
        let sample @ Sample { memory_kib, descriptors, disk_kib, .. } = broker.sample()?;
        if second % 60 == 0 {
            let confirmed: usize = load.ledger.count(PROMISED, 0);
            println!("{second:6} {confirmed:10} {memory_kib:11} {descriptors:12} {disk_kib:9}");
        }
        samples.push(sample);
    }
    Ok(samples)
}

/// The first third is warm-up. The peak of the last may exceed that of the second by a tenth and `slack`.
fn is_flat(what: &str, samples: &[Sample], slack: u64, read: fn(&Sample) -> u64) -> bool {
    let peak = |third: usize| {
        samples[samples.len() * third / 3..samples.len() * (third + 1) / 3]
            .iter()
            .map(read)
            .max()
            .unwrap_or(0)
    };
    let [first, second, last]: [u64; 3] = [0, 1, 2].map(peak);
    verdict(
        last <= second + second / 10 + slack,
        format_args!("{what}: peaks of {first}, {second} and {last}"),
    )
}
