//! One connection, from its first byte to its last: its phases, its heartbeats and its close.
//!
//! Its owner calls [`receive`](Connection::receive) with what the socket gave, [`poll`](Connection::poll)
//! after that and after each wake, and [`tick`](Connection::tick) at the deadline, and writes out the
//! [`output`](Connection::output).

mod credential;
mod handshake;
mod running;

use std::sync::Arc;
use std::task::{Context, Waker};

use handshake::Handshake;
use running::Running;

use super::Config;
use super::codec::{Frame, FrameKind, Method, ReplyCode, put_heartbeat};
use super::fault::Fault;
use super::wire::{Client, Wire};
use crate::engine::Core;
use crate::session::{Peer, Pending, Registry, TlsFacts, WakeKey};
use crate::sync::{Gauge, ReadyList};

/// How long a peer has to answer a close, and then to hang up.
const CLOSE_TIMEOUT_MS: u64 = 3000;

/// The state machine of one AMQP connection: bytes and time in, bytes out.
pub struct Connection {
    phase: Phase,
    wire: Wire,
    /// The memory of the output that waits for the socket.
    gauge: Gauge,
    core: Arc<Core>,
    registry: Arc<Registry>,
    peer: Peer,
    /// Wakes the connection itself, and no channel.
    waker: Waker,
    /// The [`WakeKey`]s that the next poll has to look at.
    keys: Vec<usize>,
    /// Ends once the queues have taken back all that the connection held.
    teardown: Option<Pending<()>>,
    /// When the handshake or the close has taken too long.
    deadline_ms: u64,
    heartbeat_ms: u64,
    received_ms: u64,
    sent_ms: u64,
    /// Whether the peer will send no more.
    is_input_over: bool,
}

enum Phase {
    Handshake(Box<Handshake>),
    Running(Box<Running>),
    /// The server has sent a close, and waits for the answer.
    Closing,
    /// The client has sent a close, which is answered after the teardown.
    Leaving,
    /// The client's close is answered, and it is for the client to hang up. Go's client takes an end of input
    /// right behind the answer for a failure.
    Left,
    /// Nothing more will be sent. Input is dropped until the peer hangs up, so that no reset keeps it from
    /// reading the last frames.
    HangingUp,
    Over,
}

impl Connection {
    /// A connection that has received nothing. `waker` is woken when it needs a [`poll`](Connection::poll).
    pub fn new(
        core: &Arc<Core>,
        config: &Arc<Config>,
        registry: &Arc<Registry>,
        peer: Peer,
        waker: Waker,
        now_ms: u64,
    ) -> Connection {
        let ready = ReadyList::new(waker);
        let handshake = Box::new(Handshake::new(config));
        Connection {
            deadline_ms: handshake.deadline_ms(now_ms),
            phase: Phase::Handshake(handshake),
            waker: ready.waker(WakeKey::Channel(0).into()),
            wire: Wire {
                out: Vec::new(),
                large: None,
                meter: Arc::clone(&core.services.meter),
                frame_max: super::FRAME_MAX_BYTES,
                ready,
                now_ms,
                answer_bytes: 0,
                timers: Vec::new(),
                client: Client::default(),
            },
            gauge: Gauge::new(&core.services.meter),
            core: Arc::clone(core),
            registry: Arc::clone(registry),
            peer,
            keys: Vec::new(),
            teardown: None,
            heartbeat_ms: 0,
            received_ms: now_ms,
            sent_ms: now_ms,
            is_input_over: false,
        }
    }

    /// Tells what the TLS handshake agreed on. Comes before any input.
    pub fn secure(&mut self, facts: TlsFacts) {
        self.peer.tls = Some(facts);
    }

    /// What is to be written next. The owner removes what it has written, and calls [`sent`](Connection::sent).
    /// A large body comes in pieces, so more may be there once this has been emptied.
    #[inline]
    pub fn output(&mut self) -> &mut Vec<u8> {
        self.wire.front()
    }

    /// Counts the output that the socket has not taken against the memory limit. Call it after writing.
    #[inline]
    pub fn report_unsent(&mut self) {
        let spare_bytes = self.output().spare_capacity_mut().len();
        let metered_bytes = self.wire.large.as_ref().map_or(0, |large| large.metered_bytes);
        self.gauge.set((self.wire.unsent_bytes() + spare_bytes - metered_bytes) as u64);
    }

    /// Whether the engine is past its memory limit, so that little output should be gathered.
    #[inline]
    pub fn is_short_of_memory(&self) -> bool {
        self.wire.meter.is_over()
    }

    /// Notes bytes that were written.
    #[inline]
    pub fn sent(&mut self, bytes: usize) {
        self.sent_ms = self.wire.now_ms;
        if self.wire.answer_room() == 0 {
            // The peer's heartbeats are not read meanwhile, so taking output is its only sign of life.
            self.received_ms = self.wire.now_ms;
        }
        self.wire.answer_bytes = self.wire.answer_bytes.saturating_sub(bytes);
        if let Phase::Running(running) = &mut self.phase {
            running.sent(bytes, &self.wire);
        }
    }

