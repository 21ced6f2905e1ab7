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
pub(super) enum Destinations<D> {
    /// The usual case, which saves a pointer.
    One(D),
    Any(Map<D, usize>),
}

impl<D: Clone + Eq + Hash> Destinations<D> {
    /// Only a destination that was bound may be unbound.
    pub(super) fn apply(&mut self, change: Change, destination: &D) {
        let mut all = Map::default();
        match std::mem::take(self) {
            Destinations::Any(none) if none.is_empty() => {
                return *self = Destinations::One(destination.clone());
            }
            Destinations::Any(some) => all = some,
            Destinations::One(first) => all.alter(first, |bindings| *bindings = 1),
        }
        all.alter(destination.clone(), |bindings| change.count(bindings));
        *self = Destinations::Any(all);
    }

    pub(super) fn contains(&self, destination: &D) -> bool {
        match self {
            Destinations::One(only) => only == destination,
            Destinations::Any(all) => all.get(destination).is_some(),
        }
    }
}

impl<D> Destinations<D> {
    #[inline]
    pub(super) fn report<'a>(&'a self, found: &mut impl FnMut(&'a D)) {
        match self {
            Destinations::One(only) => found(only),
            Destinations::Any(all) => all.for_each(&mut |destination, _| found(destination)),
        }
    }
}

impl<D> Default for Destinations<D> {
    fn default() -> Destinations<D> {
        Destinations::Any(Map::default())
    }
}

impl<D> Vacant for Destinations<D> {
    fn is_vacant(&self) -> bool {
        matches!(self, Destinations::Any(all) if all.is_empty())
    }
}
