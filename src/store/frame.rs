//! Appends to a file, one frame at a time. A frame is a header, records, and zeros up to the end of a
//! sector, so that no later write touches a sector that was synced.

use super::folder::{Failure, NamedFile};
use super::manifest::ListedFile;
use super::record::{ChecksumSeed, HEADER_BYTES, Header, NextIds, Record};

pub(super) const SECTOR_BYTES: u64 = 4096;

/// A file, and the frame that is being put together for its end.
pub(super) struct Appender {
    file: NamedFile,
    seed: ChecksumSeed,
    /// The length of the file, and so where the buffer belongs.
    written: u64,
    /// Empty, or room for a header and then records.
    buffer: Vec<u8>,
}

impl Appender {
    pub(super) fn new(file: NamedFile, seed: ChecksumSeed, written: u64) -> Appender {
        Appender { file, seed, written, buffer: Vec::new() }
    }

    pub(super) fn file(&self) -> &NamedFile {
        &self.file
    }

    /// The file as a manifest would list it now.
    pub(super) fn listing(&self) -> ListedFile {
        ListedFile { id: self.seed.file, bytes: self.written }
    }

    pub(super) fn buffer(&self) -> &[u8] {
        &self.buffer
    }

    /// Makes sure that there is a frame to write, if only an empty one.
    pub(super) fn begin(&mut self) {
        if self.buffer.is_empty() {
            self.buffer.resize(HEADER_BYTES, 0);
        }
    }

    /// Where the next record will lie.
    pub(super) fn next_offset(&self) -> u64 {
        self.written + self.buffer.len().max(HEADER_BYTES) as u64
    }

    pub(super) fn reserve(&mut self, bytes: usize) {
        self.buffer.reserve(bytes);
    }

    pub(super) fn push(&mut self, record: &Record<'_>) {
        self.begin();
        record.encode(self.seed, self.next_offset(), &mut self.buffer);
    }

    /// Writes the buffer, and keeps it until [`advance`](Appender::advance).
    pub(super) fn write(&mut self, next_ids: NextIds, closed: bool) -> Result<(), Failure> {
        self.begin();
        let bytes = self.buffer.len();
        let header = Header { salt: self.seed.salt, bytes: bytes as u64, next_ids, closed };
        Record::Frame(header).encode(self.seed, self.written, &mut self.buffer);
        self.buffer.copy_within(bytes.., 0);
        self.buffer.truncate(bytes);
        self.buffer.resize(bytes.next_multiple_of(SECTOR_BYTES as usize), 0);
        let outcome = self.file.write(self.written, &self.buffer);
        self.buffer.truncate(bytes);
        outcome
    }

    /// Moves past the frame that was written.
    pub(super) fn advance(&mut self) {
        self.written += (self.buffer.len() as u64).next_multiple_of(SECTOR_BYTES);
        self.buffer.clear();
    }

    /// Gives back the memory that the buffer no longer needs, beyond `bytes`.
    pub(super) fn shrink_to(&mut self, bytes: usize) {
        self.buffer.shrink_to(bytes);
    }
}
