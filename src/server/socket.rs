//! Moves bytes between one socket and its connection.
//!
//! Buffers belong to the loop. A socket keeps bytes of its own only while a frame is incomplete or its
//! peer is slow, so an idle connection has none.

use std::io;
use std::mem;

use mio::event::Event;

use super::transport::Transport;
use crate::amqp::{Connection, FRAME_MAX_BYTES};
use crate::engine::allowance::{Claim, HELD_INPUT};

/// The most that one read takes. Small enough that its messages are still in cache when they go out.
const READ_BYTES: usize = 256 << 10;
/// `READ_BYTES` is divided by the number of queues that a client publishes to, but not below this. That bounds the
/// copies that one read makes, and so how long the loop's other connections wait.
const MIN_FAN_OUT_READ_BYTES: usize = 40 << 10;
const _: () = assert!(MIN_FAN_OUT_READ_BYTES >= super::tls::MIN_READ_BYTES);
/// Deliveries are gathered up to this size for one write.
const WRITE_BYTES: usize = 256 << 10;
/// The same past the memory limit, since a slow client's output has to be kept.
const SHORT_WRITE_BYTES: usize = 16 << 10;
/// How many writes a connection gets before the loop moves on to the next.
const WRITES_AT_ONCE: usize = 4;
/// The loop keeps no output buffer that a large message has grown past this.
const KEPT_OUTPUT_BYTES: usize = 4 << 20;
/// A socket keeps this much room for incomplete frames, so that a stream of them allocates nothing.
const KEPT_INPUT_BYTES: usize = 4 << 10;

/// The buffers that all of a loop's sockets share.
pub(super) struct Buffers {
    input: Box<[u8]>,
    output: Vec<u8>,
}

/// One client: its transport, its AMQP connection, and the bytes and readiness between them.
pub(super) struct Socket {
    pub(super) connection: Connection,
    pub(super) transport: Transport,
    /// Bytes that were read, and that the connection has not consumed yet.
    unread: Vec<u8>,
    /// Present while `unread` may hold whole frames, because the connection paused its input. It counts their memory.
    paused_input: Option<Claim>,
    /// How much of the connection's output is written.
    written: usize,
    // The poll is edge-triggered, so readiness is remembered until a read or write shows that it is over.
    is_readable: bool,
    is_writable: bool,
    has_peer_closed: bool,
    is_input_over: bool,
    is_output_over: bool,
    is_deadline_reached: bool,
    /// Whether the connection has been closed because its TLS key is nearly used up.
    is_closing_for_key: bool,
    /// Whether the socket is in the loop's `run_queue`.
    pub(super) is_scheduled: bool,
    /// The deadline of this socket's entry in the loop's `timers`, or `u64::MAX` if it has none.
    pub(super) timer_ms: u64,
}

impl Default for Buffers {
    fn default() -> Buffers {
        Buffers { input: vec![0; READ_BYTES + FRAME_MAX_BYTES + 8].into(), output: Vec::new() }
    }
}

impl Socket {
    pub(super) fn new(connection: Connection, transport: Transport) -> Socket {
        Socket {
            connection,
            transport,
            unread: Vec::new(),
            paused_input: None,
            written: 0,
            is_readable: false,
            is_writable: true,
            has_peer_closed: false,
            is_input_over: false,
            is_output_over: false,
            is_deadline_reached: false,
            is_closing_for_key: false,
            is_scheduled: false,
            timer_ms: u64::MAX,
        }
    }

    #[inline]
    pub(super) fn on_event(&mut self, event: &Event) {
        self.has_peer_closed |= event.is_read_closed() || event.is_error();
        self.is_readable |= event.is_readable() || self.has_peer_closed || self.transport.has_unsent();
        self.is_writable |= (event.is_writable() || event.is_error()) && !self.is_output_over;
    }

    /// Notes that the connection's deadline has come. One more read is tried first, so that a loop which was
    /// held up does not take its own delay for the peer's silence. A write is tried too: progress in writing is
    /// a sign of life, and the poll reports room only once a third of the socket's buffer is free.
    pub(super) fn on_deadline(&mut self) {
        (self.timer_ms, self.is_deadline_reached) = (u64::MAX, true);
        self.is_readable |= !self.is_input_over;
        self.is_writable |= !self.is_output_over;
    }