    /// Whether [`receive`](Connection::receive) would take anything. That can change at each poll.
    #[inline]
    pub fn wants_input(&self) -> bool {
        match &self.phase {
            Phase::Running(running) => running.wants_input() && self.wire.answer_room() > 0,
            Phase::Handshake(handshake) => !handshake.is_checking_login(),
            _ => true,
        }
    }

    /// How many queues its last batch of publishes went to.
    #[inline]
    pub fn fan_out(&self) -> usize {
        match &self.phase {
            Phase::Running(running) => running.session.intake.fan_out(),
            _ => 0,
        }
    }

    /// Takes as many whole frames as it can, and returns how many bytes they had. The rest is to be
    /// offered again, with more after it.
    pub fn receive(&mut self, input: &[u8], now_ms: u64) -> usize {
        (self.wire.now_ms, self.received_ms) = (now_ms, now_ms);
        // This marks the connection as awake, so that what its input causes does not wake it again.
        self.wire.ready.take(&mut self.keys);
        let mut rest = input;
        while !rest.is_empty() && self.wants_input() {
            let (before, out_before) = (rest.len(), self.wire.unsent_bytes());
            let taken = self.take_some(&mut rest);
            self.wire.answer_bytes += self.wire.unsent_bytes() - out_before;
            if let Err(fault) = taken {
                self.fail(&fault);
            } else if rest.len() == before {
                break;
            }
        }
        input.len() - rest.len()
    }

    fn take_some(&mut self, rest: &mut &[u8]) -> Result<(), Fault> {
        match &mut self.phase {
            Phase::Handshake(_) => return self.receive_handshake(rest),
            Phase::Running(running) => {
                if running.receive(rest, &mut self.wire, &self.waker)? {
                    self.tear_down(Phase::Leaving);
                }
            }
            Phase::Closing => match Frame::parse(rest, super::FRAME_MAX_BYTES) {
                Ok(Some((frame, length))) => {
                    *rest = &rest[length..];
                    self.while_closing(frame);
                }
                Ok(None) => {}
                Err(_) => self.tear_down(Phase::HangingUp),
            },
            Phase::Leaving | Phase::Left | Phase::HangingUp | Phase::Over => *rest = &[],
        }
        Ok(())
    }

    fn while_closing(&mut self, frame: Frame<'_>) {
        match (frame.kind == FrameKind::Method && frame.channel == 0).then(|| Method::parse(frame.payload)) {
            Some(Ok(Method::ConnectionClose { .. })) => self.phase = Phase::Leaving,
            Some(Ok(Method::ConnectionCloseOk)) => self.phase = Phase::HangingUp,
            _ => {}
        }
    }

    /// Does what has become possible, and adds deliveries while the output is shorter than `out_bytes`.
    /// Returns true if it should be called again once the output is written. Otherwise the waker will say.
    pub fn poll(&mut self, out_bytes: usize, now_ms: u64) -> bool {
        self.wire.now_ms = now_ms;
        self.wire.ready.take(&mut self.keys);
        let polled = match &mut self.phase {
            Phase::Handshake(_) => self.poll_login().map(|()| false),
            Phase::Running(running) => running.poll(&self.keys, out_bytes, &mut self.wire, &self.waker),
            _ => Ok(false),
        };
        self.keys.clear();
        let has_more = polled.unwrap_or_else(|fault| {
            self.fail(&fault);
            false
        });
        if !matches!(self.phase, Phase::Running(_)) || self.is_input_over {
            self.poll_end();
        }
        ((has_more || self.wire.large.is_some()) && out_bytes > 0) || !self.wire.ready.prepare_to_sleep()
    }

    fn poll_end(&mut self) {
        // What the peer sent before it went is carried out first, unless an alarm holds it.
        let is_working = matches!(&self.phase, Phase::Running(running) if running.has_held_work());
        if self.is_input_over && !is_working && !matches!(self.phase, Phase::Leaving | Phase::Over) {
            self.lose("the peer closed its socket");
        }
        self.teardown
            .take_if(|teardown| teardown.as_mut().poll(&mut Context::from_waker(&self.waker)).is_ready());
        if matches!(self.phase, Phase::Leaving) && self.teardown.is_none() {
            self.wire.send(0, Method::ConnectionCloseOk);
            self.phase = if self.is_input_over { Phase::Over } else { Phase::Left };
        }
    }

    /// Looks again at alarms and rights, after a notice of the engine. A poll must follow.
    pub fn review(&mut self) {
        let reviewed = match &mut self.phase {
            _ if self.core.is_closed() => {
                Err(Fault::new(ReplyCode::ConnectionForced, "the engine has closed"))
            }
            Phase::Running(running) => running.review(&mut self.wire),
            _ => Ok(()),
        };
        reviewed.unwrap_or_else(|fault| self.fail(&fault));
    }

