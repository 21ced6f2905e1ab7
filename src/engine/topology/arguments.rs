//! Reads the `x-` arguments of queues and consumers, and compares those of two declarations.
//!
//! An argument whose type RabbitMQ checks is checked in the same way. The rest are [`LENIENT`].

use std::borrow::Cow;
use std::fmt::Display;
use std::sync::{LazyLock, Mutex};

use ahash::AHashSet;

use super::queue_type::QueueType;
use crate::error::{Error, ErrorKind};
use crate::message::wire::MAX_SHORT_BYTES;
use crate::message::{MAX_TIME_MS, Table, Value};
use crate::queue::{Deduplication, Overflow, Priorities, Rate, Retry, RetryOn, Rules};
use crate::sync::lock;

const QUORUM_DELIVERY_LIMIT: u64 = 20;
/// The most that one declaration's arguments take, encoded.
const MAX_ARGUMENT_BYTES: usize = 128 << 10;
/// How many arguments without an effect are logged.
const MAX_LOGGED_NAMES: usize = 1000;

/// The arguments that a policy can set too, under the same name less its `x-`.
pub(super) const CHANGEABLE: &[&str] = &[
    "x-expires",
    "x-message-ttl",
    "x-dead-letter-exchange",
    "x-dead-letter-routing-key",
    "x-dead-letter-strategy",
    "x-max-length",
    "x-max-length-bytes",
    "x-overflow",
    "x-delivery-limit",
    "x-consumer-timeout",
    "x-delayed-retry-min",
    "x-delayed-retry-max",
    "x-delayed-retry-multiplier",
    "x-delayed-retry-type",
    "x-group-header",
    "x-group-concurrency",
    "x-fair-header",
    "x-latest-header",
    "x-max-delivery-rate",
    "x-max-delivery-burst",
    "x-message-deduplication",
    "x-cache-ttl",
    "x-cache-size",
    "x-queue-mode",
    "x-queue-version",
    "x-queue-leader-locator",
];
pub(super) const FIXED: &[&str] = &["x-max-priority", "x-single-active-consumer"];
/// Known, and left out of a comparison.
pub(super) const UNCOMPARED: &[&str] = &[
    "x-queue-type",
    "x-queue-master-locator",
    "x-quorum-initial-group-size",
    "x-quorum-target-group-size",
    "x-max-in-memory-length",
    "x-max-in-memory-bytes",
    "x-ha-policy",
];
/// What only a stream takes. A policy can set the first two.
pub(super) const OF_STREAMS: &[&str] =
    &["x-max-age", "x-stream-max-segment-size-bytes", "x-stream-filter-size-bytes", "x-initial-cluster-size"];
/// The arguments that make a stream's retention.
pub(super) const RETENTION: &[&str] = &["x-max-length-bytes", "x-max-age", "x-stream-max-segment-size-bytes"];
/// Those of [`CHANGEABLE`] that a stream takes too.
pub(super) const SHARED_WITH_STREAMS: &[&str] =
    &["x-max-length-bytes", "x-consumer-timeout", "x-queue-leader-locator"];
/// RabbitMQ takes these in any type, so clients send them as floats or text, and send void for none.
const LENIENT: &[&str] = &[
    "x-consumer-timeout",
    "x-delivery-limit",
    "x-delayed-retry-min",
    "x-delayed-retry-max",
    "x-delayed-retry-multiplier",
    "x-message-deduplication",
    "x-cache-ttl",
    "x-cache-size",
    "x-group-concurrency",
    "x-max-delivery-rate",
    "x-max-delivery-burst",
];
/// The last three are RabbitMQ's old names for `balanced`.
const LOCATORS: [&str; 5] = ["client-local", "balanced", "random", "least-leaders", "min-masters"];

/// A table of arguments, and what to call their owner in an error.
pub(super) struct Arguments<'a> {
    pub(super) table: &'a Table,
    pub(super) owner: &'a str,
}

