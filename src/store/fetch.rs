//! Reads the records of an extent back, from a segment or from the frame that is not yet written.

use std::sync::{Arc, OnceLock, Weak};

use ahash::AHashMap;
use bytes::Bytes;

use super::extent::{Bits, EXTENT_BYTES, Extent};
use super::files::Lease;
use super::folder::{Failure, NamedFile};
use super::interface::Stored;
use super::manifest::{FileId, FileKind, ListedFile};
use super::record::{self, ChecksumSeed, Content, Enqueue, LINK_BYTES, PREFIX_BYTES, Record};
use crate::error::Error;
use crate::message::{Head, MIN_METERED_BYTES, Message, Properties};
use crate::sync::{Gauge, Meter};

/// An extent that spreads over more than this is read a record at a time.
const MAX_WINDOW_BYTES: u64 = 4 * EXTENT_BYTES as u64;
/// One system call costs about as much as reading this many more bytes.
const BYTES_PER_CALL: u64 = 4096;
/// About how many records lie between the last that is wanted and the end of its stripe.
const STEPS_TO_LAST: u64 = 8;
/// A shared body of more than this is held once for all who read it. Sharing a smaller one saves too little.
const MIN_SHARED_BYTES: usize = 2048;
/// The record that holds a body does not say whether others share it. One this large is taken to be shared.
const PRESUMED_SHARED_BYTES: usize = 64 << 10;

/// Where records are read from.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub(super) files: &'a Lease,
    /// The active segment as far as it is synced, and the buffer that follows it.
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
    loaded: LoadedBodies,
}

impl Fetcher {
    pub(super) fn open<'a>(&'a mut self, source: Source<'a>, id: FileId) -> Result<Segment<'a>, Failure> {
        let open = match self.open.take() {
            Some(open) if open.0 == id => open,
            _ => (id, source.files.folder().open(&id.name(FileKind::Segment), false)?),
        };
        let (size, buffer) = match source.files.manifest().sealed_bytes(id) {
            Some(bytes) => (bytes, &[][..]),
            None => (source.active.bytes, source.buffer),
        };
        let (file, seed) = (&self.open.insert(open).1, source.files.seed(id));
        let (window, spare) = (&mut self.window, &mut self.spare);
        let bytes = SegmentBytes { file, seed, size, buffer, window_offset: u64::MAX, window, spare };
        Ok(Segment { bytes, loaded: &mut self.loaded })
    }

    /// Has a body that several queues read count on `meter` once.
    pub(super) fn count_on(&mut self, meter: &Arc<Meter>) {
        self.loaded.meter.get_or_insert_with(|| Arc::clone(meter));
    }

    /// Closes the file, which would keep the room of a deleted segment, and frees the buffers.
    pub(super) fn release(&mut self) {
        *self = Fetcher { loaded: std::mem::take(&mut self.loaded), ..Fetcher::default() };
    }
}

/// One segment, open for reading.
pub(super) struct Segment<'a> {
    bytes: SegmentBytes<'a>,
    loaded: &'a mut LoadedBodies,
}

impl Segment<'_> {
    /// The seq and offset of each `wanted` message of `extent`, ascending.
    pub(super) fn locate(&mut self, extent: &Extent, wanted: Bits) -> Result<Vec<(u64, u64)>, Error> {
        let (first, last) = extent.offsets_around(wanted);
        let worth_reading =
            (wanted.count() + STEPS_TO_LAST) * BYTES_PER_CALL + extent.record_bytes_of(wanted);
        if last - first <= MAX_WINDOW_BYTES.min(worth_reading) {
            self.bytes.preload(first, last)?;
        }
        let (file, count) = (self.bytes.file, wanted.count() as usize);
        let mut found = Vec::with_capacity(count);
        let (mut offset, mut above) = (last, None);
        while found.len() < count {
            let link = record::peek_link(self.bytes.get(offset, LINK_BYTES)?)
                .filter(|link| {
                    link.seq >= extent.start() && link.back < offset && above.is_none_or(|seq| link.seq < seq)
                })
                .ok_or_else(|| file.damaged(offset, "a chain of messages is broken"))?;
            if wanted.has(link.seq - extent.start()) {
                found.push((link.seq, offset));
            }
            if found.len() < count && link.back < first {
                return Err(file.damaged(offset, "a chain of messages ends too soon"));
            }
            (offset, above) = (link.back, Some(link.seq));
        }
        found.reverse();
        Ok(found)
    }

    /// The record at `offset`, which must be that of the message `seq` of `scope`.
    pub(super) fn record(&mut self, scope: u64, seq: u64, offset: u64) -> Result<Enqueue<'_>, Error> {
        self.bytes.record_of(scope, seq, offset)
    }

    /// The head and body in the record at `offset`, to which a shared one points.
    pub(super) fn content(&mut self, offset: u64) -> Result<(Head<'_>, &[u8]), Error> {
        self.bytes.content(offset)
    }

    /// The message `seq` of `scope`, whose record is at `offset`.
    pub(super) fn stored(&mut self, scope: u64, seq: u64, offset: u64) -> Result<Stored, Error> {
        let (file, id) = (self.bytes.file, self.bytes.seed.file);
        let Enqueue { meta, content, .. } = self.bytes.record_of(scope, seq, offset)?;
        let (at, least_shared, (head, body)) = match content {
            Content::Own(head, body) => (offset, PRESUMED_SHARED_BYTES, (head, body)),
            Content::Shared { offset, .. } => match self.loaded.get(id, offset) {
                Some(message) => return Ok(Stored { seq, meta, message }),
                None => (offset, MIN_SHARED_BYTES, self.bytes.content(offset)?),
            },
        };
        let message = match Properties::parse(head.properties) {
            Ok(_) if body.len() > least_shared => self.loaded.get_or_insert((id, at), head, body),
            Ok(_) => Message::copied(head, body),
            Err(_) => return Err(file.damaged(offset, "a message is malformed")),
        };
        Ok(Stored { seq, meta, message })
    }
}

