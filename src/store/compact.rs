//! Copies the few live messages of neighbouring segments into one that replaces them.
//!
//! The copy stands where they stood, so every band still ascends through the log, which a salvage relies on.
//! Extents keep their seqs, and a shared body stays shared.

use std::ops::RangeInclusive;

use ahash::AHashMap;

use super::extent::Extent;
use super::fetch::Fetcher;
use super::folder::Failure;
use super::job::Snapshot;
use super::manifest::FileId;
use super::output::Output;
use super::record::{Content, Enqueue, Link, Record};

/// Copies what is live in `segments` to `out`, and adds the extents of the copy to `copies`.
pub(super) fn compact(
    snapshot: &Snapshot,
    segments: &RangeInclusive<FileId>,
    out: &mut Output<'_>,
    copies: &mut Vec<(u64, Extent)>,
) -> Result<(), Failure> {
    let (index, mut fetcher) = (snapshot.state.index(), Fetcher::default());
    // By the segment and offset of each body that may be shared: a pointer to its copy.
    let mut copied_bodies: AHashMap<(FileId, u64), Content<'static>> = AHashMap::new();
    for (scope, extent) in index.extents().filter(|(_, extent)| segments.contains(&extent.segment())) {
        let has_sharing = index.usage(extent.segment()).sharing_extents > 0;
        let mut segment = fetcher.open(snapshot.source(), extent.segment())?;
        let mut copy: Option<Extent> = None;
        for (seq, offset) in segment.locate(extent, extent.live())? {
            let Enqueue { meta, durable, content, .. } = segment.record(scope, seq, offset)?;
            let body_offset = if let Content::Shared { offset, .. } = content { offset } else { offset };
            let content = match (copied_bodies.get(&(extent.segment(), body_offset)), content) {
                (Some(pointer), _) => *pointer,
                (None, Content::Own(..)) => content,
                (None, Content::Shared { .. }) => {
                    segment.content(body_offset).map(|(head, body)| Content::Own(head, body))?
                }
            };
            if has_sharing && let Content::Own(..) = content {
                copied_bodies.insert((extent.segment(), body_offset), content.shared_from(out.next_offset()));
            }
            let link = Link { seq, back: copy.map_or(0, |copy| copy.last_offset()) };
            // The checkpoint says which messages still wait for a commit, so no copy names a group.
            let record = Enqueue { scope, link, meta, durable, group: None, content };
            let indexed = record.indexed(out.id(), out.next_offset());
            match &mut copy {
                Some(copy) => copy.push(indexed),
                None => copy = Some(Extent::new(extent.start(), indexed)),
            }
            out.push(&Record::Enqueue(record))?;
        }
        copies.extend(copy.map(|copy| (scope, copy)));
    }
    Ok(())
}
