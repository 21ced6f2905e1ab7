//! What the engine says to the store, and what it gets back.
//!
//! A *scope* is a queue or an exchange: a small key-value map and a set of messages. Scope 0 always
//! exists. The top 8 bits of a message's `seq` are its *band*.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{fmt, io};

use super::streams::Mark;
use crate::error::Error;
use crate::message::Message;
use crate::sync::{Meter, Share};

/// In a message's `meta`: the message is to have a row, whatever its scope has asked for.
pub const ROW_FLAG: u64 = 1 << 63;
/// Whoever makes work for the store should wait while its backlog is above this.
pub const BACKLOG_BYTES: usize = 16 << 20;
/// Roughly what a batch takes beside its ops.
const BATCH_BYTES: usize = 128;

/// One change. A change to a dropped or unknown scope is ignored.
#[derive(Clone, Debug)]
pub enum Op {
    /// Starts a scope.
    Create {
        /// An id that was never used before.
        scope: u64,
        /// If not, the scope serves only for paging and is never recovered.
        durable: bool,
    },
    /// Ends a scope, with its entries and messages.
    Drop {
        /// Any scope but 0.
        scope: u64,
    },
    /// Sets an entry of a scope's map.
    Put {
        /// Whose map.
        scope: u64,
        /// Opaque to the store.
        key: Vec<u8>,
        /// Opaque to the store.
        value: Vec<u8>,
    },
    /// Takes an entry out of a scope's map.
    Delete {
        /// Whose map.
        scope: u64,
        /// The entry's key.
        key: Vec<u8>,
    },
    /// Takes a range of entries out of a scope's map. The cost does not depend on how many there are.
    DeleteRange {
        /// Whose map.
        scope: u64,
        /// The lowest key.
        first: Vec<u8>,
        /// The highest key.
        last: Vec<u8>,
    },
    /// Says what the next start will want to know of each message of a scope, so that it need not read them.
    IndexHeaders {
        /// Whose messages.
        scope: u64,
        /// Every message gets a [`Row`](super::Row) with its keys for these headers, which may be none. With
        /// `None`, as for a new scope, only those with [`ROW_FLAG`] get one.
        headers: Option<Vec<String>>,
    },
    /// Adds a message.
    Enqueue {
        /// Whose message.
        scope: u64,
        /// Above every earlier one of its scope and band, or else the batch fails.
        seq: u64,
        /// Opaque to the store, but for [`ROW_FLAG`].
        meta: u64,
        /// Head and body.
        message: Message,
        /// If not, the message serves only for paging and is never recovered.
        durable: bool,
        /// Recovery drops the message unless a later `Commit` of this group is on disk.
        group: Option<NonZeroU64>,
    },
    /// Takes out the messages of a range, which may cross bands and cover seqs that were never stored.
    Remove {
        /// Whose messages.
        scope: u64,
        /// The lowest seq.
        first: u64,
        /// The highest seq.
        last: u64,
    },
    /// Adds a message to the end of a stream, which gives it the next offset. Makes a durable scope a stream.
    Append {
        /// Whose message.
        scope: u64,
        /// When it came, in microseconds since 1970. It is raised to the time of the message before it.
        time_us: u64,
        /// Head and body.
        message: Message,
    },
    /// Takes out the messages of a stream that lie before a point.
    Trim {
        /// Whose messages.
        scope: u64,
        /// The new start, as a seek has given it.
        start: Mark,
    },
    /// Lets recovery keep the messages enqueued under a group.
    Commit {
        /// An id that is used for no other group.
        group: NonZeroU64,
    },
    /// Asks for a sync.
    Barrier,
    /// Does to a running store what a restart would: aborts the open groups, and drops all that is not durable.
    BeginEpoch,
    /// Says that ids and seqs below these may be in use, although no op has named them.
    Reserve {
        /// The least that [`Opened::next_id`](super::Opened::next_id) is to be.
        next_id: u64,
        /// The same for [`Opened::next_seq`](super::Opened::next_seq).
        next_seq: u64,
    },
    /// Records how far a replica has come, in a form that is opaque to the store. Empty if it is no replica.
    /// As the first op of a batch, it also keeps the whole batch in one frame.
    Position(Vec<u8>),
}

impl Op {
    /// Whether a restart would find no trace of this op, unless a later one commits it. A batch that opens
    /// with such ops may be cut after any of them.
    pub fn is_provisional(&self) -> bool {
        matches!(
            self,
            Op::Enqueue { durable: false, .. }
                | Op::Enqueue { group: Some(_), .. }
                | Op::Create { durable: false, .. }
        )
    }

