//! Messages out of a queue: get and peek.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::properties::describe_properties;
use crate::engine::access::Right;
use crate::engine::queues::{Acker, Cause, Entry, Outcome, Queue};
use crate::error::Error;
use crate::management::budget::Reservation;
use crate::management::call::Call;
use crate::management::failure::{Failure, OrMissing, Reply, to_json};
use crate::management::fields::{Fields, absent, from_bytes};
use crate::management::json::FetchedMessage;
use crate::management::output::Output;

/// The most messages in one answer.
const MAX_MESSAGES: usize = 10_000;
/// An answer ends early once its bodies add up to this.
const MAX_BODY_BYTES: u64 = 64 << 20;
/// Roughly the memory of a message beside its body.
pub(super) const MESSAGE_BYTES: usize = 512;
/// A payload is encoded this much at a time. A multiple of 3, so that base64 needs no padding in between.
const PIECE_BYTES: usize = 12 << 10;
pub(super) const DEFAULT_PEEK_COUNT: usize = 10;
pub(super) const COUNT: &str = "a whole number of at least 0";

/// Messages that are out of their queue. Unless they are settled, they go back as they were.
#[derive(Default)]
struct Fetched {
    acker: Option<Acker>,
    entries: Vec<Entry>,
}

/// How bodies are shown.
pub(super) struct Style {
    is_base64: bool,
    max_bytes: usize,
}

/// The messages are settled only after they have been handed to the connection, so they go back to the
/// queue if the client hangs up or stops reading during a long answer.
pub async fn get(call: Call) -> Reply {
    let queue = readable_queue(&call)?;
    let (count, style, outcome) = {
        let body = call.json().await?;
        let fields = Fields::of(&body)?;
        (read_count(fields)?.ok_or_else(|| absent("count"))?, Style::of(fields)?, read_outcome(fields)?)
    };
    let (_, mut reservation) = reserve(&call, &queue, count).await?;
    let (mut fetched, mut remaining, mut body_bytes) = (Fetched::default(), Vec::new(), 0);
    while remaining.len() < count && body_bytes < MAX_BODY_BYTES {
        let Some(got) = queue.get(false).await.or_missing()? else { break };
        remaining.push(got.remaining);
        let (entry, acker) = got.open();
        body_bytes += entry.body_bytes();
        fetched.acker = Some(acker);
        fetched.entries.push(entry);
    }
    reservation.shrink_to(memory_of(&fetched.entries));
    let mut output = call.json_output();
    style.write_all(&mut output, &queue, &fetched.entries, |index| remaining[index]).await?;
    fetched.settle(outcome);
    output.finish().await
}

/// Like a get, but nothing leaves the queue or is marked.
pub async fn peek(call: Call) -> Reply {
    let queue = readable_queue(&call)?;
    let (offset, count, style) = {
        let body = call.json().await?;
        let fields = Fields::of(&body)?;
        let offset: usize = fields.number("offset", COUNT)?.unwrap_or(0);
        (offset, read_count(fields)?.unwrap_or(DEFAULT_PEEK_COUNT), Style::of(fields)?)
    };
    let (ready, mut reservation) = reserve(&call, &queue, count).await?;
    let entries = queue.peek(offset, count).await?;
    reservation.shrink_to(memory_of(&entries));
    let mut output = call.json_output();
    style
        .write_all(&mut output, &queue, &entries, |index| ready.saturating_sub((offset + index + 1) as u64))
        .await?;
    output.finish().await
}

fn readable_queue(call: &Call) -> Result<Arc<Queue>, Failure> {
    let vhost = call.vhost_with(Right::Read, "queue", call.named("queue"))?;
    Ok(Arc::clone(&vhost.queue(call.named("queue"), None).or_missing()?.queue))
}

/// Reserves the most memory that `count` messages of `queue` can take. Also returns how many are ready.
async fn reserve(call: &Call, queue: &Arc<Queue>, count: usize) -> Result<(u64, Reservation), Failure> {
    call.release_body();
    let (ready, largest) = (queue.stats().await.or_missing()?.ready, call.core().max_body_bytes as u64);
    let body_bytes = ready.body_bytes.min(count as u64 * largest).min(MAX_BODY_BYTES + largest);
    let bytes = body_bytes as usize + count.min(ready.count as usize) * MESSAGE_BYTES;
    Ok((ready.count, call.app.budget.reserve(bytes).await?))
}

