//! What one hold of the turn hands to the store: its records, in order, and the confirms that wait for them.

use super::group::Participant;
use crate::queue::{Step, is_time_note};
use crate::store::{Batch, Op, Store};
use crate::sync::Share;

/// The batch that goes to the store at the end of the hold, ahead of the records that are still in the step.
#[derive(Default)]
pub(super) struct Records(Batch);

/// Whether `op` cannot be undone, so that a group must not do it before it commits.
fn waits_for_commit(op: &Op) -> bool {
    match op {
        Op::Put { key, .. } => !is_time_note(key),
        _ => matches!(op, Op::Remove { .. } | Op::Delete { .. } | Op::DeleteRange { .. } | Op::Append { .. }),
    }
}

impl Records {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.0.ops.is_empty()
    }

    /// Ends `share` once the records of this hold are on disk. There must be some.
    pub(super) fn confirm_after_sync(&mut self, share: Share) {
        self.0.shares.push(share);
    }

    /// Makes the records that follow part of `participant`'s group.
    pub(super) fn begin_part(&mut self, participant: &Participant, step: &mut Step) {
        self.0.ops.append(&mut step.ops);
        step.group = Some(participant.id());
    }

    /// On a durable queue, after [`begin_part`](Records::begin_part): gives the group what waits for its commit.
    pub(super) fn hand_to_group(&self, participant: &Participant, step: &mut Step) {
        if step.ops.iter().any(|op| matches!(op, Op::Enqueue { group: Some(_), .. })) {
            participant.note_records();
        }
        step.ops.extract_if(.., |op| waits_for_commit(op)).for_each(|op| participant.hold_back(op));
    }

    /// After a panic, which may have come in a part whose group will never commit.
    pub(super) fn abandon_part(&self, step: &mut Step) {
        if step.group.take().is_some() {
            step.ops.retain(|op| !waits_for_commit(op));
        }
    }

    pub(super) fn submit(&mut self, step: &mut Step, store: &Store) {
        if self.is_empty() {
            std::mem::swap(&mut self.0.ops, &mut step.ops);
        } else {
            self.0.ops.append(&mut step.ops);
        }
        if !self.is_empty() {
            store.submit(&mut self.0);
        }
    }
}
