//! Load checks for Linux. Each starts a broker of its own on loopback, and exits with 1 if it fails.
//!
//! ```text
//! cargo run --release --example load -- soak --seconds 1200
//! cargo run --release --example load -- bystander
//! ```

mod broker;
mod bystander;
mod client;
mod ledger;
mod soak;
mod workers;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Load checks for Leveret
#[derive(Parser)]
struct Options {
    /// The first of two loopback ports for AMQP. HTTP is 10,000 higher
    #[arg(long, global = true, default_value_t = 5860, value_parser = clap::value_parser!(u16).range(1..55_000))]
    port: u16,
    #[command(subcommand)]
    check: Check,
}

#[derive(Subcommand)]
enum Check {
    /// Run a mixed load and cut its clients off; check that nothing is lost and nothing grows
    Soak(soak::Options),
    /// Time a round trip beside a crowd of connections, queues or consumers
    Bystander {
        /// The crowd, as a share of 10,000 connections, 100,000 queues and 10,000 consumers
        #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=200))]
        percent: u32,
    },
}

fn main() -> ExitCode {
    // The broker is this program again, so that one build gives both.
    if std::env::args_os().nth(1).is_some_and(|word| word == "serve") {
        return leveret::run_command();
    }
    match run(&Options::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<bool> {
    let maximum: Option<u64> = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    match &options.check {
        Check::Soak(soak) => soak::run(options.port, soak),
        Check::Bystander { percent } => bystander::run(options.port, *percent),
    }
}

/// Prints one line of the report, and passes `is_good` on.
fn verdict(is_good: bool, text: std::fmt::Arguments<'_>) -> bool {
    println!("{} {text}", if is_good { "ok  " } else { "FAIL" });
    is_good
}
