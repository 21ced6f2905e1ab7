//! A connection to this broker with no socket: the server's state machine, run on the client's thread.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;

use crate::amqp::{self, Config};
use crate::client::{Transport, wait_for};
use crate::engine::Core;
use crate::engine::access::User;
use crate::session::{Peer, Registry};
use crate::sync::{Counter, ReadyList};

/// The keys of the two wakers: the connection's own, and the one for the engine's notices.
const CONNECTION: usize = 0;
const NOTICE: usize = 1;
/// How long a drop waits for the queues to take back what the connection held.
const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(2);

static OPENED: Counter = Counter::new(0);

pub(super) struct Local {
    server: amqp::Connection,
    core: Arc<Core>,
    doorbell: Arc<Doorbell>,
    ready: ReadyList,
    woken: Vec<usize>,
    on_notice: Waker,
    opened_at: Instant,
}

/// A waker that makes a descriptor readable.
struct Doorbell {
    reader: UnixStream,
    writer: UnixStream,
}

impl Local {
    /// With a `user`, the client is logged in as that user whatever it sends. Heartbeats must be turned off.
    pub(super) fn new(
        core: &Arc<Core>,
        registry: &Arc<Registry>,
        user: Option<Arc<User>>,
    ) -> io::Result<Local> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        let doorbell = Arc::new(Doorbell { reader, writer });
        let ready = ReadyList::new(Arc::clone(&doorbell).into());
        let config = Arc::new(Config::default());
        let mut server =
            amqp::Connection::new(core, &config, registry, new_peer(), ready.waker(CONNECTION), 0);
        user.into_iter().for_each(|user| server.vouch_for(user));
        let on_notice = ready.waker(NOTICE);
        core.notices.listen(&on_notice);
        let (core, woken) = (Arc::clone(core), Vec::new());
        Ok(Local { server, core, doorbell, ready, woken, on_notice, opened_at: Instant::now() })
    }

    fn now_ms(&self) -> u64 {
        self.opened_at.elapsed().as_millis() as u64
    }
}

/// Connections are listed by their addresses, so each gets its own, which no socket can have.
fn new_peer() -> Peer {
    let number = OPENED.add(1);
    let host = Ipv4Addr::new(127, (number >> 24) as u8, (number >> 16) as u8, 1);
    let (remote, local) = ((host, number as u16).into(), SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)));
    Peer { remote, local, tls: None }
}

impl Transport for Local {
    /// A write that was refused can succeed only after the server has been woken, which a read follows.
    fn interest(&self, wants_input: bool, _has_output: bool) -> PollFlags {
        if wants_input { PollFlags::IN } else { PollFlags::empty() }
    }
}

impl Read for Local {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.doorbell.silence();
        self.ready.take(&mut self.woken);
        if self.woken.drain(..).any(|key| key == NOTICE) {
            self.server.review();
        }
        let has_more = self.server.poll(buffer.len(), self.now_ms());
        let output = self.server.output();
        let count = output.len().min(buffer.len());
        buffer[..count].copy_from_slice(&output[..count]);
        output.drain(..count);
        if output.is_empty() && !has_more {
            // An idle shovel keeps no buffer.
            *output = Vec::new();
        }
        self.server.sent(count);
        self.server.report_unsent();
        // After output the server may have more to do, or may be about to hang up.
        if has_more || count > 0 || !self.ready.prepare_to_sleep() {
            self.doorbell.ring();
        }
        if count > 0 || self.server.is_hanging_up() {
            Ok(count)
        } else {
            Err(io::ErrorKind::WouldBlock.into())
        }
    }
}

impl Write for Local {
    /// Takes only whole frames.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = if self.server.wants_input() { self.server.receive(bytes, self.now_ms()) } else { 0 };
        if count == 0 {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        // Acks must reach their queues even while the client is not reading.
        self.server.poll(0, self.now_ms());
        self.doorbell.ring();
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsFd for Local {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.reader.as_fd()
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        self.core.notices.unlisten(&self.on_notice);
        self.server.stop();
        self.server.end_input();
        let (deadline, mut discarded) = (Instant::now() + TEARDOWN_TIMEOUT, [0; 4096]);
        while {
            _ = self.read(&mut discarded);
            !self.server.is_over()
        } && Instant::now() < deadline
        {
            _ = wait_for(Some((self.as_fd(), PollFlags::IN)), Some(deadline), None);
        }
    }
}

impl Doorbell {
    fn ring(&self) {
        // A socket that is too full for one more byte is readable already.
        _ = (&self.writer).write(&[0]);
    }

    fn silence(&self) {
        // Any rings beyond these cause one more read, which does no harm.
        _ = (&self.reader).read(&mut [0; 256]);
    }
}

impl Wake for Doorbell {
    fn wake(self: Arc<Doorbell>) {
        self.ring();
    }

    fn wake_by_ref(self: &Arc<Doorbell>) {
        self.ring();
    }
}
