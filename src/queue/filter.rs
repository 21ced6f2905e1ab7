//! Conditions on messages, for finding, removing and redriving them.

use memchr::memmem::Finder;

use crate::error::Error;
use crate::message::{DEATH_HEADER, Message, Property, Value};

/// What a message in a queue is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MessageState {
    /// It waits for a consumer, or behind its key.
    Ready,
    /// It waits out a delay or a retry, or is a dead letter that waits for a queue.
    Delayed,
    /// It is out with a consumer.
    Unacked,
}

/// A part of a message that can be compared, or counted by.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Field {
    /// A property that is text.
    MessageId,
    /// The same.
    CorrelationId,
    /// The same.
    Type,
    /// The key that it was last published with.
    RoutingKey,
    /// The header of this name.
    Header(String),
    /// Why it last died.
    DeathReason,
    /// Where it last died.
    DeathQueue,
}

/// Which messages are meant. All of its conditions must hold.
#[derive(Clone, Debug)]
pub struct Conditions {
    /// A message must be in one of these.
    pub states: Vec<MessageState>,
    /// Each field must equal one of its values.
    pub fields: Vec<(Field, Vec<Value>)>,
    /// The body must contain each of these.
    pub body_parts: Vec<Finder<'static>>,
    /// A message must have been in the queue for longer than this.
    pub older_than_ms: Option<u64>,
}

impl MessageState {
    /// All of them.
    pub(crate) const ALL: [MessageState; 3] =
        [MessageState::Ready, MessageState::Delayed, MessageState::Unacked];

    /// Its name in the HTTP API.
    pub(crate) fn as_str(self) -> &'static str {
        ["ready", "delayed", "unacked"][self as usize]
    }
}

impl Field {
    /// The names that [`parse`](Field::parse) takes.
    pub const NAMES: &str =
        "message_id, correlation_id, type, routing_key, headers.NAME, death.reason, death.queue";

    /// The field called `name`.
    pub fn parse(name: &str) -> Result<Field, Error> {
        Ok(match (name, name.strip_prefix("headers.")) {
            (_, Some(header)) if !header.is_empty() => Field::Header(header.into()),
            ("message_id", _) => Field::MessageId,
            ("correlation_id", _) => Field::CorrelationId,
            ("type", _) => Field::Type,
            ("routing_key", _) => Field::RoutingKey,
            ("death.reason", _) => Field::DeathReason,
            ("death.queue", _) => Field::DeathQueue,
            _ => return Err(Error::invalid(format!("'{name}' is not one of the fields {}", Field::NAMES))),
        })
    }

    /// The name that [`parse`](Field::parse) takes for it.
    pub fn name(&self) -> String {
        match self {
            Field::MessageId => "message_id".into(),
            Field::CorrelationId => "correlation_id".into(),
            Field::Type => "type".into(),
            Field::RoutingKey => "routing_key".into(),
            Field::Header(name) => format!("headers.{name}"),
            Field::DeathReason => "death.reason".into(),
            Field::DeathQueue => "death.queue".into(),
        }
    }

    /// Its value in a message of the queue called `queue`.
    pub fn of(&self, message: &Message, queue: &str) -> Option<Value> {
        let text = |bytes: &[u8]| Value::String(bytes.into());
        let of_death =
            |name: &str| message.header(DEATH_HEADER)?.as_array()?.first()?.as_table()?.get(name).cloned();
        match self {
            Field::MessageId => message.property(Property::MessageId).map(text),
            Field::CorrelationId => message.property(Property::CorrelationId).map(text),
            Field::Type => message.property(Property::Type).map(text),
            Field::RoutingKey => Some(text(message.head().key.unwrap_or(queue.as_bytes()))),
            Field::Header(name) => message.header(name),
            Field::DeathReason => of_death("reason"),
            Field::DeathQueue => of_death("queue"),
        }
    }
}

impl Default for Conditions {
    /// Every message that is ready or delayed.
    fn default() -> Conditions {
        let states = vec![MessageState::Ready, MessageState::Delayed];
        Conditions { states, fields: Vec::new(), body_parts: Vec::new(), older_than_ms: None }
    }
}

impl Conditions {
    /// Asks for a body that contains `part`.
    pub fn add_body_part(&mut self, part: &[u8]) {
        self.body_parts.push(Finder::new(part).into_owned());
    }

    /// Whether those on the fields and the body hold for a message of the queue called `queue`.
    pub fn match_content(&self, message: &Message, queue: &str) -> bool {
        self.fields
            .iter()
            .all(|(field, values)| field.of(message, queue).is_some_and(|own| values.contains(&own)))
            && self.body_parts.iter().all(|part| part.find(message.body()).is_some())
    }
}
