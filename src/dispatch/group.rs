//! Changes to several queues that a crash keeps or undoes together: a transaction, or dead letters.
//!
//! Each queue records its new messages under the group's id, and hands its removals to the group.
//! The last member to finish writes those removals with the commit record, in one batch. Recovery
//! drops the messages of a group that has no commit record, and so finds the old ones still there.
//!
//! The ordering key of a delivery that a group settles is freed only after that batch. So two groups that
//! settle messages of one key reach every queue, and the disk, in the order of those messages.

use std::num::NonZeroU64;
use std::sync::Arc;

use super::Queue;
use super::effects::Deed;
use super::run::{Core, Run};
use super::services::Services;
use crate::queue::{HeldKey, Storage};
use crate::store::{Batch, Op};
use crate::sync::{Latch, Share, Stack};

/// A transaction or a batch of dead letters. It commits once it and all of its members have been dropped.
pub struct Group {
    id: NonZeroU64,
    services: Arc<Services>,
    share: Option<Share>,
    stash: Stack<Op>,
    /// Set once some queue has recorded a message under the id.
    has_records: Latch<()>,
    failed: Latch<()>,
    /// Queues that wait to hear of the commit record, with the ordering keys that it frees.
    watchers: Stack<(Arc<Queue>, Vec<HeldKey>)>,
}

/// One queue's part in a group. Dropped unfinished, it keeps the group from committing.
pub struct Member {
    group: Arc<Group>,
    done: bool,
}

impl Group {
    /// `share` ends once the commit record is on disk.
    pub fn new(services: &Arc<Services>, share: Option<Share>) -> Arc<Group> {
        Arc::new(Group {
            id: NonZeroU64::new(services.ids.add(1)).expect("ids start above zero"),
            services: Arc::clone(services),
            share,
            stash: Stack::default(),
            has_records: Latch::default(),
            failed: Latch::default(),
            watchers: Stack::default(),
        })
    }

    /// Adds a part.
    pub fn member(self: &Arc<Group>) -> Member {
        Member { group: Arc::clone(self), done: false }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let is_whole: bool = self.failed.get().is_none();
        let share: Option<Share> = self.share.take().filter(|_| is_whole);
        let mut ops: Vec<Op> = self.stash.take().collect();
        match &self.services.store {
            Some(store) if is_whole && (self.has_records.get().is_some() || !ops.is_empty()) => {
                ops.push(Op::Commit { group: self.id });
                store.submit(&mut Batch { ops, shares: share.into_iter().collect() });
            }
            _ => share.into_iter().for_each(Share::done),
        }
        let id = self.id;
        for (queue, held_keys) in self.watchers.take() {
            queue.tell(move |run| run.close_group(id, held_keys, is_whole));
        }
    }
}

impl Member {
    fn id(&self) -> NonZeroU64 {
        self.group.id
    }

    pub(super) fn share(&self) -> Option<&Share> {
        self.group.share.as_ref()
    }

    pub(super) fn another(&self) -> Member {
        self.group.member()
    }

    /// Holds a record back until the commit.
    pub(super) fn stash(&self, op: Op) {
        self.group.stash.push(op);
    }

    pub(super) fn done(mut self) {
        self.done = true;
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if !self.done {
            self.group.failed.set(());
        }
    }
}

fn waits_for_commit(op: &Op) -> bool {
    matches!(op, Op::Remove { .. } | Op::Put { .. } | Op::Delete { .. })
}

impl Run<'_> {
    /// Does this queue's part in a group. All that follows from it at once belongs to the group too:
    /// what it pushes out or lets in, and the messages that it forwards.
    pub(super) fn take_part(&mut self, member: Member, part: impl FnOnce(&mut Self, &Member)) {
        self.pump();
        self.forward_outbound(None);
        let Core { batch, step, .. } = &mut *self.core;
        batch.ops.append(&mut step.ops);
        step.group = Some(member.id());
        part(self, &member);
        self.pump();
        self.forward_outbound(Some(&member));
        self.core.step.group = None;
        self.watch(&member);
        let mut has_records: bool = false;
        if self.queue.storage == Storage::Durable {
            let ops: &mut Vec<Op> = &mut self.core.step.ops;
            has_records = ops.iter().any(|op| matches!(op, Op::Enqueue { group: Some(_), .. }));
            ops.extract_if(.., |op| waits_for_commit(op)).for_each(|op| member.stash(op));
            if self.is_deleted() {
                // Until the delete is on disk, a crash would bring back what the group has settled.
                member.stash(Op::Barrier);
            }
        }
        self.join(member, has_records);
    }

    /// After a panic in a part, whose group will never commit.
    pub(super) fn abandon_part(&mut self) {
        if self.core.step.group.take().is_some() {
            self.core.step.ops.retain(|op| !waits_for_commit(op));
        }
    }

    /// Ends this queue's part in a group, once the records of this hold are with the store.
    fn join(&mut self, member: Member, has_records: bool) {
        if self.queue.ended().is_some() && !self.is_deleted() {
            return self.after.push(Deed::Drop(Box::new(member)));
        }
        if has_records {
            member.group.has_records.set(());
        }
        self.after.push(Deed::Join(member));
    }

    /// Has `member`'s group tell this queue when it ends, if ordering keys or duplicates depend on that.
    pub(super) fn watch(&mut self, member: &Member) {
        let Core { backlog, step, .. } = &mut *self.core;
        if !step.held_keys.is_empty() || backlog.awaits(member.id()) {
            member.group.watchers.push((Arc::clone(self.queue), std::mem::take(&mut step.held_keys)));
        }
    }

    /// After a group has failed, a restart brings back what it settled in a durable queue. So the keys of
    /// those messages stay held until then.
    fn close_group(&mut self, id: NonZeroU64, held_keys: Vec<HeldKey>, has_committed: bool) {
        let Core { backlog, step, .. } = &mut *self.core;
        if has_committed || self.queue.storage != Storage::Durable {
            backlog.committed(id, step);
            held_keys.into_iter().for_each(|held| backlog.release(held, step));
        }
    }
}
