//! A virtual host's exchanges and bindings.

use std::sync::Arc;

use futures_channel::oneshot;

use super::Vhost;
use crate::dispatch::Queue;
use crate::engine::closed;
use crate::engine::events::Actor;
use crate::engine::topology::arguments::Arguments;
use crate::engine::topology::bindings::{Binding, Inbound, Target};
use crate::engine::topology::editor::BINDINGS_AT_ONCE;
use crate::engine::topology::exchange::{Destination, Exchange, ExchangeSpec};
use crate::engine::topology::names::{check_name, check_not_default, check_not_reserved};
use crate::error::{Error, ErrorKind};
use crate::message::Table;
use crate::message::wire::MAX_SHORT_BYTES;
use crate::queue::Rules;

/// What every virtual host has. The one with no name sends to the queue that the routing key names.
const STANDARD_EXCHANGES: [(&str, &str); 6] = [
    ("", "direct"),
    ("amq.direct", "direct"),
    ("amq.fanout", "fanout"),
    ("amq.topic", "topic"),
    ("amq.headers", "headers"),
    ("amq.match", "headers"),
];

impl Vhost {
    /// The exchange called `name`.
    pub fn exchange(&self, name: &str) -> Result<Arc<Exchange>, Error> {
        self.directory.exchange(name)
    }

    /// The exchanges, by name.
    pub fn exchanges(&self) -> Vec<Arc<Exchange>> {
        let mut all = self.unsorted_exchanges();
        all.sort_unstable_by(|one, other| one.name.cmp(&other.name));
        all
    }

    /// Like [`exchanges`](Vhost::exchanges), for a caller that needs no order.
    pub fn unsorted_exchanges(&self) -> Vec<Arc<Exchange>> {
        self.directory.all_exchanges()
    }

    /// Fails if `exchange` was deleted, or this virtual host has ended.
    #[inline]
    pub fn check_alive(&self, exchange: &Exchange) -> Result<(), Error> {
        if exchange.is_deleted() {
            let text = format!("{} was deleted", self.title("exchange", &exchange.name));
            return Err(Error::new(ErrorKind::Deleted, text));
        }
        self.ended().cloned().map_or(Ok(()), Err)
    }

    /// Makes an exchange, or checks that the one of that name is the same. Returns it, and whether it is new.
    pub async fn declare_exchange(
        &self,
        name: &str,
        spec: ExchangeSpec,
    ) -> Result<(Arc<Exchange>, bool), Error> {
        check_not_default(name)?;
        check_name("exchange", name)?;
        let title = self.title("exchange", name);
        Arguments { table: &spec.arguments, owner: &title }.check()?;
        spec.routing(&title)?;
        let (exchange, is_new) = self.try_edit(|editor| {
            if let Ok(existing) = self.exchange(name) {
                return existing.check_same(&spec, &title).map(|()| (existing, false));
            }
            check_not_reserved("exchange", name)?;
            editor.check_room_for_exchange()?;
            self.policies.check_name(name)?;
            spec.log_ineffective(&title);
            let spec = ExchangeSpec { durable: spec.durable.or(self.durable_by_default()), ..spec };
            let exchange = self.new_exchange(self.services.ids.add(1), name, spec)?;
            editor.create_exchange(&exchange);
            editor.note(exchange.event("exchange.created"));
            Ok((exchange, true))
        })?;
        self.journal.sync_if(exchange.is_durable()).await.map(|()| (exchange, is_new))
    }

    pub(super) fn new_exchange(
        &self,
        id: u64,
        name: &str,
        spec: ExchangeSpec,
    ) -> Result<Arc<Exchange>, Error> {
        let (durable, rules) = (spec.durable == Some(true), Rules { forwards: true, ..Rules::default() });
        let new_holding = || Queue::new(id, name.into(), durable, rules, &self.services, self.me.clone());
        let exchange = Exchange::new(id, name, spec, &self.title("exchange", name), new_holding)?;
        exchange.set_alternate(self.policies.alternate_of(&exchange));
        Ok(Arc::new(exchange))
    }

    /// Adds those of the [`STANDARD_EXCHANGES`] that are missing.
    pub(in crate::engine) fn add_standard_exchanges(&self) {
        for (name, kind) in STANDARD_EXCHANGES {
            self.add_own_exchange(name, ExchangeSpec { kind: kind.into(), ..ExchangeSpec::default() });
        }
    }

    /// Adds a durable exchange of the broker's own, unless it is there.
    pub(super) fn add_own_exchange(&self, name: &str, spec: ExchangeSpec) {
        self.edit(|editor| {
            if self.exchange(name).is_err() {
                let spec = ExchangeSpec { durable: Some(true), ..spec };
                let exchange = self.new_exchange(self.services.ids.add(1), name, spec);
                editor.create_exchange(&exchange.expect("the broker's own exchanges are valid"));
            }
        });
    }

