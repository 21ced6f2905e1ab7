//! What each op means: how it changes the [`State`], and which record it leaves in the log.
//!
//! The state after a batch depends only on the state before it and on its ops, so two stores that are
//! given the same batches hold the same.

use super::index::{IN_LANE, Location};
use super::interface::{Batch, Op};
use super::record::{Content, Enqueue, Link, MAX_OP_BYTES, Record};
use super::state::State;
use super::writer::Writer;
use crate::message::Message;
use crate::sync::contain;

/// Empties `batch` into `state` and the buffer of `writer`. If an op is refused, the batch's shares fail.
pub(super) fn apply(batch: &mut Batch, state: &mut State, writer: &mut Writer) {
    if batch.ops.iter().any(|op| op.weight() > MAX_OP_BYTES) {
        tracing::error!("the store refused a batch: a message or entry is over {MAX_OP_BYTES} bytes");
        batch.ops.clear();
        batch.shares.clear();
    }
    for op in batch.ops.drain(..) {
        if !apply_op(op, state, writer) {
            batch.shares.clear();
        }
    }
    writer.confirm_later(&mut batch.shares);
}

/// Returns false if `op` is refused.
fn apply_op(op: Op, state: &mut State, writer: &mut Writer) -> bool {
    match op {
        Op::Create { scope, durable } => {
            if state.create(scope, durable) && durable {
                writer.push_urgent(&Record::Create { scope });
            }
        }
        Op::Drop { scope } => {
            if state.drop_scope(scope) {
                writer.push_urgent(&Record::Drop { scope });
            }
        }
        Op::Put { scope, key, value } => {
            if state.is_durable(scope) {
                writer.push_urgent(&Record::Put { scope, key: &key, value: &value });
                state.put(scope, key, value);
            }
        }
        Op::Delete { scope, key } => {
            if let Some(key) = state.delete(scope, key) {
                writer.push_urgent(&Record::Delete { scope, key: &key });
            }
        }
        Op::Enqueue { scope, seq, meta, message, durable, group } => {
            let (link, content) = (Link { seq, back: 0 }, Content::of(&message));
            let record = Enqueue { scope, link, meta, durable, group: group.map(u64::from), content };
            let is_taken = enqueue(record, &message, state, writer);
            contain(|| drop(message));
            return is_taken;
        }
        Op::Remove { scope, first, last } => {
            // An end in the upper half of a lane means "all the rest", and names no message.
            if last & IN_LANE <= IN_LANE / 2 {
                state.note_seq(last);
            }
            if state.index.remove(scope, first, last) && state.is_durable(scope) {
                writer.push(&Record::Remove { scope, first, last });
            }
        }
        Op::Commit { group } => {
            state.note_id(group.get());
            if state.commit(group.get()) {
                writer.push_urgent(&Record::Commit { group: group.get() });
            }
        }
        Op::Barrier => writer.request_sync(),
    }
    true
}

fn enqueue(mut record: Enqueue<'_>, message: &Message, state: &mut State, writer: &mut Writer) -> bool {
    let (scope, seq) = (record.scope, record.link.seq);
    let Some(found) = state.scopes.get_mut(&scope) else { return true };
    record.durable &= found.durable;
    let (segment, offset) = writer.next_position();
    let location = Location { segment, offset, bytes: record.content.bytes() };
    let Some(back) = found.advance(seq).then(|| state.index.add(scope, seq, location)).flatten() else {
        tracing::error!("the store refused message {seq} of scope {scope}: it is out of order");
        return false;
    };
    state.note_seq(seq);
    if let Some(group) = record.group {
        state.note_id(group);
        if record.durable {
            state.join(group, scope, seq);
        }
    }
    record.link.back = back;
    writer.push_message(record, message);
    true
}
