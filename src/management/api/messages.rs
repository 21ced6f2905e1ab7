//! Messages in and out: publish, get and peek.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value as Json, json};

use crate::dispatch::{Handle, Queue};
use crate::engine::access::Right;
use crate::engine::publish::{Outbox, check_routing_key, check_user_id};
use crate::engine::topology::nearest;
use crate::error::Error;
use crate::management::call::Call;
use crate::management::failure::{Failure, OrMissing, Reply, ok};
use crate::management::fields::{self, Fields, absent, from_bytes, from_table};
use crate::message::{Head, Message, Property};
use crate::queue::{Cause, Entry, Flag, Outcome};
use crate::sync::Receipt;

/// The most messages in one answer.
const MAX_MESSAGES: usize = 10_000;
/// A get stops early once its bodies add up to this.
const MAX_GET_BYTES: u64 = 64 << 20;
const DEFAULT_PEEK_COUNT: usize = 10;
/// What a publish may take beside twice the largest body.
const ENVELOPE_BYTES: usize = 1 << 20;
const COUNT: &str = "a whole number of at least 0";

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

/// Answers once the message is as safe as a confirm would say.
pub async fn publish(call: Call) -> Reply {
    let exchange = call.exchange_named("exchange");
    let vhost = call.vhost_with(Right::Write, "exchange", exchange)?;
    let body = fields::parse(&call.bytes(2 * call.core().max_body_bytes + ENVELOPE_BYTES).await?)?;
    let fields = Fields::of(&body)?;
    let key = fields.needed("routing_key")?.as_bytes();
    check_routing_key(key)?;
    let message = read_message(fields)?;
    let message = message.with_head(Head { exchange: exchange.as_bytes(), key: Some(key), ..message.head() });
    check_user_id(&message, &call.user)?;
    call.core().check_publish(&message)?;
    let (mut outbox, receipt) = (Outbox::new(vhost), Receipt::default());
    outbox.aim(exchange)?;
    let is_routed = outbox.route(key, &message)?;
    outbox.add(0, message);
    outbox.flush(Some(&receipt));
    let verdict = receipt.verdict().await;
    match (verdict.failed, verdict.refused.is_empty()) {
        (true, _) => Err(Failure::internal("the message could not be stored; the log says why")),
        (false, false) => Err(Failure::bad_request("a queue is at its length limit and refused the message")),
        (false, true) => ok(&json!({ "routed": is_routed })),
    }
}

fn read_message(fields: Fields<'_>) -> Result<Message, Error> {
    let payload: Vec<u8> = match fields.text("payload_encoding")? {
        None | Some("string") => fields.needed("payload")?.into(),
        Some("base64") => fields.base64("payload")?.ok_or_else(|| absent("payload"))?,
        Some(_) => return Err(Error::invalid("'payload_encoding' must be string or base64")),
    };
    let mut builder = Message::builder(payload);
    let Some(properties) = fields.object("properties")? else { return builder.build() };
    let known =
        || TEXTS.iter().chain(&OCTETS).map(|(name, _)| *name).chain(["headers", "timestamp", "cluster_id"]);
    if let Some(name) = properties.keys().find(|name| !known().any(|known| known == *name)) {
        let nearest = nearest(name, known());
        return Err(Error::invalid(format!(
            "'{name}' is not a message property; the nearest is '{nearest}'"
        )));
    }
    for (name, property) in TEXTS {
        if let Some(text) = properties.text(name)? {
            builder = builder.field(property, text);
        }
    }
    for (name, property) in OCTETS {
        if let Some(octet) = properties.number::<u8>(name, "a whole number from 0 to 255")? {
            builder = builder.field(property, [octet]);
        }
    }
    if let Some(seconds) = properties.number("timestamp", COUNT)? {
        builder = builder.timestamp(seconds);
    }
    properties
        .table("headers")?
        .iter()
        .fold(builder, |all, (name, value)| all.header(name, value.clone()))
        .build()
}

/// Messages that are out of their queue. Unless they are settled, they go back as they were.
#[derive(Default)]
struct Fetched {
    handle: Option<Handle>,
    entries: Vec<Entry>,
}

impl Fetched {
    fn settle(&mut self, outcome: Outcome) {
        if let Some(handle) = self.handle.take() {
            handle.settle(self.entries.drain(..), outcome, None);
        }
    }
}

impl Drop for Fetched {
    fn drop(&mut self) {
        self.settle(Outcome::Requeue(Cause::Unseen));
    }
}

