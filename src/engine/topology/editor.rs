//! One change to a virtual host, under its lock.
//!
//! Removing one thing removes others: a queue takes its bindings along, and an auto-delete exchange goes with
//! its last binding. The [`Editor`] follows that through, and keeps the directory, the indexes and the
//! store in step. Only a queue with very many bindings leaves some behind, for [`Editor::unbind_leftovers`].

use std::collections::{VecDeque, hash_set};
use std::sync::{Arc, Mutex};

use ahash::{AHashMap, AHashSet};
use futures_channel::oneshot;

use super::bindings::{Binding, BindingIndex, Inbound};
use super::directory::Directory;
use super::exchange::{Destination, Exchange};
use super::journal::Journal;
use super::queue::Declared;
use super::traffic::PastTraffic;
use crate::dispatch::Queue;
use crate::engine::allowance::DECLARATIONS;
use crate::engine::events::{Actor, Event};
use crate::error::Error;
use crate::queue::Storage;
use crate::store::Op;
use crate::sync::{Counter, lock};

const MAX_QUEUES: usize = 1_000_000;
const MAX_EXCHANGES: usize = 1_000_000;
const MAX_BINDINGS: usize = 10_000_000;
/// Removing more bindings than this in one step would hold up the thread's other connections.
pub(super) const BINDINGS_AT_ONCE: usize = 1024;

/// What has happened to the queues of all virtual hosts since the start.
#[derive(Default)]
pub struct Churn {
    /// Declarations, of new queues or not.
    pub declared: Counter,
    /// Queues that were made or recovered.
    pub created: Counter,
    /// Queues that were deleted or expired.
    pub deleted: Counter,
}

/// What only changes need to know. Its mutex is the virtual host's lock.
#[derive(Default)]
pub(super) struct Indexes {
    bindings: BindingIndex,
    /// The exclusive queues of each connection.
    owned: AHashMap<u64, AHashSet<Arc<Queue>>>,
    queue_count: usize,
    /// How many of those are for direct replies.
    hidden_count: usize,
    leftovers: VecDeque<Leftovers>,
    /// Whether somebody has taken on removing those.
    is_unbinding: bool,
}

/// Bindings that exchanges still have to a deleted queue.
struct Leftovers {
    queue: Destination,
    deleter: Option<Actor>,
    bindings: hash_set::IntoIter<Inbound>,
    /// Dropped once they have gone.
    waiters: Vec<oneshot::Sender<()>>,
}

/// The holder of a virtual host's lock.
pub(super) struct Editor<'a> {
    directory: &'a Directory,
    journal: &'a Journal,
    churn: &'a Churn,
    past: &'a PastTraffic,
    indexes: &'a mut Indexes,
    /// Exchanges that are still to be removed in this change.
    doomed: Vec<Arc<Exchange>>,
    /// The queues of delaying exchanges that were removed. Deleting one runs it, so that has to wait.
    orphans: Vec<Arc<Queue>>,
    /// Recording one may run a queue, so that has to wait too.
    events: Vec<Event>,
}

