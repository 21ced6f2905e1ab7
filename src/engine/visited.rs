//! A set of ids that allocates nothing after warm-up, for the queues and exchanges that a message has reached.

use std::cell::Cell;

use ahash::AHashSet;
use smallvec::SmallVec;

/// So few ids are searched one by one.
const INLINE_IDS: usize = 8;

thread_local! {
    /// An empty set, which keeps its memory from one use to the next.
    static SPARE: Cell<Option<AHashSet<u64>>> = const { Cell::new(None) };
}

/// The ids that have been seen.
#[derive(Default)]
pub(super) struct Visited {
    first: SmallVec<[u64; INLINE_IDS]>,
    rest: Option<AHashSet<u64>>,
}

impl Visited {
    /// Adds `id`, and returns whether it is new.
    #[inline(always)]
    pub(super) fn insert(&mut self, id: u64) -> bool {
        #[expect(clippy::manual_contains, reason = "it loads several ids at once, and stalls on the newest")]
        if self.first.iter().any(|seen| *seen == id) {
            return false;
        }
        if self.first.len() < INLINE_IDS {
            self.first.push(id);
            return true;
        }
        self.insert_further(id)
    }

    #[inline(never)]
    fn insert_further(&mut self, id: u64) -> bool {
        let spare = || SPARE.try_with(Cell::take).ok().flatten().unwrap_or_default();
        self.rest.get_or_insert_with(spare).insert(id)
    }

    /// How many ids there are.
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.first.len() + self.rest.as_ref().map_or(0, |rest| rest.len())
    }
}

impl Drop for Visited {
    #[inline]
    fn drop(&mut self) {
        // Clearing takes time for all of a set's capacity, so one that is mostly unused is let go.
        if let Some(mut rest) = self.rest.take_if(|rest| rest.capacity() <= 1024.max(8 * rest.len())) {
            rest.clear();
            // This fails only while the thread ends.
            let _ = SPARE.try_with(|spare| spare.set(Some(rest)));
        }
    }
}
