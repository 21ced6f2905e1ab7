//! The slow parts of housekeeping, which run away from the thread that confirms.
//!
//! A job works from a [`Snapshot`]. It reads only what is synced, and writes only files that no manifest lists
//! yet, so it shares nothing with the writer. Its [`Outcome`] counts once the writer's thread has taken it in.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::checkpoint::{Checkpoint, CheckpointJob};
use super::fetch::Source;
use super::files::Lease;
use super::folder::{Failure, Folder};
use super::manifest::{FileId, FileKind, ListedFile};
use super::measure::{Measurement, measure};
use super::scan;
use super::state::State;
use crate::error::{Error, ErrorKind};

/// The state at one moment, with the files that hold its messages.
pub(super) struct Snapshot {
    pub(super) state: State,
    pub(super) files: Lease,
    /// The active segment, with the length that was synced.
    pub(super) active: ListedFile,
}

impl Snapshot {
    pub(super) fn source(&self) -> Source<'_> {
        Source { files: &self.files, active: self.active, buffer: &[] }
    }
}

/// Tells a job to give up, as the store closes. It orders nothing.
#[derive(Default)]
pub(super) struct Cancel(AtomicBool);

impl Cancel {
    pub(super) fn set(&self) {
        self.0.store(true, Relaxed);
    }

    pub(super) fn check(&self) -> Result<(), Failure> {
        match self.0.load(Relaxed) {
            true => Err(Failure::Transient(Error::new(ErrorKind::Closed, "the store is closing"))),
            false => Ok(()),
        }
    }
}

/// One piece of slow work.
pub(super) enum Job {
    Checkpoint(Box<CheckpointJob>),
    /// Find out exactly what is live in a segment.
    Measure(Box<Snapshot>, FileId),
    /// Check every checksum of a file.
    Verify(Lease, ListedFile, FileKind),
    /// Delete files. The file system may take long to free a large one.
    Delete(Folder, Vec<String>),
}

/// What came of a [`Job`].
pub(super) enum Outcome {
    Checkpoint(Result<Box<Checkpoint>, Failure>),
    Measured(Result<Box<Measurement>, Failure>),
    Verified(Result<(), Failure>),
    Deleted,
}

impl Job {
    pub(super) fn run(self, cancel: &Cancel) -> Outcome {
        match self {
            Job::Checkpoint(job) => Outcome::Checkpoint(job.run(cancel).map(Box::new)),
            Job::Measure(snapshot, segment) => {
                Outcome::Measured(measure(*snapshot, segment, cancel).map(Box::new))
            }
            Job::Verify(files, file, kind) => {
                Outcome::Verified(scan::records(&files, file, kind, |_| cancel.check().map(|()| true)))
            }
            Job::Delete(folder, names) => {
                names.iter().for_each(|name| folder.discard(name));
                Outcome::Deleted
            }
        }
    }
}
