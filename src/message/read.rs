//! Reading a message's properties and headers, and deriving an edited copy.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;

use super::{
    DELIVER_AT_HEADER, Head, MAX_DELIVER_AT_MS, Message, Properties, Property, Table, TableBytes, Value,
};

/// The text properties read as `None` when they are absent, or not UTF-8.
impl Message {
    /// The header called `name`.
    pub fn header(&self, name: &str) -> Option<Value> {
        self.header_bytes().get(name)
    }

    /// All headers.
    pub fn headers(&self) -> Table {
        Table::decode(self.header_bytes().0).unwrap_or_default()
    }

    /// The body's media type, such as `application/json`.
    pub fn content_type(&self) -> Option<&str> {
        self.text(Property::ContentType)
    }

    /// The body's encoding, such as `gzip`.
    pub fn content_encoding(&self) -> Option<&str> {
        self.text(Property::ContentEncoding)
    }

    /// The priority, which counts on a queue that has a maximum priority.
    pub fn priority(&self) -> Option<u8> {
        self.property(Property::Priority)?.first().copied()
    }

    /// What ties a reply to its request.
    pub fn correlation_id(&self) -> Option<&str> {
        self.text(Property::CorrelationId)
    }

    /// Where a reply should go.
    pub fn reply_to(&self) -> Option<&str> {
        self.text(Property::ReplyTo)
    }

    /// How long the message may wait in a queue.
    #[inline]
    pub fn expiration(&self) -> Option<Duration> {
        self.text(Property::Expiration)?.parse().ok().map(Duration::from_millis)
    }

    /// The publisher's name for this message.
    pub fn message_id(&self) -> Option<&str> {
        self.text(Property::MessageId)
    }

    /// The publisher's time for this message, in seconds since 1970.
    pub fn timestamp(&self) -> Option<u64> {
        self.property(Property::Timestamp)?.first_chunk().copied().map(u64::from_be_bytes)
    }

    /// The publisher's name for this sort of message: AMQP's `type`.
    pub fn message_type(&self) -> Option<&str> {
        self.text(Property::Type)
    }

    /// The user who published it. Over AMQP the server has checked this.
    pub fn user_id(&self) -> Option<&str> {
        self.text(Property::UserId)
    }

    /// The application that published it.
    pub fn app_id(&self) -> Option<&str> {
        self.text(Property::AppId)
    }

    /// Its time of delivery, if it has one. The error is a header that is no such time.
    #[inline]
    pub(crate) fn deliver_at_ms(&self) -> Option<Result<u64, Value>> {
        let value = self.header(DELIVER_AT_HEADER).filter(|value| *value != Value::Void)?;
        let at_ms = match (&value, value.as_str()) {
            (Value::Timestamp(seconds), _) => Some(*seconds as f64 * 1000.0),
            (_, Some(text)) => text.trim().parse().ok(),
            _ => value.as_f64(),
        };
        // The cast takes a time before 1970 to zero.
        Some(
            at_ms
                .filter(|at_ms| *at_ms <= MAX_DELIVER_AT_MS as f64)
                .map(|at_ms| at_ms.ceil() as u64)
                .ok_or(value),
        )
    }

    #[inline]
    fn text(&self, property: Property) -> Option<&str> {
        str::from_utf8(self.property(property)?).ok()
    }

    #[inline(always)]
    pub(crate) fn property(&self, property: Property) -> Option<&[u8]> {
        if self.is_bare() && property != Property::DeliveryMode { None } else { self.find(property) }
    }

    fn find(&self, property: Property) -> Option<&[u8]> {
        property.find_in(self.head().properties)
    }

    pub(crate) fn properties(&self) -> Properties<'_> {
        Properties::parse(self.head().properties).unwrap_or_default()
    }

    #[inline]
    pub(crate) fn header_bytes(&self) -> TableBytes<'_> {
        TableBytes(self.property(Property::Headers).unwrap_or_default())
    }

    pub(crate) fn with_properties(&self, properties: Properties<'_>) -> Message {
        self.with_head(Head { properties: &properties.encode(), ..self.head() })
    }

    /// A copy without the headers named in `remove`, and with those of `set`.
    pub(crate) fn with_headers(&self, remove: &[&str], set: &Table) -> Message {
        let headers = self.header_bytes().edited(remove, set);
        self.with_properties(self.properties().with(Property::Headers, Some(&headers)))
    }

    /// A copy that says why it was rejected, in at most 1 KiB.
    pub(crate) fn with_reject_reason(&self, reason: &str) -> Message {
        let reason = &reason[..reason.floor_char_boundary(super::MAX_REJECT_REASON_BYTES)];
        self.with_headers(&[], &Table::new().with(super::REJECT_REASON_HEADER, reason))
    }

    /// The message as a client may see it, which is without its `BCC` header.
    pub(crate) fn without_bcc(&self) -> Message {
        match self.header_bytes().find(super::BCC) {
            Some(_) => self.with_headers(&[super::BCC], &Table::new()),
            None => self.clone(),
        }
    }
}

/// Two messages are equal if their bodies, properties and headers are, and any Rust value is one and the same.
/// The exchange and routing key by which they came do not count.
impl PartialEq for Message {
    fn eq(&self, other: &Message) -> bool {
        let rest = |message: &Message| message.properties().with(Property::Headers, None).encode();
        let value = |message: &Message| message.any_value().map(|it| std::ptr::from_ref(it).cast::<()>());
        self.body() == other.body()
            && value(self) == value(other)
            && (self.head().properties == other.head().properties
                || (rest(self) == rest(other) && self.headers() == other.headers()))
    }
}

impl Eq for Message {}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN_BYTES: usize = 64;
        let body = self.body();
        f.debug_struct("Message")
            .field("body_bytes", &body.len())
            .field("body", &format_args!("\"{}\"", body[..body.len().min(SHOWN_BYTES)].escape_ascii()))
            .field("headers", &self.headers())
            .finish_non_exhaustive()
    }
}

impl From<&[u8]> for Message {
    #[inline]
    fn from(body: &[u8]) -> Message {
        Message::copied(Head::PLAIN, body)
    }
}

impl<const N: usize> From<&[u8; N]> for Message {
    #[inline]
    fn from(body: &[u8; N]) -> Message {
        Message::copied(Head::PLAIN, body)
    }
}

impl<const N: usize> From<[u8; N]> for Message {
    #[inline]
    fn from(body: [u8; N]) -> Message {
        Message::copied(Head::PLAIN, &body)
    }
}

macro_rules! message_from {
    ($make:ident: $($body:ty),*) => {$(
        impl From<$body> for Message {
            #[inline]
            fn from(body: $body) -> Message {
                message_from!(@$make body)
            }
        }
    )*};
    (@copied $body:ident) => { Message::copied(Head::PLAIN, $body.as_ref()) };
    (@owned $body:ident) => { Message::owned(Head::PLAIN, $body) };
}

message_from!(copied: &str, &String, &Vec<u8>);
message_from!(owned: String, Vec<u8>, Box<[u8]>, Bytes);
