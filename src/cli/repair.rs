//! `leveret store`: looks into the data folder of a broker that is not running.

use std::path::PathBuf;

use clap::Subcommand;
use serde::Serialize;

use super::terminal;
use crate::error::{Error, ErrorKind};
use crate::store::{self, Report};

/// Check or salvage the data folder of a broker that is not running
#[derive(Subcommand)]
pub(super) enum Command {
    /// Read every file and report any damage. Changes nothing, and exits with 1 if there is damage
    Check {
        /// The data folder
        dir: PathBuf,
        /// Print the report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Copy all that is readable into a new data folder. The old one stays as it is
    Salvage {
        /// The damaged folder
        dir: PathBuf,
        /// A folder that is missing or empty
        #[arg(value_name = "NEWDIR")]
        new_dir: PathBuf,
        /// Print the report as JSON
        #[arg(long)]
        json: bool,
    },
}

/// What `--json` prints.
#[derive(Serialize)]
struct Findings {
    sound: bool,
    clean_stop: bool,
    messages: u64,
    messages_copied: Option<u64>,
    fault_count: u64,
    faults: Vec<String>,
}

pub(super) fn run(command: &Command) -> Result<(), Error> {
    let (Command::Check { dir, json } | Command::Salvage { dir, json, .. }) = command;
    let report: Report = {
        let _spinner = terminal::spinner(format!("reading {}", dir.display()));
        match command {
            Command::Check { .. } => store::check(dir)?,
            Command::Salvage { new_dir, .. } => store::salvage(dir, new_dir)?,
        }
    };
    match json {
        true => terminal::print_json(&Findings {
            sound: report.is_sound(),
            clean_stop: report.closed,
            messages: report.messages,
            messages_copied: report.copy.as_ref().map(|(_, messages)| *messages),
            fault_count: report.fault_count,
            faults: report.faults.iter().map(Error::to_string).collect(),
        })?,
        false => terminal::print(&report)?,
    }
    if report.is_sound() || report.copy.is_some() {
        return Ok(());
    }
    let text = format!("{0} is damaged; run `leveret store salvage {0} NEWDIR`", dir.display());
    Err(Error::new(ErrorKind::Damaged, text))
}
