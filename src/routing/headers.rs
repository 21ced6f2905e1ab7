//! Matching on headers, through an index, so that the cost does not grow with the bindings.
//!
//! A *fact* is a header's name and canonical value, encoded; with a void value it says only that
//! the header is present. A message states two facts for each header that some binding names. A
//! binding's arguments become a *rule*, the facts that must all hold, or under `x-match: any` a rule
//! for each fact. A rule is filed under one of its facts, and only a message that states that fact
//! tests it.
//!
//! Routing allocates only past the inline limits below, or to compare an array or a nested table.

use std::borrow::Borrow;
use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::destinations::{Change, Destinations};
use super::map::{Map, Text, Vacant};
use crate::error::Error;
use crate::message::wire::{Cursor, put_short};
use crate::message::{Table, TableBytes, Value};

const X_MATCH: &str = "x-match";
/// A message with more headers that bindings name is sorted on the heap.
const INLINE_HEADERS: usize = 16;
/// A message whose facts take more bytes keeps them on the heap.
const INLINE_FACT_BYTES: usize = 1024;

/// Facts that must all hold.
type Rule = Arc<[Text]>;
/// The rules that are filed under one fact.
type Filed<D> = Map<Rule, Destinations<D>>;

#[derive(Clone)]
pub(super) struct Rules<D> {
    by_fact: Map<Text, Filed<D>>,
    /// The destinations of the empty rule, which every message matches.
    always: Destinations<D>,
    /// How often the rules name each header.
    names: Map<Text, usize>,
}

impl<D> Rules<D> {
    pub(super) fn route<'a>(&'a self, headers: TableBytes<'_>, found: &mut impl FnMut(&'a D)) {
        self.always.report(found);
        let stated = Facts::of(headers, &self.names);
        for filed in stated.iter().filter_map(|fact| self.by_fact.get(fact)) {
            filed.for_each(&mut |rule, destinations| {
                if rule.iter().all(|fact| stated.contains(fact.borrow())) {
                    destinations.report(found);
                }
            });
        }
    }
}

impl<D: Clone + Eq + Hash> Rules<D> {
    pub(super) fn apply(&mut self, change: Change, arguments: &Table, destination: &D) -> Result<(), Error> {
        for rule in rules(arguments)? {
            for fact in rule.iter() {
                let name = Cursor::new(fact.borrow()).short().unwrap_or_default();
                self.names.alter(Text::new(name), |mentions| change.count(mentions));
            }
            match self.index_fact(&rule) {
                None => self.always.apply(change, destination),
                Some(fact) => self.by_fact.alter(fact, |filed| {
                    filed.alter(rule, |destinations| destinations.apply(change, destination));
                }),
            }
        }
        Ok(())
    }

    /// The fact that `rule` is filed under already, or else the one with the fewest rules, which
    /// keeps a fact that many bindings share from gathering them all.
    fn index_fact(&self, rule: &Rule) -> Option<Text> {
        let rule_count = |fact: &&Text| match self.by_fact.get(*fact) {
            Some(filed) if filed.get(rule).is_some() => None,
            filed => Some(filed.map_or(0, Map::len)),
        };
        rule.iter().min_by_key(rule_count).cloned()
    }
}

/// The rules of which one must hold for a binding with these arguments to match.
fn rules(arguments: &Table) -> Result<Vec<Rule>, Error> {
    let (any, with_x) = match arguments.get(X_MATCH) {
        None => (false, false),
        Some(Value::String(mode)) => match mode.as_slice() {
            b"all" => (false, false),
            b"any" => (true, false),
            b"all-with-x" => (false, true),
            b"any-with-x" => (true, true),
            _ => {
                return Err(Error::invalid(format!(
                    "Invalid x-match field value <<\"{}\">>; expected all, any, all-with-x, or any-with-x",
                    mode.escape_ascii()
                )));
            }
        },
        Some(other) => {
            return Err(Error::invalid(format!(
                "Invalid x-match field type {} (value {other:?}); expected longstr",
                other.type_name()
            )));
        }
    };
    let counted =
        arguments.iter().filter(|(name, _)| *name != X_MATCH && (with_x || !name.starts_with("x-")));
    let facts = counted.map(|(name, value)| {
        let mut fact = Vec::new();
        put_short(&mut fact, name.as_bytes());
        value.encode_canonical(&mut fact);
        as_text(&mut fact[1 + name.len()]);
        Text::new(&fact)
    });
    Ok(if any { facts.map(|fact| Rule::from([fact])).collect() } else { vec![facts.collect()] })
}

/// As on RabbitMQ, a byte array matches the string of the same bytes. Only their type letters differ.
fn as_text(letter: &mut u8) {
    if *letter == b'x' {
        *letter = b'S';
    }
}

/// What a message's headers state.
struct Facts {
    bytes: SmallVec<[u8; INLINE_FACT_BYTES]>,
    /// Where each fact lies in `bytes`, in the order of the facts.
    spans: SmallVec<[Range<usize>; 2 * INLINE_HEADERS]>,
}

impl Facts {
    fn of(headers: TableBytes<'_>, names: &Map<Text, usize>) -> Facts {
        let mut entries: SmallVec<[(&[u8], &[u8]); INLINE_HEADERS]> =
            headers.entries().filter(|(name, _)| names.get(*name).is_some()).collect();
        // The sort is stable, so of two headers with one name the first is kept.
        entries.sort_by_key(|(name, _)| *name);
        entries.dedup_by_key(|(name, _)| *name);

        let mut facts = Facts { bytes: SmallVec::new(), spans: SmallVec::new() };
        for (name, encoded) in entries {
            facts.state(name, b"V");
            if encoded != b"V" {
                Value::with_canonical(encoded, |canonical| facts.state(name, canonical));
            }
        }
        facts.spans.sort_unstable_by_key(|span| &facts.bytes[span.clone()]);
        facts
    }

    fn state(&mut self, name: &[u8], canonical: &[u8]) {
        let start = self.bytes.len();
        self.bytes.push(name.len() as u8);
        self.bytes.extend_from_slice(name);
        self.bytes.extend_from_slice(canonical);
        as_text(&mut self.bytes[start + 1 + name.len()]);
        self.spans.push(start..self.bytes.len());
    }

    fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.spans.iter().map(|span| &self.bytes[span.clone()])
    }

    fn contains(&self, fact: &[u8]) -> bool {
        self.spans.binary_search_by_key(&fact, |span| &self.bytes[span.clone()]).is_ok()
    }
}

impl<D> Default for Rules<D> {
    fn default() -> Rules<D> {
        Rules { by_fact: Map::default(), always: Destinations::default(), names: Map::default() }
    }
}

impl<D> Vacant for Filed<D> {
    fn is_vacant(&self) -> bool {
        self.is_empty()
    }
}
