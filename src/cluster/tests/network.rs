//! Connections between the simulated hosts. As with TCP, a cut holds bytes back and loses none of them.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::sync::lock;

/// A writer waits while this much has not been read.
const BUFFER_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Network {
    pipes: Vec<Arc<Mutex<Pipe>>>,
    /// From which host to which nothing gets through.
    pub cuts: BTreeSet<(usize, usize)>,
    /// The hosts that have no power, and so do not even say that their connections have ended.
    pub dark: BTreeSet<usize>,
    /// A host whose connections bring it only so many bytes at a time.
    pub trickle: Option<(usize, usize)>,
}

/// One direction of a connection.
#[derive(Default)]
struct Pipe {
    hosts: (usize, usize),
    bytes: VecDeque<u8>,
    /// How many of those have arrived.
    arrived: usize,
    is_closed: bool,
    has_close_arrived: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

pub struct Socket {
    incoming: Arc<Mutex<Pipe>>,
    outgoing: Arc<Mutex<Pipe>>,
}

impl Network {
    pub fn reaches(&self, from: usize, to: usize) -> bool {
        !self.cuts.contains(&(from, to)) && !self.dark.contains(&from) && !self.dark.contains(&to)
    }

    /// The caller's end, and the other.
    pub fn connect(&mut self, from: usize, to: usize) -> (Socket, Socket) {
        let [out, back] =
            [(from, to), (to, from)].map(|hosts| Arc::new(Mutex::new(Pipe { hosts, ..Pipe::default() })));
        self.pipes.extend([Arc::clone(&out), Arc::clone(&back)]);
        (
            Socket { incoming: Arc::clone(&back), outgoing: Arc::clone(&out) },
            Socket { incoming: out, outgoing: back },
        )
    }

    /// Lets what has been written arrive: mostly all of it, and now and then a part.
    pub fn deliver(&mut self) {
        self.pipes.retain(|pipe| Arc::strong_count(pipe) > 1);
        for pipe in &self.pipes {
            let mut pipe = lock(pipe);
            let (flying, is_closing) =
                (pipe.bytes.len() - pipe.arrived, pipe.is_closed && !pipe.has_close_arrived);
            if (flying > 0 || is_closing) && self.reaches(pipe.hosts.0, pipe.hosts.1) {
                let most = self.trickle.filter(|(host, _)| *host == pipe.hosts.1).map(|(_, bytes)| bytes);
                let flying = flying.min(most.unwrap_or(usize::MAX));
                pipe.arrived += if fastrand::u8(..10) == 0 { fastrand::usize(..=flying) } else { flying };
                pipe.has_close_arrived = pipe.is_closed && pipe.arrived == pipe.bytes.len();
                pipe.reader.take().into_iter().for_each(Waker::wake);
            }
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut pipe = lock(&self.incoming);
        if pipe.arrived == 0 && !pipe.has_close_arrived {
            pipe.reader = Some(context.waker().clone());
            return Poll::Pending;
        }
        let (front, _) = pipe.bytes.as_slices();
        let length = front.len().min(pipe.arrived).min(buffer.remaining());
        buffer.put_slice(&front[..length]);
        pipe.bytes.drain(..length);
        pipe.arrived -= length;
        pipe.writer.take().into_iter().for_each(Waker::wake);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if lock(&self.incoming).has_close_arrived {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        let mut pipe = lock(&self.outgoing);
        if pipe.bytes.len() >= BUFFER_BYTES {
            pipe.writer = Some(context.waker().clone());
            return Poll::Pending;
        }
        pipe.bytes.extend(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        lock(&self.outgoing).is_closed = true;
        Poll::Ready(Ok(()))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        lock(&self.outgoing).is_closed = true;
    }
}
