//! One event, and its forms as a line of the log and as a message.

use tracing::field;

use super::actor::Actor;
use crate::error::Error;
use crate::message::{Message, Table, TableBytes, Value};

/// Past this weight, the tables and arrays among an event's fields are left out.
const MAX_FIELD_BYTES: usize = 32 << 10;
/// RabbitMQ's name for the broker as an actor.
const NO_ACTOR: &str = "rmq-internal";

/// Something that has just happened. Its kind and fields have RabbitMQ's names wherever that has the event.
#[must_use = "an event does nothing until it is recorded"]
pub struct Event {
    kind: &'static str,
    class: Class,
    actor: Option<Actor>,
    fields: Table,
}

/// How much an event matters. Each class is kept apart, so that a flood of one cannot push out the others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Change,
    /// What comes and goes with each client.
    Routine,
    /// With `hides_name`, the log leaves out the name that was tried.
    Refusal {
        hides_name: bool,
    },
}

/// An event with its number and time.
pub struct Recorded {
    /// Grows with each event, and across restarts.
    pub id: u64,
    /// In milliseconds since 1970.
    pub at_ms: u64,
    /// Such as `queue.created`.
    pub kind: &'static str,
    /// Who did it.
    pub actor: Option<Actor>,
    pub(super) class: Class,
    /// An encoded table, which takes a fraction of the memory.
    fields: Box<[u8]>,
}

impl Event {
    /// An event of the [current actor](Actor::current). `kind` is its routing key: words with dots between them.
    pub fn new(kind: &'static str) -> Event {
        Event { kind, class: Class::Change, actor: Actor::current(), fields: Table::new() }
    }

    /// Names its object.
    pub fn named(self, name: &str) -> Event {
        self.with("name", name)
    }

    /// Adds a field, which must hold no secret.
    pub fn with(mut self, name: &str, value: impl Into<Value>) -> Event {
        self.fields.insert(name, value);
        self
    }

    /// Marks it as one that comes with every client, and so is logged only at the debug level.
    pub fn routine_if(self, is_routine: bool) -> Event {
        Event { class: if is_routine { Class::Routine } else { self.class }, ..self }
    }

    /// Puts it down to `actor`.
    pub fn by(self, actor: Option<Actor>) -> Event {
        Event { actor, ..self }
    }

    /// Marks it as a client's failure to get in. With `hides_name`, the log does not say who that claimed to be.
    pub fn refusal(self, cause: &Error, hides_name: bool) -> Event {
        Event { class: Class::Refusal { hides_name }, ..self }.with("error", cause.to_string())
    }

    pub(super) fn stamp(self, id: u64, at_ms: u64) -> Recorded {
        let Event { kind, class, actor, mut fields } = self;
        if fields.weight() > MAX_FIELD_BYTES || fields.check().is_err() {
            let shown = |value: &Value| match value {
                Value::Table(_) | Value::Array(_) => "too large to show".into(),
                other => other.clone(),
            };
            fields = fields.iter().map(|(name, value)| (name, shown(value))).collect();
        }
        let mut encoded = Vec::new();
        fields.encode(&mut encoded);
        Recorded { id, at_ms, kind, actor, class, fields: encoded.into() }
    }
}

impl Recorded {
    /// All that it says of its object.
    pub fn fields(&self) -> Table {
        Table::decode(&self.fields).unwrap_or_default()
    }

    /// One of its [`fields`](Recorded::fields), if that is text.
    pub fn text(&self, name: &str) -> Option<String> {
        TableBytes(&self.fields).get(name)?.as_str().map(String::from)
    }

    /// About the memory that it takes.
    pub(super) fn weight(&self) -> usize {
        size_of::<Recorded>() + self.fields.len() + self.actor.as_ref().map_or(0, |it| it.user.len()) + 64
    }

    pub(super) fn log(&self) {
        let is_shown = self.class != Class::Refusal { hides_name: true };
        let details = || {
            let mut fields = self.fields();
            _ = (fields.remove("vhost"), fields.remove("name"));
            (!fields.is_empty()).then(|| field::debug(fields))
        };
        macro_rules! log {
            ($level:ident, $message:literal) => {
                tracing::$level!(
                    event = self.kind,
                    user = self.actor.as_ref().filter(|_| is_shown).map(|actor| &*actor.user),
                    address = self.actor.as_ref().map(|actor| field::display(actor.address)),
                    vhost = self.text("vhost").as_deref(),
                    name = self.text("name").as_deref().filter(|_| is_shown),
                    details = details(),
                    $message
                )
            };
        }
        match self.class {
            Class::Change => log!(info, "a change was made"),
            Class::Routine => log!(debug, "a client came or went"),
            Class::Refusal { .. } => log!(warn, "a login was refused"),
        }
    }

    /// As RabbitMQ publishes an event: no body, and all else in the headers.
    pub(in crate::engine) fn to_message(&self) -> Result<Message, Error> {
        let mut headers = self.fields().with("timestamp_in_ms", self.at_ms.cast_signed());
        headers.insert("user_who_performed_action", self.actor.as_ref().map_or(NO_ACTOR, |it| &it.user));
        if let Some(Actor { address, .. }) = &self.actor {
            headers.insert("peer_host", address.ip().to_canonical().to_string());
            headers.insert("peer_port", i64::from(address.port()));
        }
        let builder = Message::builder("").persistent(true).timestamp(self.at_ms / 1000);
        headers.iter().fold(builder, |builder, (name, value)| builder.header(name, value.clone())).build()
    }
}
