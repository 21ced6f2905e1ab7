//! The bytes of one socket.

use std::io::{self, Read, Write};
use std::net::Shutdown;

use mio::net::TcpStream;

pub(super) struct Transport {
    pub(super) stream: TcpStream,
}

impl Transport {
    pub(super) fn plain(stream: TcpStream) -> Transport {
        Transport { stream }
    }

    /// Returns how much was read, zero at the end, and whether that was all that had arrived. A short
    /// read of a stream socket says so, which saves the call that would only report `WouldBlock`.
    #[inline]
    pub(super) fn read(&mut self, buffer: &mut [u8]) -> io::Result<(usize, bool)> {
        self.stream.read(buffer).map(|length| (length, length < buffer.len()))
    }

    #[inline]
    pub(super) fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.write(bytes)
    }

    /// Says that nothing more will be written.
    pub(super) fn finish(&mut self) -> io::Result<()> {
        self.stream.shutdown(Shutdown::Write)
    }
}
