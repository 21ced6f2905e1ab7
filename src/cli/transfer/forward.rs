//! The target's side of a move: publishing each delivery, and what the target says of it.

use super::route::Route;
use super::summary::Summary;
use super::{CHANNEL, Options};
use crate::amqp::codec::{Method, put_content};
use crate::amqp::extensions::NACK_DUPLICATES;
use crate::cli::client::{Confirms, Connection, Content};
use crate::error::{Error, ErrorKind};
use crate::message::{CC, DEDUPLICATION_HEADER, Properties, Property, Table};

pub(super) struct Forwarder<'a> {
    options: &'a Options,
    route: &'a Route<'a>,
    pub(super) confirms: Confirms,
    forwarded: u64,
    /// Whether the target has returned a message, after which its acks mean nothing.
    is_queue_gone: bool,
    /// Whether a message has named a user other than the one who is logged in at the target.
    has_foreign_user: bool,
    with_deduplication_key: u64,
    cc_headers_dropped: u64,
    in_doubt: u64,
}

impl<'a> Forwarder<'a> {
    pub(super) fn new(options: &'a Options, route: &'a Route<'a>) -> Forwarder<'a> {
        Forwarder {
            options,
            route,
            confirms: Confirms::default(),
            forwarded: 0,
            is_queue_gone: false,
            has_foreign_user: false,
            with_deduplication_key: 0,
            cc_headers_dropped: 0,
            in_doubt: 0,
        }
    }

    pub(super) fn forwarded(&self) -> u64 {
        self.forwarded
    }

    /// Publishes a delivery that came with `routing_key`. After a failure nothing has been sent.
    pub(super) fn forward(
        &mut self,
        routing_key: &[u8],
        content: Content<'_>,
        target: &mut Connection,
    ) -> Result<(), Error> {
        let mut properties = Properties::parse(content.properties).map_err(|_| {
            Error::new(ErrorKind::Damaged, "the source sent a message with malformed properties")
        })?;
        let has_cc = properties.headers().find(CC).is_some();
        let (exchange, routing_key) = match self.options.drop_routing_key {
            true => ("", self.route.queue.as_bytes()),
            false => (self.route.exchange_for(routing_key, has_cc)?, routing_key),
        };
        // Through the default exchange, a `CC` header would send copies to the queues that it names.
        let headers =
            (has_cc && exchange.is_empty()).then(|| properties.headers().edited(&[CC], &Table::new()));
        if headers.is_some() {
            properties = properties.with(Property::Headers, headers.as_deref());
            self.cc_headers_dropped += 1;
        }
        if self.options.drop_user_id {
            properties = properties.with(Property::UserId, None);
        }
        self.has_foreign_user |=
            properties.get(Property::UserId).is_some_and(|user| user != target.user().as_bytes());
        self.with_deduplication_key += u64::from(properties.headers().find(DEDUPLICATION_HEADER).is_some());

        let edited = (headers.is_some() || self.options.drop_user_id).then(|| properties.encode());
        let (exchange, frame_max) = (exchange.as_bytes(), target.frame_max());
        target
            .send(CHANNEL, Method::BasicPublish { exchange, routing_key, mandatory: true, immediate: false });
        let encoded = edited.as_deref().unwrap_or(content.properties);
        put_content(target.output(), CHANNEL, encoded, content.body, frame_max);
        self.confirms.expect(1);
        self.forwarded += 1;
        Ok(())
    }

    /// Takes a method from the target. Returns why the move has to stop, if the target did not take a
    /// message, and fails if the target broke the protocol.
    pub(super) fn on_method(&mut self, method: Method<'_>) -> Result<Option<Error>, Error> {
        match method {
            _ if self.is_queue_gone => Ok(None),
            Method::BasicAck { delivery_tag, multiple } => {
                self.confirms.record(delivery_tag, multiple, true).map(|()| None)
            }
            Method::BasicNack { delivery_tag, multiple, .. } => {
                self.confirms.record(delivery_tag, multiple, false)?;
                let text = if self.with_deduplication_key > 0 && !self.options.drop_duplicates {
                    "the target queue refused a message, as a duplicate or for lack of room; \
                     add --drop-duplicates or make room, and run again"
                } else {
                    "the target queue refused a message; make room and run again"
                };
                Ok(Some(Error::new(ErrorKind::QueueFull, text)))
            }
            // An ack follows, and a return does not say for which message.
            Method::BasicReturn { .. } => {
                self.is_queue_gone = true;
                self.give_up();
                let text = "the target queue has been deleted; declare it and run again";
                Ok(Some(Error::new(ErrorKind::NotFound, text)))
            }
            _ => Ok(None),
        }
    }

    /// Stops waiting for confirms. The messages that have none stay at the source.
    pub(super) fn give_up(&mut self) {
        self.in_doubt += self.confirms.undecided() as u64;
        self.confirms.refuse_undecided();
    }

    /// Adds advice to the error with which the target closed the channel.
    pub(super) fn explain(&self, cause: Error) -> Error {
        let advice = match self.has_foreign_user {
            true => "for a message with another user's user-id, log in as that user or add --drop-user-id",
            false => "the message is still at the source",
        };
        super::with_advice(cause, ErrorKind::Conflict, advice)
    }

    /// The counts that only this side knows.
    pub(super) fn summary(&self, target: &Connection) -> Summary {
        let nacks_duplicates = target.supports(NACK_DUPLICATES) && !self.options.drop_duplicates;
        Summary {
            maybe_in_both: self.in_doubt,
            maybe_duplicates: if nacks_duplicates { 0 } else { self.with_deduplication_key },
            cc_headers_dropped: self.cc_headers_dropped,
            ..Summary::default()
        }
    }
}
