//! An open connection: frames to their channels, and deliveries to the output.

use std::task::Waker;

use ahash::AHashMap;

use super::credential::Credential;
use crate::amqp::channel::{Channel, Cx, LateFrames};
use crate::amqp::codec::{Frame, FrameKind, Method, ReplyCode};
use crate::amqp::fault::Fault;
use crate::amqp::wire::Wire;
use crate::engine::allowance::{CLIENTS, Claim, HELD_INPUT};
use crate::session::{Departures, Pending, Session, WakeKey};

/// No input is read while busy channels hold back this many bytes of frames.
const MAX_HELD_BYTES: usize = 256 << 10;
/// The same once [`HELD_INPUT`] is used up.
const MIN_HELD_BYTES: usize = 4 << 10;
/// How many deliveries one poll has leave their bodies to the store. That is more than it can send.
const MAX_SHED: usize = 8192;
/// One call of `receive` takes no further frame once it has added this much to the output.
const MAX_ANSWER_BYTES: usize = 1 << 20;

pub(super) struct Running {
    pub(super) session: Session,
    pub(super) credential: Credential,
    /// The open channels, indexed by number.
    channels: Vec<Option<Box<Channel>>>,
    /// The bytes of frames that channels hold back.
    held_bytes: usize,
    /// No input is read once `held_bytes` has reached this.
    max_held_bytes: usize,
    held_claim: Option<Claim>,
    /// Whether a close is next in the input, and waits for the channels to finish what came before it.
    has_close_waiting: bool,
    /// Channels that hold frames back until earlier answers are written.
    deferred: Vec<u16>,
    /// Channels that have closed, and whose late frames are dropped.
    lingering: AHashMap<u16, LateFrames>,
    has_unsent_close_ok: bool,
    /// Whether the connection ends because its server stops.
    pub(super) is_stopping: bool,
}

impl Running {
    pub(super) fn new(session: Session, now_ms: u64) -> Box<Running> {
        Box::new(Running {
            credential: Credential::new(&session, now_ms),
            session,
            channels: Vec::new(),
            held_bytes: 0,
            max_held_bytes: MAX_HELD_BYTES,
            held_claim: None,
            has_close_waiting: false,
            deferred: Vec::new(),
            lingering: AHashMap::new(),
            has_unsent_close_ok: false,
            is_stopping: false,
        })
    }

    #[inline]
    pub(super) fn wants_input(&self) -> bool {
        !self.session.intake.is_paced()
            && (self.held_bytes < self.max_held_bytes
                || self.held_bytes < MAX_HELD_BYTES && !self.session.deliveries.is_empty())
            && !self.has_close_waiting
            && !self.credential.is_renewing()
    }

    /// Counts the frames that are held back. Once all connections together hold too many, only one that may have an
    /// ack to send reads on behind them.
    #[inline]
    fn claim_held(&mut self) {
        // A buffer may have room for twice its frames.
        if 2 * self.held_bytes != self.held_claim.as_ref().map_or(0, Claim::bytes) {
            self.held_claim = (self.held_bytes > 0).then(|| HELD_INPUT.claim(2 * self.held_bytes));
            self.max_held_bytes = if HELD_INPUT.has_room() { MAX_HELD_BYTES } else { MIN_HELD_BYTES };
        }
    }

    /// Notes bytes that were written.
    #[inline]
    pub(super) fn sent(&mut self, bytes: usize, wire: &Wire) {
        self.session.info.sent_bytes.bump(bytes as u64);
        if std::mem::take(&mut self.has_unsent_close_ok) {
            self.lingering.retain(|_, late_frames| *late_frames == LateFrames::UntilCloseOk);
        }
        if !self.deferred.is_empty() && wire.answer_room() > 0 {
            let channels =
                self.deferred.drain(..).filter_map(|number| self.channels[usize::from(number)].as_ref());
            channels.for_each(|channel| channel.wake());
        }
    }

    /// Whether some channel has yet to finish what it was sent, other than for an alarm.
    pub(super) fn has_held_work(&self) -> bool {
        self.credential.is_renewing()
            || self
                .channels
                .iter()
                .flatten()
                .any(|channel| !channel.is_blocked() && (channel.is_busy() || !channel.held.is_empty()))
    }

    /// Takes frames from the front of `rest`. Returns true if the client has closed the connection.
    pub(super) fn receive(
        &mut self,
        rest: &mut &[u8],
        wire: &mut Wire,
        waker: &Waker,
    ) -> Result<bool, Fault> {
        let (before, out_limit) = (rest.len(), wire.unsent_bytes() + MAX_ANSWER_BYTES);
        let mut is_closed = false;
        while !is_closed
            && wire.unsent_bytes() < out_limit
            && self.wants_input()
            && let Some((frame, length)) = Frame::parse(rest, wire.frame_max)?
        {
            let open = self.channels.get_mut(usize::from(frame.channel)).and_then(Option::as_mut);
            match open.filter(|_| frame.kind != FrameKind::Heartbeat) {
                Some(channel) if channel.is_busy() || !channel.held.is_empty() => {
                    channel.held.extend_from_slice(&rest[..length]);
                    self.held_bytes += length;
                    *rest = &rest[length..];
                }
                Some(_) => self.run_channel(frame.channel, rest, out_limit, wire)?,
                None => {
                    is_closed = self.without_channel(frame, wire)?;
                    *rest = &rest[if self.has_close_waiting { 0 } else { length }..];
                }
            }
        }
        self.session.deliveries.flush_acks();
        self.claim_held();
        self.session.info.received_bytes.bump((before - rest.len()) as u64);
        self.session.poll_flow(waker);
        Ok(is_closed)
    }

