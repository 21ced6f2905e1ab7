//! Publishing one message.

use std::sync::Arc;

use serde_json::Value as Json;

use super::properties::with_properties;
use crate::engine::access::Right;
use crate::engine::queues::Queue;
use crate::error::Error;
use crate::management::call::Call;
use crate::management::failure::{Failure, Reply, ok};
use crate::management::fields::{Fields, absent};
use crate::management::json::{Object, PublishOutcome, Published};
use crate::management::raw::{self, MAX_TREE_TEXT_BYTES, Raw, TREE_FACTOR};
use crate::message::Message;
use crate::session::Publisher;
use crate::sync::Verdict;

/// Answers once the message is as safe as a confirm would say. With `outcomes` in the query, it tells what
/// each queue did, and a refusal is no error.
pub async fn publish(call: Call) -> Reply {
    let exchange = call.exchange_named("exchange");
    let vhost = call.vhost_with(Right::Write, "exchange", exchange)?;
    let wants_outcomes = call.query_flag("outcomes")?;
    // The text, the payload as a string and as a message, and the other fields as a tree.
    let need = |length: usize| 3 * length + length.min(MAX_TREE_TEXT_BYTES / 4) * TREE_FACTOR;
    let max_bytes = 2 * call.core().max_body_bytes + MAX_TREE_TEXT_BYTES;
    let (key, message) = read(&parse(&call.bytes(max_bytes, need).await?)?)?;
    let publisher = Publisher::remote(call.core(), &call.user);
    let (routed, queues, verdict) =
        publisher.publish_confirmed(&vhost, exchange, key.as_bytes(), &message).await?;
    if verdict.failed {
        return Err(Failure::internal("the message could not be stored; the log says why"));
    }
    match verdict.refused.first() {
        Some(first) if !wants_outcomes => Err(Failure::bad_request(format!(
            "queue '{}' is at its length limit and refused the message; {} of its {} queues did not refuse it",
            queues[*first as usize].name,
            queues.len() - verdict.refused.len(),
            queues.len(),
        ))),
        _ => ok(&Published { routed, queues: wants_outcomes.then(|| outcomes(&queues, &verdict)) }),
    }
}

/// What became of the message in each of its `queues`, by name.
fn outcomes(queues: &[Arc<Queue>], verdict: &Verdict) -> Vec<PublishOutcome> {
    let exceptions =
        [("refused", &verdict.refused), ("duplicate", &verdict.duplicates), ("deleted", &verdict.deleted)];
    let outcome = |(index, queue): (u32, &Arc<Queue>)| {
        let exception = exceptions.iter().find(|(_, indexes)| indexes.binary_search(&index).is_ok());
        let usual = if queue.rules().forwards { "delayed" } else { "taken" };
        PublishOutcome { name: queue.name.to_string(), outcome: exception.map_or(usual, |it| it.0).into() }
    };
    let mut all: Vec<_> = (0..).zip(queues).map(outcome).collect();
    all.sort_unstable_by(|one, other| one.name.cmp(&other.name));
    all
}

/// The fields that a publish reads. Only a payload that is a string may be larger than a tree's limit.
fn parse(bytes: &[u8]) -> Result<Json, Error> {
    let text = raw::decode(bytes)?;
    let members = Raw::new(&text)?.members().ok_or_else(|| Error::invalid("expected a JSON object"))?;
    let mut fields = Object::new();
    for (key, value) in members {
        let parsed = match key.as_str() {
            "payload" if value.as_str().starts_with('"') => value.parse_string().map(Json::from),
            "payload" | "payload_encoding" | "routing_key" | "properties" => value.parse(),
            _ => continue,
        };
        let parsed = parsed.map_err(|error| Error::invalid(format!("'{key}': {error}")))?;
        fields.insert(key, parsed);
    }
    Ok(fields.into())
}

/// The routing key and the message.
fn read(body: &Json) -> Result<(String, Message), Error> {
    let fields = Fields::of(body)?;
    let key = fields.text_or_number("routing_key")?.ok_or_else(|| absent("routing_key"))?;
    let payload: Vec<u8> = match fields.text("payload_encoding")? {
        None | Some("string") => fields.needed("payload")?.into(),
        Some("base64") => fields.base64("payload")?.ok_or_else(|| absent("payload"))?,
        Some(_) => return Err(Error::invalid("'payload_encoding' must be string or base64")),
    };
    let builder = Message::builder(payload);
    let builder = match fields.object("properties")? {
        Some(properties) => with_properties(builder, properties)?,
        None => builder,
    };
    Ok((key, builder.build()?))
}
