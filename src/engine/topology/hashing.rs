//! What a consistent-hash exchange takes from a message to choose its queue.

use super::arguments::Arguments;
use crate::error::Error;
use crate::message::{Message, Property};

pub(super) const HEADER: &str = "hash-header";
pub(super) const PROPERTY: &str = "hash-property";
const PROPERTIES: [(&str, Property); 3] = [
    ("correlation_id", Property::CorrelationId),
    ("message_id", Property::MessageId),
    ("timestamp", Property::Timestamp),
];

/// The part of a message that is hashed.
#[derive(PartialEq)]
pub(super) enum Hashed {
    RoutingKey,
    Header(Box<str>),
    Property(Property),
}

impl Hashed {
    pub(super) fn of(arguments: &Arguments<'_>) -> Result<Hashed, Error> {
        match (arguments.name(HEADER)?, arguments.choice(PROPERTY, &PROPERTIES)?) {
            (Some(_), Some(_)) => Err(arguments.invalid(PROPERTY, format_args!("it excludes '{HEADER}'"))),
            (Some(header), None) => Ok(Hashed::Header(header.into())),
            (None, property) => Ok(property.map_or(Hashed::RoutingKey, Hashed::Property)),
        }
    }

    /// Calls `route` with that part of a message whose routing key is `key`. A part that is missing counts as empty.
    #[inline(never)]
    pub(super) fn with_key(&self, key: &[u8], message: &Message, route: &mut dyn FnMut(&[u8])) {
        match self {
            Hashed::RoutingKey => route(key),
            Hashed::Header(name) => route(&message.header_key(name).unwrap_or_default()),
            Hashed::Property(property) => route(message.property(*property).unwrap_or_default()),
        }
    }
}
