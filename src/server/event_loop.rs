//! One thread's event loop: waits for sockets, wake-ups and deadlines, and serves the connections concerned.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use crossbeam_queue::SegQueue;
use mio::{Events, Interest, Poll, Token};
use slab::Slab;

use super::Shared;
use super::acceptor::Acceptor;
use super::socket::{Buffers, Socket};
use super::transport::Accepted;
use crate::amqp::Connection;
use crate::sync::{Latch, ReadyList};

const WAKE: Token = Token(usize::MAX);
pub(super) const LISTENERS: Token = Token(usize::MAX - 1);
/// The key on `ready` that means that the engine has posted a notice. Every other key is a socket's.
const NOTICE: usize = usize::MAX;
/// How long clients have to answer the close when the server stops.
const STOP_TIMEOUT_MS: u64 = 1000;
const EVENTS_AT_ONCE: usize = 256;

/// How other threads reach a loop.
pub(super) struct Mailbox {
    waker: mio::Waker,
    new_sockets: SegQueue<Accepted>,
    stopped: Latch<()>,
    /// Set once the loop has closed its connections, although their clients may not have answered yet.
    pub(super) has_closed: OnceLock<()>,
}

pub(super) struct EventLoop {
    poll: Poll,
    mailbox: Arc<Mailbox>,
    shared: Arc<Shared>,
    acceptor: Option<Acceptor>,
    sockets: Slab<Box<Socket>>,
    ready: ReadyList,
    woken: Vec<usize>,
    /// The keys of the sockets that have work to do.
    run_queue: VecDeque<usize>,
    /// Each socket's deadline and key. A deadline that moves later is not updated: it fires early, and is set
    /// again.
    timers: BTreeSet<(u64, usize)>,
    buffers: Buffers,
    started: Instant,
    now_ms: u64,
    /// When the remaining connections are dropped. `u64::MAX` until the server is told to stop.
    stop_deadline_ms: u64,
}

impl Mailbox {
    pub(super) fn new(poll: &Poll) -> io::Result<Arc<Mailbox>> {
        let waker = mio::Waker::new(poll.registry(), WAKE)?;
        Ok(Arc::new(Mailbox {
            waker,
            new_sockets: SegQueue::new(),
            stopped: Latch::default(),
            has_closed: OnceLock::new(),
        }))
    }

    pub(super) fn send_socket(self: &Arc<Mailbox>, accepted: Accepted) {
        self.new_sockets.push(accepted);
        self.wake_by_ref();
    }

    pub(super) fn stop(self: &Arc<Mailbox>) {
        self.stopped.set(());
        self.wake_by_ref();
    }
}

impl Wake for Mailbox {
    fn wake(self: Arc<Mailbox>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Mailbox>) {
        self.waker.wake().unwrap_or_else(|error| tracing::error!("cannot wake an event loop: {error}"));
    }
}

impl EventLoop {
    pub(super) fn new(
        poll: Poll,
        mailbox: Arc<Mailbox>,
        shared: Arc<Shared>,
        acceptor: Option<Acceptor>,
    ) -> EventLoop {
        EventLoop {
            poll,
            ready: ReadyList::new(Waker::from(Arc::clone(&mailbox))),
            mailbox,
            shared,
            acceptor,
            sockets: Slab::new(),
            woken: Vec::new(),
            run_queue: VecDeque::new(),
            timers: BTreeSet::new(),
            buffers: Buffers::default(),
            started: Instant::now(),
            now_ms: 0,
            stop_deadline_ms: u64::MAX,
        }
    }

