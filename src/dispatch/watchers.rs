//! Those who wait for a queue to have room, to be empty or to have no consumer.
//!
//! The turn looks at them at the end of each hold. A queue that nobody watches has none of this.

use std::collections::BTreeMap;

use super::deferred::Deferred;
use super::dispatcher::Dispatcher;
use crate::queue::Tally;

/// What a watcher waits for.
#[derive(Clone, Copy)]
pub(super) enum Condition {
    /// This much room, which is reserved for it.
    Room(Tally),
    /// No message that is ready, delayed or unsettled.
    Empty,
    /// No consumer.
    Unused,
}

/// Runs after the release, with how many messages the queue was ever sent.
pub(super) type Notify = Box<dyn FnOnce(u64) + Send>;

/// Each map is by a number that grows with time, so the first has waited longest.
#[derive(Default)]
pub(super) struct Watchers {
    for_room: BTreeMap<u64, (Tally, Notify)>,
    for_empty: BTreeMap<u64, Notify>,
    for_unused: BTreeMap<u64, Notify>,
}

impl Watchers {
    pub(super) fn add(&mut self, id: u64, condition: Condition, notify: Notify) {
        match condition {
            Condition::Room(room) => drop(self.for_room.insert(id, (room, notify))),
            Condition::Empty => drop(self.for_empty.insert(id, notify)),
            Condition::Unused => drop(self.for_unused.insert(id, notify)),
        }
    }

    pub(super) fn remove(&mut self, id: u64) -> Option<Notify> {
        let of_room = self.for_room.remove(&id).map(|(_, notify)| notify);
        of_room.or_else(|| self.for_empty.remove(&id)).or_else(|| self.for_unused.remove(&id))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.for_room.is_empty() && self.for_empty.is_empty() && self.for_unused.is_empty()
    }

    /// Notifies those whose condition holds. `is_empty` says whether [`Condition::Empty`] does.
    pub(super) fn notify(&mut self, dispatcher: &mut Dispatcher, is_empty: bool, deferred: &mut Deferred) {
        if dispatcher.is_sealed() && !self.for_room.is_empty() {
            deferred.drop_later(std::mem::take(&mut self.for_room));
        }
        while let Some(first) = self.for_room.first_entry() {
            let (room, _) = *first.get();
            if dispatcher.reserve(room) {
                let (_, notify) = first.remove();
                deferred.call(|| notify(0));
            } else if dispatcher.backlog().rules().is_exceeded_by(room.count, room.body_bytes) {
                // It would keep all behind it waiting for ever.
                deferred.drop_later(first.remove());
            } else {
                break;
            }
        }
        if is_empty && !self.for_empty.is_empty() {
            let (all, published) = (std::mem::take(&mut self.for_empty), dispatcher.stats().totals.published);
            all.into_values().for_each(|notify| deferred.call(move || notify(published)));
        }
        if dispatcher.consumer_count() == 0 {
            std::mem::take(&mut self.for_unused).into_values().for_each(|notify| deferred.call(|| notify(0)));
        }
    }

    pub(super) fn awaits_room(&self) -> bool {
        !self.for_room.is_empty()
    }

    /// Whether anybody needs to know if the queue is empty.
    pub(super) fn awaits_empty(&self) -> bool {
        !self.for_empty.is_empty()
    }
}