impl<'a> Arguments<'a> {
    pub(super) fn invalid(&self, name: &str, cause: impl Display) -> Error {
        Error::invalid(format!("invalid arg '{name}' for {}: {cause}", self.owner))
    }

    /// Checks that the table can be stored and sent.
    pub(super) fn check(&self) -> Result<(), Error> {
        let refuse =
            |cause: &dyn Display| Error::invalid(format!("invalid arguments for {}: {cause}", self.owner));
        self.table.check().map_err(|cause| refuse(&cause))?;
        let mut encoded: Vec<u8> = Vec::new();
        self.table.encode(&mut encoded);
        if encoded.len() > MAX_ARGUMENT_BYTES { Err(refuse(&"they take more than 128 KiB")) } else { Ok(()) }
    }

    pub(super) fn read<T>(
        &self,
        name: &str,
        expected: impl Display,
        read: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let unexpected = || self.unexpected(name, expected);
        meaning(name, self.table.get(name)).map(|value| read(&value).ok_or_else(unexpected)).transpose()
    }

    fn unexpected(&self, name: &str, expected: impl Display) -> Error {
        self.invalid(name, format_args!("expected {expected}, got {}", shown_with_type(self.table.get(name))))
    }

    pub(super) fn integer(&self, name: &str, min: i64, max: i64) -> Result<Option<i64>, Error> {
        let expected: String = match (min, max) {
            (i64::MIN, _) => "an integer".into(),
            (_, i64::MAX) => format!("an integer of at least {min}"),
            _ => format!("an integer from {min} to {max}"),
        };
        self.read(name, expected, |value| value.as_i64().filter(|number| (min..=max).contains(number)))
    }

    pub(super) fn count(&self, name: &str, min: i64) -> Result<Option<u64>, Error> {
        Ok(self.integer(name, min, i64::MAX)?.map(i64::unsigned_abs))
    }

    pub(super) fn time_ms(&self, name: &str, min: i64) -> Result<Option<u64>, Error> {
        Ok(self.integer(name, min, MAX_TIME_MS)?.map(i64::unsigned_abs))
    }

    pub(super) fn flag(&self, name: &str) -> Result<bool, Error> {
        Ok(self.read(name, "true or false", Value::as_bool)?.unwrap_or(false))
    }