    pub(super) fn run(mut self) {
        let on_notice = self.ready.waker(NOTICE);
        self.shared.core.notices.listen(&on_notice);
        let mut events = Events::with_capacity(EVENTS_AT_ONCE);
        while self.stop_deadline_ms == u64::MAX
            || (self.now_ms < self.stop_deadline_ms && !self.sockets.is_empty())
        {
            let timeout = self.timeout();
            match self.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    tracing::error!("an event loop has stopped: {error}");
                    break;
                }
                _ => self.run_once(&events),
            }
        }
        self.shared.core.notices.unlisten(&on_notice);
    }

    fn timeout(&mut self) -> Option<Duration> {
        if !self.run_queue.is_empty() || !self.ready.prepare_to_sleep() {
            return Some(Duration::ZERO);
        }
        let timer_ms = self.timers.first().map_or(u64::MAX, |(at_ms, _)| *at_ms);
        let next_ms = timer_ms
            .min(self.stop_deadline_ms)
            .min(self.acceptor.as_ref().map_or(u64::MAX, |acceptor| acceptor.next_accept_ms));
        (next_ms != u64::MAX).then(|| Duration::from_millis(next_ms.saturating_sub(self.now_ms)))
    }

    fn run_once(&mut self, events: &Events) {
        self.now_ms = self.started.elapsed().as_millis() as u64;
        // This also marks the loop as awake, so that its own work wakes it without a system call.
        self.take_wakes();
        let mut has_mail = false;
        for event in events {
            match event.token() {
                WAKE => has_mail = true,
                LISTENERS => self.acceptor.iter_mut().for_each(|acceptor| acceptor.next_accept_ms = 0),
                Token(key) => {
                    self.sockets.get_mut(key).into_iter().for_each(|socket| socket.on_event(event));
                    self.schedule(key);
                }
            }
        }
        if let Some(acceptor) =
            self.acceptor.as_mut().filter(|acceptor| acceptor.next_accept_ms <= self.now_ms)
        {
            acceptor.accept(self.now_ms);
        }
        self.run_timers();
        self.serve_scheduled();
        if has_mail {
            self.check_mailbox();
        }
        // Deliver what those reads have published, before the loop waits again.
        if self.take_wakes() {
            self.serve_scheduled();
        }
    }

    /// Schedules the sockets whose wakers have fired. Returns whether there were any.
    #[inline]
    fn take_wakes(&mut self) -> bool {
        self.ready.take(&mut self.woken);
        for at in 0..self.woken.len() {
            match self.woken[at] {
                NOTICE => self.for_all(Connection::review),
                key => self.schedule(key),
            }
        }
        self.woken.drain(..).len() > 0
    }

    fn for_all(&mut self, mut act: impl FnMut(&mut Connection)) {
        for (key, socket) in &mut self.sockets {
            act(&mut socket.connection);
            if !std::mem::replace(&mut socket.is_scheduled, true) {
                self.run_queue.push_back(key);
            }
        }
    }

    #[inline]
    fn schedule(&mut self, key: usize) {
        if self.sockets.get_mut(key).is_some_and(|socket| !std::mem::replace(&mut socket.is_scheduled, true))
        {
            self.run_queue.push_back(key);
        }
    }

    fn serve_scheduled(&mut self) {
        for _ in 0..self.run_queue.len() {
            let Some(key) = self.run_queue.pop_front() else { break };
            let Some(socket) = self.sockets.get_mut(key) else { continue };
            socket.is_scheduled = false;
            let served = catch_unwind(AssertUnwindSafe(|| socket.serve(&mut self.buffers, self.now_ms)));
            if served.is_err() || socket.connection.is_over() {
                self.remove(key);
                continue;
            }
            let deadline_ms = socket.connection.deadline_ms();
            if deadline_ms < socket.timer_ms {
                self.timers.remove(&(std::mem::replace(&mut socket.timer_ms, deadline_ms), key));
                self.timers.insert((deadline_ms, key));
            }
            if matches!(served, Ok(true)) {
                self.schedule(key);
            }
        }
    }

    fn remove(&mut self, key: usize) {
        let socket = self.sockets.remove(key);
        self.timers.remove(&(socket.timer_ms, key));
        self.shared.connections.sub(1);
        // A connection that has panicked may panic again while it requeues its deliveries.
        drop(catch_unwind(AssertUnwindSafe(|| drop(socket))));
    }

    fn run_timers(&mut self) {
        while let Some(&(at_ms, key)) = self.timers.first().filter(|(at_ms, _)| *at_ms <= self.now_ms) {
            self.timers.remove(&(at_ms, key));
            self.sockets[key].on_deadline();
            self.schedule(key);
        }
    }

    fn check_mailbox(&mut self) {
        if self.mailbox.stopped.get().is_some() && self.stop_deadline_ms == u64::MAX {
            (self.stop_deadline_ms, self.acceptor) = (self.now_ms + STOP_TIMEOUT_MS, None);
            self.for_all(Connection::stop);
            self.mailbox.has_closed.get_or_init(|| ());
        }
        while let Some(accepted) = self.mailbox.new_sockets.pop() {
            if self.stop_deadline_ms != u64::MAX || self.add_socket(accepted).is_err() {
                self.shared.connections.sub(1);
            }
        }
    }

    /// Registers a new socket and makes its connection. Fails if the peer has disconnected already.
    fn add_socket(&mut self, mut accepted: Accepted) -> io::Result<()> {
        let (key, peer) = (self.sockets.vacant_key(), accepted.take_peer()?);
        let mut transport = accepted.transport;
        transport.stream.set_nodelay(true)?;
        // TCP keepalive detects a dead peer that has turned heartbeats off.
        rustix::net::sockopt::set_socket_keepalive(&transport.stream, true)?;
        self.poll.registry().register(
            &mut transport.stream,
            Token(key),
            Interest::READABLE | Interest::WRITABLE,
        )?;
        let Shared { core, config, registry, .. } = &*self.shared;
        let connection = Connection::new(core, config, registry, peer, self.ready.waker(key), self.now_ms);
        self.sockets.insert(Box::new(Socket::new(connection, transport)));
        self.schedule(key);
        Ok(())
    }
}
