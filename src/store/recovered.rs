//! What a store held when it was opened, for the engine to start from.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::fetch::{Fetcher, SegmentEnd};
use super::files::Lease;
use super::interface::Visitor;
use super::manifest::ListedFile;
use super::state::State;
use crate::error::Error;

/// What opening a store found.
#[derive(Debug)]
pub struct Opened {
    /// The store is new, or was closed in good order.
    pub clean: bool,
    /// Above every scope and group id on disk, and at least 1.
    pub next_id: u64,
    /// Above the low 56 bits of every seq on disk, the open end of a `Remove` apart.
    pub next_seq: u64,
    /// All that is durable.
    pub contents: Recovered,
}

/// The contents of a store as of its opening. Later batches do not change them, and no file that they need is
/// deleted until this is dropped.
pub struct Recovered {
    state: State,
    files: Lease,
    active: ListedFile,
    /// The last stop was unclean, and nobody has acted on that yet. Shared with the log.
    needs_recovery: Arc<AtomicBool>,
}

impl Recovered {
    pub(super) fn new(
        state: State,
        files: Lease,
        active: ListedFile,
        needs_recovery: Arc<AtomicBool>,
    ) -> Recovered {
        Recovered { state, files, active, needs_recovery }
    }

    /// Shows `visitor` everything, on the calling thread. The store runs meanwhile.
    pub fn visit(self, visitor: &mut dyn Visitor) -> Result<(), Error> {
        for scope in self.state.durable_scopes() {
            let entries = self.state.entries(scope).map(|(key, value)| (key.to_vec(), value.to_vec()));
            visitor.scope(scope, entries.collect())?;
        }
        let (mut fetcher, end) = (Fetcher::default(), SegmentEnd { active: self.active, buffer: &[] });
        for (key, extent) in self.state.index.extents() {
            fetcher.fetch((&self.files, end), (key, extent), extent.live, |stored, _| {
                visitor.message(key.0, stored);
                ControlFlow::Continue(())
            })?;
        }
        self.needs_recovery.store(false, Relaxed);
        Ok(())
    }
}

impl fmt::Debug for Recovered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recovered").finish_non_exhaustive()
    }
}
