//! Reads the live records of a segment, to replace the index's estimates by exact sizes.
//!
//! A removal names no size, and a shared body is counted only with the record that holds it. So the index may
//! take a segment for fuller or emptier than it is.

use ahash::{AHashMap, AHashSet};

use super::extent::{Extent, Indexed};
use super::fetch::Fetcher;
use super::folder::Failure;
use super::job::{Cancel, Snapshot};
use super::manifest::FileId;
use super::record::Content;

/// What was live in `segment` as of the snapshot.
pub(super) struct Measurement {
    pub(super) segment: FileId,
    pub(super) messages: u64,
    /// The extents that had estimated totals, with exact ones.
    pub(super) extents: Vec<(u64, Extent)>,
    /// The size of the records that are kept only because others share their bodies.
    pub(super) borrowed_bytes: u64,
}

pub(super) fn measure(snapshot: Snapshot, id: FileId, cancel: &Cancel) -> Result<Measurement, Failure> {
    let index = snapshot.state.index();
    let has_sharing = index.usage(id).sharing_extents > 0;
    let (mut fetcher, mut extents) = (Fetcher::default(), Vec::new());
    // By offset: the records that hold a shared body, with their sizes, and the live records that hold any.
    let (mut lenders, mut owners) = (AHashMap::new(), AHashSet::new());
    for (scope, extent) in index.extents() {
        if extent.segment() != id || !(has_sharing || extent.is_estimated()) {
            continue;
        }
        cancel.check()?;
        let mut segment = fetcher.open(snapshot.source(), id)?;
        let mut exact: Option<Extent> = None;
        for (seq, offset) in segment.locate(extent, extent.live())? {
            let record = segment.record(scope, seq, offset)?;
            let mut indexed: Indexed = record.indexed(id, offset);
            if let Content::Shared { offset, bytes, .. } = record.content {
                lenders.insert(offset, bytes);
                if indexed.body_bytes.is_none() {
                    indexed.body_bytes = Some(segment.content(offset)?.1.len() as u32);
                }
            } else if has_sharing {
                owners.insert(offset);
            }
            match &mut exact {
                Some(exact) => exact.push(indexed),
                None => exact = Some(Extent::new(extent.start(), indexed)),
            }
        }
        extents.extend(
            exact.filter(|_| extent.is_estimated()).map(|exact| (scope, extent.with_totals_of(&exact))),
        );
    }
    let borrowed = lenders.into_iter().filter(|(offset, _)| !owners.contains(offset));
    let borrowed_bytes = borrowed.map(|(_, bytes)| u64::from(bytes)).sum();
    Ok(Measurement { segment: id, messages: index.usage(id).messages, extents, borrowed_bytes })
}