    pub(super) fn name(&self, name: &str) -> Result<Option<&'a str>, Error> {
        let read = |value: &'a Value| {
            let text = value.as_str().filter(|text| text.len() <= MAX_SHORT_BYTES);
            text.ok_or_else(|| self.unexpected(name, "a string of at most 255 bytes"))
        };
        self.table.get(name).map(read).transpose()
    }

    pub(super) fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>, Error> {
        let words: Vec<&str> = choices.iter().map(|(word, _)| *word).collect();
        let find = |value: &Value| {
            choices.iter().find(|(word, _)| value.as_str() == Some(word)).map(|(_, choice)| *choice)
        };
        self.read(name, format_args!("one of {}", words.join(", ")), find)
    }

    /// The type that the queue asks for, if it names one.
    pub(super) fn queue_type(&self) -> Result<Option<QueueType>, Error> {
        // RabbitMQ's exports and some clients write this word for no type.
        if self.table.get("x-queue-type").and_then(Value::as_str) == Some("undefined") {
            return Ok(None);
        }
        self.choice("x-queue-type", &QueueType::ALL.map(|kind| (kind.as_str(), kind)))
    }

    /// Refuses the first of `names` that is there, for the reason `why`.
    pub(super) fn refuse_any(&self, names: &[&str], why: &str) -> Result<(), Error> {
        names.iter().find(|name| self.has(name)).map_or(Ok(()), |name| Err(self.invalid(name, why)))
    }

    /// Refuses combinations that make no sense in a declaration. A policy may complete them later.
    pub(super) fn check_declaration(&self, kind: QueueType) -> Result<(), Error> {
        if kind == QueueType::Stream {
            let mut of_queues = [CHANGEABLE, FIXED].concat();
            of_queues.retain(|name| !SHARED_WITH_STREAMS.contains(name));
            self.refuse_any(&of_queues, "a stream does not take it")?;
        } else {
            self.refuse_any(OF_STREAMS, "only a stream takes it")?;
        }
        let has = |name: &str| self.table.get(name).is_some();
        if has("x-dead-letter-routing-key") && !has("x-dead-letter-exchange") {
            return Err(self.invalid("x-dead-letter-routing-key", "routing_key_but_no_dlx_defined"));
        }
        if kind == QueueType::Quorum {
            self.refuse_any(&["x-max-priority", "x-queue-mode"], "a quorum queue does not take it")?;
        }
        self.choice("x-queue-leader-locator", &LOCATORS.map(|word| (word, ())))?;
        self.count("x-quorum-initial-group-size", 1)?;
        let retry = self.retry()?;
        if retry.is_some_and(|retry| retry.max_ms.is_some_and(|max_ms| max_ms < retry.min_ms)) {
            return Err(self.invalid("x-delayed-retry-max", "it is less than x-delayed-retry-min"));
        }
        Ok(())
    }

    /// The rules of a classic or quorum queue with these arguments.
    pub(super) fn rules(&self, quorum: bool, auto_delete: bool) -> Result<Rules, Error> {
        let strategies = [("at-most-once", false), ("at-least-once", true)];
        self.choice("x-queue-mode", &[("default", ()), ("lazy", ())])?;
        self.integer("x-queue-version", 1, 2)?;
        let overflows = [
            ("drop-head", Overflow::DropHead),
            ("reject-publish", Overflow::RejectPublish),
            ("reject-publish-dlx", Overflow::RejectPublishDeadLetter),
        ];
        let priorities: Priorities = match self.integer("x-max-priority", 0, 255)? {
            _ if quorum => Priorities::HighAndNormal,
            None | Some(0) => Priorities::Ignored,
            Some(max) => Priorities::UpTo(max as u8),
        };
        let delivery_limit: Option<u64> = match self.integer("x-delivery-limit", i64::MIN, i64::MAX)? {
            None => quorum.then_some(QUORUM_DELIVERY_LIMIT),
            // Any negative number means no limit.
            Some(limit) => u64::try_from(limit).ok(),
        };
        let deduplication: Deduplication = Deduplication {
            cache_ttl_ms: self.time_ms("x-cache-ttl", 0)?.unwrap_or(0),
            cache_size: self.count("x-cache-size", 1)?.unwrap_or(u64::MAX),
        };
        Ok(Rules {
            message_ttl_ms: self.time_ms("x-message-ttl", 0)?,
            auto_delete,
            expires_ms: self.time_ms("x-expires", 1)?,
            max_length: self.count("x-max-length", 0)?,
            max_bytes: self.count("x-max-length-bytes", 0)?,
            overflow: self.choice("x-overflow", &overflows)?.unwrap_or_default(),
            dead_letter_exchange: self.name("x-dead-letter-exchange")?.map(String::from),
            dead_letter_key: self.name("x-dead-letter-routing-key")?.map(String::from),
            at_least_once: self.choice("x-dead-letter-strategy", &strategies)?.unwrap_or(false),
            priorities,
            single_active: self.flag("x-single-active-consumer")?,
            quorum,
            delivery_limit,
            retry: self.retry()?,
            order_header: self.header_name("x-group-header")?,
            key_concurrency: self
                .integer("x-group-concurrency", 1, u16::MAX.into())?
                .map(|count| count as u16),
            fair_header: self.header_name("x-fair-header")?,
            latest_header: self.header_name("x-latest-header")?,
            rate: self.rate()?,
            deduplication: self.flag("x-message-deduplication")?.then_some(deduplication),
            consumer_timeout_ms: self.time_ms("x-consumer-timeout", 1)?,
            forwards: false,
            stream: None,
        })
    }

    fn header_name(&self, name: &str) -> Result<Option<String>, Error> {
        match self.name(name)? {
            Some("") => Err(self.invalid(name, "the name of the header is empty")),
            header => Ok(header.map(String::from)),
        }
    }

    fn rate(&self) -> Result<Option<Rate>, Error> {
        let positive = |value: &Value| value.as_f64().filter(|rate| rate.is_finite() && *rate > 0.0);
        let per_second = self.read("x-max-delivery-rate", "a number above 0", positive)?;
        let burst = self.count("x-max-delivery-burst", 1)?;
        Ok(per_second.map(|per_second| Rate {
            per_second,
            burst: burst.unwrap_or((per_second / 10.0).max(1.0) as u64),
        }))
    }

    fn retry(&self) -> Result<Option<Retry>, Error> {
        let kinds = [
            ("disabled", None),
            ("all", Some(RetryOn::All)),
            ("failed", Some(RetryOn::Failed)),
            ("returned", Some(RetryOn::Nacked)),
        ];
        let on: Option<RetryOn> = self.choice("x-delayed-retry-type", &kinds)?.unwrap_or(Some(RetryOn::All));
        let max_ms: Option<u64> = self.time_ms("x-delayed-retry-max", 0)?;
        let growing =
            |value: &Value| value.as_f64().filter(|multiplier| multiplier.is_finite() && *multiplier >= 1.0);
        let multiplier: Option<f64> =
            self.read("x-delayed-retry-multiplier", "a number of at least 1", growing)?;
        let min_ms: Option<u64> = self.time_ms("x-delayed-retry-min", 0)?.filter(|min_ms| *min_ms > 0);
        Ok(min_ms.zip(on).map(|(min_ms, on)| Retry { min_ms, max_ms, multiplier, on }))
    }

    /// Refuses a known argument whose value differs from the one in `current`.
    pub(super) fn check_same_queue(&self, current: &Table) -> Result<(), Error> {
        CHANGEABLE
            .iter()
            .chain(FIXED)
            .chain(&OF_STREAMS[..2])
            // RabbitMQ does not compare this one, so publishers leave out what their workers declare.
            .filter(|name| {
                let is_in = |table: &Table| meaning(name, table.get(name)).is_some();
                **name != "x-consumer-timeout" || (is_in(self.table) && is_in(current))
            })
            .try_for_each(|name| self.check_same(name, self.table.get(name), current.get(name)))
    }

    pub(super) fn check_same(
        &self,
        name: &str,
        received: Option<&Value>,
        current: Option<&Value>,
    ) -> Result<(), Error> {
        if meaning(name, received) == meaning(name, current) {
            return Ok(());
        }
        let is_clear = received.and(current).is_some() && shown(received) != shown(current);
        let show = if is_clear { shown } else { shown_with_type };
        let (owner, received, current) = (self.owner, show(received), show(current));
        let text: String =
            format!("inequivalent arg '{name}' for {owner}: received {received} but current is {current}");
        Err(Error::new(ErrorKind::Conflict, text))
    }

    pub(super) fn check_same_flag(&self, name: &str, received: bool, current: bool) -> Result<(), Error> {
        self.check_same(name, Some(&received.into()), Some(&current.into()))
    }

    /// Logs the arguments of a new queue that have no effect under `rules`, which include its policy's.
    pub(super) fn log_ineffective_of_queue(&self, rules: &Rules) {
        self.log_unknown(&[CHANGEABLE, FIXED, UNCOMPARED, OF_STREAMS].concat());
        for (name, needs) in self.incomplete(rules) {
            self.log_incomplete(name, needs);
        }
        let copies = self.table.get("x-quorum-initial-group-size").and_then(Value::as_i64);
        if copies > Some(1) && is_first_mention("x-quorum-initial-group-size") {
            tracing::warn!(argument = "x-quorum-initial-group-size", of = ?self.owner, "an argument is kept, and has no effect: a durable queue has one copy on each node");
        }
    }

    /// The arguments that do nothing under `rules` for lack of another, each with what it needs.
    pub(super) fn incomplete(&self, rules: &Rules) -> Vec<(&'static str, &'static str)> {
        let says = |name: &str, word: &str| self.table.get(name).and_then(Value::as_str) == Some(word);
        let retries = rules.retry.is_some() || says("x-delayed-retry-type", "disabled");
        let deduplicates = rules.deduplication.is_some();
        // RabbitMQ makes clients set `x-overflow` together with this strategy.
        let has_limit =
            rules.max_length.or(rules.max_bytes).is_some() || says("x-dead-letter-strategy", "at-least-once");
        let dependencies = [
            ("x-delayed-retry-max", "x-delayed-retry-min above 0", retries),
            ("x-delayed-retry-multiplier", "x-delayed-retry-min above 0", retries),
            ("x-delayed-retry-type", "x-delayed-retry-min above 0", retries),
            ("x-group-concurrency", "x-group-header", rules.order_header.is_some()),
            ("x-max-delivery-burst", "x-max-delivery-rate", rules.rate.is_some()),
            ("x-cache-ttl", "x-message-deduplication", deduplicates),
            ("x-cache-size", "x-message-deduplication", deduplicates),
            ("x-overflow", "x-max-length or x-max-length-bytes", has_limit),
            ("x-dead-letter-strategy", "x-dead-letter-exchange", rules.dead_letter_exchange.is_some()),
        ];
        let unmet = dependencies.into_iter().filter(|(name, _, is_met)| !is_met && self.has(name));
        unmet.map(|(name, needs, _)| (name, needs)).collect()
    }

    fn has(&self, name: &str) -> bool {
        meaning(name, self.table.get(name)).is_some()
    }

    /// Logs that the argument `name`, if it is there, does nothing without `needs`.
    pub(super) fn log_incomplete(&self, name: &str, needs: &str) {
        if self.has(name) && is_first_mention(&format!("{name} without {needs}")) {
            tracing::warn!(argument = name, of = ?self.owner, needs, "an argument is kept, and has no effect by itself");
        }
    }

    /// Logs each `x-` name that is not `known`, once.
    pub(super) fn log_unknown(&self, known: &[&str]) {
        for (name, _) in self.table.iter() {
            if name.starts_with("x-") && !known.contains(&name) && is_first_mention(name) {
                let nearest = nearest(name, known.iter().copied());
                tracing::warn!(argument = ?name, of = ?self.owner, nearest, "an unknown argument is kept, and has no effect");
            }
        }
    }
}

