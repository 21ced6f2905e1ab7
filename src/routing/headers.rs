//! Matching on headers, through an index, so that the cost does not grow with the bindings.
//!
//! A *fact* is a header's name and canonical value, encoded; with a void value it says only that
//! the header is present. A message states two facts for each header that some binding names. A
//! binding's arguments become a *rule*, the facts that must all hold, or under `x-match: any` a rule
//! for each fact. Rules lie in a trie of their sorted facts, and a message follows only the facts that it
//! states. So it meets no rule that differs from it in an earlier fact, however many there are.
//!
//! Routing allocates only past the inline limits below, or to compare an array or a nested table.

use std::borrow::Borrow;
use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::destinations::{Change, Destinations};
use super::map::{Map, Text, Vacant, hash_of};
use crate::error::Error;
use crate::message::wire::{Cursor, put_short};
use crate::message::{Table, TableBytes, Value};

const X_MATCH: &str = "x-match";
/// A message with more headers that bindings name is sorted on the heap.
const INLINE_HEADERS: usize = 16;
/// A message whose facts take more bytes keeps them on the heap.
const INLINE_FACT_BYTES: usize = 1024;

/// The trie is walked and dropped recursively, so a longer rule's other facts are tested one by one.
const MAX_DEPTH: usize = 32;

/// Facts that must all hold, sorted by their bytes.
type Rule = Arc<[Text]>;
/// A fact that a message states, with its hash.
type Stated<'a> = (&'a [u8], u64);

#[derive(Clone)]
pub(super) struct Rules<D> {
    root: Node<D>,
    /// How often the rules name each header.
    names: Map<Text, usize>,
}

/// The rules that begin with the facts on the path to this node.
#[derive(Clone)]
struct Node<D> {
    /// The destinations of the rule that ends here.
    destinations: Destinations<D>,
    /// The longer rules, by their next fact.
    children: Map<Text, Node<D>>,
    /// At [`MAX_DEPTH`], the longer rules by all of their other facts.
    tails: Map<Rule, Destinations<D>>,
}

impl<D> Rules<D> {
    pub(super) fn route<'a>(&'a self, headers: TableBytes<'_>, found: &mut impl FnMut(&'a D)) {
        self.walk(headers, &mut |node, rest| {
            node.destinations.report(found);
            node.tails.for_each(&mut |tail, destinations| {
                let holds =
                    |fact: &Text| rest.binary_search_by_key(&fact.borrow(), |stated| stated.0).is_ok();
                if tail.iter().all(holds) {
                    destinations.report(found);
                }
            });
        });
    }

    /// Calls `visit` with each node whose path holds for `headers`, and the stated facts that sort after it.
    fn walk<'a>(&'a self, headers: TableBytes<'_>, visit: &mut impl FnMut(&'a Node<D>, &[Stated<'_>])) {
        let facts = Facts::of(headers, &self.names);
        let stated: SmallVec<[Stated<'_>; 2 * INLINE_HEADERS]> =
            facts.iter().map(|fact| (fact, hash_of(fact))).collect();
        self.root.walk(&stated, visit);
    }
}

impl<D: Clone + Eq + Hash> Rules<D> {
    pub(super) fn apply(&mut self, change: Change, arguments: &Table, destination: &D) -> Result<(), Error> {
        for rule in rules(arguments)? {
            for fact in rule.iter() {
                let name = Cursor::new(fact.borrow()).short().unwrap_or_default();
                self.names.alter(Text::new(name), |mentions| change.count(mentions));
            }
            self.root.alter(&rule, 0, |destinations| destinations.apply(change, destination));
        }
        Ok(())
    }
}

impl<D> Node<D> {
    fn walk<'a>(&'a self, rest: &[Stated<'_>], visit: &mut impl FnMut(&'a Node<D>, &[Stated<'_>])) {
        visit(self, rest);
        if self.children.is_empty() {
            return;
        }
        for (at, (fact, hash)) in rest.iter().enumerate() {
            if let Some(child) = self.children.get_hashed(*hash, *fact) {
                child.walk(&rest[at + 1..], visit);
            }
        }
    }
}

impl<D: Clone + Eq + Hash> Node<D> {
    /// Edits the destinations of the rule that has the facts `rest` beyond this node.
    fn alter(&mut self, rest: &[Text], depth: usize, edit: impl FnOnce(&mut Destinations<D>)) {
        match rest {
            [] => edit(&mut self.destinations),
            _ if depth == MAX_DEPTH => self.tails.alter(rest.into(), edit),
            [fact, rest @ ..] => {
                self.children.alter(fact.clone(), |child| child.alter(rest, depth + 1, edit))
            }
        }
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
    let mut facts: Vec<Text> = facts.collect();
    facts.sort_unstable();
    Ok(if any { facts.chunks(1).map(Rule::from).collect() } else { vec![facts.into()] })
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
}

impl<D> Default for Rules<D> {
    fn default() -> Rules<D> {
        Rules { root: Node::default(), names: Map::default() }
    }
}

impl<D> Default for Node<D> {
    fn default() -> Node<D> {
        Node { destinations: Destinations::default(), children: Map::default(), tails: Map::default() }
    }
}

impl<D> Vacant for Node<D> {
    fn is_vacant(&self) -> bool {
        self.destinations.is_vacant() && self.children.is_empty() && self.tails.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(values: impl IntoIterator<Item = u32>) -> Table {
        values.into_iter().enumerate().map(|(at, value)| (format!("h{at}"), value)).collect()
    }

    /// The destinations of a message, and how many nodes it visits.
    fn route(rules: &Rules<u32>, headers: &Table) -> (Vec<u32>, usize) {
        let (mut bytes, mut found, mut visits) = (Vec::new(), Vec::new(), 0);
        headers.encode(&mut bytes);
        rules.route(TableBytes(&bytes), &mut |destination| found.push(*destination));
        rules.walk(TableBytes(&bytes), &mut |_, _| visits += 1);
        (found, visits)
    }

    #[test]
    fn a_message_visits_one_path_although_many_bindings_share_each_of_its_headers() -> Result<(), Error> {
        let digits = |number: u32| table([number % 10, number / 10 % 10, number / 100]);
        let mut rules = Rules::default();
        (0..1000).try_for_each(|number| rules.apply(Change::Bind, &digits(number), &number))?;
        assert_eq!(route(&rules, &digits(472)), (vec![472], 4));
        Ok(())
    }

    #[test]
    fn a_rule_that_is_longer_than_the_trie_is_deep_needs_all_of_its_facts() -> Result<(), Error> {
        let (mut rules, length) = (Rules::default(), MAX_DEPTH + 8);
        rules.apply(Change::Bind, &table(vec![0; length]), &7)?;

        assert_eq!(route(&rules, &table(vec![0; length + 1])), (vec![7], MAX_DEPTH + 1));
        for other in 0..length {
            assert!(route(&rules, &table((0..length).map(|at| u32::from(at == other)))).0.is_empty());
        }
        rules.apply(Change::Unbind, &table(vec![0; length]), &7)?;
        assert!(rules.root.is_vacant() && rules.names.is_empty());
        Ok(())
    }
}
