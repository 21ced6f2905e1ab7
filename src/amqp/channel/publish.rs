//! `basic.publish` with its content, from frames to the outbox.

use std::sync::Arc;

use super::{Channel, Cx};
use crate::amqp::codec::{BASIC_CLASS, ContentHeader, Frame, FrameKind, Method, ReplyCode, put_content};
use crate::amqp::fault::{Fault, text};
use crate::amqp::session::{Session, Wire};
use crate::dispatch::Targets;
use crate::engine::Alarm;
use crate::engine::access::Right;
use crate::engine::publish::{catch_up, check_properties, check_user_id};
use crate::engine::topology::{REPLY_TO, is_reply_name};
use crate::message::{BCC, Head, Message, Property, Table};

/// Messages go on to their queues once this many are gathered, so that they are still in cache.
const MAX_BATCH: u32 = 256;
/// The properties that have a say in whether a message is taken, or where it goes.
const VETTED: [Property; 4] = [Property::Headers, Property::ReplyTo, Property::Expiration, Property::UserId];

/// A publish whose frames did not all come in one read. It is kept for the next such publish.
#[derive(Default)]
pub(super) struct Incoming {
    awaits: Option<FrameKind>,
    mandatory: bool,
    exchange: Vec<u8>,
    key: Vec<u8>,
    properties: Vec<u8>,
    body_bytes: usize,
    body: Vec<u8>,
}

/// Where a message is sent.
#[derive(Clone, Copy)]
pub(super) struct Address<'a> {
    pub(super) exchange: &'a [u8],
    pub(super) key: &'a [u8],
    pub(super) mandatory: bool,
}

impl<'a> Address<'a> {
    #[inline(always)]
    fn head(self, properties: &'a [u8]) -> Head<'a> {
        // The key of the default exchange is the queue's name, unless a header adds other keys.
        let is_queue_name: bool = self.exchange.is_empty() && !Property::Headers.is_in(properties);
        Head { exchange: self.exchange, key: (!is_queue_name).then_some(self.key), properties }
    }
}

/// The header and the whole body at the front of `rest`, if they are there and in order.
#[inline(always)]
fn whole_content<'a>(rest: &mut &'a [u8], channel: u16, frame_max: usize) -> Option<(&'a [u8], &'a [u8])> {
    let (header, after) = Frame::expect(rest, FrameKind::Header, channel, frame_max)?;
    let header: ContentHeader<'a> =
        ContentHeader::parse(header).ok().filter(|header| header.class_id == BASIC_CLASS)?;
    let (body, after) = if header.body_bytes == 0 {
        (&[][..], after)
    } else {
        Frame::expect(after, FrameKind::Body, channel, frame_max)?
    };
    (body.len() as u64 == header.body_bytes).then(|| {
        *rest = after;
        (header.properties, body)
    })
}

