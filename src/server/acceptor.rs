//! Accepts connections, up to a limit, and hands them to the event loops round robin.

use std::io;
use std::sync::Arc;

use mio::net::TcpListener;
use mio::{Interest, Poll};

use super::event_loop::{LISTENERS, Mailbox};
use super::tls::Tls;
use super::transport::Accepted;
use super::{Listener, Shared};
use crate::sync::Counter;

/// How many sockets past the connection limit are accepted so that AMQP can refuse them. Any more are just
/// closed.
const SURPLUS_SOCKETS: u64 = 16;
/// How many connections are accepted before the loop goes back to its open ones.
const ACCEPTS_AT_ONCE: usize = 64;
/// The pause after a failure, such as having no descriptor left.
const RETRY_MS: u64 = 100;
const WARNING_INTERVAL_MS: u64 = 10_000;

/// Hands connections to the loops, from any thread.
pub(super) struct Dealer {
    pub(super) mailboxes: Vec<Arc<Mailbox>>,
    shared: Arc<Shared>,
    dealt: Counter,
}

pub(super) struct Acceptor {
    listeners: Vec<(TcpListener, Option<Tls>)>,
    dealer: Arc<Dealer>,
    /// When to accept without waiting for an event. The poll is edge-triggered, so an undrained listener gets no
    /// more.
    pub(super) next_accept_ms: u64,
    next_warning_ms: u64,
}

impl Dealer {
    pub(super) fn new(mailboxes: Vec<Arc<Mailbox>>, shared: &Arc<Shared>) -> Dealer {
        Dealer { mailboxes, shared: Arc::clone(shared), dealt: Counter::default() }
    }

    /// Closes the socket if there are too many, and then returns the limit.
    pub(super) fn deal(&self, accepted: Accepted) -> Result<(), u64> {
        let limit = self.shared.config.max_connections;
        if self.shared.connections.get() >= limit + SURPLUS_SOCKETS {
            return Err(limit);
        }
        self.shared.connections.add(1);
        self.mailboxes[self.dealt.add(1) as usize % self.mailboxes.len()].send_socket(accepted);
        Ok(())
    }
}

impl Acceptor {
    pub(super) fn new(listeners: Vec<Listener>, poll: &Poll, dealer: &Arc<Dealer>) -> io::Result<Acceptor> {
        let mut listeners: Vec<_> = listeners
            .into_iter()
            .map(|Listener { socket, tls, .. }| (TcpListener::from_std(socket), tls))
            .collect();
        listeners.iter_mut().try_for_each(|(listener, _)| {
            poll.registry().register(listener, LISTENERS, Interest::READABLE)
        })?;
        Ok(Acceptor { listeners, dealer: Arc::clone(dealer), next_accept_ms: u64::MAX, next_warning_ms: 0 })
    }

    pub(super) fn accept(&mut self, now_ms: u64) {
        self.next_accept_ms = u64::MAX;
        for index in 0..self.listeners.len() {
            let next_accept_ms = self.accept_from(index, now_ms);
            self.next_accept_ms = self.next_accept_ms.min(next_accept_ms);
        }
    }

    /// Accepts from one listener. Returns when to try again, or `u64::MAX` if it is drained.
    fn accept_from(&mut self, index: usize, now_ms: u64) -> u64 {
        for _ in 0..ACCEPTS_AT_ONCE {
            let (listener, tls) = &self.listeners[index];
            let accepted = listener.accept().and_then(|(stream, _)| Accepted::new(stream, tls.as_ref()));
            match accepted.map(|accepted| self.dealer.deal(accepted)) {
                Ok(Ok(())) => {}
                Ok(Err(limit)) => self.warn_rate_limited(
                    now_ms,
                    format_args!(
                        "there are {limit}, which is the limit; raise it, and the limit on open files"
                    ),
                ),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return u64::MAX,
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::ConnectionAborted | io::ErrorKind::Interrupted
                    ) => {}
                Err(error) => {
                    self.warn_rate_limited(now_ms, format_args!("{error}"));
                    return now_ms + RETRY_MS;
                }
            }
        }
        now_ms
    }

    fn warn_rate_limited(&mut self, now_ms: u64, why: std::fmt::Arguments<'_>) {
        if now_ms >= self.next_warning_ms {
            self.next_warning_ms = now_ms + WARNING_INTERVAL_MS;
            tracing::warn!("cannot accept connections: {why}");
        }
    }
}