    /// Gives a channel the frames at the front of `rest` for as long as they are its own and it takes them.
    fn run_channel(
        &mut self,
        number: u16,
        rest: &mut &[u8],
        out_limit: usize,
        wire: &mut Wire,
    ) -> Result<(), Fault> {
        let Some(channel) = &mut self.channels[usize::from(number)] else { return Ok(()) };
        self.session.core.services.activity.note();
        let cx = &mut Cx { session: &mut self.session, wire };
        let mut taken = Ok(true);
        while let Ok(Some((frame, length))) = Frame::parse(rest, cx.wire.frame_max)
            && frame.channel == number
            && frame.kind != FrameKind::Heartbeat
        {
            let mut after: &[u8] = &rest[length..];
            taken = channel.on_frame(frame, &mut after, cx);
            if !matches!(taken, Ok(false)) {
                *rest = after;
            }
            if taken.is_err()
                || channel.is_busy()
                || channel.closed().is_some()
                || cx.wire.unsent_bytes() >= out_limit
            {
                break;
            }
        }
        channel.yield_input(cx);
        if let Some(late_frames) = channel.closed() {
            self.retire(number, late_frames);
        }
        taken.map(drop)
    }

    fn retire(&mut self, number: u16, late_frames: LateFrames) {
        self.channels[usize::from(number)] = None;
        if late_frames != LateFrames::None {
            self.lingering.insert(number, late_frames);
            self.has_unsent_close_ok = true;
        }
    }

    /// Takes a frame of the connection itself, or of a channel that is not open. Returns true for a close.
    fn without_channel(&mut self, frame: Frame<'_>, wire: &mut Wire) -> Result<bool, Fault> {
        let number = frame.channel;
        let is_lingering = self.lingering.contains_key(&number);
        let method = match (frame.kind, number) {
            (FrameKind::Method, _) => Method::parse(frame.payload)?,
            (FrameKind::Header | FrameKind::Body, _) if is_lingering => return Ok(false),
            (FrameKind::Heartbeat, 0) => return Ok(false),
            (FrameKind::Heartbeat, _) => {
                return Err(Fault::new(
                    ReplyCode::UnexpectedFrame,
                    format_args!("a heartbeat on channel {number}"),
                ));
            }
            _ => {
                return Err(Fault::new(
                    ReplyCode::UnexpectedFrame,
                    "expected method frame, got non method frame instead",
                ));
            }
        };
        match (method, number) {
            (Method::ConnectionClose { .. }, 0) => {
                self.has_close_waiting = self.is_any_busy();
                return Ok(!self.has_close_waiting);
            }
            (Method::ConnectionUpdateSecret { new_secret, .. }, 0) => {
                self.credential.renew(&self.session, new_secret)
            }
            // A client may say that it is blocked itself, which asks nothing of the server.
            (Method::ConnectionBlocked { .. } | Method::ConnectionUnblocked, 0) => {}
            (_, 0) => {
                let text = format!("unexpected method in connection state running: '{}'", method.name());
                return Err(Fault::new(ReplyCode::ChannelError, text).of(method.ids()));
            }
            (Method::ChannelOpen, _) => {
                self.check_room_for_channel()?;
                let seat = self.session.core.access.seat_channel(&self.session.info.user);
                let seat = seat.map_err(|cause| Fault::new(ReplyCode::NotAllowed, cause))?;
                self.lingering.remove(&number);
                self.channels.resize_with(self.channels.len().max(usize::from(number) + 1), || None);
                self.channels[usize::from(number)] =
                    Some(Channel::open(number, seat, &mut Cx { session: &mut self.session, wire }));
            }
            // The answer to a close that crossed the client's own.
            (Method::ChannelCloseOk, _) => drop(self.lingering.remove(&number)),
            (Method::ChannelClose { .. }, _) if is_lingering => wire.send(number, Method::ChannelCloseOk),
            _ if is_lingering => {}
            _ => return Err(Fault::new(ReplyCode::ChannelError, "expected 'channel.open'").of(method.ids())),
        }
        Ok(false)
    }

    /// As on RabbitMQ, `channel_max` limits how many are open, and not their numbers.
    fn check_room_for_channel(&self) -> Result<(), Fault> {
        let (open, limit) = (self.session.info.channel_count(), self.session.info.channel_max);
        if open >= usize::from(limit) {
            let text = format!(
                "number of channels opened ({open}) has reached the negotiated channel_max ({limit})"
            );
            return Err(Fault::new(ReplyCode::NotAllowed, text));
        }
        // A new connection always gets a channel, so publishers outlast a leak elsewhere.
        if self.channels.is_empty() {
            return Ok(());
        }
        CLIENTS.check().map_err(|cause| Fault::new(ReplyCode::NotAllowed, cause))
    }

