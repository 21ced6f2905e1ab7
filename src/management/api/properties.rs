//! A message's properties, to and from JSON under RabbitMQ's names.

use serde_json::Value as Json;

use crate::error::Error;
use crate::management::fields::{Fields, from_bytes, from_table};
use crate::management::json::Object;
use crate::message::{Message, MessageBuilder, Property};

const TEXTS: [(&str, Property); 9] = [
    ("content_type", Property::ContentType),
    ("content_encoding", Property::ContentEncoding),
    ("correlation_id", Property::CorrelationId),
    ("reply_to", Property::ReplyTo),
    ("expiration", Property::Expiration),
    ("message_id", Property::MessageId),
    ("type", Property::Type),
    ("user_id", Property::UserId),
    ("app_id", Property::AppId),
];
const OCTETS: [(&str, Property); 2] =
    [("delivery_mode", Property::DeliveryMode), ("priority", Property::Priority)];

/// As on RabbitMQ, a name that is no property is passed over. Clients send their whole property objects.
pub fn with_properties(mut builder: MessageBuilder, properties: Fields<'_>) -> Result<MessageBuilder, Error> {
    for (name, property) in TEXTS {
        if let Some(text) = properties.text_or_number(name)? {
            builder = builder.field(property, text.as_str());
        }
    }
    for (name, property) in OCTETS {
        if let Some(octet) = properties.number::<u8>(name, "a whole number from 0 to 255")? {
            builder = builder.field(property, [octet]);
        }
    }
    if let Some(seconds) = properties.number("timestamp", "a whole number of at least 0")? {
        builder = builder.timestamp(seconds);
    }
    Ok(properties
        .table("headers")?
        .iter()
        .fold(builder, |all, (name, value)| all.header(name, value.clone())))
}

/// A message's properties, under RabbitMQ's names.
pub fn describe_properties(message: &Message) -> Object {
    let texts =
        TEXTS.map(|(name, property)| (name, message.property(property).map(from_bytes).map(Json::from)));
    let octet = |property| message.property(property).and_then(<[u8]>::first).map(|octet| Json::from(*octet));
    let octets = OCTETS.map(|(name, property)| (name, octet(property)));
    let others = [
        ("timestamp", message.timestamp().map(Json::from)),
        ("headers", message.property(Property::Headers).map(|_| from_table(&message.headers()).into())),
    ];
    let all = texts.into_iter().chain(octets).chain(others);
    all.filter_map(|(name, value)| Some((name.into(), value?))).collect()
}
