//! Lets a replica wait a moment before it writes, since the Raft log has all that it is given. A message that is
//! removed meanwhile is then never written here, so with consumers that keep up a node writes each byte only once.
//!
//! What has waited is applied as one batch. A restart therefore finds the store at one of the positions that it was
//! given, and never between a message that was left out and its removal.

use std::collections::BTreeMap;

use super::index::IN_BAND;
use super::interface::{Batch, Op};
use crate::sync::contain;

/// The batches that wait, joined.
#[derive(Default)]
pub(super) struct Deferral {
    ops: Vec<Op>,
    /// For each message in `ops`, by scope and seq: where it is, and its part of `weight`.
    messages: BTreeMap<(u64, u64), (usize, u64)>,
    weight: u64,
}

impl Deferral {
    /// Whether `batch` is an entry of a cluster's log that nobody waits for.
    pub(super) fn may_take(batch: &Batch) -> bool {
        batch.shares.is_empty()
            && matches!(batch.ops.first(), Some(Op::Position(position)) if !position.is_empty())
    }

    /// Takes `ops`, which weigh `weight`. Returns the weight of the messages that they have cancelled.
    pub(super) fn push(&mut self, ops: Vec<Op>, weight: u64) -> u64 {
        let count = ops.iter().filter(|op| matches!(op, Op::Enqueue { .. })).count() as u64;
        let most_each = weight.saturating_sub(size_of_val(&ops[..]) as u64) / count.max(1);
        let mut freed: u64 = 0;
        for op in ops {
            match op {
                Op::Enqueue { scope, seq, ref message, .. } => {
                    self.messages
                        .insert((scope, seq), (self.ops.len(), most_each.min(message.weight() as u64)));
                }
                Op::Remove { scope, first, last } if first <= last => {
                    for (_, (at, weight)) in
                        self.messages.extract_if((scope, first)..=(scope, last), |_, _| true)
                    {
                        cancel(&mut self.ops[at]);
                        freed += weight;
                    }
                }
                _ => {}
            }
            self.ops.push(op);
        }
        self.weight = self.weight + weight - freed;
        freed
    }

    pub(super) fn weight(&self) -> u64 {
        self.weight
    }

    /// All that waits, with its weight.
    pub(super) fn take(&mut self) -> Option<(Batch, u64)> {
        let Deferral { ops, weight, .. } = std::mem::take(self);
        (!ops.is_empty()).then(|| (Batch { ops, shares: Vec::new() }, weight))
    }
}

/// Leaves of an enqueue only that its seq and its group's id have been used.
fn cancel(op: &mut Op) {
    if let Op::Enqueue { seq, group, .. } = *op {
        let next_id = group.map_or(0, |id| id.get().saturating_add(1));
        contain(|| *op = Op::Reserve { next_id, next_seq: (seq & IN_BAND) + 1 });
    }
}