impl Channel {
    /// Sends a message back, as it reached no queue.
    pub(super) fn send_return(&self, wire: &mut Wire, message: &Message) {
        self.info.returned.bump(1);
        let Head { exchange, key, properties } = message.head();
        let (reply_code, reply_text) = (ReplyCode::NoRoute.code(), ReplyCode::NoRoute.name().as_bytes());
        wire.send(
            self.number,
            Method::BasicReturn { reply_code, reply_text, exchange, routing_key: key.unwrap_or_default() },
        );
        put_content(&mut wire.out, self.number, properties, message.body(), wire.frame_max);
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
            cx.session.flush_acks();
            // A transaction that has begun may end, as nothing else would free what it holds.
            if let Some(alarm) =
                cx.session.core.alarm().filter(|_| self.tx.as_ref().is_none_or(|tx| tx.changes.is_empty()))
            {
                self.block(alarm, cx);
                return Ok(());
            }
        }
        let Some((properties, body)) = whole_content(rest, self.number, cx.wire.frame_max) else {
            self.await_header(address);
            return Ok(());
        };
        cx.session.core.check_size(body.len() as u64)?;
        self.accept(address, Message::copied(address.head(properties), body), cx)?;
        if self.tx.is_none() && cx.session.outbox.can_repeat() {
            self.accept_burst(method, address, rest, cx);
        }
        Ok(())
    }

    /// Takes the publishes that follow for as long as they repeat `method` and have nothing to vet. They
    /// were read together with it, so the rights and the route that it found hold for them too.
    #[inline(never)]
    fn accept_burst(&mut self, method: Frame<'_>, address: Address<'_>, rest: &mut &[u8], cx: &mut Cx<'_>) {
        let (frame_max, mut input): (usize, &[u8]) = (cx.wire.frame_max, *rest);
        while self.batched < MAX_BATCH
            && let Some((payload, mut after)) =
                Frame::expect(input, FrameKind::Method, self.number, frame_max)
            && payload == method.payload
            && let Some((properties, body)) = whole_content(&mut after, self.number, frame_max)
            && !VETTED.iter().any(|property| property.is_in(properties))
            && cx.session.core.check_size(body.len() as u64).is_ok()
        {
            cx.session.outbox.repeat(self.batched, Message::copied(address.head(properties), body));
            self.batched += 1;
            input = after;
        }
        *rest = input;
    }

    #[cold]
    fn block(&mut self, alarm: Alarm, cx: &mut Cx<'_>) {
        self.is_blocked = true;
        if !std::mem::replace(&mut cx.session.is_blocked, true) && cx.session.client.hears_blocks {
            cx.wire.send(0, Method::ConnectionBlocked { reason: alarm.to_string().as_bytes() });
        }
    }

    #[inline(never)]
    fn await_header(&mut self, address: Address<'_>) {
        let incoming: &mut Incoming = self.incoming.get_or_insert_default();
        (incoming.awaits, incoming.mandatory) = (Some(FrameKind::Header), address.mandatory);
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
        let taken: Result<(), Fault> = self.continue_content(&mut incoming, frame, cx);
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
            let header: ContentHeader<'_> = ContentHeader::parse(frame.payload)?;
            if header.class_id != BASIC_CLASS {
                let text: String = format!(
                    "expected content header for class 60, got one for class {} instead",
                    header.class_id
                );
                return Err(Fault::new(ReplyCode::UnexpectedFrame, text));
            }
            cx.session.core.check_size(header.body_bytes)?;
            cx.session.expect_body(header.body_bytes)?;
            (incoming.awaits, incoming.body_bytes) = (Some(FrameKind::Body), header.body_bytes as usize);
            header.properties.clone_into(&mut incoming.properties);
        } else {
            piece = frame.payload;
        }
        let Incoming { awaits, mandatory, exchange, key, properties, body_bytes, body } = incoming;
        let received: usize = body.len() + piece.len();
        if received > *body_bytes {
            return Err(Fault::new(ReplyCode::FrameError, "a content body is longer than its header says"));
        }
        if received < *body_bytes || !body.is_empty() {
            // Room follows what has really come, and never the declared length alone.
            if received > body.capacity() {
                body.reserve_exact((8 * received).min(*body_bytes) - body.len());
            }
            body.extend_from_slice(piece);
            cx.session.held_bytes += piece.len() as u64;
        }
        if received < *body_bytes {
            return Ok(());
        }
        *awaits = None;
        cx.session.expected_bytes -= std::mem::take(body_bytes) as u64;
        cx.session.held_bytes -= body.len() as u64;
        let address: Address<'_> = Address { exchange, key, mandatory: *mandatory };
        let head: Head<'_> = address.head(properties);
        let message: Message = if body.is_empty() {
            Message::copied(head, piece)
        } else {
            Message::owned(head, std::mem::take(body))
        };
        self.accept_assembled(address, message, cx)
    }

    pub(super) fn drop_incoming(&mut self, session: &mut Session) {
        if let Some(incoming) = self.incoming.take() {
            session.held_bytes -= incoming.body.len() as u64;
            session.expected_bytes -= incoming.body_bytes as u64;
        }
    }

    #[inline(never)]
    fn accept_assembled(
        &mut self,
        address: Address<'_>,
        message: Message,
        cx: &mut Cx<'_>,
    ) -> Result<(), Fault> {
        self.accept(address, message, cx)
    }

    #[inline(always)]
    fn accept(&mut self, address: Address<'_>, mut message: Message, cx: &mut Cx<'_>) -> Result<(), Fault> {
        if !cx.session.outbox.is_aimed_at(address.exchange) {
            aim(address.exchange, cx.session)?;
        }
        if !message.is_bare() {
            self.vet(&mut message, cx.session)?;
        }
        let is_routed: bool = cx.session.outbox.route(address.key, &message)?;
        if self.tx.is_some() || !is_routed {
            return self.accept_rare(address, &message, cx);
        }
        cx.session.outbox.add(self.batched, message);
        self.batched += 1;
        Ok(())
    }

    #[inline(never)]
    fn accept_rare(&mut self, address: Address<'_>, message: &Message, cx: &mut Cx<'_>) -> Result<(), Fault> {
        self.batched += 1;
        // A message that has a route comes here only in a transaction, and may lose it before the commit.
        // As on RabbitMQ, a direct reply counts as routed even if its requester has gone.
        if address.mandatory && !(address.exchange.is_empty() && is_reply_name(address.key)) {
            let queues: Targets = cx.session.outbox.targets();
            if queues.is_empty() {
                cx.session.outbox.count_return();
            }
            let mut returned: Message = message.with_head(Head { key: Some(address.key), ..message.head() });
            if returned.header_bytes().find(BCC).is_some() {
                returned = returned.with_headers(&[BCC], &Table::new());
            }
            match &mut self.tx {
                Some(tx) => tx.add_mandatory(returned, queues)?,
                None => self.send_return(cx.wire, &returned),
            }
        }
        Ok(self.tx.as_mut().map_or(Ok(()), |tx| cx.session.outbox.add_to(&mut tx.changes, message))?)
    }

    /// Checks the properties, and fills in the address for a direct reply.
    fn vet(&self, message: &mut Message, session: &Session) -> Result<(), Fault> {
        check_properties(message)?;
        check_user_id(message, &session.user)?;
        if message.property(Property::ReplyTo) == Some(REPLY_TO.as_bytes()) {
            let queue = self
                .reply_queue
                .as_ref()
                .ok_or_else(|| Fault::precondition("fast reply consumer does not exist"))?;
            *message = message
                .with_properties(message.properties().with(Property::ReplyTo, Some(queue.name.as_bytes())));
        }
        Ok(())
    }

    pub(super) fn flush_publishes(&mut self, cx: &mut Cx<'_>) {
        let count: u32 = std::mem::take(&mut self.batched);
        self.info.published.bump(count.into());
        if let Some(queue) =
            cx.session.outbox.flush(self.confirms.as_mut().map(|confirms| confirms.begin(count)))
        {
            let services = Arc::clone(&cx.session.core.services);
            cx.session.pace = Some(Box::pin(async move { catch_up(&services, &queue).await }));
        }
        self.send_verdicts(cx);
    }
}

#[inline(never)]
fn aim(exchange: &[u8], session: &mut Session) -> Result<(), Fault> {
    let exchange: &str = text("exchange name", exchange)?;
    session.check(Right::Write, "exchange", exchange)?;
    Ok(session.outbox.aim(exchange)?)
}
