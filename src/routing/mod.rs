//! The bindings of one exchange: a routing key and headers in, destinations out.
//!
//! A writer changes the [`Bindings`], and publishers route against a clone of their [`Router`]. A clone
//! shares all of its structure, and a change copies only the path that leads to it.

mod destinations;
mod hash;
mod headers;
mod map;
mod shapes;
#[cfg(test)]
mod tests;
mod topic;

use std::hash::{Hash, Hasher};

use ahash::AHashSet;

use crate::error::Error;
use crate::message::wire::MAX_SHORT_BYTES;
use crate::message::{Table, TableBytes};
use destinations::{Change, Destinations};
use map::{Map, Text};

/// The most keys for one [`Router::route_each`].
pub const KEYS_AT_ONCE: usize = 16;

/// How an exchange compares a message with its bindings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Matching {
    /// The routing key equals the binding key.
    Direct,
    /// Every binding matches.
    Fanout,
    /// The routing key fits a pattern of words, `*` and `#`.
    Topic,
    /// The headers hold all, or any, of the binding's arguments.
    Headers,
}

/// A set of bindings. A binding is its key, arguments and destination together.
#[derive(Clone)]
pub struct Bindings<D> {
    /// What was bound, for listing and for telling a new binding from a repeated one.
    bound: AHashSet<Binding<D>>,
    router: Router<D>,
}

/// A set of bindings, arranged for routing.
#[derive(Clone)]
pub struct Router<D>(Index<D>);

#[derive(Clone, PartialEq, Eq)]
struct Binding<D> {
    key: Box<str>,
    arguments: Table,
    destination: D,
}

#[derive(Clone)]
enum Index<D> {
    Direct(Map<Text, Destinations<D>>),
    Fanout(Destinations<D>),
    Topic(shapes::Patterns<D>),
    Headers(headers::Rules<D>),
    Hash(hash::Shares<D>),
}

impl<D> Router<D> {
    /// Calls `found` with the destination of each binding that matches. A destination that several
    /// bindings lead to may come more than once.
    #[inline]
    pub fn route<'a>(&'a self, key: &[u8], headers: TableBytes<'_>, found: &mut impl FnMut(&'a D)) {
        match &self.0 {
            Index::Direct(keys) => keys.get(key).into_iter().for_each(|bound| bound.report(found)),
            Index::Fanout(all) => all.report(found),
            Index::Topic(patterns) => patterns.route(key, found),
            Index::Headers(rules) => rules.route(headers, found),
            Index::Hash(shares) => shares.route(key).into_iter().for_each(found),
        }
    }

    /// Like [`route`](Router::route) for each of `keys` in turn, with no headers. `found` is also given the key's position.
    ///
    /// # Panics
    ///
    /// It may, with more than [`KEYS_AT_ONCE`].
    #[inline]
    pub fn route_each<'a>(&'a self, keys: &[&[u8]], found: &mut impl FnMut(usize, &'a D)) {
        if let Index::Topic(patterns) = &self.0 {
            return patterns.route_each(keys, found);
        }
        for (at, key) in keys.iter().enumerate() {
            self.route(key, TableBytes::default(), &mut |destination| found(at, destination));
        }
    }
}

impl<D: Clone + Eq + Hash> Bindings<D> {
    /// No bindings.
    pub fn new(matching: Matching) -> Bindings<D> {
        let index = match matching {
            Matching::Direct => Index::Direct(Map::default()),
            Matching::Fanout => Index::Fanout(Destinations::default()),
            Matching::Topic => Index::Topic(shapes::Patterns::default()),
            Matching::Headers => Index::Headers(headers::Rules::default()),
        };
        Bindings { bound: AHashSet::new(), router: Router(index) }
    }

    /// No bindings, for consistent hashing. The key of each will be its destination's weight.
    pub fn hashed(name_of: hash::NameOf<D>) -> Bindings<D> {
        Bindings { bound: AHashSet::new(), router: Router(Index::Hash(hash::Shares::new(name_of))) }
    }

    /// What routes by them.
    pub fn router(&self) -> &Router<D> {
        &self.router
    }

    /// Adds a binding, and returns whether it is new.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for a key of more than 255 bytes, or a weight or an `x-match` that is not understood.
    pub fn insert(&mut self, key: &str, arguments: &Table, destination: D) -> Result<bool, Error> {
        // The limit also bounds the depth of the topic trie, which is walked and dropped recursively.
        if key.len() > MAX_SHORT_BYTES {
            return Err(Error::invalid("a binding key is longer than 255 bytes"));
        }
        arguments.check().map_err(|malformed| Error::invalid(malformed.0))?;
        self.apply(Change::Bind, Binding { key: key.into(), arguments: arguments.clone(), destination })
    }

    /// Takes a binding out, and returns whether it was there.
    pub fn remove(&mut self, key: &str, arguments: &Table, destination: &D) -> bool {
        let binding =
            Binding { key: key.into(), arguments: arguments.clone(), destination: destination.clone() };
        arguments.check().is_ok() && self.apply(Change::Unbind, binding).unwrap_or(false)
    }

    /// Whether there are no bindings.
    pub fn is_empty(&self) -> bool {
        self.bound.is_empty()
    }

    /// How many bindings there are.
    pub fn len(&self) -> usize {
        self.bound.len()
    }

    /// Calls `visit` with each binding's key, arguments and destination, in no particular order.
    pub fn for_each(&self, mut visit: impl FnMut(&str, &Table, &D)) {
        self.bound.iter().for_each(|binding| visit(&binding.key, &binding.arguments, &binding.destination));
    }

    /// Returns whether anything changed.
    fn apply(&mut self, change: Change, binding: Binding<D>) -> Result<bool, Error> {
        let wanted = change == Change::Bind;
        if self.bound.contains(&binding) == wanted {
            return Ok(false);
        }
        let Binding { key, arguments, destination } = &binding;
        match &mut self.router.0 {
            Index::Direct(keys) => {
                keys.alter(Text::new(key.as_bytes()), |bound| bound.apply(change, destination));
            }
            Index::Fanout(all) => all.apply(change, destination),
            Index::Topic(patterns) => patterns.apply(change, key.as_bytes(), destination),
            Index::Headers(rules) => rules.apply(change, arguments, destination)?,
            Index::Hash(shares) => shares.apply(change, key, destination)?,
        }
        Ok(if wanted { self.bound.insert(binding) } else { self.bound.remove(&binding) })
    }
}

impl<D: Hash> Hash for Binding<D> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let mut arguments = Vec::new();
        self.arguments.encode_canonical(&mut arguments);
        (&self.key, arguments, &self.destination).hash(state);
    }
}