    /// Reads once, and writes what there is. Returns true if there is more to do without a further event.
    #[inline]
    pub(super) fn serve(&mut self, buffers: &mut Buffers, now_ms: u64) -> bool {
        if self.connection.output().capacity() == 0 {
            mem::swap(self.connection.output(), &mut buffers.output);
        }
        self.read(&mut buffers.input, now_ms);
        if mem::take(&mut self.is_deadline_reached) {
            self.connection.tick(now_ms);
        }
        let was_output_over = self.is_output_over;
        let is_short = self.connection.is_short_of_memory();
        let write_bytes = if is_short { SHORT_WRITE_BYTES } else { WRITE_BYTES };
        let mut has_output = true;
        for _ in 0..WRITES_AT_ONCE {
            has_output = self.connection.poll(if self.is_writable { write_bytes } else { 0 }, now_ms);
            self.write();
            if self.transport.is_key_nearly_exhausted() && !self.is_closing_for_key {
                has_output = true;
                self.close_for_key();
            }
            if !(has_output && self.is_writable) {
                break;
            }
        }
        if self.connection.output().is_empty() {
            let spare = mem::take(self.connection.output());
            if (buffers.output.capacity()..=KEPT_OUTPUT_BYTES).contains(&spare.capacity()) {
                buffers.output = spare;
            }
        } else if is_short && !self.is_writable {
            self.connection.output().shrink_to_fit();
        }
        self.connection.report_unsent();
        // A connection that a failed write has ended needs another poll, to requeue its deliveries.
        let has_just_ended = self.is_output_over && !was_output_over;
        has_output
            || has_just_ended
            || ((self.is_readable || self.paused_input.is_some()) && self.connection.wants_input())
    }

    #[inline]
    fn read(&mut self, buffer: &mut [u8], now_ms: u64) {
        if !self.connection.wants_input() {
            // A connection that waits with no time limit is not read, so it would never see that the peer has closed.
            let is_login_late = self.is_deadline_reached && self.connection.is_checking_login();
            if self.has_peer_closed && (self.connection.is_blocked() || is_login_late) {
                self.end_input();
            }
            return;
        }
        if self.paused_input.is_some() {
            let taken = self.connection.receive(&self.unread, now_ms);
            self.unread.drain(..taken);
            return self.note_unread();
        }
        if !self.is_readable {
            return;
        }
        let kept = self.unread.len();
        // What is read may have to be kept, and past the memory limit for long.
        let most =
            if self.connection.is_short_of_memory() || !HELD_INPUT.has_room() { 0 } else { READ_BYTES };
        let room = (most / self.connection.fan_out().max(1)).max(MIN_FAN_OUT_READ_BYTES);
        match self.transport.read(&mut buffer[kept..kept + room], |facts| self.connection.secure(facts)) {
            Ok((0, _)) => self.end_input(),
            Ok((length, is_drained)) => {
                self.is_readable = !is_drained || self.has_peer_closed;
                buffer[..kept].copy_from_slice(&self.unread);
                let input = &buffer[..kept + length];
                let rest = &input[self.connection.receive(input, now_ms)..];
                if rest.is_empty() && self.unread.capacity() > KEPT_INPUT_BYTES {
                    self.unread = Vec::new();
                }
                rest.clone_into(&mut self.unread);
                self.note_unread();
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.is_readable = false,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(_) => self.end_input(),
        }
    }

    #[inline]
    fn note_unread(&mut self) {
        let has_frames = !self.unread.is_empty() && !self.connection.wants_input();
        self.paused_input = has_frames.then(|| HELD_INPUT.claim(self.unread.capacity()));
    }

    fn end_input(&mut self) {
        (self.is_readable, self.paused_input, self.has_peer_closed) = (false, None, false);
        self.is_input_over = true;
        self.connection.end_input();
    }

    #[inline]
    fn write(&mut self) {
        let before = self.written;
        while self.is_writable && !self.is_output_over && self.written < self.connection.output().len() {
            match self.transport.write(&self.connection.output()[self.written..]) {
                Ok(length) => self.written += length,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.is_writable = false,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => self.fail_output(&error),
            }
        }
        if self.is_output_over {
            self.written = self.connection.output().len();
        }
        if self.written > before {
            self.connection.sent(self.written - before);
        }
        let output = self.connection.output();
        if self.written == output.len() {
            output.clear();
            self.written = 0;
            let is_done = self.connection.is_hanging_up() && self.connection.output().is_empty();
            if is_done && !mem::replace(&mut self.is_output_over, true) {
                // A failure here also fails the next read, which ends the connection.
                drop(self.transport.finish());
            }
        } else if self.written > output.len() / 2 {
            output.drain(..mem::take(&mut self.written));
        }
    }

    /// Stops deliveries for good after a failed write, and ends the connection.
    #[cold]
    fn fail_output(&mut self, cause: &io::Error) {
        (self.is_output_over, self.is_writable) = (true, false);
        if !matches!(cause.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) {
            self.connection.lose(&format!("cannot write to its socket: {cause}"));
        } else if !self.is_input_over {
            // Nothing more can arrive after a reset. The acks and publishes that did are read first.
            (self.is_readable, self.has_peer_closed) = (true, true);
        }
    }

    /// Closes the connection in good order, so that no delivery is lost and the client reconnects.
    #[cold]
    fn close_for_key(&mut self) {
        self.is_closing_for_key = true;
        let peer = self.transport.peer_name();
        tracing::warn!(%peer, "closing a connection, as its TLS 1.2 key is used up; TLS 1.3 has no such limit");
        self.connection.stop();
    }
}