    fn is_any_busy(&self) -> bool {
        self.held_bytes > 0 || self.channels.iter().flatten().any(|channel| channel.is_busy())
    }

    /// Returns whether deliveries are left that `out_bytes` had no room for.
    pub(super) fn poll(
        &mut self,
        keys: &[usize],
        out_bytes: usize,
        wire: &mut Wire,
        waker: &Waker,
    ) -> Result<bool, Fault> {
        if let Some(reason) = self.session.info.close_request() {
            return Err(Fault::new(ReplyCode::ConnectionForced, reason));
        }
        if self.credential.is_renewing() && self.credential.poll(&mut self.session, wire, waker)? {
            self.review(wire)?;
        }
        for key in keys {
            match WakeKey::from(*key) {
                WakeKey::Feed(key) => self.session.feeds.mark_due(key),
                WakeKey::Channel(number) => self.wake_channel(number, wire)?,
            }
        }
        self.session.poll_flow(waker);
        self.has_close_waiting = self.has_close_waiting && self.is_any_busy();
        while wire.unsent_bytes() < out_bytes
            && !self.session.holds_too_much()
            && let Some((key, number)) = self.session.feeds.next_due()
        {
            if let Some(channel) = &mut self.channels[usize::from(number)] {
                channel.serve(key, &mut Cx { session: &mut self.session, wire });
            }
        }
        if self.session.should_shed() {
            self.shed_bodies(waker);
        }
        self.session.report_memory();
        Ok(self.session.feeds.has_due() && !self.session.holds_too_much())
    }

    #[cold]
    fn shed_bodies(&mut self, waker: &Waker) {
        let mut allowance = MAX_SHED;
        for channel in self.channels.iter_mut().flatten() {
            allowance -= channel.shed_bodies(allowance, &mut self.session);
        }
        if allowance == 0 {
            waker.wake_by_ref();
        }
    }

    /// Lets a channel finish what it waited for, and then gives it the frames that it held back.
    fn wake_channel(&mut self, number: u16, wire: &mut Wire) -> Result<(), Fault> {
        let index = usize::from(number);
        let Some(Some(channel)) = self.channels.get_mut(index) else { return Ok(()) };
        let (before, out_limit) = (wire.unsent_bytes(), wire.unsent_bytes() + wire.answer_room());
        channel.poll(&mut Cx { session: &mut self.session, wire })?;
        let (mut held, held_at) = (std::mem::take(&mut channel.held), std::mem::take(&mut channel.held_at));
        if let Some(late_frames) = channel.closed() {
            self.retire(number, late_frames);
        }
        let mut rest: &[u8] = &held[held_at..];
        while self.channels[index]
            .as_ref()
            .is_none_or(|channel| !channel.is_busy() && wire.unsent_bytes() < out_limit)
            && let Some((frame, length)) = Frame::parse(rest, wire.frame_max)?
        {
            if self.channels[index].is_some() {
                self.run_channel(number, &mut rest, out_limit, wire)?;
            } else {
                self.without_channel(frame, wire)?;
                rest = &rest[length..];
            }
        }
        self.session.deliveries.flush_acks();
        let (left, mut done) = (rest.len(), held.len() - rest.len());
        self.held_bytes -= done - held_at;
        self.claim_held();
        wire.answer_bytes += wire.unsent_bytes() - before;
        if let Some(channel) = self.channels[index].as_mut().filter(|_| left > 0) {
            if done > left {
                held.drain(..std::mem::take(&mut done));
            }
            (channel.held, channel.held_at) = (held, done);
            if !channel.is_busy() && !self.deferred.contains(&number) {
                self.deferred.push(number);
            }
        }
        Ok(())
    }

    pub(super) fn review(&mut self, wire: &mut Wire) -> Result<(), Fault> {
        let has_changed =
            self.session.refresh_user().map_err(|why| Fault::new(ReplyCode::ConnectionForced, why))?;
        if has_changed {
            self.channels.iter().flatten().for_each(|channel| channel.review_rights(&self.session));
        }
        if self.session.intake.unblock() {
            self.channels.iter_mut().flatten().for_each(|channel| channel.unblock());
            if wire.client.wants_blocked_notices {
                wire.send(0, Method::ConnectionUnblocked);
            }
        }
        Ok(())
    }

    /// Gives back all that the connection holds, and returns a future for that being done.
    pub(super) fn tear_down(mut self: Box<Running>, wire: &mut Wire) -> Pending<()> {
        let mut departures = Departures::new(!self.is_stopping && !wire.client.uncounted_returns);
        for channel in self.channels.iter_mut().flatten() {
            channel.flush(&mut Cx { session: &mut self.session, wire });
        }
        self.channels
            .iter_mut()
            .flatten()
            .for_each(|channel| channel.depart(&mut self.session, &mut departures));
        self.session.close(departures)
    }
}
