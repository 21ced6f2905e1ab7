//! Binding and unbinding. A binding is kept twice: in its source, for routing, and under its
//! destination, so that deleting a queue costs no more than the bindings that it has.

use std::collections::hash_map::Entry;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::arguments::Arguments;
use super::exchanges::{self, Exchange, check_not_default};
use super::{Caller, Index, Vhost};
use crate::dispatch::Queue;
use crate::engine::allowance::{Claim, DECLARATIONS};
use crate::engine::record::{self, BINDING, Record};
use crate::error::{Error, ErrorKind};
use crate::message::Table;
use crate::message::wire::put_short;
use crate::queue::Storage;
use crate::store::Op;
use crate::sync::lock;

const MAX_BINDINGS: usize = 10_000_000;
/// The memory of a binding, and of each word of its key, which may be a node of a topic tree.
const BINDING_BYTES: usize = 384;
const WORD_BYTES: usize = 192;

/// What a binding leads to.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Destination {
    /// A queue.
    Queue(Arc<Queue>),
    /// An exchange. Named and not held, so that a loop of bindings can be freed.
    Exchange(Arc<str>),
}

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

/// A binding as its destination knows it.
pub(super) struct Inbound {
    source: Arc<str>,
    key: Box<str>,
    arguments: Table,
    /// The three in a form that is equal for equal bindings.
    identity: Box<[u8]>,
    _claim: Claim,
}

