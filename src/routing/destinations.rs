//! The destinations that one key, pattern or rule leads to.

use std::hash::Hash;

use super::map::{Map, Vacant};

/// What is being done with a binding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Change {
    Bind,
    Unbind,
}

impl Change {
    /// Keeps a count of bindings in step.
    pub(super) fn count(self, bindings: &mut usize) {
        match self {
            Change::Bind => *bindings += 1,
            Change::Unbind => *bindings -= 1,
        }
    }
}

/// Each destination with the number of bindings that put it here. A queue that is bound to a fanout
/// exchange under many keys is visited once.
#[derive(Clone)]
pub(super) struct Destinations<D>(Map<D, usize>);

impl<D: Clone + Eq + Hash> Destinations<D> {
    /// Only a destination that was bound may be unbound.
    pub(super) fn apply(&mut self, change: Change, destination: &D) {
        self.0.alter(destination.clone(), |bindings| change.count(bindings));
    }
}

impl<D> Destinations<D> {
    #[inline]
    pub(super) fn report<'a>(&'a self, found: &mut impl FnMut(&'a D)) {
        self.0.for_each(&mut |destination, _| found(destination));
    }
}

impl<D> Default for Destinations<D> {
    fn default() -> Destinations<D> {
        Destinations(Map::default())
    }
}

impl<D> Vacant for Destinations<D> {
    fn is_vacant(&self) -> bool {
        self.0.is_empty()
    }
}
