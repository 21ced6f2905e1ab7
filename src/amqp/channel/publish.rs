//! `basic.publish` with its content, from frames to the session's intake.

use super::burst::{MAX_BATCH, whole_content};
use super::{Channel, Cx, infallible};
use crate::amqp::codec::{BASIC_CLASS, ContentHeader, Frame, FrameKind, Method, ReplyCode};
use crate::amqp::fault::Fault;
use crate::amqp::wire::Wire;
use crate::engine::Alarm;
use crate::message::{Head, Message};
use crate::session::{Address, Session, Transaction, holdings};

/// How often a large body that waits for others asks again.
const BODY_RETRY_MS: u64 = 5;

/// A publish whose frames did not all come in one read. Its buffers are reused for the next.
#[derive(Default)]
pub(super) struct Incoming {
    awaits: Option<FrameKind>,
    mandatory: bool,
    /// Whether it is published during a memory alarm, in advance of acks. Until its header is taken, whether it may be.
    is_advance: bool,
    exchange: Vec<u8>,
    key: Vec<u8>,
    properties: Vec<u8>,
    body_bytes: usize,
    body: Vec<u8>,
    /// How much is yet to come of a body that is not kept, as its transaction is refused.
    skipped_bytes: u64,
}

impl Incoming {
    fn skip(&mut self, body_bytes: u64) {
        (self.skipped_bytes, self.awaits) = (body_bytes, (body_bytes > 0).then_some(FrameKind::Body));
    }
}

fn too_long() -> Fault {
    Fault::new(ReplyCode::FrameError, "a content body is longer than its header says")
}

impl Channel {
    /// Sends a message back, as it reached no queue.
    pub(super) fn send_return(&self, wire: &mut Wire, message: &Message) {
        self.info.returned.bump(1);
        let Head { exchange, key, .. } = message.head();
        let (reply_code, reply_text) = (ReplyCode::NoRoute.code(), ReplyCode::NoRoute.name().as_bytes());
        wire.send(
            self.number,
            Method::BasicReturn { reply_code, reply_text, exchange, routing_key: key.unwrap_or_default() },
        );
        wire.send_content(self.number, message);
    }

    #[inline]
    pub(super) fn awaits_content(&self) -> bool {
        self.incoming.as_ref().is_some_and(|incoming| incoming.awaits.is_some())
    }

    #[inline(always)]
    pub(super) fn on_publish(
        &mut self,
        method: Frame<'_>,
        address: Address<'_>,
        rest: &mut &[u8],
        cx: &mut Cx<'_>,
    ) -> Result<(), Fault> {
        if self.batched >= MAX_BATCH {
            self.flush_publishes(cx);
        }
        if self.batched == 0 {
            cx.session.deliveries.flush_acks();
            if let Some(alarm) = cx.session.alarm(self.tx.as_deref()) {
                self.on_publish_during(alarm, address, cx);
                return Ok(());
            }
        }
        let Some((properties, body)) = whole_content(rest, self.number, cx.wire.frame_max) else {
            self.await_header(address, false);
            return Ok(());
        };
        self.accept(address, Message::copied(address.head(properties), body), cx)?;
        // A message that had something to check is likely to be followed by more of its kind.
        if self.tx.is_none() && !self.is_busy() && cx.session.intake.is_plain(properties, body.len()) {
            self.accept_burst(method, address, rest, cx);
        }
        Ok(())
    }

    /// The message may go in advance of the connection's acks. Its header, with its size, will tell.
    #[cold]
    fn on_publish_during(&mut self, alarm: Alarm, address: Address<'_>, cx: &mut Cx<'_>) {
        if cx.session.can_advance(0, &[]) {
            self.await_header(address, true);
        } else if self.refuse_commit(alarm) {
            self.await_header(address, false);
        } else {
            self.block(alarm, cx);
        }
    }

