//! What the handles have declared, to be declared again after a reconnect.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use crate::engine::topology::{ExchangeSpec, QueueSpec};
use crate::remote::request::{Binding, Request};
use crate::remote::target::{Kind, Target};

#[derive(Default)]
pub(super) struct Declared {
    exchanges: BTreeMap<Arc<str>, ExchangeSpec>,
    /// Each with what its handles share, once it has any.
    queues: BTreeMap<Arc<str>, (QueueSpec, Option<Weak<Target>>)>,
    /// At this many queues, those that are no longer wanted are forgotten.
    next_sweep: usize,
    /// By the name of what they lead to.
    bindings: BTreeMap<Arc<str>, Vec<Binding>>,
}

impl Declared {
    /// Takes note of a request that has succeeded.
    pub(super) fn note(&mut self, request: &Request) {
        match request {
            Request::DeclareQueue(name, spec) => {
                drop(self.queues.insert(Arc::clone(name), (spec.clone(), None)))
            }
            Request::DeclareExchange(name, spec) => {
                drop(self.exchanges.insert(Arc::clone(name), spec.clone()))
            }
            Request::Bind(binding) => {
                let bindings = self.bindings.entry(Arc::clone(&binding.destination.1)).or_default();
                if !bindings.contains(binding) {
                    bindings.push(binding.clone());
                }
            }
            Request::Unbind(binding) => self.unbind(&binding.destination.1, |other| other == binding),
            Request::DeleteQueue { name, .. } => self.forget_queue(name),
            Request::DeleteExchange { name, .. } => {
                self.exchanges.remove(name);
                self.unbind(name, |binding| binding.destination.0 == Kind::Exchange);
                self.bindings.values_mut().for_each(|all| all.retain(|binding| binding.source != *name));
            }
            _ => {}
        }
    }

    pub(super) fn adopt(&mut self, queue: &str, handles: Weak<Target>) {
        if let Some((_, known)) = self.queues.get_mut(queue) {
            *known = Some(handles);
        }
        if self.queues.len() >= self.next_sweep {
            self.sweep();
        }
    }

    /// Forgets the queues whose handles have seen them deleted, and those that go by themselves and have no handle.
    fn sweep(&mut self) {
        let is_over =
            |(spec, handles): &(QueueSpec, Option<Weak<Target>>)| match handles.as_ref().map(Weak::upgrade) {
                None => false,
                Some(Some(queue)) => queue.check_alive().is_err(),
                Some(None) => spec.auto_delete || spec.arguments.get("x-expires").is_some(),
            };
        for (name, _) in Vec::from_iter(self.queues.extract_if(.., |_, queue| is_over(queue))) {
            self.forget_queue(&name);
        }
        self.next_sweep = 2 * self.queues.len();
    }

    pub(super) fn is_auto_delete(&self, queue: &str) -> bool {
        self.queues.get(queue).is_some_and(|(spec, _)| spec.auto_delete)
    }

    pub(super) fn forget_queue(&mut self, name: &str) {
        self.queues.remove(name);
        self.unbind(name, |binding| binding.destination.0 == Kind::Queue);
    }

    fn unbind(&mut self, destination: &str, is_gone: impl Fn(&Binding) -> bool) {
        let Some(bindings) = self.bindings.get_mut(destination) else { return };
        bindings.retain(|binding| !is_gone(binding));
        if bindings.is_empty() {
            self.bindings.remove(destination);
        }
    }

    /// The requests that bring back what goes with an auto-delete queue: the queue, its bindings, and the auto-delete
    /// exchanges that lead to it, with theirs.
    pub(super) fn requests_for(&self, queue: &Arc<str>) -> Vec<Request> {
        let Some((spec, _)) = self.queues.get(queue) else { return Vec::new() };
        let mut declarations = vec![Request::DeclareQueue(Arc::clone(queue), spec.clone())];
        let (mut binds, mut seen) = (Vec::new(), BTreeSet::new());
        let mut destinations = vec![(Kind::Queue, queue)];
        while let Some((kind, name)) = destinations.pop() {
            for binding in self.bindings.get(name).into_iter().flatten().filter(|it| it.destination.0 == kind)
            {
                binds.push(Request::Bind(binding.clone()));
                if let Some(spec) = self.exchanges.get(&binding.source).filter(|spec| spec.auto_delete)
                    && seen.insert(&binding.source)
                {
                    declarations.push(Request::DeclareExchange(Arc::clone(&binding.source), spec.clone()));
                    destinations.push((Kind::Exchange, &binding.source));
                }
            }
        }
        declarations.extend(binds);
        declarations
    }

    /// The requests that bring it all back, in an order that works.
    pub(super) fn requests(&mut self) -> Vec<Request> {
        self.sweep();
        let exchanges =
            self.exchanges.iter().map(|(name, spec)| Request::DeclareExchange(name.clone(), spec.clone()));
        let queues =
            self.queues.iter().map(|(name, (spec, _))| Request::DeclareQueue(name.clone(), spec.clone()));
        exchanges.chain(queues).chain(self.bindings.values().flatten().cloned().map(Request::Bind)).collect()
    }
}
