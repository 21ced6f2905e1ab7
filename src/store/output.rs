//! A file that housekeeping writes from start to end: a checkpoint, an index file, a stream file or a
//! compacted segment.

use super::folder::Failure;
use super::frame::Appender;
use super::job::Cancel;
use super::manifest::{FileId, ListedFile};
use super::record::{NextIds, Record};

/// Syncing as it goes keeps one long flush of the file system from holding up the log's own syncs.
const SYNC_BYTES: u64 = 4 << 20;

/// Cuts records into frames.
pub(super) struct Output<'a> {
    file: Appender,
    frame_bytes: usize,
    next_ids: NextIds,
    synced_bytes: u64,
    cancel: &'a Cancel,
}

impl<'a> Output<'a> {
    pub(super) fn new(
        file: Appender,
        frame_bytes: usize,
        next_ids: NextIds,
        cancel: &'a Cancel,
    ) -> Output<'a> {
        Output { file, frame_bytes, next_ids, synced_bytes: 0, cancel }
    }

    pub(super) fn id(&self) -> FileId {
        self.file.listing().id
    }

    /// Where the next record will lie.
    pub(super) fn next_offset(&self) -> u64 {
        self.file.next_offset()
    }

    /// Where the frame of the next record will lie.
    pub(super) fn frame_offset(&self) -> u64 {
        self.file.listing().bytes
    }

    /// Has the next record begin a frame.
    pub(super) fn end_frame(&mut self) -> Result<(), Failure> {
        self.write_frame(false)
    }

    /// Adds `record`, and returns its size.
    pub(super) fn push(&mut self, record: &Record<'_>) -> Result<u64, Failure> {
        let offset = self.next_offset();
        self.file.push(record);
        let bytes = self.next_offset() - offset;
        if self.file.buffer().len() >= self.frame_bytes {
            self.write_frame(false)?;
        }
        Ok(bytes)
    }

    /// Writes and syncs the rest.
    pub(super) fn finish(mut self) -> Result<ListedFile, Failure> {
        self.write_frame(true)?;
        Ok(self.file.listing())
    }

    fn write_frame(&mut self, is_last: bool) -> Result<(), Failure> {
        self.cancel.check()?;
        if !self.file.buffer().is_empty() {
            self.file.write(self.next_ids, false)?;
            self.file.advance();
            self.file.shrink_to(2 * self.frame_bytes);
        }
        if is_last || self.file.listing().bytes - self.synced_bytes >= SYNC_BYTES {
            self.file.file().sync()?;
            self.synced_bytes = self.file.listing().bytes;
        }
        Ok(())
    }
}