/// Runs `change` under the lock, and afterwards deletes the queues that it has left without an exchange.
/// Returns its result, and the events that are to be recorded.
pub(super) fn edit<T>(
    indexes: &Mutex<Indexes>,
    directory: &Directory,
    journal: &Journal,
    churn: &Churn,
    past: &PastTraffic,
    change: impl FnOnce(&mut Editor<'_>) -> T,
) -> (T, Vec<Event>) {
    let (result, orphans, events) = {
        let indexes = &mut *lock(indexes);
        let (doomed, orphans, events) = Default::default();
        let mut editor = Editor { directory, journal, churn, past, indexes, doomed, orphans, events };
        (change(&mut editor), editor.orphans, editor.events)
    };
    orphans.iter().for_each(Queue::discard);
    (result, events)
}

impl Editor<'_> {
    /// Has `event` recorded once the lock is released.
    pub(super) fn note(&mut self, event: Event) {
        self.events.push(event);
    }

    pub(super) fn visible_queue_count(&self) -> u64 {
        (self.indexes.queue_count - self.indexes.hidden_count) as u64
    }

    pub(super) fn check_room_for_queue(&self) -> Result<(), Error> {
        self.directory.check_count(self.indexes.queue_count, MAX_QUEUES, "queues")?;
        DECLARATIONS.check()
    }

    /// Stores a new queue if it is durable, and lists it.
    pub(super) fn create_queue(&mut self, declared: &Arc<Declared>) {
        // A deleted queue of that name may not have been removed yet.
        if let Some(stale) = self.directory.listed_queue(&declared.queue.name) {
            self.remove_queue(&stale.queue);
        }
        if declared.queue.storage == Storage::Durable {
            let scope = Op::Create { scope: declared.queue.id, durable: true };
            self.journal.record(vec![scope, declared.record(self.directory.vhost())]);
        }
        self.list_queue(declared);
        self.events.extend(declared.event("queue.created"));
    }

    /// Lists a queue that the store has already.
    pub(super) fn list_queue(&mut self, declared: &Arc<Declared>) {
        self.indexes.queue_count += 1;
        self.indexes.hidden_count += usize::from(declared.is_hidden());
        self.churn.created.add(u64::from(!declared.is_hidden()));
        if let Some(owner) = declared.owner {
            self.indexes.owned.entry(owner).or_default().insert(Arc::clone(&declared.queue));
        }
        self.directory.insert_queue(declared);
    }

    /// Takes a deleted queue off the list, with its bindings, unless that has been done.
    pub(super) fn remove_queue(&mut self, queue: &Arc<Queue>) {
        let listed = self.directory.listed_queue(&queue.name);
        let Some(declared) = listed.filter(|declared| declared.queue == *queue) else { return };
        self.directory.remove_queue(&queue.name);
        self.indexes.queue_count -= 1;
        self.indexes.hidden_count -= usize::from(declared.is_hidden());
        self.churn.deleted.add(u64::from(!declared.is_hidden()));
        if let Some(owned) = declared.owner.and_then(|owner| self.indexes.owned.get_mut(&owner)) {
            owned.remove(queue);
        }
        Actor::during(declared.deleter(), || self.events.extend(declared.event("queue.deleted")));
        let queue = Destination::Queue(Arc::clone(queue));
        let bindings = self.indexes.bindings.remove_all(&queue).into_iter();
        let all = Leftovers { queue, deleter: declared.deleter(), bindings, waiters: Vec::new() };
        let left = self.unbind_some(all);
        self.indexes.leftovers.extend(left);
    }

    /// Takes out up to [`BINDINGS_AT_ONCE`] of `all`, and returns the rest.
    fn unbind_some(&mut self, mut all: Leftovers) -> Option<Leftovers> {
        Actor::during(all.deleter.clone(), || {
            self.unbind_all(all.bindings.by_ref().take(BINDINGS_AT_ONCE), &all.queue);
            self.remove_doomed(Vec::new());
        });
        (all.bindings.len() > 0).then_some(all)
    }

    /// Whether the caller has to see to it that [`unbind_leftovers`](Editor::unbind_leftovers) is called.
    pub(super) fn claim_leftovers(&mut self) -> bool {
        !self.indexes.leftovers.is_empty() && !std::mem::replace(&mut self.indexes.is_unbinding, true)
    }

    /// Takes out some of the bindings that deleted queues have left. Returns whether it has to be called again.
    pub(super) fn unbind_leftovers(&mut self) -> bool {
        let left = self.indexes.leftovers.pop_front().and_then(|first| self.unbind_some(first));
        self.indexes.leftovers.extend(left);
        self.indexes.is_unbinding = !self.indexes.leftovers.is_empty();
        self.indexes.is_unbinding
    }

    /// If `queue` has left bindings behind: a future that ends once they have gone.
    pub(super) fn await_unbound(&mut self, queue: &Arc<Queue>) -> Option<oneshot::Receiver<()>> {
        let queue = Destination::Queue(Arc::clone(queue));
        let leftovers = self.indexes.leftovers.iter_mut().find(|leftovers| leftovers.queue == queue)?;
        let (waiter, unbound) = oneshot::channel();
        leftovers.waiters.push(waiter);
        Some(unbound)
    }

    /// Forgets which exclusive queues the connection `owner` has, and returns them.
    pub(super) fn take_owned(&mut self, owner: u64) -> AHashSet<Arc<Queue>> {
        self.indexes.owned.remove(&owner).unwrap_or_default()
    }

    /// Ends the virtual host.
    pub(super) fn end(&mut self, why: Error) {
        self.directory.end(why);
        self.indexes.owned.clear();
    }

    pub(super) fn check_room_for_exchange(&self) -> Result<(), Error> {
        self.directory.check_count(self.directory.exchange_count(), MAX_EXCHANGES, "exchanges")?;
        DECLARATIONS.check()
    }

    /// Stores a new exchange if it is durable, and lists it.
    pub(super) fn create_exchange(&mut self, exchange: &Arc<Exchange>) {
        if exchange.is_durable() {
            let scope = Op::Create { scope: exchange.id, durable: true };
            self.journal.record(vec![scope, exchange.record(self.directory.vhost())]);
        }
        self.directory.insert_exchange(exchange);
    }

    /// Removes an exchange with the bindings from and to it.
    pub(super) fn remove_exchange(&mut self, exchange: Arc<Exchange>) {
        self.doomed.push(exchange);
        self.remove_doomed(Vec::new());
    }

    /// Removes the `doomed` exchanges, and those that go as a result. Records that in one batch with `ops`.
    fn remove_doomed(&mut self, mut ops: Vec<Op>) {
        while let Some(exchange) = self.doomed.pop() {
            if !exchange.mark_deleted() {
                continue;
            }
            exchange.for_each_binding(|key, arguments, destination| {
                let inbound = Inbound::new(&exchange.name, key, arguments);
                self.indexes.bindings.remove(destination, &inbound);
                ops.extend(self.scope_of(&exchange, destination).map(|scope| inbound.removal(scope)));
            });
            self.directory.remove_exchange(&exchange.name);
            self.past.add_exchange(&exchange);
            self.note(exchange.event("exchange.deleted"));
            let destination = Destination::Exchange(Arc::clone(&exchange.name));
            let inbound = self.indexes.bindings.remove_all(&destination);
            self.unbind_all(inbound.into_iter(), &destination);
            ops.extend(exchange.is_durable().then_some(Op::Drop { scope: exchange.id }));
            self.orphans.extend(exchange.holding.clone());
        }
        if self.directory.ended().is_none() {
            self.journal.record(ops);
        }
        self.directory.invalidate_routes();
    }

    /// How many bindings lead from and to `exchange`.
    pub(super) fn binding_count(&self, exchange: &Exchange) -> usize {
        let destination = Destination::Exchange(Arc::clone(&exchange.name));
        exchange.binding_count() + self.indexes.bindings.count_to(&destination)
    }

    pub(super) fn has_binding(&self, destination: &Destination, inbound: &Inbound) -> bool {
        self.indexes.bindings.contains(destination, inbound)
    }

    pub(super) fn bindings_to(&self, destination: &Destination) -> Vec<Binding> {
        self.indexes.bindings.list(destination)
    }

    /// Adds a binding unless it is there, and returns whether it is one that the store keeps.
    pub(super) fn bind(
        &mut self,
        source: &Exchange,
        to: Destination,
        inbound: Inbound,
    ) -> Result<bool, Error> {
        // Clients bind again at each start, which must work at the limit too.
        let is_new = !self.has_binding(&to, &inbound);
        if is_new {
            self.directory.check_count(self.indexes.bindings.len(), MAX_BINDINGS, "bindings")?;
            DECLARATIONS.check()?;
        }
        let scope = self.scope_of(source, &to);
        let event = is_new.then(|| self.binding_event("binding.created", &to, &inbound));
        self.insert_binding(source, to, inbound, scope)?;
        self.events.extend(event);
        Ok(scope.is_some())
    }

    fn binding_event(&self, kind: &'static str, to: &Destination, inbound: &Inbound) -> Event {
        let (noun, name, is_exclusive) = match to {
            Destination::Queue(queue) => {
                ("queue", &queue.name, self.directory.with_queue(&queue.name, |it| it.spec.exclusive))
            }
            Destination::Exchange(name) => ("exchange", name, None),
        };
        Event::new(kind)
            .with("source_name", &*inbound.source)
            .with("source_kind", "exchange")
            .with("destination_name", &**name)
            .with("destination_kind", noun)
            .with("routing_key", &*inbound.key)
            .with("arguments", inbound.arguments.clone())
            .routine_if(is_exclusive == Some(true))
    }

    /// Adds a binding, and stores it in `scope` if there is one.
    pub(super) fn insert_binding(
        &mut self,
        source: &Exchange,
        to: Destination,
        inbound: Inbound,
        scope: Option<u64>,
    ) -> Result<(), Error> {
        let record = || self.journal.record(scope.map(|scope| inbound.record(scope)).into_iter().collect());
        if source.bind(&inbound.key, &inbound.arguments, &to, record)? {
            self.indexes.bindings.insert(to, inbound);
            self.directory.invalidate_routes();
        }
        Ok(())
    }

    /// Takes a binding out if it is there, and returns whether the store may have had to hear of that.
    pub(super) fn unbind(&mut self, source: &Arc<Exchange>, to: &Destination, inbound: &Inbound) -> bool {
        let (scope, mut ops) = (self.scope_of(source, to), Vec::new());
        if self.unbind_at_source(source, to, std::slice::from_ref(inbound)) {
            self.indexes.bindings.remove(to, inbound);
            self.note(self.binding_event("binding.deleted", to, inbound));
            ops.extend(scope.map(|scope| inbound.removal(scope)));
        }
        let is_durable = source.is_durable() && (scope.is_some() || !self.doomed.is_empty());
        self.remove_doomed(ops);
        is_durable
    }

    /// Takes out bindings to something that has gone. Their records go with its scope.
    fn unbind_all(&mut self, bindings: impl Iterator<Item = Inbound>, destination: &Destination) {
        let mut all = Vec::from_iter(bindings);
        all.sort_unstable_by_key(|inbound| Arc::as_ptr(&inbound.source).addr());
        for from_one in all.chunk_by(|one, other| one.source == other.source) {
            if let Ok(source) = self.directory.exchange(&from_one[0].source) {
                self.unbind_at_source(&source, destination, from_one);
            }
        }
    }

    /// Returns whether any of the bindings was there. An auto-delete exchange that loses its last is doomed.
    fn unbind_at_source(&mut self, source: &Arc<Exchange>, to: &Destination, inbound: &[Inbound]) -> bool {
        let was_there = source.unbind(inbound.iter().map(|it| (&*it.key, &it.arguments)), to);
        if was_there && source.spec.auto_delete && !source.has_bindings() {
            self.doomed.push(Arc::clone(source));
        }
        was_there
    }

    /// Where a binding is stored, if both of its ends outlive a restart.
    fn scope_of(&self, source: &Exchange, destination: &Destination) -> Option<u64> {
        match destination {
            _ if !source.is_durable() => None,
            Destination::Queue(queue) => (queue.storage == Storage::Durable).then_some(queue.id),
            Destination::Exchange(name) => {
                self.directory.exchange(name).ok().filter(|it| it.is_durable()).map(|it| it.id)
            }
        }
    }
}
