//! The log on disk: appending, reading back, recovery and compaction. `docs/storage.md` has the format.
//!
//! [`Store`] is a handle on one thread, the `worker`, which drives a `Log`. The log has no threads
//! and no clock, and reaches files only through a [`Disk`], so a simulation can run it step by step.

mod apply;
mod bodies;
mod compact;
mod disk;
#[cfg(any(test, feature = "internals"))]
mod fake;
mod fetch;
mod files;
mod folder;
mod frame;
mod handle;
mod housekeeping;
mod inbox;
mod index;
mod inspect;
mod interface;
mod load;
mod log;
mod manifest;
mod reads;
mod record;
mod recovered;
mod scan;
mod space;
mod state;
#[cfg(feature = "internals")]
mod stepper;
#[cfg(test)]
mod tests;
mod worker;
mod writer;

pub use handle::Store;
pub use index::LANE_SHIFT;
pub use inspect::{Report, check, salvage};
pub use interface::{Batch, Health, Op, Options, Page, Read, Stored, Usage, Visitor};
pub use recovered::{Opened, Recovered};
#[cfg(feature = "internals")]
pub use stepper::Stepper;
#[cfg(any(test, feature = "internals"))]
pub use {
    disk::{Disk, DiskFile, Volume},
    fake::{FakeDisk, SyncSite},
};
