//! Building a message with properties and headers.

use std::time::{Duration, SystemTime};

use super::wire::MAX_SHORT_BYTES;
use super::{MAX_PROPERTY_BYTES, Message, Property, Table, Value, whole_ms};
use crate::error::Error;

/// A [`Message`] whose properties are being set. [`Message::builder`] makes one.
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until `build`"]
pub struct MessageBuilder {
    base: Message,
    fields: Vec<(Property, Vec<u8>)>,
    headers: Table,
    /// The headers of `base` that are left out.
    removed: Vec<String>,
}

impl Message {
    /// Starts from a body, or from a message whose properties are to be kept unless set again.
    pub fn builder(body: impl Into<Message>) -> MessageBuilder {
        MessageBuilder { base: body.into(), fields: Vec::new(), headers: Table::new(), removed: Vec::new() }
    }
}

impl MessageBuilder {
    /// Sets one header.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<Value>) -> MessageBuilder {
        self.headers.insert(name, value);
        self
    }

    /// Leaves a header out, whether it was set here or came with the message.
    pub fn remove_header(mut self, name: &str) -> MessageBuilder {
        self.headers.remove(name);
        self.removed.push(name.into());
        self
    }

    /// Says whether the message is to outlive a restart. Unset, it does under
    /// [`Engine::open`](crate::Engine::open).
    pub fn persistent(self, persistent: bool) -> MessageBuilder {
        self.field(Property::DeliveryMode, [1 + u8::from(persistent)])
    }

    /// Sets the priority, which counts on a queue that has a maximum priority. Higher goes first.
    pub fn priority(self, priority: u8) -> MessageBuilder {
        self.field(Property::Priority, [priority])
    }

    /// Lets the message expire once it has waited this long in a queue.
    pub fn expiration(self, after: Duration) -> MessageBuilder {
        self.field(Property::Expiration, whole_ms(after).to_string())
    }

    /// Holds the message back this long before any consumer can have it. Sets the `x-delay` header.
    pub fn delay(self, delay: Duration) -> MessageBuilder {
        self.header(super::DELAY_HEADER, whole_ms(delay))
    }

    /// Holds the message back in each queue that it reaches until `time`. Sets the `x-deliver-at` header.
    pub fn deliver_at(self, time: SystemTime) -> MessageBuilder {
        self.header(super::DELIVER_AT_HEADER, time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, whole_ms))
    }

    /// Names the message for a queue that drops duplicates. Sets the `x-deduplication-header` header.
    pub fn deduplication_key(self, key: impl Into<Value>) -> MessageBuilder {
        self.header(super::DEDUPLICATION_HEADER, key)
    }

    /// Has an exchange route the message under `keys` as well. Sets the `CC` header.
    pub fn cc<K: Into<String>>(self, keys: impl IntoIterator<Item = K>) -> MessageBuilder {
        self.keys(super::CC, keys)
    }

    /// Like [`cc`](MessageBuilder::cc), but the exchange removes the header. Sets the `BCC` header.
    pub fn bcc<K: Into<String>>(self, keys: impl IntoIterator<Item = K>) -> MessageBuilder {
        self.keys(super::BCC, keys)
    }

    fn keys<K: Into<String>>(self, name: &str, keys: impl IntoIterator<Item = K>) -> MessageBuilder {
        self.header(name, Value::Array(keys.into_iter().map(|key| Value::from(key.into())).collect()))
    }

    /// Sets the body's media type.
    pub fn content_type(self, text: impl Into<String>) -> MessageBuilder {
        self.field(Property::ContentType, text.into())
    }

    /// Sets the body's encoding.
    pub fn content_encoding(self, text: impl Into<String>) -> MessageBuilder {
        self.field(Property::ContentEncoding, text.into())
    }

    /// Sets what ties a reply to its request.
    pub fn correlation_id(self, text: impl Into<String>) -> MessageBuilder {
        self.field(Property::CorrelationId, text.into())
    }

    /// Sets where a reply should go.
    pub fn reply_to(self, text: impl Into<String>) -> MessageBuilder {
        self.field(Property::ReplyTo, text.into())
    }

    /// Sets the publisher's name for this message.
    pub fn message_id(self, text: impl Into<String>) -> MessageBuilder {
        self.field(Property::MessageId, text.into())
    }

    /// Sets the publisher's time for this message, in seconds since 1970.
    pub fn timestamp(self, seconds: u64) -> MessageBuilder {
        self.field(Property::Timestamp, seconds.to_be_bytes())
    }

    /// Sets the publisher's name for this sort of message: AMQP's `type`.
    pub fn message_type(self, text: impl Into<String>) -> MessageBuilder {
        self.field(Property::Type, text.into())
    }

    /// Sets the user who publishes it.
    pub fn user_id(self, text: impl Into<String>) -> MessageBuilder {
        self.field(Property::UserId, text.into())
    }

    /// Sets the application that publishes it.
    pub fn app_id(self, text: impl Into<String>) -> MessageBuilder {
        self.field(Property::AppId, text.into())
    }

    pub(crate) fn field(mut self, property: Property, bytes: impl Into<Vec<u8>>) -> MessageBuilder {
        self.fields.push((property, bytes.into()));
        self
    }

    /// Makes the message.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a text property or a header's name is
    /// longer than 255 bytes, headers are nested more than 64 deep, or all of them together do not
    /// fit in an AMQP frame of 128 KiB.
    pub fn build(self) -> Result<Message, Error> {
        self.headers.check().map_err(|cause| Error::invalid(format!("invalid headers: {cause}")))?;
        let removed: Vec<&str> = self.removed.iter().map(String::as_str).collect();
        let headers = self.base.header_bytes().edited(&removed, &self.headers);
        let mut properties =
            self.base.properties().with(Property::Headers, Some(&headers[..]).filter(|it| !it.is_empty()));
        for (property, field) in &self.fields {
            if field.len() > MAX_SHORT_BYTES {
                let length = field.len();
                return Err(Error::invalid(format!(
                    "property {property:?} has {length} bytes; the limit is 255"
                )));
            }
            properties = properties.with(*property, Some(field));
        }
        let message = self.base.with_properties(properties);
        match message.head().properties.len() {
            0..=MAX_PROPERTY_BYTES => Ok(message),
            length => Err(Error::invalid(format!(
                "properties and headers take {length} bytes; the limit is {MAX_PROPERTY_BYTES}"
            ))),
        }
    }
}