    /// The bytes of its message, or of its keys and value.
    pub(super) fn payload_bytes(&self) -> usize {
        match self {
            Op::Put { key, value, .. } => key.len() + value.len(),
            Op::Delete { key, .. } => key.len(),
            Op::DeleteRange { first, last, .. } => first.len() + last.len(),
            Op::Enqueue { message, .. } | Op::Append { message, .. } => message.weight(),
            _ => 0,
        }
    }
}

/// Changes that reach the disk together or not at all.
#[derive(Default)]
pub struct Batch {
    /// Applied in order.
    pub ops: Vec<Op>,
    /// Done once this batch and all before it are synced; dropped if that fails.
    pub shares: Vec<Share>,
}

impl Batch {
    /// The memory that the batch takes until it is written. Every copy of a message has an op, and the body
    /// that they share is divided among them.
    pub(super) fn weight(&self) -> usize {
        let share = |op: &Op| match op {
            // Beside its ops, a message usually has one more holder: a queue, or its publisher.
            Op::Enqueue { message, .. } | Op::Append { message, .. } => {
                message.weight() / message.holders().saturating_sub(1).max(1)
            }
            _ => op.payload_bytes(),
        };
        BATCH_BYTES + self.ops.capacity() * size_of::<Op>() + self.ops.iter().map(share).sum::<usize>()
    }
}

/// A message as it was enqueued.
#[derive(Clone, Debug)]
pub struct Stored {
    /// Orders the messages of its scope.
    pub seq: u64,
    /// As given to `Enqueue`.
    pub meta: u64,
    /// Head and body.
    pub message: Message,
}

/// A request for the live messages of a range.
pub struct Read {
    /// Whose messages.
    pub scope: u64,
    /// The lowest seq.
    pub first: u64,
    /// The highest seq.
    pub last: u64,
    /// The page ends with the message that brings its weight in memory to this. It may end sooner, as when
    /// memory is short, unless this is `usize::MAX`.
    pub max_bytes: usize,
    /// Runs on a thread of the store, or on the caller's if the store is closed already.
    pub reply: Box<dyn FnOnce(Result<Page, Error>) + Send>,
}

/// The answer to a [`Read`].
#[derive(Debug, Default)]
pub struct Page {
    /// Ascending, and at least one if the range holds any.
    pub entries: Vec<Stored>,
    /// Where to go on, if the page was cut short.
    pub next: Option<u64>,
}

/// Whether the store can take more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// It can.
    Good,
    /// Publishers should be held. This ends by itself when there is room again.
    LowOnSpace,
    /// A write or sync failed for good, or a file is damaged: [`Store::fault`](super::Store::fault) says which.
    /// Nothing more is confirmed; reads still work.
    Stopped,
}

/// Starts a named thread.
pub type Spawn =
    Arc<dyn Fn(&'static str, Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>> + Send + Sync>;

/// Whether a store is the only copy of its data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// It is.
    #[default]
    Single,
    /// It follows a cluster's log, which is synced first. So it syncs only when asked to or when it suits it, an
    /// open group outlives a restart, and it stops at a refused op or a damaged message.
    Replica,
}

/// How to run a store.
pub struct Options {
    /// Whether it is the only copy.
    pub role: Role,
    /// Health is low with fewer bytes free. By default an eighth of the volume, at most 256 MiB.
    pub free_disk_limit: Option<u64>,
    /// Counts the store's memory. Its limit bounds what the store holds between two checkpoints.
    pub meter: Arc<Meter>,
    /// Starts the store's threads.
    pub spawn: Spawn,
    /// Told of every change of health, on the store's thread. Health starts as good.
    pub on_health: Box<dyn Fn(Health) + Send + Sync>,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            role: Role::Single,
            free_disk_limit: None,
            meter: Meter::new(u64::MAX, || ()),
            spawn: Arc::new(|name, run| thread::Builder::new().name(name.into()).spawn(run)),
            on_health: Box::new(|_| {}),
        }
    }
}

/// How much room the store takes and has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    /// The size of the segments, the checkpoint, the index files and the stream files.
    pub log_bytes: u64,
    /// What is free on the volume.
    pub free_bytes: u64,
    /// The free-disk limit in force.
    pub free_limit: u64,
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("ops", &self.ops).field("shares", &self.shares.len()).finish()
    }
}

impl fmt::Debug for Read {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Read({}, {}..={}, {} bytes)", self.scope, self.first, self.last, self.max_bytes)
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options").field("free_disk_limit", &self.free_disk_limit).finish_non_exhaustive()
    }
}
