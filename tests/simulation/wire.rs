//! What a loop and a socket are to one connection. It polls only when a loop would, so a lost wake-up stalls.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Wake;

use leveret::internals::amqp::{Config, Connection, Peer};

use crate::broker::Broker;

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Woken>) {
        self.0.store(true, Relaxed);
    }
}

pub struct Wire {
    connection: Connection,
    woken: Arc<Woken>,
    notices: u64,
    /// Written by the client, and still on its way.
    pub flying: Vec<u8>,
    /// Arrived, and not taken by the connection.
    unread: Vec<u8>,
    /// Whether `unread` may hold a whole frame.
    has_backlog: bool,
    pub arrived_bytes: usize,
    pub is_cut: bool,
    is_input_over: bool,
    /// Whether the socket had no room at the last poll, so that it will signal again.
    was_full: bool,
}

impl Wire {
    pub fn new(broker: &Broker, now_ms: u64) -> Wire {
        let (woken, address) = (Arc::<Woken>::default(), ([127, 0, 0, 1], 5672).into());
        let peer = Peer { remote: address, local: address, tls: None };
        let config = Arc::new(Config { handshake_timeout: std::time::Duration::MAX, ..Config::default() });
        let waker = woken.clone().into();
        Wire {
            connection: Connection::new(broker.engine.core(), &config, &broker.registry, peer, waker, now_ms),
            woken,
            notices: broker.engine.notices.count(),
            flying: Vec::new(),
            unread: Vec::new(),
            has_backlog: false,
            arrived_bytes: 0,
            is_cut: false,
            is_input_over: false,
            was_full: false,
        }
    }

    /// Lets up to `bytes` arrive.
    pub fn carry(&mut self, bytes: usize) {
        let bytes = bytes.min(self.flying.len());
        self.unread.extend(self.flying.drain(..bytes));
        self.arrived_bytes += bytes;
        self.has_backlog |= bytes > 0;
    }

    pub fn is_over(&self) -> bool {
        self.connection.is_over()
    }

    /// Gives the connection a turn if it is due one, and returns what it wrote.
    pub fn serve(&mut self, broker: &Broker, room_bytes: usize, now_ms: u64) -> Option<Vec<u8>> {
        let mut is_due =
            self.woken.0.swap(false, Relaxed) | std::mem::replace(&mut self.was_full, room_bytes == 0);
        let notices = broker.engine.notices.count();
        if std::mem::replace(&mut self.notices, notices) != notices {
            self.connection.review();
            is_due = true;
        }
        if self.connection.deadline_ms() <= now_ms {
            self.connection.tick(now_ms);
            is_due = true;
        }
        let wants_input = self.connection.wants_input();
        if self.has_backlog && wants_input {
            let taken = self.connection.receive(&self.unread, now_ms);
            self.unread.drain(..taken);
            self.has_backlog = !self.unread.is_empty() && !self.connection.wants_input();
            is_due = true;
        } else if self.is_cut && !self.is_input_over && (wants_input || self.connection.is_blocked()) {
            self.connection.end_input();
            (self.is_input_over, self.has_backlog, is_due) = (true, false, true);
        }
        if !is_due {
            return None;
        }
        self.woken.0.fetch_or(self.connection.poll(room_bytes, now_ms), Relaxed);
        let output = std::mem::take(self.connection.output());
        self.connection.sent(output.len());
        Some(output)
    }
}
