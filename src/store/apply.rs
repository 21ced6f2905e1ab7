//! What each op means: how it changes the [`State`], and which record it leaves in the log.
//!
//! The state after a batch depends only on the state before it and on its ops, so two stores that are
//! given the same batches hold the same.

use std::vec;

use super::entries::RECORD_BYTES;
use super::index::IN_BAND;
use super::interface::{Batch, Op, ROW_FLAG};
use super::record::{self, Content, Enqueue, Link, MAX_OP_BYTES, NextIds, Record};
use super::state::State;
use super::writer::Writer;
use crate::message::Message;
use crate::sync::{Share, contain};

/// A batch on its way into the log.
///
/// A batch lies in one frame, since a restart must keep all of it or none. But it may open with any number of
/// messages that a restart would not keep by themselves, as a transaction's or a paged backlog's do. Those are
/// spread over several frames, so that no frame is as large as the transaction.
pub(super) struct Application {
    ops: vec::IntoIter<Op>,
    shares: Vec<Share>,
    /// About what its puts take in the log, until the buffer has made room for them.
    put_bytes: usize,
    /// No op so far has changed what a restart would find.
    may_pause: bool,
    is_refused: bool,
}

impl Application {
    pub(super) fn new(mut batch: Batch) -> Application {
        let (mut is_refused, mut put_bytes) = (false, 0);
        for op in &batch.ops {
            is_refused |= op.payload_bytes() > MAX_OP_BYTES;
            if matches!(op, Op::Put { .. }) {
                put_bytes += RECORD_BYTES as usize + op.payload_bytes();
            }
        }
        if is_refused {
            tracing::error!("the store refused a batch: a message or entry is over {MAX_OP_BYTES} bytes");
            contain(|| batch = Batch::default());
            put_bytes = 0;
        }
        Application {
            ops: batch.ops.into_iter(),
            shares: batch.shares,
            put_bytes,
            may_pause: true,
            is_refused,
        }
    }

    /// Whether some op so far was refused.
    pub(super) fn is_refused(&self) -> bool {
        self.is_refused
    }

    /// Applies ops, and returns whether that was all. It pauses, where it may, once the buffer has
    /// `frame_bytes`. If an op is refused, the batch's shares fail.
    pub(super) fn advance(&mut self, state: &mut State, writer: &mut Writer, frame_bytes: usize) -> bool {
        while let Some(op) = self.ops.next() {
            self.may_pause &= op.is_provisional();
            if !self.may_pause && self.put_bytes > frame_bytes {
                // A buffer that doubles its way there would touch twice the pages, while confirms wait.
                writer.reserve(std::mem::take(&mut self.put_bytes) + frame_bytes);
            }
            if !apply(op, state, writer) {
                self.is_refused = true;
                self.shares.clear();
            }
            if self.may_pause
                && writer.buffer().len() >= frame_bytes
                && self.ops.len() > 0
                && writer.fault().is_none()
            {
                return false;
            }
        }
        writer.confirm_later(&mut self.shares);
        true
    }
}

/// Returns false if `op` is refused.
fn apply(op: Op, state: &mut State, writer: &mut Writer) -> bool {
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
        Op::IndexHeaders { scope, headers } => {
            let names = headers.as_deref().map(record::encode_names);
            if state.set_headers(scope, headers.map(Into::into)) {
                writer.push(&Record::Headers { scope, names: names.as_deref() });
            }
        }
        Op::Put { scope, .. } | Op::Delete { scope, .. } | Op::DeleteRange { scope, .. }
            if !state.is_durable(scope) => {}
        Op::Put { scope, key, value } => {
            writer.push_urgent(&Record::Put { scope, key: &key, value: &value });
            state.entries_mut().put(scope, &key, value.into());
        }
        Op::Delete { scope, key } => {
            writer.push_urgent(&Record::Delete { scope, key: &key });
            state.entries_mut().delete(scope, &key);
        }
        Op::DeleteRange { scope, first, last } => {
            if first <= last {
                writer.push_urgent(&Record::DeleteRange { scope, first: &first, last: &last });
                state.entries_mut().delete_range(scope, &first, &last);
            }
        }
        Op::Enqueue { scope, seq, meta, message, durable, group } => {
            let (link, content) = (Link { seq, back: 0 }, Content::of(&message));
            let record = Enqueue { scope, link, meta, durable, group: group.map(u64::from), content };
            let is_taken = enqueue(record, &message, state, writer);
            contain(|| drop(message));
            return is_taken;
        }
        Op::Append { scope, time_us, message } => {
            let is_taken = append(scope, time_us, &message, state, writer);
            contain(|| drop(message));
            return is_taken;
        }
        Op::Trim { scope, start } => {
            let mut marks = Vec::new();
            start.encode(&mut marks);
            if state.is_durable(scope) && state.apply_stream(scope, &marks).is_ok() {
                writer.push(&Record::Stream { scope, marks: &marks });
            }
        }
        Op::Remove { scope, first, last } => {
            // An end in the upper half of a band means "all the rest", and names no message.
            if last & IN_BAND <= IN_BAND / 2 {
                state.note_seq(last);
            }
            if state.remove(scope, first, last) && state.is_durable(scope) {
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
        Op::BeginEpoch => {
            state.begin_epoch();
            writer.push_urgent(&Record::Epoch);
        }
        Op::Reserve { next_id, next_seq } => {
            state.note_ids(NextIds { next_id, next_seq });
            writer.begin_frame();
        }
        Op::Position(position) => {
            writer.push_urgent(&Record::Position(&position));
            state.set_position(&position);
        }
    }
    true
}

fn append(scope: u64, time_us: u64, message: &Message, state: &mut State, writer: &mut Writer) -> bool {
    if !state.is_durable(scope) {
        return true;
    }
    let (stream, is_new) = state.ensure_stream(scope);
    if is_new {
        let mut marks = Vec::new();
        stream.encode(&mut marks);
        writer.push(&Record::Stream { scope, marks: &marks });
    }
    let end = stream.bounds().end;
    let (link, meta) = (Link { seq: end.offset, back: 0 }, time_us.max(end.time_us) & !ROW_FLAG);
    let record = Enqueue { scope, link, meta, durable: true, group: None, content: Content::of(message) };
    enqueue(record, message, state, writer)
}

fn enqueue(mut record: Enqueue<'_>, message: &Message, state: &mut State, writer: &mut Writer) -> bool {
    let Some(is_scope_durable) = state.durability(record.scope) else { return true };
    record.durable &= is_scope_durable;
    let is_taken =
        writer.push_message(record, message, |indexed| state.enqueue(record.scope, indexed, record.group));
    if is_taken {
        state.note_stream_message(&record);
    } else {
        let (scope, seq) = (record.scope, record.link.seq);
        tracing::error!("the store refused message {seq} of scope {scope}: it is out of order");
    }
    is_taken
}
