//! One policy: which queues it applies to, and how it combines with a queue's own arguments.
//!
//! Where a policy and a queue both give a limit, the lower one holds. For anything else the queue's own
//! argument does, except as the policy's [`Dialect`] says. A stream's retention is the policy's, as on RabbitMQ.

use super::arguments::{Arguments, CHANGEABLE, RETENTION, SHARED_WITH_STREAMS, meaning, nearest};
use super::exchange::ALTERNATE;
use super::names::check_name;
use super::queue_type::QueueType;
use super::stream_arguments;
use crate::engine::Pattern;
use crate::engine::events::Event;
use crate::error::Error;
use crate::message::{MAX_TIME_MS, Table, Value};

const LIMITS: [&str; 5] =
    ["x-message-ttl", "x-expires", "x-max-length", "x-max-length-bytes", "x-delivery-limit"];
/// The same, for those that cannot be negative.
const STEERING_LIMITS: [&str; 3] = ["x-max-delivery-rate", "x-max-delivery-burst", "x-group-concurrency"];
const TIMES: [&str; 3] = ["x-message-ttl", "x-expires", "x-consumer-timeout"];
/// What an operator policy may have beside the [`LIMITS`].
const OF_OPERATORS: [&str; 5] =
    ["overflow", "queue-version", "target-group-size", "max-in-memory-length", "max-in-memory-bytes"];
/// The memory of a policy without its pattern and definition, the store's copy included.
const POLICY_BYTES: usize = 1024;

/// Further keys that RabbitMQ has, each with the only types of queue that it applies a policy to once that has
/// the key. Only the first two set anything here.
const OTHER_KEYS: [(&str, Types); 8] = [
    ("max-age", Types::Stream),
    ("stream-max-segment-size-bytes", Types::Stream),
    ("initial-cluster-size", Types::Stream),
    ("stream-filter-size-bytes", Types::All),
    ("max-in-memory-length", Types::Quorum),
    ("max-in-memory-bytes", Types::Quorum),
    ("target-group-size", Types::Quorum),
    ("queue-master-locator", Types::Classic),
];
/// Keys that Leveret applies to classic and quorum queues, and RabbitMQ to one.
const NARROWER_ON_RABBITMQ: [(&str, Types); 3] = [
    ("delivery-limit", Types::Quorum),
    ("dead-letter-strategy", Types::Quorum),
    ("queue-mode", Types::Classic),
];

/// Some of the types of queue.
#[derive(Clone, Copy)]
enum Types {
    Classic,
    Quorum,
    Stream,
    AllButStreams,
    All,
}

/// One policy.
#[derive(Clone, Debug)]
pub struct Policy {
    /// Its name in its virtual host.
    pub name: String,
    /// Which names it matches.
    pub pattern: Pattern,
    /// Which sort of thing it matches.
    pub apply_to: ApplyTo,
    /// The highest wins.
    pub priority: i64,
    /// Arguments, named without their `x-`.
    pub definition: Table,
    /// Whose rules it is read by.
    pub dialect: Dialect,
}

/// Which sort of thing a policy matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ApplyTo {
    /// Queues and exchanges.
    All,
    /// Exchanges.
    Exchanges,
    /// Queues of any type.
    Queues,
    /// Classic queues.
    ClassicQueues,
    /// Quorum queues.
    QuorumQueues,
    /// Streams.
    Streams,
}

impl ApplyTo {
    const ALL: [ApplyTo; 6] = [
        ApplyTo::All,
        ApplyTo::Exchanges,
        ApplyTo::Queues,
        ApplyTo::ClassicQueues,
        ApplyTo::QuorumQueues,
        ApplyTo::Streams,
    ];

    /// RabbitMQ's word for it.
    pub fn as_str(self) -> &'static str {
        ["all", "exchanges", "queues", "classic_queues", "quorum_queues", "streams"][self as usize]
    }

    /// The reverse of [`as_str`](ApplyTo::as_str).
    pub fn parse(word: &str) -> Result<ApplyTo, Error> {
        let words = || ApplyTo::ALL.map(ApplyTo::as_str).join(", ");
        let found = ApplyTo::ALL.into_iter().find(|choice| choice.as_str() == word);
        found.ok_or_else(|| Error::invalid(format!("apply-to '{word}' is not one of {}", words())))
    }
}

/// Whose rules a policy is read by. A policy keeps the meaning that it had where it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Dialect {
    /// An `overflow` that refuses messages beats a quorum queue's `drop-head`.
    #[default]
    Leveret,
    /// A key that RabbitMQ has for only one type of queue keeps the whole policy from the other type.
    /// Any `overflow` beats that of a quorum queue.
    RabbitMq,
    /// Of policies stored by Leveret 0.1. The pattern matches characters, not bytes, and a queue's own
    /// `overflow` always holds.
    Leveret01,
}

