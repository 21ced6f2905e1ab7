//! The log on disk: appending, reading back, recovery and compaction. `docs/storage.md` has the format.
//!
//! [`Store`] is a handle on the `worker`, a thread that drives a `Log` and a `Housekeeper`. Those two have no
//! threads and no clock, and reach files only through a `Disk`, so a simulation can run them step by step.
//!
//! | Part | Modules |
//! | --- | --- |
//! | Threads | `handle`, `inbox`, `worker`, `helper`, `reads` |
//! | Writing | `log`, `apply`, `writer`, `bodies`, `space` |
//! | What is live | `state`, `index`, `extent`, `entries` |
//! | Reading | `page`, `fetch`, `rows` |
//! | Streams | `streams`, `archive`, `replay` |
//! | Starting and checking | `load`, `recovered`, `inspect`, `scan` |
//! | Housekeeping | `housekeeping`, `planner`, `job`, `checkpoint`, `compact`, `measure`, `output` |
//! | Backups and clusters | `copy`, `replace`, `front`, `wire` |
//! | Files | `files`, `manifest`, `frame`, `record`, `folder`, `disk` |

mod apply;
mod archive;
mod bodies;
mod checkpoint;
mod compact;
mod copy;
mod deferral;
mod disk;
mod entries;
mod extent;
#[cfg(any(test, feature = "internals"))]
mod fake;
mod fetch;
mod files;
mod folder;
mod frame;
#[cfg(feature = "cluster")]
mod front;
mod handle;
mod helper;
mod housekeeping;
mod inbox;
mod index;
mod inspect;
mod interface;
mod job;
mod load;
mod log;
mod manifest;
mod measure;
mod output;
mod page;
mod planner;
mod reads;
#[cfg_attr(not(unix), path = "no_disk.rs")]
mod real_disk;
mod record;
mod recovered;
#[cfg(feature = "cluster")]
mod replace;
mod replay;
mod rows;
mod scan;
mod space;
mod state;
#[cfg(feature = "internals")]
mod stepper;
mod streams;
#[cfg(test)]
mod tests;
#[cfg(any(test, feature = "internals"))]
mod visitor;
#[cfg(feature = "cluster")]
mod wire;
mod worker;
mod writer;

pub use copy::{Export, Import};
pub use disk::Disk;
pub use handle::{Fence, Store};
pub use index::BAND_SHIFT;
pub use inspect::{Report, check, salvage};
pub use interface::{BACKLOG_BYTES, Batch, Health, Op, Options, Page, ROW_FLAG, Read, Role, Stored, Usage};
pub use real_disk::real_disk;
pub use recovered::{Opened, Recovered, Span};
pub(crate) use replay::StreamQuery;
pub use replay::{Condition, StreamPage};
pub use rows::Row;
#[cfg(feature = "internals")]
pub use stepper::Stepper;
pub use streams::{Bounds, Mark};
#[cfg(any(test, feature = "internals"))]
pub use {
    disk::{DiskFile, Volume},
    fake::{FakeDisk, SyncSite},
    visitor::Visitor,
};
#[cfg(feature = "cluster")]
pub use {
    front::{Query, Submission, Submissions},
    manifest::RAFT_FOLDER,
    record::MAX_OP_BYTES,
    replace::{adopt_incoming, discard_raft_log, finish_adoption, receive_incoming, set_aside},
    wire::Changes,
};