/// Whether `subject` is still to be logged. Clients declare at every start, and must not flood the log.
fn is_first_mention(subject: &str) -> bool {
    static LOGGED: LazyLock<Mutex<AHashSet<String>>> = LazyLock::new(Mutex::default);
    let mut logged = lock(&LOGGED);
    logged.len() < MAX_LOGGED_NAMES && logged.insert(subject.into())
}

/// What `value` means as the argument `name`. For a [`LENIENT`] one, text becomes the number or truth
/// value that it spells, a whole number of any type becomes an integer, and void becomes `None`.
pub(super) fn meaning<'v>(name: &str, value: Option<&'v Value>) -> Option<Cow<'v, Value>> {
    let value = value?;
    if !LENIENT.contains(&name) || value.as_i64().is_some() {
        return Some(Cow::Borrowed(value));
    }
    if *value == Value::Void {
        return None;
    }
    let text = value.as_str().map(str::trim);
    if let Some(truth) = text.and_then(|text| text.to_ascii_lowercase().parse::<bool>().ok()) {
        return Some(Cow::Owned(truth.into()));
    }
    Some(match value.as_f64().or_else(|| text?.parse().ok()) {
        Some(number) if number.fract() == 0.0 => Cow::Owned(Value::I64(number as i64)),
        Some(number) => Cow::Owned(Value::F64(number)),
        None => Cow::Borrowed(value),
    })
}