/// The bytes of one segment.
struct SegmentBytes<'a> {
    file: &'a NamedFile,
    seed: ChecksumSeed,
    size: u64,
    /// What follows the `size` bytes of the file.
    buffer: &'a [u8],
    window_offset: u64,
    /// A stretch that was read ahead.
    window: &'a mut Vec<u8>,
    /// The latest bytes that were outside `window`.
    spare: &'a mut Vec<u8>,
}

impl SegmentBytes<'_> {
    fn preload(&mut self, first: u64, last: u64) -> Result<(), Error> {
        let end = (last + BYTES_PER_CALL).min(self.size);
        if first < end {
            self.file.read(first, (end - first) as usize, self.window)?;
            self.window_offset = first;
        }
        Ok(())
    }

    fn record_of(&mut self, scope: u64, seq: u64, offset: u64) -> Result<Enqueue<'_>, Error> {
        let file = self.file;
        Some(self.record(offset)?)
            .filter(|record| (record.scope, record.link.seq) == (scope, seq))
            .ok_or_else(|| file.damaged(offset, "a message is not where the index has it"))
    }

    fn content(&mut self, offset: u64) -> Result<(Head<'_>, &[u8]), Error> {
        let file = self.file;
        match self.record(offset)?.content {
            Content::Own(head, body) => Ok((head, body)),
            Content::Shared { .. } => Err(file.damaged(offset, "a shared body is missing")),
        }
    }

    fn record(&mut self, offset: u64) -> Result<Enqueue<'_>, Error> {
        let (file, seed) = (self.file, self.seed);
        let size = record::peek_size(self.get(offset, PREFIX_BYTES)?).unwrap_or_default();
        match Record::decode(seed, offset, self.get(offset, size)?) {
            Ok((Record::Enqueue(record), _)) => Ok(record),
            _ => Err(file.damaged(offset, "a message does not match its checksum")),
        }
    }

    fn get(&mut self, offset: u64, count: usize) -> Result<&[u8], Error> {
        if let Some(bytes) = part(self.buffer, self.size, offset, count)
            .or_else(|| part(self.window, self.window_offset, offset, count))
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

impl Drop for SegmentBytes<'_> {
    fn drop(&mut self) {
        if self.spare.capacity() > EXTENT_BYTES as usize {
            *self.spare = Vec::new();
        }
    }
}

/// The `count` bytes at `offset`, if `held`, which begins at `start`, has them all.
fn part(held: &[u8], start: u64, offset: u64, count: usize) -> Option<&[u8]> {
    held.get(usize::try_from(offset.checked_sub(start)?).ok()?..)?.get(..count)
}

/// The shared bodies that somebody still holds, by the segment and offset of their records.
#[derive(Default)]
struct LoadedBodies {
    bodies: AHashMap<(FileId, u64), Weak<LoadedBody>>,
    /// Bodies that nobody holds are cleared out once there are this many in all.
    sweep_at: usize,
    meter: Option<Arc<Meter>>,
}

struct LoadedBody {
    /// The message without its body.
    head: Message,
    body: Box<[u8]>,
    /// Counts the body for all of its holders but the first.
    gauge: OnceLock<Gauge>,
}

struct BodyOwner(Arc<LoadedBody>);

impl AsRef<[u8]> for BodyOwner {
    fn as_ref(&self) -> &[u8] {
        &self.0.body
    }
}

impl LoadedBodies {
    fn get(&self, segment: FileId, offset: u64) -> Option<Message> {
        let loaded = self.bodies.get(&(segment, offset))?.upgrade()?;
        let Some(meter) = self.meter.as_ref().filter(|_| loaded.body.len() > MIN_METERED_BYTES) else {
            return Some(Message::owned(loaded.head.head(), body_of(&loaded)));
        };
        loaded.gauge.get_or_init(|| {
            let mut gauge = Gauge::new(meter);
            gauge.set(loaded.body.len() as u64);
            gauge
        });
        Some(Message::metered(loaded.head.head(), body_of(&loaded)))
    }

    fn get_or_insert(&mut self, at: (FileId, u64), head: Head<'_>, body: &[u8]) -> Message {
        self.get(at.0, at.1).unwrap_or_else(|| {
            if self.bodies.len() >= self.sweep_at {
                self.bodies.retain(|_, body| body.strong_count() > 0);
                self.sweep_at = 2 * self.bodies.len() + 64;
                self.bodies.shrink_to(self.sweep_at);
            }
            let loaded = Arc::new(LoadedBody {
                head: Message::copied(head, &[]),
                body: body.into(),
                gauge: OnceLock::new(),
            });
            self.bodies.insert(at, Arc::downgrade(&loaded));
            Message::owned(head, body_of(&loaded))
        })
    }
}

fn body_of(loaded: &Arc<LoadedBody>) -> Bytes {
    Bytes::from_owner(BodyOwner(Arc::clone(loaded)))
}
