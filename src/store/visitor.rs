//! Reads all that a store holds, bodies included, for tests and fuzzing.

use std::collections::BTreeMap;

use super::interface::Stored;
use super::recovered::Recovered;
use super::replay::{Plan, StreamPage, StreamQuery, Tools};
use crate::error::Error;
use crate::message::{Head, Message};

/// Receives what a store holds.
pub trait Visitor {
    /// Every durable scope with its entries, ascending and before any message. After a salvage a
    /// scope may lack any or all of its entries.
    fn scope(&mut self, scope: u64, entries: Vec<(Vec<u8>, Vec<u8>)>) -> Result<(), Error>;

    /// Every live message, ascending by scope and then by seq.
    fn message(&mut self, scope: u64, stored: Stored);
}

impl Recovered {
    /// Shows `visitor` everything, bodies included, and finishes.
    pub fn visit(self, visitor: &mut dyn Visitor) -> Result<(), Error> {
        let mut scopes: BTreeMap<u64, Vec<_>> = self.scopes().map(|id| (id, Vec::new())).collect();
        self.entries(|scope, key, value| {
            scopes.entry(scope).or_default().push((key.to_vec(), value.to_vec()));
            Ok(())
        })?;
        scopes.into_iter().try_for_each(|(scope, entries)| visitor.scope(scope, entries))?;
        for scope in self.scopes() {
            if self.is_stream(scope) {
                self.stream_messages(scope)?.into_iter().for_each(|stored| visitor.message(scope, stored));
                continue;
            }
            for span in self.spans(scope) {
                span.messages(|stored| visitor.message(scope, stored))?;
            }
        }
        self.finish();
        Ok(())
    }

    /// Every message of a stream, also those in its own files.
    pub fn stream_messages(&self, scope: u64) -> Result<Vec<Stored>, Error> {
        let (snapshot, mut all, mut first) = (self.snapshot(), Vec::new(), 0);
        let (fetcher, files) = &mut Default::default();
        loop {
            let (sender, answer) = std::sync::mpsc::channel();
            let reply = Box::new(move |page| drop(sender.send(page)));
            let make = |_, head: Head<'_>, body: &[u8], _: &mut _| Message::copied(head, body);
            let query = StreamQuery::Read { first, max_bytes: 1 << 20, make, reply };
            let plan = Plan::on((snapshot.files.clone(), snapshot.active), &snapshot.state, scope, &query);
            plan.answer(query, Tools { fetcher, files, buffer: &[] });
            let page: StreamPage = answer.recv().expect("a plan answers its query")?;
            if page.entries.is_empty() {
                return Ok(all);
            }
            first = page.next;
            all.extend(page.entries);
        }
    }
}