    /// A library's transaction is refused and not held, as the acks that would end the alarm may lie behind it.
    /// Returns whether the channel has one.
    #[cold]
    fn refuse_commit(&mut self, alarm: Alarm) -> bool {
        self.tx.as_mut().filter(|it| it.is_whole()).map(|it| it.refuse(alarm.to_error())).is_some()
    }

    /// Leaves the frame at hand, and all after it, until the alarm has ended.
    #[cold]
    fn block(&mut self, alarm: Alarm, cx: &mut Cx<'_>) {
        self.is_blocked = true;
        if cx.session.intake.block() && cx.wire.client.wants_blocked_notices {
            cx.wire.send(0, Method::ConnectionBlocked { reason: alarm.to_string().as_bytes() });
        }
    }

    #[inline(never)]
    fn await_header(&mut self, address: Address<'_>, is_advance: bool) {
        let incoming = self.incoming.get_or_insert_default();
        (incoming.awaits, incoming.mandatory) = (Some(FrameKind::Header), address.mandatory);
        incoming.is_advance = is_advance;
        address.exchange.clone_into(&mut incoming.exchange);
        address.key.clone_into(&mut incoming.key);
    }

    /// Takes a frame that is not a method, or any frame while content is due.
    #[inline(never)]
    pub(super) fn on_content(&mut self, frame: Frame<'_>, cx: &mut Cx<'_>) -> Result<(), Fault> {
        let unexpected = |text: &str| Fault::new(ReplyCode::UnexpectedFrame, text);
        let Some(mut incoming) = self.incoming.take_if(|incoming| incoming.awaits == Some(frame.kind)) else {
            return Err(match self.incoming.as_ref().and_then(|incoming| incoming.awaits) {
                Some(FrameKind::Header) => {
                    unexpected("expected content header for class 60, got non content header frame instead")
                }
                Some(_) => unexpected("expected content body, got non content body frame instead"),
                None => unexpected("expected method frame, got non method frame instead").of((0, 0)),
            });
        };
        let taken = self.continue_content(&mut incoming, frame, cx);
        self.incoming = Some(incoming);
        taken
    }

    fn continue_content(
        &mut self,
        incoming: &mut Incoming,
        frame: Frame<'_>,
        cx: &mut Cx<'_>,
    ) -> Result<(), Fault> {
        let mut piece: &[u8] = &[];
        if frame.kind == FrameKind::Header {
            let header = ContentHeader::parse(frame.payload)?;
            if header.class_id != BASIC_CLASS {
                let text = format!(
                    "expected content header for class 60, got one for class {} instead",
                    header.class_id
                );
                return Err(Fault::new(ReplyCode::UnexpectedFrame, text));
            }
            let alarm = incoming.is_advance.then(|| cx.session.alarm(self.tx.as_deref())).flatten();
            if let Some(alarm) =
                alarm.filter(|_| !cx.session.can_advance(header.body_bytes, header.properties))
                && !self.refuse_commit(alarm)
            {
                self.block(alarm, cx);
                return Ok(());
            }
            if self.tx.as_deref().is_some_and(Transaction::is_refused) {
                incoming.skip(header.body_bytes);
                return Ok(());
            }
            incoming.is_advance = alarm.is_some();
            if !cx.session.intake.begin_body(header.body_bytes)? {
                // An alarm may begin meanwhile.
                (incoming.is_advance, self.is_frame_put_off) = (true, true);
                let pause = infallible(cx.wire.sleep(BODY_RETRY_MS));
                return self.wait(cx, pause, |channel, _, _| {
                    channel.is_frame_put_off = false;
                    Ok(())
                });
            }
            (incoming.awaits, incoming.body_bytes) = (Some(FrameKind::Body), header.body_bytes as usize);
            header.properties.clone_into(&mut incoming.properties);
        } else if incoming.skipped_bytes > 0 {
            incoming
                .skip(incoming.skipped_bytes.checked_sub(frame.payload.len() as u64).ok_or_else(too_long)?);
            return Ok(());
        } else {
            piece = frame.payload;
        }
        let Incoming { awaits, mandatory, is_advance, exchange, key, properties, body_bytes, body, .. } =
            incoming;
        let received = body.len() + piece.len();
        if received > *body_bytes {
            return Err(too_long());
        }
        if received < *body_bytes || !body.is_empty() {
            // The buffer grows with what has really come, so a false header cannot make it large.
            if received > body.capacity() {
                body.reserve_exact((16 * received).min(*body_bytes) - body.len());
            }
            body.extend_from_slice(piece);
            cx.session.intake.keep_piece(piece.len());
        }
        if received < *body_bytes {
            return Ok(());
        }
        *awaits = None;
        cx.session.intake.end_body(std::mem::take(body_bytes), body.len());
        let address = Address { exchange, key, mandatory: *mandatory };
        let head = address.head(properties);
        let message = if body.is_empty() {
            Message::copied(head, piece)
        } else {
            Message::owned(head, std::mem::take(body))
        };
        self.accept_assembled(address, message, *is_advance, cx)
    }

