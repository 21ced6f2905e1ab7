//! Where a dead letter goes, and the history that it carries in its `x-death` header.

use std::sync::Arc;

use super::directory::Directory;
use super::exchange::Exchange;
use super::route::{Router, extra_keys};
use crate::dispatch::{Queue, Targets};
use crate::message::wire::{put_short, put_sized};
use crate::message::{
    BCC, CC, DEATH_HEADER, DELIVERY_COUNT_HEADER, Head, Message, Properties, Property, Table, Value,
};
use crate::queue::{Entry, Flag, Outbound, Reason, Rules};

/// The order in which RabbitMQ writes the fields of a death, which some clients match on.
const FIELD_ORDER: [&str; 6] = ["count", "reason", "queue", "time", "exchange", "routing-keys"];
/// The most queues and reasons that a history names. The oldest goes first.
const MAX_DEATHS: usize = 128;

/// Finds the queues that `letter` goes on to from the queue `from`, whose rules are `rules`. Returns the
/// message as they are to get it.
pub(super) fn route(
    directory: &Directory,
    from: &Queue,
    rules: &Rules,
    letter: &Outbound,
    now_us: u64,
    to: &mut Targets,
) -> Message {
    let message = &letter.entry.message;
    let reason = match letter.reason {
        Reason::Rejected => "rejected",
        Reason::Expired => "expired",
        Reason::MaxLength => "maxlen",
        Reason::DeliveryLimit => "delivery_limit",
        Reason::Due => {
            find_targets(directory, &from.name, message, to);
            if to.is_empty() {
                directory.with_exchange(&from.name, |exchange| exchange.dropped.add(1));
            }
            return message.clone();
        }
    };
    let Some(exchange) = &rules.dead_letter_exchange else { return message.clone() };
    let (message, history) = dead_letter(&letter.entry, &from.name, reason, exchange, rules, now_us);
    find_targets(directory, exchange, &message, to);
    to.retain(|target| !is_cycle(&history, target));
    // Under `at-least-once` a letter that finds no queue stays, and comes here again.
    if !(to.is_empty() && rules.at_least_once) {
        directory.with_exchange(exchange, |exchange| exchange.count_forwarded(1, !to.is_empty()));
    }
    message
}

/// Looks the exchange up even in a virtual host that has ended, so that a letter which is under way as the
/// engine closes meets a closed queue and stays on disk, and is not taken for unroutable.
fn find_targets(directory: &Directory, exchange: &str, message: &Message, to: &mut Targets) {
    let key = message.head().key.unwrap_or_default();
    // Only a malformed `CC` or `BCC` is an error, and such a message reaches no queue.
    directory.with_exchange(exchange, |exchange| {
        let count = |passed: &Arc<Exchange>, went_on| passed.count_forwarded(1, went_on);
        Router(directory).trace(exchange, key, message, |queue, _| to.push(Arc::clone(queue)), count)
    });
    to.sort_unstable_by_key(|queue| queue.id);
    to.dedup();
}

