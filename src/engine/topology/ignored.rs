//! Says which arguments of a queue or exchange are kept without having any effect.

use super::arguments::{Arguments, CHANGEABLE, FIXED, OF_STREAMS, UNCOMPARED, nearest};
use super::exchange::{ALTERNATE, DELAYED, DELAYED_TYPE, ExchangeSpec, HASH};
use super::hashing;
use crate::message::{Table, Value};
use crate::queue::Rules;

/// A name this few edits from a known one is taken for a slip.
const MAX_SLIP_EDITS: usize = 3;
/// RabbitMQ's arguments for storage and placement.
const NOT_NEEDED: [&str; 10] = [
    "x-queue-mode",
    "x-queue-version",
    "x-queue-leader-locator",
    "x-queue-master-locator",
    "x-quorum-initial-group-size",
    "x-quorum-target-group-size",
    "x-max-in-memory-length",
    "x-max-in-memory-bytes",
    "x-ha-policy",
    "x-initial-cluster-size",
];

/// A sentence for each of a queue's `arguments` that does nothing under its `rules`.
pub fn ignored_queue_arguments(arguments: &Table, rules: &Rules) -> Vec<String> {
    if arguments.is_empty() {
        return Vec::new();
    }
    let mut sentences = unknown(arguments, &[CHANGEABLE, FIXED, UNCOMPARED, OF_STREAMS].concat());
    let not_needed = NOT_NEEDED.iter().filter(|name| arguments.get(name).is_some());
    sentences.extend(not_needed.map(|name| format!("'{name}' has no effect on Leveret")));
    let incomplete = Arguments { table: arguments, owner: "" }.incomplete(rules);
    sentences.extend(incomplete.into_iter().map(|(name, needs)| lacking(name, needs)));
    sentences
}

/// The same for an exchange.
pub fn ignored_exchange_arguments(spec: &ExchangeSpec) -> Vec<String> {
    let mut sentences =
        unknown(&spec.arguments, &[DELAYED_TYPE, ALTERNATE, hashing::HEADER, hashing::PROPERTY]);
    let delayed_type = spec.arguments.get(DELAYED_TYPE).and_then(Value::as_str);
    if spec.kind != HASH && delayed_type != Some(HASH) {
        let given =
            [hashing::HEADER, hashing::PROPERTY].into_iter().filter(|it| spec.arguments.get(it).is_some());
        sentences.extend(given.map(|name| lacking(name, &format!("the type {HASH}"))));
    }
    if spec.kind != DELAYED && spec.arguments.get(DELAYED_TYPE).is_some() {
        sentences.push(lacking(DELAYED_TYPE, &format!("the type {DELAYED}")));
    }
    sentences
}

fn unknown(arguments: &Table, known: &[&str]) -> Vec<String> {
    let sentence = |name: &str| {
        let nearest = nearest(name, known.iter().copied());
        let is_slip = strsim::damerau_levenshtein(name, nearest) <= MAX_SLIP_EDITS;
        let hint = if is_slip { format!("; the nearest is '{nearest}'") } else { String::new() };
        format!("'{name}' is unknown and has no effect{hint}")
    };
    arguments.iter().map(|(name, _)| name).filter(|name| !known.contains(name)).map(sentence).collect()
}

fn lacking(name: &str, needs: &str) -> String {
    format!("'{name}' has no effect without {needs}")
}
