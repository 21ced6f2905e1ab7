//! Where a dead letter goes, and the history that it carries in its `x-death` header.

use std::sync::Arc;

use super::Vhost;
use super::route::{extra_keys, without_bcc};
use crate::dispatch::{Queue, Targets};
use crate::message::{CC, Head, Message, Properties, Property, Table, Value};
use crate::queue::{Entry, Flag, Letter, Reason, Rules};

const HISTORY: &str = "x-death";
/// The most queues and reasons that a history names. The oldest goes first.
const MAX_DEATHS: usize = 128;

impl Vhost {
    pub(super) fn route_letter(
        &self,
        from: &Queue,
        rules: &Rules,
        letter: &Letter,
        to: &mut Targets,
    ) -> Message {
        let message: &Message = &letter.entry.message;
        let word: &str = match letter.reason {
            Reason::Rejected => "rejected",
            Reason::Expired => "expired",
            Reason::MaxLength => "maxlen",
            Reason::DeliveryLimit => "delivery_limit",
            Reason::Due => return self.send_on(&from.name, message.clone(), to),
        };
        let Some(exchange) = &rules.dead_letter_exchange else { return message.clone() };
        let (letter, history) = dead_letter(
            &letter.entry,
            &from.name,
            word,
            exchange,
            rules.dead_letter_key.as_deref(),
            self.services.clock.wall_us(),
        );
        let letter: Message = self.send_on(exchange, letter, to);
        to.retain(|target| {
            let loops: bool = is_cycle(&history, target);
            if loops {
                tracing::debug!(queue = ?target.name, "a dead letter that would go round without a rejection is dropped");
            }
            !loops
        });
        letter
    }

    /// Looks the exchange up even in a virtual host that has ended, so that a letter which is under way
    /// as the engine closes meets a closed queue and stays on disk, and is not taken for unroutable.
    fn send_on(&self, exchange: &str, message: Message, to: &mut Targets) -> Message {
        let exchanges = self.exchanges.load();
        let key: &[u8] = message.head().key.unwrap_or_default();
        let route =
            exchanges.get(exchange).and_then(|exchange| self.route_into(exchange, key, &message, to).ok());
        let stripped = route
            .filter(|route| route.has_bcc)
            .and_then(|_| to.iter().find_map(|queue| without_bcc(&message, queue)));
        stripped.unwrap_or(message)
    }
}

/// The message as it leaves `queue`, and its history, the latest death first.
fn dead_letter(
    entry: &Entry,
    queue: &str,
    reason: &str,
    exchange: &str,
    key: Option<&str>,
    now_us: u64,
) -> (Message, Vec<Value>) {
    let message: &Message = &entry.message;
    let head: Head<'_> = message.head();
    let own_key: &[u8] = head.key.unwrap_or(queue.as_bytes());
    let mut history: Vec<Value> = match message.header(HISTORY) {
        Some(Value::Array(deaths)) if entry.is(Flag::Letter) => deaths,
        _ => Vec::new(),
    };
    let is_first: bool = history.is_empty();
    let is_same =
        |death: &Value| field(death, "queue") == Some(queue) && field(death, "reason") == Some(reason);
    let earlier: Option<Value> = history.iter().position(is_same).map(|place| history.remove(place));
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

    let mut set: Table = Table::new().with(HISTORY, history.clone());
    for which in ["first", "last"].into_iter().skip(usize::from(!is_first)) {
        set.insert(format!("x-{which}-death-reason"), reason);
        set.insert(format!("x-{which}-death-queue"), queue);
        set.insert(format!("x-{which}-death-exchange"), Value::String(head.exchange.into()));
    }
    let headers: Vec<u8> = message.header_bytes().edited(if key.is_some() { &[CC] } else { &[] }, &set);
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

fn field<'a>(death: &'a Value, name: &str) -> Option<&'a str> {
    death.as_table()?.get(name)?.as_str()
}

/// Whether the letter has died in `target` before, with no rejection since.
fn is_cycle(history: &[Value], target: &Arc<Queue>) -> bool {
    let mut unattended = history.iter().take_while(|death| field(death, "reason") != Some("rejected"));
    unattended.any(|death| field(death, "queue") == Some(&target.name)) && !target.rules().forwards
}