/// The message as it leaves `queue`, and its history, the latest death first.
fn dead_letter(
    entry: &Entry,
    queue: &str,
    reason: &str,
    exchange: &str,
    rules: &Rules,
    now_us: u64,
) -> (Message, Vec<Value>) {
    let message: &Message = &entry.message;
    let head: Head<'_> = message.head();
    let own_key: &[u8] = head.key.unwrap_or(queue.as_bytes());
    let mut history: Vec<Value> = match message.header(DEATH_HEADER) {
        Some(Value::Array(deaths)) if entry.is(Flag::Forwarded) => deaths,
        _ => Vec::new(),
    };
    let is_first: bool = history.is_empty();
    let is_same =
        |death: &Value| field(death, "queue") == Some(queue) && field(death, "reason") == Some(reason);
    let earlier: Option<Value> = history.iter().position(is_same).map(|at| history.remove(at));
    let death: Table = match earlier {
        Some(Value::Table(death)) => {
            let count: i64 = death.get("count").and_then(Value::as_i64).unwrap_or(0);
            death.with("count", count.saturating_add(1))
        }
        _ => {
            let keys = std::iter::once(own_key.to_vec())
                .chain(extra_keys(message.header_bytes(), CC).unwrap_or_default());
            let mut death: Table = Table::new()
                .with("count", 1_i64)
                .with("reason", reason)
                .with("queue", queue)
                .with("time", Value::Timestamp(now_us / 1_000_000))
                .with("exchange", Value::String(head.exchange.into()))
                .with("routing-keys", Value::Array(keys.map(Value::String).collect()));
            if let Some(expiration) = message.property(Property::Expiration) {
                death.insert("original-expiration", Value::String(expiration.into()));
            }
            death
        }
    };
    history.insert(0, death.into());
    history.truncate(MAX_DEATHS);

    let mut set: Table = Table::new();
    for which in ["first", "last"].into_iter().skip(usize::from(!is_first)) {
        set.insert(format!("x-{which}-death-reason"), reason);
        set.insert(format!("x-{which}-death-queue"), queue);
        set.insert(format!("x-{which}-death-exchange"), Value::String(head.exchange.into()));
    }
    let key = rules.dead_letter_key.as_deref();
    let mut removed = vec![DEATH_HEADER];
    removed.extend(rules.counts_returns().then_some(DELIVERY_COUNT_HEADER));
    removed.extend(key.iter().flat_map(|_| [CC, BCC]));
    let mut headers = message.header_bytes().edited(&removed, &set);
    put_history(&mut headers, &history);
    let properties: Properties<'_> =
        message.properties().with(Property::Expiration, None).with(Property::Headers, Some(&headers));
    let key: &[u8] = key.map_or(own_key, str::as_bytes);
    (
        message.with_head(Head {
            exchange: exchange.as_bytes(),
            key: Some(key),
            properties: &properties.encode(),
        }),
        history,
    )
}

/// Appends the `x-death` header. A [`Table`] would write each death's fields in order of name.
fn put_history(headers: &mut Vec<u8>, history: &[Value]) {
    put_short(headers, DEATH_HEADER.as_bytes());
    headers.push(b'A');
    put_sized(headers, |out| {
        for death in history.iter().filter_map(Value::as_table) {
            let mut fields: Vec<_> = death.iter().collect();
            fields
                .sort_by_key(|(name, _)| FIELD_ORDER.iter().position(|it| it == name).unwrap_or(usize::MAX));
            out.push(b'F');
            put_sized(out, |out| {
                for (name, value) in fields {
                    put_short(out, name.as_bytes());
                    value.encode(out);
                }
            });
        }
    });
}

fn field<'a>(death: &'a Value, name: &str) -> Option<&'a str> {
    death.as_table()?.get(name)?.as_str()
}

/// Whether the letter has died in `target` before, with no rejection since.
fn is_cycle(history: &[Value], target: &Arc<Queue>) -> bool {
    let mut unattended = history.iter().take_while(|death| field(death, "reason") != Some("rejected"));
    unattended.any(|death| field(death, "queue") == Some(&target.name))
        && !target.has_rule(|rules| rules.forwards)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::TableBytes;

    #[test]
    fn the_fields_of_every_death_are_written_in_rabbitmqs_order() {
        let death = FIELD_ORDER
            .iter()
            .fold(Table::new().with("original-expiration", "1"), |it, name| it.with(*name, 1));
        let mut headers = Vec::new();

        put_history(&mut headers, &[death.clone().into(), death.clone().into()]);

        let words = String::from_utf8_lossy(&headers);
        let words = words.split(|letter: char| !(letter.is_ascii_lowercase() || letter == '-'));
        let initials: String = words.filter(|word| word.len() > 3).map(|word| &word[..2]).collect();
        assert_eq!(initials, format!("x-{0}{0}", "corequtiexroor"));
        assert_eq!(TableBytes(&headers).get(DEATH_HEADER), Some(Value::Array(vec![death.into(); 2])));
    }
}
