//! What carries a connection's bytes, and how another thread ends a wait for it.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::error::{Error, ErrorKind};
use crate::sync::Latch;

/// A stream of bytes that never blocks, with a descriptor that says when to try it again.
pub(crate) trait Transport: Read + Write + AsFd {
    /// The smallest buffer that it can read into.
    fn min_read_bytes(&self) -> usize {
        0
    }

    /// What to poll its descriptor for. A read follows any event other than `OUT`.
    fn interest(&self, wants_input: bool, has_output: bool) -> PollFlags {
        let mut wanted = PollFlags::empty();
        wanted.set(PollFlags::IN, wants_input);
        wanted.set(PollFlags::OUT, has_output);
        wanted
    }
}

impl Transport for TcpStream {}

/// Makes every wait that is given it, or a clone of it, fail with `Cancelled` from the moment of a cancel.
#[derive(Clone)]
pub(crate) struct Cancellation(Arc<Pipe>);

/// One byte is written at the cancel, and never read.
struct Pipe {
    reader: PipeReader,
    writer: PipeWriter,
    cancelled: Latch<()>,
}

impl Cancellation {
    pub(crate) fn new() -> io::Result<Cancellation> {
        let (reader, writer) = io::pipe()?;
        Ok(Cancellation(Arc::new(Pipe { reader, writer, cancelled: Latch::default() })))
    }

    pub(crate) fn cancel(&self) {
        if self.0.cancelled.set(()) {
            // An empty pipe whose reader is open takes a byte.
            _ = (&self.0.writer).write_all(&[0]);
        }
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.0.cancelled.get().is_some()
    }

    /// Waits for `time`, unless it is cancelled first.
    pub(crate) fn sleep(&self, time: Duration) -> Result<(), Error> {
        wait_for(None, Instant::now().checked_add(time), Some(self)).map(drop)
    }

    /// Gets an event at the cancel.
    pub(super) fn watch(&self) -> PollFd<'_> {
        PollFd::new(&self.0.reader, PollFlags::IN)
    }
}

pub(super) fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "it was stopped")
}

/// Waits until the descriptor is ready as its flags ask. Returns false if `deadline` comes first.
pub(crate) fn wait_for(
    descriptor: Option<(BorrowedFd<'_>, PollFlags)>,
    deadline: Option<Instant>,
    cancellation: Option<&Cancellation>,
) -> Result<bool, Error> {
    let watch = descriptor.map(|(descriptor, wanted)| PollFd::from_borrowed_fd(descriptor, wanted));
    let mut watches = Vec::from_iter(cancellation.map(Cancellation::watch).into_iter().chain(watch));
    loop {
        let left = deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now()));
        match (poll_once(&mut watches, left)?, left) {
            (true, _) if cancellation.is_some() && !watches[0].revents().is_empty() => {
                return Err(cancelled());
            }
            (true, _) => return Ok(true),
            (false, Duration::ZERO) => return Ok(false),
            (false, _) => {}
        }
    }
}

/// Returns whether any of `watches` has an event within `timeout`. A signal ends the wait early.
#[inline]
pub(super) fn poll_once(watches: &mut [PollFd<'_>], timeout: Duration) -> Result<bool, Error> {
    match poll(watches, Timespec::try_from(timeout).ok().as_ref()) {
        Ok(0) | Err(Errno::INTR) => Ok(false),
        Ok(_) => Ok(true),
        Err(cause) => Err(Error::io("cannot wait for the network", &cause.into())),
    }
}
