//! A read in two halves: the writer's thread picks its extents from the index, and any thread reads them.

use super::extent::{Bits, Extent};
use super::fetch::{Fetcher, Source};
use super::files::Lease;
use super::index::Index;
use super::interface::Page;
use super::manifest::ListedFile;
use crate::error::Error;

/// All that it takes to read one page.
pub(super) struct PagePlan {
    files: Lease,
    active: ListedFile,
    scope: u64,
    extents: Vec<(Extent, Bits)>,
    /// The first live seq of the range that `extents` leave out.
    next: Option<u64>,
}

impl PagePlan {
    /// Picks the live messages of `scope` from `first` to `last`, until their records take `max_bytes`.
    pub(super) fn new(
        (files, active): (Lease, ListedFile),
        index: &Index,
        (scope, first, last): (u64, u64, u64),
        max_bytes: usize,
    ) -> PagePlan {
        let mut plan = PagePlan { files, active, scope, extents: Vec::new(), next: None };
        let mut bytes = 0;
        for (extent, wanted) in index.within(scope, first, last) {
            if bytes >= max_bytes.max(1) as u64 {
                plan.next = wanted.lowest().map(|bit| extent.start() + bit);
                break;
            }
            bytes += extent.record_bytes_of(wanted);
            plan.extents.push((*extent, wanted));
        }
        plan
    }

    /// Whether some of the records are still in the writer's buffer.
    pub(super) fn needs_buffer(&self) -> bool {
        self.extents.iter().any(|(extent, wanted)| {
            extent.segment() == self.active.id && extent.offsets_around(*wanted).1 >= self.active.bytes
        })
    }

    /// Reads up to the message that brings the page's weight to `max_bytes`.
    pub(super) fn read(&self, fetcher: &mut Fetcher, buffer: &[u8], max_bytes: usize) -> Result<Page, Error> {
        let source = Source { files: &self.files, active: self.active, buffer };
        let (mut entries, mut bytes) = (Vec::new(), 0);
        for (extent, wanted) in &self.extents {
            if bytes >= max_bytes.max(1) {
                return Ok(Page { entries, next: wanted.lowest().map(|bit| extent.start() + bit) });
            }
            let mut segment = fetcher.open(source, extent.segment())?;
            for (seq, offset) in segment.locate(extent, *wanted)? {
                if bytes >= max_bytes.max(1) {
                    return Ok(Page { entries, next: Some(seq) });
                }
                let stored = segment.stored(self.scope, seq, offset)?;
                bytes += stored.message.weight();
                entries.push(stored);
            }
        }
        Ok(Page { entries, next: self.next })
    }
}
