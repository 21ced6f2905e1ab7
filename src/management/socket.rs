//! Keeps a client from holding a socket for ever, and from losing its answer to an early close.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep, timeout};

/// How long a client that has its answer may pause before the socket is closed.
const LINGER_PAUSE: Duration = Duration::from_secs(5);

/// A stream whose write fails once it has made no progress for a while.
pub(super) struct WriteTimeout<S> {
    stream: S,
    limit: Duration,
    stalled: Option<Pin<Box<Sleep>>>,
}

impl<S> WriteTimeout<S> {
    pub(super) fn new(stream: S, limit: Duration) -> WriteTimeout<S> {
        WriteTimeout { stream, limit, stalled: None }
    }

    fn watch<T>(&mut self, context: &mut Context<'_>, write: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        if write.is_ready() {
            self.stalled = None;
            return write;
        }
        ready!(self.stalled.get_or_insert_with(|| Box::pin(sleep(self.limit))).as_mut().poll(context));
        Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, "the client has stopped reading")))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for WriteTimeout<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for WriteTimeout<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let write = Pin::new(&mut self.stream).poll_write(context, bytes);
        self.watch(context, write)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let write = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        self.watch(context, write)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

/// Ends the writing side, then reads and discards until the client closes, for at most `limit`.
///
/// Closing a socket with unread input resets it. A client that is still sending a refused body would
/// then see a broken pipe in place of the refusal.
pub(super) async fn linger(mut stream: impl AsyncRead + AsyncWrite + Unpin, limit: Duration) {
    let discard = async {
        drop(poll_fn(|context| Pin::new(&mut stream).poll_shutdown(context)).await);
        let mut scratch = vec![0; 16 << 10];
        loop {
            let mut buffer = ReadBuf::new(&mut scratch);
            let read = poll_fn(|context| Pin::new(&mut stream).poll_read(context, &mut buffer));
            if !matches!(timeout(LINGER_PAUSE, read).await, Ok(Ok(()))) || buffer.filled().is_empty() {
                return;
            }
        }
    };
    drop(timeout(limit, discard).await);
}

#[cfg(test)]
mod tests {
    use tokio::net::{TcpListener, TcpStream};

    use super::*;

    #[tokio::test]
    async fn a_write_to_a_client_that_does_not_read_times_out() -> io::Result<()> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let _client = TcpStream::connect(listener.local_addr()?).await?;
        let mut stream = WriteTimeout::new(listener.accept().await?.0, Duration::from_millis(1));
        let bytes = vec![0; 1 << 20];
        for _ in 0..1000 {
            if let Err(error) = poll_fn(|context| Pin::new(&mut stream).poll_write(context, &bytes)).await {
                assert_eq!(error.kind(), io::ErrorKind::TimedOut);
                return Ok(());
            }
        }
        panic!("the socket took a gigabyte that nobody read");
    }
}
