//! Turns a delivery from the source into a publish to the target: where it goes, and what changes in it.

use std::time::{SystemTime, UNIX_EPOCH};

use super::fanout::Fanout;
use crate::amqp::codec::{Method, put_content};
use crate::client::Content;
use crate::error::{Error, ErrorKind};
use crate::message::{CC, DEDUPLICATION_HEADER, Properties, Property, Table, Value};

/// The one channel of a transfer's source, and of its target.
pub(crate) const CHANNEL: u16 = 1;
/// RabbitMQ's headers, for the shovels that a message has passed and for when it passed the last.
const TRAIL_HEADER: &str = "x-shovelled";
const TIME_HEADER: &str = "x-shovelled-timestamp";

/// A message as the source delivered it.
#[derive(Clone, Copy)]
pub(super) struct Delivery<'a> {
    pub(super) exchange: &'a [u8],
    pub(super) routing_key: &'a [u8],
    pub(super) content: Content<'a>,
}

/// Where messages are published.
pub(crate) enum Route {
    /// To this queue, with its name as the routing key.
    Queue(String),
    /// To one queue, with each message's own routing key.
    Fanout(Fanout),
    /// To an exchange. Where either part is `None`, each message keeps its own.
    Exchange { exchange: Option<String>, routing_key: Option<String> },
}

/// A property's new bytes, or `None` to remove it.
pub(super) type PropertyEdit = (Property, Option<Vec<u8>>);

/// What is changed in every message.
#[derive(Clone, Default)]
pub(crate) struct Edits {
    pub(crate) properties: Vec<PropertyEdit>,
    /// An entry for the front of [`TRAIL_HEADER`].
    pub(crate) trail: Option<Table>,
    /// Whether to set [`TIME_HEADER`].
    pub(crate) adds_time: bool,
}

/// Publishes on one connection.
pub(crate) struct Forwarder {
    pub(crate) route: Route,
    edits: Edits,
    /// Who is logged in at the target.
    user: String,
    frame_max: usize,
    /// Whether a message has named a user other than that one.
    pub(crate) has_foreign_user: bool,
    pub(crate) with_deduplication_key: u64,
    pub(crate) cc_headers_dropped: u64,
}

impl Forwarder {
    /// `user` and `frame_max` are those of the target's connection.
    pub(crate) fn new(route: Route, edits: Edits, user: &str, frame_max: usize) -> Forwarder {
        Forwarder {
            route,
            edits,
            user: user.into(),
            frame_max,
            has_foreign_user: false,
            with_deduplication_key: 0,
            cc_headers_dropped: 0,
        }
    }

    /// Whether every message must reach a queue, so that one which does not shows that the queue has gone.
    pub(super) fn leads_to_a_queue(&self) -> bool {
        !matches!(self.route, Route::Exchange { .. })
    }

    /// Appends a mandatory publish of `delivery`. After a failure nothing has been appended.
    pub(super) fn forward(&mut self, delivery: Delivery<'_>, output: &mut Vec<u8>) -> Result<(), Error> {
        let Content { properties: encoded, body } = delivery.content;
        let mut properties = Properties::parse(encoded).map_err(|_| {
            Error::new(ErrorKind::Damaged, "the source sent a message with malformed properties")
        })?;
        let has_cc = properties.headers().find(CC).is_some();
        let (exchange, routing_key): (&[u8], &[u8]) = match &self.route {
            Route::Queue(queue) => (b"", queue.as_bytes()),
            Route::Fanout(it) if delivery.routing_key == it.queue.as_bytes() && !has_cc => {
                (b"", it.queue.as_bytes())
            }
            Route::Fanout(fanout) => (fanout.exchange()?.as_bytes(), delivery.routing_key),
            Route::Exchange { exchange, routing_key } => (
                exchange.as_ref().map_or(delivery.exchange, String::as_bytes),
                routing_key.as_ref().map_or(delivery.routing_key, String::as_bytes),
            ),
        };
        // Through the default exchange, a `CC` header would send copies to the queues that it names.
        let drops_cc = has_cc && matches!(self.route, Route::Queue(_));
        let headers = self.edits.headers(&properties, drops_cc);
        if headers.is_some() {
            properties = properties.with(Property::Headers, headers.as_deref());
        }
        for (property, field) in &self.edits.properties {
            properties = properties.with(*property, field.as_deref());
        }
        self.cc_headers_dropped += u64::from(drops_cc);
        self.has_foreign_user |=
            properties.get(Property::UserId).is_some_and(|it| it != self.user.as_bytes());
        self.with_deduplication_key += u64::from(properties.headers().find(DEDUPLICATION_HEADER).is_some());

        let edited = (headers.is_some() || !self.edits.properties.is_empty()).then(|| properties.encode());
        Method::BasicPublish { exchange, routing_key, mandatory: true, immediate: false }
            .encode(CHANNEL, output);
        put_content(output, CHANNEL, edited.as_deref().unwrap_or(encoded), body, self.frame_max);
        Ok(())
    }
}

impl Edits {
    /// The new headers, encoded, if they change.
    fn headers(&self, properties: &Properties<'_>, drops_cc: bool) -> Option<Vec<u8>> {
        if !drops_cc && self.trail.is_none() && !self.adds_time {
            return None;
        }
        let (headers, mut added) = (properties.headers(), Table::new());
        if let Some(entry) = &self.trail {
            let mut trail = vec![Value::Table(entry.clone())];
            if let Some(Value::Array(earlier)) = headers.get(TRAIL_HEADER) {
                trail.extend(earlier);
            }
            added.insert(TRAIL_HEADER, trail);
        }
        if self.adds_time {
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
            added.insert(TIME_HEADER, now.as_secs() as i64);
        }
        Some(headers.edited(if drops_cc { &[CC] } else { &[] }, &added))
    }
}
