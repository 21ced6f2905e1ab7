//! Appends frames to the active segment, and confirms the batches in them.
//!
//! 1. Records gather in the *buffer*, which is the next frame.
//! 2. Every frame is synced before the next is written, and only then are its shares done.
//! 3. A frame that finds no room fails its shares and stays in the buffer, so it can still be read.
//!    It is cut off the file and written anew later: a failed sync is never just repeated.

use super::bodies::RecentBodies;
use super::extent::Indexed;
use super::folder::Failure;
use super::frame::Appender;
use super::manifest::ListedFile;
use super::record::{Enqueue, HEADER_BYTES, NextIds, Record};
use super::space::Space;
use crate::error::{Error, ErrorKind};
use crate::message::Message;
use crate::sync::Share;

/// Why the buffer cannot be written.
#[derive(Clone, Debug)]
pub(super) enum Fault {
    /// Writing is tried again when there is room.
    Stalled(Error),
    /// Nothing more is written.
    Stopped(Error),
}

impl Fault {
    pub(super) fn error(&self) -> &Error {
        let (Fault::Stalled(error) | Fault::Stopped(error)) = self;
        error
    }
}

/// The end of the log.
pub(super) struct Writer {
    segment: Appender,
    bodies: RecentBodies,
    /// The shares of the batches in the buffer.
    waiting: Vec<Share>,
    /// Somebody waits for the buffer, or it holds more than removals and paged messages.
    is_urgent: bool,
    /// A later frame, or the manifest, shows that the last frame with records was synced.
    is_sync_proven: bool,
    fault: Option<Fault>,
}

impl Writer {
    pub(super) fn new(segment: Appender, is_sync_proven: bool) -> Writer {
        let bodies = RecentBodies::default();
        Writer { segment, bodies, waiting: Vec::new(), is_urgent: false, is_sync_proven, fault: None }
    }

    /// Goes on in a new segment, which ends a stall. Whatever is still in the buffer is dropped.
    pub(super) fn switch_to(&mut self, segment: Appender) {
        let waiting = std::mem::take(&mut self.waiting);
        *self = Writer { is_urgent: !waiting.is_empty(), waiting, ..Writer::new(segment, true) };
    }

    /// The active segment, with the length that is synced.
    pub(super) fn segment(&self) -> ListedFile {
        self.segment.listing()
    }

    pub(super) fn buffer(&self) -> &[u8] {
        self.segment.buffer()
    }

    pub(super) fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    pub(super) fn is_urgent(&self) -> bool {
        self.is_urgent
    }

    /// Whether some share waits for the buffer.
    pub(super) fn is_awaited(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Whether an empty frame should be written, to show a later start that the last one was synced.
    pub(super) fn needs_sync_proof(&self) -> bool {
        !self.is_sync_proven && self.fault.is_none()
    }

    /// Makes room in the buffer for `bytes` more.
    pub(super) fn reserve(&mut self, bytes: usize) {
        self.segment.reserve(bytes);
    }

    /// Adds a record that may wait for somebody else's sync.
    pub(super) fn push(&mut self, record: &Record<'_>) {
        self.segment.push(record);
    }

    /// Adds a record that is to be synced at once.
    pub(super) fn push_urgent(&mut self, record: &Record<'_>) {
        self.segment.push(record);
        self.is_urgent = true;
    }

    /// Adds a record for `message`, which only points to the body if this segment has it already.
    ///
    /// `index` is told where the record will lie, and gives the offset that it links back to. If it gives
    /// none, nothing is added and the result is false.
    pub(super) fn push_message(
        &mut self,
        mut record: Enqueue<'_>,
        message: &Message,
        index: impl FnOnce(Indexed) -> Option<u64>,
    ) -> bool {
        let (offset, earlier) = (self.segment.next_offset(), self.bodies.find(message));
        if let Some(earlier) = earlier {
            record.content = record.content.shared_from(earlier);
        }
        let Some(back) = index(record.indexed(self.segment().id, offset)) else { return false };
        if earlier.is_none() {
            self.bodies.note(message, offset);
        }
        record.link.back = back;
        self.segment.push(&Record::Enqueue(record));
        self.is_urgent |= record.durable;
        true
    }

    /// Makes the next flush write a frame, if only an empty one.
    pub(super) fn begin_frame(&mut self) {
        self.segment.begin();
    }

    pub(super) fn request_sync(&mut self) {
        self.is_urgent = true;
    }

    /// Takes `shares`, which are done once all that is in the buffer is synced.
    pub(super) fn confirm_later(&mut self, shares: &mut Vec<Share>) {
        self.is_urgent |= !shares.is_empty();
        self.waiting.append(shares);
    }

    /// Writes and syncs the buffer, and ends the shares that wait for it.
    pub(super) fn flush(&mut self, next_ids: NextIds, space: &mut Space) {
        self.is_urgent = false;
        let writes = !self.buffer().is_empty() && self.fault.is_none();
        if writes {
            self.write_buffer(next_ids, space);
        }
        if self.fault.is_none() {
            self.waiting.drain(..).for_each(Share::done);
        }
        self.waiting.clear();
        if writes && self.fault.is_none() {
            space.refresh();
        }
    }

    /// Writes and syncs the buffer, also during a stall. The outcome shows in [`fault`](Writer::fault).
    pub(super) fn write_buffer(&mut self, next_ids: NextIds, space: &mut Space) {
        let mut outcome = self.write_frame(next_ids, false);
        let is_worth_retrying = match outcome {
            Err(Failure::Full(_)) => space.release_for_frames(),
            Err(Failure::Transient(_)) => true,
            _ => false,
        };
        if is_worth_retrying {
            outcome = self.write_frame(next_ids, false);
        }
        match outcome {
            Ok(()) => {
                self.is_sync_proven = self.buffer().len() == HEADER_BYTES;
                self.segment.advance();
                self.segment.shrink_to(2 * space.sizes().frame_bytes);
                self.fault = None;
            }
            Err(Failure::Full(error) | Failure::Transient(error) | Failure::Unreadable(error)) => {
                if self.fault.is_none() {
                    tracing::warn!("the store confirms nothing until it can write again: {error}");
                }
                self.fault = Some(Fault::Stalled(error));
            }
            Err(Failure::Fatal(error)) => self.stop(error),
        }
    }

    /// Writes the empty frame that marks a clean stop.
    pub(super) fn write_closing_frame(&mut self, next_ids: NextIds) -> Result<(), Failure> {
        self.write_frame(next_ids, true)
    }

    fn write_frame(&mut self, next_ids: NextIds, closed: bool) -> Result<(), Failure> {
        let outcome = self.segment.write(next_ids, closed).and_then(|()| self.segment.file().sync());
        if let Err(failure) = &outcome {
            // After a failed sync the system may show bytes that it will never write.
            let cut = self.segment.file().truncate(self.segment().bytes);
            if !matches!(failure, Failure::Fatal(_)) {
                cut.map_err(|failure| Failure::Fatal(failure.into()))?;
            }
        }
        outcome
    }

    pub(super) fn stop(&mut self, error: Error) {
        let advice = match error.kind() {
            ErrorKind::Damaged => "; stop the broker, and run `leveret store check` on its folder",
            _ => "",
        };
        tracing::error!("the store has stopped, and confirms nothing more: {error}{advice}");
        self.fault = Some(Fault::Stopped(error));
    }

    pub(super) fn release_unused_bodies(&mut self) {
        self.bodies.release_unused();
    }

    pub(super) fn release_memory(&mut self) {
        self.bodies = RecentBodies::default();
        self.segment.shrink_to(0);
    }
}
