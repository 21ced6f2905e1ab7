//! Changes to several queues that a crash keeps or undoes together: a transaction, or dead letters.
//!
//! Each queue records its new messages under the group's id, and hands its removals to the group.
//! The last participant to finish writes those removals with the commit record, in one batch. Recovery
//! drops the messages of a group that has no commit record, and so finds the old ones still there.
//!
//! The ordering key of a delivery that a group settles is freed only after that batch. So two groups that
//! settle messages of one key reach every queue, and the disk, in the order of those messages.
//!
//! Models: `a_group_commits_once_and_after_every_part`, `a_key_is_freed_only_after_its_groups_other_parts`.

use std::num::NonZeroU64;
use std::sync::Arc;

use super::services::Services;
use crate::store::{Batch, Op};
use crate::sync::{self, Latch, Share, Stack};

/// A transaction or a batch of dead letters. It commits once it and all of its participants have been dropped.
pub struct Group(sync::Arc<Shared>);

struct Shared {
    id: NonZeroU64,
    services: Arc<Services>,
    share: Option<Share>,
    /// Records that wait for the commit.
    held_back: Stack<Op>,
    /// Set once some queue has recorded a message under the id.
    has_records: Latch<()>,
    failed: Latch<()>,
    /// Each is told whether the group has committed, once its commit record is with the store.
    watchers: Stack<Box<dyn FnOnce(bool) + Send>>,
}

/// One queue's part in a group. Dropped unfinished, it keeps the group from committing.
pub struct Participant {
    group: sync::Arc<Shared>,
    done: bool,
}

impl Group {
    /// `share` ends once the commit record is on disk.
    pub fn new(services: &Arc<Services>, share: Option<Share>) -> Group {
        Group(sync::Arc::new(Shared {
            id: NonZeroU64::new(services.ids.add(1)).expect("ids start above zero"),
            services: Arc::clone(services),
            share,
            held_back: Stack::default(),
            has_records: Latch::default(),
            failed: Latch::default(),
            watchers: Stack::default(),
        }))
    }

    /// Adds a part.
    pub fn participant(&self) -> Participant {
        Participant { group: self.0.clone(), done: false }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let is_whole = self.failed.get().is_none();
        let share = self.share.take().filter(|_| is_whole);
        let mut ops: Vec<Op> = self.held_back.take().collect();
        match &self.services.store {
            Some(store) if is_whole && (self.has_records.get().is_some() || !ops.is_empty()) => {
                ops.push(Op::Commit { group: self.id });
                store.submit(&mut Batch { ops, shares: share.into_iter().collect() });
            }
            _ => share.into_iter().for_each(Share::done),
        }
        self.watchers.take().for_each(|watcher| watcher(is_whole));
    }
}

impl Participant {
    pub(super) fn id(&self) -> NonZeroU64 {
        self.group.id
    }

    pub(super) fn share(&self) -> Option<&Share> {
        self.group.share.as_ref()
    }

    pub(super) fn another(&self) -> Participant {
        Participant { group: self.group.clone(), done: false }
    }

    /// Holds a record back until the commit.
    pub(super) fn hold_back(&self, op: Op) {
        self.group.held_back.push(op);
    }

    /// Says that a queue has recorded a message under the group's id, which so needs a commit record.
    pub(super) fn note_records(&self) {
        self.group.has_records.set(());
    }

    /// Has `watcher` told how the group ends. It is not called in a turn.
    pub(super) fn watch(&self, watcher: impl FnOnce(bool) + Send + 'static) {
        self.group.watchers.push(Box::new(watcher));
    }

    pub(super) fn done(mut self) {
        self.done = true;
    }
}

impl Drop for Participant {
    fn drop(&mut self) {
        if !self.done {
            self.group.failed.set(());
        }
    }
}
