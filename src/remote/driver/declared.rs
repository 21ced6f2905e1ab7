//! What the handles have declared, to be declared again after a reconnect.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::engine::topology::{ExchangeSpec, QueueSpec};
use crate::remote::request::{Binding, Request};
use crate::remote::target::Kind;

#[derive(Default)]
pub(super) struct Declared {
    exchanges: BTreeMap<Arc<str>, ExchangeSpec>,
    queues: BTreeMap<Arc<str>, QueueSpec>,
    /// By the name of what they lead to.
    bindings: BTreeMap<Arc<str>, Vec<Binding>>,
}

impl Declared {
    /// Takes note of a request that has succeeded.
    pub(super) fn note(&mut self, request: &Request) {
        match request {
            Request::DeclareQueue(name, spec) => drop(self.queues.insert(Arc::clone(name), spec.clone())),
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

    pub(super) fn is_auto_delete(&self, queue: &str) -> bool {
        self.queues.get(queue).is_some_and(|spec| spec.auto_delete)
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

    /// The requests that bring it all back, in an order that works.
    pub(super) fn requests(&self) -> Vec<Request> {
        let exchanges =
            self.exchanges.iter().map(|(name, spec)| Request::DeclareExchange(name.clone(), spec.clone()));
        let queues = self.queues.iter().map(|(name, spec)| Request::DeclareQueue(name.clone(), spec.clone()));
        exchanges.chain(queues).chain(self.bindings.values().flatten().cloned().map(Request::Bind)).collect()
    }
}
