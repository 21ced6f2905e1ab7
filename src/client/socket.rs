//! A socket that never blocks, with a buffer each way.
//!
//! A failure is stored rather than returned, because the input that came before it usually gives the
//! reason, and has to be handled first.

use std::io::{self, Read, Write};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use smallvec::SmallVec;

use super::transport::{Cancellation, Transport, cancelled, poll_once};
use crate::error::Error;

/// The input buffer starts small, as there may be thousands, and doubles whenever a read fills it.
const FIRST_INPUT_BYTES: usize = 4096;
/// Past this size the input buffer grows only if more than half of it is unconsumed.
const SOFT_MAX_INPUT_BYTES: usize = 256 << 10;
const INLINE_SOCKETS: usize = 16;

pub(crate) struct BufferedSocket {
    transport: Box<dyn Transport>,
    pub(super) cancellation: Option<Cancellation>,
    /// What has been read and not consumed is `input[start..end]`.
    input: Vec<u8>,
    start: usize,
    end: usize,
    /// What has not been written is `output[written..]`.
    output: Vec<u8>,
    written: usize,
    failure: Option<io::Error>,
    /// Whether a write has failed. Later output is dropped, so that the peer never reads past a gap.
    is_output_over: bool,
    /// Set by every read that brings bytes, and cleared by whoever checks heartbeats.
    pub(super) has_received: bool,
    /// Stops reading, so that the peer stops sending.
    pub(crate) paused: bool,
}

/// Flushes each socket, waits up to `timeout` for any to be ready, and reads once from those
/// that are. A signal ends the wait early. The sockets that have a cancellation must share one.
pub(crate) fn poll_sockets(
    sockets: &mut [impl AsMut<BufferedSocket>],
    timeout: Duration,
) -> Result<(), Error> {
    let mut watches: SmallVec<[PollFd<'_>; INLINE_SOCKETS]> = SmallVec::new();
    let (count, mut cancellation) = (sockets.len(), None);
    for socket in sockets.iter_mut().map(AsMut::as_mut) {
        socket.flush();
        let wanted = socket.transport.interest(!socket.paused, socket.unwritten_bytes() > 0);
        watches.push(PollFd::new(&socket.transport, wanted));
        cancellation = cancellation.or(socket.cancellation.as_ref());
    }
    watches.extend(cancellation.map(Cancellation::watch));
    if !poll_once(&mut watches, timeout)? {
        return Ok(());
    }
    if watches.get(count).is_some_and(|cancel| !cancel.revents().is_empty()) {
        return Err(cancelled());
    }
    let readable: SmallVec<[bool; INLINE_SOCKETS]> =
        watches.into_iter().map(|watch| !watch.revents().difference(PollFlags::OUT).is_empty()).collect();
    for (socket, _) in sockets.iter_mut().zip(readable).filter(|(_, readable)| *readable) {
        socket.as_mut().fill();
    }
    Ok(())
}

impl BufferedSocket {
    pub(crate) fn over(transport: Box<dyn Transport>) -> BufferedSocket {
        BufferedSocket {
            transport,
            cancellation: None,
            input: vec![0; FIRST_INPUT_BYTES],
            start: 0,
            end: 0,
            output: Vec::new(),
            written: 0,
            failure: None,
            is_output_over: false,
            has_received: false,
            paused: false,
        }
    }

    /// What has been read and not consumed, and the buffer to append to.
    #[inline]
    pub(crate) fn buffers(&mut self) -> (&[u8], &mut Vec<u8>) {
        (&self.input[self.start..self.end], &mut self.output)
    }

    pub(crate) fn consume(&mut self, bytes: usize) {
        self.start += bytes;
        debug_assert!(self.start <= self.end);
    }

    pub(crate) fn unwritten_bytes(&self) -> usize {
        self.output.len() - self.written
    }

    /// Why nothing more will be read.
    pub(crate) fn failure(&self) -> Option<&io::Error> {
        self.failure.as_ref()
    }

    /// Writes as much as the socket takes now.
    pub(crate) fn flush(&mut self) {
        if self.unwritten_bytes() == 0 {
            return;
        }
        let unwritten = &self.output[self.written..];
        let outcome = if self.is_output_over { Ok(unwritten.len()) } else { self.transport.write(unwritten) };
        match outcome {
            Ok(count) => self.written += count,
            Err(cause) if is_retryable(&cause) => {}
            Err(cause) => {
                // If the socket is dead, a read will find that out once it has had what the peer sent before.
                if !matches!(cause.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) {
                    self.failure = Some(cause);
                }
                (self.written, self.is_output_over) = (self.output.len(), true);
            }
        }
        if self.written >= self.unwritten_bytes() {
            self.output.drain(..self.written);
            self.written = 0;
        }
    }

    /// Reads once, and returns how many bytes came.
    pub(crate) fn fill(&mut self) -> usize {
        let was_filled = self.end == self.input.len();
        if self.start > 0 {
            self.input.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if was_filled && (self.input.len() < SOFT_MAX_INPUT_BYTES || self.end > self.input.len() / 2) {
            self.input.resize(self.input.len() * 2, 0);
        }
        self.input.resize(self.input.len().max(self.end + self.transport.min_read_bytes()), 0);
        match self.transport.read(&mut self.input[self.end..]) {
            Ok(0) => self.failure = Some(io::Error::other("it hung up")),
            Ok(count) => {
                (self.end, self.has_received) = (self.end + count, true);
                return count;
            }
            Err(cause) if is_retryable(&cause) => {}
            Err(cause) => self.failure = Some(cause),
        }
        0
    }
}

fn is_retryable(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

impl AsMut<BufferedSocket> for BufferedSocket {
    fn as_mut(&mut self) -> &mut BufferedSocket {
        self
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::OwnedFd;

    use super::*;

    #[test]
    fn a_failed_write_is_reported_and_nothing_is_sent_after_it() -> io::Result<()> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let mut socket = BufferedSocket::over(Box::new(TcpStream::connect(listener.local_addr()?)?));
        let mut other: Box<dyn Transport> =
            Box::new(TcpStream::from(OwnedFd::from(std::fs::File::open("/dev/null")?)));

        for text in ["sent", "failed", "past the gap"] {
            socket.buffers().1.extend(text.bytes());
            socket.flush();
            std::mem::swap(&mut socket.transport, &mut other);
        }

        assert!(socket.failure().is_some());
        drop((socket, other));
        assert_eq!(io::read_to_string(listener.accept()?.0)?, "sent");
        Ok(())
    }
}
