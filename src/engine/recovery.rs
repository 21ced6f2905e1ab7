//! Builds an engine from its store, or gives an empty one what it starts with.
//!
//! Virtual hosts come first, then exchanges and queues, then bindings, then the queues' notes, then their
//! messages, which stay on disk. No queue runs until all of that is there, so nothing expires into a queue that
//! is not loaded yet. The deduplication keys and due times of long backlogs follow on a thread of their own.

use std::collections::BTreeMap;
use std::sync::Arc;

use ahash::AHashSet;

use super::record::{self, BINDING, EXCHANGE, Entries, QUEUE, SEEDED, VHOST};
use super::topology::{Destination, Vhost, VhostSpec};
use super::{Core, Settings};
use crate::dispatch::{LateRows, Queue, Recovering};
use crate::error::{Error, ErrorKind};
use crate::message::Table;
use crate::queue::is_message_note;
use crate::store::{Op, Opened, Recovered};
use crate::stream;

/// Short queues are read into memory until they come to this much, so that a small engine has dealt with all that
/// fell due by the time that it is open.
const PRELOAD_BYTES: u64 = 1 << 20;
/// A read counts as at least this much of that.
const READ_BYTES: u64 = 16 << 10;
/// How many rows a start reads that could also be read after it.
const EARLY_ROWS: u64 = 16_384;

type OwnedEntries = Vec<(Vec<u8>, Vec<u8>)>;
type Scope = (u64, OwnedEntries);

struct Recovery<'a> {
    core: &'a Core,
    settings: &'a Settings,
    was_clean: bool,
    queues: BTreeMap<u64, Recovering>,
    /// Each with the entries of its scope.
    streams: BTreeMap<u64, (Arc<Queue>, OwnedEntries)>,
    /// Scopes that hold nothing of use, unless they have messages.
    unused: Vec<u64>,
    /// Scopes whose messages are passed over: those of a kind that a later version has added, and those of
    /// deleted queues and exchanges whose removal did not reach the disk.
    ignored: AHashSet<u64>,
}

pub(super) fn recover(core: &Core, settings: &Settings, opened: Option<Opened>) -> Result<(), Error> {
    let was_clean = opened.as_ref().is_none_or(|opened| opened.clean);
    let (queues, streams, unused, ignored) = Default::default();
    let mut recovery = Recovery { core, settings, was_clean, queues, streams, unused, ignored };
    let Some(Opened { contents, .. }) = opened else { return recovery.define(&[]) };
    let (scopes, has_notes) = definitions(&contents)?;
    recovery.define(&scopes)?;
    drop(scopes);
    if has_notes {
        contents.entries(|scope, key, value| match recovery.queues.get(&scope) {
            Some(queue) if is_message_note(key) => queue.restore_note(key, value),
            _ => Ok(()),
        })?;
    }
    let (messages, late_rows) = recovery.restore_messages(&contents)?;
    let Recovery { queues, streams, mut unused, .. } = recovery;
    unused.retain(|id| !streams.contains_key(id));
    if messages > 0 {
        tracing::info!(messages, queues = queues.len(), clean_stop = was_clean, "recovered");
    }
    core.services.record(
        unused.into_iter().filter(|id| !queues.contains_key(id)).map(|scope| Op::Drop { scope }).collect(),
    );
    for (scope, (queue, entries)) in streams {
        stream::restore(&queue, contents.bounds(scope), entries);
    }
    queues.into_values().for_each(Recovering::start);
    contents.finish();
    restore_late_rows(core, contents, late_rows)
}

/// Starts a thread that gives the queues their rows, the shortest first. It ends early if they have stopped.
fn restore_late_rows(core: &Core, contents: Recovered, mut all: Vec<LateRows>) -> Result<(), Error> {
    if all.is_empty() {
        return Ok(());
    }
    all.sort_by_key(|rows| rows.count);
    let restore = move || all.into_iter().for_each(|rows| rows.restore(&contents));
    let started = core.threads.spawn("leveret-recover", restore);
    started.map(drop).map_err(|cause| Error::new(ErrorKind::Io, format!("cannot start a thread: {cause}")))
}

/// Every scope with its entries, and whether any notes on messages were left out: those may be too many to hold.
fn definitions(contents: &Recovered) -> Result<(Vec<Scope>, bool), Error> {
    let mut scopes: BTreeMap<u64, Vec<_>> = contents.scopes().map(|id| (id, Vec::new())).collect();
    let mut has_notes = false;
    contents.entries(|scope, key, value| {
        if scope != 0 && is_message_note(key) {
            has_notes = true;
        } else {
            scopes.entry(scope).or_default().push((key.to_vec(), value.to_vec()));
        }
        Ok(())
    })?;
    Ok((scopes.into_iter().collect(), has_notes))
}