pub async fn get(call: Call) -> Reply {
    let queue = readable_queue(&call)?;
    let body = call.json().await?;
    let fields = Fields::of(&body)?;
    let (count, style) = (read_count(fields)?.ok_or_else(|| absent("count"))?, Style::of(fields)?);
    let outcome = match fields.needed("ackmode")? {
        "ack_requeue_false" => Outcome::Ack,
        "reject_requeue_false" => Outcome::Reject,
        "ack_requeue_true" => Outcome::Requeue(Cause::Nack),
        "reject_requeue_true" => Outcome::Requeue(Cause::Failure),
        _ => {
            return Err(Failure::bad_request(
                "'ackmode' must be ack_requeue_true, ack_requeue_false, reject_requeue_true or reject_requeue_false",
            ));
        }
    };
    let (mut fetched, mut shown, mut body_bytes) = (Fetched::default(), Vec::new(), 0);
    while shown.len() < count && body_bytes < MAX_GET_BYTES {
        let Some(got) = queue.get(false).await.or_missing()? else { break };
        let remaining = got.remaining;
        let (entry, handle) = got.open();
        body_bytes += entry.body_bytes();
        shown.push(style.describe(&queue, &entry, remaining));
        fetched.handle = Some(handle);
        fetched.entries.push(entry);
    }
    fetched.settle(outcome);
    ok(&shown.into())
}

/// Like a get, but nothing leaves the queue or is marked.
pub async fn peek(call: Call) -> Reply {
    let queue = readable_queue(&call)?;
    let body = call.json().await?;
    let fields = Fields::of(&body)?;
    let (offset, style) = (fields.number("offset", COUNT)?.unwrap_or(0), Style::of(fields)?);
    let entries = queue.peek(offset, read_count(fields)?.unwrap_or(DEFAULT_PEEK_COUNT)).await?;
    let ready = queue.stats().await?.ready.count;
    let describe = |(entry, place): (&Entry, u64)| style.describe(&queue, entry, ready.saturating_sub(place));
    ok(&entries.iter().zip(offset as u64 + 1..).map(describe).collect())
}

fn readable_queue(call: &Call) -> Result<Arc<Queue>, Failure> {
    let vhost = call.vhost_with(Right::Read, "queue", call.named("queue"))?;
    Ok(Arc::clone(&vhost.queue(call.named("queue"), None).or_missing()?.queue))
}

/// A larger count gets as many as one answer holds.
fn read_count(fields: Fields<'_>) -> Result<Option<usize>, Error> {
    Ok(fields.number::<usize>("count", COUNT)?.map(|count| count.min(MAX_MESSAGES)))
}

/// How bodies are shown.
struct Style {
    is_base64: bool,
    max_bytes: usize,
}

impl Style {
    fn of(fields: Fields<'_>) -> Result<Style, Error> {
        let is_base64 = match fields.text("encoding")? {
            None | Some("auto") => false,
            Some("base64") => true,
            Some(_) => return Err(Error::invalid("'encoding' must be auto or base64")),
        };
        Ok(Style { is_base64, max_bytes: fields.number("truncate", COUNT)?.unwrap_or(usize::MAX) })
    }

    fn describe(&self, queue: &Queue, entry: &Entry, remaining: u64) -> Json {
        let (message, body) = (&entry.message, entry.message.body());
        let (payload, encoding): (String, &str) = match str::from_utf8(body) {
            Ok(text) if !self.is_base64 => {
                (text[..text.floor_char_boundary(self.max_bytes)].into(), "string")
            }
            _ => (BASE64_STANDARD.encode(&body[..body.len().min(self.max_bytes)]), "base64"),
        };
        json!({
            "payload_bytes": body.len(),
            "redelivered": entry.is(Flag::Redelivered),
            "exchange": from_bytes(message.head().exchange),
            "routing_key": from_bytes(message.head().key.unwrap_or(queue.name.as_bytes())),
            "message_count": remaining,
            "properties": describe_properties(message),
            "payload": payload,
            "payload_encoding": encoding,
        })
    }
}

/// A message's properties, under RabbitMQ's names.
pub fn describe_properties(message: &Message) -> Map<String, Json> {
    let texts = TEXTS.map(|(name, property)| (name, message.property(property).map(from_bytes)));
    let octet = |property| message.property(property).and_then(<[u8]>::first).map(|octet| Json::from(*octet));
    let octets = OCTETS.map(|(name, property)| (name, octet(property)));
    let others = [
        ("timestamp", message.timestamp().map(Json::from)),
        ("headers", message.property(Property::Headers).map(|_| from_table(&message.headers()))),
    ];
    texts
        .into_iter()
        .chain(octets)
        .chain(others)
        .filter_map(|(name, value)| Some((name.into(), value?)))
        .collect()
}
