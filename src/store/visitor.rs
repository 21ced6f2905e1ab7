//! Reads all that a store holds, bodies included, for tests and fuzzing.

use std::collections::BTreeMap;

use super::interface::Stored;
use super::recovered::Recovered;
use crate::error::Error;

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
            for span in self.spans(scope) {
                span.messages(|stored| visitor.message(scope, stored))?;
            }
        }
        self.finish();
        Ok(())
    }
}
