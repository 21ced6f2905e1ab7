//! Bindings by their destination.
//!
//! A binding is kept twice: in its source exchange, for routing, and here, so that deleting a queue costs
//! no more than the bindings that it has.

use std::collections::hash_map::Entry;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use ahash::{AHashMap, AHashSet};

use super::exchange::Destination;
use super::queue::Caller;
use crate::engine::allowance::{Claim, DECLARATIONS};
use crate::engine::record::{self, BINDING};
use crate::message::Table;
use crate::message::wire::put_short;
use crate::store::Op;

/// The memory of a binding.
const BINDING_BYTES: usize = 384;
/// The memory of each word of its key and of each argument, which may be a node of a trie.
const NODE_BYTES: usize = 192;

/// What a caller wants a binding to lead to.
#[derive(Clone, Copy, Debug)]
pub enum Target<'a> {
    /// The queue of this name, which the caller must be allowed to use.
    Queue(&'a str, Caller),
    /// The exchange of this name.
    Exchange(&'a str),
}

/// A binding, for listings.
pub struct Binding {
    /// The exchange that it leads from.
    pub source: Arc<str>,
    /// What it leads to.
    pub destination: Destination,
    /// Its key or pattern.
    pub key: String,
    /// Its arguments.
    pub arguments: Table,
}

/// A binding without its destination.
pub(super) struct Inbound {
    pub(super) source: Arc<str>,
    pub(super) key: Box<str>,
    pub(super) arguments: Table,
    /// The three fields above, in a form that is equal for equal bindings. It is the key in the store.
    identity: Box<[u8]>,
    _claim: Claim,
}

/// The bindings that lead to each queue and exchange of a virtual host.
#[derive(Default)]
pub(super) struct BindingIndex {
    by_destination: AHashMap<Destination, AHashSet<Inbound>>,
    len: usize,
}

impl Inbound {
    pub(super) fn new(source: &Arc<str>, key: &str, arguments: &Table) -> Inbound {
        let mut identity = Vec::new();
        put_short(&mut identity, source.as_bytes());
        put_short(&mut identity, key.as_bytes());
        arguments.encode_canonical(&mut identity);
        // The exchange has its own copy of the key and the arguments.
        let copied_bytes = identity.len() + arguments.weight();
        let nodes = key.split('.').count() + arguments.len();
        Inbound {
            _claim: DECLARATIONS.claim(BINDING_BYTES + nodes * NODE_BYTES + 2 * copied_bytes),
            source: Arc::clone(source),
            key: key.into(),
            arguments: arguments.clone(),
            identity: identity.into(),
        }
    }

    /// The record that stores the binding in `scope`, which is its destination's.
    pub(super) fn record(&self, scope: u64) -> Op {
        let fields = Table::new()
            .with("source", &*self.source)
            .with("key", &*self.key)
            .with("arguments", record::nested(&self.arguments));
        record::put(scope, BINDING, &self.identity, &fields)
    }

    /// The record that removes it from there.
    pub(super) fn removal(&self, scope: u64) -> Op {
        record::delete(scope, BINDING, &self.identity)
    }
}

impl PartialEq for Inbound {
    fn eq(&self, other: &Inbound) -> bool {
        self.identity == other.identity
    }
}

impl Eq for Inbound {}

impl Hash for Inbound {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity.hash(state);
    }
}

impl BindingIndex {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn count_to(&self, destination: &Destination) -> usize {
        self.by_destination.get(destination).map_or(0, |all| all.len())
    }

    pub(super) fn contains(&self, destination: &Destination, inbound: &Inbound) -> bool {
        self.by_destination.get(destination).is_some_and(|all| all.contains(inbound))
    }

    pub(super) fn insert(&mut self, destination: Destination, inbound: Inbound) {
        self.len += usize::from(self.by_destination.entry(destination).or_default().insert(inbound));
    }

    pub(super) fn remove(&mut self, destination: &Destination, inbound: &Inbound) {
        if let Entry::Occupied(mut all) = self.by_destination.entry(destination.clone()) {
            self.len -= usize::from(all.get_mut().remove(inbound));
            if all.get().is_empty() {
                all.remove();
            }
        }
    }

    /// Takes out all bindings that lead to `destination`.
    pub(super) fn remove_all(&mut self, destination: &Destination) -> AHashSet<Inbound> {
        let all = self.by_destination.remove(destination).unwrap_or_default();
        self.len -= all.len();
        all
    }

    /// The bindings that lead to `destination`, in no particular order.
    pub(super) fn list(&self, destination: &Destination) -> Vec<Binding> {
        let binding = |inbound: &Inbound| Binding {
            source: Arc::clone(&inbound.source),
            destination: destination.clone(),
            key: inbound.key.to_string(),
            arguments: inbound.arguments.clone(),
        };
        self.by_destination.get(destination).into_iter().flatten().map(binding).collect()
    }
}
