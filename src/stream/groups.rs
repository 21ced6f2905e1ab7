//! A stream's groups. Each has a *place*, the offset before which all is acked, and one active reader.
//!
//! A place is saved soon after it moves. If a transaction moves it, it is saved with that transaction's commit, and
//! by nothing else until then. So a crash may repeat messages, but never keeps an ack of a transaction that it undoes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::num::NonZeroU64;
use std::sync::Arc;

use crate::dispatch::{GroupStats, SubscriberId};
use crate::queue::{Outcome, Step};
use crate::store::{Bounds, Op};
use crate::sync::{Gauge, Meter};

/// In a stream's scope, followed by a group's name. The value is its place.
const PLACE: u8 = b'o';
/// The least time between two saves that acks cause, each of which takes a sync.
const SAVE_INTERVAL_MS: u64 = 50;
/// About the memory of one group, with its name.
const GROUP_BYTES: u64 = 512;
pub(super) const MAX_GROUPS: usize = 10_000;

#[derive(Default)]
pub(super) struct Group {
    /// In the order of their joining. The first is active.
    members: VecDeque<SubscriberId>,
    /// The reader that was active last. Its acks count until another takes over, also after it has left.
    holder: Option<SubscriberId>,
    /// The offset that the holder will look at next. `None` until the first reader has found its start.
    next: Option<u64>,
    /// What the holder was sent and has not settled, and the first offset that it has handed back.
    unsettled: BTreeSet<u64>,
    first_returned: Option<u64>,
    saved: Option<u64>,
    /// The transactions that have moved the place, and have not committed.
    transactions: Vec<NonZeroU64>,
}

pub(super) struct Groups {
    /// The stream's scope, unless it has none to save places in.
    scope: Option<u64>,
    by_name: BTreeMap<Arc<str>, Group>,
    /// The name of each group by its holder.
    by_holder: BTreeMap<u64, Arc<str>>,
    /// The groups whose places may have moved since they were saved.
    moved: BTreeSet<Arc<str>>,
    next_save_us: u64,
    gauge: Gauge,
}

impl Group {
    fn place(&self) -> Option<u64> {
        [self.unsettled.first().copied(), self.first_returned, self.next].into_iter().flatten().min()
    }

    /// Notes that the holder was sent the message at `offset`.
    pub(super) fn note_sent(&mut self, offset: u64) {
        self.unsettled.insert(offset);
    }
}

impl Groups {
    pub(super) fn new(scope: Option<u64>, meter: &Arc<Meter>) -> Groups {
        let (by_name, by_holder, moved) = Default::default();
        Groups { scope, by_name, by_holder, moved, next_save_us: 0, gauge: Gauge::new(meter) }
    }

    fn count_memory(&mut self) {
        self.gauge.set(self.by_name.len() as u64 * GROUP_BYTES);
    }

    /// Takes an entry of the stream's scope, if it is a place. The stream ends at the offset `end`.
    pub(super) fn restore(&mut self, key: &[u8], value: &[u8], end: u64) {
        if let (Some((&PLACE, name)), Some(place)) = (key.split_first(), value.first_chunk()) {
            let (name, saved) = (Arc::<str>::from(String::from_utf8_lossy(name)), u64::from_be_bytes(*place));
            // A salvage may have lost the last messages, whose offsets are then given out again.
            if saved > end {
                self.moved.insert(Arc::clone(&name));
            }
            self.by_name
                .insert(name, Group { next: Some(saved.min(end)), saved: Some(saved), ..Group::default() });
            self.count_memory();
        }
    }

    pub(super) fn has_room_for(&self, name: &str) -> bool {
        self.by_name.len() < MAX_GROUPS || self.by_name.contains_key(name)
    }

    pub(super) fn get_mut(&mut self, name: &str) -> Option<&mut Group> {
        self.by_name.get_mut(name)
    }

    /// Adds a reader, and returns whether it is the active one.
    pub(super) fn join(&mut self, name: &Arc<str>, reader: SubscriberId) -> bool {
        let members = &mut self.by_name.entry(Arc::clone(name)).or_default().members;
        members.push_back(reader);
        let is_active = members.len() == 1;
        self.count_memory();
        is_active
    }

    /// Takes a reader out, and returns the one that is active in its place.
    pub(super) fn leave(&mut self, name: &str, reader: SubscriberId) -> Option<SubscriberId> {
        let group = self.by_name.get_mut(name)?;
        let position = group.members.iter().position(|member| *member == reader)?;
        group.members.remove(position);
        self.next_save_us = 0;
        if group.members.is_empty() && group.next.is_none() {
            self.forget(name);
            return None;
        }
        group.members.front().copied().filter(|_| position == 0)
    }