/// What is left of `budget_bytes` after reading every message of `scope`. `None` if that takes more.
fn left_after_preload(contents: &Recovered, scope: u64, mut budget_bytes: u64) -> Result<Option<u64>, Error> {
    for span in contents.spans(scope) {
        let least_bytes = span.record_bytes().max(READ_BYTES);
        let bytes =
            if least_bytes > budget_bytes { least_bytes } else { least_bytes.max(span.body_bytes()?) };
        let Some(left) = budget_bytes.checked_sub(bytes) else { return Ok(None) };
        budget_bytes = left;
    }
    Ok(Some(budget_bytes))
}

impl Recovery<'_> {
    fn define(&mut self, scopes: &[Scope]) -> Result<(), Error> {
        let has = |entries: &Entries, letter: u8| entries.iter().any(|(key, _)| key[..] == [letter]);
        let global: &Entries = scopes.first().filter(|(id, _)| *id == 0).map_or(&[], |(_, entries)| entries);
        if let Some(clock) = &self.core.system_clock {
            clock.resume(global, self.settings.resume, &self.core.services)?;
        }
        for (id, entries) in scopes {
            if let Some(definition) = record::all(entries, VHOST).next() {
                let definition = definition?;
                self.core.vhosts.restore(*id, &definition, entries)?;
                #[cfg(feature = "management")]
                self.core.parameters.restore(&self.core.vhosts.get(definition.text("name")?)?, entries)?;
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
        #[cfg(feature = "management")]
        self.core.globals.restore(global)?;
        if !has(global, SEEDED) {
            self.core.vhosts.ensure(&self.settings.first_vhost, VhostSpec::default())?;
            self.core.services.record(vec![record::put(0, SEEDED, &[], &Table::new())]);
        }
        #[cfg(feature = "server")]
        self.core.access.restore(scopes, &self.core.vhosts, self.settings)?;
        self.core.vhosts.start_events(&self.settings.first_vhost);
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
        if let Some(stream) = queue.as_ref().filter(|queue| queue.is_stream()) {
            self.streams.insert(id, (Arc::clone(stream), entries.to_vec()));
        } else if let Some(queue) = queue {
            let queue = Recovering::new(&queue, self.was_clean);
            entries.iter().try_for_each(|(key, value)| queue.restore_note(key, value))?;
            self.queues.insert(id, queue);
        } else if destination.is_none() {
            self.ignored.insert(id);
        }
        Ok(destination.map(|destination| (vhost, destination)))
    }

    /// Returns how many there are, and the rows that are left to read.
    fn restore_messages(&mut self, contents: &Recovered) -> Result<(u64, Vec<LateRows>), Error> {
        // Moving a manual clock has to end every delay that falls due.
        let mut row_budget = if self.settings.clock.is_some() { u64::MAX } else { EARLY_ROWS };
        let mut late_rows = Vec::new();
        let (mut messages, mut budget_bytes) = (0, PRELOAD_BYTES.min(self.core.services.meter.limit() / 8));
        for scope in contents.scopes().filter(|scope| !self.ignored.contains(scope)) {
            let count: u64 = contents.spans(scope).map(|span| span.count()).sum();
            // Only a salvaged store has messages whose queue is not defined.
            let is_defined = self.queues.contains_key(&scope) || self.streams.contains_key(&scope);
            if !is_defined && (count > 0 || contents.is_stream(scope)) {
                let vhost = self.core.vhosts.ensure(&self.settings.first_vhost, VhostSpec::default())?;
                let queue = vhost.adopt_messages(scope, contents.is_stream(scope))?;
                tracing::warn!(queue = ?queue.name, "messages whose queue was lost are in a new queue");
                if queue.is_stream() {
                    self.streams.insert(scope, (queue, Vec::new()));
                } else {
                    self.queues.insert(scope, Recovering::new(&queue, false));
                }
            }
            if let Some(queue) = self.queues.get(&scope) {
                let left = left_after_preload(contents, scope, budget_bytes)?;
                late_rows.extend(queue.restore(contents, left.is_some(), &mut row_budget)?);
                (messages, budget_bytes) = (messages + count, left.unwrap_or(budget_bytes));
            }
        }
        Ok((messages, late_rows))
    }
}