impl Dialect {
    const ALL: [Dialect; 3] = [Dialect::Leveret, Dialect::RabbitMq, Dialect::Leveret01];

    /// Its name in definitions and in the store.
    pub fn as_str(self) -> &'static str {
        ["leveret", "rabbitmq", "leveret-0.1"][self as usize]
    }

    /// The reverse of [`as_str`](Dialect::as_str).
    pub fn parse(word: &str) -> Result<Dialect, Error> {
        let words = || Dialect::ALL.map(Dialect::as_str).join(", ");
        let found = Dialect::ALL.into_iter().find(|choice| choice.as_str() == word);
        found.ok_or_else(|| Error::invalid(format!("dialect '{word}' is not one of {}", words())))
    }

    /// Compiles a policy's pattern.
    pub fn pattern(self, text: &str) -> Result<Pattern, Error> {
        if self == Dialect::Leveret01 { Pattern::on_characters(text) } else { Pattern::new(text) }
    }
}

impl Policy {
    /// The keys that a definition may have.
    pub fn keys() -> impl Iterator<Item = &'static str> {
        CHANGEABLE.iter().map(|name| &name[2..]).chain([ALTERNATE]).chain(OTHER_KEYS.map(|(key, _)| key))
    }

    /// The keys of the definition that are not among [`keys`](Policy::keys). An import keeps such keys,
    /// which have no effect, so that the policy still outranks lower ones.
    pub fn unknown_keys(&self) -> impl Iterator<Item = &str> {
        self.definition.iter().map(|(key, _)| key).filter(|key| !Policy::keys().any(|known| known == *key))
    }

    /// Refuses a key that is not known.
    pub fn check_keys(&self) -> Result<(), Error> {
        let Some(key) = self.unknown_keys().next() else { return Ok(()) };
        let nearest = nearest(key, Policy::keys());
        Err(Error::invalid(format!("'{key}' is not a recognised policy setting; the nearest is '{nearest}'")))
    }

    /// Checks the name and the values.
    pub fn check(&self) -> Result<(), Error> {
        check_name("policy", &self.name)?;
        if self.definition.is_empty() {
            return Err(Error::invalid(format!("policy '{}' has an empty definition", self.name)));
        }
        let owner = format!("policy '{}'", self.name);
        let arguments = Arguments { table: &self.definition, owner: &owner };
        arguments.check()?;
        arguments.name(ALTERNATE)?;
        let table = &self.merged_with(&Table::new(), QueueType::Classic);
        Arguments { table, owner: &owner }.rules(false, false)?;
        let table = &RETENTION.iter().filter_map(|name| Some((*name, self.argument(name)?))).collect();
        stream_arguments::rules(&Arguments { table, owner: &owner }).map(drop)
    }

    /// Refuses a known key that an operator policy cannot have.
    pub fn check_for_operator(&self) -> Result<(), Error> {
        let allowed = Vec::from_iter(LIMITS.iter().map(|name| &name[2..]).chain(OF_OPERATORS));
        let misplaced =
            Policy::keys().find(|key| self.definition.get(key).is_some() && !allowed.contains(key));
        misplaced.map_or(Ok(()), |key| {
            Err(Error::invalid(format!("an operator policy cannot set '{key}', only {}", allowed.join(", "))))
        })
    }

    /// This policy within an operator's: the lower of two limits holds, and otherwise the operator's value.
    pub(super) fn within(&self, operator: &Policy) -> Policy {
        let mut merged = self.clone();
        for (key, value) in operator.definition.iter() {
            let name = format!("x-{key}");
            let number = |policy: &Policy| policy.argument(&name)?.as_i64().map(i64::cast_unsigned);
            let is_lower = number(self).zip(number(operator)).is_some_and(|(own, other)| own < other);
            if !(is_lower && LIMITS.contains(&&*name)) {
                merged.definition.insert(key, value.clone());
            }
        }
        // Of what a dialect decides, only the rank of `overflow` is left once a policy is chosen.
        if operator.definition.get("overflow").is_some() {
            merged.dialect = operator.dialect;
        }
        merged
    }

    /// Whether it means something else in RabbitMQ's dialect than in Leveret's.
    pub fn depends_on_dialect(&self) -> bool {
        let mut keys = NARROWER_ON_RABBITMQ.iter().map(|(key, _)| *key).chain(["overflow"]);
        keys.any(|key| self.definition.get(key).is_some())
    }

    /// Whether `other` says the same, leaving the dialect aside.
    pub fn has_text_of(&self, other: &Policy) -> bool {
        (&self.name, self.pattern.as_str(), self.apply_to, self.priority, &self.definition)
            == (&other.name, other.pattern.as_str(), other.apply_to, other.priority, &other.definition)
    }

    /// The memory that it takes, leaving aside its pattern.
    pub fn weight(&self) -> usize {
        POLICY_BYTES + 2 * self.definition.weight()
    }

    /// An event that describes it.
    pub(super) fn event(&self, kind: &'static str) -> Event {
        Event::new(kind)
            .named(&self.name)
            .with("pattern", self.pattern.as_str())
            .with("apply-to", self.apply_to.as_str())
            .with("priority", self.priority)
            .with("definition", self.definition.clone())
    }

    /// Whether its pattern matches `name`. Fails if finding that out takes too many steps.
    pub(super) fn matches(&self, name: &str) -> Result<bool, Error> {
        self.pattern.matches(name).map_err(|cause| Error::invalid(format!("policy '{}': {cause}", self.name)))
    }

    /// Whether it can apply to queues of a type, whatever their names.
    pub fn suits_queues(&self, kind: QueueType) -> bool {
        let own_type = [ApplyTo::ClassicQueues, ApplyTo::QuorumQueues, ApplyTo::Streams][kind as usize];
        let allows = |(key, _): (&str, &Value)| match self.types_for(key) {
            Types::Classic => kind == QueueType::Classic,
            Types::Quorum => kind == QueueType::Quorum,
            Types::Stream => kind == QueueType::Stream,
            Types::AllButStreams => kind != QueueType::Stream,
            Types::All => true,
        };
        [ApplyTo::All, ApplyTo::Queues, own_type].contains(&self.apply_to)
            && self.definition.iter().all(allows)
    }

    fn types_for(&self, key: &str) -> Types {
        // Mirroring, which only classic queues had. An import keeps these keys.
        if key.starts_with("ha-") || key == "max-priority" {
            return Types::Classic;
        }
        let narrower = NARROWER_ON_RABBITMQ.iter().filter(|_| self.dialect == Dialect::RabbitMq);
        let is_in = |names: &[&str]| names.iter().any(|name| name[2..] == *key);
        let usual =
            if is_in(CHANGEABLE) && !is_in(SHARED_WITH_STREAMS) { Types::AllButStreams } else { Types::All };
        OTHER_KEYS.iter().chain(narrower).find(|(known, _)| *known == key).map_or(usual, |it| it.1)
    }

    /// A queue's `own` arguments combined with this policy's.
    pub(super) fn merged_with(&self, own: &Table, kind: QueueType) -> Table {
        let (mut merged, quorum) = (own.clone(), kind == QueueType::Quorum);
        for name in CHANGEABLE {
            let Some(value) = self.argument(name) else { continue };
            if meaning(name, own.get(name)).is_none_or(|own| self.overrides(name, &value, &own, quorum)) {
                merged.insert(*name, value);
            }
        }
        // Leveret 0.1 stored these without a check, so one may make no sense.
        let is_usable = |one: &Table| stream_arguments::rules(&Arguments { table: one, owner: "" }).is_ok();
        for name in RETENTION.iter().filter(|_| kind == QueueType::Stream) {
            let value =
                self.argument(name).filter(|value| is_usable(&Table::new().with(*name, value.clone())));
            merged.extend(value.map(|value| (*name, value)));
        }
        merged
    }

    /// The value for the argument `name`. RabbitMQ's policies take values that its arguments do not.
    fn argument(&self, name: &str) -> Option<Value> {
        let value = meaning(name, self.definition.get(&name[2..]))?.into_owned();
        let float = || value.as_f64().filter(|float| float.fract() == 0.0).map(|float| float as i64);
        match value.as_i64().or_else(float) {
            Some(0) if name == "x-consumer-timeout" => None,
            Some(time_ms) if TIMES.contains(&name) => Some(time_ms.min(MAX_TIME_MS).into()),
            Some(number) => Some(number.into()),
            None => Some(value),
        }
    }

    fn overrides(&self, name: &str, value: &Value, own: &Value, quorum: bool) -> bool {
        if name == "x-overflow" && quorum {
            return match self.dialect {
                Dialect::RabbitMq => true,
                Dialect::Leveret => own.as_str() == Some("drop-head"),
                Dialect::Leveret01 => false,
            };
        }
        if STEERING_LIMITS.contains(&name) {
            return value.as_f64() < own.as_f64();
        }
        // As an unsigned number, a negative one for "no limit" is above any limit.
        let number = |value: &Value| value.as_i64().map(i64::cast_unsigned);
        LIMITS.contains(&name) && number(value) < number(own)
    }
}