/// The `x-` names among a queue's arguments that have no effect, as Leveret does not know them.
pub fn unknown_queue_arguments(table: &Table) -> impl Iterator<Item = &str> {
    let is_known =
        |name: &str| [CHANGEABLE, FIXED, UNCOMPARED, OF_STREAMS].iter().any(|known| known.contains(&name));
    table.iter().map(|(name, _)| name).filter(move |name| name.starts_with("x-") && !is_known(name))
}

/// The one of `known` that `name` is most likely a slip for.
pub fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> &'a str {
    known.into_iter().min_by_key(|known| strsim::damerau_levenshtein(name, known)).unwrap_or_default()
}

/// A value and its type, in RabbitMQ's words.
fn shown_with_type(value: Option<&Value>) -> String {
    match value.map(|value| (text_of(value), value.type_name())) {
        None => "none".into(),
        Some((Some(text), kind)) => format!("the value '{text}' of type '{kind}'"),
        Some((None, kind)) => format!("a value of type '{kind}'"),
    }
}

fn shown(value: Option<&Value>) -> String {
    value.and_then(text_of).map_or_else(|| shown_with_type(value), |text| format!("'{text}'"))
}

fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(String::from_utf8_lossy(text).into()),
        Value::Bool(truth) => Some(truth.to_string()),
        Value::Decimal { .. } => value.as_f64().map(|number| number.to_string()),
        number => number.as_f64().map(|_| format!("{number:?}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn incomplete(table: &Table) -> Vec<&'static str> {
        let arguments = Arguments { table, owner: "a queue" };
        let rules = arguments.rules(false, false).unwrap();
        arguments.incomplete(&rules).into_iter().map(|(name, _)| name).collect()
    }

    #[test]
    fn an_argument_is_reported_only_while_the_one_that_it_needs_is_missing() {
        let pairs: [(&str, Value, &str, Value); 9] = [
            ("x-group-concurrency", 5.into(), "x-group-header", "key".into()),
            ("x-max-delivery-burst", 5.into(), "x-max-delivery-rate", 0.5.into()),
            ("x-cache-ttl", 5.into(), "x-message-deduplication", true.into()),
            ("x-cache-size", 5.into(), "x-message-deduplication", true.into()),
            ("x-delayed-retry-max", 5.into(), "x-delayed-retry-min", 1.into()),
            ("x-delayed-retry-multiplier", 2.into(), "x-delayed-retry-min", 1.into()),
            ("x-delayed-retry-type", "all".into(), "x-delayed-retry-min", 1.into()),
            ("x-overflow", "reject-publish".into(), "x-max-length", 1.into()),
            ("x-dead-letter-strategy", "at-least-once".into(), "x-dead-letter-exchange", "".into()),
        ];
        for (name, value, needed, its_value) in pairs {
            let alone = Table::new().with(name, value);
            assert_eq!(incomplete(&alone), [name]);
            assert_eq!(incomplete(&alone.with(needed, its_value)), [""; 0]);
        }
        let zero = Table::new().with("x-delayed-retry-min", 0).with("x-delayed-retry-max", 5);
        assert_eq!(incomplete(&zero), ["x-delayed-retry-max"]);
    }

    #[test]
    fn only_a_cache_size_that_was_asked_for_cuts_a_cache_ttl_short() {
        let table = Table::new().with("x-message-deduplication", true).with("x-cache-ttl", 5);
        let rules = Arguments { table: &table, owner: "a queue" }.rules(false, false).unwrap();
        assert_eq!(rules.deduplication, Some(Deduplication { cache_ttl_ms: 5, cache_size: u64::MAX }));
    }
}
