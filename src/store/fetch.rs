//! Reads the messages of an extent back, from a segment or from the frame that is not yet written.

use std::ops::ControlFlow;

use super::files::Lease;
use super::folder::NamedFile;
use super::index::{Bits, EXTENT_BYTES, Extent, Index, Key};
use super::interface::{Page, Stored};
use super::manifest::{FileId, FileKind, ListedFile};
use super::record::{self, ChecksumSeed, Content, Enqueue, LINK_BYTES, PREFIX_BYTES, Record};
use crate::error::Error;

/// An extent that spreads over more than this is read an entry at a time.
const MAX_WINDOW_BYTES: u64 = 4 * EXTENT_BYTES as u64;
/// One system call costs about as much as reading this many more bytes.
const BYTES_PER_CALL: u64 = 4096;
/// About how many entries lie between the last that is wanted and the end of its stripe.
const STEPS_TO_LAST: u64 = 8;

/// Where the log ends: the active segment as far as it is synced, and the buffer that follows it.
#[derive(Clone, Copy)]
pub(super) struct SegmentEnd<'a> {
    pub(super) active: ListedFile,
    pub(super) buffer: &'a [u8],
}

/// What is kept from one read to the next.
#[derive(Default)]
pub(super) struct Fetcher {
    /// The segment that was last read.
    open: Option<(FileId, NamedFile)>,
    window: Vec<u8>,
    spare: Vec<u8>,
}

impl Fetcher {
    /// The live messages of `scope` from `first` to `last`, up to the one that brings them to `max_bytes`.
    pub(super) fn page(
        &mut self,
        source: (&Lease, SegmentEnd<'_>),
        index: &Index,
        (scope, first, last): (u64, u64, u64),
        max_bytes: usize,
    ) -> Result<Page, Error> {
        let (mut page, mut bytes, mut from) = (Page::default(), 0, Some(first));
        while let Some((start, extent, seq)) = from.and_then(|from| index.find(scope, from, last)) {
            if bytes >= max_bytes.max(1) {
                page.next = Some(seq);
                break;
            }
            let wanted = extent.live_within(start, seq, last);
            self.fetch(source, ((scope, start), &extent), wanted, |stored, _| {
                bytes += stored.message.weight();
                from = stored.seq.checked_add(1);
                page.entries.push(stored);
                if bytes < max_bytes { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            })?;
        }
        Ok(page)
    }

    /// Hands `visit` the `wanted` messages of an extent in order, each with whether it is durable.
    pub(super) fn fetch(
        &mut self,
        source: (&Lease, SegmentEnd<'_>),
        ((scope, start), extent): (Key, &Extent),
        wanted: Bits,
        mut visit: impl FnMut(Stored, bool) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let mut segment = self.segment(source, extent.segment)?;
        let (first, last) = extent.offsets_around(wanted);
        let count: u64 = wanted.count().into();
        let wanted_bytes = u64::from(extent.bytes) * count / u64::from(extent.live.count());
        if last - first <= MAX_WINDOW_BYTES.min((count + STEPS_TO_LAST) * BYTES_PER_CALL + wanted_bytes) {
            segment.preload(first, last)?;
        }
        for (seq, offset) in segment.walk(start, (first, last), wanted)?.into_iter().rev() {
            let (stored, durable) = segment.stored(scope, seq, offset)?;
            if visit(stored, durable).is_break() {
                break;
            }
        }
        self.spare.truncate(EXTENT_BYTES as usize);
        self.spare.shrink_to(EXTENT_BYTES as usize);
        Ok(())
    }

    fn segment<'a>(
        &'a mut self,
        (files, end): (&Lease, SegmentEnd<'a>),
        id: FileId,
    ) -> Result<Segment<'a>, Error> {
        let open = match self.open.take() {
            Some(open) if open.0 == id => open,
            _ => (id, files.folder().open(&id.name(FileKind::Segment), false)?),
        };
        let (_, file) = self.open.insert(open);
        let (size, buffer) = match files.manifest().sealed_bytes(id) {
            Some(bytes) => (bytes, &[][..]),
            None => (end.active.bytes, end.buffer),
        };
        let seed = files.seed(id);
        Ok(Segment {
            file,
            seed,
            size,
            buffer,
            start: u64::MAX,
            window: &mut self.window,
            spare: &mut self.spare,
        })
    }
}

/// One segment, open for reading.
struct Segment<'a> {
    file: &'a NamedFile,
    seed: ChecksumSeed,
    size: u64,
    /// What follows the `size` bytes of the file.
    buffer: &'a [u8],
    /// The offset of `window`.
    start: u64,
    window: &'a mut Vec<u8>,
    spare: &'a mut Vec<u8>,
}

impl Segment<'_> {
    fn preload(&mut self, first: u64, last: u64) -> Result<(), Error> {
        let end = (last + BYTES_PER_CALL).min(self.size);
        if first < end {
            self.file.read(first, (end - first) as usize, self.window)?;
            self.start = first;
        }
        Ok(())
    }