    /// Makes `reader` the holder, and returns the place from which it is to read, unless the group is new.
    pub(super) fn take_over(&mut self, name: &Arc<str>, reader: SubscriberId) -> Option<u64> {
        let group = self.by_name.get_mut(name)?;
        group.holder.replace(reader).map(|last| self.by_holder.remove(&last.order));
        self.by_holder.insert(reader.order, Arc::clone(name));
        (group.next, group.first_returned) = (group.place(), None);
        group.unsettled.clear();
        group.next
    }

    /// Notes that the holder has come to `offset`.
    pub(super) fn note_offset(&mut self, name: &Arc<str>, offset: u64) {
        let Some(group) = self.by_name.get_mut(name) else { return };
        // A new group's place must be on disk before any message that is published after its start.
        if group.next.replace(offset).is_none() {
            self.next_save_us = 0;
        }
        if group.place() != group.saved {
            self.moved.insert(Arc::clone(name));
        }
    }

    /// A message that is handed back holds the place, so that the group's next reader gets it.
    pub(super) fn settle(&mut self, reader: SubscriberId, offset: u64, outcome: Outcome, step: &Step) {
        let Some(name) = self.by_holder.get(&reader.order) else { return };
        let Some(group) = self.by_name.get_mut(name) else { return };
        if group.unsettled.remove(&offset) && matches!(outcome, Outcome::Requeue(_)) {
            group.first_returned = Some(group.first_returned.map_or(offset, |first| first.min(offset)));
        }
        if let Some(id) = step.group.filter(|id| self.scope.is_some() && !group.transactions.contains(id)) {
            group.transactions.push(id);
        }
        if !self.moved.contains(name) {
            self.moved.insert(Arc::clone(name));
        }
        if group.members.is_empty() {
            self.next_save_us = 0;
        }
    }

    /// Whether the transaction `id` has moved some place. Such a group stays among `moved` until that commits.
    pub(super) fn awaits(&self, id: NonZeroU64) -> bool {
        self.moved.iter().any(|name| self.by_name[name].transactions.contains(&id))
    }

    /// The places that a failed transaction has moved are never saved again, until a restart has undone it.
    pub(super) fn note_committed(&mut self, id: NonZeroU64) {
        for name in &self.moved {
            if let Some(group) = self.by_name.get_mut(name) {
                group.transactions.retain(|other| *other != id);
            }
        }
    }

    /// Saves the places that have moved, if that is due.
    #[inline]
    pub(super) fn save(&mut self, step: &mut Step) {
        if self.moved.is_empty() {
            return;
        }
        let Some(scope) = self.scope else { return self.moved.clear() };
        let can_save = |name: &Arc<str>| self.by_name[name].transactions == step.group.as_slice();
        if !self.moved.iter().any(can_save) || step.group.is_none() && !step.has_come(self.next_save_us) {
            return;
        }
        self.next_save_us = step.after_ms(SAVE_INTERVAL_MS);
        self.moved.retain(|name| {
            let Some(group) = self.by_name.get_mut(name) else { return false };
            let is_free = group.transactions == step.group.as_slice();
            if let Some(place) = group.place().filter(|place| is_free && group.saved != Some(*place)) {
                step.ops.push(Op::Put { scope, key: key_of(name), value: place.to_be_bytes().into() });
                group.saved = Some(place);
            }
            !(is_free && group.transactions.is_empty())
        });
    }

    pub(super) fn save_now(&mut self, step: &mut Step) {
        self.next_save_us = 0;
        self.save(step);
    }

    /// `None` if there is no such group, and false if it is in use.
    pub(super) fn delete(&mut self, name: &str, step: &mut Step) -> Option<bool> {
        let group = self.by_name.get(name)?;
        let is_unused = group.members.is_empty() && group.transactions.is_empty();
        if is_unused {
            self.forget(name);
            step.ops.extend(self.scope.map(|scope| Op::Delete { scope, key: key_of(name) }));
        }
        Some(is_unused)
    }

    fn forget(&mut self, name: &str) {
        self.moved.remove(name);
        self.by_name.remove(name).and_then(|group| self.by_holder.remove(&group.holder?.order));
        self.count_memory();
    }

    /// By name.
    pub(super) fn stats(&self, Bounds { start, end }: Bounds) -> Vec<GroupStats> {
        let stats = |(name, group): (&Arc<str>, &Group)| {
            let offset = group.place()?;
            let lag = end.offset.saturating_sub(offset.max(start.offset));
            Some(GroupStats { name: Arc::clone(name), offset, lag, consumers: group.members.len() as u32 })
        };
        self.by_name.iter().filter_map(stats).collect()
    }
}

fn key_of(name: &str) -> Vec<u8> {
    [&[PLACE], name.as_bytes()].concat()
}