fn memory_of(entries: &[Entry]) -> usize {
    entries.iter().map(|entry| entry.body_bytes() as usize + MESSAGE_BYTES).sum()
}

/// A larger count gets as many as one answer holds.
pub(super) fn read_count(fields: Fields<'_>) -> Result<Option<usize>, Error> {
    Ok(fields.number::<usize>("count", COUNT)?.map(|count| count.min(MAX_MESSAGES)))
}

fn read_outcome(fields: Fields<'_>) -> Result<Outcome, Error> {
    match fields.needed("ackmode")? {
        "ack_requeue_false" => Ok(Outcome::Ack),
        "reject_requeue_false" => Ok(Outcome::Reject),
        "ack_requeue_true" => Ok(Outcome::Requeue(Cause::Nack)),
        "reject_requeue_true" => Ok(Outcome::Requeue(Cause::Failure)),
        _ => Err(Error::invalid(
            "'ackmode' must be ack_requeue_true, ack_requeue_false, reject_requeue_true or reject_requeue_false",
        )),
    }
}

impl Fetched {
    fn settle(&mut self, outcome: Outcome) {
        if let Some(acker) = self.acker.take() {
            acker.settle(self.entries.drain(..), outcome, None);
        }
    }
}

impl Drop for Fetched {
    fn drop(&mut self) {
        self.settle(Outcome::Requeue(Cause::Unseen));
    }
}

impl Style {
    pub(super) fn of(fields: Fields<'_>) -> Result<Style, Error> {
        let is_base64 = match fields.text("encoding")? {
            None | Some("auto") => false,
            Some("base64") => true,
            Some(_) => return Err(Error::invalid("'encoding' must be auto or base64")),
        };
        Ok(Style { is_base64, max_bytes: fields.number("truncate", COUNT)?.unwrap_or(usize::MAX) })
    }

    /// Writes `entries` as a list. `remaining` says how many messages wait behind the one at an index.
    async fn write_all(
        &self,
        output: &mut Output<'_>,
        queue: &Queue,
        entries: &[Entry],
        remaining: impl Fn(usize) -> u64,
    ) -> Result<(), Failure> {
        output.write(b"[").await?;
        for (index, entry) in entries.iter().enumerate() {
            if index > 0 {
                output.write(b",").await?;
            }
            let details = FetchedMessage { message_count: remaining(index), ..FetchedMessage::default() };
            self.write(output, queue, entry, details).await?;
        }
        output.write(b"]").await
    }

    /// Writes one message. `details` has the fields that the message itself does not give.
    pub(super) async fn write(
        &self,
        output: &mut Output<'_>,
        queue: &Queue,
        entry: &Entry,
        details: FetchedMessage,
    ) -> Result<(), Failure> {
        const AFTER_PAYLOAD: &[u8] = b"\"}";
        let (message, body) = (&entry.message, entry.message.body());
        let text = str::from_utf8(body).ok().filter(|_| !self.is_base64);
        let without_payload = to_json(&FetchedMessage {
            payload_bytes: body.len() as u64,
            redelivered: entry.is_redelivered(),
            exchange: from_bytes(message.head().exchange),
            routing_key: from_bytes(message.head().key.unwrap_or(queue.name.as_bytes())),
            properties: describe_properties(message),
            payload_encoding: if text.is_some() { "string" } else { "base64" }.into(),
            ..details
        });
        output.write(&without_payload[..without_payload.len() - AFTER_PAYLOAD.len()]).await?;
        if let Some(text) = text {
            let mut rest = &text[..text.floor_char_boundary(self.max_bytes)];
            while !rest.is_empty() {
                let (piece, after) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
                let quoted = to_json(&piece);
                output.write(&quoted[1..quoted.len() - 1]).await?;
                rest = after;
            }
        } else {
            for piece in body[..body.len().min(self.max_bytes)].chunks(PIECE_BYTES) {
                output.write(BASE64_STANDARD.encode(piece).as_bytes()).await?;
            }
        }
        output.write(AFTER_PAYLOAD).await
    }
}