impl Inbound {
    fn new(source: &Arc<str>, key: &str, arguments: &Table) -> Inbound {
        let mut identity: Vec<u8> = Vec::new();
        put_short(&mut identity, source.as_bytes());
        put_short(&mut identity, key.as_bytes());
        arguments.encode_canonical(&mut identity);
        // The exchange has its own copy of the key and the arguments.
        let copied_bytes: usize = identity.len() + arguments.weight();
        Inbound {
            _claim: DECLARATIONS
                .claim(BINDING_BYTES + key.split('.').count() * WORD_BYTES + 2 * copied_bytes),
            source: Arc::clone(source),
            key: key.into(),
            arguments: arguments.clone(),
            identity: identity.into(),
        }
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

impl Index {
    fn remove(&mut self, destination: &Destination, inbound: &Inbound) {
        if let Entry::Occupied(mut all) = self.inbound.entry(destination.clone()) {
            self.binding_count -= usize::from(all.get_mut().remove(inbound));
            if all.get().is_empty() {
                all.remove();
            }
        }
    }
}

impl Vhost {
    /// Adds a binding, unless it is there.
    pub async fn bind(
        &self,
        source: &str,
        target: Target<'_>,
        key: &str,
        arguments: &Table,
    ) -> Result<(), Error> {
        let is_durable: bool = {
            let mut index = self.change()?;
            let (source, destination) = self.ends(source, target, key, arguments)?;
            let inbound: Inbound = Inbound::new(&source.name, key, arguments);
            // Clients bind again at each start, which must work at the limit too.
            if !index.inbound.get(&destination).is_some_and(|all| all.contains(&inbound)) {
                self.check_count(index.binding_count, MAX_BINDINGS, "bindings")?;
                DECLARATIONS.check()?;
            }
            let scope: Option<u64> = self.scope_of(&source, &destination);
            self.insert_binding(&mut index, &source, destination, inbound, scope)?;
            scope.is_some()
        };
        self.sync_if(is_durable).await
    }

    /// Whether [`bind`](Vhost::bind) would find the binding there already.
    pub fn has_binding(&self, source: &str, target: Target<'_>, key: &str, arguments: &Table) -> bool {
        let Ok((source, destination)) = self.ends(source, target, key, arguments) else { return false };
        let inbound = Inbound::new(&source.name, key, arguments);
        lock(&self.index).inbound.get(&destination).is_some_and(|all| all.contains(&inbound))
    }

    /// Takes a binding out. One that is not there is no error.
    pub async fn unbind(
        &self,
        source: &str,
        target: Target<'_>,
        key: &str,
        arguments: &Table,
    ) -> Result<(), Error> {
        let (orphans, is_durable): (Vec<Arc<Queue>>, bool) = {
            let mut index = self.change()?;
            let (source, destination) = match self.ends(source, target, key, arguments) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
                other => other?,
            };
            let (mut ops, mut doomed): (Vec<Op>, Vec<Arc<Exchange>>) = (Vec::new(), Vec::new());
            let inbound: Inbound = Inbound::new(&source.name, key, arguments);
            if cut(&source, &destination, &inbound, &mut doomed) {
                index.remove(&destination, &inbound);
                ops.extend(
                    self.scope_of(&source, &destination)
                        .map(|scope| record::delete(scope, BINDING, &inbound.identity)),
                );
            }
            let is_durable: bool =
                source.is_durable() && (self.scope_of(&source, &destination).is_some() || !doomed.is_empty());
            (self.remove_exchanges(&mut index, doomed, ops), is_durable)
        };
        exchanges::discard(orphans);
        self.sync_if(is_durable).await
    }

    fn ends(
        &self,
        source: &str,
        target: Target<'_>,
        key: &str,
        arguments: &Table,
    ) -> Result<(Arc<Exchange>, Destination), Error> {
        check_not_default(source)?;
        if key.len() > usize::from(u8::MAX) {
            return Err(Error::invalid("a binding key is longer than 255 bytes"));
        }
        Arguments { table: arguments, owner: "a binding" }.check()?;
        if let Target::Exchange(name) = target {
            check_not_default(name)?;
        }
        let source: Arc<Exchange> = self.exchange(source)?;
        Ok(match target {
            Target::Queue(name, caller) => {
                (source, Destination::Queue(Arc::clone(&self.queue(name, caller)?.queue)))
            }
            Target::Exchange(name) => (source, Destination::Exchange(Arc::clone(&self.exchange(name)?.name))),
        })
    }

    /// Where the binding is stored, if both of its ends outlive a restart.
    fn scope_of(&self, source: &Exchange, destination: &Destination) -> Option<u64> {
        match destination {
            _ if !source.is_durable() => None,
            Destination::Queue(queue) => (queue.storage == Storage::Durable).then_some(queue.id),
            Destination::Exchange(name) => {
                self.exchange(name).ok().filter(|it| it.is_durable()).map(|it| it.id)
            }
        }
    }

    fn insert_binding(
        &self,
        index: &mut Index,
        source: &Exchange,
        destination: Destination,
        inbound: Inbound,
        scope: Option<u64>,
    ) -> Result<(), Error> {
        let mut bindings = lock(&source.bindings);
        if !bindings.insert(&inbound.key, &inbound.arguments, destination.clone())? {
            return Ok(());
        }
        if let Some(scope) = scope {
            let fields: Table = Table::new().with("source", &*source.name).with("key", &*inbound.key);
            self.record(vec![record::put(
                scope,
                BINDING,
                &inbound.identity,
                &fields.with("arguments", record::sealed(&inbound.arguments)),
            )]);
        }
        source.routes.edit(|routes| routes.router = bindings.router().clone());
        index.inbound.entry(destination).or_default().insert(inbound);
        index.binding_count += 1;
        self.generation.advance();
        Ok(())
    }

    pub(in crate::engine) fn restore_binding(
        &self,
        destination: &Destination,
        binding: &Record,
    ) -> Result<(), Error> {
        // Only a salvaged store can lack the source.
        let Ok(source) = self.exchange(binding.text("source")?) else { return Ok(()) };
        let inbound: Inbound = Inbound::new(&source.name, binding.text("key")?, &binding.table("arguments")?);
        self.insert_binding(&mut lock(&self.index), &source, destination.clone(), inbound, None)
            .map_err(record::damaged)
    }

    /// Removes the bindings to a queue that has gone. Returns what [`exchanges::discard`] needs.
    pub(super) fn remove_destination(&self, index: &mut Index, destination: Destination) -> Vec<Arc<Queue>> {
        let mut doomed: Vec<Arc<Exchange>> = Vec::new();
        self.cut_inbound(index, &destination, &mut doomed);
        self.remove_exchanges(index, doomed, Vec::new())
    }

    /// Their records go with the destination's scope.
    pub(super) fn cut_inbound(
        &self,
        index: &mut Index,
        destination: &Destination,
        doomed: &mut Vec<Arc<Exchange>>,
    ) {
        for inbound in index.inbound.remove(destination).unwrap_or_default() {
            index.binding_count -= 1;
            if let Ok(source) = self.exchange(&inbound.source) {
                cut(&source, destination, &inbound, doomed);
            }
        }
    }

    pub(super) fn cut_outbound(&self, index: &mut Index, source: &Exchange, ops: &mut Vec<Op>) {
        lock(&source.bindings).for_each(|key, arguments, destination| {
            let inbound: Inbound = Inbound::new(&source.name, key, arguments);
            index.remove(destination, &inbound);
            ops.extend(
                self.scope_of(source, destination)
                    .map(|scope| record::delete(scope, BINDING, &inbound.identity)),
            );
        });
    }

    /// The bindings that lead from `source`, in no particular order.
    pub fn bindings_from(&self, source: &Exchange) -> Vec<Binding> {
        let mut all: Vec<Binding> = Vec::new();
        lock(&source.bindings).for_each(|key, arguments, destination| {
            let (source, destination) = (Arc::clone(&source.name), destination.clone());
            all.push(Binding { source, destination, key: key.into(), arguments: arguments.clone() });
        });
        all
    }

    /// The bindings that lead to `destination`, in no particular order.
    pub fn bindings_to(&self, destination: &Destination) -> Vec<Binding> {
        let binding = |inbound: &Inbound| Binding {
            source: Arc::clone(&inbound.source),
            destination: destination.clone(),
            key: inbound.key.to_string(),
            arguments: inbound.arguments.clone(),
        };
        lock(&self.index).inbound.get(destination).into_iter().flatten().map(binding).collect()
    }
}

/// Takes a binding out of its source, and returns whether it was there.
fn cut(
    source: &Arc<Exchange>,
    destination: &Destination,
    inbound: &Inbound,
    doomed: &mut Vec<Arc<Exchange>>,
) -> bool {
    let mut bindings = lock(&source.bindings);
    let was_there: bool = bindings.remove(&inbound.key, &inbound.arguments, destination);
    source.routes.edit(|routes| routes.router = bindings.router().clone());
    if was_there && source.spec.auto_delete && bindings.is_empty() {
        doomed.push(Arc::clone(source));
    }
    was_there
}
