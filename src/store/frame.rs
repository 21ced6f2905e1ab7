//! Appends to a file, one frame at a time. A frame is a header, records, and zeros up to the end of a
//! sector, so that no later write touches a sector that was synced.

use super::folder::{Failure, NamedFile};
use super::record::{HEADER_BYTES, Header, Marks, Record, Seal};

pub(super) const SECTOR_BYTES: u64 = 4096;

/// A file, and the frame that is being put together for its end.
pub(super) struct Appender {
    pub(super) file: NamedFile,
    pub(super) seal: Seal,
    /// The length of the file, and so where the draft belongs.
    pub(super) written: u64,
    /// Empty, or room for a header and then records.
    draft: Vec<u8>,
}

impl Appender {
    pub(super) fn new(file: NamedFile, seal: Seal, written: u64) -> Appender {
        Appender { file, seal, written, draft: Vec::new() }
    }

    pub(super) fn draft(&self) -> &[u8] {
        &self.draft
    }

    /// Makes sure that there is a frame to write, if only an empty one.
    pub(super) fn begin(&mut self) {
        if self.draft.is_empty() {
            self.draft.resize(HEADER_BYTES, 0);
        }
    }

    /// Where the next record will lie.
    pub(super) fn next_offset(&self) -> u64 {
        self.written + self.draft.len().max(HEADER_BYTES) as u64
    }

    pub(super) fn push(&mut self, record: &Record<'_>) {
        self.begin();
        record.encode(self.seal, self.next_offset(), &mut self.draft);
    }

    /// Writes the draft, and keeps it until [`advance`](Appender::advance).
    pub(super) fn write(&mut self, marks: Marks, closed: bool) -> Result<(), Failure> {
        self.begin();
        let bytes: usize = self.draft.len();
        let header: Header = Header { salt: self.seal.salt, bytes: bytes as u64, marks, closed };
        Record::Frame(header).encode(self.seal, self.written, &mut self.draft);
        self.draft.copy_within(bytes.., 0);
        self.draft.truncate(bytes);
        self.draft.resize(bytes.next_multiple_of(SECTOR_BYTES as usize), 0);
        let outcome: Result<(), Failure> = self.file.write(self.written, &self.draft);
        self.draft.truncate(bytes);
        outcome
    }

    /// Moves past the frame that was written.
    pub(super) fn advance(&mut self) {
        self.written += (self.draft.len() as u64).next_multiple_of(SECTOR_BYTES);
        self.draft.clear();
    }

    /// Gives back the memory that the draft no longer needs, beyond `bytes`.
    pub(super) fn shrink_to(&mut self, bytes: usize) {
        self.draft.shrink_to(bytes);
    }
}