    /// When [`tick`](Connection::tick) has something to do.
    #[inline]
    pub fn deadline_ms(&self) -> u64 {
        let Phase::Running(running) = &self.phase else { return self.deadline_ms };
        let timer_ms = self.wire.timers.first().map_or(u64::MAX, |(end_ms, _)| *end_ms);
        let timer_ms = timer_ms.min(running.credential.deadline_ms);
        match self.heartbeat_ms {
            0 => timer_ms,
            interval => timer_ms.min(self.sent_ms + interval / 2).min(self.received_ms + 2 * interval),
        }
    }

    /// Lets time pass. A poll must follow.
    pub fn tick(&mut self, now_ms: u64) {
        self.wire.now_ms = now_ms;
        if (!self.wants_input() || self.is_blocked()) && self.wire.answer_room() > 0 {
            // The server is why the peer seems silent: it has stopped reading, or holds back a confirm.
            self.received_ms = now_ms;
        }
        if let Phase::Handshake(handshake) = &self.phase
            && handshake.is_checking_login()
        {
            self.deadline_ms = handshake.deadline_ms(now_ms);
        }
        if let Phase::Running(running) = &mut self.phase
            && now_ms >= running.credential.deadline_ms
        {
            running.credential.rearm(&running.session, now_ms);
            self.review();
        }
        let Phase::Running(_) = &self.phase else {
            if now_ms >= self.deadline_ms {
                self.lose("it did not finish opening or closing in time");
            }
            return;
        };
        self.wire.timers.retain(|(end_ms, _)| *end_ms > now_ms);
        if self.heartbeat_ms != 0 && now_ms >= self.received_ms + 2 * self.heartbeat_ms {
            self.lose("it missed two heartbeats");
        } else if self.heartbeat_ms != 0 && now_ms >= self.sent_ms + self.heartbeat_ms / 2 {
            self.sent_ms = now_ms;
            if self.wire.unsent_bytes() == 0 {
                put_heartbeat(&mut self.wire.out);
            }
        }
    }

    /// Notes that the peer will send no more. A poll must follow.
    pub fn end_input(&mut self) {
        self.is_input_over = true;
    }

    /// Whether an alarm holds its publishes.
    pub fn is_blocked(&self) -> bool {
        matches!(&self.phase, Phase::Running(running) if running.session.intake.is_blocked())
    }

    /// Whether it waits for its password to be checked, which has no time limit.
    pub fn is_checking_login(&self) -> bool {
        matches!(&self.phase, Phase::Handshake(handshake) if handshake.is_checking_login())
    }

    /// Ends the connection without sending a close, and logs `why`.
    pub fn lose(&mut self, why: &str) {
        match self.phase {
            Phase::Running(_) => {
                tracing::warn!(connection = %self.peer.name(), "a connection was lost: {why}")
            }
            Phase::Handshake(_) => {
                tracing::debug!(connection = %self.peer.name(), "a connection ended unopened: {why}")
            }
            _ => {}
        }
        self.tear_down(Phase::Over);
        self.deadline_ms = u64::MAX;
    }

    /// Closes the connection with 320, as its server stops. A poll must follow.
    pub fn stop(&mut self) {
        if let Phase::Running(running) = &mut self.phase {
            running.is_stopping = true;
        }
        self.fail(&Fault::new(
            ReplyCode::ConnectionForced,
            "broker forced connection closure with reason 'shutdown'",
        ));
    }

    /// Whether nothing is left to send once the output is written, so the socket can be half closed.
    #[inline]
    pub fn is_hanging_up(&self) -> bool {
        matches!(self.phase, Phase::HangingUp) || self.is_over()
    }

    /// Whether the socket can be closed and the connection dropped.
    #[inline]
    pub fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Over) && self.teardown.is_none()
    }

    #[cold]
    fn fail(&mut self, fault: &Fault) {
        let can_speak = match &self.phase {
            Phase::Handshake(handshake) => handshake.understands_close(fault.code(), self.wire.client),
            Phase::Running(_) => true,
            _ => return,
        };
        let (connection, reason) = (self.peer.name(), fault.text());
        match fault.code() {
            ReplyCode::ConnectionForced => tracing::debug!(%connection, ?reason, "closing a connection"),
            _ => tracing::warn!(%connection, ?reason, "closing a connection"),
        }
        self.tear_down(if can_speak { Phase::Closing } else { Phase::HangingUp });
        if can_speak {
            let (reply_code, (class_id, method_id)) = (fault.code().code(), fault.ids());
            self.wire.send(
                0,
                Method::ConnectionClose { reply_code, reply_text: reason.as_bytes(), class_id, method_id },
            );
        }
    }

    fn tear_down(&mut self, next: Phase) {
        self.deadline_ms = self.wire.now_ms + CLOSE_TIMEOUT_MS;
        if let Phase::Running(running) = std::mem::replace(&mut self.phase, next) {
            self.teardown = Some(running.tear_down(&mut self.wire));
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.tear_down(Phase::Over);
        self.poll_end();
    }
}