    /// Deletes an exchange with its bindings. One that is not there is no error. With `only`, no other
    /// incarnation is deleted.
    pub async fn delete_exchange(
        &self,
        name: &str,
        only: Option<&Exchange>,
        if_unused: bool,
    ) -> Result<(), Error> {
        check_not_default(name)?;
        let title = self.title("exchange", name);
        if name.starts_with("amq.") {
            return Err(Error::new(
                ErrorKind::AccessRefused,
                format!("deletion of system {title} not allowed"),
            ));
        }
        let (name, only_id) = (name.to_owned(), only.map(|only| only.id));
        // Returns false, and does nothing, if that would take more than `most_bindings` along.
        let delete = move |vhost: &Vhost, most_bindings: usize| {
            vhost.try_edit(|editor| {
                let found =
                    vhost.exchange(&name).ok().filter(|found| only_id.is_none_or(|id| id == found.id));
                let Some(exchange) = found else { return Ok(true) };
                if if_unused && exchange.has_bindings() {
                    return Err(Error::new(ErrorKind::Conflict, format!("{title} in use")));
                }
                let is_small = editor.binding_count(&exchange) <= most_bindings;
                if is_small {
                    editor.remove_exchange(exchange);
                }
                Ok(is_small)
            })
        };
        if !delete(self, BINDINGS_AT_ONCE)? {
            let (actor, (sender, deleted)) = (Actor::current(), oneshot::channel());
            self.on_own_thread(Box::new(move |vhost| {
                drop(sender.send(Actor::during(actor, || delete(vhost, usize::MAX))));
            }));
            deleted.await.unwrap_or_else(|_| Err(closed()))?;
        }
        self.journal.sync_if(true).await
    }

    /// Adds a binding, unless it is there.
    pub async fn bind(
        &self,
        source: &str,
        target: Target<'_>,
        key: &str,
        arguments: &Table,
    ) -> Result<(), Error> {
        let is_durable = self.try_edit(|editor| {
            let (source, destination, inbound) = self.resolve(source, target, key, arguments)?;
            editor.bind(&source, destination, inbound)
        })?;
        self.journal.sync_if(is_durable).await
    }

    /// Whether [`bind`](Vhost::bind) would find the binding there already.
    pub fn has_binding(&self, source: &str, target: Target<'_>, key: &str, arguments: &Table) -> bool {
        let resolved = self.resolve(source, target, key, arguments);
        resolved.is_ok_and(|(_, destination, inbound)| self.edit(|it| it.has_binding(&destination, &inbound)))
    }

    /// Takes a binding out. One that is not there is no error.
    pub async fn unbind(
        &self,
        source: &str,
        target: Target<'_>,
        key: &str,
        arguments: &Table,
    ) -> Result<(), Error> {
        let is_durable = self.try_edit(|editor| match self.resolve(source, target, key, arguments) {
            Ok((source, destination, inbound)) => Ok(editor.unbind(&source, &destination, &inbound)),
            // The end that is missing may have been durable, and its deletion may not be on disk yet.
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(true),
            Err(error) => Err(error),
        })?;
        self.journal.sync_if(is_durable).await
    }

    /// Checks a binding as a caller names it, and finds its two ends.
    fn resolve(
        &self,
        source: &str,
        target: Target<'_>,
        key: &str,
        arguments: &Table,
    ) -> Result<(Arc<Exchange>, Destination, Inbound), Error> {
        check_not_default(source)?;
        if key.len() > MAX_SHORT_BYTES {
            return Err(Error::invalid("a binding key is longer than 255 bytes"));
        }
        Arguments { table: arguments, owner: "a binding" }.check()?;
        if let Target::Exchange(name) = target {
            check_not_default(name)?;
        }
        let source = self.exchange(source)?;
        let destination = match target {
            Target::Queue(name, caller) => Destination::Queue(Arc::clone(&self.queue(name, caller)?.queue)),
            Target::Exchange(name) => Destination::Exchange(Arc::clone(&self.exchange(name)?.name)),
        };
        let inbound = Inbound::new(&source.name, key, arguments);
        Ok((source, destination, inbound))
    }

    /// The bindings that lead from `source`, in no particular order.
    pub fn bindings_from(&self, source: &Exchange) -> Vec<Binding> {
        let mut all = Vec::new();
        source.for_each_binding(|key, arguments, destination| {
            if matches!(destination, Destination::Queue(queue) if queue.is_deleted()) {
                return;
            }
            let (source, destination) = (Arc::clone(&source.name), destination.clone());
            all.push(Binding { source, destination, key: key.into(), arguments: arguments.clone() });
        });
        all
    }

    /// The bindings that lead to `destination`, in no particular order.
    pub fn bindings_to(&self, destination: &Destination) -> Vec<Binding> {
        self.edit(|editor| editor.bindings_to(destination))
    }
}
