//! What a store held when it was opened, for the engine to start from without reading a body.

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::extent::Extent;
use super::fetch::Fetcher;
use super::folder::Failure;
use super::interface::Stored;
use super::job::Snapshot;
use super::rows::{self, Row, RowReader};
use super::streams::{Bounds, Stream};
use crate::error::{Error, ErrorKind};

/// What opening a store found.
#[derive(Debug)]
pub struct Opened {
    /// The store is new, or was closed in good order.
    pub clean: bool,
    /// Above every scope and group id on disk, and at least 1.
    pub next_id: u64,
    /// Above the low 56 bits of every seq on disk, the open end of a `Remove` apart.
    pub next_seq: u64,
    /// What the last [`Op::Position`](super::Op::Position) said.
    pub position: Vec<u8>,
    /// All that is durable.
    pub contents: Recovered,
}

/// The contents of a store as of its opening. The store runs meanwhile, but later batches do not change them,
/// and no file is deleted until this is dropped.
pub struct Recovered {
    snapshot: Snapshot,
    readers: RefCell<(Fetcher, RowReader)>,
    /// The last stop was unclean, and nobody has acted on that yet. Shared with the log.
    needs_recovery: Arc<AtomicBool>,
}

/// Up to 256 live messages of one band, which the index knows together.
pub struct Span<'a> {
    contents: &'a Recovered,
    scope: u64,
    extent: &'a Extent,
}

impl Recovered {
    pub(super) fn new(snapshot: Snapshot, needs_recovery: Arc<AtomicBool>) -> Recovered {
        Recovered { snapshot, readers: RefCell::default(), needs_recovery }
    }

    #[cfg(any(test, feature = "internals"))]
    pub(super) fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    /// Every durable scope, ascending. After a salvage a scope may lack any or all of its entries.
    pub fn scopes(&self) -> impl Iterator<Item = u64> {
        self.snapshot.state.durable_scopes()
    }

    /// Hands `visit` the scope, key and value of every entry, ascending. Each call reads them anew.
    pub fn entries(
        &self,
        mut visit: impl FnMut(u64, &[u8], &[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Snapshot { state, files, .. } = &self.snapshot;
        Ok(state.entries().for_each(files, |scope, key, value| match state.is_durable(scope) {
            true => visit(scope, key, value).map_err(Failure::Fatal),
            false => Ok(()),
        })?)
    }

    /// The live messages of `scope`, ascending.
    pub fn spans(&self, scope: u64) -> impl Iterator<Item = Span<'_>> {
        let extents = self.snapshot.state.index().within(scope, 0, u64::MAX);
        extents.map(move |(extent, _)| Span { contents: self, scope, extent })
    }

    /// Whether `scope` has held a stream's messages. Its [`spans`](Recovered::spans) are then only the newest.
    pub fn is_stream(&self, scope: u64) -> bool {
        self.snapshot.state.streams().get(scope).is_some()
    }

    /// Where `scope` starts and ends, as a stream.
    pub fn bounds(&self, scope: u64) -> Bounds {
        let state = &self.snapshot.state;
        state
            .streams()
            .get(scope)
            .map_or_else(|| Stream::around(scope, state.index()).bounds(), Stream::bounds)
    }

    /// Says that an unclean stop has been dealt with. Until then, the next stop counts as unclean too.
    pub fn finish(&self) {
        self.needs_recovery.store(false, Relaxed);
    }
}

impl Span<'_> {
    /// The seq of the first message.
    pub fn first(&self) -> u64 {
        self.extent.start() + self.extent.live().lowest().unwrap_or(0)
    }

    /// The seq of the last message.
    pub fn last(&self) -> u64 {
        self.extent.start() + self.extent.live().highest().unwrap_or(0)
    }

    /// How many messages there are.
    pub fn count(&self) -> u64 {
        self.extent.live().count()
    }

    /// Whether the message `seq` is among them.
    pub fn contains(&self, seq: u64) -> bool {
        seq.checked_sub(self.extent.start()).is_some_and(|bit| self.extent.live().has(bit))
    }

    /// About what the records take, without the bodies that they share with other messages.
    pub fn record_bytes(&self) -> u64 {
        self.extent.record_bytes()
    }

    /// False if none of the messages has [`ROW_FLAG`](super::ROW_FLAG).
    pub fn may_be_flagged(&self) -> bool {
        self.extent.is_flagged()
    }

    /// False if every message has a `meta` of 0.
    pub fn may_have_meta(&self) -> bool {
        self.extent.has_meta()
    }

    /// The exact size of the bodies together. It takes a read only if messages of several sizes were mixed
    /// here, and some were removed lately.
    pub fn body_bytes(&self) -> Result<u64, Error> {
        self.extent.body_bytes().map_or_else(
            || {
                let mut bytes = 0;
                self.rows(&[], |row| bytes += u64::from(row.body_bytes)).map(|()| bytes)
            },
            Ok,
        )
    }

    /// Hands `visit` a row for each message, ascending, with its keys for `headers`.
    ///
    /// The rows come from an index file if the scope has asked for just these headers, and a checkpoint has
    /// been written since. Otherwise they are made from the messages.
    pub fn rows(&self, headers: &[String], visit: impl FnMut(Row<'_>)) -> Result<(), Error> {
        let (snapshot, extent) = (&self.contents.snapshot, self.extent);
        let indexed = snapshot.state.headers(self.scope).map_or(&[][..], |headers| headers);
        let (fetcher, reader) = &mut *self.contents.readers.borrow_mut();
        let (rows, key_count) = match extent.rows().filter(|_| indexed.starts_with(headers)) {
            Some(at) => (reader.load(snapshot.source(), (self.scope, extent.start()), at)?, indexed.len()),
            None => {
                (reader.make((fetcher, snapshot.source()), (self.scope, extent), headers)?, headers.len())
            }
        };
        rows::decode(rows, extent, key_count, visit).map_err(|why| {
            let path = snapshot.files.folder().root().display();
            Error::new(ErrorKind::Damaged, format!("the index of {path} is damaged: {why}"))
        })
    }

    /// Hands `visit` each message whole, ascending.
    pub fn messages(&self, mut visit: impl FnMut(Stored)) -> Result<(), Error> {
        let (fetcher, _) = &mut *self.contents.readers.borrow_mut();
        let mut segment = fetcher.open(self.contents.snapshot.source(), self.extent.segment())?;
        for (seq, offset) in segment.locate(self.extent, self.extent.live())? {
            visit(segment.stored(self.scope, seq, offset)?);
        }
        Ok(())
    }
}

impl fmt::Debug for Recovered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recovered").finish_non_exhaustive()
    }
}