    /// The seq and offset of each wanted entry, from the last to the first.
    fn walk(
        &mut self,
        start: u64,
        (first, last): (u64, u64),
        wanted: Bits,
    ) -> Result<Vec<(u64, u64)>, Error> {
        let count = wanted.count() as usize;
        let mut found = Vec::with_capacity(count);
        let (mut offset, mut above) = (last, None);
        while found.len() < count {
            let link = record::peek_link(self.bytes(offset, LINK_BYTES)?)
                .filter(|link| {
                    link.seq >= start && link.back < offset && above.is_none_or(|seq| link.seq < seq)
                })
                .ok_or_else(|| self.file.damaged(offset, "a chain of messages is broken"))?;
            if wanted.has(link.seq - start) {
                found.push((link.seq, offset));
            }
            if found.len() < count && link.back < first {
                return Err(self.file.damaged(offset, "a chain of messages ends too soon"));
            }
            (offset, above) = (link.back, Some(link.seq));
        }
        Ok(found)
    }

    fn stored(&mut self, scope: u64, seq: u64, offset: u64) -> Result<(Stored, bool), Error> {
        let entry = self.entry(offset)?;
        let (meta, durable) = (entry.meta, entry.durable);
        let message = match entry.content {
            _ if (entry.scope, entry.link.seq) != (scope, seq) => None,
            Content::Shared { offset, .. } => self.entry(offset)?.content.to_message(),
            own => own.to_message(),
        };
        let message = message.ok_or_else(|| self.file.damaged(offset, "a message is malformed"))?;
        Ok((Stored { seq, meta, message }, durable))
    }

    fn entry(&mut self, offset: u64) -> Result<Enqueue<'_>, Error> {
        let (file, seed) = (self.file, self.seed);
        let size = record::peek_size(self.bytes(offset, PREFIX_BYTES)?).unwrap_or_default();
        match Record::decode(seed, offset, self.bytes(offset, size)?) {
            Ok((Record::Enqueue(entry), _)) => Ok(entry),
            _ => Err(file.damaged(offset, "a message does not match its checksum")),
        }
    }

    fn bytes(&mut self, offset: u64, count: usize) -> Result<&[u8], Error> {
        if let Some(bytes) = part(self.buffer, self.size, offset, count)
            .or_else(|| part(self.window, self.start, offset, count))
        {
            return Ok(bytes);
        }
        if offset.saturating_add(count as u64) > self.size {
            return Err(self.file.damaged(offset, "a record runs past the end of the file"));
        }
        self.file.read(offset, count, self.spare)?;
        Ok(self.spare)
    }
}

/// The `count` bytes at `offset`, if `held`, which begins at `start`, has them all.
fn part(held: &[u8], start: u64, offset: u64, count: usize) -> Option<&[u8]> {
    held.get(usize::try_from(offset.checked_sub(start)?).ok()?..)?.get(..count)
}