    pub(super) fn drop_incoming(&mut self, session: &mut Session) {
        if let Some(incoming) = self.incoming.take() {
            session.intake.end_body(incoming.body_bytes, incoming.body.len());
        }
    }

    /// Like [`accept`](Channel::accept), out of line. An advance is sent on at once, so that the next
    /// publish looks at the alarm again.
    #[inline(never)]
    fn accept_assembled(
        &mut self,
        address: Address<'_>,
        message: Message,
        is_advance: bool,
        cx: &mut Cx<'_>,
    ) -> Result<(), Fault> {
        let cost_bytes = is_advance.then(|| holdings::cost_of(&message));
        self.accept(address, message, cx)?;
        if let Some(cost_bytes) = cost_bytes {
            cx.session.count_advance(cost_bytes, self.tx.as_deref_mut());
            self.flush_publishes(cx);
        }
        Ok(())
    }

    #[inline(always)]
    fn accept(&mut self, address: Address<'_>, mut message: Message, cx: &mut Cx<'_>) -> Result<(), Fault> {
        let is_routed = cx.session.intake.route(address, &mut message, self.reply_queue.as_ref())?;
        if self.tx.is_some() || !is_routed {
            self.divert(address, message, cx)?;
        } else {
            cx.session.intake.add(self.batched, message);
        }
        self.batched += 1;
        if cx.session.intake.take_need_to_rest() { self.rest(cx) } else { Ok(()) }
    }

    /// Holds the channel's later frames until the copies that it has made so far have been dealt with, and its
    /// thread has served the other connections.
    #[cold]
    fn rest(&mut self, cx: &mut Cx<'_>) -> Result<(), Fault> {
        self.flush_publishes(cx);
        // The others' messages get to the store in the first pass, and their confirms go out in the second.
        self.after_pass(cx, |channel, cx| {
            let rested = infallible(cx.session.intake.rest());
            channel.wait(cx, rested, |channel, cx, ()| channel.after_pass(cx, |_, _| Ok(())))
        })
    }

    /// Takes a message that is part of a transaction, or has no queue.
    #[inline(never)]
    fn divert(&mut self, address: Address<'_>, message: Message, cx: &mut Cx<'_>) -> Result<(), Fault> {
        if let Some(returned) = cx.session.intake.divert(address, message, self.tx.as_deref_mut())? {
            self.send_return(cx.wire, &returned);
        }
        Ok(())
    }

    pub(super) fn flush_publishes(&mut self, cx: &mut Cx<'_>) {
        let count = std::mem::take(&mut self.batched);
        self.info.published.bump(count.into());
        cx.session.intake.flush(self.confirms.as_mut().map(|confirms| confirms.begin(count)));
        self.send_verdicts(cx);
    }
}
