//! `leveret backup`: copies the data of a broker that is running.

use std::io::Read;
use std::path::PathBuf;

use clap::Args;

use super::target::OverHttp;
use super::terminal;
use crate::error::{Error, ErrorKind};
use crate::store::{self, Import};

/// Copy a running broker or cluster into a data folder, with all that it has confirmed so far
#[derive(Args)]
pub(super) struct Options {
    #[command(flatten)]
    broker: OverHttp,
    /// A folder that is missing or empty
    dir: PathBuf,
}

pub(super) fn run(Options { broker, dir }: &Options) -> Result<(), Error> {
    let spinner = terminal::spinner(format!("copying into {}", dir.display()));
    let mut stream = broker.api()?.download("/api/backup")?;
    let (mut import, mut piece) = (Import::new(store::real_disk(dir)?)?, Vec::new());
    let copy = || loop {
        piece.clear();
        match stream.by_ref().take(1 << 20).read_to_end(&mut piece) {
            Ok(0) => return import.finish(),
            Ok(_) => import.write(&piece)?,
            Err(cause) => return Err(Error::io("the broker has stopped sending", &cause)),
        }
    };
    let unusable =
        |cause: &dyn std::fmt::Display| format!("{cause}; {} is no backup, so delete it", dir.display());
    copy().map_err(|cause| Error::new(cause.kind(), unusable(&cause)))?;
    let report = store::check(dir)?;
    drop(spinner);
    match report.faults.first() {
        Some(fault) => Err(Error::new(ErrorKind::Damaged, unusable(fault))),
        None => terminal::print(format_args!(
            "{} has {}",
            dir.display(),
            super::columns::counted(report.messages, "message")
        )),
    }
}
