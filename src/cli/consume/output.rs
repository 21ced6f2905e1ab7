//! Standard output, and how many of the records given to it have safely left this process.
//!
//! | Output | A record is taken once |
//! | --- | --- |
//! | A pipe | The reader has read all of it |
//! | A file | It has been synced |
//! | Anything else | It has been written |
//!
//! A pipe holds one record at a time. So a reader that fills a buffer and then exits, as `head` does,
//! cannot throw away records that it never looked at.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionread};

/// The most that a writable pipe takes without blocking.
const PIPE_WRITE_BYTES: usize = 4096;
/// How often to look at a pipe that cannot signal that it has been emptied.
const RECHECK: Duration = Duration::from_micros(200);

pub(super) struct Output {
    file: File,
    kind: Kind,
    /// The records that have not been taken, and their total length.
    pending: VecDeque<Vec<u8>>,
    pending_bytes: usize,
    /// How much of the first pending record has been written to a pipe.
    written: usize,
    taken: u64,
}

enum Kind {
    /// With the capacity to restore, if it was changed.
    Pipe(Option<usize>),
    File,
    Other,
}

impl Output {
    pub(super) fn stdout() -> io::Result<Output> {
        let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let kind = match file.metadata()?.file_type() {
            // A pipe of one page is writable only when it is empty, so `poll` can wait for the reader.
            kind if kind.is_fifo() => Kind::Pipe(resize_pipe(&file, PIPE_WRITE_BYTES)),
            kind if kind.is_file() => Kind::File,
            _ => Kind::Other,
        };
        Ok(Output { file, kind, pending: VecDeque::new(), pending_bytes: 0, written: 0, taken: 0 })
    }

    pub(super) fn is_pipe(&self) -> bool {
        matches!(self.kind, Kind::Pipe(_))
    }

    pub(super) fn push(&mut self, record: Vec<u8>) {
        self.pending_bytes += record.len();
        self.pending.push_back(record);
    }

    /// How many records have been taken so far.
    pub(super) fn taken(&self) -> u64 {
        self.taken
    }

    pub(super) fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub(super) fn pending_bytes(&self) -> usize {
        self.pending_bytes
    }

    /// Whether stopping now would leave the reader with part of a record.
    pub(super) fn is_mid_record(&self) -> bool {
        self.written > 0 && self.pending.front().is_some_and(|record| self.written < record.len())
    }

    /// Forgets the records of which nothing has been written.
    pub(super) fn drop_unwritten(&mut self) {
        self.pending.truncate(usize::from(self.written > 0));
        self.pending_bytes = self.pending.iter().map(Vec::len).sum();
    }

    /// Whether the output is a pipe whose reader has closed it.
    pub(super) fn has_lost_reader(&self) -> bool {
        self.is_pipe() && self.poll(Duration::ZERO).is_ok_and(|events| events.contains(PollFlags::ERR))
    }

    /// Hands over the pending records. A pipe's reader is given until `deadline`. After a failure none
    /// is pending.
    pub(super) fn flush(&mut self, deadline: Instant) -> io::Result<()> {
        let outcome = if self.is_pipe() { self.feed_pipe(deadline) } else { self.write_all() };
        if outcome.is_err() {
            self.written = 0;
            self.drop_unwritten();
        }
        outcome
    }

    fn write_all(&mut self) -> io::Result<()> {
        if self.has_pending() {
            self.file.write_all(&self.pending.make_contiguous().concat())?;
            if matches!(self.kind, Kind::File) {
                self.file.sync_data()?;
            }
            self.taken += self.pending.len() as u64;
            self.drop_unwritten();
        }
        Ok(())
    }

    fn feed_pipe(&mut self, deadline: Instant) -> io::Result<()> {
        while let Some(record) = self.pending.front()
            && let Some(patience) = deadline.checked_duration_since(Instant::now())
        {
            let events = self.poll(patience)?;
            let unwritten = &record[self.written..];
            // A pipe keeps what is unread even after its reader has gone.
            if unwritten.is_empty() && ioctl_fionread(&self.file)? == 0 {
                self.pending_bytes -= record.len();
                self.pending.pop_front();
                self.written = 0;
                self.taken += 1;
            } else if events.intersects(PollFlags::ERR | PollFlags::HUP) {
                return Err(io::Error::new(io::ErrorKind::BrokenPipe, "its reader has gone"));
            } else if events.contains(PollFlags::OUT) && unwritten.is_empty() {
                std::thread::sleep(RECHECK);
            } else if events.contains(PollFlags::OUT) {
                self.written += self.file.write(&unwritten[..unwritten.len().min(PIPE_WRITE_BYTES)])?;
            }
        }
        Ok(())
    }

    /// Waits up to `timeout` for the output to be writable or broken.
    fn poll(&self, timeout: Duration) -> io::Result<PollFlags> {
        let mut watched = [PollFd::new(&self.file, PollFlags::OUT)];
        match poll(&mut watched, Timespec::try_from(timeout).ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(watched[0].revents()),
            Err(cause) => Err(cause.into()),
        }
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if let Kind::Pipe(Some(capacity)) = self.kind {
            resize_pipe(&self.file, capacity);
        }
    }
}

/// Returns the capacity that the pipe had, if it could be changed.
#[cfg(target_os = "linux")]
fn resize_pipe(pipe: &File, capacity: usize) -> Option<usize> {
    let before = rustix::pipe::fcntl_getpipe_size(pipe).ok()?;
    rustix::pipe::fcntl_setpipe_size(pipe, capacity).ok().map(|_| before)
}

#[cfg(not(target_os = "linux"))]
fn resize_pipe(_: &File, _: usize) -> Option<usize> {
    None
}
