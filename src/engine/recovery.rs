//! Builds an engine from its store, or gives an empty one what it starts with.
//!
//! Virtual hosts come first, then exchanges and queues, then bindings, then messages. No queue runs
//! until all of that is there, so nothing expires into a queue that is not loaded yet.

use std::collections::BTreeMap;
use std::sync::Arc;

use ahash::AHashSet;

use super::record::{self, BINDING, EXCHANGE, Entries, QUEUE, SEEDED, VHOST};
use super::topology::{Destination, Vhost, VhostSpec};
use super::{Core, Settings};
use crate::dispatch::{Queue, Recovering};
use crate::error::Error;
use crate::message::Table;
use crate::store::{Op, Opened, Stored, Visitor};

type Scope = (u64, Vec<(Vec<u8>, Vec<u8>)>);

struct Recovery<'a> {
    core: &'a Core,
    settings: &'a Settings,
    was_clean: bool,
    /// The scopes, until the first message has them built.
    scopes: Option<Vec<Scope>>,
    queues: BTreeMap<u64, Recovering>,
    /// Scopes that hold nothing of use, unless a message turns up in one.
    unused: Vec<u64>,
    /// Scopes whose messages are passed over: those of a kind that a later version has added, and those of
    /// deleted queues and exchanges whose removal did not reach the disk.
    ignored: AHashSet<u64>,
    messages: u64,
    failure: Option<Error>,
}

pub(super) fn recover(core: &Core, settings: &Settings, opened: Option<Opened>) -> Result<(), Error> {
    let was_clean = opened.as_ref().is_none_or(|opened| opened.clean);
    let mut recovery: Recovery<'_> = Recovery {
        core,
        settings,
        was_clean,
        scopes: Some(Vec::new()),
        queues: BTreeMap::new(),
        unused: Vec::new(),
        ignored: AHashSet::new(),
        messages: 0,
        failure: None,
    };
    if let Some(opened) = opened {
        opened.contents.visit(&mut recovery)?;
    }
    recovery.failure.take().map_or_else(|| recovery.define(), Err)?;
    let Recovery { queues, unused, messages, .. } = recovery;
    if messages > 0 {
        tracing::info!(messages, queues = queues.len(), clean_stop = was_clean, "recovered");
    }
    core.services.record(
        unused.into_iter().filter(|id| !queues.contains_key(id)).map(|scope| Op::Drop { scope }).collect(),
    );
    queues.into_values().for_each(Recovering::start);
    Ok(())
}

impl Visitor for Recovery<'_> {
    fn scope(&mut self, scope: u64, entries: Vec<(Vec<u8>, Vec<u8>)>) -> Result<(), Error> {
        self.scopes.get_or_insert_default().push((scope, entries));
        Ok(())
    }

    fn message(&mut self, scope: u64, stored: Stored) {
        if self.failure.is_none() {
            self.failure = self.define().and_then(|()| self.restore(scope, stored)).err();
        }
    }
}

impl Recovery<'_> {
    fn define(&mut self) -> Result<(), Error> {
        let Some(scopes) = self.scopes.take() else { return Ok(()) };
        let has = |entries: &Entries, letter: u8| entries.iter().any(|(key, _)| key[..] == [letter]);
        let global: &Entries = scopes.first().filter(|(id, _)| *id == 0).map_or(&[], |(_, entries)| entries);
        if let Some(clock) = &self.core.system_clock {
            clock.resume(global, &self.core.services)?;
        }
        for (id, entries) in &scopes {
            if let Some(definition) = record::all(entries, VHOST).next() {
                self.core.vhosts.restore(*id, &definition?, entries)?;
            }
        }
        // The newest first: a crash can leave a deleted queue beside its successor of the same name.
        let mut bound: Vec<(Arc<Vhost>, Destination, &Entries)> = Vec::new();
        for (id, entries) in scopes.iter().rev().filter(|(id, entries)| *id != 0 && !has(entries, VHOST)) {
            match self.define_scope(*id, entries)? {
                Some((vhost, destination)) => bound.push((vhost, destination, entries)),
                None if record::is_of_unknown_kind(entries) => drop(self.ignored.insert(*id)),
                None => self.unused.push(*id),
            }
        }
        for (vhost, destination, entries) in bound {
            record::all(entries, BINDING)
                .try_for_each(|binding| vhost.restore_binding(&destination, &binding?))?;
        }
        self.core.vhosts.all().iter().for_each(|vhost| vhost.add_standard_exchanges());
        if !has(global, SEEDED) {
            self.core.vhosts.ensure(&self.settings.first_vhost, VhostSpec::default())?;
            self.core.services.record(vec![record::put(0, SEEDED, &[], &Table::new())]);
        }
        #[cfg(feature = "server")]
        self.core.access.restore(&scopes, &self.core.vhosts, self.settings)?;
        Ok(())
    }

    fn define_scope(
        &mut self,
        id: u64,
        entries: &Entries,
    ) -> Result<Option<(Arc<Vhost>, Destination)>, Error> {
        let (definition, is_queue) =
            match (record::all(entries, QUEUE).next(), record::all(entries, EXCHANGE).next()) {
                (Some(queue), _) => (queue?, true),
                (_, Some(exchange)) => (exchange?, false),
                _ => return Ok(None),
            };
        let vhost: Arc<Vhost> = self.core.vhosts.ensure(definition.text("vhost")?, VhostSpec::default())?;
        let (destination, queue): (Option<Destination>, Option<Arc<Queue>>) = if is_queue {
            let queue: Option<Arc<Queue>> = vhost.restore_queue(id, &definition)?;
            (queue.clone().map(Destination::Queue), queue)
        } else {
            let exchange = vhost.restore_exchange(id, &definition)?;
            (
                exchange.as_ref().map(|it| Destination::Exchange(Arc::clone(&it.name))),
                exchange.and_then(|it| it.holding.clone()),
            )
        };
        if let Some(queue) = queue {
            self.queues.insert(id, Recovering::new(&queue, entries, self.was_clean)?);
        } else if destination.is_none() {
            self.ignored.insert(id);
        }
        Ok(destination.map(|destination| (vhost, destination)))
    }

    fn restore(&mut self, scope: u64, stored: Stored) -> Result<(), Error> {
        if let Some(queue) = self.queues.get(&scope) {
            self.messages += 1;
            return queue.restore(stored);
        }
        if self.ignored.contains(&scope) {
            return Ok(());
        }
        // Only a salvaged store has messages whose queue is not defined.
        let vhost: Arc<Vhost> = self.core.vhosts.ensure(&self.settings.first_vhost, VhostSpec::default())?;
        let queue: Arc<Queue> = vhost.adopt_messages(scope)?;
        tracing::warn!(queue = ?queue.name, "messages whose queue was lost are in a new queue");
        self.queues.insert(scope, Recovering::new(&queue, &[], false)?);
        self.restore(scope, stored)
    }
}
